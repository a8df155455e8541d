"""Finds the field that holds an event's time, and its form. The real decoder is the judge."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Blobs, Ints, Records
from stream_ftrl.config.base import DAY
from stream_ftrl.config.events import TIMESTAMP, ClickSettings, EventSettings
from stream_ftrl.config.times import wall_time
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.tools.check.fields import Field, Fields
from stream_ftrl.tools.check.vocabulary import Word, ends_with, mentions

_COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S", 17: "%Y%m%d%H%M%S%f"}
_ORDERS = (("%Y", "%m", "%d"), ("%d", "%m", "%Y"), ("%m", "%d", "%Y"), ("%d", "%b", "%Y"))
_DATES = [separator.join(order) for order in _ORDERS for separator in "/-. "]
_DATES += ["%a, %d %b %Y", "%b %d, %Y"]
_HOURS = " %H:%M:%S", " %H:%M:%S.%f", " %H:%M", ":%H:%M:%S", " %I:%M:%S %p", " %I:%M %p", ""
_PATTERNS = list(map("".join, product(_DATES, _HOURS, ("", " %z", " GMT"))))


class Times(NamedTuple):
    """A field that reads as a time."""

    path: str
    values: Ints
    """For each row: epoch milliseconds, or -1."""
    pattern: str | None = None
    rival: str | None = None
    """A second pattern that reads the whole sample, as other times."""

    @property
    def order(self) -> float:
        """How often a time is no earlier than one some way before it in the log."""
        step = max(len(self.values) // 20, 1)
        return 1 - float((self.values[step:] < self.values[:-step]).sum() / len(self.values))

    @property
    def settings(self) -> dict[str, Any]:
        return {"time": self.path, "time_format": None if self.rival else self.pattern}


def find_times(
    fields: Fields, configured: EventSettings, may_be: Callable[[Field], bool] = bool
) -> Times | None:
    """Return the configured time if it can be read, or else the one that best follows the log."""
    stamps = Times(TIMESTAMP, fields.times) if (fields.times >= 0).all() else None
    if stamps and configured.time == TIMESTAMP:
        return stamps
    if field := fields.get(configured.time):
        given = Times(
            field.path, _read(field.cells, configured.time_format), configured.time_format
        )
        if np.mean(given.values >= 0) > 0.5:
            return given
    common = (field for field in fields.values() if field.presence > 0.9 and may_be(field))
    common = (field for field in common if not field.path.startswith("$"))  # settings refuse those
    found = [times for field in common if (times := _as_times(field.path, field.cells))]
    distinct = {times.path: len(np.unique(times.values)) for times in found}

    def merit(times: Times) -> tuple[float, ...]:
        name = fields[times.path].name
        fineness = distinct[times.path] / max(distinct.values())
        return (
            times.path == configured.time,
            times.order > max(other.order for other in found) - 0.1,
            fineness > 0.01 and distinct[times.path] > 1,
            mentions(name, Word.TIME),
            not mentions(name, Word.TRANSPORT, Word.PAST, Word.SESSION, Word.USER),
            not times.rival,
            fineness > 0.5,
            -float(np.median(times.values)),  # an event happens before it is logged
        )

    return max(found, key=merit, default=stamps)


def holds_times(field: Field, around: int | None) -> bool:
    """Return whether a field has times. A long number must be near the events' own time."""
    if ends_with(field.name, Word.ID) or not (times := _as_times(field.path, field.values[:50])):
        return False
    if mentions(field.name, Word.TIME) or not str(field.values[0]).replace(".", "").isdigit():
        return True
    return around is None or bool(abs(np.median(times.values) - around) < 30 * DAY)


def _as_times(path: str, cells: list[Any]) -> Times | None:
    """Return the cells as times, if some pattern reads nearly all of them."""
    middle = str(next((cell for cell in cells[len(cells) // 2 :] if cell is not None), ""))
    if len(middle) > 64 or len(re.findall(r"\d", middle)) < 6 or middle.startswith("["):
        return None
    patterns: list[str | None] = [None]
    if _read([middle], None)[0] < 0 and middle.isdigit():
        patterns = [_COMPACT.get(len(middle))] if middle.startswith(("19", "20")) else []
    elif _read([middle], None)[0] < 0:
        is_dated = re.match(r"(\w{3},? )?\d{1,4}[-/., ]+\w{1,4}[-/., ]", middle)
        patterns = [pattern for pattern in _PATTERNS if is_dated and _fits(middle, pattern)]
    read = {pattern: _read(cells, pattern) for pattern in patterns}
    shares = {pattern: np.mean(read[pattern] >= 0) for pattern in patterns}
    best = [pattern for pattern in patterns if 0.9 < shares[pattern] == max(shares.values())]
    return Times(path, read[best[0]], *best[:2]) if best else None


def _read(cells: list[Any], pattern: str | None) -> Ints:
    texts = [b'{"id":1,"t":%s}' % json.dumps(cell).encode() for cell in cells]
    decoder = Decoder(ClickSettings(id="id", time="t", time_format=pattern))
    events = decoder.decode(Records.of(Blobs.of(texts)), wall_time())
    return np.where(events.parse_errors == 0, events.times, -1)


def _fits(text: str, pattern: str) -> bool:
    with suppress(ValueError):
        return bool(datetime.strptime(text, pattern))
    return False
