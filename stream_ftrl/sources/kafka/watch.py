"""Asks the brokers about the input topics, about once a second, from a thread of its own.

A consumer that gets no records cannot tell a quiet partition from a lost broker, and does not see
new partitions. So the live loop takes the topics' ends from here, and never waits for them. Each
round of requests that Kafka answers gives a `TopicsReading`.
"""

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import GapError, StreamFtrlError
from stream_ftrl.sources.kafka.client import Properties
from stream_ftrl.sources.kafka.failures import attempts
from stream_ftrl.sources.kafka.topics import InputTopics, KnownId, MissingTopicError, TopicOffsets

log = logging.getLogger(__name__)

BREAK_SECONDS = 3.0  # a longer gap between answers: a broker, or this process, stood still
_MISSING_SECONDS = 20.0  # a broker that has just started denies its topics for a moment
_RETENTION_SECONDS = 300.0  # how often the topics' retention is read again


class TopicsReading(NamedTuple):
    """What the brokers said of the input topics at one moment."""

    asked_at: int
    """Wall time. It is noted before asking, so the ends hold all that was written by then."""
    epoch: int
    """Equal for two readings only if Kafka kept answering between them."""
    extents: list[TopicOffsets]
    retention: int | None
    """The shortest of the topics', in milliseconds."""


class TopicWatch:
    """Watches topics, given by name and by the id that they had at first, until it is closed."""

    def __init__(
        self, properties: Properties, topics: Sequence[tuple[str, str | None]], idle_timeout: int
    ) -> None:
        self._cluster = InputTopics(properties, BREAK_SECONDS)
        self._topics = [(topic, KnownId(first_id)) for topic, first_id in topics]
        self._period = min(1.0, idle_timeout / 2000)  # seconds: at least twice in each timeout
        self._reading: TopicsReading | None = None
        self._failure: Exception | None = None
        self._answered_at = time.monotonic()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="watch", daemon=True)
        self._thread.start()

    @property
    def connected(self) -> bool:
        """Whether Kafka has answered lately."""
        return time.monotonic() - self._answered_at < 2 * BREAK_SECONDS

    def latest(self) -> TopicsReading | None:
        """Return the newest reading, if any. Raises `GapError` if a topic is gone or replaced."""
        if self._failure:
            raise self._failure
        return self._reading

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            self._watch()
        except Exception as failure:
            self._failure = failure

    def _watch(self) -> None:
        """Keep the reading current until the watch is closed. Outages are logged and waited out."""
        epoch = 0
        failing = False
        missing_since = None
        limits: list[int | None] = []
        limits_at = -math.inf
        for _ in attempts(pause=self._period, stop=self._closed):
            asked_at = wall_time()
            try:
                extents = [self._look_again(topic, known) for topic, known in self._topics]
            except GapError:
                raise
            except StreamFtrlError as error:
                if isinstance(error, MissingTopicError):
                    missing_since = missing_since or time.monotonic()
                    if time.monotonic() - missing_since > _MISSING_SECONDS:
                        raise GapError(f"{str(error).rstrip('.')} any more") from None
                else:
                    missing_since = None
                if not failing:
                    log.warning("waiting for Kafka: %s", error)
                failing = True
            else:
                now = time.monotonic()
                if failing:
                    log.info("Kafka answers again")
                if failing or now - self._answered_at > BREAK_SECONDS:
                    epoch += 1
                failing = False
                missing_since = None
                self._answered_at = now
                if now - limits_at >= _RETENTION_SECONDS:
                    limits = [self._cluster.retention(each.topic) for each in extents]
                    limits_at = now
                shortest = min((limit for limit in limits if limit is not None), default=None)
                self._reading = TopicsReading(asked_at, epoch, extents, shortest)

    def _look_again(self, topic: str, known: KnownId) -> TopicOffsets:
        """Return the topic's offsets, unless it has another id than at first."""
        now = self._cluster.extent(topic)
        if known.replaced_by(now.id):
            raise GapError(f"the topic {topic} was deleted and made again")
        return now


Watch: TypeAlias = Callable[[Sequence[tuple[str, str | None]], int], TopicWatch]
"""Starts watching topics, given by name and id, for a join with this idle timeout."""
