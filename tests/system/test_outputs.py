"""Output topics that are deleted, and starts that are refused, beside a running trainer."""

import pytest

from stream_ftrl import Scorer
from tests.harness import until
from tests.traffic import Traffic


@pytest.mark.parametrize("made_again", [True, False])
def test_deleted_topics_are_written_again_and_a_refused_start_disturbs_nobody(
    deployment, made_again
):
    traffic, admin = Traffic(6, events_per_second=10), deployment.cluster.client
    deployment.write(traffic.batches(30_000, drain=False))
    # By default a write to a topic that is gone takes a minute to fail.
    deployment.configure(kafka={"transaction.timeout.ms": 10_000})
    trainer = deployment.start().reaches("holding")
    trainer.says("wrote checkpoint 2")
    topics = [f"{deployment.name}.{kind}" for kind in ("checkpoints", "weights")]
    with Scorer.follow(topics[1], deployment.broker.properties) as scorer:
        deployment.cli("run", "--set", f"clicks.topic={deployment.name}.none", code=1)
        version, learnt = scorer.version, deployment.newest()["model_digest"]
        for topic, answer in admin.delete_topics(topics).items():
            answer.result()
            if made_again:
                until(lambda: not deployment.cluster.partition_count(topic))  # noqa: B023
                deployment.cluster.ensure_topic(topic)
        trainer.says("was deleted, and is written again")
        trainer.until(lambda: deployment.newest().get("model_digest") == learnt)
        trainer.until(lambda: scorer.version > version)
    trainer.stop()


def test_workers_refuse_a_foreign_examples_topic_and_leave_one_that_was_deleted(deployment):
    deployment.load(5000)
    worker, topic = deployment.start("join").reaches("learning"), f"{deployment.name}.examples"
    until(lambda: any(message.key() for message in deployment.read(topic)))
    borrowed = "--set", f"name={deployment.name}-b", "--set", f"examples.topic={topic}"
    assert (
        f"belongs to the model {deployment.name}."
        in deployment.cli("join", *borrowed, code=2).stderr
    )
    deployment.cluster.client.delete_topics([topic])[topic].result()
    assert topic in worker.ends(1)
