"""Recentring: the shift of the bias with which a version predicts the clicks that were seen.

Every step moves the weights that all examples share, so the level of the predictions wanders, and
a version would keep one moment's error. So a sample of the examples that hold the last 2,000 clicks
is predicted again. They are drawn in proportion to their predicted clicks, and few are needed.
"""

import math
from collections import deque
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import EXEMPT, NO_ROWS, Features, Floats, Ints, LabelledRows, State
from stream_ftrl.kernels import kernel
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import entries_of

# MERGED: The level of a model's predictions, from examples that it has learnt.
#
# It predicts each of those nearer to its label. Without sampling that evens out. With it, the level
# looks too low if rows count by their importance weights, and too high if they count by the weights
# that their progressive predictions lead one to expect. The truth lies between the two, near where
# the change of the mean logit puts it.

Column: TypeAlias = NDArray[np.float64]
_MOST_SHIFT = 2.0


class LearntRows(NamedTuple):
    progressive: Column
    odds: Column
    """As the model predicts them now."""
    weights: Column
    expected_weights: Column

    def shift(self, clicks: float, predicted: float, trust: float) -> float:
        """With which new rows would get their clicks.

        `predicted` is the sum of the progressive predictions over the traffic that had `clicks`.
        Between its bounds, the shift is the share `trust` of what the mean logit asks for.
        """
        before, odds = self.progressive, self.odds
        low, high = sorted(
            _shift_to(clicks, odds, weights * (predicted / (weights * before).sum()))
            for weights in (self.weights, self.expected_weights)
        )
        risen = np.log(odds * (1 - before) / before)
        drift = float(np.average(risen, weights=self.expected_weights * before))
        return min(max(trust * (math.log(clicks / predicted) - drift), low), high)

    def optimism(self) -> float:
        """By how many logits the weighted rows look lower than new ones would."""
        predicted = float((self.weights * self.progressive).sum())
        return _shift_to(predicted, self.odds, self.weights) - self.shift(predicted, predicted, 1)


def expected_weights(negative_weight: Any, progressive: Any) -> Any:
    """The importance weight of a kept row, on average over its two labels."""
    return negative_weight / (1 + (negative_weight - 1) * progressive)


def _shift_to(clicks: float, odds: Column, weights: Column) -> float:
    """Newton's method, on the log of the predicted clicks."""
    shift = 0.0
    for _ in range(4):
        misses = 1 / (1 + odds * math.exp(shift))
        predicted = weights * (1 - misses)
        total = float(predicted.sum())
        shift += math.log(clicks / total) * total / float((predicted * misses).sum())
        shift = min(max(shift, -_MOST_SHIFT), _MOST_SHIFT)
    return shift


_SPANS = (500, 2000)  # in clicks. The shorter is for a rate that moves.
_SIGMAS = 4.0
_ROWS_A_CLICK, _MOST_ROWS, _MOST_DRAWS = 2, 12_000, 8
_ANCHORS = 32
_TRUST = 0.5  # with sampling, the shift is about as noisy as the level that it corrects
_WHOLE = 2**32  # chances are summed as integers, so that no draw depends on where a batch ends


_ROW = np.dtype(
    [
        ("weight", "f8"),  # how many impressions it stands for
        ("expected_weight", "f8"),
        ("progressive", "f8"),
        ("clicks_before", "i8"),
        ("predicted_before", "u8"),  # in parts of _WHOLE. It may wrap around.
    ]
)
_Sample: TypeAlias = tuple[Features, NDArray[np.void]]


class _Draw(NamedTuple):
    """Rows of a batch. They are copied late, as most have aged out before anyone looks."""

    batch: Features
    rows: Ints
    notes: NDArray[np.void]

    def newest(self, clicks: int, most: int) -> "_Draw":
        first = max(int(self.notes["clicks_before"].searchsorted(clicks)), len(self.rows) - most)
        return _Draw(self.batch, self.rows[first:], self.notes[first:])


