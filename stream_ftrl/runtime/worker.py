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

from stream_ftrl.batches import Examples, Side
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.join import frames
from stream_ftrl.kafka.client import connect
from stream_ftrl.kafka.failures import UnreachableError
from stream_ftrl.kafka.member import Member, Progress, ShareLostError
from stream_ftrl.kafka.topics import Cluster
from stream_ftrl.monitoring.status import Phase
from stream_ftrl.runtime.live_feed import LiveFeed
from stream_ftrl.runtime.opening import TopicFeeds
from stream_ftrl.runtime.process import Board, Timer
from stream_ftrl.runtime.session import Speedometer
from stream_ftrl.runtime.takeover import Takeover

log = logging.getLogger(__name__)

_ARCHIVE = {"retention.ms": str(90 * 86_400_000), "message.timestamp.type": "CreateTime"}
_COMMIT_INTERVAL = SECOND // 2


class Worker:
    def __init__(self, settings: Settings, start: int, accept_gap: bool, board: Board) -> None:
        connect(settings.kafka)
        self._settings, self._board, self._cluster = settings, board, Cluster(settings.kafka)
        self._feeds = TopicFeeds(settings, from_examples=False, live=True)
        self._takeover = Takeover(settings, self._feeds, start, accept_gap)
        self._match_partitions()
        topics = settings.impressions.topic, settings.topic("examples")
        self._member = Member(settings.kafka, f"stream-ftrl.{settings.name}.join", *topics)

    def run(self, stop: threading.Event) -> None:
        standby, probe = replace(self._board.status, phase=Phase.STANDBY), Timer(5 * SECOND)
        self._board.show(standby)
        try:
            while not stop.is_set():
                try:
                    if share := self._member.take_share(stop):
                        self._work(share, stop)
                    elif probe.due():
                        self._feeds.extents()  # a member that is cut off has no partitions either
                        self._board.show(standby)
                except (ShareLostError, UnreachableError) as error:
                    log.warning("going back to the last commit: %s", error)
                    cut_off = isinstance(error, UnreachableError)
                    self._board.show(
                        replace(standby, phase=Phase.DISCONNECTED) if cut_off else standby
                    )
                    self._member.abandon()
        finally:
            self._member.close()

    def _work(self, share: dict[int, Progress | None], stop: threading.Event) -> None:
        log.info("joining the partitions %s", ", ".join(map(str, share)))
        partitions = self._match_partitions()
        progress, plan = self._takeover.plan(share)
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

    def _match_partitions(self) -> int:
        topic, count = self._settings.topic("examples"), len(self._feeds.extents()[0].ends)
        if (found := self._cluster.ensure_topic(topic, count, _ARCHIVE)) > count:
            raise SettingsError(
                f"{topic} has {found} partitions, and needs exactly the {count} of the "
                "impressions: `train` would wait for ever on the others."
            )
        if found < count:
            self._cluster.grow_topic(topic, count)
        return count


def _advanced(progress: dict[int, Progress], feed: LiveFeed) -> dict[int, Progress]:
    """While a new owner reads the log again, the join is behind what was committed."""
    offsets = feed.order.offsets(Side.IMPRESSIONS).tolist()
    return {
        number: at._replace(offset=max(at.offset, offset), clock=max(at.clock, feed.clock))
        for (number, at), offset in zip(progress.items(), offsets, strict=True)
    }


def _example_records(
    examples: Examples, numbers: list[int]
) -> Iterator[tuple[int, bytes | None, bytes]]:
    partitions = np.take(numbers, examples.partitions).tolist()
    keyed = (examples.keys.ends > examples.keys.starts).any()
    keys = map(examples.keys.item, range(examples.size)) if keyed else repeat(None)
    return zip(partitions, keys, frames.example_frames(examples), strict=False)
