"""Generated schemas and records, and what fastavro and protobuf read in them."""

import base64
import io
import json
import math
import struct
import uuid
from decimal import Decimal

import fastavro
import msgspec
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory

FIELD = descriptor_pb2.FieldDescriptorProto
TEXTS = ["", "a", "news", 'q"\\,', "\0\n\x1f\x7f", "Köln €😀", "x" * 64, "y" * 70 + "é"]


def parsed(text):
    """Numbers are exact, since all their digits go into a key."""
    return json.loads(text, parse_float=Decimal, object_pairs_hook=_each_name_once)


def _each_name_once(pairs):
    assert len(dict(pairs)) == len(pairs), pairs
    return dict(pairs)


def as_json(value):
    return parsed(msgspec.json.Encoder(decimal_format="number").encode(value))


def spelt(value):
    """Bytes are their text, or else base64."""
    if not isinstance(value, bytes):
        return value
    try:
        return value.decode()
    except UnicodeDecodeError:
        return base64.b64encode(value).decode()


def some_bytes(rng):
    return rng.choice([rng.randbytes(rng.randrange(20)), rng.choice(TEXTS).encode()])


def integer(rng, bits, signed=True):
    edges = [0, 2**bits - 1, 2 ** (bits - 1)]
    value = rng.choice(
        [rng.choice(edges), rng.getrandbits(bits), rng.getrandbits(rng.randrange(bits))]
    )
    return value - 2**bits * (signed and value >= 2 ** (bits - 1))


def real(rng, code):
    random = struct.unpack(code, rng.randbytes(struct.calcsize(code)))[0]
    return rng.choice(
        [random, round(rng.random() * 100, 2), rng.choice([0.0, math.nan, -math.inf])]
    )


def shortest_float(value):
    return float(str(np.float32(value)))


class Avro:
    """fastavro writes and reads the stored types. Its logical readers are applied afterwards."""

    LOGICAL = (
        ("int", "date", 23),
        ("int", "time-millis", 27),
        ("long", "time-micros", 37),
        ("long", "timestamp-millis", 49),
        ("long", "timestamp-micros", 59),
        ("long", "local-timestamp-millis", 49),
        ("long", "local-timestamp-micros", 59),
    )

    def __init__(self, rng):
        self.rng, self.named = rng, {}
        self.schema = self._record(0)
        text = json.dumps(self.schema)
        self.answer, self.message_indexes = (
            {"schema": text.replace('"means"', '"logicalType"')},
            b"",
        )
        self.stored = fastavro.parse_schema(json.loads(text))

    def _name(self, **schema):
        schema["name"] = f"T{len(self.named)}"
        return self.named.setdefault(schema["name"], schema)

    def _record(self, depth):
        record = self._name(type="record", namespace="ads")
        names = [f"f{n}" + "_" * self.rng.choice([0, 40]) for n in range(self.rng.randrange(9))]
        record["fields"] = [{"name": name, "type": self._type(depth + 1)} for name in names]
        return record

    def _type(self, depth):
        rng = self.rng
        kind, means, bits = rng.choice(self.LOGICAL)
        decimal = {"means": "decimal", "precision": 999, "scale": rng.randrange(5)}
        makers = [
            lambda: rng.choice(["null", "boolean", "int", "long", "bytes"]),
            lambda: rng.choice(["string", "float", "double"]),
            lambda: {"type": kind, "means": means, "bits": bits},
            lambda: rng.choice([{"type": "string", "means": "uuid"}, {"type": "bytes", **decimal}]),
            lambda: self._name(type="fixed", size=12, **rng.choice([{}, {"means": "duration"}])),
            lambda: self._name(type="enum", symbols=["A", "B", "C"]),
            lambda: {"type": "array", "items": self._type(depth + 1)},
            lambda: {"type": "map", "values": self._type(depth + 1)},
            lambda: ["null", "string", rng.choice(list(self.named))],
            lambda: self._record(depth),
        ]
        return rng.choice(makers if depth < 4 else makers[:6])()

    def _value(self, schema, depth):
        """For fastavro's writer, and as it is expected in JSON."""
        rng = self.rng
        if isinstance(schema, list):
            branch = rng.choice(schema if depth < 5 else schema[:2])
            value, expected = self._value(self.named.get(branch, branch), depth)
            return (f"ads.{branch}" if branch in self.named else branch, value), expected
        schema = schema if isinstance(schema, dict) else {"type": schema}
        kind, keys = schema["type"], rng.sample(TEXTS, rng.randrange(3))
        if kind in ("record", "map", "array"):
            inner = schema.get("items") or schema.get("values")
            fields = schema.get("fields", [{"name": key, "type": inner} for key in keys])
            pairs = {each["name"]: self._value(each["type"], depth + 1) for each in fields}
            both = [{name: pair[side] for name, pair in pairs.items()} for side in (0, 1)]
            return [list(each.values()) for each in both] if kind == "array" else both
        guid = uuid.UUID(int=rng.getrandbits(128))
        value = {
            "null": None,
            "boolean": rng.random() < 0.5,
            "int": integer(rng, schema.get("bits", 32), "time-" not in schema.get("means", "")),
            "long": integer(rng, schema.get("bits", 64), "time-" not in schema.get("means", "")),
            "float": real(rng, "f"),
            "double": real(rng, "d"),
            "string": rng.choice([*TEXTS, guid.urn, guid.hex.upper(), f"{{{guid}}}"]),
            "bytes": some_bytes(rng),
            "fixed": struct.pack("<III", *(integer(rng, 32, False) for _ in range(3))),
            "enum": rng.choice("ABC"),
        }[kind]
        if read := fastavro.read.LOGICAL_READERS.get(f"{kind}-{schema.get('means')}"):
            try:
                return value, read(value, schema, None)
            except (ArithmeticError, ValueError):
                return value, spelt(value)
        return value, shortest_float(value) if kind == "float" else spelt(value)

    def record(self):
        value, expected = self._value(self.schema, 0)
        fastavro.schemaless_writer(body := io.BytesIO(), self.stored, value)
        return body.getvalue(), as_json(expected)

    def accepts(self, body):
        try:
            fastavro.schemaless_reader(
                io.BytesIO(body), self.stored, handle_unicode_errors="replace"
            )
        except Exception:
            return False
        return True


