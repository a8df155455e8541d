"""Holds the slices whose click rate has jumped, as in a flood of bots on one campaign.

A jump is held for one window. A flood, which is a very large rise, is held until the model is back
too, because the model remembers it for longer than the recent labels do. A jump amid the drift of
many other slices is not held.

A slice's newest labels are tested against its own past, and against the served version.
A new campaign surprises the served version too, but it has no past at another rate. So the test
needs no warm-up, and leaves a new slice free to find its click rate.

`SliceCounts` sums the clicks and impressions of each slice, and `SliceJumps` tests those sums.
"""

import math
from typing import NamedTuple

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Correction, Floats, Hashes, Ints
from stream_ftrl.config.base import HOUR
from stream_ftrl.kernels import kernel
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.snapshots.weights.log import Jump, SliceHistory, TrafficProfile
from stream_ftrl.trainer.gate.checks import ServedVersion
from stream_ftrl.trainer.gate.recent_examples import (
    Column,
    LabelSample,
    RecentBatch,
    moved_by,
    odds_apart,
    predict_all,
    progressive_of,
    scales,
)

ALL = 0
"""The key of the slice that has every example."""
_MOST_COMMON, _SAMPLED_ROWS, _FEWEST_SIGHTINGS = 4000, 1000, 3
_FEWEST_ROWS = 50
_LOW_BITS = 48  # the other 16 index the keys

JUMP, MOVE = math.log(3), math.log(1.5)  # in the logit
_SURE, _LIKELY = 5.5, 3.0  # in deviations: thousands of slices are tested for each version
_MEMORY = 5000  # clicks of all slices, over which the past decays
_REMEMBERED = 1000  # slices: every manifest has them
_FEWEST_CLICKS, _MEASURED_CLICKS, _PRIOR_CLICKS = 15, 30, 3
_LARGEST_SHARE = 2 / 3  # more is the traffic as a whole, which has checks of its own
_DRIFTING_SHARE, _FEWEST_DRIFTING = 0.1, 3


