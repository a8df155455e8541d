"""Versions of the weights as entries of a log, and the reader that follows them.

A version is a weights file cut into chunks, keyed `chunk/VERSION/INDEX`, and after them a manifest,
keyed `version/VERSION`. Chunks mean nothing without their manifest. A *chain* is a full version
and the deltas that follow it. Every manifest holds the offset at which its chain starts, and the
last manifest in the log is what is being served. So a reader that is new, or has missed a delta,
looks at the end of the log and reads one chain.
"""

import logging
import re
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import msgspec

from stream_ftrl.batches import LogEntry
from stream_ftrl.errors import DamagedError, NewerFormatError
from stream_ftrl.snapshots.log import ChunkAssembler, Log, backwards, owner_of
from stream_ftrl.snapshots.tensors import refuse_newer
from stream_ftrl.snapshots.weights.file import FORMAT, UnknownRequirementError, Version, decode
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights

logger = logging.getLogger(__name__)

_MANIFEST = b"version/"
_CHUNK = b"chunk/"
_CHUNK_KEY = re.compile(rb"chunk/(?P<version>\d+)/(?P<index>\d+)")
_MOST_UNAPPLIED = 2**26  # bytes of deltas that a reader collects before it applies them
_TOO_NEW = NewerFormatError, UnknownRequirementError


SliceHistory: TypeAlias = dict[int, tuple[float, float]]
"""By a slice's key: its clicked impressions and its others, counted with decay."""


class Jump(msgspec.Struct, frozen=True):
    """A sudden change in a slice's click rate."""

    since: int
    """The watermark at which it was found."""
    rate: float
    """The click rate before it."""


class TrafficProfile(msgspec.Struct, frozen=True):
    """What the traffic was like when a version passed the gate."""

    past: SliceHistory = {}
    jumps: dict[int, Jump] = {}
    held: dict[int, float] = {}
    """By a slice's key: the correction that holds its rate."""


class WeightsManifest(msgspec.Struct, frozen=True, kw_only=True):
    """The entry that completes a version. `chunks`, `size` and `crc32` are of its file."""

    format: int = FORMAT
    version: int
    parent: int | None
    """The version that a delta changes. None in a full version."""
    parent_crc32: int | None
    """Tells the parent from a version of the same number in a topic that was made again."""
    start: int
    """The offset of the first chunk of the chain's full version."""
    chunks: int
    size: int
    crc32: int
    published_at: int
    clock: int | None
    """The watermark: the event time that learning had reached."""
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


def manifest_in(entry: LogEntry) -> WeightsManifest | None:
    """Return the entry's manifest, or None if it holds none or a damaged one."""
    if entry.value is None or not entry.key.startswith(_MANIFEST):
        return None
    try:
        refuse_newer(entry.value, FORMAT, "weights")
        return msgspec.json.decode(entry.value, type=WeightsManifest)
    except (msgspec.DecodeError, UnicodeDecodeError):
        logger.warning("the weights topic has a damaged manifest at offset %d", entry.offset)
        return None


def weights_owner(log: Log) -> str | None:
    """Return the log's owner: empty if its versions name nobody, and None if it has nothing."""

    def named_in(entry: LogEntry) -> str | None:
        manifest = manifest_in(entry)
        return manifest.owner if manifest else None

    return owner_of(log, named_in)


def scan_log(log: Log) -> tuple[list[WeightsManifest], set[bytes]]:
    """Read the whole log for its manifests, oldest first, and the keys that have no tombstone."""
    live: dict[bytes, WeightsManifest | None] = {}
    for entry in log.read(*log.bounds()):
        live.pop(entry.key, None)
        if entry.value is not None and entry.key.startswith((_MANIFEST, _CHUNK)):
            live[entry.key] = manifest_in(entry)
    return [manifest for manifest in live.values() if manifest], set(live)


def list_versions(log: Log) -> list[WeightsManifest]:
    """Return the versions that can be pinned, oldest first: those whose chains are whole."""
    manifests, live = scan_log(log)
    whole: dict[int, WeightsManifest] = {}
    for manifest in manifests:
        chunks = {chunk_key(manifest.version, index) for index in range(manifest.chunks)}
        if chunks <= live and (manifest.parent is None or manifest.parent in whole):
            whole[manifest.version] = manifest
    return list(whole.values())


