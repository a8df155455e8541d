"""The live loop of `run` and `train`: learn, checkpoint, publish, and obey the operator."""

import logging
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from msgspec import structs

from stream_ftrl.batches import ALL_TIME, Ints, Span, unnest
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import FencedError, StreamFtrlError
from stream_ftrl.kafka.client import connect
from stream_ftrl.kafka.failures import UnreachableError
from stream_ftrl.monitoring.status import Phase
from stream_ftrl.pipeline import Learner, Lesson
from stream_ftrl.runtime import restoring
from stream_ftrl.runtime.opening import Plan, TopicFeeds
from stream_ftrl.runtime.process import Board, Timer
from stream_ftrl.runtime.session import Session
from stream_ftrl.runtime.snapshots import Snapshots
from stream_ftrl.snapshot.checkpoints import Checkpoint
from stream_ftrl.snapshot.manifests import Change, Request

log = logging.getLogger(__name__)

_STOP_PATIENCE_SECONDS = 20  # for a broker that is away when the last checkpoint is due
_REMEMBERED_REFUSALS = 10


class Start(NamedTuple):
    """The first two apply only to a model that has no checkpoint of its own."""

    time: int = ALL_TIME.start
    fork_from: str | None = None
    accept_gap: bool = False


def train(settings: Settings, start: Start, board: Board, stop: threading.Event) -> None:
    connect(settings.kafka)
    # Before fencing, so that an instance with a wrong topic leaves the running one alone.
    feeds = TopicFeeds(settings, from_examples=board.status.role == "train", live=True)
    snapshots = Snapshots(settings)
    try:
        board.enter(Phase.RESTORING)
        Trainer(settings, feeds, snapshots, start, board).run(stop)
    finally:
        snapshots.close()


