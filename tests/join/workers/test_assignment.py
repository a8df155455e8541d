"""Two workers on real Kafka. The oracle is a replay, which reads every partition."""

import json
from zlib import crc32

import numpy as np
import pytest
from confluent_kafka import Producer

from stream_ftrl.batches import ALL_TIME, Side
from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.errors import SettingsError
from stream_ftrl.join.feed import Bounds
from stream_ftrl.join.opening import FeedOpener
from stream_ftrl.join.workers import frames
from stream_ftrl.join.workers.assignment import Assignment, check_copartitioned
from stream_ftrl.join.workers.merger import examples_topic
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.sources.kafka.source import partition_at, slot_of
from stream_ftrl.sources.kafka.topics import TopicOffsets
from tests.harness import until

START = 1_700_000_100_000
# Of 6,000. Those of the first window after a takeover are not counted as due.
COUNTED_CLICKS = 4800
PARTITIONS = 4


class Log:
    """Simulated impressions, ten a second. Most have a beacon, and half a click."""

    def __init__(self, deployment, copartitioned):
        self.deployment = deployment
        self.minutes = 0
        self.clicked = set()
        self.topics = [f"{deployment.name}.{side.label}" for side in Side]
        for topic in self.topics:
            deployment.cluster.ensure_topic(topic, PARTITIONS, {"retention.ms": "-1"})
        deployment.configure(
            only_if={"topic": self.topics[2]},
            join={"window": "3m", "grace": "2m", "copartitioned": copartitioned},
            sampling={"negative_rate": 0.5},
            kafka={"heartbeat.interval.ms": 200},
        )
        self._random = np.random.default_rng(1)

    def write(self, minutes, slow=0, lost=(), late=0, used=PARTITIONS):
        """Add traffic to the first `used` partitions.

        A `slow` share of the clicks takes minutes, and lands in the other worker's partitions.
        The clicks of the `lost` partitions never arrive. A `late` share of the unclicked
        impressions is dated far back.
        """
        events = [], [], []
        for number in range(600 * self.minutes, 600 * (self.minutes + minutes)):
            name = f"i{number}"
            time = START + 100 * number
            home = crc32(name.encode()) % used
            seen, clicked, delay, site, odd = self._random.random(5)
            shown = {"impression_id": name, "timestamp": time, "features": {"site": int(9 * site)}}
            if clicked >= 0.5 and odd < late:
                shown["timestamp"] -= 30 * MINUTE
            events[0].append((time, home, shown))
            time += int(5 * SECOND * delay)
            if seen < 0.9 or clicked < 0.5:
                events[2].append((time, home, {"impression_id": name, "timestamp": time}))
            if odd < slow:
                time += 90 * SECOND
                home = (home + 2) % PARTITIONS
            if clicked < 0.5:
                self.clicked.add(name)
            if clicked < 0.5 and home not in lost:
                events[1].append((time, home, {"impression_id": name, "timestamp": time}))
        producer = Producer(self.deployment.broker.properties)
        # Label events go first, so that running workers never find them idle behind impressions.
        for topic, records in zip(self.topics[::-1], events[::-1], strict=True):
            for time, home, event in sorted(records, key=lambda each: each[0]):
                key = event["impression_id"]
                producer.produce(topic, json.dumps(event), key, partition=home, timestamp=time)
            assert producer.flush(60) == 0
        self.minutes += minutes
        return self

    def start_workers(self):
        """Return two workers, once each has its half of the partitions."""
        workers = [self.deployment.start("join") for _ in range(2)]
        for worker in workers:
            worker.says(r"joining the partitions \d, \d\n")
        return workers

    def write_to_workers(self, minutes, **how):
        """Return two workers, which join nearly all of this traffic from their own partitions.

        Some is written first. Workers that found the topics empty would take them to be complete.
        """
        workers = self.write(2, **how).start_workers()
        self.write(minutes - 2, **how)
        return workers

    def close(self):
        """Add label events of no impression, so that the last windows close."""
        end = START + self.minutes * MINUTE
        closing = [
            ({"impression_id": f"none{time}", "timestamp": time}, partition)
            for time in range(end, end + 10 * MINUTE, 2 * SECOND)
            for partition in range(PARTITIONS)
        ]
        for topic in self.topics[1:]:
            self.deployment.send(topic, closing)

    def learnt_as_by_a_replay(self):
        """Check the digest of `train`, and return the replay's report."""
        self.close()
        trainer = self.deployment.start("train")
        report = self.deployment.replay("--flush")
        self.deployment.learns_all_of(trainer, report)
        return report

    def merged(self):
        """Return the counts that `train` has at the end of the examples topic."""
        spec = examples_topic(self.deployment.settings)
        feed = FeedOpener(spec, self.deployment.cluster, Bounds(flush=True)).at(ALL_TIME)
        while feed.next() is not None:
            pass
        feed.close()
        return feed.stats()


def test_slow_clicks_in_other_partitions_are_all_learnt(deployment):
    log = Log(deployment, copartitioned=False)
    log.write_to_workers(20, slow=0.25)
    report = log.learnt_as_by_a_replay()
    stats = log.merged()
    assert report["impressions"]["positive"] == pytest.approx(6000, rel=0.03)
    assert stats.impressions["positive"] == report["impressions"]["positive"]
    assert stats.clicks_covered / stats.clicks_due == pytest.approx(1, abs=0.02)
    assert stats.reported is None


