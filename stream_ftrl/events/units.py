"""Reads each impression's arm, and the ids by which its experiment may have been split.

A *unit* is what an experiment assigns to an arm as a whole, such as a user. If the settings name
its path, only that is read. Otherwise any text or number outside arrays may be the unit's id, a
feature or not, and each such field gets a column when it first turns up.
"""

from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Blobs, Bytes, Hashes, Ints
from stream_ftrl.events.canonical import NOWHERE, hash_value, new_text
from stream_ftrl.events.listing import fields_at
from stream_ftrl.events.parse_errors import MAX_NAME_BYTES, MAX_RECORD_BYTES
from stream_ftrl.events.paths import find_nth, first_field, new_stack, next_field, packed
from stream_ftrl.events.row import hash_name, is_name_too_long
from stream_ftrl.events.scanner import ARRAY, NULL, NUMBER, OBJECT, STRING, Tape, new_tape, scan
from stream_ftrl.events.xxh64 import NO_SEED, hash_text
from stream_ftrl.kernels import inline, kernel

ABSENT = 0
"""In place of a value's hash: the event has none, or null, or empty text."""
MOST_FIELDS = 256
_ARM, _UNIT = range(2)  # among the paths


class _Buffers(NamedTuple):
    tape: Tape
    text: Bytes
    name: Bytes
    stack: Ints


class UnitReader:
    """Reads the hashes of arms and of ids, for one thread at a time."""

    def __init__(self, arm: str, unit: str | None, known: list[str]) -> None:
        """`known` has the `fields` of an earlier reader that this one goes on from."""
        self.fields = [unit] if unit else known
        """The path of each column."""
        self._paths = packed([arm, unit] if unit else [arm])
        self._buffers = _Buffers(
            tape=new_tape(MAX_RECORD_BYTES),
            text=new_text(MAX_RECORD_BYTES),
            name=np.empty(MAX_NAME_BYTES + 1, np.uint8),
            stack=new_stack(),
        )

    def read(self, events: Blobs) -> tuple[Hashes, Hashes]:
        """Return each event's arm, and its row of ids. An event without an arm has no ids."""
        arms = np.zeros(events.size, np.uint64)
        ids = np.zeros((events.size, len(self.fields)), np.uint64)
        row = 0
        while True:
            names = np.array(list(map(hash_text, self.fields)), np.uint64)
            row, new = _read(events, row, self._paths, names, self._buffers, arms, ids)
            if row == events.size:
                return arms, ids
            present = (name for name, _ in fields_at(events.item(row)))
            self.fields.append(next(name for name in present if hash_text(name) == new))
            ids = np.pad(ids, [(0, 0), (0, 1)])


@kernel
def _read(
    events: Blobs,
    first: int,
    paths: Blobs,
    names: Hashes,
    work: _Buffers,
    arms: Hashes,
    ids: Hashes,
) -> tuple[int, np.uint64]:
    """Read the rows from `first` on. Stop at one with a new field, and return it and that name."""
    data = events.data
    for row in range(first, len(arms)):
        if scan(data, events.starts[row], events.ends[row], work.tape):
            continue
        arms[row] = _hash_at(data, work, find_nth(data, work.tape, paths, _ARM, work.text))
        if arms[row] == ABSENT:
            continue
        if len(paths.starts) > _UNIT:
            ids[row, 0] = _hash_at(data, work, find_nth(data, work.tape, paths, _UNIT, work.text))
            continue
        new = _read_fields(data, work, names, ids[row])
        if new != ABSENT:
            return row, new
    return len(arms), np.uint64(ABSENT)


@inline
def _read_fields(data: Bytes, work: _Buffers, names: Hashes, ids: Hashes) -> np.uint64:
    """Fill one row of ids. Return the name of a field that needs a column, or else ABSENT."""
    column = -1
    walk = first_field(work.tape, 0)
    while walk.at < walk.stop:
        node = work.tape[np.uint64(walk.at)]
        if is_name_too_long(node, walk.prefix):
            walk = next_field(work.tape, walk, work.stack, False, 0)
            continue
        name, inner_prefix = hash_name(data, node, work.name, walk.prefix)
        if NUMBER <= node.kind <= STRING:
            column = _column_of(names, name, column + 1)
            if column != NOWHERE:
                ids[column] = _hash_at(data, work, walk.at)
            elif len(names) < MOST_FIELDS:
                return name
        walk = next_field(work.tape, walk, work.stack, node.kind == OBJECT, inner_prefix)
    return np.uint64(ABSENT)


@inline
def _column_of(names: Hashes, name: np.uint64, likely: int) -> int:
    """Return a field's column, or NOWHERE. Most events have their fields in the same order."""
    for column in range(likely, len(names)):
        if names[column] == name:
            return column
    for column in range(likely):
        if names[column] == name:
            return column
    return NOWHERE


@inline
def _hash_at(data: Bytes, work: _Buffers, at: int) -> np.uint64:
    """Return the hash of the scalar at a node, or else ABSENT."""
    if at == NOWHERE:
        return np.uint64(ABSENT)
    node = work.tape[at]
    if not NULL < node.kind < ARRAY or node.start == node.end:
        return np.uint64(ABSENT)
    return hash_value(data, node, work.text, NO_SEED)
