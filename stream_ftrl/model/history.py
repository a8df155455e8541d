"""The model's history: the past of each value of the fields that have `history: true`.

It follows from the examples alone, and not from the weights. So it has its own clock and its own
share of the memory, and may run ahead of the learner on another thread. `counters` keeps the pasts,
and `events/history.py` turns them into features.
"""

import math
from typing import Any, Self

import numpy as np

from stream_ftrl.batches import (
    NO_ROWS,
    PAST_WIDTH,
    Bools,
    Hashes,
    LabelledRows,
    Pasts,
    State,
    unnest,
)
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.history import HistoryFields, Lookups, with_history
from stream_ftrl.model import clock
from stream_ftrl.model.counters import (
    COUNTS,
    QUEUED,
    QUEUED_BYTES,
    VALUE,
    VALUE_BYTES,
    Counters,
    compact,
    follow,
    read_latest,
)
from stream_ftrl.model.eviction import budget_for
from stream_ftrl.model.table import CACHE_LINE, INDEX_BYTES_A_ROW, Index, reserve_block
from stream_ftrl.model.workspace import NO_PREDICTION_REQUESTS, EvictionLimits, PredictionRequests

_STEPS_A_LAG = 32
_EVICTED_SHARE = 0.1  # of the values, at a time
_LEAST_SHARE = 0.1  # of the memory budget
_MOST_SHARE = 1 / 3  # an id's weights and vector take about twice what its history does


def new_history(settings: Settings) -> "History | None":
    """Return an empty history, or None if no field has one."""
    if not FeatureSpec.of(settings).with_history:
        return None
    return History(settings, int(_MOST_SHARE * settings.model.memory_budget))


def restored_history(settings: Settings, state: State, saved: ModelSettings) -> "History | None":
    """Return the history of a model's state, which may have had none. None if no field has one.

    Its share of a new budget is what the weights leave free, within bounds. So to turn it on takes
    from them only if they are about to be evicted anyway.
    """
    if not FeatureSpec.of(settings).with_history:
        return None
    total = settings.model.memory_budget
    budget = saved_budget(state)
    if not budget or total != saved.memory_budget:
        least = max(_LEAST_SHARE, budget / saved.memory_budget) * total
        free = total - budget_for(state, settings.model)
        budget = int(min(max(free, least), _MOST_SHARE * total))
    return History.restore(settings, budget, unnest("history", state))


def saved_budget(state: State) -> int:
    """Return the bytes that a model's state had set aside for its history."""
    return _budget_of(unnest("history", state))


def _budget_of(state: State) -> int:
    return int(state["counts"].view(COUNTS)["budget"][0]) if state else 0


