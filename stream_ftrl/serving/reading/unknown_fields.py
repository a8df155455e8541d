"""Finds the events and candidates of which the model reads nothing, though they hold something.

They would all get one prediction, so scorers refuse them, unless another model of a `Chooser` reads
them. It goes by the names of fields alone, so new values are valid, and so is an empty event.

A row's hashed features clear most events. The rest are read again, to name their unknown fields.
That is a kernel since each item of a slate repeats the context, so a request has millions of them.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bools, Bytes, Features, Ints
from stream_ftrl.config.events import POSITION, WHOLE_EVENT
from stream_ftrl.events.candidates import Scanned
from stream_ftrl.events.canonical import NOWHERE, hash_buffer, new_text, unescape
from stream_ftrl.events.features import field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.listing import fields_at, value_at
from stream_ftrl.events.parse_errors import MAX_NAME_BYTES
from stream_ftrl.events.paths import (
    Walk,
    array_in,
    find,
    first_field,
    is_within,
    new_stack,
    next_field,
    packed,
)
from stream_ftrl.events.scanner import ARRAY, NULL, OBJECT, POINT, STRING, Tape, new_tape, scan
from stream_ftrl.events.xxh64 import NO_SEED
from stream_ftrl.kernels import inline, kernel, subroutine
from stream_ftrl.snapshots.weights.file import Header

_MOST_NAMED = 3  # fields in one message
_LONGEST_NAME = 60  # characters of each
_PADDING = 0xFF  # no UTF-8 has this byte
_OPEN = ord("[")
_COMMA = ord(",")
_SPACE = ord(" ")
_POSITION = np.frombuffer(POSITION.encode(), np.uint8)
# In place of a count of unknown fields.
_SOME_READ = -1
_NO_FIELDS = -2


class _Names(NamedTuple):
    """The model's fields, in the form that kernels read."""

    path: Bytes
    read: NDArray[np.uint32]
    """Sorted ids of the fields that are read, and of those that hold one."""
    harmless: Blobs
    """The fields that are not read, but are expected."""


class _Work(NamedTuple):
    tape: Tape
    name: Bytes
    stack: Ints
    unknown: Bytes
    """A padded row for the name of each unknown field."""

    @classmethod
    def new(cls, scanned_bytes: int, longest: int) -> Self:
        """Return the buffers for events of up to `longest` bytes, and a tape for so many."""
        unknown = np.empty((_MOST_NAMED, 4 * _LONGEST_NAME), np.uint8)
        return cls(new_tape(scanned_bytes), new_text(longest), new_stack(), unknown)


