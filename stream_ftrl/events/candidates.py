"""Hashes a context once, and of each candidate only what it adds.

That is exact only where the two do not touch. A candidate that replaces a member of the context, or
has a fault, is marked to be merged and hashed whole.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Bytes, Features, Hashes, Ints
from stream_ftrl.events import features as kinds
from stream_ftrl.events.canonical import NOWHERE, hash_buffer, new_text, unescape
from stream_ftrl.events.features import FieldRules
from stream_ftrl.events.parse_errors import MAX_DEPTH, MAX_FEATURES, MAX_RECORD_BYTES
from stream_ftrl.events.paths import find, first_field, next_field
from stream_ftrl.events.row import Row, add_crosses, add_dots, fill_places, put, read_fields
from stream_ftrl.events.scanner import ARRAY, NODE, OBJECT, Tape, new_tape, scan
from stream_ftrl.events.slates import measure
from stream_ftrl.events.vectors import keep_as_contexts
from stream_ftrl.events.xxh64 import xxh64
from stream_ftrl.kernels import inline, kernel, mix64, subroutine

_OBJECT, _OTHER, _MARK = np.uint64(1), np.uint64(2), np.uint64(3)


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


def slate_sizes(events: Blobs, each: Bytes) -> Ints:
    """The length of each event's array at this path, or 1 if it has none."""
    sizes = np.ones(events.size, np.int64)
    _measure_all(events, each, new_tape(events.longest), new_text(events.longest), sizes)
    return sizes


@kernel
def _measure_all(events: Blobs, each: Bytes, tape: Tape, text: Bytes, sizes: Ints) -> None:
    for record in range(len(sizes)):
        if not scan(events.data, events.starts[record], events.ends[record], tape):
            slate = find(events.data, tape, 0, each, text)
            if slate != NOWHERE and tape[slate].kind == ARRAY:
                sizes[record] = measure(tape, slate, 0)[0]


class Context(NamedTuple):
    """What each candidate is checked against."""

    part_keys: Hashes
    known: Hashes
    """An open-addressed set of its fields and of its members' paths. A hash's two low bits give way
    to a mark, which says whether the member is an object."""

    @classmethod
    def new(cls, request: Scanned, rules: FieldRules) -> Self:
        nodes = 0 if request.roots[0] == NOWHERE else int(request.tape[0]["after"])
        known = np.zeros(4 << (nodes + len(rules.rules)).bit_length(), np.uint64)
        return cls(np.empty(len(rules.rules), np.uint64), known)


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
            _remember(rules, row, size, context)
        elif size >= 0:
            size = _complete(rules, row, size, context, out.starts[1])
            large = ends[record] - starts[record] + ends[0] - starts[0] > MAX_RECORD_BYTES
            size = -1 if large else size
        if size >= 0 and _touches(data, tape, row, context.known, record == 0):
            size = -1
        whole[record] = size < 0
        for at in range(size if used + size <= len(out.keys) else 0):
            put(row, at, out, used + at)
        used = out.starts[record + 1] = used + max(size, 0)
    return len(starts), used


@subroutine
def _remember(rules: FieldRules, row: Row, size: int, context: Context) -> None:
    part_keys, known = context
    for part in rules.parts:
        part_keys[part] = row.part_keys[part]
        if part_keys[part] and rules.rules[part].kind == kinds.VECTOR:
            part_keys[part] = keep_as_contexts(row.vectors, part_keys[part])
    for at in range(size):
        field = mix64(row.fields[at])
        known[_slot(known, field)] = field | _MARK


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
def _complete(rules: FieldRules, row: Row, size: int, context: Context, shared_size: int) -> int:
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
        if context.known[_slot(context.known, mix64(row.fields[at]))]:
            return -1
    size = add_crosses(rules, row, size) if len(rules.parts) else size
    return size if size + shared_size <= MAX_FEATURES else -1


@subroutine
def _touches(data: Bytes, tape: Tape, row: Row, known: Hashes, is_context: bool) -> bool:
    """Whether a candidate replaces a member of the context. The context's own are only noted."""
    walk = first_field(tape, 0)
    while walk.at < walk.stop:
        node = tape[np.uint64(walk.at)]
        path = _path_hash(data, node, row.text, np.uint64(walk.prefix))
        is_object = node.kind == OBJECT
        slot = _slot(known, path)
        if is_context:  # a name that is given twice merges with nothing
            known[slot] = path & ~_MARK | (_OBJECT if is_object and not known[slot] else _OTHER)
        elif known[slot] and not (is_object and known[slot] & _MARK == _OBJECT):
            return True
        enter = is_object and known[slot] != 0
        walk = next_field(tape, walk, row.stack, enter, int(np.int64(path)))
    return False


@inline
def _slot(known: Hashes, key: np.uint64) -> np.uint64:
    """The key's own, or the empty one where it belongs."""
    mask = np.uint64(len(known) - 1)
    slot = key >> np.uint64(2) & mask
    while known[slot] and known[slot] ^ key > _MARK:
        slot = slot + np.uint64(1) & mask
    return slot


@inline
def _path_hash(data: Bytes, node: Any, text: Bytes, parent: np.uint64) -> np.uint64:
    if node.name_escaped:
        return hash_buffer(text, unescape(data, node.name_start, node.name_end, text, 0), parent)
    return xxh64(data, node.name_start, node.name_end, parent)