class BiasCalibration:
    def __init__(self, state: State | None = None) -> None:
        self._copied = NO_ROWS.features, np.zeros(0, _ROW)
        self._draws = deque[_Draw]()
        self._clicks = self._chances = self._predicted = 0
        self._negative_weight = np.ones(1, np.float32)
        if state:
            features = Features._make(state[name].copy() for name in Features._fields)
            self._copied = features, state["notes"].copy().view(_ROW)
            self._clicks, self._chances, self._predicted = state["totals"].tolist()
            self._negative_weight = state["negative_weight"].copy()

    def add(self, rows: LabelledRows, progressive: Floats) -> None:
        if not rows.size:
            return
        expected = self._expected_weights(rows, progressive)
        chances = np.minimum(_ROWS_A_CLICK * expected * progressive, 1) * _WHOLE
        sums = np.cumsum(steps := chances.astype(np.int64)) + self._chances
        clicks = np.cumsum(rows.labels) + self._clicks
        own = (rows.weights * progressive * _WHOLE).astype(np.uint64)
        predicted = np.cumsum(own) + np.uint64(self._predicted)
        self._clicks, self._chances = int(clicks[-1]), int(sums[-1]) % _WHOLE
        self._predicted = int(predicted[-1])
        before, oldest = clicks - rows.labels, self._clicks - _SPANS[-1]
        drawn = np.flatnonzero((sums & _WHOLE - 1 < steps) & (before >= oldest))
        if len(drawn):
            notes = np.empty(len(drawn), _ROW)
            notes["weight"] = rows.weights[drawn] * (_WHOLE / steps[drawn])
            notes["expected_weight"] = expected[drawn] * (_WHOLE / steps[drawn])
            notes["progressive"], notes["clicks_before"] = progressive[drawn], before[drawn]
            notes["predicted_before"] = predicted[drawn] - own[drawn]
            self._draws.append(_Draw(rows.features, drawn, notes))
        while self._draws and self._draws[0].notes["clicks_before"][-1] < oldest:
            self._draws.popleft()
        if len(self._draws) >= _MOST_DRAWS:
            self._sample()

    def _expected_weights(self, rows: LabelledRows, progressive: Floats) -> Floats:
        """The rate of sampling is that of the last row which was not exempt."""
        sampled = rows.draws != EXEMPT
        known = np.append(self._negative_weight, rows.weights[sampled])
        self._negative_weight, negative = known[-1:].copy(), known[np.cumsum(sampled)]
        return np.asarray(expected_weights(negative, progressive))

    def recentre(self, model: Model) -> float:
        """Returns the shift. The model's answers keep that level until the next call."""
        features, notes = self._sample()
        if not (features.size and self._clicks):
            return 0.0
        predictions = model.predict(features).astype(np.float64)
        odds, shifts = predictions / (1 - predictions), list[tuple[float, float]]()
        for span in _SPANS:
            first = int(notes["clicks_before"].searchsorted(self._clicks - span))
            own = notes[min(first, features.size - 1) :]
            clicks = max(self._clicks - int(own["clicks_before"][0]), 0.5)
            predicted = (self._predicted - int(own["predicted_before"][0])) % 2**64 / _WHOLE
            weights = own["weight"], own["expected_weight"]
            learnt = LearntRows(own["progressive"], odds[-len(own) :], *weights)
            shift = learnt.shift(clicks, predicted, _TRUST)
            if any(abs(shift - newer) > margin for newer, margin in shifts):
                break  # the true rate has moved, and the older clicks would hold the level back
            shifts.append((shift, _SIGMAS / math.sqrt(clicks)))
        shift, anchors = shifts[-1][0], np.arange(_ANCHORS) * features.size // _ANCHORS
        model.recentre(features.take(anchors), float(np.log(odds[anchors]).mean()) + shift)
        return shift

    def share_with(self, field: int) -> float:
        """About that of the recent clicks which have the field."""
        features = self._sample()[0]
        return len(np.unique(features.of_field(field)[1])) / max(features.size, 1)

    def state(self) -> State:
        features, notes = self._sample()
        return features._asdict() | {
            "notes": notes.view(np.uint8),
            "totals": np.array([self._clicks, self._chances, self._predicted], np.uint64),
            "negative_weight": self._negative_weight,
        }

    def _sample(self) -> _Sample:
        features, notes = self._copied
        self._draws.appendleft(_Draw(features, np.arange(features.size), notes))
        kept, room = list[_Draw](), _MOST_ROWS
        while self._draws:
            kept.insert(0, self._draws.pop().newest(self._clicks - _SPANS[-1], room))
            room -= len(kept[0].rows)
        self._copied = _copied(kept)
        return self._copied


def _copied(draws: list[_Draw]) -> _Sample:
    batches, rows, notes = zip(*draws, strict=True)
    sizes = [each.batch.starts[each.rows + 1] - each.batch.starts[each.rows] for each in draws]
    starts = np.cumsum(np.concatenate([[0], *sizes]))
    features, at = Features.empty(0, starts[-1])._replace(starts=starts), 0
    for batch, its_rows in zip(batches, rows, strict=True):
        at = _copy_entries(batch, its_rows, features, at)
    return features, np.concatenate(notes)


@kernel
def _copy_entries(source: Features, rows: Ints, target: Features, at: int) -> int:
    for row in rows:
        for entry in entries_of(source, row):
            place, at = np.uint64(at), at + 1
            target.keys[place], target.values[place] = source.keys[entry], source.values[entry]
            target.interacts[place] = source.interacts[entry]
            target.fields[place] = source.fields[entry]
    return at
