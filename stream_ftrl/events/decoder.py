"""Reads of each record what the join needs: whether it counts, its id, its request and its time."""

from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import (
    FILTERED,
    NO_REQUEST,
    NO_TIMESTAMP,
    Blobs,
    Bools,
    Bytes,
    Events,
    Hashes,
    Ints,
    Records,
)
from stream_ftrl.config.base import DAY
from stream_ftrl.config.events import KEY, POSITION, TIMESTAMP, EventSettings
from stream_ftrl.config.times import iso_milliseconds
from stream_ftrl.events import slates, times
from stream_ftrl.events.canonical import (
    NOWHERE,
    decimal_of,
    hash_buffer,
    hash_value,
    new_text,
    write_count,
)
from stream_ftrl.events.filters import Filter, passes
from stream_ftrl.events.layouts import Graph, Layouts, is_missed, scan_by_layout
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES, ParseError
from stream_ftrl.events.paths import find, find_nth, packed
from stream_ftrl.events.scanner import ALIAS, ARRAY, NULL, NUMBER, STRING, Tape, new_tape, scan
from stream_ftrl.events.slates import Slate
from stream_ftrl.events.xxh64 import xxh64
from stream_ftrl.kernels import copy_bytes, inline, kernel, subroutine

_UNUSED, _IN_VALUE, _ON_RECORD, _PLACE = range(4)
_TIME, _REQUEST, _FIRST_ID = range(3)
_LATEST = 253_402_300_799_999  # the last millisecond that ISO 8601 can spell
_EVENT = np.dtype(
    [("id", "u8"), ("request", "u8")]
    + [(name, "i8") for name in ("time", "row", "item", "start", "end", "text_start", "text_end")]
    + [("parse_error", "u1")],
    align=True,
)
"""`start` and `end` are of an item's own record. The text is a time that is left to Python."""


class _Shape(NamedTuple):
    paths: Blobs
    """Of the time, the request, and the parts of the id."""
    places: Ints
    time_format: Bytes
    where: Filter
    slate: Slate
    parsed: bool
    """False if nothing is needed of the value."""


class _Work(NamedTuple):
    tape: Tape
    text: Bytes
    now: int
    graph: Graph
    members: NDArray[np.int16]
    missed: Bools


class Decoder:
    def __init__(self, settings: EventSettings, numbered: bool = False) -> None:
        """`numbered` says that a slate's items need their `$position` as a feature."""
        each, self._format = getattr(settings, "each", None), settings.time_format
        paths = [settings.time, settings.request_id, *settings.id_parts]
        special = {None: _UNUSED, KEY: _ON_RECORD, TIMESTAMP: _ON_RECORD}
        special |= {f"{each}.{POSITION}": _PLACE} if each else {}
        places = np.array([special.get(path, _IN_VALUE) for path in paths])
        self._shape = _Shape(
            packed([path or "" for path in paths]),
            places,
            np.frombuffer((self._format or "").encode(), np.uint8),
            Filter.of(settings),
            Slate.of(each, numbered or _PLACE in places),
            bool(_IN_VALUE in places or settings.where or each),
        )
        self._layouts = Layouts([path or "" for path in (*paths, *settings.where, each)])
        self._no_filter = Filter.of(settings.model_copy(update={"where": {}}))

    def decode(self, records: Records, now: int) -> Events:
        return self.split(records, now)[1]

    def split(self, records: Records, now: int) -> tuple[Records, Events]:
        """A record and an event for each impression, or for each click.

        `now` is the wall time, which tells an hour such as 2026010103 from an epoch time.
        """
        found, written = _decode(records, self._shape, self._layouts, now + DAY)
        events = Events(
            *(found[name].copy() for name in ("id", "request", "time", "parse_error", "item"))
        )
        for row in np.flatnonzero(found["text_end"]).tolist():
            text = records.values.data[found["text_start"][row] : found["text_end"][row]]
            events.times[row] = time = _parse_time(text.tobytes(), self._format)
            events.parse_errors[row] = (
                ParseError.NONE if 0 <= time <= _LATEST else ParseError.BAD_TIME
            )
        if len(self._shape.slate.path):
            written.flags.writeable = False
            values = Blobs(written, found["start"].copy(), found["end"].copy())
            records = records.take(found["row"])._replace(values=values)
        stamped = records.timestamps != NO_TIMESTAMP
        np.minimum(events.times, records.timestamps, out=events.times, where=stamped)
        return records, events

    def requests(self, keys: Blobs, values: Blobs) -> Hashes:
        """The request of each example."""
        zeros, places = np.zeros(values.size, np.int64), self._shape.places.copy()
        if places[_REQUEST] == _UNUSED:
            return zeros.view(np.uint64)
        places[_TIME] = places[_FIRST_ID:] = _UNUSED
        shape = self._shape._replace(
            places=places, where=self._no_filter, slate=Slate.of(None, False)
        )
        records = Records(zeros, zeros, zeros, keys, values)
        requests: Hashes = _decode(records, shape, self._layouts, 0)[0]["request"]
        return requests.copy()

    def ids(self, keys: Blobs, values: Blobs) -> list[Any]:
        """Each example's id as it was written, to be put into JSON. None where there is none."""
        parts = [self._id_part(n, keys, values) for n in range(_FIRST_ID, len(self._shape.places))]
        return parts[0] if len(parts) == 1 else list(map(list, zip(*parts, strict=True)))

    def _id_part(self, number: int, keys: Blobs, values: Blobs) -> list[Any]:
        if self._shape.places[number] == _ON_RECORD:
            texts = map(keys.item, range(keys.size))
            return [text.decode(errors="backslashreplace") or None for text in texts]
        return values_at(values, self._shape.paths.item(number).decode())


