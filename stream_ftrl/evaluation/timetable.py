"""When a live model would have predicted each example, and when it would have learnt it.

An impression is served by the newest version, and that has learnt only the labels that were final
when it was published. So an example is asked when it arrives, held for a window and a grace, and
then learnt. The order of learning is unchanged, and so is the model.
"""

import pickle
from collections import deque
from collections.abc import Iterator
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np

from stream_ftrl.batches import ALL_TIME, NO_ROWS, Bools, Ints, LabelledRows
from stream_ftrl.config.settings import Settings
from stream_ftrl.model.workspace import NO_QUESTIONS, Questions

_MOST_ENTRIES = 2**24  # in memory, which is about 300 MB


class Round(NamedTuple):
    """Rows to learn, and questions to answer among them."""

    due: LabelledRows
    questions: Questions = NO_QUESTIONS
    early: Bools = NO_ROWS.labels
    """For each question: whether it is an early label for the fresh layer, and no impression."""
    judged: Bools = NO_ROWS.labels
    """For each question: whether it is an impression for which a version would have been there."""

    def split(self, asked: int) -> tuple["Round", "Round"]:
        """Just before this question is answered."""
        due, (rows, turns), early, judged = self
        turn = int(turns[asked])
        before = Questions(rows.between(0, asked), turns[:asked])
        after = Questions(rows.between(asked, rows.size), turns[asked:] - turn)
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
            count = int(oldest.clocks.searchsorted(now - self.lag))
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


class Timetable:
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
        self._coming, self._early_clock = early or iter(()), ALL_TIME.start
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
            known = due.clocks + self.lag
            own = slice(done, done := int(times.searchsorted(known[-1], "right")))
            questions = Questions(asked.between(own.start, done), known.searchsorted(times[own]))
            yield self._round(due, questions, early[own], judged[own])
        if done < asked.size:
            rest = Questions.at_once(asked.between(done, asked.size))
            yield self._round(NO_ROWS, rest, early[done:], judged[done:])

    def last_rounds(self) -> Iterator[Round]:
        return map(Round, self._exact.due(ALL_TIME.stop))

    def _round(self, due: LabelledRows, questions: Questions, early: Bools, judged: Bools) -> Round:
        if self._missing_clicks > 0:
            clicks = np.append(0, np.cumsum(due.labels))
            judged = judged & (clicks[questions.turns] >= self._missing_clicks)
            self._missing_clicks -= int(clicks[-1])
        return Round(due, questions, early, judged)

    def _with_early(self, new: LabelledRows) -> tuple[LabelledRows, Ints, Bools]:
        """The impressions and the early labels in order, each with the time of its version."""
        times = self._version_of(new.clocks)
        while self._early_clock < times[-1] and (more := next(self._coming, None)):
            self._early.hold(more)
            self._early_clock = int(more.clocks[-1])
        if not (parts := list(self._early.due(int(times[-1])))):
            return new, times, np.zeros(new.size, np.bool_)
        both = LabelledRows.joined([new, *parts])
        times = np.append(times, self._version_of(both.clocks[new.size :] + self._early.lag))
        order = np.argsort(times, kind="stable")
        return both.take(order), times[order], order >= new.size

    def _version_of(self, clocks: Ints) -> Ints:
        return clocks - clocks % self._interval
