"""When a live model would have predicted each example, and when it would have learnt it.

An impression is served by the newest version, and that has learnt only the labels that were final
when it was published. So an example is asked when it arrives, held for a window and a grace, and
then learnt. The order of learning is unchanged, and so is the model.
"""

import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np

from stream_ftrl.batches import ALL_TIME, NO_ROWS, Bools, Examples, Floats, Ints, LabelledRows, Span
from stream_ftrl.config.settings import Settings
from stream_ftrl.metrics.quality import Evaluator, Quality
from stream_ftrl.model.calibration import BiasCalibration
from stream_ftrl.model.logit import ablation_weights
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import NO_PREDICTION_REQUESTS, PredictionRequests
from stream_ftrl.trainer.fresh.corrections import Corrections
from stream_ftrl.trainer.learner import Learner, LearntBatch, Restored

_MOST_ENTRIES = 2**24  # in memory, which is about 300 MB


class Round(NamedTuple):
    """Rows to learn, and questions to answer among them."""

    due: LabelledRows
    prediction_requests: PredictionRequests = NO_PREDICTION_REQUESTS
    early: Bools = NO_ROWS.labels
    """For each question: whether it is an early label for the fresh layer, and no impression."""
    judged: Bools = NO_ROWS.labels
    """For each question: whether it is an impression for which a version would have been there."""

    def split(self, asked: int) -> tuple["Round", "Round"]:
        """Just before this question is answered."""
        due, (rows, turns), early, judged = self
        turn = int(turns[asked])
        before = PredictionRequests(rows.between(0, asked), turns[:asked])
        after = PredictionRequests(rows.between(asked, rows.size), turns[asked:] - turn)
        return (
            Round(due.between(0, turn), before, early[:asked], judged[:asked]),
            Round(due.between(turn, due.size), after, early[asked:], judged[asked:]),
        )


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
    def __init__(
        self,
        settings: Settings,
        early: Iterator[LabelledRows] | None = None,
        learnt_until: int | None = None,
    ) -> None:
        """`early` gives the same impressions with their early labels, for the fresh layer.

        `learnt_until` is the clock of the saved model that the pass starts from.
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
        """Up to the last of these impressions."""
        if not new.size:
            return
        self._exact.hold(new)
        asked, times, early = self._with_early(new)
        judged, done = ~early & (times >= self._first_version), 0
        for due in self._exact.due(int(times[-1])):
            known = due.watermarks + self.lag
            own = slice(done, done := int(times.searchsorted(known[-1], "right")))
            prediction_requests = PredictionRequests(
                asked.between(own.start, done), known.searchsorted(times[own])
            )
            yield self._round(due, prediction_requests, early[own], judged[own])
        if done < asked.size:
            rest = PredictionRequests.at_once(asked.between(done, asked.size))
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
        """The impressions and the early labels in order, each with the time of its version."""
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


# MERGED: What a model would have served: its recentred versions, with the fresh layer if that is on.

# Recentring every version would take longer than learning. In between, the model holds its level.
_SOONEST, _LATEST = 256, 32_768  # examples from one recentring to the next


class ServedVersions:
    def __init__(
        self, model: Model, bias_calibration: BiasCalibration, schedule: PublishSchedule
    ) -> None:
        self._model, self._bias_calibration = model, bias_calibration
        self._layer = Corrections(schedule.lag, schedule.only_if) if schedule.has_layer else None
        self._until_recentring = self._judged = 0

    def play(self, whole: Round) -> tuple[Floats, Floats]:
        """The progressive predictions of the rows, and what is served for each question."""
        parts = []
        while True:
            turns = whole.prediction_requests.turns
            if (asked := int(turns.searchsorted(self._until_recentring))) == len(turns):
                break
            before, whole = whole.split(asked)
            parts.append(self._play(before))
            self._bias_calibration.recentre(self._model)
            self._until_recentring = min(max(self._model.stats().examples // 8, _SOONEST), _LATEST)
        progressive, served = zip(*parts, self._play(whole), strict=True)
        return np.concatenate(progressive), np.concatenate(served)

    def _play(self, part: Round) -> tuple[Floats, Floats]:
        due, prediction_requests, early, judged = part
        probed = np.zeros(len(judged), np.float32)
        probed[judged] = ablation_weights(self._judged, prediction_requests.rows.weights[judged])
        layer = self._layer
        progressive, answers = self._model.learn_and_predict(
            due, prediction_requests, bool(layer), probed
        )
        self._bias_calibration.add(due, progressive)
        self._until_recentring -= due.size
        self._judged += int(np.count_nonzero(judged))
        served = (
            layer.follow(due, prediction_requests, early, answers) if layer else answers.predictions
        )
        return progressive, served


# MERGED: The learner of a pass over the past. It also finds what was served, and which fields matter.


class PassLearner(Learner):
    def __init__(
        self,
        settings: Settings,
        skips: Sequence[Span],
        restored: Restored | None = None,
        schedule: PublishSchedule | None = None,
    ) -> None:
        """Without a `timetable`, examples are judged by their progressive predictions."""
        super().__init__(settings, skips, restored)
        self._schedule, self._judge, self._probed = schedule, Evaluator(1), 0
        self._versions = schedule and ServedVersions(self.model, self.bias_calibration, schedule)

    def finish(self) -> LearntBatch:
        """Learn the examples that are still held."""
        progressive = self._play(self._schedule.last_rounds() if self._schedule else ())[1]
        none, parse_errors = Examples.none(), np.zeros(0, np.uint8)
        return LearntBatch(none, NO_ROWS.features, none.weights, none, parse_errors, progressive)

    def served(self) -> Quality | None:
        return self._judge.overall() if self._schedule else None

    def importance(self) -> dict[str, float]:
        added = sorted(self.model.importance().items(), key=lambda item: -item[1])
        return {self.names.of(field): loss for field, loss in added}

    def _predict_and_learn(self, rows: LabelledRows) -> tuple[Floats, Floats]:
        if self._schedule:
            return self._play(self._schedule.rounds(rows))
        progressive = self._learn_now(rows, ablation_weights(self._probed, rows.weights))
        self._probed += rows.size
        return progressive, progressive

    def _play(self, rounds: Iterable[Round]) -> tuple[Floats, Floats]:
        served, learnt = [NO_ROWS.weights], [NO_ROWS.weights]
        for each in rounds:
            assert self._versions
            due, (asked, _), early, judged = each
            progressive, answers = self._versions.play(each)
            self.evaluator.add(due.labels, due.weights, progressive)
            self._judge.add(asked.labels[judged], asked.weights[judged], answers[judged])
            served.append(np.where(judged, answers, np.float32(np.nan))[~early])
            learnt.append(progressive)
        return np.concatenate(served), np.concatenate(learnt)
