"""Joins impressions and clicks into labelled, sampled examples.

The joiner does no I/O. Its owner extends its `queues`, adds what it read, passes on what the broker
says of the log's ends, and calls `release`. `wait` names the partitions that hold things up, so
impressions can wait in the log. However these calls are interleaved, the examples are the same.
"""

import numpy as np

from stream_ftrl.batches import (
    ALL_TIME,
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
from stream_ftrl.config.join import JoinSettings, SamplingSettings
from stream_ftrl.join import rules
from stream_ftrl.join.partitions import FOREVER, NEVER, NONE, Partitions
from stream_ftrl.join.recent import Recent
from stream_ftrl.join.rules import OUTCOMES, TOTALS, JoinLimits, JoinMemory, Released
from stream_ftrl.join.sampling import importance
from stream_ftrl.join.stats import JoinStats, Wait, tally_clicks

LOOKAHEAD = 4
_FAULTS = 256
_SAVED_COLUMNS = ("clock", "steps", "granted", "counted_to")


class Joiner:
    def __init__(
        self,
        join: JoinSettings,
        sampling: SamplingSettings,
        span: Span = ALL_TIME,
        state: State | None = None,
    ) -> None:
        start = int(state["start"][0]) if state else span.start
        self._limits = JoinLimits(join.window, join.grace, sampling.negative_rate, start, span.stop)
        self.queues = (Partitions(LOOKAHEAD), Partitions(LOOKAHEAD, join.grace, join.outage_guard))
        self._clicks, self._requests, self._ids = (
            Recent(state[name] if state else None) for name in ("clicks", "requests", "ids")
        )
        self._totals = np.zeros(1, TOTALS)
        self._totals["clock"] = NEVER
        self._forgotten_clicks = np.zeros(5, np.int64)
        self._malformed = np.zeros((len(Side), _FAULTS), np.int64)
        self._after_quiet = np.zeros(1, np.int64)
        self._started_at = start
        self._idle_until = self._waiting_for = NEVER
        if state:
            self._restore(state)

    @property
    def clock(self) -> int:
        """No example to come has a clock before it."""
        return int(self._totals["clock"][0])

    def take_over(self, offsets: Ints, clock: int) -> None:
        """Go on where another joiner got to. Earlier impressions are read, and not released."""
        table = self.queues[Side.IMPRESSIONS].table
        table["emit_from"] = table["counted_to"] = offsets
        self._started_at = clock

    def lose_clicks(self, until: int) -> None:
        """Say that clicks before this time are gone, so that impressions up to it are skipped."""
        self.queues[Side.CLICKS].note_outages(np.array([[NEVER, until - self._limits.grace]]))

    def add(self, side: Side, records: Records, events: Events) -> Bools:
        """Returns which records are new: the others were counted before a restart."""
        table, sound = self.queues[side].table, events.faults == 0
        new: Bools = records.offsets >= table["counted_to"][records.partitions]
        self._malformed[side] += np.bincount(events.faults[new & ~sound], minlength=_FAULTS)
        overdue = events.times < table["granted"][records.partitions]
        self._after_quiet += np.count_nonzero(new & sound & overdue)
        if side is Side.CLICKS:
            records = records._replace(keys=(none := Blobs.blank(records.size)), values=none)
        self.queues[side].push(records, events)
        return new

    def observe_ends(self, ends: tuple[Ints, ...], wall_time: int) -> None:
        """Take the end offsets that the broker gave, and the time at which it was asked."""
        for partitions, newest in zip(self.queues, ends, strict=True):
            partitions.table["older_end"] = partitions.table["newer_end"]
            partitions.table["newer_end"] = newest
        self._idle_until = wall_time - self._limits.grace

    def forget_ends(self) -> None:
        """After a break in the watch, equal end offsets would prove nothing."""
        for partitions in self.queues:
            partitions.table[["older_end", "newer_end"]] = NONE

    def release(self) -> Examples:
        impressions, clicks = self.queues
        for partitions in self.queues:
            partitions.refresh(self._idle_until)
        self._make_room()
        indexes = (self._clicks.chains, self._requests.chains, self._ids.chains)
        memory, room = JoinMemory(*indexes, clicks.outages, self._totals), impressions.size
        out = Released(np.empty(room, np.int64), np.empty(room, bool), np.empty(room))
        size, self._waiting_for = rules.release(
            impressions.lists, clicks.lists, memory, self._limits, out
        )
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
        clock = impressions.next_clock()
        short = impressions.short() & (self._waiting_for == NEVER)
        needed = FOREVER if clock == FOREVER else self._waiting_for
        behind = (clicks.table["clock"] <= needed) & (needed != NEVER)
        behind &= clicks.table["finished"] == 0
        return Wait(clock, (short, behind), (np.zeros_like(short), behind & clicks.busy()))

    def stats(self) -> JoinStats:
        (impressions, clicks), totals = self.queues, self._totals[0]
        tally = self._forgotten_clicks + self._tally(self._clicks.rows)
        late, unmatched, held, due, covered = tally.tolist()
        malformed = self._malformed.sum(axis=1).tolist()
        return JoinStats(
            impressions={
                **dict(zip(OUTCOMES, totals["outcomes"].tolist(), strict=True)),
                "malformed": malformed[Side.IMPRESSIONS],
                "held": impressions.count_within(Span(self._limits.start, self._limits.stop)),
            },
            clicks={
                "matched": int(totals["matched_clicks"]),
                "duplicate": int(totals["repeated_clicks"]),
                "late": late,
                "unmatched": unmatched,
                "malformed": malformed[Side.CLICKS],
                "held": held + clicks.size,
            },
            malformed={
                (Side(side), fault): int(self._malformed[side, fault])
                for side, fault in np.argwhere(self._malformed).tolist()
            },
            after_quiet=int(self._after_quiet[0]),
            clicks_due=due,
            clicks_covered=covered,
            delay_counts=tuple(totals["delays"].tolist()),
            delay_sum_ms=int(totals["delay_sum"]),
            bytes=sum(
                part.bytes for part in (*self.queues, self._clicks, self._requests, self._ids)
            ),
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
            "outages": self.queues[Side.CLICKS].outages.copy(),
        }
        for side, partitions in zip(Side, self.queues, strict=True):
            table = partitions.table
            counted = np.maximum(table["counted_to"], table["position"])
            columns = [table["taken_clock"], table["taken_steps"], table["granted"], counted]
            state[f"{side.label}.partitions"] = np.stack([partitions.resume_offsets(), *columns])
        return state

    def _restore(self, state: State) -> None:
        self._totals.view(np.int64)[:] = state["totals"]
        self._forgotten_clicks[:] = state["forgotten_clicks"]
        self._malformed[:], self._after_quiet[:] = state["malformed"], state["after_quiet"]
        self.queues[Side.CLICKS].outages = state["outages"].copy()
        for side, partitions in zip(Side, self.queues, strict=True):
            offsets, *columns = state[f"{side.label}.partitions"]
            partitions.extend(offsets)
            table = partitions.table
            for name, column in zip(_SAVED_COLUMNS, columns, strict=True):
                table[name] = column
            table["taken_clock"], table["taken_steps"] = table["clock"], table["steps"]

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
        self._ids.reserve(impressions.size, since + grace)
        if len(clicks.outages):
            clicks.outages = clicks.outages[clicks.outages[:, 1] >= since]
