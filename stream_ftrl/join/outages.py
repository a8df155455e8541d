"""Tells an outage of clicks from a lull, so that neither gives false negatives nor is thrown away.

Clicks are indexed in the order of their watermarks, and the silence after each is judged before
the click is. Confirmations are judged by the same rules, apart from the clicks: "click" here means
either. G is the grace.

A *stream* is the whole clicks topic, or one partition of it. To know its recent rate, each keeps
32 *reference clicks*: distinct clicks, at least G / 128 apart. A silence of more than G after a
click at the watermark a is an outage if

  1. the stream was *dense*: its references span at most 2.5 G, so a silence of G is not chance; and
  2. it is the whole topic, or a partition of a keyed topic that did not have it to itself; and
  3. the impressions of (a, a + G] lead one to expect at least 10 clicks at the stream's rate, or
     those of the next G that has any do, and the silence outlasts that too.

A silence that runs to the end of a complete log must also have lasted as long as 10 clicks take.
The impressions for 3 are read ahead. Where there are too many for that, 1 and 2 are enough.

A silence in which 1 and 2 hold is also an outage if it lasts over half the references' span, or G,
and 20 clicks are missing in its first G. So is the end of any log, if 10 clicks are missing after
it. `missing_clicks` says how they are counted.

An outage moves the references on by its length, so that one isolated click does not end it.
"""

from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Ints
from stream_ftrl.join import matching
from stream_ftrl.join.matching import Chains
from stream_ftrl.join.partitions import (
    WINNER,
    advance_tournament,
    begin_tournament,
    count_settled,
    frontier_of,
    is_before_unread,
    least_frontier,
)
from stream_ftrl.join.watermarks import FOREVER, NEVER, NONE, Lists
from stream_ftrl.kernels import inline, subroutine

# The kinds of verdict. Those after OUTAGE leave the silence undecided until more is read.
NO_OUTAGE = 0
OUTAGE = 1
NEEDS_CLICKS = 2
NEEDS_IMPRESSIONS = 3
HOLD = 4  # an outage has begun, and its end is not known yet
HOLD_FOR_BOTH = 5  # the clicks and the impressions have both stopped

REFERENCE_CLICKS = 32
"""How many reference clicks a stream keeps."""
EXPECTED_CLICKS = 10
"""A silence that lacks fewer clicks than this may be chance."""
MOST_READ_AHEAD = 200_000
"""The most impressions that are read ahead to judge a silence."""
UNKNOWN = -1.0
"""In place of a number of missing clicks."""
_REFERENCES_A_GRACE = 128  # at most, so that one burst of clicks does not make a stream dense
_SHORTEST_SILENCE = 8  # a silence of up to the grace divided by this is never judged
_THINNED_OUT = 5  # clicks that come at under their usual rate divided by this were not cut off

STREAM = np.dtype(
    [
        ("clicks", "<i8"),  # how many distinct ones it has had
        ("last_id", "<u8"),
        (
            "references",
            "<i8",
        ),  # how many it has had. Number n is at n % REFERENCE_CLICKS below.
        ("ids", "<u8", REFERENCE_CLICKS),
        ("watermarks", "<i8", REFERENCE_CLICKS),
        ("clicks_then", "<i8", REFERENCE_CLICKS),
        ("topic_clicks_then", "<i8", REFERENCE_CLICKS),
    ]
)
"""Stream 0 is the topic, and stream p + 1 its partition p. Checkpoints store this layout."""


class Verdict(NamedTuple):
    """What a silence is, or what must be read to tell."""

    kind: int
    time: int
    """The outage's end, or else how far an input must be read."""


class Scratch(NamedTuple):
    """Buffers to go through the waiting impressions in their order, without taking them."""

    cursors: Any
    """A tournament among the partitions."""
    watermarks: Ints
    delays: Ints


class Context(NamedTuple):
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


# Judging a silence


@inline
def is_undecided(verdict: Verdict) -> bool:
    """Whether more must be read before the click can be passed."""
    return verdict.kind > OUTAGE


@inline
def pass_if_followed(clicks: Lists, streams: Any, partition: int) -> bool:
    """Note a partition's first click if the next comes so soon that there is nothing to judge.

    Returns whether it did. This is the fast path of `pass_click`.
    """
    queue = clicks.partitions[partition]
    click = clicks.nodes[queue.head]
    if queue.size - queue.pending < 2:
        return False
    if clicks.nodes[click.next].watermark > click.watermark + clicks.grace // _SHORTEST_SILENCE:
        return False
    _note_both(streams[0], streams[partition + 1], click, clicks.grace)
    return True