class UnknownFields:
    """Says which events a model must refuse since it knows none of their fields, and why."""

    def __init__(self, header: Header, hasher: Hasher) -> None:
        spec = header.spec
        self._hasher = hasher
        self._each = spec.each
        self._path = "" if spec.path == WHOLE_EVENT else spec.path
        self._inputs = [name for name in spec.inputs if not header.is_position(name)]
        crosses = {name: field.of for name, field in spec.fields.items() if field.of}
        self._crosses = set(map(field_id, crosses))
        self._learnt = set(header.learnt_fields) - set(map(field_id, header.first_places))
        self._learnt -= self._crosses
        self._positions = len(header.first_places)
        self.reads_all = spec.takes_others and not header.learnt_fields
        """Whether any name may be one of the model's fields."""

        holders = [n[: end.start()] for n in self._inputs for end in re.finditer(r"[.[]|$", n)]
        ignored = [name for name, field in spec.fields.items() if field.kind == "ignore"]
        self._names = _Names(
            path=np.frombuffer(self._path.encode(), np.uint8),
            read=_array(sorted({*self._learnt, *map(field_id, holders)})),
            harmless=packed([*ignored, *header.first_places]),
        )

        item = spec.item
        with_positions = {*self._names.read.tolist(), *map(field_id, spec.inputs)}
        with_positions |= set(map(field_id, header.first_places))
        if item:  # under "*", a slate's own name is not among the learnt ones
            with_positions.add(field_id(item))
        self._with_positions = self._names._replace(read=_array(sorted(with_positions)))

        # The fields of which any one clears a candidate's row, and those that clear an event's.
        self._of_candidates = _array({*map(field_id, self._inputs), *self._learnt})
        self._of_events = self._of_candidates
        # A slate's context is always there, so each item needs a field of its own.
        of_items = {name for name in self._inputs if item and is_within(name, item)}
        self._item = item if of_items else ""
        names = of_items or (set() if spec.takes_others else set(self._inputs))
        if names:
            names |= {name for name, parts in crosses.items() if names.intersection(parts)}
            self._of_events = _array(map(field_id, names))

    def events(self, events: Blobs, features: Features) -> list[int]:
        """Return the rows to refuse. `features` has one for each event."""
        if self.reads_all:
            return []
        rows = np.flatnonzero(_lacking(features, self._of_events)).tolist()
        return [row for row in rows if self.cause(events.item(row))]

    def are_read(self, request: Scanned) -> Bools:
        """Return which events have a field that the model reads by name, if only a position."""
        read = np.empty(request.events.size, np.bool_)
        work = _Work.new(0, len(request.events.data))
        _flag_read(request, self._with_positions, work, read)
        return read

    def without_unread(self, request: Scanned, rows: Bools) -> Scanned:
        """Return the events, of which these have only the fields that the model reads by name."""
        data = request.events.data.copy()
        work = _Work.new(0, len(data))
        if not _erase_unread(request, rows, self._with_positions, work, data):
            return request
        data.flags.writeable = False
        return Scanned.of(request.events._replace(data=data), request.is_context)

    def cause(self, event: bytes) -> str | None:
        """Return why an event is refused, if it is."""
        return self._cause(event, self._item)

    def uncleared(self, apart: Features) -> Bools:
        """Return which rows have none of the model's own fields, other than crosses."""
        if self.reads_all:
            return np.diff(apart.starts) <= self._positions
        return _lacking(apart, self._of_candidates)

    def doubts(self, events: Blobs, apart: Features) -> Bools:
        """Return which candidates their rows do not clear. The context is the first of both."""
        lacking = self.uncleared(apart)
        if self._crosses and not self.reads_all and lacking[1:].any():
            # A cross that the context lacks has a part from the candidate.
            shared = self._hasher.hash(events.take(slice(1)))[0].fields
            lacking &= _lacking(apart, _array(self._crosses - set(shared.tolist())))
        return lacking[1:]

    def judge_of(self, events: Blobs) -> Callable[[int], str | None]:
        """Return a function from a candidate's index to why it is refused, if it is."""
        of_context: list[bool] = []  # found at the first call, since most requests make none

        def cause(index: int) -> str | None:
            candidate = events.item(index + 1)
            if self._each and (slate := value_at(candidate, self._each)) and slate.kind == ARRAY:
                return None  # its item is judged as an event
            if not of_context:
                context = events.item(0)
                of_context.append(bool(value_at(context, self._path)))
                of_context.append(self._leaves_some_out(context))
            context_has_features, is_needed = of_context
            if value_at(candidate, self._path):
                return self._cause(candidate) if is_needed else None
            if any(fields_at(candidate)) or not context_has_features:
                return f"it has no {self._path!r}, the object that holds the features"
            return None

        return cause

    def _leaves_some_out(self, context: bytes) -> bool:
        """Return whether the context lacks a field of the model. If not, candidates need none."""
        given = {field_id(name) for name, _ in fields_at(context, self._path)}
        wanted = {field_id(array_in(name) or name) for name in self._inputs}
        return not given >= wanted | (self._learnt - set(map(field_id, self._inputs)))

    def _cause(self, event: bytes, item: str = "") -> str | None:
        if self.reads_all:
            return None
        names = ", ".join(map(repr, self._unknown_in(event, item)))
        return f"none of its fields is a feature of the model (it has {names})" if names else None

    def _unknown_in(self, event: bytes, item: str) -> list[str]:
        """Name the first few unknown fields, or none if any field is read.

        If the event has fields within `item`, only they count.
        """
        work = _Work.new(len(event), len(event))
        scope = np.frombuffer(item.encode(), np.uint8)
        count = _find(np.frombuffer(event, np.uint8), scope, self._names, work)
        found = work.unknown[: max(count, 0)]
        return [name.tobytes().decode(errors="ignore")[:_LONGEST_NAME] for name in found]


def _array(ids: Iterable[int]) -> NDArray[np.uint32]:
    return np.fromiter(ids, np.uint32)


def _lacking(features: Features, ids: NDArray[np.uint32]) -> Bools:
    """Return which rows have none of these fields."""
    lacking = np.empty(features.size, np.bool_)
    _flag_lacking(features.starts, features.fields, ids, lacking)
    return lacking


@kernel
def _flag_lacking(
    starts: Ints, fields: NDArray[np.uint32], ids: NDArray[np.uint32], lacking: Bools
) -> None:
    for row in range(len(lacking)):
        entry = starts[row]
        found = False
        while entry < starts[row + 1] and not found:
            for wanted in ids:
                found |= wanted == fields[entry]
            entry += 1
        lacking[row] = not found


@kernel
def _flag_read(request: Scanned, names: _Names, work: _Work, read: Bools) -> None:
    data = request.events.data
    for record in range(len(read)):
        read[record] = False
        if request.roots[record] != NOWHERE:
            tape = request.tape[request.roots[record] :]
            count = _note_unknown(data, tape, names.path[:0], names, work)
            read[record] = count == _SOME_READ


