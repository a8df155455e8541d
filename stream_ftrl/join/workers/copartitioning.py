"""Decides from the log whether a worker may read only its own partitions of a label topic.

It may, for as long as the other partitions could not change one of its examples:

  1. the topic has the partitions of the impressions;
  2. none is silent for a step of G / 16. An outage takes two, and counts for every worker;
  3. in a sample of every G / 2, label events lie with their impressions, and clicks with all the
     impressions of their request, which they exempt from sampling;
  4. the impressions keep their partitioner. If both topics change theirs, only the clicks that
     straddle the change lie apart, and those are too few for the samples.

Every worker takes the same samples, so all come to the same verdict without a word between them.
The samples lie a window and half a grace ahead of the labels.
"""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import confluent_kafka
import numpy as np

from stream_ftrl.batches import NO_REQUEST, NO_TIMESTAMP, Hashes, Ints, Side
from stream_ftrl.clock import Timer
from stream_ftrl.config.base import MINUTE
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time
from stream_ftrl.join.inputs import topic_decoder
from stream_ftrl.join.opening import FeedOpener, TopicFeed
from stream_ftrl.join.watermarks import FOREVER, NEVER
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.sources.kafka.member import AssignmentLostError
from stream_ftrl.sources.kafka.source import TopicSource, partition_at
from stream_ftrl.sources.kafka.topics import InputTopics, TopicOffsets
from stream_ftrl.sources.schemas.transcoder import Transcoder

log = logging.getLogger(__name__)

_SAMPLED = 128  # a sample has one in so many of its span's records, within these bounds:
_SAMPLE_SIZES = 2048, 131_072
_SAMPLE_SECONDS = 10.0  # a transaction is open meanwhile
_SMALL_FETCHES = {"max.partition.fetch.bytes": 65_536, "queued.max.messages.kbytes": 256}
_PARTITIONERS = "murmur2", "consistent", "fnv1a"  # the defaults of Java, librdkafka and Sarama
_KEYS = 24  # of each partition. With fewer in all, a partitioner might fit by chance.
_STEPS = 8  # in the span of one sample
_SAMPLES_KEPT = 8  # their impressions meet later label events too
_ENOUGH = 30  # matches before a worker begins to rely on its own partitions
_TIMEOUT_SECONDS = 5.0  # a transaction is open meanwhile
_RETRY = 10 * MINUTE  # a change of mind reads two graces again


class Sample(NamedTuple):
    slots: Ints
    ids: Hashes
    requests: Hashes
    """Of confirmations: their label ids."""

    @classmethod
    def joined(cls, parts: Collection["Sample"]) -> "Sample":
        none = cls(np.empty(0, np.int64), np.empty(0, np.uint64), np.empty(0, np.uint64))
        return cls(*map(np.concatenate, zip(none, *parts, strict=True)))


