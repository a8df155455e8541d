"""Simulated impressions of three rich schemas, as records and in each library's own form.

All three have `features`, and in it the fields that `test_forms.py` lists.
"""

import base64
import io
import json
import math
import struct
import uuid
from typing import Any, NamedTuple

import fastavro
import msgspec
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    json_format,
    message_factory,
    struct_pb2,
    timestamp_pb2,
    wrappers_pb2,
)

from tests.sources.schemas.oracles import FIELD, is_map, plain, shortest_float, spelt

TEXTS = ["", "news", "Köln €😀", 'q"\\', "NaN", "2", "bmV3cw=="]
BYTES = [b"", b"news", "Köln".encode(), b"bmV3cw==", b"\xff\xfe", b"\xe9", b"\0\1"]
REALS = [0.0, 0.1, -17.5, 1 / 3, 1e-7, 123456789.0, math.nan, math.inf, -math.inf]
FIRST_PLACE = 1


class Impression(NamedTuple):
    record: bytes
    """With the frame of the schema whose id is 1."""
    logged: bytes
    """The same event, for a topic of JSON."""
    forms: dict[str, Any]
    """By their names, the forms that are JSON."""
    objects: dict[str, Any]
    """Those that only Python has."""


def as_logged(event):
    return msgspec.json.Encoder(decimal_format="number").encode(event)


def message_type(name, fields):
    """Return a message's descriptor. A field is its type's name, after any of its modifiers."""
    message = descriptor_pb2.DescriptorProto(name=name)
    for number, (field_name, words) in enumerate(fields.items(), 1):
        *modifiers, kind = words.split()
        if "map" in modifiers:
            entry_name = field_name.title().replace("_", "") + "Entry"
            entry = message_type(entry_name, {"key": modifiers[-1], "value": kind})
            entry.options.map_entry = True
            message.nested_type.append(entry)
            kind = entry_name
        field = message.field.add(name=field_name, number=number, **type_of(kind))
        if {"map", "repeated"} & set(modifiers):
            field.label = FIELD.LABEL_REPEATED
        if "oneof" in modifiers:
            field.oneof_index = 0
    if any(field.HasField("oneof_index") for field in message.field):
        message.oneof_decl.add(name="choice")
    return message


def type_of(kind):
    return {"type": f"TYPE_{kind.upper()}"} if kind.islower() else {"type_name": kind}


def message_class(file):
    """Return the class of a file's first message."""
    pool = descriptor_pool.DescriptorPool()
    for module in (struct_pb2, timestamp_pb2, wrappers_pb2):
        if module.DESCRIPTOR.name in file.dependency:
            pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    pool.Add(file)
    name = f"{file.package}.{file.message_type[0].name}"
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def registered(file):
    return {"schemaType": "PROTOBUF", "schema": base64.b64encode(file.SerializeToString()).decode()}


def framed(message):
    return b"\0\0\0\0\1\0" + message.SerializeToString()


MESSAGES = {
    "Impression": {"request_id": "string", "features": "Features"},
    "Features": {
        "site_name": "string",
        "user_id": "int64",
        "cookie_hash": "fixed64",
        "user_token": "bytes",
        "is_new": "bool",
        "floor_price": "float",
        "quality_score": "double",
        "user_device": "Device",
        "seen_kinds": "repeated Kind",
        "seen_tokens": "repeated bytes",
        "kind_by_name": "map string Kind",
        "device_by_id": "map sint32 Device",
        "page_url": "oneof string",
        "app_device": "oneof Device",
        "app_kind": "oneof Kind",
        "wrapped_count": "google.protobuf.Int64Value",
        "wrapped_flag": "google.protobuf.BoolValue",
        "wrapped_ratio": "google.protobuf.FloatValue",
        "wrapped_token": "google.protobuf.BytesValue",
        "seen_at": "google.protobuf.Timestamp",
        "free_form": "google.protobuf.Struct",
        "past_ads": "repeated Ad",
        "last_ad": "Ad",
        "ad_items": "repeated Ad",
    },
    "Device": {"device_kind": "Kind", "has_js": "bool", "pixel_ratio": "float"},
    "Ad": {
        "ad_id": "uint32",
        "ad_kind": "Kind",
        "is_video": "bool",
        "slot_number": "int32",
        "creative_url": "string",
    },
}
EXTENSIONS = {
    "Features": {"ad_unit": "string", "billing_kind": "Kind", "is_test": "bool"},
    "Device": {"device_ext": "Ad"},
}
"""OpenRTB's `ext` holds several extensions, or is the one that is a message."""


