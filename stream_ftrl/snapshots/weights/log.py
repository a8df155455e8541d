"""Versions of the weights as entries of a log, and the reader that follows them.

A version is a weights file cut into chunks, keyed `chunk/VERSION/INDEX`, and after them a manifest,
keyed `version/VERSION`. Chunks mean nothing without their manifest. A *chain* is a full version
and the deltas that follow it. Every manifest holds the offset at which its chain starts, and the
last manifest in the log is what is being served. So a reader that is new, or has missed a delta,
looks at the end of the log and reads one chain.
"""

import logging
import re
import zlib
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from stream_ftrl.batches import Entry
from stream_ftrl.errors import DamagedError, NewerFormatError
from stream_ftrl.snapshots.log import CHUNK_BYTES, Log, backwards, owner_of
from stream_ftrl.snapshots.tensors import refuse_newer
from stream_ftrl.snapshots.weights.file import FORMAT, UnknownRequirementError, Version, decode
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights

logger = logging.getLogger(__name__)

_MANIFEST, _CHUNK = b"version/", b"chunk/"
_CHUNK_KEY = re.compile(rb"chunk/(\d+)/(\d+)")
_MOST_UNAPPLIED = 2**26  # bytes of deltas
_TOO_NEW = NewerFormatError, UnknownRequirementError


Past: TypeAlias = dict[int, tuple[float, float]]
"""By a slice's key: its clicked impressions and its others, of which the older have faded."""


class Jump(msgspec.Struct, frozen=True):
    """Of a slice's click rate."""

    since: int
    rate: float
    """What it was before."""
    flood: bool = False


class TrafficProfile(msgspec.Struct, frozen=True):
    """What the traffic was like when a version passed the gate. None is unknown."""

    click_rate: float | None = None
    coverage: float | None = None
    past: Past = {}
    jumps: dict[int, Jump] = {}
    held: dict[int, float] = {}
    """By a slice's key: the correction that holds its rate."""


class WeightsManifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    version: int
    parent: int | None
    parent_crc32: int | None
    """Tells the parent from a version of the same number in a topic that was made again."""
    start: int
    """The offset of the first chunk of the chain's full version."""
    chunks: int
    size: int
    crc32: int
    published_at: int
    clock: int | None
    examples: int
    pinned: int | None = None
    """The earlier version that this one is a copy of."""
    traffic: TrafficProfile = TrafficProfile()
    owner: str = ""
    """The model's name. The first release wrote none."""
    fresh: bool = False
    """Whether its corrections include the fresh layer's."""


class PublishedVersion(NamedTuple):
    """A version with its deltas applied."""

    manifest: WeightsManifest
    version: Version


def manifest_key(version: int) -> bytes:
    return b"%s%d" % (_MANIFEST, version)


def chunk_key(version: int, index: int) -> bytes:
    return b"%s%d/%d" % (_CHUNK, version, index)


def manifest_in(entry: Entry) -> WeightsManifest | None:
    if entry.value is None or not entry.key.startswith(_MANIFEST):
        return None
    try:
        refuse_newer(entry.value, FORMAT, "weights")
        return msgspec.json.decode(entry.value, type=WeightsManifest)
    except (msgspec.DecodeError, UnicodeDecodeError):
        logger.warning("the weights topic has a damaged manifest at offset %d", entry.offset)
        return None


def weights_owner(log: Log) -> str | None:
    """Empty if the log has versions that name nobody, and None if it has nothing."""
    return owner_of(log, lambda entry: found.owner if (found := manifest_in(entry)) else None)


def take_stock(log: Log) -> tuple[list[WeightsManifest], set[bytes]]:
    """Read the whole log for its manifests, oldest first, and the keys that have no tombstone."""
    live: dict[bytes, WeightsManifest | None] = {}
    for entry in log.read(*log.bounds()):
        live.pop(entry.key, None)
        if entry.value is not None and entry.key.startswith((_MANIFEST, _CHUNK)):
            live[entry.key] = manifest_in(entry)
    return [manifest for manifest in live.values() if manifest], set(live)


def list_versions(log: Log) -> list[WeightsManifest]:
    """The versions that can be pinned, oldest first. The last is being served."""
    return take_stock(log)[0]


def newest_manifest(log: Log, first: int, stop: int) -> WeightsManifest | None:
    return next(filter(None, map(manifest_in, backwards(log, first, stop))), None)


