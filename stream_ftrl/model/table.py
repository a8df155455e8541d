"""Where features live.

One block of memory is reserved for the whole budget; the system backs it as it is touched. Rows
fill it from the bottom, one for each feature, and factor vectors from the top:

    | row 0 | row 1 | ... ->                 <- ... | vector 2 | vector 1 |

Both stay dense and in order of arrival. So nothing is copied to grow, any mix of the two fits the
same budget, a checkpoint is a plain copy, and the bytes depend only on the examples learnt.
"""

from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Features, Ints
from stream_ftrl.config.base import format_size
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.errors import SettingsError
from stream_ftrl.kernels import inline, kernel, prefetch
from stream_ftrl.model.admission import Admission, admits
from stream_ftrl.model.tuning import Tuner

# MERGED: Finds a key's row: a hash table of 32-bit cells, with linear probing.
#
# A cell is 0 when empty. Otherwise its low bits hold a row number plus one, and the bits left over
# hold part of the key's hash, so a probe seldom reads a wrong row. The row has the whole key, so two
# features never share one. The index holds nothing that the rows do not: it is rebuilt when it
# fills or rows move, it is never saved, and its size has no effect on the model.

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
def prefetch_cell(index: Index, key: np.uint64) -> None:
    """Start loading the cell that a probe for this key will read first."""
    prefetch(index.cells, _home_and_tag(index, key)[0])


@inline
def _after(index: Index, at: int) -> int:
    return at + 1 if at + 1 < len(index.cells) else 0


@inline
def guess_row(index: Index, key: np.uint64) -> int:
    """The row that is most likely the key's, or ABSENT, without reading any row."""
    at, tag = _home_and_tag(index, key)
    while True:
        cell = np.int64(index.cells[np.uint64(at)])
        if cell & ~index.row_mask == tag or cell == 0:
            return int(cell & index.row_mask) - 1
        at = _after(index, at)


@inline
def find_row(index: Index, rows: Any, key: np.uint64) -> int:
    """The key's row, or ABSENT."""
    at, tag = _home_and_tag(index, key)
    while True:
        cell = np.int64(index.cells[np.uint64(at)])
        row = int(cell & index.row_mask) - 1
        if cell == 0 or (cell & ~index.row_mask == tag and rows[row].key == key):
            return row
        at = _after(index, at)


@inline
def index_row(index: Index, key: np.uint64, row: int) -> None:
    at, tag = _home_and_tag(index, key)
    while index.cells[np.uint64(at)] != 0:
        at = _after(index, at)
    index.cells[np.uint64(at)] = tag | (row + 1)


@kernel
def index_all_rows(index: Index, rows: Any) -> None:
    for row in range(len(rows)):
        prefetch_cell(index, rows[min(row + LOOKAHEAD, len(rows) - 1)].key)
        index_row(index, rows[row].key, row)


ROW = np.dtype(
    [
        ("key", "<u8"),
        ("z", "<f8"),  # in float32, a busy feature's z would round small gradients away
        ("root_n", "<f4"),
        ("seen", "<u4"),  # event time, in seconds
        ("vector", "<i4"),  # its vector's number from 1, or minus its count toward earning one
        ("field", "u1"),  # its field's number in the tuner
        ("trace", "<f4"),  # r and f of `fading`
        ("faded", "<f4"),
    ]
)
COUNTS = np.dtype(
    [
        (name, "<i8")
        for name in (
            "examples",
            "watermark",
            "rows",
            "vectors",
            "nonzero_rows",
            "nonzero_vectors",
            "evicted",
            "expired",
        )
    ]
)
_CACHE_LINE = 64
_INDEX_BYTES_A_ROW = (
    5  # a 4-byte cell. The index grows at two thirds full, until the budget stops it
)


@cache
def vector_dtype(factors: int) -> np.dtype[np.void]:
    """With 8 factors, exactly one cache line. A linear model has the type but never a vector."""
    shape = (max(factors, 1),)
    return np.dtype([("z", "<f4", shape), ("root_n", "<f4", shape)])


class Store(NamedTuple):
    """The table as kernels see it. `rows` and `vectors` each span the whole block."""

    lookup: Index
    rows: Any
    vectors: Any
    counts: Any
    """One record of COUNTS."""
    admission: Admission
    tuner: Tuner
    block_bytes: int
    """What the budget allows."""


def block_bytes(settings: ModelSettings) -> int:
    room = settings.memory_budget - settings.admission.filter_bytes - _CACHE_LINE
    size = room * ROW.itemsize // (ROW.itemsize + _INDEX_BYTES_A_ROW)
    return size - size % vector_dtype(settings.factors).itemsize


