"""Avro and Protobuf through Confluent's client, against a small registry on loopback."""

import base64
import io
import json
from decimal import Decimal
from functools import cache

import fastavro
import pytest
import yaml
from confluent_kafka.schema_registry import SchemaRegistryClient, header_schema_id_serializer
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    json_format,
    message_factory,
    text_format,
)

from stream_ftrl.config.times import wall_time
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.sources.samples import sample_topics
from stream_ftrl.sources.schemas.transcoder import Transcoder
from stream_ftrl.tools.check.drafting import draft
from tests.events.reference import records
from tests.sources.schemas.registry import running_registry
from tests.traffic import Traffic

FIELDS = [
    ("ad", "long"),
    ("city", "string"),
    ("price", "double"),
    ("tags", {"type": "array", "items": "string"}),
]
AVRO = {
    "type": "record",
    "name": "Impression",
    "fields": [
        {"name": "impression_id", "type": "string"},
        {"name": "timestamp", "type": {"type": "long", "logicalType": "timestamp-millis"}},
        {
            "name": "features",
            "type": {
                "type": "record",
                "name": "Features",
                "fields": [{"name": n, "type": t} for n, t in FIELDS],
            },
        },
    ],
}
PROTO = """
name: "impression.proto" package: "ads" syntax: "proto3"
dependency: "google/protobuf/timestamp.proto"
message_type { name: "Features"
  field { name: "ad" number: 1 type: TYPE_INT64 }
  field { name: "city" number: 2 type: TYPE_STRING }
  field { name: "price" number: 3 type: TYPE_DOUBLE }
  field { name: "tags" number: 4 type: TYPE_STRING label: LABEL_REPEATED } }
message_type { name: "Impression"
  field { name: "impression_id" number: 1 type: TYPE_STRING }
  field { name: "timestamp" number: 2 type_name: ".google.protobuf.Timestamp" }
  field { name: "features" number: 3 type_name: ".ads.Features" } }
"""


@pytest.fixture
def registry():
    with running_registry() as server:
        yield server


@cache
def impression_class():
    file = descriptor_pool.Default().Add(
        text_format.Parse(PROTO, descriptor_pb2.FileDescriptorProto())
    )
    return message_factory.GetMessageClass(file.message_types_by_name["Impression"])


def serializer(format, registry, headers=None):
    client, context = (
        SchemaRegistryClient(registry.properties),
        SerializationContext("t", MessageField.VALUE, headers),
    )
    options = {"subject.name.strategy": lambda *_: "s"}
    if headers is not None:
        options["schema.id.serializer"] = header_schema_id_serializer
    if format == "avro":
        avro = AvroSerializer(client, json.dumps(AVRO), conf=options)
        return lambda event: avro(event, context)
    kind = impression_class()
    protobuf = ProtobufSerializer(kind, client, options)

    def serialize(event):
        message = json_format.ParseDict({**event, "timestamp": None}, kind())
        message.timestamp.FromMilliseconds(event["timestamp"])
        return protobuf(message, context)

    return serialize


@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_the_model_is_that_of_the_same_events_in_json(format, registry, deployment):
    batch, serialize = Traffic(2).next(300), serializer(format, registry)
    events = [
        {
            "impression_id": name,
            "timestamp": time,
            "features": {
                "ad": n % 5,
                "city": "Köln",
                "price": n % 3 / 2,
                "tags": ["a", str(n % 2)],
            },
        }
        for n, (name, time) in enumerate(zip(batch.ids, batch.times.tolist(), strict=True))
    ]
    deployment.configure(features={"price": "number"}, schema_registry=registry.properties)
    deployment.write([batch.traffic.drain()])
    deployment.send(deployment.impressions.name, [(event, 0) for event in events])
    plain = deployment.replay("--flush")

    topic, values = f"{deployment.name}.{format}", [serialize(event) for event in events]
    deployment.cluster.ensure_topic(topic, config={})
    broken = [b"{}", values[0][:12], b"\0\0\0\0\x63 an unknown schema"]
    deployment.send(topic, [(value, 0) for value in broken + values])
    deployment.configure(impressions={"topic": topic, "format": format})
    report = deployment.replay("--flush")
    assert (report["model_digest"], report["impressions"]["malformed"]) == (
        plain["model_digest"],
        3,
    )
    assert plain["impressions"]["positive"] > 0


