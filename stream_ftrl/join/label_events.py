"""The join's memory of one kind of label event: the clicks, or the confirmations.

A label event is read into a queue, moves to an index once an impression may need it, and is
forgotten once none can. `LabelEvents` holds both, with the skips and the counts of that kind.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Bools, Hashes, Ints, State
from stream_ftrl.config.base import DAY
from stream_ftrl.join.audit import LABEL_EVENT, thinned
from stream_ftrl.join.matching import (
    MATCHED,
    MATCHES,
    REPEATED,
    SKIP,
    TALLY,
    LabelEventsView,
    RecentIndex,
    tally,
)
from stream_ftrl.join.partitions import Partitions
from stream_ftrl.join.shortfall import Silence
from stream_ftrl.join.silences import STREAM, TOPIC, new_streams
from stream_ftrl.join.watermarks import FOREVER, NEVER, NONE


class Horizon(NamedTuple):
    """The times that say which label events can be forgotten, and how they are counted."""

    watermark: int
    """What the join has reached, or FOREVER once no impression is left."""
    oldest: int
    """No impression to come can have a label event from before this time."""
    started_at: int
    """Label events just after a start in mid-log belong to impressions that came before it."""


class LabelEvents:
    """The clicks or the confirmations. `LabelEventsView` says what each part is."""

    def __init__(self, queue: Partitions, index: RecentIndex, window: int, reach: int) -> None:
        self.queue = queue
        self.index = index
        self.window = window
        self.reach = reach
        self._grace = queue.lists.grace
        self.stream_time = StreamTime(self._grace)
        self.totals = np.zeros(1, MATCHES)
        self.streams = new_streams(1)
        self.skips = np.empty(0, SKIP)
        self.postponed: list[tuple[int, Silence]] = []
        """The silences to be judged again, each before the first impression after some time."""
        self._unused = np.empty(0, LABEL_EVENT)
        """For the audit: a sample of the rows that have left the index without an impression."""
        self._forgotten = np.zeros(len(TALLY), np.int64)
        """The tally of the rows that have left the index."""

    @property
    def view(self) -> LabelEventsView:
        """The arrays for a kernel. Take it anew for each call, since they may be replaced."""
        return LabelEventsView(
            queue=self.queue.lists,
            chains=self.index.chains,
            streams=self.streams,
            skips=self.skips,
            postponed_until=min((due for due, _ in self.postponed), default=FOREVER),
            totals=self.totals,
            window=self.window,
            reach=self.reach,
        )

    @property
    def idle_until(self) -> int:
        """The time up to which an idle partition is taken to be complete."""
        table = self.queue.table
        backlog = (table["position"] < table["newer_end"]).any()
        return self.stream_time.idle_until(backlog)

    def partitions_of(self, stream: int) -> Bools:
        """Return the mask of a stream's partitions."""
        partitions: Bools = np.arange(len(self.queue.table)) + 1 == stream
        return partitions | (stream == TOPIC)

    def seen(self, stream: int, queued: Any, until: int) -> Any:
        """Return a stream's indexed label events up to a watermark, and then these queued nodes."""
        rows = self.index.rows
        own = (rows["partition"] + 1 == stream) | (stream == TOPIC)
        ahead = queued[["id", "time", "watermark", "request"]].astype(LABEL_EVENT)
        return np.append(self._indexed(own & (rows["watermark"] <= until)), ahead)

    def unused(self, before: int, naming: Hashes | None = None) -> Any:
        """Return a sample of the label events that have found no impression.

        They are those before a time, and any later ones with the keys in `naming`.
        """
        rows = self.index.rows
        wanted = rows["time"] < before
        if naming is not None and len(naming):
            wanted |= np.isin(rows["key"], naming)
        used = (rows["outcome"] == MATCHED) | (rows["outcome"] == REPEATED)
        return np.append(self._unused, self._indexed(wanted & ~used))

    def note_outage(self, silence: Silence, reach: int, spoilt: Sequence[int]) -> None:
        """Skip the impressions of a silence, and those up to `reach` before it.

        `spoilt` has their partitions. A grace on either side allows for records out of order.
        """
        first = silence.began - reach - self._grace
        for partition in spoilt:
            self.skip(first, silence.ended + self._grace, partition, silence.stream)
        stream = self.streams[silence.stream]
        if stream["last"] == silence.began:
            stream["clicks_at_outage"] = stream["clicks"]
            stream["watermarks"] += silence.ended - silence.began  # or its timeout would grow

    def last_spoilt(self, stream: int) -> list[int]:
        """Return the partitions of the impressions that a stream's last outage is skipping."""
        skips = self.skips[self.skips["stream"] == stream]
        is_latest = skips["last"] == skips["last"].max(initial=0)
        spoilt: list[int] = skips["partition"][is_latest].tolist()
        return spoilt

    def set_deadline(self, stream: int, deadline: int) -> None:
        """Leave a stream's silence alone until this watermark. With FOREVER, it is settled."""
        self.streams[stream]["judged"] = 1
        self.streams[stream]["deadline"] = deadline

    def skip(self, first: int, last: int, partition: int = NONE, stream: int = NONE) -> None:
        """Have the impressions between these times skipped."""
        self.skips = np.append(self.skips, np.array((first, last, partition, stream), SKIP))

    def reserve(self, horizon: Horizon) -> None:
        """Grow the arrays to fit all that is queued, and forget what is behind the horizon."""
        if not self.index.has_capacity(self.queue.size):
            self._forgotten = self._tally(horizon, horizon.oldest)
            self._unused = thinned(self.unused(horizon.oldest))
            self.index.rebuild(self.queue.size, horizon.oldest)
        self.skips = self.skips[self.skips["last"] >= horizon.oldest]
        missing = 1 + len(self.queue.table) - len(self.streams)  # the topic, and each partition
        if missing > 0:
            self.streams = np.append(self.streams, new_streams(missing))

    def counts(self, horizon: Horizon) -> dict[str, int]:
        """Return the counts that TALLY names, with `matched` and `duplicate`."""
        counts = dict(zip(TALLY, self._tally(horizon, FOREVER).tolist(), strict=True))
        counts["held"] += self.queue.size
        counts["matched"] = int(self.totals["matched"][0])
        counts["duplicate"] = int(self.totals["repeated"][0])
        return counts

    def state(self, horizon: Horizon) -> State:
        """Return a copy of what a checkpoint stores. Rows behind the horizon are only counted."""
        state: State = {"rows": self.index.saved(horizon.oldest)}
        if len(self.index.chains.labels):
            state["labels"] = self.index.saved_labels(horizon.oldest)
        return state | {
            "totals": self.totals.view(np.int64).copy(),
            "forgotten": self._tally(horizon, horizon.oldest),
            "skips": self.skips.view(np.int64).copy(),
            "postponed": np.array([(due, *each) for due, each in self.postponed], np.int64).ravel(),
            "streams": self.streams.view(np.int64).copy(),
        }

    def restore(self, state: State) -> None:
        self.index.restore(state["rows"], state.get("labels"))
        self.totals.view(np.int64)[:] = state["totals"]
        self._forgotten[:] = state["forgotten"]
        self.skips = state["skips"].copy().view(SKIP)
        rows = state["postponed"].reshape(-1, 1 + len(Silence._fields)).tolist()
        self.postponed = [(due, Silence(*silence)) for due, *silence in rows]
        self.streams = state["streams"].copy().view(STREAM)

    def _indexed(self, wanted: Bools) -> Any:
        """Return a copy of these rows of the index, as rows of LABEL_EVENT."""
        rows = self.index.rows[wanted]
        events = np.zeros(len(rows), LABEL_EVENT)
        for name in ("key", "time", "watermark"):
            events[name] = rows[name]
        if len(self.index.chains.labels):
            events["label"] = self.index.chains.labels[: len(wanted)][wanted]
        return events

    def _tally(self, horizon: Horizon, before: int) -> Ints:
        """Return the tally of the forgotten rows, and of the indexed ones before a time."""
        due_from = horizon.started_at + self.window
        indexed = tally(self.index.chains, before, horizon.watermark, self._grace, due_from)
        return self._forgotten + np.array(indexed, np.int64)


