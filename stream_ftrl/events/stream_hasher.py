"""A faster hasher for long streams, whose records look like each other.

When a record follows a layout (see `layouts`), each node of its tape comes with the number of its
member. What `Hasher` works out for each field of each record is here worked out once for each
member: the hash of its name, its rule, and its rank in a sorted row. Reading a record notes each
field's entries at its rank, and writing the row is one pass over the ranks that it had.

The rows are those of `Hasher`: a record with anything unusual about it goes the plain way.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bools, Bytes, Features, Ints
from stream_ftrl.events import features as kinds
from stream_ftrl.events.canonical import NOWHERE, hash_value
from stream_ftrl.events.features import FeatureSpec, FieldRules
from stream_ftrl.events.hasher import Hasher, write_sorted
from stream_ftrl.events.layouts import Graph, Layouts, Member, is_missed, scan_by_layout
from stream_ftrl.events.parse_errors import MAX_FEATURES, MAX_NAME_BYTES
from stream_ftrl.events.paths import find
from stream_ftrl.events.row import (
    Row,
    add_crosses,
    add_dots,
    add_value,
    begin_row,
    fill_positions,
    holds_fields,
    is_read,
    put,
)
from stream_ftrl.events.scanner import ARRAY, NULL, OBJECT, Tape
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.kernels import WIDTH, first, inline, kernel

_FIELD = np.dtype(
    [
        ("name", "u8"),
        ("key", "u8"),  # its one entry, if `first` is _IN_KEY
        ("rule", "i4"),
        ("first", "i4"),  # its entries in the `Row`
        ("stop", "i4"),
        ("is_category", "?"),  # this and the next two are from its rule
        ("emits", "?"),
        ("interacts", "?"),
    ],
    align=True,
)
_IN_KEY = -1


class _KnownFields(NamedTuple):
    """The fields that the layouts have, and where each goes in a row."""

    fields: Any
    """A `_FIELD` for each, in the order of a row."""
    ranks: Ints
    """By member: the index of its field, or NOWHERE."""
    computed: Ints
    """The ranks of the crosses, the dots, and the positions that are filled in."""
    present: Ints
    """A bit for each rank: whether the record that was last read has the field."""
    root: int
    """The member that holds the features. With NOWHERE, every record goes the plain way."""

    @classmethod
    def of(cls, members: dict[Member, int], rules: FieldRules) -> Self:
        path = rules.path.tobytes()
        outside_arrays = [member for member in members if None not in member]
        root = next((member for member in outside_arrays if _dotted(member) == path), None)
        if root is None or len(rules.reaches):
            nothing = np.zeros(0, np.int64)
            return cls(np.zeros(0, _FIELD), nothing, nothing, nothing, NOWHERE)

        name_by_member = {}
        for member in outside_arrays:
            name = _dotted(member[len(root) :])
            is_inside = member != root and member[: len(root)] == root
            if is_inside and len(name) <= MAX_NAME_BYTES:
                name_by_member[members[member]] = hash_text(name.decode())
        member_names = np.array(list(name_by_member.values()), np.uint64)
        is_cross = rules.rules["kind"] == kinds.CROSS
        is_computed = is_cross | rules.rules["is_dot"]
        is_computed[rules.positions] = True
        computed_names = rules.rules["name"][is_computed]
        names = np.unique(np.append(member_names, computed_names))

        numbers = {name: at for at, name in enumerate(rules.rules["name"][~is_cross].tolist())}
        fields = np.zeros(len(names), _FIELD)
        fields["name"] = names
        fields["rule"] = [numbers.get(name, 0) for name in names.tolist()]
        own = rules.rules[fields["rule"]]
        fields["is_category"] = (own["kind"] == kinds.CATEGORY) & (own["separator"] == 0)
        fields["emits"] = own["emits"]
        fields["interacts"] = own["interacts"]

        ranks = np.full(len(members), NOWHERE)
        ranks[list(name_by_member)] = names.searchsorted(member_names)
        present = np.zeros(len(fields) // WIDTH + 1, np.int64)
        return cls(fields, ranks, names.searchsorted(computed_names), present, members[root])


def _dotted(member: Member) -> bytes:
    return b".".join(name or b"" for name in member)


class StreamHasher(Hasher):
    """A hasher that learns its stream's layouts. One thread at a time may call `hash_batch`."""

    def __init__(self, spec: FeatureSpec, first_places: Mapping[str, int] | None = None) -> None:
        super().__init__(spec, first_places)
        self._layouts = Layouts()
        self._known = _KnownFields.of({}, self._rules)

    def hash_batch(self, values: Blobs) -> tuple[Features, Bytes]:
        """Return what `hash` does, and learn from the records that followed no known layout."""
        layouts = self._layouts
        parse_errors = np.empty(values.size, np.uint8)
        missed = np.empty(values.size, np.bool_)
        members = np.empty(values.longest // 2 + 2, np.int16)
        features = self._filled(
            _hash, values, parse_errors, missed, layouts.graph, members, self._known
        )
        if layouts.learn(values, missed):
            self._known = _KnownFields.of(layouts.members, self._rules)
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
    members: NDArray[np.int16],
    known: _KnownFields,
) -> tuple[int, int]:
    """Write a row for each valid record, and return how many rows and entries there are."""
    data = events.data
    starts = events.starts
    ends = events.ends
    rows = 0
    used = 0
    out.starts[0] = 0
    sorted_size = -1
    for record in range(len(starts)):
        parse_error, walked = scan_by_layout(
            data, starts[record], ends[record], tape, graph, members
        )
        missed[record] = is_missed(data, ends[record], parse_error, walked)
        size = -parse_error
        is_written = walked and _read(data, tape, members, rules, known, row)
        if is_written:
            size = _write(known, row, out, used)
        if not parse_error and (not is_written or size > MAX_FEATURES):
            size, sorted_size = write_sorted(data, tape, rules, row, sorted_size, out, used)
        parse_errors[record] = max(-size, 0)
        if size >= 0:
            used += size
            rows += 1
            out.starts[rows] = used
    return rows, used


