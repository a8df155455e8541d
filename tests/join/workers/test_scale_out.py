import json
import signal

import pytest

from stream_ftrl.config.times import format_time
from tests.traffic import Traffic

QUICK_TO_NOTICE = {
    "session.timeout.ms": 4000,
    "heartbeat.interval.ms": 500,
    "transaction.timeout.ms": 8000,
}


def test_workers_added_killed_and_frozen_give_the_model_of_a_single_run(deployment):
    deployment.impressions = deployment.impressions._replace(partitions=6)
    deployment.configure(kafka=QUICK_TO_NOTICE, sampling={"negative_rate": 0.3})
    deployment.configure(features={"field_05": {"history": True}})
    traffic = Traffic(6, events_per_second=50, request_size=4)

    def more_traffic(worker):
        """Returns while the worker is in the midst of it."""
        before = worker.metric("impressions_total") or 0
        deployment.write(traffic.batches(60_000, drain=False))
        worker.until(lambda: (worker.metric("impressions_total") or 0) not in (0, before))

    deployment.write(traffic.batches(60_000, drain=False))
    first = deployment.start("join")
    first.says("joining the partitions 0, 1, 2, 3, 4, 5")
    trainer, second = deployment.start("train"), deployment.start("join")
    second.says("joining")
    more_traffic(second)
    second.kill()
    third = deployment.start("join")
    third.says("joining")
    more_traffic(third)
    first.child.send_signal(signal.SIGSTOP)
    third.says("joining the partitions 0, 1, 2, 3, 4, 5")
    trainer.kill()
    more_traffic(third)
    first.child.send_signal(signal.SIGCONT)
    trainer = deployment.start("train")
    deployment.write(traffic.batches(30_000))
    deployment.close_clicks(int(traffic.time_of(traffic.position)))

    report = deployment.replay("--flush")
    deployment.learns_all_of(trainer, report)
    trainer.until(lambda: trainer.metric("snapshot_version", kind="weights"))
    for process in (first, third, trainer):
        process.stop()

    assert deployment.replay("--examples", "--flush")["model_digest"] == report["model_digest"]
    span = [
        "--from",
        format_time(traffic.start + 10**6),
        "--to",
        format_time(traffic.start + 2 * 10**6),
    ]
    assert (
        deployment.replay("--examples", *span)["model_digest"]
        == deployment.replay(*span)["model_digest"]
    )
    table = deployment.directory / "table.json"
    grid = "--vary", "model.factors=0,8", "--set", "sampling.negative_rate=1"
    said = deployment.cli("compare", "--examples", "--flush", *grid, "--report", table).stderr
    assert "stored at sampling.negative_rate=0.3" in said
    assert json.loads(table.read_text())[1]["log_loss"] == pytest.approx(report["log_loss"])


def test_workers_follow_added_partitions_and_outlive_their_group(deployment):
    traffic = Traffic(6, events_per_second=10)
    deployment.write(traffic.batches(20_000, drain=False))
    worker = deployment.start("join").reaches("holding")
    trainer = deployment.start("train").reaches("holding")
    deployment.replay("--examples", "--flush", "--as", fork := f"{deployment.name}-fork")
    at_the_end = f"--set=name={fork}", f"--set=examples.topic={deployment.name}.examples"
    deployment.start("train", *at_the_end).reaches("holding").stop()  # not `backfilling`
    deployment.cluster.grow_topic(deployment.impressions.name, 4)
    worker.says("joining the partitions 0, 1, 2, 3")
    trainer.says("now has 4 partitions")
    worker.reaches("holding").stop()
    deployment.write(traffic.batches(20_000))
    deployment.close_clicks(int(traffic.time_of(traffic.position)))
    group = f"stream-ftrl.{deployment.name}.join"
    deployment.cluster.client.delete_consumer_groups([group])[group].result()
    deployment.start("join", "--from", "1m")  # begun partitions go on from their last marks
    report = deployment.replay("--flush")
    deployment.learns_all_of(trainer, report)

    archived = deployment.replay("--examples", "--as", f"{deployment.name}-again")
    assert archived["model_digest"] == deployment.newest(f"{deployment.name}-again")["model_digest"]
    assert sum(archived["impressions"].values()) == 40_000


def test_an_examples_topic_with_too_many_partitions_is_refused(deployment):
    deployment.write([])
    deployment.cluster.ensure_topic(f"{deployment.name}.examples", 5, {})
    assert "needs exactly the 3" in deployment.cli("join", code=2).stderr
