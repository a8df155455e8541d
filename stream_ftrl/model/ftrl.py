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
from stream_ftrl.model import lanes
from stream_ftrl.model.lanes import Lanes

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
def weight(row: Any, rates: Rates) -> np.float32:
    excess = row.z - min(max(row.z, -rates.l1), rates.l1)
    return np.float32(-excess) / (rates.base + rates.slope * np.float32(row.root_n))


@inline
def is_nonzero(row: Any, rates: Rates) -> bool:
    return bool(abs(row.z) > rates.l1)


@inline
def bounded(gradient: Any) -> np.float32:
    return min(max(np.float32(gradient), -MAX_GRADIENT), MAX_GRADIENT)


@inline
def update(row: Any, w: np.float32, gradient: Any, rates: Rates) -> None:
    g = bounded(gradient)
    root_n = np.sqrt(row.root_n * row.root_n + g * g)
    row.z += g - (root_n - row.root_n) * rates.slope * w
    row.root_n = root_n


@inline
def squared_length(vector: Any) -> Any:
    z = lanes.load(vector.z)
    return lanes.total(z * z)


@inline
def shrinkage(squared: Any, rates: Rates) -> Any:
    """-shrink(z, l1) / z, for a z of this squared length. Negative, or 0 for a zero vector."""
    length = np.sqrt(squared)
    return rates.l1 / length - np.float32(1) if length > rates.l1 else np.float32(0)


@inline
def factors(vector: Any, shrunk: Any, rates: Rates) -> Lanes:
    return lanes.load(vector.z) * shrunk / (rates.base + rates.slope * lanes.load(vector.root_n))


@inline
def has_nonzero_factors(vector: Any, rates: Rates) -> bool:
    return bool(squared_length(vector) > rates.l1_squared)


@inline
def update_factors(vector: Any, v: Lanes, gradient: Lanes, rates: Rates) -> None:
    g = lanes.clip(gradient, MAX_GRADIENT)
    before = lanes.load(vector.root_n)
    root_n = lanes.sqrt(before * before + g * g)
    lanes.store(vector.z, lanes.load(vector.z) + (g - (root_n - before) * rates.slope * v))
    lanes.store(vector.root_n, root_n)


@inline
def seed_factors(vector: Any, key: np.uint64, deviation: float, rates: Rates) -> None:
    """Set z so that the formula yields a uniform random start, drawn from the feature's key."""
    bits = key
    for factor in range(len(vector.z)):
        bits = mix64(bits + np.uint64(0x9E3779B97F4A7C15))
        start = (unit_interval(bits) - 0.5) * math.sqrt(12.0) * deviation
        vector.z[factor] = -start * rates.base
    z = lanes.load(vector.z)
    lanes.store(vector.z, z + z * (rates.l1 / math.sqrt(lanes.total(z * z) + 1e-30)))
    lanes.store(vector.root_n, lanes.zeros_like(vector.root_n))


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
