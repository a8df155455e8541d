"""Reads chosen partitions of one topic from chosen offsets, in batches."""

from collections.abc import Sequence

import numpy as np
from confluent_kafka import KafkaError, KafkaException, TopicPartition

from stream_ftrl.batches import Bools, Ints, Records
from stream_ftrl.errors import GapError
from stream_ftrl.sources.kafka.client import Properties, consumer
from stream_ftrl.sources.kafka.failures import explain, is_passing
from stream_ftrl.sources.kafka.native import BatchReader, Notice

# MERGED: Several topics read as one. Their names are joined by commas, and their partitions interleaved.
#
# Of T topics, partition p of topic t has the *slot* p T + t. Growing a topic moves no slot.


def slot_of(topics: str, topic: str, partition: int) -> int:
    names = topics.split(",")
    return partition * len(names) + names.index(topic)


def partition_at(topics: str, slot: int) -> tuple[str, int]:
    names = topics.split(",")
    return names[slot % len(names)], int(slot) // len(names)


_PARTS = 16
_QUEUED = 131_072  # records in all: a partition with more than its share in memory is paused
_FETCH_BYTES = 24 * 2**20  # of all partitions together
_PARTITION_FETCH_BYTES = 2**20  # well below a share of the queue, so that pauses are rare
_DEFAULTS = {"fetch.wait.max.ms": 50, "queued.max.messages.kbytes": 32_768}


class TopicSource:
    """Its partitions are counted from 0, in the order in which they were added."""

    def __init__(
        self, properties: Properties, topic: str, partitions: int, keys: bool, bounded: bool
    ) -> None:
        """A bounded source gives nothing from `ends` on. Keys are read only if asked for."""
        self.name, self._bounded = topic, bounded
        self.schema_headers = False
        """Whether a schema id in a record's header is put in front of its value."""
        self._parts = _PARTS
        """How many times 1,024 records one read may give."""
        share = {
            "max.partition.fetch.bytes": min(_FETCH_BYTES // partitions, _PARTITION_FETCH_BYTES)
        }
        self._consumer = consumer(
            {**_DEFAULTS, **share, **properties},
            enable_partition_eof=True,
            auto_offset_reset="error",
        )
        self._reader = BatchReader(self._consumer, topic.split(","), keys)
        self.numbers: Ints = np.zeros(0, np.int64)
        """The slot of each partition."""
        self.positions, self.ends, self._starts = (np.zeros(0, np.int64) for _ in range(3))
        self.goals: Ints | None = None
        """The offsets that progress is measured to, if not `ends`."""
        self._reading = np.zeros(0, np.bool_)
        self._places, self._last_read = np.zeros((2, 0), np.int64)
        self._share = _QUEUED

    @property
    def exhausted(self) -> Bools:
        return self.positions >= self.ends

    @property
    def lag(self) -> int:
        return int(np.maximum(self.ends - self.positions, 0).sum())

    @property
    def progress(self) -> float | None:
        goals = self.ends if self.goals is None else self.goals
        total = (goals - self._starts).sum()
        done = (np.minimum(self.positions, goals) - self._starts).sum()
        return float(done / total) if total > 0 else None

    def aim_at(self, goals: Ints) -> None:
        self.goals = goals

    def read_less(self) -> None:
        self._parts = 2

    def place(self, partition: int, offset: int) -> str:
        return "{}, partition {}, offset {}".format(
            *partition_at(self.name, self.numbers[partition]), offset
        )

    def add(self, numbers: Sequence[int] | Ints, offsets: Ints, ends: Ints) -> None:
        self.numbers = np.append(self.numbers, numbers).astype(np.int64)
        self.positions = np.append(self.positions, offsets)
        self._starts, self.ends = np.append(self._starts, offsets), np.append(self.ends, ends)
        self._reading = np.append(self._reading, np.zeros(len(offsets), np.bool_))
        self._places = np.zeros(self.numbers.max(initial=0) + 1, np.int64)
        self._places[self.numbers] = np.arange(len(self.numbers))
        self._read_only(np.ones_like(self._reading))

    def clear(self) -> None:
        """Give up all partitions."""
        self._read_only(np.zeros_like(self._reading))
        self.numbers, self.positions, self.ends, self._starts = np.zeros((4, 0), np.int64)
        self._reading, self._last_read = self._reading[:0], self._last_read[:0]

    def throttle(self, queued: Ints, blocking: Bools) -> None:
        """Pausing throws away what was fetched ahead, so a partition stays paused for a while."""
        most = _QUEUED // len(queued) + 1
        # `queued` and `blocking` do not know of the last read yet.
        fresh = np.pad(self._last_read, (0, len(queued) - len(self._last_read)))
        room = np.where(self._reading, most, most // 2) > queued + fresh
        self._read_only(room | (blocking & (fresh < most)))
        self._share, self._last_read = most, fresh[:0]

    def read(self, timeout: float) -> Records:
        records, notices = self._reader.read(
            timeout, self._parts, len(self._places), 2 * self._share, self.schema_headers
        )
        records = records._replace(partitions=self._places[records.partitions])
        self._last_read = np.bincount(records.partitions, minlength=len(self.positions))
        wanted = records.offsets >= self.positions[records.partitions]
        np.maximum.at(self.positions, records.partitions, records.offsets + 1)
        for notice in notices:
            self._handle(notice)
        if self._bounded:
            wanted &= records.offsets < self.ends[records.partitions]
            np.minimum(self.positions, self.ends, out=self.positions)
        return records if wanted.all() else records.take(wanted)

    def commit(self, offsets: Ints) -> None:
        """For lag tools alone, so a failure is of no consequence."""
        partitions = self._at(np.ones(len(offsets), np.bool_), offsets)
        self._consumer.commit(offsets=partitions, asynchronous=True)

    def close(self) -> None:
        self._consumer.close()

    def _read_only(self, wanted: Bools) -> None:
        if self._bounded:
            wanted = wanted & ~self.exhausted
        try:
            if stopped := self._at(self._reading & ~wanted, self.positions):
                self._consumer.incremental_unassign(stopped)
            if started := self._at(wanted & ~self._reading, self.positions):
                self._consumer.incremental_assign(started)
        except KafkaException as failure:
            raise explain(failure.args[0], self.name, "Read") from None
        self._reading = wanted

    def _at(self, chosen: Bools, offsets: Ints) -> list[TopicPartition]:
        places = np.flatnonzero(chosen).tolist()
        return [
            TopicPartition(*partition_at(self.name, self.numbers[p]), int(offsets[p]))
            for p in places
        ]

    def _handle(self, notice: Notice) -> None:
        error, slot, offset = notice
        if error.code() == KafkaError._PARTITION_EOF:  # only this steps over transaction markers
            place = self._places[slot]
            self.positions[place] = max(self.positions[place], offset)
        elif error.code() == KafkaError._AUTO_OFFSET_RESET:
            topic, number = partition_at(self.name, slot)
            offset = self.positions[self._places[slot]]
            raise GapError(f"partition {number} of {topic} no longer holds offset {offset}")
        elif not is_passing(error):  # the watch finds a topic that is really gone
            raise explain(error, self.name, "Read")
