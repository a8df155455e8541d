"""Keeps records undecoded while their partition is ahead, where decoding makes them much larger.

A source pauses a partition that is ahead, but only after a read. A few kilobytes of Avro can be
gigabytes of JSON, and a slate's items take far more in the queue than in the record. So such an
input is decoded a little at a time, and only while the partition has less than its share queued.
"""

from collections import deque

import numpy as np

from stream_ftrl.batches import Bools, Ints, Records
from stream_ftrl.events.gathering import copied
from stream_ftrl.join.watermarks import NODE

_QUEUED_BYTES = 2**26  # of all partitions together
_LEAST_SHARE = 2**20  # however many partitions there are, so that batches are not tiny
_MOST_DECODED = 2**16  # records at a time
_MUCH_GROWTH = 2


class Deferred:
    """The records of one input that are read, and wait to be decoded."""

    def __init__(self) -> None:
        self._batches: dict[int, deque[Records]] = {}
        """By partition, in the order of their offsets."""
        self._record_bytes = 0
        """What a record of the last batch took once decoded, or 0 if it did not grow much."""

    def measure(self, raw: Records, decoded: Records) -> None:
        """Take note of how much these records have grown."""
        grows = _bytes_of(decoded) > _MUCH_GROWTH * _bytes_of(raw)
        self._record_bytes = _bytes_of(decoded) // raw.size if grows else 0

    def next_of(self, raw: Records, partitions: int) -> Records:
        """Return as many of the first records as should be decoded at once."""
        most = _share(partitions) // self._record_bytes + 1 if self._record_bytes else _MOST_DECODED
        return raw.take(slice(min(most, _MOST_DECODED)))

    def defer(self, raw: Records, queued: Ints, blocking: Bools) -> Records:
        """Keep the records of the partitions that are ahead, and return the others."""
        if not (self._record_bytes or self._batches):
            return raw
        ahead = self.mask(len(queued))
        if self._record_bytes:
            ahead |= (queued >= _share(len(queued))) & ~blocking
        deferred = ahead[raw.partitions]
        for partition in np.unique(raw.partitions[deferred]).tolist():
            batches = self._batches.setdefault(partition, deque())
            batches.append(copied(raw.take(raw.partitions == partition)))
        return raw.take(~deferred) if deferred.any() else raw

    def awaited(self, blocking: Bools) -> Records | None:
        """Return the oldest deferred batch of a partition that the join waits for, if any."""
        return next((each[0] for number, each in self._batches.items() if blocking[number]), None)

    def drop_first(self, batch: Records, count: int) -> None:
        """Forget the first records of the batch that `awaited` gave."""
        partition = int(batch.partitions[0])
        batches = self._batches[partition]
        batches.popleft()
        if count < batch.size:
            batches.appendleft(batch.take(slice(count, None)))
        elif not batches:
            del self._batches[partition]

    def all(self) -> list[Records]:
        return [batch for batches in self._batches.values() for batch in batches]

    def mask(self, partitions: int) -> Bools:
        """Return which partitions have deferred records."""
        mask = np.zeros(partitions, np.bool_)
        mask[list(self._batches)] = True
        return mask

    def before(self, positions: Ints) -> Ints:
        """Return the positions, moved back to each partition's first deferred record."""
        positions = positions.copy()
        for partition, batches in self._batches.items():
            if partition < len(positions):  # it may have been added since
                positions[partition] = min(positions[partition], batches[0].offsets[0])
        return positions


def _share(partitions: int) -> int:
    return max(_QUEUED_BYTES // max(partitions, 1), _LEAST_SHARE)


def _bytes_of(records: Records) -> int:
    """Return about what the records take in a queue. A slate's context counts for nothing."""
    return int(records.values.lengths.sum()) + NODE.itemsize * records.size
