"""Where features live: a row for each, their factor vectors, and an index from key to row.

One block of memory is reserved for the whole budget; the system backs it as it is touched. Rows
fill it from the bottom, one for each feature, and factor vectors from the top:

    | row 0 | row 1 | ... ->                 <- ... | vector 2 | vector 1 |

Both stay dense and in order of arrival. So nothing is copied to grow, any mix of the two fits the
same budget, a checkpoint is a plain copy, and the bytes depend only on the examples learnt.

The index holds nothing that the rows do not. It is rebuilt when it fills or rows move, it is never
saved, and its size has no effect on the model.
"""

from functools import cache
from typing import Any, NamedTuple, Self, cast

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bytes, Features, Ints
from stream_ftrl.config.base import format_size
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.errors import SettingsError
from stream_ftrl.kernels import inline, kernel, prefetch
from stream_ftrl.model.admission import Admission, admits
from stream_ftrl.model.tuning import Tuner

ABSENT = -1
"""In place of a row or a vector that the model lacks."""
LOOKAHEAD = 24
"""How many keys ahead memory is asked for: enough to hide a trip to RAM."""
LAST_SECOND = 2**32 - 1
"""The latest time that a row's `seen` can hold."""

CACHE_LINE = 64
INDEX_BYTES_A_ROW = 5  # at its largest, the index has five cells of 4 bytes for every four rows

ROW = np.dtype(
    [
        ("key", "<u8"),
        ("z", "<f8"),  # in float32, a busy feature's z would round small gradients away
        ("root_n", "<f4"),
        ("seen", "<u4"),  # when it was last learnt, by the model's clock, in seconds
        ("vector", "<i4"),  # its vector's number from 1, or minus its count toward earning one
        ("field", "u1"),  # its field's number in the tuner
        ("w_trace", "<f4"),  # r of `ftrl.step_with_decay`
        ("n_trace", "<f4"),  # and f
    ]
)
COUNTS = np.dtype(
    [
        ("examples", "<i8"),
        ("watermark", "<i8"),  # the event time up to which the model has learnt
        ("rows", "<i8"),
        ("vectors", "<i8"),
        ("nonzero_rows", "<i8"),
        ("nonzero_vectors", "<i8"),
        ("evicted", "<i8"),
        ("expired", "<i8"),
        ("left_out", "<f8"),  # negatives that sampling drops for each that it keeps: W - 1
        ("clock", "<i8"),  # event time without its gaps: see `clock.py`
        ("allowance_used", "<i8"),
    ]
)


@cache
def vector_dtype(factors: int) -> np.dtype[np.void]:
    """Return the record of a factor vector. With 8 factors, it is exactly one cache line.

    A linear model has the type but never a vector.
    """
    shape = (max(factors, 1),)
    return np.dtype([("z", "<f4", shape), ("root_n", "<f4", shape)])


def block_bytes(settings: ModelSettings) -> int:
    """Return what the budget leaves for rows and vectors, beside the filter and a full index."""
    available = settings.memory_budget - settings.admission.filter_bytes - CACHE_LINE
    size = available * ROW.itemsize // (ROW.itemsize + INDEX_BYTES_A_ROW)
    return size - size % vector_dtype(settings.factors).itemsize


def reserve_block(size: int, settings: ModelSettings) -> Bytes:
    """Return zeros that begin with a cache line. They take memory only as they are touched."""
    try:
        block = np.zeros(size + CACHE_LINE, np.uint8)
    except MemoryError:
        budget = format_size(settings.memory_budget)
        raise SettingsError(f"model.memory_budget: cannot reserve {budget} here") from None
    aligned_start = -block.ctypes.data % CACHE_LINE
    return block[aligned_start : aligned_start + size]


class Index(NamedTuple):
    """Finds a key's row: a hash table of 32-bit cells, with linear probing.

    A cell is 0 when empty. Otherwise its low bits hold a row number plus one. The bits left over
    hold the *tag*, a part of the key's hash, so a search seldom reads a wrong row. The row has the
    whole key, so two features never share one.
    """

    cells: NDArray[np.uint32]
    row_mask: int
    """The low bits of a cell."""

    @classmethod
    def empty(cls, size: int) -> Self:
        return cls(np.zeros(size, np.uint32), 2 ** size.bit_length() - 1)

    @classmethod
    def with_capacity(cls, rows: int, most_rows: int) -> Self:
        """Return an empty index for so many rows, of a table that can have `most_rows`."""
        two_fifths_full = 5 * rows // 2
        largest = 5 * most_rows // 4
        return cls.empty(min(two_fifths_full, largest) + 2)

    def fits(self, rows: int, most_rows: int) -> bool:
        """Call `has_capacity` from Python."""
        return bool(cast(Any, has_capacity).py_func(self, rows, most_rows))

    def fill(self, rows: Any) -> None:
        """Enter the key of each of these records."""
        _index_all_rows(self, rows)


class Store(NamedTuple):
    """The table as kernels see it. `rows` and `vectors` each span the whole block."""

    lookup: Index
    rows: Any
    vectors: Any
    """Vector number j is `vectors[-j]`."""
    counts: Any
    """One record of COUNTS."""
    admission: Admission
    tuner: Tuner
    block_bytes: int
    """What the budget allows."""


