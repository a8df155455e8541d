"""Tells an outage of clicks from a lull, so that neither gives false negatives nor is thrown away.

A *stream* is the whole clicks topic, or one partition of it. Each keeps 32 marks: distinct clicks,
at least G / 128 apart. A silence of more than G after a click at the clock a is an outage if

  1. the stream was *dense*: its marks span at most 2.5 G, so a silence of G is not chance; and
  2. it is the whole topic, or a partition of a keyed topic that did not have it to itself; and
  3. the impressions of (a, a + G] lead one to expect at least 10 clicks at the stream's rate, or
     those of the next G that has any do, and the silence outlasts that too.

A silence that runs to the end of a complete log must also have lasted as long as 10 clicks take.
The impressions for 3 are read ahead. Where there are too many for that, 1 and 2 are enough.

A silence in which 1 and 2 hold is also an outage if it lasts over half the marks' span, or G, and
20 clicks are missing in its first G. So is the end of any log, if 10 clicks are missing after it.

An outage moves the marks on by its length, so that one stray click does not end it.
Clicks are taken in the order of their clocks, and the silence after each is judged before it is.
Confirmations are judged by the same rules, apart from the clicks.
"""

from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Ints
from stream_ftrl.join import matching, tournament
from stream_ftrl.join.matching import Chains
from stream_ftrl.join.partitions import (
    FOREVER,
    NEVER,
    NONE,
    Lists,
    count_settled,
    frontier_of,
    least_frontier,
)
from stream_ftrl.kernels import inline, subroutine

# MERGED: How many clicks a silence lacks, going by the impressions that wait and their clicks' delays.
#
# Take a click that came d after its impression. Had every impression been clicked with that delay,
# some of those clicks would have come before the silence, and some in it. The ratio of the two, at
# most 1, is how many missing clicks this one stands for. So traffic that ends or pauses lacks none.
#
# Where too many impressions wait, only the oldest are read. Clicks thin out after traffic has ended,
# over about the spread of their delays. If they stop at their full rate, they were cut off.

MOST_READ_AHEAD = 200_000
UNKNOWN = -1.0


class Scratch(NamedTuple):
    """Room to go through the waiting impressions in their order, without taking them."""

    cursors: Any
    """A tournament among the partitions."""
    watermarks: Ints
    delays: Ints


class Scene(NamedTuple):
    """What a verdict may look at. Every impression in it is still to be released."""

    impressions: Lists
    clicks: Lists
    earlier_clicks: Chains
    confirmations: Chains
    by_label: bool
    """Whether the clicks name the confirmations' label ids."""
    streams: Any
    scratch: Scratch
    window: int
    grace: int
    first_watermark: int
    """Of the first impression. Nothing is known of the traffic before it."""
    trust_idle: bool


@subroutine
def missing_clicks(scene: Scene, began: int, ended: int) -> float:
    """Of the whole topic, between these clocks. UNKNOWN until more impressions are read."""
    waiting, (cursors, watermarks, delays) = scene.impressions, scene.scratch
    frontier, first_there = least_frontier(waiting, scene.trust_idle)
    if frontier < ended and not _enough_up_to(waiting, frontier):
        return UNKNOWN  # or each batch would put them all in order, in vain
    shown = clicked = 0
    tournament.begin(cursors, waiting)
    while shown < MOST_READ_AHEAD:
        first = cursors[tournament.WINNER]
        if first.watermark >= min(ended, frontier + (first.partition <= first_there)):
            break
        node = waiting.nodes[first.node]
        tournament.advance(cursors, waiting)
        if abs(node.time - node.watermark) <= scene.grace:
            watermarks[shown], shown = node.watermark, shown + 1
            watermark = _first_click(scene, node)
            if watermark != FOREVER:
                delays[clicked], clicked = watermark - node.watermark, clicked + 1
    if shown == MOST_READ_AHEAD:
        return _clicks_at_full_rate(scene, began, _spread(delays, clicked) / 2)
    if frontier < ended:
        return UNKNOWN
    missing = 0.0
    for at in range(clicked):
        before = _count_to(watermarks, shown, began - delays[at])
        by_end = shown if ended == FOREVER else _count_to(watermarks, shown, ended - 1 - delays[at])
        missing += min((by_end - before) / before, 1.0)
    return missing


