"""An event's fields for Python, with the names and canonical forms that the hasher gives them.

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
    """A record, its tape, and a buffer for canonical forms."""

    record: bytes
    data: Bytes
    tape: Tape
    text: Bytes

    def canonical(self, start: int, end: int, escaped: bool, is_number: bool = False) -> str:
        """Return the canonical form of the name or the scalar between two offsets."""
        if not (escaped or is_number):
            return self.record[start:end].decode()
        size = _canonicalise(self.data, start, end, is_number, self.text)
        return self.text[:size].tobytes().decode()


class Value:
    """One node of the scanner's tape."""

    def __init__(self, scanned: _Scanned, at: int) -> None:
        self._scanned = scanned
        self._at = at
        (  # in the order of `scanner.NODE`, since reading by name is many times slower
            self._name_start,
            self._name_end,
            self._start,
            self._end,
            self._after,
            self.kind,
            self._escaped,
            self._name_escaped,
        ) = scanned.tape.item(at)

    @property
    def size(self) -> int:
        """The value's length in bytes, as it was written but without its quotes."""
        return int(self._end - self._start)

    @property
    def text(self) -> str:
        """A scalar's canonical form, which its key is the hash of."""
        return self._scanned.canonical(self._start, self._end, self._escaped, self.kind == NUMBER)

    def inner(self) -> Iterator["Value"]:
        """Yield an array's elements, or the values of an object's members."""
        at = self._at + 1
        while at < self._after:
            value = Value(self._scanned, at)
            yield value
            at = value._after

    def members(self) -> Iterator[tuple[str, "Value"]]:
        """Yield the name and the value of each member, if this is an object."""
        if self.kind != OBJECT:
            return
        for value in self.inner():
            name = self._scanned.canonical(value._name_start, value._name_end, value._name_escaped)
            yield name, value

    def fields(self, prefix: str = "") -> Iterator[tuple[str, "Value"]]:
        """Yield the dotted name and the value of each field, at any depth.

        As for the hasher, an array is one field and an object is none. An object's name that is
        too long for a feature is cut, since each of its fields repeats it.
        """
        for name, value in self.members():
            if value.kind == OBJECT:
                yield from value.fields(f"{prefix}{name}"[: MAX_NAME_BYTES + 1] + ".")
            else:
                yield prefix + name, value

    def scalars(self) -> Iterator["Value"]:
        """Yield all the booleans, numbers and strings within the value, at any depth."""
        values = (Value(self._scanned, at) for at in range(self._at, self._after))
        return (value for value in values if NULL < value.kind < ARRAY)


def value_at(record: bytes, path: str = "") -> Value | None:
    """Return the value at a path. None if there is none, or if the scanner refuses the record."""
    data = np.frombuffer(record, np.uint8)
    scanned = _Scanned(record, data, new_tape(len(record)), new_text(len(record)))
    at = _find(data, np.frombuffer(path.encode(), np.uint8), scanned.tape, scanned.text)
    return None if at == NOWHERE else Value(scanned, at)


def fields_at(record: bytes, path: str = "") -> Iterator[tuple[str, Value]]:
    """Yield the fields of the object at a path, if there is one."""
    value = value_at(record, path)
    return value.fields() if value else iter(())


@kernel
def _find(data: Bytes, path: Bytes, tape: Tape, text: Bytes) -> int:
    """Scan the record, and return the node at the path, or NOWHERE."""
    return NOWHERE if scan(data, 0, len(data), tape) else find(data, tape, 0, path, text)


@kernel
def _canonicalise(data: Bytes, start: int, end: int, is_number: bool, text: Bytes) -> int:
    """Write the canonical form of a number or a string to `text`, and return its length."""
    if is_number:
        return plain_decimal(data, start, end, text)
    return unescape(data, start, end, text, 0)
