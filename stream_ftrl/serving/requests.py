"""A caller's events as the JSON that the hasher reads.

`Reader` takes dicts, JSON and the rows of frames. `Underlay` merges candidates over a context,
object by object.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

import msgspec

from stream_ftrl.batches import Blobs
from stream_ftrl.config.events import WHOLE_EVENT, FeatureSettings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.parse_errors import MAX_DEPTH
from stream_ftrl.tables.layout import Layout, find
from stream_ftrl.tables.objects import NoJsonError, to_blobs, to_json
from stream_ftrl.tables.table import SqlTable, is_frame

Event: TypeAlias = Mapping[str, Any] | bytes | str
_Text: TypeAlias = bytes | msgspec.Raw
_Members: TypeAlias = dict[str, msgspec.Raw]
_Path: TypeAlias = tuple[str, ...]

MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_NUMBER = FeatureSettings(kind="number")
_TEXT_OR_NAN = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity', re.DOTALL)


@dataclass(slots=True)
class Reader:
    """Reads dicts, JSON and rows of frames, for these models and a formula's `numbers`."""

    specs: Sequence[FeatureSpec]
    numbers: Sequence[str] = ()

    def one(self, event: Any) -> bytes:
        if (frame := as_rows(event)) is None:
            return as_json(event)
        return only_row(row_events(frame, self.specs, self.numbers))

    def request(self, context: Any, candidates: Any) -> tuple[Blobs, dict[int, str]]:
        """The context and then the candidates, and by index why one has no form in JSON."""
        if type(context) is not dict:
            context = self.one(context)
        given = as_table_or_list(candidates, self.specs)
        if not isinstance(given, list):
            rows = row_events(given, self.specs, self.numbers)
            events, errors = Blobs.joined([Blobs.of([as_json(context)]), rows]), dict[int, str]()
        else:
            events, errors = self.many([context, *given])
        if 0 in errors:
            raise StreamFtrlError(f"cannot rank: in the context, {errors[0]}.")
        check_context(events.item(0))
        return events, {index - 1: cause for index, cause in errors.items()}

    def many(self, events: list[Any]) -> tuple[Blobs, dict[int, str]]:
        """An event that has no form in JSON becomes null, and its index gets the cause."""
        if set(map(type, events)) == {dict} and (blobs := to_blobs(events)) is not None:
            return blobs, {}
        texts, errors = [], {}
        for index, event in enumerate(events):
            try:
                texts.append(_json(event) if as_rows(event) is None else self.one(event))
            except NoJsonError as error:
                texts.append(b"null")
                errors[index] = str(error)
        return Blobs.of(texts), errors


def row_events(frame: Any, specs: Sequence[FeatureSpec], numbers: Sequence[str]) -> Blobs:
    """Return a frame's rows as events: every model's features, and the columns in `numbers`."""
    with closing(SqlTable(frame)) as table:
        found = {path: name for path in numbers if (name := find(table, path, WHOLE_EVENT))}
        beside = {path: table.cell(name).feature(_NUMBER) for path, name in found.items()}
        shapes = []
        for first in {spec.path: spec for spec in specs}.values():
            event = Layout(table, [first, *specs], numbers).event_sql(beside, found.values())
            shapes.append(table.texts(f"SELECT {event} FROM source"))
    return reduce(_merged_rows, shapes)


def _merged_rows(first: Blobs, second: Blobs) -> Blobs:
    return Blobs.of([merged(first.item(row), second.item(row)) for row in range(first.size)])


def as_rows(event: Any) -> Any:
    """A frame as it is, a row of pandas as a frame, and None for any other event."""
    if isinstance(event, dict | bytes | str):
        return None
    if is_frame(event):
        return event
    return event.to_frame().T if hasattr(type(event), "iloc") else None


def as_table_or_list(events: Iterable[Any], specs: Sequence[FeatureSpec]) -> Any:
    """A Series is a table of one column, unless it holds whole events."""
    if (type(events) is list and events and type(events[0]) is dict) or is_frame(events):
        return events
    if isinstance(events, dict | bytes | str):
        raise StreamFtrlError(f"give a list of events or a table, not one {type(events).__name__}.")
    listed = list(events)
    if hasattr(type(events), "to_frame"):
        series: Any = events
        if any(series.name == spec.path for spec in specs) or not any(map(_is_event, listed)):
            return series.to_frame() if listed else []
    elif listed and all(hasattr(type(each), "iloc") and each.ndim == 1 for each in listed):
        import pandas as pd

        # One query for all. No column is made wider, which would round its ids.
        rows = [dict(zip(each.index, each.to_numpy(), strict=True)) for each in listed]
        return pd.DataFrame(rows, dtype=object)
    return listed


def only_row(rows: Blobs) -> bytes:
    if rows.size != 1:
        raise StreamFtrlError(f"the table has {rows.size} rows, where one event is needed.")
    return rows.item(0)


