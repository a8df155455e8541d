"""1, 2 and 4 `join` workers, and `train`, on real Kafka: 2% clicked, 70% with a beacon, r = 0.1."""

from contextlib import closing
from typing import NamedTuple

import numpy as np
from confluent_kafka import Consumer

from benchmarks.common import cpu_seconds, deployed, kafka, memory
from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.sources.kafka.client import Sender
from tests.harness import Deployment, Process, until
from tests.traffic import Traffic

EVENTS, PER_SECOND, PARTITIONS = 10_000_000, 2000, 8


class Cost(NamedTuple):
    cpu_seconds: float
    """Of all the workers."""
    peak_bytes: int
    """Of the largest."""


def write(deployment: Deployment, events: int) -> None:
    """Every topic is keyed by the impression's id, as a Java producer would."""
    beacons = f"{deployment.name}.beacons"
    deployment.impressions = deployment.impressions._replace(partitions=PARTITIONS)
    deployment.clicks = deployment.clicks._replace(partitioner="murmur2", partitions=PARTITIONS)
    deployment.cluster.ensure_topic(beacons, PARTITIONS, {"retention.ms": "-1"})
    deployment.configure(
        only_if={"topic": beacons},
        join={"copartitioned": True},
        sampling={"negative_rate": 0.1},
        checkpoints={"interval": "5m"},
        weights={"interval": "30s"},
    )
    traffic, random = (
        Traffic(click_rate=0.02, events_per_second=PER_SECOND),
        np.random.default_rng(0),
    )
    sender = Sender(deployment.broker.properties, beacons, partitioner="murmur2_random")

    def with_beacons(batch):  # type: ignore[no-untyped-def]
        keys, _, times = batch.impressions
        seen = np.flatnonzero(batch.labels | (random.random(batch.size) < 0.7))
        for row, time in zip(seen.tolist(), (times[seen] + SECOND).tolist(), strict=True):
            value = b'{"impression_id":"%s","timestamp":%d}' % (keys[row], time)
            sender.send(keys[row], value, timestamp=time)
        sender.poll()
        return batch

    deployment.write(map(with_beacons, traffic.batches(events, drain=False)))
    sender.flush()
    end = int(traffic.time_of(events))
    deployment.close_clicks(end)
    last = [
        {"impression_id": "none", "timestamp": t} for t in range(end, end + 20 * MINUTE, 10_000)
    ]
    deployment.send(beacons, [(event, number) for event in last for number in range(PARTITIONS)])


def start_together(deployment: Deployment, name: str, count: int) -> list[Process]:
    """A member that does not poll holds up the deal, so that no worker begins alone."""
    group = {"group.id": f"stream-ftrl.{name}.join", "partition.assignment.strategy": "range"}
    with closing(Consumer(deployment.broker.properties | group)) as holder:
        holder.subscribe(
            [deployment.impressions.name], on_assign=lambda client, _: assigned.append(1)
        )
        assigned: list[int] = []
        until(lambda: (holder.poll(0.05), assigned)[1])
        workers = [deployment.start("join", f"--set=name={name}") for _ in range(count)]
        asked = lambda: deployment.cluster.client.describe_consumer_groups([group["group.id"]])  # noqa: E731
        until(lambda: len(asked()[group["group.id"]].result().members) > count)
    return workers


def join(deployment: Deployment, name: str, count: int, events: int) -> Cost:
    workers = start_together(deployment, name, count)

    def judged() -> float:
        counts = [
            (each.metric("impressions_total") or 0)
            - (each.metric("impressions_total", outcome="held") or 0)
            for each in workers
        ]
        return sum(counts)

    until(lambda: judged() >= events, seconds=600, poll=0.5)
    pids = [worker.child.pid for worker in workers]
    cost = Cost(sum(map(cpu_seconds, pids)), max(memory("VmHWM", pid) for pid in pids))
    for worker in workers:
        assert "going back" not in worker.log, worker.log
    for worker in workers:
        worker.kill()  # all is committed, and a leaver would set off a new deal
    return cost


def main() -> None:
    with kafka() as broker, deployed(broker) as small, deployed(broker) as deployment:
        write(small, 1000)
        join(small, f"{small.name}-compiled", 1, 1000)
        start = join(small, small.name, 1, 1000)
        print(f"a worker's start: {start.cpu_seconds:.1f} s CPU, {start.peak_bytes / 1e6:.0f} MB")
        write(deployment, EVENTS)
        for count, name in ((1, "one"), (2, "two"), (4, deployment.name)):
            cpu, peak = join(deployment, name, count, EVENTS)
            work = cpu - count * start.cpu_seconds
            print(
                f"{count} workers: {cpu:.1f} s CPU, {work:.1f} s without their starts "
                f"({1e6 * work / EVENTS:.2f} µs an impression), at most {peak / 1e6:.0f} MB each",
                flush=True,
            )
        trainer = deployment.start("train")
        trainer.until(lambda: trainer.metric("examples_total"))  # its start is not counted
        cpu, before = cpu_seconds(trainer.child.pid), trainer.metric("examples_total")
        trainer.says("caught up")
        cpu, total = cpu_seconds(trainer.child.pid) - cpu, trainer.metric("examples_total")
        print(f"train: {1e6 * cpu / max(total - before, 1):.2f} µs CPU, {total:,.0f} examples")
        trainer.stop()
        joined, replayed = deployment.replay("--examples", "--flush"), deployment.replay("--flush")
        assert joined["model_digest"] == replayed["model_digest"]
        print("the four workers' examples give the digest of a replay")


if __name__ == "__main__":
    main()
