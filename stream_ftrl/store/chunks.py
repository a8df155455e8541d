"""A file of any size as checksummed entries of a log. Checkpoints and weights are both stored so.

The chunks come first, and then a manifest that describes them. Without it they mean nothing.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Bytes
from stream_ftrl.errors import DamagedError
from stream_ftrl.store.log import WritableLog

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