class Table:
    """Owns the block and the index, and does for a `Store` what needs an allocation."""

    def __init__(self, settings: ModelSettings, least_bytes: int = 0) -> None:
        """Reserve the block. `least_bytes` lets a model of an older format open whole."""
        vector = vector_dtype(settings.factors)
        allowed = block_bytes(settings)
        size = max(allowed, least_bytes + -least_bytes % vector.itemsize)
        block = reserve_block(size, settings)
        self.store = Store(
            lookup=Index.empty(1),
            rows=block[: size - size % ROW.itemsize].view(ROW),
            vectors=block.view(vector),
            counts=np.zeros(1, COUNTS),
            admission=Admission.of(settings.admission),
            tuner=Tuner.new(),
            block_bytes=allowed,
        )
        self.counts = self.store.counts[0]
        self.layout_changes = 0
        """How often rows have gone, or have changed without being learnt."""

    @property
    def size(self) -> int:
        """The number of rows in use."""
        return int(self.counts["rows"])

    @property
    def rows(self) -> NDArray[np.void]:
        """The rows in use, oldest first."""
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
        """All that counts against the budget: also the index and the admission filter."""
        store = self.store
        return self.used_bytes + store.lookup.cells.nbytes + store.admission.counters.nbytes

    def reindex(self, extra: int = 0) -> None:
        """Build the index afresh, with capacity for at least `extra` more rows."""
        index = Index.with_capacity(self.size + extra, len(self.store.rows))
        self.store = self.store._replace(lookup=index)  # frees the old one before this is filled
        index.fill(self.rows)

    def reserve(self, extra: int) -> None:
        """Grow the index unless it has capacity for `extra` more rows."""
        if not self.store.lookup.fits(self.size + extra, len(self.store.rows)):
            self.reindex(extra)

    def locate(self, features: Features, learnt: bool) -> Ints:
        """Return each entry's row number, or ABSENT, for learners that keep their own coefficients.

        New features of examples that are `learnt` enter while they fit, and no row ever moves.
        """
        self.reserve(len(features.keys))
        rows = np.empty(len(features.keys), np.int64)
        _locate(self.store, features, learnt, rows)
        return rows


# Rows


@inline
def used_bytes(store: Store) -> int:
    """Return how much of the block is taken."""
    counts = store.counts[0]
    return int(counts.rows * store.rows.itemsize + counts.vectors * store.vectors.itemsize)


@inline
def find_or_admit(store: Store, key: np.uint64) -> int:
    """Return the key's row, which is new if the feature is admitted now, or else ABSENT."""
    number: int = find_row(store.lookup, store.rows, key)
    if number != ABSENT or used_bytes(store) + store.rows.itemsize > store.block_bytes:
        return number
    if not admits(store.admission, key, store.counts[0].examples):
        return ABSENT
    number = int(store.counts[0].rows)
    store.counts[0].rows += 1
    row = store.rows[number]
    row.key = key
    row.z = row.root_n = row.w_trace = row.n_trace = 0.0
    row.seen = row.vector = row.field = 0
    index_row(store.lookup, key, number)
    return number


@kernel
def _locate(store: Store, features: Features, learnt: bool, rows: Ints) -> None:
    counts = store.counts[0]
    for example in range(len(features.starts) - 1):
        for entry in range(features.starts[example], features.starts[example + 1]):
            key = features.keys[entry]
            if learnt:
                rows[entry] = find_or_admit(store, key)
            else:
                rows[entry] = find_row(store.lookup, store.rows, key)
        counts.examples += learnt


# The index


@inline
def has_capacity(index: Index, rows: int, most_rows: int) -> bool:
    """Return False if so many rows would fill over two thirds of an index that may still grow."""
    cells = len(index.cells)
    return bool(3 * rows <= 2 * cells or 4 * cells >= 5 * most_rows)


@inline
def prefetch_cell(index: Index, key: np.uint64) -> None:
    """Start loading the cell that a search for this key will read first."""
    home, _ = _home_and_tag(index, key)
    prefetch(index.cells, home)


@inline
def guess_row(index: Index, key: np.uint64) -> int:
    """Return the row that is most likely the key's, or ABSENT, without reading any row."""
    at, tag = _home_and_tag(index, key)
    while True:
        cell = np.int64(index.cells[np.uint64(at)])
        if cell & ~index.row_mask == tag or cell == 0:
            return int(cell & index.row_mask) - 1
        at = _next_cell(index, at)


@inline
def find_row(index: Index, rows: Any, key: np.uint64) -> int:
    """Return the key's row, or ABSENT."""
    at, tag = _home_and_tag(index, key)
    while True:
        cell = np.int64(index.cells[np.uint64(at)])
        row = int(cell & index.row_mask) - 1
        if cell == 0 or (cell & ~index.row_mask == tag and rows[row].key == key):
            return row
        at = _next_cell(index, at)


@inline
def index_row(index: Index, key: np.uint64, row: int) -> None:
    """Enter a key that the index lacks."""
    at, tag = _home_and_tag(index, key)
    while index.cells[np.uint64(at)] != 0:
        at = _next_cell(index, at)
    index.cells[np.uint64(at)] = tag | (row + 1)


@kernel
def _index_all_rows(index: Index, rows: Any) -> None:
    for row in range(len(rows)):
        prefetch_cell(index, rows[min(row + LOOKAHEAD, len(rows) - 1)].key)
        index_row(index, rows[row].key, row)


@inline
def _home_and_tag(index: Index, key: np.uint64) -> tuple[int, int]:
    """Return the cell at which a search for the key starts, and the key's tag."""
    bits = key * np.uint64(0x9E3779B97F4A7C15)
    home = (bits >> np.uint64(32)) * np.uint64(len(index.cells)) >> np.uint64(32)
    tag = int(np.int64(bits)) & 0xFFFFFFFF & ~index.row_mask
    return int(np.int64(home)), tag


@inline
def _next_cell(index: Index, at: int) -> int:
    return at + 1 if at + 1 < len(index.cells) else 0
