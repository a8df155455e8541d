"""How a trainer starts: from which checkpoint, and where in the log.

The flags and the checkpoints that exist give a `Plan`. It is tried out once before the running
trainer is fenced, so that a start which must be refused disturbs nobody.
"""

import logging
from collections.abc import Callable
from contextlib import closing, suppress
from enum import Enum, auto
from typing import NamedTuple, Self

from stream_ftrl.batches import ALL_TIME, NO_TIMESTAMP, Span, unnest
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time
from stream_ftrl.errors import DamagedError, StreamFtrlError
from stream_ftrl.join.opening import FeedOpener, TopicFeed
from stream_ftrl.metrics.experiment import Experiment, Starts
from stream_ftrl.model.history import new_history
from stream_ftrl.model.model import Model
from stream_ftrl.snapshots.checkpoints import Checkpoint, Checkpoints, checkpoints_owner
from stream_ftrl.snapshots.log import Log, foreign_topic
from stream_ftrl.snapshots.manifests import CheckpointInfo, CheckpointManifest
from stream_ftrl.snapshots.weights.log import weights_owner
from stream_ftrl.trainer.gating import Reason
from stream_ftrl.trainer.learner import Learner
from stream_ftrl.trainer.requests import format_span, overlaps_learnt
from stream_ftrl.trainer.restoring import load_fork, load_named, restore_learner, saved_settings

log = logging.getLogger(__name__)


class Start(NamedTuple):
    """The flags of a start. The first two apply only to a model without a checkpoint."""

    time: int = ALL_TIME.start
    fork_from: str | None = None
    accept_gap: bool = False
    promote: str | None = None


class Origin(Enum):
    """Where the model comes from."""

    PROMOTED = auto()
    RESUMED = auto()
    FORKED = auto()
    NEW = auto()


class Plan(NamedTuple):
    """The checkpoint that a session begins with, and the spans that it leaves out."""

    origin: Origin
    checkpoint: Checkpoint | None
    skips: list[Span]
    start: Start

    @classmethod
    def of(
        cls,
        settings: Settings,
        start: Start,
        found: Checkpoints,
        loaded: Checkpoint | None = None,
        quiet: bool = False,
    ) -> Self:
        """Choose the checkpoint. `loaded` is that of an earlier plan, and is not read again."""
        newest = found.newest
        if start.promote and not (newest and newest.info.promoted == start.promote):
            origin = Origin.PROMOTED
            other = loaded or load_named(settings, start.promote)
        elif own := found.load_newest(loaded, quiet):
            return cls(Origin.RESUMED, own, (newest or own.manifest).info.skips, start)
        elif start.fork_from:
            origin = Origin.FORKED
            other = loaded or load_fork(settings, start.fork_from)
        else:
            return cls(Origin.NEW, None, [], start)
        skips = sorted({*other.manifest.info.skips, *(newest.info.skips if newest else ())})
        return cls(origin, other.forgetting(found.forgotten), skips, start)

    @property
    def info(self) -> CheckpointInfo | None:
        return self.checkpoint.manifest.info if self.checkpoint else None

    @property
    def time(self) -> int | None:
        """The event time at which reading begins, if `--from` chose one."""
        applies = self.origin in (Origin.FORKED, Origin.NEW) and self.start.time != ALL_TIME.start
        return self.start.time if applies else None

    @property
    def resumes_after(self) -> int | None:
        """The last event time that will not be learnt."""
        if self.time is not None:
            return self.time - 1
        return self.info.clock if self.info else None

    def feed(self, feeds: FeedOpener, quiet: bool = False) -> TopicFeed:
        """Open the feed where the checkpoint left off, or else at the start's time."""
        if self.checkpoint and self.time is None:
            manifest, state = self.checkpoint
            return feeds.resume(manifest.info, unnest("join", state), self.start.accept_gap, quiet)
        span = Span(self.start.time)
        return feeds.at(span) if quiet else feeds.start(span)

    def learner(self, settings: Settings) -> Learner:
        """Restore the learner, or make a new one."""
        if not self.checkpoint:
            log.info("the model %s has no checkpoint, and starts from nothing", settings.name)
            return Learner(settings)
        manifest = self.checkpoint.manifest
        own_quality = self.origin is not Origin.FORKED
        learner = restore_learner(settings, self.checkpoint, self.skips, own_quality)
        log.info(
            "restored checkpoint %d of %s: %s examples, digest %s",
            manifest.generation,
            manifest.info.settings["name"],
            f"{manifest.info.examples:,}",
            manifest.model_digest,
        )
        return learner

    def experiment(self, settings: Settings, found: Checkpoints, now: int) -> Experiment | None:
        """Restore the counts of the arms, or begin them, if impressions name an arm.

        They describe this model's log, so a fork or a promotion takes none from the other model.
        """
        if not settings.impressions.arm:
            return None
        own = self.checkpoint if self.origin is Origin.RESUMED else None
        if self.origin is Origin.PROMOTED:
            with suppress(DamagedError):  # a promotion may be the way out of that
                own = found.load_newest(quiet=True)
        saved = unnest("experiment", own.state) if own else {}
        # What is still to be learnt was served under the settings that the checkpoint had.
        experiment = Experiment(settings, saved, Starts(now, now) if saved else None)
        if self.origin is Origin.PROMOTED:
            experiment.skip_counted()
        return experiment

    def announce(self) -> None:
        """Say what became of the flags."""
        start = self.start
        learnt_until = self.info.learnt_until if self.info else None
        if self.origin is Origin.PROMOTED:
            log.info("%s is promoted, and takes this model's place", start.promote)
        elif start.promote:
            log.warning(
                "%s has been promoted before, so --promote does not apply. "
                "To promote it again, name it as NAME@GENERATION.",
                start.promote,
            )
        if self.origin is Origin.RESUMED and (start.time != ALL_TIME.start or start.fork_from):
            log.info("the model has a checkpoint, so --from and --fork-from do not apply")
        if self.time and learnt_until and self.time <= learnt_until:
            log.warning(
                "%s has learnt up to %s, so what lies between --from and then is learnt twice. "
                "Leave --from out to go on from there.",
                start.fork_from,
                format_time(learnt_until),
            )


