"""One pass over a span of the log, with the stages of a live run and none of its writes."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from stream_ftrl.clock import Timer
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import SettingsError
from stream_ftrl.evaluation.logged import LoggedPredictions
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
from stream_ftrl.training.leaks import LeakWatch
from stream_ftrl.training.pass_learner import PassLearner
from stream_ftrl.training.pipeline import Observer, Pipeline


def replay(
    settings: Settings, feed: Feed, learner: PassLearner, observers: Sequence[Observer] = ()
) -> tuple[Pipeline, Status]:
    """Returns the finished pipeline, and a status with the quality of the whole pass."""
    path = settings.impressions.logged_prediction
    if logged := LoggedPredictions(path, 1) if path else None:
        observers = [*observers, lambda batch: logged.add(batch.learnt, batch.predictions)]
    leaks = LeakWatch(settings, learner.names.of)
    pipeline = Pipeline(feed, learner, [lambda batch: leaks.follow(batch.rows), *observers])
    status, timer = Status(settings=settings, role="replay", phase=Phase.BACKFILLING), Timer(SECOND)
    diagnosis = Diagnosis(JoinStats())
    with closing(pipeline), progress_bar(settings.logs.interval) as show:
        while pipeline.step():
            if timer.due():
                show(status := pipeline.describe(status))
                diagnosis.review(status.join or JoinStats())
        pipeline.settled()
        last = learner.finish()
        for observe in observers:
            observe(last)
        status = pipeline.describe(status)
        assert status.join
        diagnosis.review(status.join, final=True)
        feed.dead_letters.finish()
        learner.presence.finish()
    refuse_useless(status.join, from_files=not feed.topics)
    leaks.finish()
    return pipeline, replace(
        status,
        quality=learner.evaluator.overall(),
        slices={name: each.overall() for name, each in learner.slices.items()},
        served=learner.served(),
        logged=logged.overall() if logged else None,
        importance=learner.importance(),
    )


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