class Protobuf:
    KNOWN = (
        ("timestamp", "Timestamp"),
        ("duration", "Duration"),
        ("struct", "Struct"),
        ("empty", "Empty"),
        ("field_mask", "FieldMask"),
        *(("wrappers", f"{name}Value") for name in ("Int64", "UInt32", "Bool", "String", "Float")),
        ("wrappers", "BytesValue"),
    )
    SCALARS = tuple(set(range(1, 19)) - {FIELD.TYPE_GROUP, FIELD.TYPE_MESSAGE, FIELD.TYPE_ENUM})
    KEYS = (FIELD.TYPE_STRING, FIELD.TYPE_BOOL, FIELD.TYPE_SINT32, FIELD.TYPE_UINT64)

    def __init__(self, rng):
        self.rng, pool = rng, descriptor_pool.DescriptorPool()
        file = descriptor_pb2.FileDescriptorProto(name="e.proto", package="ads")
        file.syntax = rng.choice(["proto2", "proto3"])
        for name in dict(self.KNOWN):
            module = __import__(f"google.protobuf.{name}_pb2", fromlist=["DESCRIPTOR"])
            file.dependency.append(pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb).name)
        values = [{"name": f"V{abs(number)}", "number": number} for number in (0, 1, 7, -2)]
        file.enum_type.add(name="Kind", value=values)
        for index in range(3):
            message = file.message_type.add(name=f"M{index}")
            numbers = rng.sample([*range(1, 20), 2**29 - 1], rng.randrange(2, 12))
            flat = rng.random() < 0.3
            for position, number in enumerate(sorted(numbers) if flat else numbers):
                if flat:
                    message.field.add(
                        name=f"f{number}", number=number, type=rng.choice(self.SCALARS)
                    )
                else:
                    self._field(message, number, position < 2, file.syntax)
        self.answer = {"schema": base64.b64encode(file.SerializeToString()).decode()}
        self.answer["schemaType"], index = "PROTOBUF", rng.randrange(3)
        self.message_indexes = bytes([2, 2 * index]) if index else b"\0"
        pool.Add(file)
        self.kind = message_factory.GetMessageClass(pool.FindMessageTypeByName(f"ads.M{index}"))

    def _field(self, message, number, in_oneof, syntax):
        rng, own = self.rng, f".ads.M{self.rng.randrange(3)}"
        kinds = [{"type": rng.choice(self.SCALARS)}] * 3 + [{"type_name": own}]
        kinds += [{"type_name": f".google.protobuf.{rng.choice(self.KNOWN)[1]}"}]
        kind, name = rng.choice([*kinds, {"type_name": ".ads.Kind"}]), f"f{number}"
        if in_oneof:
            if not message.oneof_decl:
                message.oneof_decl.add(name="choice")
            kind = kind | {"oneof_index": 0}
        elif rng.random() < 0.2:
            entry = message.nested_type.add(name=f"F{number}LogEntry", options={"map_entry": True})
            entry.field.add(name="key", number=1, type=rng.choice(self.KEYS))
            entry.field.add(name="value", number=2, **kind)
            kind = {"type_name": f".ads.{message.name}.{entry.name}", "label": FIELD.LABEL_REPEATED}
        else:
            if syntax == "proto2" and rng.random() < 0.1:
                group = message.nested_type.add(name=f"F{number}")
                group.field.add(name="inner", number=1, type_name=own)
                kind = {"type": FIELD.TYPE_GROUP, "type_name": f".ads.{message.name}.{group.name}"}
            kind = kind | {"label": rng.choice([FIELD.LABEL_OPTIONAL, FIELD.LABEL_REPEATED])}
        message.field.add(name=name, number=number, **kind)

    def _scalar(self, field):
        rng, name = self.rng, FIELD.Type.Name(field.type).removeprefix("TYPE_")
        if name[-1].isdigit():
            return integer(rng, int(name[-2:]), name[0] in "IS")
        return {
            "STRING": rng.choice(TEXTS),
            "BYTES": some_bytes(rng),
            "FLOAT": real(rng, "f"),
            "DOUBLE": real(rng, "d"),
            "BOOL": rng.random() < 0.5,
            "ENUM": rng.choice(
                [0, 1, 7, -2, 0 if name != "ENUM" or field.enum_type.is_closed else 5]
            ),
        }[name]

    def _fill(self, message, depth):
        rng, name = self.rng, message.DESCRIPTOR.name
        message.SetInParent()
        if name in ("Timestamp", "Duration"):
            nanos = rng.choice([0, 5 * 10**8, 1000, 7, -7, 10**9])
            message.seconds, message.nanos = integer(rng, 40), nanos
        elif name == "Struct":
            message.update({f"k{rng.random()}": [None, 0.1, "é", {"b": True, "c": {}}, []]})
        elif name == "FieldMask":
            message.paths.extend(rng.sample(["a_b.c", "d"], rng.randrange(3)))
        elif depth < 4:
            for field in message.DESCRIPTOR.fields:
                for _ in range(rng.randrange(3)):
                    self._add(message, field, depth + 1)
        return message

    def _add(self, message, field, depth):
        held = getattr(message, field.name)
        if is_map(field):
            key, value = field.message_type.fields
            if value.message_type:
                self._fill(held[self._scalar(key)], depth)
            else:
                held[self._scalar(key)] = self._scalar(value)
        elif field.message_type:
            self._fill(held.add() if field.is_repeated else held, depth)
        elif field.is_repeated:
            held.append(self._scalar(field))
        else:
            setattr(message, field.name, self._scalar(field))

    def record(self):
        """Two messages in a row are one, in which fields come again."""
        parts = [self._fill(self.kind(), 0) for _ in range(self.rng.choice([1, 2]))]
        body = b"".join(part.SerializeToString() for part in parts)
        body += self.rng.choice([b"", b"\xa2\x06\x01?"])  # a field that the schema lacks
        return body, as_json(plain(self.kind.FromString(body)))

    def accepts(self, body):
        try:
            self.kind.FromString(body)
        except Exception:
            return False
        return True


def is_map(field):
    return field.message_type and field.message_type.GetOptions().map_entry


def plain(message):
    """As Protobuf's JSON, but with 64-bit numbers unquoted, and null for what has no JSON form."""
    if message.DESCRIPTOR.name == "FloatValue":
        return shortest_float(message.value)
    if message.DESCRIPTOR.name == "BytesValue":
        return spelt(message.value)
    if message.DESCRIPTOR.full_name.startswith("google.protobuf."):
        try:
            return json_format.MessageToDict(message)
        except (json_format.Error, ValueError):
            return None

    def one(field, value):
        if field.enum_type and value in field.enum_type.values_by_number:
            return field.enum_type.values_by_number[value].name
        if field.type == FIELD.TYPE_FLOAT:
            return shortest_float(value)
        return plain(value) if field.message_type else spelt(value)

    def whole(field, value):
        if is_map(field):
            names = {key: key if isinstance(key, str) else json.dumps(key) for key in value}
            return {names[key]: one(field.message_type.fields[1], value[key]) for key in value}
        return [one(field, item) for item in value] if field.is_repeated else one(field, value)

    return {
        field.name: whole(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }
