"""Decides from the log whether a worker may read only its own partitions of a reaction topic.

It may, for as long as the other partitions could not change one of its examples:

  1. the topic has the partitions of the impressions;
  2. none is silent for a step of G / 16. An outage takes two, and counts for every worker;
  3. in a sample of every G / 2, reactions lie with their impressions, and clicks with all the
     impressions of their request, which they exempt from sampling.

Every worker takes the same samples, so all come to the same verdict without a word between them.
The samples lie a window and half a grace ahead of the labels.
"""

import logging
import time
from collections import deque
from collections.abc import Collection
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import NO_REQUEST, NO_TIMESTAMP, Hashes, Ints, Side
from stream_ftrl.clock import Timer
from stream_ftrl.config.base import MINUTE
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time
from stream_ftrl.feed.decoding import topic_decoder
from stream_ftrl.feed.topics import JoinedTopics, TopicFeed
from stream_ftrl.join.partitions import FOREVER, NEVER
from stream_ftrl.join.stats import JoinStats
from stream_ftrl.kafka.member import AssignmentLostError
from stream_ftrl.kafka.source import TopicSource

log = logging.getLogger(__name__)

_STEPS = 8  # in the span of one sample
_SAMPLED = 128  # a sample has one in so many of its span's records, within these bounds:
_SAMPLE_SIZES = 2048, 131_072
_SAMPLES_KEPT = 8  # their impressions meet later reactions too
_ENOUGH = 30  # matches before a worker begins to rely on its share
_PATIENCE_SECONDS, _SAMPLE_SECONDS = 5.0, 10.0  # a transaction is open meanwhile
_RETRY = 10 * MINUTE  # a change of mind reads two graces again
_SMALL_FETCHES = {"max.partition.fetch.bytes": 65_536, "queued.max.messages.kbytes": 256}


class Sample(NamedTuple):
    slots: Ints
    ids: Hashes
    requests: Hashes
    """Of confirmations: their label ids."""

    @classmethod
    def joined(cls, parts: Collection["Sample"]) -> "Sample":
        none = cls(np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0, np.uint64))
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))


