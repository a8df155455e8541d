"""A few thousand events as Python values, by row and by field."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Examples, Ints, Records
from stream_ftrl.config.events import KEY, POSITION, TIMESTAMP, canonical_number
from stream_ftrl.events.features import ALL_OTHERS
from stream_ftrl.events.ids import canonical_id
from stream_ftrl.events.parse_errors import MAX_ITEMS, MAX_NUMBER
from stream_ftrl.tables.sampling import spread
from stream_ftrl.tools.check.vocabulary import own_name

Row: TypeAlias = dict[str, Any]
"""An event's values by their paths, with its RECORD, its TIMESTAMP and perhaps its KEY."""
RECORD = "$record"  # the number of the row's record, which the items of a slate share
_REQUEST = "$request"  # the hash of an example's request id
_LABEL = "$label"
_OURS = RECORD, TIMESTAMP, KEY, _REQUEST, _LABEL, ALL_OTHERS, ""
_MOST_FIELDS = 500
_RUN = 500  # examples in a row, so that a request's stay together
_MOST_ROWS = 20_000
_MOST_CELLS = 300_000
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,20})(\.\d+)?")
_PAIR_KEYS = "key", "Key", "name", "Name", "k", "K"


class Objects(list[Row]):
    """An array of objects, each a row under the array's own path."""


class Field:
    """The values at one path. `cells` has one for each row, or None."""

    def __init__(self, path: str, cells: list[Any]) -> None:
        self.path = path
        self.name = own_name(path)
        self.cells = cells
        self.values = [cell for cell in cells if cell is not None]
        self.types = set(map(type, self.values))
        self.presence = len(self.values) / max(len(cells), 1)
        self.is_scalar = self.types.isdisjoint((list, Objects))

    @cached_property
    def elements(self) -> list[Any]:
        """The scalars, with each list's items in its place."""
        if self.is_scalar:
            return self.values
        lists = (value if isinstance(value, list) else [value] for value in self.values)
        return [item for each in lists for item in each if not isinstance(item, dict | None)]

    @cached_property
    def texts(self) -> list[str]:
        """The distinct elements in canonical form, in the order in which they come."""
        return list(dict.fromkeys(map(canonical_text, dict.fromkeys(self.elements))))

    @cached_property
    def numbers(self) -> NDArray[np.float64] | None:
        """The values, if a `number` can read them all. That may be from text."""
        if not (self.values and self.is_scalar and all(map(_NUMBER.fullmatch, self.texts))):
            return None
        numbers = np.array(self.values, float)
        return numbers if np.abs(numbers).max() <= MAX_NUMBER else None

    @cached_property
    def cell_texts(self) -> list[str | None]:
        """Each row's scalar in canonical form."""
        cells = self.cells if self.is_scalar else [None] * len(self.cells)
        return list(map({cell: canonical_text(cell) for cell in set(cells) - {None}}.get, cells))

    @cached_property
    def codes(self) -> Ints:
        """A hash of each row's scalar as ids are compared, or 0 where it has none."""
        code_of = {text: hash(canonical_id(text)) if text else 0 for text in set(self.cell_texts)}
        return np.fromiter(map(code_of.get, self.cell_texts), np.int64, len(self.cells))

    @cached_property
    def packed(self) -> "Fields":
        """The fields of the first values, if they are JSON objects written as text."""
        texts = [v.encode(errors="replace") for v in self.values[:50] if str(v).startswith("{")]
        return Fields(list(rows_of(Records.of(Blobs.of(texts)))))

    @cached_property
    def distinct(self) -> set[int]:
        """The codes that occur."""
        return set(self.codes.tolist()) - {0}


class Fields(dict[str, Field]):
    """The commonest fields of some rows, by path."""

    def __init__(self, rows: list[Row]) -> None:
        self.rows = rows = _with_sole_objects(rows)
        self.size = len(rows)
        self.times = np.array([row[TIMESTAMP] for row in rows], np.int64)
        self.records = np.array([row[RECORD] for row in rows], np.int64)
        self.labels = np.array([row.get(_LABEL, False) for row in rows], np.bool_)
        self.key = Field(KEY, [row.get(KEY) for row in rows])
        self.request = Field(_REQUEST, [row.get(_REQUEST) for row in rows])
        counts = Counter(chain.from_iterable(rows))
        paths = [path for path in counts if path not in _OURS]
        self.rarer = max(len(paths) - _MOST_FIELDS, 0)
        """How many more fields there are."""
        common = set(sorted(paths, key=counts.__getitem__, reverse=True)[:_MOST_FIELDS])
        for path in filter(common.__contains__, paths):
            self[path] = Field(path, [row.get(path) for row in rows])

    def items_of(self, each: str) -> "Fields":
        """Return a row for each element of an array, as `each` makes them."""
        items: list[Row] = []
        for row in self.rows:
            context = {p: value for p, value in row.items() if p.partition("[")[0] != each}
            elements = row[each] if isinstance(row.get(each), list) else []
            for position, item in enumerate(elements[:MAX_ITEMS]):
                own = item if isinstance(item, dict) else {each: item}
                items.append(context | own | {f"{each}.{POSITION}": position})
            if len(items) > _MOST_ROWS:
                break
        return Fields(items)


