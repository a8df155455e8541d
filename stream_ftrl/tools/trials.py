"""The models of a pass over the past, and the one driver of such a pass.

A *trial* is one model that learns and is judged. A *lineup* is the trials that share their features
and their publish schedule. `replay` and `fit` have one trial, and `compare` has many.

A lineup has stages of its own, since a batch that arrives is not the one that is learnt:

    the pipeline's hasher: plan the rounds ─> learner: learn, predict ─> judge: correct, score

The pipeline's own learner then only waits for a batch's predictions.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from stream_ftrl.batches import NO_ROWS, Examples, Floats, LabelledRows, Span
from stream_ftrl.clock import Timer
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.join.diagnosis import Diagnosis, refuse_nothing_learnt
from stream_ftrl.join.interfaces import Feed
from stream_ftrl.join.label_watch import PassWatch
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.metrics.quality import Curve, Evaluator
from stream_ftrl.metrics.recent import RecentExamples
from stream_ftrl.metrics.sample import SampleEvaluator
from stream_ftrl.metrics.status import Phase, Status
from stream_ftrl.metrics.terminal import progress_bar
from stream_ftrl.model.history import History
from stream_ftrl.model.logit import ablation_weights
from stream_ftrl.model.workspace import Predictions
from stream_ftrl.threads import Stage
from stream_ftrl.tools.served import Arrivals, Plan, PublishSchedule, Role, Round, ServedVersions
from stream_ftrl.trainer.featurizer import HashedBatch
from stream_ftrl.trainer.leaks import LeakWatch
from stream_ftrl.trainer.learner import Learner, LearntBatch, Predicted, Restored
from stream_ftrl.trainer.pipeline import Learns, Observer, Pipeline
from stream_ftrl.trainer.positions import Placed

_TRIAL_THREADS = 4
_FIRST_CURVE_STEP = 8  # examples, so that a small table's curve has enough points
_MOST_BYTES_IN_FLIGHT = 2**24  # of a lineup's rounds


class LearnsAPass(Learns, Protocol):
    def finish(self) -> LearntBatch:
        """Learn the examples that are still held, and return their progressive predictions."""

    def close(self) -> None:
        """End its threads, and delete its temporary files."""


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
        """Show the guards a batch in parts, so that they look at the same points of any pass."""
        for part in labels.parts(batch.learnt.size):
            rows = batch.rows.between(part.start, part.stop)
            recent.add(rows)
            leaks.follow()
            labels.add(batch.learnt.values.take(part), rows)

    pipeline = Pipeline(feed, learner, [check, *observers])
    status = Status(settings=settings, role="replay", phase=Phase.BACKFILLING)
    timer = Timer(SECOND)
    diagnosis = Diagnosis(JoinStats())
    with closing(learner), closing(pipeline), progress_bar(settings.logs.interval) as show:
        for examples in iter(feed.next, None):
            pipeline.add(examples)
            if timer.due():
                status = pipeline.describe(status)
                show(status)
                diagnosis.review_pass(feed)  # without the skips that were asked for
        last = pipeline.settled().finish()
        for observe in observers:
            observe(last)
        status = pipeline.describe(status)
        assert status.join
        diagnosis.review_pass(feed, final=True)
        feed.dead_letters.finish()
        featurizer.presence.finish()
    labels.finish()
    refuse_nothing_learnt(status.join, from_files=not feed.topics)
    leaks.finish()
    return pipeline, status


class Score:
    """The quality of all predictions, and if it is `traced`, how that changed along the way."""

    def __init__(self, evaluator: Evaluator | SampleEvaluator, curve: Curve, traced: bool = True):
        self.evaluator = evaluator
        self.curve = curve
        self._traced = traced

    def add(self, *columns: Any) -> None:
        """Add labels, weights, predictions, and for a sample their strides."""
        self.evaluator.add(*columns)
        if self._traced:
            self.curve.add(*columns)


NO_PREDICTIONS = Predicted(NO_ROWS.weights, NO_ROWS.weights, NO_ROWS.weights)


class _Played(NamedTuple):
    """A round as one model has learnt it."""

    own: Round
    progressive: Floats
    requested: Predictions


class Trial(NamedTuple):
    """One model in a pass."""

    learn: Callable[[Round], tuple[Floats, Predictions]]
    """Returns the progressive predictions of a round's rows, and those that it requests."""
    served: Score
    progressive: Score | None
    serve: Callable[[Round, Predictions], Floats] | None = None
    """Returns what is served for the requests, if that may differ from the model's predictions."""
    own_round: Callable[[Round], Round] | None = None
    """Picks the rows that this model learns, and adds its history, if the lineup does not."""

    def play(self, shared: Round) -> _Played:
        """Learn a round."""
        own = self.own_round(shared) if self.own_round else shared
        return _Played(own, *self.learn(own))

    def judge(self, played: Future[_Played]) -> Predicted:
        """Add a round to the scores, once it is learnt. Return the predictions of its requests."""
        own, progressive, requested = played.result()
        if self.progressive:
            self.progressive.add(own.due.labels, own.due.weights, progressive)
        served = self.serve(own, requested) if self.serve else requested.predictions
        rows = own.prediction_requests.rows
        judged = np.flatnonzero(own.roles == Role.AT_FIRST.value)
        strides = own.strides[judged]
        self.served.add(rows.labels[judged], rows.weights[judged], served[judged], strides)
        without_position = served[own.roles == Role.WITHOUT_POSITION.value]
        return Predicted(served[own.impressions], progressive, without_position)


