"""Reads chosen partitions of an input from chosen offsets, in batches.

An input is one topic, or several that are read as one and whose names are joined by commas. A
*slot* is the number of a (topic, partition) pair within the input: of T topics, partition p of
topic t has the slot p T + t. With one topic, a slot is just a partition's number. Growing a topic
moves no slot, so checkpoints can store them. If the topics differ in size, some slots are unused.

The caller says which partitions to read and from where, so no consumer group assigns them. The join
needs all partitions to advance together, so one that is far ahead is paused: see `throttle`.
"""

from collections.abc import Sequence

import numpy as np
from confluent_kafka import KafkaError, KafkaException, TopicPartition

from stream_ftrl.batches import Bools, Ints, Records
from stream_ftrl.errors import GapError, UnreachableError
from stream_ftrl.sources.kafka.client import Properties, connect, consumer
from stream_ftrl.sources.kafka.failures import explain, is_passing
from stream_ftrl.sources.kafka.fetching import FIRST_FETCH_BYTES, FetchSizer
from stream_ftrl.sources.kafka.native import (
    READ_BYTES,
    READ_RECORDS,
    RECORD_OVERHEAD,
    BatchReader,
    Notice,
)

_QUEUED = 2**26  # bytes in all: a partition with more than its even part in memory is paused
_FETCH_BYTES = 24 * 2**20  # of all partitions together
_PARTITION_FETCH_BYTES = 2**20  # well below a partition's part of the queue, so pauses are rare
# Seconds of waiting without a record, for a source that has an end.
_PROBE_SECONDS = 10  # after each of these, it asks whether any broker answers
_MOST_SILENT_SECONDS = 120  # a client takes a minute to drop a connection that has gone silent
_DEFAULTS = {
    "fetch.wait.max.ms": 50,
    # librdkafka fetches ahead until it holds this much, after decompression.
    "queued.max.messages.kbytes": 2 * READ_BYTES // 1024,
    "queued.min.messages": 2 * READ_RECORDS,
}


def slot_of(topics: str, topic: str, partition: int) -> int:
    """Return the slot of a partition of `topic`, which is one of `topics`."""
    names = topics.split(",")
    return partition * len(names) + names.index(topic)


def partition_at(topics: str, slot: int) -> tuple[str, int]:
    """Return the topic and partition that a slot stands for."""
    names = topics.split(",")
    return names[slot % len(names)], int(slot) // len(names)


