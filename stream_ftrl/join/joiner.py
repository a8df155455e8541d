"""Joins impressions, clicks and confirmations into labelled, sampled examples.

The joiner does no I/O. Its owner extends its `queues`, adds what it read, passes on what the broker
says of the log's ends, and calls `release`. `wait` names the partitions that hold things up, so
impressions can wait in the log. However these calls are interleaved, the examples are the same.
"""

import numpy as np

from stream_ftrl.batches import (
    ALL_TIME,
    FILTERED,
    Blobs,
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
from stream_ftrl.config.base import DAY, MINUTE
from stream_ftrl.config.settings import Settings
from stream_ftrl.join import rules, tournament
from stream_ftrl.join.label_events import Horizon, LabelEvents
from stream_ftrl.join.matching import Recent
from stream_ftrl.join.old_formats import upgraded
from stream_ftrl.join.outages import (
    HOLD,
    HOLD_FOR_BOTH,
    MOST_READ_AHEAD,
    NEEDS_IMPRESSIONS,
    OUTAGE,
    SOUND,
    Scratch,
    Verdict,
)
from stream_ftrl.join.partitions import FOREVER, NEVER, NONE, Partitions
from stream_ftrl.join.rules import (
    HISTORY,
    MOST_IDS,
    TOTALS,
    Halt,
    JoinLimits,
    JoinMemory,
    Released,
    importance,
)
from stream_ftrl.metrics.outcomes import CLICK_OUTCOMES, OUTCOMES, JoinStats, Wait

LOOKAHEAD = 4
_RUNS = 400_000, 2_000_000, 2_000_000  # by side: reactions are queued without their bytes
_PARSE_ERRORS = 256


class Joiner:
    def __init__(
        self, settings: Settings, span: Span = ALL_TIME, state: State | None = None
    ) -> None:
        join, only_if, self.sides = settings.join, settings.only_if, settings.sides
        start = int(state["start"][0]) if state else span.start
        rate, by_label = settings.sampling.negative_rate, bool(only_if and only_if.label_id)
        switches = join.outage_guard, bool(only_if), by_label
        self._limits = JoinLimits(join.grace, rate, start, span.stop, *switches)
        seek = FOREVER if start == NEVER else start - 2 * join.grace
        shown, clicks, confirmations = (Partitions(LOOKAHEAD, join.grace, n, seek) for n in _RUNS)
        self.queues = (shown, clicks, confirmations)[: len(self.sides)]
        self._started_at, window = start, settings.only_if_window
        # A silence of clicks is judged by the waiting impressions' clicks, found by their labels.
        reach = settings.lag if by_label else window + join.grace
        self._clicks = LabelEvents(clicks, Recent(), join.window, join.window + join.grace)
        self._confirmations = LabelEvents(confirmations, Recent(True, by_label), window, reach)
        self._label_events = dict(
            zip(self.sides[1:], (self._clicks, self._confirmations), strict=False)
        )
        self._history = np.array([(FOREVER, 0)], HISTORY)
        self._requests, self._ids = Recent(), Recent()
        self._totals = np.zeros(1, TOTALS)
        self._totals["watermark"] = NEVER
        self._malformed = np.zeros((len(Side), _PARSE_ERRORS), np.int64)
        self._after_quiet = np.zeros(1, np.int64)
        self._disorder = np.zeros(DAY // MINUTE + 1, np.int64)
        self._scratch = np.empty((2, MOST_READ_AHEAD), np.int64)
        self._halt = Halt(Verdict(SOUND, NEVER), Side.CLICKS, NEVER)
        if state:
            self._restore(upgraded(state, join.grace))

    @property
    def watermark(self) -> int:
        """No example to come has a clock before it."""
        return int(self._totals["watermark"][0])

    def take_over(self, offsets: Ints, items: Ints, watermark: int) -> None:
        """Go on where another joiner got to. Earlier impressions are read, and not released."""
        table = self.queues[Side.IMPRESSIONS].table
        table["emit_from"] = table["counted_to"] = offsets
        table["emit_from_item"], self._started_at = items, watermark

    def lose(self, side: Side, until: int) -> None:
        """Reactions before this time are gone, so impressions up to it are skipped."""
        self._label_events[side].note_outage(NEVER, until - self._limits.grace)

    def add(self, side: Side, records: Records, events: Events) -> Bools:
        """Returns which records are new: the others were counted before a restart."""
        table, valid = self.queues[side].table, events.parse_errors == 0
        new: Bools = records.offsets >= table["counted_to"][records.partitions]
        self._malformed[side] += np.bincount(
            events.parse_errors[new & ~valid], minlength=_PARSE_ERRORS
        )
        overdue = new & valid & (events.times < table["granted"][records.partitions])
        self._see(side, int(events.times.max(initial=NEVER, where=valid)))
        if side is not Side.IMPRESSIONS:
            if overdue.any() and self._halt.verdict.kind in (HOLD, HOLD_FOR_BOTH):
                self.forget_ends()  # a backlog has begun to flow, and may reach other partitions
            overdue &= events.times < self.watermark + self._label_events[side].window
            data, starts, ends = records.keys
            keyed = Blobs(data, starts, np.minimum(ends, starts + 1))  # one byte shows it has a key
            records = records._replace(keys=keyed, values=Blobs.blank(records.size))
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
        """After a break in the watch, equal end offsets would prove nothing."""
        for partitions in self.queues:
            partitions.table[["older_end", "newer_end"]] = NONE

    def release(self) -> Examples:
        impressions = self.queues[Side.IMPRESSIONS]
        impressions.refresh(self._clicks.idle_until)
        for each in self._label_events.values():
            each.queue.refresh(each.idle_until)
        self._make_room()
        room = impressions.size
        columns = np.empty(room, np.int64), np.empty(room, bool), np.empty(room)
        out, size = Released(*columns, self._disorder), 0
        scratch = Scratch(tournament.new(len(impressions.table)), *self._scratch)
        own = self._requests.chains, self._ids.chains, self._totals, self._history, scratch
        while True:
            memory = JoinMemory(self._clicks.known, self._confirmations.known, *own)
            size, self._halt = rules.release(impressions.lists, memory, self._limits, out, size)
            (kind, ended), side, began = self._halt
            if kind != OUTAGE:
                break
            self._label_events[Side(side)].note_outage(began, ended)
        if self._horizon().watermark == FOREVER:
            rules.absorb_all(impressions.lists, memory, self._limits)
        nodes = impressions.lists.nodes.take(out.nodes[:size])
        places = nodes["partition"].copy(), nodes["offset"].copy(), nodes["watermark"].copy()
        labels, draws = out.labels[:size].copy(), out.draws[:size].copy()
        weights = importance(draws, self._limits.negative_rate)
        requests = nodes["request"].copy()
        return Examples(*places, labels, weights, draws, requests, *impressions.blobs(nodes))

    def wait(self) -> Wait:
        impressions = self.queues[Side.IMPRESSIONS]
        watermark, (kind, until) = impressions.next_watermark(), self._halt.verdict

        def before(queue: Partitions, time: int) -> Bools:
            behind: Bools = (queue.table["watermark"] <= time) & (queue.table["finished"] == 0)
            return behind & (time != NEVER)

        holding, ahead = kind in (HOLD, HOLD_FOR_BOTH), kind in (NEEDS_IMPRESSIONS, HOLD_FOR_BOTH)
        short = (
            impressions.short() if kind == SOUND else before(impressions, until if ahead else NEVER)
        )
        blocking, awaited = [short], [np.zeros_like(short)]
        for side, each in self._label_events.items():
            halts, table = side == self._halt.side and kind != NEEDS_IMPRESSIONS, each.queue.table
            behind = before(
                each.queue, FOREVER if watermark == FOREVER else until if halts else NEVER
            )
            if holding:  # the others have reactions in hand, and would be read on without end
                behind &= table["size"] - table["pending"] <= 1
            blocking.append(behind)
            awaited.append(behind & holding)
        longest = max(each.window for each in self._label_events.values())
        lag = max(
            each.stream_time.lag + each.window - longest for each in self._label_events.values()
        )
        return Wait(watermark, tuple(blocking), tuple(awaited), lag)

    def stats(self) -> JoinStats:
        totals, matches = self._totals[0], self._clicks.totals[0]
        unread = [
            {
                "malformed": int(parse_errors[:FILTERED].sum()),
                "filtered": int(parse_errors[FILTERED]),
            }
            for parse_errors in self._malformed
        ]
        clicks = self._clicks.counts(self._horizon()) | unread[Side.CLICKS]
        confirmations = self._confirmations.counts(self._horizon()) | unread[Side.ONLY_IF]
        span = Span(self._limits.start, self._limits.stop)
        indexes = self._clicks.index, self._confirmations.index, self._requests, self._ids
        return JoinStats(
            impressions={
                **dict(zip(OUTCOMES, totals["outcomes"].tolist(), strict=True)),
                **unread[Side.IMPRESSIONS],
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
            clicks_out_of_order=clicks["out_of_order"],
            confirmations_out_of_order=confirmations["out_of_order"],
            needed_grace=self._needed_grace(),
            clicks_due=clicks["due"],
            clicks_covered=clicks["covered"],
            delay_counts=tuple(matches["delays"].tolist()),
            delay_sum_ms=int(matches["delay_sum"]),
            bytes=sum(part.bytes for part in indexes) + sum(queue.bytes for queue in self.queues),
        )

    def state(self) -> State:
        horizon = self._horizon()
        state = {
            "start": np.array([self._limits.start]),
            "totals": self._totals.view(np.int64).copy(),
            "malformed": self._malformed.copy(),
            "after_quiet": self._after_quiet.copy(),
            "requests": self._requests.saved(horizon.oldest),
            "ids": self._ids.saved(horizon.oldest + self._limits.grace),
            "history": self._history.view(np.int64).copy(),
        }
        for side, each in self._label_events.items():
            state |= nest(side.label, each.state(horizon))
        for side, queue in zip(self.sides, self.queues, strict=True):
            state[f"{side.label}.partitions"] = queue.saved()
        return state

    def _restore(self, state: State) -> None:
        """Confirmations that it lacks, or lacks the label ids of, are left without partitions."""
        self._totals.view(np.int64)[:] = state["totals"]
        self._history.view(np.int64)[:] = state["history"]
        self._malformed[: len(state["malformed"])] = state["malformed"]
        self._after_quiet[:] = state["after_quiet"]
        self._requests.restore(state["requests"])
        self._ids.restore(state["ids"])
        for side, queue in zip(self.sides, self.queues, strict=True):
            own = unnest(side.label, state)
            if side is Side.ONLY_IF and not (own and ("labels" in own) == self._limits.by_label):
                continue
            queue.restore(own["partitions"])
            self._see(side, int(queue.table["watermark"].max(initial=NEVER)))
            if side in self._label_events:
                self._label_events[side].restore(own)

    def _see(self, side: Side, time: int) -> None:
        for other, each in self._label_events.items():
            if side in (other, Side.IMPRESSIONS):
                each.stream_time.see(time, side is other)

    def _needed_grace(self) -> int | None:
        """None if none was dropped, or if it is over a day, which only a wrong clock explains."""
        dropped = self._disorder.cumsum()
        grace = (int(dropped.searchsorted(0.99 * dropped[-1])) + 1) * MINUTE
        return grace if dropped[-1] and grace <= DAY else None

    def _horizon(self) -> Horizon:
        ended = self.queues[Side.IMPRESSIONS].next_watermark() == FOREVER
        watermark = FOREVER if ended else self.watermark
        return Horizon(watermark, watermark - 2 * self._limits.grace, self._started_at)

    def _make_room(self) -> None:
        horizon, shown = self._horizon(), self.queues[Side.IMPRESSIONS].size
        for each in self._label_events.values():
            each.make_room(horizon)
        if not self._requests.has_room(clicks := self._clicks.queue.size):
            self._requests.rebuild(clicks, horizon.oldest)
        if not self._ids.has_room(shown):
            least_serial = self._history["kept"][0] - MOST_IDS
            self._ids.rebuild(shown, horizon.oldest + self._limits.grace, least_serial)