class Sampler:
    """Keeps its client, since making one takes longer than a sample, and may mean a login."""

    def __init__(self, settings: Settings, cluster: InputTopics, side: Side) -> None:
        self._cluster = cluster
        self._decode = topic_decoder(settings, side, Transcoder)
        self._events, self._properties = settings.events(side), settings.client | _SMALL_FETCHES
        self._source: TopicSource | None = None
        self.partitioners: frozenset[str] | None = None
        """Those that put the last sample's keys where they are. None if it had too few."""

    def take(self, extent: TopicOffsets, start: int, stop: int) -> Sample | None:
        """The first records of the span, in each partition. None if they cannot be read now."""
        firsts, ends = (self._cluster.offsets_at(extent, t)[extent.slots] for t in (start, stop))
        size = np.clip((ends - firsts).sum() // _SAMPLED, *_SAMPLE_SIZES) // len(firsts) + 1
        if not self._source:
            self._source = TopicSource(self._properties, extent.topic, 1, keys=True, bounded=True)
            self._source.schema_headers = self._events.format != "json"
        source, deadline = self._source, time.monotonic() + _SAMPLE_SECONDS
        source.clear()
        source.add(extent.slots, firsts, np.minimum(ends, firsts + size))
        parts, keyed = [], list[tuple[bytes, int]]()
        while not source.exhausted.all():
            if time.monotonic() > deadline:
                return None
            if (read := source.read(0.05)).size:
                for row in np.flatnonzero(read.offsets < firsts[read.partitions] + _KEYS).tolist():
                    if key := read.keys.item(row):
                        keyed.append((key, int(extent.slots[read.partitions[row]])))
                records, found = self._decode(read)
                valid, slots = found.parse_errors == 0, extent.slots[records.partitions]
                parts.append(Sample(slots[valid], found.ids[valid], found.requests[valid]))
            source.throttle(np.zeros_like(firsts), ~source.exhausted)
        self.partitioners = _fitting(keyed, extent) if len(keyed) >= _KEYS else None
        return Sample.joined(parts)

    def close(self) -> None:
        if self._source:
            self._source.close()


def _fitting(keyed: list[tuple[bytes, int]], extent: TopicOffsets) -> frozenset[str]:
    places = {slot: partition_at(extent.topic, slot) for slot in extent.slots.tolist()}
    counts = Counter(topic for topic, _ in places.values())

    def fits(name: str) -> bool:
        place = getattr(confluent_kafka, name)
        return all(place(key, counts[places[slot][0]]) == places[slot][1] for key, slot in keyed)

    return frozenset(filter(fits, _PARTITIONERS))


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


class Copartitioning:
    def __init__(self, settings: Settings, feeds: FeedOpener) -> None:
        self._settings, self._feeds, self._cluster = settings, feeds, feeds.cluster
        self._grace, self._step = settings.join.grace, max(settings.join.grace // 16, 1)
        self._samplers = [Sampler(settings, feeds.cluster, side) for side in settings.sides]
        self._by_label = bool(settings.only_if and settings.only_if.label_id)
        self._doubted = dict.fromkeys(settings.sides[1:], NEVER)
        """The time of the last evidence against each side."""
        self._copartitioned: set[Side] = set()
        self._last_found: dict[Side, tuple[int, Ints]] = {}
        self._part, self._retry = 1.0, Timer(_RETRY)
        self.sides: frozenset[Side] = frozenset()
        """Those of which the worker reads only its own partitions."""

    def choose(
        self, slots: Collection[int], watermark: int, handle: Callable[[], object] = bool
    ) -> frozenset[Side]:
        """Return the sides of which a join of these partitions, from here on, needs only those.

        A long window takes a while to go through, so `handle` is called meanwhile, and may raise.
        """
        self._handle = handle
        self._part = len(slots) / len(self._feeds.extents()[Side.IMPRESSIONS].slots)
        self.sides, self._copartitioned, self._retry = frozenset(), set(), Timer(_RETRY)
        if self._part < 1:
            self.sides = self._survey(watermark, self._doubted.keys())
        for side in sorted(self.sides):
            log.info("reading only this worker's share of %s", self._extents[side].topic)
        return self.sides

    def check(self, watermark: int | None) -> None:
        """Keep up with the join. Raises `AssignmentLostError` if it must be opened anew."""
        if watermark is None or self._part == 1:
            return
        self._check_to(watermark + self._settings.lag)
        self._hold_to(self.sides)

    def reconsider(self, watermark: int | None) -> None:
        """Between transactions: try again the sides that are read whole."""
        others = self._doubted.keys() - self.sides
        due = watermark is not None and self._part < 1 and others and self._retry.due()
        # The copy leaves our own place as it is.
        if due and copy(self)._survey(watermark or 0, others):
            raise AssignmentLostError("the topics are now partitioned alike")

    def confirm(self, watermark: int | None) -> None:
        """Before a commit: no outage has begun since the last whole step that was checked."""
        if watermark is not None:
            until = watermark + self._settings.lag
            for side in sorted(self._copartitioned):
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
        if sides - self._copartitioned:
            raise AssignmentLostError("this worker's share is no longer enough")

    def _survey(self, watermark: int, sides: Collection[Side]) -> frozenset[Side]:
        """Go through what a join reads before its first label, as far as the log has it."""
        self._extents = self._feeds.extents()
        shown, span = self._extents[Side.IMPRESSIONS], _STEPS * self._step
        oldest = self._cluster.oldest_times(shown)
        first = int(oldest[oldest != NO_TIMESTAMP].min(initial=FOREVER))
        since = max(watermark - 2 * self._grace, first)
        self._copartitioned = {side for side in sides if self._doubted[side] < since < FOREVER}
        self._reached, self._matches = -(-since // span) * span, dict.fromkeys(Side, 0)
        self._kept: list[deque[Sample]] = [deque(maxlen=_SAMPLES_KEPT) for _ in Side]
        self._partitioners: frozenset[str] | None = None
        if self._copartitioned:
            newest = self._cluster.newest_time(shown)
            self._check_to(min(max(watermark, first) + self._settings.lag, newest))
        for side in sorted(self._copartitioned):
            if self._matches[side] < _ENOUGH:
                self._doubt(side, NEVER, "too few of its events were found with their impressions")
        return frozenset(self._copartitioned)

    def _check_to(self, until: int) -> None:
        while self._copartitioned and self._reached + self._step <= until:
            self._handle()
            start, self._reached = self._reached, self._reached + self._step
            for side in sorted(self._copartitioned):
                self._check_busy(side, [start, self._reached])
            if self._copartitioned and self._reached % (span := _STEPS * self._step) == 0:
                self._check_sample(self._reached - span, self._reached)

    def _check_busy(self, side: Side, times: list[int]) -> None:
        """Every partition must have a record between each of the times and the next."""
        if not self._settings.join.outage_guard:
            return
        deadline = time.monotonic() + _TIMEOUT_SECONDS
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
        for side in sorted(self._copartitioned):
            if not np.array_equal(self._extents[side].slots, self._extents[0].slots):
                self._doubt(side, stop, "it has other partitions than the impressions")
        needed = {Side.IMPRESSIONS, *self._copartitioned, *[Side.ONLY_IF] * self._by_label}
        for side in needed if self._copartitioned else ():
            if (sample := self._samplers[side].take(self._extents[side], start, stop)) is None:
                self._doubt_all(stop, f"no sample of {self._extents[side].topic} could be read")
                return
            self._kept[side].append(sample)
        if (partitioners := self._samplers[Side.IMPRESSIONS].partitioners) is not None:
            if self._partitioners not in (None, partitioners):
                self._doubt_all(stop, "the impressions' partitioner has changed")
            self._partitioners = partitioners
        shown = Sample.joined(self._kept[Side.IMPRESSIONS])
        for side in sorted(self._copartitioned):
            labelled = self._by_label and side is Side.CLICKS
            named = (
                relabelled(shown, Sample.joined(self._kept[Side.ONLY_IF])) if labelled else shown
            )
            label_events = self._kept[side][-1]
            matches, misplaced = placed(
                label_events.ids, label_events.slots, named.ids, named.slots
            )
            self._matches[side] += matches
            if misplaced:
                cause = f"{misplaced:,} of {matches:,} events lie apart from their impressions"
                self._doubt(side, stop, cause)
            elif side is Side.CLICKS and crosses_requests(label_events, shown):
                self._doubt(side, stop, "a click's request has impressions in other partitions")
            elif not matches and len(self._kept[Side.IMPRESSIONS][-1].ids):
                self._doubt(side, stop, "none of its events was found with its impression")

    def _doubt_all(self, at: int, cause: str) -> None:
        for side in sorted(self._copartitioned):
            self._doubt(side, at, cause)

    def _doubt(self, side: Side, at: int, cause: str) -> None:
        self._copartitioned.discard(side)
        self._doubted[side] = max(self._doubted[side], at)
        when = "" if at == NEVER else f"before {format_time(at)}, "
        level = logging.WARNING if side in self.sides else logging.INFO
        log.log(level, "reading all of %s: %s%s", self._extents[side].topic, when, cause)
