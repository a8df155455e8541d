"""Reads of each record what the join needs: whether it counts, its id, its request and its time.

One kernel goes through a batch. It scans each record, applies `where`, hashes the ids and parses
the time. A record usually gives one event. A slate gives one for each item (see `slates`).
Features are not read here, since sampling may yet drop the event. For the same reason, the scan
of an impression may stop early: see `head`.

Two things are left to Python: growing the buffers, which a kernel cannot do, and the times whose
form `times` does not know.
"""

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
    Context,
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
    new_text,
    write_count,
)
from stream_ftrl.events.filters import Filter, passes
from stream_ftrl.events.gathering import whole
from stream_ftrl.events.head import NO_NAMES, head_end, top_level_names
from stream_ftrl.events.ids import hash_id, hash_id_bytes
from stream_ftrl.events.layouts import Graph, Layouts, is_missed, scan_by_layout
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES, ParseError
from stream_ftrl.events.paths import find, find_nth, packed
from stream_ftrl.events.scanner import (
    ALIAS,
    ARRAY,
    NULL,
    NUMBER,
    STRING,
    Tape,
    new_tape,
    scan,
    scan_until,
)
from stream_ftrl.events.slates import Slate
from stream_ftrl.kernels import inline, kernel, subroutine

_TIME, _REQUEST, _FIRST_ID = range(3)
"""The order of a shape's paths. The id may have more parts, which follow."""
_UNUSED, _IN_VALUE, _ON_RECORD, _ITEM_POSITION = range(4)
"""Where a path leads: nowhere, into the JSON, to Kafka's key or timestamp, or to `$position`."""
_LATEST = 253_402_300_799_999  # the last millisecond of the year 9999, where ISO 8601 ends
_MOST_GROWTH = 16  # by which a buffer may exceed what is known to be needed
_EVENT = np.dtype(
    [
        ("id", "u8"),
        ("request", "u8"),
        ("time", "i8"),
        ("row", "i8"),  # of its record in the batch
        ("item", "i8"),  # its position in a slate
        ("start", "i8"),  # the bytes of an item's element, as it was written out
        ("end", "i8"),
        ("array_start", "i8"),  # the bytes of the record that the element replaces
        ("array_end", "i8"),
        ("text_start", "i8"),  # the bytes of a time that is left to Python
        ("text_end", "i8"),
        ("parse_error", "u1"),
    ],
    align=True,
)


class _Shape(NamedTuple):
    """A topic's event settings, in the form that kernels read."""

    paths: Blobs
    """Of the time, the request, and the parts of the id."""
    sources: Ints
    """Where each path leads."""
    time_format: Bytes
    where: Filter
    slate: Slate
    head_names: Blobs
    parsed: bool
    """False if nothing is needed of the value."""


class _Work(NamedTuple):
    """What decoding one batch takes, beside its input and its output."""

    tape: Tape
    text: Bytes
    now: int
    graph: Graph
    edges: NDArray[np.int16]
    missed: Bools
    """The records that the layouts may learn from."""


