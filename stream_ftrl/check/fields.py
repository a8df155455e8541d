"""Events as flat rows, from path to value, and what each field of a sample holds."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from stream_ftrl.batches import Records
from stream_ftrl.config.events import KEY, POSITION, TIMESTAMP
from stream_ftrl.events.faults import MAX_ITEMS
from stream_ftrl.events.listing import Value, value_at
from stream_ftrl.events.scanner import ARRAY, BOOLEAN, NULL, NUMBER, STRING

Flat: TypeAlias = dict[str, Any]
RECORD = "$record"
"""In a row: the number of its record, which the items of a slate share."""

_KEY_NAMES, _MOST_ITEM_ROWS = ("key", "Key", "name", "Name", "k", "K"), 60_000
_MOST_DIGITS = 100


class Real(float):
    """A number that keeps the scanner's spelling."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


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
            row = {path: value for path, value in _cells(event, "") if path[:1] not in "$"}
            row |= {RECORD: number, TIMESTAMP: int(records.timestamps[number])}
            rows.append(row | {KEY: key.decode(errors="replace")} if key else row)
    return rows


def spell(value: Any) -> str:
    """As categories are compared: 7, 7.0 and "7" are one value."""
    return str(value).lower() if isinstance(value, bool) else str(value)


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
