"""What the fresh layer knows of each feature: how early its clicks come, and how many.

Exact clicks say that the feature multiplies the share of early clicks by exp(e), where

    e = early_z / (mu + early_h)

Early labels say that e and the linear weight should add up to z / h, with the precision h. Both
decay. The model says w, which counts as much as lambda, and so the correction is

    d = (z - h (w + e)) / (lambda + h)

w and e are read anew each time, so whatever they catch up on is taken off at once. Each field
learns mu and two lambdas. A feature whose squared gradients sum to n has the less of `usual` and
`newcomer` + n / 8: FTRL takes small steps, so its weight is worth much less than n.

The sums are kept in a set-associative cache: a key may have any of the four slots of its set. Decay
touches no slot. All have one factor, which shrinks with time, and by which additions are divided.

A row's entries are first copied into *terms*, so that the formulas work on 16 of them at once.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Features, Floats, Hashes
from stream_ftrl.kernels import inline, prefetch, subroutine
from stream_ftrl.model import simd
from stream_ftrl.model.workspace import entries_of, unsigned_range

MOST_CORRECTION = 2.0
LANES = 16
"""How many entries a record of terms holds."""

_STEP = 1 / 128  # served corrections move in steps, so that deltas stay small
_SETS = 2**17
_WAYS = 4
_FIELDS = 1021
_LOOKAHEAD = 32  # entries
_CACHE_LINE = 64
_LEAST_KEPT = 1e-200  # of the common factor. Below it, the slots themselves are scaled.
_TINY = 1e-30

# A field's priors, with the values that they start from and their bounds.
_USUAL, _NEWCOMER, _EARLINESS = range(3)
_FIRST_NEWCOMER = 2.0
_FIRST_MU = 20.0
_LEAST_PRIOR = 0.3
_MOST_PRIORS = (100_000.0, 1000.0, 100_000.0)

_UNEVEN_MU = 10.0
_WELL_KNOWN = 500.0  # an n, which is about as many clicks
_TIMED = 1000  # early clicks of a feature that are remembered
_MOST_MISSED = 100  # and that are enough to trust its earliness

_SLOT = np.dtype(
    [
        ("z", "f8"),  # this and h are to be multiplied by `kept`
        ("h", "f8"),
        ("early_z", "f4"),
        ("early_h", "f4"),
        ("missed", "f4"),  # clicks that the model has learnt, and the layer has not timed
        ("priors", "u4"),  # the index of its field's first
    ],
    align=True,
)
_PRIOR = np.dtype([("value", "f8"), ("squares", "f8"), ("most", "f8")])
_TIME = np.dtype(
    [
        ("watermark", "i8"),  # of the last early label
        ("tau", "f8"),  # the time in which z and h decay
        ("kept", "f8"),  # the factor that all slots have
    ]
)
_TERM_NUMBERS = (
    *("x", "w", "n", "z", "h", "early_z", "early_h", "missed", "mu", "lambda_"),  # as copied
    *("e", "precision", "d", "stiffness", "trusted"),  # as derived
    *("more_z", "more_h", "hypergradient", "squares", "factor"),  # of a step
)
_TERMS = np.dtype(
    [
        *((name, "f4", (LANES,)) for name in _TERM_NUMBERS),
        ("slot", "u4", (LANES,)),
        ("prior", "u4", (LANES,)),  # the index of the one that is to be tuned
    ]
)


class FeatureStats(NamedTuple):
    """The layer's arrays of features and fields."""

    keys: Hashes
    """Of each slot."""
    fields: NDArray[np.uint32]
    """Of each slot."""
    slots: Any
    priors: Any
    """Three for each field, which it finds by its hash."""
    time: Any
    """One record of _TIME."""

    @classmethod
    def blank(cls, tau: float) -> Self:
        priors = np.zeros(3 * _FIELDS, _PRIOR)
        priors["most"] = _MOST_PRIORS * _FIELDS
        keys = _aligned_zeros(_SETS * _WAYS, np.dtype(np.uint64))
        keys[:_WAYS] = 1  # an unused slot has a key of another set, which nothing looks for there
        slots = _aligned_zeros(_SETS * _WAYS, _SLOT)
        fields = np.zeros(_SETS * _WAYS, np.uint32)
        return cls(keys, fields, slots, priors, np.array([(0, tau, 1)], _TIME))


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


