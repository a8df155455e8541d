"""What a live model would have served, worked out in a pass over the past.

An impression is served by the newest version, and that has learnt only the labels that were final
when it was published. So an example is predicted when it arrives, held for a window and a grace,
and then learnt. The order of learning is unchanged, and so is the model.

For each version in turn, the model learns what has become final. It then predicts the impressions
that the version serves, or a sample of them, and last the rows whose early labels come meanwhile.

In heavy traffic a version serves many batches. If each is predicted as it arrives, the model stands
still meanwhile, and then all else does while it learns for the next version. So unless predictions
are wanted with their batch, the schedule keeps one interval behind: the requests wait too, and the
model learns a little with every batch. The predictions are the same.
"""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import (
    ALL_TIME,
    NO_ROWS,
    Bools,
    Bytes,
    EarlyLabels,
    Floats,
    Ints,
    LabelledRows,
)
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.entries import merged, picked
from stream_ftrl.metrics.sample import Sampler
from stream_ftrl.model.history import History
from stream_ftrl.model.logit import NO_ABLATIONS, ablation_weights
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import NO_PREDICTION_REQUESTS, PredictionRequests, Predictions
from stream_ftrl.tools.waiting import WaitingRows
from stream_ftrl.trainer.fresh.corrections import Corrections


class Role(IntEnum):
    """What a requested prediction is of."""

    AT_FIRST = 0
    """An impression at the first place, or of a model with no position. It has a served loss."""
    ELSEWHERE = 1
    """An impression at another place."""
    WITHOUT_POSITION = 2
    """The same again, as an ad server would have asked for it."""
    EARLY = 3
    """An early label for the fresh layer."""


class Arrivals(NamedTuple):
    """The next examples of a pass."""

    rows: LabelledRows
    at_first: Bools
    """Which of them stood at the first place."""
    early: EarlyLabels | None = None
    without_position: LabelledRows = NO_ROWS
    """Those that stood elsewhere again, to be predicted and not learnt."""


class Round(NamedTuple):
    """Rows to learn, and predictions to make among them."""

    due: LabelledRows
    prediction_requests: PredictionRequests = NO_PREDICTION_REQUESTS
    roles: Bytes = np.zeros(0, np.uint8)
    """A `Role` for each request."""
    strides: Ints = np.zeros(0, np.int64)
    """For each request: how many examples it stands for in the sample."""

    @classmethod
    def at_once(cls, rows: LabelledRows) -> "Round":
        """Return the round in which each row is predicted just before it is learnt, and judged."""
        requests = PredictionRequests(rows, np.arange(rows.size))
        roles = np.full(rows.size, Role.AT_FIRST, np.uint8)
        return cls(rows, requests, roles, np.ones(rows.size, np.int64))

    def with_history(self, history: History | None) -> "Round":
        """Count the rows into a history, if there is one. Return the round with what it adds."""
        if not history:
            return self
        due, requests = history.follow(self.due, self.prediction_requests)
        return self._replace(due=due, prediction_requests=requests)

    @property
    def early(self) -> Bools:
        """Which requests are early labels."""
        return np.equal(self.roles, Role.EARLY.value)

    @property
    def impressions(self) -> Bools:
        """Which requests are impressions, as they were logged."""
        return np.less_equal(self.roles, Role.ELSEWHERE.value)

    @property
    def nbytes(self) -> int:
        return self.due.nbytes + self.prediction_requests.rows.nbytes


class Plan(NamedTuple):
    """What is to be done with some arrivals."""

    judged: Ints | None
    """The indexes of those that its rounds predict. None if they may be predicted later."""
    strides: Ints
    """For each: how many examples it stands for, or 0 if the sample passes it over."""
    rounds: Iterator[Round]
    """They must be taken to their end before the next plan is made."""

    @classmethod
    def at_once(cls, rows: LabelledRows) -> "Plan":
        """Return the plan of a pass that is judged by its progressive predictions."""
        whole = Round.at_once(rows)
        return cls(np.arange(rows.size), whole.strides, iter([whole]))


