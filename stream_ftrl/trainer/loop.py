"""The live loop of `run` and `train`: learn, checkpoint, publish, and obey the operator."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from msgspec import structs

from stream_ftrl.batches import Hashes, Ints, Span
from stream_ftrl.clock import Timer
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import FencedError, StreamFtrlError, UnreachableError
from stream_ftrl.metrics.status import Phase, Status
from stream_ftrl.model.model import ChangeCursor
from stream_ftrl.snapshots.checkpoints import Checkpoint
from stream_ftrl.snapshots.manifests import Forgotten, Request
from stream_ftrl.trainer.forgetting import traces
from stream_ftrl.trainer.requests import Requests, check_unlearnt
from stream_ftrl.trainer.restoring import restore_learner, saved_settings
from stream_ftrl.trainer.stages import Dependencies, Stages
from stream_ftrl.trainer.start import Origin, Plan, Start

log = logging.getLogger(__name__)

_STOP_TIMEOUT_SECONDS = 20  # for a broker that is away when the last checkpoint is due


class Trainer:
    def __init__(
        self,
        settings: Settings,
        start: Start,
        dependencies: Dependencies,
        loaded: Checkpoint | None = None,
    ) -> None:
        """`loaded` is the checkpoint that it will most likely start from."""
        outputs, clock, newest = (
            dependencies.outputs,
            dependencies.clock,
            dependencies.outputs.found.newest,
        )
        self._settings, self._dependencies, self._outputs = settings, dependencies, outputs
        self._start = start._replace(
            promote=start.promote or (newest.info.promoted if newest else None)
        )
        self._status_timer, self._request_timer = Timer(SECOND // 2, clock), Timer(SECOND, clock)
        self._checkpoint_timer = Timer(settings.checkpoints.interval, clock)
        self._publish_timer = Timer(settings.weights.interval, clock, due_at_once=True)
        self._requests, self._polled = Requests(newest.info.requests_done if newest else 0), False
        self._offered: ChangeCursor | None = None
        self._copying_model = self._reading_all = False
        """A checkpoint and a reading of all the weights take much memory, so they take turns."""
        self._checkpoint_due = self._checkpoints_turn = False
        plan = Plan.of(settings, start, outputs.found, loaded)
        plan.announce()
        outputs.publisher.withdraw_fresh_layer(clock.now())
        if plan.origin is Origin.PROMOTED:
            outputs.publisher.gate.accept()
        elif plan.origin is not Origin.RESUMED:
            outputs.publisher.gate.expect_new_model()
        self._stages = Stages(settings, plan, plan.feed(dependencies.feeds), dependencies)
        self._show()

    def step(self) -> None:
        self._stages.step()
        self._recovering(self._write)
        if self._status_timer.due():
            self._stages.count_clicks()
            self._show()

    def stop(self) -> None:
        while not self._recovering(self._write_last):
            pass
        self._show()

    def close(self) -> None:
        self._stages.close()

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
                self._requests = Requests()
                self._checkpoint()
            return False
        return True

    def _write(self) -> None:
        outputs = self._outputs
        if outputs.publishing.idle():
            self._checkpoints_turn |= self._reading_all
            self._reading_all = False
            taken = self._copying_model or (self._checkpoint_due and self._checkpoints_turn)
            has_memory = not taken or self._changes_known_since()
            if has_memory and self._may_publish() and self._publish_timer.due():
                self._publish()
        if outputs.checkpointing.idle():
            self._copying_model = outputs.has_room
            self._checkpoint_due = self._checkpoint_due or self._checkpoint_timer.due()
            if self._requests.waiting:
                outputs.publishing.wait()
                self._requests.apply(self._obey)
                self._checkpoint()
            elif outputs.has_room:
                self._checkpoint()
            elif self._polled and not self._reading_all and self._checkpoint_due:
                self._copying_model = True
                self._checkpoint_due = self._checkpoints_turn = False
                self._polled = False  # slow checkpoints must not crowd requests out
                outputs.make_room(self._stages.pipeline.settled().model.stats().bytes)
            elif not self._polled or self._request_timer.due():
                self._polled = True
                outputs.checkpointing.start(outputs.requests, self._requests.receive)

    def _write_last(self) -> None:
        self._await_writes()
        if self._may_publish():
            self._publish(last=True)
        self._dependencies.holder.enter(Phase.STOPPING)
        self._checkpoint()
        self._await_writes()

    def _show(self) -> None:
        holder, outputs = self._dependencies.holder, self._outputs
        status = self._stages.describe(replace(holder.status, weights=outputs.publisher.stats()))
        for field, value in _shifted(status) - _shifted(holder.status):
            log.warning(
                "the click rate of %s = %r has jumped (response: %s). If that is real, accept it "
                "with `snapshots resume`. If not, stop the cause and roll back.",
                *(field, value, self._settings.weights.gate.slices),
            )
        holder.show(replace(status, checkpoint=outputs.newest))

    def _may_publish(self) -> bool:
        follower, frozen = self._stages.follower, self._outputs.publisher.gate.state.frozen
        return follower.caught_up and not frozen and follower.feed.watermark is not None

    def _changes_known_since(self) -> ChangeCursor | None:
        mark, model = self._offered, self._stages.pipeline.model
        known = mark and self._outputs.publisher.takes_changes and model.knows_changes_since(mark)
        return mark if known else None

    def _publish(self, last: bool = False) -> None:
        """The `last` version has no corrections, since nobody would be there to fade them."""
        stages = self._stages
        learner = stages.pipeline.settled()
        layer = None if last else stages.fresh
        weights = learner.weights(layer.corrections if layer else None, self._changes_known_since())
        model = learner.model
        self._offered, self._reading_all = model.mark(), not weights.only_changes
        stages.count_clicks()
        correction = layer.correction(model) if layer else None
        version = weights, stages.watermark, model.stats().examples, self._dependencies.clock.now()
        self._outputs.publishing.start(partial(self._outputs.publisher.offer, *version, correction))

    def _checkpoint(self) -> None:
        outputs, follower = self._outputs, self._stages.follower
        state, info = self._stages.snapshot(outputs.take_room())
        self._copying_model = True
        gate = outputs.publisher.gate.state._asdict()
        info = self._requests.recorded_in(
            structs.replace(info, promoted=self._start.promote, **gate)
        )
        offsets = follower.feed.group_offsets()

        def save() -> list[Ints]:
            follower.feed.dead_letters.flush()  # they will not be read again
            outputs.save(state, info)
            state.clear()
            return offsets

        outputs.checkpointing.start(save, follower.commit)

    def _obey(self, request: Request) -> None:
        publisher, settled = self._outputs.publisher, self._stages.pipeline.settled
        match request.action:
            case "freeze":
                publisher.freeze()
            case "resume":
                publisher.gate.resume()
            case "pin":
                forgotten = self._traces(settled().forgotten)
                publisher.pin(request.target, self._dependencies.clock.now(), forgotten)
            case "forget":
                self._stages.forget(request.features)
                publisher.forget(self._traces(request.features), self._dependencies.clock.now())
            case "unskip":
                settled().unskip(request.skips)
            case "rollback":
                self._roll_back(request.target, [*settled().skips, *request.skips])

    def _traces(self, forgotten: Forgotten) -> Callable[[Hashes], Hashes]:
        learner = self._stages.pipeline.settled()
        return partial(traces, forgotten, learner.spec.fields, learner.model)

    def _roll_back(self, generation: int, skips: list[Span]) -> None:
        found, dependencies = self._outputs.look_again(), self._dependencies
        manifest = found.find(generation)
        check_unlearnt(skips, manifest)
        info, saved = manifest.info, saved_settings(manifest.info)
        checkpoint = found.load(manifest).forgetting(self._stages.pipeline.settled().forgotten)
        plan = Plan(Origin.RESUMED, checkpoint, skips, self._start)
        feed = plan.feed(dependencies.feeds)
        self._stages.close(keep_learner=False)  # three models at once might not fit in memory
        weights = restore_learner(saved, checkpoint, ()).weights()
        self._stages = Stages(self._settings, plan, feed, dependencies)
        self._offered = None
        del plan, checkpoint
        self._outputs.publisher.force(
            weights, info.clock, info.examples, dependencies.clock.now(), saved
        )
        self._show()

    def _await_writes(self) -> None:
        clock = self._dependencies.clock
        seen_at = clock.monotonic()
        while not (self._outputs.checkpointing.idle() and self._outputs.publishing.idle()):
            time.sleep(0.01)
            if self._stages.follower.watch.connected:
                seen_at = clock.monotonic()
            elif clock.monotonic() - seen_at > _STOP_TIMEOUT_SECONDS:
                raise UnreachableError(
                    "stopped without a last checkpoint, since Kafka does not answer. "
                    "Nothing is lost: the next start learns on from the one before."
                )


def _shifted(status: Status) -> set[tuple[str, str]]:
    names = status.weights.shifted.values() if status.weights else ()
    return {(field, value) for field, value in names if field}
