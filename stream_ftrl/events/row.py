"""Reads the features of one scanned record into a row.

An *entry* of a row is one feature: a key, a value and the field that it came from. A key is XXH64
of the canonical form of the field's value, seeded with XXH64 of the field's dotted name. So
`{"user": {"city": "Rome"}}` gives the key `xxh64("Rome", seed=xxh64("user.city"))` and the value 1.

`read_fields` walks the record's members, finds each one's rule by the hash of its name, and adds
entries as the rule says. Then it adds the fields whose paths go into arrays, the dot products and
the crosses. A row has no key twice.

Each step that adds entries takes the row's `size`. It returns the new size, or else a parse error,
negated. In these steps, `name` is the hash of a dotted name and `number` is the index of a rule.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Bytes, Features, Floats, Hashes, Ints
from stream_ftrl.events import features as kinds
from stream_ftrl.events.canonical import (
    NOWHERE,
    decimal_of,
    hash_buffer,
    hash_value,
    new_text,
    to_float,
    unescape,
    write_count,
)
from stream_ftrl.events.features import GROUPING, SHIFTS, FieldRules, cell_of, key_of
from stream_ftrl.events.parse_errors import (
    MAX_FEATURES,
    MAX_NAME_BYTES,
    MAX_NUMBER,
    MAX_RECORD_BYTES,
    ParseError,
)
from stream_ftrl.events.paths import find, first_field, new_stack, next_field
from stream_ftrl.events.scanner import ARRAY, NULL, OBJECT, POINT, STRING, Tape, is_nan_text
from stream_ftrl.events.vectors import (
    are_equally_long,
    dot,
    handle,
    is_from_context,
    new_vectors,
    read_vector,
)
from stream_ftrl.events.xxh64 import NO_SEED, xxh64
from stream_ftrl.kernels import inline, subroutine

_CHAIN_BITS = 13  # so many of a key's high bits choose its chain
_CHAIN_SHIFT = np.uint64(64 - _CHAIN_BITS)
_SPACE = ord(" ")


class Row(NamedTuple):
    """The row being built, and the buffers that building takes."""

    keys: Hashes
    values: Floats
    interacts: Bools
    fields: Hashes
    """The hash of the name of each entry's field."""
    newest: NDArray[np.uint16]
    """By a key's high bits: the last entry that had such a key, in this row or an earlier one."""
    earlier: NDArray[np.uint16]
    """For each entry: the one before it in this row whose key has the same high bits, or itself."""
    part_keys: Hashes
    """For each rule: the key that a cross takes from it, a vector's handle, or 0."""
    vectors: Floats
    text: Bytes
    """For the canonical form of one value."""
    name: Bytes
    """For the dotted name of one field."""
    stack: Ints
    """For `paths.next_field`."""
    order: Hashes
    """The index and the field of each entry, once they are sorted."""
    buckets: NDArray[np.uint16]
    """For sorting: two for each entry."""

    @classmethod
    def new(cls, rules: FieldRules) -> Self:
        """Return a row with buffers for any record."""
        capacity = MAX_FEATURES + 1  # one more shows that there are too many
        return cls(
            keys=np.empty(capacity, np.uint64),
            values=np.empty(capacity, np.float32),
            interacts=np.empty(capacity, np.bool_),
            fields=np.empty(capacity, np.uint64),
            newest=np.zeros(2**_CHAIN_BITS, np.uint16),
            earlier=np.empty(capacity, np.uint16),
            part_keys=np.empty(len(rules.rules), np.uint64),
            vectors=new_vectors(int((rules.rules["kind"] == kinds.VECTOR).sum())),
            text=new_text(MAX_RECORD_BYTES),
            name=np.empty(MAX_NAME_BYTES + 1, np.uint8),
            stack=new_stack(),
            order=np.empty((capacity, 2), np.uint64),
            buckets=np.empty(2 * capacity, np.uint16),
        )


@inline
def begin_row(rules: FieldRules, row: Row) -> None:
    """Forget the parts of the record before."""
    for part in rules.parts:
        row.part_keys[part] = 0