class _Submitted(NamedTuple):
    """A batch whose rounds are under way."""

    plan: Plan
    parts: list[Future[Predicted]]
    """The first trial's predictions in each round."""


class Lineup:
    """Trials that are shown the same rows.

    One thread may `submit` batches while another takes each one's `result`.
    """

    def __init__(
        self,
        trials: Sequence[Trial],
        schedule: PublishSchedule | None,
        history: History | None = None,
    ) -> None:
        """Without a schedule, each row is predicted just before it is learnt.

        A `history` is added to each round before it is handed on, which spares the learner.
        """
        self.schedule = schedule
        self._history = history
        self._trials = trials
        threads = min(len(trials), _TRIAL_THREADS)
        self._learning = [Stage("learner") for _ in range(threads)]
        self._judging = [Stage("judge") for _ in range(threads)]
        self._submitted = deque[_Submitted]()
        self._bytes_in_flight = deque[int]()
        """Of each of the last rounds. All before them are done."""

    def submit(self, new: Arrivals) -> None:
        """Start the rounds of at least one new example. It waits while too many are under way."""
        plan = self.schedule.plan(new) if self.schedule else Plan.at_once(new.rows)
        self._submitted.append(_Submitted(plan, list(map(self._start, plan.rounds))))

    def result(self) -> Predicted:
        """Wait for the oldest batch, and return the first trial's predictions.

        They are NaN for an example that has no version, or that the sample passes over. If only
        scores are wanted, they all are, and it waits for nothing.
        """
        plan, parts = self._submitted.popleft()
        served = np.full(len(plan.strides), np.nan, np.float32)
        if plan.judged is None:
            return NO_PREDICTIONS._replace(predictions=served)
        predicted = _joined(parts)
        served[plan.judged] = predicted.predictions
        return predicted._replace(predictions=served, strides=plan.strides)

    def finish(self) -> Predicted:
        """Learn what is still held, and return the first trial's last progressive predictions."""
        rounds = self.schedule.last_rounds() if self.schedule else ()
        parts = list(map(self._start, rounds))
        for stage in self._judging:
            stage.wait()
        return NO_PREDICTIONS._replace(progressive=_joined(parts).progressive)

    def close(self) -> None:
        for stage in (*self._learning, *self._judging):
            stage.close()
        if self.schedule:
            self.schedule.close()

    def _start(self, shared: Round) -> Future[Predicted]:
        """Hand a round to each trial's stages, and return the first one's result."""
        shared = shared.with_history(self._history)
        judged = []
        threads = len(self._learning)
        for number, trial in enumerate(self._trials):
            played = self._learning[number % threads].submit(partial(trial.play, shared))
            judged.append(self._judging[number % threads].submit(partial(trial.judge, played)))

        in_flight = self._bytes_in_flight
        in_flight.append(shared.nbytes)
        while len(in_flight) > 2 and sum(in_flight) > _MOST_BYTES_IN_FLIGHT:
            in_flight.popleft()
        for number, stage in enumerate(self._judging):
            stage.collect(most_left=len(in_flight) * len(self._trials[number::threads]))
            self._learning[number].collect()
        return judged[0]


