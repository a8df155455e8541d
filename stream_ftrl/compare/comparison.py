"""Trains many variants on one pass of examples. All are judged on the same ones."""

import logging
import math
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from stream_ftrl.batches import LabelledRows
from stream_ftrl.compare.baselines.learner import Baseline
from stream_ftrl.compare.plots import Curve
from stream_ftrl.compare.variants import Variant
from stream_ftrl.compare.verdict import Difference, difference
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.evaluation.quality import Evaluator
from stream_ftrl.evaluation.served import LabelDelay
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.join.sampling import importance
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import Questions
from stream_ftrl.training.learner import LearntBatch

log = logging.getLogger(__name__)

NEAR = 1.005  # a loss within this factor of the best counts as reaching it
_MOST_CURVES = 10


class _TrainedVariant:
    def __init__(self, variant: Variant, table: ModelSettings) -> None:
        self.variant, self.curve, self._evaluator = variant, Curve(), Evaluator(1)
        self.stored_rate: float | None = None
        """Set if the examples were sampled at a lower rate than this variant's."""
        settings = variant.learner
        self.learner = (
            Model(settings) if isinstance(settings, ModelSettings) else Baseline(settings, table)
        )

    def learn(self, rows: LabelledRows, asked: Questions) -> None:
        """It learns its own sample of the rows, and is judged on all that are asked."""
        # Stored examples may have been sampled more thinly than this variant would.
        weights = importance(rows.draws, self.variant.negative_rate)
        thinner = (weights > 0) & (rows.weights > weights)
        weights[thinner] = rows.weights[thinner]
        if thinner.any() and self.stored_rate is None:
            self.stored_rate = 1 / float(rows.weights[thinner][0])
        rows = rows._replace(weights=weights)
        if len(kept := np.flatnonzero(weights)) < rows.size:
            rows, asked = rows.take(kept), asked._replace(turns=kept.searchsorted(asked.turns))
        predictions = self.learner.learn_and_answer(rows, asked)[1].predictions
        for score in (self._evaluator, self.curve):
            score.add(asked.rows.labels, asked.rows.weights, predictions)

    def result(self) -> dict[str, Any]:
        if isinstance(self.learner, Model):
            stats = self.learner.stats()
            features, nonzero, clipped = stats.features, stats.nonzero_weights, 0
        else:
            weights, clipped = self.learner.weights(), self.learner.clipped
            features, nonzero = len(weights), int(np.count_nonzero(weights))
        quality = self._evaluator.overall()
        return {
            "family": self.variant.family,
            "setting": self.variant.setting,
            "log_loss": quality.log_loss,
            "auc": quality.auc,
            "calibration": quality.calibration,
            "features": features,
            "nonzero_weights": nonzero,
            "clipped": clipped,
        }


class _SameFeatures:
    """Variants that share their hashed rows."""

    def __init__(self, spec: FeatureSpec | None, trained: list[_TrainedVariant], lag: int) -> None:
        self._trained, self._hasher = trained, Hasher(spec) if spec else None
        self.delay = LabelDelay(lag) if lag else None
        self.name, self.checksum, self.unreadable = trained[0].variant.setting, 0, 0

    def observe(self, batch: LearntBatch) -> None:
        rows = batch.rows
        if self._hasher:
            features, faults = self._hasher.hash(batch.learnt.values)
            rows = rows._replace(features=features.with_blanks(faults))
            self.unreadable += int(np.count_nonzero(faults))
        for column in (rows.features.keys, rows.features.values, rows.features.interacts):
            self.checksum = zlib.crc32(column.data, self.checksum)
        asked = Questions(rows, np.arange(rows.size))
        if self.delay:
            rows, asked = self.delay.exchange(rows)
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda each: each.learn(rows, asked), self._trained))


class Comparison:
    def __init__(self, variants: Sequence[Variant], table: ModelSettings, lag: int = 0) -> None:
        """With a `lag`, labels are learnt that much later, and losses are served losses."""
        self._trained = [_TrainedVariant(variant, table) for variant in variants]
        specs = [variant.spec for variant in variants]
        self._groups = [
            _SameFeatures(spec, [t for t in self._trained if t.variant.spec == spec], lag)
            for at, spec in enumerate(specs)
            if specs.index(spec) == at
        ]

    def observe(self, batch: LearntBatch) -> None:
        for group in self._groups if batch.learnt.size else ():
            group.observe(batch)

    def differences(self) -> list[Difference]:
        """Each variant's from the first."""
        return [difference(each.curve, self._trained[0].curve) for each in self._trained]

    def results(self) -> list[dict[str, Any]]:
        if rates := [each.stored_rate for each in self._trained if each.stored_rate]:
            log.warning(
                "the examples were stored at sampling.negative_rate=%.3g, so %d variants with a "
                "higher rate have learnt at that one",
                *(rates[0], len(rates)),
            )
        if unreadable := max((group.unreadable for group in self._groups), default=0):
            log.warning(
                "%d examples do not fit a variant's kinds of features, and had none there",
                unreadable,
            )
        if self._groups and (delay := self._groups[0].delay):
            delay.warn_if_short()
        for one, other in combinations(self._groups, 2):
            if one.checksum == other.checksum != 0:
                log.warning(
                    "%s and %s give the same features on these events. "
                    "Check the field's name: `stream-ftrl check` lists those that events have.",
                    *(one.name, other.name),
                )
        return [each.result() for each in self._trained]

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """Every variant's learning curve, or if there are too many, that of each family's best."""
        shown = self._trained
        if len(shown) > _MOST_CURVES:
            worst_first = sorted(shown, key=lambda each: -each.result()["log_loss"])
            best = {each.variant.family: each for each in worst_first}
            shown = list(best.values())[-_MOST_CURVES:]
        return {
            f"{each.variant.family} {each.variant.setting}": each.curve.points() for each in shown
        }


def sweeps(results: Sequence[dict[str, Any]]) -> dict[str, list[tuple[float, float]]]:
    """Each family's (non-zero weights, log loss), from the sparsest up."""
    families: dict[str, list[tuple[float, float]]] = {}
    for result in results:
        point = result["nonzero_weights"], result["log_loss"]
        families.setdefault(result["family"], []).append(point)
    return {family: sorted(points) for family, points in families.items()}


def size_to_reach(points: Sequence[tuple[float, float]], loss: float) -> int | None:
    """The fewest non-zero weights at which a sweep has this loss, read off its line in the plot."""
    if points[0][1] <= loss:
        return round(points[0][0])
    for (small, worse), (large, better) in pairwise(points):
        if better <= loss:
            share, small = (worse - loss) / (worse - better), max(small, 1)
            return round(small * math.exp(share * math.log(max(large, 1) / small)))
    return None
