"""Opens feeds over topics: at a time, or where a checkpoint left off."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from stream_ftrl.batches import ALL_TIME, NO_TIMESTAMP, Ints, Side, Span, State
from stream_ftrl.config.events import KEY, TIMESTAMP, as_tuple
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time, wall_time
from stream_ftrl.errors import GapError, SettingsError
from stream_ftrl.join.dead_letters import DeadLetters
from stream_ftrl.join.feed import Bounds, Feed, LogFeed, Origin
from stream_ftrl.join.joined import JoinedFeed, json_decoder, topic_decoder
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.join.outages import MARKS
from stream_ftrl.join.partitions import Partitions
from stream_ftrl.join.workers.merger import MergedFeed, Merger
from stream_ftrl.join.workers.trimming import FieldCheck
from stream_ftrl.snapshots.manifests import CheckpointInfo
from stream_ftrl.sources.files import FileSource, expand
from stream_ftrl.sources.kafka.source import TopicSource, partition_at
from stream_ftrl.sources.kafka.topics import InputTopics, TopicOffsets

log = logging.getLogger(__name__)

# MERGED: Where in its topics a feed starts: where a checkpoint left off, or at a time.


def check_same_topics(
    saved: Sequence[tuple[str, str | None]], extents: Sequence[TopicOffsets]
) -> None:
    before, now = [name for name, _ in saved], [extent.topic for extent in extents]
    if any(old != new for old, new in zip(before, now, strict=False)):  # `only_if` may come or go
        raise GapError(f"the checkpoint read {' and '.join(before)}, not {' and '.join(now)}")
    for (name, saved_id), extent in zip(saved, extents, strict=False):
        if saved_id and extent.id and saved_id != extent.id:
            raise GapError(f"the topic {name} was deleted and made again since the checkpoint")


def check_offsets(extent: TopicOffsets, numbers: Sequence[int] | Ints, offsets: Ints) -> None:
    """Raise `GapError` unless the topic can be read on from these offsets."""
    for number, offset in zip(numbers, offsets.tolist(), strict=True):
        where = "partition {1} of {0}".format(*partition_at(extent.topic, number))
        if number >= len(extent.ends) or offset > extent.ends[number]:
            raise GapError(f"{where} ends before offset {offset}, to which it had been read")
        if offset < extent.firsts[number]:
            lost = f"offsets {offset} to {extent.firsts[number] - 1} of {where}"
            raise GapError(f"retention has deleted {lost}, which had not been learnt")


def continue_in(queue: Partitions, extent: TopicOffsets, saved: Ints | None = None) -> Ints:
    """Check a restored queue against its topic, and give it the partitions that are new.

    Returns their slots. Without `saved` ones, the queue's are the first.
    """
    offsets = queue.resume_offsets()
    slots = np.arange(len(offsets)) if saved is None else saved
    check_offsets(extent, slots, offsets)
    slots = np.append(slots, np.setdiff1d(extent.slots, slots))
    queue.extend(extent.firsts[slots])
    return slots


def seek(cluster: InputTopics, extent: TopicOffsets, side: Side, start: int, grace: int) -> Ints:
    """The offsets from which the join gives what it would give in mid-log at `start`."""
    if start == ALL_TIME.start:
        return extent.firsts
    offsets = cluster.offsets_at(extent, start - 2 * grace)
    if side is Side.IMPRESSIONS:
        return offsets
    # The start may lie in an outage, so go back to each partition's last clicks and their rate.
    found, back, wanted = (
        np.full_like(offsets, -1),
        grace,
        np.maximum(offsets - MARKS, extent.firsts),
    )
    while (found < 0).any():
        earlier = cluster.offsets_at(extent, start - 2 * grace - back)
        further = cluster.offsets_at(extent, start - 3 * grace - back)
        found, back = np.where((found < 0) & (earlier <= wanted), further, found), 2 * back
        if back > 2 * start:  # the first offsets are not records
            return np.where(found < 0, extent.firsts, found)
    return found


def lost_until(cluster: InputTopics, extent: TopicOffsets, made_again: bool) -> int | None:
    """The time before which records may have gone, with retention or with an earlier topic."""
    if not (made_again or extent.firsts.any()):
        return None
    oldest = cluster.oldest_times(extent)
    filled = oldest != NO_TIMESTAMP
    if (cut := filled & (extent.firsts > 0)).any():
        return int(oldest[cut].max())
    if filled.any():
        return int(oldest[filled].min())
    return wall_time() - (0 if made_again else cluster.retention(extent.topic) or 0)


def remark_on_start(
    cluster: InputTopics, extent: TopicOffsets, start: int, must_have_records: bool
) -> None:
    """Say so if a start that the user chose lies outside what the topic holds."""
    oldest, newest = cluster.oldest_times(extent), cluster.newest_time(extent)
    if newest < start:
        held = f"its newest record is from {format_time(newest)}" if newest >= 0 else "it is empty"
        message = f"{extent.topic} has nothing from {format_time(start)} on: {held}"
        if must_have_records:
            raise SettingsError(message)
        log.warning("%s. Waiting for later records.", message)
    elif (first := int(oldest[oldest >= 0].min())) > start:
        cause = (
            "retention has deleted what came before" if extent.firsts.any() else "it starts later"
        )
        log.warning(
            "%s has no records from %s: %s. Starting at its oldest, from %s.",
            *(extent.topic, format_time(start), cause, format_time(first)),
        )


TopicFeed: TypeAlias = LogFeed[TopicSource]


class Assignment(NamedTuple):
    """A worker's impression partitions, and the first offset of each that has no outcome yet."""

    slots: Ints
    offsets: Ints
    items: Ints
    watermark: int
    """The least that they had reached."""
    copartitioned: Collection[Side] = ()
    """The reactions that lie in the partitions of their impressions. Only those are read."""


