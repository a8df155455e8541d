"""Rows of weights sorted by key, so that a delta is found, and applied, in one pass.

An absent key and a row of zeros mean the same to a prediction. So a delta holds the new value of
each row that changed, and zeros for each that was removed.

`Layers` keeps a full version's rows as they are, and on top of them those that have changed since.
A new version then costs what has changed, and shares the rest with the one before.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Floats, Hashes
from stream_ftrl.kernels import inline, kernel

ABSENT = -1
"""What `find` returns for a key that has no row."""
_FEW = 2**20  # rows: so many on top cost little, however small the base is
_CROWDED_RATIO = 4  # beyond that, a base is crowded by one row on top for so many of its own

Count: TypeAlias = Callable[[Floats], Any]
"""Counts something in rows of values, as `np.count_nonzero` does."""


class Rows(NamedTuple):
    """One row of `values` for each of `keys`, which ascend."""

    keys: Hashes
    values: NDArray[Any]
    """Float32, but for the whole numbers of a history."""

    @classmethod
    def sort(cls, keys: Hashes, values: NDArray[Any], in_place: bool = False) -> Self:
        """Return rows in the order of their keys. With `in_place`, the arrays are reused."""
        order = np.argsort(keys)
        if not in_place:
            return cls(keys[order], values.take(order, axis=0))
        keys[:] = keys[order]
        values[:] = values.take(order, axis=0)
        return cls(keys, values)

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    def flat(self) -> Self:
        """Return these rows, which unlike `Layers` have nothing to merge."""
        return self

    def read_only(self) -> "Rows":
        """Return read-only views, as rows from a file are.

        Kernels would otherwise be compiled for each mix of writable and read-only arguments.
        """
        return Rows(_read_only(self.keys), _read_only(self.values))

    def look_up(self, keys: Hashes) -> Floats:
        """Return a row for each key, with zeros for one that is absent."""
        values = np.zeros((len(keys), self.width), self.values.dtype)
        self.copy_to(values, keys)
        return values

    def copy_to(self, values: Floats, keys: Hashes) -> None:
        """Overwrite `values[i]` with the row of `keys[i]`, for each key that has one."""
        if len(self.keys):
            nearest = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
            found = self.keys[nearest] == keys
            values[found] = self.values[nearest[found]]

    def total(self, count: Count) -> int:
        return int(count(self.values))

    def updated(self, delta: "Rows", keep_zeros: bool = False) -> "Rows":
        """Return these rows with a delta's in their stead. Rows of zeros go, unless told."""
        out = _buffer_for(self, delta)
        size = _overlay(self.read_only(), delta.read_only(), out, keep_zeros)
        return _first(out, size)


EMPTY = Rows(np.empty(0, np.uint64), np.empty((0, 1), np.float32))


class Indexed(NamedTuple):
    """Rows with an index, so that kernels can `find` a key in about one step."""

    keys: Hashes
    values: NDArray[Any]
    starts: NDArray[np.uint32]
    """By a key's `home`: the first row that may have it."""

    @classmethod
    def of(cls, rows: Rows) -> Self:
        """Return the rows, not copied, with an index."""
        rows = rows.read_only()
        starts = np.empty(len(rows.keys) + 1, np.uint32)
        _index(rows.keys, starts)
        return cls(rows.keys, rows.values, _read_only(starts))

    @classmethod
    def none(cls, like: Rows = EMPTY) -> Self:
        """Return a table with no rows, of the width and the type of another."""
        return cls.of(Rows(EMPTY.keys, np.empty((0, like.width), like.values.dtype)))

    @property
    def rows(self) -> Rows:
        return Rows(self.keys, self.values)


