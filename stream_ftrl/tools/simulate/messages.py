"""Writes simulated events to two JSON Lines files, or to their topics as an ad server would."""

import gzip
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, Protocol

import numpy as np

from stream_ftrl.batches import Blobs, Ints, Records
from stream_ftrl.output_files import whole_file
from stream_ftrl.sources.kafka.client import Properties, Sender
from stream_ftrl.sources.kafka.topics import Cluster


class Messages(NamedTuple):
    keys: Sequence[bytes]
    values: Sequence[bytes]
    times: Ints

    @property
    def size(self) -> int:
        return len(self.times)

    def records(self, first_offset: int = 0) -> Records:
        """These messages as a reader would find them in partition 0."""
        offsets = first_offset + np.arange(self.size)
        keys, values = Blobs.of(self.keys), Blobs.of(self.values)
        return Records(np.zeros_like(offsets), offsets, self.times, keys, values)


class EventBatch(Protocol):
    """The impressions and the clicks of one batch of time, each in time order."""

    @property
    def impressions(self) -> Messages: ...

    @property
    def clicks(self) -> Messages: ...


def write_lines(batches: Iterable[EventBatch], impressions: Path, clicks: Path) -> tuple[int, int]:
    """Write both streams as JSON Lines, gzipped if the name ends in `.gz`. Returns their sizes."""
    shown = clicked = 0
    with whole_file(impressions) as impression_file, whole_file(clicks) as click_file:
        with (
            _compressing(impression_file, impressions) as impression_lines,
            _compressing(click_file, clicks) as click_lines,
        ):
            for batch in batches:
                impression_lines.write(b"\n".join([*batch.impressions.values, b""]))
                click_lines.write(b"\n".join([*batch.clicks.values, b""]))
                shown += batch.impressions.size
                clicked += batch.clicks.size
        impression_file.flush()  # if this fails, the clicks must not be replaced either
    return shown, clicked


def _compressing(file: BinaryIO, path: Path) -> AbstractContextManager[BinaryIO | gzip.GzipFile]:
    if path.suffix == ".gz":
        return gzip.GzipFile(path, "wb", compresslevel=1, fileobj=file)
    return nullcontext(file)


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