def newest_manifest(log: Log, first: int, stop: int) -> WeightsManifest | None:
    """Return the last valid manifest between two offsets, or None."""
    return next(filter(None, map(manifest_in, backwards(log, first, stop))), None)


class WeightsReader:
    """Keeps up with a log. `served` only ever moves to a version that is whole."""

    def __init__(self, log: Log, keep: Callable[[Version], Version] = lambda same: same) -> None:
        """What `keep` makes of each new version is served in its place."""
        self._log = log
        self._keep = keep
        self._kept: WeightsManifest | None = None
        """Of the last version that `keep` was given."""
        self._position: int | None = None
        """The offset at which the last poll stopped."""
        self._file = ChunkAssembler()
        """The chunks that have come so far of the version `_file_version`."""
        self._file_version = 0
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
        """Return an earlier version, or None if its chain is no longer whole."""
        first, stop = self._log.bounds()
        self._read(max(first, manifest.start), stop, until=manifest)
        return self.served if self.served and self.served.manifest == manifest else None

    def _read_on(self, first: int, stop: int) -> bool:
        """Read on from the last poll. Return False if the newest chain must be found instead."""
        if self._position is None or not first <= self._position <= stop:
            return False
        before = self.newest
        try:
            self._read(self._position, stop)
        except _TOO_NEW:
            return False  # a later chain may do without what is new
        return self.newest == before or not self._is_behind()

    def _is_behind(self) -> bool:
        """Return whether the newest manifest is of another version than the served one."""
        return self.newest != (self.served.manifest if self.served else None)

    def _find_chain(self, first: int, stop: int) -> None:
        """Read the chain of the newest manifest. If it is damaged, serve an older one."""
        self._file = ChunkAssembler()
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
        """Read a range of offsets, or as far as `until`, and serve the last version that is whole.

        `served` and `newest` change only at the end, so that a failed read can be repeated.
        """
        tip = self.served  # the last whole version, of which only manifest and header are used
        newest = self.newest
        base = tip.version.weights if tip else None  # with `deltas`, it makes the tip's weights
        deltas: list[SortedWeights] = []
        delta_bytes = 0
        entries = self._log.read(start, stop) if start < stop else ()
        for entry in entries:
            chunk = _CHUNK_KEY.fullmatch(entry.key)
            if chunk and entry.value is not None:
                self._add_chunk(int(chunk["version"]), int(chunk["index"]), entry.value)
            elif manifest := manifest_in(entry):
                newest = manifest
                if version := self._assemble(manifest, tip.manifest if tip else None):
                    tip = PublishedVersion(manifest, version)
                    if manifest.parent is None:
                        base = version.weights.layered()
                        deltas = []
                        delta_bytes = 0
                    else:
                        deltas.append(version.weights)
                        delta_bytes += manifest.size
                    if base and delta_bytes > _MOST_UNAPPLIED:
                        base = base.updated(deltas)
                        deltas = []
                        delta_bytes = 0
                if manifest == until:
                    break
        if tip and base and tip is not self.served:
            version = Version(tip.version.header, base.updated(deltas))
            self.served = PublishedVersion(tip.manifest, version)
        self.newest = newest

    def _add_chunk(self, version: int, index: int, chunk: bytes) -> None:
        """Add a chunk to its version's file, and drop any other version's, which was abandoned."""
        if version != self._file_version:
            self._file = ChunkAssembler()
            self._file_version = version
        self._file.add(index, chunk)

    def _assemble(self, manifest: WeightsManifest, tip: WeightsManifest | None) -> Version | None:
        """Return the manifest's file, decoded, or None if it is damaged or cannot follow `tip`."""
        file = self._file
        self._file = ChunkAssembler()
        follows = tip and (tip.version, tip.crc32) == (manifest.parent, manifest.parent_crc32)
        if not (manifest.parent is None or follows):
            return None
        try:
            return decode(file.finish(manifest.size, manifest.crc32))
        except DamagedError as error:
            logger.warning("version %d of the weights is damaged: %s", manifest.version, error)
            return None
