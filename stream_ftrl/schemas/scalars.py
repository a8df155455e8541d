"""Reads varints, and writes JSON's values. A writer appends to `out`, and returns its new size."""

import numpy as np

from stream_ftrl.batches import Bytes
from stream_ftrl.events.masks import WIDTH, first, specials
from stream_ftrl.kernels import byte, copy_bytes, inline, subroutine

QUOTE, COMMA, COLON, MINUS, POINT, ZERO, SMALL_E = b'",:-.0e'
_BACKSLASH, _EQUALS = b"\\="
_LONGEST_DECIMAL = 160  # bytes, or 385 digits
TENS = 10 ** np.arange(19)


def letters(text: bytes) -> Bytes:
    return np.frombuffer(text, np.uint8)


HEX = letters(b"0123456789abcdef")
_BASE64 = letters(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/")
_NULL, _TRUE, _FALSE = letters(b"null"), letters(b"true"), letters(b"false")
_ESCAPE, _REPLACEMENT = letters(b"\\u00"), letters("\ufffd".encode())


@inline
def read_varint(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Its 64 bits, and the place after it, which is past `end` if it is cut or too long."""
    if at < end and byte(data, at) < 0x80:
        return byte(data, at), at + 1
    value = shift = 0
    while at < end and shift < 70:
        value |= (byte(data, at) & 0x7F) << shift
        if byte(data, at) < 0x80:
            return value, at + 1
        at, shift = at + 1, shift + 7
    return 0, end + 1


@inline
def unzigzag(bits: int) -> int:
    return (bits >> 1 & 0x7FFFFFFFFFFFFFFF) ^ -(bits & 1)


@inline
def put(symbol: int, out: Bytes, size: int) -> int:
    out[np.uint64(size)] = symbol
    return size + 1


@inline
def close(symbol: int, out: Bytes, size: int) -> int:
    """End an array or object, in which each value was followed by a comma."""
    return put(symbol, out, size - (byte(out, size - 1) == COMMA))


@inline
def write_null(out: Bytes, size: int) -> int:
    return copy_bytes(_NULL, 0, 4, out, size)


@inline
def write_boolean(value: int, out: Bytes, size: int) -> int:
    return copy_bytes(_TRUE, 0, 4, out, size) if value else copy_bytes(_FALSE, 0, 5, out, size)


@subroutine
def write_digits(value: int, width: int, out: Bytes, size: int) -> int:
    """Its 64 bits as an unsigned number, with leading zeros up to `width`."""
    rest, ten = np.uint64(value), np.uint64(10)
    while width < 19 and rest >= np.uint64(TENS[width]):
        width += 1
    width += rest >= np.uint64(10**19)  # type: ignore[assignment]
    for place in range(size + width - 1, size - 1, -1):
        out[np.uint64(place)] = np.uint64(ZERO) + rest % ten
        rest //= ten
    return size + width


@inline
def write_integer(value: int, out: Bytes, size: int) -> int:
    put(MINUS, out, size)
    return write_digits(abs(value), 1, out, size + (value < 0))


@inline
def write_text(data: Bytes, at: int, end: int, out: Bytes, size: int) -> tuple[int, bool]:
    """Also tells whether it was UTF-8. What is not becomes U+FFFD."""
    size = put(QUOTE, out, size)
    if at + WIDTH <= len(data) and first(specials(data, at)) >= end - at:
        copy_bytes(data, at, at + WIDTH, out, size)  # a constant size needs no call
        return put(QUOTE, out, size + end - at), True
    return _write_escaped(data, at, end, out, size)


@subroutine
def _write_escaped(data: Bytes, at: int, end: int, out: Bytes, size: int) -> tuple[int, bool]:
    sound = True
    while at < end:
        plain = min(first(specials(data, at)), end - at) if at + WIDTH <= len(data) else 0
        if plain:
            copy_bytes(data, at, at + WIDTH, out, size)
            at, size = at + plain, size + plain
            continue
        lead, stop = byte(data, at), at + 1
        if lead < 0x20:
            size = copy_bytes(_ESCAPE, 0, 4, out, size)
            size = put(HEX[lead & 15], out, put(HEX[lead >> 4], out, size))
        elif lead < 0x80:
            put(_BACKSLASH, out, size)
            size = put(lead, out, size + (lead == QUOTE) + (lead == _BACKSLASH))
        else:  # table 3-7 of the Unicode Standard
            whole = at + 2 + (lead >= 0xE0) + (lead >= 0xF0)
            low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
            high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
            last = min(whole, end) if 0xC2 <= lead <= 0xF4 else stop
            while stop < last and low <= byte(data, stop) <= high:
                stop, low, high = stop + 1, 0x80, 0xBF
            if stop == whole:
                size = copy_bytes(data, at, stop, out, size)
            else:
                size, sound = copy_bytes(_REPLACEMENT, 0, 3, out, size), False
        at = stop
    return put(QUOTE, out, size), sound


@subroutine
def write_base64(data: Bytes, start: int, end: int, out: Bytes, size: int) -> int:
    size = put(QUOTE, out, size)
    for at in range(start, end, 3):
        bits = 0
        for place in range(at, at + 3):
            bits = bits << 8 | (byte(data, place) if place < end else 0)
        for digit in range(4):
            symbol = byte(_BASE64, bits >> 18 - 6 * digit & 63)
            size = put(symbol if at + digit <= end else _EQUALS, out, size)
    return put(QUOTE, out, size)


@subroutine
def write_decimal(data: Bytes, start: int, end: int, scale: int, out: Bytes, size: int) -> int:
    """A big-endian integer in two's complement, over 10 to the `scale`."""
    if end - start > _LONGEST_DECIMAL:  # the work grows with the square
        return write_base64(data, start, end, out, size)
    negative = start < end and byte(data, start) >= 0x80
    put(MINUS, out, size)
    low = size + negative
    size = put(0, out, low)
    for at in range(start, end):  # the digits grow in place, the lowest first
        carry = 255 - byte(data, at) + (at == end - 1) if negative else byte(data, at)
        place = low
        while place < size or carry:
            carry += 256 * byte(out, place) if place < size else 0
            place, carry = put(carry % 10, out, place), carry // 10
        size = place
    for step in range((size - low + 1) // 2):
        lower, upper = byte(out, low + step), byte(out, size - 1 - step)
        out[low + step], out[size - 1 - step] = ZERO + upper, ZERO + lower
    return write_integer(-scale, out, put(SMALL_E, out, size)) if scale else size
