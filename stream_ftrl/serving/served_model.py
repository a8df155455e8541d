"""One version of the weights, ready to score events. Immutable, so threads may share it."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from itertools import combinations
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import FILTERED, Blobs, Bytes, Features, Hashes, Ints, Records
from stream_ftrl.config.events import KEY, WHOLE_EVENT, ImpressionSettings
from stream_ftrl.events.candidates import Scanned, slate_sizes
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.explaining import explain_parse_error
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.listing import value_at
from stream_ftrl.events.parse_errors import MAX_FEATURES, MAX_ITEMS, MAX_SLATE_BYTES, ParseError
from stream_ftrl.events.scanner import OBJECT
from stream_ftrl.serving.exploration import Uncertainty
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.serving.requests import Underlay, empty_at, merged
from stream_ftrl.serving.unknown_fields import UnknownFields
from stream_ftrl.snapshots.weights.file import Version

_NO_SLATE = FILTERED, ParseError.TOO_MANY_ITEMS
_FIT_CONTEXT = ParseError.NONE, ParseError.MISSING_FEATURES
_FIRST = slice(1)
_NO_KEYS = np.empty(0, np.uint64)
_UNKNOWN_FIELDS = 200  # in place of a parse error, since only scorers refuse such events
_EXPLAINED = 3  # finding the malformed field takes far longer than a prediction
_CHEAP_BYTES = 2**20  # of copies of a context, which are then not worth avoiding
_GROWTH = 16  # by which copies may multiply a request, beyond what a slate's may take


class Ranking(np.ndarray[tuple[int], np.dtype[np.float64]]):
    """The chance of a click for each candidate, in order. NaN for one that cannot be scored."""

    errors: Mapping[int, str] = MappingProxyType({})
    """By a candidate's index: why it has no prediction."""
    version: int = 0
    variances: NDArray[np.float64] | None = None
    """Of each logit, without what the candidates share. Only for a `Chooser` that explores."""


class _Scores(NamedTuple):
    """A ranking in the making."""

    predictions: NDArray[np.float64]
    errors: dict[int, str]
    variances: NDArray[np.float64] | None
    shared: Hashes
    """The context's keys, which add no variance."""


