"""Opens a feed over Kafka: at a time, or where a checkpoint left off.

A feed that starts in mid-log reads from a little earlier, so that it gives the examples that a
feed from the log's start would give. If records that it needs are gone, it raises `GapError`.
"""

import logging
from collections.abc import Collection, Sequence
from typing import TypeAlias

import numpy as np

from stream_ftrl.batches import ALL_TIME, NO_TIMESTAMP, Ints, Side, Span, State
from stream_ftrl.config.times import format_time, wall_time
from stream_ftrl.errors import GapError, SettingsError
from stream_ftrl.join.dead_letters import DeadLetters
from stream_ftrl.join.feed import Bounds, Input, LogFeed
from stream_ftrl.join.inputs import FeedSpec, Transcoding
from stream_ftrl.join.interfaces import Join, TopicIds
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.join.old_formats import is_old
from stream_ftrl.join.partitions import Partitions
from stream_ftrl.join.silences import REFERENCE_CLICKS
from stream_ftrl.snapshots.manifests import CheckpointInfo
from stream_ftrl.sources.kafka.source import TopicSource, partition_at
from stream_ftrl.sources.kafka.topics import InputTopics, KnownId, TopicOffsets

log = logging.getLogger(__name__)

TopicFeed: TypeAlias = LogFeed[TopicSource]


class FeedOpener:
    """Opens feeds of one spec. It raises at once if a topic is missing."""

    def __init__(self, spec: FeedSpec, cluster: InputTopics, bounds: Bounds | None = None) -> None:
        """Without `bounds` its feeds are live, and only those write dead letters."""
        self.cluster = cluster
        self._spec = spec
        self._bounds = bounds
        self._grace = spec.settings.join.grace
        self.extents()
        self._dead_letters = DeadLetters(spec.settings, copy=bounds is None)

    def extents(self) -> list[TopicOffsets]:
        """Ask the brokers for each input's first and end offsets."""
        stable = self._bounds is not None
        return [self.cluster.extent(each.name, stable) for each in self._spec.inputs]

    def start(self, span: Span) -> TopicFeed:
        """Open a feed for a span that the user chose, and say if the impressions lack it."""
        if self._spec.inputs[0].side is not Side.IMPRESSIONS:
            return self.at(span)
        impressions = self.extents()[0]
        if span.start != ALL_TIME.start:
            self._check_start(impressions, span.start)
        feed = self.at(span)
        if span.stop != ALL_TIME.stop:
            source = feed.inputs[0].source
            source.aim_at(self.cluster.offsets_at(self.extents()[0], span.stop)[source.slots])
        return feed

    def at(self, span: Span, replaced: Collection[str] = (), accept_gap: bool = False) -> TopicFeed:
        """Open a feed for a span. `replaced` names topics that were deleted and made again."""
        join = self._spec.new_join(span, None, accept_gap)
        extents = self.extents()
        join.queues[0].extend(self.offsets_for(extents[0], span.start)[extents[0].slots])
        for number, extent in enumerate(extents[1:], 1):
            self.seek_label_events(join, Side(number), extent, extent.slots, span.start, replaced)
        return self.open(join, extents, [extent.slots for extent in extents])

    def resume(
        self, info: CheckpointInfo, state: State, accept_gap: bool, quiet: bool = False
    ) -> TopicFeed:
        """Go on from a checkpoint: exactly, or else from the time that it had reached."""
        extents = self.extents()
        replaced = []
        if info.inputs:
            try:
                return self._restore(info, state, extents, accept_gap)
            except GapError as error:
                if not accept_gap:
                    raise
                if not quiet:
                    log.warning("%s. Going on with what is left.", error.gap)
            saved = dict(info.inputs)
            replaced = [
                each.topic
                for each in extents
                if each.topic not in saved or KnownId(saved[each.topic]).replaced_by(each.id)
            ]
        span = ALL_TIME if info.clock is None else Span(info.clock + 1)
        return self.at(span, replaced, accept_gap)

    def _restore(
        self, info: CheckpointInfo, state: State, extents: list[TopicOffsets], accept_gap: bool
    ) -> TopicFeed:
        """Open a feed at a checkpoint's own offsets."""
        _check_same_topics(info.inputs, extents)
        join = self._spec.new_join(ALL_TIME, state, accept_gap)
        slots = []
        for each, queue, extent in zip(self._spec.inputs, join.queues, extents, strict=True):
            if each.side is Side.ONLY_IF and not len(queue.table):  # it is new in the settings
                self.seek_label_events(join, each.side, extent, extent.slots, join.watermark)
                slots.append(extent.slots)
            else:
                saved = None if each.side is None else state.get(f"{each.side.label}.slots")
                slots.append(_continue_in(queue, extent, saved))
                if is_old(state) and each.side is not Side.IMPRESSIONS:
                    queue.rewind(self._label_offsets_for(extent, join.watermark)[slots[-1]])
        feed = self.open(join, extents, slots, restored=True)
        if info.examples:
            self._dead_letters.trust()
        return feed

    def open(
        self, join: Join, extents: list[TopicOffsets], slots: list[Ints], restored: bool = False
    ) -> TopicFeed:
        """Open a feed over these partitions of each input, from where the join's queues stand."""
        decoders = [each.new_decoder() for each in self._spec.inputs]
        inputs = []
        for number, each in enumerate(self._spec.inputs):
            queue = join.queues[number]
            own = slots[number]
            keys = each.needs_keys or self._dead_letters.copies
            source = self.cluster.source(each.name, len(own), keys, self._bounds is not None)
            source.add(own, queue.resume_offsets(), extents[number].ends[own])
            source.schema_headers = each.has_schemas
            decode = decoders[number]
            if isinstance(decode, Transcoding):
                decode.source = source
            inputs.append(Input(each.side, source, decode, queue))
        topics = [(extent.topic, extent.id) for extent in extents]
        return LogFeed(
            join, inputs, self._dead_letters, self._bounds, topics, restored, self._spec.locate
        )

    def offsets_for(self, extent: TopicOffsets, start: int) -> Ints:
        """Return the offsets from which impressions, or examples, must be read for `start`.

        An example is stamped when it is written, which is after its watermark.
        """
        if start == ALL_TIME.start:
            return extent.firsts
        return self.cluster.offsets_at(extent, start - 2 * self._grace)

    def seek_label_events(
        self,
        join: Join,
        side: Side,
        extent: TopicOffsets,
        slots: Ints,
        start: int,
        replaced: Collection[str] = (),
    ) -> None:
        """Put the queue of clicks or confirmations at `start`, and tell the join what is gone."""
        assert isinstance(join, Joiner)  # a merger has one input
        join.queues[side].extend(self._label_offsets_for(extent, start)[slots])
        if until := self._lost_until(extent, made_again=extent.topic in replaced):
            join.lose(side, until)

    def _label_offsets_for(self, extent: TopicOffsets, start: int) -> Ints:
        """Return the offsets from which label events must be read for `start`.

        The start may lie in an outage, so go back to each partition's last events and their rate.
        """
        if start == ALL_TIME.start:
            return extent.firsts
        offsets = self.offsets_for(extent, start)
        wanted = np.maximum(offsets - REFERENCE_CLICKS, extent.firsts)
        found = np.full_like(offsets, -1)
        back = self._grace
        while (found < 0).any():
            earlier = self.cluster.offsets_at(extent, start - 2 * self._grace - back)
            further = self.cluster.offsets_at(extent, start - 3 * self._grace - back)
            found = np.where((found < 0) & (earlier <= wanted), further, found)
            back *= 2
            if back > 2 * start:  # the first offsets are not records
                return np.where(found < 0, extent.firsts, found)
        return found

    def _lost_until(self, extent: TopicOffsets, made_again: bool) -> int | None:
        """Return the time before which records went, with retention or with an earlier topic."""
        if not (made_again or extent.firsts.any()):
            return None
        oldest = self.cluster.oldest_times(extent)
        filled = oldest != NO_TIMESTAMP
        cut = filled & (extent.firsts > 0)
        if cut.any():
            return int(oldest[cut].max())
        if filled.any():
            return int(oldest[filled].min())
        if made_again:
            return wall_time()
        return wall_time() - (self.cluster.retention(extent.topic) or 0)

    def _check_start(self, extent: TopicOffsets, start: int) -> None:
        """Warn if a start lies outside what the topic holds, and refuse a replay of nothing."""
        oldest = self.cluster.oldest_times(extent)
        newest = self.cluster.newest_time(extent)
        if newest < start:
            held = (
                f"its newest record is from {format_time(newest)}" if newest >= 0 else "it is empty"
            )
            message = f"{extent.topic} has nothing from {format_time(start)} on: {held}"
            if self._bounds is not None:
                raise SettingsError(message)
            log.warning("%s. Waiting for later records.", message)
            return
        first = int(oldest[oldest >= 0].min())
        if first > start:
            was_cut = extent.firsts.any()
            log.warning(
                "%s has no records from %s: %s. Starting at its oldest, from %s.",
                extent.topic,
                format_time(start),
                "retention has deleted what came before" if was_cut else "it starts later",
                format_time(first),
            )


