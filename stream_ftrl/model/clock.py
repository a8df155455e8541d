"""The model's clock, by which features expire, n decays and eviction ranks.

It follows the examples' event time, except across gaps. Otherwise a long break, or one row with a
wrong year, would make every feature idle at once, and expire the whole model.

The clock moves out of an *allowance*, which holds at most the *longest step*. Each example refills
a part of it. So steady traffic and rows that are dated by the day age the model as their times say,
a gap ages it by one step, and a few rows with scattered dates by little more.
"""

from typing import Any

from stream_ftrl.batches import ALL_TIME
from stream_ftrl.config.base import DAY
from stream_ftrl.kernels import inline

_STEPS_AN_EXPIRY = 4  # at least
_EXAMPLES_A_STEP = 24  # that refill the whole allowance
_SWEEPS_A_PERIOD = 16
_LATEST_START = 2**31 * 1000  # leaves decades until a row's `seen` is full


def longest_step(expiry: int | None) -> int:
    """Return the most by which one example may move the clock."""
    return min(DAY, expiry // _STEPS_AN_EXPIRY) if expiry else DAY


def sweep_interval(*periods: int | None) -> int:
    """Return the time between sweeps, by the shortest of the periods that are set."""
    return min((period // _SWEEPS_A_PERIOD for period in periods if period), default=ALL_TIME.stop)


def next_sweep(now: int, interval: int) -> int:
    """Return the time of the first sweep after this one of the clock."""
    return (now // interval + 1) * interval


@inline
def advance(counts: Any, watermark: int, longest: int) -> None:
    """Move the clock up to an example of this event time. A second call changes nothing.

    `counts` is the table's record.
    """
    gap = watermark - counts.watermark
    if counts.examples == 0:
        counts.clock = min(max(watermark, 0), _LATEST_START)
    elif gap > 0:
        step = min(gap, max(longest - counts.allowance_used, 0))
        counts.clock += step
        counts.allowance_used += step
    elif gap >= -longest:
        return  # merely late. From further back, it shows that the watermark was wrong.
    counts.watermark = watermark


@inline
def refill(counts: Any, longest: int) -> None:
    """Add one example's part to the allowance."""
    counts.allowance_used = max(counts.allowance_used - longest // _EXAMPLES_A_STEP, 0)