def as_json(event: Event) -> bytes:
    try:
        return _json(event)
    except NoJsonError as error:
        raise StreamFtrlError(f"cannot score the event: {error}.") from None


def without_nan(text: bytes) -> bytes:
    """NaN and Infinity mean absent, but only the hasher's own scanner knows them."""
    if b"NaN" not in text and b"Infinity" not in text:
        return text
    return _TEXT_OR_NAN.sub(lambda found: found[1] or b"null", text)


def check_context(context: bytes) -> None:
    decoded(MEMBERS, context, "cannot rank: the context is not a JSON object")


def decoded(decoder: msgspec.json.Decoder[Any], text: bytes, refusal: str) -> Any:
    try:
        return decoder.decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise StreamFtrlError(f"{refusal}: {error}") from None


def _is_event(value: Any) -> bool:
    return isinstance(value, Mapping) or (
        isinstance(value, str | bytes) and value[:1] in ("{", b"{")
    )


def _json(event: Event) -> bytes:
    if not isinstance(event, str | bytes):
        return to_json(event)
    try:
        return without_nan(event.encode() if isinstance(event, str) else event)
    except UnicodeError:
        raise NoJsonError("the text is not valid Unicode") from None


def merged(context: bytes, candidate: bytes) -> bytes:
    return Underlay(context).under(candidate)


def empty_at(path: str) -> bytes:
    """An event with nothing but an empty object at this path."""
    event: object = {}
    for name in reversed(path.split(".") if path else []):
        event = {name: event}
    return msgspec.json.encode(event)


class Underlay:
    """A context, decoded once for all candidates. What is invalid is left for the scanner."""

    def __init__(self, text: _Text, depth: int = 0) -> None:
        self._size, self._depth = len(text), depth
        self._members = _members(text) if depth <= MAX_DEPTH else None
        self._objects: dict[str, Underlay] = {}

    def under(self, candidate: _Text) -> bytes:
        if self._members is None or (added := _members(candidate)) is None:
            return bytes(candidate)
        for name in added.keys() & self._members.keys():
            if _is_object(added[name]):
                added[name] = msgspec.Raw(self._inner(name).under(added[name]))
        return msgspec.json.encode(self._members | added)

    def batches(self, candidates: Mapping[int, bytes]) -> Iterator[tuple[list[int], set[_Path]]]:
        """The rows of each batch, and the members of the context that any of them replaces.

        A row needs a copy of the members that only others replace. A batch ends where those copies
        would outweigh another copy of the context.
        """
        by_replaced = defaultdict(list)
        for row, candidate in candidates.items():
            by_replaced[frozenset(self._replaced(candidate))].append(row)
        batch, replaced_by_any, size, own = list[int](), set[tuple[_Path, int]](), 0, 0
        for replaced in sorted(by_replaced, key=_weight):
            rows, weight = by_replaced[replaced], _weight(replaced)
            size, own = size + _weight(replaced - replaced_by_any), own + weight * len(rows)
            if size * (len(batch) + len(rows)) - own > self._size:
                yield batch, {path for path, _ in replaced_by_any}
                batch, replaced_by_any, size, own = [], set(), weight, weight * len(rows)
            batch += rows
            replaced_by_any |= replaced
        yield batch, {path for path, _ in replaced_by_any}

    def parted(self, paths: Collection[_Path]) -> tuple[bytes, bytes]:
        """The context without the members at these paths, and with them alone."""
        rest, taken, tails = dict(self._members or {}), {}, defaultdict(list)
        for path in paths:
            tails[path[0]].append(path[1:])
        for name, inner in tails.items():
            if all(inner):
                rest[name], taken[name] = map(msgspec.Raw, self._inner(name).parted(inner))
            else:
                taken[name] = rest.pop(name)
        return msgspec.json.encode(rest), msgspec.json.encode(taken)

    def _replaced(self, candidate: _Text, parent: _Path = ()) -> Iterator[tuple[_Path, int]]:
        """The path and the size of each member that the candidate replaces."""
        members, added = self._members or {}, _members(candidate) or {}
        for name in added.keys() & members.keys():
            if _is_object(added[name]) and self._inner(name)._members is not None:
                yield from self._inner(name)._replaced(added[name], (*parent, name))
            else:
                yield (*parent, name), len(name) + len(members[name]) + len('"":,')

    def _inner(self, name: str) -> "Underlay":
        if name not in self._objects:
            self._objects[name] = Underlay((self._members or {})[name], self._depth + 1)
        return self._objects[name]


def _members(text: _Text) -> _Members | None:
    try:
        return MEMBERS.decode(text)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def _is_object(value: msgspec.Raw) -> bool:
    return memoryview(value)[0] == ord("{")


def _weight(members: Collection[tuple[_Path, int]]) -> int:
    return sum(size for _, size in members)
