"""Protobuf values as plain data."""

import base64
import io
from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import confluent_kafka.schema_registry.protobuf  # noqa: F401 - registers the well-known types
import numpy as np
from confluent_kafka.schema_registry.serde import SchemaId
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

from stream_ftrl.kafka.registry import RegistryError

_Converter: TypeAlias = Callable[[Any], Any] | None
"""None for a value that is plain as it is."""


def reader(registry: Any) -> Callable[[bytes], Any]:
    """Confluent's deserializer needs a generated class. This makes one from the schema."""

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

    last_header, parse = b"none", None

    def read(value: bytes) -> Any:
        nonlocal last_header, parse
        if not (parse and value.startswith(last_header)):
            header = SchemaId("PROTOBUF")
            size = header.from_bytes(io.BytesIO(value)).tell()
            kind = message_class(header.id, tuple(header.message_indexes or ()))
            last_header, parse = value[:size], kind.FromString
        return _plain(parse(value[len(last_header) :]))

    return read


def _plain(message: Any) -> Any:
    """As Protobuf's own JSON, but that NaN is absent, and so is what cannot be spelt."""
    if message.DESCRIPTOR.full_name.startswith("google.protobuf."):
        try:
            value = json_format.MessageToDict(message, preserving_proto_field_name=True)
        except (json_format.Error, TypeError, ValueError):  # an Any, or a time out of range
            return None
        floating = message.DESCRIPTOR.name in ("DoubleValue", "FloatValue")
        return None if floating and isinstance(value, str) else value
    return {
        name: convert(getattr(message, name)) if convert else getattr(message, name)
        for name, optional, convert in _fields(message.DESCRIPTOR)
        if not optional or message.HasField(name)
    }


@cache
def _fields(descriptor: Any) -> list[tuple[str, bool, _Converter]]:
    return [(field.name, field.has_presence, _converter(field)) for field in descriptor.fields]


def _converter(field: Any) -> _Converter:
    if field.message_type and field.message_type.GetOptions().map_entry:
        value = _converter(field.message_type.fields_by_name["value"]) or (lambda same: same)
        return lambda entries: {_map_key(key): value(entries[key]) for key in entries}
    one = _element_converter(field)
    if field.is_repeated:
        return (lambda items: list(map(one, items))) if one else list
    return one


def _element_converter(field: Any) -> _Converter:
    if field.message_type:
        return _plain
    if field.enum_type:
        names = {value.number: value.name for value in reversed(field.enum_type.values)}
        return lambda number: names.get(number, number)
    if field.type == field.TYPE_FLOAT:
        return lambda number: float(str(np.float32(number)))
    return None


def _map_key(key: object) -> str:
    return str(key).lower() if isinstance(key, bool) else str(key)
