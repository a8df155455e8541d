"""FTRL-Proximal for one weight and for one factor vector.

McMahan et al. 2013, "Ad Click Prediction: a View from the Trenches", Algorithm 1. A coordinate
keeps z and the root of n, the sum of its squared gradients. Its weight is derived from them:

    w = -shrink(z, l1) / ((beta + sqrt(n)) / alpha + l2)

and a gradient g moves them:

    sigma = (sqrt(n + g^2) - sqrt(n)) / alpha;    z += g - sigma w;    n += g^2

For a single weight, `shrink` moves z toward zero by l1. For a vector it shortens the whole of z by
l1, so the factors of a feature are zero together or not at all.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.config.model import InteractionSettings, LinearSettings
from stream_ftrl.kernels import inline, mix64, unit_interval
from stream_ftrl.model import simd
from stream_ftrl.model.simd import Lanes

MAX_GRADIENT = np.float32(1e12)
"""Far beyond any sound gradient, and small enough that sums of squares fit in a float32."""


class Rates(NamedTuple):
    """The formula's constants, arranged so that the denominator is `base + slope * sqrt(n)`."""

    slope: np.float32
    base: np.float32
    l1: np.float32
    l1_squared: np.float32
    """The greatest number whose root rounds to at most l1."""

    @classmethod
    def of(cls, settings: LinearSettings | InteractionSettings) -> Self:
        base = settings.beta / settings.alpha + settings.l2
        l1, up = np.float32(settings.l1), np.float32(np.inf)
        squared = np.nextafter(l1 * l1, np.float32(0))
        while np.sqrt(np.nextafter(squared, up)) <= l1:
            squared = np.nextafter(squared, up)
        return cls(np.float32(1 / settings.alpha), np.float32(base), l1, squared)


@inline
def linear_weight(row: Any, rates: Rates) -> np.float32:
    excess = row.z - min(max(row.z, -rates.l1), rates.l1)
    return np.float32(-excess) / (rates.base + rates.slope * np.float32(row.root_n))


@inline
def is_nonzero(row: Any, rates: Rates) -> bool:
    return bool(abs(row.z) > rates.l1)


@inline
def bounded(gradient: Any) -> np.float32:
    return min(max(np.float32(gradient), -MAX_GRADIENT), MAX_GRADIENT)


@inline
def update_weight(row: Any, w: np.float32, gradient: Any, rates: Rates) -> None:
    g = bounded(gradient)
    root_n = np.sqrt(row.root_n * row.root_n + g * g)
    row.z += g - (root_n - row.root_n) * rates.slope * w
    row.root_n = root_n


@inline
def squared_length(vector: Any) -> Any:
    z = simd.load(vector.z)
    return simd.total(z * z)


@inline
def shrinkage(squared: Any, rates: Rates) -> Any:
    """-shrink(z, l1) / z, for a z of this squared length. Negative, or 0 for a zero vector."""
    length = np.sqrt(squared)
    return rates.l1 / length - np.float32(1) if length > rates.l1 else np.float32(0)


@inline
def factors(vector: Any, shrunk: Any, rates: Rates) -> Lanes:
    return simd.load(vector.z) * shrunk / (rates.base + rates.slope * simd.load(vector.root_n))


@inline
def has_nonzero_factors(vector: Any, rates: Rates) -> bool:
    return bool(squared_length(vector) > rates.l1_squared)


@inline
def update_factors(vector: Any, v: Lanes, gradient: Lanes, rates: Rates) -> None:
    g = simd.clip(gradient, MAX_GRADIENT)
    before = simd.load(vector.root_n)
    root_n = simd.sqrt(before * before + g * g)
    simd.store(vector.z, simd.load(vector.z) + (g - (root_n - before) * rates.slope * v))
    simd.store(vector.root_n, root_n)


