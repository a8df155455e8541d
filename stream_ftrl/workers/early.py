"""A worker's second join, which writes the fresh layer's examples.

It has a thread, a consumer group, transactions and a topic of its own, so that nothing which
happens to it holds up the exact examples.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from stream_ftrl.batches import Side
from stream_ftrl.clock import Timer
from stream_ftrl.config.base import HOUR, MINUTE
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import GapError, StreamFtrlError
from stream_ftrl.feed import seeking
from stream_ftrl.feed.diagnosis import Diagnosis
from stream_ftrl.feed.follower import Follower
from stream_ftrl.feed.topics import JoinedTopics, TopicFeed
from stream_ftrl.kafka.member import AssignmentLostError, Progress
from stream_ftrl.monitoring.service import StatusHolder
from stream_ftrl.monitoring.status import Speedometer
from stream_ftrl.workers.takeover import Takeover
from stream_ftrl.workers.worker import Worker

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5


class _NearTheHead(Takeover):
    """Goes on as for exact examples, but passes over what the layer would no longer read."""

    def __init__(self, settings: Settings, feeds: JoinedTopics, start: int, history: int) -> None:
        super().__init__(settings, feeds, start, accept_gap=True)
        self._history = history

    def open(
        self, committed: dict[int, Progress | None], heed: Callable[[], None]
    ) -> tuple[dict[int, Progress], TopicFeed]:
        oldest, grace = wall_time() - self._history, self._settings.join.grace
        self._start = max(self._start, oldest)
        shown = self._feeds.extents()[Side.IMPRESSIONS]
        offsets = seeking.seek(self._cluster, shown, Side.IMPRESSIONS, oldest, grace).tolist()
        known = {slot: at or self._last_mark(slot) for slot, at in committed.items()}
        for slot, at in known.items():
            if at and at.clock < oldest:
                offset, item = max((at.offset, at.item), (offsets[slot], 0))
                known[slot] = at._replace(offset=offset, item=item, clock=oldest)
        return super().open(known, heed)


class EarlyWorker(Worker):
    _GROUP, _DOING, _COMMIT = "join.early", "making the early examples of", "early commit"
    _REPLACED = "the topic {} was deleted and made again."

    def __init__(self, settings: Settings, start: int) -> None:
        self._history = settings.fresh_history
        super().__init__(settings.early(), start, True, StatusHolder(settings, "", logged=False))
        self._takeover = _NearTheHead(self._settings, self._feeds, start, self._history)

    def _new_retention(self) -> int:
        return min(super()._new_retention(), max(self._history, HOUR))

    def _review(self, follower: Follower, diagnosis: Diagnosis, speedometer: Speedometer) -> None:
        """What is wrong with the inputs is for the exact join to say."""
        feed = follower.feed
        reached = max(feed.wait.clock, self._opened_at - self._history)
        if not feed.starved and reached < wall_time() - 2 * self._history:
            raise AssignmentLostError("the early examples are too far behind to be of use")

    def _work(self, share: dict[int, Progress | None], stop: threading.Event) -> None:
        self._opened_at = wall_time()
        super()._work(share, stop)


@contextmanager
def making_early_examples(settings: Settings, start: int) -> Iterator[None]:
    stop = threading.Event()
    thread = threading.Thread(target=_keep_trying, args=(settings, start, stop), name="early")
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def _keep_trying(settings: Settings, start: int, stop: threading.Event) -> None:
    log_timer = Timer(MINUTE, due_at_once=True)
    while not stop.is_set():
        try:
            EarlyWorker(settings, start).run(stop)
        except Exception as error:
            if log_timer.due():
                log.warning(
                    "no early examples are made for now, since %s",
                    error.gap if isinstance(error, GapError) else error,
                    exc_info=not isinstance(error, StreamFtrlError),
                )
            stop.wait(_RETRY_SECONDS)
