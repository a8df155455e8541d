"""Keeps a pass's predictions as columns, for a notebook."""

from collections import defaultdict
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_ftrl.config.settings import Settings
from stream_ftrl.evaluation.slice_names import SliceNames
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.features import ALL_OTHERS
from stream_ftrl.training.learner import LearntBatch

_TYPES = {
    "impression_id": "O",
    "time": "datetime64[ms]",
    "label": "i1",
    "weight": "f4",
    "prediction": "f4",
}


class PredictionColumns:
    def __init__(self, settings: Settings) -> None:
        self._decoder, fields = Decoder(settings.impressions), settings.features
        self._slices = {
            f"features.{name}" if name in _TYPES else name: SliceNames(
                name, fields.get(name) or fields[ALL_OTHERS]
            )
            for name in settings.metrics.slices
        }
        self._parts: defaultdict[str, list[Any]] = defaultdict(list)

    def observe(self, batch: LearntBatch) -> None:
        learnt = batch.learnt
        ids = msgspec.json.decode(
            msgspec.json.encode(self._decoder.ids(learnt.keys, learnt.values))
        )
        own: list[NDArray[Any]] = [np.fromiter(ids, object), learnt.clocks, learnt.labels]
        own += [learnt.weights, batch.predictions]
        for (name, kind), column in zip(_TYPES.items(), own, strict=True):
            self._parts[name].append(column.astype(kind))
        for name, names in self._slices.items():
            self._parts[name].append(names.column(learnt.values, batch.features))

    def columns(self, timed: bool) -> dict[str, NDArray[Any]]:
        types = _TYPES | dict.fromkeys(self._slices, "O")
        return {
            name: np.concatenate([np.empty(0, kind), *self._parts[name]])
            for name, kind in types.items()
            if timed or name != "time"
        }