def _aligned_zeros(size: int, kind: np.dtype[Any]) -> Any:
    """Return zeros that begin with a cache line, so that a set takes as few as it can."""
    memory = np.zeros(size * kind.itemsize + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size * kind.itemsize].view(kind)


def blank_terms(entries: int) -> Any:
    """Return the buffer for a row of this many entries. Its numbers are safe to divide by."""
    records = 1 + entries // LANES
    return np.ones(records * _TERMS.itemsize // 4, np.float32).view(_TERMS)


def precisions(stats: FeatureStats, field: int) -> tuple[Hashes, Floats]:
    """Return the field's keys, and the precision that early labels give each one's linear weight.

    They give w + e, so what is unsure of e counts too.
    """
    own = stats.fields == field
    slots = stats.slots[own]
    h = slots["h"] * stats.time["kept"][0]
    of_earliness = stats.priors["value"][3 * (field % _FIELDS) + _EARLINESS] + slots["early_h"]
    return stats.keys[own], h * of_earliness / np.maximum(h + of_earliness, _LEAST_PRIOR)


# The table


@inline
def decay(stats: FeatureStats, kept: float) -> None:
    """Scale every z and h down to the share `kept`."""
    time = stats.time[0]
    time.kept *= kept
    if time.kept < _LEAST_KEPT:
        _scale_slots(stats.slots, time.kept)
        time.kept = 1.0


@subroutine
def _scale_slots(slots: Any, kept: float) -> None:
    for slot in slots:
        slot.z *= kept
        slot.h *= kept


@inline
def _first_way(key: np.uint64) -> np.uint64:
    return key % np.uint64(_SETS) * np.uint64(_WAYS)


@inline
def _prefetch_set(stats: FeatureStats, key: np.uint64) -> None:
    first = _first_way(key)
    prefetch(stats.keys, first)
    prefetch(stats.slots, first)
    prefetch(stats.slots, first + np.uint64(_WAYS // 2))


@inline
def _prefetch_ahead(stats: FeatureStats, keys: Hashes, entry: int) -> None:
    """Start loading the set of an entry that comes later."""
    ahead = min(np.uint64(entry) + np.uint64(_LOOKAHEAD), np.uint64(len(keys) - 1))
    _prefetch_set(stats, keys[ahead])


@inline
def prefetch_row(stats: FeatureStats, features: Features, row: int) -> None:
    """Start loading what `read_earliness` needs. The rows that it is given lie far apart."""
    prefetch(features.values, features.starts[row])
    prefetch(features.values, features.starts[row + 1])
    for entry in entries_of(features, row):
        _prefetch_set(stats, features.keys[entry])


@inline
def _find(stats: FeatureStats, key: np.uint64) -> np.uint64:
    """Return the key's slot, or else the first of its set. No branch depends on which it is."""
    first = _first_way(key)
    at = first
    for way in range(1, _WAYS):
        at += np.uint64(way * (stats.keys[first + np.uint64(way)] == key))
    return at


@inline
def _claim(stats: FeatureStats, features: Features, entry: int, entries: int) -> np.uint64:
    """Return the slot of an entry, in a row of so many. A new key takes one over."""
    key = features.keys[entry]
    at = _find(stats, key)
    if stats.keys[at] != key:
        at = _take_over(stats, key, features.fields[entry], entries)
    return at


@inline
def _take_over(stats: FeatureStats, key: np.uint64, field: int, entries: int) -> np.uint64:
    """Give a new key the slot of its set that knows least, and a new field its priors."""
    first = _first_way(key)
    weakest = first
    for way in range(1, _WAYS):
        at = first + np.uint64(way)
        weakest = at if stats.slots[at].h < stats.slots[weakest].h else weakest
    stats.keys[weakest] = key
    stats.fields[weakest] = field
    slot = stats.slots[weakest]
    slot.z = slot.h = slot.early_z = slot.early_h = slot.missed = 0.0
    priors = 3 * (field % _FIELDS)
    slot.priors = priors
    if not stats.priors[priors + _USUAL].value:
        stats.priors[priors + _USUAL].value = 2 * entries
        stats.priors[priors + _NEWCOMER].value = _FIRST_NEWCOMER
        stats.priors[priors + _EARLINESS].value = _FIRST_MU
    return weakest


@inline
def miss_click(stats: FeatureStats, features: Features, row: int) -> None:
    """Count an early click that the layer could not learn, since there was no model yet.

    A feature that is older than the model is no newcomer, though the model takes it for one.
    """
    entries = entry_count(features, row)
    for entry in entries_of(features, row):
        stats.slots[_claim(stats, features, entry, entries)].missed += 1


# From a row to its terms


@inline
def entry_count(features: Features, row: int) -> int:
    return int(features.starts[row + 1] - features.starts[row])


@inline
def _record(index: int) -> np.uint64:
    """Return which record of terms holds a row's entry of this index."""
    return np.uint64(index) // np.uint64(LANES)


@inline
def _lane(index: int) -> np.uint64:
    """Return the entry's place in that record."""
    return np.uint64(index) % np.uint64(LANES)


@inline
def _records(entries: int) -> int:
    """Return how many records hold this many entries."""
    return (entries + LANES - 1) // LANES


@inline
def _copy_earliness(stats: FeatureStats, at: np.uint64, x: float, terms: Any, index: int) -> None:
    """Copy what e follows from. The prior to be tuned is mu."""
    term = terms[_record(index)]
    lane = _lane(index)
    slot = stats.slots[at]
    mu = np.uint64(slot.priors + _EARLINESS)
    term.x[lane] = x
    term.slot[lane] = at
    term.early_z[lane] = slot.early_z
    term.early_h[lane] = slot.early_h
    term.mu[lane] = stats.priors[mu].value
    term.prior[lane] = mu


@inline
def _copy_all(
    stats: FeatureStats, at: np.uint64, x: float, weight: Any, terms: Any, index: int
) -> None:
    """Copy what d follows from, given the model's `weight`. The prior to be tuned is a lambda."""
    _copy_earliness(stats, at, x, terms, index)
    term = terms[_record(index)]
    lane = _lane(index)
    slot = stats.slots[at]
    priors = np.int64(slot.priors)
    usual = stats.priors[np.uint64(priors + _USUAL)].value
    newcomer = stats.priors[np.uint64(priors + _NEWCOMER)].value + weight.n / 8
    term.lambda_[lane] = min(usual, newcomer)
    term.prior[lane] = priors + (_NEWCOMER if newcomer < usual else _USUAL)
    term.w[lane] = weight.w
    term.n[lane] = weight.n
    term.z[lane] = slot.z * stats.time[0].kept
    term.h[lane] = slot.h * stats.time[0].kept
    term.missed[lane] = slot.missed


@inline
def _clear_values(terms: Any, entries: int) -> None:
    """Zero the values of a row's last record, so that the lanes past its end add nothing."""
    last = terms[entries // LANES]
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
    term = terms[_record(index)]
    lane = _lane(index)
    return float(np.rint(term.trusted[lane] / _STEP) * _STEP)


@inline
def served_shift(
    stats: FeatureStats, features: Features, row: int, linear: Any, terms: Any
) -> float:
    """Return what the published corrections add to a row's logit. `linear` is by entry."""
    known = 0
    for entry in entries_of(features, row):
        _prefetch_ahead(stats, features.keys, entry)
        at = _find(stats, features.keys[entry])
        if stats.keys[at] == features.keys[entry]:
            _copy_all(stats, at, features.values[entry], linear[entry], terms, known)
            known += 1
    for term in terms[: _records(known)]:
        _derive_corrections(term)
    shift = 0.0
    for index in unsigned_range(known):
        term = terms[_record(index)]
        lane = _lane(index)
        shift += _served(terms, index) * term.x[lane]
    return shift


@inline
def serve_slots(stats: FeatureStats, slots: Any, linear: Any, terms: Any, out: Floats) -> None:
    """Fill in the published correction of each of these slots, given the model's weight for it."""
    for first in range(0, len(slots), LANES):
        count = min(LANES, len(slots) - first)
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
        at = _claim(stats, features, entry, entries)
        _copy_earliness(stats, at, features.values[entry], terms, index)
    earliness = spread = simd.zeros_like(terms[0].x)
    for term in terms[: _records(entries)]:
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
    for term in terms[: _records(entries)]:
        x = simd.load(term.x)
        e = simd.load(term.e)
        more_h = x * x * (u / damping)
        kept = _TIMED / (_TIMED + more_h)
        early_z = simd.load(term.early_z) + x * (g / damping) + more_h * e
        simd.store(term.early_z, kept * early_z)
        simd.store(term.early_h, kept * (simd.load(term.early_h) + more_h))
        simd.store(term.hypergradient, g * e * x / simd.load(term.precision))
    for index in unsigned_range(entries):
        term = terms[_record(index)]
        lane = _lane(index)
        slot = stats.slots[term.slot[lane]]
        slot.early_z = term.early_z[lane]
        slot.early_h = term.early_h[lane]
    _tune(stats, terms, entries)


@inline
def read_corrections(
    stats: FeatureStats, features: Features, row: int, linear: Any, terms: Any
) -> RowSums:
    """Prepare a row's terms for `learn_corrections`. `linear` has the model's weights, by entry."""
    entries = entry_count(features, row)
    _clear_values(terms, entries)
    for index, entry in enumerate(entries_of(features, row)):
        _prefetch_ahead(stats, features.keys, entry)
        at = _claim(stats, features, entry, entries)
        slot = stats.slots[at]
        if slot.h * stats.time[0].kept < _TINY:  # new, or long forgotten
            slot.missed = min(max(slot.missed, linear[entry].n / 4), _MOST_MISSED)
        _copy_all(stats, at, features.values[entry], linear[entry], terms, index)
    shift = trusted = earliness = spread = simd.zeros_like(terms[0].x)
    for term in terms[: _records(entries)]:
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
    for term in terms[: _records(entries)]:
        x = simd.load(term.x)
        d = simd.load(term.d)
        more_h = x * x * (u / damping)
        expected = d + simd.load(term.e) + simd.load(term.w)
        simd.store(term.more_z, x * (g / damping) + more_h * expected)
        simd.store(term.more_h, more_h)
        simd.store(term.hypergradient, g * d * x / simd.load(term.stiffness))
    undecayed = 1 / stats.time[0].kept
    for index in unsigned_range(entries):
        term = terms[_record(index)]
        lane = _lane(index)
        slot = stats.slots[term.slot[lane]]
        slot.z += undecayed * term.more_z[lane]
        slot.h += undecayed * term.more_h[lane]
    if tunes:
        _tune(stats, terms, entries)


@inline
def _tune(stats: FeatureStats, terms: Any, entries: int) -> None:
    """Move each term's prior along its hypergradient, by AdaGrad in the prior's logarithm."""
    for index in unsigned_range(entries):
        term = terms[_record(index)]
        lane = _lane(index)
        prior = stats.priors[term.prior[lane]]
        hypergradient = term.hypergradient[lane] * prior.value
        prior.squares += hypergradient * hypergradient
        term.hypergradient[lane] = hypergradient
        term.squares[lane] = prior.squares
    for term in terms[: _records(entries)]:
        step = -0.3 * simd.load(term.hypergradient) / simd.sqrt(0.01 + simd.load(term.squares))
        simd.store(term.factor, _small_exp(step))
    for index in unsigned_range(entries):
        term = terms[_record(index)]
        lane = _lane(index)
        prior = stats.priors[term.prior[lane]]
        prior.value = min(max(prior.value * term.factor[lane], _LEAST_PRIOR), prior.most)


@inline
def _small_exp(x: simd.Vector) -> simd.Vector:
    """Return exp(x) by its series, which is within a millionth where |x| is at most 0.3."""
    return 1 + x * (1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120)))))


@inline
def _total(vector: simd.Vector) -> float:
    return float(np.float64(simd.total(vector)))
