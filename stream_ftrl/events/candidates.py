"""Hashes a ranking request: its context once, and of each candidate only what it adds.

A candidate stands for the event that merging it over the context would give. The context's row and
the candidate's row together are that event's row, but only where the two do not touch. So a
candidate that replaces a member of the context, or has a parse error, gets an empty row and is
flagged in `whole`. The caller then merges it and hashes it as a whole event.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Bytes, Features, Hashes, Ints
from stream_ftrl.events import features as kinds
from stream_ftrl.events.canonical import NOWHERE, hash_buffer, new_text, unescape
from stream_ftrl.events.features import FieldRules
from stream_ftrl.events.parse_errors import MAX_DEPTH, MAX_FEATURES, MAX_RECORD_BYTES
from stream_ftrl.events.paths import find, first_field, next_field
from stream_ftrl.events.row import (
    Row,
    add_crosses,
    add_dots,
    begin_row,
    fill_positions,
    put,
    read_fields,
)
from stream_ftrl.events.scanner import ARRAY, NODE, OBJECT, Tape, new_tape, scan
from stream_ftrl.events.slates import measure
from stream_ftrl.events.vectors import keep_for_context
from stream_ftrl.events.xxh64 import xxh64
from stream_ftrl.kernels import inline, kernel, mix64, subroutine

_MUST_MERGE = -1  # in place of a row's size. Any negative size means the same.
# What the two low bits of a hash in `Context.known` say it stands for. A field has both set.
_TAG_BITS = np.uint64(3)
_OBJECT_TAG = np.uint64(1)
_OTHER_TAG = np.uint64(2)


class Scanned(NamedTuple):
    """Requests, each a context and then its candidates, scanned once for any number of models."""

    events: Blobs
    tape: Tape
    roots: Ints
    """Where each event's own tape starts, or NOWHERE if it has a parse error."""
    is_context: Bools
    context_nodes: int
    """The length of the longest context's tape."""

    @classmethod
    def of(cls, events: Blobs, is_context: Bools | None = None) -> Self:
        """Scan the events. By default they are one request, so only the first is a context."""
        if is_context is None:
            is_context = np.zeros(events.size, np.bool_)
            is_context[:1] = True
        roots = np.empty(events.size, np.int64)
        # Enough for any JSON. The pages that stay unused take no memory.
        nodes = int((events.ends - events.starts).sum()) // 2 + events.size + MAX_DEPTH + 2
        tape = np.empty(nodes, NODE)
        return cls(events, tape, roots, is_context, _scan_all(events, is_context, tape, roots))


@kernel
def _scan_all(events: Blobs, is_context: Bools, tape: Tape, roots: Ints) -> int:
    """Fill the tape and the roots, and return the length of the longest context's tape."""
    used = 0
    longest = 0
    for record in range(len(roots)):
        if scan(events.data, events.starts[record], events.ends[record], tape[used:]):
            roots[record] = NOWHERE
        else:
            roots[record] = used
            used += tape[used].after
            longest = max(longest, used - roots[record] if is_context[record] else 0)
    return longest


def slate_sizes(events: Blobs, each: Bytes) -> Ints:
    """Return the length of each event's array at the path `each`, or 1 if it has none."""
    sizes = np.ones(events.size, np.int64)
    _measure_all(events, each, new_tape(events.longest), new_text(events.longest), sizes)
    return sizes


@kernel
def _measure_all(events: Blobs, each: Bytes, tape: Tape, text: Bytes, sizes: Ints) -> None:
    for record in range(len(sizes)):
        if not scan(events.data, events.starts[record], events.ends[record], tape):
            slate = find(events.data, tape, 0, each, text)
            if slate != NOWHERE and tape[slate].kind == ARRAY:
                sizes[record], _ = measure(tape, slate, 0)


class Context(NamedTuple):
    """What is kept of the context, to complete each candidate and to check it against."""

    part_keys: Hashes
    """As in its `Row`."""
    known: Hashes
    """An open-addressed set of the hashes of its fields, and of its members' paths. A hash's two
    low bits give way to a tag, which says whether the member is an object."""

    @classmethod
    def new(cls, request: Scanned, rules: FieldRules) -> Self:
        """Return the buffers, which `hash_apart` fills."""
        known = np.empty(4 << (request.context_nodes + len(rules.rules)).bit_length(), np.uint64)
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
    """Write a row for each event to `out`, and flag in `whole` those that must be merged.

    Returns how many rows and entries there are, even if `out` is too small for them.
    """
    data = request.events.data
    starts = request.events.starts
    ends = request.events.ends
    used = 0
    first = 0  # the request's context
    context_size = 0
    out.starts[0] = 0
    for record in range(len(starts)):
        is_context = request.is_context[record]
        if is_context:
            first = record
            context.known[:] = 0
        tape = request.tape[max(request.roots[record], 0) :]
        size = _MUST_MERGE
        if request.roots[record] != NOWHERE and (is_context or not whole[first]):
            size = _read(data, each, tape, rules, row)
        if size >= 0 and is_context:
            size -= _crosses_in(rules, row, size)  # they stand last, and candidates get their own
            _remember(rules, row, size, context)
            context_size = size
        elif size >= 0:
            size = _complete(rules, row, size, context, context_size)
            if ends[record] - starts[record] + ends[first] - starts[first] > MAX_RECORD_BYTES:
                size = _MUST_MERGE
        if size >= 0 and _touches(data, tape, row, context.known, is_context):
            size = _MUST_MERGE
        whole[record] = size < 0
        if used + size <= len(out.keys):
            for entry in range(size):
                put(row, entry, out, used + entry)
        used += max(size, 0)
        out.starts[record + 1] = used
    return len(starts), used


