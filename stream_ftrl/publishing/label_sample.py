"""The statistics that the gate judges by."""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Features
from stream_ftrl.evaluation.quality import losses
from stream_ftrl.model.level import LearntRows, expected_weights
from stream_ftrl.publishing.evidence import EvidenceBatch
from stream_ftrl.scoring.predictor import Predictor

Column: TypeAlias = NDArray[np.float64]

SIGMAS = 4.0  # by chance about once in 30,000 looks
_FEWEST_EXAMPLES = 50
_EPSILON = 1e-7


class LabelSample(NamedTuple):
    labels: Column
    weights: Column

    @classmethod
    def of(cls, batches: list[EvidenceBatch]) -> Self:
        labels, weights = zip(
            *((batch.rows.labels, batch.rows.weights) for batch in batches), strict=True
        )
        return cls(
            np.concatenate(labels, dtype=np.float64), np.concatenate(weights, dtype=np.float64)
        )

    def newest(self, size: int) -> "LabelSample":
        return LabelSample(self.labels[-size:], self.weights[-size:])

    def only(self, rows: Bools) -> "LabelSample":
        return LabelSample(self.labels[rows], self.weights[rows])

    def offset_to(self, rate: float, predictions: Column, values: Column | float = 1.0) -> float:
        """What to add to a weight with these values, so that the mean prediction is `rate`."""
        offset = 0.0
        for _ in range(20):  # Newton's steps, kept short
            moved = moved_by(predictions, offset * values)
            slope = self.mean(moved * (1 - moved) * values) + _EPSILON
            offset += (step := min(max((rate - self.mean(moved)) / slope, -1), 1))
            if abs(step) < 1e-4:
                break
        return offset

    def optimism(self, predictions: Column, progressive: Column) -> float:
        """Of a model that has learnt these rows: add it to the logits to get its true level."""
        now, before = np.clip([predictions, progressive], _EPSILON, 1 - _EPSILON)
        expected = expected_weights(self.weights.max(), before)
        return LearntRows(before, now / (1 - now), self.weights, expected).optimism()

    def mean(self, column: Column) -> float:
        return float(np.average(column, weights=self.weights))

    @property
    def click_rate(self) -> float:
        return self.mean(self.labels)

    def losses(self, predictions: Column) -> Column:
        return losses(self.labels, predictions)

    def is_clearly_positive(self, column: Column) -> bool:
        """A one-sided z-test of the weighted mean."""
        deviations = self.weights * (column - self.mean(column))
        return bool((self.weights * column).sum() > SIGMAS * np.sqrt((deviations**2).sum()))

    def is_miscalibrated(self, predictions: Column, factor: float) -> bool:
        errors = self.weights * (predictions - self.labels)
        # The errors' variance as predicted or as seen, whichever is more: either alone is too
        # small when clicks, or their absence, are rare.
        predicted = self.weights * predictions * (1 - predictions * (2 - self.weights))
        variance = max(predicted.sum(), (errors**2).sum())
        beyond_chance = abs(errors.sum()) > SIGMAS * math.sqrt(variance)
        return beyond_chance and odds_apart(self.mean(predictions), self.click_rate) > factor


def predict_all(predictor: Predictor, batches: list[Features]) -> Column:
    return np.concatenate(list(map(predictor.predict, batches)))


def moved_by(predictions: Column, logits: Column | float) -> Column:
    raised = predictions * np.exp(np.clip(logits, -30, 30))
    return np.asarray(raised / (1 - predictions + raised))


def scales(size: int) -> Iterator[int]:
    while size >= _FEWEST_EXAMPLES:
        yield size
        size //= 4


def odds_apart(one: float, other: float) -> float:
    """The factor, 1 or more, between the odds of two rates."""
    odds = [(rate + _EPSILON) / (1 - rate + _EPSILON) for rate in (one, other)]
    return max(odds) / min(odds)


def progressive_of(batches: list[EvidenceBatch]) -> Column:
    return np.concatenate([batch.predictions for batch in batches], dtype=np.float64)
