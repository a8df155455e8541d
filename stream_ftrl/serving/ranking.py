"""A model's answer for some candidates, and the refusal of those that no model reads."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools


class Ranking(np.ndarray[tuple[int], np.dtype[np.float64]]):
    """The chance of a click for each candidate, in order. NaN for one that cannot be scored."""

    errors: Mapping[int, str] = MappingProxyType({})
    """By a candidate's index: why it has no prediction."""
    version: int = 0
    variances: NDArray[np.float64] | None = None
    """Of each logit, without what the candidates share. Only for a `Chooser` that explores."""


class Scores(NamedTuple):
    """What one model makes of some candidates, before those that no model reads are refused."""

    predictions: NDArray[np.float64]
    errors: dict[int, str]
    variances: NDArray[np.float64] | None
    doubts: Bools
    """The candidates of which the model may read nothing."""
    why_unread: Callable[[int], str | None]
    """Says of one of those what it has instead, or None if it is valid after all."""
    version: int

    def ranking(self) -> Ranking:
        """Return the ranking of this model alone."""
        return rankings([self])[0]


def rankings(by_model: Sequence[Scores]) -> list[Ranking]:
    """Return each model's ranking, in which the candidates that no model reads are refused."""
    doubts = reduce(np.logical_and, [scores.doubts for scores in by_model])
    for index in doubts.nonzero()[0].tolist():
        causes = [scores.why_unread(index) for scores in by_model]
        if all(causes):
            for scores, cause in zip(by_model, causes, strict=True):
                scores.predictions[index] = np.nan
                scores.errors.setdefault(index, cause or "")
    results = []
    for scores in by_model:
        ranking = scores.predictions.view(Ranking)
        ranking.errors = dict(sorted(scores.errors.items()))
        ranking.version = scores.version
        ranking.variances = scores.variances
        results.append(ranking)
    return results
