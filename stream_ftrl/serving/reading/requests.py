"""A caller's events as the JSON that the hasher reads.

`Reader` takes dicts, JSON and the rows of frames. `Underlay` merges candidates over a context,
object by object.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, Protocol, TypeAlias

import msgspec

from stream_ftrl.batches import Blobs
from stream_ftrl.config.events import WHOLE_EVENT
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.parse_errors import MAX_DEPTH, MAX_SLATE_BYTES
from stream_ftrl.events.paths import is_within
from stream_ftrl.sources.objects import BytesForms, NoJsonError, is_frame, to_blobs, to_json

Event: TypeAlias = Mapping[str, Any] | bytes | str
_Text: TypeAlias = bytes | msgspec.Raw
_Members: TypeAlias = dict[str, msgspec.Raw]

MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_TEXT_OR_NAN = re.compile(rb'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity', re.DOTALL)
_GROWTH = 16  # by which copies may multiply a request, beyond what a slate's may take


class Reading(Protocol):
    """What a `Reader` must know of a model."""

    spec: FeatureSpec
    bytes_forms: BytesForms
    """How a request spells the fields that the model's schema has as bytes."""
    has_plain_items: bool
    """Whether the items of its slates are values, such as ids, and not objects."""


class Reader:
    """Reads dicts, JSON and rows of frames, for these models and a formula's `numbers`."""

    def __init__(self, models: Sequence[Reading], numbers: Sequence[str] = ()) -> None:
        self._models = models
        self._numbers = numbers
        self._specs = [model.spec for model in models]
        self._bytes_forms = {n: form for model in models for n, form in model.bytes_forms.items()}

    def one(self, event: Any) -> bytes:
        """Return the JSON of one event, or raise a `StreamFtrlError` that says why it has none."""
        try:
            return self._json(event)
        except NoJsonError as error:
            raise StreamFtrlError(f"cannot score the event: {error}.") from None

    def request_or_event(
        self, context: Any, candidates: Any
    ) -> tuple[Blobs | bytes, dict[int, str]]:
        """Return a `request`. Without candidates, it is a frame's rows or one event as logged."""
        if candidates is not None:
            return self.request(context, candidates)
        if (frame := as_rows(context)) is not None:
            return self.request({}, frame)
        check_context(event := self.one(context))
        return event, {}

    def request(self, context: Any, candidates: Any) -> tuple[Blobs, dict[int, str]]:
        """Return the context and then the candidates, and by index why one has no form in JSON."""
        if type(context) is not dict:
            context = self.one(context)
        given = as_table_or_list(candidates, self._specs)
        if not isinstance(given, list):
            rows = row_events(given, self._specs, self._numbers, are_candidates=True)
            events = Blobs.joined([Blobs.of([self.one(context)]), rows])
            errors: dict[int, str] = {}
        else:
            if any(model.has_plain_items for model in self._models):
                given = list(map(_quoted_if_plain, given))
            events, errors = self.many([context, *given])
        if 0 in errors:
            raise StreamFtrlError(f"cannot rank: in the context, {errors[0]}.")
        check_context(events.item(0))
        return events, {index - 1: cause for index, cause in errors.items()}

    def many(self, events: list[Any]) -> tuple[Blobs, dict[int, str]]:
        """Return each event's JSON. One that has none becomes null, and its index gets why."""
        if set(map(type, events)) == {dict}:
            blobs = to_blobs(events, self._bytes_forms)
            if blobs is not None:
                return blobs, {}
        texts = []
        errors = {}
        for index, event in enumerate(events):
            try:
                texts.append(self._json(event))
            except NoJsonError as error:
                texts.append(b"null")
                errors[index] = str(error)
        return Blobs.of(texts), errors

    def _json(self, event: Any) -> bytes:
        if (frame := as_rows(event)) is not None:
            return only_row(row_events(frame, self._specs, self._numbers))
        if not isinstance(event, str | bytes):
            return to_json(event, self._bytes_forms)
        try:
            return without_nan(event.encode() if isinstance(event, str) else event)
        except UnicodeError:
            raise NoJsonError("the text is not valid Unicode") from None


def copy_budget(request: Blobs) -> int:
    """Return how many bytes a request may grow to, once each candidate is completed."""
    return MAX_SLATE_BYTES + _GROWTH * int((request.ends - request.starts).sum())


def row_events(
    frame: Any, specs: Sequence[FeatureSpec], numbers: Sequence[str], are_candidates: bool = False
) -> Blobs:
    """Return a frame's rows as events: every model's features, and the columns in `numbers`."""
    from stream_ftrl.tables.layout import Layout, find  # dicts need no PyArrow
    from stream_ftrl.tables.table import Table

    table = Table(frame)
    if are_candidates:
        specs = [_for_bare_items(spec, table.columns) for spec in specs]
    found = {path: name for path in numbers if (name := find(table, path, WHOLE_EVENT))}
    firsts = {spec.path: spec for spec in specs}.values()
    shapes = [Layout(table, [first, *specs], numbers).all_events(found) for first in firsts]
    return reduce(_merged_rows, shapes)


def _for_bare_items(spec: FeatureSpec, columns: Sequence[str]) -> FeatureSpec:
    """Return the spec by which rows become bare items, unless some column is named as logged."""
    item = spec.item
    if not item or any(is_within(name, outer) for name in columns for outer in (item, spec.path)):
        return spec

    def bare(name: str) -> str:
        return name.removeprefix(f"{item}.")

    items_last = sorted(spec.fields.items(), key=lambda entry: is_within(entry[0], item))
    fields = {
        bare(name): field.model_copy(update={"of": tuple(map(bare, field.of))})
        for name, field in items_last
    }
    return spec.model_copy(update={"path": WHOLE_EVENT, "fields": fields})


def _merged_rows(first: Blobs, second: Blobs) -> Blobs:
    rows = range(first.size)
    return Blobs.of([Underlay(first.item(row)).under(second.item(row)) for row in rows])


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

        # One table for all. No column is made wider, which would round its ids.
        rows = [dict(zip(each.index, each.to_numpy(), strict=True)) for each in listed]
        return pd.DataFrame(rows, dtype=object)
    return listed


def only_row(rows: Blobs) -> bytes:
    if rows.size != 1:
        raise StreamFtrlError(f"the table has {rows.size} rows, where one event is needed.")
    return rows.item(0)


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


def _quoted_if_plain(candidate: Any) -> Any:
    """Return text that is no JSON object, such as an item's id, as the JSON of that text."""
    is_plain = isinstance(candidate, str) and not candidate.lstrip().startswith("{")
    return json.dumps(candidate) if is_plain else candidate


class Underlay:
    """A context, decoded once for all candidates. What is invalid is left for the scanner."""

    def __init__(self, text: _Text, depth: int = 0) -> None:
        self._depth = depth
        self._members = _members(text) if depth <= MAX_DEPTH else None
        self._objects: dict[str, Underlay] = {}

    def under(self, candidate: _Text) -> bytes:
        """Return the candidate, merged over the context."""
        if self._members is None or (added := _members(candidate)) is None:
            return bytes(candidate)
        for name in added.keys() & self._members.keys():
            if _is_object(added[name]):
                added[name] = msgspec.Raw(self._inner(name).under(added[name]))
        return msgspec.json.encode(self._members | added)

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
