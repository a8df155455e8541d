"""Tells whether a count of events is too low to be chance."""

from typing import Any

import numpy as np

BEYOND_CHANCE = 12
"""The surprise that chance gives about once in a million tries."""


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
