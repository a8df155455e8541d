"""Brokers that begin or cease to give topic ids, as in an upgrade, and topics that are replaced."""

import threading
from contextlib import closing

import pytest
from confluent_kafka import Consumer, TopicPartition

from stream_ftrl.batches import ALL_TIME, Side
from stream_ftrl.errors import GapError, StreamFtrlError
from stream_ftrl.join.inputs import event_topics
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.join.opening import FeedOpener
from stream_ftrl.join.workers.takeover import Takeover
from stream_ftrl.join.workers.worker import Worker
from stream_ftrl.metrics.service import StatusHolder
from stream_ftrl.snapshots.manifests import CheckpointInfo
from stream_ftrl.sources.kafka.member import Progress
from stream_ftrl.sources.kafka.topics import Cluster, KnownId
from stream_ftrl.sources.kafka.watch import TopicWatch
from stream_ftrl.sources.kafka.writer import Writer
from stream_ftrl.sources.schemas.transcoder import Transcoder
from tests.harness import until


@pytest.fixture
def ids(deployment, monkeypatch):
    """The id that brokers give for each topic. At first they give none."""
    given = {}
    deployment.write([])
    monkeypatch.setattr(Cluster, "topic_id", lambda _, name: given.get(name))
    return given


def feeds_of(deployment):
    return FeedOpener(event_topics(deployment.settings, Transcoder), deployment.cluster)


def test_only_two_known_ids_that_differ_are_a_replacement():
    known = KnownId(None)
    seen = [None, "a", "a", None, "b", "b"]
    assert list(map(known.replaced_by, seen)) == [False, False, False, False, True, True]


def test_an_input_of_two_topics_has_no_id_until_both_have_one(deployment, ids):
    first, second = deployment.impressions.name, deployment.clicks.name
    ids[first] = "a"
    assert deployment.cluster.extent(f"{first},{second}").id is None
    ids[second] = "b"
    assert deployment.cluster.extent(f"{first},{second}").id == "a,b"


def test_a_writer_sees_a_replacement_and_no_upgrade(deployment, ids):
    topic = f"{deployment.name}.checkpoints"
    with Writer(deployment.broker.properties, deployment.name) as writer:
        for given, replaced in [("a", []), (None, []), ("b", [topic])]:
            ids[topic] = given
            assert writer.replaced() == replaced


def test_a_watch_sees_a_replacement_after_an_upgrade(deployment, ids):
    topic = deployment.clicks.name
    ids[topic] = "a"
    with closing(TopicWatch(deployment.broker.properties, [(topic, None)], 100)) as watch:
        until(watch.latest)
        ids[topic] = "b"
        with pytest.raises(GapError, match="made again"):
            until(lambda: not watch.latest(), seconds=10)


@pytest.mark.parametrize(("committed", "now"), [("None None", "c"), ("i c", None), ("i c", "c")])
def test_a_takeover_sees_a_replacement_and_no_upgrade(deployment, ids, committed, now):
    takeover = Takeover(deployment.settings, feeds_of(deployment), ALL_TIME.start, False)
    clicks = deployment.clicks.name
    ids[clicks] = now
    takeover.open({0: Progress(0, 1, committed)}).feed.close()
    ids[clicks] = "other"
    with pytest.raises(GapError, match=f"{clicks} is not the one"):
        takeover.open({0: Progress(0, 1, "None c")})


@pytest.mark.parametrize(("saved", "lost"), [(None, []), ("other", [Side.CLICKS])])
def test_a_gap_that_is_accepted_loses_no_clicks_to_an_upgrade(
    deployment, ids, monkeypatch, saved, lost
):
    shown, clicks = deployment.impressions.name, deployment.clicks.name
    ids |= {shown: "new", clicks: "c"}
    inputs = [(shown, "old"), (clicks, saved)]
    info = CheckpointInfo(clock=1, examples=0, features=0, settings={}, inputs=inputs)
    sides = []
    monkeypatch.setattr(Joiner, "lose", lambda _, side, _until: sides.append(side))
    feeds_of(deployment).resume(info, {}, accept_gap=True).close()
    assert sides == lost


def test_a_worker_commits_the_ids_of_an_upgrade_and_sees_a_later_replacement(deployment, ids):
    settings, examples = deployment.settings, f"{deployment.name}.examples"
    worker = Worker(settings, ALL_TIME.start, False, StatusHolder(settings, "", logged=False))
    group = Consumer(settings.client | {"group.id": f"stream-ftrl.{deployment.name}.join"})

    def committed_ids():
        [found] = group.committed([TopicPartition(deployment.impressions.name, 0)], 30)
        return (found.metadata or "").partition(" ")[2]

    stop = threading.Event()
    thread = threading.Thread(target=worker.run, args=[stop])
    thread.start()
    try:
        until(lambda: committed_ids() == "None None")
        ids |= {deployment.impressions.name: "i", deployment.clicks.name: "c", examples: "e"}
        until(lambda: committed_ids() == "i c", seconds=30)
    finally:
        stop.set()
        thread.join()
        group.close()
    worker._check_examples_topic()
    ids[examples] = "other"
    with pytest.raises(StreamFtrlError, match="deleted and made again"):
        worker._check_examples_topic()
