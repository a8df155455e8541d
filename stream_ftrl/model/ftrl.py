"""The optimiser: FTRL-Proximal for one weight, for one factor vector and for the bias.

McMahan et al. 2013, "Ad Click Prediction: a View from the Trenches", Algorithm 1. A coordinate
keeps z and the root of n, the sum of its squared gradients. Its weight is derived from them:

    w = -shrink(z, l1) / ((beta + sqrt(n)) / alpha + l2)

and a gradient g moves them:

    sigma = (sqrt(n + g^2) - sqrt(n)) / alpha;    z += g - sigma w;    n += g^2

For a single weight, `shrink` moves z toward zero by l1. For a vector it shortens the whole of z by
l1, so the factors of a feature are zero together or not at all.

A `row` or a `vector` here is a record of the table, with the fields `z` and `root_n`.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.config.model import InteractionSettings, LinearSettings
from stream_ftrl.kernels import inline, mix64, unit_interval
from stream_ftrl.model import simd

MAX_GRADIENT = np.float32(1e12)
"""Far beyond any real gradient, and small enough that sums of squares fit in a float32."""

BIAS = np.dtype(
    [
        ("z", "<f8"),
        ("root_n", "<f8"),
        ("start", "<f8"),  # the log odds of the first examples
        ("clicked", "<f8"),  # the summed weights of those examples, by their label
        ("unclicked", "<f8"),
    ]
)
ENOUGH_OF_EACH_LABEL = 100.0
"""With this weight of both labels, the bias's `start` stands still."""

# A Python float would turn the arithmetic around it into float64.
_ZERO = np.float32(0)
_ONE = np.float32(1)
_HALF = np.float32(1 / 2)
_SIXTH = np.float32(1 / 6)
_TINY = np.float32(1e-20)
_HOURS_A_SECOND = np.float32(1 / 3600)


class Rates(NamedTuple):
    """The formula's constants, arranged so that the denominator is `base + slope * sqrt(n)`."""

    slope: np.float32
    """1 / alpha."""
    base: np.float32
    """beta / alpha + l2."""
    l1: np.float32
    l1_squared: np.float32
    """The greatest number whose root rounds to at most l1."""

    @classmethod
    def of(cls, settings: LinearSettings | InteractionSettings) -> Self:
        l1 = np.float32(settings.l1)
        upward = np.float32(np.inf)
        l1_squared = np.nextafter(l1 * l1, _ZERO)
        while np.sqrt(np.nextafter(l1_squared, upward)) <= l1:
            l1_squared = np.nextafter(l1_squared, upward)
        return cls(
            slope=np.float32(1 / settings.alpha),
            base=np.float32(settings.beta / settings.alpha + settings.l2),
            l1=l1,
            l1_squared=l1_squared,
        )


# One weight


@inline
def linear_weight(row: Any, rates: Rates) -> np.float32:
    """Return w = -shrink(z, l1) / ((beta + sqrt(n)) / alpha + l2)."""
    shrunk = row.z - min(max(row.z, -rates.l1), rates.l1)
    return np.float32(-shrunk) / (rates.base + rates.slope * np.float32(row.root_n))


@inline
def is_nonzero(row: Any, rates: Rates) -> bool:
    """Return whether w is not zero, without deriving it."""
    return bool(abs(row.z) > rates.l1)


@inline
def _step_of_z(w: Any, g: Any, old_root_n: Any, root_n: Any, rates: Rates) -> Any:
    """Return g - sigma w, for one coordinate or for a SIMD vector of them."""
    sigma = (root_n - old_root_n) * rates.slope
    return g - sigma * w


# Several weights, side by side


@inline
def step_with_decay(group: Any, gradient: simd.Vector, curvature: Any, rates: Rates) -> None:
    """Work out one step for each weight of a LINEAR_GROUP, after its n has decayed.

    Decay keeps the learning rate from falling to nothing. The group's `decay` is q, the field's
    decay rate per hour, times the seconds since the feature was last learnt, and t is the same in
    hours. z moves from the old sqrt(n) to the new as in any step, so decay alone leaves a weight
    where it was.

    So that q can be learnt, a row keeps two traces: r, the derivative of its weight by log q, and
    f, that of -log n. f goes from 0 to 1 as decay comes to set the feature's learning rate. With
    the field's scale a and the loss's curvature c, whose product is `curvature`:

        kept = n exp(-t);    n = kept + g^2;    f = (f + t) kept / n
        eta = 1 / ((beta + sqrt(n)) / alpha + l2)
        r = r max(0, 1 - eta a c) - g eta^2 sqrt(n) f / (2 alpha)

    The hypergradient of log q is -g a r, with the r from before the step. `tuning` follows it.
    """
    g = simd.clip(gradient, MAX_GRADIENT)
    t = simd.load(group.decay) * _HOURS_A_SECOND
    exp_t = _ONE + t * (_ONE + t * (_HALF + t * _SIXTH))  # exp would take ten times as long
    old_root_n = simd.load(group.root_n)
    kept = old_root_n * old_root_n / exp_t
    n = kept + g * g
    root_n = simd.sqrt(n)
    simd.store(group.step_of_z, _step_of_z(simd.load(group.w), g, old_root_n, root_n, rates))
    simd.store(group.new_root_n, root_n)

    n_trace = (simd.load(group.n_trace) + t) * kept / (n + _TINY)
    eta = _ONE / (rates.base + rates.slope * root_n)
    step = g * (_HALF * rates.slope) * root_n * n_trace * (eta * eta)
    w_trace = simd.load(group.w_trace) * simd.at_least(_ONE - eta * curvature, _ZERO) - step
    simd.store(group.new_n_trace, n_trace)
    simd.store(group.new_w_trace, w_trace)


