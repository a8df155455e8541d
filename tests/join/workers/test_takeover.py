"""A worker in this process, whose clients can be counted and whose brokers can be upgraded."""

from stream_ftrl.batches import ALL_TIME
from stream_ftrl.join.inputs import event_topics
from stream_ftrl.join.opening import FeedOpener
from stream_ftrl.join.workers import frames
from stream_ftrl.join.workers.takeover import Takeover
from stream_ftrl.sources.kafka import client
from stream_ftrl.sources.kafka.member import Progress
from stream_ftrl.sources.schemas.transcoder import Transcoder


def takeover_of(deployment):
    deployment.write([])
    feeds = FeedOpener(event_topics(deployment.settings, Transcoder), deployment.cluster)
    return Takeover(deployment.settings, feeds, ALL_TIME.start, accept_gap=False)


def test_one_client_finds_all_last_marks_and_the_group_is_polled_meanwhile(deployment, monkeypatch):
    takeover, topic = takeover_of(deployment), f"{deployment.name}.examples"
    deployment.cluster.ensure_topic(topic, 12, {})
    for number in range(10):  # of falling lengths, so that no partition's end serves the next
        marks = [frames.mark_frame(n, number, 0, 0, 0, True) for n in range(10 - number)]
        deployment.send(topic, [(record, number) for record in [*marks, b"no mark"]])
    clients, polls, build = [], [], client._build
    monkeypatch.setattr(client, "_build", lambda *given: clients.append(1) or build(*given))

    committed = dict.fromkeys(range(12)) | {3: Progress(77, 88)}
    recalled = takeover.recall(committed, lambda: polls.append(1))
    assert recalled == committed | {n: Progress(n, 9 - n) for n in range(10) if n != 3}
    assert (len(clients), len(polls)) == (1, 11)
