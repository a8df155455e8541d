"""Takes a feed's examples through hashing and learning, each on a thread of its own.

    feed.next() ─> add ─> hasher: hash, add history, place ─> learner: learn
                                                ─> main thread: measure, observe

Learning cannot be split among threads, so all else is kept off the learner's.

`run`, `train`, `demo`, `replay`, `fit` and `compare` differ only in the feed, the learner and the
observers that they hand in. No result depends on where a batch ends.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Generic, Protocol, TypeAlias, TypeVar

from stream_ftrl.batches import Bytes, Examples, LabelledRows, State, nest
from stream_ftrl.clock import SYSTEM_CLOCK, Clock
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.schema import Schema
from stream_ftrl.join.interfaces import Feed
from stream_ftrl.metrics.status import Speedometer, Status
from stream_ftrl.model.workspace import Predictions
from stream_ftrl.snapshots.manifests import CheckpointInfo
from stream_ftrl.threads import Stage
from stream_ftrl.trainer.featurizer import Featurizer, HashedBatch
from stream_ftrl.trainer.learner import Learner, LearntBatch
from stream_ftrl.trainer.positions import Placed

Observer: TypeAlias = Callable[[LearntBatch], None]
"""Sees each batch once it is learnt, as the gate or a file of predictions does."""
PredictionObserver: TypeAlias = Callable[[LabelledRows, Predictions], None]
"""Sees rows that were only predicted, with the model's predictions and linear weights."""

_MOST_BATCHES_IN_FLIGHT = 3
_MOST_FEATURE_BYTES = 10 * 2**20  # of a batch, as far as the last one tells
_MOST_GROWTH = 12.0  # from an event's text to its features, which is reached by short numbers


class Learns(Protocol):
    """What a pipeline trains: one `Learner`, or the variants of a comparison."""

    featurizer: Featurizer
    schema: Schema

    def with_history(self, batch: HashedBatch) -> HashedBatch:
        """Return the batch as it is to be learnt. It runs on the hasher's thread."""

    def place(self, batch: HashedBatch) -> Placed:
        """Find where the examples stood. It runs on the hasher's thread, ahead of `learn`."""

    def learn(self, batch: HashedBatch, placed: Placed) -> LearntBatch:
        """Predict and learn the examples, on the learner's thread."""

    def measure(self, batch: LearntBatch) -> None:
        """Add the predictions to the quality metrics. It runs on the main thread, after `learn`."""

    def describe(self, status: Status) -> Status: ...


AnyLearner = TypeVar("AnyLearner", bound=Learns, covariant=True)


class Pipeline(Generic[AnyLearner]):
    """The stages between a feed and its observers."""

    def __init__(
        self,
        feed: Feed,
        learner: AnyLearner,
        observers: Sequence[Observer] = (),
        clock: Clock = SYSTEM_CLOCK,
    ) -> None:
        self.feed = feed
        self.learner = learner
        """It may be learning: `settled` waits for it."""
        self._observers = observers
        self._hashing = Stage("hasher")
        self._learning = Stage("learner")
        self._speedometer = Speedometer(clock)
        self._growth = _MOST_GROWTH
        """The bytes of features that a byte of text has lately become."""
        if not feed.restored:  # the feed's own counts start from zero too
            learner.featurizer.dropped[:] = 0

    def add(self, examples: Examples | None) -> None:
        """Send a batch on its way, and hand those that are learnt to the observers."""
        self.learner.schema = self.feed.schema or self.learner.schema
        for part in self._parts_of(examples) if examples else ():
            hashed = self._hashing.submit(partial(self._hash, part))
            self._learning.submit(partial(self._learn, hashed), then=self._deliver)
            self._collect()
        self._collect()

    def predict(self: "Pipeline[Learner]", examples: Examples, then: PredictionObserver) -> None:
        """Have examples predicted, and not learnt, once all that was added has been learnt.

        `then` gets them in turn with the observers, so nothing waits for the learner meanwhile.
        """
        model = self.learner.model

        def as_served(part: Examples) -> LabelledRows:
            rows = self.learner.featurizer.hash(part).rows
            return model.history.as_served(rows) if model.history else rows

        def predict(hashed: Future[LabelledRows]) -> tuple[LabelledRows, Predictions]:
            rows = hashed.result()
            return rows, model.predict_with_linear(rows)

        for part in self._parts_of(examples):
            hashed = self._hashing.submit(partial(as_served, part))
            self._learning.submit(partial(predict, hashed), then=lambda result: then(*result))
            self._collect()

    def _parts_of(self, examples: Examples) -> Iterator[Examples]:
        """Cut a batch whose features would take too much memory."""
        parts = int(self._growth * examples.values.lengths.sum() / _MOST_FEATURE_BYTES) + 1
        size = examples.size // parts + 1
        for start in range(0, examples.size, size):
            yield examples.take(slice(start, start + size))

    def _collect(self) -> None:
        """Take the results of finished jobs, and wait while too many are in flight."""
        self._learning.collect(most_left=_MOST_BATCHES_IN_FLIGHT)
        self._hashing.collect()

    def _hash(self, examples: Examples) -> tuple[HashedBatch, Placed]:
        batch = self.learner.with_history(self.learner.featurizer.hash(examples))
        return batch, self.learner.place(batch)

    def _learn(self, hashed: Future[tuple[HashedBatch, Placed]]) -> tuple[HashedBatch, LearntBatch]:
        batch, placed = hashed.result()
        return batch, self.learner.learn(batch, placed)

    def _deliver(self, batches: tuple[HashedBatch, LearntBatch]) -> None:
        """Count and measure a batch, report its malformed examples, and call the observers."""
        hashed, learnt = batches
        if text_bytes := hashed.examples.values.lengths.sum():
            self._growth = hashed.rows.nbytes / text_bytes
        self.learner.featurizer.count(hashed)
        self.learner.measure(learnt)
        self.feed.dead_letters.note(
            "examples' features",
            hashed.examples.size,
            hashed.rejected,
            hashed.parse_errors,
            self.feed.locate,
        )
        for observe in self._observers:
            observe(learnt)

    def settled(self) -> AnyLearner:
        """Return the learner, once it has learnt and measured all that was added."""
        self._learning.wait()
        return self.learner

    def describe(self, status: Status) -> Status:
        """Return the status with the counts of outcomes, the learner's figures and the speed.

        It waits for no batch, so the figures are of one instant only after `settled`.
        """
        learner = self.learner
        status = replace(
            learner.describe(status),
            join=learner.featurizer.with_dropped(self.feed.stats()),
            missing=learner.featurizer.presence.missing(),
        )
        return self._speedometer.read(status, self.feed.progress)

    def close(self) -> None:
        self._learning.close()
        self._hashing.close()
        self.feed.close()


def snapshot(
    pipeline: Pipeline[Learner], settings: Settings, buffer: Bytes | None = None
) -> tuple[State, CheckpointInfo]:
    """Copy the learner and the feed at one instant, for a checkpoint."""
    learner = pipeline.settled()
    stats = learner.model.stats()
    info = CheckpointInfo(
        clock=pipeline.feed.watermark,
        examples=stats.examples,
        features=stats.features,
        settings=settings.without_secrets(),
        inputs=list(pipeline.feed.topics),
        scales=learner.scales(),
        half_lives=learner.half_lives(),
        readings=learner.readings,
        skips=learner.featurizer.skips,
        forgotten=learner.forgotten,
    )
    return learner.state(buffer) | nest("join", pipeline.feed.state()), info
