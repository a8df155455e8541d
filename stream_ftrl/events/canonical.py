"""The canonical form of a scanned value: one text for all the ways to write it.

Keys and ids are hashes of this form, so equal values get equal hashes. A string's is its UTF-8,
with escapes undone. A number's is its shortest plain decimal: `7.0`, `70e-1` and `"7"` are all
`7`. No float is involved, so a 20-digit id keeps every digit.

A step that has to write the form out puts it in `text`, a buffer that its caller hands it.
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
"""In place of a node or an offset: there is none."""
MAX_EXPONENT = 400  # past any float's
_FULL_MANTISSA = 10**17  # it has 18 digits, and one more might not fit 64 bits
_SMALL_U = ord("u")
_UNESCAPED = np.frombuffer(bytes.maketrans(b"bfnrt", b"\b\f\n\r\t"), np.uint8)
# UTF-16 writes a code point from 0x10000 on as a high surrogate and a low one.
_HIGH_SURROGATES = 0xD800
_LOW_SURROGATES = 0xDC00
_SURROGATES_END = 0xE000
_REPLACEMENT = 0xFFFD
_ESCAPE_LENGTH = len(r"\u0000")


def new_text(longest: int) -> Bytes:
    """Return a buffer for the canonical form of any value in a record of `longest` bytes."""
    return np.empty(min(longest, MAX_RECORD_BYTES) + MAX_EXPONENT + 8, np.uint8)


@inline
def hash_value(data: Bytes, node: Any, text: Bytes, seed: np.uint64) -> np.uint64:
    """Return the hash of a scalar's canonical form. Most strings are in that form as they lie."""
    if node.kind == NUMBER or node.escaped:
        return _hash_rewritten(data, node, text, seed)
    return xxh64(data, node.start, node.end, seed)


@subroutine
def _hash_rewritten(data: Bytes, node: Any, text: Bytes, seed: np.uint64) -> np.uint64:
    if node.kind == NUMBER:
        return xxh64(text, 0, plain_decimal(data, node.start, node.end, text), seed)
    return xxh64(text, 0, unescape(data, node.start, node.end, text, 0), seed)


@inline
def write_count(count: int, text: Bytes) -> int:
    """Write a number from 0 to 9999 in decimal, and return its length."""
    digits = 1 + (count >= 10) + (count >= 100) + (count >= 1000)
    for power in range(digits):
        text[digits - 1 - power] = ZERO + count // 10**power % 10
    return digits


@subroutine
def hash_buffer(buffer: Bytes, size: int, seed: np.uint64) -> np.uint64:
    """Return the hash of a buffer's first bytes. Unlike `xxh64`, it is not inlined."""
    return xxh64(buffer, 0, size, seed)


@subroutine
def decimal_of(data: Bytes, node: Any, text: Bytes) -> int:
    """Canonicalise a number, or a string that holds one. Return the length, or else 0."""
    if number_end(data, node.start, node.end) != node.end:
        return 0
    return plain_decimal(data, node.start, node.end, text)


@subroutine
def plain_decimal(data: Bytes, start: int, end: int, text: Bytes) -> int:
    """Write a JSON number as its shortest plain decimal, and return the length.

    An exponent past any float's is read as `MAX_EXPONENT`.
    """
    negative = byte(data, start) == MINUS
    at = start + negative
    point = NOWHERE
    first = NOWHERE  # the first and the last digit that is not 0
    last = NOWHERE
    while is_digit(peek(data, at, end)) or peek(data, at, end) == POINT:
        if byte(data, at) == POINT:
            point = at
        elif byte(data, at) != ZERO:
            if first == NOWHERE:
                first = at
            last = at
        at += 1
    if first == NOWHERE:
        text[0] = ZERO
        return 1
    if at == end and point == NOWHERE:  # a whole number is plain as it is
        return copy_bytes(data, start, end, text, 0)
    if point == NOWHERE:
        point = at
    whole = point - first + (first > point) + _exponent(data, at, end)  # digits before the point
    digits = last - first + 1 - (first < point < last)

    text[0] = MINUS  # the first digit overwrites it, unless the number is negative
    size = int(negative)
    for digit in range(min(whole - 1, 0), max(whole, digits)):  # digit 0 is the one at `first`
        if digit == whole:
            text[size] = POINT
            size += 1
        source = first + digit + (first < point <= first + digit)
        text[size] = byte(data, source) if 0 <= digit < digits else ZERO
        size += 1
    return size


@inline
def _exponent(data: Bytes, start: int, end: int) -> int:
    """Return the exponent whose `e` is at `start`, or 0 if the number ends there."""
    size = 0
    for at in range(start + 1, end):
        if is_digit(byte(data, at)):
            size = min(10 * size + byte(data, at) - ZERO, MAX_EXPONENT)
    return -size if peek(data, start + 1, end) == MINUS else size


@subroutine
def to_float(text: Bytes, size: int) -> float:
    """Return the value of a plain decimal, to 18 digits."""
    mantissa = 0
    exponent = 0
    in_fraction = False
    for at in range(int(text[0] == MINUS), size):
        if text[at] == POINT:
            in_fraction = True
        elif mantissa < _FULL_MANTISSA:
            mantissa = 10 * mantissa + byte(text, at) - ZERO
            exponent -= in_fraction
        else:
            exponent += not in_fraction
    value = mantissa * 10.0**exponent if exponent >= 0 else mantissa / 10.0**-exponent
    return -value if text[0] == MINUS else value


@subroutine
def unescape(data: Bytes, at: int, end: int, text: Bytes, size: int) -> int:
    """Append a scanned string to the first `size` bytes of `text`, and return the new size.

    Half a surrogate pair becomes the replacement character.
    """
    while at < end:
        if byte(data, at) != BACKSLASH:
            text[size] = byte(data, at)
            at += 1
            size += 1
        elif byte(data, at + 1) != _SMALL_U:
            text[size] = _UNESCAPED[byte(data, at + 1)]
            at += 2
            size += 1
        else:
            code = _code_unit(data, at, end)
            at += _ESCAPE_LENGTH
            if _HIGH_SURROGATES <= code < _LOW_SURROGATES:
                low = _code_unit(data, at, end)
                if _LOW_SURROGATES <= low < _SURROGATES_END:
                    code = 0x10000 + ((code - _HIGH_SURROGATES) << 10) + low - _LOW_SURROGATES
                    at += _ESCAPE_LENGTH
            if _HIGH_SURROGATES <= code < _SURROGATES_END:
                code = _REPLACEMENT
            size = _append_utf8(code, text, size)
    return size


@inline
def _code_unit(data: Bytes, start: int, end: int) -> int:
    """Return the value of the `\\u` escape at `start`, or 0 if there is none."""
    code = 0
    if peek(data, start, end) == BACKSLASH and peek(data, start + 1, end) == _SMALL_U:
        for at in range(start + 2, start + _ESCAPE_LENGTH):
            code = 16 * code + hex_digit(byte(data, at))
    return code


@inline
def _append_utf8(code: int, text: Bytes, size: int) -> int:
    """Append a code point as UTF-8, and return the new size."""
    tail = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)  # bytes after the first
    text[size] = code >> 6 * tail | (0, 0xC0, 0xE0, 0xF0)[tail]
    for later in range(1, tail + 1):
        text[size + later] = 0x80 | code >> 6 * (tail - later) & 0x3F
    return size + tail + 1
