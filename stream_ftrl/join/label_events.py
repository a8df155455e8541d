"""The join's memory of one kind of event that follows an impression: clicks, or confirmations."""

from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Ints, State
from stream_ftrl.config.base import DAY
from stream_ftrl.join.matching import MATCHES, TALLY, Known, Recent, tally
from stream_ftrl.join.outages import STREAM
from stream_ftrl.join.partitions import FOREVER, NEVER, Partitions

# MERGED: What time it is at the head of the log, which is as far as an idle partition can be trusted.
#
# The trainer's own date will not do: a mirror may lag, and a clock may be fast. So it is the newest
# event time seen, plus the time that has elapsed since. Confirmations may lag otherwise than clicks,
# so they have a time of their own, in which they play the part of clicks.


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


class Horizon(NamedTuple):
    watermark: int
    """What the join has reached, or FOREVER once no impression is left."""
    oldest: int
    """No impression to come can have a reaction from before this time."""
    started_at: int
    """Reactions just after a start in mid-log belong to impressions that came before it."""


class LabelEvents:
    def __init__(self, queue: Partitions, index: Recent, window: int, reach: int) -> None:
        self.queue, self.index, self.window, self._reach = queue, index, window, reach
        self._grace = queue.lists.grace
        self.stream_time, self.totals = StreamTime(self._grace), np.zeros(1, MATCHES)
        self._outages, self._streams = np.empty((0, 2), np.int64), np.zeros(0, STREAM)
        self._forgotten = np.zeros(len(TALLY), np.int64)

    @property
    def known(self) -> Known:
        notes = self._streams, self._outages, self.totals
        return Known(self.queue.lists, self.index.chains, *notes, self.window, self._reach)

    @property
    def idle_until(self) -> int:
        table = self.queue.table
        return self.stream_time.idle_until((table["position"] < table["newer_end"]).any())

    def note_outage(self, began: int, ended: int) -> None:
        self._outages = np.append(self._outages, [[began, ended]], axis=0)

    def make_room(self, horizon: Horizon) -> None:
        """For all that is queued."""
        if not self.index.has_room(self.queue.size):
            self._forgotten = self._tally(horizon, horizon.oldest)
            self.index.rebuild(self.queue.size, horizon.oldest)
        self._outages = self._outages[self._outages[:, 1] >= horizon.oldest]
        if (new := len(self.queue.table) + 1 - len(self._streams)) > 0:
            self._streams = np.append(self._streams, np.zeros(new, STREAM))

    def counts(self, horizon: Horizon) -> dict[str, int]:
        counts = dict(zip(TALLY, self._tally(horizon, FOREVER).tolist(), strict=True))
        counts["held"] += self.queue.size
        matched, repeated = self.totals[["matched", "repeated"]][0].tolist()
        return counts | {"matched": matched, "duplicate": repeated}

    def state(self, horizon: Horizon) -> State:
        labelled = len(self.index.chains.labels) > 0
        return {
            "rows": self.index.saved(horizon.oldest),
            **({"labels": self.index.saved_labels(horizon.oldest)} if labelled else {}),
            "totals": self.totals.view(np.int64).copy(),
            "forgotten": self._tally(horizon, horizon.oldest),
            "outages": self._outages.copy(),
            "streams": self._streams.view(np.int64).copy(),
        }

    def restore(self, state: State) -> None:
        self.index.restore(state["rows"], state.get("labels"))
        self.totals.view(np.int64)[:], self._forgotten[:] = state["totals"], state["forgotten"]
        self._outages, self._streams = state["outages"].copy(), state["streams"].copy().view(STREAM)

    def _tally(self, horizon: Horizon, before: int) -> Ints:
        due_from = horizon.started_at + self.window
        indexed = tally(self.index.chains, before, horizon.watermark, self._grace, due_from)
        return self._forgotten + np.array(indexed, np.int64)
