"""Keeps a pass's predictions as columns, for a notebook."""

from collections import defaultdict
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs
from stream_ftrl.config.events import WHOLE_EVENT
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.decoder import Decoder, values_at
from stream_ftrl.feed.table import slice_names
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
        self._decoder, root = Decoder(settings.impressions), settings.impressions.features
        self._slices = {
            f"features.{name}" if name in _TYPES else name: (
                name if root == WHOLE_EVENT else f"{root}.{name}"
            )
            for name in slice_names(settings)
        }
        self._parts: defaultdict[str, list[Any]] = defaultdict(list)

    def observe(self, batch: LearntBatch) -> None:
        learnt = batch.learnt
        ids = msgspec.json.decode(
            msgspec.json.encode(self._decoder.ids(learnt.keys, learnt.values))
        )
        own = np.fromiter(ids, object), learnt.clocks, learnt.labels, learnt.weights
        for (name, kind), column in zip(_TYPES.items(), (*own, batch.predictions), strict=True):
            self._parts[name].append(column.astype(kind))
        for name, path in self._slices.items():
            self._parts[name].append(_categories(learnt.values, path))

    def columns(self, timed: bool) -> dict[str, NDArray[Any]]:
        types = _TYPES | dict.fromkeys(self._slices, "O")
        return {
            name: np.concatenate([np.empty(0, kind), *self._parts[name]])
            for name, kind in types.items()
            if timed or name != "time"
        }


def _categories(events: Blobs, path: str) -> NDArray[Any]:
    found = values_at(events, path)
    return np.fromiter((None if raw is None else _spelt(bytes(raw)) for raw in found), object)


@lru_cache(4096)
def _spelt(raw: bytes) -> str:
    """As text, in which `7.0` and `"7"` are one value, as they are to the model."""
    if raw.startswith(b'"'):
        return msgspec.json.decode(raw, type=str)
    plain = f"{Decimal(raw.decode()):f}"
    return plain.rstrip("0").rstrip(".") if "." in plain else plain
