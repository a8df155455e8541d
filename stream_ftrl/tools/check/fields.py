"""Events as flat rows, from path to value, what each field holds, and which holds the time."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import product
from sys import intern
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from stream_ftrl.batches import Blobs, Ints, Records
from stream_ftrl.config.base import DAY
from stream_ftrl.config.events import KEY, POSITION, TIMESTAMP, ClickSettings, EventSettings
from stream_ftrl.config.times import wall_time
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.ids import canonical_id
from stream_ftrl.events.listing import Value, value_at
from stream_ftrl.events.parse_errors import MAX_ITEMS
from stream_ftrl.events.scanner import ARRAY, BOOLEAN, NULL, NUMBER, STRING

Flat: TypeAlias = dict[str, Any]
RECORD = "$record"
"""In a row: the number of its record, which the items of a slate share."""

_KEY_NAMES, _MOST_ITEM_ROWS = ("key", "Key", "name", "Name", "k", "K"), 60_000
_MOST_DIGITS = 100

_UNITS = {3: "seconds", 4: "milliseconds", 5: "microseconds", 6: "nanoseconds"}
_COMPACT = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S", 17: "%Y%m%d%H%M%S%f"}
_ORDERS = (("%Y", "%m", "%d"), ("%d", "%m", "%Y"), ("%m", "%d", "%Y"), ("%d", "%b", "%Y"))
_DATES = [separator.join(order) for order in _ORDERS for separator in "/-. "]
_DATES += ["%a, %d %b %Y", "%b %d, %Y"]
_TIMES_OF_DAY = (
    " %H:%M:%S",
    " %H:%M:%S.%f",
    " %H:%M",
    ":%H:%M:%S",
    " %I:%M:%S %p",
    " %I:%M %p",
    "",
)
_PATTERNS = list(map("".join, product(_DATES, _TIMES_OF_DAY, ("", " %z", " GMT"))))
_TIME_WORDS = r"\w*time|\w*stamp|ts|at|date|when|created|epoch"
# These tell when the event travelled, or when something else happened, or trust a device's clock.
_OTHER_TIMES = (
    r"sent|received|ingest\w*|process\w*|collector|etl|load\w*|first|last|prev\w*|expire\w*"
    r"|updated|session|original|dvce|device|client"
)


class Real(float):
    """A number that keeps the scanner's canonical form."""

    def __init__(self, canonical: str) -> None:
        self._canonical = canonical

    def __str__(self) -> str:
        return self._canonical


_TYPES = {str: "text", int: "integer", Real: "number", bool: "boolean", list: "list"}


class ObjectArray(list[Flat]):
    """An array of objects, each a flat row under the array's own path."""


@dataclass
class FieldProfile:
    types: Counter[str] = field(default_factory=Counter)
    values: set[str] = field(default_factory=set)


def flat_rows(records: Records) -> list[Flat]:
    """Of the records that can be read, each once."""
    rows, seen = [], set()
    for number in range(records.size):
        text, key = records.values.item(number), records.keys.item(number)
        if (key, text) not in seen and (event := value_at(text)):
            seen.add((key, text))
            # Rows that share their paths are smaller, and far quicker to gather into columns.
            row = {intern(path): value for path, value in _cells(event, "") if path[:1] not in "$"}
            row |= {RECORD: number, TIMESTAMP: int(records.timestamps[number])}
            rows.append(row | {KEY: key.decode(errors="replace")} if key else row)
    return rows


