"""Finds each record's schema by its *frame*, and has a kernel turn the record into JSON.

Confluent's frame is 0 and a 4-byte id, or 1 and a GUID. For Protobuf, a message's index follows.
An id belongs to a context of the registry, so the same frame may mean another schema in each topic.
"""

from collections import Counter
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple
from uuid import UUID

import numpy as np
from msgspec import structs

from stream_ftrl.batches import Blobs, Bytes, Events, Ints, Records
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.framing import foreign_framing
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES, ParseError
from stream_ftrl.events.schema import Schema
from stream_ftrl.kernels import byte, inline, kernel
from stream_ftrl.sources.kafka.client import Properties
from stream_ftrl.sources.schemas.describing import Description, SeenSchemas
from stream_ftrl.sources.schemas.nodes import BATCH_BYTES, NO_SCHEMA, RECORD_CAPACITY, UNREAD
from stream_ftrl.sources.schemas.registry import NoSchemaError, Registry, SchemaId

_ID_END = 5  # where a frame's id ends
_GUID_END = 17
_IDS = range(1, 2**31)  # that a registry can give out


class _Frames(NamedTuple):
    """The frames whose schemas are known."""

    prefixes: Blobs
    topics: Ints
    """The number of the topic in which each was met."""
    entries: Ints
    """The first node for each."""


class Transcoder:
    """Turns batches of one format into JSON."""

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
        self.causes: Counter[str] = Counter()
        """Why records of the last batch were undecodable, and how many for each cause."""
        self._format = format
        self._reader = module.Reader()
        self._topics: list[str] = []
        self._entries: dict[tuple[int, bytes], int] = {}  # the first node, by topic and frame
        self._unreadable: dict[tuple[int, SchemaId], str] = {}  # the cause, by topic and id
        self._out = np.empty(BATCH_BYTES + RECORD_CAPACITY, np.uint8)
        self._seen = seen or SeenSchemas()
        self._unseen: dict[int, Description] = {}  # by first node: those without a valid event yet
        self._last_entries: Ints = np.empty(0, np.int64)
        self._refresh()

    def to_json(
        self, records: Records, topics: Sequence[str] = (), most_bytes: int | None = None
    ) -> tuple[Records, Bytes]:
        """Return the first records as JSON, and the parse errors of those that keep their bytes.

        It stops at `most_bytes` of JSON, or else `BATCH_BYTES`. The caller gives the rest again.
        `topics` has the topic of each partition, if that is known. After a `RegistryAwayError`, the
        same batch can be given again.
        """
        values = records.values
        bodies, entries, causes = self._match_frames(values, self._topic_numbers(records, topics))
        self._last_entries = entries
        bounds = np.zeros(records.size + 1, np.int64)
        parse_errors = np.empty(records.size, np.uint8)
        given = values, bodies, entries, *self._tools
        out = self._out[: (most_bytes or BATCH_BYTES) + RECORD_CAPACITY]
        done = self._reader.transcode(*given, out, bounds, parse_errors)
        parse_errors = parse_errors[:done]
        undecodable = np.flatnonzero(parse_errors == ParseError.UNDECODABLE.value).tolist()
        self.causes = Counter(causes.get(row, ParseError.UNDECODABLE.cause) for row in undecodable)
        data = np.frombuffer(self._out[: bounds[done]].tobytes(), np.uint8)
        texts = Blobs(data, bounds[:done], bounds[1 : done + 1].copy())
        return records.take(slice(done))._replace(values=texts), parse_errors

    def schema_after(self, events: Events) -> Schema:
        """Return the schema of all valid events so far, given those of the last batch."""
        if self._unseen:
            used = self._last_entries[events.record_rows()[events.parse_errors == 0]]
            for first in [first for first in self._unseen if first in used]:
                self._seen.add(self._unseen.pop(first))
        return self._seen.schema

    def _topic_numbers(self, records: Records, topics: Sequence[str]) -> Ints:
        """Return the place of each record's topic in `_topics`, where "" is an unknown one."""
        names = list(dict.fromkeys(topics)) or [""]
        self._topics += [name for name in names if name not in self._topics]
        if len(names) == 1:
            return np.full(records.size, self._topics.index(names[0]))
        return np.array([self._topics.index(name) for name in topics])[records.partitions]

    def _match_frames(self, values: Blobs, topics: Ints) -> tuple[Ints, Ints, dict[int, str]]:
        """Return where each body starts, its first node, and by row why one has none."""
        bodies = np.empty(values.size, np.int64)
        entries = np.full(values.size, NO_SCHEMA)
        causes = {}
        _find_frames(values, topics, self._frames, bodies, entries)
        for row in np.flatnonzero(entries == NO_SCHEMA).tolist():
            if entries[row] != NO_SCHEMA:  # its frame has just been learnt
                continue
            try:
                self._learn_frame(values.item(row), int(topics[row]))
            except NoSchemaError as error:
                causes[row] = str(error)
            else:
                _find_frames(values, topics, self._frames, bodies, entries)
        return bodies, entries, {row: causes[row] for row in causes if entries[row] == NO_SCHEMA}

    def _learn_frame(self, value: bytes, topic: int) -> None:
        """Add the record's frame to the known ones, or raise `NoSchemaError`."""
        schema_id, end = _schema_id(value)
        if cause := self._unreadable.get((topic, schema_id)):
            raise NoSchemaError(cause)
        name = self._topics[topic]
        schema = self._registry.schema(schema_id, f"{name}-value" if name else None)
        if schema.format != self._format:
            raise NoSchemaError(f"the schema {schema_id} is {schema.format}, not {self._format}")
        try:
            found = self._reader.entry(schema, value[end:])
        except Exception as error:  # JSON of any shape, or Protobuf's own parser
            detail = str(error) if isinstance(error, NoSchemaError) else f"{error!r:.300}"
            cause = f"the schema {schema_id} cannot be read as {self._format}: {detail}"
            self._unreadable[topic, schema_id] = cause
            raise NoSchemaError(cause) from None
        if not found:
            raise NoSchemaError(f"the record names no message of the schema {schema_id}")
        entry, index_size = found
        self._entries[topic, value[: end + index_size]] = entry
        number = None if isinstance(schema_id, UUID) else schema_id
        self._unseen[entry] = structs.replace(self._reader.descriptions[entry], id=number)
        self._refresh()

    def _refresh(self) -> None:
        """Make the arrays that the kernels read."""
        self._frames = _Frames(
            prefixes=Blobs.of([prefix for _, prefix in self._entries]),
            topics=np.array([topic for topic, _ in self._entries], np.int64),
            entries=np.fromiter(self._entries.values(), np.int64),
        )
        self._tools = self._reader.table.arrays(), self._reader.scratch()


