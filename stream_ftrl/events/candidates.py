"""Hashes a context once, and of each candidate only what it adds.

That is exact only where the two do not touch. A candidate that replaces a member of the context, or
has a fault, is marked to be merged and hashed whole.
"""

from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from stream_ftrl.batches import Blobs, Bools, Bytes, Features, Hashes, Ints
from stream_ftrl.events import features as kinds
from stream_ftrl.events.faults import MAX_DEPTH, MAX_FEATURES, MAX_RECORD_BYTES
from stream_ftrl.events.features import FieldRules
from stream_ftrl.events.paths import find
from stream_ftrl.events.row import Row, add_crosses, add_dots, fill_places, put, read_fields
from stream_ftrl.events.scanner import ARRAY, NODE, OBJECT, Tape, scan
from stream_ftrl.events.spelling import NOWHERE
from stream_ftrl.events.vectors import keep_as_contexts
from stream_ftrl.events.xxh64 import NO_SEED, xxh64
from stream_ftrl.kernels import inline, kernel, subroutine

MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_SKETCH_MASK = np.uint64(2047)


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


class Scanned(NamedTuple):
    """A context and its candidates, scanned once for any number of models."""

    events: Blobs
    tape: Tape
    roots: Ints
    """Where each event's own tape starts, or NOWHERE if it has a fault."""

    @classmethod
    def of(cls, events: Blobs) -> Self:
        roots = np.empty(events.size, np.int64)
        # Enough for any JSON. The pages that stay unused take no memory.
        nodes = int((events.ends - events.starts).sum()) // 2 + events.size + MAX_DEPTH + 2
        _scan_all(events, tape := np.empty(nodes, NODE), roots)
        return cls(events, tape, roots)


@kernel
def _scan_all(events: Blobs, tape: Tape, roots: Ints) -> None:
    used = 0
    for record in range(len(roots)):
        if scan(events.data, events.starts[record], events.ends[record], tape[used:]):
            roots[record] = NOWHERE
        else:
            roots[record], used = used, used + tape[used].after


class Context(NamedTuple):
    """What each candidate is checked against."""

    tape: Tape
    part_keys: Hashes
    sketch: Bools
    """Marks its names and fields by the low bits of their hashes, which clears most others."""

    @classmethod
    def new(cls, request: Scanned, rules: FieldRules) -> Self:
        part_keys = np.empty(len(rules.rules), np.uint64)
        return cls(request.tape, part_keys, np.zeros(_SKETCH_MASK + 1, np.bool_))


@kernel
def hash_apart(
    request: Scanned,
    rules: FieldRules,
    row: Row,
    out: Features,
    whole: Bools,
    each: Bytes,
    context: Context,
) -> tuple[int, int]:
    data, starts, ends = request.events
    used = out.starts[0] = 0
    for record in range(len(starts)):
        size, tape = -1, request.tape[max(request.roots[record], 0) :]
        if request.roots[record] != NOWHERE and (record == 0 or not whole[0]):
            size = _read(data, each, tape, rules, row)
        if size >= 0 and record == 0:
            size -= _crosses_in(rules, row, size)  # they stand last, and candidates get their own
            _remember(data, rules, row, size, context)
        elif size >= 0:
            size = _complete(rules, row, size, context, out.fields[: out.starts[1]])
            large = ends[record] - starts[record] + ends[0] - starts[0] > MAX_RECORD_BYTES
            size = -1 if large or _touch(data, context, tape) else size
        whole[record] = size < 0
        for at in range(size if used + size <= len(out.keys) else 0):
            put(row, at, out, used + at)
        used = out.starts[record + 1] = used + max(size, 0)
    return len(starts), used


@subroutine
def _remember(data: Bytes, rules: FieldRules, row: Row, size: int, context: Context) -> None:
    tape, part_keys, sketch = context
    for part in rules.parts:
        part_keys[part] = row.part_keys[part]
        if part_keys[part] and rules.rules[part].kind == kinds.VECTOR:
            part_keys[part] = keep_as_contexts(row.vectors, part_keys[part])
    for at in range(size):
        sketch[row.fields[at] & _SKETCH_MASK] = True
    escapes = False
    for parent in range(tape[0].after):
        member = parent + 1
        while tape[parent].kind == OBJECT and member < tape[parent].after:
            sketch[_name_hash(data, tape[member]) & _SKETCH_MASK] = True
            escapes, member = escapes or tape[member].name_escaped, tape[member].after
    for at in range(len(sketch) if escapes else 0):  # such a name might be any other
        sketch[at] = True


@inline
def _read(data: Bytes, each: Bytes, tape: Tape, rules: FieldRules, row: Row) -> int:
    """The row's size. Negative for a fault, or for a whole slate."""
    slate = find(data, tape, 0, each, row.text) if len(each) else NOWHERE
    return (
        -1
        if slate != NOWHERE and tape[slate].kind == ARRAY
        else read_fields(data, tape, rules, row)
    )


@inline
def _crosses_in(rules: FieldRules, row: Row, size: int) -> int:
    count = 0
    for rule in rules.rules:
        for at in range(size if rule.kind == kinds.CROSS else 0):
            count += row.fields[at] == rule.name
    return count


@inline
def _complete(rules: FieldRules, row: Row, size: int, context: Context, fields: Any) -> int:
    """Adds places, and what needs the context too. Negative if both have the same field."""
    for part in rules.parts:
        own, shared = row.part_keys[part], context.part_keys[part]
        if own and shared and rules.rules[part].kind == kinds.VECTOR:
            return -1
        row.part_keys[part] = own or shared
    if len(rules.dots):
        size = add_dots(rules, row, size, True)
    if len(rules.places) and size >= 0:
        size = fill_places(rules, row, size)
    if size < 0:
        return -1
    for at in range(size):
        for other in range(len(fields) if context.sketch[row.fields[at] & _SKETCH_MASK] else 0):
            if fields[other] == np.uint32(row.fields[at]):
                return -1
    size = add_crosses(rules, row, size) if len(rules.parts) else size
    return size if size + len(fields) <= MAX_FEATURES else -1


@subroutine
def _touch(data: Bytes, context: Context, own: Tape) -> bool:
    """Whether the candidate replaces a member of the context."""
    theirs = ours = 0  # two objects at one path
    member, shared = 1, context.tape
    while member < own[0].after:
        if member == own[ours].after:  # back out, by looking for the way down again
            theirs, ours = _parents(data, shared, own, member)
        node, twin = own[member], NOWHERE
        if node.name_escaped or context.sketch[_name_hash(data, node) & _SKETCH_MASK]:
            twin = _twin(data, shared, theirs, node)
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


@subroutine
def _twin(data: Bytes, tape: Tape, parent: int, node: Any) -> int:
    """The parent's member with the node's name, NOWHERE, or 0 if escapes might hide one."""
    at, name = parent + 1, _name_hash(data, node)
    while at < tape[parent].after:
        other = tape[np.uint64(at)]
        if other.name_escaped or node.name_escaped:
            return 0
        alike = other.name_end - other.name_start == node.name_end - node.name_start
        if alike and _name_hash(data, other) == name:
            return at
        at = other.after
    return NOWHERE


@inline
def _name_hash(data: Bytes, node: Any) -> np.uint64:
    return xxh64(data, node.name_start, node.name_end, NO_SEED)
