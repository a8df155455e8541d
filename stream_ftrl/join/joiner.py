"""Joins impressions, clicks and confirmations into labelled, sampled examples.

An impression is positive if a click names it within the window W, and negative if none does. So
the join must know when no such click can come any more, although records arrive out of order, by
up to the grace G, and on partitions that are read at different speeds. Clicks and confirmations
are both *label events*. Only a join with `only_if` has confirmations.

Watermarks
----------
Each partition has a *watermark*: the event time that it has reached, which never goes back. Each
record is stamped with the watermark at its offset. That follows from the records around it, and
not from when they were read. A partition's *frontier* is the least watermark that a record still
to come can have. It is the partition's watermark, or later if the partition is idle or finished.

Impressions wait in Kafka
-------------------------
An impression of time t *closes* at t + W + G, and has no label before the clicks have got that
far. To keep every open impression would take a window of the whole traffic in memory. Label
events are fewer, and only their ids and times matter. So they are read ahead into an index, and
the impressions are read a window and a grace behind them. `wait` names the partitions that hold
things up, and the reader leaves the others in the log. A checkpoint stores the index, but no
impression: those that were queued are read again.

The order of release
--------------------
Impressions leave in the order (watermark, partition, offset). The earliest one leaves once

  1. the impressions' frontiers show that none can come before it;
  2. the label events' frontiers are past the time at which it closes; and
  3. each silence of label events up to then is known to be a lull, or an outage that has ended.

Each test looks at the log alone, never at how far it has been read. So the examples and their
order are the same for any batch sizes, any interleaving of the topics, and any restarts. Only
idleness goes by the wall clock, and a jump in time at the end of a replay's input. `after_quiet`
counts the records that have proved idleness wrong.

Outcomes
--------
An impression gets one outcome as it leaves. Only `positive` and `negative` ones become examples.
The others are `late`, `early`, `duplicate`, `skipped` for an outage, `unconfirmed` or
`sampled_out`. A record that is `malformed` or `filtered` is counted, and never queued.

The parts
---------
    partitions      the queues, whose records' bytes stay in the batches that `held` has
    watermarks      each record's watermark, and each partition's frontier
    matching        the index of label events, and whether one counts for an impression
    label_events    all that is remembered of the clicks, or of the confirmations
    silences        when label events have been silent for too long
    outages         whether such a silence is an outage, by `shortfall` and `composition`
    recent_past     which values had the last clicks, where those are sparse
    audit           what became of the clicks that gave no label, for the rules of `trust`
    rules           the loop that releases impressions, the exact outcomes, and sampling
    early           the labels within the fresh layer's window, for a pass over the past
    delays          how long each label took, for `check`

The joiner does no I/O. Its owner extends its `queues` with the partitions, and then repeats:
`add` what it has read, `release`, and read the partitions that `wait` names. A live owner also
passes the broker's end offsets to `observe_ends`, which is how partitions are found idle.
"""

import numpy as np

from stream_ftrl.batches import (
    ALL_TIME,
    FILTERED,
    Bools,
    Events,
    Examples,
    Ints,
    Records,
    Side,
    Span,
    State,
    nest,
    unnest,
)
from stream_ftrl.config.settings import Settings
from stream_ftrl.join import rules
from stream_ftrl.join.audit import Audit, Evidence, harmless, is_dropped
from stream_ftrl.join.delays import label_delays
from stream_ftrl.join.early import EarlyLimits, early_labels
from stream_ftrl.join.label_events import Horizon, LabelEvents
from stream_ftrl.join.matching import RecentIndex
from stream_ftrl.join.old_formats import upgraded
from stream_ftrl.join.outages import Need, OutageGuard, Undecided
from stream_ftrl.join.partitions import MOST_RELEASED_BYTES, Partitions
from stream_ftrl.join.recent_past import ENTRY
from stream_ftrl.join.rules import (
    MOST_IDS,
    TOTALS,
    JoinLimits,
    JoinMemory,
    Released,
    importance,
)
from stream_ftrl.join.silences import TOPIC
from stream_ftrl.join.watermarks import FOREVER, NEVER, NONE
from stream_ftrl.metrics.outcomes import CLICK_OUTCOMES, OUTCOMES, SKIPPED, JoinStats, Wait

