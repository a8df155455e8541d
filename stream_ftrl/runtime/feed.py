"""Reads the inputs as far as the join needs them, and hands out examples in learning order."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeAlias

import numpy as np

from stream_ftrl.batches import ALL_TIME, Bools, Examples, Ints, Records, Side, Span
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.join.merger import Merger
from stream_ftrl.join.stats import JoinStats
from stream_ftrl.runtime.inputs import Input
from stream_ftrl.runtime.rejects import Rejects

log = logging.getLogger(__name__)

Order: TypeAlias = Joiner | Merger
PATIENCE_SECONDS = 0.05
_FEW = 1000  # records: with fewer queued an input is read ahead, and with fewer read a turn waits


class Topics(NamedTuple):
    """What a checkpoint records of a feed's topics."""

    ids: list[tuple[str, str | None]]
    continued: bool
    """Whether the feed goes on from a checkpoint's own state."""


class _Batch(NamedTuple):
    """What one read gave, and where it left its source."""

    side: Side
    records: Records
    positions: Ints
    exhausted: Bools


class Feed:
    """Reads to the end of its inputs, or of its span. `LiveFeed` has no end."""

    def __init__(
        self, order: Order, inputs: Sequence[Input], rejects: Rejects, topics: Topics | None = None
    ) -> None:
        self.order, self.inputs, self.rejects = order, inputs, rejects
        self.topics = topics or Topics([], continued=False)
        self._sides = list(Side)[: len(inputs)]
        self._wait = order.wait()
        self._ended = [np.zeros_like(hungry) for hungry in self._wait.hungry]
        """For each input: the partitions whose last record the join has."""
        self._ahead: list[_Batch] = []
        self._joining = ThreadPoolExecutor(1, "joiner")
        self._leftovers: list[dict[str, int]] = [{}, {}]

    def next(self) -> Examples:
        """Joins what the last call read, while it reads on. Between calls nothing is running."""
        flowing = sum(batch.records.size for batch in self._ahead) >= _FEW
        queues = [self.order.queued(side).copy() for side in self._sides]
        joined = self._joining.submit(self._join, self._ahead)
        self._ahead = []
        try:
            for side, hungry, queued in zip(self._sides, self._wait.hungry, queues, strict=True):
                if hungry.any() or queued.sum() < _FEW:
                    source = self.inputs[side].source
                    source.throttle(queued, hungry)
                    idle = not flowing and hungry.any()
                    records = source.read(PATIENCE_SECONDS if idle else 0.0)
                    self._ahead.append(
                        _Batch(side, records, source.positions.copy(), source.exhausted.copy())
                    )
        finally:
            examples = joined.result()
        self._wait = self.order.wait()
        return examples

    def batches(self, span: Span = ALL_TIME, flush: bool = False) -> Iterator[Examples]:
        """Every batch there is. `flush` says that nothing more will ever be added to the inputs."""
        while True:
            for side in self._sides:
                self.order.finish(side, self._ended[side] & flush)
            starved = self._starved()
            yield self.next()
            if self.order.done and span.stop != ALL_TIME.stop:
                break
            if starved and self._starved() and (self.order.done or not flush):
                self._count_leftovers(span)
                break

    def stats(self) -> JoinStats:
        return self.order.stats().plus(*self._leftovers)

    @property
    def progress(self) -> float | None:
        return self.inputs[0].source.progress

    def close(self) -> None:
        self._joining.shutdown()
        for each in self.inputs:
            each.source.close()

    def _join(self, batches: list[_Batch]) -> Examples:
        for side, records, positions, exhausted in batches:
            if records.size:
                subject, source, decode = self.inputs[side]
                records, events = decode(records)
                new = self.order.add(side, records, events)
                bad = np.flatnonzero(new & (events.faults != 0))
                sound = int(np.count_nonzero(new)) - len(bad)
                self.rejects.note(
                    subject, sound, records.take(bad), events.faults[bad], source.place
                )
            self.order.advance(side, positions)
            self._ended[side][: len(exhausted)] = exhausted
        return self.order.release()

    def _starved(self) -> bool:
        """Whether the join has had all there is of what it is hungry for."""
        pairs = zip(self._wait.hungry, self._ended, strict=True)
        return not any((hungry & ~ended).any() for hungry, ended in pairs)

    def _count_leftovers(self, span: Span) -> None:
        """Count what lies behind the wait as held, without keeping it."""
        self._join(self._ahead)
        for (_, source, decode), counts in zip(self.inputs, self._leftovers, strict=False):
            source.throttle(np.zeros_like(source.positions), ~source.exhausted)
            while not source.exhausted.all():
                _, events = decode(source.read(PATIENCE_SECONDS))
                sound = events.faults == 0
                within = (
                    sound
                    & (events.ids != 0)
                    & (span.start <= events.times)
                    & (events.times < span.stop)
                )
                for outcome, rows in (("held", within), ("malformed", ~sound)):
                    counts[outcome] = counts.get(outcome, 0) + int(np.count_nonzero(rows))
        if held := self.stats().impressions["held"]:
            ended = [
                each.source.place(partition, int(each.source.positions[partition]))
                for each, hungry in zip(self.inputs, self._wait.hungry, strict=True)
                for partition in np.flatnonzero(hungry).tolist()
            ]
            log.warning(
                "%s impressions are held: their labels need records past the end of %s%s. "
                "If the input is complete, or that partition is empty or unused, pass --flush.",
                f"{held:,}",
                ended[0],
                f" (and of {len(ended) - 1} more partitions)" if ended[1:] else "",
            )