@inline
def _read(data: Bytes, each: Bytes, tape: Tape, rules: FieldRules, row: Row) -> int:
    """Read one event alone, and return its row's size. Negative for a parse error or a slate.

    One that lacks the object of the features has an empty row, since the other may bring it.
    """
    slate = find(data, tape, 0, each, row.text) if len(each) else NOWHERE
    if slate != NOWHERE and tape[slate].kind == ARRAY:
        return _MUST_MERGE
    if find(data, tape, 0, rules.path, row.text) == NOWHERE:
        begin_row(rules, row)
        return 0
    return read_fields(data, tape, rules, row)


@inline
def _crosses_in(rules: FieldRules, row: Row, size: int) -> int:
    """Count the row's entries that are crosses."""
    count = 0
    for rule in rules.rules:
        if rule.kind == kinds.CROSS:
            for entry in range(size):
                count += row.fields[entry] == rule.name
    return count


@subroutine
def _remember(rules: FieldRules, row: Row, size: int, context: Context) -> None:
    """Keep the fields of the context's row, and its parts of crosses and dot products."""
    for part in rules.parts:
        key = row.part_keys[part]
        if key and rules.rules[part].kind == kinds.VECTOR:
            key = keep_for_context(row.vectors, key)
        context.part_keys[part] = key
    for entry in range(size):
        field = mix64(row.fields[entry])  # so that it differs from a member's path
        context.known[_index_of(context.known, field)] = field | _TAG_BITS


@inline
def _complete(rules: FieldRules, row: Row, size: int, context: Context, context_size: int) -> int:
    """Add to a candidate's row the absent positions, and the entries that need the context too.

    Returns the new size. It is negative if both have the same field, or for a parse error.
    """
    for part in rules.parts:
        own = row.part_keys[part]
        shared = context.part_keys[part]
        if own and shared and rules.rules[part].kind == kinds.VECTOR:
            return _MUST_MERGE
        row.part_keys[part] = own or shared
    if len(rules.dots):
        size = add_dots(rules, row, size, True)
    if len(rules.positions) and size >= 0:
        size = fill_positions(rules, row, size)
    if size < 0:
        return _MUST_MERGE
    for entry in range(size):
        if context.known[_index_of(context.known, mix64(row.fields[entry]))]:
            return _MUST_MERGE
    if len(rules.parts):
        size = add_crosses(rules, row, size)
    return size if size + context_size <= MAX_FEATURES else _MUST_MERGE


@subroutine
def _touches(data: Bytes, tape: Tape, row: Row, known: Hashes, is_context: bool) -> bool:
    """Return whether a candidate replaces a member of the context. The context's are only noted.

    The walk's prefix is the hash of an object's path. Unlike a dotted name, that tells
    `{"a.b": 1}` from `{"a": {"b": 1}}`, as a merge does.
    """
    walk = first_field(tape, 0)
    while walk.at < walk.stop:
        node = tape[np.uint64(walk.at)]
        path = hash_own_name(data, node, row.text, np.uint64(walk.prefix))
        is_object = node.kind == OBJECT
        index = _index_of(known, path)
        if is_context:
            merges = is_object and not known[index]  # a name that is given twice never does
            known[index] = path & ~_TAG_BITS | (_OBJECT_TAG if merges else _OTHER_TAG)
        elif known[index] and not (is_object and known[index] & _TAG_BITS == _OBJECT_TAG):
            return True
        enter = is_object and known[index] != 0
        walk = next_field(tape, walk, row.stack, enter, int(np.int64(path)))
    return False


@inline
def _index_of(known: Hashes, key: np.uint64) -> np.uint64:
    """Return where the set has a key, with any tag, or else the empty cell where it belongs."""
    mask = np.uint64(len(known) - 1)
    index = key >> np.uint64(2) & mask
    while known[index] and known[index] ^ key > _TAG_BITS:
        index = index + np.uint64(1) & mask
    return index


@inline
def hash_own_name(data: Bytes, node: Any, text: Bytes, parent: np.uint64) -> np.uint64:
    """Return the hash of a member's own name, seeded with what its parent is known by."""
    if node.name_escaped:
        return hash_buffer(text, unescape(data, node.name_start, node.name_end, text, 0), parent)
    return xxh64(data, node.name_start, node.name_end, parent)
