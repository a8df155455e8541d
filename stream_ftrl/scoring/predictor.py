"""Predictions from published weights, for the scorer and for the gate.

    logit = bias + sum_i w_i x_i + (1/m) sum_{i<j} <v_i, v_j> x_i x_j

The pairs are those of the m entries that interact, whether or not the model knows them. Their sum
is taken in O(k n) as ((sum_i v_i x_i)^2 - sum_i (v_i x_i)^2) / 2 (Rendle 2010, Lemma 3.1).
"""

import math

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Features, Floats, Hashes, Ints
from stream_ftrl.kernels import inline, kernel, prefetch
from stream_ftrl.weights.rows import SortedWeights

# An open-addressed index. One 16-byte slot has a feature's linear weight and finds its factors.
_SLOT = np.dtype([("key", np.uint64), ("linear", np.float32), ("row", np.int32)])
_EMPTY, _LINEAR_ONLY = 0, -1  # any other `row` counts from 1
MAX_LOGIT = 16.0
_BLOCK = 8  # examples whose memory is fetched together


class Predictor:
    """Immutable, so any number of threads may share it."""

    def __init__(self, weights: SortedWeights) -> None:
        linear, factors = weights.linear.read_only(), weights.factors.read_only()
        self._bias, self._factors = weights.bias, factors.values
        most = max(len(linear.keys) + len(weights.corrections.keys), len(factors.keys))
        self._slots = np.zeros(
            weights.size - len(weights.evidence.keys) + most + 1, _SLOT
        )  # at most two thirds full
        _add_linear(self._slots, *linear)
        _add_linear(self._slots, *weights.corrections.read_only())
        _add_factors(self._slots, factors.keys)

    def predict(self, features: Features, shared: bool = False) -> NDArray[np.float64]:
        """If `shared`, the first row is part of all the others, and is summed only once."""
        found, out = np.empty(len(features.keys), np.int64), np.empty(features.size)
        sums = np.zeros((4, self._factors.shape[1]))
        _predict(self._bias, self._slots, self._factors, *features[:4], shared, found, sums, out)
        return out


@inline
def _home(key: np.uint64, slots: int) -> int:
    """Keys are hashes already. Homes ascend with them, so sorted keys fill the index in order."""
    return int(((key >> np.uint64(32)) * np.uint64(slots)) >> np.uint64(32))


@inline
def _find(slots: NDArray[np.void], key: np.uint64) -> int:
    """The key's slot, or the empty one where it belongs."""
    at = np.int64(_home(key, len(slots)))
    while slots[at]["key"] != key and slots[at]["row"] != _EMPTY:
        at = at + 1 if at + 1 < len(slots) else np.int64(0)
    return int(at)


@kernel
def _add_linear(slots: NDArray[np.void], keys: Hashes, values: Floats) -> None:
    for row, key in enumerate(keys):
        slot = slots[_find(slots, key)]
        slot["key"], slot["row"] = key, _LINEAR_ONLY
        slot["linear"] += values[row, 0]


@kernel
def _add_factors(slots: NDArray[np.void], keys: Hashes) -> None:
    for row, key in enumerate(keys):
        slot = slots[_find(slots, key)]
        slot["key"], slot["row"] = key, row + 1


@kernel
def _predict(
    bias: float,
    slots: NDArray[np.void],
    factors: Floats,
    starts: Ints,
    keys: Hashes,
    values: Floats,
    interacts: Bools,
    shared: bool,
    found: Ints,
    all_sums: NDArray[np.float64],
    predictions: NDArray[np.float64],
) -> None:
    size, width, base_active = len(predictions), factors.shape[1], 0
    sums, squares, base_sums, base_squares = all_sums[0], all_sums[1], all_sums[2], all_sums[3]
    for first in range(0, size, _BLOCK):
        last = min(first + _BLOCK, size)
        for entry in range(starts[first], starts[last]):
            prefetch(slots, _home(keys[entry], len(slots)))
        for entry in range(starts[first], starts[last]):
            found[entry] = _find(slots, keys[entry])
            prefetch(factors, (slots[found[entry]]["row"] - 1) * width)
        for example in range(first, last):
            logit, active = bias, base_active
            for k in range(width):
                sums[k], squares[k] = base_sums[k], base_squares[k]
            for entry in range(starts[example], starts[example + 1]):
                slot, value = slots[found[entry]], np.float64(values[entry])
                logit += slot["linear"] * value
                active += interacts[entry]
                if interacts[entry] and slot["row"] > 0:
                    row = np.uint64(slot["row"] - 1)
                    for k in range(width):
                        term = factors[row, k] * value
                        sums[k] += term
                        squares[k] += term * term
            if shared and example == 0:
                bias, base_active = logit, active
                for k in range(width):
                    base_sums[k], base_squares[k] = sums[k], squares[k]
            pairs = 0.0
            for k in range(width):
                pairs += sums[k] * sums[k] - squares[k]
            logit += pairs / (2 * max(active, 1))
            predictions[example] = 1 / (1 + math.exp(-min(max(logit, -MAX_LOGIT), MAX_LOGIT)))
