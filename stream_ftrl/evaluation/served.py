"""Served loss: each impression is predicted by the model that could have been published by then.

That model has learnt only the labels that were final, a window and a grace earlier. So the examples
go through a second model twice: to be predicted, and that much later to be learnt.
"""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import ALL_TIME, Bools, Bytes, Examples, Features, Floats, Hashes, Ints
from stream_ftrl.config.settings import Settings
from stream_ftrl.evaluation.quality import Evaluator, Quality
from stream_ftrl.feed.protocol import Feed
from stream_ftrl.fresh.corrections import ASKED, EARLY, EXACT, Corrections, RowsInRoles
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import STANDING
from stream_ftrl.training.learner import Learner, LearntBatch

log = logging.getLogger(__name__)

_MOST_BLIND = 0.05


class LabelledRows(NamedTuple):
    """Hashed examples, without their records."""

    features: Features
    labels: Bools
    weights: Floats
    clocks: Ints
    requests: Hashes
    draws: NDArray[np.float64]

    @classmethod
    def of(cls, batch: LearntBatch) -> Self:
        return cls(batch.features, *(getattr(batch.learnt, name) for name in cls._fields[1:]))

    @classmethod
    def hashed(cls, examples: Examples, learner: Learner) -> Self:
        """Those that the learner would learn."""
        examples, features, faults, _ = learner.hash(examples)
        return cls(features, *(getattr(examples, name)[faults == 0] for name in cls._fields[1:]))

    def in_roles(self, roles: Bytes, predictions: Floats, standings: Any) -> RowsInRoles:
        return RowsInRoles._make((*self[:5], roles, predictions, standings))

    @classmethod
    def joined(cls, parts: Sequence["LabelledRows"]) -> Self:
        features, *columns = zip(*parts, strict=True)
        return cls(Features.joined(features), *map(np.concatenate, columns))

    def between(self, start: int, stop: int) -> "LabelledRows":
        columns: list[Any] = [column[start:stop] for column in self[1:]]
        return LabelledRows(self.features.between(start, stop), *columns)

    def take(self, rows: Ints) -> "LabelledRows":
        columns: list[Any] = [column[rows] for column in self[1:]]
        return LabelledRows(self.features.take(rows), *columns)


class LabelDelay:
    """Holds examples for as long as their labels take to be known."""

    def __init__(self, milliseconds: int) -> None:
        self.lag, self._waiting = milliseconds, deque[LabelledRows]()
        self._first_due, self._asked, self._blind = ALL_TIME.stop, 0, 0

    def hold(self, rows: LabelledRows) -> None:
        self._waiting.append(rows)

    def due(self, now: int) -> list[LabelledRows]:
        parts = []
        while self._waiting and (due := np.searchsorted(self._waiting[0].clocks, now - self.lag)):
            oldest = self._waiting.popleft()
            parts.append(oldest.between(0, int(due)))
            if due < len(oldest.labels):
                self._waiting.appendleft(oldest.between(int(due), len(oldest.labels)))
        return parts

    def interleave(
        self, new: LabelledRows, *early: "LabelDelay"
    ) -> tuple[LabelledRows, Bytes, Ints]:
        """The new rows among the older ones that are now due, in the order of their turns.

        With them come the role of each, and the clock that the model has at its turn.
        """
        self.hold(new)
        self._first_due = min(self._first_due, int(new.clocks.min()) + self.lag)
        self._asked += len(new.clocks)
        self._blind += int(np.count_nonzero(new.clocks <= self._first_due))
        now, parts = int(new.clocks.max()), [(new, ASKED, 0)]
        parts += [(rows, EXACT, self.lag) for rows in self.due(now)]
        parts += [(rows, EARLY, delay.lag) for delay in early for rows in delay.due(now)]
        batches, roles, lags = zip(*parts, strict=True)
        together, sizes = LabelledRows.joined(batches), [len(rows.labels) for rows in batches]
        clocks = together.clocks + np.repeat(lags, sizes) - self.lag
        order = np.argsort(clocks, kind="stable")
        return (
            together.take(order),
            np.repeat(np.array(roles, np.uint8), sizes)[order],
            clocks[order],
        )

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

    def observe(self, batch: LearntBatch) -> None:
        if batch.learnt.size:
            self.add(LabelledRows.of(batch))

    def result(self) -> Quality:
        self._delay.warn_if_short()
        return self.evaluator.overall()

    def add(self, new: LabelledRows) -> Floats:
        """Returns what was served for each row."""
        while self._early_clock < new.clocks.max() and (more := next(self._early, None)):
            self._early_delay.hold(more)
            self._early_clock = int(more.clocks[-1])
        rows, roles, clocks = self._delay.interleave(new, self._early_delay)
        standings = np.zeros(len(rows.features.keys) if self._corrections else 0, STANDING)
        weights = rows.weights * (roles == EXACT)
        served = self._model.learn(
            rows.features, rows.labels, weights, clocks, rows.requests, standings
        )
        if self._corrections:
            self._corrections.take(rows.in_roles(roles, served, standings))
        asked: Floats = served[roles == ASKED]
        self.evaluator.add(new.labels, new.weights, asked)
        return asked


def early_rows(feed: Feed, learner: Learner) -> Iterator[LabelledRows]:
    with closing(feed):
        while (examples := feed.next()) is not None:
            if examples.size and len((rows := LabelledRows.hashed(examples, learner)).labels):
                yield rows
