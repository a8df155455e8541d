"""The quality of predictions that were made before their labels were learnt.

Every figure is importance-weighted, so it estimates the traffic before sampling. AUC comes from a
histogram of the predicted odds, with bins under 1% wide, and counts a shared bin as a tie.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Floats, State
from stream_ftrl.kernels import kernel

_EPSILON = 2.0**-24
# The bits of a positive float32 sort as it does. Its top 16 give 128 bins for each doubling.
_FIRST_BIN = int(np.float32(_EPSILON).view(np.uint32)) >> 16
_BINS = 48 * 128
_EXAMPLES, _CLICKS, _LOSS, _PREDICTED = range(4)


class Quality(NamedTuple):
    """A figure is NaN where it is undefined, as AUC is before the first click."""

    examples: int
    clicks: int
    log_loss: float
    normalized_entropy: float
    """Log loss over that of always predicting the click rate. Under 1 is better than that."""
    auc: float
    calibration: float
    """Predicted clicks over actual clicks."""
    click_rate: float


class SliceQuality(NamedTuple):
    impressions: float
    clicks: float
    log_loss: float
    calibration: float
    shifted: bool
    """Whether the gate has found a jump in its click rate."""


def losses(labels: NDArray[Any], predictions: NDArray[Any]) -> NDArray[np.float64]:
    likelihoods = np.where(labels, predictions, 1 - predictions.astype(np.float64))
    return np.asarray(-np.log(np.maximum(likelihoods, _EPSILON)))


class Evaluator:
    """Keeps totals of all examples, and the last `window` examples themselves."""

    def __init__(self, window: int, state: State | None = None) -> None:
        self._sums, self._histogram = _blank_totals()
        self._ring: tuple[NDArray[Any], ...] = (
            np.zeros(window, np.bool_),
            np.zeros(window, np.float32),
            np.zeros(window, np.float32),
        )
        self._written = 0
        if state is not None:
            self._sums[:], self._histogram[:] = state["sums"], state["histogram"]
            self._remember(state["labels"], state["weights"], state["predictions"])

    def add(self, labels: Bools, weights: Floats, predictions: Floats) -> None:
        if not len(labels) == len(weights) == len(predictions):
            raise ValueError("every example needs one label, one weight and one prediction")
        _accumulate(labels, weights, predictions, self._sums, self._histogram)
        self._remember(labels, weights, predictions)

    def overall(self) -> Quality:
        return _quality(self._sums, self._histogram)

    def recent(self) -> Quality:
        return evaluate(*self.window())

    def state(self) -> State:
        labels, weights, predictions = self.window()
        return {
            "sums": self._sums.copy(),
            "histogram": self._histogram.copy(),
            "labels": labels,
            "weights": weights,
            "predictions": predictions,
        }

    def _remember(self, labels: Bools, weights: Floats, predictions: Floats) -> None:
        window = len(self._ring[0])
        at, size = self._written % window, min(len(labels), window)
        head = min(size, window - at)
        for ring, column in zip(self._ring, (labels, weights, predictions), strict=True):
            newest = column[len(column) - size :]
            ring[at : at + head], ring[: size - head] = newest[:head], newest[head:]
        self._written += size

    def window(self) -> tuple[Bools, Floats, Floats]:
        """Copies of the recent examples, oldest first."""
        labels, weights, predictions = (
            np.roll(ring[: self._written], -self._written) for ring in self._ring
        )
        return labels, weights, predictions


def evaluate(labels: Bools, weights: Floats, predictions: Floats) -> Quality:
    sums, histogram = _blank_totals()
    _accumulate(labels, weights, predictions, sums, histogram)
    return _quality(sums, histogram)


def _blank_totals() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    return np.zeros(4), np.zeros((2, _BINS))


@kernel
def _accumulate(
    labels: Bools,
    weights: Floats,
    predictions: Floats,
    sums: NDArray[np.float64],
    histogram: NDArray[np.float64],
) -> None:
    """Adds one example at a time, so that rounding does not depend on where batches end."""
    for example in range(len(labels)):
        clicked, weight = labels[example], weights[example]
        p = min(max(np.float64(predictions[example]), _EPSILON), 1 - _EPSILON)
        sums[_EXAMPLES] += 1
        sums[_CLICKS] += clicked
        sums[_LOSS] -= weight * math.log(p if clicked else 1 - p)
        sums[_PREDICTED] += weight * p
        odds_bin = int(np.float32(p / (1 - p)).view(np.uint32) >> 16) - _FIRST_BIN
        histogram[int(clicked), min(odds_bin, _BINS - 1)] += weight


def _quality(sums: NDArray[np.float64], histogram: NDArray[np.float64]) -> Quality:
    negatives, positives = histogram
    unclicked, clicked = float(negatives.sum()), float(positives.sum())
    rate = _ratio(clicked, clicked + unclicked)
    loss = _ratio(sums[_LOSS], clicked + unclicked)
    entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate) if 0 < rate < 1 else 0.0
    ordered_pairs = (positives * (np.cumsum(negatives) - negatives / 2)).sum()
    return Quality(
        examples=int(sums[_EXAMPLES]),
        clicks=int(sums[_CLICKS]),
        log_loss=loss,
        normalized_entropy=_ratio(loss, entropy),
        auc=_ratio(ordered_pairs, clicked * unclicked),
        calibration=_ratio(sums[_PREDICTED], clicked),
        click_rate=rate,
    )


def _ratio(numerator: float, denominator: float) -> float:
    return float(numerator / denominator) if denominator else math.nan


# MERGED: How the loss changes along the stream.

_STEPS = 64


class Curve:
    """Log loss by examples, in a bounded number of ever wider steps."""

    def __init__(self) -> None:
        self._sums = np.zeros((2, _STEPS))  # of weighted loss, and of weight
        self._width, self._seen = 64, 0

    def add(self, labels: Bools, weights: Floats, predictions: Floats) -> None:
        numbers = np.arange(self._seen, self._seen + len(labels))
        self._seen += len(labels)
        while self._seen > self._width * _STEPS:
            halved = self._sums.reshape(2, -1, 2).sum(axis=2)
            self._sums, self._width = np.pad(halved, ((0, 0), (0, _STEPS // 2))), 2 * self._width
        self._sums[0] += np.bincount(
            numbers // self._width, weights * losses(labels, predictions), _STEPS
        )
        self._sums[1] += np.bincount(numbers // self._width, weights, _STEPS)

    def blocks(self) -> NDArray[np.float64]:
        """The sums of loss and of weight in up to 32 stretches of the stream."""
        pairs: NDArray[np.float64] = self._sums.reshape(2, -1, 2).sum(axis=2)
        return pairs[:, pairs[1] > 0]

    def points(self) -> list[tuple[float, float]]:
        """Of whole steps alone: the last few examples would only add noise."""
        sums, weights = self._sums[:, : self._seen // self._width]
        return [((n + 1) * self._width, float(loss)) for n, loss in enumerate(sums / weights)]


# MERGED: Whether one model's loss differs from another's, on the same examples.
#
# Neighbouring examples share users and a model, so the interval treats only whole stretches of the
# stream as independent. It is Student's, for the ratio of summed differences to summed weights.

_FEWEST_BLOCKS = 8


class Difference(NamedTuple):
    """In log loss, so below zero is better. The bounds are of a 95% interval."""

    difference: float
    low: float | None
    high: float | None
    verdict: str


def difference(variant: Curve, first: Curve) -> Difference:
    (own, weights), (theirs, _) = variant.blocks(), first.blocks()
    if not len(weights):
        return Difference(math.nan, None, None, "cannot tell")
    mean, freedom = float((own - theirs).sum() / weights.sum()), len(weights) - 1
    if len(weights) < _FEWEST_BLOCKS:
        return Difference(mean, None, None, "cannot tell")
    squares = np.square(own - theirs - mean * weights).sum() * (freedom + 1) / freedom
    quantile = 1.96 + 2.373 / freedom + 3.24 / freedom**2  # within 0.002 from 7 degrees on
    margin = quantile * math.sqrt(squares) / float(weights.sum())
    verdict = "cannot tell" if abs(mean) <= margin else "better" if mean < 0 else "worse"
    return Difference(mean, mean - margin, mean + margin, verdict)
