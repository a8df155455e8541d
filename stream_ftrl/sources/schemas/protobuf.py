"""The kernel that turns Protobuf into JSON.

Fields come in any order, and any may come again. So a message is read in two steps: its values are
gathered into *cells*, which form a *chain* for each field. Then the fields are written in turn.
A message's node is followed by those of its `count` fields.
"""

from typing import Any

import numpy as np

from stream_ftrl.batches import Blobs, Bytes, Ints
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES
from stream_ftrl.kernels import byte, inline, kernel, subroutine, word
from stream_ftrl.sources.schemas.nodes import (
    BROKEN,
    MAX_NESTING,
    NO_SCHEMA,
    TOO_DEEP,
    TOO_LARGE,
    Nodes,
    forget_keys,
    is_full,
    note_key,
    settle,
    write_literal,
)
from stream_ftrl.sources.schemas.values import (
    COLON,
    COMMA,
    DAY,
    FIRST_DAY,
    LAST_DAY,
    MINUS,
    QUOTE,
    close,
    put,
    read_varint,
    unzigzag,
    write_boolean,
    write_bytes,
    write_digits,
    write_float,
    write_fraction,
    write_integer,
    write_moment,
    write_null,
    write_text,
)

STRING, BYTES, MESSAGE, PATH, FLOAT, BOOL, ENUM, NULL = range(8)
"""The kinds of fields. A STRING must be UTF-8, and a PATH is one of a FieldMask."""
INT32, UINT32, SINT32, INT64, UINT64, SINT64 = range(8, 14)
TIMESTAMP, DURATION = range(14, 16)
"""With MESSAGE, the kinds of messages."""
VARINT, FIXED64, DELIMITED, GROUP, GROUP_END, FIXED32 = range(6)
CELL = np.dtype([("value", "i8"), ("end", "i8"), ("next", "i8")])
"""A number's bits, or where bytes start and end. Cell 0 is every default, and ends chains."""
CHAIN = np.dtype([("first", "i4"), ("last", "i4"), ("chosen", "i4")])
"""A field's first and last cells. That of a oneof's first field tells which was `chosen` last."""
_UNBEGUN = -1
_LONGEST_DURATION = 315_576_000_000
_SMALL_S, _UNDERSCORE = b"s_"


@kernel
def transcode(
    values: Blobs,
    bodies: Ints,
    entries: Ints,
    table: tuple[Nodes, Bytes],
    scratch: Any,
    out: Bytes,
    bounds: Ints,
    parse_errors: Bytes,
) -> int:
    """Write records to `out` until the batch is full. Returns how many are done."""
    data, starts, ends = values
    too_large = 0
    for row in range(len(starts)):
        size = bounds[row]
        if is_full(out, size, too_large):
            return row
        result = BROKEN if entries[row] == NO_SCHEMA else 0
        if entries[row] >= 0:
            whole = scratch[0][1]
            whole.value, whole.end, whole.next = bodies[row], ends[row], 0
            result = _walk(data, entries[row], table, scratch, out, size)
        bounds[row + 1] = settle(data, starts[row], ends[row], out, size, result)
        parse_errors[row] = max(-result, 0)
        too_large += result == TOO_LARGE
    return len(starts)


@inline
def _walk(data: Bytes, message: int, table: Any, scratch: Any, out: Bytes, size: int) -> int:
    """Write the message in cell 1. Its chains start at `base`, and `cell` is an array's next."""
    (nodes, text), (cells, chains, stack, keys) = table, scratch
    forget_keys(keys)
    depth, base, used, current, merged, limit = 0, 0, 2, 1, False, size + MAX_RECORD_BYTES
    while True:
        head, field, cell, opened = nodes[message], 1, _UNBEGUN, size
        size, part, written = write_literal(head, text, out, size), cells[current], 0
        if head.flat and not (merged and part.next):
            written = _write_flat(data, part.value, part.end, message, table, out, size, limit)
        if written:
            size, field = written, head.count + 1
        else:
            used = _gather(data, nodes, message, current, merged, cells, used, chains, base)
            if used < 0:
                return BROKEN
        if head.kind != MESSAGE:
            second, nanos = cells[chains[base + 1].first].value, cells[chains[base + 2].first].value
            size, field = put(COMMA, out, _write_time(head.kind, second, nanos, out, size)), 3
        while True:
            if size > limit + 1:
                return TOO_LARGE
            if field > head.count:
                if head.closer:
                    size = close(head.closer, out, size)
                else:  # it stands for its one value
                    size = size - 1 if size > opened else write_null(out, size)
                if depth == 0:
                    return size
                depth, size = depth - 1, put(COMMA, out, size)
                message, field, cell = stack[depth, 0], stack[depth, 1], stack[depth, 2]
                head, opened = nodes[message], 0
                base -= head.count + 1
                continue
            node = nodes[np.uint64(message + field)]
            if cell == _UNBEGUN:
                cell = chains[np.uint64(base + field)].first
                if cell == 0 and node.optional:
                    field, cell = field + 1, _UNBEGUN
                    continue
                size = write_literal(node, text, out, size)
            current, found, start = cell, cells[np.uint64(cell)], size
            field, cell = (field, found.next) if node.repeated and cell else (field + 1, _UNBEGUN)
            if node.repeated and not current:
                size = put(COMMA, out, close(node.closer, out, size))
            elif node.kind == STRING:
                size, valid = write_text(data, found.value, found.end, out, size)
                if not valid:
                    return BROKEN
                size = put(node.after, out, size)
            elif node.kind == BYTES:
                size = write_bytes(data, found.value, found.end, out, size)
                size = put(node.after, out, size)
            elif node.kind != MESSAGE:
                size = _write_value(data, found.value, found.end, node, table, out, size)
                size = put(node.after, out, size)
            elif depth == MAX_NESTING:
                return TOO_DEEP
            else:
                stack[depth, 0], stack[depth, 1], stack[depth, 2] = message, field, cell
                depth, base = depth + 1, base + head.count + 1
                message, merged = node.target, not node.repeated
                break
            if node.after == COLON:  # a map's key. The map is known by its first cell.
                outer = base - nodes[stack[depth - 1, 0]].count - 1
                note_key(keys, chains[outer + stack[depth - 1, 1]].first + 0, out, start, size - 1)


@subroutine
def _write_flat(
    data: Bytes, at: int, end: int, message: int, table: Any, out: Bytes, size: int, limit: int
) -> int:
    """A short cut for a message of single values that come once and in order, or else 0."""
    nodes, text = table
    for index in range(message + 1, message + nodes[message].count + 1):
        node, value, stop = nodes[np.uint64(index)], 0, 0
        tag, after = read_varint(data, at, end)
        if tag == 8 * node.number + node.wire:
            value, stop, at = _read(data, after, end, node.wire)
        elif node.optional:
            continue
        if at > end or size > limit:
            return 0
        size = write_literal(node, text, out, size)
        if node.kind == STRING:
            size, valid = write_text(data, value, stop, out, size)
            if not valid:
                return 0
        elif node.kind == BYTES:
            size = write_bytes(data, value, stop, out, size)
        else:
            size = _write_value(data, value, stop, node, table, out, size)
        size = put(COMMA, out, size)
    return size if at == end else 0


@inline
def _gather(
    data: Bytes,
    nodes: Nodes,
    message: int,
    part: int,
    merged: bool,
    cells: Any,
    used: int,
    chains: Any,
    base: int,
) -> int:
    """Read the message in cell `part`, and if `merged` the rest of its chain. Returns `used`."""
    count, field = nodes[message].count, 0
    for index in range(base, base + count + 1):
        chain = chains[np.uint64(index)]
        chain.first = chain.chosen = 0
    while part:
        at, end, part = cells[part].value, cells[part].end, cells[part].next if merged else 0
        while at < end:
            tag, at = read_varint(data, at, end)
            number, wire = tag >> 3, tag & 7
            value, stop, at = _read(data, at, end, wire)
            if wire == GROUP:
                stop, at = _group_end(data, at, end, number)
            if at > end or wire == GROUP_END or not 0 < number < 1 << 29:
                return BROKEN
            for _ in range(count):  # most often it is the next one
                field = field + 1 if field < count else 1
                node = nodes[np.uint64(message + field)]
                if node.number != number:
                    continue
                if node.wire == wire:
                    used = _note(value, stop, node, nodes, cells, used, chains, base, field)
                elif wire == DELIMITED and node.repeated and node.wire != GROUP:  # packed
                    while value < stop:
                        item, _, value = _read(data, value, stop, node.wire)
                        if value > stop:
                            return BROKEN
                        used = _note(item, 0, node, nodes, cells, used, chains, base, field)
                break
    return used


@inline
def _read(data: Bytes, at: int, end: int, wire: int) -> tuple[Any, int, int]:
    """A cell's value and end, and the index after them, which is past `end` if they are broken."""
    if wire == DELIMITED:
        length, at = read_varint(data, at, end)
        return at, at + length, at + length if 0 <= length <= end - at else end + 1
    if wire == VARINT:
        value, at = read_varint(data, at, end)
        return value, 0, at
    if wire == FIXED64 and at + 8 <= end:
        return np.int64(word(data, at, 8)), 0, at + 8
    if wire == FIXED32 and at + 4 <= end:
        return np.int64(word(data, at, 4)), 0, at + 4
    return at, 0, at if GROUP <= wire <= GROUP_END else end + 1


