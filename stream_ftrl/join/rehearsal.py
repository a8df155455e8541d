"""Runs the real join on a sample, and says what window and grace the sample asks for."""

import math
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Events, Examples, Ints, Records, Side
from stream_ftrl.config.base import DAY, HOUR, MINUTE, SECOND, format_duration
from stream_ftrl.config.settings import JoinSettings, SamplingSettings, Settings
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.join.audit import Evidence
from stream_ftrl.join.inputs import decode_all, json_decoder
from stream_ftrl.join.joiner import LOOKAHEAD, Joiner
from stream_ftrl.join.partitions import Partitions
from stream_ftrl.join.watermarks import FOREVER
from stream_ftrl.join.zones import ZONE_STEP, zone_offset
from stream_ftrl.sources.samples import Samples

NOUNS = ("impressions", "clicks", "confirmations")
_WINDOWS = [minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 20, 30, 60, 120, 360, 1440)]
_GRACES = [30 * SECOND] + [
    minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 20, 30, 45, 60, 90, 120, 240, 480, 720, 1440)
]
_PATIENT = JoinSettings(window="90d", grace="1d", outage_guard=False)
"""With these, every label event finds its impression, even from another time zone."""
_FEWEST = 100  # label events, of which one is the slowest percent
_MUCH = 0.01
_MANY_WRONG_CLOCKS = 0.05
_HARM = (
    "The join drops them, and predictions are too high if clicked ones arrive sooner",
    "Their impressions may be learnt as unclicked",
    "Their impressions may be left out as unconfirmed",
)


class Decoded(NamedTuple):
    """A side's sample, with a record for each event, in the order of each partition."""

    records: Records
    events: Events

    @property
    def times(self) -> Ints:
        """Of the valid events."""
        return np.asarray(self.events.times[self.events.parse_errors == 0])


def decode(settings: Settings, samples: Samples) -> list[Decoded]:
    """Read each side's sample under these settings."""
    sides = []
    for side, sample in zip(settings.sides, samples.sides, strict=True):
        records, events = decode_all(json_decoder(settings, side, scans_all=True), sample.records)
        events.parse_errors[sample.undecodable[events.record_rows()]] = ParseError.UNDECODABLE
        order = np.lexsort((records.offsets, records.partitions))  # stable, for a slate's items
        sides.append(Decoded(records.take(order), Events._make(each[order] for each in events)))
    return sides


class Joined(NamedTuple):
    """What the join makes of a sample, without sampling its negatives."""

    examples: list[Examples]
    evidence: Evidence
    delays: dict[Side, Ints]


def join(settings: Settings, sides: list[Decoded]) -> Joined:
    """Join a sample to its end, as `replay --flush` would."""
    joiner = Joiner(settings.model_copy(update={"sampling": SamplingSettings(negative_rate=1)}))
    for side, queue, (records, events) in zip(settings.sides, joiner.queues, sides, strict=True):
        queue.extend(np.zeros(records.partitions.max(initial=0) + 1, np.int64))
        joiner.add(side, records, events)
        queue.finish(queue.everywhere)
    examples: list[Examples] = []
    delays: dict[Side, list[Ints]] = {side: [] for side in settings.sides[1:]}
    while not examples or joiner.wait().has_more:
        examples.append(joiner.release())
        for side, batches in delays.items():
            batches.append(joiner.delays(side))
    return Joined(examples, joiner.evidence(), {s: np.concatenate(delays[s]) for s in delays})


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


def match(settings: Settings, samples: Samples, sides: list[Decoded]) -> dict[Side, Matching]:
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
            sampled = np.ptp(shown) - has_all * delays.mean()
            share = min(share * max(np.ptp(times), 1) / max(sampled, 1), 1)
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
