"""The same events from Kafka as JSON, as Avro and as Protobuf."""

import base64
import io
import json
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import fastavro
import numpy as np
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from benchmarks.common import STREAM_FTRL, Cost, delete_topics, deployed, race
from stream_ftrl.tools.simulate.messages import Messages, produce
from tests.brokers.base import Broker
from tests.sources.schemas.registry import running_registry
from tests.traffic import Traffic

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


def encoded(
    events: Messages, frame: bytes, write: Callable[[dict], bytes], zigzag: bool
) -> Messages:
    """Simulated events are all laid out alike, so the first is written and the rest filled in."""
    line, event = events.values[0], json.loads(events.values[0])
    lines = np.frombuffer(b"".join(events.values), np.uint8).reshape(events.size, len(line))
    first, at = frame + write(event), len(frame)
    rows = np.tile(np.frombuffer(first, np.uint8), (events.size, 1))
    time = (events.times[:, None] << zigzag) >> 7 * np.arange(6) & 0x7F | [0x80] * 5 + [0]
    texts = [lines[:, slice(*text.span(1))] for text in re.finditer(rb':"(.*?)"', line)]
    for columns in (texts[0], time.astype(np.uint8), *texts[1:]):
        at = first.index(columns[0].tobytes(), at) + columns.shape[1]
        rows[:, at - columns.shape[1] : at] = columns
    values = rows.view(f"V{len(first)}").ravel().tolist()
    assert values[-1] == frame + write(json.loads(events.values[-1]))
    return events._replace(values=values)


def replay_formats(broker: Broker, events: int, repeats: int) -> dict[str, Cost]:
    """2% are clicked, and a tenth of the rest are kept."""

    def batches() -> Iterator:
        return Traffic(click_rate=0.02, events_per_second=1000).batches(events)

    with running_registry() as registry, deployed(broker) as deployment:
        deployment.configure(schema_registry=registry.properties, sampling={"negative_rate": 0.1})
        deployment.write(batches())
        options, plain = {"json": ["--flush", "--no-served"]}, deployment.impressions
        for name, (schema, write) in {"avro": avro(), "protobuf": protobuf()}.items():
            registry.schemas.append(schema)
            frame = len(registry.schemas).to_bytes(5)
            topic, no_clicks = (
                plain._replace(name=f"{plain.name}.{name}"),
                Messages([], [], np.empty(0)),
            )
            written = (
                SimpleNamespace(
                    impressions=encoded(batch.impressions, frame, write, name == "avro"),
                    clicks=no_clicks,
                )
                for batch in batches()
                if batch.impressions.size
            )
            produce(broker.properties, written, topic, deployment.clicks)
            chosen = f"--set=impressions.topic={topic.name}", f"--set=impressions.format={name}"
            options[name] = [*options["json"], *chosen]
        digests = {deployment.replay(*each)["model_digest"] for each in options.values()}
        assert len(digests) == 1, "every format gives the same model"
        replay = [*STREAM_FTRL, "replay", "-c", deployment.config]
        costs = race({name: [*replay, *each] for name, each in options.items()}, repeats)
        delete_topics(deployment)
        return costs
