"""The optimisers that `compare` sets beside FTRL, each for logistic regression.

Online gradient descent takes the step w <- w - rate * g, with one rate for all (`sgd`) or one for
each coordinate (`adaptive-sgd`). The others make the latter sparse:

- `count-threshold` (OGD-Count in McMahan et al. 2013) holds a weight at zero until its feature has
  been seen more than k times, and then descends as usual.
- `truncation` and `truncated-gradient` (Langford, Li and Zhang 2009, "Sparse Online Learning via
  Truncated Gradient") cut small weights after the gradient step of every K-th example.
- `fobos` and `rda` are the two relatives of FTRL that solve for an L1 penalty of lambda on every
  example. Both get per-coordinate rates here, as in McMahan 2011, "Follow-the-Regularized-Leader
  and Mirror Descent: Equivalence Theorems and L1 Regularization".

A penalty is due on every weight at every step. It is applied when the weight is next read. Features
are found through the model's kind of table, and sampled negatives are weighted as the model does.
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
from stream_ftrl.model.sampling import step_weight
from stream_ftrl.model.table import Table
from stream_ftrl.model.workspace import PredictionRequests, Predictions
from stream_ftrl.snapshots.weights import sorted_weights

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
    counts: Any
    """The table's."""


class Baseline:
    def __init__(self, settings: BaselineSettings, table: ModelSettings) -> None:
        self._table = Table(table)
        kind, coded = get_args(Kind).index(settings.kind), settings.encoding == "q2.13"
        numbers = settings.model_dump(exclude={"kind", "encoding"})
        self._optimiser = _Optimiser(kind=kind, coded=coded, **numbers)
        empty = np.zeros(0, _CELL), np.zeros(0, np.float32), np.zeros(0, np.int16)
        self._memory = _Coefficients(*empty, np.zeros(2, np.int64), self._table.store.counts)
        self._size = 1

    @property
    def clipped(self) -> int:
        return int(self._memory.totals[1])

    def learn_and_predict(
        self, rows: LabelledRows, requests: PredictionRequests
    ) -> tuple[Floats, Predictions]:
        """Learn the rows, and predict each request at its turn, as the model does."""
        cells = self._table.locate(rows.features, learnt=True) + 1
        requested_cells = self._table.locate(requests.rows.features, learnt=False) + 1
        self._grow(int(cells.max(initial=_BIAS)) + 1)
        progressive = np.empty(rows.size, np.float32)
        results = Predictions.empty(requests.rows.features)
        _learn(
            self._optimiser,
            self._memory,
            rows,
            requests,
            cells,
            requested_cells,
            progressive,
            results.predictions,
        )
        return progressive, results

    def _grow(self, size: int) -> None:
        """Make sure of this many cells. Arrays that are too short at least double."""
        self._size = max(self._size, size)
        short = self._size - len(self._memory.cells)
        if short > 0:
            for name in ("cells", "codes" if self._optimiser.coded else "floats"):
                old = getattr(self._memory, name)
                grown: Any = np.append(old, np.zeros(short + len(old), old.dtype))
                self._memory = self._memory._replace(**{name: grown})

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
    requests: PredictionRequests,
    cells: Ints,
    requested_cells: Ints,
    progressive: Floats,
    predictions: Floats,
) -> None:
    features = rows.features
    predicted = 0
    for example in range(len(rows.labels) + 1):
        while predicted < len(predictions) and requests.turns[predicted] == example:
            predictions[predicted] = _predict(
                optimiser, memory, requests.rows.features, requested_cells, predicted
            )
            predicted += 1
        if example < len(rows.labels):
            prediction = progressive[example] = _predict(
                optimiser, memory, features, cells, example
            )
            weight = step_weight(memory.counts[0], rows, example, prediction)
            error = weight * (prediction - rows.labels[example])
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


# The formulas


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


@inline
def truncations(first: int, stop: int, period: int) -> int:
    """Return how many of the steps from `first` up to, and without, `stop` are multiples of K.

    A weight that is within theta stays so while its feature is absent, and its rate stands still.
    All the truncations that it has missed can therefore be made at once, when it is next read.
    """
    return (stop - 1) // period - (first - 1) // period


@inline
def simple_truncation(weight: float, times: int, theta: float) -> float:
    """Return the weight after `times` truncations, which set it to 0 if |w| <= theta."""
    return 0.0 if times > 0 and abs(weight) <= theta else weight


@inline
def truncated_gradient(weight: float, times: int, gravity: float, theta: float) -> float:
    """Return the weight after `times` truncations. If |w| <= theta, each of them takes the step

    w <- sign(w) * max(0, |w| - gravity),    where gravity = K * rate * lambda.
    """
    if abs(weight) > theta:
        return weight
    return math.copysign(max(0.0, abs(weight) - times * gravity), weight)
