"""What a live model would have served, worked out in a pass over the past.

An impression is served by the newest version, and that has learnt only the labels that were final
when it was published. So an example is predicted when it arrives, held for a window and a grace,
and then learnt. The order of learning is unchanged, and so is the model.
"""

import pickle
from collections import deque
from collections.abc import Iterator
from enum import IntEnum
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np

from stream_ftrl.batches import ALL_TIME, NO_ROWS, Bools, Bytes, Floats, Ints, LabelledRows
from stream_ftrl.config.settings import Settings
from stream_ftrl.model.logit import ablation_weights
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import NO_PREDICTION_REQUESTS, PredictionRequests
from stream_ftrl.trainer.fresh.corrections import Corrections

_MOST_ENTRIES = 2**24  # in memory, which is about 300 MB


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


class Round(NamedTuple):
    """Rows to learn, and predictions to make among them."""

    due: LabelledRows
    prediction_requests: PredictionRequests = NO_PREDICTION_REQUESTS
    roles: Bytes = np.zeros(0, np.uint8)
    """A `Role` for each request."""
    has_version: Bools = NO_ROWS.labels
    """For each request: whether a version would have been there."""

    @classmethod
    def at_once(cls, rows: LabelledRows) -> "Round":
        """Return the round in which each row is predicted just before it is learnt, and judged."""
        requests = PredictionRequests(rows, np.arange(rows.size))
        return cls(rows, requests, _roles(rows, Role.AT_FIRST), np.ones(rows.size, np.bool_))

    @property
    def early(self) -> Bools:
        """Which requests are early labels."""
        return np.equal(self.roles, Role.EARLY)

    @property
    def impressions(self) -> Bools:
        """Which requests are impressions, as they were logged."""
        return np.less_equal(self.roles, Role.ELSEWHERE)


def _roles(rows: LabelledRows, role: Role) -> Bytes:
    return np.full(rows.size, role, np.uint8)


class _Waiting:
    """Rows until their labels are known. What does not fit in memory waits in a file."""

    def __init__(self, lag: int) -> None:
        self.lag, self._entries = lag, 0
        self._parts = deque[LabelledRows | IO[bytes]]()

    def hold(self, rows: LabelledRows) -> None:
        if self._entries < _MOST_ENTRIES:
            self._entries += len(rows.features.keys)
            self._parts.append(rows)
            return
        last = self._parts[-1]
        if isinstance(last, LabelledRows) or last.tell() > 8 * _MOST_ENTRIES:
            self._parts.append(last := TemporaryFile())  # noqa: SIM115
        pickle.dump(rows, last)

    def due(self, now: int) -> Iterator[LabelledRows]:
        while self._parts:
            if not isinstance(oldest := self._parts.popleft(), LabelledRows):
                self._read_back(oldest)
                continue
            count = int(oldest.watermarks.searchsorted(now - self.lag))
            if count < oldest.size:
                self._parts.appendleft(oldest.between(count, oldest.size))
            if not count:
                return
            self._entries -= int(oldest.features.starts[count] - oldest.features.starts[0])
            yield oldest.between(0, count)

    def _read_back(self, file: IO[bytes]) -> None:
        with file:
            size, parts = file.tell(), []
            file.seek(0)
            while file.tell() < size:
                parts.append(pickle.load(file))
        self._entries += sum(len(rows.features.keys) for rows in parts)
        self._parts.extendleft(reversed(parts))