class History:
    """Gives rows their history, and counts them into it."""

    def __init__(self, settings: Settings, budget: int) -> None:
        self.budget = budget
        """Its part of `model.memory_budget`."""
        names = FeatureSpec.of(settings).with_history
        self._expiry = settings.model.expiry
        size = (budget - CACHE_LINE) * VALUE_BYTES // (VALUE_BYTES + INDEX_BYTES_A_ROW)
        size -= size % math.lcm(VALUE_BYTES, QUEUED_BYTES)
        block = reserve_block(size, settings.model)
        step = max(settings.lag // (_STEPS_A_LAG * SECOND), 1)
        self._counters = Counters(
            lookup=Index.empty(1),
            values=block.view(VALUE),
            queue=block.view(QUEUED),
            released=np.zeros(1, np.int64),
            counts=np.zeros(1, COUNTS),
            fields=HistoryFields.of(names),
            lag=settings.lag,
            step=step,
            # The clock must not shorten a gap in which labels have become final.
            longest_step=max(clock.longest_step(self._expiry), settings.lag + step * SECOND),
        )
        self._counts = self._counters.counts[0]
        self._counts["budget"] = budget
        self._sweep_interval = clock.sweep_interval(self._expiry)
        one_example = len(names) * (VALUE_BYTES + QUEUED_BYTES)
        self._most_bytes = size - one_example
        self.removals = 0
        """How often values have gone."""

    # Rows

    def follow(
        self, rows: LabelledRows, requests: PredictionRequests = NO_PREDICTION_REQUESTS
    ) -> tuple[LabelledRows, PredictionRequests]:
        """Count the rows in order. Return them and the requests, each with its history.

        A row has the past of a lag before it. A request has that of a version at its turn.
        """
        fields = self._counters.fields
        own = Lookups.of(rows.features, fields)
        requested = Lookups.of(requests.rows.features, fields)
        counted = answered = 0
        while counted < rows.size or answered < requests.rows.size:
            next_sweep = clock.next_sweep(int(self._counts["clock"]), self._sweep_interval)
            limits = EvictionLimits(next_sweep, self._most_bytes)
            counted, answered = follow(
                self._counters, rows, own, requested, requests.turns, limits, counted, answered
            )
            if counted < rows.size:
                self._sweep_and_evict(limits)
        rows = rows._replace(features=with_history(rows.features, fields, own))
        features = with_history(requests.rows.features, fields, requested)
        return rows, requests._replace(rows=requests.rows._replace(features=features))

    def as_served(self, rows: LabelledRows) -> LabelledRows:
        """Return rows with the history that a version would give them now. It counts nothing."""
        _, requests = self.follow(NO_ROWS, PredictionRequests.at_once(rows))
        return requests.rows

    # Expiry, eviction and forgetting

    def _sweep_and_evict(self, limits: EvictionLimits) -> None:
        """Do what is due, now that the kernel has stopped at one of these limits."""
        now = int(self._counts["clock"])
        if self._expiry and now >= limits.clock:
            before = now - now % self._sweep_interval - self._expiry
            self._remove(self._values["latest"]["last_seen"] < max(before // SECOND, 0))
        self._evict()
        counters = self._counters
        size = self.size + len(counters.fields.ids)
        if not counters.lookup.fits(size, len(counters.values)):
            self._reindex()

    def _evict(self) -> None:
        """Remove the least useful values until the rest fit, by the measure that features have."""
        while self.size and self._used_bytes > self._most_bytes:
            values = self._values
            idle = self._counts["latest"] - values["latest"]["last_seen"]
            use = (np.sqrt(values["impressions"][:, -1]) / (1 + idle)).astype(np.float32)
            count = int(_EVICTED_SHARE * self.size) + 1
            cut = np.partition(use, count - 1)[count - 1]
            to_delete = use < cut
            to_delete[np.flatnonzero(use == cut)[: count - to_delete.sum()]] = True  # the oldest
            self._remove(to_delete)
            self._counts["evicted"] += count

    def forget(self, keys: Hashes) -> None:
        """Remove these values."""
        self._remove(np.isin(self._values["key"], keys))

    def forget_field(self, history_id: int) -> None:
        """Remove the values of one field, given the id of its history."""
        self._remove(self._values["field"] == history_id)

    def _remove(self, to_delete: Bools) -> None:
        """Remove some values, with their entries in the queue. The others keep their order."""
        if not to_delete.any():
            return
        counts = self._counts
        is_kept = ~to_delete[self._queue["value"]]
        queue = self._queue[is_kept]
        queue["value"] -= to_delete.cumsum(dtype=np.uint32)[queue["value"]]
        counts["unfilled"] = is_kept[: counts["unfilled"]].sum()
        counts["queued"] = len(queue)
        self._counters.released[0] = 0
        self._queue[:] = queue
        counts["values"] = compact(self._values, to_delete)
        self._reindex()
        self.removals += 1

    def _reindex(self) -> None:
        """Build the index afresh, with capacity for at least one more example."""
        counters = self._counters
        index = Index.with_capacity(self.size + len(counters.fields.ids), len(counters.values))
        self._counters = counters._replace(lookup=index)
        index.fill(self._values)

    # What it holds

    @property
    def ids(self) -> dict[int, int]:
        """The id of each history, by that of its field."""
        fields = self._counters.fields
        return dict(zip(fields.sources.tolist(), fields.ids.tolist(), strict=True))

    @property
    def size(self) -> int:
        """How many values have a past."""
        return int(self._counts["values"])

    @property
    def evicted(self) -> int:
        """How many values have had to make way for others."""
        return int(self._counts["evicted"])

    @property
    def total_bytes(self) -> int:
        """All that counts against the budget."""
        return self._used_bytes + self._counters.lookup.cells.nbytes

    @property
    def _used_bytes(self) -> int:
        return self.size * VALUE_BYTES + int(self._counts["queued"]) * QUEUED_BYTES

    @property
    def last_second(self) -> int:
        """When a value was last counted. Any that changes from here on is seen at or after it."""
        return int(self._counts["latest"])

    @property
    def _values(self) -> Any:
        """The values, oldest first."""
        return self._counters.values[: self.size]

    @property
    def _queue(self) -> Any:
        """The queue's entries, newest first."""
        stop = len(self._counters.queue) - self._counters.released[0]
        return self._counters.queue[stop - self._counts["queued"] : stop]

    def keys(self) -> Hashes:
        return np.array(self._values["key"])

    def pasts(self, since: int = 0) -> Pasts:
        """Return what a version carries: the values that were seen from this second on."""
        keys = np.empty(self.size, np.uint64)  # unused pages take no memory
        pasts = np.empty((self.size, PAST_WIDTH), np.uint32)
        size = read_latest(self._values, since, keys, pasts)
        return Pasts(keys[:size], pasts[:size], self.last_second)

    # Saving and restoring

    def views(self) -> State:
        """Return the arrays as a checkpoint stores them, without a copy."""
        return {
            "counts": self._counters.counts.view(np.int64),
            "values": self._values.view(np.uint8),
            "queue": self._queue.view(np.uint8),
        }

    @classmethod
    def restore(cls, settings: Settings, budget: int, state: State) -> Self:
        """Go on from a saved state, if there is one. A smaller budget evicts down to it."""
        history = cls(settings, budget)
        if not state:
            return history
        if budget < _budget_of(state):
            larger = cls.restore(settings, _budget_of(state), state)
            larger._most_bytes = history._most_bytes
            larger._evict()
            state = larger.views()
        history.views()["counts"][:] = state["counts"]  # which gives the other views their sizes
        for name, view in history.views().items():
            view[:] = state[name]
        history._counts["budget"] = budget
        history._reindex()
        return history
