"""Rewrites a request from any library's JSON into the JSON that the trainer read.

It copies each event along the schema of the weights. Fields get their own names, unions lose their
wrappers, scalars get their one spelling, and fields that were left out get their defaults.

In a ranking, a field is left out only if both the context and the candidate lack it. So the context
gets no defaults, but leaves a note of the fields that it gave, and each candidate gets all the
others. Arrays and maps are not merged field by field, so their records are completed in place.
With the defaults `tier: 0` and `user.is_new: false`:

    context     {"user": {"age": 30}}   stays as it is
    candidate   {"adId": 7}             becomes {"ad_id": 7, "tier": 0, "user": {"is_new": false}}
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Blobs, Bytes, Hashes, Ints
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.candidates import Scanned, hash_own_name
from stream_ftrl.events.canonical import NOWHERE, hash_value, new_text
from stream_ftrl.events.parse_errors import MAX_DEPTH, MAX_RECORD_BYTES
from stream_ftrl.events.scanner import ARRAY, NULL, OBJECT, STRING, TO_CLOSING, Tape
from stream_ftrl.events.xxh64 import NO_SEED, hash_text
from stream_ftrl.kernels import copy_bytes, inline, kernel, subroutine
from stream_ftrl.serving.reading.form_table import (
    MORE_FIELDS,
    PLAIN,
    UNKNOWN,
    FormTable,
    member_named,
)
from stream_ftrl.serving.reading.requests import copy_budget
from stream_ftrl.serving.reading.scalar_forms import AS_IT_IS, DOUBLE, FLOAT, KINDS, write_scalar
from stream_ftrl.snapshots.weights.file import Header
from stream_ftrl.sources.schemas.values import COLON, COMMA, close, put

_RECORD = KINDS.index("record")
_ARRAY = KINDS.index("array")
_MAP = KINDS.index("map")
_UNION = KINDS.index("union")
_ENUM = KINDS.index("enum")
_OPEN_OBJECT = ord("{")
_OPEN_ARRAY = ord("[")
_EVENT_CAPACITY = 8 * MAX_RECORD_BYTES  # its size is checked between values, and one may grow

# The note of a record's field. For one that is itself a record, it is where its own notes start.
_ABSENT = -1
_GIVEN = -2

_FRAME = np.dtype(
    [
        ("type", "i8"),
        ("at", "i8"),  # the node of its next member
        ("stop", "i8"),
        ("extensions_stop", "i8"),  # the end of an object that holds its extensions
        ("notes", "i8"),  # where those of its tracked fields start
        ("under", "i8"),  # the same for the context's record that it is merged over, or NOWHERE
        ("field", "i8"),  # the next tracked field to complete
        ("in_context", "i8"),  # whether it is a record that candidates are merged over
    ]
)
"""An object or an array that is being written."""
_STATE = np.dtype(
    [
        ("size", "i8"),  # how much is in use of `out`
        ("depth", "i8"),  # and of the frames
        ("notes", "i8"),  # and of the notes
        ("known", "i8"),  # how many of the event's values the schema names
        ("unknown", "i8"),
    ]
)


class _Work(NamedTuple):
    state: Any
    frames: Any
    notes: Ints
    text: Bytes
    out: Bytes
    expected: Hashes
    """The hashes of the names that are not `unknown`, though the schema may lack them."""


class Forms:
    """Rewrites events by one version's schema, if it has one. Threads may share it."""

    def __init__(self, header: Header) -> None:
        self._table = FormTable.of(header) if header.schema else None
        self._widest = 0 if self._table is None else int(self._table.types["tracked"].max())
        self._pool: list[_Work] = []

    def rewritten(
        self, given: Scanned, has_candidates: bool, numbers: Sequence[str] = ()
    ) -> Scanned:
        """Return the events in the trainer's form.

        Without candidates, each is a whole event. `numbers` are the paths that a formula reads.
        """
        if self._table is None:
            return given
        expected = np.array([hash_text(path.rpartition(".")[2]) for path in numbers], np.uint64)
        work = self._work(given)._replace(expected=expected)
        bounds = np.zeros(given.events.size + 1, np.int64)
        size = given.events.size
        done = 0
        while (done := _rewrite(given, self._table, has_candidates, work, bounds, done)) < size:
            if has_candidates and bounds[done] > copy_budget(given.events):
                raise StreamFtrlError(
                    "cannot rank: with the defaults of their schema, the candidates are too large. "
                    "Send fewer at a time."
                )
            work = work._replace(out=np.concatenate([work.out, work.out]))
        data = np.frombuffer(work.out[: bounds[-1]].tobytes(), np.uint8)
        if len(work.out) <= 4 * _EVENT_CAPACITY:
            self._pool.append(work)
        return Scanned.of(Blobs(data, bounds[:-1], bounds[1:]), given.is_context)

    def _work(self, given: Scanned) -> _Work:
        """Return buffers that an earlier call has left, or else new ones."""
        try:
            work = self._pool.pop()
        except IndexError:
            work = _Work(
                state=np.zeros(1, _STATE),
                frames=np.empty(2 * MAX_DEPTH, _FRAME),
                notes=np.empty(0, np.int64),
                text=new_text(MAX_RECORD_BYTES),
                out=np.empty(2 * _EVENT_CAPACITY, np.uint8),
                expected=np.empty(0, np.uint64),
            )
        context_bytes = given.events.take(given.is_context).longest
        records = min(context_bytes, MAX_RECORD_BYTES) // len('"":{}') + 2 * MAX_DEPTH
        if len(work.notes) < records * self._widest:
            return work._replace(notes=np.empty(records * self._widest, np.int64))
        return work