def canonical_text(value: Any) -> str:
    """As categories are compared: 7, 7.0 and "7" are one value."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def id_text(value: Any) -> str:
    """Return a value as ids are compared: as categories are, and a UUID in either case."""
    return canonical_id(canonical_text(value))


def columns(rows: Iterable[Flat]) -> dict[str, list[Any]]:
    """The values of each field of the events themselves."""
    found: defaultdict[str, list[Any]] = defaultdict(list)
    for row in rows:
        for path, value in row.items():
            found[path].append(value)
    return {path: values for path, values in found.items() if not path.startswith("$")}


def columns_with_key(rows: list[Flat]) -> dict[str, list[Any]]:
    return columns(rows) | {KEY: [row[KEY] for row in rows if KEY in row]}


def profile(rows: list[Flat]) -> dict[str, FieldProfile]:
    fields = {}
    for path, values in columns(rows).items():
        fields[path] = found = FieldProfile()
        for value in values:
            found.types[_TYPES.get(type(value), "objects")] += 1
            if not isinstance(value, ObjectArray):
                found.values.update(
                    map(canonical_text, value if isinstance(value, list) else [value])
                )
    return fields


def slate_paths(rows: list[Flat]) -> list[str]:
    """The arrays that most rows have, and that could be lists of shown items."""
    return [
        path
        for path, values in columns(rows).items()
        if "[" not in path
        and sum(isinstance(value, list) for value in values) > len(rows) / 2
        and any(isinstance(value, list) and len(value) > 1 for value in values)
    ]


def item_rows(rows: list[Flat], each: str | None) -> list[Flat]:
    """A row for each element, as `each` makes them."""
    if not each:
        return rows
    items: list[Flat] = []
    for row in rows:
        context = {path: value for path, value in row.items() if path != each}
        elements = row.get(each, [])
        for position, item in enumerate(elements[:MAX_ITEMS] if isinstance(elements, list) else []):
            own = item if isinstance(item, dict) else {each: item}
            items.append(context | own | {f"{each}.{POSITION}": position})
        if len(items) > _MOST_ITEM_ROWS:
            break
    return items


def with_sole_elements(rows: list[Flat]) -> list[Flat]:
    """An array that nearly always has one object is only a wrapper: its fields are at `[0]`."""
    wrappers = [
        path
        for path, values in columns(rows).items()
        if sum(isinstance(v, ObjectArray) and len(v) == 1 for v in values) > 0.95 * len(values)
    ]

    def inner(row: Flat) -> Flat:
        return {
            f"{path}[0]{name.removeprefix(path)}": value
            for path in wrappers
            if isinstance(row.get(path), ObjectArray)
            for name, value in row[path][0].items()
        }

    return [row | inner(row) for row in rows] if wrappers else rows


def words(path: str) -> list[str]:
    """Those of a field's own name, in lower case. That of a key/value pair is its key."""
    pair = re.search(r"=([^]]*)\]\.(?:v|val|\w*value)\b[^[]*$", path, re.IGNORECASE)
    name = pair[1] if pair else path.rpartition(".")[2]
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def named(path: str, pattern: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in words(path))


def _cells(parent: Value, prefix: str) -> Iterator[tuple[str, Any]]:
    for path, value in parent.fields(prefix):
        if value.kind != ARRAY:
            if value.kind != NULL:
                yield path, _scalar(value)
            continue
        elements = list(value.inner())
        if all(element.kind < ARRAY for element in elements):
            if elements:
                yield path, list(map(_scalar, elements))
        elif key := _key_of_pairs(elements):
            for pair in reversed(elements):  # a path finds the first of a key
                inside = f"{path}[{key}={dict(pair.members())[key].text}]."
                yield from (cell for cell in _cells(pair, inside) if cell[0] != inside + key)
        else:
            yield path, ObjectArray(dict(_cells(element, f"{path}.")) for element in elements)


def _scalar(value: Value) -> Any:
    if value.kind == NULL:
        return None
    text = value.text
    if value.kind == NUMBER:
        return Real(text) if "." in text or len(text) > _MOST_DIGITS else int(text)
    return text == "true" if value.kind == BOOLEAN else text


def _key_of_pairs(elements: list[Value]) -> str | None:
    """The member that names each element, if the others only hold its value."""

    def is_pair(pair: dict[str, Value], key: str) -> bool:
        if key not in pair or pair[key].kind != STRING or "]" in pair[key].text:
            return False
        return all(name in (key, "v", "val") or name.lower().endswith("value") for name in pair)

    pairs = [dict(element.members()) for element in elements]
    keys = _KEY_NAMES if any(len(pair) > 1 for pair in pairs) else ()
    return next((key for key in keys if all(is_pair(pair, key) for pair in pairs)), None)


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
    return np.where(events.parse_errors == 0, events.times, -1)


def times_of(rows: list[Flat], field: TimeField) -> Ints:
    return read_times([row.get(field.path) for row in rows], field.pattern)


def find_time(rows: list[Flat], configured: EventSettings) -> TimeField | None:
    """Find the field that holds an event's time, and its form. The real decoder is the judge."""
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
