"""The prediction that impressions carry, judged beside ours on the same examples."""

import logging
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Examples, Floats
from stream_ftrl.config.events import WHOLE_EVENT, FeatureSettings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.metrics.quality import Curve, Difference, Evaluator, Quality, difference

log = logging.getLogger(__name__)

_FIRST_SAMPLE = 100


class LoggedComparison(NamedTuple):
    """On the examples that have both predictions."""

    qualities: dict[str, Quality]
    """Of the `logged` predictions and of `ours`."""
    difference: Difference
    """Of ours from the logged."""


class LoggedPredictions:
    def __init__(self, path: str, window: int) -> None:
        number = {path: FeatureSettings(kind="number", transform="none")}
        self._path, self._hasher = path, Hasher(FeatureSpec(path=WHOLE_EVENT, fields=number))
        self._evaluators = {"logged": Evaluator(window), "ours": Evaluator(window)}
        self._curves = {name: Curve() for name in self._evaluators}
        self._seen = self._usable = 0
        self._warned = False

    def add(self, examples: Examples, ours: Floats) -> None:
        """`ours` is NaN for an example that came before any model."""
        found, parse_errors = self._hasher.hash(examples.values)
        theirs = np.zeros(examples.size, np.float32)
        theirs[np.diff(found.with_blanks(parse_errors).starts) > 0] = found.values
        usable = (theirs > 0) & (theirs <= 1)
        both = usable & ~np.isnan(ours)
        for name, predictions in {"logged": theirs, "ours": ours}.items():
            for score in (self._evaluators[name], self._curves[name]):
                score.add(examples.labels[both], examples.weights[both], predictions[both])
        self._seen, self._usable = self._seen + examples.size, self._usable + int(usable.sum())
        if not self._warned and self._seen > max(_FIRST_SAMPLE, 2 * self._usable):
            self._warned = True
            log.warning(
                "only %d of %d examples have a number above 0 and up to 1 at %r, and the others "
                "are left out of the comparison. Check impressions.logged_prediction.",
                *(self._usable, self._seen, self._path),
            )

    def overall(self) -> LoggedComparison:
        qualities = {name: each.overall() for name, each in self._evaluators.items()}
        return LoggedComparison(qualities, difference(self._curves["ours"], self._curves["logged"]))

    def recent(self) -> LoggedComparison:
        curves = {name: Curve() for name in self._evaluators}
        for name, each in self._evaluators.items():
            curves[name].add(*each.window())
        qualities = {name: each.recent() for name, each in self._evaluators.items()}
        return LoggedComparison(qualities, difference(curves["ours"], curves["logged"]))
