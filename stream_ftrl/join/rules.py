"""Releases impressions in the order (clock, partition, offset), and gives each its outcome.

W is the window and G the grace. An impression of time t closes at H = t + W + G. It waits until
no impression can come before it, and every click frontier is past H. With M the highest
clock released, the first outcome that fits is its own:

    late        t < M - G
    early       t > clock + G
    duplicate   a kept impression of a time from M - G on had its id, among the last MOST_IDS
    skipped     an outage (a, b) has a <= H and b >= t - G
    unconfirmed no confirmation has its id, within the bounds that hold for a click
    positive    a click has its id, t - G <= click.t <= t + W, and click.clock <= H
    negative    otherwise, if sampling keeps it

Only a join with `only_if` has confirmations. They have a W, an H and outages of their own. Where
they have label ids, a click must have one of those in place of the impression's id.

Each test looks at the log alone, never at how far it has been read.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import EXEMPT, NO_REQUEST, Bools, Floats, Ints, Side
from stream_ftrl.config.base import MINUTE
from stream_ftrl.join import matching, outages
from stream_ftrl.join.matching import Chains, Known, counts_for, match, may_be_lost
from stream_ftrl.join.outages import NEEDS_CLICKS, OUTAGE, SOUND, Scene, Scratch, Verdict
from stream_ftrl.join.partitions import FOREVER, NEVER, NONE, Lists, earliest, least_frontier, take
from stream_ftrl.kernels import inline, kernel, mix64, prefetch, subroutine, unit_interval
from stream_ftrl.metrics.outcomes import OUTCOMES

POSITIVE, NEGATIVE, SAMPLED_OUT, DUPLICATE, LATE, EARLY, SKIPPED, UNCONFIRMED = range(len(OUTCOMES))
_CLICKS, _ONLY_IF = int(Side.CLICKS), int(Side.ONLY_IF)

MOST_IDS = 2**22
_AHEAD = 4

TOTALS = np.dtype(
    [("watermark", "<i8"), ("outcomes", "<i8", len(OUTCOMES)), ("clicked_unconfirmed", "<i8")]
)
HISTORY = np.dtype([("first_watermark", "<i8"), ("kept", "<i8")])


class JoinLimits(NamedTuple):
    grace: int
    negative_rate: float
    start: int
    stop: int
    guarded: bool
    only_if: bool
    by_label: bool


class JoinMemory(NamedTuple):
    clicks: Known
    confirmations: Known
    clicked_requests: Chains
    kept_ids: Chains
    totals: Any
    history: Any
    scratch: Scratch


class _Join(NamedTuple):
    impressions: Lists
    memory: JoinMemory
    limits: JoinLimits
    trust_idle: bool


class Halt(NamedTuple):
    """Why no more is released. With SOUND, it is up to the impressions."""

    verdict: Verdict
    side: int
    watermark: int
    """Of the reaction that the verdict is about."""


class Released(NamedTuple):
    nodes: Ints
    labels: Bools
    draws: NDArray[np.float64]
    disorder: Ints
    """Counts the late and the early, by the minutes that they are off. The last takes the rest."""


@kernel
def release(
    impressions: Lists, memory: JoinMemory, limits: JoinLimits, out: Released, size: int
) -> tuple[int, Halt]:
    """Adds to the `size` examples in `out`, and returns how many there are then."""
    shown, firmly_shown = least_frontier(impressions, True), least_frontier(impressions, False)
    clicked, confirmed = _frontiers(memory.clicks), _frontiers(memory.confirmations)
    totals, history = memory.totals[0], memory.history[0]
    next_click = next_confirmation = NEVER
    while True:
        number = earliest(impressions)
        if number == NONE:
            break
        partition = impressions.partitions[number]
        at, node = partition.head, impressions.nodes[partition.head]
        # An idle partition is trusted only for records that were in the log before the probe.
        trust_idle = node.offset < partition.older_end
        frontier, first_there = shown if trust_idle else firmly_shown
        if node.watermark >= min(limits.stop, frontier + (number <= first_there)):
            break
        totals.watermark = max(totals.watermark, node.watermark)
        outcome = LATE if node.time < totals.watermark - limits.grace else EARLY
        draw = EXEMPT
        if totals.watermark - limits.grace <= node.time <= node.watermark + limits.grace:
            history.first_watermark = min(history.first_watermark, node.watermark)
            join = _Join(impressions, memory, limits, trust_idle)
            if limits.only_if:
                halt = _read_up(join, _ONLY_IF, node.time, confirmed, next_confirmation)
                if halt.verdict.kind != SOUND:
                    return size, halt
                next_confirmation = halt.watermark
            halt = _read_up(join, _CLICKS, node.time, clicked, next_click)
            if halt.verdict.kind != SOUND:
                return size, halt
            next_click = halt.watermark
            outcome, draw = _judge(node, memory, limits)
        take(impressions, partition)
        _expect(impressions.nodes, at, memory.kept_ids)
        _expect(impressions.nodes, at, memory.clicks.chains)
        if limits.only_if:
            _expect(impressions.nodes, at, memory.confirmations.chains)
        new = node.offset + (node.item >= partition.emit_from_item) > partition.emit_from
        if node.watermark >= limits.start and new:
            totals.outcomes[outcome] += 1
            if outcome in (LATE, EARLY):
                off = max(totals.watermark - node.time, node.time - node.watermark)
                out.disorder[min(off // MINUTE, len(out.disorder) - 1)] += 1
            if outcome in (POSITIVE, NEGATIVE):
                out.nodes[size], out.draws[size] = at, draw
                out.labels[size] = outcome == POSITIVE
                size += 1
    return size, Halt(Verdict(SOUND, NEVER), _CLICKS, NEVER)


@inline
def _frontiers(known: Known) -> tuple[int, int]:
    """Without trust in idle partitions, and with it."""
    return least_frontier(known.queue, False)[0], least_frontier(known.queue, True)[0]


@inline
def _read_up(join: _Join, side: int, time: int, frontiers: tuple[int, int], coming: int) -> Halt:
    """Index a side as far as an impression needs it. `coming` is the clock of its next reaction.

    What is read is indexed while the rest is awaited, since the index is smaller than the queue.
    """
    memory = join.memory
    closes = time + (memory.clicks.reach if side == _CLICKS else memory.confirmations.reach)
    frontier = frontiers[1] if join.trust_idle else frontiers[0]
    until, verdict = min(closes, frontier - 1), Verdict(SOUND, NEVER)
    if until >= coming:
        verdict, coming = _absorb(join, side, until)
    if verdict.kind == SOUND and closes >= frontier:
        verdict = Verdict(NEEDS_CLICKS, closes)
    return Halt(verdict, side, coming)


@inline
def _expect(nodes: Any, at: int, chains: Chains) -> None:
    """Start loading for the nodes that lie ahead in memory, which most often come next."""
    _expect_head(nodes, at, chains)
    if at + 2 * _AHEAD < len(nodes):
        prefetch(chains.rows, chains.heads[matching.chain_of(chains, nodes[at + 2 * _AHEAD].id)])
        first = chains.heads[matching.chain_of(chains, nodes[at + _AHEAD].id)]
        prefetch(chains.rows, chains.rows[max(first, 0)].next)


@inline
def _expect_head(nodes: Any, at: int, chains: Chains) -> None:
    if at + 3 * _AHEAD < len(nodes):
        prefetch(chains.heads, matching.chain_of(chains, nodes[at + 3 * _AHEAD].id))


@kernel
def absorb_all(impressions: Lists, memory: JoinMemory, limits: JoinLimits) -> None:
    for side in (_CLICKS, _ONLY_IF):
        _absorb(_Join(impressions, memory, limits, False), side, FOREVER)


@inline
def _absorb(join: _Join, side: int, until: int) -> tuple[Verdict, int]:
    """Index a side's reactions up to a clock, and return the clock of the next. Or else stop at one
    that an outage follows, or may follow, and return the verdict and that one's clock."""
    memory, verdict = join.memory, Verdict(SOUND, NEVER)
    known = memory.clicks if side == _CLICKS else memory.confirmations
    queue, index, guarded = known.queue, known.chains, join.limits.guarded and until != FOREVER
    while True:
        number = earliest(queue)
        if number == NONE:
            return verdict, FOREVER
        label_event = queue.nodes[queue.partitions[number].head]
        if label_event.watermark > until:
            return verdict, label_event.watermark
        _expect_head(queue.nodes, queue.partitions[number].head, index)
        if guarded and not outages.pass_if_followed(queue, known.streams, number):
            verdict = outages.pass_click(_scene(join, known, side), number)
            if verdict.kind > OUTAGE:
                return verdict, label_event.watermark
        if len(index.labels):
            index.labels[index.used[0]] = label_event.request
        matching.remember(index, label_event.id, label_event.time, label_event.watermark)
        if side == _CLICKS and label_event.request != NO_REQUEST:
            matching.remember(
                memory.clicked_requests,
                label_event.request,
                label_event.time,
                label_event.watermark,
            )
        take(queue, queue.partitions[number])
        if verdict.kind == OUTAGE:
            return verdict, label_event.watermark