class Table:
    def __init__(self, settings: ModelSettings, least_bytes: int = 0) -> None:
        """`least_bytes` lets a saved model open whole, though its rows have grown since."""
        vector, allowed = vector_dtype(settings.factors), block_bytes(settings)
        size = max(allowed, least_bytes + -least_bytes % vector.itemsize)
        try:
            block = np.zeros(size + _CACHE_LINE, np.uint8)
        except MemoryError:
            budget = format_size(settings.memory_budget)
            raise SettingsError(f"model.memory_budget: cannot reserve {budget} here") from None
        block = block[-block.ctypes.data % _CACHE_LINE :][:size]
        self.store = Store(
            Index.empty(1),
            block[: size - size % ROW.itemsize].view(ROW),
            block.view(vector),
            np.zeros(1, COUNTS),
            Admission.of(settings.admission),
            Tuner.new(),
            allowed,
        )
        self.counts, self.layout_changes = self.store.counts[0], 0
        """How often rows have gone, or have changed without being learnt."""

    @property
    def size(self) -> int:
        return int(self.counts["rows"])

    @property
    def rows(self) -> NDArray[np.void]:
        rows: NDArray[np.void] = self.store.rows
        return rows[: self.size]

    @property
    def vectors(self) -> NDArray[np.void]:
        """The vectors in use, newest first: vector number j is `vectors[-j]`."""
        vectors: NDArray[np.void] = self.store.vectors
        return vectors[len(vectors) - self.counts["vectors"] :]

    @property
    def used_bytes(self) -> int:
        """How much of the block is taken."""
        return self.rows.nbytes + self.vectors.nbytes

    @property
    def total_bytes(self) -> int:
        return (
            self.used_bytes + self.store.lookup.cells.nbytes + self.store.admission.counters.nbytes
        )

    def reindex(self, extra: int = 0) -> None:
        """Build the index afresh, with room for at least `extra` more rows."""
        size = min(5 * (self.size + extra) // 2, 5 * len(self.store.rows) // 4) + 2
        self.store = self.store._replace(lookup=Index.empty(size))  # frees the old one first
        index_all_rows(self.store.lookup, self.rows)

    def reserve(self, extra: int) -> None:
        """Make sure that the index has room for `extra` more rows."""
        cells = len(self.store.lookup.cells)
        if 3 * (self.size + extra) > 2 * cells and 4 * cells < 5 * len(self.store.rows):
            self.reindex(extra)

    def locate(self, features: Features, learnt: bool) -> Ints:
        """Each entry's row number, or ABSENT, for learners that keep their own coefficients.

        New features of examples that are `learnt` enter while there is room, and no row ever moves.
        """
        self.reserve(len(features.keys))
        rows = np.empty(len(features.keys), np.int64)
        _locate(self.store, features, learnt, rows)
        return rows


@inline
def used_bytes(store: Store) -> int:
    counts = store.counts[0]
    return int(counts.rows * store.rows.itemsize + counts.vectors * store.vectors.itemsize)


@inline
def index_has_room(store: Store, extra: int) -> bool:
    cells = len(store.lookup.cells)
    return bool(3 * (store.counts[0].rows + extra) <= 2 * cells or 4 * cells >= 5 * len(store.rows))


@inline
def find_or_admit(store: Store, key: np.uint64) -> int:
    """The key's row, which is new if the feature is admitted now, or ABSENT."""
    number: int = find_row(store.lookup, store.rows, key)
    if number != ABSENT or used_bytes(store) + store.rows.itemsize > store.block_bytes:
        return number
    if not admits(store.admission, key, store.counts[0].examples):
        return ABSENT
    number = int(store.counts[0].rows)
    store.counts[0].rows += 1
    row = store.rows[number]
    row.key, row.z, row.root_n, row.seen, row.vector, row.field = key, 0.0, 0.0, 0, 0, 0
    row.trace = row.faded = 0.0
    index_row(store.lookup, key, number)
    return number


@kernel
def _locate(store: Store, features: Features, learnt: bool, rows: Ints) -> None:
    counts = store.counts[0]
    for example in range(len(features.starts) - 1):
        for entry in range(features.starts[example], features.starts[example + 1]):
            key = features.keys[entry]
            rows[entry] = (
                find_or_admit(store, key) if learnt else find_row(store.lookup, store.rows, key)
            )
        counts.examples += learnt
