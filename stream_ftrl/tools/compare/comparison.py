"""Trains many variants on one pass of examples. All are judged on the same ones."""

import logging
import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from stream_ftrl.batches import Bools, Floats, LabelledRows
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.entries import picked
from stream_ftrl.events.features import FeatureSpec, field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.names import Names
from stream_ftrl.events.schema import Schema
from stream_ftrl.join.rules import importance
from stream_ftrl.metrics.quality import Curve, Difference, Quality, difference
from stream_ftrl.metrics.recent import RecentExamples
from stream_ftrl.metrics.sample import SampleEvaluator
from stream_ftrl.metrics.status import Status
from stream_ftrl.model.history import new_history
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import PredictionRequests, Predictions
from stream_ftrl.tools.compare.baselines import Baseline
from stream_ftrl.tools.compare.variants import Variant
from stream_ftrl.tools.inputs import PassInput
from stream_ftrl.tools.served import Arrivals, PublishSchedule, Round, ServedVersions
from stream_ftrl.tools.trials import NO_PREDICTIONS, Lineup, Score, Trial, last_batch
from stream_ftrl.trainer.featurizer import Featurizer, HashedBatch
from stream_ftrl.trainer.leaks import LeakWatch
from stream_ftrl.trainer.learner import Learner, LearntBatch, Restored
from stream_ftrl.trainer.positions import (
    PlaceCounts,
    Placed,
    Positions,
    absence_keys,
    declared_positions,
)

log = logging.getLogger(__name__)

NEAR = 1.005  # a loss within this factor of the best counts as reaching it
_MOST_CURVES = 10


class TrainedVariant:
    """A variant's model and scores. It learns its own sample, and is judged on all the rows."""

    def __init__(
        self,
        variant: Variant,
        restored: Restored | None,
        schedule: PublishSchedule | None,
        table_rate: float | None = None,
    ) -> None:
        """`table_rate` is the rate at which a table was sampled, whose rows have own weights."""
        self.variant = variant
        self._table_rate = table_rate
        self._progressive = Score(SampleEvaluator(), Curve())
        self._served = Score(SampleEvaluator(), Curve()) if schedule else None
        self.stored_rate: float | None = None
        """Set if the examples were sampled at a lower rate than this variant's."""
        self.learner: Learner | None = None
        self._model: Model | Baseline
        versions = None
        if variant.baseline:
            self._model = Baseline(variant.baseline, variant.settings.model)
            self._history = new_history(variant.settings)
        else:
            self.learner = Learner(variant.settings, (), restored)
            self._model = self.learner.model
            self._history = self._model.history
            if schedule:
                versions = ServedVersions(self._model, schedule)
        self.trial = Trial(
            learn=versions.learn if versions else self._learn_plainly,
            served=self._served or self._progressive,
            progressive=self._progressive if self._served else None,
            serve=versions.serve if versions else None,
            own_round=lambda shared: self._sampled(shared).with_history(self._history),
        )

    @property
    def judged(self) -> int:
        """How many served predictions have been scored."""
        return self._served.evaluator.overall().examples if self._served else 0

    @property
    def was_served(self) -> bool:
        return self.judged > 0

    def progressive_quality(self) -> Quality:
        return self._progressive.evaluator.overall()

    @property
    def curve(self) -> Curve:
        return self._headline.curve

    def difference_from(self, first: "TrainedVariant") -> Difference:
        """Compare the two on the requested predictions, which alone are of the same rows."""
        return difference(*((each._served or each._progressive).curve for each in (self, first)))

    @property
    def loss(self) -> float:
        return self._headline.evaluator.overall().log_loss

    @property
    def _headline(self) -> Score:
        return self._served if self._served and self.was_served else self._progressive

    def _learn_plainly(self, whole: Round) -> tuple[Floats, Predictions]:
        """Learn a round, and make the predictions that it requests."""
        return self._model.learn_and_predict(whole.due, whole.prediction_requests)

    def _sampled(self, shared: Round) -> Round:
        """Return the round without the rows that this variant's sampling drops."""
        due = shared.due._replace(weights=self._weights(shared.due))
        learnt = np.flatnonzero(due.weights)
        requested, turns = shared.prediction_requests
        if (early := shared.early).any():
            weights = np.where(early, self._weights(requested), requested.weights)
            requested = requested._replace(weights=weights)
        asked = np.flatnonzero(requested.weights)
        if len(learnt) < due.size:
            turns = learnt.searchsorted(turns)
        return Round(
            due=picked(due, learnt),
            prediction_requests=PredictionRequests(picked(requested, asked), turns[asked]),
            roles=shared.roles[asked],
            strides=shared.strides[asked],
        )

    def _weights(self, rows: LabelledRows) -> Floats:
        """Return the rows' importance weights. Stored examples may be sampled more thinly."""
        weights = importance(rows.draws, self.variant.settings.sampling.negative_rate)
        if self._table_rate:
            return rows.weights / importance(rows.draws, self._table_rate) * weights
        thinner = (weights > 0) & (rows.weights > weights)
        weights[thinner] = rows.weights[thinner]
        if thinner.any() and self.stored_rate is None:
            self.stored_rate = 1 / float(rows.weights[thinner][0])
        return weights

    def result(self) -> dict[str, Any]:
        if isinstance(self._model, Model):
            stats = self._model.stats()
            features = stats.features
            nonzero = stats.nonzero_weights
            clipped = 0
        else:
            weights = self._model.weights()
            features = len(weights)
            nonzero = int(np.count_nonzero(weights))
            clipped = self._model.clipped
        scores = {"served_": self._served, "": self._progressive}
        qualities = {prefix: each.evaluator.overall() for prefix, each in scores.items() if each}
        return {
            "family": self.variant.family,
            "setting": self.variant.setting,
            **{
                prefix + name: getattr(quality, name)
                for prefix, quality in qualities.items()
                for name in ("log_loss", "auc", "calibration")
            },
            **({"served_judged": self.judged} if self._served else {}),
            "features": features,
            "nonzero_weights": nonzero,
            "clipped": clipped,
        }


