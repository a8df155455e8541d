"""Where the current model comes from: one fixed version, a topic, or files that are mapped."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from stream_ftrl.batches import Blobs
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.kafka.client import connect
from stream_ftrl.kafka.log import TopicLog
from stream_ftrl.kafka.topics import Cluster
from stream_ftrl.scoring.served_model import ServedModel
from stream_ftrl.weights import mapped
from stream_ftrl.weights.file import Version
from stream_ftrl.weights.log import WeightsReader
from stream_ftrl.weights.tables import EMPTY

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5  # a look costs the broker two requests, for each of many scorers
_STAT_SECONDS = 0.05


class ModelSource:
    """Read `model` once for each request, which then has one version from start to end."""

    def __init__(self, version: Version) -> None:
        self.model = ServedModel(version)
        self.model.predict(Blobs.of([b"{}"]))  # loads the kernels before the first request does

    @property
    def age(self) -> float:
        return time.time() - self.model.header.published_at / 1000

    def close(self) -> None:
        """The last model can still be used."""


class _ChangingSource(ModelSource):
    """Keeps up in a thread. `newest` gives the same version until there is another."""

    def __init__(self, first: Version, newest: Callable[[], Version | None], pause: float) -> None:
        super().__init__(first)
        self._closed = threading.Event()
        self._thread = threading.Thread(
            target=self._keep_up, args=(newest, pause), name="scorer", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _keep_up(self, newest: Callable[[], Version | None], pause: float) -> None:
        failing = False
        while not self._closed.wait(1.0 if failing else pause):
            header = self.model.header
            try:
                if (version := newest()) and version.header is not header:
                    self.model = ServedModel(version)
                failing = False
            except Exception as error:  # serving must go on, whatever has failed
                if not (failing or self._closed.is_set()):
                    log.warning("keeping version %d of the weights: %s", header.version, error)
                failing = True


class FollowingSource(_ChangingSource):
    """Waits up to `timeout` seconds for a version. `keep` is that of `WeightsReader`."""

    def __init__(
        self,
        topic: str,
        kafka: Mapping[str, Any],
        timeout: float,
        keep: Callable[[Version], Version] = lambda same: same,
    ) -> None:
        connect(kafka)
        self._log, deadline = TopicLog(kafka, topic), time.monotonic() + timeout
        self._reader, cluster = WeightsReader(self._log, keep), Cluster(kafka)
        try:
            while not (cluster.partition_count(topic) and (first := self._newest())):
                if time.monotonic() > deadline:
                    raise StreamFtrlError(f"no weights have been published to {topic} yet.")
                time.sleep(_POLL_SECONDS)
        except BaseException:
            self._log.close()
            raise
        EMPTY.updated(EMPTY)  # or the first delta would compile a kernel among requests
        super().__init__(first, self._newest, _POLL_SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._log.close()  # which ends a read that waits for the broker
        super().close()

    def _newest(self) -> Version | None:
        return served.version if (served := self._reader.poll()) else None


class MappedSource(_ChangingSource):
    """Maps each version that another process stores at this path."""

    def __init__(self, path: Path) -> None:
        self._path, self._mapped_stamp = path, (0, 0)
        self._version: Version | None = None
        super().__init__(self._newest(), self._newest, _STAT_SECONDS)

    def _newest(self) -> Version:
        while (stamp := self._stamp()) != self._mapped_stamp or self._version is None:
            try:
                self._version, self._mapped_stamp = mapped.load(self._path, self._version), stamp
            except FileNotFoundError:
                if self._stamp() == stamp:  # or else a newer version has just replaced it
                    raise
        return self._version

    def _stamp(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_ino, status.st_mtime_ns
