"""A running model's two output topics, each with the thread that writes it."""

import logging
from contextlib import suppress
from typing import Literal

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
from stream_ftrl.threads import Stage
from stream_ftrl.trainer.gating import GateState, NewGate
from stream_ftrl.trainer.publisher import Publisher

log = logging.getLogger(__name__)


class Outputs:
    """Claims the checkpoints and weights topics for a model, and writes to them."""

    def __init__(
        self, settings: Settings, writer: LogWriter, clock: Clock, new_gate: NewGate
    ) -> None:
        self._settings = settings
        self._writer = writer
        self._clock = clock
        self._buffers: list[Bytes] = []
        self._deletion_timer = Timer(5 * SECOND, clock)
        self.checkpointing = Stage("checkpoints")
        self.publishing = Stage("weights")
        try:
            self._open_checkpoints()
            newest = self.found.newest
            state = GateState.of(newest.info) if newest else GateState()
            weights = self._claim("weights")
            self.publisher = Publisher(weights, settings, clock.monotonic, new_gate, state)
        except BaseException:
            self.close()
            raise
        self.newest: CheckpointStats | None = None
        if newest:
            self.newest = CheckpointStats(newest.generation, newest.written_at, newest.size, 0)

    def _claim(self, kind: Literal["checkpoints", "weights"]) -> WritableLog:
        """Open a topic for writing, and put the model's name in it."""
        claimed = self._writer.log(self._settings.topic(kind))
        claimed.append([(OWNER_KEY, self._settings.name.encode())])
        return claimed

    def _open_checkpoints(self) -> None:
        self._log = self._claim("checkpoints")
        self.found = Checkpoints(self._log)
        self._checkpoints = CheckpointWriter(self._log, self.found, self._settings.checkpoints.keep)

    def recover(self) -> list[str]:
        """Begin again in the topics that were deleted, after a write failed. Return their names."""
        replaced = self._writer.replaced()
        if not replaced:
            return []
        for stage in (self.checkpointing, self.publishing):
            while stage.backlog:
                with suppress(StreamFtrlError):
                    stage.wait()
        log.error("%s was deleted, and is written again", " and ".join(replaced))
        self._writer.reopen(replaced)
        if self._settings.topic("checkpoints") in replaced:
            self._open_checkpoints()
        if self._settings.topic("weights") in replaced:
            self.publisher.reopen(self._claim("weights"))
        return replaced

    def look_again(self) -> Checkpoints:
        """Return the checkpoints as they are now. `found` has those of the start."""
        self.checkpointing.wait()
        return Checkpoints(self._log)

    def allocate(self, model_bytes: int) -> None:
        """Prepare the memory for a copy of the model, on the checkpoints' thread.

        Most of a copy's time would go to the system's finding pages, while learning stands still.
        """
        size = model_bytes + model_bytes // 50 + 2**20  # the model grows meanwhile
        self.checkpointing.submit(lambda: np.ones(size, np.uint8), then=self._buffers.append)

    def take_buffer(self) -> Bytes | None:
        """Hand over the memory that `allocate` has prepared, if any."""
        return self._buffers.pop() if self._buffers else None

    def save(self, state: State, info: CheckpointInfo) -> None:
        """Write a checkpoint."""
        started = self._clock.monotonic()
        manifest = self._checkpoints.save(state, info, self._clock.now())
        seconds = self._clock.monotonic() - started
        self.newest = CheckpointStats(
            manifest.generation, self._clock.now(), manifest.size, seconds
        )
        log.info("wrote checkpoint %d: %s examples", manifest.generation, f"{info.examples:,}")

    def requests(self) -> tuple[dict[int, Request | None], int]:
        """Return operators' new requests by their offsets, and the offset that was read to.

        This is also how a writer with nothing to write learns that it is fenced.
        """
        self._writer.verify()
        if self._deletion_timer.due() and (replaced := self._writer.replaced()):
            raise StreamFtrlError(f"the topic {replaced[0]} was deleted.")
        return self._checkpoints.requests()

    def close(self) -> None:
        self._writer.close()  # first: it ends the jobs that wait for Kafka
        self.checkpointing.close()
        self.publishing.close()
