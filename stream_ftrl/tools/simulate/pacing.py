"""Simulated traffic that happens now."""

import math
from collections.abc import Callable, Iterator
from threading import Event
from typing import Protocol, TypeVar

from stream_ftrl.config.base import SECOND
from stream_ftrl.config.times import wall_time
from stream_ftrl.tools.simulate.traffic import BLOCK

TICK_SECONDS = 0.05
Batch_co = TypeVar("Batch_co", covariant=True)


class Stream(Protocol[Batch_co]):
    """`Traffic`, or a `Market`."""

    start: int
    events_per_second: float

    @property
    def position(self) -> int: ...

    @property
    def clicks_to_come(self) -> int: ...

    def next(self, size: int, clicks_before: int | None = None) -> Batch_co: ...


def paced(
    traffic: Stream[Batch_co],
    events: int | None = None,
    stop: Event | None = None,
    clock: Callable[[], int] = wall_time,
) -> Iterator[Batch_co]:
    """Hand out each impression and click once the clock has passed its time.

    What is already due comes at full speed, so traffic that starts in the past is a backlog that
    goes on live. It ends when `stop` is set, or after `events` impressions and all their clicks.
    """
    stop = stop or Event()
    last = math.inf if events is None else traffic.position + events
    while not stop.is_set() and (traffic.position < last or traffic.clicks_to_come):
        now = clock()
        due = math.ceil((now - traffic.start) * traffic.events_per_second / SECOND)
        size = int(max(0, min(due, last, traffic.position + BLOCK) - traffic.position))
        # Clicks must not overtake impressions that are due and have not been handed out.
        behind = traffic.position + size < min(due, last)
        yield traffic.next(size, clicks_before=None if behind else now)
        if not behind:
            stop.wait(TICK_SECONDS)
