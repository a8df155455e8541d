"""The live loop of `run` and `train`: learn, publish, checkpoint, and obey the operator.

Each step reads one batch, and then starts the writes that are due. Versions of the weights go out
on one thread, and checkpoints on another, so learning only stops while the model is copied.

A checkpoint and a *full export*, of all the weights, each take much memory, so they take turns.
The checkpoints' thread goes round these states:

    WAITING ─interval─> DUE ─no full export runs─> ALLOCATING ─> WRITING ─> WAITING

A full export starts only in WAITING, and an export of the changed weights at any time. In WAITING
and DUE, the thread looks for operators' requests. A request is answered by a checkpoint at once.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from functools import partial

from msgspec import structs

from stream_ftrl.batches import Hashes, Ints, Span, State, nest, unnest
from stream_ftrl.clock import Timer
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import FencedError, StreamFtrlError, UnreachableError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.metrics.experiment import Experiment
from stream_ftrl.metrics.status import Phase, Status
from stream_ftrl.model.model import ChangeCursor
from stream_ftrl.snapshots.checkpoints import Checkpoint
from stream_ftrl.snapshots.manifests import Forgotten, Request
from stream_ftrl.trainer.forgetting import traces
from stream_ftrl.trainer.gating import GateState
from stream_ftrl.trainer.requests import Requests, check_unlearnt, without
from stream_ftrl.trainer.restoring import restore_learner, saved_settings
from stream_ftrl.trainer.session import Dependencies, Session
from stream_ftrl.trainer.start import Origin, Plan, Start

log = logging.getLogger(__name__)

_STOP_TIMEOUT_SECONDS = 20  # for a broker that is away when the last checkpoint is due


class _Checkpointing(Enum):
    WAITING = auto()
    DUE = auto()
    ALLOCATING = auto()
    """Memory for the copy is being made ready."""
    WRITING = auto()


class _Export(Enum):
    """What was last taken out of the model for the weights' thread."""

    CHANGES = auto()
    ALL = auto()


