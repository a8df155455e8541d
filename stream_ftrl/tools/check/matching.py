"""What a sample says about the join's settings.

`match` tells how the clicks or confirmations follow the impressions, and what window that suggests.
`confirm` tells which impressions the events of `only_if` confirm. `measure_disorder` tells how far
out of order the records are, and what grace that asks for.
"""

import math
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Bools, Events, Hashes, Ints, Records, Side
from stream_ftrl.config.base import DAY, HOUR, MINUTE, SECOND, format_duration
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.audit import find
from stream_ftrl.join.joiner import LOOKAHEAD
from stream_ftrl.join.partitions import Partitions
from stream_ftrl.join.watermarks import FOREVER
from stream_ftrl.join.zones import ZONE_STEP, zone_offset
from stream_ftrl.tools.check.sampling import Samples

_WINDOWS = [minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 20, 30, 60, 120, 360, 1440)]
_FEWEST = 100  # clicks, of which one is the slowest percent

_GRACES = [30 * SECOND] + [
    minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 20, 30, 45, 60, 90, 120, 240, 480, 720, 1440)
]
_MUCH, _MANY_WRONG_CLOCKS = 0.01, 0.05
NOUNS = ("impressions", "clicks", "confirmations")
_HARM = (
    "The join drops them, and predictions are too high if clicked ones arrive sooner",
    "Their impressions may be learnt as unclicked",
    "Their impressions may be left out as unconfirmed",
)


