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
_FEW = 2**20  # rows: so many on top cost little, however small the base is
Count: TypeAlias = Callable[[Floats], Any]


class Rows(NamedTuple):
    """One row of `values` for each of `keys`, which ascend."""

    keys: Hashes
    values: Floats

    @classmethod
    def sort(cls, keys: Hashes, values: Floats, in_place: bool = False) -> Self:
        order = np.argsort(keys)
        if not in_place:
            return cls(keys[order], values.take(order, axis=0))
        keys[:], values[:] = keys[order], values.take(order, axis=0)
        return cls(keys, values)

    @property
    def width(self) -> int:
        return int(self.values.shape[1])

    def flat(self) -> Self:
        return self

    def read_only(self) -> "Rows":
        """As rows from a file are. Kernels would otherwise be compiled for each mix of the two."""
        return Rows(*map(_read_only, self))

    def look_up(self, keys: Hashes) -> Floats:
        """A row for each key, with zeros for one that is absent."""
        values = np.zeros((len(keys), self.width), np.float32)
        self.copy_to(values, keys)
        return values

    def copy_to(self, values: Floats, keys: Hashes) -> None:
        if len(self.keys):
            places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
            found = self.keys[places] == keys
            values[found] = self.values[places[found]]

    def total(self, count: Count) -> int:
        return int(count(self.values))

    def updated(self, delta: "Rows", keep_zeros: bool = False) -> "Rows":
        out = _room(self, delta)
        return _first(out, _overlay(self.read_only(), delta.read_only(), out, keep_zeros))


EMPTY = Rows(np.empty(0, np.uint64), np.empty((0, 1), np.float32))


class Indexed(NamedTuple):
    """Rows that kernels can search."""

    keys: Hashes
    values: Floats
    starts: NDArray[np.uint32]
    """By a key's `home`: the first row that may have it."""

    @classmethod
    def of(cls, rows: Rows) -> Self:
        rows, starts = rows.read_only(), np.empty(len(rows.keys) + 1, np.uint32)
        _index(rows.keys, starts)
        return cls(*rows, _read_only(starts))

    @classmethod
    def none(cls, width: int) -> Self:
        return cls.of(Rows(EMPTY.keys, np.empty((0, width), np.float32)))

    @property
    def rows(self) -> Rows:
        return Rows(self.keys, self.values)


