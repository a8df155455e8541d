"""The live trainer on librdkafka's built-in cluster, with traffic whose truth is known."""

import logging
import socket
import threading
import time
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
from confluent_kafka import Producer

from stream_ftrl.clock import Timer
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.loading import build_settings
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.feed.topics import JoinedTopics
from stream_ftrl.kafka.topics import Cluster
from stream_ftrl.live.plan import Start
from stream_ftrl.live.running import train
from stream_ftrl.monitoring import logs, terminal
from stream_ftrl.monitoring.server import serve
from stream_ftrl.monitoring.service import StatusHolder, stop_on_signals
from stream_ftrl.monitoring.status import Phase, Status
from stream_ftrl.scoring.scorer import Scorer
from stream_ftrl.simulate.pacing import paced
from stream_ftrl.simulate.producer import Topic, produce
from stream_ftrl.simulate.traffic import Traffic, TrafficBatch
from stream_ftrl.simulate.warmup import compile_kernels

EVENTS_PER_SECOND = 6000  # the cluster keeps 5 MiB a partition: about 12 seconds of these
ACTS, LAUNCH = (14, 12), 20  # seconds before and after the restart, and until a campaign starts
SETTINGS = {
    "name": "demo",
    "features": {"*": "category"},
    "join": {"window": "3s", "grace": "500ms", "idle_timeout": "1s"},
    "fresh": {"enabled": True, "window": "300ms", "grace": "300ms"},
    "sampling": {"negative_rate": 0.5},
    "checkpoints": {"interval": "5s"},
    "weights": {"interval": "500ms"},
    "metrics": {"window": 15_000},
}


class _Truth:
    """Simulated traffic, and the log loss of its true probabilities."""

    def __init__(self, settings: Settings) -> None:
        self.traffic = Traffic(
            6, click_rate=0.2, interactions=1.5, events_per_second=EVENTS_PER_SECOND,
            start=wall_time(), window=settings.join.window,
            launches={LAUNCH * EVENTS_PER_SECOND: 2},
        )  # fmt: skip
        self.first: TrafficBatch | None = None
        self.campaign: TrafficBatch | None = None
        self._losses = np.zeros(2)

    @property
    def floor(self) -> float:
        return float(self._losses[0] / max(self._losses[1], 1))

    def batches(self, stop: threading.Event) -> Iterator[TrafficBatch]:
        for batch in paced(self.traffic, stop=stop):
            self._losses += [batch.losses().sum(), batch.size]
            self.first = self.first if self.first and self.first.size >= 3 else batch
            if not self.campaign and batch.of_launch(0).sum() >= 20:
                self.campaign = batch
            yield batch


def run_demo() -> None:
    compile_kernels()
    with _built_in_cluster() as address, stop_on_signals() as interrupted:
        metrics = {**SETTINGS["metrics"], "port": _free_port()}  # type: ignore[dict-item]
        settings = build_settings(
            {**SETTINGS, "kafka": {"bootstrap.servers": address}, "metrics": metrics}
        )
        logs.configure(settings.logs)
        logging.getLogger("stream_ftrl").setLevel(logging.WARNING)
        topics = Topic(settings.impressions.topics), Topic(settings.clicks.topics)
        for topic in topics:
            Cluster(settings.client).ensure_topic(topic.name)
        truth, holder, finished = (
            _Truth(settings),
            StatusHolder(settings, "run", logged=False),
            threading.Event(),
        )
        with (
            ThreadPoolExecutor() as threads,
            serve(settings.metrics, lambda: holder.status) as port,
        ):
            print(
                f"Simulated traffic: {EVENTS_PER_SECOND:,} impressions a second, with late clicks."
            )
            print("The floor is the log loss of its true click rates, which no model can beat.")
            print(f"Metrics: http://127.0.0.1:{port}/metrics", flush=True)
            traffic = threads.submit(produce, settings.client, truth.batches(finished), *topics)
            watching = _watch_campaign(settings, holder, truth)
            try:
                with terminal.live_view() as show, closing(watching):
                    for act, seconds in enumerate(ACTS):
                        if act and not interrupted.is_set():
                            print(_restart_line(holder.status), flush=True)
                        stop, ends = threading.Event(), time.monotonic() + seconds
                        trainer = threads.submit(
                            train, settings, JoinedTopics, Start(), holder, stop
                        )
                        while time.monotonic() < ends and _running(trainer, traffic):
                            if holder.status.phase is not Phase.STOPPING:  # of the trainer before
                                show(holder.status, truth.floor)
                            next(watching)
                            if interrupted.wait(0.25):
                                break
                        stop.set()
                        trainer.result()
            finally:
                finished.set()
            traffic.result()
        if not interrupted.is_set():
            _conclude(settings, holder.status, truth)


def _watch_campaign(
    settings: Settings, holder: StatusHolder, truth: _Truth
) -> Generator[None, None, None]:
    """Once the campaign has begun, says each second what an ad server predicts for it."""
    while not (truth.campaign and holder.status.weights and holder.status.weights.version):
        yield
    rows, timer = np.flatnonzero(truth.campaign.of_launch(0)), Timer(SECOND, due_at_once=True)
    events = [truth.campaign.impressions.values[row] for row in rows.tolist()]
    print(
        f"A new campaign is clicked at {truth.campaign.probabilities[rows].mean():.0%}. "
        f"Its exact labels take {settings.lag / SECOND} s, and the fresh layer does not wait."
    )
    with Scorer.follow(settings.topic("weights"), settings.client) as scorer:
        while True:
            if timer.due():
                rate = scorer.predict_batch(events).mean()
                age = (wall_time() - truth.campaign.times[0]) / SECOND
                print(
                    f"  after {age:.1f} s it is served at {rate:.0%}",
                    flush=True,
                )
            yield


def _running(*jobs: Future[None] | Future[tuple[int, int]]) -> bool:
    return not any(job.done() for job in jobs)


def _restart_line(status: Status) -> str:
    assert status.checkpoint and status.model
    return (
        f"Stopped. A new trainer restores checkpoint {status.checkpoint.generation} "
        f"({status.model.examples:,} examples) from the topic, and goes on."
    )


def _conclude(settings: Settings, status: Status, truth: _Truth) -> None:
    assert status.quality and status.origin and status.origin.model and truth.first
    quality = status.quality
    print(
        f"Restored {status.origin.model.examples:,} examples and learnt on. Log loss is "
        f"{quality.log_loss:.4f}: a constant guess gives "
        f"{quality.log_loss / quality.normalized_entropy:.4f}, and the floor is {truth.floor:.4f}."
    )
    with Scorer.follow(settings.topic("weights"), settings.client, timeout=5) as scorer:
        predictions = scorer.predict_batch(truth.first.impressions.values[:3])
    pairs = zip(predictions, truth.first.probabilities, strict=False)
    guesses = ", ".join(f"{guess:.2f} (truly {true:.2f})" for guess, true in pairs)
    print(f"A Scorer on version {scorer.version} of the weights predicts {guesses}.")


@contextmanager
def _built_in_cluster() -> Iterator[str]:
    """It lives for as long as the client that made it."""
    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    [broker] = host.list_topics(timeout=10).brokers.values()
    yield f"{broker.host}:{broker.port}"
    del host


def _free_port() -> int:
    """The usual port, or else 0 for any."""
    try:
        socket.create_server(("127.0.0.1", 8000)).close()
    except OSError:
        return 0
    return 8000
