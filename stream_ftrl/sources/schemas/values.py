"""Reads varints, and writes JSON's values. A writer appends to `out`, and returns its new size.

Dates, times and durations are written in ISO 8601. Floats are written as the shortest decimals that
read back the same, by Giulietti's Schubfach method. So a `float` of 0.1 has the key of JSON's 0.1,
and not that of 0.10000000149011612.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from stream_ftrl.batches import Bytes
from stream_ftrl.kernels import WIDTH, byte, copy_bytes, first, inline, specials, subroutine, word

QUOTE, COMMA, COLON, MINUS, POINT, ZERO, SMALL_E = b'",:-.0e'
_BACKSLASH, _EQUALS = b"\\="
_LONGEST_DECIMAL = 160  # bytes, or 385 digits
TENS = 10 ** np.arange(19)
_LOWEST_POWER = -292  # of ten, in `_POWERS`
DAY = 86_400
FIRST_DAY, LAST_DAY = -719_162, 2_932_896
"""Of the years 1 to 9999, counted from 1970."""
_MOST_DAYS = 999_999_999  # of a duration
DATE, TIME, TIMESTAMP, LOCAL_TIMESTAMP = range(4)
"""What the number that `write_temporal` takes can stand for."""
_D, _P, _S, _T, _Z = b"DPSTZ"
_OPEN_BRACE, _CLOSE_BRACE = b"{}"


def letters(text: bytes) -> Bytes:
    return np.frombuffer(text, np.uint8)


HEX = letters(b"0123456789abcdef")
_URN = letters(b"urn:uuid:")
BASE64 = letters(b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/")
_NULL, _TRUE, _FALSE = letters(b"null"), letters(b"true"), letters(b"false")
_ESCAPE, _REPLACEMENT = letters(b"\\u00"), letters("\ufffd".encode())


@inline
def read_varint(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Its 64 bits, and the index after it, which is past `end` if it is cut or too long."""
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
    for index in range(size + width - 1, size - 1, -1):
        out[np.uint64(index)] = np.uint64(ZERO) + rest % ten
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
    valid = True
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
                size, valid = copy_bytes(_REPLACEMENT, 0, 3, out, size), False
        at = stop
    return put(QUOTE, out, size), valid


@inline
def write_bytes(data: Bytes, start: int, end: int, out: Bytes, size: int) -> int:
    """Write bytes as their text if they are UTF-8, and else in padded base64."""
    after, valid = write_text(data, start, end, out, size)
    return after if valid else _write_base64(data, start, end, out, size)


@subroutine
def _write_base64(data: Bytes, start: int, end: int, out: Bytes, size: int) -> int:
    size = put(QUOTE, out, size)
    for at in range(start, end, 3):
        bits = 0
        for index in range(at, at + 3):
            bits = bits << 8 | (byte(data, index) if index < end else 0)
        for digit in range(4):
            symbol = byte(BASE64, bits >> 18 - 6 * digit & 63)
            size = put(symbol if at + digit <= end else _EQUALS, out, size)
    return put(QUOTE, out, size)