class Protobuf:
    format = "protobuf"

    def __init__(self, syntax):
        file = descriptor_pb2.FileDescriptorProto(name="e.proto", package="ads", syntax=syntax)
        file.dependency.extend(
            f"google/protobuf/{name}.proto" for name in ("struct", "timestamp", "wrappers")
        )
        kinds = {"UNKNOWN": 0, "PHONE": 1, "TABLET": 4, "BROKEN": -2}
        file.enum_type.add(name="Kind", value=[{"name": n, "number": v} for n, v in kinds.items()])
        for name, fields in MESSAGES.items():
            message = message_type(name, fields)
            if syntax == "proto2" and name in EXTENSIONS:
                message.extension_range.add(start=100, end=200)
                for number, (field, kind) in enumerate(EXTENSIONS[name].items(), 100):
                    file.extension.add(name=field, number=number, extendee=name, **type_of(kind))
            file.message_type.append(message)
        self.registered = registered(file)
        self.kind = message_class(file)

    def impression(self, rng):
        message = self.kind(request_id="r")
        self._fill(message.features, rng)
        del message.features.ad_items[:]
        for _ in range(rng.randint(1, 3)):
            ad = self._fill(message.features.ad_items.add(), rng)
            ad.ad_id = rng.randrange(2)
            ad.creative_url = rng.choice(["u", ""])  # no feature, and all that some items have
            ad.slot_number = FIRST_PLACE + rng.randrange(2)
        numbered = json_format.MessageToDict(
            message, preserving_proto_field_name=True, use_integers_for_enums=True
        )
        forms = {
            "MessageToJson": json.loads(json_format.MessageToJson(message)),
            "with defaults": json_format.MessageToDict(
                message, always_print_fields_with_no_presence=True
            ),
            "own names": json_format.MessageToDict(message, preserving_proto_field_name=True),
            "integer enums": json_format.MessageToDict(message, use_integers_for_enums=True),
            "OpenRTB": as_openrtb(numbered),
        }
        return Impression(framed(message), as_logged(with_extensions(message)), forms, {})

    def _fill(self, message, rng):
        message.SetInParent()
        descriptor = message.DESCRIPTOR
        if descriptor.name == "Timestamp":
            message.FromMilliseconds(1_767_225_600_000 + rng.choice([0, 250]))
        elif descriptor.name == "Struct":
            message.update({"snake_case": rng.choice(TEXTS), "adId": {"count": rng.randrange(2)}})
        else:
            for field in [*descriptor.fields, *descriptor.file.pool.FindAllExtensions(descriptor)]:
                for _ in range(rng.randrange(3)):
                    self._add(message, field, rng)
        return message

    def _add(self, message, field, rng):
        held = message.Extensions[field] if field.is_extension else getattr(message, field.name)
        if is_map(field):
            key, value = field.message_type.fields
            name = rng.choice(["adId", "a_b"] if key.type == FIELD.TYPE_STRING else [0, -7])
            if value.message_type:
                self._fill(held[name], rng)
            else:
                held[name] = self._scalar(value, rng)
        elif field.message_type:
            self._fill(held.add() if field.is_repeated else held, rng)
        elif field.is_repeated:
            held.append(self._scalar(field, rng))
        elif field.is_extension:
            message.Extensions[field] = self._scalar(field, rng)
        else:
            setattr(message, field.name, self._scalar(field, rng))

    def _scalar(self, field, rng):
        if enum := field.enum_type:
            unnamed = [] if enum.is_closed else [9]
            return rng.choice([*enum.values_by_number, *unnamed])
        choices = {
            FIELD.TYPE_STRING: TEXTS,
            FIELD.TYPE_BYTES: BYTES,
            FIELD.TYPE_BOOL: [False, True],
            FIELD.TYPE_FLOAT: REALS,
            FIELD.TYPE_DOUBLE: REALS,
            FIELD.TYPE_INT64: [0, 7, -(2**63), 2**53 + 1],
            FIELD.TYPE_FIXED64: [0, 2**64 - 1],
        }
        return rng.choice(choices.get(field.type, [0, 1, 2]))


