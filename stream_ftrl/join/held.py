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
        """Keep only these nodes' records, and point the nodes to where they then lie.

        Each batch is freed before the next is copied, so this takes hardly any more memory.
        """
        order = np.argsort(nodes["batch"], kind="stable")
        numbers, starts = np.unique(nodes["batch"][order], return_index=True)
        old_end = self.next_number
        for number, own in zip(numbers.tolist(), np.split(order, starts)[1:], strict=True):
            self.drop_before(number)
            records = self._batches[0]
            if 4 * nodes["size"][own].sum() < 3 * records.memory:
                keys, values = self.gather(nodes[own])
                records = Records.of(values)._replace(keys=keys)
                nodes["row"][own] = np.arange(len(own))
            nodes["batch"][own] = self.add(records)
        self.drop_before(old_end)

    def _picks(self, nodes: Any) -> Iterator[Pick]:
        indexes = nodes["batch"] - self._first
        for index in np.flatnonzero(np.bincount(indexes)).tolist():
            targets = np.flatnonzero(indexes == index)
            yield Pick(self._batches[index], nodes["row"][targets], targets)