def test_check_reads_an_avro_topic(registry, deployment):
    serialize, start = serializer("avro", registry), wall_time() - 600_000
    clicks = [{"impression_id": f"i{n}", "timestamp": start + n * 1000} for n in range(300)]
    features = [
        {"ad": n % 5, "city": "Köln", "price": n % 7 / 3, "tags": ["a", str(n % 2)]}
        for n in range(300)
    ]
    values = [serialize(c | {"features": f}) for c, f in zip(clicks, features, strict=True)]
    deployment.write([])
    deployment.send(deployment.impressions.name, [(value, 0) for value in values])

    def drafted():
        return draft(deployment.settings, sample_topics(deployment.settings))

    assert "set impressions.format" in drafted().problems[0]
    deployment.configure(impressions={"format": "avro"}, schema_registry=registry.properties)
    assert f"{deployment.clicks.name} has no records" in drafted().problems[0]

    deployment.send(deployment.clicks.name, [(click, 0) for click in clicks[::10]])
    deployment.send(deployment.impressions.name, [(b'{"stray": 1}', 0), (b"\0\xff\xff\xff\xff", 0)])
    printed = deployment.cli("check").stdout
    assert "match an impression: 100.0%" in printed
    assert "features.price" in printed
    assert "2, as the record lacks Confluent's framing" in printed
    assert "stray" not in printed
    found = drafted()
    tree = yaml.safe_load(found.text)
    assert not found.problems
    assert tree["impressions"]["format"] == "avro"
    assert tree["schema_registry"] == registry.properties
    assert tree["features"] == {"ad": {"explore": True}, "price": "number", "tags": "list"}

    deployment.configure(clicks={"format": "avro"})
    assert "check clicks.format" in drafted().problems[0]


EVENT = {
    "impression_id": "a",
    "timestamp": 0,
    "features": {"ad": 1, "city": "", "price": 0, "tags": []},
}


def test_protobuf_imports_come_from_the_references_and_text_schemas_are_named(registry):
    def schema(text, **more):
        file = text_format.Parse(text, descriptor_pb2.FileDescriptorProto()).SerializeToString()
        return {"schemaType": "PROTOBUF", "schema": base64.b64encode(file).decode(), **more}

    own = 'message_type { name: "Own" field { name: "n" number: 1 type: TYPE_INT32 } }'
    event = 'message_type { name: "E" field { name: "own" number: 1 type_name: ".Own" } }'
    reference = {"name": "google/ads/own.proto", "subject": "s", "version": 2}
    registry.schemas += [
        schema(f'dependency: "google/ads/own.proto" {event}', references=[reference]),
        schema(own, id=2, subject="s", version=2),
        {"schemaType": "PROTOBUF", "schema": 'syntax = "proto3"; message E {}'},
    ]
    transcoder = Transcoder("protobuf", registry.properties)
    assert (
        transcoder.to_json(records(b"\0\0\0\0\1\0\n\2\x08\7"))[0].values.item(0)
        == b'{"own":{"n":7}}'
    )
    assert transcoder.to_json(records(b"\0\0\0\0\3\0"))[1].tolist() == [ParseError.UNDECODABLE]
    assert "ignores format=serialized" in min(transcoder.causes)


def test_avro_numbers_are_spelt_as_in_json_and_no_unread_member_costs_the_record(registry):
    kinds = {
        "floor": ["null", "float"],
        "floors": {"type": "array", "items": {"type": "float"}},
        "price": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2},
        "far": {"type": "long", "logicalType": "timestamp-millis"},
        "day": {"type": "int", "logicalType": "date"},
        "inner": "Inner",
    }
    inner = {"type": "record", "name": "Inner", "fields": [{"name": "nan", "type": "double"}]}
    outer = {
        "type": "record",
        "name": "E",
        "fields": [{"name": n, "type": t} for n, t in kinds.items()],
    }
    reference = {"name": "Inner", "subject": "s", "version": 2}
    registry.schemas += [
        {"schema": json.dumps(outer), "references": [reference]},
        {"schema": json.dumps(inner), "id": 2, "subject": "s", "version": 2},
    ]
    event = {"floor": 0.1, "floors": [0.3], "price": Decimal("19.90"), "far": 2**63 - 1, "day": 1}
    outer["fields"][-1]["type"], body = inner, io.BytesIO()
    fastavro.schemaless_writer(body, outer, event | {"inner": {"nan": float("nan")}})
    read = Transcoder("avro", registry.properties).to_json(records(b"\0\0\0\0\1" + body.getvalue()))
    spelt = {"price": 19.9, "day": "1970-01-02", "inner": {"nan": None}}
    assert json.loads(read[0].values.item(0)) == event | spelt


