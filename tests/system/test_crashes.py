import random
import signal
import sys
import time

import pytest
from confluent_kafka import Producer

from stream_ftrl.sources.kafka.topics import COMPACTED
from tests.harness import until

# Random kills seldom fall between a checkpoint's chunks and its manifest.
DIES_BEFORE_ITS_SECOND_MANIFEST = """
import signal
from stream_ftrl.cli import main
from stream_ftrl.snapshots import checkpoints as writer

encode = writer.encode_manifest
writer.encode_manifest = lambda manifest: (
    encode(manifest) if manifest.generation == 1 else signal.raise_signal(signal.SIGKILL)
)
main()
"""


@pytest.mark.new_interpreter
def test_kill_9_at_any_moment_ends_in_the_model_of_a_clean_replay(deployment):
    deployment.configure(checkpoints={"interval": "20ms"}, sampling={"negative_rate": 0.5})
    deployment.configure(features={"field_05": {"history": True}})
    deployment.load(1_000_000)
    report, rng, reached = deployment.replay("--flush"), random.Random(0), set()
    for _ in range(8):
        trainer = deployment.start()
        trainer.until(lambda: trainer.has_progressed() or "learning: " in trainer.log, 0.01)  # noqa: B023
        time.sleep(rng.random() / 20)
        trainer.kill()
        reached.add(deployment.newest()["examples"])
    assert len(reached) > 1, "the kills fell at different places"
    deployment.learns_all_of(deployment.start(), report)


@pytest.mark.new_interpreter
def test_kill_9_in_mid_checkpoint_falls_back_loudly_and_loses_nothing(deployment, monkeypatch):
    deployment.load(20_000)
    report = deployment.replay("--flush")
    with monkeypatch.context() as patch:
        patch.setattr(
            "tests.harness.COMMAND", [sys.executable, "-c", DIES_BEFORE_ITS_SECOND_MANIFEST]
        )
        deployment.start().ends(-signal.SIGKILL)

    trainer = deployment.start()
    trainer.says("WARNING +checkpoint 2 is incomplete")
    trainer.says("restored checkpoint 1 ")
    deployment.learns_all_of(trainer, report)


def test_a_second_instance_fences_the_first_and_a_replay_fences_nobody(deployment):
    deployment.load(20_000)
    first = deployment.start().reaches("learning")
    report = deployment.replay("--flush")
    assert "needs a new name" in deployment.cli("replay", "--as", deployment.name, code=2).stderr
    generation = deployment.newest().get("generation", 0)
    first.until(lambda: deployment.newest().get("generation", 0) > generation)

    second = deployment.start()
    assert "has taken over the model" in first.ends(3)
    restored = int(second.says(r"restored checkpoint (\d+)")[1])
    assert f"wrote checkpoint {restored + 1}:" not in first.log
    deployment.learns_all_of(second, report)


def test_restore_passes_over_damage_an_aborted_batch_and_an_open_transaction(deployment):
    deployment.load(20_000)
    report, topic = deployment.replay("--flush"), f"{deployment.name}.checkpoints"
    trainer = deployment.start()
    deployment.learns_all_of(trainer, report)
    trainer.stop()
    damaged = deployment.newest()["generation"]
    chunk = [m.key() for m in deployment.read(topic) if m.key().startswith(b"chunk") and m.value()][
        -1
    ]

    own_id = {"transactional.id": f"stream-ftrl.{deployment.name}"}
    producer = Producer(deployment.broker.properties | own_id)
    producer.init_transactions(30)
    for key, end in (
        (chunk, producer.commit_transaction),
        (b"manifest/99", producer.abort_transaction),
        (b"manifest/98", None),
    ):
        producer.begin_transaction()
        producer.produce(topic, b"garbage", key, partition=0)
        producer.flush(30)
        if end:
            end(30)

    trainer = deployment.start()
    trainer.says(f"ERROR +checkpoint {damaged} is damaged")
    trainer.says(f"restored checkpoint {damaged - 1} ")
    trainer.says(f"wrote checkpoint {damaged + 1}:")
    deployment.learns_all_of(trainer, report)


def test_real_compaction_bounds_the_topic_and_a_model_of_many_messages_survives_it(deployment):
    topic, quick = (
        f"{deployment.name}.checkpoints",
        {"segment.ms": "300", "min.cleanable.dirty.ratio": "0.01"},
    )
    deployment.cluster.ensure_topic(topic, config=COMPACTED | quick | {"delete.retention.ms": "0"})
    deployment.configure(checkpoints={"interval": "300ms", "keep": {"hourly": 0, "daily": 0}})
    deployment.load(100_000, id_lifetime=500)
    report, trainer = deployment.replay("--flush"), deployment.start()
    deployment.learns_all_of(trainer, report)
    trainer.until(lambda: deployment.newest()["generation"] > 25)
    trainer.stop()
    size = deployment.newest()["bytes"]
    assert size > 4_000_000
    until(lambda: sum(len(message.value() or b"") for message in deployment.read(topic)) < 8 * size)
    deployment.start().says(f"restored checkpoint .* {report['model_digest']}")
