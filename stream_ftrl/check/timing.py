"""Finds the field that holds an event's time, and its form. The real decoder is the judge."""

import json
import re
from contextlib import suppress
from datetime import datetime
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Blobs, Ints, Records
from stream_ftrl.check.fields import Flat, columns, named
from stream_ftrl.config.base import DAY
from stream_ftrl.config.events import TIMESTAMP, ClickSettings, EventSettings
from stream_ftrl.config.times import wall_time
from stream_ftrl.events.decoder import Decoder

_UNITS = {3: "seconds", 4: "milliseconds", 5: "microseconds", 6: "nanoseconds"}
_COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S", 17: "%Y%m%d%H%M%S%f"}
_ORDERS = (("%Y", "%m", "%d"), ("%d", "%m", "%Y"), ("%m", "%d", "%Y"), ("%d", "%b", "%Y"))
_DATES = [mark.join(order) for order in _ORDERS for mark in "/-. "]
_DATES += ["%a, %d %b %Y", "%b %d, %Y"]
_CLOCKS = (" %H:%M:%S", " %H:%M:%S.%f", " %H:%M", ":%H:%M:%S", " %I:%M:%S %p", " %I:%M %p", "")
_PATTERNS = list(map("".join, product(_DATES, _CLOCKS, ("", " %z", " GMT"))))
_TIME_WORDS = r"\w*time|\w*stamp|ts|at|date|when|created|epoch"
# These tell when the event travelled, or when something else happened, or trust a device's clock.
_OTHER_TIMES = (
    r"sent|received|ingest\w*|process\w*|collector|etl|load\w*|first|last|prev\w*|expire\w*"
    r"|updated|session|original|dvce|device|client"
)


class TimeField(NamedTuple):
    path: str
    pattern: str | None = None
    rival: str | None = None
    """A second pattern that reads the whole sample, as other times."""


def read_times(values: list[Any], pattern: str | None) -> Ints:
    """Epoch milliseconds, or -1."""
    texts = [json.dumps({"id": 1, "t": value}).encode() for value in values]
    decoder = Decoder(ClickSettings(id="id", time="t", time_format=pattern))
    events = decoder.decode(Records.of(Blobs.of(texts)), wall_time())
    return np.where(events.faults == 0, events.times, -1)


def times_of(rows: list[Flat], field: TimeField) -> Ints:
    return read_times([row.get(field.path) for row in rows], field.pattern)


def find_time(rows: list[Flat], configured: EventSettings) -> TimeField | None:
    given = TimeField(configured.time, configured.time_format)
    stamped = all(row[TIMESTAMP] >= 0 for row in rows)
    if stamped if given.path == TIMESTAMP else np.mean(times_of(rows, given) >= 0) > 0.5:
        return given
    found = {
        field: times_of(rows, field)
        for path, values in columns(rows).items()
        if len(values) > 0.9 * len(rows) and (field := _as_time(path, values))
    }
    if not found:
        return TimeField(TIMESTAMP) if stamped else None
    distinct = {field: len(np.unique(times)) for field, times in found.items()}
    ordered = {field: _orderliness(times) for field, times in found.items()}

    def merit(field: TimeField) -> tuple[float, ...]:
        return (
            field.path == given.path,
            ordered[field] > max(ordered.values()) - 0.1,
            distinct[field] > max(distinct.values()) / 100 and distinct[field] > 1,
            named(field.path, _TIME_WORDS),
            not named(field.path, _OTHER_TIMES),
            not field.rival,
            distinct[field] > max(distinct.values()) / 2,
            -float(np.median(found[field])),  # an event happens before it is logged
        )

    return max(found, key=merit)


def holds_times(path: str, values: list[Any], around: int) -> bool:
    """A long number is a time only if its name says so, or it is near the events' own time."""
    if not (field := _as_time(path, values[:50])):
        return False
    if named(path, _TIME_WORDS) or not str(values[0]).replace(".", "").isdigit():
        return True
    return bool(abs(np.median(read_times(values[:50], field.pattern)) - around) < 30 * DAY)


def time_unit(values: set[str]) -> str:
    def unit(text: str) -> str:
        whole = text.partition(".")[0]
        return f"epoch {_UNITS.get(len(whole) // 3, 'units')}" if whole.isdigit() else "ISO 8601"

    return " and ".join(sorted(set(map(unit, values))))


def _as_time(path: str, values: list[Any]) -> TimeField | None:
    middle = str(values[len(values) // 2])
    if len(middle) > 64 or len(re.findall(r"\d", middle)) < 6 or middle.startswith("["):
        return None
    if np.mean(read_times(values, None) >= 0) > 0.9:
        return TimeField(path)
    if middle.isdigit():
        dated = len(middle) in _COMPACT and middle.startswith(("19", "20"))
        patterns = [_COMPACT[len(middle)]] if dated else []
    else:
        dated = bool(re.match(r"(\w{3},? )?\d{1,4}[-/., ]+\w{1,4}[-/., ]", middle))
        patterns = [pattern for pattern in _PATTERNS if dated and _reads(middle, pattern)]
    read = {pattern: int((read_times(values, pattern) >= 0).sum()) for pattern in patterns}
    best = [p for p in read if read[p] == max(read.values()) and read[p] > 0.9 * len(values)]
    return TimeField(path, *best[:2]) if best else None


def _reads(text: str, pattern: str) -> bool:
    with suppress(ValueError):
        return bool(datetime.strptime(text, pattern))
    return False


def _orderliness(times: Ints) -> float:
    """How often a time is no earlier than one some way before it in the log."""
    step = max(len(times) // 20, 1)
    return float(np.mean(times[step:] >= times[:-step])) if len(times) > 1 else 1.0
