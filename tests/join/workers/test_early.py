"""The workers make the fresh layer's examples, on real Kafka."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from stream_ftrl import Scorer
from stream_ftrl.batches import ALL_TIME
from stream_ftrl.clock import Clock
from stream_ftrl.config.base import DAY, HOUR, MINUTE, SECOND
from stream_ftrl.config.times import wall_time
from stream_ftrl.join.workers import frames
from stream_ftrl.serving.scorer import source_of
from stream_ftrl.sources.kafka.log import TopicLog
from stream_ftrl.sources.kafka.watch import TopicWatch
from stream_ftrl.tools.simulate.traffic import paced
from stream_ftrl.trainer.assembly import live_feeds
from stream_ftrl.trainer.fresh.layer import FreshLayer
from tests.system.topics import FRESH, IN_ORDER
from tests.traffic import Traffic

QUICK_TO_NOTICE = {
    "session.timeout.ms": 3000,
    "heartbeat.interval.ms": 300,
    "transaction.timeout.ms": 5000,
}
NO_INPUTS = "--set=impressions.topic=no.such.impressions", "--set=clicks.topic=no.such.clicks"


@contextmanager
def traffic_with_a_past(deployment):
    """An exact label takes a minute, and the model has half a minute of them at the start."""
    deployment.configure(join={"window": "1m", "grace": "2s"}, fresh=FRESH, kafka=QUICK_TO_NOTICE)
    deployment.write([])
    traffic = Traffic(6, events_per_second=300, start=wall_time() - 90 * SECOND, window=2 * SECOND)
    stop = threading.Event()
    with ThreadPoolExecutor() as threads:
        writing = threads.submit(deployment.write, paced(traffic, stop=stop), IN_ORDER)
        try:
            yield
        finally:
            stop.set()
        writing.result()
    deployment.close_clicks(int(traffic.time_of(traffic.position)), 70 * SECOND, step=100)


def early_examples(deployment):
    """The partition, header and event of each that is committed."""
    topic, found = deployment.settings.early_topic, []
    for number in range(deployment.cluster.partition_count(topic)):
        with TopicLog(deployment.broker.properties, topic, partition=number) as log:
            for entry in log.read(*log.bounds()):
                [header] = np.frombuffer(entry.value[:40], frames.HEADER)
                if header["kind"] < frames.MARK:
                    found.append((number, header, json.loads(entry.value[40:])))
    return found


def test_a_trainer_without_inputs_finds_a_new_campaign_after_a_workers_kill(deployment):
    numbers, campaign = count(), {"features": {"field_02": "a new campaign"}}

    def campaign_is_served():
        """Shows it 20 times more, and 12 of those are clicked at once."""
        ids = [{"impression_id": f"c{next(numbers)}", "timestamp": wall_time()} for _ in range(20)]
        deployment.send(deployment.impressions.name, [(each | campaign, -1) for each in ids])
        deployment.send(deployment.clicks.name, [(each, -1) for each in ids[:12]])
        model = source_of(scorer).model
        features, _ = model._hasher.hash_with_names(json.dumps(campaign).encode())
        return model.weights.corrections.look_up(features.keys).item() > 0.5

    with traffic_with_a_past(deployment):
        deployment.configure(sampling={"negative_rate": 0.5})
        to_delete, worker = deployment.start("join"), deployment.start("join")
        for each in (to_delete, worker):
            each.says("joining the")
            each.says("making the early examples")
        trainer = deployment.start("train", *NO_INPUTS)
        trainer.until(lambda: trainer.metric("fresh_early_click_ratio"))
        before = len(worker.log)
        to_delete.kill()
        worker.until(lambda: "early examples of the partitions 0, 1, 2" in worker.log[before:])
        with Scorer.follow(f"{deployment.name}.weights", deployment.broker.properties) as scorer:
            trainer.until(campaign_is_served)
    deployment.learns_all_of(trainer, deployment.replay("--flush"))
    worker.stop()

    stored = early_examples(deployment)
    assert len({(number, header["offset"]) for number, header, _ in stored}) == len(stored)
    assert {tuple(event) for _, _, event in stored} == {("impression_id", "features")}
    assert deployment.cluster.retention(deployment.settings.early_topic) == HOUR


def test_restarts_lose_and_double_none_and_pass_over_a_backlog(deployment):
    def show(name, ago):
        start = wall_time() - ago
        events = [{"impression_id": f"{name}{n}", "timestamp": start + n} for n in range(30)]
        shown = [(each | {"features": {"a": 1}}, n % 3) for n, each in enumerate(events)]
        deployment.send(deployment.impressions.name, shown)
        deployment.close_clicks(start - 2 * SECOND, 5 * SECOND, step=100)
        return [each["impression_id"] for each in events]

    def stored():
        return sorted(event["impression_id"] for _, _, event in early_examples(deployment))

    def run_until(wanted, *settings):
        worker = deployment.start("join", *settings)
        worker.says("making the early examples")
        worker.until(lambda: set(wanted) <= set(stored()))
        worker.stop()

    deployment.configure(join={"outage_guard": False}, fresh=FRESH)
    deployment.write([])
    show("backlog", DAY)
    first = show("first", 3 * HOUR)
    run_until(first, "--set=join.window=1h")
    show("missed", 2 * HOUR)  # with the default window, the layer reads back one hour
    second = show("second", 30 * MINUTE)
    run_until(second)
    group = f"stream-ftrl.{deployment.name}.join.early"
    deployment.cluster.client.delete_consumer_groups([group])[group].result()
    third = show("third", 10 * MINUTE)
    run_until(third)
    assert stored() == sorted(first + second + third)


def test_a_failure_of_the_early_side_stops_neither_worker_nor_trainer(deployment):
    deployment.load(5000, events_per_second=10)
    deployment.configure(fresh=FRESH)
    topic = deployment.settings.early_topic
    worker = deployment.start("join", "--set=fresh.enabled=false")
    worker.says("joining")
    trainer = deployment.start("train", *NO_INPUTS)
    trainer.says(f"layer is off: the topic {topic} does not exist. Start the workers with fresh")
    trainer.until(lambda: trainer.metric("fresh_state", state="unavailable"))
    worker.stop()

    deployment.cluster.ensure_topic(topic, 5, {"retention.ms": HOUR})
    worker = deployment.start("join")
    worker.says("no early examples are made for now, .* needs exactly the 3")
    deployment.learns_all_of(trainer, deployment.replay("--flush"))
    worker.says("joining")
    worker.stop()


@pytest.fixture
def layer_behind_workers(deployment):
    deployment.configure(fresh=FRESH)
    settings, cluster, clock, now = deployment.settings, deployment.cluster, Clock(), [0.0]
    clock.monotonic = lambda: now[0]
    for topic in (settings.topic("examples"), settings.early_topic):
        cluster.ensure_topic(topic, 3, {})
    watch = partial(TopicWatch, settings.client)
    with closing(live_feeds(settings, cluster, from_workers=True).at(ALL_TIME)) as feed:
        main = SimpleNamespace(feed=feed, caught_up=True, is_holding=False)
        early = live_feeds(settings.early(), cluster, from_workers=True).at
        with closing(FreshLayer(settings, early, watch, clock, main)) as layer:

            def state_after(seconds):
                now[0] += seconds
                layer.step(None)
                return layer.stats().state

            yield state_after


def test_a_topic_that_no_worker_writes_is_named(deployment, layer_behind_workers, caplog):
    assert layer_behind_workers(1) == layer_behind_workers(20) == "rebuilding"
    assert layer_behind_workers(20) == "unavailable"
    assert f"nothing is written to {deployment.settings.early_topic}. Start the" in caplog.text
