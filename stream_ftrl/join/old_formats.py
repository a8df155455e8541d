"""Converts the join's state in checkpoints of formats 1 and 2 to today's format."""

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bytes, Ints, State
from stream_ftrl.join.matching import ROW, TALLY
from stream_ftrl.join.outages import REFERENCE_CLICKS, STREAM
from stream_ftrl.join.watermarks import NEVER

_OLD_ROW = np.dtype(
    [("key", "<u8"), ("time", "<i8"), ("watermark", "<i8"), ("outcome", "<i4"), ("next", "<i4")]
)
_OWN_TOTALS = 8  # the watermark and seven outcomes. The clicks' totals follow.
_NEW_TOTALS = 2  # `unconfirmed` and `clicked_unconfirmed`

# Rows of the saved partitions. Where today's have `frozen_to`, format 1 has other things: for
# clicks, a bit for each recent step in time, which is set if the step was small.
_WATERMARKS_ROW = 1
_STEPS_ROW = 2
_SMALL_STEPS_IF_BUSY = 24


def upgraded(state: State, grace: int) -> State:
    """Return the state in today's format, whichever format it has."""
    if "clicks.rows" in state:
        return state
    if "streams" not in state:
        state = _as_format_2(state, grace)
    forgotten = state["forgotten_clicks"]
    return state | {
        "totals": np.pad(state["totals"][:_OWN_TOTALS], (0, _NEW_TOTALS)),
        "requests": _upgraded_rows(state["requests"]),
        "ids": _upgraded_rows(state["ids"]),
        "clicks.rows": _upgraded_rows(state["clicks"]),
        "clicks.totals": state["totals"][_OWN_TOTALS:],
        "clicks.forgotten": np.pad(forgotten, (0, len(TALLY) - len(forgotten))),
        "clicks.outages": state["outages"],
        "clicks.streams": state["streams"],
    }


def _upgraded_rows(saved: Bytes) -> Bytes:
    """Return the saved rows of an index in today's layout."""
    old = saved.reshape(-1).view(_OLD_ROW)
    in_new_order = old[list(ROW.names or ())]  # `astype` goes by position, not by name
    rows: Bytes = in_new_order.astype(ROW).view(np.uint8)
    return rows


def _as_format_2(state: State, grace: int) -> State:
    """Return a state of format 1 with streams and a history, and with no watermark frozen."""
    clicks = state["clicks.partitions"]
    streams = _streams(clicks[_WATERMARKS_ROW], clicks[_STEPS_ROW], grace)
    new = {"streams": streams.view(np.int64), "history": np.zeros(2, int)}
    for name in ("impressions.partitions", "clicks.partitions"):
        new[name] = state[name].copy()
        new[name][_STEPS_ROW] = 0
    return state | new


def _streams(watermarks: Ints, steps: Ints, grace: int) -> NDArray[np.void]:
    """Make up the streams of the outage tests, of which format 1 says only which were busy.

    Each of those gets the reference clicks of a dense stream, spread over its last grace.
    """
    busy = np.bitwise_count(steps) >= _SMALL_STEPS_IF_BUSY
    dense = np.append(busy.any(), busy)  # the whole topic comes first
    newest = np.append(watermarks.max(initial=NEVER), watermarks)
    numbers = np.arange(REFERENCE_CLICKS)
    streams = np.zeros(len(dense), STREAM)
    streams["clicks"][dense] = REFERENCE_CLICKS
    streams["clicks"][0] *= len(busy)
    streams["references"][dense] = REFERENCE_CLICKS
    streams["clicks_then"][dense] = numbers + 1
    streams["topic_clicks_then"][dense] = numbers + 1
    streams["watermarks"][dense] = newest[dense, None] - numbers[::-1] * grace // REFERENCE_CLICKS
    return streams
