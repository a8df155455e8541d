"""The model with all that is kept beside it: its features and its quality."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np

from stream_ftrl.batches import (
    NO_ROWS,
    Bools,
    Bytes,
    Examples,
    Features,
    Floats,
    Ints,
    LabelledRows,
    Span,
    State,
    Weights,
    nest,
)
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.features import FeatureSpec, field_id
from stream_ftrl.events.schema import Schema
from stream_ftrl.metrics.quality import Evaluator
from stream_ftrl.metrics.slices import Slices
from stream_ftrl.model.history import new_history
from stream_ftrl.model.model import ChangeCursor, Model
from stream_ftrl.snapshots.manifests import Forgotten, united
from stream_ftrl.trainer.export import EarlyEvidence, with_evidence
from stream_ftrl.trainer.featurizer import Featurizer, HashedBatch
from stream_ftrl.trainer.forgetting import purge
from stream_ftrl.trainer.positions import Placed, Positions

if TYPE_CHECKING:  # its module reads the wall clock
    from stream_ftrl.metrics.status import Status

log = logging.getLogger(__name__)

_MOST_FORGOTTEN = 30_000  # their keys are in the manifest, which must fit one record


class LearntBatch(NamedTuple):
    """Examples that were learnt, and what was predicted for them."""

    learnt: Examples
    features: Features
    predictions: Floats
    """One for each example: progressive, or in a pass perhaps served, and then NaN at first."""
    progressive: Floats
    """One for each row that was learnt meanwhile. With served predictions, those are earlier."""
    at_first: Bools
    """Which examples stood at the first place, where a request without a position is scored."""
    without_position: Floats
    """The served predictions for such requests, in a pass that was asked for them."""
    strides: Ints | None = None
    """In a pass: how many examples each stands for. One with 0 has no served prediction."""

    @property
    def rows(self) -> LabelledRows:
        return LabelledRows.of(self.learnt, self.features)

    @property
    def comparable(self) -> Floats:
        """The predictions that are also an ad server's, with NaN for the others."""
        return np.where(self.at_first, self.predictions, np.float32(np.nan))


class Predicted(NamedTuple):
    """What a model predicted while it learnt some rows. The columns are as in `LearntBatch`."""

    predictions: Floats
    progressive: Floats
    without_position: Floats
    strides: Ints | None = None

    def of(self, examples: Examples, features: Features, at_first: Bools) -> LearntBatch:
        """Return the batch of these examples with these predictions."""
        return LearntBatch(
            learnt=examples,
            features=features,
            predictions=self.predictions,
            progressive=self.progressive,
            at_first=at_first,
            without_position=self.without_position,
            strides=self.strides,
        )


class Restored(NamedTuple):
    """What a learner goes on from."""

    model: Model
    readings: dict[str, str]
    """Each field's kind and transform when it was last learnt. Its weights fit no other."""
    forgotten: Forgotten
    evaluator: State | None = None
    dropped: Ints | None = None
    positions: State | None = None
    schema: Schema | None = None

    @classmethod
    def blank(cls, settings: Settings) -> "Restored":
        """Return the start of a model that has learnt nothing."""
        spec = FeatureSpec.of(settings)
        model = Model(settings.model, new_history(settings))
        return cls(model, {name: spec.reading(name) for name in spec.fields}, {})


