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


class Scores(NamedTuple):
    """What one model makes of some candidates, before those that no model reads are refused."""

    predictions: NDArray[np.float64]
    errors: dict[int, str]
    variances: NDArray[np.float64] | None
    """Of each logit, without what the candidates share. Only for a `Chooser` that explores."""
    doubts: Bools
    """The candidates of which the model may read nothing."""
    why_unread: Callable[[int], str | None]
    """Says of one of those what it has instead, or None if it is valid after all."""
    version: int

    def ranking(self) -> Ranking:
        """Return the ranking of this model alone."""
        refuse_unread([self])
        ranking = self.predictions.view(Ranking)
        ranking.errors = dict(sorted(self.errors.items()))
        ranking.version = self.version
        return ranking


class Apart(NamedTuple):
    """What one model makes of several requests, with an element for each context and candidate."""

    predictions: NDArray[np.float64]
    variances: NDArray[np.float64] | None
    needs_context: Bools
    """The events whose figures are not right until their request is scored alone."""
    doubts: Bools


def refuse_unread(by_model: Sequence[Scores]) -> None:
    """Give the candidates that no model reads an error, and no prediction."""
    doubts = reduce(np.logical_and, [scores.doubts for scores in by_model])
    for index in doubts.nonzero()[0].tolist():
        causes = [scores.why_unread(index) for scores in by_model]
        if all(causes):
            for scores, cause in zip(by_model, causes, strict=True):
                scores.predictions[index] = np.nan
                scores.errors.setdefault(index, cause or "")