class PublishSchedule:
    """Says when a live model would have predicted each example, and when learnt it."""

    def __init__(
        self,
        settings: Settings,
        early: Iterator[LabelledRows] | None = None,
        learnt_until: int | None = None,
    ) -> None:
        """`early` gives the same impressions with their early labels, for the fresh layer.

        `learnt_until` is the watermark of the saved model that the pass starts from.
        """
        self.lag, self.has_layer = settings.lag, early is not None
        self.only_if = bool(settings.only_if)
        self._interval, gate = settings.weights.interval, settings.weights.gate
        self._exact, self._early = _Waiting(self.lag), _Waiting(settings.early().lag)
        self._coming, self._early_watermark = early or iter(()), ALL_TIME.start
        self._missing_clicks = gate.min_clicks if gate.enabled else 1
        self._first_version = ALL_TIME.start
        if learnt_until is not None:  # its last labels were not known until a lag later
            self._missing_clicks, self._first_version = 0, learnt_until + self.lag

    def rounds(
        self,
        new: LabelledRows,
        at_first: Bools | None = None,
        without_position: LabelledRows = NO_ROWS,
    ) -> Iterator[Round]:
        """Yield the rounds up to the last of these impressions.

        `without_position` has some of them again, to be predicted and not learnt.
        """
        if not new.size:
            return
        self._exact.hold(new)
        requested, times, roles = self._requests(new, at_first, without_position)
        has_version = times >= self._first_version
        done = 0
        for due in self._exact.due(int(times[-1])):
            known = due.watermarks + self.lag
            own = slice(done, done := int(times.searchsorted(known[-1], "right")))
            prediction_requests = PredictionRequests(
                requested.between(own.start, done), known.searchsorted(times[own])
            )
            yield self._round(due, prediction_requests, roles[own], has_version[own])
        if done < requested.size:
            rest = PredictionRequests.at_once(requested.between(done, requested.size))
            yield self._round(NO_ROWS, rest, roles[done:], has_version[done:])

    def last_rounds(self) -> Iterator[Round]:
        return map(Round, self._exact.due(ALL_TIME.stop))

    def _round(
        self,
        due: LabelledRows,
        prediction_requests: PredictionRequests,
        roles: Bytes,
        has_version: Bools,
    ) -> Round:
        if self._missing_clicks > 0:
            clicks = np.append(0, np.cumsum(due.labels))
            has_version = has_version & (clicks[prediction_requests.turns] >= self._missing_clicks)
            self._missing_clicks -= int(clicks[-1])
        return Round(due, prediction_requests, roles, has_version)

    def _requests(
        self, new: LabelledRows, at_first: Bools | None, without_position: LabelledRows
    ) -> tuple[LabelledRows, Ints, Bytes]:
        """Merge all rows to predict. Return them, their versions' times, and their roles."""
        times = self._version_of(new.watermarks)
        roles = _roles(new, Role.AT_FIRST)
        if at_first is not None:
            roles[~at_first] = Role.ELSEWHERE
        early = self._early_until(int(times[-1]))
        if not (early or without_position.size):
            return new, times, roles
        rows = LabelledRows.joined([new, without_position, *early])
        more = _roles(without_position, Role.WITHOUT_POSITION)
        roles = np.concatenate([roles, more, *(_roles(part, Role.EARLY) for part in early)])
        times = self._version_of(rows.watermarks + self._early.lag * (roles == Role.EARLY))
        order = np.argsort(times, kind="stable")
        return rows.take(order), times[order], roles[order]

    def _early_until(self, time: int) -> list[LabelledRows]:
        """Return the rows whose early labels have become known by this time."""
        while self._early_watermark < time and (more := next(self._coming, None)):
            self._early.hold(more)
            self._early_watermark = int(more.watermarks[-1])
        return list(self._early.due(time))

    def _version_of(self, watermarks: Ints) -> Ints:
        return watermarks - watermarks % self._interval


class ServedVersions:
    """A model's versions, with the fresh layer if that is on."""

    def __init__(self, model: Model, schedule: PublishSchedule) -> None:
        self._model = model
        self._layer = Corrections(schedule.lag, schedule.only_if) if schedule.has_layer else None
        self._judged = 0

    def play(self, whole: Round) -> tuple[Floats, Floats]:
        """Return the progressive predictions of the rows, and what is served for each request."""
        due = whole.due
        prediction_requests = whole.prediction_requests
        judged = whole.has_version & whole.impressions
        ablations = np.zeros(len(judged), np.float32)
        ablations[judged] = ablation_weights(self._judged, prediction_requests.rows.weights[judged])
        layer = self._layer
        progressive, predicted = self._model.learn_and_predict(
            due, prediction_requests, bool(layer), ablations
        )
        self._judged += int(np.count_nonzero(judged))
        served = (
            layer.follow(due, prediction_requests, whole.early, predicted)
            if layer
            else predicted.predictions
        )
        return progressive, served
