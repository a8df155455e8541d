"""Opens feeds over topics: at a time, or where a checkpoint left off."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import NamedTuple, TypeAlias

import numpy as np

from stream_ftrl.batches import ALL_TIME, Ints, Side, Span, State
from stream_ftrl.config.events import as_tuple
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import GapError
from stream_ftrl.feed import seeking
from stream_ftrl.feed.dead_letters import DeadLetters
from stream_ftrl.feed.decoding import topic_decoder
from stream_ftrl.feed.joined import JoinedFeed
from stream_ftrl.feed.log_feed import Bounds, LogFeed, Origin
from stream_ftrl.feed.merged import MergedFeed
from stream_ftrl.feed.stored_fields import FieldCheck
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.join.merger import Merger
from stream_ftrl.kafka.inputs import InputTopics, TopicOffsets
from stream_ftrl.kafka.source import TopicSource
from stream_ftrl.store.manifests import CheckpointInfo

log = logging.getLogger(__name__)

TopicFeed: TypeAlias = LogFeed[TopicSource]


class Assignment(NamedTuple):
    """A worker's impression partitions, and the first offset of each that has no outcome yet."""

    slots: Ints
    offsets: Ints
    items: Ints
    clock: int
    """The least that they had reached."""
    alike: Collection[Side] = ()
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
                seeking.check_same_topics(info.inputs, extents)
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
            seeking.remark_on_start(self.cluster, shown, span.start, self._bounds is not None)
        feed = self.at(span)
        if span.stop != ALL_TIME.stop:
            source = feed.inputs[Side.IMPRESSIONS].source
            source.aim_at(self.cluster.offsets_at(self.extents()[0], span.stop)[source.numbers])
        return feed

    def at(
        self, span: Span, replaced: Collection[str] = (), own: Assignment | None = None
    ) -> TopicFeed:
        joiner, extents = Joiner(self._settings, span), self.extents()
        start, (shown, *reactions) = own.clock if own else span.start, extents
        offsets = seeking.seek(self.cluster, shown, Side.IMPRESSIONS, start, self._grace)
        dealt = dict.fromkeys((Side.IMPRESSIONS, *own.alike), own.slots) if own else {}
        slots = [dealt.get(side, extents[side].slots) for side in joiner.sides]
        offsets = np.minimum(offsets[own.slots], own.offsets) if own else offsets[shown.slots]
        joiner.queues[Side.IMPRESSIONS].extend(offsets)
        if own:
            joiner.take_over(own.offsets, own.items, own.clock)
        for side, extent in zip(joiner.sides[1:], reactions, strict=True):
            self._seek(joiner, side, extent, slots[side], start, extent.topic in replaced)
        feed = self._open(joiner, extents, slots)
        for side in dealt:
            feed.inputs[side].dealt = True
        return feed

    def _restore(self, state: State, extents: list[TopicOffsets]) -> TopicFeed:
        joiner, slots = Joiner(self._settings, state=state), []
        for side, queue, extent in zip(joiner.sides, joiner.queues, extents, strict=True):
            if side is Side.ONLY_IF and not len(queue.table):  # it is new in the settings
                self._seek(joiner, side, extent, extent.slots, joiner.clock, replaced=False)
                slots.append(extent.slots)
            else:
                slots.append(seeking.continue_in(queue, extent, state.get(f"{side.label}.slots")))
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
        offsets = seeking.seek(self.cluster, extent, side, start, self._grace)
        joiner.queues[side].extend(offsets[slots])
        if until := seeking.lost_until(self.cluster, extent, replaced):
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
        merger.queue.extend(seeking.seek(self.cluster, extent, Side.IMPRESSIONS, span.start, grace))
        return self._open(merger, extent)

    def _restore(self, state: State, extents: list[TopicOffsets]) -> TopicFeed:
        merger = Merger(ALL_TIME, state)
        seeking.continue_in(merger.queue, extents[0])
        return self._open(merger, extents[0], restored=True)

    def _open(self, merger: Merger, extent: TopicOffsets, restored: bool = False) -> TopicFeed:
        events = self._settings.impressions
        source = self._source(extent, merger.queue.resume_offsets(), events.uses_key, extent.slots)
        origin = Origin([(extent.topic, extent.id)], restored)
        fields = FieldCheck(self._settings, tolerant=self._accept_gap)
        return MergedFeed(merger, source, events, self._dead_letters, self._bounds, origin, fields)