class StreamTime:
    """The event time at the head of the log, which is as far as an idle partition can be trusted.

    The wall clock will not do: a mirror may lag, and the machine's clock may be fast. So it is the
    time of the newest label event, plus the time that has elapsed since. Confirmations may lag
    otherwise than clicks, so each kind has its own.
    """

    def __init__(self, grace: int) -> None:
        self._grace = grace
        self._newest_label_event = NEVER
        self._newest_impression = NEVER
        self._time = NEVER
        self._wall = NEVER
        self._seen_since_tick = False

    def see_impression(self, time: int) -> None:
        self._newest_impression = max(self._newest_impression, time)

    def see_label_event(self, time: int) -> None:
        if time >= self._newest_label_event and time != NEVER:
            self._newest_label_event = time
            self._seen_since_tick = True

    def tick(self, wall: int) -> None:
        """Move the time to the newest label event if there is a new one, or else on with the wall.

        Impressions are read late, and may lag otherwise, so they count only without label events.
        """
        self._newest_label_event = min(self._newest_label_event, wall)
        if self._time != NEVER and self._wall != NEVER:
            self._time += wall - self._wall
        if self._seen_since_tick:
            self._time = self._newest_label_event
        elif self._newest_label_event == NEVER:
            self._time = max(self._time, self._newest_impression)
        self._wall = wall
        self._seen_since_tick = False

    @property
    def lag(self) -> int:
        """How far the head of the log is behind the wall clock.

        A log that is over a day old is an archive, not a slow mirror, and has no lag.
        """
        lag = max(self._wall - max(self._time, self._newest_label_event), 0)
        return lag if lag < DAY else 0

    def idle_until(self, backlog: bool) -> int:
        """Return the time a grace before the head of the log.

        With a `backlog` of unread label events, the head is further on than any that was seen.
        """
        latest = self._wall - self._grace
        until = latest - self.lag
        return max(until, min(self._newest_label_event, latest) if backlog else NEVER)
