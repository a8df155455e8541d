"""Predictions from published weights, for the scorer and for the gate.

    logit = bias + sum_i w_i x_i + (1/m) sum_{i<j} <v_i, v_j> x_i x_j

The pairs are those of the entries that interact. m counts them, known to the model or not, but for
any history. Their sum is taken in O(k n) as ((sum_i v_i x_i)^2 - sum_i (v_i x_i)^2) / 2
(Rendle 2010, Lemma 3.1).
"""

import math

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Features, Hashes
from stream_ftrl.events.history import history_size
from stream_ftrl.kernels import inline, kernel, prefetch, subroutine
from stream_ftrl.snapshots.weights.rows import ABSENT, Indexed, Layers, find, home
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights

MAX_LOGIT = 16.0
_NONE = np.zeros(0, np.bool_)
_BLOCK = 8  # examples whose memory is fetched together
_LINEAR_TOP, _LINEAR, _CORRECTION, _FACTORS_TOP, _FACTORS = range(5)


class Predictor:
    """Immutable, so any number of threads may share it."""

    def __init__(self, weights: SortedWeights) -> None:
        linear, factors = Layers.of(weights.linear), Layers.of(weights.factors)
        tables = linear.top, linear.base, Indexed.of(weights.corrections), factors.top, factors.base
        self._bias, self._tables, self._width = weights.bias, tables, factors.width

    def predict(self, features: Features, shared: Bools = _NONE) -> NDArray[np.float64]:
        """Predict each row. A `shared` one is part of those after it, and is summed only once."""
        found, out = (
            np.empty((len(self._tables), len(features.keys)), np.int32),
            np.empty(features.size),
        )
        _predict(self._bias, self._tables, features, shared, found, np.zeros((4, self._width)), out)
        return out


@subroutine
def _look_up(table: Indexed, keys: Hashes, start: int, stop: int, found: NDArray[np.int32]) -> None:
    """Each pass asks for the memory that the next one reads."""
    entries, homes = range(np.uint64(start), np.uint64(stop)), len(table.starts)
    if not len(table.keys):
        for entry in entries:
            found[entry] = ABSENT
        return
    for entry in entries:
        prefetch(table.starts, home(keys[entry], homes))
    for entry in entries:
        prefetch(table.keys, table.starts[home(keys[entry], homes)])
    for entry in entries:
        found[entry] = row = find(table, keys[entry])
        prefetch(table.values, row * table.values.shape[1])


@inline
def _value(table: Indexed, row: int) -> np.float32:
    return np.float32(0 if row == ABSENT else table.values[np.uint64(row), 0])


@inline
def _add_vector(
    table: Indexed, row: int, x: float, sums: NDArray[np.float64], squares: NDArray[np.float64]
) -> None:
    for k in range(len(sums)):
        term = table.values[np.uint64(row), k] * x
        sums[k] += term
        squares[k] += term * term


@kernel
def _predict(
    bias: float,
    tables: tuple[Indexed, ...],
    features: Features,
    shared: Bools,
    found: NDArray[np.int32],
    all_sums: NDArray[np.float64],
    predictions: NDArray[np.float64],
) -> None:
    starts, keys, values, interacts, _ = features
    size, width, base_active = len(predictions), all_sums.shape[1], 0
    sums, squares, base_sums, base_squares = all_sums[0], all_sums[1], all_sums[2], all_sums[3]
    base_logit = bias
    for first in range(0, size, _BLOCK):
        last = min(first + _BLOCK, size)
        for number in range(len(tables)):
            _look_up(tables[number], keys, starts[first], starts[last], found[number])
        for example in range(first, last):
            is_shared = len(shared) > 0 and shared[example]
            if is_shared:
                base_logit = bias
                base_active = 0
                all_sums[2:] = 0
            logit = base_logit
            active = base_active - history_size(features, example)
            for k in range(width):
                sums[k], squares[k] = base_sums[k], base_squares[k]
            for entry in range(np.uint64(starts[example]), np.uint64(starts[example + 1])):
                rows, x = found[:, entry], np.float64(values[entry])
                if rows[_LINEAR_TOP] != ABSENT:
                    w = _value(tables[_LINEAR_TOP], rows[_LINEAR_TOP])
                else:
                    w = _value(tables[_LINEAR], rows[_LINEAR])
                logit += (w + _value(tables[_CORRECTION], rows[_CORRECTION])) * x
                active += interacts[entry]
                if interacts[entry] and rows[_FACTORS_TOP] != ABSENT:
                    _add_vector(tables[_FACTORS_TOP], rows[_FACTORS_TOP], x, sums, squares)
                elif interacts[entry] and rows[_FACTORS] != ABSENT:
                    _add_vector(tables[_FACTORS], rows[_FACTORS], x, sums, squares)
            if is_shared:
                base_logit, base_active = logit, active
                for k in range(width):
                    base_sums[k], base_squares[k] = sums[k], squares[k]
            pairs = 0.0
            for k in range(width):
                pairs += sums[k] * sums[k] - squares[k]
            logit += pairs / (2 * max(active, 1))
            predictions[example] = 1 / (1 + math.exp(-min(max(logit, -MAX_LOGIT), MAX_LOGIT)))
