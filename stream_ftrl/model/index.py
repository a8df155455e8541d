"""Finds a key's row: a hash table of 32-bit cells, with linear probing.

A cell is 0 when empty. Otherwise its low bits hold a row number plus one, and the bits left over
hold part of the key's hash, so a probe seldom reads a wrong row. The row has the whole key, so two
features never share one. The index holds nothing that the rows do not: it is rebuilt when it
fills or rows move, it is never saved, and its size has no effect on the model.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.kernels import inline, kernel, prefetch

ABSENT = -1
LOOKAHEAD = 24
"""How many keys ahead memory is asked for: enough to hide a trip to RAM."""


class Index(NamedTuple):
    cells: NDArray[np.uint32]
    row_mask: int

    @classmethod
    def empty(cls, size: int) -> Self:
        return cls(np.zeros(size, np.uint32), 2 ** size.bit_length() - 1)


@inline
def _home_and_tag(index: Index, key: np.uint64) -> tuple[int, int]:
    bits = key * np.uint64(0x9E3779B97F4A7C15)
    home = (bits >> np.uint64(32)) * np.uint64(len(index.cells)) >> np.uint64(32)
    return int(np.int64(home)), int(np.int64(bits)) & 0xFFFFFFFF & ~index.row_mask


@inline
def expect(index: Index, key: np.uint64) -> None:
    """Start loading the cell that a probe for this key will read first."""
    prefetch(index.cells, _home_and_tag(index, key)[0])


@inline
def _after(index: Index, at: int) -> int:
    return at + 1 if at + 1 < len(index.cells) else 0


@inline
def guess(index: Index, key: np.uint64) -> int:
    """The row that is most likely the key's, or ABSENT, without reading any row."""
    at, tag = _home_and_tag(index, key)
    while True:
        cell = np.int64(index.cells[np.uint64(at)])
        if cell & ~index.row_mask == tag or cell == 0:
            return int(cell & index.row_mask) - 1
        at = _after(index, at)


@inline
def find(index: Index, rows: Any, key: np.uint64) -> int:
    """The key's row, or ABSENT."""
    at, tag = _home_and_tag(index, key)
    while True:
        cell = np.int64(index.cells[np.uint64(at)])
        row = int(cell & index.row_mask) - 1
        if cell == 0 or (cell & ~index.row_mask == tag and rows[row].key == key):
            return row
        at = _after(index, at)


@inline
def insert(index: Index, key: np.uint64, row: int) -> None:
    at, tag = _home_and_tag(index, key)
    while index.cells[np.uint64(at)] != 0:
        at = _after(index, at)
    index.cells[np.uint64(at)] = tag | (row + 1)


@kernel
def insert_all(index: Index, rows: Any) -> None:
    for row in range(len(rows)):
        expect(index, rows[min(row + LOOKAHEAD, len(rows) - 1)].key)
        insert(index, rows[row].key, row)
