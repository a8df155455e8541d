"""Avro and Protobuf in Confluent's wire format, turned into JSON.

The rest of the pipeline sees only JSON, so every format gives the same feature keys.
"""

import base64
import io
import time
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
_NO_SUCH_SCHEMA = 40403
_TIMEOUT_SECONDS = 10
_LAG_SECONDS = 3.0  # for which a replica may lack a schema that a producer already uses
_UNKNOWN_SECONDS = 60.0  # for which an unknown schema is not asked for again


class RegistryError(StreamFtrlError):
    """No fault of the record, so it must not be counted as malformed."""


class Transcoder:
    def __init__(self, format: str, properties: Properties) -> None:
        try:
            from confluent_kafka.schema_registry import SchemaRegistryClient

            typed = {"timeout": _TIMEOUT_SECONDS, **dict(map(_typed, properties.items()))}
            self._registry = _Registry(SchemaRegistryClient.new_client(typed))
            self._read = _avro(self._registry) if format == "avro" else _protobuf(self._registry)
        except ImportError:
            raise SettingsError(f"{format} needs: pip install 'stream-ftrl[{format}]'") from None
        except (TypeError, ValueError) as error:
            raise SettingsError(f"schema_registry: {error}") from None
        self._format = "serialized" if format == "protobuf" else None
        self._known: set[bytes] = set()
        self._unknown: set[bytes] = set()
        self._unknown_since = 0.0

    def to_json(self, records: Records) -> tuple[Records, Bools]:
        """The records with JSON values, and which could not be read. Those keep their bytes."""
        values = list(map(records.values.item, range(records.size)))
        failed = np.zeros(records.size, np.bool_)
        if time.monotonic() - self._unknown_since > _UNKNOWN_SECONDS:
            self._unknown.clear()
        for row, value in enumerate(values):
            if 0 < len(value) <= MAX_RECORD_BYTES:  # the decoder names the fault of the others
                failed[row] = True
                if value[0] == 0 and len(value) >= 5 and self._has_schema(value[_SCHEMA_ID]):
                    try:
                        values[row], failed[row] = msgspec.json.encode(self._read(value)), False
                    except RegistryError:
                        raise
                    except Exception:  # the parsers raise all kinds on broken bytes
                        continue
        return records._replace(values=Blobs.of(values)), failed

    def _has_schema(self, schema_id: bytes) -> bool:
        if schema_id in self._known or schema_id in self._unknown:
            return schema_id in self._known
        # Garbage has countless ids, and must not make each of them wait.
        deadline = time.monotonic() + (_LAG_SECONDS if len(self._unknown) < 3 else 0)
        while not self._registry.has(int.from_bytes(schema_id), self._format):
            if time.monotonic() >= deadline:
                self._unknown_since = self._unknown_since if self._unknown else time.monotonic()
                self._unknown.add(schema_id)
                return False
            time.sleep(_LAG_SECONDS / 6)
        self._known.add(schema_id)
        return True


class _Registry:
    """Confluent's client, whose every failure is told apart from those of the parsers."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def has(self, schema_id: int, format: str | None) -> bool:
        try:
            return bool(self._client.get_schema(schema_id, fmt=format).schema_str[0])
        except Exception as error:
            if getattr(error, "error_code", None) == _NO_SUCH_SCHEMA:
                return False
            raise _failure(error) from None

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._client, name)

        def call(*arguments: Any, **options: Any) -> Any:
            try:
                return method(*arguments, **options)
            except Exception as error:
                raise _failure(error) from None

        return call


def _failure(error: Exception) -> RegistryError:
    status = getattr(error, "http_status_code", None)
    cause = f"HTTP {status}" if status else type(error).__name__
    return RegistryError(f"the Schema Registry failed ({cause}). Check `schema_registry`.")


def _typed(setting: tuple[str, str]) -> tuple[str, str | int]:
    """Settings are text, and this client wants its numbers as numbers."""
    name, value = setting
    numeric = name.endswith(("retries", ".ms", ".sec", "timeout", "capacity")) and value.isdecimal()
    return name, int(value) if numeric else value


def _avro(registry: Any) -> Callable[[bytes], Any]:
    from confluent_kafka.schema_registry.avro import AvroDeserializer

    reader: Callable[[bytes], Any] = AvroDeserializer(registry)
    return reader


def _protobuf(registry: Any) -> Callable[[bytes], Any]:
    """Confluent's deserializer needs a generated class. This makes one from the schema."""
    from confluent_kafka.schema_registry.serde import SchemaId
    from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

    def add_file(pool: Any, name: str, schema: Any) -> Any:
        if schema.schema_type != "PROTOBUF":
            raise ValueError("the record names a schema of another format")
        try:
            serialized = base64.b64decode(schema.schema_str, validate=True)
        except ValueError:
            raise RegistryError(
                "the Schema Registry ignores format=serialized, and gives Protobuf schemas as "
                "text. Use one that can serialize them, as Confluent's does."
            ) from None
        file = descriptor_pb2.FileDescriptorProto.FromString(serialized)
        file.name, references = name, {each.name: each for each in schema.references or ()}
        for path in file.dependency:
            if each := references.get(path):
                found = registry.get_version(each.subject, each.version, True, "serialized")
                add_file(pool, path, found.schema)
            else:
                add_built_in(pool, path)
        pool.Add(file)
        return file

    def add_built_in(pool: Any, path: str) -> None:
        try:
            file = descriptor_pool.Default().FindFileByName(path)
        except KeyError:
            raise RegistryError(
                f"a Protobuf schema imports {path!r}. Register it among the schema's references."
            ) from None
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
