"""Releases impressions in the order (watermark, partition, offset), and gives each its outcome.

This is the compiled loop behind `Joiner.release`. `joiner` has the theory, and these are the exact
rules. W is the window and G the grace. An impression of time t closes at H = t + W + G. It waits
until no impression can come before it, and every click frontier is past H. With M the highest
watermark released, the first outcome that fits is its own:

    late         t < M - G
    early        t > its watermark + G
    duplicate    a kept impression of a time from M - G on had its id, among the last MOST_IDS
    skipped      an outage (a, b) has a <= H and b >= t - G
    unconfirmed  no confirmation has its id, within the bounds that hold for a click
    positive     a click has its id, t - G <= click.t <= t + W, and click.watermark <= H
    negative     otherwise, if sampling keeps it
    sampled_out  otherwise

Only a join with `only_if` has confirmations. They have a W, an H and outages of their own. Where
they have label ids, a click must have one of those in place of the impression's id.

The file has four parts: the loop, the indexing of label events, the outcomes, and sampling.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import EXEMPT, NO_REQUEST, Bools, Floats, Ints, Side
from stream_ftrl.config.base import MINUTE
from stream_ftrl.join import matching, outages
from stream_ftrl.join.matching import Chains, LabelEventsView, counts_for, match, may_be_lost
from stream_ftrl.join.outages import NEEDS_CLICKS, NO_OUTAGE, OUTAGE, Scratch, Verdict
from stream_ftrl.join.partitions import earliest, is_before_unread, least_frontier, take
from stream_ftrl.join.watermarks import FOREVER, NEVER, NONE, Lists
from stream_ftrl.kernels import inline, kernel, mix64, prefetch, subroutine, unit_interval
from stream_ftrl.metrics.outcomes import OUTCOMES

POSITIVE, NEGATIVE, SAMPLED_OUT, DUPLICATE, LATE, EARLY, SKIPPED, UNCONFIRMED = range(len(OUTCOMES))
_CLICKS = int(Side.CLICKS)
_ONLY_IF = int(Side.ONLY_IF)

MOST_IDS = 2**22
"""Duplicates are found among this many of the last impressions that were kept."""
_AHEAD = 4  # nodes between one stage of prefetching and the next

# Checkpoints store both of these as they are laid out.
TOTALS = np.dtype(
    [
        ("watermark", "<i8"),  # the highest that was released
        ("outcomes", "<i8", len(OUTCOMES)),
        ("clicked_unconfirmed", "<i8"),
    ]
)
HISTORY = np.dtype(
    [
        ("first_watermark", "<i8"),  # of the first impression that was neither late nor early
        ("kept", "<i8"),  # how many were kept, and so the serial number of the last
    ]
)


class JoinLimits(NamedTuple):
    """The settings that the rules go by."""

    grace: int
    negative_rate: float
    start: int
    """Impressions with an earlier watermark are judged, but neither counted nor handed out."""
    stop: int
    """Impressions with this watermark, or a later one, never leave."""
    guarded: bool
    """Whether silences are tested for outages."""
    only_if: bool
    by_label: bool
    """Whether clicks name the confirmations' label ids, and not the impressions."""


class JoinMemory(NamedTuple):
    """The joiner's arrays, which the kernels change in place."""

    clicks: LabelEventsView
    confirmations: LabelEventsView
    clicked_requests: Chains
    """The clicks again, by their request id, for sampling."""
    kept_ids: Chains
    """Recent impressions, to find duplicates. A row's `watermark` holds its serial number."""
    totals: Any
    """One row of TOTALS."""
    history: Any
    """One row of HISTORY."""
    scratch: Scratch


class Halt(NamedTuple):
    """Why no more is released. With NO_OUTAGE, the next impression is not known yet."""

    verdict: Verdict
    side: int
    watermark: int
    """Of the label event that the verdict is about. An outage begins there."""


class Released(NamedTuple):
    """The buffers that `release` fills. The first three have a row for each example."""

    nodes: Ints
    labels: Bools
    draws: NDArray[np.float64]
    disorder: Ints
    """Counts the late and the early, by the minutes that they are off. The last takes the rest."""


