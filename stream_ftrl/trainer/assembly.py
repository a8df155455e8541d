"""`run` and `train`: a trainer on Kafka and the system's clock."""

import threading
from contextlib import closing
from functools import partial

from stream_ftrl.batches import Span
from stream_ftrl.clock import SYSTEM_CLOCK
from stream_ftrl.config.settings import Settings
from stream_ftrl.join.opening import TopicFeed, TopicFeeds
from stream_ftrl.metrics.service import StatusHolder
from stream_ftrl.metrics.status import Phase
from stream_ftrl.sources.kafka.log import TopicLog
from stream_ftrl.sources.kafka.topics import InputTopics
from stream_ftrl.sources.kafka.watch import TopicWatch
from stream_ftrl.sources.kafka.writer import Writer
from stream_ftrl.trainer.loop import Trainer
from stream_ftrl.trainer.outputs import Outputs
from stream_ftrl.trainer.stages import Dependencies
from stream_ftrl.trainer.start import Start, preflight


def train(
    settings: Settings,
    topics: type[TopicFeeds],
    start: Start,
    holder: StatusHolder,
    stop: threading.Event,
) -> None:
    cluster, clock = InputTopics.connect(settings.client), SYSTEM_CLOCK
    feeds, names = (
        topics(settings, cluster),
        (settings.topic("checkpoints"), settings.topic("weights")),
    )

    def open_early(span: Span) -> TopicFeed:
        return topics(settings.early(), cluster).at(span)

    early = open_early if settings.fresh.enabled else None
    for name in names:
        cluster.ensure_topic(name)
    holder.enter(Phase.RESTORING)
    with (
        TopicLog(settings.client, names[0]) as first,
        TopicLog(settings.client, names[1]) as second,
    ):
        loaded = [preflight(settings, start, feeds, first, second)]
    writer = Writer(settings.client, settings.name, *names)  # fences the trainer that is running
    watch = partial(TopicWatch, settings.client)
    with (
        closing(Outputs(settings, writer, clock)) as outputs,
        TopicLog(settings.client, names[1]) as published,
    ):
        dependencies = Dependencies(feeds, watch, outputs, holder, clock, early, published)
        # Handed over, not shared: a checkpoint is as large as the model.
        with closing(Trainer(settings, start, dependencies, loaded.pop())) as trainer:
            while not stop.is_set():
                trainer.step()
            trainer.stop()
