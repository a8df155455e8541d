"""Recentring: the shift of the bias with which a version predicts the clicks that were seen.

Every step moves the weights that all examples share, so the level of the predictions wanders, and
a version would keep one moment's error. So a sample of the examples that hold the last 2,000 clicks
is predicted again. They are drawn in proportion to their predicted clicks, and few are needed.
"""

import math
from collections import deque
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import NO_ROWS, Features, Floats, Ints, LabelledRows, State
from stream_ftrl.model.model import Model

_SPANS = (500, 2000)  # in clicks. The shorter is for a rate that moves.
_SIGMAS = 4.0
_ROWS_A_CLICK, _MOST_ROWS, _MOST_DRAWS = 2, 12_000, 8
_ANCHORS = 32
_MOST_SHIFT = 2.0
_WHOLE = 2**32  # chances are summed as integers, so that no draw depends on where a batch ends


class _Sample(NamedTuple):
    features: Features
    weights: NDArray[np.float64]
    """How many impressions each row stands for."""
    clicks_before: Ints

    @classmethod
    def joined(cls, parts: list["_Sample"]) -> Self:
        features, *columns = zip(*parts, strict=True)
        return cls(Features.joined(features), *map(np.concatenate, columns))

    def since(self, clicks: int) -> "_Sample":
        size = len(self.weights)
        first = max(int(self.clicks_before.searchsorted(clicks)), size - _MOST_ROWS)
        features = self.features.between(first, size)
        return _Sample(features, self.weights[first:], self.clicks_before[first:])


class _Draw(NamedTuple):
    """Rows of a batch. They are copied late, as most have aged out before anyone looks."""

    batch: Features
    rows: Ints
    weights: NDArray[np.float64]
    clicks_before: Ints

    def since(self, clicks: int) -> _Sample:
        kept = slice(int(self.clicks_before.searchsorted(clicks)), None)
        features = self.batch.take(self.rows[kept])
        return _Sample(features, self.weights[kept], self.clicks_before[kept])


class Centring:
    def __init__(self, state: State | None = None) -> None:
        self._copied = _Sample(NO_ROWS.features, np.zeros(0), NO_ROWS.clocks)
        self._draws = deque[_Draw]()
        self._clicks = self._chances = 0
        if state:
            features = Features._make(state[name].copy() for name in Features._fields)
            self._copied = _Sample(features, *(state[name].copy() for name in _Sample._fields[1:]))
            self._clicks, self._chances = state["totals"].tolist()

    def add(self, rows: LabelledRows, progressive: Floats) -> None:
        if not rows.size:
            return
        chances = np.minimum(_ROWS_A_CLICK * rows.weights * progressive, 1) * _WHOLE
        sums = np.cumsum(steps := chances.astype(np.int64)) + self._chances
        clicks = np.cumsum(rows.labels) + self._clicks
        self._clicks, self._chances = int(clicks[-1]), int(sums[-1]) % _WHOLE
        before, oldest = clicks - rows.labels, self._clicks - _SPANS[-1]
        drawn = np.flatnonzero((sums & _WHOLE - 1 < steps) & (before >= oldest))
        if len(drawn):
            weights = rows.weights[drawn] * (_WHOLE / steps[drawn])
            self._draws.append(_Draw(rows.features, drawn, weights, before[drawn]))
        while self._draws and self._draws[0].clicks_before[-1] < oldest:
            self._draws.popleft()
        if len(self._draws) >= _MOST_DRAWS:
            self._sample()

    def recentre(self, model: Model) -> float:
        """Returns the shift. The model's answers keep that level until the next call."""
        features, weights, clicks_before = self._sample()
        if not (features.size and self._clicks):
            return 0.0
        predictions = model.predict(features).astype(np.float64)
        odds, shifts = predictions / (1 - predictions), list[tuple[float, float]]()
        for span in _SPANS:
            first = min(int(clicks_before.searchsorted(self._clicks - span)), features.size - 1)
            clicks = max(self._clicks - int(clicks_before[first]), 0.5)
            shift = _shift_to(clicks, odds[first:], weights[first:])
            if any(abs(shift - newer) > margin for newer, margin in shifts):
                break  # the true rate has moved, and the older clicks would hold the level back
            shifts.append((shift, _SIGMAS / math.sqrt(clicks)))
        shift, anchors = shifts[-1][0], np.arange(_ANCHORS) * features.size // _ANCHORS
        model.recentre(features.take(anchors), float(np.log(odds[anchors]).mean()) + shift)
        return shift

    def state(self) -> State:
        features, weights, clicks_before = self._sample()
        totals = np.array([self._clicks, self._chances])
        columns = {"weights": weights, "clicks_before": clicks_before, "totals": totals}
        return features._asdict() | columns

    def _sample(self) -> _Sample:
        oldest = self._clicks - _SPANS[-1]
        parts = [self._copied.since(oldest), *(draw.since(oldest) for draw in self._draws)]
        self._copied = _Sample.joined(parts).since(oldest)
        self._draws.clear()
        return self._copied


def _shift_to(clicks: float, odds: NDArray[np.float64], weights: NDArray[np.float64]) -> float:
    """Newton's method, on the log of the predicted clicks."""
    shift = 0.0
    for _ in range(4):
        misses = 1 / (1 + odds * math.exp(shift))
        predicted = weights * (1 - misses)
        total = float(predicted.sum())
        shift += math.log(clicks / total) * total / float((predicted * misses).sum())
        shift = min(max(shift, -_MOST_SHIFT), _MOST_SHIFT)
    return shift
