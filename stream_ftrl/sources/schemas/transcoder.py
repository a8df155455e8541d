"""Finds each record's schema by its *frame*, and has a kernel turn the record into JSON.

Confluent's frame is 0 and a 4-byte id, or 1 and a GUID. For Protobuf, a message's index follows.
"""

import time
from importlib import import_module
from typing import Any
from uuid import UUID

import numpy as np
from msgspec import structs

from stream_ftrl.batches import Blobs, Bytes, Events, Ints, Records
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES
from stream_ftrl.events.schema import Schema
from stream_ftrl.kernels import byte, kernel
from stream_ftrl.sources.kafka.client import Properties
from stream_ftrl.sources.schemas.describing import Description, SeenSchemas
from stream_ftrl.sources.schemas.nodes import NO_SCHEMA, RECORD_CAPACITY, UNREAD

_ID_END = 5  # where a frame's id ends
_GUID_END = 17
_NO_SUCH_SCHEMA = 40403
_TIMEOUT_SECONDS = 10
_LAG_SECONDS = 3.0  # for which a replica may lack a schema that a producer already uses
_UNKNOWN_SECONDS = 60.0  # for which an unknown schema is not asked for again


class RegistryError(StreamFtrlError):
    """The registry or a schema is to blame, so the record must not be counted as malformed."""


class Registry:
    """The Schema Registry, through Confluent's client. Its failures are never parse errors."""

    def __init__(self, format: str, properties: Properties) -> None:
        from confluent_kafka.schema_registry import SchemaRegistryClient

        typed = {"timeout": _TIMEOUT_SECONDS, **dict(map(_typed, properties.items()))}
        self._client: Any = SchemaRegistryClient.new_client(typed)
        self._form = "serialized" if format == "protobuf" else None
        self._known: dict[int | UUID, Any] = {}
        self._unknown: set[int | UUID] = set()
        self._unknown_since = 0.0

    def schema(self, schema_id: int | UUID) -> Any:
        """None if the registry says that it has no such schema."""
        if time.monotonic() - self._unknown_since > _UNKNOWN_SECONDS:
            self._unknown.clear()
        if schema_id in self._known or schema_id in self._unknown:
            return self._known.get(schema_id)
        # Garbage has countless ids, and must not make each of them wait.
        deadline = time.monotonic() + (_LAG_SECONDS if len(self._unknown) < 3 else 0)
        while not (schema := self._fetch(schema_id)):
            if time.monotonic() >= deadline:
                self._unknown_since = self._unknown_since if self._unknown else time.monotonic()
                self._unknown.add(schema_id)
                return None
            time.sleep(_LAG_SECONDS / 6)
        self._known[schema_id] = schema
        return schema

    def referenced(self, reference: Any) -> Any:
        try:
            found = self._client.get_version(reference.subject, reference.version, True, self._form)
        except Exception as error:
            raise _failure(error) from None
        return found.schema

    def _fetch(self, schema_id: int | UUID) -> Any:
        try:
            if isinstance(schema_id, UUID):
                schema = self._client.get_schema_by_guid(str(schema_id), fmt=self._form)
            else:
                schema = self._client.get_schema(schema_id, fmt=self._form)
            return schema.schema_str[0] and schema  # an answer without a schema is a failure
        except Exception as error:
            code = getattr(error, "error_code", None)
            # An older registry has no route for GUIDs, and garbage can start like one.
            if code == _NO_SUCH_SCHEMA or (code == 404 and isinstance(schema_id, UUID)):
                return None
            raise _failure(error) from None


def _failure(error: Exception) -> RegistryError:
    status = getattr(error, "http_status_code", None)
    cause = f"HTTP {status}" if status else type(error).__name__
    return RegistryError(f"the Schema Registry failed ({cause}). Check `schema_registry`.")


def _typed(setting: tuple[str, str]) -> tuple[str, str | int]:
    """Settings are text, and this client wants its numbers as numbers."""
    name, value = setting
    numeric = name.endswith(("retries", ".ms", ".sec", "timeout", "capacity")) and value.isdecimal()
    return name, int(value) if numeric else value


