"""Reads partitioned logs into queues, only as far as the next example needs them."""

import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from stream_ftrl.batches import ALL_TIME, Bools, Examples, Ints, Records, Span, State
from stream_ftrl.config.times import wall_time
from stream_ftrl.join.dead_letters import DeadLetters
from stream_ftrl.join.partitions import NEVER, Partitions
from stream_ftrl.metrics.outcomes import JoinStats, Wait

log = logging.getLogger(__name__)

# MERGED: What the pipeline asks of a feed, and what a feed asks of a source of records.


class Feed(Protocol):
    """Labelled, sampled examples in learning order."""

    dead_letters: DeadLetters
    topics: Sequence[tuple[str, str | None]]
    """Name and id of each topic that is read."""
    restored: bool
    """Whether it goes on from a checkpoint's `state`."""

    @property
    def watermark(self) -> int | None:
        """The event time that it has reached."""

    @property
    def progress(self) -> float | None: ...

    def next(self) -> Examples | None:
        """The next batch, which may be empty. None at the end."""

    def place(self, partition: int, offset: int) -> str:
        """Where an example came from, for messages."""

    def stats(self) -> JoinStats: ...

    def state(self) -> State: ...

    def close(self) -> None: ...


class Source(Protocol):
    """A file or a topic. Arrays have one element for each partition."""

    name: str
    numbers: Ints
    positions: Ints

    @property
    def exhausted(self) -> Bools: ...

    @property
    def progress(self) -> float | None: ...

    def read(self, timeout: float) -> Records:
        """The next batch, for which it waits up to `patience` seconds."""

    def throttle(self, queued: Ints, blocking: Bools) -> None:
        """Hold back the partitions that are far ahead of the others."""

    def place(self, partition: int, offset: int) -> str: ...

    def close(self) -> None: ...


AnySource = TypeVar("AnySource", bound=Source)
READ_TIMEOUT_SECONDS = 0.05
_FEW = 1000  # records: with fewer queued an input is read ahead, and with fewer read a turn waits


class Bounds(NamedTuple):
    """Where a replay ends."""

    span: Span = ALL_TIME
    flush: bool = False
    """Says that nothing more will ever be added to the inputs."""


class Origin(NamedTuple):
    topics: Sequence[tuple[str, str | None]] = ()
    """The name and id of each input. Files have none."""
    restored: bool = False


class Input(Generic[AnySource]):
    def __init__(self, name: str, source: AnySource, queue: Partitions) -> None:
        self.name, self.source, self.queue = name, source, queue
        self.ended = np.zeros(len(queue.table), np.bool_)
        """The partitions whose last record is in the queue."""
        self.left_over: Counter[str] = Counter()
        self.assigned = False
        """Whether it has only a worker's partitions, and so does not follow the topic's growth."""

    def extend(self) -> None:
        self.queue.extend(self.source.positions)
        self.ended = np.pad(self.ended, (0, len(self.queue.table) - len(self.ended)))


class _Fetch(NamedTuple):
    """What one read gave, and where it left its source."""

    number: int
    records: Records
    positions: Ints
    exhausted: Bools


