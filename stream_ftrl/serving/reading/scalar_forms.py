"""Writes one scalar of a request as the trainer's transcoder wrote the same value.

Each step appends to `out` and returns its new size, or `AS_IT_IS` if the value is in that form
already, or in none that it knows. docs/formats.md has the rule for each kind.
"""

from base64 import b64encode
from collections.abc import Callable, Iterator
from typing import Any, get_args

import numpy as np

from stream_ftrl.batches import Bytes
from stream_ftrl.events.canonical import decimal_of, hash_buffer, to_float, unescape
from stream_ftrl.events.scanner import MINUS, NUMBER, POINT, STRING, ZERO, is_digit, number_end
from stream_ftrl.events.schema import Kind, Schema
from stream_ftrl.events.xxh64 import NO_SEED, hash_text
from stream_ftrl.kernels import byte, copy_bytes, inline, subroutine
from stream_ftrl.sources.schemas import values

AS_IT_IS = -1
KINDS: tuple[Kind, ...] = get_args(Kind)
"""A kind's number is its index here."""
_NULL = KINDS.index("null")
_BOOLEAN = KINDS.index("boolean")
FLOAT = KINDS.index("float")
DOUBLE = KINDS.index("double")
_BASE64 = KINDS.index("base64")
_LATIN1 = KINDS.index("latin1")
_DECIMAL = KINDS.index("decimal")
_UUID = KINDS.index("uuid")
_DURATION = KINDS.index("duration")
_DATE = KINDS.index("date")  # the kinds of time follow it, in the order of `values`

_NOT_BYTES = -1
_UUID_BYTES = 16
_DURATION_BYTES = 12
_MOST_DIGITS = 18  # that fit 64 bits
_PERIOD = ord("P")
_PADDING = ord("=")
_NOT_FINITE = tuple(np.uint64(hash_text(word)) for word in ("NaN", "Infinity", "-Infinity"))
_SEXTETS = np.array([values.BASE64.tobytes().find(symbol) for symbol in range(256)])


def bytes_forms(schema: Schema) -> Iterator[tuple[str, Callable[[bytes], str]]]:
    """Yield each name of a field that holds bytes, and how to write Python's bytes there."""
    for own in schema.values():
        if own.kind != "record":
            continue
        for name, field in {**own.aliases, **{field: field for field in own.members}}.items():
            kinds = _scalar_kinds(schema, own.members.get(field))
            if "base64" in kinds:
                yield name, lambda raw: b64encode(raw).decode()
            elif kinds & {"latin1", "decimal", "uuid", "duration"}:
                yield name, lambda raw: raw.decode("latin-1")


def _scalar_kinds(schema: Schema, name: str | None) -> set[str]:
    """Return the kinds that a field's values may have, through unions, arrays and maps."""
    if name not in schema or schema[name].kind == "record":
        return set()
    own = schema[name]
    inner = own.members.values() if own.kind == "union" else [own.items]
    return {own.kind}.union(*(_scalar_kinds(schema, each) for each in inner))


@subroutine
def write_scalar(
    data: Bytes, node: Any, kind: int, scale: int, text: Bytes, out: Bytes, size: int
) -> int:
    """Append a value that is of this kind in the schema."""
    if kind == _NULL:
        return values.write_null(out, size)
    if node.kind == NUMBER:
        return _write_number(data, node, kind, scale, text, out, size)
    if node.kind != STRING:
        return AS_IT_IS
    length = unescape(data, node.start, node.end, text, 0)
    if kind in (FLOAT, DOUBLE):
        is_null = hash_buffer(text, length, NO_SEED) in _NOT_FINITE
        return values.write_null(out, size) if is_null else AS_IT_IS
    if kind == _BASE64:
        return _write_decoded(text, length, out, size)
    if kind == _UUID and not (scale and _count_characters(text, length) == _UUID_BYTES):
        return values.write_uuid(text, 0, length, out, size)
    if kind == _DECIMAL and _is_fraction(text, length):
        return copy_bytes(text, 0, length, out, size)
    return _write_avro_bytes(text, _from_latin1(text, length), kind, scale, out, size)


@inline
def _write_number(
    data: Bytes, node: Any, kind: int, scale: int, text: Bytes, out: Bytes, size: int
) -> int:
    if kind == _BOOLEAN and decimal_of(data, node, text) == 1 and text[0] <= ZERO + 1:
        return values.write_boolean(byte(text, 0) - ZERO, out, size)
    if kind == FLOAT:  # a library may have widened it, which gives it more digits
        single = np.float32(to_float(text, decimal_of(data, node, text)))
        return values.write_float(int(np.int64(single.view(np.uint32))), 4, out, size)
    if kind < _DATE:
        return AS_IT_IS
    negative = byte(data, node.start) == MINUS
    count = 0
    for at in range(node.start + negative, node.end):
        if not is_digit(byte(data, at)) or at - node.start - negative == _MOST_DIGITS:
            return AS_IT_IS
        count = 10 * count + byte(data, at) - ZERO
    units = values.TENS[scale]
    return values.write_temporal(-count if negative else count, kind - _DATE, units, out, size)


@inline
def _write_avro_bytes(raw: Bytes, length: int, kind: int, scale: int, out: Bytes, size: int) -> int:
    if length == _NOT_BYTES:
        return AS_IT_IS
    if kind == _LATIN1:
        return values.write_bytes(raw, 0, length, out, size)
    if kind == _DECIMAL:
        return values.write_decimal(raw, 0, length, scale, out, size)
    if kind == _UUID:
        return values.write_fixed_uuid(raw, 0, out, size)
    if kind == _DURATION and length == _DURATION_BYTES and raw[0] != _PERIOD:
        return values.write_duration(raw, 0, out, size)
    return AS_IT_IS


@inline
def _write_decoded(text: Bytes, length: int, out: Bytes, size: int) -> int:
    """Append the text that base64 holds. Other bytes are canonical in base64."""
    if length % 4:
        return AS_IT_IS
    for _ in range(2):
        length -= length > 0 and text[length - 1] == _PADDING
    bits = 0
    decoded = 0
    for at in range(length):
        sextet = _SEXTETS[text[at]]
        if sextet < 0:
            return AS_IT_IS
        bits = (bits << 6 | sextet) & 0xFFFF
        if at % 4:  # each but the first of four completes a byte
            text[decoded] = bits >> 6 - 2 * (at % 4) & 0xFF
            decoded += 1
    size, is_utf8 = values.write_text(text, 0, decoded, out, size)
    return size if is_utf8 else AS_IT_IS


@inline
def _from_latin1(text: Bytes, length: int) -> int:
    """Turn UTF-8 into a byte for each character, in place. Return their count, or `_NOT_BYTES`."""
    at = 0
    count = 0
    while at < length:
        code = byte(text, at)
        if code > 0xC3:
            return _NOT_BYTES
        if code >= 0x80:
            at += 1
            code = (code & 3) << 6 | byte(text, at) & 0x3F
        text[count] = code
        count += 1
        at += 1
    return count


@inline
def _count_characters(text: Bytes, length: int) -> int:
    count = 0
    for at in range(length):
        count += byte(text, at) & 0xC0 != 0x80
    return count


@inline
def _is_fraction(text: Bytes, length: int) -> bool:
    """Return whether a text is a JSON number that has a point."""
    has_point = False
    for at in range(length):
        has_point |= byte(text, at) == POINT
    return has_point and number_end(text, 0, length) == length
