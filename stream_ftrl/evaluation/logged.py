"""The prediction that impressions carry, judged beside ours on the same examples."""

import logging

import numpy as np

from stream_ftrl.batches import Examples, Floats
from stream_ftrl.config.events import WHOLE_EVENT, FeatureSettings
from stream_ftrl.evaluation.quality import Evaluator, Quality
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher

log = logging.getLogger(__name__)

_FIRST_SAMPLE = 100


class LoggedPredictions:
    def __init__(self, path: str, window: int) -> None:
        number = {path: FeatureSettings(kind="number")}
        self._path, self._hasher = path, Hasher(FeatureSpec(path=WHOLE_EVENT, fields=number))
        self._evaluators = {"logged": Evaluator(window), "ours": Evaluator(window)}
        self._seen = self._usable = 0
        self._warned = False

    def add(self, examples: Examples, ours: Floats) -> None:
        found, faults = self._hasher.hash(examples.values)
        theirs = np.zeros(examples.size, np.float32)
        theirs[np.diff(found.with_blanks(faults).starts) > 0] = found.values
        usable = (theirs > 0) & (theirs <= 1)
        for evaluator, predictions in zip(self._evaluators.values(), (theirs, ours), strict=True):
            evaluator.add(examples.labels[usable], examples.weights[usable], predictions[usable])
        self._seen, self._usable = self._seen + examples.size, self._usable + int(usable.sum())
        if not self._warned and self._seen > max(_FIRST_SAMPLE, 2 * self._usable):
            self._warned = True
            log.warning(
                "only %d of %d examples have a number above 0 and up to 1 at %r, and the others "
                "are left out of the comparison. Check impressions.logged_prediction.",
                *(self._usable, self._seen, self._path),
            )

    def overall(self) -> dict[str, Quality]:
        return {name: each.overall() for name, each in self._evaluators.items()}

    def recent(self) -> dict[str, Quality]:
        return {name: each.recent() for name, each in self._evaluators.items()}
