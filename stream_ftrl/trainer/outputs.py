"""A running model's writes: checkpoints and weights, each on a thread so that learning goes on."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import numpy as np

from stream_ftrl.batches import Bytes, State
from stream_ftrl.clock import Clock, Timer
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.metrics.status import CheckpointStats
from stream_ftrl.snapshots.checkpoints import Checkpoints, CheckpointWriter
from stream_ftrl.snapshots.log import OWNER_KEY, LogWriter, WritableLog
from stream_ftrl.snapshots.manifests import CheckpointInfo, Request
from stream_ftrl.trainer.gate.gate import GateState
from stream_ftrl.trainer.publisher import Publisher

log = logging.getLogger(__name__)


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
        self._settings, self._writer, self._clock = settings, writer, clock
        self.checkpointing, self.publishing = Background("checkpoints"), Background("weights")
        self._rooms: list[Bytes] = []
        self._replacement_timer = Timer(5 * SECOND, clock)
        try:
            self._open_checkpoints()
            gate = GateState.of(self.found.newest.info) if self.found.newest else GateState()
            self.publisher = Publisher(self._claim("weights"), settings, clock.monotonic, gate)
        except BaseException:
            self.close()
            raise
        self.newest: CheckpointStats | None = None
        if manifest := self.found.newest:
            self.newest = CheckpointStats(
                manifest.generation, manifest.written_at, manifest.size, 0
            )

    def _claim(self, kind: Literal["checkpoints", "weights"]) -> WritableLog:
        claimed = self._writer.log(self._settings.topic(kind))
        claimed.append([(OWNER_KEY, self._settings.name.encode())])
        return claimed

    def _open_checkpoints(self) -> None:
        self._log = self._claim("checkpoints")
        self.found = Checkpoints(self._log)
        self._checkpoints = CheckpointWriter(self._log, self.found, self._settings.checkpoints.keep)

    def recover(self) -> list[str]:
        """After a write has failed: begin again in the topics that were deleted, and name them."""
        if replaced := self._writer.replaced():
            for job in (self.checkpointing, self.publishing):
                with suppress(StreamFtrlError):
                    job.wait()
            log.error("%s was deleted, and is written again", " and ".join(replaced))
            self._writer.reopen(replaced)
            if self._settings.topic("checkpoints") in replaced:
                self._open_checkpoints()
            if self._settings.topic("weights") in replaced:
                self.publisher.reopen(self._claim("weights"))
        return replaced

    def look_again(self) -> Checkpoints:
        self.checkpointing.wait()
        return Checkpoints(self._log)

    def make_room(self, model_bytes: int) -> None:
        """Most of a copy's time goes to the system's finding pages, so that is done beforehand."""
        size = model_bytes + model_bytes // 50 + 2**20  # the model grows meanwhile
        self.checkpointing.start(partial(np.ones, size, np.uint8), self._rooms.append)

    @property
    def has_room(self) -> bool:
        return bool(self._rooms)

    def take_room(self) -> Bytes | None:
        return self._rooms.pop() if self._rooms else None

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
        if self._replacement_timer.due() and (replaced := self._writer.replaced()):
            raise StreamFtrlError(f"the topic {replaced[0]} was deleted.")
        return self._checkpoints.requests()

    def close(self) -> None:
        self._writer.close()  # first: it ends the jobs that wait for Kafka
        self.checkpointing.close()
        self.publishing.close()
