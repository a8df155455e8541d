"""Served loss: each impression is predicted by the model that could have been published by then.

That model has learnt only the labels that were final, a window and a grace earlier. So the examples
go through a second model twice: to be predicted, and that much later to be learnt.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Features, Floats, Hashes, Ints
from stream_ftrl.config.settings import Settings
from stream_ftrl.model.evaluation import Evaluator
from stream_ftrl.model.model import Model
from stream_ftrl.training.learner import LearntBatch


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
    """Holds examples for as long as their labels take to be final."""

    def __init__(self, milliseconds: int) -> None:
        self._lag, self._waiting = milliseconds, deque[LabelledRows]()

    def interleave(self, new: LabelledRows) -> tuple[LabelledRows, Bools]:
        """The new rows among the older ones that are now due, and which are the new ones."""
        self._waiting.append(new)
        parts, until = [], new.clocks.max() - self._lag
        while due := int(np.searchsorted(self._waiting[0].clocks, until)):
            oldest = self._waiting.popleft()
            parts.append(oldest.between(0, due))
            if due < len(oldest.labels):
                self._waiting.appendleft(oldest.between(due, len(oldest.labels)))
        both = LabelledRows.joined([new._replace(clocks=new.clocks - self._lag), *parts])
        order = np.argsort(both.clocks, kind="stable")
        return both.take(order), order < len(new.labels)


class ServedLoss:
    def __init__(self, settings: Settings) -> None:
        self._model, self.evaluator = Model(settings.model), Evaluator(1)
        self._delay = LabelDelay(settings.join.window + settings.join.grace)

    def observe(self, batch: LearntBatch) -> None:
        if batch.learnt.size:
            self.add(LabelledRows.of(batch))

    def add(self, new: LabelledRows) -> Floats:
        """Returns what was served for each row."""
        rows, asked = self._delay.interleave(new)
        weights = rows.weights * ~asked
        served = self._model.learn(rows.features, rows.labels, weights, rows.clocks, rows.requests)
        self.evaluator.add(new.labels, new.weights, served[asked])
        return served[asked]
