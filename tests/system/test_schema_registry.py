"""Whole commands, with a Schema Registry that goes away and topics that hold junk."""

import json
import signal
import time

import pytest
from confluent_kafka import Producer

from tests.sources.schemas.registry import running_registry
from tests.traffic import Traffic

FIELDS = [{"name": name, "type": "string"} for name in ("impression_id", "timestamp", "ad")]
SCHEMA = {"schema": json.dumps({"type": "record", "name": "Shown", "fields": FIELDS})}
FORBIDDEN = 403, {"error_code": 40301, "message": "denied"}
JUNK = [b"\0\xff\xff\xff\xff", bytes(12), b"\0\0\0\0\x09?", b"not framed"]
COUNT = 2400


@pytest.fixture
def registry(deployment):
    with running_registry() as server:
        server.schemas += [SCHEMA, SCHEMA]
        server.answers["/schemas/ids/9"] = FORBIDDEN
        deployment.configure(
            impressions={"format": "avro", "features": "$"}, schema_registry=server.properties
        )
        yield server


def write(deployment, frame_of):
    """A complete log. `frame_of` takes an impression's number."""
    batch = Traffic(2).next(COUNT)
    deployment.write([batch.traffic.drain()])
    times = batch.times.tolist()
    deployment.close_clicks(times[-1])
    producer = Producer(deployment.broker.properties)
    for number, (name, at) in enumerate(zip(batch.ids, times, strict=True)):
        texts = name.encode(), b"%d" % at, b"a%d" % (number % 5)
        body = b"".join(bytes([2 * len(text)]) + text for text in texts)
        value = frame_of(number) + body
        producer.produce(deployment.impressions.name, value, partition=number % 3, timestamp=at)
    assert producer.flush(60) == 0


def write_two_schemas(deployment, registry):
    """Return the report of a replay. The second schema is then out of reach."""
    write(deployment, lambda number: (1 + (number >= COUNT // 2)).to_bytes(5))
    deployment.send(deployment.impressions.name, [(value, 0) for value in JUNK])
    report = deployment.replay("--flush")
    assert report["impressions"]["malformed"] == len(JUNK)
    registry.answers["/schemas/ids/2"] = 503, b"busy"
    return report


@pytest.mark.parametrize("stopped", [False, True])
def test_run_waits_for_the_registry_and_loses_nothing(deployment, registry, stopped):
    report = write_two_schemas(deployment, registry)
    trainer = deployment.start().reaches("disconnected")
    assert trainer.get("/healthz") == "disconnected\n"
    trainer.says(r"(?s)waiting to read the impressions: .*HTTP 503.*checkpoint \d+")
    if stopped:
        asked_at = time.monotonic()
        assert "stopped cleanly" in trainer.stop()
        assert time.monotonic() - asked_at < 15
    del registry.answers["/schemas/ids/2"]
    if stopped:
        trainer = deployment.start()
    else:
        trainer.says("the Schema Registry answers again")
    deployment.learns_all_of(trainer, report)
    trainer.stop()


def test_a_start_waits_for_the_registry_and_replaces_no_trainer_meanwhile(deployment, registry):
    write(deployment, lambda _: (1).to_bytes(5))
    report = deployment.replay("--flush")
    running = deployment.start()
    deployment.learns_all_of(running, report)
    write(deployment, lambda _: (1).to_bytes(5))  # for the next start to try
    registry.failure = 503
    waiting = deployment.start()
    waiting.says("waiting to read the .*HTTP 503")
    waiting.stop()
    assert "stopped cleanly" in running.stop()


def test_a_first_start_and_a_replay_go_on_once_the_registry_is_there(deployment, registry):
    write(deployment, lambda _: (1).to_bytes(5))
    path = deployment.directory / "waited.json"
    registry.failure = 503
    trainer = deployment.start()
    trainer.says("waiting to read")
    replay = deployment.start("replay", "--flush", "--report", path)
    replay.says("waiting to read")
    registry.failure = None
    replay.ends(0)
    deployment.learns_all_of(trainer, json.loads(path.read_text()))
    trainer.stop()


def test_a_worker_waits_for_the_registry(deployment, registry):
    report = write_two_schemas(deployment, registry)
    worker = deployment.start("join").reaches("disconnected")
    trainer = deployment.start("train")
    del registry.answers["/schemas/ids/2"]
    deployment.learns_all_of(trainer, report)
    worker.stop()
    trainer.stop()


def test_a_replay_waits_for_a_registry_that_has_answered(deployment, registry):
    report = write_two_schemas(deployment, registry)
    path = deployment.directory / "waited.json"
    interrupted, replay = (deployment.start("replay", "--flush", "--report", path) for _ in "12")
    interrupted.says("waiting to read")
    interrupted.child.send_signal(signal.SIGINT)
    interrupted.ends(130)
    replay.says("waiting to read")
    del registry.answers["/schemas/ids/2"]
    replay.ends(0)
    waited = json.loads(path.read_text())
    assert waited["model_digest"] == report["model_digest"]
    assert waited["impressions"] == report["impressions"]


@pytest.mark.parametrize(("status", "cause"), [(401, "refused the login"), (404, "HTTP 404")])
def test_wrong_settings_of_the_registry_fail_at_the_start(deployment, registry, status, cause):
    write(deployment, lambda _: (1).to_bytes(5))
    registry.failure = status
    for process in [deployment.start(command) for command in ("replay", "run", "join")]:
        assert cause in process.ends(1)
    assert cause in deployment.cli("check", code=1).stderr


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (b"\3\0" + bytes(range(16)), "lacks Confluent's framing, and looks like AWS Glue's"),
        (b"\0" + (1).to_bytes(8), "lacks Confluent's framing, and looks like Apicurio's"),
        ((9).to_bytes(5), "refuses schema 9 (HTTP 403)"),
    ],
    ids=["Glue", "Apicurio", "forbidden"],
)
def test_a_topic_that_cannot_be_read_is_refused_with_its_commonest_cause(
    deployment, registry, frame, cause
):
    write(deployment, lambda number: b"junk" if number < 3 else frame)
    checked = deployment.cli("check", code=1)
    assert cause in " ".join((checked.stdout + checked.stderr).split())
    for command in ("replay", "run"):
        _, _, error = deployment.cli(command, code=1).stderr.partition("malformed, most because")
        assert cause in " ".join(error.split())


def test_each_of_several_topics_is_read_in_its_own_context(deployment, registry):
    write(deployment, lambda _: (1).to_bytes(5))
    other = f"{deployment.name}.other"
    deployment.cluster.ensure_topic(other, config={})
    deployment.send(other, [((1).to_bytes(5) + b"{}", 0)])
    registry.answers[f"/schemas/ids/1?subject={other}-value"] = (
        200,
        {"schemaType": "JSON", "schema": "{}"},
    )
    deployment.configure(impressions={"topic": [other, deployment.impressions.name]})
    replayed = deployment.cli("replay", "--flush", "--report", deployment.directory / "report.json")
    assert f"at {other}, partition 0, offset 0: the schema 1 is json" in replayed.stderr
    report = json.loads((deployment.directory / "report.json").read_text())
    assert report["impressions"]["malformed"] == 1