class TopicFeeds(ABC):
    def __init__(self, settings: Settings, cluster: InputTopics, bounds: Bounds | None = None):
        """Raises if a topic is missing. Only live feeds, without bounds, write dead letters."""
        self._settings, self.cluster, self._bounds = settings, cluster, bounds
        self._accept_gap, self._grace = False, settings.join.grace
        self.extents()
        self._dead_letters = DeadLetters(settings, copy=bounds is None)

    @abstractmethod
    def _names(self) -> list[str]: ...

    @abstractmethod
    def _restore(self, state: State, extents: list[TopicOffsets]) -> TopicFeed: ...

    @abstractmethod
    def at(self, span: Span, replaced: Collection[str] = ()) -> TopicFeed:
        """`replaced` names the topics that are not the ones that were read before."""

    def extents(self) -> list[TopicOffsets]:
        return [self.cluster.extent(name, self._bounds is not None) for name in self._names()]

    def start(self, span: Span) -> TopicFeed:
        """A start that the user chose."""
        return self.at(span)

    def resume(
        self, info: CheckpointInfo, state: State, accept_gap: bool, quiet: bool = False
    ) -> TopicFeed:
        """Go on from a checkpoint: exactly, or else from the time that it had reached."""
        extents, self._accept_gap = self.extents(), accept_gap
        if info.inputs:
            try:
                check_same_topics(info.inputs, extents)
                feed = self._restore(state, extents)
                if info.examples:
                    self._dead_letters.trust()
                return feed
            except GapError as error:
                if not accept_gap:
                    raise
                if not quiet:
                    log.warning("%s. Going on with what is left.", error.gap)
        replaced = [e.topic for e in extents if info.inputs and (e.topic, e.id) not in info.inputs]
        return self.at(ALL_TIME if info.clock is None else Span(info.clock + 1), replaced)

    def _source(self, extent: TopicOffsets, offsets: Ints, keys: bool, slots: Ints) -> TopicSource:
        keys = keys or self._dead_letters.copies
        source = self.cluster.source(extent.topic, len(slots), keys, self._bounds is not None)
        source.add(slots, offsets, extent.ends[slots])
        return source