def values_at(values: Blobs, path: str) -> list[Any]:
    """Each record's number or text at a path, as raw JSON, or None."""
    found = Blobs.blank(values.size)._replace(data=values.data)
    buffers = new_tape(values.longest), new_text(values.longest)
    _locate(values, np.frombuffer(path.encode(), np.uint8), *buffers, found)
    data, spans = values.data.data, zip(found.starts.tolist(), found.ends.tolist(), strict=True)
    return [msgspec.Raw(data[start:end].tobytes()) if end else None for start, end in spans]


@lru_cache(4096)
def _parse_time(text: bytes, pattern: str | None) -> int:
    try:
        return iso_milliseconds(str(msgspec.json.decode(text)), pattern)
    except (ValueError, msgspec.DecodeError):
        return -1


def _decode(records: Records, shape: _Shape, layouts: Layouts, now: int) -> tuple[Any, Bytes]:
    """The events, and for slates the bytes of their records."""
    longest = records.values.longest
    tape, missed = new_tape(longest), np.zeros(records.size, np.bool_)
    work = _Work(tape, new_text(longest), now, layouts.graph, np.empty(len(tape), np.int16), missed)
    events, out = np.empty(records.size, _EVENT), np.empty(0, np.uint8)
    row = count = used = 0
    while True:
        row, count, used, items, room = _fill(records, shape, work, events, out, row, count, used)
        if row == records.size:
            layouts.learn(records.values, missed)
            return events[:count], out[:used]
        growth = min((records.size + row + 1) / (row + 1), 16)  # as if the rest were alike
        if count + items > len(events):
            events = _grown(events[:count], int((count + items) * growth))
        if used + room > len(out):
            out = _grown(out[:used], int((used + room) * growth))


def _grown(filled: Any, size: int) -> Any:
    larger = np.empty(size, filled.dtype)
    larger[: len(filled)] = filled
    return larger


@kernel
def _fill(
    records: Records,
    shape: _Shape,
    work: _Work,
    events: Any,
    out: Bytes,
    first: int,
    count: int,
    used: int,
) -> tuple[int, int, int, int, int]:
    """Stops at a record that does not fit, and says how many events and bytes it needs."""
    (data, starts, ends), (tape, text, now) = records.values, work[:3]
    is_slate = len(shape.slate.path) > 0
    for row in range(first, len(starts)):
        parse_error, array = _scan(records, row, shape, work)
        items, room = 1, ends[row] - starts[row] if is_slate else 0
        if array != NOWHERE:
            items, needed = slates.measure(tape, array, room)
            parse_error = (
                ParseError.TOO_MANY_ITEMS.value if not needed else 0 if items else FILTERED
            )
            items, room, array = (1, room, NOWHERE) if parse_error else (items, needed, array)
        if count + items > len(events) or used + room > len(out):
            return row, count, used, items, room
        node, element = tape[max(array, 0)], array + 1
        bounds = starts[row], node.start, node.end, ends[row]
        for item in range(items):
            event, count = events[count], count + 1
            if array != NOWHERE:
                node.kind, node.start, element = ALIAS, element, tape[element].after
            _read(records, row, item, parse_error, shape, tape, text, now, event)
            event.start = used
            if array == NOWHERE and is_slate:
                used = copy_bytes(data, starts[row], ends[row], out, used)
            elif array != NOWHERE and event.parse_error != FILTERED:
                place = item if shape.slate.numbered else -1
                used = slates.write_item(data, bounds, tape, array, place, out, used)
            event.end = used
    return len(starts), count, used, 0, 0


