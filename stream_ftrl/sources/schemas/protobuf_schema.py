"""From a Protobuf schema to the nodes that `protobuf.transcode` walks."""

import base64
import io
import json
import re
from contextlib import suppress
from importlib import import_module
from typing import Any

import numpy as np
from confluent_kafka.schema_registry.serde import SchemaId
from confluent_kafka.serialization import SerializationError
from google.protobuf import descriptor_pb2, descriptor_pool

from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES
from stream_ftrl.sources.schemas import protobuf
from stream_ftrl.sources.schemas.describing import (
    BARE_MESSAGES,
    Description,
    describe_protobuf,
    named_fields,
)
from stream_ftrl.sources.schemas.nodes import MAX_NESTING, Table, new_keys
from stream_ftrl.sources.schemas.protobuf import DELIMITED, FIXED32, FIXED64, GROUP, VARINT
from stream_ftrl.sources.schemas.registry import NoSchemaError, RegisteredSchema

_FIELD = descriptor_pb2.FieldDescriptorProto
_TYPES = {
    _FIELD.TYPE_STRING: (protobuf.STRING, DELIMITED),
    _FIELD.TYPE_BYTES: (protobuf.BYTES, DELIMITED),
    _FIELD.TYPE_MESSAGE: (protobuf.MESSAGE, DELIMITED),
    _FIELD.TYPE_GROUP: (protobuf.MESSAGE, GROUP),
    _FIELD.TYPE_FLOAT: (protobuf.FLOAT, FIXED32),
    _FIELD.TYPE_DOUBLE: (protobuf.FLOAT, FIXED64),
    _FIELD.TYPE_BOOL: (protobuf.BOOL, VARINT),
    _FIELD.TYPE_ENUM: (protobuf.ENUM, VARINT),
    _FIELD.TYPE_INT32: (protobuf.INT32, VARINT),
    _FIELD.TYPE_UINT32: (protobuf.UINT32, VARINT),
    _FIELD.TYPE_SINT32: (protobuf.SINT32, VARINT),
    _FIELD.TYPE_FIXED32: (protobuf.UINT32, FIXED32),
    _FIELD.TYPE_SFIXED32: (protobuf.INT32, FIXED32),
    _FIELD.TYPE_INT64: (protobuf.INT64, VARINT),
    _FIELD.TYPE_UINT64: (protobuf.UINT64, VARINT),
    _FIELD.TYPE_SINT64: (protobuf.SINT64, VARINT),
    _FIELD.TYPE_FIXED64: (protobuf.UINT64, FIXED64),
    _FIELD.TYPE_SFIXED64: (protobuf.INT64, FIXED64),
}
_TIMES = {"Timestamp": protobuf.TIMESTAMP, "Duration": protobuf.DURATION}
_CONFLUENT = "confluent_kafka.schema_registry.confluent"
_BUILT_IN = {
    "google/protobuf": ["google.protobuf"],
    "google/type": ["google.type"],
    "confluent": [_CONFLUENT],
    "confluent/type": [f"{_CONFLUENT}.type", f"{_CONFLUENT}.types"],  # the second in version 2.15
    "confluent/types": [f"{_CONFLUENT}.types"],
}
"""The folders whose files need no reference, and the Python packages that have them."""


