"""Hashes a context once, and of each candidate only what it adds.

That is exact only where the two do not touch. A candidate that replaces a member of the context, or
has a fault, is marked to be merged and hashed whole.
"""

from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bools, Bytes, Features, Floats, Hashes, Ints
from stream_ftrl.events import features as kinds
from stream_ftrl.events.faults import MAX_FEATURES, MAX_RECORD_BYTES
from stream_ftrl.events.features import FieldRules
from stream_ftrl.events.hasher import Row, add_crosses, new_row, read_fields
from stream_ftrl.events.paths import find
from stream_ftrl.events.scanner import ARRAY, OBJECT, Tape, new_tape, scan
from stream_ftrl.events.spelling import NOWHERE
from stream_ftrl.events.xxh64 import NO_SEED, byte, xxh64
from stream_ftrl.kernels import grown, inline, kernel, subroutine

MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])


def merged(context: bytes, candidate: bytes) -> bytes:
    """Object by object. What is no object in JSON is left for the scanner to name."""
    try:
        members, added = MEMBERS.decode(context), MEMBERS.decode(candidate)
    except (ValueError, RecursionError):
        return candidate
    for name, value in added.items():
        both = name in members and memoryview(members[name])[0] == memoryview(value)[0] == ord("{")
        members[name] = msgspec.Raw(merged(bytes(members[name]), bytes(value))) if both else value
    return msgspec.json.encode(members)


def hash_apart(rules: FieldRules, events: Blobs, each: Bytes) -> tuple[Features, Bools]:
    """The first event is the context. Returns a row for each, and which must be merged."""
    arrays: tuple[Any, ...] = (*events, each, *rules)
    starts, keys, values, interacts, whole = _hash_apart(*arrays)
    return Features(starts, keys, values, interacts, np.zeros(0, np.uint32)), whole


@kernel
def _hash_apart(
    data: Bytes,
    starts: Ints,
    ends: Ints,
    each: Bytes,
    table: Any,
    slots: Ints,
    bounds: Floats,
    parts: Ints,
    path: Bytes,
    reaches: Any,
    reach_paths: Bytes,
) -> tuple[Ints, Hashes, Floats, Bools, NDArray[np.bool_]]:
    rules, longest = (
        FieldRules(table, slots, bounds, parts, path, reaches, reach_paths),
        (ends - starts).max(),
    )
    shared, own, row = (
        new_tape(ends[0] - starts[0]),
        new_tape(longest),
        new_row(longest, len(table)),
    )
    row_starts, whole = np.zeros(len(starts) + 1, np.int64), np.ones(len(starts), np.bool_)
    size = _read(data, starts[0], ends[0], each, shared, rules, row)
    used = max(size, 0) - _crosses_in(rules, row, size)  # each candidate gets all of its own
    keys, values, interacts = (
        row.keys[:used].copy(),
        row.values[:used].copy(),
        row.interacts[:used].copy(),
    )
    shared_parts, shared_fields = row.part_keys.copy(), row.fields[:used].copy()
    row_starts[1:], whole[0], sketch = used, size < 0, np.uint64(0)
    for field in shared_fields:
        sketch |= _bit(field)
    for record in range(1, 1 if whole[0] else len(starts)):
        size = _read(data, starts[record], ends[record], each, own, rules, row)
        if size >= 0 and ends[record] - starts[record] + ends[0] - starts[0] <= MAX_RECORD_BYTES:
            size = _complete(rules, row, size, shared_parts, shared_fields, sketch)
            whole[record] = size < 0 or _touch(data, shared, own)
        if not whole[record]:
            if used + size > len(keys):
                room = 2 * used + min(size, 64) * (len(starts) - record) + size
                keys, values, interacts = (
                    grown(keys, room),
                    grown(values, room),
                    grown(interacts, room),
                )
            for at in range(size):
                keys[used + at], values[used + at] = row.keys[at], row.values[at]
                interacts[used + at] = row.interacts[at]
            used += size
        row_starts[record + 1] = used
    return row_starts, keys[:used], values[:used], interacts[:used], whole


@inline
def _read(
    data: Bytes, start: int, end: int, each: Bytes, tape: Tape, rules: FieldRules, row: Row
) -> int:
    """The row's size. Negative for a fault, or for a whole slate."""
    if scan(data, start, end, tape):
        return -1
    slate = find(data, tape, 0, each, row.text) if len(each) else NOWHERE
    return (
        -1
        if slate != NOWHERE and tape[slate].kind == ARRAY
        else read_fields(data, tape, rules, row)
    )


@inline
def _bit(field: np.uint64) -> np.uint64:
    return np.uint64(1) << (field & np.uint64(63))


@inline
def _crosses_in(rules: FieldRules, row: Row, size: int) -> int:
    """They stand last in a row."""
    count = 0
    for rule in rules.rules:
        for at in range(size if rule.kind == kinds.CROSS else 0):
            count += row.fields[at] == rule.name
    return count


@inline
def _complete(
    rules: FieldRules, row: Row, size: int, parts: Hashes, fields: Hashes, sketch: np.uint64
) -> int:
    """Adds the crosses that need the context. Negative if both have the same field."""
    for at in range(size):
        for other in range(len(fields) if sketch & _bit(row.fields[at]) else 0):
            if fields[other] == row.fields[at]:
                return -1
    for part in rules.parts:
        row.part_keys[part] = row.part_keys[part] or parts[part]
    size = add_crosses(rules, row, size) if len(rules.parts) else size
    return size if size + len(fields) <= MAX_FEATURES else -1


@subroutine
def _touch(data: Bytes, shared: Tape, own: Tape) -> bool:
    """Whether the candidate replaces a member of the context."""
    theirs = ours = 0  # two objects at one path
    member = 1
    while member < own[0].after:
        if member == own[ours].after:  # back out, by looking for the way down again
            theirs, ours = _parents(data, shared, own, member)
        twin = _twin(data, shared, theirs, own[member])
        if twin == NOWHERE:
            member = own[member].after
        elif twin and shared[twin].kind == own[member].kind == OBJECT:
            theirs, ours, member = twin, member, member + 1
        else:
            return True
    return False


@subroutine
def _parents(data: Bytes, shared: Tape, own: Tape, member: int) -> tuple[int, int]:
    theirs, ours, at = 0, 0, 1
    while at < member:
        if own[at].after > member:
            theirs, ours, at = _twin(data, shared, theirs, own[at]), at, at + 1
        else:
            at = own[at].after
    return theirs, ours


@inline
def _twin(data: Bytes, tape: Tape, parent: int, node: Any) -> int:
    """The parent's member with the node's name, NOWHERE, or 0 if escapes might hide one."""
    at, length = parent + 1, node.name_end - node.name_start
    last = byte(data, node.name_end - 1)  # with the length, it tells most names apart
    while at < tape[parent].after:
        other = tape[np.uint64(at)]
        if other.name_escaped or node.name_escaped:
            return 0
        alike = (
            other.name_end - other.name_start == length and byte(data, other.name_end - 1) == last
        )
        if alike and _name_hash(data, other) == _name_hash(data, node):
            return at
        at = other.after
    return NOWHERE


@subroutine
def _name_hash(data: Bytes, node: Any) -> np.uint64:
    return xxh64(data, node.name_start, node.name_end, NO_SEED)
