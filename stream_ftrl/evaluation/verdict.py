"""Whether one model's loss differs from another's, on the same examples.

Neighbouring examples share users and a model, so the interval treats only whole stretches of the
stream as independent. It is Student's, for the ratio of summed differences to summed weights.
"""

import math
from typing import NamedTuple

import numpy as np

from stream_ftrl.evaluation.curve import Curve

_FEWEST_BLOCKS = 8


class Difference(NamedTuple):
    """In log loss, so below zero is better. The bounds are of a 95% interval."""

    difference: float
    low: float | None
    high: float | None
    verdict: str


def difference(variant: Curve, first: Curve) -> Difference:
    (own, weights), (theirs, _) = variant.blocks(), first.blocks()
    if not len(weights):
        return Difference(math.nan, None, None, "cannot tell")
    mean, freedom = float((own - theirs).sum() / weights.sum()), len(weights) - 1
    if len(weights) < _FEWEST_BLOCKS:
        return Difference(mean, None, None, "cannot tell")
    squares = np.square(own - theirs - mean * weights).sum() * (freedom + 1) / freedom
    quantile = 1.96 + 2.373 / freedom + 3.24 / freedom**2  # within 0.002 from 7 degrees on
    margin = quantile * math.sqrt(squares) / float(weights.sum())
    verdict = "cannot tell" if abs(mean) <= margin else "better" if mean < 0 else "worse"
    return Difference(mean, mean - margin, mean + margin, verdict)
