"""Splits a *slate*, a record with a list of shown items, into one record for each item.

The setting `each` names the array. An item's record is the slate's own text, with the element in
place of the array: `{"user":1,"ads":[{"id":7},{"id":8}]}` gives `{"user":1,"ads":{"id":7}}` and
`{"user":1,"ads":{"id":8}}`. Only the elements are written here. The text around the array is the
`Context`, which all items share until `gathering` makes examples of them.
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
_POSITION_BYTES = 24  # enough for either of the two, with a comma, a quote and the number
_COMMA = ord(",")


class Slate(NamedTuple):
    """How a topic's records are split."""

    path: Bytes
    """Empty if records are no slates."""
    numbered: bool
    """Whether each element gains its index in the array, from 0, as `$position`."""

    @classmethod
    def of(cls, path: str | None, numbered: bool) -> Self:
        return cls(np.frombuffer((path or "").encode(), np.uint8), numbered)


@inline
def measure(tape: Tape, array: int, size: int) -> tuple[int, int]:
    """Return how many items a slate of `size` bytes has, and enough bytes for their elements.

    The bytes are 0 if the slate is over the limits.
    """
    node = tape[array]
    items = 0
    element = array + 1
    while element < node.after:
        items += 1
        element = tape[element].after
    context = size - (node.end - node.start)
    name = min(max(node.name_end - node.name_start, 0), size)  # unset for an array in an array
    needed = items * (name + _POSITION_BYTES) + size
    fits = items <= MAX_ITEMS and needed + items * context <= MAX_SLATE_BYTES
    return items, needed if fits else 0


@subroutine
def write_item(data: Bytes, tape: Tape, array: int, position: int, out: Bytes, at: int) -> int:
    """Append the element that the array is an alias of, and return its end.

    With a `position` of -1, the element gains no `$position`.
    """
    member = tape[array]
    element = tape[member.start]
    quote = element.kind == STRING
    if position < 0:
        at = copy_bytes(data, element.start - quote, element.end + quote, out, at)
    elif element.kind == OBJECT:  # as its last member
        has_members = element.after > member.start + 1
        at = copy_bytes(data, element.start, element.end - 1, out, at)
        out[at] = _COMMA
        at = copy_bytes(_MEMBER, 0, len(_MEMBER), out, at + has_members)
        at += write_count(position, out[at:])
        at = copy_bytes(data, element.end - 1, element.end, out, at)
    else:  # beside the element, under a dotted name
        at = copy_bytes(data, element.start - quote, element.end + quote, out, at)
        out[at] = _COMMA
        at = copy_bytes(data, member.name_start - 1, member.name_end, out, at + 1)
        at = copy_bytes(_SUFFIX, 0, len(_SUFFIX), out, at)
        at += write_count(position, out[at:])
    return at