class Trainer:
    """A model's one writer. Call `step` until it is time to `stop`."""

    def __init__(
        self,
        settings: Settings,
        start: Start,
        dependencies: Dependencies,
        loaded: Checkpoint | None = None,
    ) -> None:
        """Restore or start a model, and open its feed. It most likely starts from `loaded`."""
        self._settings = settings
        self._dependencies = dependencies
        self._clock = dependencies.clock
        self._outputs = dependencies.outputs
        self._publisher = self._outputs.publisher
        self._status_timer = Timer(SECOND // 2, self._clock)
        self._request_timer = Timer(SECOND, self._clock)
        self._checkpoint_timer = Timer(settings.checkpoints.interval, self._clock)
        self._publish_timer = Timer(settings.weights.interval, self._clock, due_at_once=True)
        self._checkpointing = _Checkpointing.WAITING
        self._export = _Export.CHANGES
        self._exported_to: ChangeCursor | None = None

        newest = self._outputs.found.newest
        self._requests = Requests(newest.info.requests_done if newest else 0)
        self._abandoned = newest.info.abandoned if newest else []
        promoted = newest.info.promoted if newest else None
        self._start = start._replace(promote=start.promote or promoted)
        plan = Plan.of(settings, start, self._outputs.found, loaded)
        plan.announce()
        self._publisher.withdraw_fresh_layer(self._clock.now())
        self._publisher.gate.restart(_gate_memory(plan, settings))
        if plan.origin is Origin.PROMOTED:
            self._publisher.gate.accept(None)
        elif plan.origin is not Origin.RESUMED:
            self._publisher.gate.expect_new_model()
        experiment = plan.experiment(settings, self._outputs.found, self._clock.now())
        feed = plan.feed(dependencies.feeds)
        self.session = Session(settings, plan, feed, dependencies, experiment)
        self._started_at = self._clock.now()
        self._show_status()
        self._look_for_requests()  # before a checkpoint can retire the target of a rollback

    def step(self) -> None:
        """Read and learn one batch, and start the writes that are due."""
        self._learn()
        self._recovering(self._write)
        if self._status_timer.due():
            self.session.review_join()
            self._show_status()

    def stop(self) -> None:
        """Publish a last version, write a last checkpoint, and wait for both."""
        while not self._recovering(self._write_last):
            pass
        self._show_status()

    def close(self) -> None:
        self.session.close()

    def _learn(self) -> None:
        session = self.session
        examples = session.feed.next()
        session.pipeline.add(examples)
        session.follower.update()
        if session.fresh:
            session.fresh.step(session.pipeline)

    def _write(self) -> None:
        """Give each of the two writing threads its next job, if it has none."""
        if self._outputs.publishing.idle() and self._may_publish():
            may_export_all = self._checkpointing is _Checkpointing.WAITING
            may_export = may_export_all or self._changes_cursor() is not None
            if may_export and self._publish_timer.due():
                self._publish()
        if self._outputs.checkpointing.idle():
            self._advance_checkpointing()

    def _advance_checkpointing(self) -> None:
        """Take the idle checkpoints' thread to its next state."""
        if self._checkpointing is _Checkpointing.WAITING and self._checkpoint_timer.due():
            self._checkpointing = _Checkpointing.DUE

        if self._requests.waiting:
            self._outputs.publishing.wait()
            self._requests.apply(self._obey)
            self._checkpoint()
        elif self._checkpointing is _Checkpointing.DUE and not self._is_exporting_all():
            self._checkpointing = _Checkpointing.ALLOCATING
            self._outputs.allocate(self.session.pipeline.settled().model.stats().bytes)
        elif self._checkpointing is _Checkpointing.ALLOCATING:
            self._checkpoint()
        elif self._checkpointing is _Checkpointing.WRITING:
            self._checkpointing = _Checkpointing.WAITING
            self._look_for_requests()  # slow checkpoints must not crowd them out
        elif self._request_timer.due():
            self._look_for_requests()

    def _is_exporting_all(self) -> bool:
        return self._export is _Export.ALL and self._outputs.publishing.backlog > 0

    def _look_for_requests(self) -> None:
        self._outputs.checkpointing.submit(self._outputs.requests, then=self._requests.receive)

    def _may_publish(self) -> bool:
        """Whether the model has caught up with the log, and publishing is not frozen."""
        has_learnt = self.session.feed.watermark is not None
        is_frozen = self._publisher.gate.state.frozen
        return self.session.follower.caught_up and has_learnt and not is_frozen

    def _changes_cursor(self) -> ChangeCursor | None:
        """Return where the last export ended, if the next can have only the changes since."""
        cursor = self._exported_to
        if not (cursor and self._publisher.takes_changes):
            return None
        return cursor if self.session.pipeline.learner.model.knows_changes_since(cursor) else None

    def _publish(self, last: bool = False) -> None:
        """Export the weights, and offer them on the weights' thread.

        The `last` version has no corrections, since nobody would be there to let them decay.
        """
        learner = self.session.pipeline.settled()
        layer = None if last else self.session.fresh
        weights = learner.weights(layer.corrections if layer else None, self._changes_cursor())
        self._exported_to = learner.model.change_cursor()
        self._export = _Export.CHANGES if weights.only_changes else _Export.ALL
        evidence = self.session.feed.evidence().without(learner.featurizer.skips)
        self._publisher.gate.observe_join(evidence)
        offer = partial(
            self._publisher.offer,
            weights,
            watermark=self.session.watermark,
            examples=learner.model.stats().examples,
            now=self._clock.now(),
            fresh=layer.correction(learner.model) if layer else None,
        )
        self._outputs.publishing.submit(offer)

    def _checkpoint(self) -> None:
        """Copy the state, and write it on the checkpoints' thread."""
        feed = self.session.feed
        state, info = self.session.snapshot(self._outputs.take_buffer())
        state |= nest("gate", self._publisher.gate.memory())
        gate = self._publisher.gate.state._asdict()
        info = structs.replace(
            info, promoted=self._start.promote, abandoned=self._abandoned, **gate
        )
        info = self._requests.recorded_in(info)
        offsets = feed.group_offsets()

        def save() -> list[Ints]:
            feed.dead_letters.flush()  # they will not be read again
            self._outputs.save(state, info)
            state.clear()
            return offsets

        self._checkpointing = _Checkpointing.WRITING
        self._outputs.checkpointing.submit(save, then=self.session.follower.commit)

    def _write_last(self) -> None:
        self._await_writes()
        if self._may_publish():
            self._publish(last=True)
        self._dependencies.holder.enter(Phase.STOPPING)
        self._checkpoint()
        self._await_writes()

    def _await_writes(self) -> None:
        """Wait for both writing threads, unless Kafka stays away."""
        seen_at = self._clock.monotonic()
        while not (self._outputs.checkpointing.idle() and self._outputs.publishing.idle()):
            time.sleep(0.01)
            if self.session.follower.watch.connected:
                seen_at = self._clock.monotonic()
            elif self._clock.monotonic() - seen_at > _STOP_TIMEOUT_SECONDS:
                raise UnreachableError(
                    "stopped without a last checkpoint, since Kafka does not answer. "
                    "Nothing is lost: the next start learns on from the one before."
                )

    def _recovering(self, write: Callable[[], None]) -> bool:
        """Call `write`. Return False if an output topic was deleted, and has been made again."""
        try:
            write()
        except (FencedError, UnreachableError):
            raise
        except StreamFtrlError:
            replaced = self._outputs.recover()
            if not replaced:
                raise
            if self._settings.topic("checkpoints") in replaced:
                self._requests = Requests()
                self._checkpoint()
            return False
        return True

    def _show_status(self) -> None:
        """Update what metrics, health checks and logs show, and warn of slices that have jumped."""
        holder = self._dependencies.holder
        status = self.session.describe(replace(holder.status, weights=self._publisher.stats()))
        for field, value in _shifted(status) - _shifted(holder.status):
            log.warning(
                "the click rate of %s = %r has jumped (response: %s). Labels cannot tell a sale "
                "from bots, so it is served after weights.gate.max_hold. If it is real, `snapshots "
                "accept` serves it now. If not, freeze, stop the cause and roll back.",
                field,
                value,
                self._settings.weights.gate.slices,
            )
        holder.show(replace(status, checkpoint=self._outputs.newest, started_at=self._started_at))

    def _obey(self, request: Request) -> None:
        """Carry out an operator's request. The weights' thread is idle meanwhile."""
        match request.action:
            case "freeze":
                self._publisher.freeze()
            case "resume":
                self._publisher.resume()
            case "accept":
                self.session.pipeline.settled()
                self._publisher.gate.accept(self.session.watermark)
            case "pin":
                forgotten = self.session.pipeline.settled().forgotten
                self._publisher.pin(request.target, self._clock.now(), self._traces(forgotten))
            case "forget":
                self.session.forget(request.features)
                self._publisher.forget(self._traces(request.features), self._clock.now())
            case "unskip":
                featurizer = self.session.pipeline.settled().featurizer
                featurizer.skips = without(featurizer.skips, request.skips)
            case "rollback":
                skips = self.session.pipeline.settled().featurizer.skips
                self._roll_back(request.target, [*skips, *request.skips])

    def _traces(self, forgotten: Forgotten) -> Callable[[Hashes], Hashes]:
        """Return a function that picks forgotten keys, and their crosses, from a version's."""
        learner = self.session.pipeline.settled()
        served = self._publisher.served
        # A pinned version may have a cross that the model no longer has.
        fields = (served.version.header.spec.fields if served else {}) | learner.spec.fields
        return partial(traces, forgotten, fields, learner.model)

    def _roll_back(self, generation: int, skips: list[Span]) -> None:
        """Begin a new session at an earlier checkpoint, and serve that checkpoint's weights."""
        found = self._outputs.look_again()
        manifest = found.find(generation)
        check_unlearnt(skips, manifest)
        info = manifest.info
        saved = saved_settings(info)
        checkpoint = found.load(manifest).forgetting(self.session.pipeline.settled().forgotten)
        plan = Plan(Origin.RESUMED, checkpoint, skips, self._start)
        feed = plan.feed(self._dependencies.feeds)
        self.session.close()
        del self.session.pipeline.learner  # three models at once might not fit in memory
        weights = restore_learner(saved, checkpoint, ()).weights()
        experiment = self.session.experiment
        if experiment:  # its counts go back with the feed
            starts = experiment.starts
            experiment = Experiment(self._settings, unnest("experiment", checkpoint.state), starts)
        self.session = Session(self._settings, plan, feed, self._dependencies, experiment)
        gate = self._publisher.gate
        gate.state = GateState.of(info)._replace(frozen=gate.state.frozen)
        gate.restart(_gate_memory(plan, self._settings))
        self._exported_to = None
        kept = [each.generation for each in found.manifests()]
        self._abandoned = [each for each in kept if each > generation or each in info.abandoned]
        del plan, checkpoint
        self._publisher.force(weights, info.clock, info.examples, self._clock.now(), saved)
        self._show_status()


def _gate_memory(plan: Plan, settings: Settings) -> State:
    """Return the examples that the gate had at the checkpoint, if they are still of use."""
    if not plan.checkpoint or plan.origin is not Origin.RESUMED:
        return {}
    info = plan.checkpoint.manifest.info
    same_features = FeatureSpec.of(saved_settings(info)).hashes_as(FeatureSpec.of(settings))
    if info.forgotten_since or not same_features:
        return {}
    return unnest("gate", plan.checkpoint.state)


def _shifted(status: Status) -> set[tuple[str, str]]:
    """Return the field and value of each slice whose click rate has jumped, once it is named."""
    names = status.weights.shifted.values() if status.weights else ()
    return {(field, value) for field, value in names if field}
