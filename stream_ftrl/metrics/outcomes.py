"""Counts of what the join has read, by outcome.

Every record has exactly one outcome, so the counts of an input add up to what was read from it. A
record is `held` until the join can tell which other outcome is its own.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Bools, Side

# Of an impression that could be read. The join's stored counts are in this order.
OUTCOMES = (
    "positive",
    "negative",
    "sampled_out",
    "duplicate",
    "late",
    "early",
    "skipped",
    "unconfirmed",
)
POSITIVE, NEGATIVE, SAMPLED_OUT, DUPLICATE, LATE, EARLY, SKIPPED, UNCONFIRMED = range(len(OUTCOMES))
CLICK_OUTCOMES = ("matched", "duplicate", "late", "unmatched", "malformed", "filtered", "held")
# Of the histogram of the time from an impression to its click, in milliseconds.
DELAY_BOUNDS = 1000 * np.array([1, 2, 5, 10, 30, 60, 120, 300, 600, 1200, 1800, 3600, 21600, 86400])


class Wait(NamedTuple):
    """What holds a join up. The masks are of partitions, one for each input."""

    watermark: int
    """No example that is still to come has a watermark before it."""
    blocking: tuple[Bools, ...]
    """It needs more of these."""
    awaited: tuple[Bools, ...]
    """Of the blocking ones, those that it will wait for however long they are silent."""
    lag: int = 0
    """How far the head of the log is behind the wall clock."""
    has_more: bool = False
    """Whether nothing held it up, and its last batch of examples was just full."""


class Counts(NamedTuple):
    """The counts of some examples, and of the clicks of their time."""

    impressions: float
    clicks: float
    unmatched: float

    @property
    def coverage(self) -> float:
        return self.clicks / max(self.clicks + self.unmatched, 1)


class LabelHistory(NamedTuple):
    """What must be remembered of earlier labels to judge later ones. Checkpoints store it."""

    usual: Counts | None = None
    """Of a time at which the labels were trusted."""
    spoilt: int = 0
    """How many examples with untrusted labels have not yet been followed by as many good ones."""
    reason: str = ""
    """That of their `Problem`."""
    since: int | None = None
    """Labels before this watermark are not judged, since an operator has accepted them."""


class Problem(NamedTuple):
    """Why a join's labels cannot be trusted, or are missing."""

    reason: str
    """The name of a `Cause`. What earlier releases have stored is one of the gate's reasons."""
    detail: str
    """What was found, and the remedy."""


@dataclass(frozen=True, kw_only=True)
class JoinStats:
    """The join's counts so far."""

    impressions: dict[str, int] = field(
        default_factory=lambda: dict.fromkeys((*OUTCOMES, "malformed", "filtered", "held"), 0)
    )
    clicks: dict[str, int] = field(default_factory=lambda: dict.fromkeys(CLICK_OUTCOMES, 0))
    confirmations: dict[str, int] = field(default_factory=dict)
    """With the outcomes of clicks. Empty without `only_if`."""
    clicked_unconfirmed: int = 0
    """Unconfirmed impressions that were clicked, and so were seen: their confirmation is lost."""
    malformed: dict[tuple[Side, int], int] = field(default_factory=dict)
    """By side and parse error."""
    after_quiet: int = 0
    """Records that arrived more than a grace late on a partition that was marked idle."""
    confirmations_out_of_order: int = 0
    """Unused confirmations that were out of order by more than the grace."""
    clicks_due: int = 0
    """Clicks whose time the join has passed."""
    clicks_covered: int = 0
    """Due clicks that had found their impression."""
    delay_counts: tuple[int, ...] = (0,) * (len(DELAY_BOUNDS) + 1)
    """Matched clicks by their delay: a count for each of `DELAY_BOUNDS`, and one for the rest."""
    delay_sum_ms: int = 0
    bytes: int = 0
    """Memory that the join takes."""
    reported: Problem | None = None
    """In `train`, a problem that a worker has now."""

    def plus(self, *sides: Mapping[str, int]) -> Self:
        """Return a copy with these counts added: of impressions, then clicks and confirmations."""
        sums: dict[str, Any] = {
            name: {outcome: n + more.get(outcome, 0) for outcome, n in getattr(self, name).items()}
            for name, more in zip(("impressions", "clicks", "confirmations"), sides, strict=False)
        }
        return replace(self, **sums)
