"""The keyed, append-only log that snapshots are stored in."""

from collections.abc import Iterable, Iterator
from typing import Protocol

from stream_ftrl.batches import Entry


class Log(Protocol):
    def bounds(self) -> tuple[int, int]:
        """The first offset, and the one that follows all that is committed."""

    def read(self, start: int, stop: int) -> Iterator[Entry]:
        """Committed entries from `start` up to `stop`. Offsets can have gaps."""


class WritableLog(Log, Protocol):
    def append(self, entries: Iterable[tuple[bytes, bytes | None]]) -> list[int]:
        """Commit all the entries or none, and return their offsets. Raises `FencedError`."""


class LogWriter(Protocol):
    """The one writer of a model's logs."""

    def log(self, topic: str) -> WritableLog: ...

    def replaced(self) -> list[str]:
        """The topics that have been deleted since their logs were opened."""

    def reopen(self, topics: Iterable[str]) -> None: ...

    def verify(self) -> None:
        """Raise `FencedError` if a newer writer has taken over."""

    def close(self) -> None: ...


def backwards(log: Log, first: int, stop: int) -> Iterator[Entry]:
    """The entries from the newest on. Little is read beyond those that are asked for."""
    step = 4
    while stop > first:
        start = max(first, stop - step)
        yield from reversed(list(log.read(start, stop)))
        stop, step = start, min(step * 4, 256)
