"""The hasher for long streams. It knows the members of their layouts by number.

So it neither hashes a field's name, nor looks for its rule, nor sorts the row. The rows are the
same: whatever is unusual about a record goes the plain hasher's way.
"""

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
from stream_ftrl.events.row import Row, add_crosses, add_dots, add_value, holds_fields, is_read, put
from stream_ftrl.events.scanner import ARRAY, NULL, OBJECT, Tape
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.kernels import inline, kernel

_FIELD = np.dtype(
    [("name", "u8"), ("key", "u8")]
    + [(name, "i4") for name in ("rule", "record", "first", "stop")]
    + [(flag, "?") for flag in ("is_category", "emits", "interacts")],
    align=True,
)
"""`record` is the last that had the field. Its entry is `key`, or else those of the row from
`first` up to `stop`."""
_IN_KEY = -1


class _KnownFields(NamedTuple):
    fields: Any
    """In the order of a row."""
    ranks: Ints
    """By member: its place among them, or NOWHERE."""
    computed: Ints
    """The places of the crosses and the dots."""
    root: int
    """The member that holds the features."""

    @classmethod
    def of(cls, members: dict[Member, int], rules: FieldRules) -> Self:
        path, named = rules.path.tobytes(), {}
        plain = {each: _dotted(each) for each in members if None not in each}
        root = next((each for each, name in plain.items() if name == path), None)
        if root is None or len(rules.reaches):
            return cls(np.zeros(0, _FIELD), np.zeros(0, np.int64), np.zeros(0, np.int64), NOWHERE)
        for member in plain:
            name = _dotted(member[len(root) :])
            if member[: len(root)] == root != member and len(name) <= MAX_NAME_BYTES:
                named[members[member]] = hash_text(name.decode())
        is_cross = rules.rules["kind"] == kinds.CROSS
        computed = rules.rules["name"][is_cross | rules.rules["is_dot"]]
        names = np.unique(np.append(np.array(list(named.values()), np.uint64), computed))
        numbers = {name: at for at, name in enumerate(rules.rules["name"][~is_cross].tolist())}
        fields, ranks = np.zeros(len(names), _FIELD), np.full(len(members), NOWHERE)
        fields["name"], fields["rule"] = names, [numbers.get(name, 0) for name in names.tolist()]
        own = rules.rules[fields["rule"]]
        fields["is_category"] = (own["kind"] == kinds.CATEGORY) & (own["separator"] == 0)
        fields["emits"], fields["interacts"] = own["emits"], own["interacts"]
        ranks[list(named)] = names.searchsorted(np.array(list(named.values()), np.uint64))
        return cls(fields, ranks, names.searchsorted(computed), members[root])


def _dotted(member: Member) -> bytes:
    return b".".join(name or b"" for name in member)


class StreamHasher(Hasher):
    """One thread at a time may call `hash_batch`."""

    def __init__(self, spec: FeatureSpec) -> None:
        super().__init__(spec)
        self._layouts = Layouts()
        self._known = _KnownFields.of({}, self._rules)

    def hash_batch(self, values: Blobs) -> tuple[Features, Bytes]:
        """As `hash` does."""
        parse_errors, missed = np.empty(values.size, np.uint8), np.empty(values.size, np.bool_)
        members, layouts = np.empty(values.longest // 2 + 2, np.int16), self._layouts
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
    data, starts, ends = events
    rows = used = out.starts[0] = 0
    sorted_size = -1
    for field in known.fields:
        field.record = NOWHERE
    for record in range(len(starts)):
        parse_error, walked = scan_by_layout(
            data, starts[record], ends[record], tape, graph, members
        )
        missed[record], size = is_missed(data, ends[record], parse_error, walked), -parse_error
        if walked and _read(data, tape, members, rules, known, row, record):
            size = _write(known.fields, row, record, out, used)
        elif not parse_error:
            size, sorted_size = write_sorted(data, tape, rules, row, sorted_size, out, used)
        parse_errors[record] = max(-size, 0)
        if size >= 0:
            used, rows = used + size, rows + 1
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
    record: int,
) -> bool:
    """As `read_fields` does. False for a fault, or for a field that comes twice."""
    root = find(data, tape, 0, rules.path, row.text)
    if root == NOWHERE or tape[root].kind != OBJECT or members[root] != known.root:
        return False
    row.stamps[-1] += 1
    for part in rules.parts:
        row.part_keys[part] = 0
    at, stop, size = root + 1, tape[root].after, 0
    while at < stop:
        node, rank = tape[np.uint64(at)], known.ranks[np.uint16(members[np.uint64(at)])]
        if rank == NOWHERE:
            return False
        field = known.fields[np.uint64(rank)]
        if field.record == record:
            return False
        if field.is_category and NULL < node.kind < ARRAY:
            field.key = hash_value(data, node, row.text, field.name)
            row.part_keys[np.uint32(field.rule)] = field.key
            field.record, field.first, field.stop = record, _IN_KEY if field.emits else 0, 0
            at += 1
            continue
        rule = rules.rules[field.rule]
        if holds_fields(node, rule):
            at += 1
            continue
        field.record, field.first = record, size
        if is_read(node, rule):
            size = add_value(data, tape, at, field.name, rules, field.rule, row, size)
        if size < 0:
            return False
        at, field.stop = node.after, size
    if len(rules.parts):
        before, size = size, add_dots(rules, row, size, False) if len(rules.dots) else size
        if size < 0:
            return False
        size = add_crosses(rules, row, size)
        for entry in range(before, size):
            for rank in known.computed:
                field = known.fields[rank]
                if field.name == row.fields[entry]:
                    if field.record != record:
                        field.record, field.first = record, entry
                    elif field.first < before or field.stop != entry:
                        return False
                    field.stop = entry + 1
    return size + len(known.fields) <= MAX_FEATURES


@inline
def _write(fields: Any, row: Row, record: int, out: Features, used: int) -> int:
    """Returns the row's size, even if there is no room for it."""
    at, room = np.uint64(used), np.uint64(len(out.keys))
    for field in fields:
        if field.record != record:
            continue
        if field.first == _IN_KEY:
            if at < room:
                out.keys[at], out.values[at] = field.key, 1.0
                out.interacts[at], out.fields[at] = field.interacts, field.name
            at += np.uint64(1)
            continue
        for entry in range(field.first, field.stop):
            if at < room:
                put(row, entry, out, int(np.int64(at)))
            at += np.uint64(1)
    return int(np.int64(at)) - used
