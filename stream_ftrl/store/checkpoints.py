"""Finds and loads the checkpoints of a log.

A checkpoint is a chunked safetensors file and its manifest. The newest manifest points to all the
others, so only the log's tail is scanned.
"""

import logging
import re
from collections.abc import Callable
from typing import NamedTuple

from msgspec import structs

from stream_ftrl.batches import State
from stream_ftrl.errors import DamagedError, StreamFtrlError
from stream_ftrl.store.chunks import read_chunks
from stream_ftrl.store.formats import views
from stream_ftrl.store.log import Log, backwards
from stream_ftrl.store.manifests import (
    CheckpointManifest,
    Forgotten,
    KeptCheckpoint,
    decode_manifest,
    manifest_key,
    united,
)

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
        sound = self.newest.generation if self.newest else 0
        if self.last_generation > sound:
            say(
                logging.ERROR,
                "checkpoint %d is damaged: its manifest is lost",
                self.last_generation,
            )
        elif any(self.strays.values()):
            say(logging.WARNING, "checkpoint %d is incomplete: its writer stopped early", sound + 1)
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
