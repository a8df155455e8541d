"""Releases impressions in the order (clock, partition, offset), and gives each its outcome.

W is the window and G the grace. An impression of time t closes at H = t + W + G. It waits until
no impression can come before it, and every click frontier is past H. With M the highest
clock released, the first outcome that fits is its own:

    late        t < M - G
    early       t > clock + G
    duplicate   a kept impression of a time from M - G on had its id, among the last MOST_IDS
    skipped     an outage (a, b) has a <= H and b >= t - G
    positive    a click has its id, t - G <= click.t <= t + W, and click.clock <= H
    negative    otherwise, if sampling keeps it

Each test looks at the log alone, never at how far it has been read.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import EXEMPT, NO_REQUEST, Bools, Ints
from stream_ftrl.config.base import MINUTE
from stream_ftrl.join import outages, recent
from stream_ftrl.join.missing_clicks import Scene, Scratch
from stream_ftrl.join.outages import NEEDS_CLICKS, OUTAGE, SOUND, Verdict
from stream_ftrl.join.partitions import FOREVER, NEVER, NONE, Lists, earliest, least_frontier, take
from stream_ftrl.join.recent import Chains
from stream_ftrl.kernels import inline, kernel, mix64, prefetch, subroutine, unit_interval

OUTCOMES = ("positive", "negative", "sampled_out", "duplicate", "late", "early", "skipped")
POSITIVE, NEGATIVE, SAMPLED_OUT, DUPLICATE, LATE, EARLY, SKIPPED = range(len(OUTCOMES))
UNUSED_CLICK, MATCHED_CLICK, REPEATED_CLICK, LATE_CLICK = range(4)
DELAY_BOUNDS = 1000 * np.array([1, 2, 5, 10, 30, 60, 120, 300, 600, 1200, 1800, 3600, 21600, 86400])

MOST_IDS = 2**22
_AHEAD = 6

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
HISTORY = np.dtype([("first_clock", "<i8"), ("kept", "<i8")])


class JoinLimits(NamedTuple):
    window: int
    grace: int
    negative_rate: float
    start: int
    stop: int
    guarded: bool


class JoinMemory(NamedTuple):
    clicks: Chains
    clicked_requests: Chains
    kept_ids: Chains
    outages: Ints
    streams: Any
    totals: Any
    history: Any
    scratch: Scratch


class Released(NamedTuple):
    nodes: Ints
    labels: Bools
    draws: NDArray[np.float64]
    disorder: Ints
    """Counts the late and the early, by the minutes that they are off. The last takes the rest."""


@kernel
def release(
    impressions: Lists,
    clicks: Lists,
    memory: JoinMemory,
    limits: JoinLimits,
    out: Released,
    size: int,
) -> tuple[int, Verdict, int]:
    """Adds to the `size` examples in `out`.

    Returns how many there are then, why no more is released (SOUND: it is up to the impressions),
    and the clock of the click which that verdict is about.
    """
    shown, firmly_shown = least_frontier(impressions, True), least_frontier(impressions, False)
    clicked, firmly_clicked = least_frontier(clicks, True)[0], least_frontier(clicks, False)[0]
    totals, history, next_click = memory.totals[0], memory.history[0], NEVER
    while True:
        number = earliest(impressions)
        if number == NONE:
            break
        partition = impressions.partitions[number]
        at, node = partition.head, impressions.nodes[partition.head]
        # An idle partition is trusted only for records that were in the log before the probe.
        trust_idle = node.offset < partition.older_end
        frontier, first_there = shown if trust_idle else firmly_shown
        if node.clock >= min(limits.stop, frontier + (number <= first_there)):
            break
        totals.clock = max(totals.clock, node.clock)
        outcome = LATE if node.time < totals.clock - limits.grace else EARLY
        draw = EXEMPT
        if totals.clock - limits.grace <= node.time <= node.clock + limits.grace:
            closes = node.time + limits.window + limits.grace
            if closes >= (clicked if trust_idle else firmly_clicked):
                return size, Verdict(NEEDS_CLICKS, closes), NEVER
            if closes >= next_click:
                history.first_clock = min(history.first_clock, node.clock)
                times = limits.window, limits.grace, history.first_clock
                known = memory.clicks, memory.streams, memory.scratch
                scene = Scene(impressions, clicks, *known, *times, trust_idle)
                verdict, next_click = _absorb(scene, memory, closes, limits.guarded)
                if verdict.kind != SOUND:
                    return size, verdict, next_click
            outcome, draw = _judge(node, memory, limits)
        take(impressions, partition)
        _expect(impressions.nodes, at, memory.kept_ids)
        _expect(impressions.nodes, at, memory.clicks)
        new = node.offset + (node.item >= partition.emit_from_item) > partition.emit_from
        if node.clock >= limits.start and new:
            totals.outcomes[outcome] += 1
            if outcome in (LATE, EARLY):
                off = max(totals.clock - node.time, node.time - node.clock)
                out.disorder[min(off // MINUTE, len(out.disorder) - 1)] += 1
            if outcome in (POSITIVE, NEGATIVE):
                out.nodes[size], out.draws[size] = at, draw
                out.labels[size] = outcome == POSITIVE
                size += 1
    return size, Verdict(SOUND, NEVER), NEVER


@inline
def _expect(nodes: Any, at: int, chains: Chains) -> None:
    """Start loading for the nodes that lie ahead in memory, which most often come next."""
    if at + 2 * _AHEAD < len(nodes):
        prefetch(chains.heads, recent.cell(chains, nodes[at + 2 * _AHEAD].id))
        prefetch(chains.rows, chains.heads[recent.cell(chains, nodes[at + _AHEAD].id)])


@kernel
def absorb_all(clicks: Lists, memory: JoinMemory) -> None:
    scene = Scene(clicks, clicks, memory.clicks, memory.streams, memory.scratch, 0, 0, 0, False)
    _absorb(scene, memory, FOREVER, False)


@subroutine
def _absorb(scene: Scene, memory: JoinMemory, until: int, guarded: bool) -> tuple[Verdict, int]:
    """Index the clicks up to a clock, and return the clock of the next. Or else stop at a click
    that an outage follows, or may follow, and return the verdict and that click's clock."""
    clicks, verdict = scene.clicks, Verdict(SOUND, NEVER)
    while True:
        number = earliest(clicks)
        if number == NONE:
            return verdict, FOREVER
        click = clicks.nodes[clicks.partitions[number].head]
        if click.clock > until:
            return verdict, click.clock
        if guarded:
            verdict = outages.pass_click(scene, number)
            if verdict.kind > OUTAGE:
                return verdict, click.clock
        recent.insert(memory.clicks, click.id, click.time, click.clock, UNUSED_CLICK)
        if click.request != NO_REQUEST:
            recent.insert(memory.clicked_requests, click.request, click.time, click.clock, 0)
        take(clicks, clicks.partitions[number])
        if verdict.kind == OUTAGE:
            return verdict, click.clock


@inline
def _judge(node: Any, memory: JoinMemory, limits: JoinLimits) -> tuple[int, float]:
    time, grace, draw = node.time, limits.grace, EXEMPT
    seen = recent.first(memory.kept_ids, node.id)
    history, kept = memory.history[0], memory.kept_ids.rows
    if seen != NONE and kept[seen].clock <= history.kept - MOST_IDS:  # its serial number
        kept[seen].time = NEVER
    if seen != NONE and kept[seen].time >= memory.totals[0].clock - grace:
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
    history.kept += 1
    if seen == NONE:
        recent.insert(memory.kept_ids, node.id, time, history.kept, 0)
    else:
        kept[seen].time, kept[seen].clock = max(kept[seen].time, time), history.kept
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
