"""Finds, loads and writes the checkpoints of a log, and keeps that log bounded.

A checkpoint is all that a trainer needs to go on: a safetensors file in chunks, and then its
manifest. Checkpoints are numbered by *generation*. The newest manifest points to all the others
that are kept, so only the log's tail is scanned.

Entries after the newest valid manifest are *orphans*: a writer crashed before it wrote their
manifest, or that manifest is damaged. The next checkpoint deletes them. A checkpoint that is no
longer kept loses its manifest first and its chunks one checkpoint later, so a reader that has just
found it can still finish.

Operators leave their requests in the same log, where the writer finds them.
"""

import logging
import re
import secrets
from typing import NamedTuple

from msgspec import structs

from stream_ftrl.batches import LogEntry, State, unnest
from stream_ftrl.config.base import DAY, HOUR
from stream_ftrl.config.settings import KeepSettings
from stream_ftrl.errors import DamagedError, StreamFtrlError
from stream_ftrl.model.state import digest
from stream_ftrl.snapshots.log import (
    Log,
    WritableLog,
    backwards,
    owner_of,
    read_chunks,
    write_chunks,
)
from stream_ftrl.snapshots.manifests import (
    MANIFEST,
    REQUEST,
    CheckpointInfo,
    CheckpointManifest,
    Chunks,
    Forgotten,
    KeptCheckpoint,
    Request,
    decode_manifest,
    decode_request,
    encode_manifest,
    manifest_key,
    united,
)
from stream_ftrl.snapshots.tensors import pieces, views

logger = logging.getLogger(__name__)

_KEY = re.compile(rb"manifest/(?P<manifest>\d+)|chunk/\w+/(?P<chunk>\d+)/\d+")
"""The key of a manifest or a chunk. Each group is the generation."""


class Checkpoint(NamedTuple):
    """A checkpoint that has been loaded: its manifest and its arrays."""

    manifest: CheckpointManifest
    state: State

    def forgetting(self, forgotten: Forgotten) -> "Checkpoint":
        """Return it with a note of these features, so that whoever restores it takes them out."""
        info = self.manifest.info
        new = {
            name: list({*keys} - {*info.forgotten.get(name, ())})
            for name, keys in forgotten.items()
        }
        since = united(info.forgotten_since, {name: keys for name, keys in new.items() if keys})
        info = structs.replace(info, forgotten_since=since)
        return self._replace(manifest=structs.replace(self.manifest, info=info))


class Checkpoints:
    """The checkpoints that the log held when this was made."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self.newest: CheckpointManifest | None = None
        self.kept: list[KeptCheckpoint] = []
        """Oldest first."""
        self.orphans: dict[bytes, bool] = {}
        """Our keys after the newest valid manifest, and whether each still has a value."""
        self.last_generation = 0
        """The highest that was ever completed, valid or not."""
        first, stop = log.bounds()
        self._truncated = first > 0
        for offset, key, value in backwards(log, first, stop):
            match = _KEY.fullmatch(key)
            if not match or key in self.orphans:
                continue
            # A chunk shows only that the generation before its own was completed.
            completed = int(match["manifest"]) if match["manifest"] else int(match["chunk"]) - 1
            self.last_generation = max(self.last_generation, completed)
            manifest = decode_manifest(value) if match["manifest"] and value else None
            if manifest:
                self.newest = manifest
                self.kept = [
                    *manifest.kept,
                    KeptCheckpoint(offset, manifest.written_at, manifest.chunks),
                ]
                break
            self.orphans[key] = value is not None

    @property
    def forgotten(self) -> Forgotten:
        """The features that the newest checkpoint has forgotten."""
        return self.newest.info.forgotten if self.newest else {}

    def manifests(self) -> list[CheckpointManifest]:
        """Return the kept manifests that can be read, oldest first."""
        return [manifest for kept in self.kept if (manifest := self._manifest(kept))]

    def find(self, generation: int | None = None) -> CheckpointManifest:
        """Return the manifest of a generation, or the newest. The error lists those there are."""
        for kept in reversed(self.kept):
            if generation in (None, kept.chunks.generation) and (manifest := self._manifest(kept)):
                return manifest
        there = ", ".join(str(manifest.generation) for manifest in self.manifests())
        wanted = "checkpoint" if generation is None else f"checkpoint of generation {generation}"
        if there:
            raise StreamFtrlError(f"there is no {wanted}. These are kept: {there}.")
        raise StreamFtrlError(
            f"there is no {wanted}. "
            "A trainer writes one every checkpoints.interval, and when it stops."
        )

    def load(self, manifest: CheckpointManifest) -> Checkpoint:
        """Read a checkpoint's chunks, and return it. Raises `DamagedError`."""
        entries = self._log.read(manifest.offsets[0], manifest.offsets[-1] + 1)
        chunks = ((key, value) for _, key, value in entries if key not in self.orphans)
        try:
            data = read_chunks(chunks, manifest.chunks.keys(), manifest.size, manifest.crc32)
            _, state = views(data)
        except DamagedError as error:
            raise DamagedError(f"checkpoint {manifest.generation} is damaged: {error}") from None
        return Checkpoint(manifest, state).forgetting(self.forgotten)

    def load_newest(
        self, loaded: Checkpoint | None = None, quiet: bool = False
    ) -> Checkpoint | None:
        """Return the newest checkpoint that is valid, or None if there never was one.

        If that is `loaded`, it is not read again. Damage is logged, unless `quiet`.
        """

        def say(level: int, message: str, *arguments: object) -> None:
            if not quiet:
                logger.log(level, message, *arguments)

        valid = self.newest.generation if self.newest else 0
        if self.last_generation > valid:
            say(
                logging.ERROR,
                "checkpoint %d is damaged: its manifest is lost",
                self.last_generation,
            )
        elif any(self.orphans.values()):
            say(logging.WARNING, "checkpoint %d is incomplete: its writer stopped early", valid + 1)
        for kept in reversed(self.kept):
            try:
                if manifest := self._manifest(kept):
                    return loaded if loaded and loaded.manifest == manifest else self.load(manifest)
            except DamagedError as error:
                say(logging.ERROR, "%s. Falling back to the one before.", error)
        if self.last_generation or self._truncated:
            raise DamagedError(
                "the checkpoints topic has held checkpoints, but none can be read. To start from "
                "nothing, delete the topic or choose another name."
            )
        return None

    def _manifest(self, kept: KeptCheckpoint) -> CheckpointManifest | None:
        """Return a kept checkpoint's manifest, or None if it is deleted or damaged."""
        if kept is self.kept[-1]:
            return self.newest
        if manifest_key(kept.chunks.generation) in self.orphans:
            return None
        entries = list(self._log.read(kept.offset, kept.offset + 1))
        return decode_manifest(entries[0].value or b"") if entries else None


