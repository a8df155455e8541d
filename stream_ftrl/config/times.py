"""Reads and writes points and spans of time as people type them.

In the code a time is a whole number of milliseconds since 1970, in UTC.
"""

import re
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from stream_ftrl.batches import Span
from stream_ftrl.config.base import parse_duration
from stream_ftrl.errors import SettingsError

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def wall_time() -> int:
    """Return the present time, in epoch milliseconds."""
    return (datetime.now(UTC) - _EPOCH) // _MILLISECOND


def parse_time(text: str, now: int) -> int:
    """Return the epoch milliseconds of an ISO 8601 time, of an age such as `3d`, or of `now`."""
    if text == "now":
        return now
    try:
        if text[-1:] in "dhms":
            return now - parse_duration(text)
        return iso_milliseconds(text)
    except ValueError:
        raise SettingsError(
            f"{text!r} is not a time: write ISO 8601 (2026-03-01T12:00Z) or an age (3d, 90m)"
        ) from None


def iso_milliseconds(text: str, pattern: str | None = None) -> int:
    """Return the epoch milliseconds of a time in ISO 8601, or in a `strptime` pattern.

    ISO 8601 may have the endings that warehouses and Java add: ` UTC`, ` +01:00` or
    `[Europe/Paris]`. A time that names no offset or zone is in UTC.
    """
    zone = None
    if pattern:
        moment = datetime.strptime(text, pattern)
    else:
        text, _, zone = text.removesuffix("]").partition("[")
        moment = datetime.fromisoformat(re.sub(r" ?UTC$| (?=[+-][\d:]+$)", "", text))
    try:
        if moment.tzinfo is None:
            moment = moment.replace(tzinfo=ZoneInfo(zone) if zone else UTC)
    except (KeyError, OSError):
        raise ValueError(f"there is no time zone {zone}") from None
    return (moment - _EPOCH) // _MILLISECOND


def parse_bounds(start: str | None, stop: str | None, now: int) -> Span:
    """Return the span between two times, open at an end that is not given."""
    span = Span(
        parse_time(start, now) if start else Span().start,
        parse_time(stop, now) if stop else Span().stop,
    )
    if span.start >= span.stop:
        raise SettingsError(f"the span from {start} to {stop} ends before it starts")
    return span


def parse_span(text: str, now: int) -> Span:
    """Return the span written `FROM..TO`."""
    start, _, stop = text.partition("..")
    if not (start and stop):
        raise SettingsError(f"{text!r} is not a span: write FROM..TO, as in 3h..2h")
    return parse_bounds(start, stop, now)


def format_time(milliseconds: int) -> str:
    """Return epoch milliseconds as ISO 8601 in UTC, to the second."""
    return f"{_EPOCH + milliseconds * _MILLISECOND:%Y-%m-%dT%H:%M:%SZ}"
