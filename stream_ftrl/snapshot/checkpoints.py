"""Finds and loads the checkpoints of a log.

A checkpoint is a safetensors file cut into chunks, and after them a manifest, without which they
mean nothing. The newest manifest points to all the others, so only the log's tail is scanned.
"""

import logging
import re
import zlib
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import State
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.snapshot.formats import views
from stream_ftrl.snapshot.log import CHUNK_BYTES, Log, backwards
from stream_ftrl.snapshot.manifests import Kept, Manifest, decode_manifest, manifest_key

logger = logging.getLogger(__name__)

_KEY = re.compile(rb"(?:manifest/(\d+)|chunk/\w+/(\d+)/\d+)")


class Checkpoint(NamedTuple):
    manifest: Manifest
    state: State


class DamagedCheckpointError(StreamFtrlError):
    """The log does not hold what a manifest describes."""


class Checkpoints:
    """The checkpoints that the log held when this was made."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self.newest: Manifest | None = None
        self.kept: list[Kept] = []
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
                self.kept = [*manifest.kept, Kept(offset, manifest.written_at, manifest.chunks)]
                break
            self.strays[key] = value is not None

    def manifests(self) -> list[Manifest]:
        """Oldest first."""
        return [manifest for kept in self.kept if (manifest := self._manifest(kept))]

    def find(self, generation: int | None = None) -> Manifest:
        """The manifest of a generation, or the newest."""
        for kept in reversed(self.kept):
            if generation in (None, kept.chunks.generation) and (manifest := self._manifest(kept)):
                return manifest
        there = ", ".join(str(manifest.generation) for manifest in self.manifests())
        wanted = "checkpoint" if generation is None else f"checkpoint of generation {generation}"
        raise StreamFtrlError(f"there is no {wanted}." + (there and f" These are kept: {there}."))

    def load(self, manifest: Manifest) -> Checkpoint:
        data = np.zeros(manifest.size, np.uint8)
        missing = {key: index for index, key in enumerate(manifest.chunks.keys())}
        for _, key, value in self._log.read(manifest.offsets[0], manifest.offsets[-1] + 1):
            if key in missing and key not in self.strays and value:
                place = data[missing[key] * CHUNK_BYTES :][:CHUNK_BYTES]
                if len(place) == len(value):
                    place[:] = np.frombuffer(value, np.uint8)
                    del missing[key]
        if missing or zlib.crc32(data.data) != manifest.crc32:
            harm = (
                f"{len(missing)} of its chunks are missing" if missing else "its checksum is wrong"
            )
            raise DamagedCheckpointError(f"checkpoint {manifest.generation} is damaged: {harm}")
        return Checkpoint(manifest, views(data)[1])

    def load_newest(self) -> Checkpoint | None:
        """The newest that is sound. None only if there has never been one."""
        sound = self.newest.generation if self.newest else 0
        if self.last_generation > sound:
            logger.error("checkpoint %d is damaged: its manifest is lost", self.last_generation)
        elif any(self.strays.values()):
            logger.warning("checkpoint %d is incomplete: its writer stopped early", sound + 1)
        for kept in self.kept[::-1]:
            try:
                if manifest := self._manifest(kept):
                    return self.load(manifest)
            except DamagedCheckpointError as error:
                logger.error("%s. Falling back to the one before.", error)
        if self.last_generation or self._truncated:
            raise DamagedCheckpointError(
                "the checkpoints topic has held checkpoints, but none can be read. To start from "
                "nothing, delete the topic or choose another name."
            )
        return None

    def _manifest(self, kept: Kept) -> Manifest | None:
        if kept is self.kept[-1]:
            return self.newest
        if manifest_key(kept.chunks.generation) in self.strays:
            return None
        entries = list(self._log.read(kept.offset, kept.offset + 1))
        return decode_manifest(entries[0].value or b"") if entries else None
