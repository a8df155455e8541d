"""What the fresh layer knows of each feature: how early its clicks come, and how many.

Exact clicks say that the feature multiplies the share of early clicks by exp(e), where

    e = early_z / (mu + early_h)

Early labels say that e and the linear weight should add up to z / h, with the precision h. Both
decay. The model says w, which counts as much as lambda, and so the correction is

    d = (z - h (w + e)) / (lambda + h)

w and e are read anew each time, so whatever they catch up on is taken off at once. Each field
learns mu and two lambdas. A feature whose squared gradients sum to n has the less of `usual` and
`newcomer` + n / 8: FTRL takes small steps, so its weight is worth much less than n.

`feature_table` holds the sums. A row's entries are first copied into *terms*, so that the formulas
work on a group of them at once.
"""

from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Features, Floats
from stream_ftrl.kernels import inline
from stream_ftrl.model import simd
from stream_ftrl.model.workspace import GROUP_SIZE, entries_of, unsigned_range
from stream_ftrl.trainer.fresh.feature_table import (
    EARLINESS,
    LEAST_PRIOR,
    NEWCOMER,
    USUAL,
    FeatureStats,
    claim_slot,
    entry_count,
    find_slot,
    prefetch_ahead,
)

MOST_CORRECTION = 2.0

_STEP = 1 / 128  # served corrections move in steps, so that deltas stay small
_TINY = 1e-30

_UNEVEN_MU = 10.0
_WELL_KNOWN = 500.0  # an n, which is about as many clicks
_TIMED = 1000  # early clicks of a feature that are remembered
_MOST_MISSED = 100  # and that are enough to trust its earliness

_TERM_NUMBERS = (
    *("x", "w", "n", "z", "h", "early_z", "early_h", "missed", "mu", "lambda_"),  # as copied
    *("e", "precision", "d", "stiffness", "trusted"),  # as derived
    *("more_z", "more_h", "hypergradient", "squares", "factor"),  # of a step
)
_TERMS = np.dtype(
    [
        *((name, "f4", (GROUP_SIZE,)) for name in _TERM_NUMBERS),
        ("slot", "u4", (GROUP_SIZE,)),
        ("prior", "u4", (GROUP_SIZE,)),  # the index of the one that is to be tuned
    ]
)


class RowSums(NamedTuple):
    """Sums over the entries of a row, each with its value x."""

    shift: float
    """Of d x."""
    trusted_shift: float
    """Of the part of d x that is served."""
    earliness: float
    """Of e x."""
    spread: float
    """Of x^2 / (lambda + h)."""


