"""What a live model would have served, worked out in a pass over the past.

An impression is served by the newest version, and that has learnt only the labels that were final
when it was published. So an example is predicted when it arrives, held for a window and a grace,
and then learnt. The order of learning is unchanged, and so is the model.
"""

import pickle
from collections import deque
from collections.abc import Iterator
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np

from stream_ftrl.batches import ALL_TIME, NO_ROWS, Bools, Floats, Ints, LabelledRows
from stream_ftrl.config.settings import Settings
from stream_ftrl.model.logit import ablation_weights
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import NO_PREDICTION_REQUESTS, PredictionRequests
from stream_ftrl.trainer.fresh.corrections import Corrections

_MOST_ENTRIES = 2**24  # in memory, which is about 300 MB


class Round(NamedTuple):
    """Rows to learn, and predictions to make among them."""

    due: LabelledRows
    prediction_requests: PredictionRequests = NO_PREDICTION_REQUESTS
    early: Bools = NO_ROWS.labels
    """For each request: whether it is an early label for the fresh layer, and no impression."""
    judged: Bools = NO_ROWS.labels
    """For each request: whether it is an impression for which a version would have been there."""

    @classmethod
    def at_once(cls, rows: LabelledRows) -> "Round":
        """Return the round in which each row is predicted just before it is learnt."""
        every = np.ones(rows.size, np.bool_)
        return cls(rows, PredictionRequests(rows, np.arange(rows.size)), ~every, every)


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

    def rounds(self, new: LabelledRows) -> Iterator[Round]:
        """Yield the rounds up to the last of these impressions."""
        if not new.size:
            return
        self._exact.hold(new)
        requested, times, early = self._with_early(new)
        judged, done = ~early & (times >= self._first_version), 0
        for due in self._exact.due(int(times[-1])):
            known = due.watermarks + self.lag
            own = slice(done, done := int(times.searchsorted(known[-1], "right")))
            prediction_requests = PredictionRequests(
                requested.between(own.start, done), known.searchsorted(times[own])
            )
            yield self._round(due, prediction_requests, early[own], judged[own])
        if done < requested.size:
            rest = PredictionRequests.at_once(requested.between(done, requested.size))
            yield self._round(NO_ROWS, rest, early[done:], judged[done:])

    def last_rounds(self) -> Iterator[Round]:
        return map(Round, self._exact.due(ALL_TIME.stop))

    def _round(
        self,
        due: LabelledRows,
        prediction_requests: PredictionRequests,
        early: Bools,
        judged: Bools,
    ) -> Round:
        if self._missing_clicks > 0:
            clicks = np.append(0, np.cumsum(due.labels))
            judged = judged & (clicks[prediction_requests.turns] >= self._missing_clicks)
            self._missing_clicks -= int(clicks[-1])
        return Round(due, prediction_requests, early, judged)

    def _with_early(self, new: LabelledRows) -> tuple[LabelledRows, Ints, Bools]:
        """Merge early labels in. Return all rows, their versions' times, and which are early."""
        times = self._version_of(new.watermarks)
        while self._early_watermark < times[-1] and (more := next(self._coming, None)):
            self._early.hold(more)
            self._early_watermark = int(more.watermarks[-1])
        if not (parts := list(self._early.due(int(times[-1])))):
            return new, times, np.zeros(new.size, np.bool_)
        both = LabelledRows.joined([new, *parts])
        times = np.append(times, self._version_of(both.watermarks[new.size :] + self._early.lag))
        order = np.argsort(times, kind="stable")
        return both.take(order), times[order], order >= new.size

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
        due, prediction_requests, early, judged = whole
        ablations = np.zeros(len(judged), np.float32)
        ablations[judged] = ablation_weights(self._judged, prediction_requests.rows.weights[judged])
        layer = self._layer
        progressive, predicted = self._model.learn_and_predict(
            due, prediction_requests, bool(layer), ablations
        )
        self._judged += int(np.count_nonzero(judged))
        served = (
            layer.follow(due, prediction_requests, early, predicted)
            if layer
            else predicted.predictions
        )
        return progressive, served
