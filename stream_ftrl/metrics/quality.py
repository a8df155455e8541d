"""The quality of predictions that were made before their labels were learnt.

Every figure is importance-weighted, so it estimates the traffic before sampling. AUC comes from a
histogram of the predicted odds, with bins under 1% wide, and counts a shared bin as a tie.

An `Evaluator` gives the `Quality` of all examples, and of the most recent. A `Curve` follows the
loss along the stream, and `difference` tells from two curves whether one model is the better.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Floats, Ints, State
from stream_ftrl.kernels import inline, kernel

_EPSILON = 2.0**-24  # a prediction counts as no closer than this to 0 or 1
# The bits of a positive float32 sort as it does. Its top 16 give 128 bins for each doubling.
_FIRST_BIN = int(np.float32(_EPSILON).view(np.uint32)) >> 16
_BINS = 48 * 128  # for odds from 2^-24 to 2^24
# An evaluator's sums. The first two are plain counts, and the others are weighted.
_EXAMPLES, _CLICKS, _LOSS, _PREDICTED = range(4)

_STEPS = 64  # of a curve
_FIRST_STEP_WIDTH = 64  # examples
_FEWEST_BLOCKS = 8  # of two curves, for an interval of their difference
_ROUNDING = 1e-5  # of the loss. One model may differ from itself by this, once it is stored.


class Quality(NamedTuple):
    """How good some predictions were.

    A figure is NaN where it is undefined, as AUC is before the first click.
    """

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
    """How good the predictions were for the examples with one value of a feature."""

    impressions: float
    clicks: float
    log_loss: float
    calibration: float
    shifted: bool
    """Whether the gate has found a jump in its click rate."""


class Difference(NamedTuple):
    """One model's log loss minus another's, so below zero is better.

    `low` and `high` bound a 95% interval, and are None while there are too few examples for one.
    """

    difference: float
    low: float | None
    high: float | None
    verdict: str


def losses(labels: NDArray[Any], predictions: NDArray[Any]) -> NDArray[np.float64]:
    """Return each example's log loss, unweighted."""
    likelihoods = np.where(labels, predictions, 1 - predictions.astype(np.float64))
    return np.asarray(-np.log(np.maximum(likelihoods, _EPSILON)))


class Evaluator:
    """Keeps totals of all examples, and the last `window` examples themselves."""

    def __init__(self, window: int, state: State | None = None) -> None:
        self._sums, self._histogram = blank_totals()
        # Ring buffers of the labels, the weights and the predictions.
        self._rings: tuple[NDArray[Any], ...] = (
            np.zeros(window, np.bool_),
            np.zeros(window, np.float32),
            np.zeros(window, np.float32),
        )
        self._written = 0
        if state is not None:
            self._sums[:] = state["sums"]
            self._histogram[:] = state["histogram"]
            self._remember(state["labels"], state["weights"], state["predictions"])

    def add(self, labels: Bools, weights: Floats, predictions: Floats) -> None:
        if not len(labels) == len(weights) == len(predictions):
            raise ValueError("every example needs one label, one weight and one prediction")
        _accumulate(labels, weights, predictions, self._sums, self._histogram)
        self._remember(labels, weights, predictions)

    def overall(self) -> Quality:
        """Return the quality of all examples so far."""
        return quality_of(self._sums, self._histogram)

    def recent(self) -> Quality:
        """Return the quality of the last `window` examples."""
        return evaluate(*self.window())

    def window(self) -> tuple[Bools, Floats, Floats]:
        """Return copies of the recent labels, weights and predictions, oldest first."""
        labels, weights, predictions = (
            np.roll(ring[: self._written], -self._written) for ring in self._rings
        )
        return labels, weights, predictions

    def state(self) -> State:
        """Return copies of the arrays that a checkpoint holds."""
        labels, weights, predictions = self.window()
        return {
            "sums": self._sums.copy(),
            "histogram": self._histogram.copy(),
            "labels": labels,
            "weights": weights,
            "predictions": predictions,
        }

    def _remember(self, labels: Bools, weights: Floats, predictions: Floats) -> None:
        """Write the newest examples into the ring buffers, over the oldest."""
        window = len(self._rings[0])
        at = self._written % window
        size = min(len(labels), window)
        head = min(size, window - at)  # how many fit before the end
        for ring, column in zip(self._rings, (labels, weights, predictions), strict=True):
            newest = column[len(column) - size :]
            ring[at : at + head] = newest[:head]
            ring[: size - head] = newest[head:]
        self._written += size


def evaluate(labels: Bools, weights: Floats, predictions: Floats) -> Quality:
    """Return the quality of these predictions alone."""
    sums, histogram = blank_totals()
    _accumulate(labels, weights, predictions, sums, histogram)
    return quality_of(sums, histogram)


