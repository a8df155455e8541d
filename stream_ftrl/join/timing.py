"""What a sample says about the join's windows and graces.

`match` tells how the clicks or confirmations follow their impressions. `measure_disorder` tells how
far out of order the records are. `with_timing` gives the settings that both ask for.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Ints, Side
from stream_ftrl.config.base import DAY, HOUR, MINUTE, SECOND, format_duration
from stream_ftrl.config.settings import FreshSettings, JoinSettings, Settings
from stream_ftrl.join.joiner import LOOKAHEAD
from stream_ftrl.join.partitions import Partitions
from stream_ftrl.join.rehearsal import Decoded, decode, join
from stream_ftrl.join.watermarks import FOREVER
from stream_ftrl.join.zones import ZONE_STEP, zone_offset

if TYPE_CHECKING:  # its module reads Avro and Protobuf
    from stream_ftrl.sources.samples import Samples

NOUNS = ("impressions", "clicks", "confirmations")
_WINDOWS = [minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 20, 30, 60, 120, 360, 1440)]
_GRACES = [30 * SECOND] + [
    minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 20, 30, 45, 60, 90, 120, 240, 480, 720, 1440)
]
_PATIENT = JoinSettings.model_validate({"window": "90d", "grace": "1d", "outage_guard": False})
"""With these, every label event finds its impression, even from another time zone."""
_FEWEST = 100  # label events, of which one is the slowest percent
_MUCH = 0.01
_MANY_WRONG_CLOCKS = 0.05
_HARM = (
    "The join drops them, and predictions are too high if clicked ones arrive sooner",
    "Their impressions may be learnt as unclicked",
    "Their impressions may be left out as unconfirmed",
)


class Matching(NamedTuple):
    """How the clicks, or the confirmations, follow their impressions."""

    side: Side
    delays: Ints
    share: float = 0
    """Of these events, how many have an impression."""
    is_estimate: bool = False
    """Whether that comes from rates, since only the impressions of a part of the time were read."""
    watched: int = 0
    """How long the sample goes on after its middle impression."""
    zone: int | None = None
    """The offset of the time zone by which the delays are shifted, if they are."""

    @property
    def problems(self) -> list[str]:
        """What is wrong with the delays, and its remedy."""
        if not self.zone:
            return []
        hours, minutes = divmod(abs(self.zone) // MINUTE, HOUR // MINUTE)
        offset = f"{hours} hour{'s' * (hours > 1)}" + (f" {minutes} minutes" if minutes else "")
        return [
            f"the {NOUNS[self.side]} are dated {offset} {'after' if self.zone > 0 else 'before'} "
            "their impressions, apart from an ordinary delay, so one side writes the local time of "
            "a time zone. Have its producer write UTC or add the offset, or choose another "
            f"{self.side.label}.time or impressions.time, such as $timestamp on Kafka"
        ]

    @property
    def shortfall(self) -> str | None:
        """Why the sample cannot suggest a window, if it cannot."""
        noun = NOUNS[self.side]
        if self.zone:
            return f"shifted: the times of its {noun} and impressions are a time zone apart"
        if len(self.delays) < _FEWEST:
            return f"too small: it has {len(self.delays)} matched {noun}, and {_FEWEST} are needed"
        if self.watched < max(2 * np.percentile(self.delays, 99), MINUTE):
            return f"too short: slower {noun} would come after its end"
        return None

    @property
    def window(self) -> int | None:
        """The shortest round window that takes in 99% of them."""
        return None if self.shortfall else round_window(float(np.percentile(self.delays, 99)))

    @property
    def fresh_window(self) -> int | None:
        """The shortest round window that takes in a fifth of them."""
        if not self.window:
            return None
        needed = np.quantile(self.delays, 0.2)
        return next((w for w in (30 * SECOND, *_WINDOWS) if needed <= w < self.window), None)

    def within(self, window: int) -> float:
        """Return the share of the delays that a window takes in."""
        return np.count_nonzero(self.delays <= window) / max(len(self.delays), 1)


def round_window(needed: float) -> int:
    return next((w for w in _WINDOWS if w >= needed), math.ceil(needed / MINUTE) * MINUTE)


def match(settings: Settings, samples: "Samples", sides: list[Decoded]) -> dict[Side, Matching]:
    """Return how each kind of label event follows the impressions, whatever the window."""
    only_if = settings.only_if and settings.only_if.model_copy(update={"window": None})
    joined = join(settings.model_copy(update={"join": _PATIENT, "only_if": only_if}), sides)
    stats = joined.evidence.stats
    shown = sides[Side.IMPRESSIONS].times
    has_all = samples.sides[Side.IMPRESSIONS].whole
    found = {}
    for side, delays in joined.delays.items():
        found[side] = Matching(side, delays)
        if not len(delays):
            continue
        times = sides[side].times
        counts = stats.clicks if side is Side.CLICKS else stats.confirmations
        share = (counts["matched"] + counts["duplicate"]) / len(times)
        is_estimate = not (has_all and samples.from_start)
        if is_estimate:  # some are of impressions before the sample, or after it
            sampled = float(np.ptp(shown) - has_all * delays.mean())
            share = min(share * max(int(np.ptp(times)), 1) / max(sampled, 1), 1)
        watched = int(max(shown.max(), times.max()) - np.median(shown))
        # In a short sample, a side that is rounded to the hour or the day looks shifted too.
        is_exact = (shown % ZONE_STEP).any() and (times % ZONE_STEP).any()
        zone = zone_offset(delays) if is_exact else None
        found[side] = Matching(side, delays, share, is_estimate, watched, zone)
    return found


class Disorder(NamedTuple):
    """How far out of order a side's records are."""

    side: Side
    lags: Ints
    """The grace that each record needs. Over a day is a wrong clock, which no grace should mend."""

    def beyond(self, grace: int) -> float:
        return np.count_nonzero(self.lags > grace) / max(len(self.lags), 1)

    def loses_much(self, grace: int) -> bool:
        return self.beyond(grace) - self.beyond(DAY) > _MUCH

    def suggested(self, grace: int) -> int:
        """Return a grace, no less than this, for 99% of them, and 99.9% but for a long tail."""
        lags = self.lags[self.lags <= DAY]
        if not len(lags):
            return grace
        most, nearly_all = np.quantile(lags, (0.99, 0.999), method="higher")
        if nearly_all <= grace:
            return grace
        # The margin is for the slowest records, of which a sample shows too few.
        needed = 1.25 * min(nearly_all, 3 * max(most, grace))
        return max(next((g for g in _GRACES if g >= needed), DAY), grace)

    def problems(self, graces: dict[str, int]) -> list[str]:
        """Return what is lost under these settings, which `graces` has by name."""
        if (share := self.beyond(max(DAY, *graces.values()))) > _MANY_WRONG_CLOCKS:
            return [
                f"{share:.0%} of the {NOUNS[self.side]} are over a day out of order. Sort each "
                f"file by time, mend their producer's clock, or choose another "
                f"{self.side.label}.time"
            ]
        return [
            f"{self.beyond(grace):.1%} of the {NOUNS[self.side]} are out of order by more than "
            f"{name}, {format_duration(grace)}. {_HARM[self.side]}. "
            f"Set {name}: {format_duration(self.suggested(grace))}"
            for name, grace in graces.items()
            if self.loses_much(grace)
        ]