class _SameFeatures:
    """Variants that share their hashed rows."""

    def __init__(
        self, trained: list[TrainedVariant], schedule: PublishSchedule | None, rehash: bool
    ) -> None:
        """With `rehash`, their features are not those of the pass."""
        self.lineup = Lineup([each.trial for each in trained], schedule)
        self.name = trained[0].variant.setting
        self.unreadable = 0
        settings = trained[0].variant.settings
        spec = FeatureSpec.of(settings)
        self.checksum = 0
        self.with_history: set[str] = set()
        """The fields with history that have occurred."""
        self._spec = spec
        self._hasher = Hasher(spec, absence_keys(settings)) if rehash else None
        self._names = Names(spec, settings.features)
        self._recent = RecentExamples()
        self.leaks = LeakWatch(settings, self._names.field, self._recent)
        """It stays empty without `rehash`, since the pass looks for leaks in its own features."""

    def submit(self, batch: HashedBatch, at_first: Bools) -> None:
        """Start the variants on a batch."""
        rows = batch.rows
        if self._hasher:
            features, parse_errors = self._hasher.hash(batch.examples.values)
            rows = rows._replace(features=features.with_blanks(parse_errors))
            self.unreadable += int(np.count_nonzero(parse_errors))
            self._names.learn_fields(batch.examples.values, rows.features)
            self._recent.add(rows)
            self.leaks.follow()
        for column in (rows.features.keys, rows.features.values, rows.features.interacts):
            self.checksum = zlib.crc32(column.data, self.checksum)
        for name in set(self._spec.with_history) - self.with_history:
            if field_id(name) in rows.features.fields:
                self.with_history.add(name)
        self.lineup.submit(Arrivals(rows, at_first, batch.examples.early))


