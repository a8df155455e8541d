"""Finds the slices whose click rate has jumped. A *slice* is the examples with one feature value.

The traffic as a whole is a slice too, with the key `ALL`. A slice has jumped if its rate in a span
stands out from its own past, and the served version cannot account for that by what was shown. The
first condition leaves a new campaign free to find its rate. The second lets a new mix through.

A jump shows in every slice that shares its examples. So the slice with the strongest evidence is
taken for the cause, its examples are left out, and the others are tested again. The cause may be a
*newcomer*: a slice that has not jumped, but whose traffic has surged, at another rate.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Bools, Features, Hashes, LabelledRows
from stream_ftrl.kernels import kernel
from stream_ftrl.metrics.chance import (
    BEYOND_CHANCE,
    Tally,
    exactly,
    log_odds,
    odds_surprise,
    stands_out,
)
from stream_ftrl.metrics.recent import column, features_at, spread
from stream_ftrl.metrics.values import ALL, ValueCounter
from stream_ftrl.snapshots.weights.log import Jump, SliceHistory
from stream_ftrl.snapshots.weights.rows import Indexed, Rows, find
from stream_ftrl.trainer.gate.labels import Column, Labels

# By what factor the odds must move.
RISE = 3.0
_FALL = 5.0  # items that age fall by less, and lost clicks by more
_WHOLE = 2.0  # of all the traffic, either way
_UNEXPECTED = 1.7  # by which the served version must still be off

_SURGE = 2.0  # in a slice's share of the traffic
_NEWCOMERS_PART = 0.1  # of the whole traffic's surprise: several may start together
_LARGEST_SHARE = 2 / 3  # a slice with more is the traffic as a whole
_MOST_CAUSES = 20  # each takes a pass over the window
_PRIOR_CLICKS = 3

_SAMPLED_ROWS = 1000  # of the newest clicks, where a flood shows, and of all examples
_FEWEST_SIGHTINGS = 3
_MOST_WATCHED = 4000
_REMEMBERED = 1000  # slices: every manifest has them
_MEMORY = 3000  # clicks, over which the counts decay once they have left the window


class Change(NamedTuple):
    """A slice's log odds of a click before a jump, and since."""

    before: float
    since: float
    is_return: bool
    """Whether it only undoes an earlier jump, as the end of a sale does."""


class SliceCounts:
    """The counts of the commonest values of all fields: in the window, and before it."""

    def __init__(self, batches: Sequence[LabelledRows], also: Sequence[int]) -> None:
        """The keys in `also` are counted even if they are rare."""
        self._features = [rows.features for rows in batches]
        self.keys = np.union1d(_commonest(batches), np.array([ALL, *also], np.uint64))
        self._counter = _counter(self.keys, self._features)
        columns = (column(batches, name) for name in ("labels", "weights", "requests"))
        self._units = self._counter.units(*columns)

    def units(self, key: int) -> Tally:
        return self._units[:, self.keys.searchsorted(np.uint64(key))]

    def values(self, key: int) -> Column:
        """Return a feature's value in each example, or 0 if the example is not of its slice."""
        parts = []
        for features in self._features:
            entries = np.flatnonzero(features.keys == np.uint64(key))
            rows = features.starts.searchsorted(entries, "right") - 1
            parts.append(np.bincount(rows, features.values[entries].clip(0), features.size))
        return np.concatenate(parts)

    def before_the_window(self, past: SliceHistory, labels: Labels, is_counted: Bools) -> Tally:
        """Return the part of `past` that has left the window. It has the examples `is_counted`."""
        stored = np.zeros((2, len(self.keys)))
        indexes = self.keys.searchsorted(np.fromiter(past, np.uint64))
        stored[:, indexes] = np.reshape(list(past.values()), (-1, 2)).T
        still_held = self._counter.sums(labels.only(is_counted).counts)
        return (stored - still_held).clip(0)

    def history(self, older: Tally, labels: Labels, new_clicks: float) -> SliceHistory:
        """Return the counts of the busiest slices, to be stored with a version."""
        totals = older * math.exp(-new_clicks / _MEMORY) + self._counter.sums(labels.counts)
        busiest = np.argsort(-totals.sum(axis=0), kind="stable")[:_REMEMBERED]
        counts = map(tuple, totals.T[busiest].round(1).tolist())
        return dict(zip(self.keys[busiest].tolist(), counts, strict=True))

    def jumps(
        self, older: Tally, labels: Labels, served: Column, earlier: Mapping[int, Jump]
    ) -> dict[int, Change]:
        """Return the slices that have jumped, without those that only share examples with them."""
        found: dict[int, Change] = {}
        for _ in range(_MOST_CAUSES):
            columns = np.concatenate([labels.counts, labels.expected(served)])
            seen, expected = np.split(self._counter.sums(columns, labels.spans).cumsum(axis=2), 2)
            tests = _Tests(seen, expected, older[..., None], self._units[..., None])
            index = tests.cause()
            if index is None:
                break
            key = int(self.keys[index])
            if tests.jumped[index].any():
                found[key] = tests.change(index, earlier.get(key))
            if key == ALL:
                break
            labels = labels.only(self.values(key) == 0)
        return found


