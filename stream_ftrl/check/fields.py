"""Events as flat rows, from path to value, and what each field of a sample holds."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from stream_ftrl.batches import Records
from stream_ftrl.config.events import KEY, POSITION, TIMESTAMP
from stream_ftrl.events.faults import MAX_DEPTH, MAX_ITEMS, MAX_RECORD_BYTES

Flat: TypeAlias = dict[str, Any]
RECORD = "$record"
"""In a row: the number of its record, which the items of a slate share."""

_TYPES = {str: "text", int: "integer", float: "number", bool: "boolean", list: "list"}
_KEY_NAMES, _MOST_ITEM_ROWS = ("key", "name", "k"), 60_000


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
        if (key, text) in seen or len(text) > MAX_RECORD_BYTES:
            continue
        seen.add((key, text))
        try:
            event = json.loads(text[5:] if text[:1] == b"\0" else text, parse_constant=_absent)
        except (ValueError, RecursionError):
            continue
        if isinstance(event, dict):
            row = {path: value for path, value in _leaves(event, "", 0) if path[:1] not in "$"}
            row |= {RECORD: number, TIMESTAMP: int(records.timestamps[number])}
            rows.append(row | {KEY: key.decode(errors="replace")} if key else row)
    return rows


def spell(value: Any) -> str:
    """As categories are compared: 7, 7.0 and "7" are one value."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def columns(rows: Iterable[Flat]) -> dict[str, list[Any]]:
    """The values of each field of the events themselves."""
    found: defaultdict[str, list[Any]] = defaultdict(list)
    for row in rows:
        for path, value in row.items():
            found[path].append(value)
    return {path: values for path, values in found.items() if not path.startswith("$")}


def profile(rows: list[Flat]) -> dict[str, FieldProfile]:
    fields = {}
    for path, values in columns(rows).items():
        fields[path] = found = FieldProfile()
        for value in values:
            found.types[_TYPES.get(type(value), "objects")] += 1
            if not isinstance(value, ObjectArray):
                found.values.update(map(spell, value if isinstance(value, list) else [value]))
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
        for place, item in enumerate(elements[:MAX_ITEMS] if isinstance(elements, list) else []):
            own = item if isinstance(item, dict) else {each: item}
            items.append(context | own | {f"{each}.{POSITION}": place})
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


def _absent(_: str) -> None:
    return None


def _leaves(members: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in members.items() if depth < MAX_DEPTH else ():
        path = prefix + name
        if isinstance(value, dict):
            yield from _leaves(value, f"{path}.", depth + 1)
        elif not isinstance(value, list):
            yield from [] if value is None else [(path, value)]
        elif not any(isinstance(element, dict | list) for element in value):
            yield from [(path, value)] if value else []
        elif key := _key_of_pairs(value):
            for pair in reversed(value):  # a path finds the first of a key
                rest = {name: inner for name, inner in pair.items() if name != key}
                yield from _leaves(rest, f"{path}[{key}={pair[key]}].", depth + 1)
        else:
            objects = (element if isinstance(element, dict) else {} for element in value)
            yield path, ObjectArray(dict(_leaves(o, f"{path}.", depth + 1)) for o in objects)


def _key_of_pairs(array: list[Any]) -> str | None:
    """The member that names each element, if the others only hold its value."""

    def is_pair(pair: Any, key: str) -> bool:
        if not (isinstance(pair, dict) and isinstance(pair.get(key), str)) or "]" in pair[key]:
            return False
        return all(name in (key, "v", "val") or name.lower().endswith("value") for name in pair)

    keys = (key for name in _KEY_NAMES for key in (name, name.title()))
    valued = any(isinstance(pair, dict) and len(pair) > 1 for pair in array)
    return next((key for key in keys if valued and all(is_pair(p, key) for p in array)), None)
