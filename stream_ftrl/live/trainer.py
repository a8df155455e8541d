"""The live loop of `run` and `train`: learn, checkpoint, publish, and obey the operator."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from msgspec import structs

from stream_ftrl.batches import ALL_TIME, Ints, Span, unnest
from stream_ftrl.clock import Clock, Timer
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time
from stream_ftrl.errors import FencedError, StreamFtrlError
from stream_ftrl.feed.diagnosis import Diagnosis
from stream_ftrl.feed.follower import Follower
from stream_ftrl.feed.topics import TopicFeed, TopicFeeds
from stream_ftrl.fresh.layer import FreshLayer
from stream_ftrl.kafka.failures import UnreachableError
from stream_ftrl.kafka.watch import Watch
from stream_ftrl.live.outputs import Outputs
from stream_ftrl.model.model import check_compatible
from stream_ftrl.monitoring.service import StatusHolder
from stream_ftrl.monitoring.status import Phase, Status
from stream_ftrl.store.checkpoints import Checkpoint
from stream_ftrl.store.manifests import Change, Request, latest
from stream_ftrl.training import restoring
from stream_ftrl.training.learner import Learner, LearntBatch
from stream_ftrl.training.pipeline import Pipeline
from stream_ftrl.training.restoring import Start
from stream_ftrl.training.skips import check_unlearnt, without

log = logging.getLogger(__name__)

_STOP_PATIENCE_SECONDS = 20  # for a broker that is away when the last checkpoint is due
_REMEMBERED_REFUSALS = 10


class Surroundings(NamedTuple):
    """All that the trainer touches. Tests hand in memory and a clock of their own."""

    feeds: TopicFeeds
    watch: Watch
    outputs: Outputs
    holder: StatusHolder
    clock: Clock
    early_feeds: TopicFeeds | None
    """For the fresh layer."""


class Trainer:
    def __init__(
        self,
        settings: Settings,
        start: Start,
        surroundings: Surroundings,
        loaded: Checkpoint | None = None,
    ) -> None:
        """`loaded` is the checkpoint that it will most likely start from."""
        self._feeds, self._watch, self._outputs, self._holder, self._clock = surroundings[:5]
        self._early_feeds = surroundings.early_feeds
        self._settings, self._start, self._publisher = settings, start, self._outputs.publisher
        self._status_timer = Timer(SECOND // 2, self._clock)
        self._coverage_timer = Timer(SECOND // 2, self._clock)
        self._request_timer = Timer(SECOND, self._clock)
        self._checkpoint_timer = Timer(settings.checkpoints.interval, self._clock)
        self._publish_timer = Timer(settings.weights.interval, self._clock, due_at_once=True)
        self._polled = False
        self._reached: int | None = None
        """What the feed was opened after. Its own clock starts earlier, or not at all."""
        self._learnt_until: int | None = None
        """How far the model had got when it was restored."""
        self._changes: list[Change] = []
        self._inbox: dict[int, Request | None] = {}
        self._refusals: dict[int, str] = {}
        newest = self._outputs.found.newest
        self._requests_done = self._requests_read = newest.info.requests_done if newest else 0
        if newest and newest.info.frozen:
            log.warning("publishing is frozen until `snapshots resume`")
            self._publisher.freeze()

        if newest:
            self._publisher.accepted_at = newest.info.accepted_at
            self._publisher.new_at = newest.info.new_at

        self._promoted = start.promote or (newest.info.promoted if newest else None)
        if source := start.promotes(newest):
            promoted = loaded or restoring.load_named(settings, source)
            log.info("%s is promoted, and takes this model's place", source)
            self._publisher.accepted_at = self._publisher.version
            self._begin(
                self._restore(promoted, promoted.manifest.info.skips), self._feed_from(promoted)
            )
        elif checkpoint := self._outputs.found.load_newest(loaded):
            if start.promote:
                log.warning(
                    "%s has been promoted before, so --promote does not apply. "
                    "To promote it again, name it as NAME@GENERATION.",
                    start.promote,
                )
            if start.time != ALL_TIME.start or start.fork_from:
                log.info("the model has a checkpoint, so --from and --fork-from do not apply")
            feed = self._feed_from(checkpoint)
            self._begin(self._restore(checkpoint, newest.info.skips if newest else ()), feed)
        elif start.fork_from:
            checkpoint = loaded or restoring.load_fork(settings, start.fork_from)
            at_time = start.time != ALL_TIME.start
            feed = self._feed_at(start.time) if at_time else self._feed_from(checkpoint)
            learner = self._restore(checkpoint, checkpoint.manifest.info.skips)
            if at_time and self._learnt_until and start.time <= self._learnt_until:
                log.warning(
                    "%s has learnt up to %s, so what lies between --from and then is learnt twice. "
                    "Leave --from out to go on from there.",
                    *(start.fork_from, format_time(self._learnt_until)),
                )
            learner.forget_quality(settings.metrics.window)
            self._publisher.new_at = self._publisher.version
            self._begin(learner, feed)
        else:
            log.info("the model %s has no checkpoint, and starts from nothing", settings.name)
            self._publisher.new_at = self._publisher.version
            self._begin(Learner(settings), self._feed_at(start.time))

    def step(self) -> None:
        self._pipeline.step()
        self._follower.update()
        if self._fresh:
            self._fresh.step(self._pipeline.settled)
        if self._coverage_timer.due():
            self._count_clicks()
        self._recovering(self._write)
        if self._status_timer.due():
            self._show()

    def stop(self) -> None:
        while not self._recovering(self._write_last):
            pass
        self._show()

    def close(self, keep_learner: bool = True) -> None:
        self._follower.watch.close()
        self._pipeline.close(keep_learner)
        if self._fresh:
            self._fresh.close()

    def _recovering(self, write: Callable[[], None]) -> bool:
        """False if an output topic was deleted meanwhile, and has been written again."""
        try:
            write()
        except (FencedError, UnreachableError):
            raise
        except StreamFtrlError:
            if not (replaced := self._outputs.recover()):
                raise
            if self._settings.topic("checkpoints") in replaced:
                self._inbox, self._refusals, self._requests_done = {}, {}, 0
                self._checkpoint()
            return False
        return True

    def _write(self) -> None:
        if self._outputs.publishing.idle() and self._may_publish() and self._publish_timer.due():
            self._publish()
        if self._outputs.checkpointing.idle():
            if self._inbox:
                self._obey()
            elif self._outputs.has_room:
                self._checkpoint()
            elif self._polled and self._checkpoint_timer.due():
                self._polled = False  # slow checkpoints must not crowd requests out
                self._outputs.make_room(self._pipeline.settled().model.stats().bytes)
            elif not self._polled or self._request_timer.due():
                self._polled = True
                self._outputs.checkpointing.start(self._outputs.requests, self._receive)

    def _write_last(self) -> None:
        self._await_writes()
        if self._may_publish():
            self._publish(last=True)
        self._holder.enter(Phase.STOPPING)
        self._checkpoint()
        self._await_writes()

    def _feed_from(self, checkpoint: Checkpoint) -> TopicFeed:
        info, state = checkpoint.manifest.info, unnest("join", checkpoint.state)
        feed, self._reached = self._feeds.resume(info, state, self._start.accept_gap), info.clock
        return feed

    def _feed_at(self, time: int) -> TopicFeed:
        self._reached = None if time == ALL_TIME.start else time - 1
        return self._feeds.start(Span(time))

    def _restore(self, checkpoint: Checkpoint, skips: Sequence[Span]) -> Learner:
        manifest = checkpoint.manifest
        learner = restoring.restore_learner(self._settings, checkpoint, skips)
        self._changes = restoring.changes_since(manifest.info, self._settings)
        self._learnt_until = manifest.info.learnt_until
        log.info(
            "restored checkpoint %d of %s: %s examples, digest %s",
            *(manifest.generation, manifest.info.settings["name"]),
            *(f"{manifest.info.examples:,}", manifest.model_digest),
        )
        return learner

    def _begin(self, learner: Learner, feed: TopicFeed) -> None:
        settings, watch, clock = self._settings, self._watch, self._clock
        self._follower = Follower(
            feed, watch(feed.topics, settings.join.idle_timeout), settings.join, clock
        )
        self._fresh = self._early_feeds and FreshLayer(
            settings, self._early_feeds, watch, self._follower, clock
        )
        self._pipeline = Pipeline(feed, learner, [self._observe], self._clock)
        self._diagnosis = Diagnosis(feed.stats())
        self._count_clicks()
        self._origin = self._pipeline.describe(
            replace(self._holder.status, origin=None, weights=None)
        )
        self._show()

    def _observe(self, batch: LearntBatch) -> None:
        labels, weights = batch.learnt.labels, batch.learnt.weights
        self._publisher.observe(
            batch.learnt.values, batch.features, labels, weights, batch.predictions
        )
        if self._fresh:
            self._fresh.observe(batch)

    def _count_clicks(self) -> None:
        stats = self._pipeline.feed.stats()
        self._publisher.observe_clicks(stats.clicks_due, stats.clicks_covered)
        self._diagnosis.review(stats)

    def _show(self) -> None:
        status = self._follower.describe(self._pipeline.describe(self._holder.status))
        for field, value in _shifted(status) - _shifted(self._holder.status):
            log.warning(
                "the click rate of %s = %r has jumped (response: %s). If that is real, accept it "
                "with `snapshots resume`. If not, stop the cause and roll back.",
                *(field, value, self._settings.weights.gate.slices),
            )
        clock, skips = self._pipeline.feed.clock or 0, self._pipeline.settled().skips
        if status.phase is Phase.LEARNING and any(start <= clock < stop for start, stop in skips):
            status = replace(status, phase=Phase.SKIPPING)
        weights, checkpoint = self._publisher.stats(), self._outputs.newest
        status = replace(status, fresh=self._fresh.stats() if self._fresh else None)
        self._holder.show(
            replace(status, weights=weights, checkpoint=checkpoint, origin=self._origin)
        )

    def _may_publish(self) -> bool:
        return (
            self._follower.caught_up
            and not self._publisher.frozen
            and self._pipeline.feed.clock is not None
        )

    def _publish(self, last: bool = False) -> None:
        """The `last` version has no corrections, since nobody would be there to fade them."""
        self._count_clicks()
        model = self._pipeline.settled().model
        version = (
            model.weights(),
            latest(self._pipeline.feed.clock, self._reached),
            model.stats().examples,
            self._clock.now(),
            self._fresh.correction(model) if self._fresh and not last else None,
        )
        self._outputs.publishing.start(partial(self._publisher.offer, *version))

    def _checkpoint(self) -> None:
        state, info = self._pipeline.snapshot(self._settings, self._outputs.take_room())
        clock = latest(info.clock, self._reached)
        info = structs.replace(
            info,
            clock=clock,
            rewound_from=None if latest(clock, self._learnt_until) == clock else self._learnt_until,
            changes=self._changes,
            frozen=self._publisher.frozen,
            accepted_at=self._publisher.accepted_at,
            new_at=self._publisher.new_at,
            promoted=self._promoted,
            requests_done=self._requests_done,
            refusals=dict(list(self._refusals.items())[-_REMEMBERED_REFUSALS:]),
        )
        follower, offsets = self._follower, self._follower.feed.group_offsets()

        def save() -> list[Ints]:
            follower.feed.dead_letters.flush()  # they will not be read again
            self._outputs.save(state, info)
            state.clear()
            return offsets

        self._outputs.checkpointing.start(save, follower.commit)

    def _receive(self, found: tuple[dict[int, Request | None], int]) -> None:
        self._inbox, self._requests_read = found
        if not self._inbox:
            self._requests_done = self._requests_read

    def _obey(self) -> None:
        """The checkpoint that follows records the requests as done, so each is applied once."""
        for offset, request in self._inbox.items():
            self._outputs.publishing.wait()
            try:
                self._apply(request)
            except (FencedError, UnreachableError):
                raise
            except StreamFtrlError as error:
                log.error("a request was refused: %s", error)
                self._refusals[offset] = str(error)
        self._outputs.publishing.wait()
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
                self._publisher.pin(request.target, self._clock.now())
            case "unskip":
                learner = self._pipeline.settled()
                learner.skips = without(learner.skips, request.skips)
            case "rollback":
                self._roll_back(request.target, [*self._pipeline.settled().skips, *request.skips])

    def _roll_back(self, generation: int, skips: list[Span]) -> None:
        found = self._outputs.look_again()
        manifest = found.find(generation)
        check_unlearnt(skips, manifest)
        info, saved = manifest.info, restoring.saved_settings(manifest.info)
        check_compatible(self._settings.model, saved.model)
        checkpoint = found.load(manifest)
        feed = self._feed_from(checkpoint)
        self.close(keep_learner=False)  # three models at once might not fit in memory
        weights = restoring.restore_learner(saved, checkpoint, ()).model.weights()
        self._begin(self._restore(checkpoint, skips), feed)
        del checkpoint
        self._publisher.force(weights, info.clock, info.examples, self._clock.now(), saved)

    def _await_writes(self) -> None:
        seen_at = self._clock.monotonic()
        while not (self._outputs.checkpointing.idle() and self._outputs.publishing.idle()):
            time.sleep(0.01)
            if self._follower.watch.connected:
                seen_at = self._clock.monotonic()
            elif self._clock.monotonic() - seen_at > _STOP_PATIENCE_SECONDS:
                raise UnreachableError(
                    "stopped without a last checkpoint, since Kafka does not answer. "
                    "Nothing is lost: the next start learns on from the one before."
                )


def _shifted(status: Status) -> set[tuple[str, str]]:
    fields = status.slices.items()
    return {(field, value) for field, each in fields for value in each if each[value].shifted}