def preflight(
    settings: Settings,
    start: Start,
    feeds: FeedOpener,
    checkpoints: Log,
    weights: Log,
    is_stopping: Callable[[], bool],
) -> Checkpoint | None:
    """Check all that can refuse a start, before the trainer that is running is fenced.

    That one may still write a checkpoint, so the plan is made again. Returns its checkpoint.
    """
    found = Checkpoints(checkpoints)
    _check_owners(settings, found, checkpoints, weights)
    Model(settings.model, new_history(settings))  # reserves the budget
    plan = Plan.of(settings, start, found, quiet=True)
    if plan.origin is Origin.PROMOTED and plan.checkpoint:
        _check_gate(settings, plan.checkpoint.manifest)
        _check_skips(settings, plan.checkpoint, plan.skips, feeds)
    with closing(plan.feed(feeds, quiet=True)) as feed:
        feed.try_reading(is_stopping)
    return plan.checkpoint


def _check_gate(settings: Settings, manifest: CheckpointManifest) -> None:
    """Refuse to promote a checkpoint that its own gate held back, or was kept from judging.

    One that has never been offered to a gate, or that only waits for clicks, is not refused.
    """
    info = manifest.info
    name = info.settings["name"]
    is_own = name == settings.name
    # Older releases recorded no refusal, but they did record untrusted labels.
    reason = info.refusal or (info.labels.reason if info.labels.spoilt else None)
    if reason and reason != Reason.TOO_FEW_CLICKS:
        remedy = (
            f"`snapshots rollback {manifest.generation}` goes back to it all the same"
            if is_own
            else "Its log says why. Promote it once it has published and written a checkpoint again"
        )
        raise StreamFtrlError(
            f"cannot promote {name}@{manifest.generation}: its gate is shut ({reason}). "
            f"{remedy}. Or name an earlier generation."
        )
    if info.frozen and not is_own:  # a model is often frozen just before it is replaced
        raise StreamFtrlError(
            f"cannot promote {name}@{manifest.generation}: it is frozen, so its gate has not "
            "judged what it has learnt since. Promote it once you have run `snapshots resume` for "
            "it, and it has published. Or name an earlier generation."
        )


def _check_skips(
    settings: Settings, checkpoint: Checkpoint, skips: list[Span], feeds: FeedOpener
) -> None:
    """Refuse to promote a checkpoint that has learnt a span which this model skips.

    No checkpoint says what it had from a table, files or a parent, so that is only a warning.
    """
    manifest = checkpoint.manifest
    info = manifest.info
    source = f"{info.settings['name']}@{manifest.generation}"
    for skip in skips:
        span = Span(skip.start, skip.stop // SECOND * SECOND)  # as it is printed, and typed again
        if not overlaps_learnt(span, info):
            continue
        known = Span(max(span.start, _read_since(checkpoint, feeds)), span.stop)
        if overlaps_learnt(known, info):
            text = format_span(span)
            raise StreamFtrlError(
                f"cannot promote {source}: it has learnt from {text}, which {settings.name} "
                f"skips. Name a generation with an earlier clock, or roll it back with --skip "
                f"{text}. If that span was good, `snapshots unskip` it for {settings.name}."
            )
        log.warning(
            "%s skips %s. If %s was started from data that had this span, it has learnt it.",
            settings.name,
            format_span(span),
            source,
        )


def _read_since(checkpoint: Checkpoint, feeds: FeedOpener) -> int:
    """Return the event time from which a checkpoint is known to have read the topics."""
    if not checkpoint.manifest.info.inputs:
        return ALL_TIME.stop
    # It may have begun after retention had deleted what is gone now.
    oldest = feeds.cluster.oldest_times(feeds.extents()[0])
    held_since = oldest[oldest != NO_TIMESTAMP].min(initial=ALL_TIME.stop)
    return int(max(unnest("join", checkpoint.state)["start"][0], held_since))


def _check_owners(settings: Settings, found: Checkpoints, checkpoints: Log, weights: Log) -> None:
    """Refuse output topics that another model writes."""
    owner = checkpoints_owner(checkpoints)
    if owner not in (None, settings.name):
        raise foreign_topic(settings.topic("checkpoints"), owner or "", settings.name)
    topic = settings.topic("weights")
    owner = weights_owner(weights)
    if owner == "":  # from the first release: it is ours if we have been writing it
        written = found.newest and saved_settings(found.newest.info).topic("weights")
        owner = settings.name if topic in (written, f"{settings.name}.weights") else ""
    if owner not in (None, settings.name):
        raise foreign_topic(topic, owner or "", settings.name)
