"""The keyed, append-only log that snapshots are stored in."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol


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
