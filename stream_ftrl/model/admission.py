"""Which new features enter the model (McMahan et al. 2013, section 4.1).

Most features are seen once or twice and never again. `bloom` counts sightings in a counting Bloom
filter and admits a feature at its `min_count`-th. `poisson` admits it at any sighting with a fixed
probability, drawn from its key and the example's number.

The filter ages: when its counters have been raised `size / 4` times, all are halved. They then sum
to less than `size / 2` for ever, so the filter never fills up.
"""

from typing import NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Bytes, Ints
from stream_ftrl.config.model import AdmissionSettings
from stream_ftrl.kernels import inline, mix64, unit_interval


class Admission(NamedTuple):
    """The admission settings as kernels see them, with the filter's state."""

    probability: float
    """That a sighting admits a feature, if there is no filter. 1 admits all."""
    min_count: int
    counters: Bytes
    """The Bloom filter; empty for the other kinds."""
    raised: Ints
    """One number: how often a counter has been raised since the last halving."""

    @classmethod
    def of(cls, settings: AdmissionSettings) -> Self:
        return cls(
            probability=settings.probability if settings.kind == "poisson" else 1.0,
            min_count=settings.min_count,
            counters=np.zeros(settings.filter_bytes, np.uint8),
            raised=np.zeros(1, np.int64),
        )


@inline
def draw(key: np.uint64, example: int) -> float:
    """Return a uniform draw from [0, 1) that belongs to one sighting of one feature."""
    return unit_interval(mix64(key ^ mix64(np.uint64(example + 1))))


@inline
def admits(admission: Admission, key: np.uint64, example: int) -> bool:
    """Note a sighting of a feature that the model lacks, and return whether it enters now."""
    counters = admission.counters
    if len(counters) == 0:
        return draw(key, example) < admission.probability

    first, second, third = _cells(key, len(counters))
    seen = min(counters[first], counters[second], counters[third])
    if seen + 1 >= admission.min_count:
        return True
    for cell in (first, second, third):
        if counters[cell] == seen:  # raising only the lowest keeps overcounts rare
            counters[cell] += 1
            admission.raised[0] += 1
    if 4 * admission.raised[0] >= len(counters):
        admission.raised[0] = 0
        for cell in range(len(counters)):
            counters[cell] >>= 1
    return False


@inline
def _cells(key: np.uint64, size: int) -> tuple[int, int, int]:
    """Return the key's three counters. They lie in one run of 64, and so cost one cache miss."""
    bits = int(np.int64(mix64(key) >> np.uint64(1)))
    run = 64 * ((bits >> 31) * (size // 64) >> 32)
    return run + (bits & 63), run + (bits >> 6 & 63), run + (bits >> 12 & 63)
