"""Reads a feed's inputs on a thread of its own, a few batches ahead of the join.

While records flow, neither waits for the other: the reader has batches to read, and the join has
batches to take. Once they only trickle, each read is waited for, and nothing runs in between.
"""

from collections import Counter, deque
from collections.abc import Sequence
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

    records: Records
    positions: Ints
    exhausted: Bools

    @property
    def is_flowing(self) -> bool:
        """Whether it is so large that more is likely to be there."""
        return self.records.memory >= _FLOWING_FROM


class Reader:
    """The reads that a feed has asked for, and the batches that they gave."""

    def __init__(self, inputs: int) -> None:
        self.fetched = [deque[Fetch]() for _ in range(inputs)]
        """For each input, in the order of reading. The feed takes them from the left."""
        self._stage = Stage("reader")
        self._reading: Counter[int] = Counter()
        self._flowing: dict[int, bool] = {}
        """Of each input's last batch."""

    def ask(self, number: int, source: Source, queued: Ints, blocking: Bools) -> None:
        """Have an input read on, unless it is far enough ahead. See `Source.throttle`."""
        ahead = self._reading[number] + len(self.fetched[number])
        is_flowing = self._flowing.get(number)
        timeout = READ_TIMEOUT_SECONDS if blocking.any() and not is_flowing else 0.0
        read = partial(_read, source, queued, blocking, timeout)
        for _ in range(ahead, _MOST_AHEAD if is_flowing and not source.may_stall else 1):
            self._reading[number] += 1
            if source.may_stall:  # only the main thread can be interrupted
                self._add(number, read())
            else:
                self._stage.submit(read, then=partial(self._add, number))

    def collect(self, awaited: Sequence[int] = ()) -> None:
        """Take what has been read. Wait for a large batch of an `awaited` input, or for all."""
        self._stage.collect()
        while any(self._reading[number] for number in awaited):
            if any(fetch.is_flowing for number in awaited for fetch in self.fetched[number]):
                return
            self._stage.collect(most_left=self._stage.backlog - 1)

    def wait(self) -> None:
        """Wait for all reads, after which the sources may be used or changed."""
        self._stage.wait()

    def close(self) -> None:
        self._stage.close()

    def _add(self, number: int, fetch: Fetch) -> None:
        self._reading[number] -= 1
        self._flowing[number] = fetch.is_flowing
        self.fetched[number].append(fetch)


def _read(source: Source, queued: Ints, blocking: Bools, timeout: float) -> Fetch:
    source.throttle(queued, blocking)
    records = source.read(timeout)
    return Fetch(records, source.positions.copy(), source.exhausted.copy())