class Decoder:
    """Decodes the records of one topic."""

    def __init__(
        self, settings: EventSettings, numbered: bool = False, stops_early: bool = False
    ) -> None:
        """Prepare a side's paths. With `numbered`, a slate's items get their `$position`.

        `stops_early` leaves it to a later scan to find what is wrong after a record's head.
        """
        each = getattr(settings, "each", None)
        paths = [settings.time, settings.request_id, *settings.id_parts]
        special = {None: _UNUSED, KEY: _ON_RECORD, TIMESTAMP: _ON_RECORD}
        if each:
            special[f"{each}.{POSITION}"] = _ITEM_POSITION
        sources = np.array([special.get(path, _IN_VALUE) for path in paths])
        in_value = [path for path in paths if path is not None and path not in special]
        head_names = top_level_names([*in_value, *settings.where])
        self._format = settings.time_format
        self._shape = _Shape(
            paths=packed([path or "" for path in paths]),
            sources=sources,
            time_format=np.frombuffer((self._format or "").encode(), np.uint8),
            where=Filter.of(settings),
            slate=Slate.of(each, numbered or _ITEM_POSITION in sources),
            head_names=head_names if stops_early and not each else NO_NAMES,
            parsed=bool(_IN_VALUE in sources or settings.where or each),
        )
        self._layouts = Layouts([path or "" for path in (*paths, *settings.where, each)])
        self._no_filter = Filter.of(settings.model_copy(update={"where": {}}))

    def decode(self, records: Records, now: int) -> Events:
        """Return the events of `read`, without their records."""
        _, events = self.read(records, now)
        return events

    def split(self, records: Records, now: int) -> tuple[Records, Events]:
        """Return what `read` does, with a whole record for each item of a slate."""
        records, events = self.read(records, now)
        return whole(records), events

    def read(self, records: Records, now: int) -> tuple[Records, Events]:
        """Return a record and an event for each impression, or for each click.

        `now` is the wall time, which tells an hour such as 2026010103 from an epoch time.
        An event's time is never later than its record's timestamp.
        """
        found, written = _decode(records, self._shape, self._layouts, now + DAY)
        events = Events(
            ids=found["id"].copy(),
            requests=found["request"].copy(),
            times=found["time"].copy(),
            parse_errors=found["parse_error"].copy(),
            items=found["item"].copy(),
        )
        for row in np.flatnonzero(found["text_end"]).tolist():
            text = records.values.data[found["text_start"][row] : found["text_end"][row]]
            time = _parse_time(text.tobytes(), self._format)
            valid = 0 <= time <= _LATEST
            events.times[row] = time
            events.parse_errors[row] = ParseError.NONE if valid else ParseError.BAD_TIME
        if len(self._shape.slate.path):
            records = _items(records.take(found["row"]), found, written)
        stamped = records.timestamps != NO_TIMESTAMP
        np.minimum(events.times, records.timestamps, out=events.times, where=stamped)
        return records, events

    def requests(self, keys: Blobs, values: Blobs) -> Hashes:
        """Return the hash of each example's request id, or 0 where there is none."""
        zeros = np.zeros(values.size, np.int64)
        sources = self._shape.sources.copy()
        if sources[_REQUEST] == _UNUSED:
            return zeros.view(np.uint64)
        sources[_TIME] = _UNUSED
        sources[_FIRST_ID:] = _UNUSED
        shape = self._shape._replace(
            sources=sources, where=self._no_filter, slate=Slate.of(None, numbered=False)
        )
        records = Records(zeros, zeros, zeros, keys, values)
        found, _ = _decode(records, shape, self._layouts, now=0)
        requests: Hashes = found["request"]
        return requests.copy()

    def ids(self, keys: Blobs, values: Blobs) -> list[Any]:
        """Return each example's id as it was written, to be put into JSON, or else None.

        An id of several parts is a list of them.
        """
        return self.ids_of(self.id_texts(keys, values))

    def id_texts(self, keys: Blobs, values: Blobs) -> list[Blobs]:
        """Return where each part of the examples' ids is written, in their keys or values."""
        shape = self._shape
        return [
            keys if source == _ON_RECORD else _texts_at(values, shape.paths.item(number))
            for number, source in enumerate(shape.sources[_FIRST_ID:], _FIRST_ID)
        ]

    def ids_of(self, texts: list[Blobs]) -> list[Any]:
        """Return the `ids` of these `id_texts`."""
        parts = [
            _key_texts(part) if source == _ON_RECORD else _raw_json(part)
            for part, source in zip(texts, self._shape.sources[_FIRST_ID:], strict=True)
        ]
        if len(parts) == 1:
            return parts[0]
        return list(map(list, zip(*parts, strict=True)))


def _texts_at(values: Blobs, path: bytes) -> Blobs:
    """Return each record's number or text at a path, as JSON. It is empty if there is none."""
    found = Blobs.blank(values.size)._replace(data=values.data)
    tape = new_tape(values.longest)
    text = new_text(values.longest)
    _locate(values, np.frombuffer(path, np.uint8), tape, text, found)
    return found


def _key_texts(keys: Blobs) -> list[Any]:
    texts = map(keys.item, range(keys.size))
    return [text.decode(errors="backslashreplace") or None for text in texts]


