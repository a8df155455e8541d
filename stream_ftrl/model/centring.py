"""Recentring: the shift of the bias with which a version predicts the clicks that were seen.

Every step moves the weights that all examples share, so the level of the predictions wanders, and
a version would keep one moment's error. So a sample of the examples that hold the last 2,000 clicks
is predicted again. They are drawn in proportion to their predicted clicks, and few are needed.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import NO_ROWS, Features, Floats, Ints, LabelledRows, State
from stream_ftrl.kernels import kernel
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import entries_of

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


class _Draw(NamedTuple):
    """Rows of a batch. They are copied late, as most have aged out before anyone looks."""

    batch: Features
    rows: Ints
    weights: NDArray[np.float64]
    clicks_before: Ints

    def newest(self, clicks: int, most: int) -> "_Draw":
        first = max(int(self.clicks_before.searchsorted(clicks)), len(self.rows) - most)
        return _Draw(
            self.batch, self.rows[first:], self.weights[first:], self.clicks_before[first:]
        )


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

    def share_with(self, field: int) -> float:
        """About that of the recent clicks which have the field."""
        features = self._sample().features
        return len(np.unique(features.of_field(field)[1])) / max(features.size, 1)

    def state(self) -> State:
        features, weights, clicks_before = self._sample()
        totals = np.array([self._clicks, self._chances])
        columns = {"weights": weights, "clicks_before": clicks_before, "totals": totals}
        return features._asdict() | columns

    def _sample(self) -> _Sample:
        features, weights, clicks_before = self._copied
        self._draws.appendleft(_Draw(features, np.arange(features.size), weights, clicks_before))
        kept, room = list[_Draw](), _MOST_ROWS
        while self._draws:
            kept.insert(0, self._draws.pop().newest(self._clicks - _SPANS[-1], room))
            room -= len(kept[0].rows)
        self._copied = _copied(kept)
        return self._copied


def _copied(draws: list[_Draw]) -> _Sample:
    batches, rows, weights, clicks_before = zip(*draws, strict=True)
    sizes = [each.batch.starts[each.rows + 1] - each.batch.starts[each.rows] for each in draws]
    starts = np.cumsum(np.concatenate([[0], *sizes]))
    features, at = Features.empty(0, starts[-1])._replace(starts=starts), 0
    for batch, its_rows in zip(batches, rows, strict=True):
        at = _copy_entries(batch, its_rows, features, at)
    return _Sample(features, np.concatenate(weights), np.concatenate(clicks_before))


@kernel
def _copy_entries(source: Features, rows: Ints, target: Features, at: int) -> int:
    for row in rows:
        for entry in entries_of(source, row):
            place, at = np.uint64(at), at + 1
            target.keys[place], target.values[place] = source.keys[entry], source.values[entry]
            target.interacts[place] = source.interacts[entry]
            target.fields[place] = source.fields[entry]
    return at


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
