"""One version of the weights, ready to score events. Immutable, so threads may share it."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from itertools import combinations
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import FILTERED, Blobs, Bytes, Features, Hashes, Ints, Records
from stream_ftrl.config.events import KEY, ImpressionSettings
from stream_ftrl.events.candidates import Scanned, merged
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.explaining import explain_fault
from stream_ftrl.events.faults import MAX_FEATURES, Fault
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.scoring.predictor import Predictor
from stream_ftrl.scoring.uncertainty import Uncertainty
from stream_ftrl.scoring.unread import Unread
from stream_ftrl.weights.file import Version

_NO_SLATE = FILTERED, Fault.TOO_MANY_ITEMS
_FIRST, _NO_KEYS = slice(1), np.empty(0, np.uint64)
_UNREAD = 200  # in place of a fault, since only scorers refuse such events
_EXPLAINED = 3  # finding the field at fault takes far longer than a prediction


class Ranking(np.ndarray[tuple[int], np.dtype[np.float64]]):
    """The chance of a click for each candidate, in order. NaN for one that cannot be scored."""

    errors: Mapping[int, str] = MappingProxyType({})
    """By a candidate's place: why it has no prediction."""
    version: int = 0
    variances: NDArray[np.float64] | None = None
    """Of each logit, without what the candidates share. Only for a `Chooser` that explores."""


class ServedModel:
    def __init__(self, version: Version) -> None:
        self.header, self.weights = version
        self.spec = self.header.spec
        self._hasher = Hasher(self.spec, self.header.first_places)
        self._predictor, self._unread = Predictor(self.weights), Unread(self.header, self._hasher)
        self._uncertainty = Uncertainty(version)
        self._explores_crosses = any(self.spec.fields[name].of for name in self.spec.explored)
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

    def logged_items(self, event: bytes) -> Blobs | None:
        """The items of a slate, or else the one event. None if there are too many."""
        records, faults = self.items(Records.of(Blobs.of([event])))
        return None if faults[0] == Fault.TOO_MANY_ITEMS else records.values.take(faults == 0)

    def rank_logged(self, event: bytes, explore: bool = False) -> Ranking:
        if (items := self.logged_items(event)) is None:
            return self._ranking(np.full(1, np.nan), {0: Fault.TOO_MANY_ITEMS.cause})
        return self.rank_items(items, explore)

    def rank_items(self, items: Blobs, explore: bool) -> Ranking:
        """Whole events. The values that all of them have count as their context."""
        ranking = self._ranking(*self._predict_items(items))
        if explore and self._uncertainty.explores:
            features, faults = self._hasher.hash(items)
            keys, counts = np.unique(features.keys, return_counts=True)
            ranking.variances = np.zeros(items.size)
            ranking.variances[faults == 0] = self._variances(
                features, keys[counts == features.size]
            )
        return ranking

    def rank(self, request: Scanned, explore: bool = False) -> Ranking:
        """The first event is the context, and the others are its candidates."""
        events, variances = request.events, None
        features, whole = self._hasher.hash_apart(request, self._each)
        predictions, errors = self._predictor.predict(features, shared=True)[1:], {}
        rows = np.flatnonzero(whole[1:])
        if explore and self._uncertainty.explores:
            # Only a cross or a merge brings the context's values into a candidate's row.
            mixed = self._explores_crosses or len(rows)
            shared = self._hasher.hash(events.take(_FIRST))[0].keys if mixed else _NO_KEYS
            variances = self._variances(features, shared)[1:]
        if len(rows):
            together = Blobs.of(
                [merged(events.item(0), events.item(row + 1)) for row in rows.tolist()]
            )
            single, items, found = self._single_items(together)
            errors = {int(rows[place]): cause for place, cause in found.items()}
            predictions[rows], rows = np.nan, rows[single]
            predictions[rows], found = self._predict_items(items)
            errors |= {int(rows[place]): cause for place, cause in found.items()}
            if variances is not None:
                own, faults = self._hasher.hash(items)
                variances[rows[faults == 0]] = self._variances(own, shared)
        for place, cause in self._unread.candidates(events, features):
            predictions[place] = np.nan
            errors.setdefault(place, cause)
        ranking = self._ranking(predictions, dict(sorted(errors.items())))
        ranking.variances = variances
        return ranking

    def _variances(self, features: Features, shared: Hashes) -> NDArray[np.float64]:
        if len(shared):
            features = features._replace(values=features.values * ~np.isin(features.keys, shared))
        return self._uncertainty.variances(features)

    def _ranking(self, predictions: NDArray[np.float64], errors: dict[int, str]) -> Ranking:
        ranking = predictions.view(Ranking)
        ranking.errors, ranking.version = errors, self.header.version
        return ranking

    def _single_items(self, events: Blobs) -> tuple[Ints, Blobs, dict[int, str]]:
        """The rows that have exactly one item, those items, and a cause for each other row."""
        items, faults = self.items(Records.of(events))
        counts = np.bincount(items.offsets, minlength=events.size)
        firsts = np.cumsum(counts) - counts
        rows, errors = np.flatnonzero((counts == 1) & (faults[firsts] == 0)), {}
        for row in np.flatnonzero(faults[firsts]).tolist():
            errors[row] = self.cause(faults[firsts[row]], events.item(row))
        for row in np.flatnonzero(counts > 1).tolist():
            errors[row] = f"it is a slate of {counts[row]} items"
        return rows, items.values.take(firsts[rows]), errors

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
