"""Joins impressions and clicks into labelled, sampled examples.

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
)
from stream_ftrl.config.base import DAY, MINUTE
from stream_ftrl.config.join import JoinSettings, SamplingSettings
from stream_ftrl.join import rules
from stream_ftrl.join.missing_clicks import MOST_READ_AHEAD, Scratch
from stream_ftrl.join.outages import (
    HOLD,
    HOLD_FOR_BOTH,
    NEEDS_IMPRESSIONS,
    OUTAGE,
    SOUND,
    STREAM,
    Verdict,
    streams_of_format_1,
)
from stream_ftrl.join.partitions import FOREVER, NEVER, NONE, Partitions
from stream_ftrl.join.recent import Chains, Recent
from stream_ftrl.join.rules import (
    HISTORY,
    MOST_IDS,
    OUTCOMES,
    TOTALS,
    JoinLimits,
    JoinMemory,
    Released,
)
from stream_ftrl.join.sampling import importance
from stream_ftrl.join.stats import JoinStats, Wait, tally_clicks
from stream_ftrl.join.stream_time import StreamTime

LOOKAHEAD = 4
_RUNS = 400_000, 2_000_000  # of impressions, and of clicks, which are queued without their bytes
_FAULTS = 256
_SAVED_COLUMNS = ("clock", "frozen_to", "granted", "counted_to", "resume_item")


class Joiner:
    def __init__(
        self,
        join: JoinSettings,
        sampling: SamplingSettings,
        span: Span = ALL_TIME,
        state: State | None = None,
    ) -> None:
        start = int(state["start"][0]) if state else span.start
        rate, guarded = sampling.negative_rate, join.outage_guard
        self._limits = JoinLimits(join.window, join.grace, rate, start, span.stop, guarded)
        seek = FOREVER if start == NEVER else start - 2 * join.grace
        self.queues = tuple(Partitions(LOOKAHEAD, join.grace, runs, seek) for runs in _RUNS)
        self._outages, self._streams = np.empty((0, 2), np.int64), np.zeros(0, STREAM)
        self._history = np.array([(FOREVER, 0)], HISTORY)
        self._stream_time = StreamTime(join.grace)
        self._clicks, self._requests, self._ids = (
            Recent(state[name] if state else None) for name in ("clicks", "requests", "ids")
        )
        self._totals = np.zeros(1, TOTALS)
        self._totals["clock"] = NEVER
        self._forgotten_clicks = np.zeros(6, np.int64)
        self._malformed = np.zeros((len(Side), _FAULTS), np.int64)
        self._after_quiet = np.zeros(1, np.int64)
        self._disorder = np.zeros(DAY // MINUTE + 1, np.int64)
        self._started_at = start
        self._scratch = np.empty((2, MOST_READ_AHEAD), np.int64)
        self._halt = Verdict(SOUND, NEVER)
        if state:
            self._restore(state)

    @property
    def clock(self) -> int:
        """No example to come has a clock before it."""
        return int(self._totals["clock"][0])

    def take_over(self, offsets: Ints, items: Ints, clock: int) -> None:
        """Go on where another joiner got to. Earlier impressions are read, and not released."""
        table = self.queues[Side.IMPRESSIONS].table
        table["emit_from"] = table["counted_to"] = offsets
        table["emit_from_item"], self._started_at = items, clock

    def lose_clicks(self, until: int) -> None:
        """Say that clicks before this time are gone, so that impressions up to it are skipped."""
        self._note_outage(NEVER, until - self._limits.grace)

    def add(self, side: Side, records: Records, events: Events) -> Bools:
        """Returns which records are new: the others were counted before a restart."""
        table, sound = self.queues[side].table, events.faults == 0
        new: Bools = records.offsets >= table["counted_to"][records.partitions]
        self._malformed[side] += np.bincount(events.faults[new & ~sound], minlength=_FAULTS)
        overdue = new & sound & (events.times < table["granted"][records.partitions])
        self._stream_time.see(
            int(events.times.max(initial=NEVER, where=sound)), side is Side.CLICKS
        )
        if side is Side.CLICKS:
            if overdue.any() and self._halt.kind in (HOLD, HOLD_FOR_BOTH):
                self.forget_ends()  # a backlog has begun to flow, and may reach other partitions
            overdue &= events.times < self.clock + self._limits.window
            data, starts, ends = records.keys
            keyed = Blobs(
                data, starts, np.minimum(ends, starts + 1)
            )  # whether it has one is enough
            records = records._replace(keys=keyed, values=Blobs.blank(records.size))
        self._after_quiet += np.count_nonzero(overdue)
        self.queues[side].push(records, events)
        return new

    def observe_ends(self, ends: tuple[Ints, ...], wall_time: int) -> None:
        """Take the end offsets that the broker gave, and the time at which it was asked."""
        for partitions, newest in zip(self.queues, ends, strict=True):
            partitions.table["older_end"] = partitions.table["newer_end"]
            partitions.table["newer_end"] = newest
        self._stream_time.tick(wall_time)

    def forget_ends(self) -> None:
        """After a break in the watch, equal end offsets would prove nothing."""
        for partitions in self.queues:
            partitions.table[["older_end", "newer_end"]] = NONE

    def release(self) -> Examples:
        impressions, clicks = self.queues
        backlog = (clicks.table["position"] < clicks.table["newer_end"]).any()
        for partitions in self.queues:
            partitions.refresh(self._stream_time.idle_until(backlog))
        self._make_room()
        indexes: tuple[Chains, Chains, Chains]
        indexes = self._clicks.chains, self._requests.chains, self._ids.chains
        room = impressions.size
        columns = np.empty(room, np.int64), np.empty(room, bool), np.empty(room)
        out, size = Released(*columns, self._disorder), 0
        spare = impressions.lists._replace(partitions=np.empty_like(impressions.table))
        notes = self._streams, self._totals, self._history
        scratch = Scratch(spare, self._scratch[0], self._scratch[1])
        while True:
            memory = JoinMemory(*indexes, self._outages, *notes, scratch)
            size, self._halt, began = rules.release(
                impressions.lists, clicks.lists, memory, self._limits, out, size
            )
            if self._halt.kind != OUTAGE:
                break
            self._note_outage(began, self._halt.time)
        if self._horizon() == FOREVER:
            rules.absorb_all(clicks.lists, memory)
        nodes = impressions.lists.nodes.take(out.nodes[:size])
        places = nodes["partition"].copy(), nodes["offset"].copy(), nodes["clock"].copy()
        labels, draws = out.labels[:size], out.draws[:size]
        weights = importance(draws, self._limits.negative_rate)
        requests = nodes["request"].copy()
        return Examples(*places, labels, weights, draws, requests, *impressions.blobs(nodes))

    def wait(self) -> Wait:
        impressions, clicks = self.queues
        clock, (kind, until) = impressions.next_clock(), self._halt

        def before(queue: Partitions, time: int) -> Bools:
            behind: Bools = (queue.table["clock"] <= time) & (queue.table["finished"] == 0)
            return behind & (time != NEVER)

        holding, ahead = kind in (HOLD, HOLD_FOR_BOTH), kind in (NEEDS_IMPRESSIONS, HOLD_FOR_BOTH)
        short = (
            impressions.short() if kind == SOUND else before(impressions, until if ahead else NEVER)
        )
        needed = FOREVER if clock == FOREVER else NEVER if kind == NEEDS_IMPRESSIONS else until
        behind = before(clicks, needed)
        if holding:  # the others have clicks in hand, and would be read on without end
            behind &= clicks.table["size"] - clicks.table["pending"] <= 1
        awaited = np.zeros_like(short), behind & holding
        return Wait(clock, (short, behind), awaited, self._stream_time.lag)

    def stats(self) -> JoinStats:
        (impressions, clicks), totals = self.queues, self._totals[0]
        tally = self._forgotten_clicks + self._tally(self._clicks.rows)
        late, unmatched, held, due, covered, disordered = tally.tolist()
        malformed = self._malformed[:, :FILTERED].sum(axis=1).tolist()
        filtered = self._malformed[:, FILTERED].tolist()
        return JoinStats(
            impressions={
                **dict(zip(OUTCOMES, totals["outcomes"].tolist(), strict=True)),
                "malformed": malformed[Side.IMPRESSIONS],
                "filtered": filtered[Side.IMPRESSIONS],
                "held": impressions.count_within(Span(self._limits.start, self._limits.stop)),
            },
            clicks={
                "matched": int(totals["matched_clicks"]),
                "duplicate": int(totals["repeated_clicks"]),
                "late": late,
                "unmatched": unmatched,
                "malformed": malformed[Side.CLICKS],
                "filtered": filtered[Side.CLICKS],
                "held": held + clicks.size,
            },
            malformed={
                (Side(side), fault): int(self._malformed[side, fault])
                for side, fault in np.argwhere(self._malformed[:, :FILTERED]).tolist()
            },
            after_quiet=int(self._after_quiet[0]),
            clicks_out_of_order=disordered,
            needed_grace=self._needed_grace(),
            clicks_due=due,
            clicks_covered=covered,
            delay_counts=tuple(totals["delays"].tolist()),
            delay_sum_ms=int(totals["delay_sum"]),
            bytes=sum(part.bytes for part in (self._clicks, self._requests, self._ids))
            + sum(queue.bytes for queue in self.queues),
        )

    def state(self) -> State:
        since, rows = self._horizon() - 2 * self._limits.grace, self._clicks.rows
        state = {
            "start": np.array([self._limits.start]),
            "totals": self._totals.view(np.int64).copy(),
            "forgotten_clicks": self._forgotten_clicks + self._tally(rows[rows["time"] < since]),
            "malformed": self._malformed.copy(),
            "after_quiet": self._after_quiet.copy(),
            "clicks": self._clicks.state(since),
            "requests": self._requests.state(since),
            "ids": self._ids.state(since + self._limits.grace),
            "outages": self._outages.copy(),
            "streams": self._streams.view(np.int64).copy(),
            "history": self._history.view(np.int64).copy(),
        }
        for side, partitions in zip(Side, self.queues, strict=True):
            table = partitions.table
            counted = np.maximum(table["counted_to"], table["position"])
            columns = [table["taken_clock"], table["taken_frozen_to"], table["granted"], counted]
            columns.append(partitions.resume_items())
            state[f"{side.label}.partitions"] = np.stack([partitions.resume_offsets(), *columns])
        return state

    def _restore(self, state: State) -> None:
        self._totals.view(np.int64)[:] = state["totals"]
        self._forgotten_clicks[: len(state["forgotten_clicks"])] = state["forgotten_clicks"]
        self._malformed[:], self._after_quiet[:] = state["malformed"], state["after_quiet"]
        self._outages = state["outages"].copy()
        for side, partitions in zip(Side, self.queues, strict=True):
            offsets, *columns = state[f"{side.label}.partitions"]
            partitions.extend(offsets)
            table = partitions.table
            for name, column in zip(_SAVED_COLUMNS, columns, strict=False):
                table[name] = column
            table["resume_offset"] = offsets
            table["taken_clock"], table["taken_frozen_to"] = table["clock"], table["frozen_to"]
            self._stream_time.see(int(table["clock"].max(initial=NEVER)), side is Side.CLICKS)
        if "streams" in state:
            self._streams = state["streams"].copy().view(STREAM)
            self._history.view(np.int64)[:] = state["history"]
        else:  # format 1 has other things in place of `frozen_to`
            table, self._history["first_clock"] = self.queues[Side.CLICKS].table, 0
            self._streams = streams_of_format_1(
                table["clock"], table["frozen_to"], self._limits.grace
            )
            for partitions in self.queues:
                partitions.table[["frozen_to", "taken_frozen_to"]] = 0

    def _needed_grace(self) -> int | None:
        """None if none was dropped, or if it is over a day, which only a wrong clock explains."""
        dropped = self._disorder.cumsum()
        grace = (int(dropped.searchsorted(0.99 * dropped[-1])) + 1) * MINUTE
        return grace if dropped[-1] and grace <= DAY else None

    def _note_outage(self, began: int, ended: int) -> None:
        self._outages = np.append(self._outages, [[began, ended]], axis=0)

    def _horizon(self) -> int:
        """M, or FOREVER once no impression is left for any click."""
        return FOREVER if self.queues[Side.IMPRESSIONS].next_clock() == FOREVER else self.clock

    def _tally(self, rows: np.ndarray) -> Ints:
        # Clicks just after a start in mid-log belong to impressions that came before it.
        due_from = self._started_at + self._limits.window
        return tally_clicks(rows, self._horizon(), self._limits.grace, due_from)

    def _make_room(self) -> None:
        (impressions, clicks), grace = self.queues, self._limits.grace
        since = self._horizon() - 2 * grace
        if len(forgotten := self._clicks.reserve(clicks.size, since)):
            self._forgotten_clicks += self._tally(forgotten)
        self._requests.reserve(clicks.size, since)
        self._ids.reserve(impressions.size, since + grace, self._history["kept"][0] - MOST_IDS)
        self._outages = self._outages[self._outages[:, 1] >= since]
        if (new := len(clicks.table) + 1 - len(self._streams)) > 0:
            self._streams = np.append(self._streams, np.zeros(new, STREAM))