class Share:
    def __init__(self, settings: Settings, feeds: JoinedTopics) -> None:
        self._settings, self._feeds, self._cluster = settings, feeds, feeds.cluster
        self._grace, self._step = settings.join.grace, max(settings.join.grace // 16, 1)
        self._decoders = [topic_decoder(settings, side) for side in settings.sides]
        self._by_label = bool(settings.only_if and settings.only_if.label_id)
        self._doubted = dict.fromkeys(settings.sides[1:], NEVER)
        """The time of the last evidence against each side."""
        self._alike: set[Side] = set()
        self._last_found: dict[Side, tuple[int, Ints]] = {}
        self._part, self._retry = 1.0, Timer(_RETRY)
        self.sides: frozenset[Side] = frozenset()
        """Those of which the worker reads only its own partitions."""

    def choose(self, slots: Collection[int], clock: int) -> frozenset[Side]:
        """For a join of these impression partitions that goes on from the clock."""
        self._part = len(slots) / len(self._feeds.extents()[Side.IMPRESSIONS].slots)
        self.sides, self._alike, self._retry = frozenset(), set(), Timer(_RETRY)
        if self._part < 1:
            self.sides = self._survey(clock)
        for side in sorted(self.sides):
            log.info("reading only this worker's share of %s", self._extents[side].topic)
        return self.sides

    def check(self, clock: int | None) -> None:
        """Keep up with the join. Raises `AssignmentLostError` if it must be opened anew."""
        if clock is None or self._part == 1:
            return
        self._check_to(clock + self._settings.lag)
        self._hold_to(self.sides)
        if self._doubted.keys() - self.sides and self._retry.due():
            if self._survey(clock) - self.sides:
                raise AssignmentLostError("the topics are now partitioned alike")
            self._hold_to(self.sides)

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

    def _hold_to(self, sides: frozenset[Side]) -> None:
        if sides - self._alike:
            raise AssignmentLostError("this worker's share is no longer enough")

    def _survey(self, clock: int) -> frozenset[Side]:
        """Go through what a join reads before its first label, as far as the log has it."""
        self._extents = self._feeds.extents()
        shown, span = self._extents[Side.IMPRESSIONS], _STEPS * self._step
        oldest = self._cluster.oldest_times(shown)
        first = int(oldest[oldest != NO_TIMESTAMP].min(initial=FOREVER))
        since = max(clock - 2 * self._grace, first)
        self._alike = {side for side, at in self._doubted.items() if at < since < FOREVER}
        self._reached, self._matches = -(-since // span) * span, dict.fromkeys(Side, 0)
        self._kept: list[deque[Sample]] = [deque(maxlen=_SAMPLES_KEPT) for _ in Side]
        if self._alike:
            newest = self._cluster.newest_time(shown)
            self._check_to(min(max(clock, first) + self._settings.lag, newest))
        for side in sorted(self._alike):
            if self._matches[side] < _ENOUGH:
                self._doubt(side, NEVER, "too few of its events were found with their impressions")
        return frozenset(self._alike)

    def _check_to(self, until: int) -> None:
        while self._alike and self._reached + self._step <= until:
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
            self._kept[side].append(self._sample(side, start, stop))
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

    def _sample(self, side: Side, start: int, stop: int) -> Sample:
        """The first records of the span, in each partition. Empty if they cannot be read now."""
        extent = self._extents[side]
        firsts, ends = (self._cluster.offsets_at(extent, t)[extent.slots] for t in (start, stop))
        size = np.clip((ends - firsts).sum() // _SAMPLED, *_SAMPLE_SIZES) // len(firsts) + 1
        events, properties = (
            self._settings.events(side),
            {**self._settings.client, **_SMALL_FETCHES},
        )
        source = TopicSource(properties, extent.topic, len(firsts), events.uses_key, bounded=True)
        parts, deadline = [], time.monotonic() + _SAMPLE_SECONDS
        with closing(source):
            source.schema_headers = events.format != "json"
            source.add(extent.slots, firsts, np.minimum(ends, firsts + size))
            while not source.exhausted.all():
                if time.monotonic() > deadline:
                    for each in sorted(self._alike):
                        self._doubt(each, stop, f"no sample of {extent.topic} could be read")
                    return Sample.joined([])
                if (read := source.read(0.05)).size:
                    records, found = self._decoders[side](read)
                    sound, slots = found.faults == 0, extent.slots[records.partitions]
                    parts.append(Sample(slots[sound], found.ids[sound], found.requests[sound]))
                source.throttle(np.zeros_like(firsts), ~source.exhausted)
        return Sample.joined(parts)

    def _doubt(self, side: Side, at: int, cause: str) -> None:
        self._alike.discard(side)
        self._doubted[side] = max(self._doubted[side], at)
        when = "" if at == NEVER else f"before {format_time(at)}, "
        level = logging.WARNING if side in self.sides else logging.INFO
        log.log(level, "reading all of %s: %s%s", self._extents[side].topic, when, cause)


def placed(keys: Hashes, slots: Ints, known: Hashes, homes: Ints) -> tuple[int, int]:
    """How many of the keys are known, and how many of those have a home in another slot."""
    order = np.lexsort((homes, known))
    first, after = (np.searchsorted(known[order], keys, side) for side in ("left", "right"))
    found, homes = first < after, homes[order]
    apart = (homes[first[found]] != slots[found]) | (homes[after[found] - 1] != slots[found])
    return int(found.sum()), int(apart.sum())


def crosses_requests(clicks: Sample, shown: Sample) -> bool:
    has = clicks.requests != NO_REQUEST
    return placed(clicks.requests[has], clicks.slots[has], shown.requests, shown.slots)[1] > 0


def relabelled(shown: Sample, confirmations: Sample) -> Sample:
    """The impressions, once under the label id of each of their confirmations."""
    confirmed, order = np.isin(confirmations.ids, shown.ids), np.argsort(shown.ids)
    rows = order[np.searchsorted(shown.ids[order], confirmations.ids[confirmed])]
    return Sample(shown.slots[rows], confirmations.requests[confirmed], shown.requests[rows])
