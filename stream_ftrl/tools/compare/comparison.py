"""Trains many variants on one pass of examples. All are judged on the same ones."""

import logging
import math
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import combinations, pairwise
from typing import Any, Protocol

import numpy as np

from stream_ftrl.batches import Bools, Floats, LabelledRows
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.names import FieldNames
from stream_ftrl.join.rules import importance
from stream_ftrl.join.workers.merger import MergedFeed
from stream_ftrl.metrics.quality import Curve, Difference, Evaluator, difference
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import PredictionRequests
from stream_ftrl.tools.compare.baselines import Baseline
from stream_ftrl.tools.compare.variants import Variant
from stream_ftrl.tools.inputs import LogSpan, TableRows, open_log, open_table
from stream_ftrl.tools.passes import replay, warn_nothing_served
from stream_ftrl.tools.served import PassLearner, PublishSchedule, Round, ServedVersions
from stream_ftrl.trainer.field_checks import LeakWatch
from stream_ftrl.trainer.learner import Learner, LearntBatch, Restored

log = logging.getLogger(__name__)

# MERGED: One variant of a comparison, as it learns and is judged.


class _Score:
    def __init__(self) -> None:
        self.evaluator, self.curve = Evaluator(1), Curve()

    def add(self, rows: LabelledRows, predictions: Floats, own: Bools | slice) -> None:
        for each in (self.evaluator, self.curve):
            each.add(rows.labels[own], rows.weights[own], predictions[own])


class TrainedVariant:
    def __init__(
        self,
        variant: Variant,
        restored: Restored | None,
        schedule: PublishSchedule | None,
        whole: bool,
    ) -> None:
        """If `whole`, it is served as `run` would serve it, and not by its weights alone."""
        self.variant, self._progressive = variant, _Score()
        self._served = _Score() if schedule else None
        self.stored_rate: float | None = None
        """Set if the examples were sampled at a lower rate than this variant's."""
        self._learner: Model | Baseline
        self._versions: ServedVersions | None = None
        if variant.baseline:
            self._learner = Baseline(variant.baseline, variant.settings.model)
        else:
            learner = Learner(variant.settings, (), restored)
            self._learner = learner.model
            if schedule and whole:
                self._versions = ServedVersions(learner.model, learner.bias_calibration, schedule)

    @property
    def was_served(self) -> bool:
        return bool(self._served and self._served.evaluator.overall().examples)

    @property
    def curve(self) -> Curve:
        return self._headline.curve

    def difference_from(self, first: "TrainedVariant") -> Difference:
        """Only the rows that were asked are the same for all variants."""
        return difference(*((each._served or each._progressive).curve for each in (self, first)))

    @property
    def loss(self) -> float:
        return self._headline.evaluator.overall().log_loss

    @property
    def _headline(self) -> _Score:
        return self._served if self._served and self.was_served else self._progressive

    def play(self, shared: Round) -> None:
        """It learns its own sample of the rows, and is judged on all that are asked."""
        own = self._sampled(shared)
        if self._versions:
            progressive, answers = self._versions.play(own)
        else:
            progressive, (answers, _) = self._learner.learn_and_predict(
                own.due, own.prediction_requests
            )
        (self._served or self._progressive).add(own.prediction_requests.rows, answers, own.judged)
        if self._served:
            self._progressive.add(own.due, progressive, slice(None))

    def _sampled(self, shared: Round) -> Round:
        due, (asked, turns), early, judged = shared
        due = due._replace(weights=self._weights(due))
        if len(kept := np.flatnonzero(due.weights)) < due.size:
            due, turns = due.take(kept), kept.searchsorted(turns)
        if early.any():
            asked = asked._replace(weights=np.where(early, self._weights(asked), asked.weights))
            if len(kept := np.flatnonzero(asked.weights)) < asked.size:
                asked, turns, early, judged = (
                    asked.take(kept),
                    turns[kept],
                    early[kept],
                    judged[kept],
                )
        return Round(due, PredictionRequests(asked, turns), early, judged)

    def _weights(self, rows: LabelledRows) -> Floats:
        """Stored examples may have been sampled more thinly than this variant would."""
        weights = importance(rows.draws, self.variant.settings.sampling.negative_rate)
        thinner = (weights > 0) & (rows.weights > weights)
        weights[thinner] = rows.weights[thinner]
        if thinner.any() and self.stored_rate is None:
            self.stored_rate = 1 / float(rows.weights[thinner][0])
        return weights

    def result(self) -> dict[str, Any]:
        if isinstance(self._learner, Model):
            stats = self._learner.stats()
            features, nonzero, clipped = stats.features, stats.nonzero_weights, 0
        else:
            weights, clipped = self._learner.weights(), self._learner.clipped
            features, nonzero = len(weights), int(np.count_nonzero(weights))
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
            "features": features,
            "nonzero_weights": nonzero,
            "clipped": clipped,
        }


NEAR = 1.005  # a loss within this factor of the best counts as reaching it
_MOST_CURVES = 10


class Start(Protocol):
    def restored(self, settings: Settings) -> Restored | None: ...

    def schedule(self, settings: Settings, with_layer: bool) -> PublishSchedule | None: ...


