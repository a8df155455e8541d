"""Writes versions to the weights log, as deltas where it can, and keeps the log bounded.

A new chain starts when the deltas would outweigh their full version, so a late reader never reads
more than twice the model, and at least once an hour. The served chain and the one before it stay
whole. Of older chains, the first full version of each of the last few hours stays.

Those are the *retained* versions, which an operator is shown. Any new chain can push one of them
out, so it is deleted only some minutes later, and can be pinned until then.
"""

from functools import partial
from itertools import groupby, takewhile

import msgspec

from stream_ftrl.config.base import HOUR, MINUTE
from stream_ftrl.snapshots.log import WritableLog, write_chunks
from stream_ftrl.snapshots.weights.file import Header, Version, encoded_parts
from stream_ftrl.snapshots.weights.log import (
    PublishedVersion,
    TrafficProfile,
    WeightsManifest,
    WeightsReader,
    chunk_key,
    manifest_key,
    scan_log,
)
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights

_TIME_TO_PIN = 10 * MINUTE


class WeightsWriter:
    """The one writer of a weights log. `served` is the version that readers now have."""

    def __init__(self, log: WritableLog, keep: int, owner: str, after: int = 0) -> None:
        """Number versions on from the log's newest, or from `after` if that is higher.

        `keep` is how many hourly versions stay, and `owner` is the model's name.
        """
        self._log = log
        self._keep = keep
        self._owner = owner
        reader = WeightsReader(log)
        self.served = reader.poll()
        self._last_version = max(reader.newest.version if reader.newest else 0, after)
        # Empty until this writer has written a full version. Starting with one heals any damage.
        self._chain: list[WeightsManifest] = []
        self._stock: list[WeightsManifest] | None = None
        """The manifests in the log. None until the log has been read for them."""

    @property
    def next_version(self) -> int:
        return self._last_version + 1

    def write(
        self,
        version: Version,
        traffic: TrafficProfile,
        delta: SortedWeights | None = None,
        pinned: int | None = None,
        fresh: bool = False,
    ) -> PublishedVersion:
        """Publish `version`. `delta` is its difference from the served one, if it may be used."""
        header = version.header
        parent, parts = self._as_delta(version, delta)
        if parent is None:
            version = Version(header, version.weights.flat().layered())
            parts = encoded_parts(version)
        key = partial(chunk_key, header.version)
        file = write_chunks(self._log, key, parts)
        manifest = WeightsManifest(
            version=header.version,
            parent=parent.version if parent else None,
            parent_crc32=parent.crc32 if parent else None,
            start=parent.start if parent else file.offsets[0],
            chunks=len(file.offsets),
            size=file.size,
            crc32=file.crc32,
            published_at=header.published_at,
            clock=header.clock,
            examples=header.examples,
            pinned=pinned,
            traffic=traffic,
            owner=self._owner,
            fresh=fresh,
        )
        self._log.append([(manifest_key(manifest.version), msgspec.json.encode(manifest))])
        self.served = PublishedVersion(manifest, version)
        self._last_version = manifest.version
        self._chain = [*self._chain, manifest] if parent else [manifest]
        if self._stock is not None:
            self._stock.append(manifest)
        self._retire(manifest.published_at - _TIME_TO_PIN)
        return self.served

    def _as_delta(
        self, version: Version, delta: SortedWeights | None
    ) -> tuple[WeightsManifest | None, list[memoryview]]:
        """Return the delta's parent and its file, or None and nothing if a full version is due."""
        if delta is not None and self._can_extend_chain(version.header):
            full, *deltas = self._chain
            parent = self._chain[-1]
            header = msgspec.structs.replace(version.header, parent=parent.version)
            parts = encoded_parts(Version(header, delta))
            if sum(map(len, parts)) + sum(manifest.size for manifest in deltas) < full.size:
                return parent, parts
        return None, []

    def _can_extend_chain(self, header: Header) -> bool:
        """Return whether this writer has a chain that is under an hour old, and still whole."""
        return (
            bool(self._chain)
            and header.published_at - self._chain[0].published_at < HOUR
            and self._log.bounds()[0] <= self._chain[0].start  # not so if the broker deleted it
        )

    def _retire(self, time: int) -> None:
        """Delete the versions that were no longer retained at this wall time."""
        if self._stock is None:  # once, and it finds the chunks that a crashed writer left too
            manifests, live = scan_log(self._log)
        else:
            manifests = self._stock
            live = _keys(manifests)
        earlier = list(takewhile(lambda manifest: manifest.published_at < time, manifests))
        kept = retained(earlier, self._keep) + manifests[len(earlier) :]
        # Reversed, "version/" sorts before "chunk/": no manifest outlasts its chunks.
        if retired := sorted(live - _keys(kept), reverse=True):
            self._log.append((key, None) for key in retired)
        self._stock = kept


def retained(manifests: list[WeightsManifest], keep: int) -> list[WeightsManifest]:
    """Return the versions that stay, oldest first: `keep` hourly ones, and two whole chains."""
    fulls = [manifest for manifest in manifests if manifest.parent is None]
    if len(fulls) < 2:
        return manifests
    hours = groupby(fulls[:-2], key=lambda manifest: manifest.published_at // HOUR)
    hourly = [next(of_the_hour) for _, of_the_hour in hours]
    last_two_chains = manifests[manifests.index(fulls[-2]) :]
    return hourly[max(0, len(hourly) - keep) :] + last_two_chains


def _keys(manifests: list[WeightsManifest]) -> set[bytes]:
    chunks = {chunk_key(m.version, index) for m in manifests for index in range(m.chunks)}
    return chunks | {manifest_key(manifest.version) for manifest in manifests}