class _Join(NamedTuple):
    """What the steps of one impression's release share."""

    impressions: Lists
    memory: JoinMemory
    limits: JoinLimits
    trust_idle: bool


class _Frontiers(NamedTuple):
    """The least frontier of a side's partitions, without trust in the idle ones and with it."""

    firm: int
    trusting: int


# The loop


@kernel
def release(
    impressions: Lists, memory: JoinMemory, limits: JoinLimits, out: Released, size: int
) -> tuple[int, Halt]:
    """Take impressions from their queue until one must wait, or an outage is found.

    It adds to the `size` examples in `out`. Returns how many there are then, and why it halted.
    """
    trusting_frontier = least_frontier(impressions, True)
    firm_frontier = least_frontier(impressions, False)
    click_frontiers = _frontiers(memory.clicks)
    confirmation_frontiers = _frontiers(memory.confirmations)
    totals = memory.totals[0]
    history = memory.history[0]
    next_click = NEVER
    next_confirmation = NEVER
    while True:
        number = earliest(impressions)
        if number == NONE:
            break
        partition = impressions.partitions[number]
        at = partition.head
        node = impressions.nodes[at]
        # Idle partitions are trusted only for a record that was in the log before they were idle.
        trust_idle = node.offset < partition.older_end
        frontier = trusting_frontier if trust_idle else firm_frontier
        if node.watermark >= limits.stop or not is_before_unread(node.watermark, number, frontier):
            break

        totals.watermark = max(totals.watermark, node.watermark)
        draw = EXEMPT
        if node.time < totals.watermark - limits.grace:
            outcome = LATE
        elif node.time > node.watermark + limits.grace:
            outcome = EARLY
        else:
            history.first_watermark = min(history.first_watermark, node.watermark)
            join = _Join(impressions, memory, limits, trust_idle)
            if limits.only_if:
                halt = _catch_up(
                    join, _ONLY_IF, node.time, confirmation_frontiers, next_confirmation
                )
                if halt.verdict.kind != NO_OUTAGE:
                    return size, halt
                next_confirmation = halt.watermark
            halt = _catch_up(join, _CLICKS, node.time, click_frontiers, next_click)
            if halt.verdict.kind != NO_OUTAGE:
                return size, halt
            next_click = halt.watermark
            outcome, draw = _judge(node, memory, limits)

        take(impressions, partition)
        _prefetch_rows(impressions.nodes, at, memory.kept_ids)
        _prefetch_rows(impressions.nodes, at, memory.clicks.chains)
        if limits.only_if:
            _prefetch_rows(impressions.nodes, at, memory.confirmations.chains)

        if node.watermark >= limits.start and _is_ours(node, partition):
            totals.outcomes[outcome] += 1
            if outcome in (LATE, EARLY):
                off = max(totals.watermark - node.time, node.time - node.watermark)
                out.disorder[min(off // MINUTE, len(out.disorder) - 1)] += 1
            if outcome in (POSITIVE, NEGATIVE):
                out.nodes[size] = at
                out.labels[size] = outcome == POSITIVE
                out.draws[size] = draw
                size += 1
    return size, Halt(Verdict(NO_OUTAGE, NEVER), _CLICKS, NEVER)


@inline
def _frontiers(label_events: LabelEventsView) -> _Frontiers:
    firm, _ = least_frontier(label_events.queue, False)
    trusting, _ = least_frontier(label_events.queue, True)
    return _Frontiers(firm, trusting)


@inline
def _is_ours(node: Any, partition: Any) -> bool:
    """Whether the impression comes after all that an earlier joiner has released."""
    if node.offset == partition.emit_from:
        return bool(node.item >= partition.emit_from_item)
    return bool(node.offset > partition.emit_from)


@inline
def _prefetch_rows(nodes: Any, at: int, chains: Chains) -> None:
    """Start loading what the nodes ahead in memory will look up. They most often come next.

    Each load needs the one before it: the head of a chain, its first row, and its second row.
    """
    _prefetch_head(nodes, at, chains)
    if at + 2 * _AHEAD < len(nodes):
        prefetch(chains.rows, chains.heads[matching.chain_of(chains, nodes[at + 2 * _AHEAD].id)])
        first = chains.heads[matching.chain_of(chains, nodes[at + _AHEAD].id)]
        prefetch(chains.rows, chains.rows[max(first, 0)].next)


@inline
def _prefetch_head(nodes: Any, at: int, chains: Chains) -> None:
    if at + 3 * _AHEAD < len(nodes):
        prefetch(chains.heads, matching.chain_of(chains, nodes[at + 3 * _AHEAD].id))


# Indexing label events


@kernel
def index_all(impressions: Lists, memory: JoinMemory, limits: JoinLimits) -> None:
    """Index the label events that are left after the last impression, so that they are counted."""
    for side in (_CLICKS, _ONLY_IF):
        _index_until(_Join(impressions, memory, limits, False), side, FOREVER)


@inline
def _catch_up(join: _Join, side: int, time: int, frontiers: _Frontiers, coming: int) -> Halt:
    """Index a side as far as an impression of this time needs it, or say why it must wait.

    `coming` is the watermark of the side's next label event. With NO_OUTAGE, the halt has its new
    value. What is read is indexed while the rest is awaited: the index is smaller than the queue.
    """
    memory = join.memory
    reach = memory.clicks.reach if side == _CLICKS else memory.confirmations.reach
    closes = time + reach
    frontier = frontiers.trusting if join.trust_idle else frontiers.firm
    until = min(closes, frontier - 1)
    verdict = Verdict(NO_OUTAGE, NEVER)
    if until >= coming:
        verdict, coming = _index_until(join, side, until)
    if verdict.kind == NO_OUTAGE and closes >= frontier:
        verdict = Verdict(NEEDS_CLICKS, closes)
    return Halt(verdict, side, coming)


@inline
def _index_until(join: _Join, side: int, until: int) -> tuple[Verdict, int]:
    """Move a side's label events from their queue to their index, up to a watermark.

    Returns NO_OUTAGE and the watermark of the next one. Or else it stops at one that an outage
    follows, or may follow, and returns that verdict and that one's watermark.
    """
    memory = join.memory
    label_events = memory.clicks if side == _CLICKS else memory.confirmations
    queue = label_events.queue
    index = label_events.chains
    guarded = join.limits.guarded and until != FOREVER
    verdict = Verdict(NO_OUTAGE, NEVER)
    while True:
        number = earliest(queue)
        if number == NONE:
            return verdict, FOREVER
        partition = queue.partitions[number]
        event = queue.nodes[partition.head]
        if event.watermark > until:
            return verdict, event.watermark
        _prefetch_head(queue.nodes, partition.head, index)
        if guarded and not outages.pass_if_followed(queue, label_events.streams, number):
            verdict = outages.pass_click(_outage_context(join, label_events, side), number)
            if outages.is_undecided(verdict):
                return verdict, event.watermark
        if len(index.labels):
            index.labels[index.used[0]] = event.request  # a confirmation has its label id there
        matching.insert(index, event.id, event.time, event.watermark)
        if side == _CLICKS and event.request != NO_REQUEST:
            matching.insert(memory.clicked_requests, event.request, event.time, event.watermark)
        take(queue, partition)
        if verdict.kind == OUTAGE:
            return verdict, event.watermark


@inline
def _outage_context(join: _Join, label_events: LabelEventsView, side: int) -> outages.Context:
    return outages.Context(
        impressions=join.impressions,
        clicks=label_events.queue,
        earlier_clicks=label_events.chains,
        confirmations=join.memory.confirmations.chains,
        by_label=join.limits.by_label and side == _CLICKS,
        streams=label_events.streams,
        scratch=join.memory.scratch,
        window=label_events.window,
        grace=join.limits.grace,
        first_watermark=join.memory.history[0].first_watermark,
        trust_idle=join.trust_idle,
    )


# Outcomes


@inline
def _judge(node: Any, memory: JoinMemory, limits: JoinLimits) -> tuple[int, float]:
    """Return the outcome and the sampling draw of an impression that is neither late nor early.

    Unless it is unconfirmed or sampled out, it is *kept*: its id makes a later one a duplicate.
    """
    history = memory.history[0]
    kept = memory.kept_ids.rows
    seen = matching.first_with_key(memory.kept_ids, node.id)
    if seen != NONE:
        serial = kept[seen].watermark
        if serial <= history.kept - MOST_IDS:
            kept[seen].time = NEVER  # or the outcome would depend on when the index is rebuilt
    if seen != NONE and kept[seen].time >= memory.totals[0].watermark - limits.grace:
        outcome = DUPLICATE
    else:
        outcome = _label(node, memory, limits)

    draw = EXEMPT
    if outcome == UNCONFIRMED:
        return outcome, draw
    if outcome == NEGATIVE and not _request_was_clicked(node, memory, limits.grace):
        draw = _draw(node)
        if draw >= limits.negative_rate:
            return SAMPLED_OUT, draw

    history.kept += 1
    if seen == NONE:
        matching.insert(memory.kept_ids, node.id, node.time, history.kept)
    else:
        kept[seen].time = max(kept[seen].time, node.time)
        kept[seen].watermark = history.kept
    return outcome, draw


@inline
def _label(node: Any, memory: JoinMemory, limits: JoinLimits) -> int:
    """Return SKIPPED, UNCONFIRMED, POSITIVE or NEGATIVE.

    The label events are matched first, so that those of a skipped impression count as matched.
    """
    confirmed = not limits.only_if or match(memory.confirmations, node.id, node.time)
    if limits.by_label:
        clicked = _label_was_clicked(node, memory, limits.grace)
    else:
        clicked = match(memory.clicks, node.id, node.time)
    if may_be_lost(memory.clicks, node.time) or may_be_lost(memory.confirmations, node.time):
        return SKIPPED
    if not confirmed:
        if clicked and node.watermark >= limits.start:
            memory.totals[0].clicked_unconfirmed += 1
        return UNCONFIRMED
    return POSITIVE if clicked else NEGATIVE


@subroutine
def _label_was_clicked(node: Any, memory: JoinMemory, grace: int) -> bool:
    """Whether a click names the label id of a confirmation that counts for the impression."""
    index = memory.confirmations.chains
    window = memory.confirmations.window
    clicked = False
    at = matching.first_with_key(index, node.id)
    while at != NONE:
        # The click of a late confirmation has found its impression too, though it is no label.
        if counts_for(index.rows[at], node.time, max(window, memory.clicks.window), grace):
            found = match(memory.clicks, index.labels[at], node.time)
            clicked |= found and counts_for(index.rows[at], node.time, window, grace)
        at = matching.next_with_key(index, at)
    return clicked


# Sampling
#
# Most impressions are negatives, so learning only a part r of them saves most of the work. Each
# negative has a *draw* from 0 to 1, and is kept if that is below r, the `negative_rate`. It then
# stands for 1 / r impressions. With that importance weight, predictions need no correction.
# Positives, and the negatives of a request that was clicked, are EXEMPT: always kept, at weight 1.


@inline
def _draw(node: Any) -> float:
    """Return a hash of the request id as a number from 0 to 1, or of the id if there is none.

    So a request is kept or dropped whole, and every run keeps the same ones.
    """
    key = node.id if node.request == NO_REQUEST else node.request
    return unit_interval(mix64(key))


@inline
def _request_was_clicked(node: Any, memory: JoinMemory, grace: int) -> bool:
    """Whether a click within the impression's bounds of time has its request id."""
    if node.request == NO_REQUEST:
        return False
    requests = memory.clicked_requests
    window = memory.clicks.window
    at = matching.first_with_key(requests, node.request)
    while at != NONE and not counts_for(requests.rows[at], node.time, window, grace):
        at = matching.next_with_key(requests, at)
    return at != NONE


def importance(draws: NDArray[np.float64], negative_rate: float) -> Floats:
    """Return each example's importance weight, which makes a sample stand for all the traffic.

    It is 1 for an exempt example, 1 / r for one that the rate r keeps, and 0 for one that it drops.
    """
    return np.where(draws == EXEMPT, 1, (draws < negative_rate) / negative_rate).astype(np.float32)
