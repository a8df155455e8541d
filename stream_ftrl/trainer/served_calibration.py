"""The calibration of the version that is being served, with all its corrections.

The model can be right while scorers get something else: behind a shut gate, in a freeze, or for a
held slice. So the served version predicts the examples too, as their labels arrive.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from stream_ftrl.batches import Examples, Floats
from stream_ftrl.clock import Clock, Timer
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.metrics.quality import Quality, SliceQuality
from stream_ftrl.metrics.slices import NAMED, Slices
from stream_ftrl.metrics.status import Status
from stream_ftrl.serving.served_model import ServedModel
from stream_ftrl.snapshots.weights.log import PublishedVersion
from stream_ftrl.trainer.learner import LearntBatch

Figures = TypeVar("Figures", Quality, SliceQuality)

_ROWS_PER_SECOND = 4096  # more are left out, so that this takes little of the main thread's time
_ENOUGH_CLICKS = 500


class ServedCalibration:
    """Sums up predicted and observed clicks, over about `metrics.window` of the judged examples."""

    def __init__(
        self, settings: Settings, served: Callable[[], PublishedVersion | None], clock: Clock
    ) -> None:
        self._served = served
        self._loaded: tuple[PublishedVersion, ServedModel] | None = None
        self._window = settings.metrics.window
        self._predicted = 0.0
        self._clicks = 0.0
        spec = FeatureSpec.of(settings)
        self._slices = {name: Slices(name, spec, self._window) for name in settings.metrics.slices}
        self._second = Timer(SECOND, clock)
        self._rows_left = _ROWS_PER_SECOND

    def observe(self, batch: LearntBatch) -> None:
        """Judge the served version on those of the examples that it has not learnt."""
        if self._second.due():
            self._rows_left = _ROWS_PER_SECOND
        served = self._served()
        if not (served and self._rows_left):
            return
        unlearnt = batch.learnt.watermarks >= (served.manifest.clock or 0)
        rows = np.flatnonzero(unlearnt)[: self._rows_left]
        if not len(rows):
            return
        self._rows_left -= len(rows)
        examples = batch.learnt.take(rows)
        predictions = self._predict(served, examples)

        known = ~np.isnan(predictions)
        weights = examples.weights[known]
        decay = math.exp(-len(rows) / self._window)
        self._predicted = self._predicted * decay + float((weights * predictions[known]).sum())
        self._clicks = self._clicks * decay + float((weights * examples.labels[known]).sum())
        if self._slices:
            features = batch.features.take(rows)
            for slices in self._slices.values():
                slices.add(examples, features, predictions)

    def describe(self, status: Status) -> Status:
        """Return the status with these calibrations in place of the progressive ones."""
        if not (status.quality and self._clicks):
            return status
        shifted = status.weights.shifted if status.weights else ()
        by_field = {}
        for name, progressive in status.slices.items():
            served = self._slices[name].recent(shifted, most=NAMED)
            by_field[name] = dict(progressive) | {
                value: _as_served(progressive[value], figures.calibration, figures.clicks)
                for value, figures in served.items()
                if value in progressive
            }
        quality = _as_served(status.quality, self._predicted / self._clicks, self._clicks)
        return replace(status, quality=quality, slices=by_field)

    def _predict(self, served: PublishedVersion, examples: Examples) -> Floats:
        """Predict as a scorer does, with the version's own features. NaN where it would refuse."""
        if not self._loaded or self._loaded[0] is not served:
            self._loaded = served, ServedModel(served.version)
        _, model = self._loaded
        predictions, _ = model.predict(examples.values)
        return predictions.astype(np.float32)


def _as_served(progressive: Figures, calibration: float, clicks: float) -> Figures:
    """Return the figures with the served calibration, unless too few clicks are behind it yet.

    Alerts tell noise by the figures' own count of clicks, which may be from before a restart.
    """
    if clicks < min(progressive.clicks / 2, _ENOUGH_CLICKS):
        return progressive
    return progressive._replace(calibration=calibration)
