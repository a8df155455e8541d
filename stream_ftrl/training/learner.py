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
    nest,
)
from stream_ftrl.config.settings import Settings
from stream_ftrl.evaluation.logged import LoggedPredictions
from stream_ftrl.evaluation.quality import Evaluator
from stream_ftrl.evaluation.slices import Slices
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec, field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.join.stats import JoinStats
from stream_ftrl.model.model import Model
from stream_ftrl.training.presence import Presence
from stream_ftrl.training.skips import without

log = logging.getLogger(__name__)

OTHERS = "*"
_SKIPPED = 255  # in place of a fault


class HashedBatch(NamedTuple):
    examples: Examples
    features: Features
    """Of the sound examples."""
    faults: Bytes
    skipped_labels: Bools


class LearntBatch(NamedTuple):
    """What became of a batch of examples."""

    learnt: Examples
    features: Features
    predictions: Floats
    """Each made before its example was learnt."""
    rejected: Examples
    faults: Bytes

    @property
    def rows(self) -> LabelledRows:
        return LabelledRows.of(self.learnt, self.features)


class Restored(NamedTuple):
    """What a learner goes on from."""

    model: Model
    evaluator: State | None
    dropped: Ints
    """By label and fault."""
    readings: dict[str, str]
    """How each field was last read. Weights are of no use under another reading."""


class Learner:
    def __init__(
        self, settings: Settings, skips: Sequence[Span] = (), restored: Restored | None = None
    ) -> None:
        self.spec, self.skips = FeatureSpec.of(settings), sorted(set(skips))
        self._hasher, self._warned = Hasher(self.spec), False
        self.model, evaluated, self._dropped, self.readings = restored or Restored(
            Model(settings.model),
            None,
            np.zeros((2, 256), np.int64),
            {name: self.spec.reading(name) for name in self.spec.fields},
        )
        self.evaluator = Evaluator(settings.metrics.window, evaluated)
        self.presence = Presence(list(dict.fromkeys([*self.spec.listed, *settings.metrics.slices])))
        fields_of, window = self.spec.fields, settings.metrics.window
        self.slices = {
            name: Slices(name, fields_of.get(name) or fields_of[ALL_OTHERS], window)
            for name in settings.metrics.slices
        }
        path = settings.impressions.logged_prediction
        self.logged = LoggedPredictions(path, window) if path else None
        self.model.reserve_fields(map(field_id, sorted(self.spec.listed)))
        names = [*self.readings, *self.spec.listed]
        self._field_names: dict[int | None, str] = {field_id(name): name for name in names}
        self._field_names[None] = OTHERS

    def hash(self, examples: Examples) -> HashedBatch:
        """Changes nothing, so it may run ahead of `learn`, on another thread."""
        skipped = np.zeros(examples.size, np.bool_)
        for span in self.skips:
            skipped |= span.holds(examples.clocks)
        skipped_labels = examples.labels[skipped]
        if len(skipped_labels):
            examples = examples.take(~skipped)
        return HashedBatch(examples, *self._hasher.hash(examples.values), skipped_labels)

    def rows_of(self, examples: Examples) -> LabelledRows:
        """Those that it would learn."""
        examples, features, faults, _ = self.hash(examples)
        return LabelledRows.of(examples.take(faults == 0), features)

    def unskip(self, spans: Sequence[Span]) -> None:
        self.skips = without(self.skips, spans)

    def learn(self, hashed: HashedBatch) -> LearntBatch:
        examples, features, faults, skipped_labels = hashed
        self._dropped[:, _SKIPPED] += np.bincount(skipped_labels, minlength=2)
        bad = np.flatnonzero(faults)
        rejected = examples.take(bad)
        if rejected.size:
            np.add.at(self._dropped, (rejected.labels.astype(int), faults[bad]), 1)
            examples = examples.take(faults == 0)
        predictions = self.model.learn(LabelledRows.of(examples, features))
        self._name_new_fields(examples, features)
        self.presence.observe(features)
        self.evaluator.add(examples.labels, examples.weights, predictions)
        for slices in self.slices.values():
            slices.add(examples, features, predictions)
        if self.logged:
            self.logged.add(examples, predictions)
        return LearntBatch(examples, features, predictions, rejected, faults[bad])

    def scales(self) -> dict[str, tuple[float, float]]:
        return dict(sorted((self.name_of(n), pair) for n, pair in self.model.scales().items()))

    def importance(self) -> dict[str, float]:
        added = sorted(self.model.importance().items(), key=lambda item: -item[1])
        return {self.name_of(field): loss for field, loss in added}

    def name_of(self, field: int | None) -> str:
        return self._field_names.get(field) or f"#{field:08x}"

    def _name_new_fields(self, examples: Examples, features: Features) -> None:
        """Kernels know fields by hash alone, so one event that has the field is read in Python."""
        ids = self.model.scales().keys()
        for new in ids - self._field_names.keys() if examples.size else ():
            row = np.searchsorted(features.starts, np.argmax(features.fields == new), "right") - 1
            own, names = self._hasher.hash_with_names(examples.values.item(int(row)))
            self._field_names[new] = dict(zip(own.fields.tolist(), names, strict=True)).get(new, "")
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
        *by_fault, skipped = self._dropped.sum(axis=0).tolist()
        moved = {"skipped": skipped, "malformed": sum(by_fault)}
        malformed = dict(join.malformed)
        for fault in np.flatnonzero(by_fault).tolist():
            reason = Side.IMPRESSIONS, fault
            malformed[reason] = malformed.get(reason, 0) + by_fault[fault]
        join = join.plus({"positive": -positive, "negative": -negative, **moved}, {})
        return replace(join, malformed=malformed)

    def state(self, room: Bytes | None = None) -> State:
        return {
            **nest("model", self.model.state(room)),
            **nest("evaluator", self.evaluator.state()),
            "dropped": self._dropped.copy(),
        }
