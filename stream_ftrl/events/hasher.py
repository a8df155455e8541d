"""From JSON records to sparse rows of hashed keys, with no Python object for a feature.

A row is sorted by field, so the order of an event's members changes no sum's rounding.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Bytes, Features
from stream_ftrl.events import candidates
from stream_ftrl.events.features import FeatureSpec, FieldRules, field_id
from stream_ftrl.events.listing import fields_at
from stream_ftrl.events.parse_errors import MAX_FEATURES, MAX_RECORD_BYTES
from stream_ftrl.events.row import Row, fill_places, put, read_fields
from stream_ftrl.events.scanner import Tape, new_tape, scan
from stream_ftrl.kernels import inline, kernel, subroutine


class Hasher:
    """No result depends on an earlier call, so threads may share it."""

    def __init__(self, spec: FeatureSpec, first_places: Mapping[str, int] | None = None) -> None:
        """`first_places` has the key that each position gets in an event that lacks it."""
        self._rules = FieldRules.of(spec, first_places or {})
        self._listed = [*spec.fields, *(first_places or ())]
        self._spare: list[tuple[Tape, Row]] = []  # making them takes longer than one event does
        self._width = 64  # entries to make room for in each event, going by the last call

    def hash(self, values: Blobs) -> tuple[Features, Bytes]:
        """The features of the sound records, and the fault of every record."""
        parse_errors = np.empty(values.size, np.uint8)
        return self._filled(_hash, values, parse_errors), parse_errors

    def hash_apart(self, request: candidates.Scanned, each: Bytes) -> tuple[Features, Bools]:
        """The first event is the context. Returns a row for each, and which must be merged."""
        whole = np.empty(request.events.size, np.bool_)
        context = candidates.Context.new(request, self._rules)

        def fill(_: Blobs, rules: FieldRules, _tape: Tape, row: Row, out: Features) -> Any:
            return candidates.hash_apart(request, rules, row, out, whole, each, context)

        return self._filled(fill, request.events), whole

    def _filled(self, fill: Callable[..., tuple[int, int]], events: Blobs, *rest: Any) -> Features:
        """`fill` returns how many rows and entries there are, even if it has no room for them."""
        try:
            tape, row = self._spare.pop()
        except IndexError:
            tape, row = new_tape(MAX_RECORD_BYTES), Row.new(self._rules)
        size = events.size
        room = MAX_FEATURES + min(self._width * size, len(events.data) // 2)
        while True:
            out = Features.empty(size, room)
            rows, entries = fill(events, self._rules, tape, row, out, *rest)
            if entries <= room:
                self._spare.append((tape, row))
                # Batches are kept with all their room, so allow only an eighth more. Allow more
                # after a few events, whose width says little about that of the next.
                self._width = 2 + 9 * entries // (8 * size + 1) + 2**13 // (size + 128)
                return out.first(rows)
            room = entries

    def hash_with_names(self, event: bytes) -> tuple[Features, list[str]]:
        """The features of one sound record, and the name of each one's field."""
        features, _ = self.hash(Blobs.of([event]))
        present = dict(fields_at(event, self._rules.path.tobytes().decode()))
        names = {field_id(name): name for name in (*self._listed, *present)}
        return features, [names.get(field, f"#{field:08x}") for field in features.fields.tolist()]


@kernel
def _hash(
    events: Blobs, rules: FieldRules, tape: Tape, row: Row, out: Features, parse_errors: Bytes
) -> tuple[int, int]:
    data, starts, ends = events
    rows = used = out.starts[0] = 0
    sorted_size = -1
    for record in range(len(starts)):
        size = -scan(data, starts[record], ends[record], tape)
        if size == 0:
            size, sorted_size = write_sorted(data, tape, rules, row, sorted_size, out, used)
        parse_errors[record] = max(-size, 0)
        if size >= 0:
            used, rows = used + size, rows + 1
            out.starts[rows] = used
    return rows, used


@inline
def write_sorted(
    data: Bytes, tape: Tape, rules: FieldRules, row: Row, sorted_size: int, out: Features, used: int
) -> tuple[int, int]:
    """The row's size or its fault, negated, and the size of the row that was last sorted."""
    size = read_fields(data, tape, rules, row)
    if size >= 0 and len(rules.places):
        size = fill_places(rules, row, size)
    if size >= 0 and (size != sorted_size or _has_other_fields(row, size)):
        sorted_size = _sort(row, size)
    for place in range(size if used + size <= len(out.keys) else 0):
        put(row, row.order[place, 0], out, used + place)
    return size, sorted_size


@inline
def _has_other_fields(row: Row, size: int) -> bool:
    """Than the row that was last sorted. Most events are like the one before."""
    differences = np.uint64(0)
    for at in range(size):
        differences |= row.fields[np.uint64(row.order[at, 0])] ^ row.order[at, 1]
    return bool(differences)


@subroutine
def _sort(row: Row, size: int) -> int:
    """By field, then by place. Shellsort, since Numba's own sorts take seconds to compile."""
    order, gap = row.order, size
    for at in range(size):
        order[at, 0], order[at, 1] = at, row.fields[at]
    while gap > 1:
        gap = gap // 3 | 1
        for last in range(gap, size):
            at, entry, field = last, order[last, 0], order[last, 1]
            while at >= gap and (field, entry) < (order[at - gap, 1], order[at - gap, 0]):
                order[at, 0], order[at, 1] = order[at - gap, 0], order[at - gap, 1]
                at -= gap
            order[at, 0], order[at, 1] = entry, field
    return size
