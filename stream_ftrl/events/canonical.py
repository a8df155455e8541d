"""One spelling for each scanned value, so that equal values get equal hashes.

Text is its UTF-8, with escapes undone. A number is its shortest plain decimal: `7.0` and `70e-1`
are `7`. No float is involved, so a 20-digit id keeps every digit. Spellings go to `text`, a buffer.
"""

from typing import Any

import numpy as np

from stream_ftrl.batches import Bytes
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES
from stream_ftrl.events.scanner import (
    BACKSLASH,
    MINUS,
    NUMBER,
    POINT,
    ZERO,
    hex_digit,
    is_digit,
    number_end,
    peek,
)
from stream_ftrl.events.xxh64 import xxh64
from stream_ftrl.kernels import byte, copy_bytes, inline, subroutine

NOWHERE = -1
_MAX_EXPONENT = 400
_SMALL_U = ord("u")
_REPLACEMENT = 0xFFFD
_UNESCAPED = np.frombuffer(bytes.maketrans(b"bfnrt", b"\b\f\n\r\t"), np.uint8)


def new_text(longest: int) -> Bytes:
    return np.empty(min(longest, MAX_RECORD_BYTES) + _MAX_EXPONENT + 8, np.uint8)


@inline
def hash_value(data: Bytes, node: Any, text: Bytes, seed: np.uint64) -> np.uint64:
    if node.kind == NUMBER or node.escaped:
        return _hash_spelling(data, node, text, seed)
    return xxh64(data, node.start, node.end, seed)


@subroutine
def _hash_spelling(data: Bytes, node: Any, text: Bytes, seed: np.uint64) -> np.uint64:
    if node.kind == NUMBER:
        return xxh64(text, 0, plain_decimal(data, node.start, node.end, text), seed)
    return xxh64(text, 0, unescape(data, node.start, node.end, text, 0), seed)


@inline
def write_count(count: int, text: Bytes) -> int:
    """Spell a number from 0 to 9999, and return its length."""
    digits = 1 + (count >= 10) + (count >= 100) + (count >= 1000)
    for place in range(digits):
        text[digits - 1 - place] = ZERO + count // 10**place % 10
    return digits


@subroutine
def hash_buffer(buffer: Bytes, size: int, seed: np.uint64) -> np.uint64:
    return xxh64(buffer, 0, size, seed)


@subroutine
def decimal_of(data: Bytes, node: Any, text: Bytes) -> int:
    """Spell a number, or a string that holds one. Returns its length, or 0 for other values."""
    if number_end(data, node.start, node.end) != node.end:
        return 0
    return plain_decimal(data, node.start, node.end, text)


@subroutine
def plain_decimal(data: Bytes, start: int, end: int, text: Bytes) -> int:
    """Returns the length. An exponent past any float's is read as `_MAX_EXPONENT`."""
    negative = byte(data, start) == MINUS
    at, point, first, last = start + negative, NOWHERE, NOWHERE, NOWHERE
    while is_digit(peek(data, at, end)) or peek(data, at, end) == POINT:
        if byte(data, at) == POINT:
            point = at
        elif byte(data, at) != ZERO:
            first, last = at if first == NOWHERE else first, at
        at += 1
    if first == NOWHERE:
        text[0] = ZERO
        return 1
    if at == end and point == NOWHERE:  # a whole number is plain as it is
        return copy_bytes(data, start, end, text, 0)
    point = at if point == NOWHERE else point
    whole = point - first + (first > point) + _exponent(data, at, end)  # digits before the point
    digits = last - first + 1 - (first < point < last)

    text[0], size = MINUS, int(negative)
    for place in range(min(whole - 1, 0), max(whole, digits)):
        if place == whole:
            text[size] = POINT
            size += 1
        source = first + place + (first < point <= first + place)
        text[size] = byte(data, source) if 0 <= place < digits else ZERO
        size += 1
    return size


@inline
def _exponent(data: Bytes, at: int, end: int) -> int:
    size = 0
    for place in range(at + 1, end):
        if is_digit(byte(data, place)):
            size = min(10 * size + byte(data, place) - ZERO, _MAX_EXPONENT)
    return -size if peek(data, at + 1, end) == MINUS else size


@subroutine
def to_float(text: Bytes, size: int) -> float:
    """The value of a plain decimal, to 18 digits."""
    mantissa, exponent, in_fraction = 0, 0, False
    for at in range(int(text[0] == MINUS), size):
        if text[at] == POINT:
            in_fraction = True
        elif mantissa < 10**17:
            mantissa, exponent = 10 * mantissa + byte(text, at) - ZERO, exponent - in_fraction
        else:
            exponent += not in_fraction
    value = mantissa * 10.0**exponent if exponent >= 0 else mantissa / 10.0**-exponent
    return -value if text[0] == MINUS else value


@subroutine
def unescape(data: Bytes, at: int, end: int, text: Bytes, size: int) -> int:
    """Append a scanned string to the first `size` bytes of `text`, and return the new size."""
    while at < end:
        if byte(data, at) != BACKSLASH:
            text[size] = byte(data, at)
            at, size = at + 1, size + 1
        elif byte(data, at + 1) != _SMALL_U:
            text[size] = _UNESCAPED[byte(data, at + 1)]
            at, size = at + 2, size + 1
        else:
            code, at = _code_unit(data, at, end), at + 6
            if 0xD800 <= code < 0xDC00 <= _code_unit(data, at, end) < 0xE000:
                code = 0x10000 + (code - 0xD800 << 10) + _code_unit(data, at, end) - 0xDC00
                at += 6
            size = _append_utf8(_REPLACEMENT if 0xD800 <= code < 0xE000 else code, text, size)
    return size


@inline
def _code_unit(data: Bytes, at: int, end: int) -> int:
    """The value of a `\\u` escape at this place, or 0 if there is none."""
    code = 0
    if peek(data, at, end) == BACKSLASH and peek(data, at + 1, end) == _SMALL_U:
        for place in range(at + 2, at + 6):
            code = 16 * code + hex_digit(byte(data, place))
    return code


@inline
def _append_utf8(code: int, text: Bytes, size: int) -> int:
    tail = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
    text[size] = code >> 6 * tail | (0, 0xC0, 0xE0, 0xF0)[tail]
    for place in range(1, tail + 1):
        text[size + place] = 0x80 | code >> 6 * (tail - place) & 0x3F
    return size + tail + 1
