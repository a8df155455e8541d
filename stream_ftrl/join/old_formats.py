"""Converts the join's state in checkpoints of formats 1 to 3 to today's format.

They have no streams of today's kind, and their index has an upper-case UUID under a hash of its
own. So whoever opens such a state reads its pending label events once more, which mends both.
"""

import numpy as np

from stream_ftrl.batches import Bytes, Ints, State
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.matching import ROW, SKIP, TALLY
from stream_ftrl.join.watermarks import NONE

_HEAD = [("key", "<u8"), ("time", "<i8"), ("watermark", "<i8")]
_ROW_OF_FORMAT_2 = np.dtype([*_HEAD, ("outcome", "<i4"), ("next", "<i4")])
_ROW_OF_FORMAT_3 = np.dtype([*_HEAD, ("next", "<i4"), ("outcome", "i1")])
_OWN_TOTALS = 8  # the watermark and seven outcomes. The clicks' totals follow.
_NEW_TOTALS = 2  # `unconfirmed` and `clicked_unconfirmed`
_FROZEN_TO_ROW = 2  # of the saved partitions. Format 1 has other things there.


def is_old(state: State) -> bool:
    """Whether this is a joiner's state of an earlier format."""
    return "clicks.partitions" in state and "clicks.skips" not in state


def upgraded(state: State, settings: Settings) -> State:
    """Return the state in today's format, whichever format it has."""
    if not is_old(state):
        return state
    layout = _ROW_OF_FORMAT_3
    if "clicks.rows" not in state:
        layout = _ROW_OF_FORMAT_2
        state = _as_format_3(state if "streams" in state else _as_format_2(state))
    _, kept = state["history"]
    new = {"totals": np.append(state["totals"], kept)}
    for name in state.keys() & {"requests", "ids", "clicks.rows", "only_if.rows"}:
        new[name] = _upgraded_rows(state[name], layout)
    for side, window in (("clicks", settings.join.window), ("only_if", settings.only_if_window)):
        if f"{side}.outages" in state:
            new[f"{side}.skips"] = _skips(state[f"{side}.outages"], window, settings.join.grace)
            new[f"{side}.postponed"] = np.empty(0, np.int64)
            new[f"{side}.streams"] = np.empty(0, np.int64)
    return state | new


def _skips(outages: Ints, window: int, grace: int) -> Ints:
    """Return the skips that these outages stood for, as a checkpoint stores them."""
    skips = np.full(len(outages), NONE, SKIP)
    skips["first"] = outages[:, 0] - window - grace
    skips["last"] = outages[:, 1] + grace
    return skips.view(np.int64)


def _upgraded_rows(saved: Bytes, layout: np.dtype[np.void]) -> Bytes:
    """Return the saved rows of an index in today's layout."""
    old = saved.reshape(-1).view(layout)
    rows = np.zeros(len(old), ROW)
    rows["partition"] = NONE
    for name in layout.names or ():
        rows[name] = old[name]
    return rows.view(np.uint8)


def _as_format_3(state: State) -> State:
    """Return a state of format 2 under the names of format 3. Its rows keep their layout."""
    forgotten = state["forgotten_clicks"]
    return state | {
        "totals": np.pad(state["totals"][:_OWN_TOTALS], (0, _NEW_TOTALS)),
        "clicks.rows": state["clicks"],
        "clicks.totals": state["totals"][_OWN_TOTALS:],
        "clicks.forgotten": np.pad(forgotten, (0, len(TALLY) - len(forgotten))),
        "clicks.outages": state["outages"],
    }


def _as_format_2(state: State) -> State:
    """Return a state of format 1 with a history, and with no watermark frozen."""
    new = {"history": np.zeros(2, np.int64)}
    for name in ("impressions.partitions", "clicks.partitions"):
        new[name] = state[name].copy()
        new[name][_FROZEN_TO_ROW] = 0
    return state | new