class Trainer:
    def __init__(
        self,
        settings: Settings,
        feeds: TopicFeeds,
        snapshots: Snapshots,
        start: Start,
        board: Board,
    ) -> None:
        self._settings, self._feeds, self._snapshots = settings, feeds, snapshots
        self._start, self._board, self._publisher = start, board, snapshots.publisher
        self._changes: list[Change] = []
        self._inbox: dict[int, Request | None] = {}
        self._refusals: dict[int, str] = {}
        newest = snapshots.found.newest
        self._requests_done = self._requests_read = newest.info.requests_done if newest else 0
        if newest and newest.info.frozen:
            log.warning("publishing is frozen until `snapshots resume`")
            self._publisher.freeze()

        if checkpoint := snapshots.found.load_newest():
            if start.time != ALL_TIME.start or start.fork_from:
                log.info("the model has a checkpoint, so --from and --fork-from do not apply")
            self._begin(*self._restore(checkpoint, newest.info.skips if newest else ()))
        elif start.fork_from:
            checkpoint = restoring.load_fork(settings, start.fork_from)
            self._begin(*self._restore(checkpoint, (), start.time))
        else:
            log.info("the model %s has no checkpoint, and starts from nothing", settings.name)
            self._begin(Learner(settings), feeds.plan_start(Span(start.time)))

    def run(self, stop: threading.Event) -> None:
        checkpointing, publishing = self._snapshots.checkpointing, self._snapshots.publishing
        status_timer, request_timer = Timer(SECOND // 2), Timer(SECOND)
        checkpoint_timer = Timer(self._settings.checkpoints.interval)
        publish_timer = Timer(self._settings.weights.interval, due_at_once=True)
        polled = False
        try:
            while not stop.is_set():
                self._session.learn(self._feed.next())
                if status_timer.due():
                    self._show()
                if publishing.idle() and self._may_publish() and publish_timer.due():
                    self._publish()
                if checkpointing.idle():
                    if self._inbox:
                        self._obey()
                    elif polled and checkpoint_timer.due():
                        polled = False  # slow checkpoints must not crowd requests out
                        self._checkpoint()
                    elif not polled or request_timer.due():
                        polled = True
                        checkpointing.start(self._snapshots.requests, self._receive)
            self._stop()
        finally:
            self._session.close()

    def _restore(
        self, checkpoint: Checkpoint, skips: Sequence[Span], start: int = ALL_TIME.start
    ) -> tuple[Learner, Plan]:
        manifest, state = checkpoint
        learner = restoring.restore_learner(self._settings, checkpoint, skips)
        if start == ALL_TIME.start:
            plan = self._feeds.plan_from(
                manifest.info, unnest("join", state), self._start.accept_gap
            )
        else:
            plan = self._feeds.plan_start(Span(start))
        self._changes = restoring.changes_since(manifest.info, self._settings)
        log.info(
            "restored checkpoint %d of %s: %s examples, digest %s",
            *(manifest.generation, manifest.info.settings["name"]),
            *(f"{manifest.info.examples:,}", manifest.model_digest),
        )
        return learner, plan

    def _begin(self, learner: Learner, plan: Plan) -> None:
        self._feed = self._feeds.following(plan)
        self._session = Session(self._settings, self._feed, learner, [self._observe])
        self._origin = self._session.describe(
            replace(self._board.status, origin=None, weights=None)
        )
        self._show()

    def _observe(self, lesson: Lesson) -> None:
        labels, weights = lesson.learnt.labels, lesson.learnt.weights
        self._publisher.observe(lesson.features, labels, weights, lesson.predictions)

    def _show(self) -> None:
        status = self._feed.describe(self._session.describe(self._board.status))
        if status.join:
            self._publisher.observe_clicks(status.join.clicks_due, status.join.clicks_covered)
        weights, checkpoint = self._publisher.stats(), self._snapshots.newest
        self._board.show(
            replace(status, weights=weights, checkpoint=checkpoint, origin=self._origin)
        )

    def _may_publish(self) -> bool:
        return (
            self._feed.caught_up and not self._publisher.frozen and self._session.clock is not None
        )

    def _publish(self, past_the_gate: bool = False) -> None:
        self._show()  # the gate gets the newest click counts
        model = self._session.settled().model
        publish = self._publisher.force if past_the_gate else self._publisher.offer
        version = model.weights(), self._session.clock, model.stats().examples, wall_time()
        self._snapshots.publishing.start(partial(publish, *version))

    def _checkpoint(self) -> None:
        state, info = self._session.snapshot()
        info = structs.replace(
            info,
            changes=self._changes,
            frozen=self._publisher.frozen,
            requests_done=self._requests_done,
            refusals=dict(list(self._refusals.items())[-_REMEMBERED_REFUSALS:]),
        )
        feed, offsets = self._feed, self._feed.group_offsets()

        def save() -> list[Ints]:
            feed.rejects.flush()  # they will not be read again
            self._snapshots.save(state, info)
            state.clear()
            return offsets

        self._snapshots.checkpointing.start(save, feed.commit)

    def _receive(self, found: tuple[dict[int, Request | None], int]) -> None:
        self._inbox, self._requests_read = found
        if not self._inbox:
            self._requests_done = self._requests_read

    def _obey(self) -> None:
        """The checkpoint that follows records the requests as done, so each is applied once."""
        for offset, request in self._inbox.items():
            self._snapshots.publishing.wait()
            try:
                self._apply(request)
            except (FencedError, UnreachableError):
                raise
            except StreamFtrlError as error:
                log.error("a request was refused: %s", error)
                self._refusals[offset] = str(error)
        self._snapshots.publishing.wait()
        self._inbox, self._requests_done = {}, self._requests_read
        self._checkpoint()

    def _apply(self, request: Request | None) -> None:
        if request is None:
            raise StreamFtrlError("the running release does not understand it.")
        log.info("applying the request to %s", request.action)
        match request.action:
            case "freeze":
                self._publisher.freeze()
            case "resume":
                self._publisher.resume()
            case "pin":
                self._publisher.pin(request.target, wall_time())
            case "rollback":
                found, skips = self._snapshots.look_again(), self._session.settled().skips
                checkpoint = found.load(found.find(request.target))
                restored = self._restore(checkpoint, [*skips, *request.skips])
                self._session.close()
                self._begin(*restored)
                self._publish(past_the_gate=True)

    def _stop(self) -> None:
        self._await_writes()
        if self._may_publish():
            self._publish()
        self._board.enter(Phase.STOPPING)
        self._checkpoint()
        self._await_writes()
        self._show()

    def _await_writes(self) -> None:
        seen_at = time.monotonic()
        while not (self._snapshots.checkpointing.idle() and self._snapshots.publishing.idle()):
            time.sleep(0.01)
            if self._feed.connected:
                seen_at = time.monotonic()
            elif time.monotonic() - seen_at > _STOP_PATIENCE_SECONDS:
                raise UnreachableError(
                    "stopped without a last checkpoint, since Kafka does not answer. "
                    "Nothing is lost: the next start learns on from the one before."
                )
