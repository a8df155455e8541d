"""`snapshots delete`, and `snapshots checkpoint` with no trainer."""

import io
import sys
from contextlib import closing

import pytest
from confluent_kafka import TopicPartition

from stream_ftrl.cli.snapshots import delete
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.snapshots.log import OWNER_KEY
from stream_ftrl.sources.kafka.client import Sender, consumer
from stream_ftrl.trainer import operations, reports
from tests.harness import until


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("stream_ftrl.cli.options.configure_logs", lambda _: None)
    monkeypatch.setattr(reports, "_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(operations, "ANSWER_SECONDS", 0)


def remains(deployment):
    """Return the topics and groups that begin with the model's name, less that name."""
    client = deployment.cluster.client
    groups = [each.group_id for each in client.list_consumer_groups().result().valid]
    names = [*client.list_topics(timeout=30).topics, *groups]
    return {name.replace(deployment.name, "m") for name in names if deployment.name in name}


def test_a_running_model_is_refused_and_a_stopped_one_makes_way_for_a_new_one(deployment):
    deployment.configure(
        fresh={"enabled": True}, dead_letters={"topic": f"{deployment.name}.letters"}
    )
    deployment.load(3000, events_per_second=1)
    worker = deployment.start("join")
    worker.says("making the early examples")
    worker.says("joining the partitions")
    with pytest.raises(StreamFtrlError, match=r"workers .* are running"):
        delete(deployment.config, yes=True)
    trainer = deployment.start("train")
    trainer.until(trainer.has_progressed)
    worker.stop()
    assert "a trainer of" in deployment.cli("snapshots", "delete", "--yes", code=1).stderr
    trainer.stop()
    assert {"m.examples.early", "stream-ftrl.m.join", "stream-ftrl.m.status"} < remains(deployment)
    with pytest.raises(StreamFtrlError, match=r"no trainer of .* is running"):
        operations.take_checkpoint(deployment.settings)

    delete(deployment.config, yes=True)
    assert remains(deployment) == {"m.impressions", "m.clicks", "m.letters"}
    deployment.start("run", "--from", "now").says("starts from nothing")


def test_only_what_is_the_models_own_goes_and_only_once_its_name_is_typed(
    deployment, monkeypatch, capsys
):
    name = deployment.name
    client = deployment.broker.properties
    deployment.configure(
        weights={"topic": f"{name}.join.weights"},
        examples={"topic": f"{name}.orders"},
        dead_letters={"topic": f"{name}.orders.early"},
    )
    for topic in ("checkpoints", "join.checkpoints", "join.weights", "orders", "orders.early"):
        deployment.cluster.ensure_topic(f"{name}.{topic}")
    sender = Sender(client, f"{name}.join.weights")
    sender.send(OWNER_KEY, f"{name}.join".encode())
    sender.flush()
    for suffix in ("", "2", ".join", ".other.writer"):
        with closing(consumer(client, group_id=f"stream-ftrl.{name}{suffix}")) as member:
            member.commit(offsets=[TopicPartition(f"{name}.orders", 0, 0)], asynchronous=False)
    before = remains(deployment)

    for stdin, refusal in (io.StringIO(name), "no terminal"), (Terminal("y\n"), "not the model's"):
        monkeypatch.setattr(sys, "stdin", stdin)
        with pytest.raises(StreamFtrlError, match=refusal):
            delete(deployment.config)
        assert remains(deployment) == before
    printed = capsys.readouterr().out.replace(name, "m")
    assert "To delete:\n  topic m.checkpoints\n  group stream-ftrl.m\n" in printed
    assert "m.join.weights stays: it belongs to the model m.join" in printed
    assert "m.orders.early stays: it holds input or dead letters" in printed

    monkeypatch.setattr(sys, "stdin", Terminal(f"{name}\n"))
    delete(deployment.config)
    until(lambda: before - remains(deployment) == {"m.checkpoints", "stream-ftrl.m"}, seconds=5)