@dataclass(frozen=True, eq=False)
class Layers:
    """It reads as `Rows` do, but `keys` and `values` copy the whole."""

    base: Indexed
    top: Indexed
    file: Path | None = None
    """The one that the base is mapped from."""
    _totals: dict[Count, int] = field(default_factory=dict)

    @classmethod
    def of(cls, rows: "Rows | Layers") -> "Layers":
        return rows if isinstance(rows, Layers) else cls(Indexed.of(rows), Indexed.none(rows.width))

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
        return len(self.top.keys) > max(len(self.base.keys) // 4, _FEW)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.flat())

    def flat(self) -> Rows:
        return self.base.rows.updated(self.top.rows) if len(self.top.keys) else self.base.rows

    def look_up(self, keys: Hashes) -> Floats:
        values = self.base.rows.look_up(keys)
        self.top.rows.copy_to(values, keys)
        return values

    def total(self, count: Count) -> int:
        """Of something that each row adds to, and a row of zeros does not."""
        if count not in self._totals:
            self._totals[count] = self.base.rows.total(count)
        hidden = count(self.base.rows.look_up(self.top.keys))
        return int(self._totals[count] - hidden + count(self.top.values))

    def updated(self, delta: Rows) -> "Layers":
        if not len(delta.keys):
            return self
        return replace(self, top=Indexed.of(self.top.rows.updated(delta, keep_zeros=True)))

    def with_changes(self, rows: Rows) -> "Layers":
        """As `updated`, for rows of which many are as they were."""
        differs = (self.look_up(rows.keys) != rows.values).any(axis=1)
        return self.updated(Rows(rows.keys[differs], rows.values[differs]))

    def with_rows(self, rows: Rows) -> "Layers":
        """Only these rows: on the same base, unless that would be crowded."""
        layers = replace(self, top=Indexed.of(changes(self.base.rows, rows)))
        return Layers.of(rows) if layers.is_crowded else layers


Table: TypeAlias = Rows | Layers


def share_base(one: Table, other: Table) -> bool:
    return isinstance(one, Layers) and isinstance(other, Layers) and one.base is other.base


def changes(old: Table, new: Table) -> Rows:
    if isinstance(old, Layers) and isinstance(new, Layers) and share_base(old, new):
        base, older, newer = old.base, old.top.rows, new.top.rows
    else:
        base, older, newer = Indexed.none(new.width), old.flat(), new.flat()
    out = _room(older, newer)
    return _first(out, _changes(older.read_only(), newer.read_only(), base, out))


def _read_only(array: Any) -> Any:
    view = array.view()
    view.flags.writeable = False
    return view


def _room(old: Rows, new: Rows) -> Rows:
    most = len(old.keys) + len(new.keys)  # unused pages take no memory
    return Rows(np.empty(most, np.uint64), np.empty((most, new.width), np.float32))


def _first(rows: Rows, size: int) -> Rows:
    return Rows(rows.keys[:size], rows.values[:size])


@inline
def home(key: np.uint64, homes: int) -> np.uint64:
    """Keys are hashes already, so they spread evenly, and their homes ascend with them."""
    return ((key >> np.uint64(32)) * np.uint64(homes)) >> np.uint64(32)


@inline
def find(table: Indexed, key: np.uint64) -> int:
    """The key's row, or ABSENT."""
    at, size = np.uint64(table.starts[home(key, len(table.starts))]), np.uint64(len(table.keys))
    while at < size and table.keys[at] < key:
        at += np.uint64(1)
    return int(np.int64(at)) if at < size and table.keys[at] == key else ABSENT


@kernel
def _index(keys: Hashes, starts: NDArray[np.uint32]) -> None:
    for place in range(len(starts)):
        starts[place] = 0
    for key in keys:
        starts[home(key, len(starts))] += 1
    before = 0
    for place in range(len(starts)):
        starts[place], before = before, before + int(np.int64(starts[place]))


@inline
def _comes_first(keys: Hashes, at: int, others: Hashes, other_at: int) -> bool:
    return at < len(keys) and (other_at == len(others) or keys[at] < others[other_at])


@kernel
def _changes(older: Rows, newer: Rows, base: Indexed, out: Rows) -> int:
    """A row that one side lacks is the base's."""
    (old_keys, old_values), (new_keys, new_values), (keys, values) = older, newer, out
    old = new = size = 0
    while old < len(old_keys) or new < len(new_keys):
        removed = _comes_first(old_keys, old, new_keys, new)
        added = _comes_first(new_keys, new, old_keys, old)
        keys[size] = old_keys[old] if removed else new_keys[new]
        changed, beneath = False, find(base, keys[size]) if added or removed else ABSENT
        for column in range(values.shape[1]):
            otherwise = np.float32(0) if beneath == ABSENT else base.values[beneath, column]
            before = otherwise if added else old_values[old, column]
            after = otherwise if removed else new_values[new, column]
            values[size, column] = after
            changed |= before != after
        size += changed
        old += not added
        new += not removed
    return size


@kernel
def _overlay(older: Rows, newer: Rows, out: Rows, keep_zeros: bool) -> int:
    (old_keys, old_values), (new_keys, new_values), (keys, values) = older, newer, out
    old = new = size = 0
    while old < len(old_keys) or new < len(new_keys):
        untouched = _comes_first(old_keys, old, new_keys, new)
        added = _comes_first(new_keys, new, old_keys, old)
        keys[size] = old_keys[old] if untouched else new_keys[new]
        kept = keep_zeros
        for column in range(values.shape[1]):
            value = old_values[old, column] if untouched else new_values[new, column]
            values[size, column] = value
            kept |= value != 0
        size += kept
        old += not added
        new += not untouched
    return size
