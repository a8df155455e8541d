"""Tells an outage of clicks from a lull, so that neither gives false negatives nor is thrown away.

A *stream* is the whole clicks topic, or one partition of it. Each keeps 32 marks: distinct clicks,
at least G / 128 apart. A silence of more than G after a click at the clock a is an outage if

  1. the stream was *dense*: its marks span at most 2.5 G, so a silence of G is not chance; and
  2. it is the whole topic, or a partition of a keyed topic that did not have it to itself; and
  3. the impressions of (a, a + G] lead one to expect at least 10 clicks, at the stream's rate.

The impressions for 3 are read ahead. Where there are too many for that, 1 and 2 are enough.
Clicks are taken in the order of their clocks, and the silence after each is judged before it is.
"""

from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.join.partitions import FOREVER, NEVER, Lists, frontier_of
from stream_ftrl.kernels import inline, subroutine

MARKS, EXPECTED_CLICKS, MOST_READ_AHEAD = 32, 10, 200_000
STREAM = np.dtype(
    [("clicks", "<i8"), ("last_id", "<u8"), ("marks", "<i8"), ("ids", "<u8", MARKS)]
    + [(name, "<i8", MARKS) for name in ("clocks", "clicks_then", "topic_clicks_then")]
)
"""Stream 0 is the topic, and stream p + 1 its partition p. Mark n is at place n % MARKS."""
SOUND, OUTAGE, NEEDS_CLICKS, NEEDS_IMPRESSIONS, HOLD, HOLD_FOR_BOTH = range(6)


class Scene(NamedTuple):
    """What a verdict may look at. Every impression in it is still to be released."""

    impressions: Lists
    clicks: Lists
    streams: Any
    window: int
    grace: int
    first_clock: int
    """Of the first impression. Nothing is known of the traffic before it."""
    trust_idle: bool


class Verdict(NamedTuple):
    kind: int
    time: int
    """The outage's end, or else how far an input must be read."""


@subroutine
def judge_silence(scene: Scene, partition: int) -> Verdict:
    """Of the silence that may follow a partition's first click."""
    own, topic = scene.clicks.partitions[partition], scene.streams[0]
    click, verdict = scene.clicks.nodes[own.head], Verdict(SOUND, NEVER)
    if (
        own.size - own.pending > 1
        and scene.clicks.nodes[click.next].clock <= click.clock + scene.grace
    ):
        return verdict
    stream = scene.streams[partition + 1]
    oldest = stream.marks % MARKS
    shared = (
        topic.clicks - stream.topic_clicks_then[oldest] > stream.clicks - stream.clicks_then[oldest]
    )
    if shared and click.value_start > click.key_start:
        verdict = _judge(scene, stream, partition, partition, partition + 1)
    if verdict.kind == SOUND:
        verdict = _judge(scene, topic, partition, 0, len(scene.clicks.partitions))
    return verdict


@subroutine
def _judge(scene: Scene, stream: Any, partition: int, first: int, stop: int) -> Verdict:
    """The stream has the partitions from `first` up to `stop`."""
    began = scene.clicks.nodes[scene.clicks.partitions[partition].head].clock
    oldest, until = stream.marks % MARKS, began + scene.grace
    span = began - stream.clocks[oldest]
    if stream.marks < MARKS or 2 * span > 5 * scene.grace:
        return Verdict(SOUND, NEVER)
    coming, unread = _next_click(scene, partition, first, stop)
    if coming <= until:
        return Verdict(SOUND, NEVER)
    if unread <= until:
        return Verdict(NEEDS_CLICKS, until)
    ahead, usual, after, frontier, alive = _count_impressions(scene, began)
    if began >= scene.first_clock and ahead < MOST_READ_AHEAD:
        if frontier <= until:
            return Verdict(NEEDS_IMPRESSIONS, until)
        if not alive and coming > unread:  # both inputs have stopped, and may bring a backlog
            return Verdict(HOLD_FOR_BOTH, until)
        clicks = (stream.clicks - stream.clicks_then[oldest]) * scene.grace / max(span, 1)
        if clicks * after < EXPECTED_CLICKS * max(usual, 1):
            return Verdict(SOUND, NEVER)
    return Verdict(OUTAGE, coming) if coming <= unread else Verdict(HOLD, coming - 1)


@inline
def _next_click(scene: Scene, partition: int, first: int, stop: int) -> tuple[int, int]:
    """The clock of the next click that is read, and the least that an unread one can have."""
    coming = unread = FOREVER
    for number in range(first, stop):
        each = scene.clicks.partitions[number]
        if each.size - each.pending > (number == partition):
            at = scene.clicks.nodes[each.head].next if number == partition else each.head
            coming = min(coming, scene.clicks.nodes[at].clock)
        else:
            unread = min(unread, frontier_of(each, scene.trust_idle))
    return coming, unread


@inline
def _count_impressions(scene: Scene, began: int) -> tuple[int, int, int, int, bool]:
    """How many there are up to a grace after the time, in a usual grace, and in that grace; how far
    they are known; and whether there are later ones, or the input is complete."""
    nodes, grace, frontier, alive = scene.impressions.nodes, scene.grace, FOREVER, False
    ahead = a_window_before = just_before = after = 0
    for partition in scene.impressions.partitions:
        frontier, at = min(frontier, frontier_of(partition, scene.trust_idle)), partition.head
        alive |= partition.clock > began + grace
        for _ in range(partition.size - partition.pending):
            age, at = began - max(nodes[at].clock, 0), nodes[at].next
            if age < -grace:
                break
            ahead += 1
            # Clicks outlast their impressions by up to a window.
            a_window_before += scene.window <= age < scene.window + grace
            just_before += 0 <= age < grace
            after += age < 0
    return ahead, max(a_window_before, just_before), after, frontier, alive or frontier == FOREVER


@inline
def note_click(streams: Any, partition: int, click: Any, grace: int) -> None:
    if click.time <= click.clock + grace:
        _note(streams[0], streams[0], click, grace)
        _note(streams[partition + 1], streams[0], click, grace)


@inline
def _note(stream: Any, topic: Any, click: Any, grace: int) -> None:
    repeated = click.id == stream.last_id
    for mark in range(MARKS):
        repeated |= click.id == stream.ids[mark]
    stream.last_id = click.id
    if repeated:
        return
    stream.clicks += 1
    if not stream.marks or 128 * (click.clock - stream.clocks[(stream.marks - 1) % MARKS]) >= grace:
        at, stream.marks = stream.marks % MARKS, stream.marks + 1
        stream.ids[at], stream.clocks[at] = click.id, click.clock
        stream.clicks_then[at], stream.topic_clicks_then[at] = stream.clicks, topic.clicks


def streams_of_format_1(clocks: Any, steps: Any, grace: int) -> Any:
    """Those checkpoints say only which partitions were busy. Each gets the marks of a dense one."""
    busy, marks = np.bitwise_count(steps) >= 24, np.arange(MARKS)
    streams = np.zeros(len(busy) + 1, STREAM)
    dense = np.append(busy.any(), busy)
    streams["clicks"][dense], streams["marks"][dense] = MARKS, MARKS
    streams["clicks"][0] *= len(busy)
    streams["clicks_then"][dense] = streams["topic_clicks_then"][dense] = marks + 1
    newest = np.append(clocks.max(initial=NEVER), clocks)
    streams["clocks"][dense] = newest[dense, None] - marks[::-1] * grace // MARKS
    return streams
