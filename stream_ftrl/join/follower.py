"""Keeps a live feed in step with its topics: new partitions, idle ones, and its delay."""

import logging
from dataclasses import replace

import numpy as np

from stream_ftrl.batches import Ints
from stream_ftrl.clock import Clock
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.opening import TopicFeed
from stream_ftrl.join.partitions import NEVER
from stream_ftrl.metrics.status import Phase, Status
from stream_ftrl.sources.kafka.watch import TopicsProbe, TopicWatch

log = logging.getLogger(__name__)


class Follower:
    def __init__(
        self, feed: TopicFeed, watch: TopicWatch, settings: Settings, clock: Clock
    ) -> None:
        self.feed, self.watch, self._clock = feed, watch, clock
        self._settings, self._lag = (join := settings.join), settings.lag
        # An idle partition counts as complete up to one grace and two probes ago.
        self._slack = join.grace + 2 * join.idle_timeout + 2 * SECOND
        self._probe: TopicsProbe | None = None
        self._idle_probe: TopicsProbe | None = None
        self._reached, self._moved_at = feed.wait.watermark, clock.monotonic()
        self.caught_up = False
        """Whether the feed has, at some time, had nothing to do but wait for new records."""

    @property
    def is_holding(self) -> bool:
        return self._phase() in (Phase.HOLDING, Phase.DISCONNECTED)

    @property
    def is_behind(self) -> bool:
        return self.is_holding or self._delay() - self.feed.wait.lag > 2 * self._slack

    def update(self) -> None:
        """Call it after each of the feed's batches."""
        if self.feed.wait.watermark != self._reached:
            self._reached, self._moved_at = self.feed.wait.watermark, self._clock.monotonic()
        if not self.caught_up and self.feed.starved:
            self.caught_up = (
                self._is_awaiting() or self._delay() - self.feed.wait.lag <= self._slack
            )
        if (probe := self.watch.latest()) and probe is not self._probe:
            self._probe = probe
            self._follow(probe)
            self._find_idle(probe)

    def describe(self, status: Status) -> Status:
        """The status with this feed's part filled in."""
        known, limit = self._reached != NEVER, self._probe and self._probe.retention
        needed_since = self._reached - 2 * self._settings.grace
        phase = self._phase()
        if phase is Phase.HOLDING and status.phase is not phase:
            log.warning("waiting for %s", self.feed.blocked_at())
        return replace(
            status,
            phase=phase,
            delay_seconds=self._delay() / SECOND if known else None,
            lag={each.name: each.source.lag for each in self.feed.inputs},
            retention_headroom_seconds=(
                (needed_since + limit - self._clock.now()) / SECOND if known and limit else None
            ),
            progress=None if self.caught_up else status.progress,
            eta_seconds=None if self.caught_up else status.eta_seconds,
        )

    def commit(self, offsets: list[Ints]) -> None:
        # On a topic that has several sides, the impressions' offsets are to stand.
        for each, reached in reversed(list(zip(self.feed.inputs, offsets, strict=True))):
            each.source.commit(reached)

    def _follow(self, probe: TopicsProbe) -> None:
        for each, extent in zip(self.feed.inputs, probe.extents, strict=True):
            source = each.source
            new = np.setdiff1d(extent.slots, source.numbers)
            if len(new) and not each.assigned:
                log.info("%s now has %d partitions", source.name, len(extent.slots))
                source.add(new, extent.firsts[new], extent.ends[new])
                self.feed.extend(each)
            known = source.numbers < len(extent.ends)  # brokers learn of partitions one by one
            source.ends[known] = extent.ends[source.numbers[known]]

    def _find_idle(self, probe: TopicsProbe) -> None:
        last = self._idle_probe
        unbroken = last is not None and last.epoch == probe.epoch
        if not (last and unbroken) or probe.asked_at - last.asked_at >= self._settings.idle_timeout:
            ends = [each.source.ends for each in self.feed.inputs]
            self.feed.observe_ends(ends, probe.asked_at, unbroken)
            self._idle_probe = probe

    def _is_awaiting(self) -> bool:
        pairs = zip(self.feed.wait.awaited, self.feed.inputs, strict=True)
        return any((awaited & each.ended).any() for awaited, each in pairs)

    def _delay(self) -> int:
        due = self._reached + self._lag
        return max(self._clock.now() - due, 0)

    def _phase(self) -> Phase:
        if not self.watch.connected:
            return Phase.DISCONNECTED
        still_for = (self._clock.monotonic() - self._moved_at) * SECOND
        if still_for > 2 * self._settings.idle_timeout and self._is_awaiting():
            return Phase.HOLDING
        if self.caught_up and still_for > 2 * (self._settings.grace + self._settings.idle_timeout):
            return Phase.HOLDING
        return Phase.LEARNING if self.caught_up else Phase.BACKFILLING
