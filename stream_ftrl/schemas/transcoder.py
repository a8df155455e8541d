"""Finds each record's schema by its *frame*, and has a kernel turn the record into JSON.

Confluent's frame is 0 and a 4-byte id, or 1 and a GUID. For Protobuf, a message's place follows.
"""

from importlib import import_module
from uuid import UUID

import numpy as np

from stream_ftrl.batches import Blobs, Bytes, Ints, Records
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.faults import MAX_RECORD_BYTES
from stream_ftrl.kafka.client import Properties
from stream_ftrl.kernels import byte, kernel
from stream_ftrl.schemas.registry import Registry, RegistryError
from stream_ftrl.schemas.table import NO_SCHEMA, ROOM, UNREAD

_ID_END, _GUID_END = 5, 17


class Transcoder:
    def __init__(self, format: str, properties: Properties) -> None:
        try:
            self._registry = Registry(format, properties)
            module = import_module(f"stream_ftrl.schemas.{format}_schema")
        except ImportError:
            raise SettingsError(f"{format} needs: pip install 'stream-ftrl[{format}]'") from None
        except (TypeError, ValueError) as error:
            raise SettingsError(f"schema_registry: {error}") from None
        self._format, self._reader = format, module.Reader(self._registry)
        self._entries: dict[bytes, int] = {}  # the first node for each frame
        self._out = np.empty(2 * ROOM, np.uint8)
        self._refresh()

    def to_json(self, records: Records) -> tuple[Records, Bytes]:
        """The records with JSON values, and the faults of those that keep their bytes instead."""
        values, size, done = records.values, records.size, 0
        bodies, entries = np.empty(size, np.int64), np.empty(size, np.int64)
        while (done := _find_frames(values, *self._frames, bodies, entries, done)) < size:
            if not self._learn_frame(values.item(done)):
                entries[done], done = NO_SCHEMA, done + 1
        bounds, faults, done = np.zeros(size + 1, np.int64), np.empty(size, np.uint8), 0
        transcode, given = self._reader.transcode, (values, bodies, entries, *self._tools)
        while (done := transcode(*given, self._out, bounds, faults, done)) < size:
            self._out = np.concatenate([self._out, self._out])
        data = np.frombuffer(self._out[: bounds[-1]].tobytes(), np.uint8)
        return records._replace(values=Blobs(data, bounds[:-1], bounds[1:].copy())), faults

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
            self._refresh()
        return bool(found)

    def _refresh(self) -> None:
        self._frames = Blobs.of(list(self._entries)), np.fromiter(self._entries.values(), np.int64)
        self._tools = self._reader.table.arrays(), self._reader.room()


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
