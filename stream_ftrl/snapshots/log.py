"""The keyed, append-only log that snapshots are stored in."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from stream_ftrl.batches import Bytes, Entry
from stream_ftrl.errors import DamagedError, SettingsError


class Log(Protocol):
    def bounds(self) -> tuple[int, int]:
        """The first offset, and the one that follows all that is committed."""

    def read(self, start: int, stop: int) -> Iterator[Entry]:
        """Committed entries from `start` up to `stop`. Offsets can have gaps."""


class WritableLog(Log, Protocol):
    def append(self, entries: Iterable[tuple[bytes, bytes | None]]) -> list[int]:
        """Commit all the entries or none, and return their offsets. Raises `FencedError`."""


class LogWriter(Protocol):
    """The one writer of a model's logs."""

    def log(self, topic: str) -> WritableLog: ...

    def replaced(self) -> list[str]:
        """The topics that have been deleted since their logs were opened."""

    def reopen(self, topics: Iterable[str]) -> None: ...

    def verify(self) -> None:
        """Raise `FencedError` if a newer writer has taken over."""

    def close(self) -> None: ...


def backwards(log: Log, first: int, stop: int) -> Iterator[Entry]:
    """The entries from the newest on. Little is read beyond those that are asked for."""
    step = 4
    while stop > first:
        start = max(first, stop - step)
        yield from reversed(list(log.read(start, stop)))
        stop, step = start, min(step * 4, 256)


# MERGED: Which model writes a log. Two that shared one would make its readers flip between them.

OWNER_KEY = b"writer"
"""Its value is the model's name. The first release left that empty."""


def owner_of(log: Log, named_in: Callable[[Entry], str | None]) -> str | None:
    """The newest word on the owner. `named_in` reads it from a manifest, to spare a scan."""
    for entry in backwards(log, *log.bounds()):
        name = (entry.value or b"").decode() or None if entry.key == OWNER_KEY else named_in(entry)
        if name is not None:
            return name
    return None


def foreign_topic(topic: str, owner: str, name: str) -> SettingsError:
    owner = f"the model {owner}" if owner else "another model"
    return SettingsError(
        f"the topic {topic} belongs to {owner}. Give {name} a checkpoints.topic, a weights.topic "
        "and an examples.topic of its own, or set them to null."
    )


# MERGED: A file of any size as checksummed entries of a log. Checkpoints and weights are both stored so.
#
# The chunks come first, and then a manifest that describes them. Without it they mean nothing.

CHUNK_BYTES = 512 * 1024
_CHUNKS_A_COMMIT = 64  # keeps each transaction far from its timeout, whatever the model's size


class ChunkedFile(NamedTuple):
    offsets: list[int]
    size: int
    crc32: int


def write_chunks(
    log: WritableLog, key: Callable[[int], bytes], parts: Iterable[memoryview]
) -> ChunkedFile:
    offsets: list[int] = []
    size, crc, chunks = 0, 0, enumerate(_cut(parts))
    while group := [(key(index), chunk) for index, chunk in islice(chunks, _CHUNKS_A_COMMIT)]:
        offsets += log.append(group)
        for _, chunk in group:
            size, crc = size + len(chunk), zlib.crc32(chunk, crc)
    return ChunkedFile(offsets, size, crc)


def read_chunks(
    entries: Iterable[tuple[bytes, bytes | None]], keys: Sequence[bytes], size: int, crc32: int
) -> Bytes:
    """The file that has these keys, from among any entries. Raises `DamagedError`."""
    data = np.zeros(min(size, len(keys) * CHUNK_BYTES), np.uint8)
    missing = {key: index for index, key in enumerate(keys)}
    for key, value in entries:
        if key in missing and value:
            place = data[missing[key] * CHUNK_BYTES :][:CHUNK_BYTES]
            if len(place) == len(value):
                place[:] = np.frombuffer(value, np.uint8)
                del missing[key]
    if missing:
        raise DamagedError(f"{len(missing)} of its chunks are missing")
    if zlib.crc32(data.data) != crc32:
        raise DamagedError("its checksum is wrong")
    return data


def _cut(parts: Iterable[memoryview]) -> Iterator[bytes]:
    chunk: list[memoryview] = []
    room = CHUNK_BYTES
    for part in parts:
        while part:
            chunk.append(part[:room])
            part, room = part[room:], room - len(chunk[-1])
            if not room:
                yield b"".join(chunk)
                chunk, room = [], CHUNK_BYTES
    if chunk:
        yield b"".join(chunk)
