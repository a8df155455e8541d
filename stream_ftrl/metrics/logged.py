"""Compares our predictions with those of the logged model, on the same examples.

An impression may carry the prediction of the model that served it, at the path in
`impressions.logged_prediction`. An example counts only if it has both predictions.
"""

import logging
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Examples, Floats, Ints
from stream_ftrl.config.events import WHOLE_EVENT, FeatureSettings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.metrics.quality import Curve, Difference, Evaluator, Quality, difference

log = logging.getLogger(__name__)

_EXAMPLES_BEFORE_WARNING = 100  # fewer say too little about whether the path is right


class LoggedComparison(NamedTuple):
    """How both models did, on the examples that have both predictions."""

    qualities: dict[str, Quality]
    """Of the `logged` predictions and of `ours`."""
    difference: Difference
    """Of ours from the logged."""


class LoggedPredictions:
    """Reads the logged prediction of each example, and evaluates it beside ours."""

    def __init__(self, path: str, window: int) -> None:
        self._path = path
        # A hasher with one plain number as its only feature reads that number from each event.
        number = {path: FeatureSettings(kind="number", transform="none")}
        self._hasher = Hasher(FeatureSpec(path=WHOLE_EVENT, fields=number))
        self._evaluators = {"logged": Evaluator(window), "ours": Evaluator(window)}
        self._curves = {name: Curve() for name in self._evaluators}
        self._seen = 0
        self._usable = 0
        self._warned = False

    def add(self, examples: Examples, ours: Floats, strides: Ints | None = None) -> None:
        """Evaluate both predictions of a batch. `ours` is NaN where there was no model yet.

        With the `strides` of a sample, both are judged by that sample alone.
        """
        if strides is None:
            strides = np.ones(examples.size, np.int64)
        else:
            sample = np.flatnonzero(strides)
            examples = examples.take(sample)
            ours = ours[sample]
            strides = strides[sample]
        theirs = self._read(examples)
        usable = (theirs > 0) & (theirs <= 1)
        both = usable & ~np.isnan(ours)
        labels = examples.labels[both]
        weights = examples.weights[both]
        stands_for = weights * strides[both].astype(np.float32)
        for name, predictions in {"logged": theirs[both], "ours": ours[both]}.items():
            self._evaluators[name].add(labels, stands_for, predictions)
            self._curves[name].add(labels, weights, predictions, strides[both])
        self._seen += examples.size
        self._usable += int(usable.sum())
        self._warn_if_most_are_unusable()

    def overall(self) -> LoggedComparison:
        """Return the comparison over all examples so far."""
        qualities = {name: each.overall() for name, each in self._evaluators.items()}
        return LoggedComparison(qualities, difference(self._curves["ours"], self._curves["logged"]))

    def recent(self) -> LoggedComparison:
        """Return the comparison over the last `window` examples."""
        curves = {name: Curve() for name in self._evaluators}
        for name, each in self._evaluators.items():
            curves[name].add(*each.window())
        qualities = {name: each.recent() for name, each in self._evaluators.items()}
        return LoggedComparison(qualities, difference(curves["ours"], curves["logged"]))

    def _read(self, examples: Examples) -> Floats:
        """Return each example's logged prediction, or 0 where it has none."""
        found, parse_errors = self._hasher.hash(examples.values)
        has_number = np.diff(found.with_blanks(parse_errors).starts) > 0
        predictions = np.zeros(examples.size, np.float32)
        predictions[has_number] = found.values
        return predictions

    def _warn_if_most_are_unusable(self) -> None:
        if not self._warned and self._seen > max(_EXAMPLES_BEFORE_WARNING, 2 * self._usable):
            self._warned = True
            log.warning(
                "only %d of %d examples have a number above 0 and up to 1 at %r, and the others "
                "are left out of the comparison. Check impressions.logged_prediction.",
                self._usable,
                self._seen,
                self._path,
            )
