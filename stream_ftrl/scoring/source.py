"""Where the current model comes from: one fixed version, or a topic that is followed."""

import logging
import threading
import time
from collections.abc import Mapping
from typing import Any

from stream_ftrl.batches import Blobs
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.kafka.client import connect
from stream_ftrl.kafka.log import TopicLog
from stream_ftrl.kafka.topics import Cluster
from stream_ftrl.scoring.served_model import ServedModel
from stream_ftrl.weights.file import Version
from stream_ftrl.weights.log import WeightsReader
from stream_ftrl.weights.tables import EMPTY

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5  # a look costs the broker two requests, for each of many scorers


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


class FollowingSource(ModelSource):
    """Waits up to `timeout` seconds for a version, then keeps up in a thread."""

    def __init__(self, topic: str, kafka: Mapping[str, Any], timeout: float) -> None:
        connect(kafka)
        self._log, deadline = TopicLog(kafka, topic), time.monotonic() + timeout
        self._reader, cluster = WeightsReader(self._log), Cluster(kafka)
        try:
            while not (cluster.partition_count(topic) and (served := self._reader.poll())):
                if time.monotonic() > deadline:
                    raise StreamFtrlError(f"no weights have been published to {topic} yet.")
                time.sleep(_POLL_SECONDS)
        except BaseException:
            self._log.close()
            raise
        super().__init__(served.version)
        EMPTY.updated(EMPTY)  # or the first delta would compile a kernel among requests
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_up, name="scorer", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._log.close()
        self._thread.join()

    def _keep_up(self) -> None:
        failing = False
        while not self._closed.wait(1.0 if failing else _POLL_SECONDS):
            header = self.model.header
            try:
                served = self._reader.poll()
                if served and served.version.header is not header:
                    self.model = ServedModel(served.version)
                failing = False
            except Exception as error:  # serving must go on, whatever has failed
                if not (failing or self._closed.is_set()):
                    log.warning("keeping version %d of the weights: %s", header.version, error)
                failing = True