class Learner:
    """Learns hashed batches, and gives the weights to publish and the state to checkpoint."""

    def __init__(
        self, settings: Settings, skips: Sequence[Span] = (), restored: Restored | None = None
    ) -> None:
        restored = restored or Restored.blank(settings)
        self.model = restored.model
        self.readings = restored.readings
        self.forgotten = restored.forgotten
        self.schema = restored.schema or {}
        """Of the impressions, if they are Avro or Protobuf. The pipeline keeps it up to date."""
        self.featurizer = Featurizer(settings, skips, known_fields=self.readings)
        self.featurizer.block(self.forgotten)
        if restored.dropped is not None:
            self.featurizer.dropped = restored.dropped
        self.spec = self.featurizer.spec
        self.evaluator = Evaluator(settings.metrics.window, restored.evaluator)
        self.positions = Positions.restore(settings, restored.positions or {}, self.model)
        self._settings = settings
        self._warned_of_many_fields = False
        self.slices = {name: self._new_slices(name) for name in settings.metrics.slices}
        self.model.fields.reserve(map(field_id, sorted(self.spec.listed)))

    def with_history(self, batch: HashedBatch) -> HashedBatch:
        """Count a batch into the model's history, and return it with the history of its rows."""
        if not self.model.history:
            return batch
        rows, _ = self.model.history.follow(batch.rows)
        return batch._replace(features=rows.features)

    def place(self, batch: HashedBatch) -> Placed:
        """Count the examples' places, and return where they stood."""
        return self.positions.follow(batch.examples, batch.features, self.schema)

    def learn(self, batch: HashedBatch, placed: Placed) -> LearntBatch:
        """Predict each example, and learn it."""
        predicted = self._predict_and_learn(batch, placed)
        return predicted.of(batch.examples, batch.features, placed.at_first)

    def _predict_and_learn(self, batch: HashedBatch, placed: Placed) -> Predicted:
        """Learn a batch. In a live run, its `predictions` are the progressive ones."""
        progressive = self.model.learn(batch.rows)
        return Predicted(progressive, progressive, NO_ROWS.weights)

    def measure(self, batch: LearntBatch) -> None:
        """Add a batch to the quality metrics. The model may be learning later ones meanwhile."""
        self._evaluate(batch)
        for slices in self.slices.values():
            slices.add(batch.learnt, batch.features, batch.predictions)
        self.warn_of_many_fields()

    def _evaluate(self, batch: LearntBatch) -> None:
        """Add the progressive predictions to the evaluator."""
        self.evaluator.add(batch.learnt.labels, batch.learnt.weights, batch.progressive)

    def weights(
        self, early: EarlyEvidence | None = None, since: ChangeCursor | None = None
    ) -> Weights:
        """Return the weights as they are to be served.

        With `since`, only those that have changed. `early` adds to the evidence of explored fields.
        """
        weights = self.model.weights(since)
        if self.spec.explored:
            labels, importance, _ = self.evaluator.window()
            click_rate = labels.sum() / max(importance.sum(), 1)
            inflation = 1 - click_rate + click_rate / self._settings.sampling.negative_rate
            weights = with_evidence(weights, self.model, early, self.spec.explored, inflation)
        fields = set(self.model.fields.ids()) if self.spec.takes_others else set()
        return weights._replace(
            first_places=tuple(self.positions.first_places().items()),
            fields=tuple(fields - set(map(field_id, self.spec.histories))),  # no event has those
            schema=self.schema,
        )

    def state(self, buffer: Bytes | None = None) -> State:
        """Return a copy of its arrays. The model's goes into `buffer`, if that is large enough."""
        return {
            **nest("model", self.model.state(buffer)),
            **nest("evaluator", self.evaluator.state()),
            **nest("positions", self.positions.state()),
            "dropped": self.featurizer.dropped.copy(),
            "schema": np.frombuffer(msgspec.json.encode(self.schema), np.uint8),
        }

    def describe(self, status: "Status") -> "Status":
        """Return the status with the model's figures, and its quality on recent examples."""
        shifted = status.weights.shifted if status.weights else ()
        return replace(
            status,
            model=self.model.stats(),
            quality=self.evaluator.recent(),
            scales=self.scales(),
            half_lives=self.half_lives(),
            slices={name: each.recent(shifted) for name, each in self.slices.items()},
        )

    def scales(self) -> dict[str, tuple[float, float]]:
        """Return the scales of each field's linear weights and factors, by its name."""
        name_of = self.featurizer.names.field
        return dict(
            sorted((name_of(field), pair) for field, pair in self.model.fields.scales().items())
        )

    def half_lives(self) -> dict[str, float]:
        """Return each field's half-life in seconds, by its name."""
        name_of = self.featurizer.names.field
        half_lives = self.model.fields.half_lives().items()
        return dict(sorted((name_of(field), seconds) for field, seconds in half_lives))

    def forget(self, features: Forgotten) -> None:
        """Take features out of the model, and never learn them again."""
        for name in features:
            if not self._is_category(name):
                raise StreamFtrlError(f"the model has no category or list named {name!r}.")
        forgotten = united(self.forgotten, features)
        if sum(map(len, forgotten.values())) > _MOST_FORGOTTEN:
            raise StreamFtrlError(
                f"a model can forget at most {_MOST_FORGOTTEN:,} values. Train one under a new "
                "name from a log that lacks them."
            )
        purge(features, self.spec.fields, self.model)
        self.forgotten = forgotten
        self.featurizer.block(forgotten)
        for name in features.keys() & self.slices:  # their metrics are labelled with values
            self.slices[name] = self._new_slices(name)

    def _is_category(self, name: str) -> bool:
        """Whether the model may hold values of this field, alone or in a cross."""
        reading = self.spec.reading(name) or self.readings.get(name) or "category"
        crosses = [field for field in self.spec.fields.values() if field.kind == "cross"]
        is_crossed = any(name in cross.of for cross in crosses)
        is_learnt = bool(self.model.fields.scales().keys() & {field_id(name), None})
        return (
            reading == "category" and (is_crossed or is_learnt) and name not in self.spec.histories
        )

    def _new_slices(self, name: str) -> Slices:
        return Slices(name, self.spec, self._settings.metrics.window)

    def warn_of_many_fields(self) -> None:
        """Warn once if there are more fields than the model tunes one by one."""
        if self.model.fields.share_scales and not self._warned_of_many_fields:
            self._warned_of_many_fields = True
            log.warning(
                "there are more than %d fields, so the later ones share their scales. "
                "List the fields that matter under `features`.",
                len(self.model.fields.scales()) - 1,
            )
