"""A faster hasher for long streams, whose records look like each other.

A record that follows a layout (see `layouts`) is read by `known_fields`. The items of a slate come
one after another, and differ only in their element. So what the first one has outside its element,
the *context*, is scanned and hashed once, and serves each record that has the same text there.

The rows are those of `Hasher`: a record with anything unusual about it goes the plain way.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bools, Bytes, Features, Hashes, Ints
from stream_ftrl.events.canonical import NOWHERE
from stream_ftrl.events.features import FeatureSpec, FieldRules
from stream_ftrl.events.hasher import Hasher, write_sorted
from stream_ftrl.events.known_fields import (
    KnownFields,
    Reading,
    add_computed,
    begin_record,
    read_members,
    write_row,
)
from stream_ftrl.events.layouts import Graph, Layouts, is_missed, is_walkable, scan_by_layout, walk
from stream_ftrl.events.parse_errors import MAX_FEATURES
from stream_ftrl.events.paths import find
from stream_ftrl.events.row import Row
from stream_ftrl.events.scanner import STRING, Tape, tape_length
from stream_ftrl.kernels import WIDTH, differences, first, inline, kernel

_CONTEXT = np.dtype(
    [
        ("edge", "i8"),  # of the element, or NOWHERE while there is no context
        ("start", "i8"),  # the bytes of the record that it was read from
        ("piece_start", "i8"),  # those of the element, with its name
        ("name_end", "i8"),
        ("element_end", "i8"),
        ("end", "i8"),
        ("size", "i8"),  # its entries in the `Row`
    ]
)


class _Slates(NamedTuple):
    """The path of a slate's element, and what is kept of the last context."""

    each: Bytes
    """Empty if records are no slates."""
    context: Any
    """One row of `_CONTEXT`."""
    present: Ints
    part_keys: Hashes


class StreamHasher(Hasher):
    """A hasher that learns its stream's layouts. One thread at a time may call `hash_batch`."""

    def __init__(self, spec: FeatureSpec, first_places: Mapping[str, int] | None = None) -> None:
        super().__init__(spec, first_places)
        self._each = np.frombuffer((spec.each or "").encode(), np.uint8)
        self._layouts = Layouts()
        self._known = KnownFields.of(self._layouts, self._rules)

    def hash_batch(self, values: Blobs) -> tuple[Features, Bytes]:
        """Return what `hash` does, and learn from the records that followed no known layout."""
        layouts = self._layouts
        parse_errors = np.empty(values.size, np.uint8)
        missed = np.zeros(values.size, np.bool_)
        edges = np.empty(tape_length(values.longest), np.int16)
        slates = _Slates(
            each=self._each,
            context=np.empty(1, _CONTEXT),
            present=np.empty_like(self._known.present),
            part_keys=np.empty(len(self._rules.parts), np.uint64),
        )
        features = self._filled(
            _hash, values, parse_errors, missed, layouts.graph, edges, self._known, slates
        )
        if layouts.learn(values, missed):
            self._known = KnownFields.of(layouts, self._rules)
        return features, parse_errors


@kernel
def _hash(
    events: Blobs,
    rules: FieldRules,
    tape: Tape,
    row: Row,
    out: Features,
    parse_errors: Bytes,
    missed: Bools,
    graph: Graph,
    edges: NDArray[np.int16],
    known: KnownFields,
    slates: _Slates,
) -> tuple[int, int]:
    """Write a row for each valid record, and return how many rows and entries there are."""
    data = events.data
    reading = Reading(data, tape, edges, rules, known, row)
    context = slates.context[0]
    context.edge = NOWHERE
    rows = 0
    used = 0
    out.starts[0] = 0
    sorted_size = -1
    record = 0
    while record < len(events.starts):
        start = events.starts[record]
        end = events.ends[record]
        parse_error = 0
        shares_context = context.edge != NOWHERE
        if shares_context:
            size, element = _reuse_context(reading, slates, graph, start, end)
        else:
            parse_error, walked = scan_by_layout(data, start, end, tape, graph, edges)
            missed[record] = is_missed(data, end, parse_error, walked)
            size, element = _read_context(reading, slates, graph, start, end, walked)
        if size >= 0 and element != NOWHERE:
            size, _ = read_members(reading, element, int(np.int64(tape[element].after)), size)
        if size >= 0 and len(rules.parts):
            size = add_computed(reading, size)
        if 0 <= size <= MAX_FEATURES:
            size = write_row(known, row, out, used)
        if not 0 <= size <= MAX_FEATURES:
            context.edge = NOWHERE
            if shares_context:
                continue  # the same record again, from its start
            size = -parse_error
            if not parse_error:
                size, sorted_size = write_sorted(data, tape, rules, row, sorted_size, out, used)
        parse_errors[record] = max(-size, 0)
        record += 1
        if size >= 0:
            used += size
            rows += 1
            out.starts[rows] = used
    return rows, used


@inline
def _read_context(
    reading: Reading, slates: _Slates, graph: Graph, start: int, end: int, walked: bool
) -> tuple[int, int]:
    """Read all of a scanned record but a slate's element, and keep that as the context.

    Returns the row's size, and the element's node or NOWHERE.
    """
    tape = reading.tape
    root = begin_record(reading) if walked else NOWHERE
    if root == NOWHERE:
        return NOWHERE, NOWHERE
    stop = int(np.int64(tape[root].after))
    element = NOWHERE
    if len(slates.each):
        element = find(reading.data, tape, 0, slates.each, reading.row.text)
    if not root < element < stop:
        element = NOWHERE
    size, at = read_members(reading, root + 1, stop if element == NOWHERE else element, 0)
    if size < 0 or element == NOWHERE:
        return size, NOWHERE
    is_read = at == element  # and not within a member that is passed over, or read as a list
    size, _ = read_members(reading, max(at, tape[element].after), stop, size)
    if not is_read:
        return size, NOWHERE

    node = tape[element]
    context = slates.context[0]
    context.edge = reading.edges[element]
    context.start = start
    context.piece_start = node.name_start - graph.edges[context.edge].name_start
    context.name_end = node.name_end + 1
    context.element_end = node.end + (node.kind == STRING)
    context.end = end
    context.size = size
    for word, present in enumerate(reading.known.present):
        slates.present[word] = present
    for number, part in enumerate(reading.rules.parts):
        slates.part_keys[number] = reading.row.part_keys[part]
    return size, element


@inline
def _reuse_context(
    reading: Reading, slates: _Slates, graph: Graph, start: int, end: int
) -> tuple[int, int]:
    """Scan only a record's element, and put the row back as `_read_context` left it.

    Returns what that does. The size is negative if the record has another context.
    """
    data = reading.data
    context = slates.context[0]
    before = context.name_end - context.start
    after = context.end - context.element_end
    piece_start = start + context.piece_start - context.start
    if not (
        before + after < end - start
        and is_walkable(data, start, end)
        and _are_equal(data, context.start, start, before)
        and _are_equal(data, context.element_end, end - after, after)
        and walk(data, piece_start, end - after, reading.tape, graph, reading.edges, context.edge)
    ):
        return NOWHERE, NOWHERE
    for word, present in enumerate(slates.present):
        reading.known.present[word] = present
    for number, part in enumerate(reading.rules.parts):
        reading.row.part_keys[part] = slates.part_keys[number]
    return context.size, 0


@inline
def _are_equal(data: Bytes, one: int, other: int, size: int) -> bool:
    """Return whether the bytes at two offsets are the same. It may load past their ends."""
    for at in range(0, size, WIDTH):
        different = differences(data, one + at, data, other + at)
        if different:
            return at + first(different) >= size
    return True
