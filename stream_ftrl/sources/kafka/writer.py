"""The one writer of a model's topics.

Every append is a transaction under the id `stream-ftrl.NAME`, and starting a producer with that id
fences the one before. But Kafka also reports a transaction that merely timed out as fenced, and a
writer that started a new producer in answer would fence its successor. So a writer first leaves a
*claim*, a random token in the offset metadata of the group `stream-ftrl.NAME.writer`, and only then
starts its producer. After any failure it looks at the claim before it starts another producer, and
again before it writes: under another's claim it stops for good. Should an old writer slip in a
start between the two looks, it writes nothing, and the new one recovers as from a timeout.
"""

import logging
import math
import secrets
import socket
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Self, TypeVar

from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicPartition

from stream_ftrl.errors import FencedError, UnreachableError
from stream_ftrl.sources.kafka.client import Properties, consumer, transactional_producer
from stream_ftrl.sources.kafka.failures import attempts, explain, is_moving, is_outage, is_refusal
from stream_ftrl.sources.kafka.log import CALL_SECONDS, TopicLog
from stream_ftrl.sources.kafka.topics import Cluster, KnownId

log = logging.getLogger(__name__)
_Result = TypeVar("_Result")
_Pairs = list[tuple[bytes, bytes | None]]

_LONG_CALL_SECONDS = 5 * CALL_SECONDS  # for calls that are not repeated
_MISSING_SECONDS = 5.0  # a broker that has just started denies its topics for a moment
# How often to look for a commit's marker. A timeout would not do: a broker may stand still.
_MARKER_ATTEMPTS = 2001
_DEFAULTS = {"compression.type": "lz4", "linger.ms": 1, "retry.backoff.ms": 20}


