"""Builds feeds over files and topics."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import ALL_TIME, Ints, Side, Span, State
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.events import KEY, TIMESTAMP
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import GapError, SettingsError
from stream_ftrl.files.source import FileSource
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.join.merger import Merger
from stream_ftrl.kafka.client import connect
from stream_ftrl.kafka.extents import Extent, extent, offsets_at
from stream_ftrl.kafka.source import TopicSource
from stream_ftrl.kafka.topics import Cluster
from stream_ftrl.kafka.watch import Watch
from stream_ftrl.runtime import seeking
from stream_ftrl.runtime.feed import Feed, Order, Topics
from stream_ftrl.runtime.inputs import event_input, examples_input
from stream_ftrl.runtime.live_feed import LiveFeed
from stream_ftrl.runtime.rejects import Rejects
from stream_ftrl.snapshot.manifests import Info

log = logging.getLogger(__name__)


class Share(NamedTuple):
    """A worker's impression partitions, and the first offset of each that has no outcome yet."""

    numbers: list[int]
    offsets: Ints
    clock: int
    """The least that they had reached."""


def bounded_feed(
    settings: Settings, span: Span, impressions: Path | None, clicks: Path | None, examples: bool
) -> Feed:
    """A feed over two files if they are given, and else over topics."""
    if not (impressions or clicks):
        connect(settings.kafka)
        return TopicFeeds(settings, examples, live=False).bounded(span)
    if not (impressions and clicks) or examples:
        raise SettingsError("give both --impressions and --clicks, and not --examples with them")
    if KEY in (settings.impressions.id, settings.clicks.id) or TIMESTAMP in (
        settings.impressions.time,
        settings.clicks.time,
    ):
        raise SettingsError(f"files have no {KEY} or {TIMESTAMP}: set `id` and `time` to fields")
    joiner = Joiner(settings.join, settings.sampling, span)
    inputs = []
    for side, source in zip(Side, (FileSource(impressions), FileSource(clicks)), strict=True):
        joiner.open(side, source.positions)
        inputs.append(event_input(settings, side, source, in_kafka=False))
    return Feed(joiner, inputs, Rejects(settings, copy=False))


class Plan(NamedTuple):
    """A join that knows its offsets, before any reader is opened."""

    order: Order
    extents: list[Extent]
    continued: bool = False
    share: Share | None = None


class TopicFeeds:
    """Feeds over the impressions and clicks topics, or over the examples topic."""

    def __init__(self, settings: Settings, from_examples: bool, live: bool) -> None:
        """Raises if a topic is missing. Only live feeds write dead letters."""
        self._settings, self._from_examples, self._live = settings, from_examples, live
        self._cluster = Cluster(settings.kafka)
        events = [settings.events(side).topic for side in Side]
        self._topics = [settings.topic("examples")] if from_examples else events
        self.extents()
        self._rejects = Rejects(settings, copy=live)

    def extents(self) -> list[Extent]:
        return [extent(self._cluster, topic, stable=not self._live) for topic in self._topics]

    def plan_start(self, span: Span) -> Plan:
        """A start that the user chose."""
        if span.start != ALL_TIME.start and not self._from_examples:
            seeking.remark_on_start(self._cluster, self.extents()[0], span.start, not self._live)
        return self.plan_at(span)

    def plan_at(self, span: Span, share: Share | None = None, new_clicks: bool = False) -> Plan:
        """`new_clicks` says that the clicks topic is not the one that was read before."""
        extents, order = self.extents(), self._order(span, None)
        start = share.clock if share else span.start
        for side, each in zip(Side, extents, strict=False):
            # This serves examples too: each is stamped when it is written, after its clock.
            offsets = seeking.seek(self._cluster, each, side, start, self._settings.join.grace)
            if share and side is Side.IMPRESSIONS:
                offsets = np.minimum(offsets[share.numbers], share.offsets)
            order.open(side, offsets)
        if isinstance(order, Joiner):
            if share:
                order.take_over(share.offsets, share.clock)
            if until := seeking.clicks_lost_until(self._cluster, extents[Side.CLICKS], new_clicks):
                order.lose_clicks(until)
        return Plan(order, extents, share=share)

    def plan_from(self, info: Info, state: State, accept_gap: bool) -> Plan:
        """Go on from a checkpoint: exactly, or else from the time that it had reached."""
        extents = self.extents()
        if info.inputs:
            try:
                seeking.check_same_topics(info.inputs, extents)
                order = self._order(ALL_TIME, state)
                for side, each in zip(Side, extents, strict=False):
                    offsets = order.offsets(side)
                    seeking.check_offsets(each, range(len(offsets)), offsets)
                    order.open(side, each.firsts)
                self._rejects.trusting = info.examples > 0
                return Plan(order, extents, continued=True)
            except GapError as error:
                if not accept_gap:
                    raise
                log.warning("%s. Going on with what is left.", error.gap)
        new_clicks = bool(info.inputs) and (extents[-1].topic, extents[-1].id) not in info.inputs
        span = ALL_TIME if info.clock is None else Span(info.clock + 1)
        return self.plan_at(span, new_clicks=new_clicks)

    def bounded(self, span: Span) -> Feed:
        """Reads no further than the topics reach now."""
        plan = self.plan_start(span)
        feed, sources = self._open(plan)
        if span.stop != ALL_TIME.stop and not self._from_examples:
            sources[0].goals = offsets_at(self._cluster, plan.extents[0], span.stop)
        return feed

    def following(self, plan: Plan) -> LiveFeed:
        kafka, join = self._settings.kafka, self._settings.join
        watch = Watch(kafka, plan.extents, period=min(1.0, join.idle_timeout / SECOND / 2))
        return LiveFeed(*self._open(plan), watch, join, shared=plan.share is not None)

    def _order(self, span: Span, state: State | None) -> Order:
        if self._from_examples:
            return Merger(span, state)
        return Joiner(self._settings.join, self._settings.sampling, span, state)

    def _open(self, plan: Plan) -> tuple[Feed, list[TopicSource]]:
        settings, sources, inputs = self._settings, [], []
        properties = {"group.id": f"stream-ftrl.{settings.name}", **settings.kafka}
        for side, each in zip(Side, plan.extents, strict=False):
            events = settings.events(side)
            keys = self._rejects.copies or KEY in (events.id, events.request_id)
            source = TopicSource(properties, each.topic, keys, bounded=not self._live)
            shared = plan.share.numbers if plan.share and side is Side.IMPRESSIONS else None
            numbers = shared or list(range(len(each.ends)))
            source.add(numbers, plan.order.offsets(side), each.ends[numbers])
            sources.append(source)
            if self._from_examples:
                inputs.append(examples_input(source))
            else:
                inputs.append(event_input(settings, side, source, in_kafka=True))
        topics = Topics([(each.topic, each.id) for each in plan.extents], plan.continued)
        return Feed(plan.order, inputs, self._rejects, topics), sources
