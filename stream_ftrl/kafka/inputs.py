"""What the brokers say of a topic: its offsets, their times, its id and its retention."""

import time
from typing import Any, NamedTuple

import numpy as np
from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import OffsetSpec

from stream_ftrl.batches import NO_TIMESTAMP, Ints
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.kafka.failures import explain, is_moving, is_outage
from stream_ftrl.kafka.slots import partition_at, slot_of
from stream_ftrl.kafka.source import TopicSource
from stream_ftrl.kafka.topics import Cluster


class MissingTopicError(StreamFtrlError):
    pass


class TopicOffsets(NamedTuple):
    """Offsets, one for each slot. Those of a slot that has no partition are 0."""

    topic: str
    id: str | None
    firsts: Ints
    ends: Ints
    slots: Ints
    """Those that have a partition."""


class InputTopics(Cluster):
    def source(self, topic: str, partitions: int, keys: bool, bounded: bool) -> TopicSource:
        return TopicSource(self.properties, topic, partitions, keys, bounded)

    def extent(self, topic: str, stable: bool = False) -> TopicOffsets:
        """Stable ends stop at open transactions. The others are the high watermarks."""
        found: list[int] = []
        for name in topic.split(","):
            if not (count := self.partition_count(name)):
                raise MissingTopicError(
                    str(explain(KafkaError(KafkaError.UNKNOWN_TOPIC_OR_PART), name))
                )
            found += (slot_of(topic, name, number) for number in range(count))
        slots, ids = np.sort(found), list(map(self.topic_id, topic.split(",")))
        firsts, _ = self._look_up(topic, slots, OffsetSpec.earliest())  # type: ignore[no-untyped-call]
        ends, _ = self._look_up(topic, slots, OffsetSpec.latest(), stable)  # type: ignore[no-untyped-call]
        known = ",".join(filter(None, ids)) or None
        return TopicOffsets(topic, known, firsts.clip(0), ends.clip(0), slots)

    def offsets_at(self, extent: TopicOffsets, since: int) -> Ints:
        """Each partition's first record with a timestamp from `since` on, or else its end."""
        spec = OffsetSpec.for_timestamp(max(since, 0))
        offsets, _ = self._look_up(extent.topic, extent.slots, spec)
        return np.where(offsets < 0, extent.ends, np.minimum(offsets, extent.ends))

    def oldest_times(self, extent: TopicOffsets) -> Ints:
        """The timestamp of each partition's first record, or NO_TIMESTAMP if it is empty."""
        offsets, times = self._look_up(extent.topic, extent.slots, OffsetSpec.for_timestamp(0))
        return np.where(offsets < 0, NO_TIMESTAMP, times)

    def newest_time(self, extent: TopicOffsets) -> int:
        """The highest timestamp, or NO_TIMESTAMP. It is found by bisection, since asking for it
        needs ListOffsets v7, without which some brokers answer with the oldest."""
        found, beyond = NO_TIMESTAMP, 2**44
        while beyond - found > 1:
            middle = (found + beyond) // 2
            spec = OffsetSpec.for_timestamp(middle)
            offsets, times = self._look_up(extent.topic, extent.slots, spec)
            if len(later := times[(offsets >= 0) & (times >= middle)]):
                found = int(later.max())
            else:
                beyond = middle
        return found

    def retention(self, topic: str) -> int | None:
        """Milliseconds for which records stay. None if they stay for ever, or we may not know."""
        limits = [
            int(config.get("retention.ms", -1))
            for config in map(self.config, topic.split(","))
            if "delete" in config.get("cleanup.policy", "delete")
        ]
        return min((limit for limit in limits if limit >= 0), default=None)

    def _look_up(
        self, topic: str, slots: Ints, spec: Any, stable: bool = False
    ) -> tuple[Ints, Ints]:
        wanted = dict.fromkeys((TopicPartition(*partition_at(topic, slot)) for slot in slots), spec)
        level = IsolationLevel.READ_COMMITTED if stable else IsolationLevel.READ_UNCOMMITTED
        deadline = time.monotonic() + self.timeout
        while True:
            try:
                answers = self.client.list_offsets(
                    wanted, isolation_level=level, request_timeout=self.timeout
                )
                found = [answers[partition].result() for partition in wanted]
                offsets, times = np.full((2, slots[-1] + 1), -1)
                offsets[slots], times[slots] = zip(
                    *((f.offset, f.timestamp) for f in found), strict=True
                )
                return offsets, times
            except KafkaException as failure:
                error = failure.args[0]
            if not (is_moving(error) or is_outage(error)) or time.monotonic() > deadline:
                raise explain(error, topic, "Describe")
            time.sleep(0.1)
            list(map(self.partition_count, topic.split(",")))  # renews the client's metadata