@inline
def put(row: Row, entry: int, out: Features, at: int) -> None:
    """Copy one entry of the row to entry `at` of a batch."""
    source = np.uint64(entry)
    target = np.uint64(at)
    out.keys[target] = row.keys[source]
    out.values[target] = row.values[source]
    out.interacts[target] = row.interacts[source]
    out.fields[target] = row.fields[source]


@subroutine
def read_fields(data: Bytes, tape: Tape, rules: FieldRules, row: Row) -> int:
    """Fill the row with a record's features. Return its size, or a parse error, negated."""
    root = find(data, tape, 0, rules.path, row.text)
    if root == NOWHERE or tape[root].kind != OBJECT:
        return -ParseError.MISSING_FEATURES.value
    begin_row(rules, row)
    size = 0
    walk = first_field(tape, root)
    while walk.at < walk.stop and 0 <= size <= MAX_FEATURES:
        node = tape[np.uint64(walk.at)]
        if is_name_too_long(node, walk.prefix):
            return -ParseError.TOO_LARGE.value
        name, inner_prefix = hash_name(data, node, row.name, walk.prefix)
        number = rule_of(rules, name)
        rule = rules.rules[np.uint64(number)]
        if rule.kind == kinds.CATEGORY and NULL < node.kind < ARRAY and not rule.separator:
            key = hash_value(data, node, row.text, name)  # the common case, without a call
            row.part_keys[np.uint64(number)] = key
            size = _add(row, size, name, key, 1.0, rule)
        elif is_read(node, rule):
            size = add_value(data, tape, walk.at, name, rules, number, row, size)
        walk = next_field(tape, walk, row.stack, holds_fields(node, rule), inner_prefix)
    for reach in rules.reaches:
        if 0 <= size <= MAX_FEATURES:
            size = _add_reached(data, tape, root, reach, rules, row, size)
    if len(rules.dots):
        size = add_dots(rules, row, size, False)
    if len(rules.parts) and size >= 0:
        size = add_crosses(rules, row, size)
    return size if size <= MAX_FEATURES else -ParseError.TOO_MANY_FEATURES.value


@inline
def is_name_too_long(node: Any, prefix: int) -> bool:
    """Return whether a member's dotted name is over the limit, with its own part as written."""
    return bool(prefix + node.name_end - node.name_start > MAX_NAME_BYTES)


@inline
def hash_name(data: Bytes, node: Any, dotted: Bytes, prefix: int) -> tuple[np.uint64, int]:
    """Return the hash of a member's dotted name and, for an object, the prefix of its members.

    The first `prefix` bytes of `dotted` lead to the member. An object's name and a dot are added.
    """
    if prefix or node.name_escaped or node.kind == OBJECT:
        length = unescape(data, node.name_start, node.name_end, dotted, prefix)
        dotted[np.uint64(length)] = POINT
        return hash_buffer(dotted, length, NO_SEED), length + 1
    return xxh64(data, node.name_start, node.name_end, NO_SEED), 0


@inline
def rule_of(rules: FieldRules, name: np.uint64) -> int:
    """Return the number of the rule with this name, or else 0: the rule for all other fields."""
    table = rules.by_name
    mask = np.uint64(len(table) - 1)
    at = name
    while table[at & mask] and rules.rules[table[at & mask]].name != name:
        at += np.uint64(1)
    return int(table[at & mask])


@inline
def holds_fields(node: Any, rule: Any) -> bool:
    """Return whether a member is an object whose own members are read, each by its own rule."""
    return bool(node.kind == OBJECT and not rule.listed)


@inline
def is_read(node: Any, rule: Any) -> bool:
    """Return whether a member is read as the value of a field."""
    if rule.kind == kinds.IGNORE or holds_fields(node, rule):
        return False
    return not (rule.entered and node.kind == ARRAY)


@inline
def _add(row: Row, size: int, name: np.uint64, key: np.uint64, value: float, rule: Any) -> int:
    """Append an entry, unless the row has its key or the field is only a part of others."""
    if not rule.emits or size > MAX_FEATURES:
        return size
    at = np.uint64(size)
    high_bits = key >> _CHAIN_SHIFT
    entry = np.uint64(row.newest[high_bits])
    row.earlier[at] = at
    if (entry < at) & (row.keys[entry] >> _CHAIN_SHIFT == high_bits):  # it is of this row
        row.earlier[at] = entry
        while row.keys[entry] != key and row.earlier[entry] != entry:
            entry = np.uint64(row.earlier[entry])
        if row.keys[entry] == key:
            return size
    row.newest[high_bits] = at
    row.fields[at] = name
    row.keys[at] = key
    row.values[at] = value
    row.interacts[at] = rule.interacts
    return size + 1


