"""Reads the features of one scanned record into a row.

A key is XXH64 of a value's spelling, seeded with XXH64 of its field's dotted name.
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
from stream_ftrl.events.scanner import ARRAY, NULL, OBJECT, POINT, STRING, Tape
from stream_ftrl.events.vectors import (
    are_equally_long,
    dot,
    handle,
    is_contexts,
    new_vectors,
    read_vector,
)
from stream_ftrl.events.xxh64 import NO_SEED, xxh64
from stream_ftrl.kernels import inline, subroutine, word

_CELLS, _CELL_SHIFT = 2**11, np.uint64(64 - 11)
_SPACE, _NAN = ord(" "), np.uint64(int.from_bytes(b"NaN", "little"))


class Row(NamedTuple):
    """The row being built, and the buffers that building takes."""

    keys: Hashes
    values: Floats
    interacts: Bools
    fields: Hashes
    stamps: NDArray[np.uint16]
    """By a key's high bits: the last row that had such a key. The last stamp is this row's."""
    part_keys: Hashes
    """For each rule: the key that a cross takes from it, a vector's handle, or 0."""
    vectors: Floats
    text: Bytes
    name: Bytes
    stack: Ints
    order: Hashes
    """The place and the field of each entry, once they are sorted."""

    @classmethod
    def new(cls, rules: FieldRules) -> Self:
        most = MAX_FEATURES + 1
        return cls(
            np.empty(most, np.uint64),
            np.empty(most, np.float32),
            np.empty(most, np.bool_),
            np.empty(most, np.uint64),
            np.zeros(_CELLS + 1, np.uint16),
            np.empty(len(rules.rules), np.uint64),
            new_vectors(int((rules.rules["kind"] == kinds.VECTOR).sum())),
            new_text(MAX_RECORD_BYTES),
            np.empty(MAX_NAME_BYTES + 1, np.uint8),
            new_stack(),
            np.empty((most, 2), np.uint64),
        )


@inline
def put(row: Row, entry: int, out: Features, at: int) -> None:
    source, target = np.uint64(entry), np.uint64(at)
    out.keys[target], out.values[target] = row.keys[source], row.values[source]
    out.interacts[target], out.fields[target] = row.interacts[source], row.fields[source]


@subroutine
def read_fields(data: Bytes, tape: Tape, rules: FieldRules, row: Row) -> int:
    """Returns the row's size, or a fault, negated. So do the steps that it takes."""
    root = find(data, tape, 0, rules.path, row.text)
    if root == NOWHERE or tape[root].kind != OBJECT:
        return -ParseError.MISSING_FEATURES.value
    row.stamps[_CELLS] += 1
    for part in rules.parts:
        row.part_keys[part] = 0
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
            key = row.part_keys[np.uint64(number)] = hash_value(data, node, row.text, name)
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
    return bool(prefix + node.name_end - node.name_start > MAX_NAME_BYTES)


@inline
def hash_name(data: Bytes, node: Any, name: Bytes, prefix: int) -> tuple[np.uint64, int]:
    """Return the hash of a member's dotted name and, for an object, the prefix of its members.

    The first `prefix` bytes of `name` lead to the member. An object's name and a dot are appended.
    """
    if prefix or node.name_escaped or node.kind == OBJECT:
        length = unescape(data, node.name_start, node.name_end, name, prefix)
        name[np.uint64(length)] = POINT
        return hash_buffer(name, length, NO_SEED), length + 1
    return xxh64(data, node.name_start, node.name_end, NO_SEED), 0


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
def rule_of(rules: FieldRules, name: np.uint64) -> int:
    slot, mask = name, np.uint64(len(rules.slots) - 1)
    while rules.slots[slot & mask] and rules.rules[rules.slots[slot & mask]].name != name:
        slot += np.uint64(1)
    return int(rules.slots[slot & mask])


@inline
def _add(row: Row, size: int, name: np.uint64, key: np.uint64, value: float, rule: Any) -> int:
    """Append a feature, unless the row has its key."""
    if not rule.emits or size > MAX_FEATURES:
        return size
    cell, stamp = key >> _CELL_SHIFT, row.stamps[_CELLS]
    if row.stamps[cell] == stamp:
        for entry in range(size):
            if row.keys[entry] == key:
                return size
    at = np.uint64(size)
    row.stamps[cell], row.fields[at] = stamp, name
    row.keys[at], row.values[at], row.interacts[at] = key, value, rule.interacts
    return size + 1


@subroutine
def _add_reached(
    data: Bytes, tape: Tape, root: int, reach: Any, rules: FieldRules, row: Row, size: int
) -> int:
    paths, rule = rules.reach_paths, rules.rules[reach.rule]
    at = find(
        data,
        tape,
        root,
        paths[reach.start : reach.end if reach.split < 0 else reach.split],
        row.text,
    )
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
    node, rule = tape[at], rules.rules[number]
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
        key = row.part_keys[number] = hash_value(data, node, row.text, name)
        return _add(row, size, name, key, 1.0, rule)
    if rule.kind == kinds.CATEGORY and node.kind == ARRAY and not rule.crossed:
        return _add_list(data, tape, at, rules.reach_paths[:0], name, rule, row, size)
    return -ParseError.BAD_FEATURE.value


@subroutine
def _add_list(
    data: Bytes, tape: Tape, at: int, inner: Bytes, name: np.uint64, rule: Any, row: Row, size: int
) -> int:
    """The items are the values at the path `inner` in the array's elements."""
    first, element = size, at + 1
    while element < tape[at].after:
        item, element = find(data, tape, element, inner, row.text), tape[element].after
        if item != NOWHERE and tape[item].kind >= ARRAY:
            return -ParseError.BAD_FEATURE.value
        if item != NOWHERE and tape[item].kind != NULL and size - first < rule.max_items:
            size = _add(row, size, name, hash_value(data, tape[item], row.text, name), 1.0, rule)
    return _share_weight(row, first, size)


@subroutine
def _add_separated(data: Bytes, node: Any, name: np.uint64, rule: Any, row: Row, size: int) -> int:
    """Spaces around an item are dropped, and so are empty items."""
    first, length, text = size, unescape(data, node.start, node.end, row.text, 0), row.text
    start = end = 0
    for at in range(length + 1):
        if at == length or text[at] == rule.separator:
            if end > start and size - first < rule.max_items:
                size = _add(
                    row, size, name, hash_buffer(text[start:], end - start, name), 1.0, rule
                )
            start = end = at + 1
        elif text[at] != _SPACE:
            end = at + 1
        elif start == at:
            start = end = at + 1
    return _share_weight(row, first, size)


@inline
def _share_weight(row: Row, first: int, size: int) -> int:
    """Each of n items has the value 1 / sqrt(n), so a list weighs as much as a category."""
    for entry in range(first, size):
        row.values[entry] = 1 / math.sqrt(size - first)
    return size


@subroutine
def _read_number(
    data: Bytes, node: Any, name: np.uint64, rules: FieldRules, number: int, row: Row, size: int
) -> int:
    digits = decimal_of(data, node, row.text)
    if not digits:
        nan = node.end - node.start == 3 and word(data, node.start, 3) == _NAN
        return size if node.start == node.end or nan else -ParseError.BAD_FEATURE.value
    return add_number(to_float(row.text, digits), name, rules, number, row, size)


@subroutine
def add_number(
    value: float, name: np.uint64, rules: FieldRules, number: int, row: Row, size: int
) -> int:
    """As the rule with this number reads it."""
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
        key = row.part_keys[number] = hash_buffer(row.text, write_count(bucket, row.text), name)
        return _add(row, size, name, key, 1.0, rule)
    if rule.kind == kinds.LOG:
        value = math.copysign(math.log1p(abs(value)), value)
    return _add(row, size, name, hash_buffer(row.text, 0, name), value, rule) if value else size


@subroutine
def add_dots(rules: FieldRules, row: Row, size: int, across: bool) -> int:
    """Those that have both vectors. With `across`, only those that have one from the context."""
    for each in rules.dots:
        left, right = row.part_keys[each.left], row.part_keys[each.right]
        if size >= 0 and left and right and across == (is_contexts(left) != is_contexts(right)):
            if not are_equally_long(left, right):
                return -ParseError.UNEQUAL_ARRAYS.value
            value = dot(row.vectors, left, right)
            if not math.isnan(value):
                size = add_number(value, rules.rules[each.rule].name, rules, each.rule, row, size)
    return size


@subroutine
def fill_places(rules: FieldRules, row: Row, size: int) -> int:
    """Give each position that is absent its first place, in crosses too."""
    for number in rules.places:
        rule, absent = rules.rules[number], row.part_keys[number] == 0
        for entry in range(size if absent else 0):
            absent &= row.fields[entry] != rule.name  # a list leaves no key for crosses
        if absent:
            row.part_keys[number] = rule.first_place
            size = _add(row, size, rule.name, rule.first_place, 1.0, rule)
            size = add_crosses(rules, row, size)
    return size if size <= MAX_FEATURES else -ParseError.TOO_MANY_FEATURES.value


@subroutine
def add_crosses(rules: FieldRules, row: Row, size: int) -> int:
    """A cross's spelling is its parts' keys, 8 little-endian bytes each. It needs all its parts."""
    for number in range(len(rules.rules)):
        rule, whole = rules.rules[number], True
        if rule.kind == kinds.CROSS:
            for part in range(rule.stop - rule.first):
                key = row.part_keys[rules.parts[rule.first + part]]
                whole &= key != 0
                for place in range(8):
                    row.text[8 * part + place] = key >> np.uint64(8 * place) & np.uint64(0xFF)
            if whole:
                key = hash_buffer(row.text, 8 * (rule.stop - rule.first), rule.name)
                size = _add(row, size, rule.name, key, 1.0, rule)
    return size
