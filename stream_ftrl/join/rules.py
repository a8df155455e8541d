"""Releases impressions in the order (watermark, partition, offset), and gives each its outcome.

This is the compiled loop behind `Joiner.release`. `joiner` has the theory, and these are the exact
rules. W is the window and G the grace. An impression of time t closes at H = t + W + G. It waits
until no impression can come before it, and every click frontier is past H. With M the highest
watermark released, the first outcome that fits is its own:

    late         t < M - G
    early        t > its watermark + G
    duplicate    a kept impression of a time from M - G on had its id, among the last MOST_IDS
    skipped      an outage may have taken its click: see `outages`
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
from stream_ftrl.join import audit, matching, silences
from stream_ftrl.join.audit import Reservoirs
from stream_ftrl.join.matching import Chains, LabelEventsView, counts_for, match, may_be_lost
from stream_ftrl.join.partitions import (
    MOST_RELEASED_BYTES,
    earliest,
    is_before_unread,
    least_frontier,
    take,
)
from stream_ftrl.join.watermarks import FOREVER, NEVER, NONE, Lists
from stream_ftrl.kernels import inline, kernel, mix64, prefetch, subroutine, unit_interval
from stream_ftrl.metrics.outcomes import (
    DUPLICATE,
    EARLY,
    LATE,
    NEGATIVE,
    OUTCOMES,
    POSITIVE,
    SAMPLED_OUT,
    SKIPPED,
    UNCONFIRMED,
)

_CLICKS = int(Side.CLICKS)
_ONLY_IF = int(Side.ONLY_IF)

MOST_IDS = 2**22
"""Duplicates are found among this many of the last impressions that were kept."""
_AHEAD = 4  # nodes between one stage of prefetching and the next

TOTALS = np.dtype(
    [
        ("watermark", "<i8"),  # the highest that was released
        ("outcomes", "<i8", len(OUTCOMES)),
        ("clicked_unconfirmed", "<i8"),
        ("kept", "<i8"),  # how many impressions were kept, and so the serial number of the last
    ]
)
"""Checkpoints store this layout."""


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
    audited: Reservoirs


class Halt(NamedTuple):
    """Why no more is released."""

    side: int
    until: int
    """That side's label events must be known past this time. NEVER if impressions are awaited."""
    stream: int
    """The stream that is overdue, or NONE if they only have to be read."""
    trust_idle: bool


class Released(NamedTuple):
    """The buffers that `release` fills, with a row for each example."""

    nodes: Ints
    labels: Bools
    draws: NDArray[np.float64]
    bytes: Ints
    """One number: the size of all their records."""


class _Join(NamedTuple):
    """What the steps of one impression's release share."""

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
    """Take impressions from their queue until one must wait, a silence is due or `out` is full.

    It adds to the `size` examples in `out`. Returns how many there are then, and why it halted.
    """
    trusting_frontier = least_frontier(impressions, True)
    firm_frontier = least_frontier(impressions, False)
    click_frontiers = _frontiers(memory.clicks)
    confirmation_frontiers = _frontiers(memory.confirmations)
    totals = memory.totals[0]
    next_click = NEVER
    next_confirmation = NEVER
    while out.bytes[0] < MOST_RELEASED_BYTES:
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
            join = _Join(memory, limits, trust_idle)
            if limits.only_if:
                halt, next_confirmation = _catch_up(
                    join, _ONLY_IF, node.time, confirmation_frontiers, next_confirmation
                )
                if halt.until != NEVER:
                    return size, halt
            halt, next_click = _catch_up(join, _CLICKS, node.time, click_frontiers, next_click)
            if halt.until != NEVER:
                return size, halt
            outcome, draw = _judge(node, memory, limits)

        take(impressions, partition)
        _prefetch_rows(impressions.nodes, at, memory.kept_ids)
        _prefetch_rows(impressions.nodes, at, memory.clicks.chains)
        if limits.only_if:
            _prefetch_rows(impressions.nodes, at, memory.confirmations.chains)

        if node.watermark >= limits.start and _is_ours(node, partition):
            totals.outcomes[outcome] += 1
            audit.note(memory.audited, node, named_by_clicks(node, memory, limits), outcome)
            if outcome in (POSITIVE, NEGATIVE):
                out.nodes[size] = at
                out.labels[size] = outcome == POSITIVE
                out.draws[size] = draw
                out.bytes[0] += node.size
                size += 1
    return size, Halt(_CLICKS, NEVER, NONE, False)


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
def named_by_clicks(node: Any, memory: JoinMemory, limits: JoinLimits) -> Any:
    """Return the id that the impression's clicks have, as far as that is known."""
    index = memory.confirmations.chains
    at = matching.first_with_key(index, node.id) if limits.by_label else NONE
    return node.id if at == NONE else index.labels[at]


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
def index_all(memory: JoinMemory, limits: JoinLimits) -> None:
    """Index the label events that are left after the last impression, so that they are counted."""
    for side in (_CLICKS, _ONLY_IF):
        _index_until(_Join(memory, limits, False), side, FOREVER, False)