def test_protobuf_is_read_as_its_own_json_but_for_nan_and_any(registry):
    text = """name: "e.proto" syntax: "proto3" dependency: "google/protobuf/any.proto"
    enum_type { name: "Kind" value { name: "A" number: 0 } value { name: "B" number: 1 } }
    message_type { name: "E"
      nested_type { name: "MEntry" options { map_entry: true }
        field { name: "key" number: 1 type: TYPE_BOOL }
        field { name: "value" number: 2 type: TYPE_FLOAT } }
      field { name: "m" number: 1 type_name: ".E.MEntry" label: LABEL_REPEATED }
      field { name: "kinds" number: 2 type_name: ".Kind" label: LABEL_REPEATED }
      field { name: "raw" number: 3 type: TYPE_BYTES }
      field { name: "zero" number: 4 type: TYPE_INT32 }
      field { name: "price" number: 5 type: TYPE_DOUBLE }
      field { name: "debug" number: 6 type_name: ".google.protobuf.Any" } }"""
    file = text_format.Parse(text, descriptor_pb2.FileDescriptorProto())
    registry.schemas.append(
        {"schemaType": "PROTOBUF", "schema": base64.b64encode(file.SerializeToString()).decode()}
    )
    kind = message_factory.GetMessageClass(
        descriptor_pool.Default().Add(file).message_types_by_name["E"]
    )
    message = kind(m={True: 0.1}, kinds=[1, 9], raw=b"\xff")
    expected = json_format.MessageToDict(message, always_print_fields_with_no_presence=True)
    message.price, message.debug.type_url = float("nan"), "type.example/ads.Debug"
    value = b"\0\0\0\0\1\0" + message.SerializeToString()
    read = Transcoder("protobuf", registry.properties).to_json(records(value))[0]
    assert json.loads(read.values.item(0)) == expected | {"price": None, "debug": None}


@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_a_guid_from_the_header_names_the_schema(format, registry, monkeypatch):
    monkeypatch.setattr("stream_ftrl.sources.schemas.registry._LAG_SECONDS", 0)
    headers = {}
    body, framed = (serializer(format, registry, each)(EVENT) for each in (headers, None))
    batch = records(headers["__value_schema_id"] + body, framed, b"\1" * 17 + body, b"\1\0")
    read, parse_errors = Transcoder(format, registry.properties).to_json(batch)
    assert json.loads(read.values.item(0))["features"] == EVENT["features"]
    assert read.values.item(0) == read.values.item(1)
    assert parse_errors.tolist() == [0, 0, ParseError.UNDECODABLE, ParseError.UNDECODABLE]


def read_avro(registry, *bodies):
    batch = records(*(b"\0\0\0\0\1" + body for body in bodies))
    values = Transcoder("avro", registry.properties).to_json(batch)[0].values
    return [json.loads(values.item(row)) for row in range(len(bodies))]


@pytest.mark.parametrize("default", [0, "NaN"])
def test_a_float_may_have_any_default(registry, default):
    fields = [{"name": "f", "type": "float", "default": default}]
    registry.schemas.append({"schema": json.dumps(AVRO | {"fields": fields})})
    assert read_avro(registry, b"\0\0\xc0\x3f") == [{"f": 1.5}]


def test_a_union_of_references_puts_several_event_types_on_a_topic(registry):
    references = [{"name": f"ads.E{n}", "subject": f"s{n}", "version": n} for n in (2, 3)]
    registry.schemas.append({"schema": '["ads.E2", "ads.E3"]', "references": references})
    for n, kind in ((2, "int"), (3, "E2")):
        fields = [{"name": f"f{n}", "type": kind}]
        schema = {"type": "record", "name": f"E{n}", "namespace": "ads", "fields": fields}
        registry.schemas.append(
            {"schema": json.dumps(schema), "id": n, "subject": f"s{n}", "version": n}
            | {"references": references[: n - 2]}
        )
    assert read_avro(registry, b"\0\2", b"\2\4") == [{"f2": 1}, {"f3": {"f2": 2}}]


@pytest.mark.parametrize(
    ("format", "schema"),
    [("avro", "{"), ("avro", '["Missing"]'), ("avro", '{"type": "record"}'), ("protobuf", "////")],
)
def test_a_schema_that_cannot_be_read_is_named_as_the_cause(registry, format, schema):
    registry.schemas.append({"schema": schema, "schemaType": format.upper()})
    transcoder = Transcoder(format, registry.properties)
    parse_errors = transcoder.to_json(records(*[b"\0\0\0\0\1\0"] * 2))[1]
    assert parse_errors.tolist() == [ParseError.UNDECODABLE] * 2
    [(cause, count)] = transcoder.causes.items()
    assert cause.startswith(f"the schema 1 cannot be read as {format}")
    assert count == 2


@pytest.mark.parametrize("format", ["avro", "protobuf"])
def test_a_record_that_names_a_schema_of_another_format_is_undecodable(registry, format):
    registry.schemas.append({"schema": "{}", "schemaType": "JSON"})
    parse_errors = Transcoder(format, registry.properties).to_json(records(b"\0\0\0\0\1{}"))[1]
    assert parse_errors.tolist() == [ParseError.UNDECODABLE]
