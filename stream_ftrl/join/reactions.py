"""The join's memory of one kind of event that follows an impression: clicks, or confirmations."""

from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Ints, State
from stream_ftrl.join.matching import MATCHES, TALLY, Known, tally
from stream_ftrl.join.outages import STREAM
from stream_ftrl.join.partitions import FOREVER, Partitions
from stream_ftrl.join.recent import Recent
from stream_ftrl.join.stream_time import StreamTime


class Horizon(NamedTuple):
    clock: int
    """What the join has reached, or FOREVER once no impression is left."""
    oldest: int
    """No impression to come can have a reaction from before this time."""
    started_at: int
    """Reactions just after a start in mid-log belong to impressions that came before it."""


class Reactions:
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
        indexed = tally(self.index.chains, before, horizon.clock, self._grace, due_from)
        return self._forgotten + np.array(indexed, np.int64)
