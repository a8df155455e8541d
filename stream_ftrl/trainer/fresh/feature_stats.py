"""What the fresh layer knows of each feature: how early its clicks come, and how many.

Exact clicks say that the feature multiplies the share of early clicks by exp(e), where

    e = early_z / (mu + early_h)

Early labels say that e and the linear weight should add up to z / h, with the precision h. Both
decay. The model says w, which counts as much as lambda, and so the correction is

    d = (z - h (w + e)) / (lambda + h)

w and e are read anew each time, so whatever they catch up on is taken off at once. Each field
learns mu and two lambdas. A feature whose squared gradients sum to n has the less of `usual` and
`newcomer` + n / 8: FTRL takes small steps, so its weight is worth much less than n.

The sums are kept in a set-associative cache: a key may have any of the four slots of its set.
"""

import math
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Floats, Hashes
from stream_ftrl.kernels import inline, prefetch

MOST_CORRECTION = 2.0
USUAL, NEWCOMER, EARLINESS = range(3)
_SETS, _WAYS, _FIELDS = 2**17, 4, 1021
_SLOT = np.dtype(
    [("key", "u8"), ("z", "f8"), ("watermark", "i8"), ("field", "u4")]
    + [(name, "f4") for name in ("h", "early_z", "early_h", "missed")],
    align=True,
)
_LAMBDA = np.dtype([("value", "f8"), ("squares", "f8")])
_FIRST_NEWCOMER, _FIRST_MU, _UNEVEN_MU = 2.0, 20.0, 10.0
_WELL_KNOWN = 500.0  # an n, which is about as many clicks
_LEAST_LAMBDA, _MOST_LAMBDAS = 0.3, (100_000.0, 1000.0, 100_000.0)


class FeatureStats(NamedTuple):
    slots: Any
    lambdas: Any
    time: Any
    """The watermark of the last early label, and the time in which z and h decay."""

    @classmethod
    def blank(cls, tau: float) -> Self:
        time = np.array([(0, tau)], [("watermark", "i8"), ("tau", "f8")])
        return cls(np.zeros(_SETS * _WAYS, _SLOT), np.zeros((_FIELDS, 3), _LAMBDA), time)


def precisions(stats: FeatureStats, field: int) -> tuple[Hashes, Floats]:
    """Return the field's keys, and the precision that early labels give each one's linear weight.

    They give w + e, so what is unsure of e counts too.
    """
    slots = stats.slots[stats.slots["field"] == field]
    watermark, tau = stats.time[0].tolist()
    h = slots["h"] * np.exp((slots["watermark"] - watermark) / tau)
    of_earliness = stats.lambdas[field % _FIELDS, EARLINESS]["value"] + slots["early_h"]
    return slots["key"], h * of_earliness / np.maximum(h + of_earliness, _LEAST_LAMBDA)


@inline
def earliness(stats: FeatureStats, slot: Any) -> tuple[float, float]:
    """Return e, and mu + early_h."""
    stiffness = stats.lambdas[slot.field % _FIELDS, EARLINESS].value + slot.early_h
    return slot.early_z / stiffness, stiffness


@inline
def correction(stats: FeatureStats, slot: Any, weight: Any) -> tuple[float, float, int]:
    """Return d, lambda + h, and which of the field's lambdas applies."""
    kept, lambdas = _kept(stats, slot), stats.lambdas[slot.field % _FIELDS]
    usual, newcomer = lambdas[USUAL].value, lambdas[NEWCOMER].value + weight.n / 8
    stiffness = min(usual, newcomer) + kept * slot.h
    e, precision = earliness(stats, slot)
    d = kept * (slot.z - slot.h * (weight.w + e)) / stiffness
    # Where a field's values differ in speed, a weight that the model knows well is moved only by
    # what stands out from the noise in z and e, as in James and Stein's estimator. Done in every
    # field, it would drop the many small corrections that keep predictions calibrated.
    noise = (2 / stiffness + (2 + 6 * abs(e)) / precision) * weight.n / (weight.n + _WELL_KNOWN)
    noise /= 1 + (lambdas[EARLINESS].value / _UNEVEN_MU) ** 2
    d = d - noise / d if d * d > noise else 0.0
    kind = NEWCOMER if newcomer < usual else USUAL
    return min(max(d, -MOST_CORRECTION), MOST_CORRECTION), stiffness, kind


@inline
def trust(slot: Any) -> float:
    """The share of d that is served.

    The model may know a feature from clicks that the layer missed, as after a restart. What is
    odd about its early clicks is then likely their speed, until the layer has timed as many.
    """
    return float(min((slot.early_h + 1) / (slot.missed + 1), 1.0) ** 2)


@inline
def tune(stats: FeatureStats, field: int, term: Any, benefit: float) -> None:
    """Move the lambda or mu that applied to the term along its hypergradient, by AdaGrad."""
    own = stats.lambdas[field % _FIELDS, term.kind]
    hypergradient = benefit * own.value / term.stiffness
    own.squares += hypergradient * hypergradient
    step = math.exp(-0.3 * hypergradient / math.sqrt(0.01 + own.squares))
    own.value = min(max(own.value * step, _LEAST_LAMBDA), _MOST_LAMBDAS[term.kind])


@inline
def prefetch_set(stats: FeatureStats, key: np.uint64) -> None:
    for way in range(_WAYS):
        prefetch(stats.slots, _first_way(key) + way)


@inline
def find_slot(stats: FeatureStats, key: np.uint64) -> int:
    """Return the key's slot, or else the one of its set that knows least."""
    first = weakest = _first_way(key)
    for at in range(first, first + _WAYS):
        if stats.slots[at].key == key:
            return at
    least = math.inf
    for at in range(first, first + _WAYS):
        slot = stats.slots[at]
        if (h := slot.h * _kept(stats, slot) if slot.h else 0.0) < least:
            weakest, least = at, h
    return weakest


@inline
def claim(stats: FeatureStats, key: np.uint64, field: int, entries: int) -> int:
    """Return the key's slot, decayed up to now. A new key takes one over."""
    at, lambdas = find_slot(stats, key), stats.lambdas[field % _FIELDS]
    slot = stats.slots[at]
    if slot.key != key:
        slot.z, slot.h, slot.early_z, slot.early_h, slot.missed = 0.0, 0.0, 0.0, 0.0, 0.0
    else:
        kept = _kept(stats, slot)
        slot.z, slot.h = kept * slot.z, kept * slot.h
    slot.key, slot.field, slot.watermark = key, field, stats.time[0].watermark
    if not lambdas[USUAL].value:
        lambdas[USUAL].value, lambdas[NEWCOMER].value = 2 * entries, _FIRST_NEWCOMER
        lambdas[EARLINESS].value = _FIRST_MU
    return at


@inline
def _kept(stats: FeatureStats, slot: Any) -> float:
    age = stats.time[0].watermark - slot.watermark
    return math.exp(-age / stats.time[0].tau) if age else 1.0


@inline
def _first_way(key: np.uint64) -> int:
    return int(np.int64(key % np.uint64(_SETS))) * _WAYS
