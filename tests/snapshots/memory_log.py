"""A log in memory that behaves as a compacted topic under transactions does."""

from stream_ftrl.batches import LogEntry


class MemoryLog:
    def __init__(self, entries=()):
        self.entries = list(entries)
        self.bytes_read = 0
        self._first, self._end = 0, entries[-1].offset + 1 if entries else 0

    def bounds(self):
        return self._first, self._end

    def read(self, start, stop):
        for entry in [entry for entry in self.entries if start <= entry.offset < stop]:
            self.bytes_read += len(entry.value or b"")
            yield entry

    def append(self, entries):
        added = [LogEntry(self._end + i, key, value) for i, (key, value) in enumerate(entries)]
        if added:
            self.entries += added
            self._end += len(added) + 1  # the commit marker
        return [entry.offset for entry in added]

    def compact(self):
        """Keep the last entry of each key, unless that is a tombstone."""
        last = {entry.key: entry for entry in self.entries}
        self.entries = sorted(entry for entry in last.values() if entry.value is not None)

    def truncate(self, offset):
        """Drop all before `offset`, as retention does."""
        self.entries = [entry for entry in self.entries if entry.offset >= offset]
        self._first = offset
