"""Matches an impression with the reactions that name it: its clicks, or its confirmations."""

from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Ints
from stream_ftrl.join import recent
from stream_ftrl.join.partitions import NONE, Lists
from stream_ftrl.join.recent import Chains
from stream_ftrl.kernels import inline, kernel

UNUSED, MATCHED, REPEATED, MISSED_WINDOW = range(4)
DELAY_BOUNDS = 1000 * np.array([1, 2, 5, 10, 30, 60, 120, 300, 600, 1200, 1800, 3600, 21600, 86400])
MATCHES = np.dtype(
    [
        ("matched", "<i8"),
        ("repeated", "<i8"),
        ("delay_sum", "<i8"),
        ("delays", "<i8", len(DELAY_BOUNDS) + 1),
    ]
)
TALLY = ("late", "unmatched", "held", "due", "covered", "out_of_order")


class Known(NamedTuple):
    """What kernels see of one kind of reaction."""

    queue: Lists
    chains: Chains
    streams: Any
    outages: Ints
    totals: Any
    window: int
    reach: int
    """How far past an impression's time they are indexed before it is judged."""


@inline
def counts_for(reaction: Any, time: int, window: int, grace: int) -> bool:
    in_window = time - grace <= reaction.time <= time + window
    return bool(in_window and reaction.clock <= time + window + grace)


@inline
def may_be_lost(known: Known, time: int) -> bool:
    """Whether an outage may have taken the reactions to an impression of this time."""
    lost, grace = False, known.queue.grace
    for outage in range(len(known.outages)):
        began, ended = known.outages[outage, 0], known.outages[outage, 1]
        lost |= began <= time + known.window + grace and ended >= time - grace
    return lost


@inline
def match(known: Known, key: np.uint64, time: int) -> bool:
    """Whether a reaction counts. The earliest is the match, and the others repeat it."""
    rows, totals = known.chains.rows, known.totals[0]
    at, found, earliest = recent.first(known.chains, key), False, NONE
    while at != NONE:
        reaction = rows[at]
        if counts_for(reaction, time, known.window, known.queue.grace):
            found = True
            if reaction.outcome in (UNUSED, MISSED_WINDOW):
                reaction.outcome = REPEATED
                totals.repeated += 1
                if earliest == NONE or reaction.time <= rows[earliest].time:
                    earliest = at
        elif reaction.outcome == UNUSED and reaction.time > time:
            reaction.outcome = MISSED_WINDOW
        at = recent.following(known.chains, at)
    if earliest != NONE:
        rows[earliest].outcome, delay = MATCHED, max(rows[earliest].time - time, 0)
        totals.repeated -= 1
        totals.matched += 1
        totals.delay_sum += delay
        bucket = 0
        for bound in DELAY_BOUNDS:
            bucket += delay > bound
        totals.delays[bucket] += 1
    return found


@kernel
def tally(
    index: Chains, before: int, clock: int, grace: int, due_from: int
) -> tuple[int, int, int, int, int, int]:
    """The counts that TALLY names, of the reactions before a time.

    One is *due* once the join has passed its time, and *covered* if it has found its impression.
    One that has not can still do so for two graces.
    """
    late = lost = held = due = covered = out_of_order = 0
    for at in range(index.used[0]):
        row = index.rows[at]
        if row.time < before:
            used = (row.outcome == MATCHED) | (row.outcome == REPEATED)
            is_lost = (not used) & (row.time < clock - 2 * grace)
            is_behind, is_due = row.time < row.clock - grace, due_from <= row.time < clock
            late += is_lost & ((row.outcome == MISSED_WINDOW) | is_behind)
            lost, held = lost + is_lost, held + (not (used | is_lost))
            due, covered = due + is_due, covered + (is_due & used)
            out_of_order += is_behind & (not used)
    return late, lost - late, held, due, covered, out_of_order
