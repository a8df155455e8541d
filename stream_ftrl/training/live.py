"""`run` and `train`: a trainer on Kafka and the system's clock."""

import threading
from contextlib import closing
from functools import partial

from stream_ftrl.clock import SYSTEM_CLOCK
from stream_ftrl.config.settings import Settings
from stream_ftrl.feed.topics import TopicFeeds
from stream_ftrl.kafka.inputs import InputTopics
from stream_ftrl.kafka.watch import TopicWatch
from stream_ftrl.kafka.writer import Writer
from stream_ftrl.monitoring.service import StatusHolder
from stream_ftrl.monitoring.status import Phase
from stream_ftrl.training.outputs import Outputs
from stream_ftrl.training.trainer import Start, Surroundings, Trainer


def train(
    settings: Settings,
    topics: type[TopicFeeds],
    start: Start,
    holder: StatusHolder,
    stop: threading.Event,
) -> None:
    # Before fencing, so that an instance with a wrong topic leaves the running one alone.
    feeds = topics(settings, InputTopics.connect(settings.kafka))
    writer = Writer(settings.kafka, settings.name, settings.topic("checkpoints"))
    watch = partial(TopicWatch, settings.kafka, idle_timeout=settings.join.idle_timeout)
    with closing(Outputs(settings, writer, SYSTEM_CLOCK)) as outputs:
        holder.enter(Phase.RESTORING)
        surroundings = Surroundings(feeds, watch, outputs, holder, SYSTEM_CLOCK)
        with closing(Trainer(settings, start, surroundings)) as trainer:
            while not stop.is_set():
                trainer.step()
            trainer.stop()
