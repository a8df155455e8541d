"""Two workers on real Kafka. The oracle is a replay, which reads every partition."""

import json
from zlib import crc32

import numpy as np
import pytest
from confluent_kafka import Producer

from stream_ftrl.batches import Blobs, Side
from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.join.workers import frames
from stream_ftrl.join.workers.copartitioning import Copartitioning, placed
from stream_ftrl.sources.kafka.member import AssignmentLostError
from stream_ftrl.trainer.assembly import live_feeds

START, JAVA, C = 1_700_000_100_000, "murmur2_random", "consistent_random"
CLICKS, BEACONS = frozenset({Side.CLICKS}), frozenset({Side.ONLY_IF})
BOTH = CLICKS | BEACONS


class Log:
    """Ten impressions a second, in requests of four. Most have a beacon, and half a click."""

    def __init__(self, deployment, partitions=(4, 4, 4), **only_if):
        self.deployment, self.minutes, self._by_label = deployment, 0, bool(only_if)
        self.topics = [f"{deployment.name}.{side.label}" for side in Side]
        for topic, count in zip(self.topics, partitions, strict=True):
            deployment.cluster.ensure_topic(topic, count, {"retention.ms": "-1"})
        deployment.configure(
            only_if={"topic": self.topics[2], **only_if},
            join={"window": "1m", "grace": "4m"},
            sampling={"negative_rate": 0.5},
            kafka={"heartbeat.interval.ms": 200},
        )
        self._random = np.random.default_rng(1)

    def write(self, minutes, partitioners=(JAVA,) * 3, key="id", requests=False, lost=None):
        """`lost` is a partition whose clicks never arrive."""
        events = [], [], []
        for number in range(600 * self.minutes, 600 * (self.minutes + minutes)):
            names = {"id": f"i{number}", "request": f"r{number // 4}", "label": f"b{number}"}
            event = {"impression_id": names["id"], "timestamp": START + 100 * number}
            event |= {"request_id": names["request"]} if requests else {}
            seen, clicked, delay, site = self._random.random(4)
            events[0].append((names[key], event | {"features": {"site": int(9 * site)}}))
            event = event | {"timestamp": event["timestamp"] + int(5 * SECOND * delay)}
            if seen < 0.9:
                events[2].append((names[key], event | {"own": names["label"]}))
            if clicked < 0.5:
                named = {"impression_id": names["label" if self._by_label else "id"]}
                events[1].append((names[key], event | named))
        for side, partitioner in zip(Side, partitioners, strict=True):
            producer = Producer(self.deployment.broker.properties | {"partitioner": partitioner})
            for name, event in sorted(events[side], key=lambda each: each[1]["timestamp"]):
                if not (side is Side.CLICKS and crc32(name.encode()) % 4 == lost):
                    value, time = json.dumps(event), event["timestamp"]
                    producer.produce(self.topics[side], value, name, timestamp=time)
            assert producer.flush(60) == 0
        self.minutes += minutes
        return self

    def share(self):
        settings = self.deployment.settings
        return Copartitioning(settings, live_feeds(settings, self.deployment.cluster))


@pytest.mark.parametrize(
    ("topics", "written", "alike"),
    [
        ({}, {}, BOTH),
        ({}, {"partitioners": (JAVA, C, JAVA)}, BEACONS),
        ({}, {"partitioners": (C, C, JAVA)}, CLICKS),
        ({"partitions": (4, 2, 4)}, {}, BEACONS),
        ({}, {"requests": True}, BEACONS),
        ({}, {"requests": True, "key": "request"}, BOTH),
        ({"label_id": "own"}, {}, BOTH),
        ({"label_id": "own"}, {"partitioners": (JAVA, JAVA, C)}, CLICKS),
        ({"label_id": "own"}, {"partitioners": (JAVA, C, C)}, frozenset()),
    ],
)
def test_each_topic_is_judged_by_where_its_events_lie(deployment, topics, written, alike):
    assert Log(deployment, **topics).write(4, **written).share().choose([0, 1], START) == alike


def test_an_empty_or_short_log_proves_nothing(deployment):
    log = Log(deployment)
    assert not log.share().choose([0], START)
    assert not log.write(1).share().choose([0], START)


