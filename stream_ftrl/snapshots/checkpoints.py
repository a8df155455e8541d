"""Finds and loads the checkpoints of a log.

A checkpoint is a chunked safetensors file and its manifest. The newest manifest points to all the
others, so only the log's tail is scanned.
"""

import logging
import re
import secrets
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from stream_ftrl.batches import State, unnest
from stream_ftrl.config.base import DAY, HOUR
from stream_ftrl.config.settings import KeepSettings
from stream_ftrl.errors import DamagedError, StreamFtrlError
from stream_ftrl.model.state import digest
from stream_ftrl.snapshots.log import Log, WritableLog, backwards, read_chunks, write_chunks
from stream_ftrl.snapshots.manifests import (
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

_KEY = re.compile(rb"(?:manifest/(\d+)|chunk/\w+/(\d+)/\d+)")


class Checkpoint(NamedTuple):
    manifest: CheckpointManifest
    state: State

    def forgetting(self, forgotten: Forgotten) -> "Checkpoint":
        """Whoever restores the result takes these features out."""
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
        self.strays: dict[bytes, bool] = {}
        """Our keys after the newest sound manifest, and whether each still has a value."""
        self.last_generation = 0
        """The highest that was ever completed, sound or not."""
        first, stop = log.bounds()
        self._truncated = first > 0
        for offset, key, value in backwards(log, first, stop):
            if not (match := _KEY.fullmatch(key)) or key in self.strays:
                continue
            completed = int(match[1]) if match[1] else int(match[2]) - 1
            self.last_generation = max(self.last_generation, completed)
            if match[1] and value and (manifest := decode_manifest(value)):
                self.newest = manifest
                self.kept = [
                    *manifest.kept,
                    KeptCheckpoint(offset, manifest.written_at, manifest.chunks),
                ]
                break
            self.strays[key] = value is not None

    @property
    def forgotten(self) -> Forgotten:
        return self.newest.info.forgotten if self.newest else {}

    def manifests(self) -> list[CheckpointManifest]:
        """Oldest first."""
        return [manifest for kept in self.kept if (manifest := self._manifest(kept))]

    def find(self, generation: int | None = None) -> CheckpointManifest:
        """The manifest of a generation, or the newest."""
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
        entries = self._log.read(manifest.offsets[0], manifest.offsets[-1] + 1)
        chunks = ((key, value) for _, key, value in entries if key not in self.strays)
        try:
            data = read_chunks(chunks, manifest.chunks.keys(), manifest.size, manifest.crc32)
        except DamagedError as error:
            raise DamagedError(f"checkpoint {manifest.generation} is damaged: {error}") from None
        return Checkpoint(manifest, views(data)[1]).forgetting(self.forgotten)

    def load_newest(
        self, loaded: Checkpoint | None = None, quiet: bool = False
    ) -> Checkpoint | None:
        """The newest that is sound, which may be `loaded`. None only if there never was one."""
        say: Callable[..., None] = (lambda *_: None) if quiet else logger.log
        valid = self.newest.generation if self.newest else 0
        if self.last_generation > valid:
            say(
                logging.ERROR,
                "checkpoint %d is damaged: its manifest is lost",
                self.last_generation,
            )
        elif any(self.strays.values()):
            say(logging.WARNING, "checkpoint %d is incomplete: its writer stopped early", valid + 1)
        for kept in self.kept[::-1]:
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
        if kept is self.kept[-1]:
            return self.newest
        if manifest_key(kept.chunks.generation) in self.strays:
            return None
        entries = list(self._log.read(kept.offset, kept.offset + 1))
        return decode_manifest(entries[0].value or b"") if entries else None


# MERGED: Writes checkpoints, keeps their log bounded, and finds the requests that are left in it.


class CheckpointWriter:
    """For one thread at a time."""

    def __init__(self, log: WritableLog, found: Checkpoints, keep: KeepSettings) -> None:
        self._log, self._keep = log, keep
        self._writer = secrets.token_hex(4)
        self._generation, self._kept = found.last_generation, list(found.kept)
        newest = found.newest
        self._promoted = newest.info.promoted if newest else None
        self._to_delete = [key for key, has_value in found.strays.items() if has_value]
        self._to_delete += _keys(newest.retired if newest else [])
        self._read_to = newest.info.requests_done if newest else 0
        self._chunk_offsets = list(newest.offsets) if newest else []
        self._request_keys: dict[int, bytes] = {}

    def save(self, state: State, info: CheckpointInfo, now: int) -> CheckpointManifest:
        chunks = Chunks(self._writer, self._generation + 1, 0)
        offsets, size, crc = write_chunks(self._log, chunks.key, pieces(state))
        self._chunk_offsets += offsets
        if self._kept and info.promoted not in (None, self._promoted):
            self._kept[-1] = structs.replace(self._kept[-1], replaced_by=info.promoted)
        kept = retained(self._kept, self._keep, now)
        manifest = CheckpointManifest(
            written_at=now,
            chunks=Chunks(chunks.writer, chunks.generation, len(offsets)),
            offsets=offsets,
            size=size,
            crc32=crc,
            model_digest=digest(unnest("model", state)),
            info=info,
            kept=kept,
            retired=[old.chunks for old in self._kept if old not in kept],
        )
        applied = [offset for offset in self._request_keys if offset < info.requests_done]
        gone = [*self._to_delete, *map(self._request_keys.pop, applied)]
        gone += [manifest_key(old.generation) for old in manifest.retired]
        entry = manifest_key(manifest.generation), encode_manifest(manifest)
        *_, offset = self._log.append([*((key, None) for key in gone), entry])
        self._generation, self._to_delete = manifest.generation, _keys(manifest.retired)
        self._kept = [*kept, KeptCheckpoint(offset, now, manifest.chunks)]
        self._promoted = info.promoted
        return manifest

    def requests(self) -> tuple[dict[int, Request | None], int]:
        """The requests since the last call, by offset, and how far the log has been read."""
        found: dict[bytes, tuple[int, bytes | None]] = {}
        first, end = self._log.bounds()
        start = max(first, self._read_to)
        for stop in [*(offset for offset in self._chunk_offsets if start <= offset < end), end]:
            for offset, key, value in self._log.read(start, stop) if start < stop else ():
                if key.startswith(REQUEST):
                    found[key] = offset, value
            start = stop + 1
        self._read_to = end
        self._chunk_offsets = [offset for offset in self._chunk_offsets if offset >= end]
        self._request_keys |= {offset: key for key, (offset, value) in found.items() if value}
        return {offset: decode_request(value) for offset, value in found.values() if value}, end


def retained(earlier: list[KeptCheckpoint], keep: KeepSettings, now: int) -> list[KeptCheckpoint]:
    """Which checkpoints stay beside a new one."""
    staying = set(earlier[1 - keep.recent :])
    replaced = [kept for kept in reversed(earlier) if kept.replaced_by]
    staying |= set(replaced[: keep.promotions])
    for period, count in ((HOUR, keep.hourly), (DAY, keep.daily)):
        firsts = {kept.written_at // period: kept for kept in reversed(earlier)}
        staying |= {kept for number, kept in firsts.items() if number >= now // period - count + 1}
    return [kept for kept in earlier if kept in staying]


def _keys(retired: list[Chunks]) -> list[bytes]:
    return [chunks.key(index) for chunks in retired for index in range(chunks.count)]
