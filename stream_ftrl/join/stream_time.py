"""What time it is at the head of the log, which is as far as an idle partition can be trusted.

The trainer's own date will not do: a mirror may lag, and a clock may be fast. So it is the newest
event time seen, plus the time that has elapsed since. Confirmations may lag otherwise than clicks,
so they have a time of their own, in which they play the part of clicks.
"""

from stream_ftrl.config.base import DAY
from stream_ftrl.join.partitions import NEVER


class StreamTime:
    def __init__(self, grace: int) -> None:
        self._grace = grace
        self._newest_click = self._newest_impression = self._time = self._wall = NEVER
        self._new_click = False

    def see(self, time: int, is_click: bool) -> None:
        if not is_click:
            self._newest_impression = max(self._newest_impression, time)
        elif time >= self._newest_click and time != NEVER:
            self._newest_click, self._new_click = time, True

    def tick(self, wall: int) -> None:
        """Impressions are read late, and may lag otherwise, so they count only without clicks."""
        self._newest_click = min(self._newest_click, wall)
        self._time += wall - self._wall if NEVER not in (self._time, self._wall) else 0
        if self._new_click:
            self._time = self._newest_click
        elif self._newest_click == NEVER:
            self._time = max(self._time, self._newest_impression)
        self._wall, self._new_click = wall, False

    @property
    def lag(self) -> int:
        """Behind the wall clock. A log that is over a day old is an archive, not a slow mirror."""
        lag = max(self._wall - max(self._time, self._newest_click), 0)
        return lag if lag < DAY else 0

    def idle_until(self, backlog: bool) -> int:
        """With a backlog of clicks, the head of the log is further on than any that was seen."""
        latest = self._wall - self._grace
        return max(latest - self.lag, min(self._newest_click, latest) if backlog else NEVER)
