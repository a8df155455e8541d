"""One version of the weights, ready to score events. Immutable, so threads may share it.

A caller's events are first brought into the shape and the form that the log had. A ranking's
candidates are then hashed *apart* from their context, or else each is *merged* over a copy of it.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import FILTERED, Blobs, Bytes, Features, Hashes, Ints, Records
from stream_ftrl.config.events import KEY, WHOLE_EVENT, ImpressionSettings
from stream_ftrl.events.candidates import Scanned, slate_sizes
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.explaining import explain_parse_error
from stream_ftrl.events.features import field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.parse_errors import MAX_FEATURES, MAX_ITEMS, ParseError
from stream_ftrl.serving.history import PublishedHistory
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.serving.ranking import Apart, Scores
from stream_ftrl.serving.reading.as_logged import AsLogged
from stream_ftrl.serving.reading.requests import Reader, Underlay, copy_budget
from stream_ftrl.serving.reading.unknown_fields import UnknownFields
from stream_ftrl.serving.uncertainty import Uncertainty
from stream_ftrl.snapshots.weights.file import Version

_NO_SLATE = FILTERED, ParseError.TOO_MANY_ITEMS
_FIT_CONTEXT = ParseError.NONE, ParseError.MISSING_FEATURES
_FIRST = slice(1)
_NO_KEYS = np.empty(0, np.uint64)
_UNKNOWN_FIELDS = 200  # in place of a parse error, since only scorers refuse such events
_EXPLAINED = 3  # finding the malformed field takes far longer than a prediction


class ServedModel:
    """Scores events by one version. *Items* are events as the trainer hashed them."""

    def __init__(self, version: Version) -> None:
        self.header, self.weights = version
        self.spec = self.header.spec
        self._hasher = Hasher(self.spec, self.header.first_places)
        self._predictor = Predictor(self.weights)
        self._history = PublishedHistory(version)
        self._unknown = UnknownFields(self.header, self._hasher)
        self._uncertainty = Uncertainty(version)
        self._explores_crosses = any(self.spec.fields[name].of for name in self.spec.explored)
        self._each = np.frombuffer((self.spec.each or "").encode(), np.uint8)
        self._events = ImpressionSettings(id=self.spec.id, each=self.spec.each, request_id=None)

    @cached_property
    def as_logged(self) -> AsLogged:
        """The rewriter of a caller's events. The trainer's own need none."""
        return AsLogged(self.header, self.weights, self._unknown)

    @cached_property
    def reader(self) -> Reader:
        """What turns a caller's dicts, texts and frames into JSON for this model alone."""
        return Reader([self.as_logged])

    @cached_property
    def _decoder(self) -> Decoder:
        return Decoder(self._events, self.spec.needs_positions)

    @cached_property
    def _blank_prediction(self) -> float:
        """The prediction for an event without a feature."""
        hasher = Hasher(
            self.spec.model_copy(update={"path": WHOLE_EVENT}), self.header.first_places
        )
        features, _ = hasher.hash(Blobs.of([b"{}"]))
        return float(self._predictor.predict(features)[0])

    # Items

    def items(self, records: Records) -> tuple[Records, Bytes]:
        """Return the items of a caller's events, and the errors of empty or large slates."""
        return self._split(records._replace(values=self.as_logged.events(records.values)))

    def logged_items(self, event: bytes) -> Blobs | None:
        """Return the items of a slate, or else the one event. None if there are too many."""
        records, parse_errors = self.items(Records.of(Blobs.of([event])))
        if parse_errors[0] == ParseError.TOO_MANY_ITEMS:
            return None
        return records.values.take(parse_errors == 0)

    def _split(self, records: Records) -> tuple[Records, Bytes]:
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

    def prepare(self) -> None:
        """Load the kernels that only bare or malformed events need."""
        self.cause(ParseError.MISSING_FEATURES, b"{}")
        self.cause(_UNKNOWN_FIELDS, b"{}")
        self.as_logged.prepare()

    # Predictions

    def predict(self, items: Blobs) -> tuple[NDArray[np.float64], Bytes]:
        """Return each item's prediction, or NaN, and each one's parse error."""
        features, parse_errors = self._hasher.hash(items)
        predictions, unread = self._predict_rows(items, features, parse_errors)
        if unread:
            predictions[unread] = np.nan
            parse_errors[unread] = _UNKNOWN_FIELDS
        return predictions, parse_errors

    def _predict_rows(
        self, items: Blobs, features: Features, parse_errors: Bytes
    ) -> tuple[NDArray[np.float64], list[int]]:
        """Return each item's prediction, or NaN, and the rows of which the model reads nothing."""
        of_valid = self._predictor.predict(self._history.added_to(features))
        if features.size == items.size:
            return of_valid, self._unknown.events(items, features)
        valid = np.flatnonzero(parse_errors == 0)
        predictions = np.full(items.size, np.nan)
        predictions[valid] = of_valid
        return predictions, valid[self._unknown.events(items.take(valid), features)].tolist()

    def score_logged(self, event: bytes, explore: bool = False) -> Scores:
        """Score a slate as it is logged, or one event."""
        if (items := self.logged_items(event)) is not None:
            return self.score_items(items, explore)
        scores = self.score_items(Blobs.blank(1))
        scores.errors[0] = ParseError.TOO_MANY_ITEMS.cause
        return scores

    def score_items(
        self, items: Blobs, explore: bool = False, shared: Hashes | None = None
    ) -> Scores:
        """Score whole items. The `shared` keys add no variance: by default, those that all have."""
        features, parse_errors = self._hasher.hash(items)
        predictions, unread = self._predict_rows(items, features, parse_errors)
        # Another model may read an event in which this one finds no features.
        featureless = parse_errors == ParseError.MISSING_FEATURES.value
        if featureless.any():
            predictions[featureless] = self._blank_prediction
        errors = {
            row: self.cause(parse_errors[row], items.item(row))
            if number < _EXPLAINED
            else ParseError(parse_errors[row]).cause
            for number, row in enumerate(np.flatnonzero(parse_errors * ~featureless).tolist())
        }
        variances = None
        if explore and self._uncertainty.explores:
            if shared is None:
                keys, counts = np.unique(features.keys, return_counts=True)
                shared = keys[counts == features.size]
            variances = np.zeros(items.size)
            variances[parse_errors == 0] = self._variances(features, shared)
        doubts = featureless.copy()
        doubts[unread] = True

        def why_unread(row: int) -> str | None:
            parse_error = ParseError.MISSING_FEATURES if featureless[row] else _UNKNOWN_FIELDS
            return self.cause(parse_error, items.item(row))

        return Scores(predictions, errors, variances, doubts, why_unread, self.header.version)

    def score(self, request: Scanned, explore: bool = False, numbers: Sequence[str] = ()) -> Scores:
        """Score candidates. The first event is their context. A formula reads their `numbers`."""
        request = self.as_logged.request(request, numbers)
        events = request.events
        features, must_merge = self._hasher.hash_apart(request, self._each)
        rows = must_merge[1:].nonzero()[0]
        variances = None
        shared = _NO_KEYS
        if explore and self._uncertainty.explores:
            # Only a cross or a merge brings the context's values into a candidate's row.
            if self._explores_crosses or len(rows):
                shared = self._hasher.hash(events.take(_FIRST))[0].keys
            variances = self._variances(features, shared)[1:]
        scores = Scores(
            predictions=self._predict_apart(features, request)[1:],
            errors={},
            variances=variances,
            doubts=self._unknown.doubts(events, features),
            why_unread=self._unknown.judge_of(events),
            version=self.header.version,
        )
        return self._with_merged(scores, events, rows, shared) if len(rows) else scores

    def score_apart(self, requests: Scanned, explore: bool, numbers: Sequence[str]) -> Apart:
        """Score many requests at once, as far as `score` would do no more than that for each."""
        requests = self.as_logged.request(requests, numbers)
        features, must_merge = self._hasher.hash_apart(requests, self._each)
        explores = explore and self._uncertainty.explores
        return Apart(
            predictions=self._predict_apart(features, requests),
            variances=self._uncertainty.variances(features) if explores else None,
            needs_context=must_merge | (explores and self._explores_crosses),
            doubts=self._unknown.uncleared(features) & ~requests.is_context,
        )

    def _predict_apart(self, features: Features, requests: Scanned) -> NDArray[np.float64]:
        return self._predictor.predict(self._history.added_to(features), requests.is_context)

    def _with_merged(self, scores: Scores, events: Blobs, rows: Ints, shared: Hashes) -> Scores:
        """Return the scores with those of these candidates, each merged over the context."""
        scores.predictions[rows] = np.nan
        merged = _merged_within_budget(events, rows)
        if left := rows[merged.size :].tolist():
            scores.errors.update(dict.fromkeys(left, self._why_not_merged(events)))
        single, items, errors = self._single_items(merged)
        scores.errors.update({int(rows[at]): cause for at, cause in errors.items()})

        rows = rows[single]
        whole = self.score_items(items, scores.variances is not None, shared)
        scores.predictions[rows] = whole.predictions
        scores.errors.update({int(rows[at]): cause for at, cause in whole.errors.items()})
        if scores.variances is not None:
            scores.variances[rows] = whole.variances
        unread = {int(rows[at]): whole.why_unread(at) for at in whole.doubts.nonzero()[0].tolist()}
        scores.doubts[list(unread)] = True
        return scores._replace(why_unread=lambda row: unread.get(row) or scores.why_unread(row))

    def _why_not_merged(self, events: Blobs) -> str:
        cause = "too many candidates would each need their own copy of so large a context"
        _, (parse_error,) = self._hasher.hash(events.take(_FIRST))
        if parse_error in _FIT_CONTEXT:
            return cause
        return f"{cause}, in which {self.cause(parse_error, events.item(0))}"

    def _variances(self, features: Features, shared: Hashes) -> NDArray[np.float64]:
        if len(shared):
            features = features._replace(values=features.values * ~np.isin(features.keys, shared))
        return self._uncertainty.variances(features)

    def _single_items(self, events: Blobs) -> tuple[Ints, Blobs, dict[int, str]]:
        """Return the rows that have exactly one item, those items, and why each other has not."""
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
        items, parse_errors = self._split(Records.of(events.take(rows)))
        errors |= {
            int(rows[at]): self.cause(parse_errors[at], b"") for at in np.flatnonzero(parse_errors)
        }
        return rows[parse_errors == 0], items.values.take(parse_errors == 0), errors

    # Explanations

    def known(self, item: bytes) -> list[tuple[str, bool]]:
        """Return the field of each feature of a valid item, and whether the weights have it."""
        features, names = self._hasher.hash_with_names(item)
        return list(zip(names, self.weights.knows(features.keys).tolist(), strict=True))

    def merged_item(self, context: bytes, candidate: bytes) -> bytes:
        """Return the item that a valid candidate stands for."""
        events = self.as_logged.request(Scanned.of(Blobs.of([context, candidate]))).events
        _, items, _ = self._single_items(_merged_within_budget(events, np.zeros(1, np.int64)))
        return items.item(0)

    def explain(self, event: bytes, most: int = MAX_FEATURES) -> dict[str, Any]:
        """Return what each part of a valid event adds to its logit, the largest first.

        An event with over `most` features gets an `error` instead.
        """
        features, names = self._hasher.hash_with_names(event)
        if len(names) > most:
            return {"error": f"it has too many features to explain: over {most}"}
        interacting = max(int(features.interacts.sum()), 1)
        features = self._history.added_to(features)
        histories = {field_id(name): name for name in self.spec.histories}
        names += [histories[field] for field in features.fields[len(names) :].tolist()]
        linear = self.weights.served_linear(features.keys) * features.values
        vectors = self.weights.factors.look_up(features.keys) * features.values[:, None]
        fields: defaultdict[str, float] = defaultdict(float)
        pairs: defaultdict[str, float] = defaultdict(float)
        for name, term in zip(names, linear.tolist(), strict=True):
            fields[name] += term
        rows = np.flatnonzero(features.interacts & vectors.any(axis=1))
        named = [(names[row], vectors[row]) for row in rows.tolist()]
        for (name, vector), (other_name, other) in combinations(named, 2):
            term = float(vector.dot(other)) / interacting
            has_parts = self.spec.has_resolutions(name) or name in histories.values()
            if name == other_name and has_parts:
                fields[name] += term
            else:
                pairs[" * ".join(sorted((name, other_name)))] += term
        return {"bias": self.weights.bias, "fields": _by_size(fields), "pairs": _by_size(pairs)}


def _merged_within_budget(events: Blobs, rows: Ints) -> Blobs:
    """Merge these candidates over the context, in order, for as long as the copies may grow."""
    context = Underlay(events.item(0))
    budget = copy_budget(events)
    merged: list[bytes] = []
    while len(merged) < len(rows) and budget > 0:
        merged.append(context.under(events.item(rows[len(merged)] + 1)))
        budget -= len(merged[-1])
    return Blobs.of(merged)


def _by_size(terms: dict[str, float]) -> dict[str, float]:
    return dict(sorted(terms.items(), key=lambda item: -abs(item[1])))
