"""Where the current model comes from: one fixed version, a topic, or files that are mapped.

Mapped files let several processes share one copy of a version. One process follows the topic and
calls `store_mapped`, and each of the others has a `MappedSource`. One file has the header and all
that changes from version to version. It names a file for the base of each large table, which is
written only when it is new.
"""

import logging
import mmap
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from stream_ftrl.batches import Blobs, State, nest, unnest
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.serving.served_model import ServedModel
from stream_ftrl.snapshots.tensors import pieces, views
from stream_ftrl.snapshots.weights.file import Header, Version, decode, encode
from stream_ftrl.snapshots.weights.log import WeightsReader
from stream_ftrl.snapshots.weights.rows import EMPTY, Indexed, Layers, Rows
from stream_ftrl.snapshots.weights.sorted_weights import LAYERED, NO_HISTORY, SortedWeights
from stream_ftrl.sources.kafka.client import connect
from stream_ftrl.sources.kafka.log import TopicLog
from stream_ftrl.sources.kafka.topics import Cluster

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5  # a look costs the broker two requests, for each of many scorers
_STAT_SECONDS = 0.05
_RETRY_SECONDS = 1.0
_SMALL_TABLES = ("corrections", "evidence")


def _ready(version: Version) -> ServedModel:
    """Return a version's model, with its tables made and its kernels loaded before any request."""
    model = ServedModel(version)
    model.predict(model.as_logged.events(Blobs.of([b"{}"])))
    return model


class ModelSource:
    """Holds the current model, which here never changes.

    Read `model` once for each request, which then has one version from start to end.
    """

    def __init__(self, version: Version) -> None:
        self.model = _ready(version)

    @property
    def age(self) -> float:
        """The seconds since the current version was published."""
        return time.time() - self.model.header.published_at / 1000

    def close(self) -> None:
        """Stop following. The last model can still be used."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a weights file, which later releases read too."""
        return _unpickled, (encode(Version(self.model.header, self.model.weights)),)


def _unpickled(file: bytes) -> ModelSource:
    return ModelSource(decode(np.frombuffer(file, np.uint8)))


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

    def __reduce__(self) -> tuple[Any, ...]:
        raise StreamFtrlError(
            "a scorer that follows a topic cannot be pickled or copied. Make one in each process, "
            "or `save` its present version."
        )

    def _keep_up(self, newest: Callable[[], Version | None], pause: float) -> None:
        failing = False
        while not self._closed.wait(_RETRY_SECONDS if failing else pause):
            header = self.model.header
            try:
                if (version := newest()) and version.header is not header:
                    self.model = _ready(version)
                failing = False
            except Exception as error:  # serving must go on, whatever has failed
                if not (failing or self._closed.is_set()):
                    log.warning("keeping version %d of the weights: %s", header.version, error)
                failing = True


class FollowingSource(_ChangingSource):
    """Follows a weights topic, and first waits up to `timeout` seconds for a version.

    `keep` is that of `WeightsReader`.
    """

    def __init__(
        self,
        topic: str,
        kafka: Mapping[str, Any],
        timeout: float,
        keep: Callable[[Version], Version] = lambda same: same,
    ) -> None:
        connect(kafka)
        self._log = TopicLog(kafka, topic)
        deadline = time.monotonic() + timeout
        self._reader = WeightsReader(self._log, keep)
        cluster = Cluster(kafka)
        try:
            while not (cluster.partition_count(topic) and (first := self._newest())):
                if time.monotonic() > deadline:
                    raise StreamFtrlError(f"no weights have been published to {topic} yet.")
                time.sleep(_POLL_SECONDS)
        except BaseException:
            self._log.close()
            raise
        for rows in (EMPTY, NO_HISTORY):  # or the first delta would compile kernels among requests
            rows.updated(rows)
        super().__init__(first, self._newest, _POLL_SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._log.close()  # which ends a read that waits for the broker
        super().close()

    def _newest(self) -> Version | None:
        served = self._reader.poll()
        return served.version if served else None


class MappedSource(_ChangingSource):
    """Maps each version that another process stores at this path."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._mapped_stamp = (0, 0)
        self._version: Version | None = None
        super().__init__(self._newest(), self._newest, _STAT_SECONDS)

    def _newest(self) -> Version:
        while (stamp := self._stamp()) != self._mapped_stamp or self._version is None:
            try:
                self._version = load_mapped(self._path, self._version)
                self._mapped_stamp = stamp
            except FileNotFoundError:
                if self._stamp() == stamp:  # or else a newer version has just replaced it
                    raise
        return self._version

    def _stamp(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_ino, status.st_mtime_ns


def store_mapped(version: Version, path: Path) -> Version:
    """Write a version's files, and return it as mapped, so that the caller can drop its copy."""
    needed = _files_of(path)  # on failure, since what is half done would keep a full disk full
    try:
        needed = _write_version(version, path)
    finally:
        for file in _files_of(path) - needed:
            file.unlink()  # whoever has mapped it keeps it
    return load_mapped(path, version)


def _write_version(version: Version, path: Path) -> set[Path]:
    """Write a version, and any of its bases that has no file yet. Return the bases' files."""
    header = version.header
    weights = version.weights.layered()
    arrays: State = {"bias": np.array([weights.bias])}
    notes = {"header": header.text(has_corrections=False, has_overflow=False).decode()}
    for name in LAYERED:
        layers = getattr(weights, name)
        file = layers.file
        if not file:
            file = path.with_name(f"{path.name}.{secrets.token_hex(8)}.base")
            _write(file, pieces(layers.base._asdict()))
        notes[name] = file.name
        arrays |= nest(name, layers.top._asdict())
    for name in _SMALL_TABLES:
        arrays |= nest(name, getattr(weights, name)._asdict())
    _write(path, pieces(arrays, notes))
    return {path.with_name(notes[name]) for name in LAYERED}


def _files_of(path: Path) -> set[Path]:
    return {file for file in path.parent.iterdir() if file.name.startswith(f"{path.name}.")}


def load_mapped(path: Path, previous: Version | None = None) -> Version:
    """Map the version at a path. A base that `previous` has too is not mapped again.

    Raises `FileNotFoundError` if a newer version replaces it meanwhile.
    """
    notes, arrays = _mapped(path)

    def layers(name: str) -> Layers:
        file = path.with_name(notes[name])
        top = Indexed(**unnest(name, arrays))
        old = getattr(previous.weights, name) if previous else None
        if isinstance(old, Layers) and old.file == file:
            return replace(old, top=top)
        _, base = _mapped(file)
        return Layers(Indexed(**base), top, file)

    weights = SortedWeights(
        bias=float(arrays["bias"][0]),
        linear=layers("linear"),
        factors=layers("factors"),
        corrections=Rows(**unnest("corrections", arrays)),
        evidence=Rows(**unnest("evidence", arrays)),
        history=layers("history"),
    )
    return Version(Header.parse(msgspec.json.decode(notes["header"])), weights)


def _write(path: Path, parts: Iterable[memoryview]) -> None:
    unfinished = path.with_name(f"{path.name}.part")
    with unfinished.open("wb") as file:
        file.writelines(parts)
    unfinished.replace(path)


def _mapped(path: Path) -> tuple[dict[str, str], State]:
    with path.open("rb") as file:
        return views(np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8))
