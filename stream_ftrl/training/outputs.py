"""A running model's writes: checkpoints and weights, each on a thread so that learning goes on."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from stream_ftrl.batches import State
from stream_ftrl.clock import Clock
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.monitoring.status import CheckpointStats
from stream_ftrl.serving.publisher import Publisher
from stream_ftrl.store.checkpoint_writer import CheckpointWriter
from stream_ftrl.store.checkpoints import Checkpoints
from stream_ftrl.store.log import LogWriter
from stream_ftrl.store.manifests import CheckpointInfo, Request

log = logging.getLogger(__name__)

WRITER_KEY = b"writer"


class Background:
    """One job at a time on its own thread. The owner's thread gets each result, or its error."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._job: tuple[Future[Any], Callable[[Any], object]] | None = None

    def idle(self) -> bool:
        if self._job and self._job[0].done():
            self.wait()
        return self._job is None

    def start(self, job: Callable[[], Any], then: Callable[[Any], object] = bool) -> None:
        self.wait()
        self._job = self._thread.submit(job), then

    def wait(self) -> None:
        if self._job:
            (future, then), self._job = self._job, None
            then(future.result())

    def close(self) -> None:
        self._thread.shutdown()


class Outputs:
    def __init__(self, settings: Settings, writer: LogWriter, clock: Clock) -> None:
        topic = settings.topic("checkpoints")
        self._writer, self._clock = writer, clock
        self.checkpointing, self.publishing = Background("checkpoints"), Background("weights")
        try:
            self._log = self._writer.log(topic)
            self._log.append([(WRITER_KEY, b"")])  # tells `replay --as` that the name is in use
            self.found = Checkpoints(self._log)
            owner = self.found.newest.info.settings["name"] if self.found.newest else settings.name
            if owner != settings.name:
                raise SettingsError(
                    f"the topic {topic} belongs to the model {owner}. Give {settings.name} a "
                    "checkpoints.topic and a weights.topic of its own."
                )
            self._checkpoints = CheckpointWriter(self._log, self.found, settings.checkpoints.keep)
            weights = self._writer.log(settings.topic("weights"))
            self.publisher = Publisher(
                weights, settings.weights, FeatureSpec.of(settings), clock.monotonic
            )
        except BaseException:
            self.close()
            raise
        self.newest: CheckpointStats | None = None
        if manifest := self.found.newest:
            self.newest = CheckpointStats(
                manifest.generation, manifest.written_at, manifest.size, 0
            )

    def look_again(self) -> Checkpoints:
        self.checkpointing.wait()
        return Checkpoints(self._log)

    def save(self, state: State, info: CheckpointInfo) -> None:
        started = self._clock.monotonic()
        manifest = self._checkpoints.save(state, info, self._clock.now())
        seconds = self._clock.monotonic() - started
        self.newest = CheckpointStats(
            manifest.generation, self._clock.now(), manifest.size, seconds
        )
        log.info("wrote checkpoint %d: %s examples", manifest.generation, f"{info.examples:,}")

    def requests(self) -> tuple[dict[int, Request | None], int]:
        """Also the way in which a writer with nothing to write learns that it is fenced."""
        self._writer.verify()
        return self._checkpoints.requests()

    def close(self) -> None:
        self._writer.close()  # first: it ends the jobs that wait for Kafka
        self.checkpointing.close()
        self.publishing.close()