@inline
def _scan(records: Records, row: int, shape: _Shape, work: _Work) -> tuple[int, int]:
    """The record's fault, and the node of its slate's array."""
    data, start, end = records.values.data, records.values.starts[row], records.values.ends[row]
    if end - start + records.keys.ends[row] - records.keys.starts[row] > MAX_RECORD_BYTES:
        return ParseError.TOO_LARGE.value, NOWHERE
    if start == end:  # a tombstone has no field, so only `not` would let it pass
        wanted = False
        for negated in shape.where.negated:
            wanted |= not negated
        return FILTERED if wanted else ParseError.EMPTY.value, NOWHERE
    if not shape.parsed:
        return 0, NOWHERE
    tape, text = work.tape, work.text
    parse_error, walked = scan_by_layout(data, start, end, tape, work.graph, work.members)
    work.missed[row] = is_missed(data, end, parse_error, walked)
    if parse_error or not len(shape.slate.path):
        return parse_error, NOWHERE
    array = find(data, tape, 0, shape.slate.path, text)
    if array == NOWHERE or tape[array].kind == NULL:
        return ParseError.MISSING_ITEMS.value if passes(
            shape.where, data, tape, text
        ) else FILTERED, NOWHERE
    return 0, array if tape[array].kind == ARRAY else NOWHERE  # anything else is one item


@subroutine
def _read(
    records: Records,
    row: int,
    item: int,
    parse_error: int,
    shape: _Shape,
    tape: Tape,
    text: Bytes,
    now: int,
    event: Any,
) -> None:
    data = records.values.data
    event.id = event.request = event.time = event.text_end = 0
    event.row, event.item, event.parse_error = row, item, parse_error
    if parse_error:
        return
    if len(shape.where.negated) and not passes(shape.where, data, tape, text):
        event.parse_error = FILTERED
        return
    for part in range(_REQUEST, len(shape.places)):
        hashed = _identify(records, event, shape, part, tape, text, event.id)
        if part == _REQUEST:
            event.request = hashed
        elif hashed == NO_REQUEST:
            event.parse_error = ParseError.BAD_ID.value
            return
        else:
            event.id = hashed
    if shape.places[_TIME] == _ON_RECORD:
        event.time = records.timestamps[row]
        event.parse_error = ParseError.MISSING_TIME.value if event.time == NO_TIMESTAMP else 0
        return
    found = find_nth(data, tape, shape.paths, _TIME, text)
    if found == NOWHERE or tape[found].kind == NULL:
        event.parse_error = ParseError.MISSING_TIME.value
    else:
        _read_time(data, tape[found], shape.time_format, text, now, event)


@inline
def _read_time(data: Bytes, node: Any, pattern: Bytes, text: Bytes, now: int, event: Any) -> None:
    event.time, quote = times.UNKNOWN, node.kind == STRING
    if node.kind in (NUMBER, STRING):
        digits = 0 if len(pattern) else decimal_of(data, node, text)
        if digits:
            event.time = times.epoch_time(text, digits, now)
        elif len(pattern):
            event.time = times.formatted_time(data, node.start, node.end, pattern)
        else:
            event.time = times.iso_time(data, node.start, node.end)
        if event.time == times.UNKNOWN and not digits:
            event.text_start, event.text_end = node.start - quote, node.end + quote
    event.parse_error = ParseError.BAD_TIME.value if event.time == times.UNKNOWN else 0


@inline
def _identify(
    records: Records, event: Any, shape: _Shape, number: int, tape: Tape, text: Bytes, seed: Any
) -> Any:
    """The hash of an id, or 0 if there is none. That of the part before is its seed."""
    data, keys, row, place = records.values.data, records.keys, event.row, shape.places[number]
    if place == _ON_RECORD and keys.ends[row] > keys.starts[row]:
        return xxh64(keys.data, keys.starts[row], keys.ends[row], seed)
    if place == _PLACE:
        return hash_buffer(text, write_count(event.item, text), seed)
    found = find_nth(data, tape, shape.paths, number, text) if place == _IN_VALUE else NOWHERE
    if found != NOWHERE:
        node = tape[found]
        if node.kind in (NUMBER, STRING) and node.end > node.start:
            return hash_value(data, node, text, seed)
    return np.uint64(NO_REQUEST)


@kernel
def _locate(values: Blobs, path: Bytes, tape: Tape, text: Bytes, found: Blobs) -> None:
    for row in range(len(values.starts)):
        if scan(values.data, values.starts[row], values.ends[row], tape) == 0:
            at = find(values.data, tape, 0, path, text)
            if at != NOWHERE and tape[at].kind in (NUMBER, STRING):
                quote = tape[at].kind == STRING
                found.starts[row], found.ends[row] = tape[at].start - quote, tape[at].end + quote
