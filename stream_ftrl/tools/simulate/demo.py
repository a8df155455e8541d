"""The live trainer on librdkafka's built-in cluster, in a closed loop whose truth is known."""

import logging
import math
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from confluent_kafka import Producer

from stream_ftrl.clock import Timer
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.loading import build_settings
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.metrics import logs, terminal
from stream_ftrl.metrics.service import StatusHolder, serve, stop_on_signals
from stream_ftrl.metrics.status import Phase, Status
from stream_ftrl.serving.chooser import Chooser
from stream_ftrl.serving.scorer import Scorer
from stream_ftrl.sources.kafka.client import NO_ADMIN_API, admin
from stream_ftrl.tools.simulate.market import FEATURES, Market
from stream_ftrl.tools.simulate.messages import Topic, produce
from stream_ftrl.tools.simulate.traffic import Traffic, paced
from stream_ftrl.tools.warmup import compile_kernels
from stream_ftrl.trainer.assembly import train
from stream_ftrl.trainer.start import Start

REQUESTS_PER_SECOND = 400
HISTORY = 100 * SECOND  # the cluster keeps 5 MiB a partition: about three times as much
# Seconds from the first version to the restart, on to the launch, and at most on to the end.
RESTART, LAUNCH, SEARCH = 5, 3, 15
FOUND = 0.8  # the new ad's share of the traffic
SETTINGS = {
    "name": "demo",
    "features": FEATURES,
    "join": {"window": "3s", "grace": "500ms", "idle_timeout": "1s"},
    "fresh": {"enabled": True, "window": "300ms", "grace": "300ms"},
    "checkpoints": {"interval": "5s"},
    "weights": {"interval": "500ms"},
    "metrics": {"window": 15_000},
}


