"""A feed that follows its topics: it finds new partitions, quiet ones, and how far behind it is."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stream_ftrl.batches import Examples, Ints, Side
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.join import JoinSettings
from stream_ftrl.config.times import wall_time
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.join.partitions import NEVER
from stream_ftrl.kafka.source import TopicSource
from stream_ftrl.kafka.watch import Sighting, Watch
from stream_ftrl.monitoring.status import Phase, Status
from stream_ftrl.runtime.feed import Feed

log = logging.getLogger(__name__)


class LiveFeed(Feed):
    def __init__(
        self,
        feed: Feed,
        sources: Sequence[TopicSource],
        watch: Watch,
        join: JoinSettings,
        shared: bool,
    ) -> None:
        """In a `shared` feed, a consumer group says which impression partitions are read."""
        super().__init__(feed.order, feed.inputs, feed.rejects, feed.topics)
        self.sources, self._watch, self._settings, self._shared = sources, watch, join, shared
        self._sighting: Sighting | None = None
        self._probe: Sighting | None = None
        self._moved_at = time.monotonic()
        self.caught_up = False
        """Whether the feed has, at some time, had nothing to do but wait for new records."""

    @property
    def clock(self) -> int:
        """No example to come has a clock before it."""
        return self._wait.clock

    @property
    def connected(self) -> bool:
        return self._watch.connected

    def next(self) -> Examples:
        if (sighting := self._watch.latest()) and sighting is not self._sighting:
            self._sighting = sighting
            self._follow(sighting)
            self._probe_quietness(sighting)
        before, examples = self.clock, super().next()
        if self.clock != before:
            self._moved_at = time.monotonic()
        if not self.caught_up and self._starved():
            # A quiet partition vouches for a time one grace and up to two probes ago.
            slack = self._settings.grace + 2 * self._settings.idle_timeout + 2 * SECOND
            self.caught_up = self._is_awaiting() or self._delay() <= slack
        return examples

    def describe(self, status: Status) -> Status:
        """The status with this feed's part filled in."""
        known, limit = self.clock != NEVER, self._sighting and self._sighting.retention
        needed_since = self.clock - 2 * self._settings.grace
        return replace(
            status,
            phase=self._phase(),
            delay_seconds=self._delay() / SECOND if known else None,
            lag={each.subject: s.lag for each, s in zip(self.inputs, self.sources, strict=True)},
            retention_headroom_seconds=(
                (needed_since + limit - wall_time()) / SECOND if known and limit else None
            ),
            progress=None if self.caught_up else status.progress,
            eta_seconds=None if self.caught_up else status.eta_seconds,
        )

    def group_offsets(self) -> list[Ints]:
        """For lag tools. An impression counts once it has its outcome, and others once read."""
        read = [source.positions.copy() for source in self.sources]
        joins = isinstance(self.order, Joiner)
        return [self.order.offsets(Side.IMPRESSIONS), *read[1:]] if joins else read

    def commit(self, offsets: list[Ints]) -> None:
        for source, each in zip(self.sources, offsets, strict=True):
            source.commit(each)

    def close(self) -> None:
        self._watch.close()
        super().close()

    def _follow(self, sighting: Sighting) -> None:
        for side, source, extent in zip(Side, self.sources, sighting.extents, strict=False):
            new = np.arange(len(source.numbers), len(extent.ends))
            if len(new) and not (self._shared and side is Side.IMPRESSIONS):
                log.info("%s now has %d partitions", source.name, len(extent.ends))
                source.add(new, extent.firsts[new], extent.ends[new])
                self.order.open(side, source.positions)
                self._wait = self.order.wait()
                self._ended[side] = np.pad(self._ended[side], (0, len(new)))
            known = source.numbers < len(extent.ends)  # brokers learn of partitions one by one
            source.ends[known] = extent.ends[source.numbers[known]]

    def _probe_quietness(self, sighting: Sighting) -> None:
        if not isinstance(self.order, Joiner):
            return
        if self._probe is None or self._probe.stretch != sighting.stretch:
            self.order.forget_ends()
        elif sighting.asked_at - self._probe.asked_at < self._settings.idle_timeout:
            return
        self.order.observe_ends(tuple(source.ends for source in self.sources), sighting.asked_at)
        self._probe = sighting

    def _is_awaiting(self) -> bool:
        pairs = zip(self._wait.awaited, self._ended, strict=True)
        return any((awaited & ended).any() for awaited, ended in pairs)

    def _delay(self) -> int:
        return max(wall_time() - self.clock - self._settings.window - self._settings.grace, 0)

    def _phase(self) -> Phase:
        if not self.connected:
            return Phase.DISCONNECTED
        stood_still = time.monotonic() - self._moved_at > 2 * self._settings.idle_timeout / SECOND
        if stood_still and self._is_awaiting():
            return Phase.HOLDING
        return Phase.LEARNING if self.caught_up else Phase.BACKFILLING