class CheckpointWriter:
    """Writes checkpoints, deletes old ones, and finds requests. For one thread at a time."""

    def __init__(self, log: WritableLog, found: Checkpoints, keep: KeepSettings) -> None:
        newest = found.newest
        self._log = log
        self._keep = keep
        self._writer = secrets.token_hex(4)
        self._generation = found.last_generation
        self._kept = list(found.kept)
        self._promoted = newest.info.promoted if newest else None
        self._to_delete = [key for key, has_value in found.orphans.items() if has_value]
        """The keys that the next checkpoint deletes."""
        self._to_delete += _keys(newest.retired if newest else [])
        self._read_to = newest.info.requests_done if newest else 0
        """How far the log has been searched for requests."""
        self._chunk_offsets = list(newest.offsets) if newest else []
        """What that search can skip."""
        self._request_keys: dict[int, bytes] = {}
        """Of the requests that have been handed out and not yet deleted, by offset."""

    def save(self, state: State, info: CheckpointInfo, now: int) -> CheckpointManifest:
        """Write the next checkpoint. One transaction adds its manifest and deletes what is old."""
        chunks = Chunks(self._writer, self._generation + 1, count=0)
        file = write_chunks(self._log, chunks.key, pieces(state))
        self._chunk_offsets += file.offsets
        if self._kept and info.promoted not in (None, self._promoted):
            self._kept[-1] = structs.replace(self._kept[-1], replaced_by=info.promoted)
        kept = retained(self._kept, self._keep, now)
        manifest = CheckpointManifest(
            written_at=now,
            chunks=structs.replace(chunks, count=len(file.offsets)),
            offsets=file.offsets,
            size=file.size,
            crc32=file.crc32,
            model_digest=digest(unnest("model", state)),
            info=info,
            kept=kept,
            retired=[old.chunks for old in self._kept if old not in kept],
        )
        applied = [offset for offset in self._request_keys if offset < info.requests_done]
        gone = list(self._to_delete)
        gone += [self._request_keys.pop(offset) for offset in applied]
        gone += [manifest_key(old.generation) for old in manifest.retired]
        tombstones = [(key, None) for key in gone]
        entry = manifest_key(manifest.generation), encode_manifest(manifest)
        offset = self._log.append([*tombstones, entry])[-1]
        self._generation = manifest.generation
        self._to_delete = _keys(manifest.retired)
        self._kept = [*kept, KeptCheckpoint(offset, now, manifest.chunks)]
        self._promoted = info.promoted
        return manifest

    def requests(self) -> tuple[dict[int, Request | None], int]:
        """Return the requests since the last call, by offset, and how far the log has been read.

        A request that this release does not understand is None.
        """
        found: dict[bytes, LogEntry] = {}
        first, end = self._log.bounds()
        start = max(first, self._read_to)
        chunks_ahead = [offset for offset in self._chunk_offsets if start <= offset < end]
        for stop in [*chunks_ahead, end]:  # read only between the chunks, which are large
            if start < stop:
                for entry in self._log.read(start, stop):
                    if entry.key.startswith(REQUEST):
                        found[entry.key] = entry
            start = stop + 1
        self._read_to = end
        self._chunk_offsets = [offset for offset in self._chunk_offsets if offset >= end]
        requests = {}
        for entry in found.values():
            if entry.value:
                self._request_keys[entry.offset] = entry.key
                requests[entry.offset] = decode_request(entry.value)
        return requests, end


def checkpoints_owner(log: Log) -> str | None:
    """Return the name of the model that writes the log, or None if it names none."""

    def named_in(entry: LogEntry) -> str | None:
        manifest = entry.key.startswith(MANIFEST) and decode_manifest(entry.value or b"")
        return manifest.info.settings["name"] if manifest else None

    return owner_of(log, named_in)


def retained(earlier: list[KeptCheckpoint], keep: KeepSettings, now: int) -> list[KeptCheckpoint]:
    """Return the checkpoints that stay beside a new one, oldest first.

    They are the most recent, those just before a promotion, and the first of recent hours and days.
    """
    staying = set(earlier[1 - keep.recent :])
    replaced = [kept for kept in reversed(earlier) if kept.replaced_by]
    staying |= set(replaced[: keep.promotions])
    for period, count in ((HOUR, keep.hourly), (DAY, keep.daily)):
        firsts = {kept.written_at // period: kept for kept in reversed(earlier)}
        staying |= {kept for number, kept in firsts.items() if number >= now // period - count + 1}
    return [kept for kept in earlier if kept in staying]


def _keys(retired: list[Chunks]) -> list[bytes]:
    return [chunks.key(index) for chunks in retired for index in range(chunks.count)]
