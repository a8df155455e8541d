"""The level of a model's predictions, from examples that it has learnt.

It predicts each of those nearer to its label. Without sampling that evens out. With it, the level
looks too low if rows count by their importance weights, and too high if they count by the weights
that their progressive predictions lead one to expect. The truth lies between the two, near where
the change of the mean logit puts it.
"""

import math
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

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
