"""Holds the batches in which queued records lie, so that queueing a record copies no bytes."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from stream_ftrl.batches import Blobs, Records
from stream_ftrl.events.gathering import Pick, gather


class HeldBatches:
    """Batches under consecutive numbers. A queue's node names a `batch`, and a `row` in it."""

    def __init__(self) -> None:
        self.bytes = 0
        """The memory that they take."""
        self._batches: deque[Records] = deque()
        self._first = 0

    @property
    def next_number(self) -> int:
        return self._first + len(self._batches)

    def add(self, records: Records) -> int:
        """Hold a batch, and return its number."""
        self._batches.append(records)
        self.bytes += records.memory
        return self.next_number - 1

    def drop_before(self, number: int) -> None:
        while self._first < number:
            self.bytes -= self._batches.popleft().memory
            self._first += 1

    def gather(self, nodes: Any) -> tuple[Blobs, Blobs]:
        """Return a copy of these nodes' keys and values."""
        return gather(self._picks(nodes), nodes["size"].astype(np.int64))

    def compact(self, nodes: Any) -> None:
        """Replace all batches by one that has only these nodes' records, and point them to it."""
        keys, values = self.gather(nodes)
        self.drop_before(self.next_number)
        nodes["batch"] = self.add(Records.of(values)._replace(keys=keys))
        nodes["row"] = np.arange(len(nodes))

    def _picks(self, nodes: Any) -> Iterator[Pick]:
        indexes = nodes["batch"] - self._first
        for index in np.flatnonzero(np.bincount(indexes)).tolist():
            targets = np.flatnonzero(indexes == index)
            yield Pick(self._batches[index], nodes["row"][targets], targets)