def blank_totals() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return zeroed sums, and a zeroed histogram of weight by label and predicted odds."""
    return np.zeros(4), np.zeros((2, _BINS))


@kernel
def _accumulate(
    labels: Bools,
    weights: Floats,
    predictions: Floats,
    sums: NDArray[np.float64],
    histogram: NDArray[np.float64],
) -> None:
    """Add the examples to the sums and the histogram.

    It adds one at a time, so that rounding does not depend on where batches end.
    """
    for example in range(len(labels)):
        add_example(labels[example], weights[example], predictions[example], sums, histogram)


@inline
def add_example(
    clicked: bool,
    weight: float,
    prediction: float,
    sums: NDArray[np.float64],
    histogram: NDArray[np.float64],
) -> None:
    """Add one example to totals that `blank_totals` has made."""
    p = min(max(np.float64(prediction), _EPSILON), 1 - _EPSILON)
    sums[_EXAMPLES] += 1
    sums[_CLICKS] += clicked
    sums[_LOSS] -= weight * math.log(p if clicked else 1 - p)
    sums[_PREDICTED] += weight * p
    odds_bin = int(np.float32(p / (1 - p)).view(np.uint32) >> 16) - _FIRST_BIN
    histogram[int(clicked), min(odds_bin, _BINS - 1)] += weight


def quality_of(sums: NDArray[np.float64], histogram: NDArray[np.float64]) -> Quality:
    """Return the figures that follow from these totals."""
    negatives, positives = histogram
    unclicked = float(negatives.sum())
    clicked = float(positives.sum())
    rate = _ratio(clicked, clicked + unclicked)
    loss = _ratio(sums[_LOSS], clicked + unclicked)
    entropy = -rate * math.log(rate) - (1 - rate) * math.log1p(-rate) if 0 < rate < 1 else 0.0
    # Each click is ranked above the negatives of lower bins, and above half of those of its own.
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


class Curve:
    """Log loss along the stream, in `_STEPS` steps of equally many examples.

    When the steps are full, each pair of them becomes one that is twice as wide.
    """

    def __init__(self, first_width: int = _FIRST_STEP_WIDTH) -> None:
        self._losses = np.zeros(_STEPS)  # weighted
        self._weights = np.zeros(_STEPS)
        self._clicks = np.zeros(_STEPS)  # weighted
        self._width = first_width
        self._seen = 0

    def add(
        self, labels: Bools, weights: Floats, predictions: Floats, strides: Ints | None = None
    ) -> None:
        """Add the next examples. If they are a sample, each stands for its stride of them."""
        if strides is None:
            strides = np.ones(len(labels), np.int64)
        numbers = self._seen + np.cumsum(strides) - 1
        self._seen += int(strides.sum())
        while self._seen > self._width * _STEPS:
            for sums in (self._losses, self._weights, self._clicks):
                sums[:] = np.pad(_pair_sums(sums), (0, _STEPS // 2))
            self._width *= 2
        steps = numbers // self._width
        stands_for = weights * strides
        self._losses += np.bincount(steps, stands_for * losses(labels, predictions), _STEPS)
        self._weights += np.bincount(steps, stands_for, _STEPS)
        self._clicks += np.bincount(steps, stands_for * labels, _STEPS)

    def blocks(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return the sums of loss and of weight in up to 32 stretches of the stream."""
        weights = _pair_sums(self._weights)
        filled = weights > 0
        return _pair_sums(self._losses)[filled], weights[filled]

    def points(self) -> list[tuple[float, float]]:
        """Return for each step the number of examples up to its end, and the log loss of them all.

        A loss follows the number of clicks more than the model. So each is scaled by as much as
        the constant rate's on the same examples differs from its last, which makes that one flat.
        """
        steps = np.flatnonzero(self._weights)
        ends = np.minimum((steps + 1) * self._width, self._seen)
        constant = self._constant_losses().cumsum()[steps]
        ratios = self._losses.cumsum()[steps] / constant
        return list(zip(ends.tolist(), (ratios * self.constant_loss()).tolist(), strict=True))

    def constant_loss(self) -> float:
        """Return the log loss of always predicting the whole stream's click rate."""
        return _ratio(self._constant_losses().sum(), self._weights.sum())

    def _constant_losses(self) -> NDArray[np.float64]:
        """Return that loss in each step, as a weighted sum."""
        rate = np.clip(_ratio(self._clicks.sum(), self._weights.sum()), _EPSILON, 1 - _EPSILON)
        unclicked = self._weights - self._clicks
        return -math.log(rate) * self._clicks - math.log1p(-rate) * unclicked


def _pair_sums(steps: NDArray[np.float64]) -> NDArray[np.float64]:
    return steps[::2] + steps[1::2]


def difference(variant: Curve, first: Curve) -> Difference:
    """Return how the loss of `variant` differs from that of `first`, on the same examples.

    Neighbouring examples share users and a model, so the interval treats only whole stretches of
    the stream as independent. It is Student's, for the ratio of summed differences to summed
    weights.
    """
    own, weights = variant.blocks()
    theirs, _ = first.blocks()
    if not len(weights):
        return Difference(math.nan, None, None, "cannot tell")
    mean = float((own - theirs).sum() / weights.sum())
    if len(weights) < _FEWEST_BLOCKS:
        return Difference(mean, None, None, "cannot tell")
    freedom = len(weights) - 1
    squares = np.square(own - theirs - mean * weights).sum() * (freedom + 1) / freedom
    # The 97.5% quantile of Student's t, within 0.002 from 7 degrees of freedom on.
    quantile = 1.96 + 2.373 / freedom + 3.24 / freedom**2
    margin = quantile * math.sqrt(squares) / float(weights.sum())
    margin = max(margin, _ROUNDING * float(theirs.sum() / weights.sum()))
    if abs(mean) <= margin:
        verdict = "cannot tell"
    elif mean < 0:
        verdict = "better"
    else:
        verdict = "worse"
    return Difference(mean, mean - margin, mean + margin, verdict)
