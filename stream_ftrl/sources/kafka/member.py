"""A worker's membership of its group, and the transactions that make its output count once.

The group only assigns partitions: the worker reads them with consumers of its own. Output and
progress are committed together, under the generation in which the partitions were assigned, so
Kafka refuses the work of a member that has since lost them.
"""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, Producer, TopicPartition

from stream_ftrl.sources.kafka.client import Properties, consumer, transactional_producer
from stream_ftrl.sources.kafka.failures import explain, is_refusal
from stream_ftrl.sources.kafka.source import partition_at, slot_of

_CALL_SECONDS = 10.0
# A dead worker holds up its partitions, and its open transaction the trainer, for this long.
_DEFAULTS = {"session.timeout.ms": 15_000, "transaction.timeout.ms": 15_000}
_WRITING = {"compression.type": "lz4", "linger.ms": 20, "queue.buffering.max.kbytes": 16_384}


class Progress(NamedTuple):
    offset: int
    watermark: int
    topic_ids: str = ""
    """Of the inputs, where they are known."""
    item: int = 0
    """How many items of the slate at the offset are done."""


class AssignmentLostError(Exception):
    """What was done since the last commit does not count."""


class GroupMember:
    def __init__(self, properties: Properties, group: str, source: str, target: str) -> None:
        self._properties, self._source, self._target = {**_DEFAULTS, **properties}, source, target
        self._group = group
        self._id = f"{group}.{secrets.token_hex(6)}"
        self._consumer = consumer(
            {"topic.metadata.refresh.interval.ms": 10_000, **self._properties},
            group_id=group,
            group_protocol="classic",
            partition_assignment_strategy="range",  # every rebalance then assigns all of them anew
        )
        self._producer: Producer | None = None
        self._in_transaction = False
        self._assigned: tuple[list[int], Any] | None = None
        self._taken: tuple[list[int], Any] | None = None
        self._consumer.subscribe(
            source.split(","), self._on_assign, self._on_revoke, self._on_revoke
        )

    def take_assignment(self, stop: threading.Event) -> dict[int, Progress | None]:
        """This member's partitions, with their committed progress. Empty if it has none now."""
        with self._failures():
            self._poll(0.2)
            self._taken = self._assigned
            if not (self._taken and self._taken[0]) or stop.is_set():
                return {}
            if self._producer is None:  # this ends any transaction of the one before
                properties = {**_WRITING, **self._properties}
                started = transactional_producer(properties, self._id, self._target)
                started.init_transactions(_CALL_SECONDS)
                self._producer = started
            wanted = [
                TopicPartition(*partition_at(self._source, number)) for number in self._taken[0]
            ]
            assigned = {}
            for found in self._consumer.committed(wanted, _CALL_SECONDS):
                if found.error:
                    raise KafkaException(found.error)
                watermark, _, ids = (found.metadata or "").partition(" ")
                watermark, _, item = watermark.partition("#")
                at = (
                    Progress(found.offset, int(watermark), ids, int(item or 0))
                    if watermark
                    else None
                )
                assigned[slot_of(self._source, found.topic, found.partition)] = at
            return dict(sorted(assigned.items()))

    def check_assignment(self) -> None:
        with self._failures():
            self._poll(0)
        if self._assigned is not self._taken:
            raise AssignmentLostError("the group has reassigned the partitions")

    def send(self, records: Iterator[tuple[int, bytes | None, bytes]]) -> None:
        """Add (partition, key, value) to the transaction."""
        assert self._producer is not None
        with self._failures():
            for partition, key, value in records:
                if not self._in_transaction:
                    self._producer.begin_transaction()
                    self._in_transaction = True
                while True:
                    try:
                        self._producer.produce(self._target, value, key, partition)
                        break
                    except BufferError:
                        self._producer.poll(0.01)
                    except KafkaException as failure:
                        if failure.args[0].code() in (KafkaError._STATE, KafkaError._FATAL):
                            self._producer.begin_transaction()  # raises what ended the last one
                        raise

    def commit(self, progress: dict[int, Progress]) -> None:
        assert self._producer is not None and self._taken
        offsets = [
            TopicPartition(
                *partition_at(self._source, n),
                at.offset,
                f"{at.watermark}{f'#{at.item}' if at.item else ''} {at.topic_ids}",
            )
            for n, at in progress.items()
        ]
        with self._failures():
            self._producer.send_offsets_to_transaction(offsets, self._taken[1], _CALL_SECONDS)
            self._producer.commit_transaction(_CALL_SECONDS)
        self._in_transaction = False

    def abandon(self) -> None:
        """Undo all since the last commit."""
        if self._producer is not None and self._in_transaction:
            with suppress(KafkaException):
                self._producer.abort_transaction(_CALL_SECONDS)
            self._producer.purge(blocking=False)
            self._producer, self._in_transaction = None, False

    def close(self) -> None:
        self.abandon()
        self._consumer.close()

    def _poll(self, seconds: float) -> None:
        notice = self._consumer.poll(seconds)
        if notice is not None and (error := notice.error()) and is_refusal(error):
            raise KafkaException(error)

    def _on_assign(self, client: Any, partitions: list[TopicPartition]) -> None:
        client.assign([])
        slots = [slot_of(self._source, each.topic, each.partition) for each in partitions]
        self._assigned = slots, client.consumer_group_metadata()

    def _on_revoke(self, _client: Any, _partitions: list[TopicPartition]) -> None:
        self._assigned = None

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as failure:
            error = failure.args[0]
            if not is_refusal(error):
                raise AssignmentLostError(error.str()) from None
            raise explain(error, *self._needed_for(error)) from None

    def _needed_for(self, error: KafkaError) -> tuple[str, str]:
        """Return the resource that a refusal is about, and the operations that are needed on it."""
        if error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED:
            return self._group, "Read"
        if error.code() == KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
            return f"{self._group} (prefixed)", "Describe and Write"
        return f"{self._source} or {self._target}", "Read on the first and Write on the second"
