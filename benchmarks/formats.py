"""The same events from Kafka as JSON, as Avro and as Protobuf."""

import base64
import io
import json
import threading
from collections.abc import Callable
from http.server import ThreadingHTTPServer

import fastavro
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from benchmarks.common import STREAM_FTRL, Cost, deployed, race
from stream_ftrl.simulate.traffic import Traffic
from tests.brokers.base import Broker
from tests.schemas.registry import Registry

FIELDS = [f"field_{number:02}" for number in range(22)]
Format = tuple[dict, Callable[[dict], bytes]]
"""What the registry answers, and how an event is written."""


def avro() -> Format:
    def record(name: str, fields: dict) -> dict:
        members = [{"name": each, "type": kind} for each, kind in fields.items()]
        return {"type": "record", "name": name, "fields": members}

    features = record("Features", dict.fromkeys(FIELDS, "string"))
    fields = {"impression_id": "string", "timestamp": "long", "features": features}
    schema = record("Impression", fields)
    parsed = fastavro.parse_schema(schema)

    def write(event: dict) -> bytes:
        fastavro.schemaless_writer(body := io.BytesIO(), parsed, event)
        return body.getvalue()

    return {"schema": json.dumps(schema)}, write


def protobuf() -> Format:
    def message(name: str, fields: dict) -> dict:
        members = [
            {"name": n, "number": at, **kind} for at, (n, kind) in enumerate(fields.items(), 1)
        ]
        return {"name": name, "field": members}

    text, number = (
        {"type": t} for t in (FieldDescriptorProto.TYPE_STRING, FieldDescriptorProto.TYPE_INT64)
    )
    fields = {"impression_id": text, "timestamp": number, "features": {"type_name": ".Features"}}
    messages = message("Impression", fields), message("Features", dict.fromkeys(FIELDS, text))
    file = FileDescriptorProto(name="event.proto", syntax="proto3", message_type=messages)
    (pool := descriptor_pool.DescriptorPool()).Add(file)
    kind = message_factory.GetMessageClass(pool.FindMessageTypeByName("Impression"))
    schema = base64.b64encode(file.SerializeToString()).decode()
    answer = {"schema": schema, "schemaType": "PROTOBUF"}
    return answer, lambda event: b"\0" + kind(**event).SerializeToString()  # the first message


def replay_formats(broker: Broker, events: int, repeats: int) -> dict[str, Cost]:
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Registry) as registry,
        deployed(broker) as deployment,
    ):
        registry.schemas, registry.failure = [], None
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        deployment.configure(schema_registry={"url": f"http://127.0.0.1:{registry.server_port}"})
        deployment.write(Traffic().batches(events))
        commands = {"json": [*STREAM_FTRL, "replay", "-c", deployment.config, "--flush"]}
        for name, (schema, write) in {"avro": avro(), "protobuf": protobuf()}.items():
            registry.schemas.append(schema)
            frame, topic = len(registry.schemas).to_bytes(5), f"{deployment.name}.{name}"
            deployment.cluster.ensure_topic(topic, config={})
            for batch in Traffic().batches(events, 100_000, drain=False):
                values = map(write, map(json.loads, batch.impressions.values))
                deployment.send(topic, [(frame + value, 0) for value in values])
            chosen = f"--set=impressions.topic={topic}", f"--set=impressions.format={name}"
            commands[name] = [*commands["json"], *chosen]
        reports = [
            deployment.replay(*command[len(STREAM_FTRL) + 3 :]) for command in commands.values()
        ]
        assert all(report["impressions"] == reports[0]["impressions"] for report in reports)
        costs = race(commands, repeats)
        registry.shutdown()
    return costs
