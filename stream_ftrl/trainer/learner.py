"""Hashes examples, learns them, and keeps the score."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import (
    Bools,
    Bytes,
    Examples,
    Features,
    Floats,
    Ints,
    LabelledRows,
    Side,
    Span,
    State,
    Weights,
    nest,
)
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec, field_id
from stream_ftrl.events.names import FieldNames
from stream_ftrl.events.stream_hasher import StreamHasher
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.metrics.quality import Evaluator
from stream_ftrl.metrics.slices import Slices
from stream_ftrl.model.calibration import BiasCalibration
from stream_ftrl.model.logit import NO_ABLATIONS
from stream_ftrl.model.model import ChangeCursor, Model
from stream_ftrl.snapshots.manifests import Forgotten, united
from stream_ftrl.trainer.export import Sampling, first_positions, with_evidence
from stream_ftrl.trainer.field_checks import Presence
from stream_ftrl.trainer.forgetting import Blocklist, purge
from stream_ftrl.trainer.fresh.corrections import Corrections
from stream_ftrl.trainer.requests import without

log = logging.getLogger(__name__)

_SKIPPED = 255  # in place of a fault
_MOST_FORGOTTEN = 30_000  # their keys are in the manifest, which must fit one record


class HashedBatch(NamedTuple):
    examples: Examples
    features: Features
    """Of the sound examples."""
    parse_errors: Bytes
    skipped_labels: Bools


class LearntBatch(NamedTuple):
    """What became of a batch of examples."""

    learnt: Examples
    features: Features
    predictions: Floats
    """What each example is judged by: progressive, or else served, and NaN before any version."""
    rejected: Examples
    parse_errors: Bytes
    progressive: Floats
    """Each made just before its example was learnt. They lag behind served predictions."""

    @property
    def rows(self) -> LabelledRows:
        return LabelledRows.of(self.learnt, self.features)

    @property
    def judged(self) -> tuple[Bools, Floats, Floats]:
        """The labels, weights and predictions of the examples that have a prediction."""
        own = ~np.isnan(self.predictions)
        return self.learnt.labels[own], self.learnt.weights[own], self.predictions[own]


class Restored(NamedTuple):
    """What a learner goes on from."""

    model: Model
    bias_calibration: State | None
    evaluator: State | None
    dropped: Ints
    """By label and fault."""
    readings: dict[str, str]
    """How each field was last read. Weights are of no use under another reading."""
    forgotten: Forgotten


class Learner:
    def __init__(
        self, settings: Settings, skips: Sequence[Span] = (), restored: Restored | None = None
    ) -> None:
        self.spec, self.skips = FeatureSpec.of(settings), sorted(set(skips))
        self._hasher, self._warned = StreamHasher(self.spec), False
        restored = restored or Restored(
            Model(settings.model),
            None,
            None,
            np.zeros((2, 256), np.int64),
            {name: self.spec.reading(name) for name in self.spec.fields},
            {},
        )
        self._negative_rate = settings.sampling.negative_rate
        self._entries = self.spec.fields | settings.features
        self.model, centred, evaluated, self._dropped, self.readings, self.forgotten = restored
        self._blocklist = Blocklist(self.spec, self.forgotten)
        self.bias_calibration = BiasCalibration(centred)
        self.evaluator = Evaluator(settings.metrics.window, evaluated)
        self.presence = Presence(list(dict.fromkeys([*self.spec.listed, *settings.metrics.slices])))
        self._window = settings.metrics.window
        self.slices = {name: self._new_slices(name) for name in settings.metrics.slices}
        self.model.reserve_fields(map(field_id, sorted(self.spec.listed)))
        self.names = FieldNames(self._hasher, [*self.readings, *self.spec.listed])

    def hash(self, examples: Examples) -> HashedBatch:
        """Changes nothing, so it may run ahead of `learn`, on another thread."""
        skipped = np.zeros(examples.size, np.bool_)
        for span in self.skips:
            skipped |= span.holds(examples.watermarks)
        skipped_labels = examples.labels[skipped]
        if len(skipped_labels):
            examples = examples.take(~skipped)
        features, parse_errors = self._hasher.hash_batch(examples.values)
        features = self._blocklist.strip(examples.values, features, parse_errors)
        return HashedBatch(examples, features, parse_errors, skipped_labels)

    def rows_of(self, examples: Examples) -> LabelledRows:
        """Those that it would learn."""
        examples, features, parse_errors, _ = self.hash(examples)
        return LabelledRows.of(examples.take(parse_errors == 0), features)

    def unskip(self, spans: Sequence[Span]) -> None:
        self.skips = without(self.skips, spans)

    def forget(self, features: Forgotten) -> None:
        """Take them out of the model, and never learn them again."""
        known, fields = self.model.scales().keys(), self.spec.fields
        parts = {part for field in fields.values() if field.kind == "cross" for part in field.of}
        for name in features:
            reading = self.spec.reading(name) or self.readings.get(name) or "category"
            if reading != "category" or not (name in parts or known & {field_id(name), None}):
                raise StreamFtrlError(f"the model has no category or list named {name!r}.")
        forgotten = united(self.forgotten, features)
        if sum(map(len, forgotten.values())) > _MOST_FORGOTTEN:
            raise StreamFtrlError(
                f"a model can forget at most {_MOST_FORGOTTEN:,} values. Train one under a new "
                "name from a log that lacks them."
            )
        self.bias_calibration = BiasCalibration(
            purge(features, fields, self.model, self.bias_calibration.state())
        )
        self.forgotten, self._blocklist = forgotten, Blocklist(self.spec, forgotten)
        for name in features.keys() & self.slices:  # their metrics are labelled with values
            self.slices[name] = self._new_slices(name)

    def _new_slices(self, name: str) -> Slices:
        fields = self.spec.fields
        return Slices(name, fields.get(name) or fields[ALL_OTHERS], self._window)

    def learn(self, hashed: HashedBatch) -> LearntBatch:
        examples, features, parse_errors, skipped_labels = hashed
        self._dropped[:, _SKIPPED] += np.bincount(skipped_labels, minlength=2)
        bad = np.flatnonzero(parse_errors)
        rejected = examples.take(bad)
        if rejected.size:
            np.add.at(self._dropped, (rejected.labels.astype(int), parse_errors[bad]), 1)
            examples = examples.take(parse_errors == 0)
        predictions, progressive = self._predict_and_learn(LabelledRows.of(examples, features))
        self.names.observe(examples.values, features)
        self._warn_of_many_fields()
        self.presence.observe(features)
        for slices in self.slices.values():
            slices.add(examples, features, predictions)
        return LearntBatch(
            examples, features, predictions, rejected, parse_errors[bad], progressive
        )

    def _predict_and_learn(self, rows: LabelledRows) -> tuple[Floats, Floats]:
        """The `predictions` and `progressive` of the batch."""
        progressive = self._learn_now(rows)
        return progressive, progressive

    def _learn_now(self, rows: LabelledRows, probed: Floats = NO_ABLATIONS) -> Floats:
        progressive = self.model.learn(rows, probed)
        self.bias_calibration.add(rows, progressive)
        self.evaluator.add(rows.labels, rows.weights, progressive)
        return progressive

    def weights(
        self, early: Corrections | None = None, since: ChangeCursor | None = None
    ) -> Weights:
        """As they are to be served: recentred. `early` adds to the evidence of explored fields."""
        shift, plain = self.bias_calibration.recentre(self.model), self.model.weights(since)
        places = first_positions(
            self.model, self.bias_calibration, self._entries, list(self.scales())
        )
        if explored := self.spec.explored:
            labels, weights, _ = self.evaluator.window()
            sampling = Sampling(labels.sum() / max(weights.sum(), 1), self._negative_rate)
            plain = with_evidence(plain, self.model, early, explored, sampling)
        return plain._replace(
            bias=plain.bias + shift,
            shift=shift,
            first_places=tuple(places),
            fields=self.model.field_ids() if self.spec.takes_others else (),
        )

    def scales(self) -> dict[str, tuple[float, float]]:
        return dict(sorted((self.names.of(n), pair) for n, pair in self.model.scales().items()))

    def half_lives(self) -> dict[str, float]:
        return dict(sorted((self.names.of(n), each) for n, each in self.model.half_lives().items()))

    def _warn_of_many_fields(self) -> None:
        ids = self.model.scales().keys()
        if None in ids and not self._warned:
            self._warned = True
            log.warning(
                "there are more than %d fields, so the later ones share their scales. "
                "List the fields that matter under `features`.",
                len(ids) - 1,
            )

    def forget_counts(self) -> None:
        """For a feed whose own counts start from zero."""
        self._dropped[:] = 0

    def with_dropped(self, join: JoinStats) -> JoinStats:
        """The join's counts, with the examples dropped here moved to `skipped` or `malformed`."""
        negative, positive = self._dropped.sum(axis=1).tolist()
        *by_parse_error, skipped = self._dropped.sum(axis=0).tolist()
        moved = {"skipped": skipped, "malformed": sum(by_parse_error)}
        malformed = dict(join.malformed)
        for parse_error in np.flatnonzero(by_parse_error).tolist():
            reason = Side.IMPRESSIONS, parse_error
            malformed[reason] = malformed.get(reason, 0) + by_parse_error[parse_error]
        join = join.plus({"positive": -positive, "negative": -negative, **moved})
        return replace(join, malformed=malformed)

    def state(self, room: Bytes | None = None) -> State:
        return {
            **nest("model", self.model.state(room)),
            **nest("centring", self.bias_calibration.state()),
            **nest("evaluator", self.evaluator.state()),
            "dropped": self._dropped.copy(),
        }