class Matching(NamedTuple):
    share: float | None
    """Of the clicks, how many have an impression."""
    estimated: bool
    """From rates, since the impressions of only a part of the time were read."""
    delays: Ints
    watched: int
    """How long the sample goes on after its middle impression."""
    zone: int | None = None
    """The offset of the time zone by which the delays are shifted, if they are."""
    side: Side = Side.CLICKS

    @property
    def noun(self) -> str:
        return NOUNS[self.side]

    @property
    def problems(self) -> list[str]:
        """What is wrong with the delays, and its remedy."""
        if not self.zone:
            return []
        hours, minutes = divmod(abs(self.zone) // MINUTE, HOUR // MINUTE)
        offset = f"{hours} hour{'s' * (hours > 1)}" + (f" {minutes} minutes" if minutes else "")
        return [
            f"the {self.noun} are dated {offset} {'after' if self.zone > 0 else 'before'} their "
            "impressions, apart from an ordinary delay, so one side writes the local time of a "
            "time zone. Have its producer write UTC or add the offset, or choose another "
            f"{self.side.label}.time or impressions.time, such as $timestamp on Kafka"
        ]

    @property
    def shortfall(self) -> str | None:
        """Why the sample cannot suggest a window, if it cannot."""
        if self.zone:
            return f"shifted: the times of its {self.noun} and impressions are a time zone apart"
        if len(self.delays) < _FEWEST:
            count = len(self.delays)
            return f"too small: it has {count} matched {self.noun}, and {_FEWEST} are needed"
        if self.watched < max(2 * np.percentile(self.delays, 99), MINUTE):
            return f"too short: slower {self.noun} would come after its end"
        return None

    @property
    def fresh_window(self) -> int | None:
        """The shortest round window that takes in a fifth of the clicks."""
        if not self.window:
            return None
        needed = np.quantile(self.delays, 0.2)
        return next((w for w in (30_000, *_WINDOWS) if needed <= w < self.window), None)

    @property
    def window(self) -> int | None:
        """The shortest round window that takes in 99% of the clicks."""
        if self.shortfall:
            return None
        return round_window(float(np.percentile(self.delays, 99)))


def round_window(needed: float) -> int:
    return next((w for w in _WINDOWS if w >= needed), math.ceil(needed / MINUTE) * MINUTE)


def match(impressions: Events, clicks: Events, all_impressions: bool, from_start: bool) -> Matching:
    """Both samples begin at one time, and the clicks run at least as far as the impressions."""
    shown, clicked = impressions.parse_errors == 0, clicks.parse_errors == 0
    ids, first = np.unique(impressions.ids[shown], return_index=True)
    times, click_times = impressions.times[shown][first], clicks.times[clicked]
    if not (len(ids) and len(click_times)):
        return Matching(None, False, np.empty(0, np.int64), 0)
    indices = np.searchsorted(ids, clicks.ids[clicked]).clip(max=len(ids) - 1)
    found = ids[indices] == clicks.ids[clicked]
    delays = (click_times - times[indices])[found]
    watched = int(max(times.max(), click_times.max()) - np.median(times))
    # In a short sample, a side that is rounded to the hour or the day looks shifted too.
    exact = (times % ZONE_STEP).any() and (click_times % ZONE_STEP).any()
    zone = zone_offset(delays) if exact else None
    if not all_impressions:
        rate_of_all = len(click_times) / max(np.ptp(click_times), 1)
        share = min(len(delays) / max(np.ptp(times), 1) / rate_of_all, 1.0)
        return Matching(share, True, delays, watched, zone)
    # The first clicks of a sample from mid-log belong to impressions before it.
    settled = click_times >= times.min() + (0 if from_start or not len(delays) else delays.max())
    share = float(found[settled].mean() if settled.any() else found.mean())
    return Matching(share, False, delays, watched, zone)


class Confirmation(NamedTuple):
    matching: Matching
    ids: Hashes
    """Of the impressions that are confirmed in time."""
    share: float
    clicked: int
    clicked_unconfirmed: int


def through_labels(clicks: Events, confirmations: Events) -> Events:
    """The clicks, each with the id of the impression whose confirmation it names."""
    valid = confirmations.parse_errors == 0
    labels, first = np.unique(confirmations.requests[valid], return_index=True)
    indices = find(clicks.ids, labels)
    found = indices >= 0
    ids = ~clicks.ids  # no impression has these
    ids[found] = confirmations.ids[valid][first][indices[found]]
    return clicks._replace(ids=ids)


def confirm(
    settings: Settings, samples: Samples, shown: Events, clicks: Events, confirmations: Events
) -> Confirmation:
    matching = match(shown, confirmations, samples.sides[0].whole, samples.from_start)
    ids, first = np.unique(shown.ids[shown.parse_errors == 0], return_index=True)
    times, grace = shown.times[shown.parse_errors == 0][first], settings.join.grace

    def named(events: Events, window: int) -> Bools:
        valid = events.parse_errors == 0
        indices = find(events.ids[valid], ids)
        found = indices >= 0
        delays = events.times[valid][found] - times[indices[found]]
        return np.isin(np.arange(len(ids)), indices[found][(-grace <= delays) & (delays <= window)])

    confirmed = named(confirmations, settings.only_if_window)
    clicked = named(clicks, settings.join.window)
    # Where the sample is cut off, the confirmations of its last impressions are still to come.
    source, settled = samples.sides[Side.ONLY_IF], np.ones(len(ids), np.bool_)
    if confirmed.any() and (source.partitions or not source.whole):
        end = confirmations.times[confirmations.parse_errors == 0].max()
        before = times <= end - np.percentile(matching.delays, 99)
        settled = before if before.any() else settled
    return Confirmation(
        matching._replace(side=Side.ONLY_IF),
        ids[confirmed],
        float(confirmed[settled].sum() / max(settled.sum(), 1)),
        int((clicked & settled).sum()),
        int((clicked & settled & ~confirmed).sum()),
    )


class Disorder(NamedTuple):
    side: Side
    lags: Ints
    """The grace that each record needs. Over a day is a wrong clock, which no grace should mend."""

    def beyond(self, grace: int) -> float:
        return np.count_nonzero(self.lags > grace) / max(len(self.lags), 1)

    def loses_much(self, grace: int) -> bool:
        return self.beyond(grace) - self.beyond(DAY) > _MUCH

    def suggested(self, grace: int) -> int:
        """No less than `grace`. It takes in 99%, and 99.9% unless those are a long tail."""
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
        """`graces` has the name and value of each setting that the records must keep to."""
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


def measure_disorder(side: Side, records: Records, events: Events, grace: int) -> Disorder:
    """Against the watermark of each partition, which the join's own queues keep."""
    order = np.lexsort((records.offsets, records.partitions))  # stable, so items keep their order
    order = order[events.parse_errors[order] == 0]
    if not len(order):
        return Disorder(side, order)
    queues = Partitions(LOOKAHEAD, grace, runs=FOREVER, keeps_bytes=False)
    queues.extend(np.zeros(records.partitions.max() + 1, np.int64))
    queues.push(
        records.take(order),
        Events._make(column[order] for column in events),
    )
    queues.finish(np.ones(len(queues.table), np.bool_))
    queues.refresh(0)
    nodes = queues.lists.nodes[: queues.size]
    nodes = nodes[np.argsort(nodes["watermark"], kind="stable")]
    nodes = nodes[np.unique(nodes["id"], return_index=True)[1]]  # a late repeat is no loss
    behind = nodes["watermark"] - nodes["time"]
    # An impression that is dated ahead is dropped too. Such a click still counts.
    return Disorder(side, np.abs(behind) if side is Side.IMPRESSIONS else behind.clip(min=0))
