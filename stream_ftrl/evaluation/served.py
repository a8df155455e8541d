"""What a model would have served: its recentred versions, with the fresh layer if that is on."""

import numpy as np

from stream_ftrl.batches import Floats
from stream_ftrl.evaluation.timetable import Round, Timetable
from stream_ftrl.fresh.corrections import Corrections
from stream_ftrl.model.centring import Centring
from stream_ftrl.model.model import Model
from stream_ftrl.model.probes import probe_weights

# Recentring every version would take longer than learning. In between, the model holds its level.
_SOONEST, _LATEST = 256, 32_768  # examples from one recentring to the next


class ServedVersions:
    def __init__(self, model: Model, centring: Centring, timetable: Timetable) -> None:
        self._model, self._centring = model, centring
        self._layer = Corrections(timetable.lag, timetable.only_if) if timetable.has_layer else None
        self._until_recentring = self._judged = 0

    def play(self, whole: Round) -> tuple[Floats, Floats]:
        """The progressive predictions of the rows, and what is served for each question."""
        parts = []
        while True:
            turns = whole.questions.turns
            if (asked := int(turns.searchsorted(self._until_recentring))) == len(turns):
                break
            before, whole = whole.split(asked)
            parts.append(self._play(before))
            self._centring.recentre(self._model)
            self._until_recentring = min(max(self._model.stats().examples // 8, _SOONEST), _LATEST)
        progressive, served = zip(*parts, self._play(whole), strict=True)
        return np.concatenate(progressive), np.concatenate(served)

    def _play(self, part: Round) -> tuple[Floats, Floats]:
        due, questions, early, judged = part
        probed = np.zeros(len(judged), np.float32)
        probed[judged] = probe_weights(self._judged, questions.rows.weights[judged])
        layer = self._layer
        progressive, answers = self._model.learn_and_answer(due, questions, bool(layer), probed)
        self._centring.add(due, progressive)
        self._until_recentring -= due.size
        self._judged += int(np.count_nonzero(judged))
        served = layer.follow(due, questions, early, answers) if layer else answers.predictions
        return progressive, served
