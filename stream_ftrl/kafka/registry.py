"""Avro and Protobuf in Confluent's wire format, turned into JSON.

The rest of the pipeline sees only JSON, so every format gives the same feature keys.
"""

import base64
import io
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec
import numpy as np

from stream_ftrl.batches import Blobs, Bools, Records
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.faults import MAX_RECORD_BYTES
from stream_ftrl.kafka.client import Properties

_SCHEMA_ID = slice(1, 5)
_NOT_FOUND = 404


class Transcoder:
    def __init__(self, format: str, properties: Properties) -> None:
        try:
            from confluent_kafka.schema_registry import SchemaRegistryClient

            self._registry = SchemaRegistryClient.new_client(dict(map(_typed, properties.items())))
            self._read = _avro(self._registry) if format == "avro" else _protobuf(self._registry)
        except ImportError:
            raise SettingsError(f"{format} needs: pip install 'stream-ftrl[{format}]'") from None
        except (TypeError, ValueError) as error:
            raise SettingsError(f"schema_registry: {error}") from None
        self._format = "serialized" if format == "protobuf" else None
        self._known: dict[bytes, bool] = {}

    def to_json(self, records: Records) -> tuple[Records, Bools]:
        """The records with JSON values, and which could not be read. Those keep their bytes."""
        values = list(map(records.values.item, range(records.size)))
        failed = np.zeros(records.size, np.bool_)
        for row, value in enumerate(values):
            if 0 < len(value) <= MAX_RECORD_BYTES:  # the decoder names the fault of the others
                failed[row] = True
                if value[0] == 0 and len(value) >= 5 and self._has_schema(value[_SCHEMA_ID]):
                    try:
                        values[row], failed[row] = msgspec.json.encode(self._read(value)), False
                    except Exception as error:  # the parsers raise all kinds on broken bytes
                        _raise_if_from_registry(error)
        return records._replace(values=Blobs.of(values)), failed

    def _has_schema(self, schema_id: bytes) -> bool:
        """A registry that fails is no fault of the record, and must not make it malformed."""
        if schema_id not in self._known:
            try:
                self._registry.get_schema(int.from_bytes(schema_id), fmt=self._format)
                self._known[schema_id] = True
            except Exception as error:
                _raise_if_from_registry(error)
                self._known[schema_id] = False
        return self._known[schema_id]


def _typed(setting: tuple[str, str]) -> tuple[str, str | int]:
    """Settings are text, and this client wants its numbers as numbers."""
    name, value = setting
    numeric = name.endswith(("retries", ".ms", ".sec", "timeout", "capacity")) and value.isdecimal()
    return name, int(value) if numeric else value


def _raise_if_from_registry(error: Exception) -> None:
    status = getattr(error, "http_status_code", None)
    if status not in (None, _NOT_FOUND) or type(error).__module__.startswith("http"):
        cause = f"HTTP {status}" if status else type(error).__name__
        raise StreamFtrlError(f"the Schema Registry failed ({cause}). Check `schema_registry`.")


def _avro(registry: Any) -> Callable[[bytes], Any]:
    from confluent_kafka.schema_registry.avro import AvroDeserializer

    reader: Callable[[bytes], Any] = AvroDeserializer(registry)
    return reader


def _protobuf(registry: Any) -> Callable[[bytes], Any]:
    """Confluent's deserializer needs a generated class. This makes one from the schema."""
    from confluent_kafka.schema_registry.serde import SchemaId
    from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

    def add_file(pool: Any, name: str, schema: Any) -> Any:
        file = descriptor_pb2.FileDescriptorProto.FromString(base64.b64decode(schema.schema_str))
        file.name, references = name, {each.name: each for each in schema.references or ()}
        for path in file.dependency:
            if path.startswith(("google/", "confluent/")):
                add_built_in(pool, path)
            else:
                subject, version = references[path].subject, references[path].version
                add_file(
                    pool, path, registry.get_version(subject, version, True, "serialized").schema
                )
        pool.Add(file)
        return file

    def add_built_in(pool: Any, path: str) -> None:
        file = descriptor_pool.Default().FindFileByName(path)
        for dependency in file.dependencies:
            add_built_in(pool, dependency.name)
        pool.AddSerializedFile(file.serialized_pb)

    @cache
    def message_class(schema_id: int, indexes: tuple[int, ...]) -> Any:
        pool = descriptor_pool.DescriptorPool()
        file = add_file(pool, "event.proto", registry.get_schema(schema_id, fmt="serialized"))
        names, types = [file.package], file.message_type
        for index in indexes:
            names, types = [*names, types[index].name], types[index].nested_type
        return message_factory.GetMessageClass(
            pool.FindMessageTypeByName(".".join(filter(None, names)))
        )

    def read(value: bytes) -> Any:
        header = SchemaId("PROTOBUF")
        body = header.from_bytes(io.BytesIO(value)).read()
        message = message_class(header.id, tuple(header.message_indexes or ())).FromString(body)
        return json_format.MessageToDict(
            message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )

    import confluent_kafka.schema_registry.protobuf  # noqa: F401 - registers the well-known types

    return read
