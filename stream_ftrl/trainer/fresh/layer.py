"""The fresh layer in a live run: early examples from a second join, its own or the workers'."""

import logging
from collections.abc import Callable, Iterator
from logging import INFO, WARNING
from typing import TypeAlias

from stream_ftrl.batches import Correction, Examples, LabelledRows, Span
from stream_ftrl.clock import Clock, Timer
from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import GapError, StreamFtrlError
from stream_ftrl.join.follower import Follower
from stream_ftrl.join.opening import TopicFeed
from stream_ftrl.metrics.status import FreshState, FreshStats
from stream_ftrl.model.model import Model
from stream_ftrl.sources.kafka.topics import MissingTopicError
from stream_ftrl.sources.kafka.watch import Watch
from stream_ftrl.trainer.fresh.corrections import Corrections
from stream_ftrl.trainer.learner import Learner
from stream_ftrl.trainer.pipeline import Pipeline

log = logging.getLogger(__name__)

_MOST_TURNS = 64  # in a row, so that a rebuild does not hold the model up
_MOST_STILL_TURNS = 3
_SILENT_SECONDS = 30
_WORKERS_NEEDED = "Start the workers with fresh.enabled, or see their logs for what stops them."

EarlyFeeds: TypeAlias = Callable[[Span], TopicFeed]


class FreshLayer:
    """Follows the early examples, and keeps the corrections. It does nothing during a backfill."""

    def __init__(
        self, settings: Settings, feeds: EarlyFeeds, watch: Watch, clock: Clock, main: Follower
    ) -> None:
        self._feeds = feeds
        self._watch = watch
        self._main = main
        self._clock = clock
        self._early = settings.early()
        self._exact_lag = settings.lag
        self.corrections = self._blank()
        self._size = 0
        """How many corrections were last served."""
        self._follower: Follower | None = None
        self._timer = Timer(min(SECOND, self._early.join.grace), clock)
        self._retry_timer = Timer(5 * SECOND, clock, due_at_once=True)
        self._log_timers = {level: Timer(MINUTE, clock, True) for level in (INFO, WARNING)}
        self._logged = ""
        self._history = settings.fresh_history
        self._by_workers = main.feed.from_workers
        self._end = -1
        """The sum of the early topic's end offsets."""
        self._grew_at = clock.monotonic()
        self._problem: str | None = None
        """Why there are no early examples."""

    def observe(self, rows: LabelledRows) -> None:
        """Take what the model has learnt."""
        if self._follower:
            self.corrections.learn_exact(rows)

    def step(self, pipeline: Pipeline[Learner]) -> None:
        """Send the early examples that have come on their way, once the model has caught up."""
        if not (self._main.caught_up and self._timer.due()):
            return
        if self._follower or self._retry_timer.due():
            # The learner's own failures must pass, so it is called outside the generator.
            for examples in self._read_on():
                pipeline.predict(examples, then=self.corrections.learn_early)
        self._log_state()

    def _blank(self) -> Corrections:
        return Corrections(self._exact_lag, bool(self._early.only_if))

    def _read_on(self) -> Iterator[Examples]:
        """Yield the early examples that are there. If they cannot be read, note why."""
        try:
            follower = self._follower or self._open()
            still = 0
            for turn in range(_MOST_TURNS):
                awaited = _awaited(follower.feed)
                examples = follower.feed.next()
                follower.update()
                if examples and examples.size:
                    yield examples
                # A worker's open transaction hides records, so the feed is not starved.
                still = still + 1 if _awaited(follower.feed) == awaited else 0
                if (turn and follower.feed.starved) or still == _MOST_STILL_TURNS:
                    break
            self._problem = self._silence(follower.feed)
        except StreamFtrlError as error:  # the model may have lost nothing, and must go on
            self._problem = f"{error.gap}." if isinstance(error, GapError) else str(error)
            if isinstance(error, MissingTopicError) and self._by_workers:
                self._problem += f" {_WORKERS_NEEDED}"
            if self._follower:
                self.close()
                self._follower = None
                self.corrections = self._blank()

    def _open(self) -> Follower:
        start = max(self._main.feed.watermark or 0, self._clock.now() - self._history)
        feed = self._feeds(Span(start))
        watch = self._watch(feed.topics, self._early.join.idle_timeout)
        self._follower = Follower(feed, watch, self._early, self._clock)
        return self._follower

    def _silence(self, feed: TopicFeed) -> str | None:
        """Say so if the topic does not grow. Workers repeat their marks, so then none runs."""
        source = feed.inputs[0].source
        now = self._clock.monotonic()
        if (end := int(source.ends.sum())) != self._end:
            self._end = end
            self._grew_at = now
        if self._by_workers and now - self._grew_at > _SILENT_SECONDS:
            return f"nothing is written to {source.name}. {_WORKERS_NEEDED}"
        return None

    def _log_state(self) -> None:
        state = self._state()
        level = WARNING if self._problem else INFO
        if state is FreshState.REBUILDING:
            return
        line = f"{'on' if state is FreshState.ON else 'off'}: {self._problem or state.meaning}"
        if line != self._logged and self._log_timers[level].due():
            log.log(level, "the fresh layer is %s", line)
            self._logged = line

    def correction(self, model: Model) -> Correction | None:
        correction = self.corrections.of(model) if self._state() is FreshState.ON else None
        self._size = len(correction.keys) if correction else 0
        return correction

    def stats(self) -> FreshStats:
        watermark = self._follower.feed.watermark if self._follower else None
        age = None if watermark is None else (self._clock.now() - watermark) / SECOND
        layer = self.corrections
        return FreshStats(self._state(), age, self._size, layer.early_share, layer.gain)

    def close(self) -> None:
        if self._follower:
            self._follower.close()

    def _state(self) -> FreshState:
        if self._problem:
            return FreshState.UNAVAILABLE
        if not (self._follower and self._follower.caught_up):
            return FreshState.REBUILDING
        if self._follower.is_behind or self._main.is_holding:
            return FreshState.LATE
        return FreshState[self.corrections.fitness.name]


def _awaited(feed: TopicFeed) -> list[int]:
    """Return the feed's watermark, and how far the partitions that hold it up are read."""
    pairs = zip(feed.inputs, feed.wait.blocking, strict=True)
    positions = [int(each.queue.table["position"][held].sum()) for each, held in pairs]
    return [feed.wait.watermark, *positions]