class JoinedTopics(TopicFeeds):
    def _names(self) -> list[str]:
        inputs = [self._settings.events(side) for side in self._settings.sides]
        names = [[f"the topic {name}" for name in as_tuple(each.topic)] for each in inputs]
        self._settings.check_sides_differ(names)
        return [each.topics for each in inputs]

    def start(self, span: Span) -> TopicFeed:
        shown = self.extents()[Side.IMPRESSIONS]
        if span.start != ALL_TIME.start:
            remark_on_start(self.cluster, shown, span.start, self._bounds is not None)
        feed = self.at(span)
        if span.stop != ALL_TIME.stop:
            source = feed.inputs[Side.IMPRESSIONS].source
            source.aim_at(self.cluster.offsets_at(self.extents()[0], span.stop)[source.numbers])
        return feed

    def at(
        self, span: Span, replaced: Collection[str] = (), own: Assignment | None = None
    ) -> TopicFeed:
        joiner, extents = Joiner(self._settings, span), self.extents()
        start, (shown, *label_events) = own.watermark if own else span.start, extents
        offsets = seek(self.cluster, shown, Side.IMPRESSIONS, start, self._grace)
        assigned = dict.fromkeys((Side.IMPRESSIONS, *own.copartitioned), own.slots) if own else {}
        slots = [assigned.get(side, extents[side].slots) for side in joiner.sides]
        offsets = np.minimum(offsets[own.slots], own.offsets) if own else offsets[shown.slots]
        joiner.queues[Side.IMPRESSIONS].extend(offsets)
        if own:
            joiner.take_over(own.offsets, own.items, own.watermark)
        for side, extent in zip(joiner.sides[1:], label_events, strict=True):
            self._seek(joiner, side, extent, slots[side], start, extent.topic in replaced)
        feed = self._open(joiner, extents, slots)
        for side in assigned:
            feed.inputs[side].assigned = True
        return feed

    def _restore(self, state: State, extents: list[TopicOffsets]) -> TopicFeed:
        joiner, slots = Joiner(self._settings, state=state), []
        for side, queue, extent in zip(joiner.sides, joiner.queues, extents, strict=True):
            if side is Side.ONLY_IF and not len(queue.table):  # it is new in the settings
                self._seek(joiner, side, extent, extent.slots, joiner.watermark, replaced=False)
                slots.append(extent.slots)
            else:
                slots.append(continue_in(queue, extent, state.get(f"{side.label}.slots")))
        return self._open(joiner, extents, slots, restored=True)

    def _seek(
        self,
        joiner: Joiner,
        side: Side,
        extent: TopicOffsets,
        slots: Ints,
        start: int,
        replaced: bool,
    ) -> None:
        offsets = seek(self.cluster, extent, side, start, self._grace)
        joiner.queues[side].extend(offsets[slots])
        if until := lost_until(self.cluster, extent, replaced):
            joiner.lose(side, until)

    def _open(
        self, joiner: Joiner, extents: list[TopicOffsets], slots: list[Ints], restored: bool = False
    ) -> TopicFeed:
        decoders, sources = [topic_decoder(self._settings, side) for side in joiner.sides], []
        for side in joiner.sides:
            # Outages are judged by whether reactions have keys.
            keys = self._settings.events(side).uses_key or side is not Side.IMPRESSIONS
            offsets = joiner.queues[side].resume_offsets()
            sources.append(self._source(extents[side], offsets, keys, slots[side]))
            sources[side].schema_headers = self._settings.events(side).format != "json"
        if self._settings.impressions.each:
            sources[Side.IMPRESSIONS].read_less()  # each record becomes many
        origin = Origin([(each.topic, each.id) for each in extents], restored)
        return JoinedFeed(joiner, sources, decoders, self._dead_letters, self._bounds, origin)


class MergedTopics(TopicFeeds):
    def _names(self) -> list[str]:
        return [self._settings.topic("examples")]

    def at(self, span: Span, replaced: Collection[str] = ()) -> TopicFeed:
        [extent], merger, grace = self.extents(), Merger(span), self._grace
        # An example is stamped when it is written, which is after its clock.
        merger.queue.extend(seek(self.cluster, extent, Side.IMPRESSIONS, span.start, grace))
        return self._open(merger, extent)

    def _restore(self, state: State, extents: list[TopicOffsets]) -> TopicFeed:
        merger = Merger(ALL_TIME, state)
        continue_in(merger.queue, extents[0])
        return self._open(merger, extents[0], restored=True)

    def _open(self, merger: Merger, extent: TopicOffsets, restored: bool = False) -> TopicFeed:
        events = self._settings.impressions
        source = self._source(extent, merger.queue.resume_offsets(), events.uses_key, extent.slots)
        origin = Origin([(extent.topic, extent.id)], restored)
        fields = FieldCheck(self._settings, tolerant=self._accept_gap)
        return MergedFeed(merger, source, events, self._dead_letters, self._bounds, origin, fields)


# MERGED: The feed of a replay: files if they are given, and else topics.


def bounded_feed(
    settings: Settings,
    bounds: Bounds,
    impressions: Sequence[Path] = (),
    clicks: Sequence[Path] = (),
    only_if: Sequence[Path] = (),
    examples: bool = False,
    quiet: bool = False,
) -> Feed:
    """`quiet` is for a second feed of a span, whose start the first has remarked on."""
    if not (impressions or clicks or only_if):
        topics = MergedTopics if examples else JoinedTopics
        feeds = topics(settings, InputTopics.connect(settings.client), bounds)
        return (feeds.at if quiet else feeds.start)(bounds.span)
    if not (impressions and clicks) or examples:
        raise SettingsError("give both --impressions and --clicks, and not --examples with them")
    settings = settings.for_files(only_if_given=bool(only_if))
    inputs = map(settings.events, settings.sides)
    if any(KEY in each.id_parts or each.time == TIMESTAMP for each in inputs):
        raise SettingsError(f"files have no {KEY} or {TIMESTAMP}: set `id` and `time` to fields")
    joiner = Joiner(settings, bounds.span)
    files = [expand(paths) for paths in (impressions, clicks, only_if) if paths]
    settings.check_sides_differ(
        [[str(path.resolve()) for path in paths if path.stat().st_size] for paths in files]
    )
    sources = [FileSource(*paths) for paths in files]
    for queue, source in zip(joiner.queues, sources, strict=True):
        queue.extend(source.positions)
    decoders = [json_decoder(settings, side) for side in settings.sides]
    return JoinedFeed(
        joiner, sources, decoders, DeadLetters(settings, copy=False), bounds, Origin()
    )
