"""Logistic regression by each of the baseline optimisers, with the model's kind of table.

A penalty is due on every weight at every step. It is applied when the weight is next read.
"""

import math
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from stream_ftrl.batches import Features, Floats, Ints, LabelledRows
from stream_ftrl.config.base import Section
from stream_ftrl.config.model import LinearSettings, ModelSettings
from stream_ftrl.config.settings import Encoding
from stream_ftrl.kernels import inline, kernel, mix64
from stream_ftrl.model.logit import sigmoid
from stream_ftrl.model.table import ABSENT, Table
from stream_ftrl.model.workspace import PredictionRequests, Predictions
from stream_ftrl.snapshots.weights import sorted_weights

# MERGED: Online gradient descent: w <- w - rate * g, with one rate for all or one for each coordinate.
#
# Count-thresholded descent (OGD-Count in McMahan et al. 2013) holds a weight at zero until its
# feature has been seen more than k times, and then descends as usual.


@inline
def global_rate(alpha: float, beta: float, step: int) -> float:
    """alpha / (beta + sqrt(t)) at the t-th example (Zinkevich 2003)."""
    return alpha / (beta + math.sqrt(step))


@inline
def coordinate_rate(alpha: float, beta: float, squares: float) -> float:
    """alpha / (beta + sqrt(n)), where n sums the coordinate's squared gradients, the latest too.

    This is equation 2 of McMahan et al. 2013, and the rate that FTRL uses.
    """
    return alpha / (beta + math.sqrt(squares))


# MERGED: The two relatives of FTRL that solve for an L1 penalty of lambda on every example.
#
# Both get per-coordinate rates here, as in McMahan 2011, "Follow-the-Regularized-Leader and Mirror
# Descent: Equivalence Theorems and L1 Regularization".


@inline
def soft_threshold(value: float, threshold: float) -> float:
    return value - min(max(value, -threshold), threshold)


@inline
def fobos(weight: float, steps: int, rate: float, l1: float) -> float:
    """Forward-backward splitting (Duchi and Singer 2009). After each gradient step,

        w <- argmin_v (v - w)^2 / 2 + rate * lambda * |v| = soft_threshold(w, rate * lambda).

    Thresholds add up, so this takes `steps` of them at once.
    """
    return soft_threshold(weight, steps * rate * l1)


@inline
def rda(gradients: float, steps: int, rate: float, l1: float) -> float:
    """Regularised dual averaging (Xiao 2010). With G the sum of the gradients of t examples,

        w = argmin_v G * v + t * lambda * |v| + v^2 / (2 * rate)
          = -rate * soft_threshold(G, t * lambda).

    Its quadratic term is centred on zero, where FTRL-Proximal's follows the weights.
    """
    return -rate * soft_threshold(gradients, steps * l1)


# MERGED: Sparsity by truncation (Langford, Li and Zhang 2009, "Sparse Online Learning via Truncated
# Gradient"). After the gradient step of every K-th example, each weight with |w| <= theta
#
#     becomes 0                                            in simple truncation,
#     becomes sign(w) * max(0, |w| - K * rate * lambda)    in truncated gradient.
#
# A weight that is within theta stays so while its feature is absent, and its rate stands still.
# All the truncations that it has missed can therefore be made at once, when it is next read.


@inline
def truncations(first: int, stop: int, period: int) -> int:
    """How many of the steps from `first` up to, and without, `stop` are multiples of K."""
    return (stop - 1) // period - (first - 1) // period


@inline
def simple_truncation(weight: float, times: int, theta: float) -> float:
    return 0.0 if times > 0 and abs(weight) <= theta else weight