class LogFeed(Feed, Generic[AnySource]):
    """Without bounds it has no end."""

    def __init__(
        self,
        inputs: list[Input[AnySource]],
        dead_letters: DeadLetters,
        bounds: Bounds | None,
        origin: Origin,
    ) -> None:
        self.topics, self.restored = origin
        self.inputs, self.dead_letters, self._bounds = inputs, dead_letters, bounds
        self.wait = self._wait()
        self._ahead: list[_Fetch] = []
        self._joining = ThreadPoolExecutor(1, "joiner")
        self._finished = False

    @abstractmethod
    def _add(self, number: int, records: Records) -> None: ...

    @abstractmethod
    def _release(self) -> Examples: ...

    @abstractmethod
    def _wait(self) -> Wait: ...

    @abstractmethod
    def _times(self, number: int, records: Records) -> tuple[Ints, dict[str, int]]:
        """The times of the records that would get an outcome, and the counts of the others."""

    @abstractmethod
    def _watermark(self) -> int: ...

    def observe_ends(self, ends: Sequence[Ints], asked_at: int, unbroken: bool) -> None:
        """Take end offsets, and whether Kafka has kept answering since the last."""

    def group_offsets(self) -> list[Ints]:
        """What lag tools are told."""
        return [each.source.positions.copy() for each in self.inputs]

    @property
    def watermark(self) -> int | None:
        return None if self._watermark() == NEVER else self._watermark()

    @property
    def progress(self) -> float | None:
        return self.inputs[0].source.progress

    @property
    def starved(self) -> bool:
        """Whether every partition that holds things up is read to its end."""
        pairs = zip(self.wait.blocking, self.inputs, strict=True)
        return not any((blocking & ~each.ended).any() for blocking, each in pairs)

    def next(self) -> Examples | None:
        if self._bounds is None:
            return self._turn()
        if self._finished:
            return None
        span, flush = self._bounds
        starved, examples = self.starved, self._turn()
        done = self.wait.watermark >= span.stop
        self._finished = done and span.stop != ALL_TIME.stop
        if not self._finished and starved and self.starved and (done or not flush):
            self._count_left_over(span)
            self._finished = True
        return examples

    def try_reading(self) -> None:
        """Raise now what reading and decoding would raise. The feed is of no use afterwards."""
        for number, each in enumerate(self.inputs):
            for _ in range(100):
                records = each.source.read(READ_TIMEOUT_SECONDS)
                if records.size or each.source.exhausted.all():
                    self._times(number, records.take(slice(10)))
                    break

    def blocked_at(self) -> str:
        places = [
            each.source.place(partition, int(each.source.positions[partition]))
            for each, blocking in zip(self.inputs, self.wait.blocking, strict=True)
            for partition in np.flatnonzero(blocking).tolist()
        ] or ["the input"]
        return places[0] + (f" (and {len(places) - 1} more partitions)" if places[1:] else "")

    def extend(self, grown: Input[AnySource]) -> None:
        """Take in the partitions that have been added to an input's source."""
        grown.extend()
        self.wait = self._wait()

    def close(self) -> None:
        self._joining.shutdown()
        for each in self.inputs:
            each.source.close()

    def _turn(self) -> Examples:
        """Joins what the last turn read, while it reads on. Between turns nothing is running."""
        flowing = sum(fetch.records.size for fetch in self._ahead) >= _FEW
        sizes = [each.queue.table["size"].copy() for each in self.inputs]
        joined = self._joining.submit(self._join, self._ahead)
        self._ahead = []
        try:
            for number, (blocking, queued) in enumerate(
                zip(self.wait.blocking, sizes, strict=True)
            ):
                if blocking.any() or queued.sum() < _FEW:
                    source = self.inputs[number].source
                    source.throttle(queued, blocking)
                    idle = not flowing and blocking.any()
                    records = source.read(READ_TIMEOUT_SECONDS if idle else 0.0)
                    reached = source.positions.copy(), source.exhausted.copy()
                    self._ahead.append(_Fetch(number, records, *reached))
        finally:
            examples = joined.result()
        self.wait = self._wait()
        return examples

    def _join(self, fetches: list[_Fetch]) -> Examples:
        for number, records, positions, exhausted in fetches:
            if records.size:
                self._add(number, records)
            each = self.inputs[number]
            each.queue.advance(positions)
            each.ended[: len(exhausted)] = exhausted
        if self._bounds:
            for each in self.inputs:
                each.queue.finish(each.ended & self._bounds.flush)
                each.queue.believe(each.ended, wall_time())
        return self._release()

    def _count_left_over(self, span: Span) -> None:
        """Count what lies behind the wait as held, without keeping it."""
        self._join(self._ahead)
        for number, each in enumerate(self.inputs):
            each.source.throttle(np.zeros_like(each.source.positions), ~each.source.exhausted)
            while not each.source.exhausted.all():
                times, others = self._times(number, each.source.read(READ_TIMEOUT_SECONDS))
                each.left_over.update(others, held=int(span.holds(times).sum()))
        if held := self.stats().impressions["held"]:
            log.warning(
                "%s impressions are held: their labels need records past the end of %s. "
                "If the input is complete, or that partition is empty or unused, pass --flush.",
                f"{held:,}",
                self.blocked_at(),
            )
