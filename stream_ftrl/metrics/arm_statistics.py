"""Tests whether an arm's click rate differs from the control's, and whether the split is broken.

Both tests are confidence sequences, so they hold however often they are read. They use Robbins's
normal mixture boundary, with a variance that is clustered by the unit.
"""

import math
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Ints
from stream_ftrl.metrics.arm_counts import BUCKETS, EXCESS, REQUEST, ArmCounts, Sums

_FALSE_VERDICTS = 0.05  # the chance of ever giving one, in all arms together
_FALSE_ALARMS = 0.001  # likewise, of a broken split
# A boundary is tightest at about ten times its prior variance: here, some thousands of clicks.
_PRIOR_OF_CLICKS = 50
_PRIOR_OF_SIZES = 1000
_SLACK = 0.01  # of a share: an arm may change a little how many impressions its users get

_MOST_CROSSINGS = 0.1  # of those that chance would give
_LEAST_VALUES = 4  # for each arm. A field with no more only describes the arm, as a model's name.
_MOST_CLUSTERING = 100  # the requests that a unit is taken to have, while nothing can show it


class Gap(NamedTuple):
    """An arm's click rate less the control's, while both ran."""

    difference: float
    margin: float
    field: int
    """The possible unit with the widest interval, or the request if there is none."""


def possible_units(counts: ArmCounts) -> Ints:
    """Return the request, and the fields whose values repeat and keep to one arm."""
    repeats, crossings, by_chance = counts.repeats.T
    possible = (repeats > 0) & (crossings <= _MOST_CROSSINGS * by_chance)
    possible &= np.count_nonzero(counts.greatest, axis=1) > _LEAST_VALUES * len(counts.totals)
    possible[REQUEST] = True
    return np.flatnonzero(possible)


def gap(counts: ArmCounts, arm: int, control: int, fields: Ints) -> Gap | None:
    """Compare two arms, by the field that gives the widest interval. None if they never met.

    Of the pair's two variances it takes the larger. That of EXCESS is too low if a small arm has
    had none of the heavy clickers yet, and that of RESIDUAL if it has had one.
    """
    overlap, sums = counts.compared(arm, control, fields)
    if not overlap:
        return None
    variances = _variance(sums).max(axis=0)
    level = _FALSE_VERDICTS / (len(counts.totals) - 1)
    widest_unit = variances[1:].argmax() + 1 if len(fields) > 1 else REQUEST
    return Gap(
        difference=float(sums[EXCESS, REQUEST].sum() / overlap),
        margin=float(_boundary(variances.max(), _PRIOR_OF_CLICKS, level) / overlap),
        field=int(fields[widest_unit]),
    )


def misfits(counts: ArmCounts, shares: list[float], fields: Ints, is_known: bool) -> list[int]:
    """Return the arms whose sizes do not fit their shares: a sample ratio mismatch.

    `is_known` says whether the settings name the unit.
    """
    sizes = counts.sizes[:, fields]
    together = sizes.sum(axis=0)
    found = []
    for arm, share in enumerate(shares):
        surplus = sizes[arm] - share * together
        variances = np.maximum(_variance(surplus), share * (1 - share) * _variance(together))
        variance = variances.max()
        if not is_known and np.count_nonzero(counts.totals.any(axis=1)) == 1:
            variance = _MOST_CLUSTERING * variances[REQUEST]  # every field keeps to a lone arm
        margin = _boundary(variance, _PRIOR_OF_SIZES, _FALSE_ALARMS / len(shares))
        slack = _SLACK * (share or 1) * together[REQUEST].sum()
        if abs(surplus[REQUEST].sum()) > max(margin, slack):
            found.append(arm)
    return found


def _variance(by_bucket: Sums) -> Sums:
    """Return the variance of a sum over the last axis.

    Units fall into buckets at random, so this estimates the sum of their own squares. A few units,
    or a few clicks, can therefore never be many standard deviations from zero.
    """
    return np.asarray(BUCKETS * by_bucket.var(axis=-1, ddof=1))


def _boundary(variance: float, prior: float, level: float) -> float:
    """Return the distance from zero that a sum ever passes only with the chance `level`."""
    return math.sqrt((variance + prior) * math.log((variance + prior) / (prior * level**2)))
