"""Forgetting that each field learns: a rate q, per hour, at which n fades in its linear weights.

A row keeps two traces: r, the derivative of its weight by log q, and f, that of -log n. f goes from
0 to 1 as forgetting comes to set the feature's learning rate. With the gradient g, the field's
scale a, the loss's curvature c, and t = q times the hours since the feature was last learnt:

    signal = -g a r
    kept = n exp(-t);    n = kept + g^2;    f = (f + t) kept / n
    eta = 1 / ((beta + sqrt(n)) / alpha + l2)
    r = r max(0, 1 - eta a c) - g eta^2 sqrt(n) f / (2 alpha)

z moves as FTRL moves it, from the old sqrt(n) to the new, so forgetting alone leaves a weight where
it was. `tuning` turns the signals into steps of q.
"""

from typing import Any

import numpy as np

from stream_ftrl.kernels import inline
from stream_ftrl.model import ftrl
from stream_ftrl.model.ftrl import Rates

_ZERO, _ONE, _HALF, _SIXTH, _TINY = (np.float32(each) for each in (0, 1, 1 / 2, 1 / 6, 1e-20))
_HOURS = np.float32(1 / 3600)  # in a second


@inline
def update(
    row: Any, w: np.float32, gradient: Any, curvature: Any, fading: Any, rates: Rates
) -> None:
    """`fading` is q times the seconds since the feature was last learnt."""
    g, t = ftrl.bounded(gradient), fading * _HOURS
    growth = _ONE + t * (_ONE + t * (_HALF + t * _SIXTH))  # exp would take ten times as long
    kept = row.root_n * row.root_n / growth
    n = kept + g * g
    root_n = np.sqrt(n)
    row.z += g - (root_n - row.root_n) * rates.slope * w
    row.root_n, row.faded = root_n, (row.faded + t) * kept / (n + _TINY)
    eta = _ONE / (rates.base + rates.slope * root_n)
    step = g * (_HALF * rates.slope) * root_n * row.faded * (eta * eta)
    row.trace = row.trace * max(_ONE - eta * curvature, _ZERO) - step
