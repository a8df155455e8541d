"""Writes impressions and clicks to their topics, as an ad server would."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from stream_ftrl.kafka.client import Properties
from stream_ftrl.kafka.sender import Sender
from stream_ftrl.kafka.topics import Cluster
from stream_ftrl.simulate.messages import EventBatch

_PARTITIONERS = {"murmur2": "murmur2_random", "crc32": "consistent_random"}


class Topic(NamedTuple):
    name: str
    partitioner: Literal["murmur2", "crc32"] = "murmur2"
    """Java clients place keys by murmur2, and librdkafka by CRC32."""
    partitions: int = 4
    """For a topic that has to be made."""
    retention_ms: int = -1
    """For a topic that has to be made. Kafka ages records by timestamp, and these may be old."""


def produce(
    properties: Properties, batches: Iterable[EventBatch], impressions: Topic, clicks: Topic
) -> tuple[int, int]:
    """Write every batch, with event times as timestamps. Returns how many each topic got."""
    senders, counts = [_open(properties, topic) for topic in (impressions, clicks)], [0, 0]
    for batch in batches:
        for side, (keys, values, times) in enumerate((batch.impressions, batch.clicks)):
            for key, value, time in zip(keys, values, times.tolist(), strict=True):
                senders[side].send(key, value, timestamp=time)
            senders[side].poll()
            counts[side] += len(times)
    for sender in senders:
        sender.flush()
    return counts[0], counts[1]


def _open(properties: Properties, topic: Topic) -> Sender:
    config = {"retention.ms": str(topic.retention_ms), "message.timestamp.type": "CreateTime"}
    Cluster(properties).ensure_topic(topic.name, topic.partitions, config)
    return Sender(properties, topic.name, partitioner=_PARTITIONERS[topic.partitioner])