@inline
def _enough_up_to(waiting: Lists, watermark: int) -> bool:
    """Whether MOST_READ_AHEAD of them have this clock, or an earlier one."""
    queued = 0
    for partition in waiting.partitions:
        queued += partition.size
    return queued >= MOST_READ_AHEAD and count_settled(waiting, NEVER, watermark) >= MOST_READ_AHEAD


@inline
def _first_click(scene: Scene, node: Any) -> int:
    """Its clock, or FOREVER."""
    if not scene.by_label:
        return _first_naming(scene, node.id, node.time)
    at, watermark = matching.first_with_key(scene.confirmations, node.id), FOREVER
    while at != NONE:
        if scene.confirmations.rows[at].time >= node.time - scene.grace:  # or it may be forgotten
            watermark = min(
                watermark, _first_naming(scene, scene.confirmations.labels[at], node.time)
            )
        at = matching.next_with_key(scene.confirmations, at)
    return watermark


@inline
def _first_naming(scene: Scene, key: Any, time: int) -> int:
    clicks, watermark = scene.earlier_clicks, FOREVER
    at = matching.first_with_key(clicks, key)
    while at != NONE:
        if -scene.grace <= clicks.rows[at].time - time <= scene.window:
            watermark = min(watermark, clicks.rows[at].watermark)
        at = matching.next_with_key(clicks, at)
    return watermark


@inline
def _count_to(watermarks: Ints, size: int, watermark: int) -> int:
    low, high = 0, size
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if watermarks[middle] <= watermark else (low, middle)
    return low


@inline
def _spread(delays: Ints, size: int) -> float:
    """The standard deviation."""
    mean = variance = 0.0
    for at in range(size):
        mean += delays[at] / size
    for at in range(size):
        variance += (delays[at] - mean) ** 2 / size
    return float(variance**0.5)


@inline
def _clicks_at_full_rate(scene: Scene, began: int, length: float) -> float:
    """The clicks of this last stretch, or 0 if they came at under a fifth of the usual rate."""
    clicks, since, usual, last = scene.earlier_clicks, scene.scratch.watermarks[0], 0, 0.0
    for at in range(clicks.used[0]):
        if clicks.rows[at].time >= since:
            usual, last = usual + 1, last + (began - clicks.rows[at].watermark < length)
    return last if 5 * last * (began - since) >= usual * length else 0.0


MARKS, EXPECTED_CLICKS = 32, 10
STREAM = np.dtype(
    [("clicks", "<i8"), ("last_id", "<u8"), ("marks", "<i8"), ("ids", "<u8", MARKS)]
    + [(name, "<i8", MARKS) for name in ("watermarks", "clicks_then", "topic_clicks_then")]
)
"""Stream 0 is the topic, and stream p + 1 its partition p. Mark n is at place n % MARKS."""
SOUND, OUTAGE, NEEDS_CLICKS, NEEDS_IMPRESSIONS, HOLD, HOLD_FOR_BOTH = range(6)


class Verdict(NamedTuple):
    kind: int
    time: int
    """The outage's end, or else how far an input must be read."""


@inline
def pass_if_followed(clicks: Lists, streams: Any, partition: int) -> bool:
    """Note a partition's first click if the next comes so soon that there is nothing to judge."""
    queue = clicks.partitions[partition]
    click = clicks.nodes[queue.head]
    if queue.size - queue.pending < 2:
        return False
    if clicks.nodes[click.next].watermark > click.watermark + clicks.grace // 8:
        return False
    _note_both(streams[0], streams[partition + 1], click, clicks.grace)
    return True


