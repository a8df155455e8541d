"""The fresh layer in a live run: a second join at the head of the topics, with a short window."""

import logging
from collections.abc import Callable
from typing import Protocol

from stream_ftrl.batches import Examples, LabelledRows, Span
from stream_ftrl.clock import Clock, Timer
from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import GapError
from stream_ftrl.feed.follower import Follower
from stream_ftrl.feed.topics import TopicFeeds
from stream_ftrl.fresh.corrections import Correction, Corrections
from stream_ftrl.kafka.watch import Watch
from stream_ftrl.model.model import Model
from stream_ftrl.monitoring.status import FreshState, FreshStats

log = logging.getLogger(__name__)

_MOST_TURNS = 64  # in a row, so that a rebuild does not hold the model up


class Learner(Protocol):
    model: Model

    def rows_of(self, examples: Examples) -> LabelledRows: ...


class FreshLayer:
    def __init__(
        self, settings: Settings, feeds: TopicFeeds, watch: Watch, main: Follower, clock: Clock
    ) -> None:
        self._feeds, self._watch, self._main, self._clock = feeds, watch, main, clock
        self._early, self._exact_lag = settings.early(), settings.lag
        self.corrections, self._size = self._blank(), 0
        self._follower: Follower | None = None
        self._timer = Timer(min(SECOND, self._early.join.grace), clock)
        self._log_timer, self._logged = (
            Timer(MINUTE, clock, due_at_once=True),
            FreshState.REBUILDING,
        )

    def observe(self, rows: LabelledRows) -> None:
        """Take what the model has learnt."""
        if self._follower:
            self.corrections.learn_exact(rows)

    def step(self, settled: Callable[[], Learner]) -> None:
        """It begins where the model stands, once that has caught up."""
        if not (self._main.caught_up and self._timer.due()):
            return
        try:
            self._read_on(settled)
        except GapError as error:  # the model may have lost nothing, and must go on
            log.warning("the fresh layer is rebuilt, since %s", error.gap)
            self.close()
            self._follower, self.corrections = None, self._blank()

    def _blank(self) -> Corrections:
        return Corrections(self._exact_lag, bool(self._early.only_if))

    def _read_on(self, settled: Callable[[], Learner]) -> None:
        if not self._follower:
            start = max(self._main.feed.clock or 0, self._clock.now() - 4 * self._exact_lag)
            feed = self._feeds.at(Span(start))
            watch = self._watch(feed.topics, self._early.join.idle_timeout)
            self._follower = Follower(feed, watch, self._early, self._clock)
        for turn in range(_MOST_TURNS):
            examples = self._follower.feed.next()
            self._follower.update()
            if examples and examples.size:
                self.corrections.learn_early(settled().rows_of(examples), settled().model)
            if turn and self._follower.feed.starved:
                break
        if (state := self._state()) != self._logged and self._log_timer.due():
            log.info(
                "the fresh layer is %s: %s",
                "on" if state is FreshState.ON else "off",
                state.meaning,
            )
            self._logged = state

    def correction(self, model: Model) -> Correction | None:
        correction = self.corrections.of(model) if self._state() is FreshState.ON else None
        self._size = len(correction.keys) if correction else 0
        return correction

    def stats(self) -> FreshStats:
        clock, layer = self._follower.feed.clock if self._follower else None, self.corrections
        age = None if clock is None else (self._clock.now() - clock) / SECOND
        return FreshStats(self._state(), age, self._size, layer.early_share, layer.gain)

    def close(self) -> None:
        if self._follower:
            self._follower.watch.close()
            self._follower.feed.close()

    def _state(self) -> FreshState:
        if not (self._follower and self._follower.caught_up):
            return FreshState.REBUILDING
        if self._follower.is_behind or self._main.is_holding:
            return FreshState.LATE
        return FreshState[self.corrections.fitness.name]