@kernel
def _rewrite(
    given: Scanned, table: FormTable, has_candidates: bool, work: _Work, bounds: Ints, done: int
) -> int:
    """Go on after `done` events, while the buffer can hold another. Return how many are done."""
    events = given.events
    state = work.state[0]
    for record in range(done, len(given.roots)):
        start = bounds[record]
        if start + max(_EVENT_CAPACITY, events.ends[record] - events.starts[record]) > len(
            work.out
        ):
            return record
        if given.is_context[record]:
            state.notes = 0
        if given.roots[record] == NOWHERE:  # the hasher names what is wrong with it
            state.size = copy_bytes(
                events.data, events.starts[record], events.ends[record], work.out, start
            )
        else:
            tape = given.tape[given.roots[record] :]
            is_context = has_candidates and given.is_context[record]
            _write_event(events.data, tape, table, work, start, is_context, True)
            if state.unknown and not state.known and not is_context:
                # Defaults would hide that the model reads nothing of it.
                _write_event(events.data, tape, table, work, start, is_context, False)
        bounds[record + 1] = state.size
    return len(given.roots)


@subroutine
def _write_event(
    data: Bytes,
    tape: Tape,
    table: FormTable,
    work: _Work,
    start: int,
    is_context: bool,
    with_defaults: bool,
) -> None:
    """Write one event from `start` on. One that outgrows the limit is cut, and stays too large."""
    state = work.state[0]
    context_notes = state.notes
    state.size = start
    state.depth = 0
    state.known = 0
    state.unknown = 0
    _write_value(
        data, tape, 0, table.root, 0 if context_notes else NOWHERE, is_context, table, work
    )
    while state.depth and state.size - start <= MAX_RECORD_BYTES:
        frame = work.frames[state.depth - 1]
        own = table.types[frame.type]
        if frame.at < frame.stop and own.kind == _RECORD:
            _write_field(data, tape, frame, table, work)
        elif frame.at < frame.stop:
            _write_item(data, tape, frame, table, work)
        elif frame.field < own.tracked and with_defaults and not frame.in_context:
            _complete_field(frame, table, work)
        else:
            opener = _OPEN_ARRAY if own.kind == _ARRAY else _OPEN_OBJECT
            state.size = put(COMMA, work.out, close(opener + TO_CLOSING, work.out, state.size))
            state.depth -= 1
            if not frame.in_context:
                state.notes = frame.notes
    if state.depth:
        state.notes = context_notes
    else:
        state.size -= 1  # its comma


@inline
def _write_field(data: Bytes, tape: Tape, frame: Any, table: FormTable, work: _Work) -> None:
    """Write a record's next member, under the name of its field."""
    state = work.state[0]
    at = frame.at
    node = tape[at]
    frame.at = node.after
    is_extension = at < frame.extensions_stop
    seed = np.uint64(frame.type + is_extension * len(table.types))
    number = member_named(table, hash_own_name(data, node, work.text, seed))
    if is_extension and number == UNKNOWN:
        return
    if number == MORE_FIELDS and node.kind == OBJECT:
        frame.at = at + 1
        frame.extensions_stop = node.after
        return
    if number < 0:
        state.unknown += node.kind != NULL and not _is_expected(data, node, work)
        _copy_name(data, node, work)
        _copy_value(data, node, work)
        return

    member = table.members[number]
    has_default = member.default < member.end
    may_be_nan = member.type != PLAIN and table.types[member.type].kind in (FLOAT, DOUBLE)
    if node.kind == NULL and has_default and not may_be_nan:
        _write_text(table, member.start, member.end, work)
        note = _GIVEN
    else:
        state.size = copy_bytes(table.text, member.start, member.default, work.out, state.size)
        under = max(_note_under(frame, number, table, work), NOWHERE)
        note = _write_value(data, tape, at, member.type, under, frame.in_context != 0, table, work)
    is_empty = node.after == at + 1
    state.known += note == _GIVEN or is_empty  # a record's own members count for it
    field = number - table.types[frame.type].first
    if field < table.types[frame.type].tracked:
        work.notes[frame.notes + field] = note


@inline
def _is_expected(data: Bytes, node: Any, work: _Work) -> bool:
    name = hash_own_name(data, node, work.text, NO_SEED)
    found = False
    for expected in work.expected:
        found |= name == expected
    return found


@inline
def _write_item(data: Bytes, tape: Tape, frame: Any, table: FormTable, work: _Work) -> None:
    """Write an array's next element, or a map's next member."""
    own = table.types[frame.type]
    at = frame.at
    frame.at = tape[at].after
    if own.kind == _MAP:
        _copy_name(data, tape[at], work)
    _write_value(data, tape, at, own.items, NOWHERE, False, table, work)