class Writer:
    """Takes over `name` when it is made. Thread-safe, and waits for as long as Kafka is away.

    `topic` is the model's checkpoints topic, on which the claim is kept. `others` are the further
    topics whose permissions are checked before the takeover.
    """

    def __init__(
        self, properties: Properties, name: str, topic: str | None = None, *others: str
    ) -> None:
        self._properties = properties
        self._cluster = Cluster(properties, _LONG_CALL_SECONDS)
        self._topic_ids: dict[str, KnownId] = {}
        self._name = name
        self._id = f"stream-ftrl.{name}"
        self._topic = topic or f"{name}.checkpoints"
        self._token = f"{socket.gethostname()}/{secrets.token_hex(6)}"
        self._logs: dict[str, _WrittenLog] = {}
        self._producer: Producer | None = None
        self._closed = threading.Event()
        self._producer_lock = threading.Lock()
        self._next_in_line = threading.Lock()
        self._claims_lock = threading.Lock()
        self._claims = consumer(properties, group_id=f"{self._id}.writer")
        try:
            self.log(self._topic)
            self._ask_group(self._read_claim)  # names a missing ACL, where a commit would wait
            self._check_permissions([self._topic, *others])
            self._claim()
            self._transact(self._topic, [])  # starts the producer, which fences the one before
        except BaseException:
            self.close()
            raise

    def log(self, topic: str) -> "_WrittenLog":
        """Return the topic's log, which can be appended to. A missing topic is created."""
        if topic not in self._logs:
            if not self._cluster.partition_count(topic):
                self._cluster.ensure_topic(topic)
            self._topic_ids[topic] = KnownId(self._cluster.topic_id(topic))
            self._logs[topic] = _WrittenLog(self._properties, topic, self._transact)
        return self._logs[topic]

    def replaced(self) -> list[str]:
        """Return the topics that were deleted, and perhaps made again, since they were opened."""
        try:
            return [
                topic
                for topic, known in self._topic_ids.items()
                if self._is_gone(topic) or known.replaced_by(self._cluster.topic_id(topic))
            ]
        except UnreachableError:
            return []

    def reopen(self, topics: Iterable[str]) -> None:
        """Forget all about these topics, and make those that are gone."""
        with self._producer_lock:
            self._drop_producer()
        for topic in topics:
            self._logs.pop(topic).close()
            self.log(topic)

    def verify(self) -> None:
        """Raise `FencedError` if a newer writer has taken over. It costs one request."""
        holder = self._ask_group(self._read_claim)
        if not holder:
            self._claim()  # Kafka forgets a group's offsets after a week
        elif holder != self._token:
            raise FencedError(
                f"a newer instance ({holder!r}) has taken over the model {self._name}, so this one "
                "is fenced and stops. Run one instance for each name."
            )

    def close(self) -> None:
        """Close the clients. Calls that other threads are waiting in raise `UnreachableError`."""
        if self._closed.is_set():
            return
        self._closed.set()
        for written in self._logs.values():
            written.close()
        with self._producer_lock, self._claims_lock:
            self._drop_producer()
            self._claims.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_gone(self, topic: str) -> bool:
        """Return whether the brokers deny the topic for longer than a moment."""
        if self._cluster.partition_count(topic):
            return False
        retries = attempts(pause=0.2, timeout=_MISSING_SECONDS, stop=self._closed)
        return not any(self._cluster.partition_count(topic) for _ in retries)

    def _check_permissions(self, topics: list[str]) -> None:
        """Raise if an ACL is missing. It writes under another id, to fence nobody, and aborts."""
        trial = self._new_producer(f"{self._id}.check")
        errors: list[KafkaError | None] = []
        try:
            self._until_answered(trial.init_transactions)
            trial.begin_transaction()
            for topic in topics:
                trial.produce(topic, None, b"check", 0, on_delivery=lambda e, _: errors.append(e))
            trial.flush(_LONG_CALL_SECONDS)
            self._until_answered(trial.abort_transaction)
        except KafkaException as failure:
            errors.append(failure.args[0])
        for error in filter(is_refusal, filter(None, errors)):
            on_id = error.code() == KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED
            resource = f"{self._id} (prefixed)" if on_id else " or ".join(topics)
            raise explain(error, resource, "Describe and Write")

    def _transact(self, topic: str, entries: _Pairs) -> list[int]:
        """Commit the entries, with a new producer after each failure, and return their offsets."""
        # A waiting thread holds this lock, so one that appends in a loop cannot overtake it.
        with self._next_in_line:
            self._producer_lock.acquire()
        try:
            for _ in attempts(pause=0.5, stop=self._closed):
                try:
                    if self._producer is None:
                        self._producer = self._start_producer()
                    return self._commit(self._producer, topic, entries) if entries else []
                except KafkaException as failure:
                    self._recover(failure.args[0], topic)
            raise self._stopped()
        finally:
            self._producer_lock.release()

    def _new_producer(self, name: str) -> Producer:
        return transactional_producer({**_DEFAULTS, **self._properties}, name, self._topic)

    def _start_producer(self) -> Producer:
        """Return a new transactional producer. The claim is checked before and after it fences."""
        self.verify()
        started = self._new_producer(self._id)
        self._until_answered(started.init_transactions)
        self.verify()
        return started

    def _commit(self, client: Producer, topic: str, entries: _Pairs) -> list[int]:
        """Write the entries in one transaction, once, and return their offsets."""
        offsets: list[int] = []
        errors: list[KafkaError] = []

        def delivered(error: KafkaError | None, message: Message) -> None:
            if error:
                errors.append(error)
            offsets.append(message.offset() or 0)

        client.begin_transaction()
        for key, value in entries:
            while True:
                try:
                    client.produce(topic, value, key, partition=0, on_delivery=delivered)
                    break
                except BufferError:
                    self._check_open()
                    client.poll(0.05)
        while client.flush(0.2):
            self._check_open()
        if errors:
            lasting = [error for error in errors if not is_outage(error)]
            raise KafkaException((lasting or errors)[0])
        if min(offsets) < 0:  # a batch that was sent twice is acknowledged without its offset
            raise KafkaException(KafkaError(KafkaError._INCONSISTENT))
        self._until_answered(client.commit_transaction)
        return sorted(offsets)

    def _recover(self, error: KafkaError, topic: str) -> None:
        """Drop the producer of a failed write, and raise unless another try can succeed."""
        self._drop_producer()
        self.verify()
        if error.code() == KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
            raise explain(error, self._id, "Describe and Write") from None
        if is_refusal(error) or is_moving(error):  # by now, a topic that is denied is gone
            raise explain(error, topic, "Write") from None
        log.warning("a write to %s failed and is tried again: %s", topic, error.str())

    def _drop_producer(self) -> None:
        if self._producer is not None:
            with suppress(KafkaException):  # a fatal error that it has reported already
                self._producer.purge(blocking=False)
                self._producer.poll(0)
            self._producer = None

    def _claim(self) -> None:
        """Store this writer's token as the claim."""
        claim = TopicPartition(self._topic, partition=0, offset=0, metadata=self._token)
        self._ask_group(lambda: self._claims.commit(offsets=[claim], asynchronous=False))

    def _read_claim(self) -> str | None:
        """Request the token of the writer that holds the claim, once."""
        notice = self._claims.poll(0)
        error = None if notice is None else notice.error()
        if error and is_refusal(error):
            raise KafkaException(error)
        [claim] = self._claims.committed([TopicPartition(self._topic, 0)], CALL_SECONDS)
        if claim.error:
            raise KafkaException(claim.error)
        return claim.metadata

    def _ask_group(self, call: Callable[[], _Result]) -> _Result:
        """Repeat a call on the claim's group until Kafka answers it, and explain a refusal."""
        try:
            with self._claims_lock:
                return self._until_answered(lambda _: call())
        except KafkaException as failure:
            error = failure.args[0]
            on_group = error.code() == KafkaError.GROUP_AUTHORIZATION_FAILED
            resource = f"{self._id}.writer" if on_group else self._topic
            raise explain(error, resource, "Read") from None

    def _until_answered(self, call: Callable[[float], _Result]) -> _Result:
        """Repeat a call, which takes a timeout, until Kafka answers it."""
        for _ in attempts(pause=0.05, stop=self._closed):
            try:
                return call(CALL_SECONDS)
            except KafkaException as failure:
                error = failure.args[0]
                if error.fatal() or error.txn_requires_abort() or not is_outage(error):
                    raise
        raise self._stopped()

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise self._stopped()

    def _stopped(self) -> UnreachableError:
        return UnreachableError(f"stopped while waiting to write the model {self._name}.")


class _WrittenLog(TopicLog):
    """A log that appends through its writer, and whose bounds cover all that it has appended."""

    def __init__(
        self, properties: Properties, topic: str, transact: Callable[[str, _Pairs], list[int]]
    ) -> None:
        super().__init__(properties, topic, timeout=math.inf)
        self._transact = transact
        self._written = -1
        """The highest offset appended."""

    def append(self, entries: Iterable[tuple[bytes, bytes | None]]) -> list[int]:
        """Commit all the entries or none, and return their offsets."""
        offsets = self._transact(self.topic, list(entries))
        if offsets and offsets[0] <= self._written:
            raise self._lost()
        self._written = max([self._written, *offsets])
        return offsets

    def bounds(self) -> tuple[int, int]:
        # A commit returns a moment before its marker lets readers see the entries.
        written = self._written
        for _ in islice(attempts(pause=0.005), _MARKER_ATTEMPTS):
            first, end = super().bounds()
            if end > written:
                return first, end
        raise self._lost()
