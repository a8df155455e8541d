"""How many clicks a silence lacks, going by the impressions that wait and their clicks' delays.

Take a click that came d after its impression. Had every impression been clicked with that delay,
some of those clicks would have come before the silence, and some in it. The ratio of the two, at
most 1, is how many missing clicks this one stands for. So traffic that ends or pauses lacks none.

Where too many impressions wait, only the oldest are read. Clicks thin out after traffic has ended,
over about the spread of their delays. If they stop at their full rate, they were cut off.
"""

from typing import Any, NamedTuple

from stream_ftrl.batches import Ints
from stream_ftrl.join import recent, tournament
from stream_ftrl.join.partitions import FOREVER, NEVER, NONE, Lists, count_settled, least_frontier
from stream_ftrl.join.recent import Chains
from stream_ftrl.kernels import inline, subroutine

MOST_READ_AHEAD = 200_000
UNKNOWN = -1.0


class Scratch(NamedTuple):
    """Room to go through the waiting impressions in their order, without taking them."""

    cursors: Any
    """A tournament among the partitions."""
    clocks: Ints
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
    first_clock: int
    """Of the first impression. Nothing is known of the traffic before it."""
    trust_idle: bool


@subroutine
def missing_clicks(scene: Scene, began: int, ended: int) -> float:
    """Of the whole topic, between these clocks. UNKNOWN until more impressions are read."""
    waiting, (cursors, clocks, delays) = scene.impressions, scene.scratch
    frontier, first_there = least_frontier(waiting, scene.trust_idle)
    if frontier < ended and not _enough_up_to(waiting, frontier):
        return UNKNOWN  # or each batch would put them all in order, in vain
    shown = clicked = 0
    tournament.begin(cursors, waiting)
    while shown < MOST_READ_AHEAD:
        first = cursors[tournament.WINNER]
        if first.clock >= min(ended, frontier + (first.partition <= first_there)):
            break
        node = waiting.nodes[first.node]
        tournament.advance(cursors, waiting)
        if abs(node.time - node.clock) <= scene.grace:
            clocks[shown], shown = node.clock, shown + 1
            clock = _first_click(scene, node)
            if clock != FOREVER:
                delays[clicked], clicked = clock - node.clock, clicked + 1
    if shown == MOST_READ_AHEAD:
        return _clicks_at_full_rate(scene, began, _spread(delays, clicked) / 2)
    if frontier < ended:
        return UNKNOWN
    missing = 0.0
    for at in range(clicked):
        before = _count_to(clocks, shown, began - delays[at])
        by_end = shown if ended == FOREVER else _count_to(clocks, shown, ended - 1 - delays[at])
        missing += min((by_end - before) / before, 1.0)
    return missing


@inline
def _enough_up_to(waiting: Lists, clock: int) -> bool:
    """Whether MOST_READ_AHEAD of them have this clock, or an earlier one."""
    queued = 0
    for partition in waiting.partitions:
        queued += partition.size
    return queued >= MOST_READ_AHEAD and count_settled(waiting, NEVER, clock) >= MOST_READ_AHEAD


@inline
def _first_click(scene: Scene, node: Any) -> int:
    """Its clock, or FOREVER."""
    if not scene.by_label:
        return _first_naming(scene, node.id, node.time)
    at, clock = recent.first(scene.confirmations, node.id), FOREVER
    while at != NONE:
        if scene.confirmations.rows[at].time >= node.time - scene.grace:  # or it may be forgotten
            clock = min(clock, _first_naming(scene, scene.confirmations.labels[at], node.time))
        at = recent.following(scene.confirmations, at)
    return clock


@inline
def _first_naming(scene: Scene, key: Any, time: int) -> int:
    clicks, clock = scene.earlier_clicks, FOREVER
    at = recent.first(clicks, key)
    while at != NONE:
        if -scene.grace <= clicks.rows[at].time - time <= scene.window:
            clock = min(clock, clicks.rows[at].clock)
        at = recent.following(clicks, at)
    return clock


@inline
def _count_to(clocks: Ints, size: int, clock: int) -> int:
    low, high = 0, size
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if clocks[middle] <= clock else (low, middle)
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
    clicks, since, usual, last = scene.earlier_clicks, scene.scratch.clocks[0], 0, 0.0
    for at in range(clicks.used[0]):
        if clicks.rows[at].time >= since:
            usual, last = usual + 1, last + (began - clicks.rows[at].clock < length)
    return last if 5 * last * (began - since) >= usual * length else 0.0