@kernel
def _erase_unread(request: Scanned, rows: Bools, names: _Names, work: _Work, out: Bytes) -> bool:
    """Put spaces over those fields in `out`, a copy of the events. Return whether there are any."""
    data = request.events.data
    erased = False
    for record in range(len(rows)):
        if not rows[record]:
            continue
        tape = request.tape[request.roots[record] :]
        walk = first_field(tape, find(data, tape, 0, names.path, work.name))
        while walk.at < walk.stop:
            node = tape[walk.at]
            walk, size = _next_name(data, tape, walk, work)
            if node.kind != OBJECT and not _is_read(work.name, size, names):
                _erase_member(out, node.name_start - 1, node.end + (node.kind == STRING))
                erased = True
    return erased


@inline
def _erase_member(data: Bytes, start: int, end: int) -> None:
    """Put spaces over a member, and over the comma after it or else before it."""
    while data[end] <= _SPACE:
        end += 1
    while data[start - 1] <= _SPACE:
        start -= 1
    if data[end] == _COMMA:
        end += 1
    elif data[start - 1] == _COMMA:
        start -= 1
    for at in range(start, end):
        data[at] = _SPACE


@inline
def _next_name(data: Bytes, tape: Tape, walk: Walk, work: _Work) -> tuple[Walk, int]:
    """Write the current member's dotted name, and step on. Return the walk and the name's size."""
    node = tape[walk.at]
    size = unescape(data, node.name_start, node.name_end, work.name, walk.prefix)
    inner_prefix = min(size, MAX_NAME_BYTES) + 1  # a longer name is no feature's
    if node.kind == OBJECT:
        work.name[inner_prefix - 1] = POINT
    return next_field(tape, walk, work.stack, node.kind == OBJECT, inner_prefix), size


@inline
def _is_read(name: Bytes, size: int, names: _Names) -> bool:
    return _has(names.read, np.uint32(hash_buffer(name, size, NO_SEED)))


@kernel
def _find(data: Bytes, item: Bytes, names: _Names, work: _Work) -> int:
    """Scan an event, and note the unknown fields of its item, or else of the whole."""
    if scan(data, 0, len(data), work.tape):
        return _NO_FIELDS
    count = _note_unknown(data, work.tape, item, names, work)
    return _note_unknown(data, work.tape, item[:0], names, work) if count == _NO_FIELDS else count


@subroutine
def _note_unknown(data: Bytes, tape: Tape, scope: Bytes, names: _Names, work: _Work) -> int:
    """Note the first unknown fields within the scope, and return how many.

    Unlike `row.read_fields`, it goes by what the model has learnt, and not only by its rules.
    """
    name = work.name
    root = find(data, tape, 0, names.path, name)
    if root == NOWHERE or tape[root].kind != OBJECT:
        return _NO_FIELDS
    count = _NO_FIELDS
    walk = first_field(tape, root)
    while walk.at < walk.stop:
        node = tape[walk.at]
        walk, size = _next_name(data, tape, walk, work)
        if node.kind == OBJECT or (len(scope) and not _is_within(name[:size], scope)):
            continue
        if _is_read(name, size, names):
            return _SOME_READ
        count = max(count, 0)
        wanted = count < _MOST_NAMED and node.kind != NULL
        if wanted and not _is_harmless(name[:size], names.harmless):
            for at in range(work.unknown.shape[1]):
                work.unknown[count, at] = name[at] if at < size else _PADDING
            count += 1
    return count


@inline
def _has(ids: NDArray[np.uint32], wanted: np.uint32) -> bool:
    """Return whether sorted ids include one, by binary search."""
    low = 0
    high = len(ids)
    while low < high:
        middle = (low + high) // 2
        if ids[middle] < wanted:
            low = middle + 1
        else:
            high = middle
    return bool(low < len(ids) and ids[low] == wanted)


@subroutine
def _is_harmless(name: Bytes, harmless: Blobs) -> bool:
    """Return whether a field is within a harmless one, or is a `$position`."""
    for each in range(len(harmless.starts)):
        if _is_within(name, harmless.data[harmless.starts[each] : harmless.ends[each]]):
            return True
    return _is_within(name[max(len(name) - len(_POSITION), 0) :], _POSITION)


@subroutine
def _is_within(name: Bytes, parent: Bytes) -> bool:
    """`paths.is_within`, for kernels."""
    size = len(parent)
    if len(name) < size or (len(name) > size and name[size] != POINT and name[size] != _OPEN):
        return False
    at = 0
    while at < size and name[at] == parent[at]:
        at += 1
    return at == size
