"""One version of the weights, ready to score events. Immutable, so threads may share it."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from itertools import combinations
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import FILTERED, Blobs, Bytes, Records
from stream_ftrl.config.events import KEY, ImpressionSettings
from stream_ftrl.events.candidates import merged
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.explaining import explain_fault
from stream_ftrl.events.faults import MAX_FEATURES, Fault
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.scoring.predictor import Predictor
from stream_ftrl.scoring.unread import Unread
from stream_ftrl.weights.file import Version

_NO_SLATE = FILTERED, Fault.TOO_MANY_ITEMS
_UNREAD = 200  # in place of a fault, since only scorers refuse such events
_EXPLAINED = 3  # finding the field at fault takes far longer than a prediction


class Ranking(np.ndarray[tuple[int], np.dtype[np.float64]]):
    """The chance of a click for each candidate, in order. NaN for one that cannot be scored."""

    errors: Mapping[int, str] = MappingProxyType({})
    """By a candidate's place: why it has no prediction."""
    version: int = 0


class ServedModel:
    def __init__(self, version: Version) -> None:
        self.header, self.weights = version
        self.spec = self.header.spec
        self._hasher = Hasher(self.spec, self.header.first_places)
        self._predictor, self._unread = Predictor(self.weights), Unread(self.header, self._hasher)
        self._each = np.frombuffer((self.spec.each or "").encode(), np.uint8)
        self._events = ImpressionSettings(id=self.spec.id, each=self.spec.each, request_id=None)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._events, self.spec.needs_positions)

    def items(self, records: Records) -> tuple[Records, Bytes]:
        """A record for each item of each slate, and the faults of those that are no slates."""
        if not self.spec.each:
            return records, np.zeros(records.size, np.uint8)
        records, events = self._decoder.split(records, now=0)  # a scorer uses no times
        return records, events.faults * np.isin(events.faults, _NO_SLATE)

    def ids(self, records: Records) -> list[Any]:
        by_key = self._events.id_parts == (KEY,)
        decoder = Decoder(ImpressionSettings()) if by_key else self._decoder
        return decoder.ids(records.keys, records.values)

    def cause(self, fault: int, event: bytes) -> str:
        if fault == FILTERED:
            return "the slate is empty"
        if fault == _UNREAD:
            return self._unread.cause(event) or ""
        return explain_fault(Fault(fault), event, self.spec)

    def predict(self, events: Blobs) -> tuple[NDArray[np.float64], Bytes]:
        """The predictions of the sound events, and the fault of every event."""
        features, faults = self._hasher.hash(events)
        predictions = self._predictor.predict(features)
        sound = events if features.size == events.size else events.take(faults == 0)
        if unread := self._unread.events(sound, features):
            faults[np.flatnonzero(faults == 0)[unread]] = _UNREAD
            predictions = np.delete(predictions, unread)
        return predictions, faults

    def rank_logged(self, event: bytes) -> Ranking:
        """The items of a slate, or else the one event."""
        records, faults = self.items(Records.of(Blobs.of([event])))
        if faults[0] == Fault.TOO_MANY_ITEMS:
            return self._ranking(np.full(1, np.nan), {0: Fault.TOO_MANY_ITEMS.cause})
        return self._ranking(*self._predict_items(records.values.take(faults == 0)))

    def rank(self, events: Blobs) -> Ranking:
        """The first event is the context, and the others are its candidates."""
        features, whole = self._hasher.hash_apart(events, self._each)
        predictions, errors = self._predictor.predict(features, shared=True)[1:], {}
        if len(rows := np.flatnonzero(whole[1:]).tolist()):
            together = Blobs.of([merged(events.item(0), events.item(row + 1)) for row in rows])
            predictions[rows], found = self._predict_merged(together)
            errors = {rows[place]: cause for place, cause in found.items()}
        for place, cause in self._unread.candidates(events, features):
            predictions[place] = np.nan
            errors.setdefault(place, cause)
        return self._ranking(predictions, dict(sorted(errors.items())))

    def _ranking(self, predictions: NDArray[np.float64], errors: dict[int, str]) -> Ranking:
        ranking = predictions.view(Ranking)
        ranking.errors, ranking.version = errors, self.header.version
        return ranking

    def _predict_merged(self, events: Blobs) -> tuple[NDArray[np.float64], dict[int, str]]:
        """One prediction or one cause for each event. A slate must have exactly one item."""
        items, faults = self.items(Records.of(events))
        counts = np.bincount(items.offsets, minlength=events.size)
        firsts = np.cumsum(counts) - counts
        rows = np.flatnonzero((counts == 1) & (faults[firsts] == 0))
        predictions = np.full(events.size, np.nan)
        predictions[rows], found = self._predict_items(items.values.take(firsts[rows]))
        errors = {int(rows[place]): cause for place, cause in found.items()}
        for row in np.flatnonzero(faults[firsts]).tolist():
            errors[row] = self.cause(faults[firsts[row]], events.item(row))
        for row in np.flatnonzero(counts > 1).tolist():
            errors[row] = f"it is a slate of {counts[row]} items"
        return predictions, dict(sorted(errors.items()))

    def _predict_items(self, items: Blobs) -> tuple[NDArray[np.float64], dict[int, str]]:
        """One prediction or one cause for each item."""
        predictions, (sound, faults) = np.full(items.size, np.nan), self.predict(items)
        predictions[faults == 0] = sound
        errors = {
            row: self.cause(faults[row], items.item(row))
            if number < _EXPLAINED or faults[row] == _UNREAD
            else Fault(faults[row]).cause
            for number, row in enumerate(np.flatnonzero(faults).tolist())
        }
        return predictions, errors

    def known(self, event: bytes) -> list[tuple[str, bool]]:
        """The field of each feature of a sound event, and whether the weights have that feature."""
        features, names = self._hasher.hash_with_names(event)
        linear = self.weights.served_linear(features.keys)
        factors = self.weights.factors.look_up(features.keys).any(axis=1)
        return list(zip(names, np.logical_or(linear, factors).tolist(), strict=True))

    def explain(self, event: bytes, most: int = MAX_FEATURES) -> dict[str, Any]:
        """What each part of a sound event adds to its logit, the largest first.

        An event with over `most` features gets an `error` instead.
        """
        features, names = self._hasher.hash_with_names(event)
        if len(names) > most:
            return {"error": f"it has too many features to explain: over {most}"}
        linear = self.weights.served_linear(features.keys) * features.values
        vectors = self.weights.factors.look_up(features.keys) * features.values[:, None]
        fields: defaultdict[str, float] = defaultdict(float)
        pairs: defaultdict[str, float] = defaultdict(float)
        for name, term in zip(names, linear.tolist(), strict=True):
            fields[name] += term
        for i, j in combinations(np.flatnonzero(features.interacts & vectors.any(axis=1)), 2):
            term = float(vectors[i] @ vectors[j] / features.interacts.sum())
            if names[i] == names[j] and self.spec.has_resolutions(names[i]):
                fields[names[i]] += term
            else:
                pairs[" * ".join(sorted((names[i], names[j])))] += term
        return {"bias": self.weights.bias, "fields": _by_size(fields), "pairs": _by_size(pairs)}


def _by_size(terms: dict[str, float]) -> dict[str, float]:
    return dict(sorted(terms.items(), key=lambda item: -abs(item[1])))