class _SameFeatures:
    """Variants that share their hashed rows."""

    def __init__(
        self,
        trained: list[TrainedVariant],
        hasher: Hasher | None,
        schedule: PublishSchedule | None,
    ) -> None:
        self._trained, self._hasher, self._schedule = trained, hasher, schedule
        self.name, self.checksum, self.unreadable = trained[0].variant.setting, 0, 0
        if hasher:  # the pass itself looks for leaks in the features that it hashes
            settings = trained[0].variant.settings
            self._names = FieldNames(hasher, settings.features)
            self._leaks = LeakWatch(settings, self._names.of)

    def observe(self, batch: LearntBatch) -> None:
        rows = batch.rows
        if self._hasher:
            features, parse_errors = self._hasher.hash(batch.learnt.values)
            rows = rows._replace(features=features.with_blanks(parse_errors))
            self.unreadable += int(np.count_nonzero(parse_errors))
            self._names.observe(batch.learnt.values, rows.features)
            self._leaks.follow(rows)
        for column in (rows.features.keys, rows.features.values, rows.features.interacts):
            self.checksum = zlib.crc32(column.data, self.checksum)
        if self._schedule:
            self._play(self._schedule.rounds(rows))
        else:
            each = np.ones(rows.size, np.bool_)
            self._play([Round(rows, PredictionRequests(rows, np.arange(rows.size)), ~each, each)])

    def finish(self) -> None:
        if self._hasher:
            self._leaks.finish()
        self._play(self._schedule.last_rounds() if self._schedule else ())

    def _play(self, rounds: Iterable[Round]) -> None:
        with ThreadPoolExecutor(4) as threads:
            for each in rounds:
                list(threads.map(TrainedVariant.play, self._trained, [each] * len(self._trained)))


class Comparison:
    def __init__(self, settings: Settings, variants: Sequence[Variant], start: Start) -> None:
        # A baseline has neither recentring nor a fresh layer, so beside one nobody gets them.
        whole = not any(variant.baseline for variant in variants)
        specs = [FeatureSpec.of(variant.settings) for variant in variants]
        trained: dict[int, TrainedVariant] = {}
        self._groups = []
        for first in sorted(set(map(specs.index, specs))):
            spec, schedule = specs[first], start.schedule(variants[first].settings, whole)
            own = {
                at: TrainedVariant(variant, start.restored(variant.settings), schedule, whole)
                for at, variant in enumerate(variants)
                if specs[at] == spec
            }
            hasher = None if spec == FeatureSpec.of(settings) else Hasher(spec)
            self._groups.append(_SameFeatures(list(own.values()), hasher, schedule))
            trained |= own
        self._trained = [trained[at] for at in range(len(variants))]

    @property
    def served(self) -> bool:
        """Whether variants are judged by the served loss."""
        return self._trained[0].was_served

    def observe(self, batch: LearntBatch) -> None:
        for group in self._groups if batch.learnt.size else ():
            group.observe(batch)

    def finish(self) -> None:
        for group in self._groups:
            group.finish()
        self._warn()

    def _warn(self) -> None:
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
            if one.checksum == other.checksum != 0:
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

    def curves(self) -> dict[str, list[tuple[float, float]]]:
        """Every variant's learning curve, or if there are too many, that of each family's best."""
        shown = self._trained
        if len(shown) > _MOST_CURVES:
            worst_first = sorted(shown, key=lambda each: -each.loss)
            best = {each.variant.family: each for each in worst_first}
            shown = list(best.values())[-_MOST_CURVES:]
        return {
            f"{each.variant.family} {each.variant.setting}": each.curve.points() for each in shown
        }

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


# MERGED: One pass of `compare`.


def compare_variants(
    settings: Settings,
    variants: Sequence[Variant],
    rows: LogSpan | TableRows,
    served: bool,
    fork_from: str | None,
) -> Comparison:
    if fork_from and any(variant.baseline for variant in variants):
        raise SettingsError("--fork-from needs --vary, and no baseline: they have no saved model")
    densest = max((each.settings.sampling for each in variants), key=lambda s: s.negative_rate)
    settings = settings.model_copy(update={"sampling": densest})
    if isinstance(rows, TableRows):
        specs = [FeatureSpec.of(variant.settings) for variant in variants]
        source = open_table(settings, rows, served, fork_from, specs)[1]
    else:
        source = open_log(settings, rows, served, fork_from)
    with closing(source.feed):
        if isinstance(source.feed, MergedFeed):
            for variant in variants:
                source.feed.fields.also_for(variant.settings)
        comparison = Comparison(settings, variants, source)
        learner = PassLearner(settings, source.skips)
        replay(settings, source.feed, learner, [comparison.observe])
    if not learner.model.stats().examples:
        after = f" after what {fork_from} has learnt" if fork_from else ""
        raise StreamFtrlError(f"no impression got a label{after}, so there is nothing to compare.")
    comparison.finish()
    if source.served and not comparison.served:
        warn_nothing_served(settings)
    return comparison