class _Tests:
    """Tests every span of every slice. Counts are by label, slice and span."""

    def __init__(self, seen: Tally, expected: Tally, older: Tally, units: Tally) -> None:
        """`expected` is by the served version. `older` is of the time before the window."""
        self._seen = seen
        self._expected = expected
        self._units = units
        self._before = older + _before_each_span(seen)
        self._direction = np.sign(log_odds(seen) - log_odds(self._before))
        self._factor = np.where(self._direction > 0, RISE, _FALL)
        self._factor[ALL] = _WHOLE
        self._bar = BEYOND_CHANCE + math.log(seen.shape[1])  # each slice is another try

        # Where versions have followed the jump, their error shows only against their earlier one.
        mix = log_odds(expected) - log_odds(_before_each_span(expected))
        at_this_mix = _before_each_span(seen) * np.exp(np.minimum([mix, -mix], 0))
        self._evidence = np.maximum(self._against(exactly(expected)), self._against(at_this_mix))
        # What they have followed all the way was no jump, but a drift such as the daily cycle.
        error = self._direction * (log_odds(seen) - log_odds(expected))
        self._evidence *= error > math.log(_UNEXPECTED)
        totals = (seen + self._before).sum(axis=0)
        is_slice = totals < _LARGEST_SHARE * totals[ALL]
        is_slice[ALL] = True
        self._evidence *= is_slice & (self._against(self._before) > 0)
        self.jumped: Bools = self._evidence > 0

    def _against(self, usual: Tally) -> Any:
        """Return the surprise where a span stands out from `usual` as it has moved, and else 0."""
        stands = stands_out(self._seen, usual, self._units, self._factor, self._bar)
        stands &= np.sign(log_odds(self._seen) - log_odds(usual)) == self._direction
        return stands * odds_surprise(self._seen, usual, self._units)

    def cause(self) -> int | None:
        """Return the index of the slice that best explains a jump, if there is any."""
        if not self.jumped.any():
            return None
        index = int(self._evidence.max(axis=1).argmax())
        to_beat = self._evidence[index].max() * (_NEWCOMERS_PART if index == ALL else 1)
        shown = self._seen.sum(axis=0)
        earlier = self._before.sum(axis=0)
        has_surged = shown * earlier[ALL] > _SURGE * earlier * shown[ALL]
        surprise = odds_surprise(self._seen, self._before[:, [index]], self._units)
        of_newcomers = (surprise * has_surged).max(axis=1) * ~self.jumped.any(axis=1)
        if of_newcomers.max() > max(to_beat, self._bar / 2):
            return int(of_newcomers.argmax())
        return index

    def change(self, index: int, earlier: Jump | None) -> Change:
        """Describe a slice's jump."""
        span = self._evidence[index].argmax()
        # A short past says little, so it is drawn towards the usual rate.
        usual = self._before[:, ALL] + 1
        pasts = log_odds(self._before[:, index] + _PRIOR_CLICKS * usual / usual[0])
        # A past may have the start of the jump, and the served version may have learnt it.
        rates = np.append(pasts[self.jumped[index]], log_odds(self._expected[:, index, span]))
        before = rates.min() if self._direction[index, span] > 0 else rates.max()
        is_return = False
        if earlier:
            former = np.reshape([earlier.rate, 1 - earlier.rate], (2, 1, 1))
            goes_beyond = self._against(exactly(former * self._seen.sum(axis=0)))
            is_return = not goes_beyond[index, span]
        return Change(float(before), float(log_odds(self._seen[:, index, span])), is_return)


def _before_each_span(counts: Tally) -> Tally:
    """Return the part of the window that is older than each span."""
    return (counts[..., -1:] - counts).clip(0)


def _commonest(batches: Sequence[LabelledRows]) -> Hashes:
    """Return the keys that a sample of the examples has most often."""
    labels = column(batches, "labels")
    newest_clicks = np.flatnonzero(labels)[-_SAMPLED_ROWS:]
    picked = np.union1d(newest_clicks, spread(np.arange(len(labels)), _SAMPLED_ROWS))
    keys, counts = np.unique(features_at(batches, picked).keys, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:_MOST_WATCHED]
    return np.asarray(keys[order[counts[order] >= _FEWEST_SIGHTINGS]])


def _counter(keys: Hashes, batches: Sequence[Features]) -> ValueCounter:
    """Return a counter in which each key's index is its number."""
    watched = Indexed.of(Rows(keys, np.empty((len(keys), 1), np.float32)))
    starts = np.cumsum(np.concatenate([[0], *(np.diff(features.starts) for features in batches)]))
    numbers = np.empty(starts[-1], np.int32)
    filled = 0
    for features in batches:
        filled = _number_entries(watched, features, numbers, filled)
    return ValueCounter(starts, numbers, len(keys))


@kernel
def _number_entries(watched: Indexed, features: Features, numbers: Any, filled: int) -> int:
    """Append the index of each entry's key, or 0. Return how many `numbers` has then."""
    for entry in range(features.starts[0], features.starts[-1]):
        index = find(watched, features.keys[entry])
        numbers[filled] = index if index > 0 and features.values[entry] > 0 else 0
        filled += 1
    return filled