@subroutine
def _add_reached(
    data: Bytes, tape: Tape, root: int, reach: Any, rules: FieldRules, row: Row, size: int
) -> int:
    """Add a field whose path goes into an array, such as `imp[0].w` or `items[*].sku`."""
    paths = rules.reach_paths
    rule = rules.rules[reach.rule]
    end = reach.end if reach.split < 0 else reach.split
    at = find(data, tape, root, paths[reach.start : end], row.text)
    if at == NOWHERE:
        return size
    if reach.split < 0:
        return add_value(data, tape, at, rule.name, rules, reach.rule, row, size)
    if tape[at].kind != ARRAY:
        return size
    if rule.kind != kinds.CATEGORY or rule.crossed:
        return -ParseError.BAD_FEATURE.value
    return _add_list(data, tape, at, paths[reach.split : reach.end], rule.name, rule, row, size)


@subroutine
def add_value(
    data: Bytes,
    tape: Tape,
    at: int,
    name: np.uint64,
    rules: FieldRules,
    number: int,
    row: Row,
    size: int,
) -> int:
    """Add the value at node `at`, as its rule reads it. A null adds nothing."""
    node = tape[at]
    rule = rules.rules[number]
    if node.kind == NULL or rule.is_dot:  # a dot is computed, whatever has its name
        return size
    if rule.kind == kinds.VECTOR:
        length = read_vector(data, tape, at, row.text, row.vectors[rule.first])
        if length > 0:
            row.part_keys[number] = handle(rule.first, length)
        return size if length >= 0 else length
    if rule.kind != kinds.CATEGORY and node.kind < ARRAY:
        return _read_number(data, node, name, rules, number, row, size)
    if rule.separator and node.kind == STRING:
        return _add_separated(data, node, name, rule, row, size)
    if node.kind < ARRAY:
        key = hash_value(data, node, row.text, name)
        row.part_keys[number] = key
        return _add(row, size, name, key, 1.0, rule)
    if rule.kind == kinds.CATEGORY and node.kind == ARRAY and not rule.crossed:
        no_path = rules.reach_paths[:0]
        return _add_list(data, tape, at, no_path, name, rule, row, size)
    return -ParseError.BAD_FEATURE.value


@subroutine
def _add_list(
    data: Bytes, tape: Tape, at: int, inner: Bytes, name: np.uint64, rule: Any, row: Row, size: int
) -> int:
    """Add a list, whose items are the values at the path `inner` in the array's elements."""
    first = size
    element = at + 1
    while element < tape[at].after:
        item = find(data, tape, element, inner, row.text)
        element = tape[element].after
        if item != NOWHERE and tape[item].kind >= ARRAY:
            return -ParseError.BAD_FEATURE.value
        if item != NOWHERE and tape[item].kind != NULL and size - first < rule.max_items:
            size = _add(row, size, name, hash_value(data, tape[item], row.text, name), 1.0, rule)
    return _normalise_list(row, first, size)


@subroutine
def _add_separated(data: Bytes, node: Any, name: np.uint64, rule: Any, row: Row, size: int) -> int:
    """Add a list that is written as text, such as `a|b`.

    Spaces around an item are dropped, and so are empty items.
    """
    first = size
    text = row.text
    length = unescape(data, node.start, node.end, text, 0)
    start = 0
    end = 0
    for at in range(length + 1):
        if at == length or text[at] == rule.separator:
            if end > start and size - first < rule.max_items:
                key = hash_buffer(text[start:], end - start, name)
                size = _add(row, size, name, key, 1.0, rule)
            start = at + 1
            end = start
        elif text[at] != _SPACE:
            end = at + 1
        elif start == at:
            start = at + 1
            end = start
    return _normalise_list(row, first, size)