def with_extensions(message):
    """Return the trainer's JSON of an impression, in which an extension is one more field."""

    def add(message, event):
        for field, value in message.ListFields():
            if field.is_extension and field.enum_type:
                event[field.name] = field.enum_type.values_by_number[value].name
            elif field.is_extension:
                event[field.name] = plain(value) if field.message_type else value
            elif field.name == "device_by_id":
                for key, device in value.items():
                    add(device, event[field.name][str(key)])
            elif field.message_type and field.message_type.name in EXTENSIONS:
                add(value, event[field.name])
        return event

    return add(message, plain(message))


def as_openrtb(value):
    """Return Protobuf's JSON with numbers for booleans, and with its extensions in `ext`.

    A message stands there under its name, or as its own fields.
    """
    if isinstance(value, list):
        return list(map(as_openrtb, value))
    if not isinstance(value, dict):
        return int(value) if isinstance(value, bool) else value
    members = {}
    for name, inner in value.items():
        if name == "[ads.device_ext]" and len(value) % 2:
            members["ext"] = as_openrtb(inner)
        elif name.startswith("[ads."):
            members.setdefault("ext", {})[name[len("[ads.") : -1]] = as_openrtb(inner)
        else:
            members[name] = as_openrtb(inner)
    return members


def record(name, **fields):
    listed = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "namespace": "ads", "fields": listed}


def array(items):
    return {"type": "array", "items": items}


def fixed(name, size):
    return {"type": "fixed", "name": name, "size": size}


def logical(stored, name, **options):
    return ({"type": stored} if isinstance(stored, str) else stored) | {"means": name} | options


KIND = {"type": "enum", "name": "Kind", "symbols": ["UNKNOWN", "PHONE", "TABLET"]}
DEVICE = record("Device", device_kind=KIND, has_js=["null", "boolean"], pixel_ratio="float")
AD = record("Ad", ad_id="int", ad_kind=["null", "Kind"], is_video="boolean", slot_number="int")
FEATURES = record(
    "Features",
    site_name=["null", "string"],
    user_id=["null", "long", "string"],
    user_token="bytes",
    is_new="boolean",
    floor_price=["null", "float"],
    quality_score="double",
    user_device=["null", DEVICE],
    seen_kinds=array("Kind"),
    seen_tokens=["null", array("bytes")],
    token_by_name={"type": "map", "values": ["null", "bytes"]},
    short_hash=["null", fixed("Hash", 4)],
    text_id=logical("string", "uuid"),
    fixed_id=logical(fixed("Id", 16), "uuid"),
    budget=["null", logical("bytes", "decimal", precision=30, scale=2)],
    whole_budget=logical(fixed("Whole", 4), "decimal", precision=9, scale=0),
    age=logical(fixed("Age", 12), "duration"),
    born_on=["null", logical("int", "date")],
    opens_at=logical("int", "time-millis"),
    closes_at=logical("long", "time-micros"),
    seen_at=["null", logical("long", "timestamp-millis")],
    sent_at=logical("long", "timestamp-micros"),
    local_seen_at=logical("long", "local-timestamp-millis"),
    local_sent_at=logical("long", "local-timestamp-micros"),
    past_ads=array(AD),
    last_ad=["null", "Ad"],
    ad_items=array("Ad"),
)
IMPRESSION = record("Impression", request_id="string", features=FEATURES)
"""A logical type is under `means`, so that fastavro writes the values as they are stored."""
NAMED = {"Kind": KIND, "Ad": AD}
GUID = uuid.UUID("0f8fad5b-d9cb-469f-a165-70867728950e")
STORED = {
    "null": [None],
    "boolean": [False, True],
    "int": [0, 1, 2],
    "long": [0, 7, -(2**63), 2**53 + 1],
    "float": REALS,
    "double": REALS,
    "string": TEXTS,
    "bytes": BYTES,
    "Kind": KIND["symbols"],
    "Hash": [b"news", b"\xff\0\1\2"],
    "Id": [GUID.bytes, b"sixteen letters."],
    "Whole": [bytes(4), b"1234", b"\xff\xff\xff\x85"],
    "Age": [struct.pack("<III", *parts) for parts in [(0, 0, 0), (1, 2, 1500), (0, 0, 9 * 10**7)]],
    "uuid": [str(GUID), GUID.hex.upper(), GUID.urn],
    "decimal": [b"\0", b"\x04\xe2", b"\xfb\x1e", b"12", b"\x7f" * 12],
    "date": [0, -1, 20_454],
    "time-millis": [0, 1500, 86_399_999],
    "time-micros": [0, 1, 3_600_000_000],
}
MOMENTS = [0, -1, 1_767_225_600_000, 1_767_225_600_250]