@subroutine
def _group_end(data: Bytes, at: int, end: int, number: int) -> tuple[int, int]:
    """Where the tag that closes a group starts and ends."""
    depth = 1
    while at < end:
        tag, after = read_varint(data, at, end)
        depth += (tag & 7 == GROUP) - (tag & 7 == GROUP_END)
        if depth == 0:
            return at, after if tag >> 3 == number else end + 1
        at = _read(data, after, end, tag & 7)[2]
    return end, end + 1


@inline
def _note(
    value: int,
    end: int,
    node: Any,
    nodes: Nodes,
    cells: Any,
    used: int,
    chains: Any,
    base: int,
    field: int,
) -> int:
    """An array's items and a message's parts are chained. Any other value replaces the last."""
    if node.closed and _symbol(_int32(value), node, nodes) < 0:
        return used
    oneof = chains[np.uint64(base + node.oneof)]
    if node.oneof and oneof.chosen != field:
        chains[base + oneof.chosen].first, oneof.chosen = 0, field
    chain, cell = chains[np.uint64(base + field)], cells[np.uint64(used)]
    cell.value, cell.end, cell.next = value, end, 0
    if chain.first and (node.repeated or node.kind == MESSAGE):
        cells[chain.last].next = used
    else:
        chain.first = used
    chain.last = used
    return used + 1


@inline
def _int32(bits: int) -> int:
    return (bits & 0xFFFFFFFF ^ 0x80000000) - 0x80000000


@subroutine
def _symbol(number: int, node: Any, nodes: Nodes) -> int:
    """The node with the name of an enum's value, or -1."""
    if 0 <= number < node.count and nodes[node.target + number].number == number:
        return node.target + number  # type: ignore[no-any-return]
    for index in range(node.target, node.target + node.count):
        if nodes[index].number == number:
            return index
    return -1


@subroutine
def _write_value(
    data: Bytes, value: int, end: int, node: Any, table: Any, out: Bytes, size: int
) -> int:
    kind = node.kind
    if kind == FLOAT:
        return write_float(value, 4 if node.wire == FIXED32 else 8, out, size)
    if kind == PATH:
        return _camel_case(out, size, write_text(data, value, end, out, size)[0])
    if kind == NULL:
        return write_null(out, size)
    symbol = _symbol(_int32(value), node, table[0]) if kind == ENUM else -1
    if symbol >= 0:
        return write_literal(table[0][symbol], table[1], out, size)
    if ENUM <= kind <= SINT32:
        value = _int32(value) if kind <= INT32 else value & 0xFFFFFFFF
    size = put(QUOTE, out, size) if node.quoted else size
    if kind == BOOL:
        size = write_boolean(value, out, size)
    elif kind == UINT64:
        size = write_digits(value, 1, out, size)
    else:
        size = write_integer(unzigzag(value) if kind in (SINT32, SINT64) else value, out, size)
    return put(QUOTE, out, size) if node.quoted else size


@inline
def _camel_case(out: Bytes, size: int, end: int) -> int:
    """Rewrite the last string, without its quotes."""
    capital = False
    for at in range(size + 1, end - 1):
        symbol = byte(out, at)
        if symbol != _UNDERSCORE:
            size = put(symbol - 0x20 * (capital and 0x61 <= symbol <= 0x7A), out, size)
        capital = symbol == _UNDERSCORE
    return size


@subroutine
def _write_time(kind: int, second: int, nanos: int, out: Bytes, size: int) -> int:
    """One that is out of range is null. It must not cost a record that may not use it."""
    nanos = _int32(nanos)
    if kind == TIMESTAMP:
        if FIRST_DAY <= second // DAY <= LAST_DAY and 0 <= nanos < 10**9:
            return write_moment(second, nanos, 3, True, out, size)
    elif -_LONGEST_DURATION <= second <= _LONGEST_DURATION and abs(nanos) < 10**9:
        size, negative = put(QUOTE, out, size), min(second, nanos) < 0
        if negative and max(second, nanos) > 0:
            return write_null(out, size - 1)
        size = write_digits(abs(second), 1, out, put(MINUS, out, size) if negative else size)
        return put(QUOTE, out, put(_SMALL_S, out, write_fraction(abs(nanos), 3, out, size)))
    return write_null(out, size)
