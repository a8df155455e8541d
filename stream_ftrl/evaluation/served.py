"""Served loss: each impression is predicted by the model that could have been published by then.

That model has learnt only the labels that were final, a window and a grace earlier. So the examples
go through a second model twice: to be predicted, and that much later to be learnt.
"""

import logging
from collections import deque
from collections.abc import Iterator

import numpy as np

from stream_ftrl.batches import ALL_TIME, Floats, LabelledRows
from stream_ftrl.config.settings import Settings
from stream_ftrl.evaluation.quality import Evaluator, Quality
from stream_ftrl.fresh.corrections import Corrections
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import Questions

log = logging.getLogger(__name__)

_MOST_BLIND = 0.05


class LabelDelay:
    """Holds examples for as long as their labels take to be known."""

    def __init__(self, milliseconds: int) -> None:
        self.lag, self._waiting = milliseconds, deque[LabelledRows]()
        self._first_due, self._asked, self._blind = ALL_TIME.stop, 0, 0

    def hold(self, rows: LabelledRows) -> None:
        self._waiting.append(rows)

    def due(self, now: int) -> LabelledRows:
        parts = []
        while self._waiting and (due := np.searchsorted(self._waiting[0].clocks, now - self.lag)):
            oldest = self._waiting.popleft()
            parts.append(oldest.between(0, int(due)))
            if due < oldest.size:
                self._waiting.appendleft(oldest.between(int(due), oldest.size))
        return LabelledRows.joined(parts)

    def exchange(self, new: LabelledRows) -> tuple[LabelledRows, Questions]:
        """The older rows that are now due, and the new ones as questions among them."""
        self.hold(new)
        self._first_due = min(self._first_due, int(new.clocks[0]) + self.lag)
        self._asked += new.size
        self._blind += int(np.count_nonzero(new.clocks <= self._first_due))
        due = self.due(int(new.clocks[-1]))
        return due, Questions(new, np.searchsorted(due.clocks + self.lag, new.clocks))

    def warn_if_short(self) -> None:
        if self._blind > _MOST_BLIND * self._asked:
            log.warning(
                "%.0f%% of the examples came before any label was final, so they had no model and "
                "raise the served loss. Use a span that is far longer than a window and a grace.",
                100 * self._blind / self._asked,
            )


class ServedLoss:
    def __init__(self, settings: Settings, early: Iterator[LabelledRows] | None = None) -> None:
        """`early` gives the same impressions with their early labels, for the fresh layer."""
        self._model, self.evaluator = Model(settings.model), Evaluator(1)
        self._delay, self._early_delay = (
            LabelDelay(s.join.lag) for s in (settings, settings.early())
        )
        self._early, self._early_clock = early or iter(()), ALL_TIME.start
        self._corrections = Corrections(settings.join.lag) if early else None

    def observe(self, rows: LabelledRows) -> None:
        if rows.size:
            self.add(rows)

    def result(self) -> Quality:
        self._delay.warn_if_short()
        return self.evaluator.overall()

    def add(self, new: LabelledRows) -> Floats:
        """Returns what was served for each row."""
        due, questions = self._delay.exchange(new)
        if self._corrections:
            served = self._with_layer(self._corrections, due, questions)
        else:
            served = self._model.learn_and_answer(due, questions)[1].predictions
        self.evaluator.add(new.labels, new.weights, served)
        return served

    def _with_layer(self, layer: Corrections, due: LabelledRows, asked: Questions) -> Floats:
        new, delay = asked.rows, self._early_delay
        while self._early_clock < new.clocks[-1] and (more := next(self._early, None)):
            delay.hold(more)
            self._early_clock = int(more.clocks[-1])
        early = delay.due(int(new.clocks[-1]))
        known_at = early.clocks + delay.lag
        turns = np.searchsorted(due.clocks + self._delay.lag, known_at, "right")
        order = np.argsort(np.append(new.clocks, known_at), kind="stable")
        both = LabelledRows.joined([new, early]).take(order)
        questions, is_early = (
            Questions(both, np.append(asked.turns, turns)[order]),
            order >= new.size,
        )
        answers = self._model.learn_and_answer(due, questions, with_linear=True)[1]
        served: Floats = layer.follow(due, questions, is_early, answers)[~is_early]
        return served
