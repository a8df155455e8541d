"""What the pipeline asks of a feed, and what a feed asks of a source of records."""

from collections.abc import Sequence
from typing import Protocol

from stream_ftrl.batches import Bools, Examples, Ints, Records, State
from stream_ftrl.feed.dead_letters import DeadLetters
from stream_ftrl.join.stats import JoinStats


class Feed(Protocol):
    """Labelled, sampled examples in learning order."""

    dead_letters: DeadLetters
    topics: Sequence[tuple[str, str | None]]
    """Name and id of each topic that is read."""
    restored: bool
    """Whether it goes on from a checkpoint's `state`."""

    @property
    def clock(self) -> int | None:
        """The event time that it has reached."""

    @property
    def progress(self) -> float | None: ...

    def next(self) -> Examples | None:
        """The next batch, which may be empty. None at the end."""

    def place(self, partition: int, offset: int) -> str:
        """Where an example came from, for messages."""

    def stats(self) -> JoinStats: ...

    def state(self) -> State: ...

    def close(self) -> None: ...


class Source(Protocol):
    """A file or a topic. Arrays have one element for each partition."""

    name: str
    numbers: Ints
    positions: Ints

    @property
    def exhausted(self) -> Bools: ...

    @property
    def progress(self) -> float | None: ...

    def read(self, patience: float) -> Records:
        """The next batch, for which it waits up to `patience` seconds."""

    def throttle(self, queued: Ints, blocking: Bools) -> None:
        """Hold back the partitions that are far ahead of the others."""

    def place(self, partition: int, offset: int) -> str: ...

    def close(self) -> None: ...
