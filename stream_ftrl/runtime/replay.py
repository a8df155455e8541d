"""One pass over a span of the log, with the stages of a live run and none of its writes."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import msgspec

from stream_ftrl.batches import Span
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.kafka.client import connect
from stream_ftrl.kafka.log import TopicLog
from stream_ftrl.kafka.topics import Cluster
from stream_ftrl.kafka.writer import Writer
from stream_ftrl.monitoring.status import Phase, Status
from stream_ftrl.monitoring.terminal import progress_bar
from stream_ftrl.pipeline import Learner, Lesson
from stream_ftrl.runtime.feed import Feed
from stream_ftrl.runtime.process import Timer
from stream_ftrl.runtime.session import Observer, Session
from stream_ftrl.snapshot.checkpoint_writer import CheckpointWriter
from stream_ftrl.snapshot.checkpoints import Checkpoints
from stream_ftrl.snapshot.manifests import Manifest


class Scope(NamedTuple):
    span: Span
    flush: bool
    skips: list[Span]


def replay(
    settings: Settings,
    feed: Feed,
    scope: Scope,
    observers: Sequence[Observer],
) -> tuple[Session, Status]:
    """Returns the finished session, and a status with the quality of the whole pass."""
    session = Session(settings, feed, Learner(settings, scope.skips), observers)
    status, timer = Status(settings=settings, role="replay", phase=Phase.BACKFILLING), Timer(SECOND)
    with closing(session), progress_bar() as show:
        for examples in feed.batches(scope.span, scope.flush):
            session.learn(examples)
            if timer.due():
                show(session.describe(status))
        status = session.describe(status)
        feed.rejects.finish()
    return session, replace(status, quality=session.settled().evaluator.overall())


def report(status: Status, digest: str) -> dict[str, Any]:
    assert status.join and status.model and status.quality
    quality = status.quality._asdict()
    figures = ("log_loss", "auc", "normalized_entropy", "calibration")
    return {
        "impressions": status.join.impressions,
        "clicks": status.join.clicks,
        **{name: quality[name] if math.isfinite(quality[name]) else None for name in figures},
        "features": status.model.features,
        "nonzero_weights": status.model.nonzero_weights,
        "model_digest": digest,
    }


class _Prediction(msgspec.Struct):
    impression_id: Any
    label: int
    weight: float
    prediction: float


def prediction_writer(settings: Settings, file: BinaryIO) -> Observer:
    decoder, encoder = Decoder(settings.impressions), msgspec.json.Encoder()

    def write(lesson: Lesson) -> None:
        learnt = lesson.learnt
        columns = (learnt.labels.astype(int), learnt.weights, lesson.predictions)
        ids = decoder.ids(learnt.keys, learnt.values)
        file.write(
            encoder.encode_lines(map(_Prediction, ids, *(each.tolist() for each in columns)))
        )

    return write


def check_name_is_free(settings: Settings) -> None:
    """A replay must never fence a live model, or bury its checkpoints."""
    connect(settings.kafka)
    topic = settings.topic("checkpoints")
    Cluster(settings.kafka).ensure_topic(topic)
    with TopicLog(settings.kafka, topic) as topic_log:
        if topic_log.bounds()[1]:
            raise SettingsError(
                f"--as needs a new name: the model {settings.name} exists, in the topic {topic}."
            )


def save_as(settings: Settings, session: Session) -> Manifest:
    check_name_is_free(settings)
    topic = settings.topic("checkpoints")
    with Writer(settings.kafka, settings.name, topic) as writer:
        topic_log = writer.log(topic)
        checkpoints = CheckpointWriter(topic_log, Checkpoints(topic_log), settings.checkpoints.keep)
        return checkpoints.save(*session.snapshot(), wall_time())
