"""The keyed, append-only log that snapshots are stored in, and how a file is stored in it.

In production a log is one partition of a compacted Kafka topic. Each log has one *owner*, the model
that writes it, since two that shared a log would make its readers flip between them.

Checkpoints and weights are both files of any size, and Kafka's records are small. So a file is cut
into *chunks*, which are written first. A *manifest* follows, with the file's size and checksum.
Chunks mean nothing without their manifest, so a writer may crash at any point.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from stream_ftrl.batches import Bytes, LogEntry
from stream_ftrl.errors import DamagedError, SettingsError

OWNER_KEY = b"writer"
"""The key of the entry that holds the owner's name. The first release left its value empty."""
CHUNK_BYTES = 512 * 1024
_CHUNKS_A_COMMIT = 64  # keeps each transaction far from its timeout, whatever the model's size
_FIRST_STEP_BACK = 4  # offsets: the newest manifest is nearly always among them
_LONGEST_STEP_BACK = 256  # offsets: bounds the chunks that are in memory at once


class Log(Protocol):
    """A log that can be read."""

    def bounds(self) -> tuple[int, int]:
        """Return the first offset, and the one that follows all that is committed."""

    def read(self, start: int, stop: int) -> Iterator[LogEntry]:
        """Yield the committed entries from `start` up to `stop`. Offsets can have gaps."""


class WritableLog(Log, Protocol):
    """A log that can be written too. A value of None is a tombstone, which deletes its key."""

    def append(self, entries: Iterable[tuple[bytes, bytes | None]]) -> list[int]:
        """Commit all the entries or none, and return their offsets. Raises `FencedError`."""


class LogWriter(Protocol):
    """The one writer of a model's logs."""

    def log(self, topic: str) -> WritableLog: ...

    def replaced(self) -> list[str]:
        """Return the topics that have been deleted since their logs were opened."""

    def reopen(self, topics: Iterable[str]) -> None: ...

    def verify(self) -> None:
        """Raise `FencedError` if a newer writer has taken over."""

    def close(self) -> None: ...


def backwards(log: Log, first: int, stop: int) -> Iterator[LogEntry]:
    """Yield the entries, newest first. Little is read beyond those that are asked for."""
    step = _FIRST_STEP_BACK
    while stop > first:
        start = max(first, stop - step)
        yield from reversed(list(log.read(start, stop)))
        stop = start
        step = min(step * 4, _LONGEST_STEP_BACK)


def owner_of(log: Log, named_in: Callable[[LogEntry], str | None]) -> str | None:
    """Return the owner that the log names last, or None if it names none.

    `named_in` reads the name from a manifest, which saves a scan back to OWNER_KEY.
    """
    for entry in backwards(log, *log.bounds()):
        if entry.key == OWNER_KEY:
            if entry.value:
                return entry.value.decode()
        elif (name := named_in(entry)) is not None:
            return name
    return None


def foreign_topic(topic: str, owner: str, name: str) -> SettingsError:
    """Return the error for a model, `name`, that is set to write to a topic of `owner`."""
    owner = f"the model {owner}" if owner else "another model"
    return SettingsError(
        f"the topic {topic} belongs to {owner}. Give {name} a checkpoints.topic, a weights.topic "
        "and an examples.topic of its own, or set them to null."
    )


class ChunkedFile(NamedTuple):
    """What a manifest needs to know of a file that has been written."""

    offsets: list[int]
    size: int
    crc32: int


def write_chunks(
    log: WritableLog, key: Callable[[int], bytes], parts: Iterable[memoryview]
) -> ChunkedFile:
    """Append the file that `parts` add up to, as chunks under the keys `key(index)`."""
    offsets: list[int] = []
    size = 0
    crc = 0
    chunks = enumerate(_cut(parts))
    while group := [(key(index), chunk) for index, chunk in islice(chunks, _CHUNKS_A_COMMIT)]:
        offsets += log.append(group)
        for _, chunk in group:
            size += len(chunk)
            crc = zlib.crc32(chunk, crc)
    return ChunkedFile(offsets, size, crc)


def _cut(parts: Iterable[memoryview]) -> Iterator[bytes]:
    """Yield the bytes of `parts` in chunks of CHUNK_BYTES. Only the last may be shorter."""
    chunk: list[memoryview] = []
    free = CHUNK_BYTES
    for part in parts:
        while part:
            taken = part[:free]
            part = part[free:]
            chunk.append(taken)
            free -= len(taken)
            if not free:
                yield b"".join(chunk)
                chunk = []
                free = CHUNK_BYTES
    if chunk:
        yield b"".join(chunk)


class ChunkAssembler:
    """Puts one file together from its chunks, and holds no more than the file meanwhile.

    A reader that has the manifest gives the file's size as `capacity`, and may then add chunks in
    any order. One that meets the chunks first gives none, and the file grows as they come in order.
    """

    def __init__(self, capacity: int = 0) -> None:
        self._data = np.zeros(capacity, np.uint8)
        self._lengths: dict[int, int] = {}
        """Of the chunks that have been added, by index."""

    def add(self, index: int, chunk: bytes) -> None:
        """Copy a chunk into the file. It replaces any that a crashed writer left at that index."""
        start = index * CHUNK_BYTES
        end = start + len(chunk)
        if start > len(self._data):  # an earlier chunk is lost, or the index is nonsense
            return
        if end > len(self._data):
            self._data.resize(end, refcheck=False)  # no view exists until `finish`
        self._data[start:end] = np.frombuffer(chunk, np.uint8)
        self._lengths[index] = len(chunk)

    def missing(self, size: int) -> int:
        """Return how many chunks of a file of this size are absent, or have the wrong length."""
        needed = -(-size // CHUNK_BYTES)
        return needed - sum(
            index < needed and length == min(CHUNK_BYTES, size - index * CHUNK_BYTES)
            for index, length in self._lengths.items()
        )

    def finish(self, size: int, crc32: int) -> Bytes:
        """Hand over the file that a manifest describes, or raise `DamagedError`."""
        if self.missing(size):
            raise DamagedError("some of its chunks are missing")
        file = self._data[:size]
        if zlib.crc32(file.data) != crc32:
            raise DamagedError("its checksum is wrong")
        self._data = np.zeros(0, np.uint8)
        self._lengths = {}
        return file


def read_chunks(
    entries: Iterable[tuple[bytes, bytes | None]], keys: Sequence[bytes], size: int, crc32: int
) -> Bytes:
    """Return the file whose chunks have these keys, among any entries. Raises `DamagedError`."""
    assembler = ChunkAssembler(capacity=min(size, len(keys) * CHUNK_BYTES))
    indices = {key: index for index, key in enumerate(keys)}
    for key, value in entries:
        if key in indices and value:
            assembler.add(indices[key], value)
    if missing := assembler.missing(size):
        raise DamagedError(f"{missing} of its chunks are missing")
    return assembler.finish(size, crc32)
