"""Decides from the log whether a worker may read only its own partitions of a reaction topic.

It may, for as long as the other partitions could not change one of its examples:

  1. the topic has the partitions of the impressions;
  2. none is silent for a step of G / 16. An outage takes two, and counts for every worker;
  3. in a sample of every G / 2, reactions lie with their impressions, and clicks with all the
     impressions of their request, which they exempt from sampling;
  4. the impressions keep their partitioner. If both topics change theirs, only the clicks that
     straddle the change lie apart, and those are too few for the samples.

Every worker takes the same samples, so all come to the same verdict without a word between them.
The samples lie a window and half a grace ahead of the labels.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection
from copy import copy
from dataclasses import replace

import numpy as np

from stream_ftrl.batches import NO_TIMESTAMP, Ints, Side
from stream_ftrl.clock import Timer
from stream_ftrl.config.base import MINUTE
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time
from stream_ftrl.feed.topics import JoinedTopics, TopicFeed
from stream_ftrl.join.partitions import FOREVER, NEVER
from stream_ftrl.join.stats import JoinStats
from stream_ftrl.kafka.member import AssignmentLostError
from stream_ftrl.workers.samples import Sample, Sampler, crosses_requests, placed, relabelled

log = logging.getLogger(__name__)

_STEPS = 8  # in the span of one sample
_SAMPLES_KEPT = 8  # their impressions meet later reactions too
_ENOUGH = 30  # matches before a worker begins to rely on its share
_PATIENCE_SECONDS = 5.0  # a transaction is open meanwhile
_RETRY = 10 * MINUTE  # a change of mind reads two graces again


class Share:
    def __init__(self, settings: Settings, feeds: JoinedTopics) -> None:
        self._settings, self._feeds, self._cluster = settings, feeds, feeds.cluster
        self._grace, self._step = settings.join.grace, max(settings.join.grace // 16, 1)
        self._samplers = [Sampler(settings, feeds.cluster, side) for side in settings.sides]
        self._by_label = bool(settings.only_if and settings.only_if.label_id)
        self._doubted = dict.fromkeys(settings.sides[1:], NEVER)
        """The time of the last evidence against each side."""
        self._alike: set[Side] = set()
        self._last_found: dict[Side, tuple[int, Ints]] = {}
        self._part, self._retry = 1.0, Timer(_RETRY)
        self.sides: frozenset[Side] = frozenset()
        """Those of which the worker reads only its own partitions."""

    def choose(
        self, slots: Collection[int], clock: int, heed: Callable[[], object] = bool
    ) -> frozenset[Side]:
        """For a join of these impression partitions that goes on from the clock.

        A long window takes a while to go through, so `heed` is called meanwhile, and may raise.
        """
        self._heed = heed
        self._part = len(slots) / len(self._feeds.extents()[Side.IMPRESSIONS].slots)
        self.sides, self._alike, self._retry = frozenset(), set(), Timer(_RETRY)
        if self._part < 1:
            self.sides = self._survey(clock, self._doubted.keys())
        for side in sorted(self.sides):
            log.info("reading only this worker's share of %s", self._extents[side].topic)
        return self.sides

    def check(self, clock: int | None) -> None:
        """Keep up with the join. Raises `AssignmentLostError` if it must be opened anew."""
        if clock is None or self._part == 1:
            return
        self._check_to(clock + self._settings.lag)
        self._hold_to(self.sides)

    def reconsider(self, clock: int | None) -> None:
        """Between transactions: try again the sides that are read whole."""
        others = self._doubted.keys() - self.sides
        due = clock is not None and self._part < 1 and others and self._retry.due()
        if due and copy(self)._survey(clock or 0, others):  # the copy leaves our own place as it is
            raise AssignmentLostError("the topics are now partitioned alike")

    def confirm(self, clock: int | None) -> None:
        """Before a commit: no outage has begun since the last whole step that was checked."""
        if clock is not None:
            until = clock + self._settings.lag
            for side in sorted(self._alike):
                self._check_busy(side, [until - self._step, until, until + self._step])
            self._hold_to(self.sides)

    def stats(self, feed: TopicFeed) -> JoinStats:
        """With the clicks due of the whole topic, so that coverage has one meaning for all."""
        stats, seen = feed.stats(), self._part if Side.CLICKS in self.sides else 1
        return replace(stats, clicks_due=round(stats.clicks_due / seen))

    def close(self) -> None:
        for sampler in self._samplers:
            sampler.close()

    def _hold_to(self, sides: frozenset[Side]) -> None:
        if sides - self._alike:
            raise AssignmentLostError("this worker's share is no longer enough")

    def _survey(self, clock: int, sides: Collection[Side]) -> frozenset[Side]:
        """Go through what a join reads before its first label, as far as the log has it."""
        self._extents = self._feeds.extents()
        shown, span = self._extents[Side.IMPRESSIONS], _STEPS * self._step
        oldest = self._cluster.oldest_times(shown)
        first = int(oldest[oldest != NO_TIMESTAMP].min(initial=FOREVER))
        since = max(clock - 2 * self._grace, first)
        self._alike = {side for side in sides if self._doubted[side] < since < FOREVER}
        self._reached, self._matches = -(-since // span) * span, dict.fromkeys(Side, 0)
        self._kept: list[deque[Sample]] = [deque(maxlen=_SAMPLES_KEPT) for _ in Side]
        self._partitioners: frozenset[str] | None = None
        if self._alike:
            newest = self._cluster.newest_time(shown)
            self._check_to(min(max(clock, first) + self._settings.lag, newest))
        for side in sorted(self._alike):
            if self._matches[side] < _ENOUGH:
                self._doubt(side, NEVER, "too few of its events were found with their impressions")
        return frozenset(self._alike)

    def _check_to(self, until: int) -> None:
        while self._alike and self._reached + self._step <= until:
            self._heed()
            start, self._reached = self._reached, self._reached + self._step
            for side in sorted(self._alike):
                self._check_busy(side, [start, self._reached])
            if self._alike and self._reached % (span := _STEPS * self._step) == 0:
                self._check_sample(self._reached - span, self._reached)

    def _check_busy(self, side: Side, times: list[int]) -> None:
        """Every partition must have a record between each of the times and the next."""
        if not self._settings.join.outage_guard:
            return
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            offsets = np.array([self._offsets_at(side, each) for each in times])
            if (offsets[:-1] < FOREVER).all() or time.monotonic() > deadline:
                break
            time.sleep(0.05)  # at the head of the log, another partition is a moment behind ours
        if (np.diff(offsets, axis=0) <= 0).any():
            self._doubt(side, times[-1], "a partition is silent")

    def _offsets_at(self, side: Side, since: int) -> Ints:
        """FOREVER where there is no such record yet."""
        extent, (asked, found) = self._extents[side], self._last_found.get(side, (NEVER, None))
        if asked != since or found is None or len(found) != len(extent.slots) or FOREVER in found:
            endless = extent._replace(ends=np.full_like(extent.ends, FOREVER))
            found = self._cluster.offsets_at(endless, since)[extent.slots]
            self._last_found[side] = since, found  # the next step starts there
        return found

    def _check_sample(self, start: int, stop: int) -> None:
        self._extents = self._feeds.extents()
        for side in sorted(self._alike):
            if not np.array_equal(self._extents[side].slots, self._extents[0].slots):
                self._doubt(side, stop, "it has other partitions than the impressions")
        needed = {Side.IMPRESSIONS, *self._alike, *[Side.ONLY_IF] * self._by_label}
        for side in needed if self._alike else ():
            if (sample := self._samplers[side].take(self._extents[side], start, stop)) is None:
                self._doubt_all(stop, f"no sample of {self._extents[side].topic} could be read")
                return
            self._kept[side].append(sample)
        if (partitioners := self._samplers[Side.IMPRESSIONS].partitioners) is not None:
            if self._partitioners not in (None, partitioners):
                self._doubt_all(stop, "the impressions' partitioner has changed")
            self._partitioners = partitioners
        shown = Sample.joined(self._kept[Side.IMPRESSIONS])
        for side in sorted(self._alike):
            labelled = self._by_label and side is Side.CLICKS
            named = (
                relabelled(shown, Sample.joined(self._kept[Side.ONLY_IF])) if labelled else shown
            )
            reactions = self._kept[side][-1]
            matches, strays = placed(reactions.ids, reactions.slots, named.ids, named.slots)
            self._matches[side] += matches
            if strays:
                cause = f"{strays:,} of {matches:,} events lie apart from their impressions"
                self._doubt(side, stop, cause)
            elif side is Side.CLICKS and crosses_requests(reactions, shown):
                self._doubt(side, stop, "a click's request has impressions in other partitions")
            elif not matches and len(self._kept[Side.IMPRESSIONS][-1].ids):
                self._doubt(side, stop, "none of its events was found with its impression")

    def _doubt_all(self, at: int, cause: str) -> None:
        for side in sorted(self._alike):
            self._doubt(side, at, cause)

    def _doubt(self, side: Side, at: int, cause: str) -> None:
        self._alike.discard(side)
        self._doubted[side] = max(self._doubted[side], at)
        when = "" if at == NEVER else f"before {format_time(at)}, "
        level = logging.WARNING if side in self.sides else logging.INFO
        log.log(level, "reading all of %s: %s%s", self._extents[side].topic, when, cause)