class Reader:
    transcode = staticmethod(protobuf.transcode)

    def __init__(self) -> None:
        self.table = Table()
        self._first_nodes: dict[Any, int] = {}  # of the descriptors of messages and enums
        self._pools: dict[int, tuple[Any, Any, Any]] = {}  # by the identity of their schema
        self._lax: set[tuple[Any, str]] = set()  # the files whose strings need not be UTF-8
        self._widest = 0
        self.descriptions: dict[int, Description] = {}  # by the first node

    def scratch(self) -> tuple[Any, ...]:
        cells = np.zeros(MAX_RECORD_BYTES + 2, protobuf.CELL)  # each takes a byte or more to fill
        chains = np.zeros((MAX_NESTING + 1) * (self._widest + 1), protobuf.CHAIN)
        return cells, chains, np.zeros((MAX_NESTING, 3), np.int64), new_keys()

    def entry(self, schema: RegisteredSchema, rest: bytes) -> tuple[int, int] | None:
        """The first node for a record, and how many bytes after the schema's id chose it."""
        if id(schema) not in self._pools:
            pool = descriptor_pool.DescriptorPool()
            self._pools[id(schema)] = schema, pool, self._add_file(pool, "event.proto", schema)
        _, pool, file = self._pools[id(schema)]
        frame, names, types = SchemaId("PROTOBUF"), [file.package], file.message_type
        try:
            size = frame.from_bytes(io.BytesIO(bytes(5) + rest)).tell() - 5
        except (EOFError, SerializationError):
            return None
        for index in frame.message_indexes or ():
            if not 0 <= index < len(types) or types[index].options.map_entry:
                return None
            names, types = [*names, types[index].name], types[index].nested_type
        pending: list[tuple[int, Any]] = []
        message = pool.FindMessageTypeByName(".".join(filter(None, names)))
        entry = self._message(message, pending)
        self.descriptions[entry] = describe_protobuf(message)
        while pending:
            node_index, field = pending.pop()
            self.table.nodes[node_index] |= (
                self._enum(field.enum_type)
                if field.enum_type
                else {"target": self._message(field.message_type, pending)}
            )
        return entry, size

    def _message(self, message: Any, pending: list[tuple[int, Any]]) -> int:
        """Add a message's nodes, and return the first.

        Fields whose types need nodes of their own are left `pending`.
        """
        if message in self._first_nodes:
            return self._first_nodes[message]
        known = message.name if message.full_name == f"google.protobuf.{message.name}" else ""
        entry = message.GetOptions().map_entry
        bare = entry or message.full_name in BARE_MESSAGES
        fields = {} if known == "Any" else named_fields(message)
        if entry:
            fields = dict(sorted(fields.items(), key=lambda named: named[1].number))
        head = self.table.add(
            _TIMES.get(known, protobuf.MESSAGE),
            "" if bare else "{",
            count=len(fields),
            closer=0 if bare else ord("}"),
            flat=not bare and all(map(_is_single, fields.values())),
        )
        self._first_nodes[message] = head
        self._widest = max(self._widest, len(fields))
        for name, field in fields.items():
            kind, wire = _TYPES[field.type]
            key = entry and field.number == 1
            keyed = field.message_type and field.message_type.GetOptions().map_entry
            brackets = "{}" if keyed else "[]"
            if known == "FieldMask":
                kind, brackets = protobuf.PATH, '""'
            elif known == "Value" and field.enum_type:
                kind = protobuf.NULL
            elif kind == protobuf.STRING and (field.file.pool, field.file.name) in self._lax:
                kind = protobuf.BYTES
            oneof = field.containing_oneof
            node_index = self.table.add(
                kind,
                ("" if bare else f"{json.dumps(name)}:") + brackets[0] * field.is_repeated,
                number=field.number,
                wire=wire,
                repeated=field.is_repeated,
                optional=field.has_presence and not entry,
                oneof=oneof.fields[0].index + 1 if oneof else 0,
                quoted=key or known in ("Int64Value", "UInt64Value"),
                closer=ord(brackets[1]),
                after=ord(":" if key else ","),
            )
            if field.message_type or field.enum_type:
                pending.append((node_index, field))
        return head

    def _enum(self, enum: Any) -> dict[str, int]:
        names = {value.number: value.name for value in reversed(enum.values)}  # the first alias
        if enum not in self._first_nodes:
            self._first_nodes[enum] = len(self.table.nodes)
            for number, name in sorted(names.items()):
                self.table.add(protobuf.ENUM, json.dumps(name), number=number)
        return {"target": self._first_nodes[enum], "count": len(names), "closed": enum.is_closed}

    def _add_file(self, pool: Any, name: str, schema: RegisteredSchema) -> Any:
        """Add a schema to the pool, after the files that it imports, and return its descriptor."""
        try:
            serialized = base64.b64decode(schema.text, validate=True)
        except ValueError:
            raise NoSchemaError(
                "the Schema Registry ignores format=serialized, and gives Protobuf schemas as "
                "text. Use one that can serialize them, as Confluent's does"
            ) from None
        file = descriptor_pb2.FileDescriptorProto.FromString(serialized)
        file.name = name
        for path in file.dependency:
            if path not in schema.references:
                _add_built_in(pool, path)
            elif not _has_file(pool, path):  # another file may have imported it too
                self._add_file(pool, path, schema.references[path])
        if file.syntax in ("", "proto2"):
            self._lax.add((pool, name))
        pool.Add(file)
        return file


def _is_single(field: Any) -> bool:
    """It has one value, which no other field displaces and which cannot be dropped as unknown."""
    rivals = field.containing_oneof and len(field.containing_oneof.fields) > 1
    closed = field.enum_type and field.enum_type.is_closed
    return not (field.is_repeated or field.message_type or rivals or closed)


def _has_file(pool: Any, path: str) -> bool:
    try:
        pool.FindFileByName(path)
    except KeyError:
        return False
    return True


def _add_built_in(pool: Any, path: str) -> None:
    """Add a file that the registry has built in, after those that it imports."""
    if _has_file(pool, path):
        return
    file = descriptor_pb2.FileDescriptorProto.FromString(_built_in(path).serialized_pb)
    file.name = path
    for dependency in file.dependency:
        _add_built_in(pool, dependency)
    pool.Add(file)


def _built_in(path: str) -> Any:
    if parts := re.fullmatch(r"(.+)/(\w+)\.proto", path):
        for package in _BUILT_IN.get(parts[1], ()):
            with suppress(ImportError):
                return import_module(f"{package}.{parts[2]}_pb2").DESCRIPTOR
    raise NoSchemaError(f"it imports {path!r}. Register that among the schema's references")