def rows_of(records: Records) -> Iterator[Row]:
    """Yield a row for each record that is a JSON object, until there are enough."""
    cells = 0
    for number in range(min(records.size, _MOST_ROWS)):
        text = records.values.item(number)
        cells += text.count(b",") + text.count(b"{")
        with suppress(ValueError, RecursionError):
            event = _DECODER.decode(text.decode())
            if isinstance(event, dict):
                row = {path: value for path, value in _cells(event, "") if path not in _OURS}
                row |= {RECORD: number, TIMESTAMP: int(records.timestamps[number])}
                if key := records.keys.item(number):
                    row[KEY] = key.decode(errors="replace")
                yield row
        if cells >= _MOST_CELLS:
            return


def profile(examples: list[Examples]) -> Fields:
    """Return the fields of runs of examples from all over a sample."""
    runs = [each.take(slice(n, n + _RUN)) for each in examples for n in range(0, each.size, _RUN)]
    width = runs[0].values.item(0).count(b",") + 1 if runs else 1
    wanted = min(_MOST_ROWS, _MOST_CELLS // width) // 2  # trials see the rest
    rows = []
    for run in spread(runs, max(wanted // _RUN, 1)):
        records = Records.of(run.values)._replace(keys=run.keys, timestamps=run.watermarks)
        for row in rows_of(records):
            at = row[RECORD]
            row[RECORD] = int(run.partitions[at]) << 48 | int(run.offsets[at])
            rows.append(row | {_LABEL: run.labels[at], _REQUEST: int(run.requests[at]) or None})
    return Fields(rows)


def canonical_text(value: Any) -> str:
    """Return a scalar as categories are compared: 7, 7.0 and "7" are one value."""
    if isinstance(value, str) and value.isascii():
        return value
    if isinstance(value, str):  # half a surrogate pair becomes U+FFFD
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, float):
        return canonical_number(repr(value)) or "inf"
    return str(value).lower()


def groups_of(codes: Ints) -> list[Ints]:
    """Return the rows of each code that several have, the earliest first. 0 makes no group."""
    rows = np.flatnonzero(codes)
    rows = rows[np.argsort(codes[rows], kind="stable")]
    groups = np.split(rows, np.flatnonzero(np.diff(codes[rows])) + 1)
    return sorted((group for group in groups if len(group) > 1), key=lambda group: group[0])


def _number(text: str) -> int | float:
    return int(Decimal(text)) if float(text).is_integer() else float(text)


_DECODER = json.JSONDecoder(parse_float=_number, parse_constant=lambda _: None)


def _cells(members: dict[str, Any], prefix: str) -> Iterable[tuple[str, Any]]:
    """Yield the path and the value of each field of an object."""
    for name, value in members.items():
        path = prefix + (name if name.isascii() else canonical_text(name))
        if isinstance(value, dict):
            yield from _cells(value, f"{path}.")
        elif not isinstance(value, list):
            if value is not None:
                yield path, value
        elif not any(isinstance(item, dict | list) for item in value):
            if value:
                yield path, value
        elif key := _key_of_pairs(value):
            for pair in reversed(value):  # a path finds the first of a key
                inside = f"{path}[{key}={pair[key]}]."
                yield from (cell for cell in _cells(pair, inside) if cell[0] != inside + key)
        else:
            objects = (item if isinstance(item, dict) else {} for item in value)
            yield path, Objects(dict(_cells(item, f"{path}.")) for item in objects)


def _key_of_pairs(elements: list[Any]) -> str | None:
    """Return the member that names each element of an array, if the others only hold its value."""

    def is_pair(pair: Any, key: str) -> bool:
        if not isinstance(pair, dict) or not isinstance(pair.get(key), str) or "]" in pair[key]:
            return False
        return all(name in (key, "v", "val") or name.lower().endswith("value") for name in pair)

    keys = (key for key in _PAIR_KEYS if all(is_pair(pair, key) for pair in elements))
    return next((key for key in keys if max(map(len, elements)) > 1), None)


def _with_sole_objects(rows: list[Row]) -> list[Row]:
    """Return the rows with the fields of an array that nearly always has one object at `[0]`."""
    arrays = [cell for row in rows if Objects in map(type, row.values()) for cell in row.items()]
    sizes = Counter((path, len(value) == 1) for path, value in arrays if type(value) is Objects)
    wrappers = {path for path, _ in sizes if sizes[path, True] > 20 * sizes[path, False]}

    def unwrapped(row: Row) -> Row:
        row = dict(row)
        for path in wrappers:
            if type(row.get(path)) is Objects:
                first = row[path][0] if sizes[path, False] else row.pop(path)[0]
                row |= {f"{path}[0]{name.removeprefix(path)}": first[name] for name in first}
        return row

    return list(map(unwrapped, rows)) if wrappers else rows