class SliceCounts:
    """Sums for the commonest values of every field, in one pass over the recent examples."""

    def __init__(self, batches: list[RecentBatch], also: list[int]) -> None:
        self._features = [batch.rows.features for batch in batches]
        self.keys = np.union1d(_commonest(batches), np.array([ALL, *also], np.uint64))
        self._homes = np.searchsorted(self.keys >> np.uint64(_LOW_BITS), np.arange(2**16 + 1))
        self._stops = np.cumsum([features.size for features in self._features])
        ages = np.arange(self._stops[-1])[::-1]
        self.spans = np.log2(np.maximum(2 * ages // _FEWEST_ROWS, 1)).astype(np.int64)
        """By row: the shortest span that has it. Each span is twice as long as the one before."""

    def sums(self, *columns: Column) -> Column:
        """By column, slice and span. All spans end at the newest row, and the last has all rows."""
        sums = np.zeros((len(self.keys), self.spans[0] + 1, len(columns)))
        table = np.column_stack(columns)
        for features, stop in zip(self._features, self._stops, strict=True):
            rows = slice(stop - features.size, stop)
            _add(self.keys, self._homes, *features[:3], self.spans[rows], table[rows], sums)
        return np.moveaxis(sums.cumsum(axis=1), 2, 0)

    def values_of(self, key: int) -> Column:
        """The feature's value in each row. 0 where the row is not of that slice."""
        values = np.zeros(self._stops[-1])
        for features, stop in zip(self._features, self._stops, strict=True):
            entries = np.flatnonzero(features.keys == np.uint64(key))
            rows = np.searchsorted(features.starts, entries, "right") - 1
            values[stop - features.size + rows] = features.values[entries].clip(0)
        return values


def _commonest(batches: list[RecentBatch]) -> Hashes:
    """Among the clicked rows, where a flood shows, and a sample of the others."""
    step, parts = 1 + sum(batch.rows.size for batch in batches) // _SAMPLED_ROWS, []
    for batch in batches:
        drawn = batch.rows.labels | (np.arange(batch.first, batch.stop) % step == 0)
        parts.append(batch.rows.features.take(np.flatnonzero(drawn)).keys)
    keys, counts = np.unique(np.concatenate(parts), return_counts=True)
    order = np.argsort(-counts, kind="stable")[:_MOST_COMMON]
    return np.asarray(keys[order[counts[order] >= _FEWEST_SIGHTINGS]])


@kernel
def _add(
    watched: Hashes,
    homes: Ints,
    starts: Ints,
    keys: Hashes,
    values: Floats,
    spans: Ints,
    table: NDArray[np.float64],
    sums: NDArray[np.float64],
) -> None:
    for row, span in enumerate(spans):
        for column in range(table.shape[1]):
            sums[ALL, span, column] += table[row, column]
        for entry in range(starts[row], starts[row + 1]):
            home = np.int64(keys[entry] >> np.uint64(_LOW_BITS))
            for index in range(homes[home], homes[home + 1]):
                if watched[index] == keys[entry] and values[entry] > 0:
                    for column in range(table.shape[1]):
                        sums[index, span, column] += table[row, column]


class Cause(NamedTuple):
    key: int
    past: tuple[float, float]
    jumped: bool
    """If not, it is only new."""


class SliceJumps:
    """Counts are pairs: of clicked impressions, and of the others."""

    def __init__(
        self, batches: list[RecentBatch], served: Column, past: SliceHistory, learnt: int
    ) -> None:
        """`past` has the examples before the position `learnt`."""
        self.counts, self._served = SliceCounts(batches, list(past)), served
        indexes = {key: index for index, key in enumerate(self.counts.keys.tolist())}
        self._labels, weights = LabelSample.of(batches)
        self._weights = weights * np.exp((self._labels.cumsum() - self._labels.sum()) / _MEMORY)
        unclicked = weights * (1 - self._labels)
        # Sampled impressions say less than their weights add up to.
        self._worth = np.array([1, (unclicked.sum() + 1) / (unclicked @ unclicked + 1)])
        self._unseen = np.arange(batches[-1].stop - len(weights), batches[-1].stop) >= learnt
        self._known = [indexes[key] for key in past]
        log_decay = -(self._labels @ self._unseen) / _MEMORY
        self._past = np.reshape(list(past.values()), (-1, 2)).T * math.exp(log_decay)
        self.leave_out(np.zeros_like(self._unseen))

    def leave_out(self, rows: Bools) -> None:
        """These are accounted for, so they must not move the other slices that have them."""
        self._weights = weights = self._weights * ~rows
        pair = weights * self._labels, weights * (1 - self._labels)
        sums = self.counts.sums(*pair, weights * self._served, *(c * self._unseen for c in pair))
        now, unseen = sums[:2], sums[3:, self._known]
        within = now[..., -1:] - now
        self._totals, stored = now[..., -1].copy(), within.copy()
        self._totals[:, self._known] = self._past + unseen[..., -1]
        stored[:, self._known] = self._totals[:, self._known, None] - unseen
        # Each span is tested twice. The stored past is longer, but may have a slow jump's start.
        self._before = np.concatenate([within, stored], axis=2).clip(0)
        self._now, self._expected = np.tile(now, 2), np.tile(sums[2], 2)

    def strongest(self) -> Cause | None:
        """While any slice has jumped: the one that best explains it."""
        now, shown = self._now, self._now.sum(axis=0)
        served = np.stack([self._expected, (shown - self._expected).clip(0)])
        move, error = _logit(now) - _logit(self._before), _logit(now) - _logit(served)
        others = [_logit((each[:, :1] - each).clip(0)) for each in (now, self._before)]
        change, others_moved = self._change(), others[0] - others[1]
        surprise = self._deviations(now, served)
        large = (np.maximum(now[0], served[0]) >= _FEWEST_CLICKS) & (
            self._totals.sum(axis=0) < _LARGEST_SHARE * self._totals[:, ALL].sum()
        )[:, None]
        side = np.sign(move)
        jumped = (
            large
            & (np.minimum(side * move, side * (move - others_moved)) > JUMP)
            & (side * error > MOVE)
            & (change > np.where(surprise > _SURE, _LIKELY, _SURE))
        )
        if not jumped.any():
            return None
        new = large & (abs(error) > JUMP) & (surprise > _SURE)
        index = int(((jumped | new) * surprise).max(axis=1).argmax())
        key = int(self.counts.keys[index])
        if not jumped[index].any():
            return Cause(key, tuple(self._totals[:, index].tolist()), jumped=False)
        # A short past says little, so it is drawn towards the usual rate.
        usual = self._before[:, ALL] + 1
        pasts = self._before[:, index] + _PRIOR_CLICKS * usual / usual[0]
        of_the_jump = np.where(jumped[index], side[index] * _logit(pasts), np.inf)
        clicks, unclicked = pasts[:, of_the_jump.argmin()]
        return Cause(key, (float(clicks), float(unclicked)), jumped=True)

    def is_drifting(self) -> bool:
        """Whether many of the slices that are left have moved. Bots make none of them fall."""
        move = _logit(self._now) - _logit(self._before)
        due = self._now.sum(axis=0) / (1 + np.exp(-_logit(self._before)))
        measured = np.minimum(due, self._before[0]) >= _MEASURED_CLICKS
        moved = measured & (np.minimum(abs(move), abs(move - move[ALL])) > MOVE)
        moved &= self._change() > _LIKELY
        many = np.maximum(_DRIFTING_SHARE * measured.sum(axis=0), _FEWEST_DRIFTING)
        falls = (moved & (move < 0)).sum(axis=0)
        return bool(((moved.sum(axis=0) >= many) & (falls >= many / 2)).any())

    def past(self) -> SliceHistory:
        busiest = np.argsort(-self._totals.sum(axis=0), kind="stable")[:_REMEMBERED]
        counts = map(tuple, self._totals.T[busiest].round(1).tolist())
        return dict(zip(self.counts.keys[busiest].tolist(), counts, strict=True))

    def _change(self) -> Column:
        both = self._now + self._before
        return np.hypot(self._deviations(self._now, both), self._deviations(self._before, both))

    def _deviations(self, counts: Column, like: Column) -> Column:
        """How unlikely the counts are at the rate of `like`: the root of the G statistic."""
        counts, like = (each * self._worth[:, None, None] + 1e-9 for each in (counts, like))
        expected = like * counts.sum(axis=0) / like.sum(axis=0)
        return np.asarray(np.sqrt(2 * (counts * np.log(counts / expected)).sum(axis=0).clip(0)))


def _logit(counts: Column) -> Column:
    return np.asarray(np.log((counts[0] + 0.5) / (counts[1] + 0.5)))


_FLOOD, _FAR, _NEAR = 5.0, 3.0, 1.25  # factors between odds
_KNOWN_CLICKS = 10
_MOST_ROUNDS = 50  # each is a pass over the recent examples
_LONGEST_ABSENCE = 24 * HOUR


class SliceFindings(NamedTuple):
    past: SliceHistory
    jumps: dict[int, Jump]
    held: dict[int, float]
    """By key: what must be added to its linear weight, to keep its rate."""
    others: list[RecentBatch]
    """The recent examples without the slices that have jumped."""
    shift: float = 0.0
    """What must be added to the bias, to calibrate the version on the `others`."""

    def restrain(self, fresh: Correction) -> Correction:
        """The fresh layer meets a flood long before the gate does."""
        all_clicks, all_others = self.past.get(ALL, (0, 0))
        known = [  # all but those that may be new and still rising
            key
            for key, (clicks, others) in self.past.items()
            if clicks >= _KNOWN_CLICKS or clicks * all_others <= others * all_clicks
        ]
        steady, jumped = (
            np.isin(fresh.keys, np.fromiter(keys, np.uint64)) for keys in (known, self.jumps)
        )
        most = np.where(steady, JUMP, np.inf)
        values = fresh.values.clip(-most, most).astype(np.float32)
        return Correction(fresh.keys[~jumped], values[~jumped])


def watch_slices(
    candidate: Predictor,
    served_version: ServedVersion | None,
    batches: list[RecentBatch],
    now: int,
    window: int,
) -> SliceFindings:
    usual = served_version.traffic if served_version else TrafficProfile()
    if not batches:
        return SliceFindings(usual.past, usual.jumps, usual.held, batches)
    whole = LabelSample.of(batches)
    if not served_version:
        past = SliceJumps(batches, np.full(len(whole.labels), whole.click_rate), {}, 0).past()
        return SliceFindings(past, {}, {}, batches)
    served = predict_all(served_version.predictor, served_version.rows_of(batches))
    test = SliceJumps(batches, served, usual.past, served_version.learnt)
    values = {key: test.counts.values_of(key) for key in {*usual.jumps, *usual.held}}
    jumps = dict(usual.jumps)
    for key in values.keys() - jumps.keys():  # the first release stored only the correction
        if (rows := values[key] > 0).any():
            jumps[key] = Jump(now, whole.only(rows).mean(served[rows]), flood=True)
    if values:
        test.leave_out(np.sum(list(values.values()), axis=0) > 0)
    set_aside = {key: usual.past[key] for key in values if key in usual.past}
    for _ in range(_MOST_ROUNDS):
        if not (cause := test.strongest()):
            break
        test.leave_out((own := test.counts.values_of(cause.key)) > 0)
        set_aside[cause.key] = cause.past
        if cause.jumped:
            values[cause.key], jumps[cause.key] = own, Jump(now, cause.past[0] / sum(cause.past))
    past = test.past() | set_aside
    if any(now - jump.since < window for jump in jumps.values()) and test.is_drifting():
        jumps = {key: jump for key, jump in jumps.items() if now - jump.since >= window}
        past = {key: past[key] for key in jumps if key in past}
    absent = {
        key: usual.held.get(key, 0.0)
        for key, own in values.items()
        if not own.any() and _outlasts_absence(usual.jumps.get(key), now, window)
    }
    found_so_far = SliceFindings(past, {k: jumps[k] for k in absent if k in jumps}, absent, batches)
    present = {key: (jump, values[key]) for key, jump in jumps.items() if values[key].any()}
    return _hold(found_so_far, present, candidate, now, window) if present else found_so_far


def _outlasts_absence(jump: Jump | None, now: int, window: int) -> bool:
    """A flooded campaign may be paused, and the model still has the flood when it comes back."""
    return not jump or now - jump.since < (_LONGEST_ABSENCE if jump.flood else window)


def _hold(
    found: SliceFindings,
    present: dict[int, tuple[Jump, Column]],
    candidate: Predictor,
    now: int,
    window: int,
) -> SliceFindings:
    batches, jumps, held = found.others, dict(found.jumps), dict(found.held)
    whole = LabelSample.of(batches)
    ours = predict_all(candidate, [batch.rows.features for batch in batches])
    kept, lasting = np.ones(len(ours), np.bool_), []
    for key, (jump, values) in present.items():
        rows = values > 0
        if still := _reviewed(jump, whole.only(rows), ours[rows], now - jump.since < window):
            jumps[key], kept[rows] = still, False
            lasting.append((key, rows, values[rows]))
    # Bias calibration aims at all the clicks, the flood's too.
    rest, shift = whole.only(kept), 0.0
    if lasting and rest.labels.any():
        ours = moved_by(ours, rest.optimism(ours[kept], progressive_of(batches)[kept]))
        shift = rest.offset_to(rest.click_rate, ours[kept])
    ours = moved_by(ours, shift)
    for key, rows, values in lasting:
        held[key] = whole.only(rows).offset_to(jumps[key].rate, ours[rows], values)
        ours[rows] = moved_by(ours[rows], held[key] * values)  # another slice may have these rows
    starts = np.cumsum([batch.rows.size for batch in batches])[:-1]
    parts = zip(batches, np.split(kept, starts), strict=True)
    others = [batch.only(own) for batch, own in parts if own.any()]
    return SliceFindings(found.past, jumps, held, others, shift)


def _reviewed(jump: Jump, sample: LabelSample, ours: Column, young: bool) -> Jump | None:
    """None once the slice may be served as the model has it."""
    size, usual = len(ours), np.full(len(ours), jump.rate)
    spans = [(sample.newest(n), slice(-n, None)) for n in {size, *scales(size)}]
    if young or jump.flood:
        factor = _FAR if jump.flood else _FLOOD
        if any(
            labels.click_rate > jump.rate and labels.is_miscalibrated(usual[rows], factor)
            for labels, rows in spans
        ):
            return structs.replace(jump, flood=True)
    if not jump.flood:
        return jump if young else None
    # The rate that is held may have aged, so it is enough that the labels bear the model out.
    apart = odds_apart(sample.mean(ours), jump.rate)
    borne_out = sample.labels.sum() >= 5 * _KNOWN_CLICKS and not any(
        labels.is_miscalibrated(ours[rows], _NEAR) for labels, rows in spans
    )
    return None if apart < (_FAR if borne_out else _NEAR) else jump
