"""Gives the exact delays of the label events that the join has matched, for `check`."""

from typing import Any

import numpy as np

from stream_ftrl.batches import Ints
from stream_ftrl.join.matching import LabelEventsView, counts_for, first_with_key, next_with_key
from stream_ftrl.join.rules import JoinLimits, JoinMemory, named_by_clicks
from stream_ftrl.join.watermarks import FOREVER, NONE
from stream_ftrl.kernels import inline, kernel


def label_delays(nodes: Any, memory: JoinMemory, limits: JoinLimits, of_clicks: bool) -> Ints:
    """Return how long these impressions waited for a click or a confirmation, if they got one."""
    times = np.empty(len(nodes), np.int64)
    _first_times(nodes, memory, limits, of_clicks, times)
    return np.asarray((times - nodes["time"])[times != FOREVER])


@kernel
def _first_times(
    nodes: Any, memory: JoinMemory, limits: JoinLimits, of_clicks: bool, times: Ints
) -> None:
    for row in range(len(nodes)):
        node = nodes[row]
        if of_clicks:
            key = named_by_clicks(node, memory, limits)
            times[row] = _first_time(memory.clicks, key, node.time)
        else:
            times[row] = _first_time(memory.confirmations, node.id, node.time)


@inline
def _first_time(label_events: LabelEventsView, key: np.uint64, time: int) -> int:
    """Return the time of the earliest label event that counts for an impression, or FOREVER."""
    first = FOREVER
    at = first_with_key(label_events.chains, key)
    while at != NONE:
        label_event = label_events.chains.rows[at]
        if counts_for(label_event, time, label_events.window, label_events.queue.grace):
            first = min(first, label_event.time)
        at = next_with_key(label_events.chains, at)
    return first
