"""Gives examples the early labels that the fresh layer learns from, in a pass over the past.

A live layer has a join of its own, with a short window and grace. Whatever counts there also counts
in the exact join, and what is kept there is kept here. So a pass needs no second join: it looks
each example up again in the indexes of label events, within the shorter bounds.

The second join would differ only where the log is out of the ordinary:

- It finds outages and duplicates by its own window and grace. Here they are the exact join's.
- It sees a jump in time at its own grace, so a few records that are dated ahead may get other
  watermarks there.
- With a `fresh.grace` above `join.grace`, it takes records that the exact join calls late.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import EXEMPT, NEVER_KEPT, NO_REQUEST, EarlyLabels
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.matching import any_counts, counts_for, first_with_key, next_with_key
from stream_ftrl.join.rules import JoinMemory, Released, importance, sampling_draw
from stream_ftrl.join.watermarks import NONE
from stream_ftrl.kernels import inline, kernel


class EarlyLimits(NamedTuple):
    """The settings that the second join would go by."""

    window: int
    only_if_window: int
    grace: int
    negative_rate: float
    only_if: bool
    by_label: bool

    @classmethod
    def of(cls, settings: Settings) -> Self:
        early = settings.early()
        return cls(
            window=early.join.window,
            only_if_window=early.only_if_window,
            grace=min(early.join.grace, settings.join.grace),
            negative_rate=settings.sampling.negative_rate,
            only_if=bool(settings.only_if),
            by_label=bool(settings.only_if and settings.only_if.label_id),
        )


def early_labels(
    nodes: Any, released: Released, size: int, memory: JoinMemory, limits: EarlyLimits
) -> EarlyLabels:
    """Return the early labels of the first `size` examples that have just been released."""
    early = Released._make(column[:size].copy() for column in released)
    _shorten(nodes, memory, limits, early)
    return EarlyLabels(early.labels, importance(early.draws, limits.negative_rate), early.draws)


@kernel
def _shorten(nodes: Any, memory: JoinMemory, limits: EarlyLimits, early: Released) -> None:
    """Turn each example's exact label and draw into its early ones."""
    for row in range(len(early.nodes)):
        node = nodes[early.nodes[row]]
        if not _is_in_time(node, memory, limits):
            early.labels[row] = False
            early.draws[row] = NEVER_KEPT
        elif early.draws[row] == EXEMPT:  # any other has no click, and nor has its request
            early.labels[row] = early.labels[row] and _was_clicked(node, memory, limits)
            if not (early.labels[row] or _request_was_clicked(node, memory, limits)):
                early.draws[row] = sampling_draw(node)


@inline
def _is_in_time(node: Any, memory: JoinMemory, limits: EarlyLimits) -> bool:
    """Whether the impression is in order within the short grace, and confirmed early if need be."""
    if np.abs(node.time - node.watermark) > limits.grace:
        return False
    index = memory.confirmations.chains
    window = limits.only_if_window
    return not limits.only_if or any_counts(index, node.id, node.time, window, limits.grace)


@inline
def _was_clicked(node: Any, memory: JoinMemory, limits: EarlyLimits) -> bool:
    """Whether an early click names the impression, or the label id of an early confirmation."""
    clicks = memory.clicks.chains
    if not limits.by_label:
        return any_counts(clicks, node.id, node.time, limits.window, limits.grace)
    index = memory.confirmations.chains
    at = first_with_key(index, node.id)
    while at != NONE:
        confirms = counts_for(index.rows[at], node.time, limits.only_if_window, limits.grace)
        label = index.labels[at]
        if confirms and any_counts(clicks, label, node.time, limits.window, limits.grace):
            return True
        at = next_with_key(index, at)
    return False


@inline
def _request_was_clicked(node: Any, memory: JoinMemory, limits: EarlyLimits) -> bool:
    if node.request == NO_REQUEST:
        return False
    return any_counts(memory.clicked_requests, node.request, node.time, limits.window, limits.grace)
