"""The keyed, append-only log that snapshots are stored in."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple, Protocol

CHUNK_BYTES = 512 * 1024
_CHUNKS_A_COMMIT = 64  # keeps each transaction far from its timeout, whatever the model's size


class Entry(NamedTuple):
    offset: int
    key: bytes
    value: bytes | None
    """None is a tombstone. Compaction may remove any entry that a later one shares a key with."""


class Log(Protocol):
    def bounds(self) -> tuple[int, int]:
        """The first offset, and the one that follows all that is committed."""

    def read(self, start: int, stop: int) -> Iterator[Entry]:
        """Committed entries from `start` up to `stop`. Offsets can have gaps."""


class WritableLog(Log, Protocol):
    def append(self, entries: Iterable[tuple[bytes, bytes | None]]) -> list[int]:
        """Commit all the entries or none, and return their offsets. Raises `FencedError`."""


def append_chunks(log: WritableLog, chunks: Iterator[tuple[bytes, bytes]]) -> list[int]:
    offsets: list[int] = []
    while group := list(islice(chunks, _CHUNKS_A_COMMIT)):
        offsets += log.append(group)
    return offsets


def backwards(log: Log, first: int, stop: int) -> Iterator[Entry]:
    """The entries from the newest on. Little is read beyond those that are asked for."""
    step = 4
    while stop > first:
        start = max(first, stop - step)
        yield from reversed(list(log.read(start, stop)))
        stop, step = start, min(step * 4, 256)