@inline
def truncated_gradient(weight: float, times: int, gravity: float, theta: float) -> float:
    """`gravity` is the pull of one truncation, K * rate * lambda."""
    if abs(weight) > theta:
        return weight
    return math.copysign(max(0.0, abs(weight) - times * gravity), weight)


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
    def __init__(self, settings: BaselineSettings, table: ModelSettings) -> None:
        self._table = Table(table)
        kind, coded = get_args(Kind).index(settings.kind), settings.encoding == "q2.13"
        numbers = settings.model_dump(exclude={"kind", "encoding"})
        self._optimiser = _Optimiser(kind=kind, coded=coded, **numbers)
        empty = np.zeros(0, _CELL), np.zeros(0, np.float32), np.zeros(0, np.int16)
        self._memory = _Coefficients(*empty, np.zeros(2, np.int64))
        self._size = 1

    @property
    def clipped(self) -> int:
        return int(self._memory.totals[1])

    def learn_and_predict(
        self, rows: LabelledRows, asked: PredictionRequests
    ) -> tuple[Floats, Predictions]:
        """As the model does."""
        places = self._table.locate(rows.features, learnt=True)
        self._size = max(self._size, int(places.max(initial=ABSENT)) + 2)
        if (short := self._size - len(self._memory.cells)) > 0:
            grown: dict[str, Any] = {
                name: np.append(
                    old := getattr(self._memory, name), np.zeros(short + len(old), old.dtype)
                )
                for name in ("cells", "codes" if self._optimiser.coded else "floats")
            }
            self._memory = self._memory._replace(**grown)
        cells = places + 1, self._table.locate(asked.rows.features, learnt=False) + 1
        progressive, answers = (
            np.empty(rows.size, np.float32),
            Predictions.room(asked.rows.features),
        )
        _learn(self._optimiser, self._memory, rows, asked, *cells, progressive, answers.predictions)
        return progressive, answers

    def weights(self) -> NDArray[np.float64]:
        """One for each row, without the bias."""
        weights = np.empty(min(self._size, len(self._memory.cells)))
        _read_all(self._optimiser, self._memory, weights)
        return weights[1:]


@kernel
def _learn(
    optimiser: _Optimiser,
    memory: _Coefficients,
    rows: LabelledRows,
    asked: PredictionRequests,
    cells: Ints,
    asked_cells: Ints,
    progressive: Floats,
    predictions: Floats,
) -> None:
    features, answered = rows.features, 0
    for example in range(len(rows.labels) + 1):
        while answered < len(predictions) and asked.turns[answered] == example:
            predictions[answered] = _predict(
                optimiser, memory, asked.rows.features, asked_cells, answered
            )
            answered += 1
        if example < len(rows.labels):
            prediction = progressive[example] = _predict(
                optimiser, memory, features, cells, example
            )
            error = rows.weights[example] * (prediction - rows.labels[example])
            _descend(optimiser, memory, _BIAS, error)
            for entry in range(features.starts[example], features.starts[example + 1]):
                if cells[entry] != _BIAS:
                    _descend(optimiser, memory, cells[entry], error * features.values[entry])
            memory.totals[0] += 1


@inline
def _predict(
    optimiser: _Optimiser, memory: _Coefficients, features: Features, cells: Ints, example: int
) -> float:
    logit = _weight(optimiser, memory, _BIAS)
    for entry in range(features.starts[example], features.starts[example + 1]):
        if cells[entry] != _BIAS:  # which is what ABSENT has become
            logit += _weight(optimiser, memory, cells[entry]) * features.values[entry]
    return sigmoid(logit)


@kernel
def _read_all(optimiser: _Optimiser, memory: _Coefficients, weights: NDArray[np.float64]) -> None:
    for at in range(len(weights)):
        weights[at] = _weight(optimiser, memory, at)


@inline
def _weight(optimiser: _Optimiser, memory: _Coefficients, at: int) -> float:
    """The weight after all the steps taken, with the penalties that it has missed."""
    kind, cell, steps = optimiser.kind, memory.cells[at], memory.totals[0]
    stored = float(memory.codes[at] * sorted_weights.STEP if optimiser.coded else memory.floats[at])
    if at == _BIAS or kind < _TRUNCATION:
        return stored
    rate = coordinate_rate(optimiser.alpha, optimiser.beta, cell.squares)
    if kind == _RDA:
        return rda(cell.gradients, steps, rate, optimiser.l1)
    if kind == _FOBOS:
        return fobos(stored, steps - cell.penalised, rate, optimiser.l1)
    missed = truncations(cell.penalised + 1, steps + 1, optimiser.period)
    if kind == _TRUNCATION:
        return simple_truncation(stored, missed, optimiser.theta)
    gravity = optimiser.period * rate * optimiser.l1
    return truncated_gradient(stored, missed, gravity, optimiser.theta)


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
        weight -= gradient * global_rate(optimiser.alpha, optimiser.beta, steps + 1)
    else:
        weight -= gradient * coordinate_rate(optimiser.alpha, optimiser.beta, cell.squares)
    if optimiser.coded:
        memory.codes[at] = sorted_weights.to_fixed_point(
            weight, mix64(np.uint64(steps)) + np.uint64(at)
        )
        memory.totals[1] += sorted_weights.is_clipped(weight)
    elif math.isfinite(np.float32(weight)):
        memory.floats[at] = weight
