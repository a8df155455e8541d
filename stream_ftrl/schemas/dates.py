"""Dates, times and durations in ISO 8601."""

from stream_ftrl.batches import Bytes
from stream_ftrl.kernels import inline, subroutine
from stream_ftrl.schemas.scalars import COLON, MINUS, POINT, QUOTE, TENS, put, write_digits

DAY = 86_400
FIRST_DAY, LAST_DAY = -719_162, 2_932_896
"""Of the years 1 to 9999, counted from 1970."""
_D, _P, _S, _T, _Z = b"DPSTZ"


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


@inline
def write_period(days: int, millis: int, out: Bytes, size: int) -> int:
    size = put(_P, out, put(QUOTE, out, size))
    if days or not millis:
        size = put(_D, out, write_digits(days, 1, out, size))
    if millis:
        size = write_digits(millis // 1000, 1, out, put(_T, out, size))
        size = put(_S, out, write_fraction(millis % 1000 * 10**6, 1, out, size))
    return put(QUOTE, out, size)
