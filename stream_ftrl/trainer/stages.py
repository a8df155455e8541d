"""The stages that read and learn, from one start or rollback to the next."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from msgspec import structs

from stream_ftrl.batches import Bytes, State
from stream_ftrl.clock import Clock
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.diagnosis import Diagnosis, Lateness
from stream_ftrl.join.follower import Follower
from stream_ftrl.join.opening import TopicFeed, TopicFeeds
from stream_ftrl.metrics.service import StatusHolder
from stream_ftrl.metrics.status import Phase, Status
from stream_ftrl.snapshots.log import Log
from stream_ftrl.snapshots.manifests import CheckpointInfo, Forgotten, latest
from stream_ftrl.sources.kafka.watch import Watch
from stream_ftrl.trainer.field_checks import LeakWatch
from stream_ftrl.trainer.fresh.layer import EarlyFeeds, FreshLayer
from stream_ftrl.trainer.learner import LearntBatch
from stream_ftrl.trainer.outputs import Outputs
from stream_ftrl.trainer.pipeline import Pipeline
from stream_ftrl.trainer.restoring import changes_since
from stream_ftrl.trainer.served_comparison import ServedComparison
from stream_ftrl.trainer.start import Plan


class Dependencies(NamedTuple):
    """All that the trainer touches. Tests hand in memory and a clock of their own."""

    feeds: TopicFeeds
    watch: Watch
    outputs: Outputs
    holder: StatusHolder
    clock: Clock
    early_feeds: EarlyFeeds | None
    """For the fresh layer."""
    published: Log
    """The weights log, for a reader that lags behind."""


class Stages:
    def __init__(
        self, settings: Settings, plan: Plan, feed: TopicFeed, dependencies: Dependencies
    ) -> None:
        _, watch, outputs, holder, clock, early_feeds, published = dependencies
        learner, info, join = plan.learner(settings), plan.info, settings.join
        self._settings, self._gate = settings, outputs.publisher.gate
        self._changes = changes_since(info, settings) if info else []
        self._learnt_until = info.learnt_until if info else None
        self._resumed_at = plan.time - 1 if plan.time is not None else info.clock if info else None
        """The event time at which reading resumed. The feed's own clock starts earlier."""
        self.follower = Follower(feed, watch(feed.topics, join.idle_timeout), settings, clock)
        self.pipeline = Pipeline(feed, learner, [self._observe], clock)
        self._new_layer: Callable[[], FreshLayer | None] = lambda: (
            FreshLayer(settings, early_feeds, watch, self.follower, clock) if early_feeds else None
        )
        self.fresh = self._new_layer()
        self.served_comparison = ServedComparison.of(settings, published)
        self._diagnosis = Diagnosis(feed.stats())
        self._gate.leaks = self._leaks = LeakWatch(settings, learner.names.of)
        self._gate.lateness = self._lateness = Lateness(feed.stats())
        self._origin = self.pipeline.describe(replace(holder.status, origin=None, weights=None))
        self.count_clicks()

    @property
    def watermark(self) -> int | None:
        return latest(self.pipeline.feed.watermark, self._resumed_at)

    def step(self) -> None:
        self.pipeline.step()
        self.follower.update()
        if self.fresh:
            self.fresh.step(self.pipeline.settled)

    def forget(self, features: Forgotten) -> None:
        self.pipeline.settled().forget(features)
        if self.fresh:  # it holds hashed rows
            self.fresh.close()
            self.fresh = self._new_layer()

    def count_clicks(self) -> None:
        stats = self.pipeline.feed.stats()
        self._gate.observe_clicks(stats.clicks_due, stats.clicks_covered)
        self._diagnosis.review(stats)
        self._lateness.review(stats)

    def describe(self, status: Status) -> Status:
        status = self.follower.describe(self.pipeline.describe(status))
        clock, skips = self.pipeline.feed.watermark or 0, self.pipeline.settled().skips
        if status.phase is Phase.LEARNING and any(start <= clock < stop for start, stop in skips):
            status = replace(status, phase=Phase.SKIPPING)
        fresh = self.fresh.stats() if self.fresh else None
        logged = self.served_comparison.recent() if self.served_comparison else None
        return replace(status, fresh=fresh, logged=logged, origin=self._origin)

    def snapshot(self, room: Bytes | None) -> tuple[State, CheckpointInfo]:
        state, info = self.pipeline.snapshot(self._settings, room)
        rewound = (
            None
            if latest(self.watermark, self._learnt_until) == self.watermark
            else self._learnt_until
        )
        return state, structs.replace(
            info, clock=self.watermark, rewound_from=rewound, changes=self._changes
        )

    def close(self, keep_learner: bool = True) -> None:
        self.follower.watch.close()
        self.pipeline.close(keep_learner)
        if self.fresh:
            self.fresh.close()
        if self.served_comparison:
            self.served_comparison.close()

    def _observe(self, batch: LearntBatch) -> None:
        self._gate.observe(batch.learnt.values, batch.rows, batch.predictions)
        self._leaks.add(batch.rows)
        if self.fresh:
            self.fresh.observe(batch.rows)
        if self.served_comparison:
            self.served_comparison.observe(batch.learnt)
