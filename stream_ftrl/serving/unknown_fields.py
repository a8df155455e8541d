"""Finds the events and candidates of which the model reads nothing, though they hold something.

They would all get one prediction. It goes by the names of fields alone, so new values are sound,
and so is an event that is merely empty. Its features clear most rows, and the rest are read again.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bools, Bytes, Features, Ints
from stream_ftrl.config.events import POSITION, WHOLE_EVENT, prefix_of
from stream_ftrl.events.canonical import NOWHERE, hash_buffer, new_text, unescape
from stream_ftrl.events.features import field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.listing import fields_at, value_at
from stream_ftrl.events.parse_errors import MAX_NAME_BYTES
from stream_ftrl.events.paths import (
    array_in,
    find,
    first_field,
    is_within,
    new_stack,
    next_field,
    packed,
)
from stream_ftrl.events.scanner import ARRAY, NULL, OBJECT, POINT, Tape, new_tape, scan
from stream_ftrl.events.xxh64 import NO_SEED
from stream_ftrl.kernels import inline, kernel, subroutine
from stream_ftrl.snapshots.weights.file import Header

# MERGED: Names the fields of an event of which a model reads none.
#
# It is a kernel since each item of a slate repeats the context, so a request has millions of fields.

_NAMED, _LONGEST_NAME = 3, 60
_OPEN = ord("[")
_POSITION = np.frombuffer(POSITION.encode(), np.uint8)
_READ, _NO_FIELDS = -1, -2


class _Names(NamedTuple):
    path: Bytes
    read: NDArray[np.uint32]
    """Sorted ids of the fields that are read, and of those that hold one."""
    harmless: Blobs


class _Work(NamedTuple):
    tape: Tape
    name: Bytes
    stack: Ints
    strays: Bytes
    """A row for each name, padded with 0xFF, which no text has."""


class UnknownFields:
    def __init__(
        self, path: str, listed: Sequence[str], learnt: Iterable[int], harmless: Sequence[str]
    ) -> None:
        holders = [name[: end.start()] for name in listed for end in re.finditer(r"[.[]|$", name)]
        read = np.array(sorted({*learnt, *map(field_id, holders)}), np.uint32)
        self._names = _Names(np.frombuffer(path.encode(), np.uint8), read, packed(harmless))

    def of(self, event: bytes, item: str) -> list[str]:
        """The first few, or none if a field is read. If the item has fields, only they count."""
        strays = np.empty((_NAMED, 4 * _LONGEST_NAME), np.uint8)
        stack = new_stack()
        work = _Work(new_tape(len(event)), new_text(len(event)), stack, strays)
        data, scope = np.frombuffer(event, np.uint8), np.frombuffer(item.encode(), np.uint8)
        found = strays[: max(_find(data, scope, self._names, work), 0)]
        return [name.tobytes().decode(errors="ignore")[:_LONGEST_NAME] for name in found]


@kernel
def _find(data: Bytes, item: Bytes, names: _Names, work: _Work) -> int:
    if scan(data, 0, len(data), work.tape):
        return _NO_FIELDS
    root = find(data, work.tape, 0, names.path, work.name)
    if root == NOWHERE or work.tape[root].kind != OBJECT:
        return _NO_FIELDS
    count = _walk(data, root, item, names, work)
    return _walk(data, root, item[:0], names, work) if count == _NO_FIELDS else count


@subroutine
def _walk(data: Bytes, root: int, scope: Bytes, names: _Names, work: _Work) -> int:
    """How many strays it has noted among the fields within the scope."""
    tape, name, stack, strays = work
    count = _NO_FIELDS
    walk = first_field(tape, root)
    while walk.at < walk.stop:
        node = tape[walk.at]
        size = unescape(data, node.name_start, node.name_end, name, walk.prefix)
        inner_prefix = min(size, MAX_NAME_BYTES) + 1  # a longer name is no feature's
        walk = next_field(tape, walk, stack, node.kind == OBJECT, inner_prefix)
        if node.kind == OBJECT:
            name[inner_prefix - 1] = POINT
            continue
        if len(scope) and not _is_within(name[:size], scope):
            continue
        if _has(names.read, np.uint32(hash_buffer(name, size, NO_SEED))):
            return _READ
        count = max(count, 0)
        if count < _NAMED and node.kind != NULL and not _is_harmless(name[:size], names.harmless):
            for place in range(strays.shape[1]):
                strays[count, place] = name[place] if place < size else 0xFF
            count += 1
    return count


@inline
def _has(ids: NDArray[np.uint32], wanted: np.uint32) -> bool:
    low, high = 0, len(ids)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ids[middle] < wanted else (low, middle)
    return bool(low < len(ids) and ids[low] == wanted)


@subroutine
def _is_harmless(name: Bytes, harmless: Blobs) -> bool:
    for each in range(len(harmless.starts)):
        if _is_within(name, harmless.data[harmless.starts[each] : harmless.ends[each]]):
            return True
    return _is_within(name[max(len(name) - len(_POSITION), 0) :], _POSITION)


@subroutine
def _is_within(name: Bytes, parent: Bytes) -> bool:
    size = len(parent)
    if len(name) < size or (len(name) > size and name[size] != POINT and name[size] != _OPEN):
        return False
    at = 0
    while at < size and name[at] == parent[at]:
        at += 1
    return at == size


class Unread:
    def __init__(self, header: Header, hasher: Hasher) -> None:
        spec, self._hasher, self._each = header.spec, hasher, header.spec.each
        self._path = "" if spec.path == WHOLE_EVENT else spec.path
        self._names = [name for name in spec.inputs if not header.is_position(name)]
        ignored = [name for name, field in spec.fields.items() if field.kind == "ignore"]
        crosses = {name: field.of for name, field in spec.fields.items() if field.of}
        self._crosses = set(map(field_id, crosses))
        self._learnt = set(header.learnt_fields) - set(map(field_id, header.first_places))
        self._learnt -= self._crosses
        self._strays = UnknownFields(
            self._path, self._names, self._learnt, [*ignored, *header.first_places]
        )
        self._reads_all = spec.takes_others and not header.learnt_fields
        self._own = self._of_events = _array({*map(field_id, self._names), *self._learnt})

        # A slate's context is always there, so each item needs a field of its own.
        prefix = prefix_of(spec.path)
        item = spec.each.removeprefix(prefix) if spec.each and spec.each.startswith(prefix) else ""
        of_items = {name for name in self._names if item and is_within(name, item)}
        self._item = item if of_items else ""
        if names := of_items or (set() if spec.takes_others else set(self._names)):
            names |= {name for name, parts in crosses.items() if names.intersection(parts)}
            self._of_events = _array(map(field_id, names))

    def events(self, events: Blobs, features: Features) -> list[int]:
        """The rows to refuse. `features` has one for each event."""
        if self._reads_all:
            return []
        rows = np.flatnonzero(_lacking(features, self._of_events)).tolist()
        return [row for row in rows if self.cause(events.item(row))]

    def doubts(self, apart: Features) -> Bools:
        """The candidates that `events` might refuse, once merged over the first row."""
        lacking = _lacking(apart, self._of_events)
        return (
            lacking[1:]
            if lacking[0] and not self._reads_all
            else np.zeros(apart.size - 1, np.bool_)
        )

    def cause(self, event: bytes) -> str | None:
        return self._cause(event, self._item)

    def candidates(self, events: Blobs, apart: Features) -> Iterator[tuple[int, str]]:
        """The places to refuse, and why. The context is the first event, and the first row."""
        lacking = np.diff(apart.starts) == 0 if self._reads_all else _lacking(apart, self._own)
        if not lacking[1:].any():
            return
        if self._crosses:  # one that the context lacks has a part from the candidate
            shared = self._hasher.hash(events.take(np.zeros(1, np.int64)))[0].fields
            lacking &= _lacking(apart, _array(self._crosses - set(shared.tolist())))
        needed = self._leaves_some_out(events.item(0))
        for place in np.flatnonzero(lacking[1:]).tolist():
            candidate = events.item(place + 1)
            if self._each and (slate := value_at(candidate, self._each)) and slate.kind == ARRAY:
                continue  # its item is judged as an event
            if value_at(candidate, self._path):
                if needed and (cause := self._cause(candidate)):
                    yield place, cause
            elif any(fields_at(candidate)):
                yield place, f"it has no {self._path!r}, the object that holds the features"

    def _leaves_some_out(self, context: bytes) -> bool:
        """If it does not, the model has nothing to ask of a candidate."""
        given = {field_id(name) for name, _ in fields_at(context, self._path)}
        wanted = {field_id(array_in(name) or name) for name in self._names}
        return not given >= wanted | (self._learnt - set(map(field_id, self._names)))

    def _cause(self, event: bytes, item: str = "") -> str | None:
        if self._reads_all or not (strays := self._strays.of(event, item)):
            return None
        return (
            f"none of its fields is a feature of the model (it has {', '.join(map(repr, strays))})"
        )


def _array(ids: Iterable[int]) -> NDArray[np.uint32]:
    return np.fromiter(ids, np.uint32)


def _lacking(features: Features, ids: NDArray[np.uint32]) -> Bools:
    """Which rows have none of these fields."""
    lacking = np.empty(features.size, np.bool_)
    _mark_lacking(features.starts, features.fields, ids, lacking)
    return lacking


@kernel
def _mark_lacking(
    starts: Ints, fields: NDArray[np.uint32], ids: NDArray[np.uint32], lacking: Bools
) -> None:
    for row in range(len(lacking)):
        entry, found = starts[row], False
        while entry < starts[row + 1] and not found:
            for wanted in ids:
                found |= wanted == fields[entry]
            entry += 1
        lacking[row] = not found
