"""Counts examples by the values that they have."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import NO_REQUEST, Bools, Hashes, Ints
from stream_ftrl.kernels import kernel
from stream_ftrl.metrics.chance import Tally

ALL = 0
"""The number of the value that every row has."""


class ValueCounter:
    """Sums columns for each value. Values are numbered from 1, and a row may have any of them."""

    def __init__(self, starts: Ints, numbers: NDArray[Any], size: int) -> None:
        """Row i has `numbers[starts[i] : starts[i + 1]]`, which are below `size`. 0 is ignored."""
        self._starts = starts
        self._numbers = numbers.astype(np.int32, copy=False)
        self._size = size

    @classmethod
    def of_entries(cls, rows: Ints, indexes: Ints, row_count: int, value_count: int) -> Self:
        """Return a counter for pairs of a row, in ascending order, and a value's index from 0."""
        return cls(rows.searchsorted(np.arange(row_count + 1)), indexes + 1, value_count + 1)

    def sums(self, columns: NDArray[Any], groups: Ints | None = None) -> NDArray[np.float64]:
        """Return the sums by column and value. With a group for each row, by that too."""
        table = np.ascontiguousarray(columns.T, np.float64)
        of_rows = np.zeros(len(table), np.int64) if groups is None else groups
        sums = np.zeros((self._size, of_rows.max(initial=0) + 1, len(columns)))
        _add(self._starts, self._numbers, of_rows, table, sums)
        by_column = np.moveaxis(sums, 2, 0)
        return by_column[..., 0] if groups is None else by_column

    def units(self, labels: Bools, weights: NDArray[Any], requests: Hashes) -> Tally:
        """Return what one request adds to each value's clicks, and to its other impressions.

        That is how many of them a request has, times their weight. A value without any has the
        unit of all rows.
        """
        request_of = _numbered(requests)
        order = np.argsort(request_of, kind="stable")
        # Of k rows with the weight w, the squared sum of the roots is w k^2, and the sum is w k.
        counted = np.stack([weights * labels, weights], dtype=np.float64)
        roots = np.ascontiguousarray(np.sqrt(counted.T))
        squares = np.zeros((self._size, len(counted)))
        parts = np.zeros_like(squares)
        latest = np.full(self._size, -1)
        _add_squares(self._starts, self._numbers, order, request_of, roots, latest, parts, squares)
        sums = self.sums(counted)
        sizes = np.divide(squares.T, sums, out=np.zeros_like(sums), where=sums > 0)
        sizes = np.where(sizes > 0, sizes, np.maximum(sizes[:, [ALL]], 1))
        heaviest = tally(labels, weights).max(axis=1, initial=1, keepdims=True)
        return np.asarray(sizes * heaviest)


def tally(labels: Bools, weights: NDArray[Any]) -> Tally:
    """Return each row's weight as a clicked impression, and as another."""
    return np.array([weights * labels, weights * ~labels], np.float64)


def _numbered(requests: Hashes) -> Ints:
    """Return the first row of each row's request. A row without a request is one of its own."""
    firsts = np.arange(len(requests))
    known = np.flatnonzero(requests != NO_REQUEST)
    _, first_rows, numbers = np.unique(requests[known], return_index=True, return_inverse=True)
    firsts[known] = known[first_rows][numbers]
    return firsts


@kernel
def _add(starts: Ints, numbers: Any, groups: Ints, table: Any, sums: Any) -> None:
    for row, group in enumerate(groups):
        for column in range(table.shape[1]):
            amount = table[row, column]
            if not amount:
                continue
            sums[ALL, group, column] += amount
            for entry in range(starts[row], starts[row + 1]):
                if numbers[entry] != ALL:
                    sums[numbers[entry], group, column] += amount


@kernel
def _add_squares(
    starts: Ints,
    numbers: Any,
    order: Ints,
    request_of: Ints,
    table: Any,
    latest: Ints,
    parts: Any,
    squares: Any,
) -> None:
    """Go through the rows request by request. `parts` has each value's sums in its `latest` one."""
    for row in order:
        for entry in range(starts[row], starts[row + 1] + 1):
            is_last = entry == starts[row + 1]
            value = ALL if is_last else numbers[entry]
            if value == ALL and not is_last:
                continue
            for column in range(table.shape[1]):
                before = parts[value, column] if latest[value] == request_of[row] else 0.0
                parts[value, column] = before + table[row, column]
                squares[value, column] += parts[value, column] ** 2 - before**2
            latest[value] = request_of[row]
