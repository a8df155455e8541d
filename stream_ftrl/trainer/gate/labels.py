"""The labels of the window, and the sums by which predictions are compared on them.

Every sum is taken over several *spans*. All end at the newest example, and each is twice as long as
the one before, so that what has just begun is not averaged away.

An example is left out of a test by giving it no weight. Predictions are logits here, so that a
correction is simply added.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Features, Ints, LabelledRows
from stream_ftrl.metrics.chance import Tally
from stream_ftrl.metrics.recent import column
from stream_ftrl.metrics.values import tally
from stream_ftrl.serving.predictor import MAX_LOGIT, Predictor
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights

Column: TypeAlias = NDArray[np.float64]

_SHORTEST_SPAN = 50
_NEWTON_STEPS = 20


class Labels(NamedTuple):
    """A column for each of these, with the oldest example first."""

    clicked: Bools
    weights: Column
    watermarks: Ints
    spans: Ints
    """The number of the shortest span that has the example."""

    @classmethod
    def of(cls, batches: Sequence[LabelledRows]) -> Self:
        clicked = column(batches, "labels")
        ages = np.arange(len(clicked))[::-1]
        return cls(
            clicked=clicked,
            weights=column(batches, "weights").astype(np.float64),
            watermarks=column(batches, "watermarks"),
            spans=np.log2(np.maximum(2 * ages // _SHORTEST_SPAN, 1)).astype(np.int64),
        )

    def only(self, kept: Bools) -> Self:
        """Return the labels with no weight on the other examples."""
        return self._replace(weights=self.weights * kept)

    def newest(self, clicks: int) -> Self:
        """Keep only the newest examples that hold this many clicks."""
        later_clicks = (self.clicked & (self.weights > 0))[::-1].cumsum()[::-1]
        return self.only(later_clicks <= clicks)

    @property
    def counts(self) -> Tally:
        return tally(self.clicked, self.weights)

    def expected(self, logits: Column) -> Tally:
        """Return the counts that these predictions lead one to expect."""
        clicks = self.weights * sigmoid(logits)
        return np.stack([clicks, self.weights - clicks])

    def by_span(self, columns: NDArray[Any]) -> NDArray[np.float64]:
        """Sum a column, or each of several, for each span. The shortest comes first."""
        sums = np.apply_along_axis(partial(np.bincount, self.spans), -1, columns)
        return sums.cumsum(axis=-1)

    def losses(self, logits: Column) -> Column:
        """Return each example's log loss, times its weight."""
        return self.weights * np.logaddexp(0, np.where(self.clicked, -logits, logits))

    def gains(self, ours: Column, theirs: Column, units: Tally) -> Column:
        """Return each example's part of the log likelihood ratio of two predictions."""
        requests, offset = self._in_units(units)
        return requests.losses(theirs + offset) - requests.losses(ours + offset)

    def level(self, logits: Column, units: Tally) -> float:
        """Return what must be added to all the predictions, so that they fit the labels best."""
        requests, offset = self._in_units(units)
        clicks, unclicked = requests.counts.sum(axis=1)
        if not (clicks and unclicked):
            return 0.0
        return requests.offset_to(clicks / (clicks + unclicked), logits + offset)

    def offset_to(self, rate: float, logits: Column, values: Column | float = 1.0) -> float:
        """Return what to add to a weight with these values, for a mean prediction of `rate`."""
        rows = self.weights > 0
        weights = self.weights[rows] / self.weights.sum()
        values = np.broadcast_to(values, rows.shape)[rows]
        offset = 0.0
        for _ in range(_NEWTON_STEPS):
            moved = sigmoid(logits[rows] + offset * values)
            step = (rate - weights @ moved) / (weights @ (moved * (1 - moved) * values))
            offset += min(max(step, -1), 1)
            if abs(step) < 1e-4:
                break
        return float(offset)

    def _in_units(self, units: Tally) -> tuple[Self, float]:
        """Return the labels counted in requests, and what that adds to the log odds of a click."""
        weights = self.weights / np.where(self.clicked, *units)
        return self._replace(weights=weights), float(np.log(units[1] / units[0]))


def logits_of(weights: SortedWeights, features: Sequence[Features]) -> Column:
    """Return the logit that these weights give each example."""
    predictor = Predictor(weights)
    return np.concatenate([logit(predictor.predict(each)) for each in features])


def logit(chances: Any) -> Any:
    chances = np.asarray(chances, np.float64)
    with np.errstate(divide="ignore"):
        return np.log(chances / (1 - chances)).clip(-MAX_LOGIT, MAX_LOGIT)


def sigmoid(logits: Any) -> Any:
    return 1 / (1 + np.exp(-np.clip(logits, -MAX_LOGIT, MAX_LOGIT)))