@inline
def _scene(join: _Join, known: Known, side: int) -> Scene:
    impressions, memory, limits, trust_idle = join
    indexes = known.chains, memory.confirmations.chains, limits.by_label and side == _CLICKS
    times = known.window, limits.grace, memory.history[0].first_watermark
    notes = known.streams, memory.scratch
    return Scene(impressions, known.queue, *indexes, *notes, *times, trust_idle)


@inline
def _judge(node: Any, memory: JoinMemory, limits: JoinLimits) -> tuple[int, float]:
    time, grace, draw = node.time, limits.grace, EXEMPT
    seen = matching.first_with_key(memory.kept_ids, node.id)
    history, kept = memory.history[0], memory.kept_ids.rows
    if seen != NONE and kept[seen].watermark <= history.kept - MOST_IDS:  # its serial number
        kept[seen].time = NEVER
    if seen != NONE and kept[seen].time >= memory.totals[0].watermark - grace:
        outcome = DUPLICATE
    else:
        outcome = _label(node, memory, limits)
    if outcome == UNCONFIRMED:
        return outcome, draw
    if outcome == NEGATIVE and not _request_was_clicked(node, memory, grace):
        draw = unit_interval(mix64(node.id if node.request == NO_REQUEST else node.request))
        if draw >= limits.negative_rate:
            return SAMPLED_OUT, draw
    history.kept += 1
    if seen == NONE:
        matching.remember(memory.kept_ids, node.id, time, history.kept)
    else:
        kept[seen].time, kept[seen].watermark = max(kept[seen].time, time), history.kept
    return outcome, draw


