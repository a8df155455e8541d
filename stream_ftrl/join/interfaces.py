"""What a feed gives to a trainer, and what it needs of its sources, its decoders and its join."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

from stream_ftrl.batches import (
    Bools,
    Events,
    Examples,
    Ints,
    Records,
    Side,
    State,
)
from stream_ftrl.events.schema import Schema
from stream_ftrl.join.audit import Evidence
from stream_ftrl.join.dead_letters import DeadLetters
from stream_ftrl.join.partitions import Partitions
from stream_ftrl.metrics.outcomes import JoinStats, Wait

Decode: TypeAlias = Callable[[Records], tuple[Records, Events]]
"""Turns raw records into JSON, with one row for each event, and finds their ids and times.

Where records grow much, it decodes only the first of a batch: see `Events.records`.

One that learns the impressions' schema on the way keeps it in its attribute `schema`. One that
knows why records of its last batch were undecodable counts that in its attribute `causes`.
"""
Locate: TypeAlias = Callable[[int, int], str]
"""Names a partition and an offset, for messages."""
TopicIds: TypeAlias = Sequence[tuple[str, str | None]]
"""The name and id of each topic that is read. Files have none."""


class Feed(Protocol):
    """Labelled, sampled examples in learning order: from logs, or from a labelled table."""

    dead_letters: DeadLetters
    topics: TopicIds
    restored: bool
    """Whether it goes on from a checkpoint's `state`."""

    @property
    def watermark(self) -> int | None:
        """The event time that it has reached."""

    @property
    def progress(self) -> float | None:
        """The share of its input that has been read, if that is known."""

    @property
    def schema(self) -> Schema:
        """The schema of its impressions. Empty for JSON, and until it knows one."""

    @property
    def too_recent(self) -> int:
        """How many `skipped` impressions lost nothing: the input ends before their labels."""

    def next(self) -> Examples | None:
        """Return the next batch, which may be empty, or None at the end."""

    def locate(self, partition: int, offset: int) -> str:
        """Say where an example came from."""

    def stats(self) -> JoinStats: ...

    def evidence(self) -> Evidence:
        """Return what it knows about its labels."""

    def state(self) -> State: ...

    def close(self) -> None: ...


class Source(Protocol):
    """A topic, or files. Arrays have one element for each partition."""

    name: str
    slots: Ints
    """Each partition's number among those of all the topics that are read as one."""
    positions: Ints
    """The next offset to read."""
    may_stall: bool
    """Whether a read may wait without end, as that of a pipe does."""

    @property
    def exhausted(self) -> Bools: ...

    @property
    def progress(self) -> float | None: ...

    def read(self, timeout: float) -> Records:
        """Return the next batch, waiting up to `timeout` seconds for it."""

    def throttle(self, queued: Ints, blocking: Bools) -> None:
        """Hold back the partitions with many bytes `queued`, unless they are `blocking`."""

    def locate(self, partition: int, offset: int) -> str: ...

    def close(self) -> None: ...


class Join(Protocol):
    """Makes examples of queued records: the `Joiner`, or the `Merger` of what workers joined."""

    @property
    def queues(self) -> Sequence[Partitions]:
        """One for each input."""

    @property
    def watermark(self) -> int: ...

    def add(self, side: Side, records: Records, events: Events) -> Bools:
        """Queue an input's records, and return which were not yet counted before a restart."""

    def release(self) -> Examples:
        """Take out the next batch of the examples that no later record can change."""

    def wait(self) -> Wait:
        """Say which partitions hold up the next example."""

    def stats(self) -> JoinStats: ...

    def evidence(self) -> Evidence: ...

    def state(self) -> State: ...