def blank_terms(entries: int) -> Any:
    """Return the buffer for a row of this many entries. Its numbers are safe to divide by."""
    groups = 1 + entries // GROUP_SIZE
    return np.ones(groups * _TERMS.itemsize // 4, np.float32).view(_TERMS)


# From a row to its terms


@inline
def _group(index: int) -> np.uint64:
    """Return which group of terms holds a row's entry of this index."""
    return np.uint64(index) // np.uint64(GROUP_SIZE)


@inline
def _place(index: int) -> np.uint64:
    """Return the entry's place in that group."""
    return np.uint64(index) % np.uint64(GROUP_SIZE)


@inline
def _groups(entries: int) -> int:
    """Return how many groups hold this many entries."""
    return (entries + GROUP_SIZE - 1) // GROUP_SIZE


@inline
def _copy_earliness(stats: FeatureStats, at: np.uint64, x: float, terms: Any, index: int) -> None:
    """Copy what e follows from. The prior to be tuned is mu."""
    term = terms[_group(index)]
    place = _place(index)
    slot = stats.slots[at]
    mu = np.uint64(slot.priors + EARLINESS)
    term.x[place] = x
    term.slot[place] = at
    term.early_z[place] = slot.early_z
    term.early_h[place] = slot.early_h
    term.mu[place] = stats.priors[mu].value
    term.prior[place] = mu


@inline
def _copy_all(
    stats: FeatureStats, at: np.uint64, x: float, weight: Any, terms: Any, index: int
) -> None:
    """Copy what d follows from, given the model's `weight`. The prior to be tuned is a lambda."""
    _copy_earliness(stats, at, x, terms, index)
    term = terms[_group(index)]
    place = _place(index)
    slot = stats.slots[at]
    priors = np.int64(slot.priors)
    usual = stats.priors[np.uint64(priors + USUAL)].value
    newcomer = stats.priors[np.uint64(priors + NEWCOMER)].value + weight.n / 8
    term.lambda_[place] = min(usual, newcomer)
    term.prior[place] = priors + (NEWCOMER if newcomer < usual else USUAL)
    term.w[place] = weight.w
    term.n[place] = weight.n
    term.z[place] = slot.z * stats.time[0].kept
    term.h[place] = slot.h * stats.time[0].kept
    term.missed[place] = slot.missed


@inline
def _clear_values(terms: Any, entries: int) -> None:
    """Zero the values of a row's last group, so that the places past its end add nothing."""
    last = terms[entries // GROUP_SIZE]
    simd.store(last.x, simd.zeros_like(last.x))


@inline
def _derive_earliness(term: Any) -> None:
    """Work out e, and its precision."""
    precision = simd.load(term.mu) + simd.load(term.early_h)
    simd.store(term.precision, precision)
    simd.store(term.e, simd.load(term.early_z) / precision)


@inline
def _derive_corrections(term: Any) -> None:
    """Work out e, d, lambda + h, and the part of d that is trusted."""
    _derive_earliness(term)
    e = simd.load(term.e)
    h = simd.load(term.h)
    n = simd.load(term.n)
    stiffness = simd.load(term.lambda_) + h
    d = (simd.load(term.z) - h * (simd.load(term.w) + e)) / stiffness

    # Where a field's values differ in speed, a weight that the model knows well is moved only by
    # what stands out from the noise in z and e, as in James and Stein's estimator. Done in every
    # field, it would drop the many small corrections that keep predictions calibrated.
    variance = 2 / stiffness + (2 + 6 * simd.at_least(e, 0 - e)) / simd.load(term.precision)
    evenness = simd.load(term.mu) * (1 / _UNEVEN_MU)
    noise = variance * n / ((n + _WELL_KNOWN) * (1 + evenness * evenness))
    d = d * simd.at_least(1 - noise / (d * d + _TINY), 0)
    d = simd.clip(d, MOST_CORRECTION)

    # The model may know a feature from clicks that the layer missed, as after a restart. What is
    # odd about its early clicks is then likely their speed, until the layer has timed as many.
    timed = simd.load(term.early_h) + 1
    trust = timed / simd.at_least(simd.load(term.missed) + 1, timed)
    simd.store(term.d, d)
    simd.store(term.stiffness, stiffness)
    simd.store(term.trusted, d * trust * trust)


# Serving


@inline
def _served(terms: Any, index: int) -> float:
    """Return the correction that is published for a derived term."""
    term = terms[_group(index)]
    place = _place(index)
    return float(np.rint(term.trusted[place] / _STEP) * _STEP)


@inline
def served_shift(
    stats: FeatureStats, features: Features, row: int, linear: Any, terms: Any
) -> float:
    """Return what the published corrections add to a row's logit. `linear` is by entry."""
    known = 0
    for entry in entries_of(features, row):
        prefetch_ahead(stats, features.keys, entry)
        at = find_slot(stats, features.keys[entry])
        if stats.keys[at] == features.keys[entry]:
            _copy_all(stats, at, features.values[entry], linear[entry], terms, known)
            known += 1
    for term in terms[: _groups(known)]:
        _derive_corrections(term)
    shift = 0.0
    for index in unsigned_range(known):
        term = terms[_group(index)]
        place = _place(index)
        shift += _served(terms, index) * term.x[place]
    return shift


@inline
def serve_slots(stats: FeatureStats, slots: Any, linear: Any, terms: Any, out: Floats) -> None:
    """Fill in the published correction of each of these slots, given the model's weight for it."""
    for first in range(0, len(slots), GROUP_SIZE):
        count = min(GROUP_SIZE, len(slots) - first)
        for i in range(count):
            _copy_all(stats, np.uint64(slots[first + i]), 1.0, linear[first + i], terms, i)
        _derive_corrections(terms[0])
        for i in range(count):
            out[first + i] = _served(terms, i)


# Learning


@inline
def read_earliness(
    stats: FeatureStats, features: Features, row: int, terms: Any
) -> tuple[float, float]:
    """Prepare a row's terms for `learn_earliness`.

    Return the sum of e x, and that of x^2 / (mu + early_h).
    """
    entries = entry_count(features, row)
    _clear_values(terms, entries)
    for index, entry in enumerate(entries_of(features, row)):
        at = claim_slot(stats, features, entry, entries)
        _copy_earliness(stats, at, features.values[entry], terms, index)
    earliness = spread = simd.zeros_like(terms[0].x)
    for term in terms[: _groups(entries)]:
        _derive_earliness(term)
        x = simd.load(term.x)
        earliness = earliness + simd.load(term.e) * x
        spread = spread + x * x / simd.load(term.precision)
    return _total(earliness), _total(spread)


@inline
def learn_earliness(
    stats: FeatureStats, terms: Any, entries: int, g: float, u: float, damping: float
) -> None:
    """Take a step in each e, given the slope g and the curvature u in the row's earliness."""
    for term in terms[: _groups(entries)]:
        x = simd.load(term.x)
        e = simd.load(term.e)
        more_h = x * x * (u / damping)
        kept = _TIMED / (_TIMED + more_h)
        early_z = simd.load(term.early_z) + x * (g / damping) + more_h * e
        simd.store(term.early_z, kept * early_z)
        simd.store(term.early_h, kept * (simd.load(term.early_h) + more_h))
        simd.store(term.hypergradient, g * e * x / simd.load(term.precision))
    for index in unsigned_range(entries):
        term = terms[_group(index)]
        place = _place(index)
        slot = stats.slots[term.slot[place]]
        slot.early_z = term.early_z[place]
        slot.early_h = term.early_h[place]
    _tune(stats, terms, entries)


@inline
def read_corrections(
    stats: FeatureStats, features: Features, row: int, linear: Any, terms: Any
) -> RowSums:
    """Prepare a row's terms for `learn_corrections`. `linear` has the model's weights, by entry."""
    entries = entry_count(features, row)
    _clear_values(terms, entries)
    for index, entry in enumerate(entries_of(features, row)):
        prefetch_ahead(stats, features.keys, entry)
        at = claim_slot(stats, features, entry, entries)
        slot = stats.slots[at]
        if slot.h * stats.time[0].kept < _TINY:  # new, or long forgotten
            slot.missed = min(max(slot.missed, linear[entry].n / 4), _MOST_MISSED)
        _copy_all(stats, at, features.values[entry], linear[entry], terms, index)
    shift = trusted = earliness = spread = simd.zeros_like(terms[0].x)
    for term in terms[: _groups(entries)]:
        _derive_corrections(term)
        x = simd.load(term.x)
        shift = shift + simd.load(term.d) * x
        trusted = trusted + simd.load(term.trusted) * x
        earliness = earliness + simd.load(term.e) * x
        spread = spread + x * x / simd.load(term.stiffness)
    return RowSums(_total(shift), _total(trusted), _total(earliness), _total(spread))


@inline
def learn_corrections(
    stats: FeatureStats, terms: Any, entries: int, g: float, u: float, damping: float, tunes: bool
) -> None:
    """Take a step in each z and h, given the slope g and the curvature u in the row's logit."""
    for term in terms[: _groups(entries)]:
        x = simd.load(term.x)
        d = simd.load(term.d)
        more_h = x * x * (u / damping)
        expected = d + simd.load(term.e) + simd.load(term.w)
        simd.store(term.more_z, x * (g / damping) + more_h * expected)
        simd.store(term.more_h, more_h)
        simd.store(term.hypergradient, g * d * x / simd.load(term.stiffness))
    undecayed = 1 / stats.time[0].kept
    for index in unsigned_range(entries):
        term = terms[_group(index)]
        place = _place(index)
        slot = stats.slots[term.slot[place]]
        slot.z += undecayed * term.more_z[place]
        slot.h += undecayed * term.more_h[place]
    if tunes:
        _tune(stats, terms, entries)


@inline
def _tune(stats: FeatureStats, terms: Any, entries: int) -> None:
    """Move each term's prior along its hypergradient, by AdaGrad in the prior's logarithm."""
    for index in unsigned_range(entries):
        term = terms[_group(index)]
        place = _place(index)
        prior = stats.priors[term.prior[place]]
        hypergradient = term.hypergradient[place] * prior.value
        prior.squares += hypergradient * hypergradient
        term.hypergradient[place] = hypergradient
        term.squares[place] = prior.squares
    for term in terms[: _groups(entries)]:
        step = -0.3 * simd.load(term.hypergradient) / simd.sqrt(0.01 + simd.load(term.squares))
        simd.store(term.factor, _small_exp(step))
    for index in unsigned_range(entries):
        term = terms[_group(index)]
        place = _place(index)
        prior = stats.priors[term.prior[place]]
        prior.value = min(max(prior.value * term.factor[place], LEAST_PRIOR), prior.most)


@inline
def _small_exp(x: simd.Vector) -> simd.Vector:
    """Return exp(x) by its series, which is within a millionth where |x| is at most 0.3."""
    return 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))


@inline
def _total(vector: simd.Vector) -> float:
    return float(np.float64(simd.total(vector)))
