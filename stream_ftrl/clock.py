"""The time of day and the time elapsed. Loops are handed a clock, so that tests can drive it."""

import time

from stream_ftrl.config.times import wall_time


class Clock:
    """The system's time. A test hands in an object with the same two functions."""

    now = staticmethod(wall_time)
    """Epoch milliseconds."""
    monotonic = staticmethod(time.monotonic)
    """Seconds."""


SYSTEM_CLOCK = Clock()


class Timer:
    """Tells a loop when a period has passed. It has no thread: the loop asks."""

    def __init__(
        self, milliseconds: int, clock: Clock = SYSTEM_CLOCK, due_at_once: bool = False
    ) -> None:
        self._seconds = milliseconds / 1000
        self._clock = clock
        self._next = clock.monotonic() + (0 if due_at_once else self._seconds)

    def due(self) -> bool:
        """Return whether the period has passed, and if so start the next."""
        if self._clock.monotonic() < self._next:
            return False
        self._next = self._clock.monotonic() + self._seconds
        return True
