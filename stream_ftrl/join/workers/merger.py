"""Merges the partitions of the examples topic into the order of a single joiner.

An example leaves once the examples and marks of every partition show that none can come before it.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import msgspec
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
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.events.schema import Schema
from stream_ftrl.join.audit import Evidence
from stream_ftrl.join.inputs import FeedSpec, InputTopic
from stream_ftrl.join.partitions import (
    MOST_RELEASED_BYTES,
    Partitions,
    earliest,
    is_before_unread,
    least_frontier,
    take,
)
from stream_ftrl.join.watermarks import NEVER, NONE, Lists
from stream_ftrl.join.workers import frames
from stream_ftrl.join.workers.trimming import FieldCheck
from stream_ftrl.kernels import kernel
from stream_ftrl.metrics.outcomes import JoinStats, Problem, Wait
from stream_ftrl.sources.kafka.source import partition_at
from stream_ftrl.sources.schemas.describing import SeenSchemas

_MOST_MARKS = 2**15  # of those with unmatched clicks, that are kept as evidence


def examples_topic(settings: Settings, variants: Sequence[Settings] = ()) -> FeedSpec:
    """Describe the feed of what workers have written, which must serve the `variants` too."""
    impressions = settings.impressions

    def new_merger(span: Span, state: State | None, accept_gap: bool) -> Merger:
        fields = FieldCheck(settings, tolerant=accept_gap)
        for variant in variants:
            fields.also_for(variant)
        return Merger(settings, span, state, fields)

    def locate(slot: int, offset: int) -> str:
        topic, partition = partition_at(impressions.topics, slot)
        return f"{topic}, partition {partition}, offset {offset}"

    topic = InputTopic(
        name=settings.topic("examples"),
        side=None,
        new_decoder=(lambda: decode_frames) if impressions.format == "json" else FramesWithSchemas,
        needs_keys=impressions.uses_key,
    )
    return FeedSpec(settings, [topic], new_merger, locate)


def decode_frames(records: Records) -> tuple[Records, Events]:
    """Find which records are frames, and each example's watermark. A mark lies in no span."""
    headers, framed = frames.read_headers(records.values)
    times = np.where(headers["kind"] < frames.MARK, headers["watermark"], ALL_TIME.stop)
    parse_errors = np.where(framed, ParseError.NONE, ParseError.UNDECODABLE).astype(np.uint8)
    return records, Events.blank(records.size)._replace(times=times, parse_errors=parse_errors)


class FramesWithSchemas:
    """Decodes frames, and keeps the impressions' schemas that the workers' marks list."""

    def __init__(self) -> None:
        self._seen = SeenSchemas()

    @property
    def schema(self) -> Schema:
        return self._seen.schema

    def __call__(self, raw: Records) -> tuple[Records, Events]:
        records, events = decode_frames(raw)
        for row in np.flatnonzero(events.times == ALL_TIME.stop).tolist():  # the marks
            for description in frames.schemas_in_mark(records.values.item(row)):
                self._seen.add(description)
        return records, events