@inline
def _catch_up(
    join: _Join, side: int, time: int, frontiers: _Frontiers, coming: int
) -> tuple[Halt, int]:
    """Index a side as far as an impression of this time needs it, or say why it must wait.

    The side has nothing to do before the watermark `coming`, whose new value is returned too. What
    is read is indexed while the rest is awaited: the index is smaller than the queue.
    """
    memory = join.memory
    reach = memory.clicks.reach if side == _CLICKS else memory.confirmations.reach
    closes = time + reach
    due = memory.clicks.postponed_until if side == _CLICKS else memory.confirmations.postponed_until
    if time > due:
        return Halt(side, closes, silences.POSTPONED, join.trust_idle), coming
    frontier = frontiers.trusting if join.trust_idle else frontiers.firm
    until = min(closes, frontier - 1)
    overdue = NONE
    if until >= coming:
        overdue, coming = _index_until(join, side, until, frontier == FOREVER)
    must_wait = overdue != NONE or closes >= frontier
    return Halt(side, closes if must_wait else NEVER, overdue, join.trust_idle), coming


@inline
def _index_until(join: _Join, side: int, until: int, complete: bool) -> tuple[int, int]:
    """Move a side's label events from their queue to their index, up to a watermark.

    It stops early at a stream that is overdue. It returns that stream or NONE, and the watermark at
    which there is more to do. `complete` says that the whole side is read.
    """
    memory = join.memory
    label_events = memory.clicks if side == _CLICKS else memory.confirmations
    queue = label_events.queue
    streams = label_events.streams
    guarded = join.limits.guarded and until != FOREVER
    while True:
        number = earliest(queue)
        coming = FOREVER if number == NONE else queue.nodes[queue.partitions[number].head].watermark
        deadline = silences.topic_deadline(streams, number != NONE, complete)
        if guarded and deadline < min(coming, until):
            return silences.TOPIC, NEVER
        if number == NONE or coming > until:
            return NONE, min(coming, deadline + 1) if guarded else coming
        partition = queue.partitions[number]
        event = queue.nodes[partition.head]
        _prefetch_head(queue.nodes, partition.head, label_events.chains)
        if guarded:
            overdue = silences.overdue_partition(streams, event, queue.grace)
            if overdue != NONE:
                return overdue, NEVER
            silences.note_click(streams, event, queue.grace)
        if event.offset >= partition.emit_from or _was_missed(event, label_events, memory):
            _index(event, label_events.chains)
            if side == _CLICKS and event.request != NO_REQUEST:
                requests = memory.clicked_requests
                matching.insert(requests, event.request, event.time, event.watermark, NONE)
        take(queue, partition)


@inline
def _index(event: Any, index: Chains) -> None:
    if len(index.labels):
        index.labels[index.used[0]] = event.request  # a confirmation has its label id there
    matching.insert(index, event.id, event.time, event.watermark, event.partition)


@subroutine
def _was_missed(event: Any, label_events: LabelEventsView, memory: JoinMemory) -> bool:
    """Whether a label event that is read again may be needed, and the index lacks it."""
    needed = event.time >= memory.totals[0].watermark - 2 * label_events.queue.grace
    return bool(needed and not matching.holds(label_events.chains, event.id, event.request))


# Outcomes


@inline
def _judge(node: Any, memory: JoinMemory, limits: JoinLimits) -> tuple[int, float]:
    """Return the outcome and the sampling draw of an impression that is neither late nor early.

    Unless it is unconfirmed or sampled out, it is *kept*: its id makes a later one a duplicate.
    """
    totals = memory.totals[0]
    kept = memory.kept_ids.rows
    seen = matching.first_with_key(memory.kept_ids, node.id)
    if seen != NONE:
        serial = kept[seen].watermark
        if serial <= totals.kept - MOST_IDS:
            kept[seen].time = NEVER  # or the outcome would depend on when the index is rebuilt
    if seen != NONE and kept[seen].time >= totals.watermark - limits.grace:
        outcome = DUPLICATE
    else:
        outcome = _label(node, memory, limits)

    draw = EXEMPT
    if outcome == UNCONFIRMED:
        return outcome, draw
    if outcome == NEGATIVE and not _request_was_clicked(node, memory, limits.grace):
        draw = sampling_draw(node)
        if draw >= limits.negative_rate:
            return SAMPLED_OUT, draw

    totals.kept += 1
    if seen == NONE:
        matching.insert(memory.kept_ids, node.id, node.time, totals.kept, NONE)
    else:
        kept[seen].time = max(kept[seen].time, node.time)
        kept[seen].watermark = totals.kept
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
    if may_be_lost(memory.clicks, node) or may_be_lost(memory.confirmations, node):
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
def sampling_draw(node: Any) -> float:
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
    window = memory.clicks.window
    return matching.any_counts(memory.clicked_requests, node.request, node.time, window, grace)


def importance(draws: NDArray[np.float64], negative_rate: float) -> Floats:
    """Return each example's importance weight, which makes a sample stand for all the traffic.

    It is 1 for an exempt example, 1 / r for one that the rate r keeps, and 0 for one that it drops.
    """
    return np.where(draws == EXEMPT, 1, (draws < negative_rate) / negative_rate).astype(np.float32)
