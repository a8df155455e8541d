"""Releases impressions in the order (clock, partition, offset), and gives each its outcome.

W is the window and G the grace. An impression of time t closes at H = t + W + G. It waits until
every impression frontier is past its clock, and every click frontier past H. With M the highest
clock released, the first outcome that fits is its own:

    late        t < M - G
    early       t > clock + G
    duplicate   a kept impression of a time from M - G on had its id
    skipped     an outage (a, b) has a <= H and b >= t - G
    positive    a click has its id, t - G <= click.t <= t + W, and click.clock <= H
    negative    otherwise, if sampling keeps it

Each test looks at the log alone, never at how far it has been read.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import EXEMPT, NO_REQUEST, Bools, Ints
from stream_ftrl.join import recent
from stream_ftrl.join.partitions import FOREVER, NEVER, NONE, Lists, earliest, has_settled, take
from stream_ftrl.join.recent import Chains
from stream_ftrl.kernels import inline, kernel, mix64, prefetch, unit_interval

OUTCOMES = ("positive", "negative", "sampled_out", "duplicate", "late", "early", "skipped")
POSITIVE, NEGATIVE, SAMPLED_OUT, DUPLICATE, LATE, EARLY, SKIPPED = range(len(OUTCOMES))
UNUSED_CLICK, MATCHED_CLICK, REPEATED_CLICK, LATE_CLICK = range(4)
DELAY_BOUNDS = 1000 * np.array([1, 2, 5, 10, 30, 60, 120, 300, 600, 1200, 1800, 3600, 21600, 86400])

TOTALS = np.dtype(
    [
        ("clock", "<i8"),
        ("outcomes", "<i8", len(OUTCOMES)),
        ("matched_clicks", "<i8"),
        ("repeated_clicks", "<i8"),
        ("delay_sum", "<i8"),
        ("delays", "<i8", len(DELAY_BOUNDS) + 1),
    ]
)


class JoinLimits(NamedTuple):
    window: int
    grace: int
    negative_rate: float
    start: int
    stop: int


class JoinMemory(NamedTuple):
    clicks: Chains
    clicked_requests: Chains
    kept_ids: Chains
    outages: Ints
    totals: Any


class Released(NamedTuple):
    nodes: Ints
    labels: Bools
    draws: NDArray[np.float64]


@kernel
def release(
    impressions: Lists, clicks: Lists, memory: JoinMemory, limits: JoinLimits, out: Released
) -> tuple[int, int]:
    """Returns how many examples are in `out`, and the H that waits for clicks, or else NEVER."""
    shown, firmly_shown = _frontiers(impressions)
    clicked, firmly_clicked = _frontiers(clicks)
    totals, size, next_click = memory.totals[0], 0, NEVER
    while True:
        number = earliest(impressions)
        if number == NONE:
            break
        partition = impressions.partitions[number]
        at, node = partition.head, impressions.nodes[partition.head]
        # An idle partition is trusted only for records that were in the log before the probe.
        vouched = node.offset < partition.older_end
        if node.clock >= min(limits.stop, shown if vouched else firmly_shown):
            break
        totals.clock = max(totals.clock, node.clock)
        outcome = LATE if node.time < totals.clock - limits.grace else EARLY
        draw = EXEMPT
        if totals.clock - limits.grace <= node.time <= node.clock + limits.grace:
            closes = node.time + limits.window + limits.grace
            if closes >= next_click:
                next_click = _absorb(clicks, memory, closes)
            if closes >= (clicked if vouched else firmly_clicked):
                return size, closes
            outcome, draw = _judge(node, memory, limits)
        take(impressions, partition)
        if partition.size:
            coming = impressions.nodes[partition.head].id
            prefetch(memory.kept_ids.heads, recent.cell(memory.kept_ids, coming))
            prefetch(memory.clicks.heads, recent.cell(memory.clicks, coming))
        if node.clock >= limits.start and node.offset >= partition.emit_from:
            totals.outcomes[outcome] += 1
            if outcome in (POSITIVE, NEGATIVE):
                out.nodes[size], out.draws[size] = at, draw
                out.labels[size] = outcome == POSITIVE
                size += 1
    return size, NEVER


@kernel
def absorb_all(clicks: Lists, memory: JoinMemory) -> None:
    _absorb(clicks, memory, FOREVER)


@inline
def _frontiers(lists: Lists) -> tuple[int, int]:
    """The least frontier, with the help of idle partitions and without."""
    helped = firm = FOREVER
    for partition in lists.partitions:
        helped = min(helped, partition.frontier)
        firm = firm if partition.finished else min(firm, partition.clock)
    return helped, firm


@inline
def _absorb(clicks: Lists, memory: JoinMemory, until: int) -> int:
    """Index the clicks up to a clock, and return the clock of the next."""
    coming = FOREVER
    for partition in clicks.partitions:
        while has_settled(partition) and clicks.nodes[partition.head].clock <= until:
            click = clicks.nodes[partition.head]
            recent.insert(memory.clicks, click.id, click.time, click.clock, UNUSED_CLICK)
            if click.request != NO_REQUEST:
                recent.insert(memory.clicked_requests, click.request, click.time, click.clock, 0)
            take(clicks, partition)
        if has_settled(partition):
            coming = min(coming, clicks.nodes[partition.head].clock)
    return coming


@inline
def _judge(node: Any, memory: JoinMemory, limits: JoinLimits) -> tuple[int, float]:
    time, grace, draw = node.time, limits.grace, EXEMPT
    seen = recent.first(memory.kept_ids, node.id)
    if seen != NONE and memory.kept_ids.rows[seen].time >= memory.totals[0].clock - grace:
        outcome = DUPLICATE
    else:
        outcome = POSITIVE if _match_clicks(node, memory, limits) else NEGATIVE
        for outage in range(len(memory.outages)):
            began, ended = memory.outages[outage, 0], memory.outages[outage, 1]
            if began <= time + limits.window + grace and ended >= time - grace:
                outcome = SKIPPED
    if outcome == NEGATIVE and not _request_was_clicked(node, memory.clicked_requests, limits):
        draw = unit_interval(mix64(node.id if node.request == NO_REQUEST else node.request))
        if draw >= limits.negative_rate:
            return SAMPLED_OUT, draw
    if seen == NONE:
        recent.insert(memory.kept_ids, node.id, time, node.clock, 0)
    else:
        memory.kept_ids.rows[seen].time = max(memory.kept_ids.rows[seen].time, time)
    return outcome, draw


@inline
def _counts_for(click: Any, time: int, limits: JoinLimits) -> bool:
    in_window = time - limits.grace <= click.time <= time + limits.window
    return bool(in_window and click.clock <= time + limits.window + limits.grace)


@inline
def _request_was_clicked(node: Any, requests: Chains, limits: JoinLimits) -> bool:
    at = NONE if node.request == NO_REQUEST else recent.first(requests, node.request)
    while at != NONE and not _counts_for(requests.rows[at], node.time, limits):
        at = recent.following(requests, at)
    return at != NONE


@inline
def _match_clicks(node: Any, memory: JoinMemory, limits: JoinLimits) -> bool:
    """Whether the impression was clicked. Its earliest click is the match, and others repeat it."""
    rows, totals = memory.clicks.rows, memory.totals[0]
    at, clicked, match = recent.first(memory.clicks, node.id), False, NONE
    while at != NONE:
        click = rows[at]
        if _counts_for(click, node.time, limits):
            clicked = True
            if click.outcome in (UNUSED_CLICK, LATE_CLICK):
                click.outcome = REPEATED_CLICK
                totals.repeated_clicks += 1
                match = at if match == NONE or click.time <= rows[match].time else match
        elif click.outcome == UNUSED_CLICK and click.time > node.time:
            click.outcome = LATE_CLICK
        at = recent.following(memory.clicks, at)
    if match != NONE:
        rows[match].outcome, delay = MATCHED_CLICK, max(rows[match].time - node.time, 0)
        totals.repeated_clicks -= 1
        totals.matched_clicks += 1
        totals.delay_sum += delay
        bucket = 0
        for bound in DELAY_BOUNDS:
            bucket += delay > bound
        totals.delays[bucket] += 1
    return clicked