@subroutine
def pass_click(scene: Scene, partition: int) -> Verdict:
    """Judge the silence after a partition's first click and, unless that must wait, note it."""
    topic, stream = scene.streams[0], scene.streams[partition + 1]
    click = scene.clicks.nodes[scene.clicks.partitions[partition].head]
    own, oldest = Verdict(SOUND, NEVER), stream.marks % MARKS
    clicks = stream.clicks - stream.clicks_then[oldest]
    others = topic.clicks - stream.topic_clicks_then[oldest] - clicks
    if others > 0 and click.value_start > click.key_start:
        own = _judge(scene, stream, clicks / (clicks + others), partition, partition, partition + 1)
    everywhere = len(scene.clicks.partitions)
    of_topic = _judge(scene, topic, 1.0, partition, 0, everywhere)
    if of_topic.kind == SOUND and min(_next_click(scene, partition, 0, everywhere)) == FOREVER:
        of_topic = _judge_by_delays(scene, click.watermark, FOREVER, EXPECTED_CLICKS)
    if max(own.kind, of_topic.kind) > OUTAGE:
        return own if own.kind > OUTAGE else of_topic
    _note_both(topic, stream, click, scene.grace)
    _bridge(topic, of_topic, click.watermark)
    _bridge(stream, own, click.watermark)
    return own if own.time > of_topic.time else of_topic


@inline
def _bridge(stream: Any, verdict: Verdict, began: int) -> None:
    for mark in range(MARKS if verdict.kind == OUTAGE else 0):
        stream.watermarks[mark] += verdict.time - began


@subroutine
def _judge_by_delays(scene: Scene, began: int, ended: int, enough: float) -> Verdict:
    missing = missing_clicks(scene, began, ended)
    if missing == UNKNOWN:
        return Verdict(NEEDS_IMPRESSIONS, least_frontier(scene.impressions, scene.trust_idle)[0])
    return Verdict(OUTAGE, ended) if missing >= enough else Verdict(SOUND, NEVER)


