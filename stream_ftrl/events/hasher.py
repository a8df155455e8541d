"""From JSON records to sparse rows of hashed keys, with no Python object for a feature.

Each record is scanned, read into a `row.Row`, sorted by field and appended to the batch. It is
sorted so that the order of an event's members changes no sum's rounding.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Bytes, Features
from stream_ftrl.events import candidates
from stream_ftrl.events.features import FeatureSpec, FieldRules, field_id
from stream_ftrl.events.listing import fields_at
from stream_ftrl.events.parse_errors import MAX_FEATURES, MAX_RECORD_BYTES
from stream_ftrl.events.row import Row, fill_positions, put, read_fields
from stream_ftrl.events.scanner import Tape, new_tape, scan
from stream_ftrl.kernels import inline, kernel, subroutine

_FIRST_WIDTH = 64  # entries to allow for each event, until a call has shown how many there are
_ENTRY, _FIELD = range(2)  # the columns of `Row.order`


class Hasher:
    """Hashes events by a feature spec.

    No result depends on an earlier call, so threads may share it.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        first_places: Mapping[str, int] | None = None,
        unread: Collection[str] = (),
    ) -> None:
        """Prepare a spec's rules. `first_places` has the key of each position, if it is absent.

        The fields in `unread` count as absent from every event.
        """
        self._rules = FieldRules.of(spec, first_places or {}, unread)
        self._listed = [*spec.fields, *(first_places or ())]
        self._pool: list[tuple[Tape, Row]] = []  # making them takes longer than one event does
        self._width = _FIRST_WIDTH

    def hash(self, values: Blobs) -> tuple[Features, Bytes]:
        """Return a row for each valid record, and every record's parse error: 0 if it is valid."""
        parse_errors = np.empty(values.size, np.uint8)
        return self._filled(_hash, values, parse_errors), parse_errors

    def hash_apart(self, request: candidates.Scanned, each: Bytes) -> tuple[Features, Bools]:
        """Return a row for each context and for each candidate, and which must be merged instead.

        `each` is the path of a slate's array, or empty. See `candidates`.
        """
        whole = np.empty(request.events.size, np.bool_)
        context = candidates.Context.new(request, self._rules)

        def fill(_: Blobs, rules: FieldRules, _tape: Tape, row: Row, out: Features) -> Any:
            return candidates.hash_apart(request, rules, row, out, whole, each, context)

        return self._filled(fill, request.events), whole

    def hash_with_names(self, event: bytes) -> tuple[Features, list[str]]:
        """Return the features of one valid record, and the name of each one's field."""
        features, _ = self.hash(Blobs.of([event]))
        present = dict(fields_at(event, self._rules.path.tobytes().decode()))
        names = {field_id(name): name for name in (*self._listed, *present)}
        return features, [names.get(field, f"#{field:08x}") for field in features.fields.tolist()]

    def _filled(self, fill: Callable[..., tuple[int, int]], events: Blobs, *rest: Any) -> Features:
        """Return the batch that a kernel fills. If it was too small, the kernel runs again.

        `fill` returns how many rows and entries there are, even if they do not fit.
        """
        try:
            tape, row = self._pool.pop()
        except IndexError:
            tape = new_tape(MAX_RECORD_BYTES)
            row = Row.new(self._rules)
        size = events.size
        capacity = MAX_FEATURES + min(self._width * size, len(events.data) // 2)
        while True:
            out = Features.empty(size, capacity)
            rows, entries = fill(events, self._rules, tape, row, out, *rest)
            if entries <= capacity:
                self._pool.append((tape, row))
                # Batches are kept with all their capacity, so allow only an eighth more. Allow
                # more after a few events, whose width says little about that of the next.
                with_an_eighth = 9 * entries // (8 * size + 1)
                after_few = 2**13 // (size + 128)
                self._width = 2 + with_an_eighth + after_few
                return out.first(rows)
            capacity = entries


@kernel
def _hash(
    events: Blobs, rules: FieldRules, tape: Tape, row: Row, out: Features, parse_errors: Bytes
) -> tuple[int, int]:
    """Write a row for each valid record, and return how many rows and entries there are."""
    data = events.data
    rows = 0
    used = 0
    out.starts[0] = 0
    sorted_size = -1
    for record in range(len(events.starts)):
        size = -scan(data, events.starts[record], events.ends[record], tape)
        if size == 0:
            size, sorted_size = write_sorted(data, tape, rules, row, sorted_size, out, used)
        parse_errors[record] = max(-size, 0)
        if size >= 0:
            used += size
            rows += 1
            out.starts[rows] = used
    return rows, used


@inline
def write_sorted(
    data: Bytes, tape: Tape, rules: FieldRules, row: Row, sorted_size: int, out: Features, used: int
) -> tuple[int, int]:
    """Read a scanned record, and append its sorted row to `out` if it fits.

    Returns the row's size or its parse error, negated, and the size of the row that was last
    sorted. Most events have the fields of the one before, whose order then serves again.
    """
    size = read_fields(data, tape, rules, row)
    if size >= 0 and len(rules.positions):
        size = fill_positions(rules, row, size)
    if size >= 0 and (size != sorted_size or _has_other_fields(row, size)):
        sorted_size = _sort(row, size)
    if used + size <= len(out.keys):
        for rank in range(size):
            put(row, row.order[rank, _ENTRY], out, used + rank)
    return size, sorted_size


@inline
def _has_other_fields(row: Row, size: int) -> bool:
    """Return whether the row's fields differ from those of the row that was last sorted."""
    differences = np.uint64(0)
    for rank in range(size):
        differences |= row.fields[np.uint64(row.order[rank, _ENTRY])] ^ row.order[rank, _FIELD]
    return bool(differences)


@subroutine
def _sort(row: Row, size: int) -> int:
    """Fill `row.order` with the entries, by field and then as they came. Return `size`.

    Fields are hashes, so a counting sort by their high bits leaves an insertion sort little to do.
    """
    order = row.order
    buckets = row.buckets[: 2 * size]
    for bucket in range(len(buckets)):
        buckets[bucket] = 0
    for entry in range(size):
        buckets[_bucket_of(row.fields[entry], len(buckets))] += 1
    start = 0
    for bucket in range(len(buckets)):
        count = buckets[bucket]
        buckets[bucket] = start
        start += count
    for entry in range(size):
        own = _bucket_of(row.fields[entry], len(buckets))
        order[buckets[own], _ENTRY] = entry
        order[buckets[own], _FIELD] = row.fields[entry]
        buckets[own] += 1

    for last in range(1, size):
        entry = order[last, _ENTRY]
        field = order[last, _FIELD]
        at = last
        while at and field < order[at - 1, _FIELD]:
            order[at, _ENTRY] = order[at - 1, _ENTRY]
            order[at, _FIELD] = order[at - 1, _FIELD]
            at -= 1
        order[at, _ENTRY] = entry
        order[at, _FIELD] = field
    return size


@inline
def _bucket_of(field: np.uint64, buckets: int) -> np.uint64:
    """Return a field's bucket. A greater field never has a lower one."""
    return (field >> np.uint64(32)) * np.uint64(buckets) >> np.uint64(32)
