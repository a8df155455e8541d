"""Finds how little of a record must be scanned for its id and its time.

Most producers write those first, and sampling drops most records, whose other members then need
never be read. The *head* of a record ends with the last top-level member that may be wanted. To
know that none comes later, the text is searched for the wanted names, which is faster than a scan.

The same search sends to the scanner what is most often wrong with a record: an end that is cut
off, or a byte that is not plain ASCII. Any other mistake after the head is found when the record is
hashed. The answer depends on the record's own bytes alone.
"""

import re
from collections.abc import Iterable

from stream_ftrl.batches import Blobs, Bytes
from stream_ftrl.events.paths import packed
from stream_ftrl.events.scanner import QUOTE
from stream_ftrl.kernels import WIDTH, byte, count_bits, equals, inline, last, specials

NO_NAMES = packed([])
"""With these, all of every record is scanned."""

_NAMES = 4  # a fixed number, so that their letters stay in registers
_STEP = WIDTH - 2  # so that a quote and the next two letters are always in one vector
_WHITE_SPACE = tuple(b" \r\n")
_OPEN = ord("{")
_CLOSE = ord("}")
_AFTER_A_NAME = tuple(b'".[')  # a member may have a longer part of a path as its name


def top_level_names(paths: Iterable[str]) -> Blobs:
    """Return the first step of each path, or NO_NAMES if the search cannot take them."""
    names = sorted({re.split(r"[.[]", path)[0] for path in paths})
    if not 0 < len(names) <= _NAMES or min(map(len, names)) < 2:
        return NO_NAMES
    return packed((names * _NAMES)[:_NAMES])


@inline
def head_end(data: Bytes, start: int, end: int, names: Blobs) -> int:
    """Return an offset in the last member that must be scanned, or `end` for all of them."""
    stop = end
    while stop > start and byte(data, stop - 1) in _WHITE_SPACE:
        stop -= 1
    if not len(names.starts) or stop - start < 2 * WIDTH or byte(data, stop - 1) != _CLOSE:
        return end
    found = start
    open_braces = 0
    seen_to = start
    while seen_to < stop:
        at = min(max(seen_to - (WIDTH - _STEP), start), stop - WIDTH)
        new = -1 << (seen_to - at)
        open_braces += count_bits(equals(data, at, _OPEN) & new)
        open_braces -= count_bits(equals(data, at, _CLOSE) & new)
        needed = _needed(data, at, stop, names)
        if needed:
            found = max(found, at + last(needed))
            if 2 * found > start + stop:  # a walk by the layouts is then faster
                return end
        seen_to = at + WIDTH
    return end if open_braces else found


@inline
def _needed(data: Bytes, at: int, stop: int, names: Blobs) -> int:
    """Return the mask of a vector's bytes that are not plain, or that open one of the names."""
    quotes = equals(data, at, QUOTE)
    needed = specials(data, at) & ~quotes
    first_letters = 0
    second_letters = 0
    for number in range(_NAMES):
        name_start = names.starts[number]
        first_letters |= equals(data, at, byte(names.data, name_start))
        second_letters |= equals(data, at, byte(names.data, name_start + 1))
    likely = quotes << 2 & first_letters << 1 & second_letters
    while likely:
        second = last(likely)
        if _is_name(data, at + second - 1, stop, names):
            return needed | 1 << (second - 2)
        likely ^= 1 << second
    return needed


@inline
def _is_name(data: Bytes, at: int, stop: int, names: Blobs) -> bool:
    """Return whether one of the names stands at this offset."""
    for number in range(_NAMES):
        name_start = names.starts[number]
        size = names.ends[number] - name_start
        if at + size < stop and byte(data, at + size) in _AFTER_A_NAME:
            same = 0
            while same < size and byte(data, at + same) == byte(names.data, name_start + same):
                same += 1
            if same == size:
                return True
    return False
