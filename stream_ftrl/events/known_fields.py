"""Reads the features of a record that has followed a layout, as `row` would read them.

Each node of such a record's tape comes with its edge in the layouts' graph. What `row` works out
for each field of each record is here worked out once for each edge: the hash of its name, its
rule, and its rank in a sorted row. Reading a record notes each field's entries at its rank, and
writing the row is one pass over the ranks that it had.

A step that meets anything unusual, such as a parse error or a field that comes twice, returns a
negative size. The record must then go the plain way.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bytes, Features, Ints
from stream_ftrl.events import features as kinds
from stream_ftrl.events.canonical import NOWHERE, hash_value
from stream_ftrl.events.features import FieldRules
from stream_ftrl.events.layouts import Layouts, Member
from stream_ftrl.events.parse_errors import MAX_NAME_BYTES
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
from stream_ftrl.kernels import WIDTH, first, inline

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
_ROOT = -2  # in place of a rank: the member that holds the features
_UNUSUAL = -1  # in place of a size


class KnownFields(NamedTuple):
    """The fields that the layouts have, and where each goes in a row."""

    fields: Any
    """A `_FIELD` for each, in the order of a row."""
    ranks: Ints
    """By edge: the index of its field, _ROOT or NOWHERE."""
    computed: Ints
    """The ranks of the crosses, the dots, and the positions that are filled in."""
    present: Ints
    """A bit for each rank: whether the record that was last read has the field."""

    @classmethod
    def of(cls, layouts: Layouts, rules: FieldRules) -> Self:
        members = layouts.members
        edges = layouts.graph.edges
        path = rules.path.tobytes()
        outside_arrays = [member for member in members if None not in member]
        root = next((member for member in outside_arrays if _dotted(member) == path), None)
        if root is None or len(rules.reaches):
            nothing = np.zeros(0, np.int64)
            return cls(np.zeros(0, _FIELD), np.full(len(edges), NOWHERE), nothing, nothing)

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
        ranks[members[root]] = _ROOT
        present = np.zeros(len(fields) // WIDTH + 1, np.int64)
        return cls(fields, ranks[edges["member"]], names.searchsorted(computed_names), present)


def _dotted(member: Member) -> bytes:
    return b".".join(name or b"" for name in member)


class Reading(NamedTuple):
    """What the steps of reading a record share."""

    data: Bytes
    tape: Tape
    edges: NDArray[np.int16]
    """The edge of each node."""
    rules: FieldRules
    known: KnownFields
    row: Row


@inline
def begin_record(reading: Reading) -> int:
    """Forget the record before. Return the node that holds the features, or NOWHERE."""
    known = reading.known
    root = find(reading.data, reading.tape, 0, reading.rules.path, reading.row.text)
    if root == NOWHERE or reading.tape[root].kind != OBJECT:
        return NOWHERE
    begin_row(reading.rules, reading.row)
    for word in range(len(known.present)):
        known.present[word] = 0
    return root if known.ranks[reading.edges[root]] == _ROOT else NOWHERE


@inline
def read_members(reading: Reading, at: int, stop: int, size: int) -> tuple[int, int]:
    """Note the fields of the nodes from `at` up to `stop`. Return the row's size and the next node.

    It needs no `paths.Walk`, since an edge stands for a whole dotted name.
    """
    data, tape, edges, rules, known, row = reading
    while at < stop:
        node = tape[np.uint64(at)]
        rank = known.ranks[np.uint16(edges[np.uint64(at)])]
        if rank < 0:
            return _UNUSUAL, at
        field = known.fields[np.uint64(rank)]
        if _is_present(known, rank):
            return _UNUSUAL, at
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
            return _UNUSUAL, at
        at = node.after
        field.stop = size
    return size, at


@inline
def add_computed(reading: Reading, size: int) -> int:
    """Add the dots, the crosses and the absent positions, and return the row's size."""
    _, _, _, rules, known, row = reading
    first_computed = size
    if len(rules.dots):
        size = add_dots(rules, row, size, False)
    if size >= 0:
        size = add_crosses(rules, row, size)
    if size >= 0 and len(rules.positions):
        size = fill_positions(rules, row, size)
    for entry in range(first_computed, size):  # note these in their fields
        for rank in known.computed:
            field = known.fields[rank]
            if field.name == row.fields[entry]:
                if not _is_present(known, rank):
                    _set_present(known, rank)
                    field.first = entry
                elif field.first < first_computed or field.stop != entry:
                    return _UNUSUAL  # a member has its name, or its entries are not adjacent
                field.stop = entry + 1
    return size


@inline
def _is_present(known: KnownFields, rank: int) -> bool:
    return bool(known.present[np.uint64(rank // WIDTH)] >> rank % WIDTH & 1)


@inline
def _set_present(known: KnownFields, rank: int) -> None:
    known.present[np.uint64(rank // WIDTH)] |= 1 << rank % WIDTH


@inline
def write_row(known: KnownFields, row: Row, out: Features, used: int) -> int:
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
