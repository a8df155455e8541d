"""Names the fields of an event of which a model reads none.

It is a kernel since each item of a slate repeats the context, so a request has millions of fields.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bytes, Ints
from stream_ftrl.config.events import POSITION
from stream_ftrl.events.faults import MAX_DEPTH, MAX_NAME_BYTES
from stream_ftrl.events.features import field_id
from stream_ftrl.events.paths import find, packed
from stream_ftrl.events.scanner import NULL, OBJECT, POINT, Tape, new_tape, scan
from stream_ftrl.events.spelling import NOWHERE, hash_buffer, new_text, unescape
from stream_ftrl.events.xxh64 import NO_SEED
from stream_ftrl.kernels import inline, kernel, subroutine

_NAMED, _LONGEST_NAME = 3, 60
_OPEN = ord("[")
_POSITION = np.frombuffer(POSITION.encode(), np.uint8)
_READ, _NO_FIELDS = -1, -2


class _Names(NamedTuple):
    path: Bytes
    read: NDArray[np.uint32]
    """Sorted ids of the fields that are read, and of those that hold one."""
    harmless: Blobs


class _Work(NamedTuple):
    tape: Tape
    name: Bytes
    enclosing: Ints
    strays: Bytes
    """A row for each name, padded with 0xFF, which no text has."""


class Strays:
    def __init__(
        self, path: str, listed: Sequence[str], learnt: Iterable[int], harmless: Sequence[str]
    ) -> None:
        holders = [name[: end.start()] for name in listed for end in re.finditer(r"[.[]|$", name)]
        read = np.array(sorted({*learnt, *map(field_id, holders)}), np.uint32)
        self._names = _Names(np.frombuffer(path.encode(), np.uint8), read, packed(harmless))

    def of(self, event: bytes, item: str) -> list[str]:
        """The first few, or none if a field is read. If the item has fields, only they count."""
        strays = np.empty((_NAMED, 4 * _LONGEST_NAME), np.uint8)
        enclosing = np.empty((MAX_DEPTH + 1, 2), np.int64)
        work = _Work(new_tape(len(event)), new_text(len(event)), enclosing, strays)
        data, scope = np.frombuffer(event, np.uint8), np.frombuffer(item.encode(), np.uint8)
        found = strays[: max(_find(data, scope, self._names, work), 0)]
        return [name.tobytes().decode(errors="ignore")[:_LONGEST_NAME] for name in found]


@kernel
def _find(data: Bytes, item: Bytes, names: _Names, work: _Work) -> int:
    if scan(data, 0, len(data), work.tape):
        return _NO_FIELDS
    root = find(data, work.tape, 0, names.path, work.name)
    if root == NOWHERE or work.tape[root].kind != OBJECT:
        return _NO_FIELDS
    count = _walk(data, root, item, names, work)
    return _walk(data, root, item[:0], names, work) if count == _NO_FIELDS else count


@subroutine
def _walk(data: Bytes, root: int, scope: Bytes, names: _Names, work: _Work) -> int:
    """How many strays it has noted among the fields within the scope."""
    tape, name, enclosing, strays = work
    at, depth, stop, prefix, count = root + 1, 0, np.int64(tape[root].after), 0, _NO_FIELDS
    while at < tape[root].after:
        while at == stop:
            depth -= 1
            stop, prefix = enclosing[depth, 0], enclosing[depth, 1]
        node = tape[at]
        size = unescape(data, node.name_start, node.name_end, name, prefix)
        if node.kind == OBJECT:
            enclosing[depth, 0], enclosing[depth, 1] = stop, prefix
            at, depth, stop = at + 1, depth + 1, np.int64(node.after)
            prefix = min(size, MAX_NAME_BYTES) + 1  # a longer one is no feature's
            name[prefix - 1] = POINT
            continue
        at = node.after
        if len(scope) and not _is_within(name[:size], scope):
            continue
        if _has(names.read, np.uint32(hash_buffer(name, size, NO_SEED))):
            return _READ
        count = max(count, 0)
        if count < _NAMED and node.kind != NULL and not _is_harmless(name[:size], names.harmless):
            for place in range(strays.shape[1]):
                strays[count, place] = name[place] if place < size else 0xFF
            count += 1
    return count


@inline
def _has(ids: NDArray[np.uint32], wanted: np.uint32) -> bool:
    low, high = 0, len(ids)
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ids[middle] < wanted else (low, middle)
    return bool(low < len(ids) and ids[low] == wanted)


@subroutine
def _is_harmless(name: Bytes, harmless: Blobs) -> bool:
    for each in range(len(harmless.starts)):
        if _is_within(name, harmless.data[harmless.starts[each] : harmless.ends[each]]):
            return True
    return _is_within(name[max(len(name) - len(_POSITION), 0) :], _POSITION)


@subroutine
def _is_within(name: Bytes, parent: Bytes) -> bool:
    size = len(parent)
    if len(name) < size or (len(name) > size and name[size] != POINT and name[size] != _OPEN):
        return False
    at = 0
    while at < size and name[at] == parent[at]:
        at += 1
    return at == size
