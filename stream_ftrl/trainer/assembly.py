"""Puts a live trainer together: the core, with the optional parts that the settings ask for.

This is the one module of the trainer that knows them all.
"""

import threading
from contextlib import closing
from functools import partial

from stream_ftrl.batches import Span
from stream_ftrl.clock import SYSTEM_CLOCK
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.inputs import event_topics
from stream_ftrl.join.opening import FeedOpener, TopicFeed
from stream_ftrl.join.workers.merger import examples_topic
from stream_ftrl.metrics.service import StatusHolder
from stream_ftrl.metrics.status import Phase
from stream_ftrl.snapshots.log import Log
from stream_ftrl.sources.kafka.log import TopicLog
from stream_ftrl.sources.kafka.topics import InputTopics
from stream_ftrl.sources.kafka.watch import TopicWatch
from stream_ftrl.sources.kafka.writer import Writer
from stream_ftrl.sources.schemas.transcoder import Transcoder
from stream_ftrl.trainer.fresh.layer import FreshLayer
from stream_ftrl.trainer.gate.gate import QualityGate
from stream_ftrl.trainer.loop import Trainer
from stream_ftrl.trainer.outputs import Outputs
from stream_ftrl.trainer.served_calibration import ServedCalibration
from stream_ftrl.trainer.served_comparison import ServedComparison
from stream_ftrl.trainer.session import Dependencies
from stream_ftrl.trainer.start import Start, preflight


def train(
    settings: Settings,
    start: Start,
    holder: StatusHolder,
    stop: threading.Event,
    from_workers: bool = False,
) -> None:
    """Run a trainer on Kafka until `stop` is set. It joins for itself, unless `from_workers`."""
    cluster = InputTopics.connect(settings.client)
    feeds = live_feeds(settings, cluster, from_workers)
    checkpoints_topic = settings.topic("checkpoints")
    weights_topic = settings.topic("weights")
    cluster.ensure_topic(checkpoints_topic)
    cluster.ensure_topic(weights_topic)
    holder.enter(Phase.RESTORING)
    with (
        TopicLog(settings.client, checkpoints_topic) as checkpoints,
        TopicLog(settings.client, weights_topic) as weights,
    ):
        # In a list, to be handed over and not shared: a checkpoint is as large as the model.
        loaded = [preflight(settings, start, feeds, checkpoints, weights, stop.is_set)]
    if stop.is_set():
        return
    # This fences the trainer that is running.
    writer = Writer(settings.client, settings.name, checkpoints_topic, weights_topic)
    with (
        closing(Outputs(settings, writer, SYSTEM_CLOCK, QualityGate)) as outputs,
        TopicLog(settings.client, weights_topic) as published,
    ):
        watch = partial(TopicWatch, settings.client)
        core = Dependencies(feeds, watch, outputs, holder, SYSTEM_CLOCK)
        dependencies = with_optional_parts(core, settings, published, from_workers)
        with closing(Trainer(settings, start, dependencies, loaded.pop())) as trainer:
            while not stop.is_set():
                trainer.step()
            trainer.stop()


def live_feeds(settings: Settings, cluster: InputTopics, from_workers: bool = False) -> FeedOpener:
    """Return the opener of a trainer's own join, or of the examples that workers write."""
    spec = examples_topic(settings) if from_workers else event_topics(settings, Transcoder)
    return FeedOpener(spec, cluster)


def with_optional_parts(
    core: Dependencies, settings: Settings, published: Log, from_workers: bool = False
) -> Dependencies:
    """Add the served calibration, and the fresh layer and the comparison if the settings have them.

    `published` is the weights log, for the comparison's reader, which lags behind.
    """

    def open_early(span: Span) -> TopicFeed:
        return live_feeds(settings.early(), core.feeds.cluster, from_workers).at(span)

    new_fresh_layer = None
    if settings.fresh.enabled:
        new_fresh_layer = partial(FreshLayer, settings, open_early, core.watch, core.clock)
    new_comparison = None
    if path := settings.impressions.logged_prediction:
        new_comparison = partial(ServedComparison, published, path, settings)
    publisher = core.outputs.publisher
    new_calibration = partial(ServedCalibration, settings, lambda: publisher.served, core.clock)
    return core._replace(
        new_fresh_layer=new_fresh_layer,
        new_comparison=new_comparison,
        new_calibration=new_calibration,
    )
