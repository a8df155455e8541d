"""Writes checkpoints, keeps their log bounded, and finds the requests that are left in it."""

import secrets

from msgspec import structs

from stream_ftrl.batches import State, unnest
from stream_ftrl.config.base import DAY, HOUR
from stream_ftrl.config.checkpoints import KeepSettings
from stream_ftrl.model.state import digest
from stream_ftrl.store.checkpoints import Checkpoints
from stream_ftrl.store.chunks import write_chunks
from stream_ftrl.store.formats import pieces
from stream_ftrl.store.log import WritableLog
from stream_ftrl.store.manifests import (
    REQUEST,
    CheckpointInfo,
    CheckpointManifest,
    Chunks,
    KeptCheckpoint,
    Request,
    decode_request,
    encode_manifest,
    manifest_key,
)


class CheckpointWriter:
    """For one thread at a time."""

    def __init__(self, log: WritableLog, found: Checkpoints, keep: KeepSettings) -> None:
        self._log, self._keep = log, keep
        self._writer = secrets.token_hex(4)
        self._generation, self._kept = found.last_generation, list(found.kept)
        newest = found.newest
        self._promoted = newest.info.promoted if newest else None
        self._doomed = [key for key, has_value in found.strays.items() if has_value]
        self._doomed += _keys(newest.retired if newest else [])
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
        gone = [*self._doomed, *map(self._request_keys.pop, applied)]
        gone += [manifest_key(old.generation) for old in manifest.retired]
        entry = manifest_key(manifest.generation), encode_manifest(manifest)
        *_, offset = self._log.append([*((key, None) for key in gone), entry])
        self._generation, self._doomed = manifest.generation, _keys(manifest.retired)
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
