"""A map may give a key again, and then its last value counts. Blanks replace the earlier member."""

from typing import Any

import numpy as np

from stream_ftrl.batches import Bytes
from stream_ftrl.events.faults import MAX_RECORD_BYTES
from stream_ftrl.kernels import byte, inline, mix64, subroutine
from stream_ftrl.schemas.scalars import COMMA, QUOTE

_KEY = np.dtype([("record", "i8"), ("owner", "i8"), ("start", "i8")])
_PLACES = MAX_RECORD_BYTES // 2  # a member takes five bytes or more, so most places stay free
_SPACE, _BACKSLASH, _OPEN, _CLOSE = b" \\{}"


def new_keys() -> Any:
    """A hash table of the keys of one record. Its last row has the number of that record."""
    return np.zeros(_PLACES + 1, _KEY)


@inline
def forget_keys(keys: Any) -> None:
    keys[_PLACES].record += 1


@subroutine
def note_key(keys: Any, owner: int, out: Bytes, start: int, end: int) -> None:
    """The key has just been written, in quotes. `owner` tells the record's maps apart."""
    bits, record = mix64(np.uint64(owner)), keys[_PLACES].record
    for at in range(start + 1, end - 1):
        bits = (bits ^ np.uint64(byte(out, at))) * np.uint64(0x100000001B3)
    place = np.int64(mix64(bits)) & _PLACES - 1
    while keys[place].record == record:
        earlier, same = keys[place].start, 0
        while start + same < end and byte(out, earlier + same) == byte(out, start + same):
            same += 1
        if keys[place].owner == owner and start + same == end:
            _blank_member(out, earlier)
            break
        place = place + 1 & _PLACES - 1
    key = keys[place]
    key.record, key.owner, key.start = record, owner, start


@inline
def _blank_member(out: Bytes, at: int) -> None:
    """Up to its comma, and with it."""
    symbol, depth, in_text, escaped = 0, 0, False, False
    while in_text or depth or symbol != COMMA:
        symbol = byte(out, at)
        out[at], at = _SPACE, at + 1
        if not in_text:  # brackets are braces in upper case
            depth += (symbol | 0x20 == _OPEN) - (symbol | 0x20 == _CLOSE)
        in_text ^= symbol == QUOTE and not escaped
        escaped = symbol == _BACKSLASH and not escaped