class Comparison:
    """Stands in a pipeline where one learner would, and trains all the variants."""

    def __init__(self, settings: Settings, variants: Sequence[Variant], source: PassInput) -> None:
        self.featurizer = Featurizer(settings, source.skips)
        self.schema: Schema = {}
        self.examples = 0
        # A baseline has no fresh layer, so beside one nobody gets it.
        with_layer = not any(variant.baseline for variant in variants)
        readings = [
            (FeatureSpec.of(each.settings), absence_keys(each.settings)) for each in variants
        ]
        trained: dict[int, TrainedVariant] = {}
        self._groups = []
        rate = settings.sampling.negative_rate if source.is_table else None
        for first in sorted(set(map(readings.index, readings))):
            schedule = source.schedule(variants[first].settings, with_layer)
            own = {
                at: TrainedVariant(variant, source.restored(variant.settings), schedule, rate)
                for at, variant in enumerate(variants)
                if readings[at] == readings[first]
            }
            rehash = readings[first] != (self.featurizer.spec, self.featurizer.absences)
            self._groups.append(_SameFeatures(list(own.values()), schedule, rehash))
            trained |= own
        self._trained = [trained[at] for at in range(len(variants))]
        self._positions = self._shared_positions()

    def _shared_positions(self) -> Positions:
        """Return the positions that any variant declares, so that all are judged alike."""
        declared: dict[str, FeatureSettings] = {}
        counts: dict[str, PlaceCounts] = {}
        for each in reversed(self._trained):
            declared |= declared_positions(each.variant.settings)
            if each.learner:
                counts |= each.learner.positions.counts
        return Positions(self.featurizer.spec, declared, counts)

    @property
    def served(self) -> bool:
        """Whether variants are judged by the served loss."""
        return self._trained[0].was_served

    @property
    def sample(self) -> tuple[int, int] | None:
        """How many examples the served loss has judged, and of how many. None if that is all."""
        schedule = self._groups[0].lineup.schedule
        examples = schedule.sampler.examples_at_first if schedule else 0
        judged = self._trained[0].judged
        return (judged, examples) if judged != examples else None

    def with_history(self, batch: HashedBatch) -> HashedBatch:
        """Return the batch as it is, since each variant counts its own sample."""
        return batch

    def place(self, batch: HashedBatch) -> Placed:
        """Find where the examples stood, and start every variant on them."""
        placed = self._positions.follow(batch.examples, batch.features, self.schema)
        for group in self._groups if batch.examples.size else ():
            group.submit(batch, placed.at_first)
        return placed

    def learn(self, batch: HashedBatch, placed: Placed) -> LearntBatch:
        """Return the batch for the observers. `place` has started the variants on it."""
        if not batch.examples.size:
            return last_batch(NO_PREDICTIONS)
        self.examples += batch.examples.size
        predicted = [group.lineup.result() for group in self._groups]
        return predicted[0].of(batch.examples, batch.features, placed.at_first)

    def measure(self, batch: LearntBatch) -> None:
        """Do nothing, since each trial keeps its own scores."""

    def describe(self, status: Status) -> Status:
        """Return the status with the figures of the first variant."""
        first = self._trained[0]
        model = first.learner.model.stats() if first.learner else None
        return replace(status, model=model, quality=first.progressive_quality())

    def finish(self) -> LearntBatch:
        predicted = [group.lineup.finish() for group in self._groups]
        return last_batch(predicted[0])

    def close(self) -> None:
        for group in self._groups:
            group.lineup.close()

    def check(self) -> None:
        """Refuse a leak in any variant's features, and warn of what makes the comparison unfair."""
        for group in self._groups:
            group.leaks.finish()
        if learners := [each.learner for each in self._trained if each.learner]:
            learners[0].warn_of_many_fields()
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
        for one, other in combinations(self._groups, 2):
            if one.checksum == other.checksum != 0 and one.with_history == other.with_history:
                log.warning(
                    "%s and %s give the same features on these events. "
                    "Check the field's name: `stream-ftrl check` lists those that events have.",
                    *(one.name, other.name),
                )

    def results(self) -> list[dict[str, Any]]:
        """Each variant's figures, and its difference from the first."""
        first, *others = self._trained
        return [
            first.result() | dict.fromkeys(Difference._fields),
            *(each.result() | each.difference_from(first)._asdict() for each in others),
        ]

    def curves(self) -> dict[str, Curve]:
        """Every variant's learning curve, or if there are too many, that of each family's best."""
        shown = self._trained
        if len(shown) > _MOST_CURVES:
            worst_first = sorted(shown, key=lambda each: -each.loss)
            best = {each.variant.family: each for each in worst_first}
            shown = list(best.values())[-_MOST_CURVES:]
        return {f"{each.variant.family} {each.variant.setting}": each.curve for each in shown}

    def sweeps(self) -> dict[str, list[tuple[float, float]]]:
        """Each family's (non-zero weights, log loss), from the sparsest up."""
        families: dict[str, list[tuple[float, float]]] = {}
        for each in self._trained:
            point = each.result()["nonzero_weights"], each.loss
            families.setdefault(each.variant.family, []).append(point)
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