def _joined(parts: Iterable[Future[Predicted]]) -> Predicted:
    """Wait for the predictions of some rounds, and concatenate them."""
    done = [NO_PREDICTIONS, *(part.result() for part in parts)]
    return Predicted(
        predictions=np.concatenate([part.predictions for part in done]),
        progressive=np.concatenate([part.progressive for part in done]),
        without_position=np.concatenate([part.without_position for part in done]),
    )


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
        with_curves: bool = False,
    ) -> None:
        """Without a `schedule`, examples are judged by their progressive predictions.

        `without_position` asks for what an ad server was served for each, which takes more time.
        So does `with_curves`, without which the curves stay empty.
        """
        super().__init__(settings, skips, restored)
        self._served = SampleEvaluator()
        self.served = Score(self._served, Curve(_FIRST_CURVE_STEP), with_curves)
        self.progressive = Score(self.evaluator, Curve(_FIRST_CURVE_STEP), with_curves)
        self._examples = 0
        self._without_position = without_position
        self._scorer: tuple[dict[str, int], Hasher] | None = None
        self._lineup = None
        if schedule:
            versions = ServedVersions(self.model, schedule, ablates=True)
            trial = Trial(versions.learn, self.served, self.progressive, versions.serve)
            self._lineup = Lineup([trial], schedule, self.model.history)

    def with_history(self, batch: HashedBatch) -> HashedBatch:
        """Add the history, unless the lineup will, once the rows are due."""
        return batch if self._lineup else super().with_history(batch)

    def place(self, batch: HashedBatch) -> Placed:
        """Find where the examples stood, and start the rounds that they lead to."""
        placed = super().place(batch)
        if self._lineup and batch.examples.size:
            again = self._as_requested(batch, placed) if self._without_position else NO_ROWS
            self._lineup.submit(Arrivals(batch.rows, placed.at_first, batch.examples.early, again))
        return placed

    def finish(self) -> LearntBatch:
        return last_batch(self._lineup.finish() if self._lineup else NO_PREDICTIONS)

    def close(self) -> None:
        if self._lineup:
            self._lineup.close()

    def describe_whole_pass(self, status: Status) -> Status:
        """Return the status with the quality of all examples, and the importance of each field."""
        importance = sorted(self.model.fields.importance().items(), key=lambda item: -item[1])
        served = None
        if self._lineup and (schedule := self._lineup.schedule):
            served = self._served.estimate(schedule.sampler.examples_at_first)
        return replace(
            status,
            quality=self.evaluator.overall(),
            slices={name: each.overall() for name, each in self.slices.items()},
            served=served,
            importance={self.featurizer.names.field(field): loss for field, loss in importance},
        )

    def _evaluate(self, batch: LearntBatch) -> None:
        if not self._lineup:  # its trial has done so
            self.progressive.add(batch.learnt.labels, batch.learnt.weights, batch.progressive)

    def _predict_and_learn(self, batch: HashedBatch, placed: Placed) -> Predicted:
        rows = batch.rows
        if not self._lineup:
            progressive = self.model.learn(rows, ablation_weights(self._examples, rows.weights))
            self._examples += rows.size
            return Predicted(progressive, progressive, NO_ROWS.weights)
        if not rows.size:
            return NO_PREDICTIONS
        predicted = self._lineup.result()
        if not self._without_position:
            return predicted
        served = predicted.predictions.copy()
        served[~placed.at_first] = predicted.without_position
        served[np.isnan(predicted.predictions)] = np.nan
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
