"""Where the current model comes from: one fixed version, a topic, or files that are mapped."""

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
from stream_ftrl.snapshots.weights.file import Header, Version
from stream_ftrl.snapshots.weights.log import WeightsReader
from stream_ftrl.snapshots.weights.rows import EMPTY, Indexed, Layers, Rows
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from stream_ftrl.sources.kafka.client import connect
from stream_ftrl.sources.kafka.log import TopicLog
from stream_ftrl.sources.kafka.topics import Cluster

log = logging.getLogger(__name__)

# MERGED: A version as files that several processes map, so that they share one copy of it.
#
# One file has the header and all that changes from version to version. It names a file for the base
# of the linear weights, and one for that of the factors, which are written only when they are new.

_LARGE, _SMALL = ("linear", "factors"), ("corrections", "evidence")


def store_mapped(version: Version, path: Path) -> Version:
    """Returns the version as it is mapped, so that the caller can drop its own copy."""
    needed = _files_of(path)  # on failure, since what is half done would keep a full disk full
    try:
        needed = _write_version(version, path)
    finally:
        for file in _files_of(path) - needed:
            file.unlink()  # whoever has mapped it keeps it
    return load_mapped(path, version)


def _write_version(version: Version, path: Path) -> set[Path]:
    """Returns the files of its bases."""
    header, weights = version.header, version.weights.layered()
    arrays: State = {"bias": np.array([weights.bias])}
    notes = {"header": header.text(has_corrections=False, has_overflow=False).decode()}
    for name in _LARGE:
        layers = getattr(weights, name)
        if not (file := layers.file):
            file = path.with_name(f"{path.name}.{secrets.token_hex(8)}.base")
            _write(file, pieces(layers.base._asdict()))
        notes[name] = file.name
        arrays |= nest(name, layers.top._asdict())
    for name in _SMALL:
        arrays |= nest(name, getattr(weights, name)._asdict())
    _write(path, pieces(arrays, notes))
    return {path.with_name(notes[name]) for name in _LARGE}


def _files_of(path: Path) -> set[Path]:
    return {file for file in path.parent.iterdir() if file.name.startswith(f"{path.name}.")}


def load_mapped(path: Path, previous: Version | None = None) -> Version:
    """Raises `FileNotFoundError` if a newer version replaces it meanwhile."""
    (notes, arrays), large = _mapped(path), []
    for name in _LARGE:
        file, top = path.with_name(notes[name]), Indexed(**unnest(name, arrays))
        old = previous and getattr(previous.weights, name)
        if isinstance(old, Layers) and old.file == file:
            large.append(replace(old, top=top))
        else:
            large.append(Layers(Indexed(**_mapped(file)[1]), top, file))
    corrections, evidence = (Rows(**unnest(name, arrays)) for name in _SMALL)
    weights = SortedWeights(float(arrays["bias"][0]), large[0], large[1], corrections, evidence)
    return Version(Header.parse(msgspec.json.decode(notes["header"])), weights)


def _write(path: Path, parts: Iterable[memoryview]) -> None:
    with (unfinished := path.with_name(f"{path.name}.part")).open("wb") as file:
        file.writelines(parts)
    unfinished.replace(path)


def _mapped(path: Path) -> tuple[dict[str, str], State]:
    with path.open("rb") as file:
        return views(np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8))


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
                self._version, self._mapped_stamp = load_mapped(self._path, self._version), stamp
            except FileNotFoundError:
                if self._stamp() == stamp:  # or else a newer version has just replaced it
                    raise
        return self._version

    def _stamp(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_ino, status.st_mtime_ns
