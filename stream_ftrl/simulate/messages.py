"""Events that are ready to be written, and the two JSON Lines files that they can go to."""

import gzip
from collections.abc import Iterable, Sequence
from io import BufferedIOBase
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np

from stream_ftrl.batches import Blobs, Ints, Records


class Messages(NamedTuple):
    keys: Sequence[bytes]
    values: Sequence[bytes]
    times: Ints

    @property
    def size(self) -> int:
        return len(self.times)

    def records(self, first_offset: int = 0) -> Records:
        """These messages as a reader would find them in partition 0."""
        offsets = first_offset + np.arange(self.size)
        keys, values = Blobs.of(self.keys), Blobs.of(self.values)
        return Records(np.zeros_like(offsets), offsets, self.times, keys, values)


class EventBatch(Protocol):
    """The impressions and the clicks of one batch of time, each in time order."""

    @property
    def impressions(self) -> Messages: ...

    @property
    def clicks(self) -> Messages: ...


def write_lines(batches: Iterable[EventBatch], impressions: Path, clicks: Path) -> tuple[int, int]:
    """Write both streams as JSON Lines, gzipped if the name ends in `.gz`. Returns their sizes."""
    shown = clicked = 0
    with _create(impressions) as impression_file, _create(clicks) as click_file:
        for batch in batches:
            impression_file.write(b"\n".join([*batch.impressions.values, b""]))
            click_file.write(b"\n".join([*batch.clicks.values, b""]))
            shown, clicked = shown + batch.impressions.size, clicked + batch.clicks.size
    return shown, clicked


def _create(path: Path) -> BufferedIOBase:
    return gzip.open(path, "wb", compresslevel=1) if path.suffix == ".gz" else path.open("wb")