def measure_disorder(side: Side, decoded: Decoded, grace: int) -> Disorder:
    """Measure each record against its partition's watermark, as the join's own queues keep it."""
    if not len(decoded.times):
        return Disorder(side, decoded.times)
    queues = Partitions(LOOKAHEAD, grace, runs=FOREVER, keeps_bytes=False)
    queues.extend(np.zeros(decoded.records.partitions.max() + 1, np.int64))
    queues.push(*decoded)
    queues.finish(queues.everywhere)
    queues.refresh(0)
    nodes = queues.lists.nodes[: queues.size]
    nodes = nodes[np.argsort(nodes["watermark"], kind="stable")]
    nodes = nodes[np.unique(nodes["id"], return_index=True)[1]]  # a late repeat is no loss
    behind = nodes["watermark"] - nodes["time"]
    # An impression that is dated ahead is dropped too. Such a click still counts.
    return Disorder(side, np.abs(behind) if side is Side.IMPRESSIONS else behind.clip(min=0))


def with_timing(settings: Settings, samples: "Samples") -> tuple[Settings, list[str]]:
    """Return the settings with the windows and graces that a sample asks for, and notes on them.

    What the user has chosen stays, unless it loses much.
    """
    sides = decode(settings, samples)
    matchings = match(settings, samples, sides)
    disorders = [measure_disorder(s, sides[s], settings.join.grace) for s in settings.sides]

    def grace(section: JoinSettings | FreshSettings) -> int:
        loses_much = any(each.loses_much(section.grace) for each in disorders)
        if "grace" in section.model_fields_set and not loses_much:
            return section.grace
        return max(each.suggested(section.grace) for each in disorders)

    clicks = matchings[Side.CLICKS]
    notes = []
    if clicks.shortfall:
        notes.append(f"No window is suggested, since the sample is {clicks.shortfall}.")
    window = settings.join.window
    if "window" not in settings.join.model_fields_set or clicks.within(window) < 1 - _MUCH:
        window = clicks.window or window
    changes: dict[str, Any] = {"join": {"window": window, "grace": grace(settings.join)}}

    fresh = settings.fresh
    early = clicks.fresh_window or fresh.window
    if fresh.enabled:
        changes["fresh"] = {"grace": grace(fresh)}
    elif early < window and not fresh.model_fields_set:
        if grace(fresh) == fresh.grace or grace(fresh) < grace(settings.join):
            changes["fresh"] = {"enabled": True, "window": early, "grace": grace(fresh)}
        else:
            notes.append("The fresh layer stays off, since records arrive too far out of order.")
    if settings.only_if:
        changes["only_if"] = {
            "window": _only_if_window(settings.only_if.window, matchings[Side.ONLY_IF])
        }
    sections = {name: getattr(settings, name).model_copy(update=changes[name]) for name in changes}
    return settings.model_copy(update=sections), notes


def _only_if_window(chosen: int | None, found: Matching) -> int | None:
    """Return the window for confirmations, or None if that of the clicks will do."""
    if found.zone or not len(found.delays) or (chosen and found.within(chosen) >= 1 - _MUCH):
        return chosen
    # A poor sample suggests none, but join.window may be too short to stand in.
    ample = 2 * found.delays.max()
    return found.window or (round_window(ample) if ample > MINUTE else None)