@subroutine
def pass_click(context: Context, partition: int) -> Verdict:
    """Judge the silence after a partition's first click and, unless that must wait, note the click.

    It is judged for the partition and for the whole topic. Of two outages, the longer is returned.
    """
    topic = context.streams[0]
    stream = context.streams[partition + 1]
    click = context.clicks.nodes[context.clicks.partitions[partition].head]

    oldest = stream.references % REFERENCE_CLICKS
    clicks = stream.clicks - stream.clicks_then[oldest]
    others = topic.clicks - stream.topic_clicks_then[oldest] - clicks
    keyed = click.value_start > click.key_start
    own = Verdict(NO_OUTAGE, NEVER)
    if others > 0 and keyed:
        share = clicks / (clicks + others)
        own = _judge(context, stream, share, partition, partition, partition + 1)

    partitions = len(context.clicks.partitions)
    of_topic = _judge(context, topic, 1.0, partition, 0, partitions)
    if of_topic.kind == NO_OUTAGE:
        coming, unread = _next_click(context, partition, 0, partitions)
        if coming == unread == FOREVER:  # it is the last click of a complete log
            of_topic = _judge_by_delays(context, click.watermark, FOREVER, EXPECTED_CLICKS)

    if is_undecided(own):
        return own
    if is_undecided(of_topic):
        return of_topic
    _note_both(topic, stream, click, context.grace)
    _bridge(topic, of_topic, click.watermark)
    _bridge(stream, own, click.watermark)
    return own if own.time > of_topic.time else of_topic