# One factor vector


@inline
def squared_length(vector: Any) -> Any:
    """Return |z|^2."""
    z = simd.load(vector.z)
    return simd.total(z * z)


@inline
def shrinkage(squared: Any, rates: Rates) -> Any:
    """Return -shrink(z, l1) / z, for a z of this squared length: negative, or 0 within l1."""
    length = np.sqrt(squared)
    return rates.l1 / length - _ONE if length > rates.l1 else _ZERO


@inline
def factors(vector: Any, shrunk: Any, rates: Rates) -> simd.Vector:
    """Return the vector's weights v. `shrunk` is its `shrinkage`."""
    return simd.load(vector.z) * shrunk / (rates.base + rates.slope * simd.load(vector.root_n))


@inline
def has_nonzero_factors(vector: Any, rates: Rates) -> bool:
    """Return whether v is not zero, without taking a root."""
    return bool(squared_length(vector) > rates.l1_squared)


@inline
def update_factors(vector: Any, v: simd.Vector, gradient: simd.Vector, rates: Rates) -> None:
    """Take one step in every factor. `v` has the weights with which the example was predicted."""
    g = simd.clip(gradient, MAX_GRADIENT)
    old_root_n = simd.load(vector.root_n)
    root_n = simd.sqrt(old_root_n * old_root_n + g * g)
    simd.store(vector.z, simd.load(vector.z) + _step_of_z(v, g, old_root_n, root_n, rates))
    simd.store(vector.root_n, root_n)


@inline
def seed_factors(vector: Any, key: np.uint64, deviation: float, rates: Rates) -> None:
    """Set z so that the formula yields a uniform random start, drawn from the feature's key.

    Vectors that all started at zero would give each other no gradient.
    """
    bits = key
    for factor in range(len(vector.z)):
        bits = mix64(bits + np.uint64(0x9E3779B97F4A7C15))
        start = (unit_interval(bits) - 0.5) * math.sqrt(12.0) * deviation
        vector.z[factor] = -start * rates.base
    z = simd.load(vector.z)
    length = math.sqrt(simd.total(z * z) + 1e-30)
    simd.store(vector.z, z + z * (rates.l1 / length))  # longer by what `shrink` takes off
    simd.store(vector.root_n, simd.zeros_like(vector.root_n))


# The bias


@inline
def intercept(bias: Any, rates: Rates) -> float:
    """Return the bias: an FTRL weight with no penalty, plus the log odds of the first examples."""
    return float(bias.start + linear_weight(bias, rates))


@inline
def update_bias(bias: Any, clicked: bool, weight: float, error: Any, rates: Rates) -> None:
    """Take one step, and let the log odds follow until both labels are common enough to know them.

    A bias that started at zero would predict one half, and while it fell every feature would learn
    to pull that down.
    """
    g = min(max(np.float32(error), -MAX_GRADIENT), MAX_GRADIENT)
    root_n = np.sqrt(bias.root_n * bias.root_n + g * g)
    bias.z += _step_of_z(linear_weight(bias, rates), g, bias.root_n, root_n, rates)
    bias.root_n = root_n
    if min(bias.clicked, bias.unclicked) < ENOUGH_OF_EACH_LABEL:
        bias.clicked += weight * clicked
        bias.unclicked += weight * (not clicked)
        bias.start = math.log((bias.clicked + 0.5) / (bias.unclicked + 0.5))


# Many coordinates at once, in NumPy


def retune(records: Any, old: Rates, new: Rates, decay: float = 1.0) -> None:
    """Scale n by `decay` and move z, so that under `new` the weights are what they were.

    `records` is an array of rows or of vectors. Both sets of rates have the same l1.
    """
    z = records["z"].reshape(len(records), -1)
    root_n = records["root_n"].reshape(len(records), -1)
    length = np.linalg.norm(z.astype(np.float64), axis=1, keepdims=True)
    direction = z / np.maximum(length, 1e-300) / (old.base + old.slope * root_n)
    root_n *= math.sqrt(decay)
    direction *= new.base + new.slope * root_n
    stretch = np.maximum(np.linalg.norm(direction, axis=1, keepdims=True), 1e-300)
    np.copyto(z, direction * (length - old.l1 + old.l1 / stretch), where=length > old.l1)
