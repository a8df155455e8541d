"""Bias calibration: the shift of the bias with which a version predicts the clicks that were seen.

Every step moves the weights that all examples share, so the mean of the predictions wanders, and a
version would keep one moment's error. So a sample of the examples that hold the last 2,000 clicks
is predicted again. They are drawn in proportion to their predicted clicks, and few are needed.

The model has learnt those examples, and so predicts each nearer to its label. Without negative
sampling that evens out. With it, predictions look too low if rows count by their importance
weights, and too high if they count by the weights that their progressive predictions lead one to
expect. The truth lies between the two, near where the change of the mean logit puts it.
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

Column: TypeAlias = NDArray[np.float64]

_SHORT_SPAN = 500  # clicks, for a rate that has moved
_LONG_SPAN = 2000
_SIGMAS = 4.0  # by which the two spans' shifts differ if the rate has moved
_TRUST = 0.5  # with sampling, the shift is about as noisy as the error that it corrects
_MOST_SHIFT = 2.0  # in logits
_NEWTON_STEPS = 4
_ANCHORS = 32  # rows by which the model keeps the shift up to date

_ROWS_A_CLICK = 2  # that are drawn, on average
_MOST_ROWS = 12_000
_MOST_DRAWS = 8  # batches that are kept alive until their drawn rows are copied
_WHOLE = 2**32  # chances are summed as integers, so that no draw depends on where a batch ends

_NOTE = np.dtype(
    [
        ("weight", "f8"),  # how many impressions the drawn row stands for
        ("expected_weight", "f8"),
        ("progressive", "f8"),
        ("clicks_before", "i8"),  # in all examples up to this one
        ("predicted_before", "u8"),  # likewise, in parts of _WHOLE. It may wrap around.
    ]
)


class LearntRows(NamedTuple):
    """Rows that the model has learnt, with what it predicted for them before and does now."""

    progressive: Column
    odds: Column
    """As the model predicts them now."""
    weights: Column
    expected_weights: Column

    def shift(self, clicks: float, predicted: float, trust: float) -> float:
        """Return the shift of the logit with which new rows would get their clicks.

        `predicted` is the sum of the progressive predictions over the traffic that had `clicks`.
        Each kind of weight gives a bound. Between them, the shift is the share `trust` of what the
        mean logit asks for.
        """
        before = self.progressive
        low, high = sorted(
            _shift_to(clicks, self.odds, weights * (predicted / (weights * before).sum()))
            for weights in (self.weights, self.expected_weights)
        )
        risen = np.log(self.odds * (1 - before) / before)
        drift = float(np.average(risen, weights=self.expected_weights * before))
        return min(max(trust * (math.log(clicks / predicted) - drift), low), high)

    def optimism(self) -> float:
        """Return by how many logits the weighted rows look lower than new ones would."""
        predicted = float((self.weights * self.progressive).sum())
        apparent = _shift_to(predicted, self.odds, self.weights)
        return apparent - self.shift(predicted, predicted, trust=1)


def expected_weights(negative_weight: Any, progressive: Any) -> Any:
    """Return the importance weight of a kept row, on average over its two labels."""
    return negative_weight / (1 + (negative_weight - 1) * progressive)


def _shift_to(clicks: float, odds: Column, weights: Column) -> float:
    """Return the shift of the logit at which the weighted predictions add up to `clicks`.

    This is Newton's method, on the log of the predicted clicks.
    """
    shift = 0.0
    for _ in range(_NEWTON_STEPS):
        misses = 1 / (1 + odds * math.exp(shift))
        predicted = weights * (1 - misses)
        total = float(predicted.sum())
        shift += math.log(clicks / total) * total / float((predicted * misses).sum())
        shift = min(max(shift, -_MOST_SHIFT), _MOST_SHIFT)
    return shift


class _Sample(NamedTuple):
    """Drawn rows, oldest first, with a _NOTE for each."""

    features: Features
    notes: NDArray[np.void]


class _Draw(NamedTuple):
    """Drawn rows within their batch. They are copied late, as most age out before anyone looks."""

    batch: Features
    rows: Ints
    notes: NDArray[np.void]

    def newest(self, clicks: int, most: int) -> "_Draw":
        """Return the rows that came after this many clicks, and at most the last `most`."""
        first = max(int(self.notes["clicks_before"].searchsorted(clicks)), len(self.rows) - most)
        return _Draw(self.batch, self.rows[first:], self.notes[first:])


class BiasCalibration:
    """Keeps the sample of recent examples, and finds the shift from it."""

    def __init__(self, state: State | None = None) -> None:
        self._copied = _Sample(NO_ROWS.features, np.zeros(0, _NOTE))
        self._draws = deque[_Draw]()
        # Sums over all examples so far. The last two are in parts of _WHOLE.
        self._clicks = 0
        self._chances = 0
        self._predicted = 0
        self._negative_weight = np.ones(1, np.float32)
        if state:
            features = Features._make(state[name].copy() for name in Features._fields)
            self._copied = _Sample(features, state["notes"].copy().view(_NOTE))
            self._clicks, self._chances, self._predicted = state["totals"].tolist()
            self._negative_weight = state["negative_weight"].copy()

    def add(self, rows: LabelledRows, progressive: Floats) -> None:
        """Draw from rows that the model has just learnt, and let old ones go.

        The sampling is systematic: a row is drawn if the running sum of the chances passes a whole
        number with it.
        """
        if not rows.size:
            return
        expected = self._expected_weights(rows, progressive)
        chances = (np.minimum(_ROWS_A_CLICK * expected * progressive, 1) * _WHOLE).astype(np.int64)
        predicted = (rows.weights * progressive * _WHOLE).astype(np.uint64)
        chance_sums = np.cumsum(chances) + self._chances
        click_sums = np.cumsum(rows.labels) + self._clicks
        predicted_sums = np.cumsum(predicted) + np.uint64(self._predicted)
        self._chances = int(chance_sums[-1]) % _WHOLE
        self._clicks = int(click_sums[-1])
        self._predicted = int(predicted_sums[-1])

        clicks_before = click_sums - rows.labels
        oldest = self._clicks - _LONG_SPAN
        passes_a_whole = chance_sums & (_WHOLE - 1) < chances
        drawn = np.flatnonzero(passes_a_whole & (clicks_before >= oldest))
        if len(drawn):
            stands_for = _WHOLE / chances[drawn]
            notes = np.empty(len(drawn), _NOTE)
            notes["weight"] = rows.weights[drawn] * stands_for
            notes["expected_weight"] = expected[drawn] * stands_for
            notes["progressive"] = progressive[drawn]
            notes["clicks_before"] = clicks_before[drawn]
            notes["predicted_before"] = predicted_sums[drawn] - predicted[drawn]
            self._draws.append(_Draw(rows.features, drawn, notes))

        while self._draws and self._draws[0].notes["clicks_before"][-1] < oldest:
            self._draws.popleft()
        if len(self._draws) >= _MOST_DRAWS:
            self._sample()

    def _expected_weights(self, rows: LabelledRows, progressive: Floats) -> Floats:
        """Return the rows' `expected_weights`. An exempt row goes by the last that was sampled."""
        sampled = rows.draws != EXEMPT
        known = np.append(self._negative_weight, rows.weights[sampled])
        self._negative_weight = known[-1:].copy()
        return np.asarray(expected_weights(known[np.cumsum(sampled)], progressive))

    def calibrate(self, model: Model) -> float:
        """Return the shift for the model's bias, and anchor its requested predictions there.

        The anchors keep their shifted mean logit until the next call, whatever the model learns.
        """
        sample = self._sample()
        if not (sample.features.size and self._clicks):
            return 0.0
        predictions = model.predict(sample.features).astype(np.float64)
        odds = predictions / (1 - predictions)
        short_shift, short_clicks = self._shift_over(_SHORT_SPAN, sample.notes, odds)
        long_shift, _ = self._shift_over(_LONG_SPAN, sample.notes, odds)
        # If the true rate has moved, the older clicks would hold the shift back.
        has_moved = abs(long_shift - short_shift) > _SIGMAS / math.sqrt(short_clicks)
        shift = short_shift if has_moved else long_shift

        anchors = np.arange(_ANCHORS) * sample.features.size // _ANCHORS
        mean_logit = float(np.log(odds[anchors]).mean())
        model.set_anchors(sample.features.take(anchors), mean_logit + shift)
        return shift

    def _shift_over(self, span: int, notes: NDArray[np.void], odds: Column) -> tuple[float, float]:
        """Return the shift that the last `span` clicks ask for, and how many clicks it rests on."""
        first = int(notes["clicks_before"].searchsorted(self._clicks - span))
        first = min(first, len(notes) - 1)
        recent = notes[first:]
        clicks = max(self._clicks - int(recent["clicks_before"][0]), 0.5)
        predicted = (self._predicted - int(recent["predicted_before"][0])) % 2**64 / _WHOLE
        learnt = LearntRows(
            progressive=recent["progressive"],
            odds=odds[first:],
            weights=recent["weight"],
            expected_weights=recent["expected_weight"],
        )
        return learnt.shift(clicks, predicted, _TRUST), clicks

    def share_with(self, field: int) -> float:
        """Return the share of the sample that has the field, which is about that of the clicks."""
        features = self._sample().features
        _, rows = features.of_field(field)
        return len(np.unique(rows)) / max(features.size, 1)

    def state(self) -> State:
        sample = self._sample()
        return sample.features._asdict() | {
            "notes": sample.notes.view(np.uint8),
            "totals": np.array([self._clicks, self._chances, self._predicted], np.uint64),
            "negative_weight": self._negative_weight,
        }

    def _sample(self) -> _Sample:
        """Copy the drawn rows that are still recent out of their batches, and return them all."""
        copied = self._copied
        all_rows = np.arange(copied.features.size)
        self._draws.appendleft(_Draw(copied.features, all_rows, copied.notes))
        kept: list[_Draw] = []
        capacity = _MOST_ROWS
        while self._draws:
            draw = self._draws.pop().newest(self._clicks - _LONG_SPAN, capacity)
            kept.insert(0, draw)
            capacity -= len(draw.rows)
        self._copied = _copy(kept)
        return self._copied


def _copy(draws: list[_Draw]) -> _Sample:
    sizes = [draw.batch.starts[draw.rows + 1] - draw.batch.starts[draw.rows] for draw in draws]
    starts = np.cumsum(np.concatenate([[0], *sizes]))
    features = Features.empty(0, starts[-1])._replace(starts=starts)
    filled = 0
    for draw in draws:
        filled = _copy_entries(draw.batch, draw.rows, features, filled)
    return _Sample(features, np.concatenate([draw.notes for draw in draws]))


@kernel
def _copy_entries(source: Features, rows: Ints, target: Features, filled: int) -> int:
    """Append the rows' entries to the `filled` ones of `target`. Return how many it has then."""
    for row in rows:
        for entry in entries_of(source, row):
            at = np.uint64(filled)
            target.keys[at] = source.keys[entry]
            target.values[at] = source.values[entry]
            target.interacts[at] = source.interacts[entry]
            target.fields[at] = source.fields[entry]
            filled += 1
    return filled