class ServedModel:
    def __init__(self, version: Version) -> None:
        self.header, self.weights = version
        self.spec = self.header.spec
        self._hasher = Hasher(self.spec, self.header.first_places)
        self._predictor = Predictor(self.weights)
        self._unknown = UnknownFields(self.header, self._hasher)
        self._uncertainty = Uncertainty(version)
        self._explores_crosses = any(self.spec.fields[name].of for name in self.spec.explored)
        self._each = np.frombuffer((self.spec.each or "").encode(), np.uint8)
        self._events = ImpressionSettings(id=self.spec.id, each=self.spec.each, request_id=None)

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._events, self.spec.needs_positions)

    def items(self, records: Records) -> tuple[Records, Bytes]:
        """Return a record for each item of each slate, and the errors of empty or large slates."""
        if not self.spec.each:
            return records, np.zeros(records.size, np.uint8)
        records, events = self._decoder.split(records, now=0)  # a scorer uses no times
        return records, events.parse_errors * np.isin(events.parse_errors, _NO_SLATE)

    def ids(self, records: Records) -> list[Any]:
        by_key = self._events.id_parts == (KEY,)
        decoder = Decoder(ImpressionSettings()) if by_key else self._decoder
        return decoder.ids(records.keys, records.values)

    def cause(self, parse_error: int, event: bytes) -> str:
        if parse_error == FILTERED:
            return "the slate is empty"
        if parse_error == _UNKNOWN_FIELDS:
            return self._unknown.cause(event) or ""
        return explain_parse_error(ParseError(parse_error), event, self.spec)

    def prepare_causes(self) -> None:
        """Loads the kernels that only bad events need."""
        self.cause(ParseError.MISSING_FEATURES, b"{}")
        self.cause(_UNKNOWN_FIELDS, b"{}")

    def predict(self, events: Blobs) -> tuple[NDArray[np.float64], Bytes]:
        """Return the predictions of the valid events, and every event's parse error."""
        features, parse_errors = self._hasher.hash(events)
        predictions = self._predictor.predict(features)
        valid = events if features.size == events.size else events.take(parse_errors == 0)
        if refused := self._unknown.events(valid, features):
            parse_errors[np.flatnonzero(parse_errors == 0)[refused]] = _UNKNOWN_FIELDS
            predictions = np.delete(predictions, refused)
        return predictions, parse_errors

    def logged_items(self, event: bytes) -> Blobs | None:
        """The items of a slate, or else the one event. None if there are too many."""
        records, parse_errors = self.items(Records.of(Blobs.of([event])))
        return (
            None
            if parse_errors[0] == ParseError.TOO_MANY_ITEMS
            else records.values.take(parse_errors == 0)
        )

    def rank_logged(self, event: bytes, explore: bool = False) -> Ranking:
        if (items := self.logged_items(event)) is None:
            return self._ranking(np.full(1, np.nan), {0: ParseError.TOO_MANY_ITEMS.cause})
        return self.rank_items(items, explore)

    def rank_items(self, items: Blobs, explore: bool) -> Ranking:
        """Whole events. The values that all of them have count as their context."""
        ranking = self._ranking(*self._predict_items(items))
        if explore and self._uncertainty.explores:
            features, parse_errors = self._hasher.hash(items)
            keys, counts = np.unique(features.keys, return_counts=True)
            ranking.variances = np.zeros(items.size)
            ranking.variances[parse_errors == 0] = self._variances(
                features, keys[counts == features.size]
            )
        return ranking

    def rank(self, request: Scanned, explore: bool = False) -> Ranking:
        """The first event is the context, and the others are its candidates."""
        events, variances, shared = request.events, None, _NO_KEYS
        features, whole = self._hasher.hash_apart(request, self._each)
        predictions, errors = self._predictor.predict(features, shared=True)[1:], dict[int, str]()
        rows = np.flatnonzero(whole[1:])
        if explore and self._uncertainty.explores:
            # Only a cross or a merge brings the context's values into a candidate's row.
            mixed = self._explores_crosses or len(rows)
            shared = self._hasher.hash(events.take(_FIRST))[0].keys if mixed else _NO_KEYS
            variances = self._variances(features, shared)[1:]
        if len(rows):
            predictions[rows] = np.nan
            self._rank_touching(events, rows, _Scores(predictions, errors, variances, shared))
        for index, cause in self._unknown.candidates(events, features):
            predictions[index] = np.nan
            errors.setdefault(index, cause)
        ranking = self._ranking(predictions, dict(sorted(errors.items())))
        ranking.variances = variances
        return ranking

    def _rank_touching(self, events: Blobs, rows: Ints, scores: _Scores) -> None:
        """The candidates that cannot be hashed beside the context as it is."""
        context = Underlay(text := events.item(0))
        left = {row: events.item(row + 1) for row in rows.tolist()}
        budget = MAX_SLATE_BYTES + _GROWTH * int((events.ends - events.starts).sum())
        if len(text) * len(left) > _CHEAP_BYTES:
            # Either side may lack the object that holds the features, if the other has it.
            path = "" if self.spec.path == WHOLE_EVENT else self.spec.path
            found, holder = value_at(text, path), empty_at(path)
            lent = holder if found and found.kind == OBJECT else b"{}"
            for batch, replaced in list(context.batches(left)):
                if len(batch) > 2 and budget > 0:
                    rest, taken = context.parted(replaced)
                    own = Underlay(merged(lent, taken))
                    parts = [merged(holder, rest), *(own.under(left[row]) for row in batch)]
                    budget -= sum(map(len, parts))
                    for row in self._rank_apart(Blobs.of(parts), np.array(batch), scores).tolist():
                        del left[row]
        together = {}
        for row, candidate in left.items():
            if budget > 0:
                together[row] = context.under(candidate)
                budget -= len(together[row])
        if together:
            self._rank_whole(Blobs.of([*together.values()]), np.array([*together]), scores)
        if len(together) < len(left):
            cause = "too many candidates would each need their own copy of so large a context"
            if (parse_error := self._hasher.hash(events.take(_FIRST))[1][0]) not in _FIT_CONTEXT:
                cause += f", in which {self.cause(parse_error, text)}"
            scores.errors.update(dict.fromkeys(left.keys() - together.keys(), cause))

    def _rank_apart(self, parts: Blobs, rows: Ints, scores: _Scores) -> Ints:
        """The first part is a context. Returns the rows that could be scored beside it."""
        single, items, _ = self._single_items(parts.take(slice(1, None)))
        request = Scanned.of(Blobs.joined([parts.take(_FIRST), items]))
        features, whole = self._hasher.hash_apart(request, self._each)
        valid = ~(whole[1:] | self._unknown.doubts(features))
        rows = rows[single][valid]
        scores.predictions[rows] = self._predictor.predict(features, shared=True)[1:][valid]
        if scores.variances is not None:
            scores.variances[rows] = self._variances(features, scores.shared)[1:][valid]
        return rows

    def _rank_whole(self, events: Blobs, rows: Ints, scores: _Scores) -> None:
        single, items, found = self._single_items(events)
        scores.errors.update({int(rows[index]): cause for index, cause in found.items()})
        rows = rows[single]
        scores.predictions[rows], found = self._predict_items(items)
        scores.errors.update({int(rows[index]): cause for index, cause in found.items()})
        if scores.variances is not None:
            own, parse_errors = self._hasher.hash(items)
            scores.variances[rows[parse_errors == 0]] = self._variances(own, scores.shared)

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
        if not self.spec.each:
            return np.arange(events.size), events, {}
        sizes = slate_sizes(events, self._each)  # first, since each item copies its event
        errors = {
            row: f"it is a slate of {sizes[row]} items"
            if sizes[row] <= MAX_ITEMS
            else ParseError.TOO_MANY_ITEMS.cause
            for row in np.flatnonzero(sizes > 1).tolist()
        }
        rows = np.flatnonzero(sizes <= 1)
        items, parse_errors = self.items(Records.of(events.take(rows)))
        errors |= {
            int(rows[at]): self.cause(parse_errors[at], b"") for at in np.flatnonzero(parse_errors)
        }
        return rows[parse_errors == 0], items.values.take(parse_errors == 0), errors

    def _predict_items(self, items: Blobs) -> tuple[NDArray[np.float64], dict[int, str]]:
        """One prediction or one cause for each item."""
        predictions, (valid, parse_errors) = np.full(items.size, np.nan), self.predict(items)
        predictions[parse_errors == 0] = valid
        errors = {
            row: self.cause(parse_errors[row], items.item(row))
            if number < _EXPLAINED or parse_errors[row] == _UNKNOWN_FIELDS
            else ParseError(parse_errors[row]).cause
            for number, row in enumerate(np.flatnonzero(parse_errors).tolist())
        }
        return predictions, errors

    def known(self, event: bytes) -> list[tuple[str, bool]]:
        """Return the field of each feature of a valid event, and whether the weights have it."""
        features, names = self._hasher.hash_with_names(event)
        linear = self.weights.served_linear(features.keys)
        factors = self.weights.factors.look_up(features.keys).any(axis=1)
        return list(zip(names, np.logical_or(linear, factors).tolist(), strict=True))

    def explain(self, event: bytes, most: int = MAX_FEATURES) -> dict[str, Any]:
        """Return what each part of a valid event adds to its logit, the largest first.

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