@subroutine
def write_decimal(data: Bytes, start: int, end: int, scale: int, out: Bytes, size: int) -> int:
    """A big-endian integer in two's complement, over 10 to the `scale`."""
    if end - start > _LONGEST_DECIMAL:  # the work grows with the square
        return write_bytes(data, start, end, out, size)
    negative = start < end and byte(data, start) >= 0x80
    put(MINUS, out, size)
    low = size + negative
    size = put(0, out, low)
    for at in range(start, end):  # the digits grow in place, the lowest first
        carry = 255 - byte(data, at) + (at == end - 1) if negative else byte(data, at)
        index = low
        while index < size or carry:
            carry += 256 * byte(out, index) if index < size else 0
            index, carry = put(carry % 10, out, index), carry // 10
        size = index
    for step in range((size - low + 1) // 2):
        lower, upper = byte(out, low + step), byte(out, size - 1 - step)
        out[low + step], out[size - 1 - step] = ZERO + upper, ZERO + lower
    return write_integer(-scale, out, put(SMALL_E, out, size)) if scale else size


@subroutine
def write_date(day: int, out: Bytes, size: int) -> int:
    era, day = divmod(day + 719_468, 146_097)  # years that start in March end with their leap day
    year = (day - day // 1460 + day // 36_524 - day // 146_096) // 365
    day -= 365 * year + year // 4 - year // 100
    month = (5 * day + 2) // 153
    size = put(MINUS, out, write_digits(400 * era + year + (month >= 10), 4, out, size))
    size = put(MINUS, out, write_digits((month + 2) % 12 + 1, 2, out, size))
    return write_digits(day - (153 * month + 2) // 5 + 1, 2, out, size)


@subroutine
def write_time(second: int, nanos: int, step: int, out: Bytes, size: int) -> int:
    size = put(COLON, out, write_digits(second // 3600, 2, out, size))
    size = put(COLON, out, write_digits(second // 60 % 60, 2, out, size))
    return write_fraction(nanos, step, out, write_digits(second % 60, 2, out, size))


@subroutine
def write_fraction(nanos: int, step: int, out: Bytes, size: int) -> int:
    """In as few digits as hold it, `step` at a time."""
    if nanos == 0:
        return size
    width = step
    while nanos % TENS[9 - width]:
        width += step
    return write_digits(nanos // TENS[9 - width], width, out, put(POINT, out, size))


@inline
def write_moment(second: int, nanos: int, step: int, utc: bool, out: Bytes, size: int) -> int:
    size = put(_T, out, write_date(second // DAY, out, put(QUOTE, out, size)))
    size = write_time(second % DAY, nanos, step, out, size)
    return put(QUOTE, out, put(_Z, out, size) if utc else size)


@subroutine
def write_temporal(value: int, kind: int, units: int, out: Bytes, size: int) -> int:
    """Write an Avro DATE, TIME, TIMESTAMP or LOCAL_TIMESTAMP, with `units` in a second.

    A date's `units` are 1. A value that is out of range stays a number, since it must not cost a
    record that may not use it.
    """
    second = value // units
    nanos = value % units * (10**9 // units)
    if kind == DATE and FIRST_DAY <= value <= LAST_DAY:
        return put(QUOTE, out, write_date(value, out, put(QUOTE, out, size)))
    if kind == TIME and 0 <= second < DAY:
        return put(QUOTE, out, write_time(second, nanos, 6, out, put(QUOTE, out, size)))
    if kind >= TIMESTAMP and FIRST_DAY <= second // DAY <= LAST_DAY:
        return write_moment(second, nanos, 6, kind == TIMESTAMP, out, size)
    return write_integer(value, out, size)


@subroutine
def write_duration(data: Bytes, start: int, out: Bytes, size: int) -> int:
    """Write the 12 bytes of an Avro duration, in which a month counts as 30 days.

    One that is out of range stays bytes.
    """
    months: Any = np.int64(word(data, start, 4))
    days: Any = np.int64(word(data, start + 4, 4))
    millis: Any = np.int64(word(data, start + 8, 4))
    days += 30 * months + millis // (1000 * DAY)
    if days > _MOST_DAYS:
        return write_bytes(data, start, start + 12, out, size)
    return _write_period(days, millis % (1000 * DAY), out, size)


@inline
def _write_period(days: int, millis: int, out: Bytes, size: int) -> int:
    size = put(_P, out, put(QUOTE, out, size))
    if days or not millis:
        size = put(_D, out, write_digits(days, 1, out, size))
    if millis:
        size = write_digits(millis // 1000, 1, out, put(_T, out, size))
        size = put(_S, out, write_fraction(millis % 1000 * 10**6, 1, out, size))
    return put(QUOTE, out, size)


@subroutine
def write_uuid(data: Bytes, start: int, end: int, out: Bytes, size: int) -> int:
    """Write a UUID's text in lower case and with dashes. Other text stays as it is."""
    at = start
    stop = end
    while at < min(end, start + len(_URN)) and byte(data, at) == _URN[at - start]:
        at += 1
    if at < start + len(_URN):
        at = start
    if stop - at > 2 and byte(data, at) == _OPEN_BRACE and byte(data, stop - 1) == _CLOSE_BRACE:
        at += 1
        stop -= 1
    digits = 0
    written = put(QUOTE, out, size)
    while at < stop:
        symbol = byte(data, at)
        if symbol != MINUS:
            value = symbol - ZERO if symbol < 0x3A else (symbol | 0x20) - 0x57
            if not 10 * (symbol >= 0x3A) <= value < 16:
                break
            written = _write_uuid_digit(value, digits, out, written)
            digits += 1
        at += 1
    if at == stop and digits == 32:
        return put(QUOTE, out, written)
    return write_text(data, start, end, out, size)[0]


@subroutine
def write_fixed_uuid(data: Bytes, start: int, out: Bytes, size: int) -> int:
    """Write the 16 bytes of a UUID as its text, in lower case and with dashes."""
    size = put(QUOTE, out, size)
    for index in range(16):
        bits = byte(data, start + index)
        size = _write_uuid_digit(bits >> 4, 2 * index, out, size)
        size = _write_uuid_digit(bits & 15, 2 * index + 1, out, size)
    return put(QUOTE, out, size)


@inline
def _write_uuid_digit(value: int, index: int, out: Bytes, size: int) -> int:
    """Write one of a UUID's 32 digits, after a dash if it starts a group."""
    if 8 <= index <= 20 and index % 4 == 0:
        size = put(MINUS, out, size)
    return put(HEX[value], out, size)


def _leading_bits(power: int) -> tuple[int, int]:
    """The first 128 bits of a power of ten, rounded up."""
    shift = 127 - (power * 1741647 >> 19)
    above, below = 10 ** max(power, 0) << max(shift, 0), 10 ** max(-power, 0) << max(-shift, 0)
    bits: int = -(-above // below)
    return divmod(bits, 2**64)


_POWERS = np.array([_leading_bits(power) for power in range(_LOWEST_POWER, 325)], np.uint64)


def _high_half(_typing: Any, _one: Any, _other: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(*(builder.zext(each, wide) for each in arguments))
        return builder.trunc(builder.lshr(product, wide(64)), ir.IntType(64))

    return types.uint64(types.uint64, types.uint64), generate


_product_high: Callable[[Any, Any], Any] = intrinsic(_high_half)


@subroutine
def write_float(bits: int, width: int, out: Bytes, size: int) -> int:
    """An IEEE 754 number of 4 or 8 bytes. NaN and the infinities are null."""
    fraction_bits, top = (23, 0xFF) if width == 4 else (52, 0x7FF)
    fraction, exponent = bits & (1 << fraction_bits) - 1, bits >> fraction_bits & top
    if exponent == top:
        return write_null(out, size)
    put(MINUS, out, size)
    size += bits >> 8 * width - 1 & 1
    digits = power = 0
    if fraction or exponent:
        significand, twos = fraction | (exponent > 0) << fraction_bits, max(exponent, 1) - top // 2
        digits, power = _shortest(significand, twos - fraction_bits, fraction == 0 and exponent > 1)
    while power < 0 and digits % 10 == 0:
        digits, power = digits // 10, power + 1
    if not -18 <= power <= 0:
        return write_integer(power, out, put(SMALL_E, out, write_digits(digits, 1, out, size)))
    size = put(POINT, out, write_digits(digits // TENS[-power], 1, out, size))
    return write_digits(digits % TENS[-power], max(-power, 1), out, size)


@inline
def _shortest(significand: int, twos: int, nearer_below: bool) -> tuple[int, int]:
    """Digits and a power of ten. The number and its rounding interval are counted in quarters."""
    power = twos * 1262611 - 524031 * nearer_below >> 22
    shift, odd = twos + (-power * 1741647 >> 19) + 1, significand & 1
    lower = _scaled(4 * significand - 2 + nearer_below << shift, -power) + odd
    upper = _scaled(4 * significand + 2 << shift, -power) - odd
    exact = _scaled(4 * significand << shift, -power)
    digits, fewer = exact >> 2, exact // 40
    down, up = lower <= 40 * fewer, 40 * fewer + 40 <= upper
    if digits >= 10 and down != up:
        return fewer + up, power + 1
    down, up = lower <= 4 * digits, 4 * digits + 4 <= upper
    if down == up:
        up = exact + (digits & 1) > 4 * digits + 2  # to the nearest, and a tie to the even
    return digits + up, power


@inline
def _scaled(number: int, power: int) -> Any:
    """Times a power of ten's leading bits, and odd if that is not exact."""
    high, low = _POWERS[power - _LOWEST_POWER, 0], _POWERS[power - _LOWEST_POWER, 1]
    factor = np.uint64(number)
    carried = _product_high(low, factor)
    middle = high * factor + carried
    return np.int64(_product_high(high, factor)) + (middle < carried) | (middle > np.uint64(1))