@subroutine
def _judge(
    context: Context, stream: Any, share: float, partition: int, first: int, stop: int
) -> Verdict:
    """Judge one stream's silence after the first click of `partition`.

    The stream has the partitions from `first` up to `stop`, and this share of the clicks.
    """
    grace = context.grace
    began = context.clicks.nodes[context.clicks.partitions[partition].head].watermark
    until = began + grace
    oldest = stream.references % REFERENCE_CLICKS
    span = began - stream.watermarks[oldest]
    dense = stream.references >= REFERENCE_CLICKS and 2 * span <= 5 * grace
    if not dense:
        return Verdict(NO_OUTAGE, NEVER)

    coming, unread = _next_click(context, partition, first, stop)
    if coming <= min(began + max(span // 2, grace // _SHORTEST_SILENCE), until):
        return Verdict(NO_OUTAGE, NEVER)
    ended = min(coming, until + 1)
    if unread < ended:
        return Verdict(NEEDS_CLICKS, ended - 1)
    verdict = _judge_by_delays(context, began, ended, 2 * EXPECTED_CLICKS / share)
    if verdict.kind == OUTAGE:
        return _outage(coming, unread)
    if verdict.kind != NO_OUTAGE or coming <= until:
        return verdict
    clicks_a_grace = (stream.clicks - stream.clicks_then[oldest]) * grace / max(span, 1)
    return _judge_by_rate(context, clicks_a_grace, began, coming, unread)


@inline
def _judge_by_rate(
    context: Context, clicks_a_grace: float, began: int, coming: int, unread: int
) -> Verdict:
    """Judge a dense stream's silence of more than a grace, by the impressions in it: test 3.

    `coming` and `unread` are as `_next_click` returns them.
    """
    grace = context.grace
    until = began + grace
    no_click_is_left = coming == unread == FOREVER
    ahead, resumed, frontier = _impressions_after(context, began)
    if ahead >= MOST_READ_AHEAD and no_click_is_left:  # most likely the log's plain end
        return Verdict(NO_OUTAGE, NEVER)
    if ahead >= MOST_READ_AHEAD or began < context.first_watermark:  # the test cannot be made
        return _outage(coming, unread)

    if frontier <= until:
        return Verdict(NEEDS_IMPRESSIONS, until)
    impressions_stopped = resumed == FOREVER and frontier < FOREVER
    if impressions_stopped and coming > unread:  # both inputs may bring a backlog
        return Verdict(HOLD_FOR_BOTH, until)
    if no_click_is_left:  # a dense stream has over 12 clicks in G, so this wait ends
        end, complete = _end_of_log(context)
        if clicks_a_grace * (end - began) < EXPECTED_CLICKS * grace:
            return Verdict(NO_OUTAGE, NEVER) if complete else Verdict(NEEDS_CLICKS, until)

    # Clicks outlast their impressions by up to a window.
    usual = max(_count(context, began), _count(context, began - context.window), 1)
    if clicks_a_grace * _count(context, until) < EXPECTED_CLICKS * usual:
        until = min(resumed, frontier) - 1 + grace  # the impressions may only have paused
        if coming <= until:
            return Verdict(NO_OUTAGE, NEVER)
        if frontier <= until:
            return Verdict(NEEDS_IMPRESSIONS, until)
        if clicks_a_grace * _count(context, until) < EXPECTED_CLICKS * usual:
            return Verdict(NO_OUTAGE, NEVER)
        if unread <= until:
            return Verdict(NEEDS_CLICKS, until)
    return _outage(coming, unread)


@subroutine
def _judge_by_delays(context: Context, began: int, ended: int, enough: float) -> Verdict:
    """Judge the time between two watermarks an outage if it lacks `enough` clicks."""
    missing = missing_clicks(context, began, ended)
    if missing == UNKNOWN:
        frontier, _ = least_frontier(context.impressions, context.trust_idle)
        return Verdict(NEEDS_IMPRESSIONS, frontier)
    return Verdict(OUTAGE, ended) if missing >= enough else Verdict(NO_OUTAGE, NEVER)


@inline
def _outage(coming: int, unread: int) -> Verdict:
    """Return an outage up to the coming click, or HOLD while an unread one may come before it."""
    return Verdict(OUTAGE, coming) if coming <= unread else Verdict(HOLD, coming - 1)


@inline
def _next_click(context: Context, partition: int, first: int, stop: int) -> tuple[int, int]:
    """Return the watermark of the next click that is read, and the least that an unread may have.

    It looks in the partitions from `first` up to `stop`, past the first click of `partition`.
    """
    nodes = context.clicks.nodes
    coming = FOREVER
    unread = FOREVER
    for number in range(first, stop):
        each = context.clicks.partitions[number]
        passed = 1 if number == partition else 0
        if each.size - each.pending > passed:
            at = nodes[each.head].next if passed else each.head
            coming = min(coming, nodes[at].watermark)
        else:
            unread = min(unread, frontier_of(each, context.trust_idle))
    return coming, unread


@inline
def _impressions_after(context: Context, began: int) -> tuple[int, int, int]:
    """Return three things of the waiting impressions, about the time a grace after `began`.

    They are how many there are up to then, the watermark of the first after it, and their frontier.
    """
    nodes = context.impressions.nodes
    ahead = 0
    resumed = FOREVER
    frontier = FOREVER
    for partition in context.impressions.partitions:
        frontier = min(frontier, frontier_of(partition, context.trust_idle))
        at = partition.head
        for _ in range(partition.size - partition.pending):
            watermark = nodes[at].watermark
            if watermark > began + context.grace:
                resumed = min(resumed, watermark)
                break
            ahead += 1
            at = nodes[at].next
    return ahead, resumed, frontier


@inline
def _end_of_log(context: Context) -> tuple[int, bool]:
    """Return the highest watermark that is read on either side, and whether no more can come."""
    end = NEVER
    complete = True
    for lists in (context.impressions, context.clicks):
        for partition in lists.partitions:
            end = max(end, partition.watermark)
            complete = complete and partition.frontier == FOREVER
    return end, complete


@subroutine
def _count(context: Context, until: int) -> int:
    """Count the waiting impressions of the grace that ends at this time."""
    return count_settled(context.impressions, until - context.grace + 1, until)


# Counting the clicks that a silence lacks


@subroutine
def missing_clicks(context: Context, began: int, ended: int) -> float:
    """Estimate how many clicks the whole topic lacks between two watermarks.

    It goes by the impressions that wait, and their clicks' delays. Take a click that came d after
    its impression. Had every impression been clicked with that delay, some of those clicks would
    have come before the silence, and some in it. The ratio of the two, at most 1, is how many
    missing clicks this one stands for. So traffic that ends or pauses lacks none.

    Where too many impressions wait, only the oldest are read. Clicks thin out after traffic has
    ended, over about the spread of their delays. If they stop at full rate, they were cut off.

    Returns UNKNOWN until enough impressions are read.
    """
    waiting = context.impressions
    cursors = context.scratch.cursors
    watermarks = context.scratch.watermarks
    delays = context.scratch.delays
    least = least_frontier(waiting, context.trust_idle)
    frontier, _ = least
    if frontier < ended and not _enough_up_to(waiting, frontier):
        return UNKNOWN  # or each batch would put them all in order, in vain

    shown = 0
    clicked = 0
    begin_tournament(cursors, waiting)
    while shown < MOST_READ_AHEAD:
        first = cursors[WINNER]
        is_next = is_before_unread(first.watermark, first.partition, least)
        if first.watermark >= ended or not is_next:
            break
        node = waiting.nodes[first.node]
        advance_tournament(cursors, waiting)
        if abs(node.time - node.watermark) <= context.grace:  # it is neither late nor early
            watermarks[shown] = node.watermark
            shown += 1
            clicked_at = _first_click(context, node)
            if clicked_at != FOREVER:
                delays[clicked] = clicked_at - node.watermark
                clicked += 1
    if shown == MOST_READ_AHEAD:
        return _clicks_at_full_rate(context, began, _spread(delays, clicked) / 2)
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
    """Whether MOST_READ_AHEAD impressions have this watermark, or an earlier one."""
    queued = 0
    for partition in waiting.partitions:
        queued += partition.size
    return queued >= MOST_READ_AHEAD and count_settled(waiting, NEVER, watermark) >= MOST_READ_AHEAD


@inline
def _first_click(context: Context, node: Any) -> int:
    """Return the watermark of an impression's first indexed click, or FOREVER."""
    if not context.by_label:
        return _first_naming(context, node.id, node.time)
    confirmations = context.confirmations
    watermark = FOREVER
    at = matching.first_with_key(confirmations, node.id)
    while at != NONE:
        if confirmations.rows[at].time >= node.time - context.grace:  # or it may be forgotten
            watermark = min(watermark, _first_naming(context, confirmations.labels[at], node.time))
        at = matching.next_with_key(confirmations, at)
    return watermark


@inline
def _first_naming(context: Context, key: Any, time: int) -> int:
    """Return the least watermark of the key's clicks in the window of this time, or FOREVER."""
    clicks = context.earlier_clicks
    watermark = FOREVER
    at = matching.first_with_key(clicks, key)
    while at != NONE:
        if -context.grace <= clicks.rows[at].time - time <= context.window:
            watermark = min(watermark, clicks.rows[at].watermark)
        at = matching.next_with_key(clicks, at)
    return watermark


@inline
def _count_to(watermarks: Ints, size: int, watermark: int) -> int:
    """Count those of the first `size` watermarks, which are sorted, that are at most this one."""
    low = 0
    high = size
    while low < high:
        middle = (low + high) // 2
        if watermarks[middle] <= watermark:
            low = middle + 1
        else:
            high = middle
    return low


@inline
def _spread(delays: Ints, size: int) -> float:
    """Return the standard deviation of the first `size` delays."""
    mean = 0.0
    for at in range(size):
        mean += delays[at] / size
    variance = 0.0
    for at in range(size):
        variance += (delays[at] - mean) ** 2 / size
    return float(variance**0.5)


@inline
def _clicks_at_full_rate(context: Context, began: int, length: float) -> float:
    """Count the clicks of the last `length` before a silence. Return 0 if they had thinned out."""
    clicks = context.earlier_clicks
    since = context.scratch.watermarks[0]  # of the oldest impression that waits
    usual = 0
    last = 0.0
    for at in range(clicks.used[0]):
        if clicks.rows[at].time >= since:
            usual += 1
            last += began - clicks.rows[at].watermark < length
    return last if _THINNED_OUT * last * (began - since) >= usual * length else 0.0


# Keeping a stream's reference clicks


@subroutine
def _note_both(topic: Any, stream: Any, click: Any, grace: int) -> None:
    """Count a click for the topic and for its partition, unless it is dated ahead."""
    if click.time <= click.watermark + grace:
        _note(topic, topic, click, grace)
        _note(stream, topic, click, grace)


@inline
def _note(stream: Any, topic: Any, click: Any, grace: int) -> None:
    """Count a click unless it is a repeat, and keep it as a reference if the last is old enough."""
    repeated = click.id == stream.last_id
    for at in range(REFERENCE_CLICKS):
        repeated |= click.id == stream.ids[at]
    stream.last_id = click.id
    if repeated:
        return
    stream.clicks += 1
    gap = click.watermark - stream.watermarks[(stream.references - 1) % REFERENCE_CLICKS]
    if not stream.references or _REFERENCES_A_GRACE * gap >= grace:
        at = stream.references % REFERENCE_CLICKS
        stream.references += 1
        stream.ids[at] = click.id
        stream.watermarks[at] = click.watermark
        stream.clicks_then[at] = stream.clicks
        stream.topic_clicks_then[at] = topic.clicks


@inline
def _bridge(stream: Any, verdict: Verdict, began: int) -> None:
    """Move the references on by the length of an outage, so that the stream stays dense."""
    if verdict.kind == OUTAGE:
        for at in range(REFERENCE_CLICKS):
            stream.watermarks[at] += verdict.time - began