@subroutine
def _judge(
    scene: Scene, stream: Any, share: float, partition: int, first: int, stop: int
) -> Verdict:
    """The stream has the partitions from `first` up to `stop`, and this share of the clicks."""
    began = scene.clicks.nodes[scene.clicks.partitions[partition].head].watermark
    oldest, until = stream.marks % MARKS, began + scene.grace
    span = began - stream.watermarks[oldest]
    if stream.marks < MARKS or 2 * span > 5 * scene.grace:
        return Verdict(SOUND, NEVER)
    coming, unread = _next_click(scene, partition, first, stop)
    if coming <= min(began + max(span // 2, scene.grace // 8), until):
        return Verdict(SOUND, NEVER)
    ended = min(coming, until + 1)
    if unread < ended:
        return Verdict(NEEDS_CLICKS, ended - 1)
    verdict = _judge_by_delays(scene, began, ended, 2 * EXPECTED_CLICKS / share)
    if verdict.kind == OUTAGE:
        return _outage(coming, unread)
    if verdict.kind != SOUND or coming <= until:
        return verdict
    ahead, resumed, frontier = _impressions_after(scene, began)
    if ahead >= MOST_READ_AHEAD and coming == unread == FOREVER:  # most likely the log's plain end
        return Verdict(SOUND, NEVER)
    if began >= scene.first_watermark and ahead < MOST_READ_AHEAD:
        if frontier <= until:
            return Verdict(NEEDS_IMPRESSIONS, until)
        stopped = resumed == FOREVER and frontier < FOREVER
        if stopped and coming > unread:  # both inputs have, and may bring a backlog
            return Verdict(HOLD_FOR_BOTH, until)
        # Clicks outlast their impressions by up to a window.
        usual = max(_count(scene, began), _count(scene, began - scene.window), 1)
        clicks = (stream.clicks - stream.clicks_then[oldest]) * scene.grace / max(span, 1)
        if coming == unread == FOREVER:  # a dense stream has over 12 clicks in G, so the wait ends
            end, complete = _end_of_log(scene)
            if clicks * (end - began) < EXPECTED_CLICKS * scene.grace:
                return Verdict(SOUND, NEVER) if complete else Verdict(NEEDS_CLICKS, until)
        if clicks * _count(scene, until) < EXPECTED_CLICKS * usual:
            until = min(resumed, frontier) - 1 + scene.grace  # the impressions may only have paused
            if coming <= until:
                return Verdict(SOUND, NEVER)
            if frontier <= until:
                return Verdict(NEEDS_IMPRESSIONS, until)
            if clicks * _count(scene, until) < EXPECTED_CLICKS * usual:
                return Verdict(SOUND, NEVER)
            if unread <= until:
                return Verdict(NEEDS_CLICKS, until)
    return _outage(coming, unread)


@inline
def _outage(coming: int, unread: int) -> Verdict:
    return Verdict(OUTAGE, coming) if coming <= unread else Verdict(HOLD, coming - 1)


@inline
def _next_click(scene: Scene, partition: int, first: int, stop: int) -> tuple[int, int]:
    """The clock of the next click that is read, and the least that an unread one can have."""
    coming = unread = FOREVER
    for number in range(first, stop):
        each = scene.clicks.partitions[number]
        if each.size - each.pending > (number == partition):
            at = scene.clicks.nodes[each.head].next if number == partition else each.head
            coming = min(coming, scene.clicks.nodes[at].watermark)
        else:
            unread = min(unread, frontier_of(each, scene.trust_idle))
    return coming, unread


@inline
def _impressions_after(scene: Scene, began: int) -> tuple[int, int, int]:
    """How many there are up to a grace after the time, the first after that, and their frontier."""
    nodes, ahead, resumed, frontier = scene.impressions.nodes, 0, FOREVER, FOREVER
    for partition in scene.impressions.partitions:
        frontier, at = min(frontier, frontier_of(partition, scene.trust_idle)), partition.head
        for _ in range(partition.size - partition.pending):
            watermark, at = nodes[at].watermark, nodes[at].next
            if watermark > began + scene.grace:
                resumed = min(resumed, watermark)
                break
            ahead += 1
    return ahead, resumed, frontier


@inline
def _end_of_log(scene: Scene) -> tuple[int, bool]:
    """The highest clock that is read on either side, and whether no more can come."""
    end, complete = NEVER, True
    for lists in (scene.impressions, scene.clicks):
        for partition in lists.partitions:
            end, complete = (
                max(end, partition.watermark),
                complete and partition.frontier == FOREVER,
            )
    return end, complete


@subroutine
def _count(scene: Scene, until: int) -> int:
    """The impressions of the grace that ends at this time."""
    return count_settled(scene.impressions, until - scene.grace + 1, until)


@subroutine
def _note_both(topic: Any, stream: Any, click: Any, grace: int) -> None:
    if click.time <= click.watermark + grace:
        _note(topic, topic, click, grace)
        _note(stream, topic, click, grace)


@inline
def _note(stream: Any, topic: Any, click: Any, grace: int) -> None:
    repeated = click.id == stream.last_id
    for mark in range(MARKS):
        repeated |= click.id == stream.ids[mark]
    stream.last_id = click.id
    if repeated:
        return
    stream.clicks += 1
    if (
        not stream.marks
        or 128 * (click.watermark - stream.watermarks[(stream.marks - 1) % MARKS]) >= grace
    ):
        at, stream.marks = stream.marks % MARKS, stream.marks + 1
        stream.ids[at], stream.watermarks[at] = click.id, click.watermark
        stream.clicks_then[at], stream.topic_clicks_then[at] = stream.clicks, topic.clicks
