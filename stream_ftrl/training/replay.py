"""One pass over a span of the log, with the stages of a live run and none of its writes."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, BinaryIO

import msgspec

from stream_ftrl.batches import Span
from stream_ftrl.clock import Timer
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.feed.diagnosis import Diagnosis, refuse_useless
from stream_ftrl.feed.protocol import Feed
from stream_ftrl.join.stats import JoinStats
from stream_ftrl.kafka.log import TopicLog
from stream_ftrl.kafka.topics import Cluster
from stream_ftrl.kafka.writer import Writer
from stream_ftrl.monitoring.status import Phase, Status
from stream_ftrl.monitoring.terminal import progress_bar
from stream_ftrl.store.checkpoint_writer import CheckpointWriter
from stream_ftrl.store.checkpoints import Checkpoints
from stream_ftrl.store.manifests import CheckpointManifest
from stream_ftrl.training.learner import Learner, LearntBatch
from stream_ftrl.training.pipeline import Observer, Pipeline


def replay(
    settings: Settings, feed: Feed, observers: Sequence[Observer] = (), skips: Sequence[Span] = ()
) -> tuple[Pipeline, Status]:
    """Returns the finished pipeline, and a status with the quality of the whole pass."""
    pipeline = Pipeline(feed, Learner(settings, skips), observers)
    status, timer = Status(settings=settings, role="replay", phase=Phase.BACKFILLING), Timer(SECOND)
    diagnosis = Diagnosis(JoinStats())
    with closing(pipeline), progress_bar(settings.logs.interval) as show:
        while pipeline.step():
            if timer.due():
                show(status := pipeline.describe(status))
                diagnosis.review(status.join or JoinStats())
        status = pipeline.describe(status)
        assert status.join
        diagnosis.review(status.join, final=True)
        feed.dead_letters.finish()
        pipeline.settled().presence.finish()
    refuse_useless(status.join, from_files=not feed.topics)
    learner = pipeline.settled()
    return pipeline, replace(
        status,
        quality=learner.evaluator.overall(),
        slices={name: each.overall() for name, each in learner.slices.items()},
        logged=learner.logged.overall() if learner.logged else None,
        importance=learner.importance(),
    )


def report(status: Status, digest: str) -> dict[str, Any]:
    assert status.join and status.model and status.quality
    extras: dict[str, Any] = {}
    if status.served:
        served = _figures(status.served, "log_loss", "calibration")
        extras |= {f"served_{name}": figure for name, figure in served.items()}
    if status.logged:
        extras["logged_prediction"] = {
            name: _figures(each, "examples", "log_loss", "calibration")
            for name, each in status.logged.items()
        }
    if status.slices:
        names = "impressions", "clicks", "log_loss", "calibration"
        extras["slices"] = {
            field: {value: _figures(each, *names) for value, each in values.items()}
            for field, values in status.slices.items()
        }
    return {
        "impressions": status.join.impressions,
        "clicks": status.join.clicks,
        **_figures(status.quality, "log_loss", "auc", "normalized_entropy", "calibration"),
        "features": status.model.features,
        "nonzero_weights": status.model.nonzero_weights,
        "model_digest": digest,
        "field_importance": status.importance,
        **extras,
    }


def _figures(quality: object, *names: str) -> dict[str, float | None]:
    """JSON has no NaN."""
    values = {name: getattr(quality, name) for name in names}
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


class _Prediction(msgspec.Struct):
    impression_id: Any
    label: int
    weight: float
    prediction: float


def prediction_writer(settings: Settings, file: BinaryIO) -> Observer:
    decoder, encoder = Decoder(settings.impressions), msgspec.json.Encoder()

    def write(batch: LearntBatch) -> None:
        learnt = batch.learnt
        columns = (learnt.labels.astype(int), learnt.weights, batch.predictions)
        ids = decoder.ids(learnt.keys, learnt.values)
        file.write(
            encoder.encode_lines(map(_Prediction, ids, *(each.tolist() for each in columns)))
        )

    return write


def check_name_is_free(settings: Settings) -> None:
    """A replay must never fence a live model, or bury its checkpoints."""
    topic = settings.topic("checkpoints")
    Cluster.connect(settings.client).ensure_topic(topic)
    with TopicLog(settings.client, topic) as topic_log:
        if topic_log.bounds()[1]:
            raise SettingsError(
                f"--as needs a new name: the model {settings.name} exists, in the topic {topic}."
            )


def save_as(settings: Settings, pipeline: Pipeline) -> CheckpointManifest:
    check_name_is_free(settings)
    topic = settings.topic("checkpoints")
    with Writer(settings.client, settings.name, topic) as writer:
        topic_log = writer.log(topic)
        checkpoints = CheckpointWriter(topic_log, Checkpoints(topic_log), settings.checkpoints.keep)
        return checkpoints.save(*pipeline.snapshot(settings), wall_time())
