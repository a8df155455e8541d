"""A caller's events as the JSON that the hasher reads."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import msgspec
import numpy as np

from stream_ftrl.batches import Blobs
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.candidates import MEMBERS

Event: TypeAlias = Mapping[str, Any] | bytes | str


def as_json(event: Event) -> bytes:
    if isinstance(event, bytes):
        return event
    try:
        return event.encode() if isinstance(event, str) else _ENCODER.encode(event)
    except (TypeError, UnicodeError) as error:
        raise StreamFtrlError(f"cannot score the event: {error}.") from None


def as_blobs(events: list[Event], strict: bool = True) -> Blobs:
    """Unless `strict`, an event that has no form in JSON becomes null."""
    if set(map(type, events)) == {dict}:  # these are written in one call
        with suppress(TypeError, UnicodeError):
            data = np.frombuffer(_ENCODER.encode_lines(events), np.uint8)
            if len(ends := np.flatnonzero(data == ord("\n"))) == len(events):
                return Blobs(data, np.concatenate(([0], ends[:-1] + 1)), ends)
    return Blobs.of(list(map(as_json if strict else _as_json_or_null, events)))


def check_context(context: bytes) -> None:
    decoded(MEMBERS, context, "cannot rank: the context is not a JSON object")


def decoded(decoder: msgspec.json.Decoder[Any], text: bytes, refusal: str) -> Any:
    try:
        return decoder.decode(text)
    except (ValueError, RecursionError) as error:
        raise StreamFtrlError(f"{refusal}: {error}") from None


def _as_json_or_null(event: Event) -> bytes:
    try:
        return as_json(event)
    except StreamFtrlError:
        return b"null"


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} has no form in JSON")


_ENCODER = msgspec.json.Encoder(enc_hook=_plain)