@inline
def _complete_field(frame: Any, table: FormTable, work: _Work) -> None:
    """Write the next tracked field, if the record lacks it: its default, or those within it."""
    number = table.types[frame.type].first + frame.field
    member = table.members[number]
    is_absent = work.notes[frame.notes + frame.field] == _ABSENT
    frame.field += 1
    under = _note_under(frame, number, table, work)
    if is_absent and under == _ABSENT and member.default < member.end:
        _write_text(table, member.start, member.end, work)
    elif is_absent and under >= 0:  # a record that only the context has
        state = work.state[0]
        state.size = copy_bytes(table.text, member.start, member.default, work.out, state.size)
        record = member.type
        while table.types[record].kind != _RECORD:
            record = table.types[record].items
        _open(record, 0, 0, under, False, table, work)


@inline
def _note_under(frame: Any, number: int, table: FormTable, work: _Work) -> int:
    """Return the context's note of one of the record's fields."""
    own = table.types[frame.type]
    if frame.under == NOWHERE or number - own.first >= own.tracked:
        return _ABSENT
    return int(work.notes[frame.under + number - own.first])


@subroutine
def _write_value(
    data: Bytes,
    tape: Tape,
    at: int,
    number: int,
    under: int,
    in_context: bool,
    table: FormTable,
    work: _Work,
) -> int:
    """Write a value of the type `number`, or only open it if it has members. Return its note."""
    at, number = _unwrapped(data, tape, at, number, table, work.text)
    node = tape[at]
    if number == PLAIN:
        _copy_value(data, node, work)
        return _GIVEN
    own = table.types[number]
    if own.kind == _RECORD and node.kind == OBJECT:
        return _open(number, at + 1, node.after, under, in_context, table, work)
    if own.kind == _ARRAY or (own.kind == _MAP and node.kind == OBJECT):
        _open(number, at + 1, node.after, NOWHERE, False, table, work)
        return _GIVEN

    state = work.state[0]
    size = AS_IT_IS
    if own.kind == _ENUM and NULL < node.kind < ARRAY:
        symbol = member_named(table, hash_value(data, node, work.text, np.uint64(number)))
        if symbol != UNKNOWN:
            member = table.members[symbol]
            size = copy_bytes(table.text, member.start, member.end, work.out, state.size)
    elif own.kind > _ENUM:
        size = write_scalar(data, node, own.kind, own.scale, work.text, work.out, state.size)
    if size == AS_IT_IS:
        _copy_value(data, node, work)
    else:
        state.size = put(COMMA, work.out, size)
    return _GIVEN


@inline
def _unwrapped(
    data: Bytes, tape: Tape, at: int, number: int, table: FormTable, text: Bytes
) -> tuple[int, int]:
    """Return the node and the type of a union's value, or of an item that stands for its array."""
    while number != PLAIN:
        own = table.types[number]
        node = tape[at]
        if own.kind != _UNION and (own.kind != _ARRAY or node.kind == ARRAY):
            break
        branch = UNKNOWN
        has_members = node.kind == OBJECT and node.after > at + 1
        if own.kind == _UNION and has_members and tape[at + 1].after == node.after:
            branch = member_named(table, hash_own_name(data, tape[at + 1], text, np.uint64(number)))
        if branch == UNKNOWN:
            number = own.items
        else:
            number = table.members[branch].type
            at += 1
    return at, number


@inline
def _open(
    number: int, at: int, stop: int, under: int, in_context: bool, table: FormTable, work: _Work
) -> int:
    """Begin an object or an array, whose members are these nodes. Return where its notes start."""
    state = work.state[0]
    own = table.types[number]
    frame = work.frames[state.depth]
    frame.type = number
    frame.at = at
    frame.stop = stop
    frame.extensions_stop = 0
    frame.notes = state.notes
    frame.under = under
    frame.field = 0
    frame.in_context = in_context
    for field in range(own.tracked):
        work.notes[frame.notes + field] = _ABSENT
    state.notes += own.tracked
    state.depth += 1
    state.size = put(_OPEN_ARRAY if own.kind == _ARRAY else _OPEN_OBJECT, work.out, state.size)
    return int(frame.notes)


@inline
def _write_text(table: FormTable, start: int, end: int, work: _Work) -> None:
    state = work.state[0]
    state.size = put(COMMA, work.out, copy_bytes(table.text, start, end, work.out, state.size))


@inline
def _copy_name(data: Bytes, node: Any, work: _Work) -> None:
    state = work.state[0]
    size = copy_bytes(data, node.name_start - 1, node.name_end + 1, work.out, state.size)
    state.size = put(COLON, work.out, size)


@inline
def _copy_value(data: Bytes, node: Any, work: _Work) -> None:
    state = work.state[0]
    quote = node.kind == STRING
    size = copy_bytes(data, node.start - quote, node.end + quote, work.out, state.size)
    state.size = put(COMMA, work.out, size)