class Merger:
    """Stands in a feed where the `Joiner` would, with the examples topic as its one input."""

    def __init__(
        self,
        settings: Settings,
        span: Span,
        state: State | None = None,
        fields: FieldCheck | None = None,
    ) -> None:
        """`fields` refuses examples that were stored without a field that is wanted."""
        self.queue = Partitions(lookahead=1)
        self.queues = (self.queue,)
        self.watermark = NEVER
        self._span = span
        self._fields = fields
        self._decoder = Decoder(settings.impressions)
        self._live: set[int] = set()
        """The partitions whose worker has caught up."""
        self._totals = np.zeros(4)
        """Positives, negatives, clicks due and clicks covered."""
        self._has_more = False
        self._held = 0
        self._malformed = 0
        self._problems: dict[int, Problem] = {}
        """What the newest released mark of each partition reports."""
        self._copartitioned = settings.join.copartitioned
        self._unmatched: deque[tuple[int, int, float]] = deque(maxlen=_MOST_MARKS)
        self._counted_to: dict[int, int] = {}
        """The watermark up to which each partition's clicks are counted."""
        if state:
            self._restore(state)

    def _restore(self, state: State) -> None:
        self._span = Span(int(state["start"][0]), self._span.stop)
        self._totals = state["totals"].copy()
        self.watermark = int(state["clock"][0])
        offsets, watermarks = state["partitions"]
        self.queue.extend(offsets)
        self.queue.table["watermark"] = watermarks
        self.queue.table["taken_watermark"] = watermarks
        if "problems" in state:
            stored = state["problems"].tobytes()
            self._problems = msgspec.json.decode(stored, type=dict[int, Problem])

    def add(self, side: Side, records: Records, events: Events) -> Bools:
        """Queue frames. All count as new, since a restart goes on from exact offsets."""
        if self._fields:
            self._fields.note(records)
        headers, framed = frames.read_headers(records.values)
        marks = headers["kind"] >= frames.MARK
        newest = dict(zip(records.partitions[marks].tolist(), headers["kind"][marks], strict=True))
        self._live -= newest.keys()
        self._live |= {number for number, kind in newest.items() if kind == frames.LIVE_MARK}
        self._held += int(np.count_nonzero(self._span.holds(events.times) & framed))
        self._malformed += int(np.count_nonzero(~framed))
        self.queue.push(records, events._replace(times=headers["watermark"].copy()))
        return np.ones(records.size, np.bool_)

    def release(self) -> Examples:
        queue = self.queue
        queue.refresh(NEVER)
        order = np.empty(queue.size, np.int64)
        nodes = queue.lists.nodes.take(order[: _merge(queue.lists, self._span.stop, order)])
        self._has_more = bool(nodes["size"].sum() >= MOST_RELEASED_BYTES)
        self.watermark = int(nodes["watermark"].max(initial=self.watermark))
        nodes = nodes[nodes["watermark"] >= self._span.start]
        keys, values = queue.blobs(nodes)
        headers, _ = frames.read_headers(values)
        kinds = headers["kind"]
        is_mark = kinds >= frames.MARK
        marks = headers[is_mark]
        self._note_problems(nodes["partition"], values, np.flatnonzero(is_mark))
        self._note_unmatched(nodes, headers, is_mark)
        labelled = [np.count_nonzero(kinds == kind) for kind in (frames.POSITIVE, frames.NEGATIVE)]
        self._held = max(self._held - int(sum(labelled)), 0)
        self._totals += [*labelled, marks["first"].sum(), marks["second"].sum()]
        examples = Examples(
            partitions=nodes["partition"],
            offsets=headers["offset"],
            watermarks=nodes["watermark"],
            labels=kinds == frames.POSITIVE,
            weights=headers["first"].astype(np.float32),
            draws=headers["second"],
            requests=np.zeros(len(nodes), np.uint64),
            keys=keys,
            values=Blobs(values.data, values.starts + frames.HEADER.itemsize, values.ends),
        ).take(~is_mark)
        if self._fields:
            self._fields.check(examples.values)
        # A frame has no request id, so that is read from the event.
        return examples._replace(requests=self._decoder.requests(examples.keys, examples.values))

    def _note_problems(self, partitions: Ints, values: Blobs, mark_rows: Ints) -> None:
        """Keep the problem of each partition's last mark among these rows, or that it has none."""
        newest = dict(zip(partitions[mark_rows].tolist(), mark_rows.tolist(), strict=True))
        for partition, row in newest.items():
            if problem := frames.problem_in_mark(values.item(row)):
                self._problems[partition] = problem
            else:
                self._problems.pop(partition, None)

    def _note_unmatched(self, nodes: Any, headers: Any, is_mark: Bools) -> None:
        """Keep each mark's unmatched clicks, which are of the time since the mark before it."""
        partitions, firsts = np.unique(nodes["partition"], return_index=True)
        begun = dict(zip(partitions.tolist(), nodes["watermark"][firsts].tolist(), strict=True))
        self._counted_to = begun | self._counted_to
        for partition, mark in zip(
            nodes["partition"][is_mark].tolist(), headers[is_mark], strict=True
        ):
            watermark = int(mark["watermark"])
            if unmatched := mark["first"] - mark["second"]:
                self._unmatched.append((self._counted_to[partition], watermark, unmatched))
            self._counted_to[partition] = watermark

    def evidence(self) -> Evidence:
        unmatched = np.array(self._unmatched, np.float64).reshape(-1, 3)
        return Evidence(self.stats(), unmatched, own_clicks_only=self._copartitioned)

    def wait(self) -> Wait:
        blocking = self.queue.short()
        live = np.isin(np.arange(len(blocking)), list(self._live))
        watermark = self.queue.next_watermark()
        return Wait(watermark, (blocking,), (blocking & live,), has_more=self._has_more)

    def stats(self) -> JoinStats:
        positive, negative, due, covered = map(round, self._totals.tolist())
        stats = JoinStats(
            clicks_due=due,
            clicks_covered=covered,
            bytes=self.queue.bytes,
            reported=self._problems[min(self._problems)] if self._problems else None,
        )
        counts = {"held": self._held, "malformed": self._malformed}
        return stats.plus({"positive": positive, "negative": negative, **counts}, {})

    def state(self) -> State:
        offsets = self.queue.resume_offsets()
        state = {
            "start": np.array([self._span.start]),
            "clock": np.array([self.watermark]),
            "totals": self._totals.copy(),
            "partitions": np.stack([offsets, self.queue.table["taken_watermark"]]),
        }
        if self._problems:
            state["problems"] = np.frombuffer(msgspec.json.encode(self._problems), np.uint8)
        return state


@kernel
def _merge(lists: Lists, stop: int, order: Ints) -> int:
    """Take the records that nothing unread can come before, up to `stop` or a full batch.

    Returns their count.
    """
    size = 0
    taken_bytes = 0
    least = least_frontier(lists, False)
    while taken_bytes < MOST_RELEASED_BYTES:
        number = earliest(lists)
        if number == NONE:
            return size
        partition = lists.partitions[number]
        watermark = lists.nodes[partition.head].watermark
        if watermark >= stop or not is_before_unread(watermark, number, least):
            return size
        order[size] = partition.head
        taken_bytes += lists.nodes[partition.head].size
        take(lists, partition)
        size += 1
    return size
