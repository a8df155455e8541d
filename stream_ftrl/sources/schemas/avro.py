"""The kernel that turns Avro into JSON. It runs a schema's nodes as a program."""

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
    close,
    read_varint,
    unzigzag,
    write_boolean,
    write_bytes,
    write_decimal,
    write_duration,
    write_fixed_uuid,
    write_float,
    write_integer,
    write_temporal,
    write_text,
    write_uuid,
)

STRING, KEY, JUMP, RETURN, CALL, OPEN, ITEM, UNION, ENUM = range(9)
"""CALL and RETURN enter and leave a record. OPEN starts an array or map, and ITEM goes on to its
next item, or else to `target`. UNION and ENUM choose one of `count` nodes from `target` on."""
LONG, TEMPORAL = range(9, 11)
"""A TEMPORAL has `count` units in a second, and its `target` tells a date from a time."""
BOOLEAN, FLOAT, BYTES, UUID, FIXED_UUID, DECIMAL, DURATION = range(11, 18)
"""These take `count` bytes, or are SIZED by the record. A decimal's scale is its `target`."""
SIZED = -1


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
            result = _run(data, bodies[row], ends[row], entries[row], table, scratch, out, size)
        bounds[row + 1] = settle(data, starts[row], ends[row], out, size, result)
        parse_errors[row] = max(-result, 0)
        too_large += result == TOO_LARGE
    return len(starts)


@inline
def _run(
    data: Bytes, at: int, end: int, index: int, table: Any, scratch: Any, out: Bytes, size: int
) -> int:
    """Write one record's JSON, and return the size of the output, or a negated parse error.

    A row of the stack holds where a record returns to. For a collection it holds the items left,
    its number, and where its current item began in `data` and in `out`.
    """
    (nodes, text), (stack, keys) = table, scratch
    depth, opened, limit = 0, 0, size + MAX_RECORD_BYTES
    forget_keys(keys)
    while size <= limit:
        node, index = nodes[np.uint64(index)], index + 1
        kind, size = node.kind, write_literal(node, text, out, size)
        if kind <= KEY:
            length, at = _read_long(data, at, end)
            if not 0 <= length <= end - at:
                return BROKEN
            start, size, at = size, write_text(data, at, at + length, out, size)[0], at + length
            if kind == KEY:
                note_key(keys, stack[depth - 1, 1], out, start, size)
        elif kind == JUMP:
            index = node.target
        elif kind == RETURN:
            if depth == 0:
                return size
            index, depth = stack[depth - 1, 0], depth - 1
        elif kind <= OPEN:
            if depth == MAX_NESTING:
                return TOO_DEEP
            if kind == CALL:
                stack[depth, 0], index = index, node.target
            else:
                stack[depth, 0] = 0
                stack[depth, 1] = opened
                opened += 1
            depth += 1
        elif kind == ITEM:
            left = stack[depth - 1, 0]
            if left == 0:
                left, at = _read_long(data, at, end)
                if left < 0:  # the block's size in bytes follows
                    left, at = -left, _read_long(data, at, end)[1]
                if at > end:
                    return BROKEN
            elif at == stack[depth - 1, 2]:  # items that take no bytes are all the same
                item_size = size - stack[depth - 1, 3]
                if left > (limit + 1 - size) // item_size:
                    return TOO_LARGE
            stack[depth - 1, 0] = left - 1
            stack[depth - 1, 2] = at
            stack[depth - 1, 3] = size
            if left == 0:
                size, index, depth = close(node.closer, out, size), node.target, depth - 1
        elif kind <= TEMPORAL:
            value, at = _read_long(data, at, end)
            if at > end or (kind <= ENUM and not 0 <= value < node.count):
                return BROKEN
            if kind == UNION:
                index = nodes[node.target + value].target
            elif kind == ENUM:
                size = write_literal(nodes[node.target + value], text, out, size)
            elif kind == LONG:
                size = write_integer(value, out, size)
            else:
                size = write_temporal(value, node.target, node.count, out, size)
        else:
            length = node.count
            if length == SIZED:
                length, at = _read_long(data, at, end)
            if not 0 <= length <= end - at:
                return BROKEN
            size = _write_sized(data, at, at + length, node, out, size)
            at += length
    return TOO_LARGE


@inline
def _read_long(data: Bytes, at: int, end: int) -> tuple[int, int]:
    bits, at = read_varint(data, at, end)
    return unzigzag(bits), at


@subroutine
def _write_sized(data: Bytes, at: int, end: int, node: Any, out: Bytes, size: int) -> int:
    """Write a value that is stored as so many bytes."""
    if node.kind == BOOLEAN:
        return write_boolean(byte(data, at), out, size)
    if node.kind == FLOAT:
        bits: Any = np.int64(word(data, at, 4) if end - at == 4 else word(data, at, 8))
        return write_float(bits, end - at, out, size)
    if node.kind == DECIMAL:
        return write_decimal(data, at, end, node.target + 0, out, size)
    if node.kind == UUID:
        return write_uuid(data, at, end, out, size)
    if node.kind == FIXED_UUID:
        return write_fixed_uuid(data, at, out, size)
    if node.kind == DURATION:
        return write_duration(data, at, out, size)
    return write_bytes(data, at, end, out, size)
