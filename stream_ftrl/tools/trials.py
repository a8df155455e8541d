"""The models of a pass over the past, and the one driver of such a pass.

A *trial* is one model that learns and is judged. A *lineup* is the trials that share their features
and their publish schedule. `replay` and `fit` have one trial, and `compare` has many.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from stream_ftrl.batches import NO_ROWS, Bools, Examples, Floats, LabelledRows, Span
from stream_ftrl.clock import Timer
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.join.diagnosis import Diagnosis, refuse_nothing_learnt
from stream_ftrl.join.interfaces import Feed
from stream_ftrl.join.label_watch import PassWatch
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.metrics.quality import Evaluator
from stream_ftrl.metrics.recent import RecentExamples
from stream_ftrl.metrics.status import Phase, Status
from stream_ftrl.metrics.terminal import progress_bar
from stream_ftrl.model.logit import ablation_weights
from stream_ftrl.tools.served import PublishSchedule, Role, Round, ServedVersions
from stream_ftrl.trainer.featurizer import HashedBatch
from stream_ftrl.trainer.leaks import LeakWatch
from stream_ftrl.trainer.learner import Learner, LearntBatch, Predicted, Restored
from stream_ftrl.trainer.pipeline import Learns, Observer, Pipeline
from stream_ftrl.trainer.positions import Placed

_TRIAL_THREADS = 4


class LearnsAPass(Learns, Protocol):
    def finish(self) -> LearntBatch:
        """Learn the examples that are still held, and return their progressive predictions."""


AnyLearner = TypeVar("AnyLearner", bound=LearnsAPass)


def run_pass(
    settings: Settings, feed: Feed, learner: AnyLearner, observers: Sequence[Observer] = ()
) -> tuple[Pipeline[AnyLearner], Status]:
    """Learn a feed to its end, with the stages of a live run and none of its writes.

    Raises if the examples were plainly wrong. Returns the closed pipeline, and the last status.
    """
    featurizer = learner.featurizer
    recent = RecentExamples()
    leaks = LeakWatch(settings, featurizer.names.field, recent)
    labels = PassWatch(settings, recent, lambda: feed.evidence().without(featurizer.skips))

    def check(batch: LearntBatch) -> None:
        recent.add(batch.rows)
        leaks.follow()
        labels.add(batch.learnt.values, batch.rows)

    pipeline = Pipeline(feed, learner, [check, *observers])
    status = Status(settings=settings, role="replay", phase=Phase.BACKFILLING)
    timer = Timer(SECOND)
    diagnosis = Diagnosis(JoinStats())
    with closing(pipeline), progress_bar(settings.logs.interval) as show:
        for examples in iter(feed.next, None):
            pipeline.add(examples)
            if timer.due():
                status = pipeline.describe(status)
                show(status)
                diagnosis.review(status.join or JoinStats())
        last = pipeline.settled().finish()
        for observe in observers:
            observe(last)
        status = pipeline.describe(status)
        assert status.join
        diagnosis.review(status.join, final=True)
        feed.dead_letters.finish()
        featurizer.presence.finish()
    labels.finish()
    refuse_nothing_learnt(status.join, from_files=not feed.topics)
    leaks.finish()
    return pipeline, status


class Score(Protocol):
    def add(self, labels: Bools, weights: Floats, predictions: Floats) -> None: ...


NO_PREDICTIONS = Predicted(NO_ROWS.weights, NO_ROWS.weights, NO_ROWS.weights)


class Trial(NamedTuple):
    """One model in a pass."""

    learn: Callable[[Round], tuple[Floats, Floats]]
    """Returns the progressive predictions of a round's rows, and those that it requests."""
    served: Score
    progressive: Score | None
    sample: Callable[[Round], Round] | None = None
    """Picks the rows that this model learns, if that is not all."""

    def play(self, shared: Round) -> Predicted:
        """Learn a round, and add it to the scores."""
        own = self.sample(shared) if self.sample else shared
        progressive, predictions = self.learn(own)
        if self.progressive:
            self.progressive.add(own.due.labels, own.due.weights, progressive)
        requested = own.prediction_requests.rows
        judged = own.has_version & (own.roles == Role.AT_FIRST)
        self.served.add(requested.labels[judged], requested.weights[judged], predictions[judged])
        served = np.where(own.has_version, predictions, np.float32(np.nan))
        return Predicted(
            served[own.impressions], progressive, served[own.roles == Role.WITHOUT_POSITION]
        )


