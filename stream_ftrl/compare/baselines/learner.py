"""Logistic regression by each of the baseline optimisers, on the rows of the model's own table.

A penalty is due on every weight at every step. It is applied when the weight is next read.
"""

import math
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from stream_ftrl.batches import Bools, Features, Floats, Ints
from stream_ftrl.compare.baselines import descent, proximal, truncation
from stream_ftrl.config.base import Section
from stream_ftrl.config.model import LinearSettings
from stream_ftrl.config.weights import Encoding
from stream_ftrl.kernels import inline, kernel, mix64
from stream_ftrl.model.index import ABSENT
from stream_ftrl.model.logit import sigmoid
from stream_ftrl.weights import fixed_point

Kind = Literal[
    "sgd", "adaptive-sgd", "count-threshold", "truncation", "truncated-gradient", "fobos", "rda"
]
_SGD, _ADAPTIVE, _COUNT_THRESHOLD, _TRUNCATION, _TRUNCATED_GRADIENT, _FOBOS, _RDA = range(7)
_CELL = np.dtype([("squares", "f8"), ("gradients", "f8"), ("penalised", "i8"), ("seen", "i8")])
_BIAS = 0  # a feature's cell is its row plus one


class BaselineSettings(Section):
    kind: Kind = "adaptive-sgd"
    alpha: float = Field(default=LinearSettings().alpha, gt=0)
    beta: float = Field(default=LinearSettings().beta, gt=0)
    l1: float = Field(default=0.0, ge=0)
    """Lambda: the penalty for each example."""
    period: int = Field(default=10, ge=1)
    """K: examples between truncations."""
    theta: float = Field(default=1e9, ge=0)
    min_count: int = Field(default=0, ge=0)
    encoding: Encoding = "float32"
    """How coefficients are stored. RDA stores none."""


class _Optimiser(NamedTuple):
    kind: int
    alpha: float
    beta: float
    l1: float
    period: int
    theta: float
    min_count: int
    coded: bool


class _Coefficients(NamedTuple):
    cells: Any
    floats: Floats
    codes: NDArray[np.int16]
    """Only one of these two holds the coefficients. The other is empty."""
    totals: Ints
    """Steps taken, and coefficients clipped."""


class Baseline:
    def __init__(self, settings: BaselineSettings) -> None:
        kind, coded = get_args(Kind).index(settings.kind), settings.encoding == "q2.13"
        numbers = settings.model_dump(exclude={"kind", "encoding"})
        self._optimiser = _Optimiser(kind=kind, coded=coded, **numbers)
        empty = np.zeros(0, _CELL), np.zeros(0, np.float32), np.zeros(0, np.int16)
        self._memory = _Coefficients(*empty, np.zeros(2, np.int64))
        self._size = 1

    @property
    def clipped(self) -> int:
        return int(self._memory.totals[1])

    def learn(self, rows: Ints, features: Features, labels: Bools, weights: Floats) -> Floats:
        """`rows` is from `Table.locate`. An example of weight 0 is only predicted."""
        self._size = max(self._size, int(rows.max(initial=ABSENT)) + 2)
        if (short := self._size - len(self._memory.cells)) > 0:
            grown: dict[str, Any] = {
                name: np.append(
                    old := getattr(self._memory, name), np.zeros(short + len(old), old.dtype)
                )
                for name in ("cells", "codes" if self._optimiser.coded else "floats")
            }
            self._memory = self._memory._replace(**grown)
        predictions = np.empty(features.size, np.float32)
        _learn(self._optimiser, self._memory, rows + 1, features, labels, weights, predictions)
        return predictions

    def weights(self) -> NDArray[np.float64]:
        """One for each row, without the bias."""
        weights = np.empty(min(self._size, len(self._memory.cells)))
        _read_all(self._optimiser, self._memory, weights)
        return weights[1:]


@kernel
def _learn(
    optimiser: _Optimiser,
    memory: _Coefficients,
    cells: Ints,
    features: Features,
    labels: Bools,
    weights: Floats,
    predictions: Floats,
) -> None:
    for example in range(len(labels)):
        logit = _weight(optimiser, memory, _BIAS)
        for entry in range(features.starts[example], features.starts[example + 1]):
            if cells[entry] != _BIAS:  # which is what ABSENT has become
                logit += _weight(optimiser, memory, cells[entry]) * features.values[entry]
        predictions[example] = prediction = sigmoid(logit)
        if weights[example] > 0:
            error = weights[example] * (prediction - labels[example])
            _descend(optimiser, memory, _BIAS, error)
            for entry in range(features.starts[example], features.starts[example + 1]):
                if cells[entry] != _BIAS:
                    _descend(optimiser, memory, cells[entry], error * features.values[entry])
            memory.totals[0] += 1


@kernel
def _read_all(optimiser: _Optimiser, memory: _Coefficients, weights: NDArray[np.float64]) -> None:
    for at in range(len(weights)):
        weights[at] = _weight(optimiser, memory, at)


@inline
def _weight(optimiser: _Optimiser, memory: _Coefficients, at: int) -> float:
    """The weight after all the steps taken, with the penalties that it has missed."""
    kind, cell, steps = optimiser.kind, memory.cells[at], memory.totals[0]
    stored = float(memory.codes[at] * fixed_point.STEP if optimiser.coded else memory.floats[at])
    if at == _BIAS or kind < _TRUNCATION:
        return stored
    rate = descent.coordinate_rate(optimiser.alpha, optimiser.beta, cell.squares)
    if kind == _RDA:
        return proximal.rda(cell.gradients, steps, rate, optimiser.l1)
    if kind == _FOBOS:
        return proximal.fobos(stored, steps - cell.penalised, rate, optimiser.l1)
    missed = truncation.truncations(cell.penalised + 1, steps + 1, optimiser.period)
    if kind == _TRUNCATION:
        return truncation.simple_truncation(stored, missed, optimiser.theta)
    gravity = optimiser.period * rate * optimiser.l1
    return truncation.truncated_gradient(stored, missed, gravity, optimiser.theta)


@inline
def _descend(optimiser: _Optimiser, memory: _Coefficients, at: int, gradient: float) -> None:
    cell, steps, weight = memory.cells[at], memory.totals[0], _weight(optimiser, memory, at)
    cell.seen += 1
    if optimiser.kind == _COUNT_THRESHOLD and at != _BIAS and cell.seen <= optimiser.min_count:
        return
    cell.squares += gradient * gradient
    cell.gradients += gradient
    cell.penalised = steps
    if optimiser.kind == _SGD:
        weight -= gradient * descent.global_rate(optimiser.alpha, optimiser.beta, steps + 1)
    else:
        weight -= gradient * descent.coordinate_rate(optimiser.alpha, optimiser.beta, cell.squares)
    if optimiser.coded:
        memory.codes[at] = fixed_point.encode_one(weight, mix64(np.uint64(steps)) + np.uint64(at))
        memory.totals[1] += fixed_point.is_clipped(weight)
    elif math.isfinite(np.float32(weight)):
        memory.floats[at] = weight
