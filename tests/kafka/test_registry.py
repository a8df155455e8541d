"""Avro and Protobuf through Confluent's client, against a small registry on loopback."""

import base64
import io
import json
import socket
import threading
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fastavro
import pytest
import yaml
from confluent_kafka.schema_registry import SchemaRegistryClient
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

from stream_ftrl.check.drafting import draft
from stream_ftrl.check.sampling import sample_topics
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.kafka.registry import Transcoder
from stream_ftrl.simulate.traffic import Traffic
from tests.events.reference import records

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


class Registry(BaseHTTPRequestHandler):
    def do_POST(self):
        schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.schemas.append(schema)
        self._answer(200, {**schema, "id": len(self.server.schemas), "version": 1, "subject": "s"})

    def do_GET(self):
        number = self.path.partition("?")[0].rpartition("/")[2]
        if isinstance(self.server.failure, list):
            self._answer(*(self.server.failure.pop() or [200, self.server.schemas[0]]))
        elif self.server.failure:
            self._answer(self.server.failure, {"error_code": 1, "message": "failed"})
        elif number.isdigit() and 0 < int(number) <= len(self.server.schemas):
            self._answer(200, self.server.schemas[int(number) - 1])
        else:
            self._answer(404, {"error_code": 40403, "message": "not found"})

    def _answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def registry():
    with ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        server.schemas, server.failure = [], None
        server.properties = {"url": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def serializer(format, registry):
    client, context = (
        SchemaRegistryClient(registry.properties),
        SerializationContext("t", MessageField.VALUE),
    )
    options = {"subject.name.strategy": lambda *_: "s"}
    if format == "avro":
        avro = AvroSerializer(client, json.dumps(AVRO), conf=options)
        return lambda event: avro(event, context)
    file = descriptor_pool.Default().Add(
        text_format.Parse(PROTO, descriptor_pb2.FileDescriptorProto())
    )
    kind = message_factory.GetMessageClass(file.message_types_by_name["Impression"])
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
    deployment.send(deployment.impressions.name, [(b'{"stray": 1}', 0), (values[0][:8], 0)])
    printed = deployment.cli("check").stdout
    assert "match an impression: 100.0%" in printed
    assert "features.price" in printed
    assert "2, as the record does not match an Avro" in printed
    assert "stray" not in printed
    text, problems = drafted()
    tree = yaml.safe_load(text)
    assert not problems
    assert tree["impressions"]["format"] == "avro"
    assert tree["schema_registry"] == registry.properties
    assert tree["features"] == {"ad": "category", "price": "number", "tags": "list"}

    deployment.configure(clicks={"format": "avro"})
    assert "check clicks.format" in drafted().problems[0]


@pytest.mark.parametrize("failure", [401, 404, 503, "closed", [(200, b"<html>")], [(200, {})]])
def test_a_registry_that_fails_makes_no_record_malformed(registry, failure):
    value = serializer("avro", registry)(
        {
            "impression_id": "a",
            "timestamp": 0,
            "features": {"ad": 1, "city": "", "price": 0, "tags": []},
        }
    )
    registry.failure = failure
    if failure == "closed":
        registry.shutdown()
        registry.server_close()
    transcoder = Transcoder("avro", registry.properties | {"max.retries": "0"})
    with pytest.raises(StreamFtrlError, match="the Schema Registry failed"):
        transcoder.to_json(records(value))


EVENT = {
    "impression_id": "a",
    "timestamp": 0,
    "features": {"ad": 1, "city": "", "price": 0, "tags": []},
}
UNKNOWN = 404, {"error_code": 40403, "message": "not found"}


def test_a_replica_may_lag_and_an_unknown_schema_is_asked_for_again(registry, monkeypatch):
    batch = records(serializer("avro", registry)(EVENT))
    registry.failure = [None, UNKNOWN]
    assert not Transcoder("avro", registry.properties).to_json(batch)[1].any()

    monkeypatch.setattr("stream_ftrl.kafka.registry._LAG_SECONDS", 0)
    registry.failure, transcoder = [None, UNKNOWN], Transcoder("avro", registry.properties)
    assert transcoder.to_json(batch)[1].all()
    assert transcoder.to_json(batch)[1].all()
    monkeypatch.setattr("stream_ftrl.kafka.registry._UNKNOWN_SECONDS", 0)
    assert not transcoder.to_json(batch)[1].any()


def test_a_token_endpoint_that_fails_and_a_registry_that_is_silent_are_failures(
    registry, monkeypatch
):
    batch, url = records(serializer("avro", registry)(EVENT)), registry.properties["url"]
    monkeypatch.setattr(Registry, "do_POST", lambda self: self._answer(503, b"busy"))
    login = {"credentials.source": "OAUTHBEARER", "issuer.endpoint.url": url}
    login |= dict.fromkeys(["client.id", "client.secret", "scope", "logical.cluster"], "x")
    oauth = {"url": url, **{f"bearer.auth.{key}": value for key, value in login.items()}}
    monkeypatch.setattr("stream_ftrl.kafka.registry._TIMEOUT_SECONDS", 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for properties in (oauth, {"url": f"http://127.0.0.1:{silent.getsockname()[1]}"}):
            with pytest.raises(StreamFtrlError, match="the Schema Registry failed"):
                Transcoder("avro", properties | {"max.retries": "0"}).to_json(batch)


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
    with pytest.raises(StreamFtrlError, match="ignores format=serialized"):
        transcoder.to_json(records(b"\0\0\0\0\3\0"))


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
