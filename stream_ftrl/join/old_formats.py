"""The join's state in checkpoints of formats 1 and 2, as today's."""

from typing import Any

import numpy as np

from stream_ftrl.batches import State
from stream_ftrl.join.matching import ROW
from stream_ftrl.join.outages import MARKS, STREAM
from stream_ftrl.join.partitions import NEVER

_OLD_ROW = np.dtype(
    [("key", "<u8"), ("time", "<i8"), ("watermark", "<i8"), ("outcome", "<i4"), ("next", "<i4")]
)
_OWN_TOTALS = 8  # the clock and seven outcomes. The clicks' totals follow.


def upgraded(state: State, grace: int) -> State:
    if "clicks.rows" in state:
        return state
    if "streams" not in state:
        state = _as_format_2(state, grace)
    rows = {
        name: state[name]
        .reshape(-1)
        .view(_OLD_ROW)[list(ROW.names or ())]
        .astype(ROW)
        .view(np.uint8)
        for name in ("clicks", "requests", "ids")
    }
    forgotten = state["forgotten_clicks"]
    return state | {
        "totals": np.pad(state["totals"][:_OWN_TOTALS], (0, 2)),
        "requests": rows["requests"],
        "ids": rows["ids"],
        "clicks.rows": rows["clicks"],
        "clicks.totals": state["totals"][_OWN_TOTALS:],
        "clicks.forgotten": np.pad(forgotten, (0, 6 - len(forgotten))),
        "clicks.outages": state["outages"],
        "clicks.streams": state["streams"],
    }


def _as_format_2(state: State, grace: int) -> State:
    """Format 1 has other things in place of `frozen_to`."""
    _, watermarks, steps = state["clicks.partitions"][:3]
    new = {
        "streams": _streams(watermarks, steps, grace).view(np.int64),
        "history": np.zeros(2, int),
    }
    for name in ("impressions.partitions", "clicks.partitions"):
        new[name] = state[name].copy()
        new[name][2] = 0
    return state | new


def _streams(watermarks: Any, steps: Any, grace: int) -> Any:
    """It says only which partitions were busy. Each gets the marks of a dense one."""
    busy, marks = np.bitwise_count(steps) >= 24, np.arange(MARKS)
    streams = np.zeros(len(busy) + 1, STREAM)
    dense = np.append(busy.any(), busy)
    streams["clicks"][dense], streams["marks"][dense] = MARKS, MARKS
    streams["clicks"][0] *= len(busy)
    streams["clicks_then"][dense] = streams["topic_clicks_then"][dense] = marks + 1
    newest = np.append(watermarks.max(initial=NEVER), watermarks)
    streams["watermarks"][dense] = newest[dense, None] - marks[::-1] * grace // MARKS
    return streams
