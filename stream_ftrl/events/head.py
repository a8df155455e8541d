"""Finds how little of a record must be scanned for its id and its time.

Most producers write those first, and sampling drops most records, whose other members then need
never be read. The *head* of a record ends with the last top-level member that may be wanted. To
know that none comes later, the text is searched from its end for the wanted names, which takes a
fraction of the time of a scan.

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

_WHITE_SPACE = tuple(b" \r\n")
_OPEN = ord("{")
_CLOSE = ord("}")
_AFTER_A_NAME = tuple(b'".[')  # a member may have a longer part of a path as its name
_STEP = WIDTH - 2  # so that a quote and the next two letters are always in one vector
_NOT_FOUND = -1


def top_level_names(paths: Iterable[str]) -> Blobs:
    """Return the first step of each path."""
    names = sorted({re.split(r"[.[]", path)[0] for path in paths})
    return packed(names) if all(names) else NO_NAMES


@inline
def head_end(data: Bytes, start: int, end: int, names: Blobs) -> int:
    """Return an offset in the last member that must be scanned, or `end` for all of them."""
    stop = end
    while stop > start and byte(data, stop - 1) in _WHITE_SPACE:
        stop -= 1
    if not len(names.starts) or stop - start < 2 * WIDTH or byte(data, stop - 1) != _CLOSE:
        return end
    found = _NOT_FOUND
    open_braces = 0
    at = stop - WIDTH
    new = -1  # the mask of the bytes that no earlier vector had
    while True:
        open_braces += count_bits(equals(data, at, _OPEN) & new)
        open_braces -= count_bits(equals(data, at, _CLOSE) & new)
        needed = _needed(data, at, stop, names) if found == _NOT_FOUND else 0
        if needed:
            found = at + last(needed)
            if 2 * found > start + stop:  # a walk through the layouts is then faster
                return end
        if at == start:
            return end if open_braces or found == _NOT_FOUND else found
        step = min(_STEP, at - start)
        new = (1 << step) - 1
        at -= step


@inline
def _needed(data: Bytes, at: int, stop: int, names: Blobs) -> int:
    """Return the mask of a vector's bytes that are not plain, or that open one of the names."""
    quotes = equals(data, at, QUOTE)
    needed = specials(data, at) & ~quotes
    for number, first in enumerate(names.starts):
        size = names.ends[number] - first
        second = min(size, 2)
        likely = quotes & equals(data, at, byte(names.data, first)) >> 1
        likely &= equals(data, at, byte(names.data, first + second - 1)) >> second
        while likely:
            bit = last(likely)
            likely ^= 1 << bit
            if _is_name(data, at + bit + 1, stop, names.data[first : first + size]):
                needed |= 1 << bit
    return needed


@inline
def _is_name(data: Bytes, at: int, stop: int, name: Bytes) -> bool:
    if at + len(name) >= stop or byte(data, at + len(name)) not in _AFTER_A_NAME:
        return False
    for place in range(len(name)):  # noqa: SIM110 - kernels have no `all`
        if byte(data, at + place) != byte(name, place):
            return False
    return True
