"""Counts of what the join has read, by outcome."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Bools, Ints, Side
from stream_ftrl.join.rules import DELAY_BOUNDS, LATE_CLICK, MATCHED_CLICK, OUTCOMES, REPEATED_CLICK

CLICK_OUTCOMES = ("matched", "duplicate", "late", "unmatched", "malformed", "filtered", "held")


class Wait(NamedTuple):
    """What holds a join up. The masks are of partitions, one for each input."""

    clock: int
    """The least clock that an example still to come can have."""
    blocking: tuple[Bools, ...]
    """It needs more of these."""
    awaited: tuple[Bools, ...]
    """Of the blocking ones, those that it will wait for however long they are silent."""
    lag: int = 0
    """How far the head of the log is behind the wall clock."""


@dataclass(frozen=True, kw_only=True)
class JoinStats:
    impressions: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys((*OUTCOMES, "malformed", "filtered", "held"), 0)
    )
    clicks: dict[str, int] = field(default_factory=lambda: dict.fromkeys(CLICK_OUTCOMES, 0))
    malformed: dict[tuple[Side, int], int] = field(default_factory=dict)
    """By side and fault."""
    after_quiet: int = 0
    """Records that arrived more than a grace late on a partition that was marked idle."""
    clicks_out_of_order: int = 0
    """By more than the grace."""
    needed_grace: int | None = None
    """What would have kept 99% of the impressions that this process dropped as late or early."""
    clicks_due: int = 0
    clicks_covered: int = 0
    delay_counts: tuple[int, ...] = (0,) * (len(DELAY_BOUNDS) + 1)
    delay_sum_ms: int = 0
    bytes: int = 0

    def plus(self, impressions: dict[str, int], clicks: dict[str, int]) -> Self:
        return replace(
            self,
            impressions={
                name: n + impressions.get(name, 0) for name, n in self.impressions.items()
            },
            clicks={name: n + clicks.get(name, 0) for name, n in self.clicks.items()},
        )


def tally_clicks(rows: Any, clock: int, grace: int, due_from: int) -> Ints:
    """How many of these clicks are late, unmatched, still held, due, covered, and out of order.

    A click is *due* once the join has passed its time, and *covered* if it has found its
    impression. One that has not can still do so for two graces.
    """
    time, outcome = rows["time"], rows["outcome"]
    used = (outcome == MATCHED_CLICK) | (outcome == REPEATED_CLICK)
    lost = ~used & (time < clock - 2 * grace)
    out_of_order = time < rows["clock"] - grace
    late = lost & ((outcome == LATE_CLICK) | out_of_order)
    due = (due_from <= time) & (time < clock)
    masks = (late, lost & ~late, ~used & ~lost, due, due & used, out_of_order & ~used)
    return np.array([np.count_nonzero(mask) for mask in masks])
