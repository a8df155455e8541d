"""The same events from Kafka as JSON and as Avro."""

import io
import json
import threading
from http.server import ThreadingHTTPServer

import fastavro

from benchmarks.common import STREAM_FTRL, deployed, race
from stream_ftrl.simulate.traffic import Traffic
from tests.brokers.base import Broker
from tests.kafka.test_registry import Registry

FIELDS = [f"field_{number:02}" for number in range(22)]


def _record(name: str, fields: dict) -> dict:
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": n, "type": t} for n, t in fields.items()],
    }


def avro_against_json(broker: Broker, events: int, repeats: int) -> float:
    """Avro's speed as a share of JSON's."""
    features = _record("Features", dict.fromkeys(FIELDS, "string"))
    schema = _record(
        "Impression", {"impression_id": "string", "timestamp": "long", "features": features}
    )
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Registry) as registry,
        deployed(broker) as deployment,
    ):
        registry.schemas, registry.failure = [{"schema": json.dumps(schema)}], None
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        deployment.configure(schema_registry={"url": f"http://127.0.0.1:{registry.server_port}"})
        deployment.write(Traffic().batches(events))
        parsed, topic = fastavro.parse_schema(schema), f"{deployment.name}.avro"
        deployment.cluster.ensure_topic(topic, config={})
        for batch in Traffic().batches(events, 100_000, drain=False):
            deployment.send(
                topic, [(_framed(parsed, value), 0) for value in batch.impressions.values]
            )
        plain = [*STREAM_FTRL, "replay", "-c", deployment.config, "--flush"]
        avro = [*plain, f"--set=impressions.topic={topic}", "--set=impressions.format=avro"]
        costs = race({"json": plain, "avro": avro}, repeats)
        registry.shutdown()
    return costs["json"].seconds / costs["avro"].seconds


def _framed(schema: dict, event: bytes) -> bytes:
    body = io.BytesIO()
    fastavro.schemaless_writer(body, schema, json.loads(event))
    return b"\0\0\0\0\1" + body.getvalue()