@pytest.mark.parametrize("change", ["partitioner", "outage", "growth"])
def test_a_change_is_noticed_before_the_first_label_that_it_touches(
    deployment, change, monkeypatch
):
    monkeypatch.setattr("stream_ftrl.join.workers.copartitioning._TIMEOUT_SECONDS", 0)
    log = Log(deployment).write(7, (C,) * 3)
    share = log.share()
    assert share.choose([0, 1], START) == BOTH
    share.check(START + MINUTE)
    share.confirm(START + MINUTE)
    if change == "growth":
        deployment.cluster.grow_topic(log.topics[1], 5)
    clicks = JAVA if change == "partitioner" else C
    log.write(6, (C, clicks, C), lost=3 if change == "outage" else None)
    with pytest.raises(AssignmentLostError):
        share.check(START + 6 * MINUTE)  # a window before the change
    assert share.choose([0, 1], START + MINUTE) == BEACONS


def test_a_change_of_every_topics_partitioner_at_once_is_noticed(deployment):
    log = Log(deployment).write(7, (C,) * 3)
    share = log.share()
    assert share.choose([0, 1], START) == BOTH
    log.write(6, (JAVA,) * 3)
    with pytest.raises(AssignmentLostError):
        share.check(START + 6 * MINUTE)


def test_the_group_is_heeded_and_a_retry_leaves_out_the_side_that_is_alike(deployment, monkeypatch):
    monkeypatch.setattr("stream_ftrl.join.workers.copartitioning._RETRY", 0)
    share, steps = Log(deployment).write(7, (JAVA, C, JAVA)).share(), []
    assert share.choose([0, 1], START, lambda: steps.append(1)) == BEACONS
    assert len(steps) >= 16
    steps.clear()
    share.reconsider(START)
    assert len(steps) <= 8
    share.check(START + MINUTE)


def test_keys_are_placed_as_by_sets():
    random = np.random.default_rng(2)
    keys, known = random.integers(0, 400, (2, 300)).astype(np.uint64)
    slots, homes = random.integers(0, 2, (2, 300))
    found = [(set(homes[known == key]), slot) for key, slot in zip(keys, slots, strict=True)]
    expected = sum(bool(at) for at, _ in found), sum(bool(at - {slot}) for at, slot in found)
    assert placed(keys, slots, known, homes) == expected


@pytest.mark.parametrize("change", ["none", "mixed", "partitioner", "outage"])
def test_two_workers_give_the_model_of_a_replay(deployment, change):
    log = Log(deployment).write(10, (C, JAVA if change == "mixed" else C, C))
    workers = [deployment.start("join") for _ in range(2)]
    for worker in workers:
        worker.says(r"joining the partitions \d, \d\n(.*\n)*.*share of \S+only_if")
        worker.until(lambda: worker.metric("impressions_total"))  # noqa: B023
    trainer = deployment.start("train")
    clicks = C if change in ("none", "outage") else JAVA
    log.write(6, (C, clicks, C), lost=3 if change == "outage" else None).write(12, (C, clicks, C))
    end = START + log.minutes * MINUTE
    closing = [
        ({"impression_id": f"none{time}", "timestamp": time}, partition)
        for time in range(end, end + 10 * MINUTE, 5 * SECOND)
        for partition in range(4)
    ]
    for topic in log.topics[1:]:
        deployment.send(topic, closing)

    report = deployment.replay("--flush")
    assert bool(report["impressions"]["skipped"]) == (change == "outage")
    deployment.learns_all_of(trainer, report)
    for worker in workers:
        assert (f"share of {log.topics[1]}" in worker.log) == (change != "mixed")
        assert (f"reading all of {log.topics[1]}" in worker.log) == (change != "none")
        assert f"reading all of {log.topics[2]}" not in worker.log
    read = sum(worker.metric("confirmations_total") for worker in workers)
    assert read <= sum(report["confirmations"].values())
    values = [message.value() for message in deployment.read(f"{deployment.name}.examples")]
    headers, _ = frames.read_headers(Blobs.of(values))
    marks = headers[headers["kind"] >= frames.MARK]
    assert 0.8 < marks["second"].sum() / marks["first"].sum() < 1.2  # the gate's coverage
