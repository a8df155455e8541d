"""Picks and merges hashed rows. A kernel copies their entries, many times faster than NumPy."""

from typing import Any

import numpy as np

from stream_ftrl.batches import Features, Ints, LabelledRows
from stream_ftrl.kernels import inline, kernel


def picked(rows: LabelledRows, indexes: Ints) -> LabelledRows:
    """Return the rows at these ascending indexes. If those are all, nothing is copied."""
    if len(indexes) == rows.size:
        return rows
    starts = rows.features.starts
    features = Features.empty(len(indexes), (starts[indexes + 1] - starts[indexes]).sum())
    _merge(rows.features, rows.features, indexes, features)
    columns: Any = rows[1:]
    return LabelledRows(features, *(column[indexes] for column in columns))


def merged(first: LabelledRows, second: LabelledRows, order: Ints) -> LabelledRows:
    """Return the rows of both, in an order that numbers those of `second` after the first's."""
    features = Features.empty(len(order), len(first.features.keys) + len(second.features.keys))
    _merge(first.features, second.features, order, features)
    pairs: Any = zip(first[1:], second[1:], strict=True)
    return LabelledRows(features, *(np.concatenate(pair)[order] for pair in pairs))


@kernel
def _merge(first: Features, second: Features, order: Ints, out: Features) -> None:
    """Copy the rows into `out`. Those that follow each other in one source go together."""
    first_size = len(first.starts) - 1
    out.starts[0] = 0
    at = 0
    while at < len(order):
        row = order[at]
        count = 1
        most = min(len(order) - at, first_size - row if row < first_size else len(order))
        while count < most and order[at + count] == row + count:
            count += 1
        if row < first_size:
            _copy_rows(first, row, count, out, at)
        else:
            _copy_rows(second, row - first_size, count, out, at)
        at += count


@inline
def _copy_rows(source: Features, row: int, count: int, out: Features, at: int) -> None:
    """Copy `count` rows from `row` on, so that they begin at the row `at`."""
    start = source.starts[row]
    target = out.starts[at]
    for i in range(1, count + 1):
        out.starts[at + i] = target + source.starts[row + i] - start
    copy_entries(source, start, source.starts[row + count], out, target)


@inline
def copy_entries(source: Features, start: int, stop: int, out: Features, at: int) -> int:
    """Copy a range of entries, so that they begin at `at`. Return where they end."""
    size = stop - start
    _copy(source.keys, start, size, out.keys, at)
    _copy(source.values, start, size, out.values, at)
    _copy(source.interacts, start, size, out.interacts, at)
    _copy(source.fields, start, size, out.fields, at)
    return at + size


@inline
def _copy(source: Any, start: int, size: int, out: Any, at: int) -> None:
    for i in range(size):
        out[np.uint64(at + i)] = source[np.uint64(start + i)]