def _schema_id(value: bytes) -> tuple[SchemaId, int]:
    """Return the id or GUID in a record's frame and where it ends, or raise `NoSchemaError`."""
    if value[0] == 0 and len(value) >= _ID_END:
        schema_id = int.from_bytes(value[1:_ID_END])
        if schema_id in _IDS:
            return schema_id, _ID_END
    elif value[0] == 1 and len(value) >= _GUID_END:
        return UUID(bytes=value[1:_GUID_END]), _GUID_END
    raise NoSchemaError(foreign_framing(value) or "the record lacks Confluent's framing")


@kernel
def _find_frames(values: Blobs, topics: Ints, frames: _Frames, bodies: Ints, entries: Ints) -> None:
    """Give each row that has NO_SCHEMA and a known frame its first node, and its body's start."""
    frame = 0
    for row in range(len(entries)):
        if entries[row] != NO_SCHEMA:
            continue
        start = values.starts[row]
        size = values.ends[row] - start
        if not 0 < size <= MAX_RECORD_BYTES:
            entries[row] = UNREAD
            continue
        for _ in range(len(frames.entries)):  # most often it is that of the row before
            at = frames.prefixes.starts[frame]
            length = frames.prefixes.ends[frame] - at
            fits = frames.topics[frame] == topics[row] and length <= size
            if fits and _same(values.data, start, frames.prefixes.data, at, length):
                bodies[row] = start + length
                entries[row] = frames.entries[frame]
                break
            frame = (frame + 1) % len(frames.entries)


@inline
def _same(data: Bytes, at: int, other: Bytes, other_at: int, length: int) -> bool:
    same = 0
    while same < length and byte(data, at + same) == byte(other, other_at + same):
        same += 1
    return same == length