def test_the_promise_gives_the_same_model_from_half_the_reading(deployment):
    log = Log(deployment, copartitioned=True)
    workers = log.write_to_workers(20)
    report = log.learnt_as_by_a_replay()
    for worker in workers:
        assert worker.metric("clicks_total") < 0.6 * sum(report["clicks"].values())
        assert worker.metric("confirmations_total") < 0.6 * sum(report["confirmations"].values())
    stats = log.merged()
    assert stats.clicks_due == stats.clicks_covered > COUNTED_CLICKS


def test_a_broken_promise_shows_in_the_coverage(deployment):
    log = Log(deployment, copartitioned=True)
    workers = log.write_to_workers(20, slow=0.25)
    log.close()
    workers[0].until(lambda: log.merged().clicks_due > COUNTED_CLICKS)
    stats = log.merged()
    assert stats.clicks_covered / stats.clicks_due == pytest.approx(0.76, abs=0.03)


def test_a_worker_without_impressions_leaves_the_coverage_true(deployment):
    log = Log(deployment, copartitioned=False)
    workers = log.write_to_workers(20, used=2)
    log.close()

    # Later marks correct a share of the clicks due that was estimated from old end offsets.
    def is_true():
        stats = log.merged()
        return COUNTED_CLICKS < stats.clicks_covered == pytest.approx(stats.clicks_due, rel=0.02)

    assert workers[0].until(is_true)


def through_an_outage_and_a_kill(deployment, copartitioned, lost):
    log = Log(deployment, copartitioned)
    deployment.configure(kafka={"session.timeout.ms": 4000, "transaction.timeout.ms": 8000})
    log.write(10)
    first, _ = log.start_workers()
    log.write(6, lost=lost)
    first.until(lambda: first.metric("impressions_total"))
    first.kill()
    deployment.start("join").says(r"joining the partitions \d, \d\n")
    return log.write(12)


def test_workers_and_a_kill_give_a_replay_through_an_outage(deployment):
    log = through_an_outage_and_a_kill(deployment, copartitioned=False, lost=[3])
    assert log.learnt_as_by_a_replay()["impressions"]["skipped"]


def test_under_the_promise_an_outage_gives_no_wrong_label(deployment):
    log = through_an_outage_and_a_kill(deployment, copartitioned=True, lost=range(PARTITIONS))
    log.close()

    def labels():
        values = [message.value() for message in deployment.read(f"{deployment.name}.examples")]
        examples = [value for value in values if value[5] < frames.MARK]
        return {json.loads(value[40:])["impression_id"]: value[5] for value in examples}

    until(lambda: any(int(name[1:]) > 600 * (log.minutes - 1) for name in labels()), poll=0.5)
    assert all(label == (name in log.clicked) for name, label in labels().items())


@pytest.mark.parametrize(("copartitioned", "fields"), [(False, "features"), (True, "all")])
def test_a_workers_problem_reaches_train(deployment, copartitioned, fields):
    log = Log(deployment, copartitioned)
    deployment.configure(examples={"fields": fields})
    workers = log.write_to_workers(20, late=0.5)
    log.close()
    problem = workers[0].until(lambda: log.merged().reported)
    assert problem.reason == "late_impressions"
    assert "too high" in problem.detail


def test_a_worker_refuses_when_a_topic_grows_and_at_its_next_start(deployment):
    log = Log(deployment, copartitioned=True)
    worker = deployment.start("join")
    worker.says("joining")
    deployment.cluster.grow_topic(log.topics[1], 5)
    cause = f"{log.topics[0]} has 4, {log.topics[1]} has 5, {log.topics[2]} has 4"
    assert cause in worker.ends(2)
    assert cause in deployment.cli("join", code=2).stderr


def extent(**counts):
    topics = ",".join(counts)
    slots = [slot_of(topics, name, n) for name, count in counts.items() for n in range(count)]
    zeros = np.zeros(max(slots) + 1, np.int64)
    return TopicOffsets(topics, None, zeros, zeros, np.sort(slots))


def test_each_topic_of_a_list_must_have_the_same_partitions():
    check_copartitioned([extent(web=4, app=4), extent(clicks=4)])
    with pytest.raises(SettingsError, match="web has 2, app has 2, clicks has 4"):
        check_copartitioned([extent(web=2, app=2), extent(clicks=4)])
    with pytest.raises(SettingsError, match="a has 4, b has 3"):
        check_copartitioned([extent(shown=4), extent(a=4, b=3)])


def test_lists_of_topics_pair_up_by_partition_number():
    shown = extent(web=4, app=4)
    clicks = extent(a=4, b=4, c=4)
    own = np.array([slot_of(shown.topic, name, 2) for name in ("web", "app")])
    slots = Assignment(own, True, shown.firsts).label_slots(shown, clicks)
    assert [partition_at(clicks.topic, slot) for slot in slots] == [("a", 2), ("b", 2), ("c", 2)]


def test_the_clicks_due_are_divided_as_the_impressions_are():
    shown = extent(shown=3)._replace(ends=np.array([170, 120, 110]))
    starts = np.full(3, 100)
    stats = JoinStats(clicks_due=1000)
    parts = [Assignment(np.array(own), False, starts) for own in ([0], [1, 2])]
    assert [each.own_stats(stats, shown).clicks_due for each in parts] == [700, 300]
