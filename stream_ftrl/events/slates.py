"""`each`: a record with a list of shown items becomes one record for each of them.

An item's record is the slate's own text, with the element in the place of the array.
"""

from typing import NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Bytes
from stream_ftrl.config.events import POSITION
from stream_ftrl.events.canonical import write_count
from stream_ftrl.events.parse_errors import MAX_ITEMS, MAX_SLATE_BYTES
from stream_ftrl.events.scanner import OBJECT, STRING, Tape
from stream_ftrl.kernels import copy_bytes, inline, subroutine

_MEMBER = np.frombuffer(f'"{POSITION}":'.encode(), np.uint8)
_SUFFIX = np.frombuffer(f'.{POSITION}":'.encode(), np.uint8)
_COMMA = ord(",")


class Slate(NamedTuple):
    path: Bytes
    """Empty if records are no slates."""
    numbered: bool
    """Whether each element gains its place in the array, from 0, as `$position`."""

    @classmethod
    def of(cls, path: str | None, numbered: bool) -> Self:
        return cls(np.frombuffer((path or "").encode(), np.uint8), numbered)


@inline
def measure(tape: Tape, array: int, size: int) -> tuple[int, int]:
    """How many items there are, and bytes enough for their records. No bytes if it is too large."""
    items, element, node = 0, array + 1, tape[array]
    while element < node.after:
        items, element = items + 1, tape[element].after
    room = (
        items
        * (size - (node.end - node.start) + min(max(node.name_end - node.name_start, 0), size) + 24)
        + size
    )
    return items, room if items <= MAX_ITEMS and room <= MAX_SLATE_BYTES else 0


@subroutine
def write_item(
    data: Bytes,
    bounds: tuple[int, int, int, int],
    tape: Tape,
    array: int,
    place: int,
    out: Bytes,
    at: int,
) -> int:
    """Append the record of the element that the array is an alias of.

    `bounds` are those of the record and of its array. With a `place` of -1 it gains none.
    """
    (start, opening, closing, end), member = bounds, tape[array]
    element = tape[member.start]
    quote, has_members = element.kind == STRING, element.after > member.start + 1
    at = copy_bytes(data, start, opening, out, at)
    if place < 0:
        at = copy_bytes(data, element.start - quote, element.end + quote, out, at)
    elif element.kind == OBJECT:
        at = copy_bytes(data, element.start, element.end - 1, out, at)
        out[at] = _COMMA
        at = copy_bytes(_MEMBER, 0, len(_MEMBER), out, at + has_members)
        at += write_count(place, out[at:])
        at = copy_bytes(data, element.end - 1, element.end, out, at)
    else:  # beside the element, under a dotted name
        at = copy_bytes(data, element.start - quote, element.end + quote, out, at)
        out[at] = _COMMA
        at = copy_bytes(data, member.name_start - 1, member.name_end, out, at + 1)
        at = copy_bytes(_SUFFIX, 0, len(_SUFFIX), out, at)
        at += write_count(place, out[at:])
    return copy_bytes(data, closing, end, out, at)
