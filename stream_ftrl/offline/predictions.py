"""A pass's predictions: as lines of a file, or as columns for a notebook."""

from collections import defaultdict, deque
from typing import Any, BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Floats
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
    "served_prediction": "f4",
}


class _Line(msgspec.Struct, omit_defaults=True):
    impression_id: msgspec.Raw
    label: int
    weight: float
    prediction: float
    served_prediction: float | msgspec.UnsetType = msgspec.UNSET


class PredictionLines:
    """An example's line waits for its progressive prediction."""

    def __init__(self, settings: Settings, file: BinaryIO, served: bool) -> None:
        self._decoder, self._file, self._served = Decoder(settings.impressions), file, served
        self._waiting = deque[tuple[bytes, NDArray[Any], Floats, Floats]]()
        self._progressive = np.zeros(0, np.float32)

    def observe(self, batch: LearntBatch) -> None:
        learnt = batch.learnt
        ids = msgspec.json.encode(self._decoder.ids(learnt.keys, learnt.values))
        self._waiting.append(
            (ids, learnt.labels.astype(np.int8), learnt.weights, batch.predictions)
        )
        known = np.append(self._progressive, batch.progressive)
        while self._waiting and (size := len(self._waiting[0][1])) <= len(known):
            ids, labels, weights, served = self._waiting.popleft()
            columns = [labels, weights, known[:size], served][: 4 if self._served else 3]
            each_id = msgspec.json.decode(ids, type=list[msgspec.Raw])
            lines = map(_Line, each_id, *(column.tolist() for column in columns))
            self._file.write(msgspec.json.Encoder().encode_lines(lines))
            known = known[size:]
        self._progressive = known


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
        own += [learnt.weights, batch.progressive, batch.predictions]
        for (name, kind), column in zip(_TYPES.items(), own, strict=True):
            self._parts[name].append(column.astype(kind))
        for name, names in self._slices.items():
            self._parts[name].append(names.column(learnt.values, batch.features))

    def columns(self, timed: bool, served: bool) -> dict[str, NDArray[Any]]:
        types = _TYPES | dict.fromkeys(self._slices, "O")
        return {
            name: np.concatenate([np.empty(0, kind), *self._parts[name]])
            for name, kind in types.items()
            if (timed or name != "time") and (served or name != "served_prediction")
        }
