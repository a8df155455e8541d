"""Holds a slice that has jumped at its earlier rate, by a correction to its weight.

Labels cannot tell a sale from bots, so a hold lasts for `max_hold`, and then the traffic wins. The
model remembers a flood for longer than the labels do. So a slice is also held whenever its newest
labels fit the earlier rate clearly better than they fit the model.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Correction
from stream_ftrl.config.base import DAY
from stream_ftrl.config.settings import Settings
from stream_ftrl.metrics.chance import CLEARLY, exactly, log_odds, stands_out
from stream_ftrl.metrics.values import ALL
from stream_ftrl.snapshots.weights.log import Jump, SliceHistory, TrafficProfile
from stream_ftrl.trainer.gate.jumps import RISE, Change
from stream_ftrl.trainer.gate.labels import Column, Labels
from stream_ftrl.trainer.gate.slices import SliceCounts

_NEAR = 1.25  # between odds
_REMEMBERED_FOR = DAY  # after its hold, so that the end of a sale is no surprise
_STILL = CLEARLY / 2  # to go on with a hold takes less evidence than to take it up again
_KNOWN_CLICKS = 10
_LEVEL_CLICKS = 500  # more would lag behind a change of the other traffic


class Holds(NamedTuple):
    """The jumps that are remembered, and what is added to a version to hold some of them."""

    jumps: dict[int, Jump]
    corrections: dict[int, float]
    bias: float
    """The model has raised what the slices share with the others, and this takes it back."""
    others: Labels
    """Without the examples of the held slices."""


class HoldClock(NamedTuple):
    """Says how far a hold has run, in event time."""

    watermark: int
    limit: int | None

    @classmethod
    def of(cls, settings: Settings, watermark: int) -> Self:
        limit = settings.weights.gate.max_hold
        if limit is not None and fresh_layer_waits(settings):
            limit -= settings.lag  # that wait was the first part of the hold
        return cls(watermark, limit)

    def is_running(self, since: int) -> bool:
        return self.limit is None or self.watermark < since + self.limit

    def running(self, jumps: dict[int, Jump]) -> tuple[int, ...]:
        """Return the keys of the slices whose hold has not run out."""
        return tuple(key for key in jumps.keys() - {ALL} if self.is_running(jumps[key].since))

    def remembers(self, jump: Jump) -> bool:
        return self.is_running(jump.since + _REMEMBERED_FOR)


def fresh_layer_waits(settings: Settings) -> bool:
    """Whether exact labels come soon enough for surprising early ones to wait for them."""
    limit = settings.weights.gate.max_hold
    return settings.fresh.enabled and (limit is None or settings.lag < limit)


def jumps_of(changes: dict[int, Change], watermark: int) -> dict[int, Jump]:
    """Return what is to be remembered of changes that were found at this watermark."""
    return {
        key: Jump(watermark, change.before)
        for key, change in changes.items()
        if not change.is_return
    }


def undisturbed(
    labels: Labels, counts: SliceCounts, traffic: TrafficProfile, clock: HoldClock
) -> Labels:
    """Leave out the slices that are held, and what the others had before they jumped."""
    for key, jump in traffic.jumps.items():
        is_held = key in traffic.held or clock.is_running(jump.since)
        is_disturbed = (counts.values(key) > 0) & (is_held | (labels.watermarks < jump.since))
        labels = labels.only(~is_disturbed)
    return labels


def hold(
    traffic: TrafficProfile, labels: Labels, counts: SliceCounts, model: Column, clock: HoldClock
) -> Holds:
    """Decide which of the jumps to hold. `model` has the logits of the version without holds."""
    jumps = {key: jump for key, jump in traffic.jumps.items() if clock.remembers(jump)}
    corrections: dict[int, float] = {}
    held: dict[int, Column] = {}
    others = labels
    for key, jump in list(jumps.items()):
        if key == ALL:
            continue
        values = counts.values(key)
        own = labels.only(values > 0)
        if not own.weights.any():  # the model still has the flood when a paused campaign is back
            if clock.is_running(jump.since):
                corrections[key] = traffic.held.get(key, 0.0)
            continue
        offset = own.offset_to(jump.rate, model, values)
        at_earlier_rate = model + offset * values
        since_then = own.only(own.watermarks >= jump.since)
        gains = since_then.gains(at_earlier_rate, model, counts.units(key))
        needed = _STILL if key in traffic.held else CLEARLY
        if _is_over(own, model, at_earlier_rate, counts, key):
            del jumps[key]
        elif clock.is_running(jump.since) or _newest_labels_favour(gains, needed):
            held[key] = values
            others = others.only(values == 0)

    bias = others.newest(_LEVEL_CLICKS).level(model, counts.units(ALL)) if held else 0.0
    logits = model + bias
    for key, values in held.items():
        corrections[key] = labels.only(values > 0).offset_to(jumps[key].rate, logits, values)
        logits = logits + corrections[key] * values  # another slice may have these examples
    return Holds(jumps, corrections, bias, others)


def _is_over(own: Labels, model: Column, earlier: Column, counts: SliceCounts, key: int) -> bool:
    """Whether both the model and the labels are at the earlier rate."""
    expected = own.by_span(own.expected(earlier))
    apart = log_odds(own.expected(model).sum(axis=1)) - log_odds(expected[:, -1])
    units = counts.units(key)[:, None]
    is_off = stands_out(own.by_span(own.counts), exactly(expected), units, _NEAR, CLEARLY)
    return abs(apart) < math.log(_NEAR) and not is_off.any()


def _newest_labels_favour(gains: Column, needed: float) -> bool:
    """Whether the gains, summed from the newest back, reach `needed` before they clearly fail."""
    sums = gains[::-1].cumsum()
    decisive = sums[(sums > needed) | (sums < -CLEARLY)]
    return bool(len(decisive) and decisive[0] > 0)


def bounded(fresh: Correction, past: SliceHistory) -> Correction:
    """Keep the fresh layer from moving a known slice by as much as a jump."""
    all_clicks, all_others = past.get(ALL, (0, 0))
    known = [  # all but those that may be new and still rising
        key
        for key, (clicks, others) in past.items()
        if clicks >= _KNOWN_CLICKS or clicks * all_others <= others * all_clicks
    ]
    most = np.where(np.isin(fresh.keys, np.array(known, np.uint64)), math.log(RISE), np.inf)
    return fresh._replace(values=fresh.values.clip(-most, most).astype(np.float32))
