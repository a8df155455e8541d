"""Merges the partitions of the examples topic into the order of a single joiner.

An example leaves once the examples and marks of every partition show that none can come before it.
"""

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Events, Examples, Ints, Records, Span, State
from stream_ftrl.config.events import ImpressionSettings
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.join.dead_letters import DeadLetters
from stream_ftrl.join.feed import AnySource, Bounds, Input, LogFeed, Origin
from stream_ftrl.join.partitions import (
    NEVER,
    NONE,
    Lists,
    Partitions,
    earliest,
    least_frontier,
    take,
)
from stream_ftrl.join.workers import frames
from stream_ftrl.join.workers.trimming import FieldCheck
from stream_ftrl.kernels import kernel
from stream_ftrl.metrics.outcomes import JoinStats, Wait
from stream_ftrl.sources.kafka.source import partition_at


class Merger:
    def __init__(self, span: Span, state: State | None = None) -> None:
        self._span = Span(int(state["start"][0]), span.stop) if state else span
        self.queue = Partitions(lookahead=1)
        self._live: set[int] = set()
        """The partitions whose worker has caught up."""
        self._totals = state["totals"].copy() if state else np.zeros(4)
        self.watermark = int(state["clock"][0]) if state else NEVER
        self._held = self._malformed = 0
        if state:
            offsets, watermarks = state["partitions"]
            self.queue.extend(offsets)
            self.queue.table["watermark"] = self.queue.table["taken_watermark"] = watermarks

    def add(self, records: Records) -> Bools:
        """Returns which records are sound."""
        headers, framed = frames.read_headers(records.values)
        kinds, watermarks = headers["kind"], headers["watermark"].copy()
        marks = kinds >= frames.MARK
        newest = dict(zip(records.partitions[marks].tolist(), kinds[marks], strict=True))
        self._live -= newest.keys()
        self._live |= {number for number, kind in newest.items() if kind == frames.LIVE_MARK}
        self._held += int(np.count_nonzero(self._span.holds(watermarks) & ~marks & framed))
        self._malformed += int(np.count_nonzero(~framed))
        timed = Events.blank(records.size)._replace(
            times=watermarks, parse_errors=(~framed).view(np.uint8)
        )
        self.queue.push(records, timed)
        return framed

    def release(self) -> Examples:
        queue = self.queue
        queue.refresh(NEVER)
        order = np.empty(queue.size, np.int64)
        nodes = queue.lists.nodes.take(order[: _merge(queue.lists, self._span.stop, order)])
        self.watermark = int(nodes["watermark"].max(initial=self.watermark))
        nodes = nodes[nodes["watermark"] >= self._span.start]
        keys, values = queue.blobs(nodes)
        headers, _ = frames.read_headers(values)
        kinds, marks = headers["kind"], headers[headers["kind"] >= frames.MARK]
        labelled = [np.count_nonzero(kinds == kind) for kind in (frames.POSITIVE, frames.NEGATIVE)]
        self._held = max(self._held - int(sum(labelled)), 0)
        self._totals += [*labelled, marks["first"].sum(), marks["second"].sum()]
        return Examples(
            nodes["partition"],
            headers["offset"],
            nodes["watermark"],
            kinds == frames.POSITIVE,
            headers["first"].astype(np.float32),
            headers["second"],
            np.zeros(len(nodes), np.uint64),  # a frame has none: the feed reads it from the event
            keys,
            Blobs(values.data, values.starts + frames.HEADER.itemsize, values.ends),
        ).take(kinds < frames.MARK)

    def wait(self) -> Wait:
        blocking = self.queue.short()
        live = np.isin(np.arange(len(blocking)), list(self._live))
        return Wait(self.queue.next_watermark(), (blocking,), (blocking & live,))

    def stats(self) -> JoinStats:
        positive, negative, due, covered = map(round, self._totals.tolist())
        stats = JoinStats(clicks_due=due, clicks_covered=covered, bytes=self.queue.bytes)
        counts = {"held": self._held, "malformed": self._malformed}
        return stats.plus({"positive": positive, "negative": negative, **counts}, {})

    def state(self) -> State:
        offsets = self.queue.resume_offsets()
        return {
            "start": np.array([self._span.start]),
            "clock": np.array([self.watermark]),
            "totals": self._totals.copy(),
            "partitions": np.stack([offsets, self.queue.table["taken_watermark"]]),
        }


@kernel
def _merge(lists: Lists, stop: int, order: Ints) -> int:
    size, (frontier, first_there) = 0, least_frontier(lists, False)
    while True:
        number = earliest(lists)
        until = min(stop, frontier + (number <= first_there))
        if number == NONE or lists.nodes[lists.partitions[number].head].watermark >= until:
            return size
        order[size] = lists.partitions[number].head
        take(lists, lists.partitions[number])
        size += 1


# MERGED: The feed that merges the examples that workers have written.


class MergedFeed(LogFeed[AnySource]):
    def __init__(
        self,
        merger: Merger,
        source: AnySource,
        impressions: ImpressionSettings,
        dead_letters: DeadLetters,
        bounds: Bounds | None,
        origin: Origin,
        fields: FieldCheck,
    ) -> None:
        self._merger, self._impressions_topic = merger, impressions.topics
        self._decoder, self.fields = Decoder(impressions), fields
        super().__init__([Input("examples", source, merger.queue)], dead_letters, bounds, origin)

    def _add(self, number: int, records: Records) -> None:
        self.fields.note(records)
        bad, each = records.take(~self._merger.add(records)), self.inputs[number]
        parse_errors = np.full(bad.size, ParseError.UNDECODABLE, np.uint8)
        self.dead_letters.note(
            each.name, records.size - bad.size, bad, parse_errors, each.source.place
        )

    def _release(self) -> Examples:
        examples = self._merger.release()
        self.fields.check(examples.values)
        return examples._replace(requests=self._decoder.requests(examples.keys, examples.values))

    def _wait(self) -> Wait:
        return self._merger.wait()

    def _times(self, number: int, records: Records) -> tuple[Ints, dict[str, int]]:
        headers, framed = frames.read_headers(records.values)
        examples = framed & (headers["kind"] < frames.MARK)
        return headers["watermark"][examples], {"malformed": int((~framed).sum())}

    def _watermark(self) -> int:
        return self._merger.watermark

    def place(self, partition: int, offset: int) -> str:
        topic, number = partition_at(self._impressions_topic, partition)
        return f"{topic}, partition {number}, offset {offset}"

    def stats(self) -> JoinStats:
        return self._merger.stats().plus(self.inputs[0].left_over)

    def state(self) -> State:
        return self._merger.state()
