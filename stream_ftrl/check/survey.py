"""What a sample of someone's events shows: their fields, and how clicks follow impressions."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import numpy as np

from stream_ftrl.batches import NO_TIMESTAMP, Events, Ints, Records
from stream_ftrl.config.base import MINUTE
from stream_ftrl.config.events import KEY, TIMESTAMP, ClickSettings
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.faults import Fault

_TYPES = {str: "text", int: "integer", float: "number", bool: "boolean", list: "list"}
_UNITS = {3: "seconds", 4: "milliseconds", 5: "microseconds", 6: "nanoseconds"}
_WINDOWS = [minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 20, 30, 60, 120, 360, 1440)]
_UNREADABLE = (Fault.EMPTY, Fault.TOO_LARGE, Fault.TOO_DEEP, Fault.NOT_JSON, Fault.NOT_UTF8)


@dataclass
class FieldProfile:
    types: Counter[str] = field(default_factory=Counter)
    values: set[str] = field(default_factory=set)

    @property
    def kind(self) -> str:
        """The kind of feature that suits it."""
        return (
            "list" if "list" in self.types else "number" if "number" in self.types else "category"
        )


class Matching(NamedTuple):
    share: float | None
    """Of the clicks, how many have an impression."""
    estimated: bool
    """From rates, since the impressions of only a part of the time were read."""
    delays: Ints


def profile(records: Records) -> dict[str, FieldProfile]:
    """Every field of the records that can be read, by its dotted path."""
    fields: defaultdict[str, FieldProfile] = defaultdict(FieldProfile)
    readable = ~np.isin(Decoder(ClickSettings()).decode(records).faults, _UNREADABLE)
    for row in np.flatnonzero(readable).tolist():
        try:
            event = msgspec.json.decode(records.values.item(row), type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeDecodeError):
            continue
        for path, value in _leaves(event):
            fields[path].types[_TYPES[type(value)]] += 1
            fields[path].values.update(map(str, value if isinstance(value, list) else [value]))
    return dict(fields)


def guess_time(records: Records, fields: dict[str, FieldProfile], configured: str) -> str:
    """The first field that nearly always holds a time, starting with the configured one."""
    unstamped = records._replace(timestamps=np.full(records.size, NO_TIMESTAMP))
    for path in sorted(fields, key=lambda path: (path != configured, "time" not in path.lower())):
        if path and not path.startswith("$") and configured != TIMESTAMP:
            faults = Decoder(ClickSettings(id=path, time=path)).decode(unstamped).faults
            if np.mean(faults == Fault.NONE) > 0.5:
                return path
    return TIMESTAMP


def guess_ids(
    shown: dict[str, FieldProfile], clicked: dict[str, FieldProfile], times: tuple[str, str]
) -> tuple[str, str]:
    """The two fields that are nearly unique among impressions and share the most values."""
    overlaps = {
        (path, other): (len(ours.values & theirs.values), len(ours.values), path == other)
        for path, ours in shown.items()
        for other, theirs in clicked.items()
        if len(ours.values) > 0.8 * ours.types.total() and (path, other) != times
    }
    best = max(overlaps, key=overlaps.__getitem__, default=None)
    return best if best and overlaps[best][0] else (KEY, KEY)


def time_unit(values: set[str]) -> str:
    def unit(text: str) -> str:
        whole = text.partition(".")[0]
        return f"epoch {_UNITS.get(len(whole) // 3, 'units')}" if whole.isdigit() else "ISO 8601"

    return " and ".join(sorted(set(map(unit, values))))


def match(impressions: Events, clicks: Events, all_impressions: bool, from_start: bool) -> Matching:
    """Both samples begin at one time, and the clicks run at least as far as the impressions."""
    shown, clicked = impressions.faults == 0, clicks.faults == 0
    ids, first = np.unique(impressions.ids[shown], return_index=True)
    times, click_times = impressions.times[shown][first], clicks.times[clicked]
    if not (len(ids) and len(click_times)):
        return Matching(None, False, np.empty(0, np.int64))
    places = np.searchsorted(ids, clicks.ids[clicked]).clip(max=len(ids) - 1)
    found = ids[places] == clicks.ids[clicked]
    delays = (click_times - times[places])[found]
    if not all_impressions:
        rate_of_all = len(click_times) / max(np.ptp(click_times), 1)
        return Matching(min(len(delays) / max(np.ptp(times), 1) / rate_of_all, 1.0), True, delays)
    # The first clicks of a sample from mid-log belong to impressions before it.
    settled = click_times >= times.min() + (0 if from_start or not len(delays) else delays.max())
    return Matching(float(found[settled].mean() if settled.any() else found.mean()), False, delays)


def suggest_window(delays: Ints) -> int:
    """The shortest round window that takes in 99% of the clicks."""
    needed = np.percentile(delays, 99)
    return next((w for w in _WINDOWS if w >= needed), math.ceil(needed / MINUTE) * MINUTE)


def _leaves(members: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in members.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}.")
        elif value is not None:
            yield prefix + name, value