class _Stage:
    """Runs trainers and the ad server, and shows how they do."""

    def __init__(self, settings: Settings, stack: ExitStack) -> None:
        self.holder = StatusHolder(settings, "run", logged=False)
        requests = Traffic(
            3, click_rate=0.25, interactions=0.5, events_per_second=REQUESTS_PER_SECOND,
            start=wall_time() - HISTORY, window=settings.join.window,
        )  # fmt: skip
        self.market = Market(requests, most_waiting=REQUESTS_PER_SECOND // 10)
        self.interrupted = stack.enter_context(stop_on_signals())
        self._settings, self._stack = settings, stack
        self._threads = stack.enter_context(ThreadPoolExecutor())
        topics = Topic(settings.impressions.topics), Topic(settings.clicks.topics)
        finished = threading.Event()
        batches = paced(self.market, stop=finished)
        self._jobs: list[Future[None] | Future[tuple[int, int]]] = [
            self._threads.submit(produce, settings.client, batches, *topics)
        ]
        stack.callback(finished.set)
        self._show = stack.enter_context(terminal.live_view())

    @contextmanager
    def trainer(self) -> Iterator[None]:
        stop = threading.Event()
        job = self._threads.submit(train, self._settings, Start(), self.holder, stop)
        self._jobs.append(job)
        try:
            yield
        finally:
            stop.set()
        job.result()

    def play(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        ends = time.monotonic() + seconds
        while time.monotonic() < ends and not self.interrupted.wait(0.25) and not until():
            for job in self._jobs:
                if job.done():
                    job.result()  # raises what ended it
            status = self.holder.status
            if status.phase is not Phase.STOPPING:  # of the trainer before
                self._show(status, self.floor(status))
            if not self.market.chooser and status.weights and status.weights.version:
                scorer = Scorer.follow(self._settings.topic("weights"), self._settings.client)
                self.market.chooser = Chooser({"click": self._stack.enter_context(scorer)})

    def floor(self, status: Status) -> float:
        """The log loss of the true probabilities, over the examples that the model's loss is of."""
        if not (status.model and status.model.examples):
            return 0.0
        learnt = self.market.shown.losses()[: status.model.examples]
        return float(learnt[-self._settings.metrics.window :].mean())


def run_demo() -> None:
    compile_kernels()
    with _built_in_cluster() as kafka, ExitStack() as stack:
        metrics = {**SETTINGS["metrics"], "port": _free_port()}  # type: ignore[dict-item]
        settings = build_settings({**SETTINGS, "kafka": kafka, "metrics": metrics})
        logs.configure(settings.logs)
        logging.getLogger("stream_ftrl").setLevel(logging.WARNING)
        _create_topics(settings)
        stage = _Stage(settings, stack)
        port = stack.enter_context(serve(settings.metrics, lambda: stage.holder.status))
        print(
            f"Simulated traffic: up to {REQUESTS_PER_SECOND} requests a second, with late clicks.\n"
            f"A Chooser shows one of {len(stage.market.ads)} ads for each. Only that is learnt.\n"
            "The floor is the log loss of the true click rates, which no model can beat.\n"
            f"Metrics: http://127.0.0.1:{port}/metrics",
            flush=True,
        )
        with stage.trainer():
            # The first run ever still has small kernels to compile before it publishes.
            stage.play(math.inf, until=lambda: stage.market.chooser is not None)
            stage.play(RESTART)
        if stage.interrupted.is_set():
            return
        print(_restart_line(stage.holder.status), flush=True)
        with stage.trainer():
            stage.play(LAUNCH)
            if stage.interrupted.is_set():
                return
            outcome = _launch(stage)
        stack.close()  # the live view ends before the last words
        if not stage.interrupted.is_set():
            print(_learning_line(stage), outcome, sep="\n")


def _launch(stage: _Stage) -> str:
    """Adds a good ad and watches until it is found. Returns how that went."""
    market, start, timer = stage.market, wall_time(), Timer(SECOND)
    new, share = market.launch(appeal=2), 0.0
    print("A new ad has twice the click rate of the best old one. The model has never seen it.")

    def found() -> bool:
        nonlocal share
        if timer.due():
            shown = market.shown
            share = shown.between(shown.times[-1] - SECOND, wall_time()).share_of(new)
            age = (wall_time() - start) / SECOND
            print(f"  after {age:.1f} s it gets {share:.0%} of the traffic", flush=True)
        return share >= FOUND

    stage.play(SEARCH, until=found)
    return (
        f"The new ad was {'found' if share > 0.5 else 'not found yet'}: it gets {share:.0%} of "
        f"the traffic, {len(market.shown.between(start, wall_time()).times):,} requests after "
        "its launch."
    )


def _restart_line(status: Status) -> str:
    assert status.checkpoint and status.model
    return (
        f"Stopped. A new trainer restores checkpoint {status.checkpoint.generation} "
        f"({status.model.examples:,} examples) from the topic, and goes on."
    )


def _learning_line(stage: _Stage) -> str:
    status = stage.holder.status
    assert status.quality and status.origin and status.origin.model
    loss = status.quality.log_loss
    return (
        f"Restored {status.origin.model.examples:,} examples and learnt on. Log loss is "
        f"{loss:.4f}: a constant guess gives {loss / status.quality.normalized_entropy:.4f}, "
        f"and the floor is {stage.floor(status):.4f}."
    )


@contextmanager
def _built_in_cluster() -> Iterator[dict[str, str]]:
    """Start the cluster, and yield its clients' properties. It lives as long as `host` does."""
    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    [broker] = host.list_topics(timeout=10).brokers.values()
    yield {"bootstrap.servers": f"{broker.host}:{broker.port}", NO_ADMIN_API: "true"}
    del host


def _create_topics(settings: Settings) -> None:
    """Create every topic of the demo. This cluster does so only for a request for metadata."""
    client = admin(settings.client, allow_auto_create_topics=True)
    inputs = settings.input_topics.split(",")
    for name in (*inputs, settings.topic("checkpoints"), settings.topic("weights")):
        client.list_topics(name, timeout=10)


def _free_port() -> int:
    """The usual port, or else 0 for any."""
    try:
        socket.create_server(("127.0.0.1", 8000)).close()
    except OSError:
        return 0
    return 8000