class _Requests(NamedTuple):
    """Rows to predict, in the order of their versions. The last two columns are as in `Round`."""

    rows: LabelledRows
    versions: Ints
    """The time of the version that predicts each."""
    roles: Bytes
    strides: Ints

    @classmethod
    def of(cls, rows: LabelledRows, versions: Ints, role: Role) -> "_Requests":
        """Return requests with one role, which stand for themselves alone."""
        return cls(rows, versions, np.full(rows.size, role, np.uint8), np.ones(rows.size, np.int64))

    @property
    def size(self) -> int:
        return self.rows.size

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    @property
    def watermarks(self) -> Ints:
        """The times for which they wait in a queue."""
        return self.versions

    def split(self, time: int) -> tuple["_Requests", "_Requests"]:
        """Return the requests of the versions up to this time, and the later ones."""
        count = int(self.versions.searchsorted(time, "right"))
        return self.between(0, count), self.between(count, self.size)

    def followed_by(self, others: "_Requests") -> "_Requests":
        """Return both as one. Within a version, these come first."""
        if not (self.size and others.size):
            return self if self.size else others
        versions = np.append(self.versions, others.versions)
        order = np.argsort(versions, kind="stable")
        return _Requests(
            rows=merged(self.rows, others.rows, order),
            versions=versions[order],
            roles=np.append(self.roles, others.roles)[order],
            strides=np.append(self.strides, others.strides)[order],
        )

    def among(self, due: LabelledRows, lag: int) -> Round:
        """Return the round of these requests, with rows whose labels are final after the lag."""
        turns = due.watermarks.searchsorted(self.versions - lag)
        return Round(due, PredictionRequests(self.rows, turns), self.roles, self.strides)

    def between(self, start: int, stop: int) -> "_Requests":
        own = slice(start, stop)
        rows = self.rows.between(start, stop)
        return _Requests(rows, self.versions[own], self.roles[own], self.strides[own])


_NO_REQUESTS = _Requests.of(NO_ROWS, NO_ROWS.watermarks, Role.AT_FIRST)


class Wanted(IntEnum):
    """Which served predictions a pass needs."""

    SCORES = 0
    """Only their scores. In a long pass, those are of a sample."""
    SAMPLE = 1
    """Also the predictions of that sample, each with its batch."""
    ALL = 2
    """That of every example, with its batch."""