class Avro:
    format = "avro"

    def __init__(self):
        text = json.dumps(IMPRESSION).replace('"means"', '"logicalType"')
        self.registered = {"schema": text}
        self._stored = fastavro.parse_schema(IMPRESSION)
        self._logical = fastavro.parse_schema(json.loads(text))

    def impression(self, rng):
        value = self._value(IMPRESSION, rng)
        value["request_id"] = "r"
        value["features"]["ad_items"] = [
            self._value(AD, rng)
            | {"ad_id": rng.randint(1, 5), "slot_number": FIRST_PLACE + rng.randrange(2)}
            for _ in range(rng.randint(1, 3))
        ]
        body = io.BytesIO()
        fastavro.schemaless_writer(body, self._stored, value)
        stored = fastavro.schemaless_reader(io.BytesIO(body.getvalue()), self._stored)
        read = fastavro.schemaless_reader(io.BytesIO(body.getvalue()), self._logical)
        text = io.StringIO()
        fastavro.json_writer(text, self._stored, [stored])
        forms = {"json_writer": json.loads(text.getvalue())}
        objects = {"reader": read, "reader without logical types": stored}
        logged = as_logged(as_trained(read))
        return Impression(b"\0\0\0\0\1" + body.getvalue(), logged, forms, objects)

    def _value(self, schema, rng):
        if isinstance(schema, list):
            return self._value(rng.choice(schema), rng)
        if isinstance(schema, str):
            return (
                self._value(NAMED[schema], rng) if schema in NAMED else rng.choice(STORED[schema])
            )
        if schema["type"] == "record":
            return {field["name"]: self._value(field["type"], rng) for field in schema["fields"]}
        if schema["type"] == "array":
            return [self._value(schema["items"], rng) for _ in range(rng.randrange(3))]
        if schema["type"] == "map":
            keys = rng.sample(["bytes", "a_b"], rng.randrange(3))
            return {key: self._value(schema["values"], rng) for key in keys}
        return rng.choice(STORED.get(schema.get("name") or schema["means"], MOMENTS))


def as_trained(value, name=""):
    """Return what fastavro has read, with the trainer's floats and bytes."""
    if isinstance(value, dict):
        return {key: as_trained(inner, key) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(as_trained, value))
    if name in ("floor_price", "pixel_ratio") and value is not None:
        return shortest_float(value)
    if name == "fixed_id" and isinstance(value, bytes):
        return uuid.UUID(bytes=value)
    return spelt(value)