@dataclass(frozen=True, eq=False)
class Layers:
    """A full version's rows, and on top of them those that have changed since.

    It reads as `Rows` do, but `keys` and `values` copy the whole.
    """

    base: Indexed
    top: Indexed
    """Its rows hide the base's. A row of zeros is a removal."""
    file: Path | None = None
    """The file that the base is mapped from, if any."""
    _totals: dict[Count, int] = field(default_factory=dict)
    """Of the base. All the layers on one base have the same dict, so each is counted once."""

    @classmethod
    def of(cls, rows: "Rows | Layers") -> "Layers":
        """Return plain rows as a base with nothing on top, and layers as they are."""
        return rows if isinstance(rows, Layers) else cls(Indexed.of(rows), Indexed.none(rows))

    @property
    def keys(self) -> Hashes:
        return self.flat().keys

    @property
    def values(self) -> Floats:
        return self.flat().values

    @property
    def width(self) -> int:
        return self.base.rows.width

    @property
    def is_crowded(self) -> bool:
        """Whether so much has changed that a new base would be cheaper."""
        return len(self.top.keys) > max(len(self.base.keys) // _CROWDED_RATIO, _FEW)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.flat())

    def flat(self) -> Rows:
        """Return the two layers merged into one table."""
        return self.base.rows.updated(self.top.rows) if len(self.top.keys) else self.base.rows

    def look_up(self, keys: Hashes) -> Floats:
        """Return a row for each key, with zeros for one that is absent."""
        values = self.base.rows.look_up(keys)
        self.top.rows.copy_to(values, keys)
        return values

    def total(self, count: Count) -> int:
        """Return a count over all rows, without merging. A row of zeros must count for nothing."""
        if count not in self._totals:
            self._totals[count] = self.base.rows.total(count)
        hidden = count(self.base.rows.look_up(self.top.keys))
        return int(self._totals[count] - hidden + count(self.top.values))

    def updated(self, delta: Rows) -> "Layers":
        """Return the same base, with a delta added to the top."""
        if not len(delta.keys):
            return self
        return replace(self, top=Indexed.of(self.top.rows.updated(delta, keep_zeros=True)))

    def with_changes(self, rows: Rows) -> "Layers":
        """Return what `updated` would, but put only the rows that really differ on top."""
        differs = (self.look_up(rows.keys) != rows.values).any(axis=1)
        return self.updated(Rows(rows.keys[differs], rows.values[differs]))

    def with_rows(self, rows: Rows) -> "Layers":
        """Return layers that hold just these rows: on the same base, unless that is crowded."""
        layers = replace(self, top=Indexed.of(changes(self.base.rows, rows)))
        return Layers.of(rows) if layers.is_crowded else layers


Table: TypeAlias = Rows | Layers


def share_base(one: Table, other: Table) -> bool:
    """Return whether both are layers on the very same base."""
    return isinstance(one, Layers) and isinstance(other, Layers) and one.base is other.base


def changes(old: Table, new: Table) -> Rows:
    """Return the delta that turns `old` into `new`. On one base, only the tops are compared."""
    if isinstance(old, Layers) and isinstance(new, Layers) and share_base(old, new):
        base = old.base
        older = old.top.rows
        newer = new.top.rows
    else:
        older = old.flat()
        newer = new.flat()
        base = Indexed.none(newer)
    out = _buffer_for(older, newer)
    size = _changes(older.read_only(), newer.read_only(), base, out)
    return _first(out, size)


def _read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


def _buffer_for(old: Rows, new: Rows) -> Rows:
    """Return unfilled rows, enough for any merge of the two."""
    most = len(old.keys) + len(new.keys)  # unused pages take no memory
    return Rows(np.empty(most, np.uint64), np.empty((most, new.width), new.values.dtype))


def _first(rows: Rows, size: int) -> Rows:
    return Rows(rows.keys[:size], rows.values[:size])


@inline
def home(key: np.uint64, homes: int) -> np.uint64:
    """Return a key's bucket of the index: its high bits, scaled to the number of buckets.

    Keys are hashes already, so they spread evenly, and their homes ascend with them.
    """
    return ((key >> np.uint64(32)) * np.uint64(homes)) >> np.uint64(32)


@inline
def find(table: Indexed, key: np.uint64) -> int:
    """Return the key's row, or ABSENT."""
    at = np.uint64(table.starts[home(key, len(table.starts))])
    size = np.uint64(len(table.keys))
    while at < size and table.keys[at] < key:
        at += np.uint64(1)
    return int(np.int64(at)) if at < size and table.keys[at] == key else ABSENT


@kernel
def _index(keys: Hashes, starts: NDArray[np.uint32]) -> None:
    """Fill `starts` with the number of keys whose homes come before each bucket."""
    for bucket in range(len(starts)):
        starts[bucket] = 0
    for key in keys:
        starts[home(key, len(starts))] += 1
    before = 0
    for bucket in range(len(starts)):
        count = int(np.int64(starts[bucket]))
        starts[bucket] = before
        before += count


@inline
def _comes_first(keys: Hashes, at: int, others: Hashes, other_at: int) -> bool:
    return at < len(keys) and (other_at == len(others) or keys[at] < others[other_at])


@inline
def _next_key(older: Rows, old: int, newer: Rows, new: int) -> tuple[np.uint64, bool, bool]:
    """Return the lowest key from the rows `old` and `new` on, and whether each side has it.

    This is one step of a merge. The caller then moves on in the sides that have the key.
    """
    in_older = not _comes_first(newer.keys, new, older.keys, old)
    in_newer = not _comes_first(older.keys, old, newer.keys, new)
    key = newer.keys[new] if in_newer else older.keys[old]
    return key, in_older, in_newer


@kernel
def _changes(older: Rows, newer: Rows, base: Indexed, out: Rows) -> int:
    """Write the new value of each row that differs to `out`, and return how many there are.

    Where one side lacks a row, it has the base's, or else zeros.
    """
    old = 0
    new = 0
    size = 0
    while old < len(older.keys) or new < len(newer.keys):
        key, in_older, in_newer = _next_key(older, old, newer, new)
        out.keys[size] = key
        beneath = ABSENT if in_older and in_newer else find(base, key)
        changed = False
        for column in range(out.values.shape[1]):
            otherwise = np.float32(0) if beneath == ABSENT else base.values[beneath, column]
            before = older.values[old, column] if in_older else otherwise
            after = newer.values[new, column] if in_newer else otherwise
            out.values[size, column] = after
            changed |= before != after
        size += changed  # or else the next row overwrites this one
        old += in_older
        new += in_newer
    return size


@kernel
def _overlay(older: Rows, newer: Rows, out: Rows, keep_zeros: bool) -> int:
    """Write the rows of both to `out`, the newer where both have one, and return how many."""
    old = 0
    new = 0
    size = 0
    while old < len(older.keys) or new < len(newer.keys):
        key, in_older, in_newer = _next_key(older, old, newer, new)
        out.keys[size] = key
        kept = keep_zeros
        for column in range(out.values.shape[1]):
            value = newer.values[new, column] if in_newer else older.values[old, column]
            out.values[size, column] = value
            kept |= value != 0
        size += kept  # or else the next row overwrites this one
        old += in_older
        new += in_newer
    return size
