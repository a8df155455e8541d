"""The learner of a pass over the past. It also finds what was served, and which fields matter."""

from collections.abc import Iterable, Sequence

import numpy as np

from stream_ftrl.batches import NO_ROWS, Examples, Floats, LabelledRows, Span
from stream_ftrl.config.settings import Settings
from stream_ftrl.evaluation.quality import Evaluator, Quality
from stream_ftrl.evaluation.served import ServedVersions
from stream_ftrl.evaluation.timetable import Round, Timetable
from stream_ftrl.model.probes import probe_weights
from stream_ftrl.training.learner import Learner, LearntBatch, Restored


class PassLearner(Learner):
    def __init__(
        self,
        settings: Settings,
        skips: Sequence[Span],
        restored: Restored | None = None,
        timetable: Timetable | None = None,
    ) -> None:
        """Without a `timetable`, examples are judged by their progressive predictions."""
        super().__init__(settings, skips, restored)
        self._timetable, self._judge, self._probed = timetable, Evaluator(1), 0
        self._versions = timetable and ServedVersions(self.model, self.centring, timetable)

    def finish(self) -> LearntBatch:
        """Learn the examples that are still held."""
        progressive = self._play(self._timetable.last_rounds() if self._timetable else ())[1]
        none, faults = Examples.none(), np.zeros(0, np.uint8)
        return LearntBatch(none, NO_ROWS.features, none.weights, none, faults, progressive)

    def served(self) -> Quality | None:
        return self._judge.overall() if self._timetable else None

    def importance(self) -> dict[str, float]:
        added = sorted(self.model.importance().items(), key=lambda item: -item[1])
        return {self.names.of(field): loss for field, loss in added}

    def _predict_and_learn(self, rows: LabelledRows) -> tuple[Floats, Floats]:
        if self._timetable:
            return self._play(self._timetable.rounds(rows))
        progressive = self._learn_now(rows, probe_weights(self._probed, rows.weights))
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