class WeightsReader:
    """Keeps up with a log. `served` only ever moves to a version that is whole."""

    def __init__(self, log: Log, keep: Callable[[Version], Version] = lambda same: same) -> None:
        """What `keep` makes of each new version is served in its place."""
        self._log, self._keep = log, keep
        self._kept: WeightsManifest | None = None
        self._position: int | None = None
        self._file, self._file_version = bytearray(), 0
        """What has come of the next version."""
        self.served: PublishedVersion | None = None
        self.newest: WeightsManifest | None = None
        """The last manifest read. It differs from the served one while its chain is damaged."""

    def poll(self, until: int | None = None) -> PublishedVersion | None:
        """Read what is new, or as much as lies before an offset, and return the served version."""
        first, stop = self._log.bounds()
        stop = stop if until is None else min(stop, until)
        try:
            if not self._read_on(first, stop):
                self._find_chain(first, stop)
        except _TOO_NEW:
            self._position = stop  # or every poll would fetch that version again
            raise
        self._position = stop
        if self.served and self.served.manifest != self._kept:
            self.served = self.served._replace(version=self._keep(self.served.version))
            self._kept = self.served.manifest
        return self.served

    def load(self, manifest: WeightsManifest) -> PublishedVersion | None:
        """An earlier version, or None if its chain is no longer whole."""
        first, stop = self._log.bounds()
        self._read(max(first, manifest.start), stop, until=manifest)
        return self.served if self.served and self.served.manifest == manifest else None

    def _read_on(self, first: int, stop: int) -> bool:
        """Read on from the last poll. False if the newest chain must be looked for instead."""
        if self._position is None or not first <= self._position <= stop:
            return False
        before = self.newest
        try:
            self._read(self._position, stop)
        except _TOO_NEW:
            return False  # a later chain may do without what is new
        return self.newest == before or not self._is_behind()

    def _is_behind(self) -> bool:
        return self.newest != (self.served and self.served.manifest)

    def _find_chain(self, first: int, stop: int) -> None:
        self._file = bytearray()
        newest = newest_manifest(self._log, first, stop)
        had = self.served
        # Without a manifest, the chunks of a first version may be on their way.
        self._read(max(first, newest.start) if newest else first, stop)
        if newest and self.served is None:
            self._read(first, stop)
        if had and self.served and self._is_behind():
            self.served = max(had, self.served, key=lambda served: served.manifest.published_at)
        if newest and self._is_behind():
            logger.error(
                "version %d of the weights cannot be read: its chain is damaged or incomplete. "
                "Keeping %s until the next full version.",
                newest.version,
                f"version {self.served.manifest.version}" if self.served else "none",
            )

    def _read(self, start: int, stop: int, until: WeightsManifest | None = None) -> None:
        tip, newest = self.served, self.newest  # kept aside, so that a failed read can be repeated
        base = tip.version.weights if tip else None
        deltas, unapplied = list[SortedWeights](), 0
        for entry in self._log.read(start, stop) if start < stop else ():
            if entry.value is not None and (chunk := _CHUNK_KEY.fullmatch(entry.key)):
                self._append(int(chunk[1]), int(chunk[2]), entry.value)
            elif manifest := manifest_in(entry):
                newest = manifest
                if version := self._assemble(manifest, tip and tip.manifest):
                    tip = PublishedVersion(manifest, version)
                    if manifest.parent is None:
                        base, deltas, unapplied = version.weights.layered(), [], 0
                    else:
                        deltas, unapplied = [*deltas, version.weights], unapplied + manifest.size
                    if base and unapplied > _MOST_UNAPPLIED:
                        base, deltas, unapplied = base.updated(deltas), [], 0
                if manifest == until:
                    break
        if tip and base and tip is not self.served:
            version = Version(tip.version.header, base.updated(deltas))
            self.served = PublishedVersion(tip.manifest, version)
        self.newest = newest

    def _append(self, version: int, index: int, chunk: bytes) -> None:
        """Chunks come in order, and again from the first after a writer's crash."""
        if version != self._file_version:
            self._file, self._file_version = bytearray(), version
        if len(self._file) >= index * CHUNK_BYTES:
            self._file[index * CHUNK_BYTES :] = chunk

    def _assemble(self, manifest: WeightsManifest, tip: WeightsManifest | None) -> Version | None:
        """The manifest's file, if it is whole and can follow `tip`."""
        file, self._file = self._file, bytearray()
        follows = tip and (tip.version, tip.crc32) == (manifest.parent, manifest.parent_crc32)
        if not (manifest.parent is None or follows):
            return None
        try:
            if len(file) < manifest.size:
                raise DamagedError("some of its chunks are missing")
            if zlib.crc32(file) != manifest.crc32:
                raise DamagedError("its checksum is wrong")
            return decode(np.frombuffer(file, np.uint8))
        except DamagedError as error:
            logger.warning("version %d of the weights is damaged: %s", manifest.version, error)
            return None
