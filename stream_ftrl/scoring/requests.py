"""A caller's events as the JSON that the hasher reads."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgspec

from stream_ftrl.batches import Blobs
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.merging import MEMBERS
from stream_ftrl.scoring.rows import row_events
from stream_ftrl.tables.objects import NoJsonError, to_blobs, to_json
from stream_ftrl.tables.table import is_frame

Event: TypeAlias = Mapping[str, Any] | bytes | str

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
        """The context and then the candidates, and by place why one has no form in JSON."""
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
        return events, {place - 1: cause for place, cause in errors.items()}

    def many(self, events: list[Any]) -> tuple[Blobs, dict[int, str]]:
        """An event that has no form in JSON becomes null, and its place gets the cause."""
        if set(map(type, events)) == {dict} and (blobs := to_blobs(events)) is not None:
            return blobs, {}
        texts, errors = [], {}
        for place, event in enumerate(events):
            try:
                texts.append(_json(event) if as_rows(event) is None else self.one(event))
            except NoJsonError as error:
                texts.append(b"null")
                errors[place] = str(error)
        return Blobs.of(texts), errors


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
    except (ValueError, RecursionError) as error:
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
