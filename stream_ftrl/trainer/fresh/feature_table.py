"""The table in which the fresh layer keeps the sums and the priors of `feature_stats`.

The sums are kept in a set-associative cache: a key may have any of the four slots of its set. Decay
touches no slot. All have one factor, which shrinks with time, and by which additions are divided.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Features, Floats, Hashes
from stream_ftrl.kernels import inline, prefetch, subroutine
from stream_ftrl.model.workspace import entries_of

_SETS = 2**17
_WAYS = 4
_FIELDS = 1021
_LOOKAHEAD = 32  # entries
_CACHE_LINE = 64
_LEAST_KEPT = 1e-200  # of the common factor. Below it, the slots themselves are scaled.

# A field's priors, with the values that they start from and their bounds.
USUAL, NEWCOMER, EARLINESS = range(3)
_FIRST_NEWCOMER = 2.0
_FIRST_MU = 20.0
LEAST_PRIOR = 0.3
_MOST_PRIORS = (100_000.0, 1000.0, 100_000.0)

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


def _aligned_zeros(size: int, kind: np.dtype[Any]) -> Any:
    """Return zeros that begin with a cache line, so that a set takes as few as it can."""
    memory = np.zeros(size * kind.itemsize + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size * kind.itemsize].view(kind)


def precisions(stats: FeatureStats, field: int) -> tuple[Hashes, Floats]:
    """Return the field's keys, and the precision that early labels give each one's linear weight.

    They give w + e, so what is unsure of e counts too.
    """
    own = stats.fields == field
    slots = stats.slots[own]
    h = slots["h"] * stats.time["kept"][0]
    of_earliness = stats.priors["value"][3 * (field % _FIELDS) + EARLINESS] + slots["early_h"]
    return stats.keys[own], h * of_earliness / np.maximum(h + of_earliness, LEAST_PRIOR)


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
def prefetch_ahead(stats: FeatureStats, keys: Hashes, entry: int) -> None:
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
def find_slot(stats: FeatureStats, key: np.uint64) -> np.uint64:
    """Return the key's slot, or else the first of its set. No branch depends on which it is."""
    first = _first_way(key)
    at = first
    for way in range(1, _WAYS):
        at += np.uint64(way * (stats.keys[first + np.uint64(way)] == key))
    return at


@inline
def claim_slot(stats: FeatureStats, features: Features, entry: int, entries: int) -> np.uint64:
    """Return the slot of an entry, in a row of so many. A new key takes one over."""
    key = features.keys[entry]
    at = find_slot(stats, key)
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
    if not stats.priors[priors + USUAL].value:
        stats.priors[priors + USUAL].value = 2 * entries
        stats.priors[priors + NEWCOMER].value = _FIRST_NEWCOMER
        stats.priors[priors + EARLINESS].value = _FIRST_MU
    return weakest


@inline
def miss_click(stats: FeatureStats, features: Features, row: int) -> None:
    """Count an early click that the layer could not learn, since there was no model yet.

    A feature that is older than the model is no newcomer, though the model takes it for one.
    """
    entries = entry_count(features, row)
    for entry in entries_of(features, row):
        stats.slots[claim_slot(stats, features, entry, entries)].missed += 1


@inline
def entry_count(features: Features, row: int) -> int:
    return int(features.starts[row + 1] - features.starts[row])