class Transcoder:
    def __init__(
        self, format: str, properties: Properties, seen: SeenSchemas | None = None
    ) -> None:
        try:
            self._registry = Registry(format, properties)
            module = import_module(f"stream_ftrl.sources.schemas.{format}_schema")
        except ImportError:
            raise SettingsError(f"{format} needs: pip install 'stream-ftrl[{format}]'") from None
        except (TypeError, ValueError) as error:
            raise SettingsError(f"schema_registry: {error}") from None
        self._format, self._reader = format, module.Reader(self._registry)
        self._entries: dict[bytes, int] = {}  # the first node for each frame
        self._out = np.empty(2 * RECORD_CAPACITY, np.uint8)
        self._seen = seen or SeenSchemas()
        self._unseen: dict[int, Description] = {}  # by first node: those without a valid event yet
        self._last_entries: Ints = np.empty(0, np.int64)
        self._refresh()

    def to_json(self, records: Records) -> tuple[Records, Bytes]:
        """Return the records as JSON, and the parse errors of those that keep their bytes."""
        values, size, done = records.values, records.size, 0
        bodies, entries = np.empty(size, np.int64), np.empty(size, np.int64)
        while (done := _find_frames(values, *self._frames, bodies, entries, done)) < size:
            if not self._learn_frame(values.item(done)):
                entries[done], done = NO_SCHEMA, done + 1
        self._last_entries = entries
        bounds, parse_errors, done = np.zeros(size + 1, np.int64), np.empty(size, np.uint8), 0
        transcode, given = self._reader.transcode, (values, bodies, entries, *self._tools)
        while (done := transcode(*given, self._out, bounds, parse_errors, done)) < size:
            self._out = np.concatenate([self._out, self._out])
        data = np.frombuffer(self._out[: bounds[-1]].tobytes(), np.uint8)
        return records._replace(values=Blobs(data, bounds[:-1], bounds[1:].copy())), parse_errors

    def schema_after(self, events: Events) -> Schema:
        """Return the schema of all valid events so far, given those of the last batch."""
        if self._unseen:
            used = self._last_entries[events.record_rows()[events.parse_errors == 0]]
            for first in [first for first in self._unseen if first in used]:
                self._seen.add(self._unseen.pop(first))
        return self._seen.schema

    def _learn_frame(self, value: bytes) -> bool:
        """False if the record names no schema of our format."""
        end = _GUID_END if value[0] else _ID_END
        schema_id = UUID(bytes=value[1:end]) if value[0] else int.from_bytes(value[1:end])
        schema = self._registry.schema(schema_id)
        if not schema or (schema.schema_type or "AVRO") != self._format.upper():
            return False
        try:
            found = self._reader.entry(schema, value[end:])
        except RegistryError:
            raise
        except Exception as error:  # JSON of any shape, or Protobuf's own parser
            raise RegistryError(
                f"the schema {schema_id} cannot be read as {self._format}: {error!r:.300}"
            ) from None
        if found:
            self._entries[value[: end + found[1]]] = found[0]
            number = None if isinstance(schema_id, UUID) else schema_id
            self._unseen[found[0]] = structs.replace(self._reader.descriptions[found[0]], id=number)
            self._refresh()
        return bool(found)

    def _refresh(self) -> None:
        self._frames = Blobs.of(list(self._entries)), np.fromiter(self._entries.values(), np.int64)
        self._tools = self._reader.table.arrays(), self._reader.scratch()


@kernel
def _find_frames(
    values: Blobs, frames: Blobs, firsts: Ints, bodies: Ints, entries: Ints, done: int
) -> int:
    """Note where each body starts, and its first node. Returns the first row with a new frame."""
    (data, starts, ends), frame = values, 0
    for row in range(done, len(starts)):
        start, size = starts[row], ends[row] - starts[row]
        if not 0 < size <= MAX_RECORD_BYTES:
            entries[row] = UNREAD
        elif byte(data, start) > 1 or size < (_GUID_END if byte(data, start) else _ID_END):
            entries[row] = NO_SCHEMA
        else:
            for _ in range(len(firsts)):  # most often it is that of the row before
                at, length, same = (
                    frames.starts[frame],
                    frames.ends[frame] - frames.starts[frame],
                    0,
                )
                while (
                    same < min(length, size) and byte(data, start + same) == frames.data[at + same]
                ):
                    same += 1
                if same == length:
                    bodies[row], entries[row] = start + length, firsts[frame]
                    break
                frame = (frame + 1) % len(firsts)
            else:
                return row
    return len(starts)