@inline
def seed_factors(vector: Any, key: np.uint64, deviation: float, rates: Rates) -> None:
    """Set z so that the formula yields a uniform random start, drawn from the feature's key."""
    bits = key
    for factor in range(len(vector.z)):
        bits = mix64(bits + np.uint64(0x9E3779B97F4A7C15))
        start = (unit_interval(bits) - 0.5) * math.sqrt(12.0) * deviation
        vector.z[factor] = -start * rates.base
    z = simd.load(vector.z)
    simd.store(vector.z, z + z * (rates.l1 / math.sqrt(simd.total(z * z) + 1e-30)))
    simd.store(vector.root_n, simd.zeros_like(vector.root_n))


def retune(cells: Any, old: Rates, new: Rates, decay: float = 1.0) -> None:
    """Scale n by `decay` and move z, so that under `new` the weights are what they were.

    `cells` is an array of rows or of vectors. Both sets of rates have the same l1.
    """
    z, root_n = cells["z"].reshape(len(cells), -1), cells["root_n"].reshape(len(cells), -1)
    length = np.linalg.norm(z.astype(np.float64), axis=1, keepdims=True)
    direction = z / np.maximum(length, 1e-300) / (old.base + old.slope * root_n)
    root_n *= math.sqrt(decay)
    direction *= new.base + new.slope * root_n
    stretch = np.maximum(np.linalg.norm(direction, axis=1, keepdims=True), 1e-300)
    np.copyto(z, direction * (length - old.l1 + old.l1 / stretch), where=length > old.l1)


# MERGED: The bias: an FTRL weight with no penalty, on top of the log odds of the first examples.
#
# A bias that started at zero would predict one half, and while it fell every feature would learn to
# pull that down. The log odds follow the examples until both labels are common enough to know them.

BIAS = np.dtype([(name, "<f8") for name in ("z", "root_n", "start", "clicked", "unclicked")])
ENOUGH = 100.0


@inline
def intercept(bias: Any, rates: Rates) -> float:
    return float(bias.start + linear_weight(bias, rates))


@inline
def update_bias(bias: Any, clicked: bool, weight: float, error: Any, rates: Rates) -> None:
    update_weight(bias, linear_weight(bias, rates), error, rates)
    if min(bias.clicked, bias.unclicked) < ENOUGH:
        bias.clicked += weight * clicked
        bias.unclicked += weight * (not clicked)
        bias.start = math.log((bias.clicked + 0.5) / (bias.unclicked + 0.5))


# MERGED: Forgetting that each field learns: a rate q, per hour, at which n fades in its linear weights.
#
# A row keeps two traces: r, the derivative of its weight by log q, and f, that of -log n. f goes from
# 0 to 1 as forgetting comes to set the feature's learning rate. With the gradient g, the field's
# scale a, the loss's curvature c, and t = q times the hours since the feature was last learnt:
#
#     signal = -g a r
#     kept = n exp(-t);    n = kept + g^2;    f = (f + t) kept / n
#     eta = 1 / ((beta + sqrt(n)) / alpha + l2)
#     r = r max(0, 1 - eta a c) - g eta^2 sqrt(n) f / (2 alpha)
#
# z moves as FTRL moves it, from the old sqrt(n) to the new, so forgetting alone leaves a weight where
# it was. `tuning` turns the signals into steps of q.

_ZERO, _ONE, _HALF, _SIXTH, _TINY = (np.float32(each) for each in (0, 1, 1 / 2, 1 / 6, 1e-20))
_HOURS = np.float32(1 / 3600)  # in a second


@inline
def update_with_decay(
    row: Any, w: np.float32, gradient: Any, curvature: Any, fading: Any, rates: Rates
) -> None:
    """`fading` is q times the seconds since the feature was last learnt."""
    g, t = bounded(gradient), fading * _HOURS
    growth = _ONE + t * (_ONE + t * (_HALF + t * _SIXTH))  # exp would take ten times as long
    kept = row.root_n * row.root_n / growth
    n = kept + g * g
    root_n = np.sqrt(n)
    row.z += g - (root_n - row.root_n) * rates.slope * w
    row.root_n, row.faded = root_n, (row.faded + t) * kept / (n + _TINY)
    eta = _ONE / (rates.base + rates.slope * root_n)
    step = g * (_HALF * rates.slope) * root_n * row.faded * (eta * eta)
    row.trace = row.trace * max(_ONE - eta * curvature, _ZERO) - step
