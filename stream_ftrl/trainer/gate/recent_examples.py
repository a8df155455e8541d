"""The recent examples that the gate judges by, and the statistics of them.

One thread adds while another reads. There is no lock: what is shared is a tuple that is replaced
and never changed, and each attribute has one thread that writes it.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Features, Floats, LabelledRows
from stream_ftrl.metrics.quality import losses
from stream_ftrl.model.calibration import LearntRows, expected_weights
from stream_ftrl.serving.predictor import Predictor

_CLICKS = 1000  # enough to compare two losses to about a percent
_MOST_EXAMPLES = 250_000
_EXAMPLES_A_CLICK = _MOST_EXAMPLES // _CLICKS
_SMALL_BATCH = 512  # smaller ones are joined, so that a trickle does not leave a long list

SIGMAS = 4.0  # by chance about once in 30,000 looks
_FEWEST_EXAMPLES = 50
_EPSILON = 1e-7

Column: TypeAlias = NDArray[np.float64]


class RecentBatch(NamedTuple):
    first: int
    """How many examples had been added before this batch."""
    clicks: int
    rows: LabelledRows
    as_served: Features
    """The same examples, hashed as the served version hashes them."""
    predictions: Floats
    """Progressive: each was made before its example was learnt."""

    @property
    def stop(self) -> int:
        return self.first + self.rows.size

    def only(self, kept: Bools) -> "RecentBatch":
        if kept.all():
            return self
        indexes = np.flatnonzero(kept)
        rows = self.rows.take(indexes)
        return RecentBatch(
            first=self.stop - rows.size,
            clicks=int(rows.labels.sum()),
            rows=rows,
            as_served=self.as_served.take(indexes),
            predictions=self.predictions[kept],
        )


class RecentExamples:
    def __init__(self, min_clicks: int) -> None:
        self._wanted_clicks = max(_CLICKS, min_clicks)
        self._batches: tuple[RecentBatch, ...] = ()
        self._totals, self._random = np.zeros(2), np.random.default_rng(0)
        """Recent clicks and examples."""
        self._forgotten = 0

    @property
    def seen(self) -> int:
        batches = self._batches
        return batches[-1].stop if batches else 0

    def add(self, rows: LabelledRows, as_served: Features, predictions: Floats) -> None:
        clicks = int(rows.labels.sum())
        new = RecentBatch(self.seen, clicks, rows, as_served, predictions)
        self._totals = self._totals * math.exp(-clicks / _CLICKS) + (clicks, rows.size)
        if (thinning := int(self._totals[1] / (self._totals[0] + 1) / _EXAMPLES_A_CLICK)) > 1:
            # Where clicks are this rare, a sample of the others lets enough of them fit.
            weights = (np.where(rows.labels, 1, thinning) * rows.weights).astype(np.float32)
            drawn = rows.labels | (self._random.random(rows.size) * thinning < 1)
            new = (
                new._replace(rows=rows._replace(weights=weights))
                .only(drawn)
                ._replace(first=new.first)
            )
        if not new.rows.size:
            return
        batches = list(self._batches)
        last = batches[-1] if batches else None
        if last and last.first >= self._forgotten and new.stop - last.first <= _SMALL_BATCH:
            new = _joined([batches.pop(), new])
        kept, clicks = [new], new.clicks
        while batches and self._wants_more(clicks, new.stop - kept[-1].first):
            kept.append(batches.pop())
            clicks += kept[-1].clicks
        self._batches = tuple(reversed(kept))

    def _wants_more(self, clicks: int, examples: int) -> bool:
        return clicks < self._wanted_clicks and examples < _MOST_EXAMPLES

    def forget(self) -> None:
        """Judge only by what is added from now on."""
        self._forgotten = self.seen

    def batches(self) -> list[RecentBatch]:
        return [batch for batch in self._batches if batch.first >= self._forgotten]


def _joined(batches: Sequence[RecentBatch]) -> RecentBatch:
    return RecentBatch(
        batches[0].first,
        sum(batch.clicks for batch in batches),
        LabelledRows.joined([batch.rows for batch in batches]),
        Features.joined([batch.as_served for batch in batches]),
        np.concatenate([batch.predictions for batch in batches]),
    )


class LabelSample(NamedTuple):
    """The labels and importance weights of some examples, oldest first."""

    labels: Column
    weights: Column

    @classmethod
    def of(cls, batches: list[RecentBatch]) -> Self:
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
        """Return the logit offset that undoes a model's gain from having learnt these rows."""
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


def progressive_of(batches: list[RecentBatch]) -> Column:
    return np.concatenate([batch.predictions for batch in batches], dtype=np.float64)