def _raw_json(texts: Blobs) -> list[Any]:
    data = texts.data.data
    spans = zip(texts.starts.tolist(), texts.ends.tolist(), strict=True)
    return [msgspec.Raw(data[start:end].tobytes()) if start < end else None for start, end in spans]


def _items(records: Records, found: Any, elements: Bytes) -> Records:
    """Return each event's element, in the context of its slate."""
    elements.flags.writeable = False
    context = Context(
        before=records.values._replace(ends=found["array_start"].copy()),
        after=records.values._replace(starts=found["array_end"].copy()),
    )
    values = Blobs(elements, found["start"].copy(), found["end"].copy())
    return records._replace(values=values, context=context)


@lru_cache(4096)
def _parse_time(text: bytes, pattern: str | None) -> int:
    """Return the time in a JSON value that the kernels could not read, or -1."""
    try:
        return iso_milliseconds(str(msgspec.json.decode(text)), pattern)
    except (ValueError, msgspec.DecodeError):
        return -1


def _decode(records: Records, shape: _Shape, layouts: Layouts, now: int) -> tuple[Any, Bytes]:
    """Return an `_EVENT` for each event, and for slates the bytes of their items' elements."""
    longest = records.values.longest
    tape = new_tape(longest)
    work = _Work(
        tape=tape,
        text=new_text(longest),
        now=now,
        graph=layouts.graph,
        edges=np.empty(len(tape), np.int16),
        missed=np.zeros(records.size, np.bool_),
    )
    events = np.empty(records.size, _EVENT)
    out = np.empty(0, np.uint8)
    row = 0
    count = 0
    used = 0
    while True:
        row, count, used, items, size = _fill(records, shape, work, events, out, row, count, used)
        if row == records.size:
            layouts.learn(records.values, work.missed)
            return events[:count], out[:used]
        growth = min((records.size + row + 1) / (row + 1), _MOST_GROWTH)  # if the rest are similar
        if count + items > len(events):
            events = _grown(events[:count], int((count + items) * growth))
        if used + size > len(out):
            out = _grown(out[:used], int((used + size) * growth))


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
    """Decode from row `first` on, appending to `count` events and to `used` bytes of `out`.

    It stops at the end, or at a record that does not fit. It returns that row, the new `count` and
    `used`, and how many events and bytes the record needs.
    """
    data = records.values.data
    tape = work.tape
    for row in range(first, len(records.values.starts)):
        start = records.values.starts[row]
        end = records.values.ends[row]
        parse_error, array = _scan(records, row, shape, work)
        items = 1
        size = 0
        if array != NOWHERE:
            length, needed = slates.measure(tape, array, end - start)
            if not needed:
                parse_error = ParseError.TOO_MANY_ITEMS.value
                array = NOWHERE
            elif not length:
                parse_error = FILTERED
                array = NOWHERE
            else:
                items = length
                size = needed
        if count + items > len(events) or used + size > len(out):
            return row, count, used, items, size
        node = tape[max(array, 0)]
        array_start = end if array == NOWHERE else node.start
        array_end = end if array == NOWHERE else node.end
        element = array + 1
        for item in range(items):
            event = events[count]
            count += 1
            if array != NOWHERE:  # paths through the array now lead into this element
                node.kind = ALIAS
                node.start = element
                element = tape[element].after
            _read(records, row, item, parse_error, shape, tape, work.text, work.now, event)
            event.start = used
            if array != NOWHERE and event.parse_error != FILTERED:
                position = item if shape.slate.numbered else -1
                used = slates.write_item(data, tape, array, position, out, used)
            event.end = used
            event.array_start = array_start
            event.array_end = array_end
    return len(records.values.starts), count, used, 0, 0


