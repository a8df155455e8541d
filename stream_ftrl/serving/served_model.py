"""One version of the weights, ready to score events. Immutable, so threads may share it."""

from collections import defaultdict
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bytes, Floats, Hashes
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.serving.weights_file import Version
from stream_ftrl.serving.weights_rows import Rows


class ServedModel:
    def __init__(self, version: Version) -> None:
        self.header, self.weights = version
        self.spec = FeatureSpec.model_validate(self.header.spec)
        self._hasher, self._predictor = Hasher(self.spec), Predictor(self.weights)

    def predict(self, events: Blobs) -> tuple[NDArray[np.float64], Bytes]:
        """The predictions of the sound events, and the fault of every event."""
        features, faults = self._hasher.hash(events)
        return self._predictor.predict(features), faults

    def explain(self, event: bytes) -> dict[str, Any]:
        """What each part of a sound event adds to its logit, the largest first."""
        features, names = self._hasher.hash_with_names(event)
        linear = _look_up(self.weights.linear, features.keys)[:, 0] * features.values
        vectors = _look_up(self.weights.factors, features.keys) * features.values[:, None]
        fields: defaultdict[str, float] = defaultdict(float)
        pairs: defaultdict[str, float] = defaultdict(float)
        for name, term in zip(names, linear.tolist(), strict=True):
            fields[name] += term
        for i, j in combinations(np.flatnonzero(features.interacts & vectors.any(axis=1)), 2):
            pair = " * ".join(sorted((names[i], names[j])))
            pairs[pair] += float(vectors[i] @ vectors[j] / features.interacts.sum())
        return {"bias": self.weights.bias, "fields": _by_size(fields), "pairs": _by_size(pairs)}


def _look_up(rows: Rows, keys: Hashes) -> Floats:
    values = np.zeros((len(keys), rows.values.shape[1]), np.float32)
    for entry, at in enumerate(np.searchsorted(rows.keys, keys).tolist()):
        if at < len(rows.keys) and rows.keys[at] == keys[entry]:
            values[entry] = rows.values[at]
    return values


def _by_size(terms: dict[str, float]) -> dict[str, float]:
    return dict(sorted(terms.items(), key=lambda item: -abs(item[1])))
