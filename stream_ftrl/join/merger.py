"""Merges the partitions of the examples topic into the order of a single joiner.

It has the joiner's verbs, with one input where the joiner has two. An example leaves once every
partition has shown a later clock, in an example or in a mark.
"""

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Events, Examples, Ints, Records, Side, Span, State
from stream_ftrl.join import frames
from stream_ftrl.join.partitions import FOREVER, NEVER, NONE, Lists, Partitions, earliest, take
from stream_ftrl.join.stats import JoinStats, Wait
from stream_ftrl.kernels import kernel


class Merger:
    def __init__(self, span: Span, state: State | None = None) -> None:
        self._span = Span(int(state["start"][0]), span.stop) if state else span
        self._queue = Partitions(lookahead=1)
        self._live = np.zeros(0, np.bool_)
        self._totals = state["totals"].copy() if state else np.zeros(4)
        self.clock = int(state["clock"][0]) if state else NEVER
        self._held = self._malformed = 0
        if state:
            offsets, clocks = state["partitions"]
            self.open(Side.IMPRESSIONS, offsets)
            self._queue.table["clock"] = self._queue.table["taken_clock"] = clocks

    @property
    def done(self) -> bool:
        return self._queue.next_clock() >= self._span.stop

    def open(self, _side: Side, offsets: Ints) -> None:
        self._queue.extend(offsets)
        self._live = np.pad(self._live, (0, len(self._queue.table) - len(self._live)))

    def offsets(self, _side: Side) -> Ints:
        return self._queue.resume_offsets()

    def queued(self, _side: Side) -> Ints:
        sizes: Ints = self._queue.table["size"]
        return sizes

    def add(self, _side: Side, records: Records, events: Events) -> Bools:
        """The events' times are the clocks of the frames."""
        kinds = frames.read_headers(records.values)[0]["kind"]
        marks = kinds >= frames.MARK
        self._live[records.partitions[marks]] = kinds[marks] == frames.LIVE_MARK
        within = (self._span.start <= events.times) & (events.times < self._span.stop)
        self._held += int(np.count_nonzero(within & ~marks & (events.faults == 0)))
        self._malformed += int(np.count_nonzero(events.faults))
        self._queue.push(records, events)
        return np.ones(records.size, np.bool_)

    def advance(self, _side: Side, positions: Ints) -> None:
        self._queue.advance(positions)

    def finish(self, _side: Side, complete: Bools) -> None:
        self._queue.table["finished"] |= complete

    def release(self) -> Examples:
        queue = self._queue
        queue.refresh(NEVER)
        order = np.empty(queue.size, np.int64)
        until = min(int(queue.table["frontier"].min(initial=FOREVER)), self._span.stop)
        nodes = queue.lists.nodes.take(order[: _merge(queue.lists, until, order)])
        self.clock = int(nodes["clock"].max(initial=self.clock))
        nodes = nodes[nodes["clock"] >= self._span.start]
        keys, values = queue.blobs(nodes)
        headers, _ = frames.read_headers(values)
        kinds, marks = headers["kind"], headers[headers["kind"] >= frames.MARK]
        labelled = [np.count_nonzero(kinds == kind) for kind in (frames.POSITIVE, frames.NEGATIVE)]
        self._held = max(self._held - int(sum(labelled)), 0)
        self._totals += [*labelled, marks["first"].sum(), marks["second"].sum()]
        return Examples(
            nodes["partition"],
            headers["offset"],
            nodes["clock"],
            kinds == frames.POSITIVE,
            headers["first"].astype(np.float32),
            headers["second"],
            keys,
            Blobs(values.data, values.starts + frames.HEADER.itemsize, values.ends),
        ).take(kinds < frames.MARK)

    def wait(self) -> Wait:
        hungry = self._queue.short()
        return Wait(self._queue.next_clock(), (hungry,), (hungry & self._live,))

    def stats(self) -> JoinStats:
        positive, negative, due, covered = map(round, self._totals.tolist())
        stats = JoinStats(clicks_due=due, clicks_covered=covered, bytes=self._queue.bytes)
        counts = {"held": self._held, "malformed": self._malformed}
        return stats.plus({"positive": positive, "negative": negative, **counts}, {})

    def state(self) -> State:
        offsets = self._queue.resume_offsets()
        return {
            "start": np.array([self._span.start]),
            "clock": np.array([self.clock]),
            "totals": self._totals.copy(),
            "partitions": np.stack([offsets, self._queue.table["taken_clock"]]),
        }


@kernel
def _merge(lists: Lists, until: int, order: Ints) -> int:
    size = 0
    while True:
        number = earliest(lists)
        if number == NONE or lists.nodes[lists.partitions[number].head].clock >= until:
            return size
        order[size] = lists.partitions[number].head
        take(lists, lists.partitions[number])
        size += 1
