"""The loop of `join`: a share of the impression partitions in, labelled examples out.

A worker keeps no state of its own. Beside each partition's offset, its group holds the clock that
the partition had reached, and a new owner reads the log again from two graces before that.
"""

import logging
import threading
from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat

import numpy as np

from stream_ftrl.batches import NO_TIMESTAMP, Examples, Side, Span
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import GapError
from stream_ftrl.join import frames
from stream_ftrl.kafka.client import UnreachableError, connect
from stream_ftrl.kafka.extents import Extent, oldest_times
from stream_ftrl.kafka.member import Member, Progress, ShareLostError
from stream_ftrl.kafka.topics import Cluster
from stream_ftrl.monitoring.status import Phase
from stream_ftrl.runtime import seeking
from stream_ftrl.runtime.live_feed import LiveFeed
from stream_ftrl.runtime.opening import Plan, Share, TopicFeeds
from stream_ftrl.runtime.process import Board, Timer
from stream_ftrl.runtime.session import Speedometer

log = logging.getLogger(__name__)

_ARCHIVE = {"retention.ms": str(90 * 86_400_000), "message.timestamp.type": "CreateTime"}
_COMMIT_INTERVAL = SECOND // 2


class Worker:
    def __init__(self, settings: Settings, start: int, accept_gap: bool, board: Board) -> None:
        connect(settings.kafka)
        self._settings, self._start, self._accept_gap = settings, start, accept_gap
        self._board, self._cluster = board, Cluster(settings.kafka)
        self._feeds = TopicFeeds(settings, from_examples=False, live=True)
        self._match_partitions()
        topics = settings.impressions.topic, settings.topic("examples")
        self._member = Member(settings.kafka, f"stream-ftrl.{settings.name}.join", *topics)

    def run(self, stop: threading.Event) -> None:
        standby = replace(self._board.status, phase=Phase.STANDBY)
        try:
            while not stop.is_set():
                self._board.show(standby)
                try:
                    if share := self._member.take_share(stop):
                        self._work(share, stop)
                except (ShareLostError, UnreachableError) as error:
                    log.info("going back to the last commit: %s", error)
                    self._member.abandon()
        finally:
            self._member.close()

    def _work(self, share: dict[int, Progress | None], stop: threading.Event) -> None:
        log.info("joining the partitions %s", ", ".join(map(str, share)))
        partitions = self._match_partitions()
        progress, plan = self._plan(share)
        feed = self._feeds.following(plan)
        speedometer, timer, clicks = Speedometer(), Timer(_COMMIT_INTERVAL), np.zeros(2)
        committed = None
        try:
            while not stop.is_set():
                self._member.send(_example_records(feed.next(), list(share)))
                self._member.check_share()
                if timer.due():
                    stats, progress = feed.stats(), _advanced(progress, feed)
                    if committed != (progress, feed.caught_up):
                        # Every worker sees all the clicks, but covers only its own impressions'.
                        totals = np.array([stats.clicks_due, stats.clicks_covered])
                        self._commit(progress, feed, *(totals - clicks) / [partitions, len(share)])
                        committed, clicks = (progress, feed.caught_up), totals
                    status = speedometer.read(
                        replace(self._board.status, join=stats), feed.progress
                    )
                    self._board.show(feed.describe(status))
        finally:
            feed.close()

    def _commit(
        self, progress: dict[int, Progress], feed: LiveFeed, due: float, covered: float
    ) -> None:
        self._member.send(
            (number, None, frames.mark_frame(at.clock, at.offset, due, covered, feed.caught_up))
            for number, at in progress.items()
        )
        feed.rejects.flush()
        self._member.commit(progress)

    def _plan(self, share: dict[int, Progress | None]) -> tuple[dict[int, Progress], Plan]:
        """Each partition's progress, or else its start, and a join from there."""
        extent, grace = self._feeds.extents()[Side.IMPRESSIONS], self._settings.join.grace
        starts = seeking.seek(self._cluster, extent, Side.IMPRESSIONS, self._start, grace)
        # A partition that was added late must not send the others back to the log's start.
        since = oldest_times(self._cluster, extent) if any(share.values()) else None
        progress, times = {}, []
        for number, at in share.items():
            if at and not self._can_continue(extent, number, at):
                at = Progress(int(extent.firsts[number]), at.clock)
            progress[number] = at or Progress(int(starts[number]), self._start)
            if at or since is None:
                times.append(progress[number].clock)
            elif since[number] != NO_TIMESTAMP:
                times.append(max(int(since[number]) - grace, self._start))
        offsets = np.array([at.offset for at in progress.values()])
        return progress, self._feeds.plan_at(
            Span(self._start), Share(list(share), offsets, min(times))
        )

    def _can_continue(self, extent: Extent, number: int, at: Progress) -> bool:
        try:
            seeking.check_offsets(extent, [number], np.array([at.offset]))
        except GapError as error:
            if not self._accept_gap:
                raise
            log.warning("%s. Going on with what is left.", error.gap)
            return False
        return True

    def _match_partitions(self) -> int:
        topic, count = self._settings.topic("examples"), len(self._feeds.extents()[0].ends)
        if self._cluster.ensure_topic(topic, count, _ARCHIVE) < count:
            self._cluster.grow_topic(topic, count)
        return count


def _advanced(progress: dict[int, Progress], feed: LiveFeed) -> dict[int, Progress]:
    """While a new owner reads the log again, the join is behind what was committed."""
    offsets = feed.order.offsets(Side.IMPRESSIONS).tolist()
    return {
        number: Progress(max(at.offset, offset), max(at.clock, feed.clock))
        for (number, at), offset in zip(progress.items(), offsets, strict=True)
    }


def _example_records(
    examples: Examples, numbers: list[int]
) -> Iterator[tuple[int, bytes | None, bytes]]:
    partitions = np.take(numbers, examples.partitions).tolist()
    keyed = (examples.keys.ends > examples.keys.starts).any()
    keys = map(examples.keys.item, range(examples.size)) if keyed else repeat(None)
    return zip(partitions, keys, frames.example_frames(examples), strict=False)