@inline
def _scan(records: Records, row: int, shape: _Shape, work: _Work) -> tuple[int, int]:
    """Fill the tape. Return the record's parse error, and its slate's array or NOWHERE."""
    data = records.values.data
    start = records.values.starts[row]
    end = records.values.ends[row]
    if end - start + records.keys.ends[row] - records.keys.starts[row] > MAX_RECORD_BYTES:
        return ParseError.TOO_LARGE.value, NOWHERE
    if start == end:  # a tombstone has no field, so only `not` would let it pass
        return FILTERED if shape.where.needs_a_field else ParseError.EMPTY.value, NOWHERE
    if not shape.parsed:
        return 0, NOWHERE
    tape = work.tape
    until = head_end(data, start, end, shape.head_names)
    if until < end:
        return scan_until(data, start, until, end, tape), NOWHERE
    parse_error, walked = scan_by_layout(data, start, end, tape, work.graph, work.edges)
    work.missed[row] = is_missed(data, end, parse_error, walked)
    if parse_error or not len(shape.slate.path):
        return parse_error, NOWHERE
    array = find(data, tape, 0, shape.slate.path, work.text)
    if array == NOWHERE or tape[array].kind == NULL:
        counts = passes(shape.where, data, tape, work.text)
        return ParseError.MISSING_ITEMS.value if counts else FILTERED, NOWHERE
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
    """Fill one event from the tape: first apply `where`, then read the ids, then the time."""
    data = records.values.data
    event.id = 0
    event.request = 0
    event.time = 0
    event.text_end = 0
    event.row = row
    event.item = item
    event.parse_error = parse_error
    if parse_error:
        return
    if len(shape.where.conditions) and not passes(shape.where, data, tape, text):
        event.parse_error = FILTERED
        return
    for part in range(_REQUEST, len(shape.sources)):
        hashed = _identify(records, event, shape, part, tape, text, event.id)
        if part == _REQUEST:
            event.request = hashed
        elif hashed == NO_REQUEST:
            event.parse_error = ParseError.BAD_ID.value
            return
        else:
            event.id = hashed
    if shape.sources[_TIME] == _ON_RECORD:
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
    """Set the event's time from a node, or else note the text for Python to try."""
    event.time = times.UNKNOWN
    if node.kind in (NUMBER, STRING):
        digits = 0 if len(pattern) else decimal_of(data, node, text)
        if digits:
            event.time = times.epoch_time(text, digits, now)
        elif len(pattern):
            event.time = times.formatted_time(data, node.start, node.end, pattern)
        else:
            event.time = times.iso_time(data, node.start, node.end)
        if event.time == times.UNKNOWN and not digits:
            quote = node.kind == STRING
            event.text_start = node.start - quote
            event.text_end = node.end + quote
    event.parse_error = ParseError.BAD_TIME.value if event.time == times.UNKNOWN else 0


@inline
def _identify(
    records: Records, event: Any, shape: _Shape, number: int, tape: Tape, text: Bytes, seed: Any
) -> Any:
    """Return the hash of the id at the shape's path `number`, or 0 if there is none.

    For an id of several parts, `seed` is the hash of those before.
    """
    data = records.values.data
    keys = records.keys
    row = event.row
    source = shape.sources[number]
    if source == _ON_RECORD and keys.ends[row] > keys.starts[row]:
        return hash_id_bytes(keys.data, keys.starts[row], keys.ends[row], text, seed)
    if source == _ITEM_POSITION:
        return hash_buffer(text, write_count(event.item, text), seed)
    found = find_nth(data, tape, shape.paths, number, text) if source == _IN_VALUE else NOWHERE
    if found != NOWHERE:
        node = tape[found]
        if node.kind in (NUMBER, STRING) and node.end > node.start:
            return hash_id(data, node, text, seed)
    return np.uint64(NO_REQUEST)


@kernel
def _locate(values: Blobs, path: Bytes, tape: Tape, text: Bytes, found: Blobs) -> None:
    """Note in `found` the bytes of each record's number or text at a path, with its quotes."""
    for row in range(len(values.starts)):
        if scan(values.data, values.starts[row], values.ends[row], tape) == 0:
            at = find(values.data, tape, 0, path, text)
            if at != NOWHERE and tape[at].kind in (NUMBER, STRING):
                quote = tape[at].kind == STRING
                found.starts[row] = tape[at].start - quote
                found.ends[row] = tape[at].end + quote
