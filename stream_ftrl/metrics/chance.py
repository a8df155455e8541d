"""Tells whether a count is beyond chance, and whether a click rate has changed by much.

Rows are not independent. Sampling keeps or drops the unclicked rows of a request together, each
with a weight, so one draw may add thousands to a count. A count is divided by its *unit*, which is
what one request adds to it, before it is tested.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tally: TypeAlias = NDArray[np.float64]
"""Along the first axis: the weight of the clicked impressions, and that of the others."""

_TINY = 1e-9
_MANY_TIMES = 1e4

BEYOND_CHANCE = 12
"""The surprise that chance gives about once in a million tries."""
CLEARLY = 6
"""Enough to choose between two explanations, of which one is known to hold."""


def surprise(seen: Any, expected: Any, basis: Any) -> Any:
    """Return the log likelihood ratio that `seen` falls short of `expected`, or else 0.

    The expectation was worked out from `basis` other events, so it is a matter of chance too. This
    is the G-test of two Poisson counts. It takes numbers, or arrays of them.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        pooled = np.divide(basis + seen, basis + expected)
        own = np.where(seen > 0, seen * np.log(np.divide(seen, expected * pooled)), 0)
        ratio = own - basis * np.log(pooled)
    return np.where((seen < expected) & (basis > 0), ratio, 0.0)


def falls_short(seen: float, expected: float, basis: float) -> bool:
    """Whether `seen` is lower than `expected` beyond chance."""
    return bool(surprise(seen, expected, basis) >= BEYOND_CHANCE)


def log_odds(counts: Tally) -> Any:
    """Return the log of the odds of a click."""
    return np.log((counts[0] + _TINY) / (counts[1] + _TINY))


def odds_surprise(seen: Tally, usual: Tally, units: Tally) -> Any:
    """Return the log likelihood ratio that two counts have different click rates: the G-test."""
    seen = seen / units + _TINY
    usual = usual / units + _TINY
    both = seen + usual
    rates = both / both.sum(axis=0)
    return sum(
        (each * np.log(each / (rates * each.sum(axis=0)))).sum(axis=0) for each in (seen, usual)
    )


def stands_out(
    seen: Tally, usual: Tally, units: Tally, factor: Any, bar: float = BEYOND_CHANCE
) -> Any:
    """Return whether the odds differ by more than `factor`, and the surprise reaches `bar`."""
    is_large = abs(log_odds(seen) - log_odds(usual)) > np.log(factor)
    return is_large & (odds_surprise(seen, usual, units) >= bar)


def exactly(expected: Tally) -> Tally:
    """Return counts at the same rate that are too large to be a matter of chance."""
    return expected * _MANY_TIMES
