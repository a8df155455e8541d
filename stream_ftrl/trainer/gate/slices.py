"""Counts the window by slice. A *slice* is the examples with one feature value.

The traffic as a whole is a slice too. Its key is `ALL`, and since keys ascend, so is its index.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stream_ftrl.batches import Bools, Features, Hashes, LabelledRows
from stream_ftrl.kernels import kernel
from stream_ftrl.metrics.chance import Tally
from stream_ftrl.metrics.recent import column, features_at, most_sampled, spread
from stream_ftrl.metrics.values import ALL, ValueCounter
from stream_ftrl.snapshots.weights.log import SliceHistory
from stream_ftrl.snapshots.weights.rows import Indexed, Rows, find
from stream_ftrl.trainer.gate.labels import Column, Labels

_SAMPLED_ROWS = 1000  # of the newest clicks, where a flood shows, and of all examples
_FEWEST_SIGHTINGS = 3
_MOST_WATCHED = 4000
_REMEMBERED = 1000  # slices: every manifest has them
_MEMORY = 3000  # clicks, over which the counts decay once they have left the window


class SliceCounts:
    """The counts of the commonest values of all fields: in the window, and before it."""

    def __init__(self, batches: Sequence[LabelledRows], also: Sequence[int]) -> None:
        """The keys in `also` are counted even if they are rare."""
        self._features = [rows.features for rows in batches]
        self.keys = np.union1d(_commonest(batches), np.array([ALL, *also], np.uint64))
        self._counter = _counter(self.keys, self._features)
        columns = (column(batches, name) for name in ("labels", "weights", "requests"))
        self.all_units = self._counter.units(*columns)
        """By label and slice: what one request adds to a count."""

    def units(self, key: int) -> Tally:
        return self.all_units[:, self.keys.searchsorted(np.uint64(key))]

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

    def by_span(self, labels: Labels, counts: Tally) -> Tally:
        """Sum each example's counts by label, slice and span."""
        return self._counter.sums(counts, labels.spans).cumsum(axis=2)


def _commonest(batches: Sequence[LabelledRows]) -> Hashes:
    """Return the keys that a sample of the examples has most often."""
    labels = column(batches, "labels")
    size = min(_SAMPLED_ROWS, most_sampled(batches) // 2)
    newest_clicks = np.flatnonzero(labels)[-size:]
    picked = np.union1d(newest_clicks, spread(np.arange(len(labels)), size))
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
