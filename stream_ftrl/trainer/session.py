"""All that reads and learns in a live run, from one start or rollback to the next."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

from msgspec import structs

from stream_ftrl.batches import Bytes, Correction, Examples, LabelledRows, State, nest
from stream_ftrl.clock import Clock
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.diagnosis import Diagnosis, RecentLosses
from stream_ftrl.join.follower import Follower
from stream_ftrl.join.opening import FeedOpener, TopicFeed
from stream_ftrl.metrics.experiment import Experiment
from stream_ftrl.metrics.logged import LoggedComparison
from stream_ftrl.metrics.service import StatusHolder
from stream_ftrl.metrics.status import FreshStats, Phase, Status
from stream_ftrl.model.model import Model
from stream_ftrl.snapshots.manifests import CheckpointInfo, Forgotten, latest
from stream_ftrl.sources.kafka.watch import Watch
from stream_ftrl.trainer.export import EarlyEvidence
from stream_ftrl.trainer.learner import Learner, LearntBatch
from stream_ftrl.trainer.outputs import Outputs
from stream_ftrl.trainer.pipeline import Pipeline, snapshot
from stream_ftrl.trainer.restoring import changes_since
from stream_ftrl.trainer.start import Plan


class Layer(Protocol):
    """The fresh layer, which corrects the published weights from early labels."""

    @property
    def corrections(self) -> EarlyEvidence: ...

    def step(self, pipeline: Pipeline[Learner]) -> None: ...

    def observe(self, rows: LabelledRows) -> None: ...

    def correction(self, model: Model) -> Correction | None: ...

    def stats(self) -> FreshStats: ...

    def close(self) -> None: ...


class Comparison(Protocol):
    """The comparison of what was served with the predictions that impressions carry."""

    def observe(self, examples: Examples) -> None: ...

    def recent(self) -> LoggedComparison: ...

    def close(self) -> None: ...


class Calibration(Protocol):
    """The calibration of the served version, which the metrics show in place of the model's."""

    def observe(self, batch: LearntBatch) -> None: ...

    def describe(self, status: Status) -> Status: ...


class Dependencies(NamedTuple):
    """All that the trainer touches. Tests hand in memory and a clock of their own."""

    feeds: FeedOpener
    watch: Watch
    outputs: Outputs
    holder: StatusHolder
    clock: Clock
    new_fresh_layer: Callable[[Follower], Layer] | None = None
    new_comparison: Callable[[], Comparison] | None = None
    new_calibration: Callable[[], Calibration] | None = None


class Session:
    """A live feed, the pipeline that learns it, and the optional parts that watch them."""

    def __init__(
        self,
        settings: Settings,
        plan: Plan,
        feed: TopicFeed,
        dependencies: Dependencies,
        experiment: Experiment | None,
    ) -> None:
        self.experiment = experiment
        self._settings = settings
        self._dependencies = dependencies
        self._gate = dependencies.outputs.publisher.gate
        learner = plan.learner(settings)
        self._changes = changes_since(plan.info, settings) if plan.info else []
        self._learnt_until = plan.info.learnt_until if plan.info else None
        self._resumed_at = plan.resumes_after
        self.feed = feed
        watch = dependencies.watch(feed.topics, settings.join.idle_timeout)
        self.follower = Follower(feed, watch, settings, dependencies.clock)
        self.pipeline = Pipeline(feed, learner, [self._observe], dependencies.clock)
        self.fresh = self._new_fresh_layer()
        self._calibration = dependencies.new_calibration() if dependencies.new_calibration else None
        self.comparison = dependencies.new_comparison() if dependencies.new_comparison else None
        self._diagnosis = Diagnosis(feed.stats())
        self._losses = RecentLosses(feed.stats(), dependencies.clock)
        status = replace(dependencies.holder.status, origin=None, weights=None)
        self._origin = self.pipeline.describe(status)

    @property
    def watermark(self) -> int | None:
        """The event time up to which it has learnt. The feed begins a little before that."""
        return latest(self.feed.watermark, self._resumed_at)

    def review_join(self) -> None:
        """Warn of what is wrong in the join's counts."""
        self._diagnosis.review(self.feed.stats())

    def describe(self, status: Status) -> Status:
        """Return the status with the figures of all its parts."""
        self.pipeline.settled()
        status = self.follower.describe(self.pipeline.describe(status))
        if self._calibration:
            status = self._calibration.describe(status)
        if status.phase is Phase.LEARNING and self._is_skipping():
            status = replace(status, phase=Phase.SKIPPING)
        return replace(
            status,
            left_out=self._losses.problem(self.feed.stats()),
            fresh=self.fresh.stats() if self.fresh else None,
            logged=self.comparison.recent() if self.comparison else None,
            experiment=self.experiment.result() if self.experiment else None,
            origin=self._origin,
        )

    def snapshot(self, buffer: Bytes | None) -> tuple[State, CheckpointInfo]:
        """Copy its state for a checkpoint."""
        state, info = snapshot(self.pipeline, self._settings, buffer)
        if self.experiment:
            state |= nest("experiment", self.experiment.state())
        is_rewound = latest(self.watermark, self._learnt_until) != self.watermark
        return state, structs.replace(
            info,
            clock=self.watermark,
            rewound_from=self._learnt_until if is_rewound else None,
            changes=self._changes,
        )

    def forget(self, features: Forgotten) -> None:
        """Take features out of the model, and begin the fresh layer anew, since it holds rows."""
        self.pipeline.settled().forget(features)
        if self.fresh:
            self.fresh.close()
            self.fresh = self._new_fresh_layer()

    def close(self) -> None:
        self.follower.watch.close()
        self.pipeline.close()
        if self.fresh:
            self.fresh.close()
        if self.comparison:
            self.comparison.close()

    def _new_fresh_layer(self) -> Layer | None:
        new = self._dependencies.new_fresh_layer
        return new(self.follower) if new else None

    def _is_skipping(self) -> bool:
        watermark = self.feed.watermark or 0
        skips = self.pipeline.learner.featurizer.skips
        return any(skip.start <= watermark < skip.stop for skip in skips)

    def _observe(self, batch: LearntBatch) -> None:
        self._gate.observe(batch.learnt.values, batch.rows, batch.predictions)
        if self.fresh:
            self.fresh.observe(batch.rows)
        if self.experiment:
            self.experiment.add(batch.learnt)
        if self.comparison:
            self.comparison.observe(batch.learnt)
        if self._calibration and self.follower.caught_up:
            self._calibration.observe(batch)
