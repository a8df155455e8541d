"""An event's fields for Python, named and spelt by the kernels that hash them.

It makes an object for each value, so it is for explanations and surveys, not for the hot path.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Bytes
from stream_ftrl.events.canonical import NOWHERE, new_text, plain_decimal, unescape
from stream_ftrl.events.parse_errors import MAX_NAME_BYTES
from stream_ftrl.events.paths import find
from stream_ftrl.events.scanner import ARRAY, NULL, NUMBER, OBJECT, Tape, new_tape, scan
from stream_ftrl.kernels import kernel


class _Scanned(NamedTuple):
    record: bytes
    data: Bytes
    tape: Tape
    text: Bytes

    def spell(self, start: int, end: int, escaped: bool, is_number: bool = False) -> str:
        if not (escaped or is_number):
            return self.record[start:end].decode()
        return self.text[: _spell(self.data, start, end, is_number, self.text)].tobytes().decode()


class Value:
    """One node of the scanner's tape."""

    def __init__(self, scanned: _Scanned, at: int) -> None:
        self._scanned, self._at = scanned, at
        name_start, name_end, *node, name_escaped = scanned.tape.item(at)
        self._name = name_start, name_end, name_escaped
        self._start, self._end, self._after, self.kind, self._escaped = node

    @property
    def size(self) -> int:
        """In bytes, as it was written."""
        return int(self._end - self._start)

    @property
    def text(self) -> str:
        """The spelling that a scalar's key is the hash of."""
        return self._scanned.spell(self._start, self._end, self._escaped, self.kind == NUMBER)

    def inner(self) -> Iterator["Value"]:
        """An array's elements, or the values of an object's members."""
        at = self._at + 1
        while at < self._after:
            yield (value := Value(self._scanned, at))
            at = value._after

    def members(self) -> Iterator[tuple[str, "Value"]]:
        for value in self.inner() if self.kind == OBJECT else ():
            yield self._scanned.spell(*value._name), value

    def fields(self, prefix: str = "") -> Iterator[tuple[str, "Value"]]:
        """By dotted name. As for the hasher, an array is one field and an object is none.

        An object's name that is too long for a feature is cut, since each of its fields repeats it.
        """
        for name, value in self.members():
            if value.kind == OBJECT:
                yield from value.fields(f"{prefix}{name}"[: MAX_NAME_BYTES + 1] + ".")
            else:
                yield prefix + name, value

    def scalars(self) -> Iterator["Value"]:
        """All the values within it that have a spelling."""
        values = (Value(self._scanned, at) for at in range(self._at, self._after))
        return (value for value in values if NULL < value.kind < ARRAY)


def value_at(record: bytes, path: str = "") -> Value | None:
    """None if the scanner refuses the record, or nothing is at the path."""
    data, steps = np.frombuffer(record, np.uint8), np.frombuffer(path.encode(), np.uint8)
    scanned = _Scanned(record, data, new_tape(len(record)), new_text(len(record)))
    at = _find(data, steps, scanned.tape, scanned.text)
    return None if at == NOWHERE else Value(scanned, at)


def fields_at(record: bytes, path: str = "") -> Iterator[tuple[str, Value]]:
    return value.fields() if (value := value_at(record, path)) else iter(())


@kernel
def _find(data: Bytes, path: Bytes, tape: Tape, text: Bytes) -> int:
    return NOWHERE if scan(data, 0, len(data), tape) else find(data, tape, 0, path, text)


@kernel
def _spell(data: Bytes, start: int, end: int, is_number: bool, text: Bytes) -> int:
    if is_number:
        return plain_decimal(data, start, end, text)
    return unescape(data, start, end, text, 0)
