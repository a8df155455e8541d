"""Parses the common forms of a time inside kernels, as epoch milliseconds.

They are epoch numbers in any unit, ISO 8601, and `strptime` patterns of plain numbers. For anything
else the result is UNKNOWN, and the decoder hands such text to Python's slower and fuller parser.
"""

from stream_ftrl.batches import Bytes
from stream_ftrl.events.scanner import MINUS, PLUS, POINT, ZERO, is_digit, peek
from stream_ftrl.kernels import byte, inline, subroutine

UNKNOWN = -1

_SPACE = ord(" ")
_COLON = ord(":")
_COMMA = ord(",")
_PERCENT = ord("%")
_BRACKET = ord("[")
_T = ord("T")
_U = ord("U")
_C = ord("C")
_Z = ord("Z")
# The directives of `strptime`.
_YEAR = ord("Y")
_SHORT_YEAR = ord("y")
_MONTH = ord("m")
_DAY = ord("d")
_HOUR = ord("H")
_MINUTE = ord("M")
_SECOND = ord("S")
_FRACTION = ord("f")
_OFFSET = ord("z")

_ISO_LENGTH = len("2026-01-01T00:00:00")
_DATE_LENGTH = len("20260101")
_FEWEST_EPOCH_DIGITS = 9  # seconds, from 1973 on
_MOST_EPOCH_DIGITS = 19  # nanoseconds, up to 2286
_FIRST_LIKELY_YEAR = 1990  # a number that starts with a date in these years may be one
_LAST_LIKELY_YEAR = 2099
_FIRST_YEAR = 1971  # from which no zone makes a time negative
_CENTURY_PIVOT = 69  # as in `strptime`, a short year below it is of this century
_EPOCH_DAY = 719_469  # 1 January 1970, where 1 March of the year 0 is day 1


@inline
def epoch_time(text: Bytes, size: int, now: int) -> int:
    """Read a plain decimal as an epoch time, whose size tells its unit.

    From 1973 to 2286, seconds have 9 or 10 digits, milliseconds 12 or 13, and so on.
    """
    whole = 0  # digits before the point
    while whole < size and byte(text, whole) != POINT:
        whole += 1
    has_a_unit = _FEWEST_EPOCH_DIGITS <= whole <= _MOST_EPOCH_DIGITS and whole % 3 != 2
    if not has_a_unit or byte(text, 0) == MINUS:
        return UNKNOWN
    time = 0
    for digit in range(12 + whole % 3):  # in any unit, the first 12 or 13 are the milliseconds
        at = digit + (digit >= whole)
        time = 10 * time + (byte(text, at) - ZERO if at < size else 0)
    # 2026010103 is an hour of 2026, far more likely than a second of 2034 or a millisecond of 1976.
    if whole > _FEWEST_EPOCH_DIGITS and (whole % 3 == 0 or time > now):
        year = _digits(text, 0, 4, _DATE_LENGTH)
        month = _digits(text, 4, 2, _DATE_LENGTH)
        day = _digits(text, 6, 2, _DATE_LENGTH)
        is_likely = _FIRST_LIKELY_YEAR <= year <= _LAST_LIKELY_YEAR
        if is_likely and _moment(year, month, day, 0, 0, 0) != UNKNOWN:
            return UNKNOWN
    return time


@subroutine
def iso_time(data: Bytes, at: int, end: int) -> int:
    """Read a time such as `2026-01-01T00:00:00`, with any fraction and offset from UTC."""
    if end - at < _ISO_LENGTH or byte(data, at + 10) not in (_T, _SPACE):
        return UNKNOWN
    dashes = byte(data, at + 4) == MINUS == byte(data, at + 7)
    colons = byte(data, at + 13) == _COLON == byte(data, at + 16)
    if not (dashes and colons):
        return UNKNOWN
    year = _digits(data, at, 4, end)
    month = _digits(data, at + 5, 2, end)
    day = _digits(data, at + 8, 2, end)
    hour = _digits(data, at + 11, 2, end)
    minute = _digits(data, at + 14, 2, end)
    second = _digits(data, at + 17, 2, end)
    time = _moment(year, month, day, hour, minute, second)
    at += _ISO_LENGTH
    fraction = 0
    offset = 0
    if peek(data, at, end) in (POINT, _COMMA) and is_digit(peek(data, at + 1, end)):
        at, fraction = _fraction(data, at + 1, end)
    if at < end:
        at, offset = _offset(data, at + (byte(data, at) == _SPACE), end)
    ended = at == end or (at > 0 and byte(data, at) == _BRACKET)  # a zone's name adds nothing
    return time + fraction - offset if ended and time != UNKNOWN else UNKNOWN