@inline
def _normalise_list(row: Row, first: int, size: int) -> int:
    """Give each of the last n entries the value 1 / sqrt(n), so a list weighs as a category."""
    for entry in range(first, size):
        row.values[entry] = 1 / math.sqrt(size - first)
    return size


@subroutine
def _read_number(
    data: Bytes, node: Any, name: np.uint64, rules: FieldRules, number: int, row: Row, size: int
) -> int:
    """Add a number, or text that holds one. Empty text and `"NaN"` count as absent."""
    digits = decimal_of(data, node, row.text)
    if not digits:
        absent = node.start == node.end or is_nan_text(data, node)
        return size if absent else -ParseError.BAD_FEATURE.value
    return add_number(to_float(row.text, digits), name, rules, number, row, size)


@subroutine
def add_number(
    value: float, name: np.uint64, rules: FieldRules, number: int, row: Row, size: int
) -> int:
    """Add a value as its rule says: at five resolutions, as a bucket, or as an entry's value."""
    rule = rules.rules[number]
    if not abs(value) <= MAX_NUMBER:
        return -ParseError.BAD_NUMBER.value
    if rule.kind == kinds.AUTO:
        for shift in SHIFTS:
            key = key_of(cell_of(value, shift), shift, name, row.text)
            if shift == SHIFTS[GROUPING]:
                row.part_keys[number] = key
            size = _add(row, size, name, key, 1.0, rule)
        return size
    if rule.kind == kinds.BUCKETS:
        bucket = 0
        for bound in range(rule.first, rule.stop):
            bucket += rules.bounds[bound] <= np.float32(value)
        key = hash_buffer(row.text, write_count(bucket, row.text), name)
        row.part_keys[number] = key
        return _add(row, size, name, key, 1.0, rule)
    if rule.kind == kinds.LOG:
        value = math.copysign(math.log1p(abs(value)), value)
    if not value:
        return size
    key = hash_buffer(row.text, 0, name)  # the field's only key is that of the empty text
    return _add(row, size, name, key, value, rule)


@subroutine
def add_dots(rules: FieldRules, row: Row, size: int, across: bool) -> int:
    """Add each dot product that has both its vectors.

    With `across`, add only those that have exactly one from a ranking's context.
    """
    for each in rules.dots:
        left = row.part_keys[each.left]
        right = row.part_keys[each.right]
        is_across = is_from_context(left) != is_from_context(right)
        if size >= 0 and left and right and across == is_across:
            if not are_equally_long(left, right):
                return -ParseError.UNEQUAL_ARRAYS.value
            value = dot(row.vectors, left, right)
            if not math.isnan(value):
                size = add_number(value, rules.rules[each.rule].name, rules, each.rule, row, size)
    return size


@subroutine
def fill_positions(rules: FieldRules, row: Row, size: int) -> int:
    """Add each position field that the event lacks, as if it were shown first. In crosses too."""
    for number in rules.positions:
        rule = rules.rules[number]
        absent = row.part_keys[number] == 0
        if absent:  # or it is a list, which leaves no key for crosses
            for entry in range(size):
                absent &= row.fields[entry] != rule.name
        if absent:
            row.part_keys[number] = rule.default_key
            size = _add(row, size, rule.name, rule.default_key, 1.0, rule)
            size = add_crosses(rules, row, size)
    return size if size <= MAX_FEATURES else -ParseError.TOO_MANY_FEATURES.value


@subroutine
def add_crosses(rules: FieldRules, row: Row, size: int) -> int:
    """Add each cross that has all its parts.

    A cross's canonical form is its parts' keys, 8 little-endian bytes each.
    """
    for number in range(len(rules.rules)):
        rule = rules.rules[number]
        if rule.kind == kinds.CROSS:
            whole = True
            for part in range(rule.stop - rule.first):
                key = row.part_keys[rules.parts[rule.first + part]]
                whole &= key != 0
                for at in range(8):
                    row.text[8 * part + at] = key >> np.uint64(8 * at) & np.uint64(0xFF)
            if whole:
                key = hash_buffer(row.text, 8 * (rule.stop - rule.first), rule.name)
                size = _add(row, size, rule.name, key, 1.0, rule)
    return size