LOOKAHEAD = 4
"""How many records in a row it takes to move a watermark."""
# How many records a topic may queue to test jumps in time. Label events are queued without their
# bytes, so more of them fit.
_IMPRESSION_RUNS = 400_000
_LABEL_EVENT_RUNS = 2_000_000
_PARSE_ERRORS = 256  # a parse error is one byte


class Joiner:
    """The join of one model's inputs. It labels the impressions with a watermark in `span`.

    With the `state` of an earlier joiner it goes on from there, and keeps that one's start.
    With `early`, each example also gets its early label.
    """

    def __init__(
        self,
        settings: Settings,
        span: Span = ALL_TIME,
        state: State | None = None,
        early: bool = False,
    ) -> None:
        join = settings.join
        start = int(state["start"][0]) if state else span.start
        by_label = bool(settings.only_if and settings.only_if.label_id)
        self.sides = settings.sides
        self._started_at = start
        self._limits = JoinLimits(
            grace=join.grace,
            negative_rate=settings.sampling.negative_rate,
            start=start,
            stop=span.stop,
            guarded=join.outage_guard,
            only_if=bool(settings.only_if),
            by_label=by_label,
        )
        self._early_limits = EarlyLimits.of(settings) if early else None

        read_from = FOREVER if start == NEVER else start - 2 * join.grace
        impressions = Partitions(LOOKAHEAD, join.grace, _IMPRESSION_RUNS, read_from)
        clicks, confirmations = (
            Partitions(LOOKAHEAD, join.grace, _LABEL_EVENT_RUNS, read_from, keeps_bytes=False)
            for _ in range(2)
        )
        self.queues = (impressions, clicks, confirmations)[: len(self.sides)]

        self._clicks = LabelEvents(
            clicks, RecentIndex(), window=join.window, reach=join.window + join.grace
        )
        # Kernels take confirmations even without `only_if`. They then have no partitions.
        self._confirmations = LabelEvents(
            confirmations,
            RecentIndex(tight=True, labelled=by_label),
            window=settings.only_if_window,
            # A silence of clicks is judged by the waiting impressions' clicks. With label ids,
            # those are found through confirmations, which must be indexed as far as the clicks.
            reach=settings.lag if by_label else settings.only_if_window + join.grace,
        )
        self._label_events = {Side.CLICKS: self._clicks}
        if Side.ONLY_IF in self.sides:
            self._label_events[Side.ONLY_IF] = self._confirmations

        self._clicked_requests = RecentIndex()
        self._kept_ids = RecentIndex()
        self._totals = np.zeros(1, TOTALS)
        self._totals["watermark"] = NEVER
        self._malformed = np.zeros((len(Side), _PARSE_ERRORS), np.int64)
        self._after_quiet = np.zeros(1, np.int64)
        self._audit = Audit(settings)
        self._guard = OutageGuard(settings, self.queues, self._label_events)
        self._skipped_before_cut: int | None = None
        self._waiting = Undecided([])
        """With no needs, it is the next impression that is not known yet."""
        self._has_more = False
        self._released = np.empty(0, np.int64)
        """The nodes of the last examples."""
        if state:
            self._restore(upgraded(state, settings))

    @property
    def watermark(self) -> int:
        """The event time that the join has reached. No example to come has an earlier watermark."""
        return int(self._totals["watermark"][0])

    @property
    def too_recent(self) -> int:
        """How many impressions were skipped only because all the inputs end in mid-traffic."""
        newest = self.queues[Side.IMPRESSIONS].table["watermark"].max(initial=NEVER)
        if self._skipped_before_cut is None or newest > self._guard.cut_at:
            return 0
        return int(self._totals["outcomes"][0, SKIPPED]) - self._skipped_before_cut

    def take_over(self, offsets: Ints, items: Ints, watermark: int) -> None:
        """Go on where another joiner got to. Earlier impressions are read, and not released."""
        table = self.queues[Side.IMPRESSIONS].table
        table["emit_from"] = offsets
        table["emit_from_item"] = items
        table["counted_to"] = offsets
        self._started_at = watermark

    def lose(self, side: Side, until: int) -> None:
        """Skip the impressions up to this time, because the label events before it are gone."""
        self._label_events[side].skip(NEVER, until)
        self._label_events[side].set_deadline(TOPIC, FOREVER)  # that explains the first silence

    def add(self, side: Side, records: Records, events: Events) -> Bools:
        """Queue a side's valid records, count the others, and return which records are new.

        One that is not new was counted before a restart, and is being read again.
        """
        table = self.queues[side].table
        valid = events.parse_errors == 0
        new: Bools = records.offsets >= table["counted_to"][records.partitions]
        self._malformed[side] += np.bincount(
            events.parse_errors[new & ~valid], minlength=_PARSE_ERRORS
        )
        self._see(side, int(events.times.max(initial=NEVER, where=valid)))
        # These are dated before a time up to which their idle partition was taken to be complete.
        granted = table["granted"][records.partitions]
        overdue = new & valid & (events.times < granted)
        if side is Side.CLICKS:
            self._audit.note_clicks(records, events, new)
            self._audit.note_overdue((granted - events.times)[overdue] + self._limits.grace)
        if side is not Side.IMPRESSIONS:
            if overdue.any() and self._waiting.holding:
                self.forget_ends()  # a backlog has begun to flow, and may reach other partitions
            overdue &= events.times < self.watermark + self._label_events[side].window
        self._after_quiet += np.count_nonzero(overdue)
        self.queues[side].push(records, events)
        return new

    def observe_ends(self, ends: tuple[Ints, ...], wall_time: int) -> None:
        """Take the end offsets that the broker gave, and the time at which it was asked."""
        for partitions, newest in zip(self.queues, ends, strict=True):
            partitions.table["older_end"] = partitions.table["newer_end"]
            partitions.table["newer_end"] = newest
        for each in self._label_events.values():
            each.stream_time.tick(wall_time)

    def forget_ends(self) -> None:
        """Forget the end offsets, so that no partition is idle until they are observed anew.

        After a break in the watch, equal end offsets would prove nothing.
        """
        for partitions in self.queues:
            partitions.table[["older_end", "newer_end"]] = NONE

    def release(self) -> Examples:
        """Give the impressions that can leave their outcomes, up to a full batch of examples."""
        impressions = self.queues[Side.IMPRESSIONS]
        impressions.refresh(self._clicks.idle_until)
        for each in self._label_events.values():
            each.queue.refresh(each.idle_until)
        self._reserve()
        capacity = impressions.size
        out = Released(
            nodes=np.empty(capacity, np.int64),
            labels=np.empty(capacity, bool),
            draws=np.empty(capacity),
            bytes=np.zeros(1, np.int64),
        )
        size = 0
        while True:
            first = size
            size, halt = rules.release(impressions.lists, self._memory(), self._limits, out, size)
            if self._limits.guarded:
                self._guard.remember(out, slice(first, size))
            if waiting := self._resolve(halt):
                break
        self._waiting = waiting
        self._released = out.nodes[:size]
        self._has_more = bool(out.bytes[0] >= MOST_RELEASED_BYTES)
        if self._horizon().watermark == FOREVER:
            rules.index_all(self._memory(), self._limits)
        early = None
        if limits := self._early_limits:
            early = early_labels(impressions.lists.nodes, out, size, self._memory(), limits)
        return self._examples(out, size)._replace(early=early)

    def delays(self, side: Side) -> Ints:
        """Return how long the examples that were just released waited for that side's events."""
        nodes = self.queues[Side.IMPRESSIONS].lists.nodes[self._released]
        return label_delays(nodes, self._memory(), self._limits, side is Side.CLICKS)

    def _resolve(self, halt: rules.Halt) -> Undecided | None:
        """Judge the silence that the release has halted at, or else say what it waits for."""
        side = Side(halt.side)
        if halt.stream == NONE:
            need = Need(side, self.queues[side].everywhere, halt.until)
            return Undecided([] if halt.until == NEVER else [need])
        waiting = self._guard.judge(halt)
        if self._guard.cut_at != FOREVER and self._skipped_before_cut is None:
            self._skipped_before_cut = int(self._totals["outcomes"][0, SKIPPED])
        for first, last, *_ in self._clicks.skips.tolist():
            self._audit.forgive(first, last)
        return waiting

    def wait(self) -> Wait:
        """Return what held up the last `release`: the partitions that must be read further."""
        impressions = self.queues[Side.IMPRESSIONS]
        watermark = impressions.next_watermark()
        # Once no impression is left, the rest is read to be counted.
        blocking = [queue.not_past(FOREVER) & (watermark == FOREVER) for queue in self.queues]
        if not self._waiting.needs:
            blocking[Side.IMPRESSIONS] = impressions.short()
        for side, partitions, until in self._waiting.needs:
            known = slice(len(partitions))  # more may have been added since
            blocking[side][known] |= partitions & self.queues[side].not_past(until)[known]
        awaited = [behind & self._waiting.holding for behind in blocking]
        awaited[Side.IMPRESSIONS][:] = False
        longest = max(each.window for each in self._label_events.values())
        lag = max(
            each.stream_time.lag + each.window - longest for each in self._label_events.values()
        )
        return Wait(watermark, tuple(blocking), tuple(awaited), lag, self._has_more)

    def evidence(self) -> Evidence:
        """Return a copy of what the audit has noted."""
        watermark = self._horizon().watermark
        levels = self._audit.levels()
        dropped = np.concatenate([level[is_dropped(level["outcome"])] for level in levels])
        clicks = self._clicks.unused(watermark, dropped["label"])
        periods = [period for period in self._audit.periods if period.time < watermark]
        ours = clicks[clicks["time"] >= self._started_at + self._clicks.window]
        unmatched = np.stack([ours["time"], ours["time"], 1.0 - harmless(levels, ours)], axis=1)
        unreadable = [(period.time, period.time, period.unreadable) for period in periods]
        return Evidence(
            stats=self.stats(),
            unmatched=np.vstack([unmatched, *unreadable]),
            levels=tuple(levels),
            clicks=clicks,
            confirmations=self._confirmations.unused(watermark, dropped["id"]),
            periods=tuple(periods),
            overdue_by=self._audit.overdue_by,
        )

    def stats(self) -> JoinStats:
        """Return the counts of all that was added, by outcome. They go on across restarts."""
        totals = self._totals[0]
        matches = self._clicks.totals[0]
        horizon = self._horizon()
        clicks = self._clicks.counts(horizon) | self._unqueued(Side.CLICKS)
        confirmations = self._confirmations.counts(horizon) | self._unqueued(Side.ONLY_IF)
        span = Span(self._limits.start, self._limits.stop)
        indexes = (
            self._clicks.index,
            self._confirmations.index,
            self._clicked_requests,
            self._kept_ids,
        )
        return JoinStats(
            impressions={
                **dict(zip(OUTCOMES, totals["outcomes"].tolist(), strict=True)),
                **self._unqueued(Side.IMPRESSIONS),
                "held": self.queues[Side.IMPRESSIONS].count_within(span),
            },
            clicks={name: clicks[name] for name in CLICK_OUTCOMES},
            confirmations={n: confirmations[n] for n in CLICK_OUTCOMES if self._limits.only_if},
            clicked_unconfirmed=int(totals["clicked_unconfirmed"]),
            malformed={
                (Side(side), parse_error): int(self._malformed[side, parse_error])
                for side, parse_error in np.argwhere(self._malformed[:, :FILTERED]).tolist()
            },
            after_quiet=int(self._after_quiet[0]),
            confirmations_out_of_order=confirmations["out_of_order"],
            clicks_due=clicks["due"],
            clicks_covered=clicks["covered"],
            delay_counts=tuple(matches["delays"].tolist()),
            delay_sum_ms=int(matches["delay_sum"]),
            bytes=sum(part.bytes for part in indexes) + sum(queue.bytes for queue in self.queues),
        )

    def state(self) -> State:
        """Return a copy of what a checkpoint stores. It has offsets in place of queued records."""
        horizon = self._horizon()
        state = {
            "start": np.array([self._limits.start]),
            "totals": self._totals.view(np.int64).copy(),
            "malformed": self._malformed.copy(),
            "after_quiet": self._after_quiet.copy(),
            "past": self._guard.past.entries.view(np.uint8).copy(),
            "requests": self._clicked_requests.saved(horizon.oldest),
            "ids": self._kept_ids.saved(horizon.oldest + self._limits.grace),
        }
        for side, each in self._label_events.items():
            state |= nest(side.label, each.state(horizon))
        for side, queue in zip(self.sides, self.queues, strict=True):
            state[f"{side.label}.partitions"] = queue.saved()
        return state

    def _restore(self, state: State) -> None:
        """Load a state.

        If it lacks confirmations, or differs in whether they have label ids, their queue is left
        without partitions. The owner then starts them anew.
        """
        self._totals.view(np.int64)[:] = state["totals"]
        self._malformed[: len(state["malformed"])] = state["malformed"]
        self._after_quiet[:] = state["after_quiet"]
        self._clicked_requests.restore(state["requests"])
        self._kept_ids.restore(state["ids"])
        if "past" in state:
            self._guard.past.entries = state["past"].copy().view(ENTRY)
        for side, queue in zip(self.sides, self.queues, strict=True):
            own = unnest(side.label, state)
            if side is Side.ONLY_IF and (not own or ("labels" in own) != self._limits.by_label):
                continue
            queue.restore(own["partitions"])
            self._see(side, int(queue.table["watermark"].max(initial=NEVER)))
            if side in self._label_events:
                self._label_events[side].restore(own)

    def _see(self, side: Side, time: int) -> None:
        """Tell the stream times of a side's newest event. All of them follow the impressions."""
        if side is Side.IMPRESSIONS:
            for each in self._label_events.values():
                each.stream_time.see_impression(time)
        else:
            self._label_events[side].stream_time.see_label_event(time)

    def _horizon(self) -> Horizon:
        ended = self.queues[Side.IMPRESSIONS].next_watermark() == FOREVER
        watermark = FOREVER if ended else self.watermark
        # An impression may be a grace behind the watermark, and its click a grace before it.
        return Horizon(watermark, watermark - 2 * self._limits.grace, self._started_at)

    def _reserve(self) -> None:
        """Give each index the capacity for all that is queued. One that is full forgets the old."""
        horizon = self._horizon()
        for each in self._label_events.values():
            each.reserve(horizon)
        clicks = self._clicks.queue.size
        if not self._clicked_requests.has_capacity(clicks):
            self._clicked_requests.rebuild(clicks, horizon.oldest)
        impressions = self.queues[Side.IMPRESSIONS].size
        if not self._kept_ids.has_capacity(impressions):
            least_serial = self._totals["kept"][0] - MOST_IDS
            self._kept_ids.rebuild(impressions, horizon.oldest + self._limits.grace, least_serial)

    def _memory(self) -> JoinMemory:
        return JoinMemory(
            clicks=self._clicks.view,
            confirmations=self._confirmations.view,
            clicked_requests=self._clicked_requests.chains,
            kept_ids=self._kept_ids.chains,
            totals=self._totals,
            audited=self._audit.reservoirs,
        )

    def _examples(self, out: Released, size: int) -> Examples:
        """Return the first `size` rows of the kernel's output, with their records."""
        impressions = self.queues[Side.IMPRESSIONS]
        nodes = impressions.lists.nodes.take(out.nodes[:size])
        draws = out.draws[:size].copy()
        keys, values = impressions.blobs(nodes)
        return Examples(
            partitions=nodes["partition"].copy(),
            offsets=nodes["offset"].copy(),
            watermarks=nodes["watermark"].copy(),
            labels=out.labels[:size].copy(),
            weights=importance(draws, self._limits.negative_rate),
            draws=draws,
            requests=nodes["request"].copy(),
            keys=keys,
            values=values,
        )

    def _unqueued(self, side: Side) -> dict[str, int]:
        """Return the counts of a side's records that were never queued."""
        counts = self._malformed[side]
        return {"malformed": int(counts[:FILTERED].sum()), "filtered": int(counts[FILTERED])}