@inline
def _read(
    data: Bytes,
    tape: Tape,
    members: NDArray[np.int16],
    rules: FieldRules,
    known: _KnownFields,
    row: Row,
) -> bool:
    """Note a record's entries in the known fields, as `read_fields` would read them.

    Returns False if the record must go the plain way, as for a parse error or a field that comes
    twice. It needs no `paths.Walk`, since a member's number stands for its whole dotted name.
    """
    root = find(data, tape, 0, rules.path, row.text)
    if root == NOWHERE or tape[root].kind != OBJECT or members[root] != known.root:
        return False
    begin_row(rules, row)
    for word in range(len(known.present)):
        known.present[word] = 0
    at = root + 1
    stop = tape[root].after
    size = 0
    while at < stop:
        node = tape[np.uint64(at)]
        rank = known.ranks[np.uint16(members[np.uint64(at)])]
        if rank == NOWHERE:
            return False
        field = known.fields[np.uint64(rank)]
        if _is_present(known, rank):
            return False
        if field.is_category and NULL < node.kind < ARRAY:
            field.key = hash_value(data, node, row.text, field.name)
            if len(rules.parts):
                row.part_keys[np.uint32(field.rule)] = field.key
            _set_present(known, rank)
            field.first = _IN_KEY if field.emits else 0
            field.stop = 0
            at += 1
            continue
        rule = rules.rules[field.rule]
        if holds_fields(node, rule):
            at += 1
            continue
        _set_present(known, rank)
        field.first = size
        if is_read(node, rule):
            size = add_value(data, tape, at, field.name, rules, field.rule, row, size)
        if size < 0:
            return False
        at = node.after
        field.stop = size
    if len(rules.parts):
        first_computed = size
        if len(rules.dots):
            size = add_dots(rules, row, size, False)
        if size < 0:
            return False
        size = add_crosses(rules, row, size)
        if len(rules.positions):
            size = fill_positions(rules, row, size)
        if size < 0:
            return False
        for entry in range(first_computed, size):  # note these in their fields
            for rank in known.computed:
                field = known.fields[rank]
                if field.name == row.fields[entry]:
                    if not _is_present(known, rank):
                        _set_present(known, rank)
                        field.first = entry
                    elif field.first < first_computed or field.stop != entry:
                        return False  # a member has its name, or its entries are not adjacent
                    field.stop = entry + 1
    return size <= MAX_FEATURES


@inline
def _is_present(known: _KnownFields, rank: int) -> bool:
    return bool(known.present[np.uint64(rank // WIDTH)] >> rank % WIDTH & 1)


@inline
def _set_present(known: _KnownFields, rank: int) -> None:
    known.present[np.uint64(rank // WIDTH)] |= 1 << rank % WIDTH


@inline
def _write(known: _KnownFields, row: Row, out: Features, used: int) -> int:
    """Append the record's entries to `out`, and return their count, even if they do not fit."""
    at = np.uint64(used)
    for word, present in enumerate(known.present):
        left = present
        while left:
            at = _write_field(known.fields[np.uint64(word * WIDTH + first(left))], row, out, at)
            left &= left - 1
    return int(np.int64(at)) - used


@inline
def _write_field(field: Any, row: Row, out: Features, at: np.uint64) -> np.uint64:
    """Write those of a field's entries that fit, from `at` on. Return the index after them all."""
    capacity = np.uint64(len(out.keys))
    if field.first == _IN_KEY:
        if at < capacity:
            out.keys[at] = field.key
            out.values[at] = 1.0
            name = field.name  # read before the writes, which is faster
            out.interacts[at] = field.interacts
            out.fields[at] = name
        return at + np.uint64(1)
    for entry in range(field.first, field.stop):
        if at < capacity:
            put(row, entry, out, int(np.int64(at)))
        at += np.uint64(1)
    return at
