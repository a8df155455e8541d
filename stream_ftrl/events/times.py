"""Times inside kernels, as epoch milliseconds. What these do not know, Python is asked about."""

from stream_ftrl.batches import Bytes
from stream_ftrl.events.scanner import MINUS, PLUS, POINT, ZERO, is_digit, peek
from stream_ftrl.kernels import byte, inline, subroutine

UNKNOWN = -1
_SPACE, _COLON, _COMMA, _PERCENT, _BRACKET = b" :,%["
_T, _U, _C, _Z = b"TUCZ"
_YEAR, _SHORT_YEAR, _MONTH, _DAY, _HOUR, _MINUTE, _SECOND, _FRACTION, _OFFSET = b"YymdHMSfz"


@inline
def epoch_time(text: Bytes, size: int, now: int) -> int:
    """From 1973 to 2286, seconds have 9 or 10 digits, milliseconds 12 or 13, and so on."""
    whole = 0
    while whole < size and byte(text, whole) != POINT:
        whole += 1
    if not 9 <= whole <= 19 or whole % 3 == 2 or byte(text, 0) == MINUS:
        return UNKNOWN
    time = 0
    for digit in range(12 + whole % 3):
        at = digit + (digit >= whole)
        time = 10 * time + (byte(text, at) - ZERO if at < size else 0)
    # 2026010103 is an hour of 2026, far more likely than a second of 2034 or a millisecond of 1976.
    if whole > 9 and (whole % 3 == 0 or time > now):
        year, month, day = _digits(text, 0, 4, 8), _digits(text, 4, 2, 8), _digits(text, 6, 2, 8)
        if 1990 <= year < 2100 and _moment(year, month, day, 0, 0, 0) != UNKNOWN:
            return UNKNOWN
    return time


@subroutine
def iso_time(data: Bytes, at: int, end: int) -> int:
    """`2026-01-01T00:00:00`, with any fraction and zone."""
    if end - at < 19 or byte(data, at + 10) not in (_T, _SPACE):
        return UNKNOWN
    dashes = byte(data, at + 4) == MINUS == byte(data, at + 7)
    if not (dashes and byte(data, at + 13) == _COLON == byte(data, at + 16)):
        return UNKNOWN
    date = _digits(data, at, 4, end), _digits(data, at + 5, 2, end), _digits(data, at + 8, 2, end)
    hour, minute = _digits(data, at + 11, 2, end), _digits(data, at + 14, 2, end)
    time = _moment(date[0], date[1], date[2], hour, minute, _digits(data, at + 17, 2, end))
    at, fraction, offset = at + 19, 0, 0
    if peek(data, at, end) in (POINT, _COMMA) and is_digit(peek(data, at + 1, end)):
        at, fraction = _fraction(data, at + 1, end)
    if at < end:
        at, offset = _offset(data, at + (byte(data, at) == _SPACE), end)
    ended = at == end or (at > 0 and byte(data, at) == _BRACKET)  # a zone's name adds nothing
    return time + fraction - offset if ended and time != UNKNOWN else UNKNOWN


@subroutine
def formatted_time(data: Bytes, at: int, end: int, pattern: Bytes) -> int:
    """By a `strptime` pattern of numbers that have their leading zeros."""
    year = month = day = hour = minute = second = fraction = offset = place = 0
    while place < len(pattern) and 0 <= at < end:
        if byte(pattern, place) != _PERCENT:
            at, place = at + 1 if byte(data, at) == byte(pattern, place) else UNKNOWN, place + 1
            continue
        directive, place = peek(pattern, place + 1, len(pattern)), place + 2
        if directive == _FRACTION and is_digit(byte(data, at)):
            at, fraction = _fraction(data, at, end)
        elif directive == _OFFSET:
            at, offset = _offset(data, at, end)
        elif directive in (_YEAR, _SHORT_YEAR, _MONTH, _DAY, _HOUR, _MINUTE, _SECOND):
            width = 4 if directive == _YEAR else 2
            number = _digits(data, at, width, end)
            at = at + width if number >= 0 else UNKNOWN
            year = number if directive == _YEAR else year
            year = number + (2000 if number < 69 else 1900) if directive == _SHORT_YEAR else year
            month, day = (
                number if directive == _MONTH else month,
                number if directive == _DAY else day,
            )
            hour = number if directive == _HOUR else hour
            minute = number if directive == _MINUTE else minute
            second = number if directive == _SECOND else second
        else:
            return UNKNOWN
    time = _moment(year, month, day, hour, minute, second)
    whole = at == end and place == len(pattern) and time != UNKNOWN
    return time + fraction - offset if whole else UNKNOWN


@inline
def _digits(data: Bytes, at: int, width: int, end: int) -> int:
    number = 0
    for place in range(at, at + width):
        if not is_digit(peek(data, place, end)):
            return UNKNOWN
        number = 10 * number + byte(data, place) - ZERO
    return number


@inline
def _fraction(data: Bytes, at: int, end: int) -> tuple[int, int]:
    milliseconds, worth = 0, 100
    while is_digit(peek(data, at, end)):
        milliseconds, worth, at = (
            milliseconds + worth * (byte(data, at) - ZERO),
            worth // 10,
            at + 1,
        )
    return at, milliseconds


@subroutine
def _offset(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """The place after `Z`, `UTC`, `+01:00` or `+0100`, and its milliseconds."""
    sign = peek(data, at, end)
    if sign == _Z:
        return at + 1, 0
    if sign == _U and peek(data, at + 1, end) == _T and peek(data, at + 2, end) == _C:
        return at + 3, 0
    hours, at = _digits(data, at + 1, 2, end), at + 3 + (peek(data, at + 3, end) == _COLON)
    minutes = _digits(data, at, 2, end)
    if sign not in (PLUS, MINUS) or not (0 <= hours < 24 and 0 <= minutes < 60):
        return UNKNOWN, 0
    return at + 2, (60 * hours + minutes) * (60_000 if sign == PLUS else -60_000)


@subroutine
def _moment(year: int, month: int, day: int, hour: int, minute: int, second: int) -> int:
    leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    length = 28 + leap if month == 2 else 30 + (month + month // 8) % 2
    if not (year >= 1971 and 1 <= month <= 12 and 1 <= day <= length):
        return UNKNOWN
    if not (0 <= hour < 24 and 0 <= minute < 60 and 0 <= second < 60):
        return UNKNOWN
    year -= month < 3  # years that start in March end with their leap day
    days = 365 * year + year // 4 - year // 100 + year // 400 + (153 * ((month + 9) % 12) + 2) // 5
    return 1000 * (86_400 * (days + day - 719_469) + 3600 * hour + 60 * minute + second)
