"""Reads a feed's inputs on a thread of its own, a few batches ahead of the join.

While records flow, neither waits for the other: the reader has batches to read, and the join has
batches to take. Once they only trickle, each read is waited for, and nothing runs in between.
"""

from collections import Counter, deque
from functools import partial
from typing import NamedTuple

from stream_ftrl.batches import Bools, Ints, Records
from stream_ftrl.join.interfaces import Source
from stream_ftrl.threads import Stage

READ_TIMEOUT_SECONDS = 0.05
_MOST_AHEAD = 3  # batches of an input, read or being read
_FLOWING_FROM = 2**16  # bytes of a batch


class Fetch(NamedTuple):
    """What one read gave, and where it left its source."""

    number: int
    """Of the input."""
    records: Records
    positions: Ints
    exhausted: Bools

    @property
    def is_flowing(self) -> bool:
        """Whether it is so large that more is likely to be there."""
        return self.records.memory >= _FLOWING_FROM


class Reader:
    """The reads that a feed has asked for, and the batches that they gave."""

    def __init__(self) -> None:
        self.fetched: deque[Fetch] = deque()
        """In the order of reading. The feed takes them from the left."""
        self._stage = Stage("reader")
        self._reading: Counter[int] = Counter()
        self._flowing: dict[int, bool] = {}
        """Of each input's last batch."""

    def ask(self, number: int, source: Source, queued: Ints, blocking: Bools) -> None:
        """Have an input read on, unless it is far enough ahead. See `Source.throttle`."""
        ahead = self._reading[number] + sum(fetch.number == number for fetch in self.fetched)
        is_flowing = self._flowing.get(number)
        timeout = READ_TIMEOUT_SECONDS if blocking.any() and not is_flowing else 0.0
        read = partial(_read, number, source, queued, blocking, timeout)
        for _ in range(ahead, _MOST_AHEAD if is_flowing and not source.may_stall else 1):
            self._reading[number] += 1
            if source.may_stall:  # only the main thread can be interrupted
                self._add(read())
            else:
                self._stage.submit(read, then=self._add)

    def collect(self, has_work: bool) -> None:
        """Take what has been read. Unless the feed `has_work`, wait for a large batch or all."""
        self._stage.collect()
        while self._stage.backlog and not has_work:
            if any(fetch.is_flowing for fetch in self.fetched):
                return
            self._stage.collect(most_left=self._stage.backlog - 1)

    def wait(self) -> None:
        """Wait for all reads, after which the sources may be used or changed."""
        self._stage.wait()

    def close(self) -> None:
        self._stage.close()

    def _add(self, fetch: Fetch) -> None:
        self._reading[fetch.number] -= 1
        self._flowing[fetch.number] = fetch.is_flowing
        self.fetched.append(fetch)


def _read(number: int, source: Source, queued: Ints, blocking: Bools, timeout: float) -> Fetch:
    source.throttle(queued, blocking)
    records = source.read(timeout)
    return Fetch(number, records, source.positions.copy(), source.exhausted.copy())