class Lineup:
    """Trials that are shown the same rows. It returns the predictions of the first.

    They are NaN where no version would have been there.
    """

    def __init__(self, trials: Sequence[Trial], schedule: PublishSchedule | None) -> None:
        """Without a schedule, each row is predicted just before it is learnt."""
        self._trials = trials
        self._schedule = schedule

    def learn(
        self, rows: LabelledRows, at_first: Bools, without_position: LabelledRows = NO_ROWS
    ) -> Predicted:
        """Learn the rows. Served predictions are judged by those `at_first` alone."""
        if self._schedule:
            return self._play(self._schedule.rounds(rows, at_first, without_position))
        return self._play([Round.at_once(rows)])

    def finish(self) -> Predicted:
        return self._play(self._schedule.last_rounds() if self._schedule else ())

    def _play(self, rounds: Iterable[Round]) -> Predicted:
        first, *others = self._trials
        parts = [NO_PREDICTIONS]
        with ThreadPoolExecutor(_TRIAL_THREADS - 1) as threads:
            for each in rounds:
                playing = [threads.submit(trial.play, each) for trial in others]
                parts.append(first.play(each))
                for other in playing:
                    other.result()
        return Predicted(*map(np.concatenate, zip(*parts, strict=True)))


def last_batch(predicted: Predicted) -> LearntBatch:
    """Return the batch that ends a pass: no new example, and the last progressive predictions."""
    return predicted.of(Examples.none(), NO_ROWS.features, NO_ROWS.labels)


class PassLearner(Learner):
    """The learner of `replay` and `fit`. It also finds what was served, and which fields matter."""

    def __init__(
        self,
        settings: Settings,
        skips: Sequence[Span],
        restored: Restored | None = None,
        schedule: PublishSchedule | None = None,
        without_position: bool = False,
    ) -> None:
        """Without a `schedule`, examples are judged by their progressive predictions.

        `without_position` asks for what an ad server was served for each, which takes more time.
        """
        super().__init__(settings, skips, restored)
        self._served = Evaluator(1)
        self._examples = 0
        self._without_position = without_position
        self._scorer: tuple[dict[str, int], Hasher] | None = None
        self._lineup = None
        if schedule:
            versions = ServedVersions(self.model, schedule)
            self._lineup = Lineup([Trial(versions.play, self._served, self.evaluator)], schedule)

    def finish(self) -> LearntBatch:
        return last_batch(self._lineup.finish() if self._lineup else NO_PREDICTIONS)

    def describe_whole_pass(self, status: Status) -> Status:
        """Return the status with the quality of all examples, and the importance of each field."""
        importance = sorted(self.model.importance().items(), key=lambda item: -item[1])
        return replace(
            status,
            quality=self.evaluator.overall(),
            slices={name: each.overall() for name, each in self.slices.items()},
            served=self._served.overall() if self._lineup else None,
            importance={self.featurizer.names.field(field): loss for field, loss in importance},
        )

    def _evaluate(self, batch: LearntBatch) -> None:
        if not self._lineup:  # its trial has done so
            super()._evaluate(batch)

    def _predict_and_learn(self, batch: HashedBatch, placed: Placed) -> Predicted:
        rows = batch.rows
        if not self._lineup:
            progressive = self.model.learn(rows, ablation_weights(self._examples, rows.weights))
            self._examples += rows.size
            return Predicted(progressive, progressive, NO_ROWS.weights)
        if not self._without_position:
            return self._lineup.learn(rows, placed.at_first)
        predicted = self._lineup.learn(rows, placed.at_first, self._as_requested(batch, placed))
        served = predicted.predictions.copy()
        served[~placed.at_first] = predicted.without_position
        return predicted._replace(without_position=served)

    def _as_requested(self, batch: HashedBatch, placed: Placed) -> LabelledRows:
        """Return the examples that stood elsewhere, as a scorer reads them without positions."""
        parts = []
        for stretch, places in placed.stretches:
            if not self._scorer or self._scorer[0] != places:
                self._scorer = places, Hasher(self.spec, places, unread=places)
            _, hasher = self._scorer
            elsewhere = batch.examples.take(stretch).take(~placed.at_first[stretch])
            features, parse_errors = hasher.hash(elsewhere.values)
            parts.append(LabelledRows.of(elsewhere, features.with_blanks(parse_errors)))
        return LabelledRows.joined(parts)
