"""Keeps a live feed in step with its topics.

A watch asks the brokers for the end offsets about once a second. From its readings the follower
adds new partitions, tells the join which are idle, and works out how far behind the feed is.
"""

import logging
from dataclasses import replace

import numpy as np

from stream_ftrl.batches import Ints, Side, Span
from stream_ftrl.clock import Clock
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.opening import TopicFeed
from stream_ftrl.join.watermarks import NEVER
from stream_ftrl.metrics.status import Phase, Silence, Status
from stream_ftrl.sources.kafka.watch import TopicsReading, TopicWatch

log = logging.getLogger(__name__)


class Follower:
    """A live feed, and the watch on its topics."""

    def __init__(
        self, feed: TopicFeed, watch: TopicWatch, settings: Settings, clock: Clock
    ) -> None:
        self.feed = feed
        self.watch = watch
        self.caught_up = False
        """Whether the feed has, at some time, had nothing to do but wait for new records."""
        self._clock = clock
        self._grace = settings.join.grace
        self._idle_timeout = settings.join.idle_timeout
        self._lag = settings.lag
        # An idle partition counts as complete up to one grace and two readings ago.
        self._slack = self._grace + 2 * self._idle_timeout + 2 * SECOND
        self._reading: TopicsReading | None = None
        self._reading_for_idleness: TopicsReading | None = None
        self._watermark = feed.wait.watermark
        self._moved_at = clock.monotonic()
        self._read_all_at = clock.monotonic()
        self._impressions_end: int | None = None
        self._impressions_came_at = clock.now()
        self._traffic: Span | None = None
        """The first and the last time that impressions came, while another input is silent."""
        self._unanswered = 0
        """How many came in that time."""

    @property
    def is_holding(self) -> bool:
        """Whether an input has stopped, or Kafka or the Schema Registry does not answer."""
        return self._phase() in (Phase.HOLDING, Phase.DISCONNECTED)

    @property
    def is_behind(self) -> bool:
        """Whether its examples come later than a feed that keeps up would give them."""
        return self.is_holding or self._own_delay() > 2 * self._slack

    def update(self) -> None:
        """Note how far the feed has come, and act on the watch's news. Call it after each batch."""
        if self.feed.wait.watermark != self._watermark:
            self._watermark = self.feed.wait.watermark
            self._moved_at = self._clock.monotonic()
            self._traffic = None
            self._unanswered = 0
        if not self.caught_up and self.feed.starved:
            self.caught_up = self._is_awaiting() or self._own_delay() <= self._slack
        reading = self.watch.latest()
        if reading and reading is not self._reading:
            self._reading = reading
            self._note_unread()
            self._follow_partitions(reading)
            self._report_ends(reading)
            self._note_traffic(reading)
            self._adopt_ids(reading)

    def describe(self, status: Status) -> Status:
        """Return the status with this feed's phase, delay and lag."""
        phase = self._phase()
        if phase is Phase.HOLDING and status.phase is not phase:
            log.warning("waiting for %s", self.feed.blocked_at())
        return replace(
            status,
            phase=phase,
            silence=self._silence() if phase is Phase.HOLDING else None,
            stalled_at=self._stalled_at() if phase is Phase.HOLDING else None,
            impressions_came_at=self._impressions_came_at,
            is_behind=self._watermark != NEVER and self._delay() > 2 * self._slack,
            delay_seconds=None if self._watermark == NEVER else self._delay() / SECOND,
            lag={each.name: each.source.lag for each in self.feed.inputs},
            retention_headroom_seconds=self._retention_headroom(),
            progress=None if self.caught_up else status.progress,
            eta_seconds=None if self.caught_up else status.eta_seconds,
        )

    def commit(self, offsets: list[Ints]) -> None:
        """Commit each input's offsets, for lag tools."""
        # On a topic that has several sides, the impressions' offsets are to stand.
        for each, reached in reversed(list(zip(self.feed.inputs, offsets, strict=True))):
            each.source.commit(reached)

    def close(self) -> None:
        self.watch.close()
        self.feed.close()

    def _follow_partitions(self, reading: TopicsReading) -> None:
        """Give each source its new partitions and its end offsets."""
        for each, extent in zip(self.feed.inputs, reading.extents, strict=True):
            source = each.source
            new = np.setdiff1d(extent.slots, source.slots)
            if len(new) and not each.assigned:
                log.info("%s now has %d partitions", source.name, len(extent.slots))
                with self.feed.extending(each):
                    source.add(new, extent.firsts[new], extent.ends[new])
            known = source.slots < len(extent.ends)  # brokers learn of partitions one by one
            source.ends[known] = extent.ends[source.slots[known]]

    def _report_ends(self, reading: TopicsReading) -> None:
        """Tell the join the end offsets once an idle timeout, and after a break in the watch."""
        last = self._reading_for_idleness
        unbroken = last is not None and last.epoch == reading.epoch
        if last and unbroken and reading.asked_at - last.asked_at < self._idle_timeout:
            return
        ends = [each.source.ends for each in self.feed.inputs]
        self.feed.observe_ends(ends, reading.asked_at, unbroken)
        self._reading_for_idleness = reading

    def _adopt_ids(self, reading: TopicsReading) -> None:
        """Give the feed, and so its checkpoints, the ids that upgraded brokers begin to give."""
        pairs = zip(self.feed.topics, reading.extents, strict=True)
        self.feed.topics = [(name, known or extent.id) for (name, known), extent in pairs]

    def _note_traffic(self, reading: TopicsReading) -> None:
        """Note the time, if impressions have come since the reading before."""
        end = int(reading.extents[Side.IMPRESSIONS].ends.sum())
        if self._impressions_end is not None and end > self._impressions_end:
            now = self._clock.now()
            self._impressions_came_at = now
            if self._is_silent():
                self._traffic = Span(self._traffic.start if self._traffic else now, now)
                self._unanswered += end - self._impressions_end
        self._impressions_end = end

    def _silence(self) -> Silence | None:
        """Return the silent input that the join waits for, if there is one."""
        if not self._is_silent():
            return None
        unanswered_for = self._traffic.stop - self._traffic.start if self._traffic else 0
        return Silence(self.feed.blocked_at(), unanswered_for, self._unanswered)

    def _stalled_at(self) -> str | None:
        """Return where the join waits, if that partition has long had records that do not come."""
        unread_for = (self._clock.monotonic() - self._read_all_at) * SECOND
        return self.feed.blocked_at() if unread_for > self._slack else None

    def _note_unread(self) -> None:
        """Note the time, if the partitions that the join waits for are read to their known ends."""
        pairs = zip(self.feed.wait.blocking, self.feed.inputs, strict=True)
        if not any((blocking & ~each.source.exhausted).any() for blocking, each in pairs):
            self._read_all_at = self._clock.monotonic()

    def _is_silent(self) -> bool:
        """Whether a silent input keeps back labels that are due."""
        return self._is_awaiting() and self._delay() > 0

    def _is_awaiting(self) -> bool:
        """Whether the join waits for a partition that is silent, however long that takes."""
        pairs = zip(self.feed.wait.awaited, self.feed.inputs, strict=True)
        return any((awaited & each.ended).any() for awaited, each in pairs)

    def _delay(self) -> int:
        """Return the milliseconds since the labels at the watermark were due."""
        return max(self._clock.now() - (self._watermark + self._lag), 0)

    def _own_delay(self) -> int:
        """Return the delay less that of the log's head, which no reader can make up."""
        return self._delay() - self.feed.wait.lag

    def _retention_headroom(self) -> float | None:
        """Return the seconds until retention deletes records that a restart would need."""
        retention = self._reading and self._reading.retention
        if self._watermark == NEVER or not retention:
            return None
        needed_since = self._watermark - 2 * self._grace
        return (needed_since + retention - self._clock.now()) / SECOND

    def _phase(self) -> Phase:
        if not self.watch.connected or self.feed.awaits_registry:
            return Phase.DISCONNECTED
        still_for = (self._clock.monotonic() - self._moved_at) * SECOND
        if still_for > 2 * self._idle_timeout and self._is_awaiting():
            return Phase.HOLDING
        is_stalled = still_for > 2 * (self._grace + self._idle_timeout)
        if self.caught_up and is_stalled and self._delay():  # the first window is no stall
            return Phase.HOLDING
        return Phase.LEARNING if self.caught_up else Phase.BACKFILLING