@inline
def _label(node: Any, memory: JoinMemory, limits: JoinLimits) -> int:
    confirmed = not limits.only_if or match(memory.confirmations, node.id, node.time)
    if limits.by_label:
        clicked = _label_was_clicked(node, memory, limits.grace)
    else:
        clicked = match(memory.clicks, node.id, node.time)
    if may_be_lost(memory.clicks, node.time) or may_be_lost(memory.confirmations, node.time):
        return SKIPPED
    if not confirmed:
        memory.totals[0].clicked_unconfirmed += clicked and node.watermark >= limits.start
        return UNCONFIRMED
    return POSITIVE if clicked else NEGATIVE


@subroutine
def _label_was_clicked(node: Any, memory: JoinMemory, grace: int) -> bool:
    index, window = memory.confirmations.chains, memory.confirmations.window
    at, clicked = matching.first_with_key(index, node.id), False
    while at != NONE:
        # The click of a late confirmation has found its impression too, though it is no label.
        if counts_for(index.rows[at], node.time, max(window, memory.clicks.window), grace):
            found = match(memory.clicks, index.labels[at], node.time)
            clicked |= found and counts_for(index.rows[at], node.time, window, grace)
        at = matching.next_with_key(index, at)
    return clicked


@inline
def _request_was_clicked(node: Any, memory: JoinMemory, grace: int) -> bool:
    requests, window = memory.clicked_requests, memory.clicks.window
    at = NONE if node.request == NO_REQUEST else matching.first_with_key(requests, node.request)
    while at != NONE and not counts_for(requests.rows[at], node.time, window, grace):
        at = matching.next_with_key(requests, at)
    return at != NONE


# MERGED: Importance weights, which make a sample stand for all the traffic.


def importance(draws: NDArray[np.float64], negative_rate: float) -> Floats:
    """1 for an exempt example, 1 / r for one that the rate r keeps, and 0 for one that it drops."""
    return np.where(draws == EXEMPT, 1, (draws < negative_rate) / negative_rate).astype(np.float32)