def check_offsets(extent: TopicOffsets, slots: Sequence[int] | Ints, offsets: Ints) -> None:
    """Raise `GapError` unless these partitions can be read on from these offsets."""
    for slot, offset in zip(slots, offsets.tolist(), strict=True):
        topic, partition = partition_at(extent.topic, slot)
        where = f"partition {partition} of {topic}"
        if slot >= len(extent.ends) or offset > extent.ends[slot]:
            raise GapError(f"{where} ends before offset {offset}, to which it had been read")
        if offset < extent.firsts[slot]:
            lost = f"offsets {offset} to {extent.firsts[slot] - 1} of {where}"
            raise GapError(f"retention has deleted {lost}, which had not been learnt")


def _check_same_topics(saved: TopicIds, extents: Sequence[TopicOffsets]) -> None:
    """Raise `GapError` unless the topics are those that a checkpoint read."""
    before = [name for name, _ in saved]
    now = [extent.topic for extent in extents]
    if any(old != new for old, new in zip(before, now, strict=False)):  # `only_if` may come or go
        raise GapError(f"the checkpoint read {' and '.join(before)}, not {' and '.join(now)}")
    for (name, saved_id), extent in zip(saved, extents, strict=False):
        if KnownId(saved_id).replaced_by(extent.id):
            raise GapError(f"the topic {name} was deleted and made again since the checkpoint")


def _continue_in(queue: Partitions, extent: TopicOffsets, saved: Ints | None) -> Ints:
    """Check a restored queue against its topic, add the new partitions, and return all slots.

    Without `saved` slots, the queue's partitions are the topic's first.
    """
    offsets = queue.resume_offsets()
    slots = np.arange(len(offsets)) if saved is None else saved
    check_offsets(extent, slots, offsets)
    slots = np.append(slots, np.setdiff1d(extent.slots, slots))
    queue.extend(extent.firsts[slots])
    return slots
