"""Reads one partition of a topic as a log of keyed entries, such as a model's snapshots.

A reader names the offsets that it wants, and sees only committed entries. Reading joins no group
and fences nobody.
"""

import threading
import time
from collections.abc import Iterator
from typing import Self

from confluent_kafka import KafkaError, KafkaException, TopicPartition

from stream_ftrl.batches import LogEntry
from stream_ftrl.errors import StreamFtrlError, UnreachableError
from stream_ftrl.sources.kafka.client import Properties, consumer
from stream_ftrl.sources.kafka.failures import attempts, explain, is_moving, is_outage, is_passing

CALL_SECONDS = 2.0  # no call blocks for longer, so that `close` is heard
_MOST_MISSING_SECONDS = 30.0  # for which a topic may be denied, however long the timeout is


class TopicLog:
    """A partition's entries, by offset. Thread-safe.

    A call raises `UnreachableError` after `timeout` seconds with no answer.
    """

    def __init__(
        self, properties: Properties, topic: str, timeout: float = 30.0, partition: int = 0
    ) -> None:
        self.topic = topic
        self._partition = partition
        self._timeout = timeout
        self._consumer = consumer(
            {"group.id": f"stream-ftrl.{topic}", **properties},
            enable_partition_eof=True,
            auto_offset_reset="earliest",
            # Reads are short and jump about, so little is fetched ahead.
            fetch_wait_max_ms=10,
            fetch_error_backoff_ms=50,
            queued_max_messages_kbytes=8192,
        )
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._position: int | None = None
        """The offset that the consumer reads next. None between reads."""
        self._end = 0

    def turn_to(self, partition: int) -> None:
        """Read another partition with the same client. Call it only between reads."""
        self._partition = partition
        self._end = 0

    def bounds(self) -> tuple[int, int]:
        """Return the first offset, and the one that follows all that is committed."""
        missing_limit = min(self._timeout / 10, _MOST_MISSING_SECONDS)
        missing_since = None
        for _ in attempts(pause=0.1, timeout=self._timeout, stop=self._closed):
            with self._lock:
                if self._closed.is_set():  # while this thread waited for the lock
                    break
                try:
                    first, self._end = self._watermarks()
                    return first, self._end
                except KafkaException as failure:
                    error = failure.args[0]
            if is_moving(error):
                missing_since = missing_since or time.monotonic()
                if time.monotonic() - missing_since > missing_limit:
                    raise explain(KafkaError(KafkaError.UNKNOWN_TOPIC_OR_PART), self.topic)
            elif not is_outage(error):
                raise explain(error, self.topic, "Describe and Read")
        raise self._unreachable()

    def read(self, start: int, stop: int) -> Iterator[LogEntry]:
        """Yield the committed entries from `start` up to `stop`. Offsets can have gaps."""
        if stop > self._end:
            stop = min(stop, self.bounds()[1])
        position = max(start, 0)
        try:
            while position < stop:
                entry, position = self._next(position, stop)
                if entry and entry.offset < stop:
                    yield entry
        finally:
            self._stop_fetching()

    def close(self) -> None:
        """Close the consumer. Calls that other threads are waiting in raise `UnreachableError`."""
        if not self._closed.is_set():
            self._closed.set()
            with self._lock:
                self._position = None
                self._consumer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _watermarks(self) -> tuple[int, int]:
        """Request Kafka's low and high watermarks, once. They are offsets, not times."""
        if self._position is None:
            self._consumer.poll(0)  # hands librdkafka's log lines on
        partition = TopicPartition(self.topic, self._partition)
        offsets = self._consumer.get_watermark_offsets(partition, timeout=CALL_SECONDS)
        if offsets is None:
            raise KafkaException(KafkaError(KafkaError._TIMED_OUT))
        return offsets

    def _next(self, position: int, stop: int) -> tuple[LogEntry | None, int]:
        """Return the next entry from `position` on, if there is one, and where to go on.

        Raises if the log no longer reaches `stop`, as when its topic is deleted during a read.
        """
        for attempt in attempts(pause=0, timeout=self._timeout, stop=self._closed):
            if attempt and self.bounds()[1] < stop:
                raise self._lost()
            with self._lock:
                if self._closed.is_set():  # while this thread waited for the lock
                    break
                if self._position != position:
                    self._consumer.assign([TopicPartition(self.topic, self._partition, position)])
                    self._position = position
                message = self._consumer.poll(0.2)
                if message is None:
                    continue
                error = message.error()
                offset = message.offset() or 0
                if error and error.code() != KafkaError._PARTITION_EOF:
                    if not is_passing(error):
                        raise explain(error, self.topic, "Read")
                    continue
                if offset < position:  # the consumer found no such offset, and began again
                    raise self._lost()
                # Only the end's event steps over the markers and aborted records before it.
                if error:
                    self._position = offset
                    return None, offset
                self._position = offset + 1
                return LogEntry(offset, message.key() or b"", message.value()), offset + 1
        raise self._unreachable()

    def _stop_fetching(self) -> None:
        with self._lock:
            if self._position is not None:
                self._position = None
                self._consumer.unassign()

    def _lost(self) -> StreamFtrlError:
        return StreamFtrlError(f"the topic {self.topic} has lost what was written to it.")

    def _unreachable(self) -> UnreachableError:
        """Return the error for a wait that ended without an answer."""
        if self._closed.is_set():
            return UnreachableError(f"stopped while waiting for the topic {self.topic}.")
        return UnreachableError(f"Kafka gave no answer on {self.topic} in {self._timeout:g}s.")
