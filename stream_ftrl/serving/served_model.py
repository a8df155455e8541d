"""One version of the weights, ready to score events. Immutable, so threads may share it."""

from collections import defaultdict
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import FILTERED, Blobs, Bytes, Records
from stream_ftrl.config.events import KEY, ImpressionSettings
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.explaining import explain_fault
from stream_ftrl.events.faults import Fault
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.serving.weights_file import Version

_NO_SLATE = FILTERED, Fault.TOO_MANY_ITEMS


class ServedModel:
    def __init__(self, version: Version) -> None:
        self.header, self.weights = version
        self.spec = FeatureSpec.model_validate(self.header.spec)
        self._hasher, self._predictor = Hasher(self.spec), Predictor(self.weights)
        parts = self.header.id or (self.spec.id,)
        self._events = ImpressionSettings(id=parts, each=self.header.each, request_id=None)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._events, self.spec.needs_positions)

    def items(self, records: Records) -> tuple[Records, Bytes]:
        """A record for each item of each slate, and the faults of those that are no slates."""
        if not self.header.each:
            return records, np.zeros(records.size, np.uint8)
        records, events = self._decoder.split(records)
        return records, events.faults * np.isin(events.faults, _NO_SLATE)

    def ids(self, records: Records) -> list[Any]:
        by_key = self._events.id_parts == (KEY,)
        decoder = Decoder(ImpressionSettings()) if by_key else self._decoder
        return decoder.ids(records.keys, records.values)

    def cause(self, fault: int, event: bytes) -> str:
        return (
            "the slate is empty"
            if fault == FILTERED
            else explain_fault(Fault(fault), event, self.spec)
        )

    def predict(self, events: Blobs) -> tuple[NDArray[np.float64], Bytes]:
        """The predictions of the sound events, and the fault of every event."""
        features, faults = self._hasher.hash(events)
        return self._predictor.predict(features), faults

    def explain(self, event: bytes) -> dict[str, Any]:
        """What each part of a sound event adds to its logit, the largest first."""
        features, names = self._hasher.hash_with_names(event)
        linear = self.weights.linear.look_up(features.keys)[:, 0] * features.values
        vectors = self.weights.factors.look_up(features.keys) * features.values[:, None]
        fields: defaultdict[str, float] = defaultdict(float)
        pairs: defaultdict[str, float] = defaultdict(float)
        for name, term in zip(names, linear.tolist(), strict=True):
            fields[name] += term
        for i, j in combinations(np.flatnonzero(features.interacts & vectors.any(axis=1)), 2):
            pair = " * ".join(sorted((names[i], names[j])))
            pairs[pair] += float(vectors[i] @ vectors[j] / features.interacts.sum())
        return {"bias": self.weights.bias, "fields": _by_size(fields), "pairs": _by_size(pairs)}


def _by_size(terms: dict[str, float]) -> dict[str, float]:
    return dict(sorted(terms.items(), key=lambda item: -abs(item[1])))
