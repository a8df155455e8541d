"""Clicks and impressions for the commonest values of every field, in one pass over the evidence."""

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Floats, Hashes, Ints
from stream_ftrl.kernels import kernel
from stream_ftrl.publishing.evidence import EvidenceBatch
from stream_ftrl.publishing.label_sample import Column

ALL = 0
"""The key of the slice that has every example."""
_MOST_COMMON, _SAMPLED_ROWS, _FEWEST_SIGHTINGS = 4000, 1000, 3
_FEWEST_ROWS = 50
_LOW_BITS = 48  # the other 16 index the keys


class SliceCounts:
    def __init__(self, batches: list[EvidenceBatch], also: list[int]) -> None:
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


def _commonest(batches: list[EvidenceBatch]) -> Hashes:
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
            for place in range(homes[home], homes[home + 1]):
                if watched[place] == keys[entry] and values[entry] > 0:
                    for column in range(table.shape[1]):
                        sums[place, span, column] += table[row, column]