@subroutine
def formatted_time(data: Bytes, at: int, end: int, pattern: Bytes) -> int:
    """Read a time by a `strptime` pattern of numbers that have their leading zeros."""
    year = 0
    month = 0
    day = 0
    hour = 0
    minute = 0
    second = 0
    fraction = 0
    offset = 0
    done = 0  # bytes of the pattern
    while done < len(pattern) and 0 <= at < end:
        if byte(pattern, done) != _PERCENT:
            at = at + 1 if byte(data, at) == byte(pattern, done) else UNKNOWN
            done += 1
            continue
        directive = peek(pattern, done + 1, len(pattern))
        done += 2
        if directive == _FRACTION and is_digit(byte(data, at)):
            at, fraction = _fraction(data, at, end)
            continue
        if directive == _OFFSET:
            at, offset = _offset(data, at, end)
            continue
        width = 4 if directive == _YEAR else 2
        number = _digits(data, at, width, end)
        at = at + width if number >= 0 else UNKNOWN
        if directive == _YEAR:
            year = number
        elif directive == _SHORT_YEAR:
            year = number + (2000 if number < _CENTURY_PIVOT else 1900)
        elif directive == _MONTH:
            month = number
        elif directive == _DAY:
            day = number
        elif directive == _HOUR:
            hour = number
        elif directive == _MINUTE:
            minute = number
        elif directive == _SECOND:
            second = number
        else:
            return UNKNOWN
    time = _moment(year, month, day, hour, minute, second)
    whole = at == end and done == len(pattern) and time != UNKNOWN
    return time + fraction - offset if whole else UNKNOWN


@inline
def _digits(data: Bytes, start: int, width: int, end: int) -> int:
    """Return the number that exactly `width` digits make, or UNKNOWN."""
    number = 0
    for at in range(start, start + width):
        if not is_digit(peek(data, at, end)):
            return UNKNOWN
        number = 10 * number + byte(data, at) - ZERO
    return number


@inline
def _fraction(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Read the digits after a second's point. Return where they end, and whole milliseconds."""
    milliseconds = 0
    worth = 100
    while is_digit(peek(data, at, end)):
        milliseconds += worth * (byte(data, at) - ZERO)
        worth //= 10
        at += 1
    return at, milliseconds


@subroutine
def _offset(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Read `Z`, `UTC`, `+01:00` or `+0100`. Return where it ends or UNKNOWN, and milliseconds."""
    sign = peek(data, at, end)
    if sign == _Z:
        return at + 1, 0
    if sign == _U and peek(data, at + 1, end) == _T and peek(data, at + 2, end) == _C:
        return at + 3, 0
    hours = _digits(data, at + 1, 2, end)
    at += 3 + (peek(data, at + 3, end) == _COLON)
    minutes = _digits(data, at, 2, end)
    if sign not in (PLUS, MINUS) or not (0 <= hours < 24 and 0 <= minutes < 60):
        return UNKNOWN, 0
    return at + 2, (60 * hours + minutes) * (60_000 if sign == PLUS else -60_000)


@subroutine
def _moment(year: int, month: int, day: int, hour: int, minute: int, second: int) -> int:
    """Return the epoch milliseconds of a time in UTC, or UNKNOWN if there is no such time."""
    leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    month_length = 28 + leap if month == 2 else 30 + (month + month // 8) % 2
    if not (year >= _FIRST_YEAR and 1 <= month <= 12 and 1 <= day <= month_length):
        return UNKNOWN
    if not (0 <= hour < 24 and 0 <= minute < 60 and 0 <= second < 60):
        return UNKNOWN
    year -= month < 3  # years that start in March end with their leap day
    months_since_march = (month + 9) % 12
    before_year = 365 * year + year // 4 - year // 100 + year // 400
    before_month = (153 * months_since_march + 2) // 5  # five months have 153 days
    days = before_year + before_month + day - _EPOCH_DAY
    return 1000 * (86_400 * days + 3600 * hour + 60 * minute + second)