class PublishSchedule:
    """Says when a live model would have predicted each example, and when learnt it."""

    def __init__(
        self,
        settings: Settings,
        has_layer: bool = False,
        learnt_until: int | None = None,
        wanted: Wanted = Wanted.SCORES,
    ) -> None:
        """`learnt_until` is the watermark of the saved model that the pass starts from."""
        self.lag = settings.lag
        self.has_layer = has_layer
        self.only_if = bool(settings.only_if)
        self.sampler = Sampler(takes_all=wanted is Wanted.ALL)
        self._may_wait = wanted is Wanted.SCORES
        self._interval = settings.weights.interval
        self._exact = WaitingRows[LabelledRows](self.lag)
        self._early = WaitingRows[LabelledRows](settings.early().lag)
        self._requests = WaitingRows[_Requests](0)
        gate = settings.weights.gate
        self._missing_clicks = gate.min_clicks if gate.enabled else 1
        """Before a first version is published."""
        self._first_version = ALL_TIME.stop if self._missing_clicks else ALL_TIME.start
        if learnt_until is not None:
            self._missing_clicks = 0
            self._first_version = learnt_until + self.lag  # when its last labels were known

    def plan(self, new: Arrivals) -> Plan:
        """Hold at least one new example, and plan the rounds that have become possible."""
        rows = new.rows
        self._exact.hold(rows)
        if self.has_layer and new.early:
            self._early.hold(_early_rows(rows, new.early))
        self._await_first_version(rows)

        versions = self._version_at(rows.watermarks)
        first = int(versions.searchsorted(self._first_version))
        strides = np.ones(rows.size, np.int64)
        strides[first:] = self.sampler.strides(rows.labels[first:], new.at_first[first:])
        judged = first + np.flatnonzero(strides[first:])
        roles = np.where(new.at_first[judged], Role.AT_FIRST, Role.ELSEWHERE).astype(np.uint8)
        requests = _Requests(picked(rows, judged), versions[judged], roles, strides[judged])
        if (again := new.without_position).size:
            asked = _Requests.of(again, self._version_at(again.watermarks), Role.WITHOUT_POSITION)
            requests = requests.followed_by(asked)
        self._requests.hold(requests)

        now = int(rows.watermarks[-1])
        version = int(versions[-1])
        if not self._may_wait:
            return Plan(judged, strides, self._rounds_until(version, version))
        is_heavy = now - rows.watermarks[0] < self._interval
        time = now - self._interval if is_heavy else version
        return Plan(None, strides, self._rounds_until(time, version))

    def last_rounds(self) -> Iterator[Round]:
        """Return the rounds of all that is still held, but for early labels that serve nobody."""
        return self._rounds_until(ALL_TIME.stop, ALL_TIME.start)

    def close(self) -> None:
        self._exact.close()
        self._early.close()
        self._requests.close()

    def _await_first_version(self, rows: LabelledRows) -> None:
        """Count the clicks that a first version needs. It can come once the last one is final."""
        if self._missing_clicks > 0:
            clicks = rows.watermarks[rows.labels]
            if len(clicks) >= self._missing_clicks:
                self._first_version = int(clicks[self._missing_clicks - 1]) + self.lag + 1
            self._missing_clicks -= len(clicks)

    def _rounds_until(self, time: int, early_time: int) -> Iterator[Round]:
        """Yield the rounds up to a time. Early labels are taken up to `early_time`."""
        for requests in self._requests.due(time + 1):
            version = int(requests.versions[-1])
            yield from self._rounds(requests, version, version)
        yield from self._rounds(_NO_REQUESTS, time, early_time)

    def _rounds(self, requests: _Requests, time: int, early_time: int) -> Iterator[Round]:
        """Yield the rounds of these requests, and of the labels that are known by those times."""
        for rows in self._early.due(early_time):
            versions = self._version_at(rows.watermarks + self._early.lag)
            last = int(versions[-1])
            sooner, requests = requests.split(last)
            early = _Requests.of(rows, versions, Role.EARLY)
            yield from self._learning_until(last, sooner.followed_by(early))
        yield from self._learning_until(time, requests)

    def _learning_until(self, time: int, requests: _Requests) -> Iterator[Round]:
        """Yield the rounds that learn what is final by this time, with these requests in them."""
        batches = self._exact.due(time)
        due = next(batches, NO_ROWS)
        for following in batches:
            # A version of a later time has to learn from the following batch too.
            own, requests = requests.split(int(due.watermarks[-1]) + self.lag)
            yield own.among(due, self.lag)
            due = following
        if due.size or requests.size:
            yield requests.among(due, self.lag)

    def _version_at(self, times: Ints) -> Ints:
        """Return the time of the version that is served at each of these."""
        return times // self._interval * self._interval


def _early_rows(rows: LabelledRows, early: EarlyLabels) -> LabelledRows:
    """Return the rows that the fresh layer learns, with their early labels."""
    relabelled = rows._replace(labels=early.labels, weights=early.weights, draws=early.draws)
    return picked(relabelled, np.flatnonzero(early.weights))


class ServedVersions:
    """A model's versions, with the fresh layer if that is on.

    Each round goes through `learn` and then `serve`. The two share nothing, so each may have a
    thread of its own.
    """

    def __init__(self, model: Model, schedule: PublishSchedule, ablates: bool = False) -> None:
        """If it `ablates`, the judged impressions count toward the model's `importance`."""
        self._model = model
        self._ablates = ablates
        self._layer = Corrections(schedule.lag, schedule.only_if) if schedule.has_layer else None
        self._judged = 0

    def learn(self, whole: Round) -> tuple[Floats, Predictions]:
        """Return the progressive predictions of the rows, and the model's for the requests."""
        ablations = self._ablation_weights(whole) if self._ablates else NO_ABLATIONS
        requests = whole.prediction_requests
        return self._model.learn_and_predict(whole.due, requests, bool(self._layer), ablations)

    def serve(self, whole: Round, predicted: Predictions) -> Floats:
        """Return what is served for each request, given what the model has predicted."""
        if not self._layer:
            return predicted.predictions
        return self._layer.follow(whole.due, whole.prediction_requests, whole.early, predicted)

    def _ablation_weights(self, whole: Round) -> Floats:
        """Return what each request's ablations stand for."""
        rows = whole.prediction_requests.rows
        judged = np.flatnonzero(whole.impressions)
        weights = rows.weights[judged] * whole.strides[judged].astype(np.float32)
        ablations = np.zeros(rows.size, np.float32)
        ablations[judged] = ablation_weights(self._judged, weights)
        self._judged += len(judged)
        return ablations
