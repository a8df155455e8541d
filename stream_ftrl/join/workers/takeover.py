"""Where a worker goes on in the partitions that it has been assigned."""

import logging
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import NO_TIMESTAMP, Blobs, LogEntry, Side, Span
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import GapError
from stream_ftrl.join.joiner import Joiner
from stream_ftrl.join.opening import FeedOpener, TopicFeed, check_offsets
from stream_ftrl.join.workers import frames
from stream_ftrl.join.workers.assignment import Assignment, check_copartitioned
from stream_ftrl.snapshots.log import backwards, foreign_topic
from stream_ftrl.sources.kafka.log import TopicLog
from stream_ftrl.sources.kafka.member import Progress
from stream_ftrl.sources.kafka.topics import KnownId, TopicOffsets

log = logging.getLogger(__name__)

_NO_ID = "None"  # stands in a commit for an id that the brokers did not give


class Opened(NamedTuple):
    """What a worker begins with, each time that it is assigned partitions."""

    assignment: Assignment
    progress: dict[int, Progress]
    """Of each partition, or else its start."""
    feed: TopicFeed


class Takeover:
    """Opens a worker's feed where the last owners of its partitions left off."""

    def __init__(self, settings: Settings, feeds: FeedOpener, start: int, accept_gap: bool) -> None:
        self._settings = settings
        self._feeds = feeds
        self._cluster = feeds.cluster
        self._start = start
        self._accept_gap = accept_gap

    def recall(
        self, committed: dict[int, Progress | None], poll: Callable[[], None]
    ) -> dict[int, Progress | None]:
        """Return each partition's progress: as committed, or else as in its last mark.

        Kafka forgets an idle group, and starting over would write every example again.
        `poll` is called after each search for a mark, to keep the worker in its group.
        """
        forgotten = [number for number, at in committed.items() if at is None]
        if not forgotten:
            return committed
        recalled = dict(committed)
        with self._examples_log() as examples:
            for number in forgotten:
                examples.turn_to(number)
                if mark := _last_mark(examples):
                    recalled[number] = _progress_in(mark)
                poll()
        return recalled

    def open(self, assigned: dict[int, Progress | None]) -> Opened:
        """Open a feed of these partitions, each from its progress or else from the start."""
        extents = self._feeds.extents()
        self.check_partitions(extents)
        shown = extents[Side.IMPRESSIONS]
        starts = self._feeds.offsets_for(shown, self._start)
        # A partition that was added late must not send the others back to the log's start.
        since = self._cluster.oldest_times(shown) if any(assigned.values()) else None
        ids = stored_ids(extents)
        progress = {}
        times = []
        for number, at in assigned.items():
            if at is None:
                progress[number] = Progress(int(starts[number]), self._start, ids)
            else:
                offset = self._resume(extents, number, at)
                item = at.item if offset == at.offset else 0
                progress[number] = Progress(offset, at.watermark, ids, item)
            if at or since is None:
                times.append(progress[number].watermark)
            elif since[number] != NO_TIMESTAMP:
                times.append(max(int(since[number]) - self._settings.join.grace, self._start))
        replaced = {name for at in assigned.values() if at for name in _replaced(extents, at)}
        return self._open_feed(extents, progress, min(times), replaced)

    def _open_feed(
        self,
        extents: list[TopicOffsets],
        progress: dict[int, Progress],
        watermark: int,
        replaced: Collection[str],
    ) -> Opened:
        """Open a feed that reads again from before `watermark`, and releases only what is new."""
        shown = extents[Side.IMPRESSIONS]
        own = np.array(list(progress))
        offsets = np.array([at.offset for at in progress.values()])
        items = np.array([at.item for at in progress.values()])
        earlier = self._feeds.offsets_for(shown, watermark)
        assignment = Assignment(own, self._settings.join.copartitioned, earlier)
        slots = [own, *(assignment.label_slots(shown, labels) for labels in extents[1:])]
        joiner = Joiner(self._settings, Span(min(at.watermark for at in progress.values())))
        joiner.queues[Side.IMPRESSIONS].extend(np.minimum(earlier[own], offsets))
        joiner.take_over(offsets, items, watermark)
        for side in joiner.sides[1:]:
            self._feeds.seek_label_events(
                joiner, side, extents[side], slots[side], watermark, replaced
            )
        feed = self._feeds.open(joiner, extents, slots)
        for each in feed.inputs:
            each.assigned = assignment.copartitioned or each.side is Side.IMPRESSIONS
        return Opened(assignment, progress, feed)

    def check_partitions(self, extents: list[TopicOffsets]) -> None:
        """Refuse topics whose partitions break the promise of `join.copartitioned`."""
        if self._settings.join.copartitioned:
            check_copartitioned(extents)

    def check_owner(self) -> None:
        """Refuse an examples topic that another model writes."""
        with self._examples_log() as examples:
            owner = examples_owner(examples)
        name = self._settings.name
        if owner and owner != name:
            raise foreign_topic(self._settings.topic("examples"), owner, name)

    def _examples_log(self) -> TopicLog:
        return TopicLog(self._settings.client, self._settings.topic("examples"))

    def _resume(self, extents: list[TopicOffsets], number: int, at: Progress) -> int:
        shown = extents[Side.IMPRESSIONS]
        replaced = _replaced(extents, at)
        offset = int(shown.firsts[number])
        try:
            if shown.topic not in replaced:
                check_offsets(shown, [number], np.array([at.offset]))
                offset = at.offset
            if replaced:
                raise GapError(f"the topic {replaced[0]} is not the one that was read before")
        except GapError as error:
            if not self._accept_gap:
                raise
            log.warning("%s. Going on with what is left.", error.gap)
        return offset


def examples_owner(examples: TopicLog) -> str | None:
    """Return the model's name that the last mark has as its key. Old marks have none."""
    mark = _last_mark(examples)
    return mark.key.decode(errors="replace") if mark else None


def _last_mark(examples: TopicLog) -> LogEntry | None:
    for entry in backwards(examples, *examples.bounds()):
        [header], [framed] = frames.read_headers(Blobs.of([entry.value or b""]))
        if framed and header["kind"] >= frames.MARK:
            return entry
    return None


def _progress_in(mark: LogEntry) -> Progress:
    [header], _ = frames.read_headers(Blobs.of([mark.value or b""]))
    return Progress(int(header["offset"]), int(header["watermark"]), item=int(header["item"]))


def stored_ids(extents: list[TopicOffsets]) -> str:
    """Return the inputs' ids as they are committed with a partition's progress."""
    return " ".join(each.id or _NO_ID for each in extents)


def _replaced(extents: list[TopicOffsets], at: Progress) -> list[str]:
    """Return the topics that were made again since. One added for `only_if` replaces none."""
    ids = [None if stored == _NO_ID else stored for stored in at.topic_ids.split()]
    return [
        each.topic
        for each, before in zip(extents, ids, strict=False)
        # A side may have moved to a topic that another side read.
        if KnownId(before).replaced_by(each.id) and each.id not in ids
    ]
