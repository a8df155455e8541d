"""Reads a record that is a JSON array as its events, as a gateway writes a batch of them.

The array is only cut at its commas, and each element is then decoded as a record of its own. So a
bad element loses no other, unless it leaves a quote or a bracket open. The elements share their
record's offset, key and timestamp. `Events.items` tells them apart, as it does a slate's items.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import FILTERED, Blobs, Bools, Bytes, Events, Ints, Records
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES, ParseError
from stream_ftrl.events.scanner import BACKSLASH, FRAMING_BYTES, QUOTE, TO_CLOSING, next_symbol
from stream_ftrl.kernels import byte, inline, kernel, word

OPEN_ARRAY = ord("[")
_CLOSE_ARRAY = OPEN_ARRAY + TO_CLOSING
_OPEN_OBJECT = ord("{")
_CLOSE_OBJECT = _OPEN_OBJECT + TO_CLOSING
_COMMA = ord(",")
_BYTE_ORDER_MARK = np.uint64(0xBFBBEF)
_MOST_EVENTS = 2**16 - 1  # of a record, since workers store an item's number in two bytes
_MOST_ELEMENTS = 2**17  # of a batch, unless it is a single record
_ELEMENT = np.dtype([("row", "i8"), ("start", "i8"), ("end", "i8"), ("empty", "?")], align=True)


class Elements(NamedTuple):
    """A batch in which each array has given way to its elements."""

    records: Records
    rows: Ints
    """The row that each had in the batch."""
    empty: Bools
    """Which are arrays without an element. These stay as they were."""


def split_arrays(records: Records) -> Elements:
    """Return a record for each element of each array, and the other records as they are."""
    found = np.empty(4 * records.size, _ELEMENT)
    count = _find_elements(records.values, found)
    if count > len(found):
        found = np.empty(count, _ELEMENT)
        _find_elements(records.values, found)
    rows = found["row"][:count].copy()
    values = Blobs(records.values.data, found["start"][:count].copy(), found["end"][:count].copy())
    return Elements(records.take(rows)._replace(values=values), rows, found["empty"][:count])


def decode_with_arrays(
    decode: Callable[[Records], tuple[Records, Events]], raw: Records
) -> tuple[Records, Events]:
    """Decode a batch that may have arrays, by a function that reads only objects.

    Arrays are looked for only once a record has failed, so a batch of objects pays nothing. Of a
    batch with very many elements, only the first records are decoded.
    """
    records, events = decode(raw)
    if not (events.parse_errors == ParseError.NOT_JSON.value).any():
        return records, events
    first = raw
    while first.size > 1 and _find_elements(first.values, np.empty(0, _ELEMENT)) > _MOST_ELEMENTS:
        first = first.take(slice(first.size // 2))
    elements = split_arrays(first)
    unchanged = np.array_equal(elements.records.values.starts, raw.values.starts)
    if unchanged and not elements.empty.any():
        return records, events
    records, events = decode(elements.records)
    element_rows = events.record_rows()
    rows = elements.rows[element_rows]
    items = np.arange(len(rows)) - np.searchsorted(rows, rows)
    events.parse_errors[elements.empty[element_rows]] = FILTERED
    events.parse_errors[items >= _MOST_EVENTS] = ParseError.TOO_MANY_ITEMS
    return records, events._replace(items=items)


@kernel
def _find_elements(values: Blobs, found: Any) -> int:
    """Note the elements in `found`, as far as they fit, and return how many there are."""
    data = values.data
    count = 0
    for row in range(len(values.starts)):
        start = values.starts[row]
        end = values.ends[row]
        at, symbol = _first_symbol(data, start, end)
        if symbol != OPEN_ARRAY or end - start > MAX_RECORD_BYTES:
            count = _note(found, count, row, start, end, False)
            continue
        at, _ = next_symbol(data, at + 1, end)
        stop = _element_end(data, at, end)
        if stop == end or (stop == at and byte(data, at) == _CLOSE_ARRAY):  # no array, or `[]`
            count = _note(found, count, row, start, end, stop != end)
            continue
        count = _note(found, count, row, at, stop, False)
        while stop < end and byte(data, stop) == _COMMA:
            at, _ = next_symbol(data, stop + 1, end)
            stop = _element_end(data, at, end)
            count = _note(found, count, row, at, stop, False)
    return count


@inline
def _note(found: Any, count: int, row: int, start: int, end: int, empty: bool) -> int:
    """Append an element if it fits, and return the new count."""
    if count < len(found):
        element = found[count]
        element.row = row
        element.start = start
        element.end = end
        element.empty = empty
    return count + 1


@inline
def _first_symbol(data: Bytes, start: int, end: int) -> tuple[int, int]:
    """Return the offset and the first byte of a record's JSON, after what the scanner skips."""
    if end - start >= 3 and word(data, start, 3) == _BYTE_ORDER_MARK:
        return next_symbol(data, start + 3, end)
    if end - start > FRAMING_BYTES and byte(data, start) == 0:
        return next_symbol(data, start + FRAMING_BYTES, end)
    return next_symbol(data, start, end)


@inline
def _element_end(data: Bytes, at: int, end: int) -> int:
    """Return the offset of the comma after an element, or of the bracket that ends the record.

    If there is neither, as in a record that was cut off, the element runs to `end`.
    """
    depth = 0
    in_string = False
    while at < end:
        symbol = byte(data, at)
        if symbol == QUOTE:
            in_string = not in_string
        elif in_string:
            at += symbol == BACKSLASH
        elif symbol in (OPEN_ARRAY, _OPEN_OBJECT):
            depth += 1
        elif depth and symbol in (_CLOSE_ARRAY, _CLOSE_OBJECT):
            depth -= 1
        elif not depth and symbol == _COMMA:
            return at
        elif symbol == _CLOSE_ARRAY:
            after, _ = next_symbol(data, at + 1, end)
            return at if after == end else end
        at += 1
    return end
