"""One variant of a comparison, as it learns and is judged."""

from typing import Any

import numpy as np

from stream_ftrl.batches import Bools, Floats, LabelledRows
from stream_ftrl.compare.baselines.learner import Baseline
from stream_ftrl.compare.variants import Variant
from stream_ftrl.evaluation.curve import Curve
from stream_ftrl.evaluation.quality import Evaluator
from stream_ftrl.evaluation.served import ServedVersions
from stream_ftrl.evaluation.timetable import Round, Timetable
from stream_ftrl.evaluation.verdict import Difference, difference
from stream_ftrl.join.sampling import importance
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import Questions
from stream_ftrl.training.learner import Learner, Restored


class _Score:
    def __init__(self) -> None:
        self.evaluator, self.curve = Evaluator(1), Curve()

    def add(self, rows: LabelledRows, predictions: Floats, own: Bools | slice) -> None:
        for each in (self.evaluator, self.curve):
            each.add(rows.labels[own], rows.weights[own], predictions[own])


class TrainedVariant:
    def __init__(
        self, variant: Variant, restored: Restored | None, timetable: Timetable | None, whole: bool
    ) -> None:
        """If `whole`, it is served as `run` would serve it, and not by its weights alone."""
        self.variant, self._progressive = variant, _Score()
        self._served = _Score() if timetable else None
        self.stored_rate: float | None = None
        """Set if the examples were sampled at a lower rate than this variant's."""
        self._learner: Model | Baseline
        self._versions: ServedVersions | None = None
        if variant.baseline:
            self._learner = Baseline(variant.baseline, variant.settings.model)
        else:
            learner = Learner(variant.settings, (), restored)
            self._learner = learner.model
            if timetable and whole:
                self._versions = ServedVersions(learner.model, learner.centring, timetable)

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
            progressive, (answers, _) = self._learner.learn_and_answer(own.due, own.questions)
        (self._served or self._progressive).add(own.questions.rows, answers, own.judged)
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
        return Round(due, Questions(asked, turns), early, judged)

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