class TopicSource:
    """One consumer's partitions of an input.

    They are counted from 0 in the order in which they were added. Arrays have an element for each,
    and records carry that index as their partition. A bounded source gives nothing from `ends` on.
    Keys are read only if asked for.
    """

    may_stall = False

    def __init__(
        self,
        properties: Properties,
        topic: str,
        partitions: int,
        keys: bool,
        bounded: bool,
        brokers: int = 1,
    ) -> None:
        self.name = topic
        self.schema_headers = False
        """Whether a schema id in a record's header is put in front of its value."""
        self.slots: Ints = np.zeros(0, np.int64)
        """The slot of each partition."""
        self.positions: Ints = np.zeros(0, np.int64)
        """The offsets that are read next."""
        self.ends: Ints = np.zeros(0, np.int64)
        self.goals: Ints | None = None
        """The offsets that progress is measured to, if not `ends`."""
        self._starts = np.zeros(0, np.int64)
        self._index_of_slot = np.zeros(0, np.int64)
        self._reading = np.zeros(0, np.bool_)
        self._last_read = np.zeros(0, np.int64)
        """How many bytes the last read gave of each partition."""
        self._most_queued = _QUEUED // partitions
        self._bounded = bounded
        self._properties = properties
        self._silent_seconds = 0.0
        fetch_bytes = min(_FETCH_BYTES // partitions, _PARTITION_FETCH_BYTES)
        self._consumer = consumer(
            {**_DEFAULTS, "max.partition.fetch.bytes": fetch_bytes, **properties},
            enable_partition_eof=True,
            auto_offset_reset="error",
        )
        self._reader = BatchReader(self._consumer, topic.split(","), keys)
        self._fetch_sizer = None
        if "fetch.max.bytes" not in properties:
            self._fetch_sizer = FetchSizer(min(brokers, partitions))
            self._reader.limit_fetches(FIRST_FETCH_BYTES)

    @property
    def exhausted(self) -> Bools:
        """Which partitions have been read up to their ends."""
        return self.positions >= self.ends

    @property
    def topics(self) -> list[str]:
        """The topic of each partition."""
        names = self.name.split(",")
        return [names[slot % len(names)] for slot in self.slots.tolist()]

    @property
    def lag(self) -> int:
        """How many offsets are left before the ends."""
        return int(np.maximum(self.ends - self.positions, 0).sum())

    @property
    def progress(self) -> float | None:
        """The fraction of the way from the starts to the goals. None if there is no way to go."""
        goals = self.ends if self.goals is None else self.goals
        total = (goals - self._starts).sum()
        done = (np.minimum(self.positions, goals) - self._starts).sum()
        return float(done / total) if total > 0 else None

    def aim_at(self, goals: Ints) -> None:
        self.goals = goals

    def locate(self, partition: int, offset: int) -> str:
        """Return a record's topic, partition and offset as text, for a message."""
        topic, number = partition_at(self.name, self.slots[partition])
        return f"{topic}, partition {number}, offset {offset}"

    def add(self, slots: Sequence[int] | Ints, offsets: Ints, ends: Ints) -> None:
        """Start reading the partitions in these slots from these offsets. Paused ones resume."""
        self.slots = np.append(self.slots, slots).astype(np.int64)
        self.positions = np.append(self.positions, offsets)
        self.ends = np.append(self.ends, ends)
        self._starts = np.append(self._starts, offsets)
        self._reading = np.append(self._reading, np.zeros(len(offsets), np.bool_))
        self._index_of_slot = np.zeros(self.slots.max(initial=0) + 1, np.int64)
        self._index_of_slot[self.slots] = np.arange(len(self.slots))
        self._read_only(np.ones_like(self._reading))

    def throttle(self, queued: Ints, blocking: Bools) -> None:
        """Pause the partitions that have too many bytes `queued`, unless the join waits for them.

        Pausing throws away what was fetched ahead, so a partition stays paused until half is gone.
        """
        most = _QUEUED // len(queued) + 1
        # `queued` and `blocking` do not know of the last read yet.
        just_read = np.pad(self._last_read, (0, len(queued) - len(self._last_read)))
        has_capacity = queued + just_read < np.where(self._reading, most, most // 2)
        awaited = blocking & (just_read < most)
        self._read_only(has_capacity | awaited)
        self._most_queued = most
        self._last_read = just_read[:0]

    def read(self, timeout: float) -> Records:
        """Return the next batch, for which it waits up to `timeout` seconds, and move on."""
        records, notices = self._reader.read(
            timeout,
            len(self._index_of_slot),
            2 * self._most_queued,
            self.slots[~self._reading],
            self.schema_headers,
        )
        if self._bounded:
            self._note_wait(timeout, records)
        if self._fetch_sizer and records.size:
            self._reader.limit_fetches(self._fetch_sizer.size_after(records))
        records = records._replace(partitions=self._index_of_slot[records.partitions])
        sizes = records.sizes + RECORD_OVERHEAD
        self._last_read = np.bincount(records.partitions, sizes, len(self.positions)).astype(int)
        wanted = records.offsets >= self.positions[records.partitions]
        np.maximum.at(self.positions, records.partitions, records.offsets + 1)
        for notice in notices:
            self._handle(notice)
        if self._bounded:
            wanted &= records.offsets < self.ends[records.partitions]
            np.minimum(self.positions, self.ends, out=self.positions)
        return records if wanted.all() else records.take(wanted)

    def commit(self, offsets: Ints) -> None:
        """Commit offsets to the group, without waiting. Only lag tools read them."""
        partitions = self._at(np.ones(len(offsets), np.bool_), offsets)
        self._consumer.commit(offsets=partitions, asynchronous=True)

    def close(self) -> None:
        self._consumer.close()

    def _note_wait(self, timeout: float, records: Records) -> None:
        """Raise `UnreachableError` if records that are known to be there do not come."""
        before = self._silent_seconds
        is_awaiting = (self._reading & ~self.exhausted).any() and not records.size
        self._silent_seconds = before + timeout if is_awaiting else 0.0
        if self._silent_seconds > _MOST_SILENT_SECONDS:
            raise UnreachableError(
                f"Kafka has given no record of {self.name} for {_MOST_SILENT_SECONDS}s. "
                "Check that the topic still exists, and that each partition has a leader."
            )
        if self._silent_seconds // _PROBE_SECONDS > before // _PROBE_SECONDS:
            connect(self._properties)

    def _read_only(self, wanted: Bools) -> None:
        """Fetch the wanted partitions, each from its position, and no others."""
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
        """Return the chosen partitions at their offsets, as the consumer takes them."""
        partitions = []
        for index in np.flatnonzero(chosen).tolist():
            topic, number = partition_at(self.name, self.slots[index])
            partitions.append(TopicPartition(topic, number, int(offsets[index])))
        return partitions

    def _handle(self, notice: Notice) -> None:
        """Move a partition to the end that it reports, or raise an error that will not pass."""
        error = notice.error
        if error.code() == KafkaError._PARTITION_EOF:  # only this steps over transaction markers
            index = self._index_of_slot[notice.slot]
            self.positions[index] = max(self.positions[index], notice.offset)
        elif error.code() == KafkaError._AUTO_OFFSET_RESET:
            topic, number = partition_at(self.name, notice.slot)
            offset = self.positions[self._index_of_slot[notice.slot]]
            raise GapError(f"partition {number} of {topic} no longer holds offset {offset}")
        elif not is_passing(error):  # the watch finds a topic that is really gone
            raise explain(error, self.name, "Read")
