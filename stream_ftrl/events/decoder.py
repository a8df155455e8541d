"""Reads of each record what the join needs: its id, its request and its time."""

from typing import Any, NamedTuple, Self

import msgspec
import numpy as np

from stream_ftrl.batches import (
    NO_REQUEST,
    NO_TIMESTAMP,
    Blobs,
    Bytes,
    Events,
    Hashes,
    Ints,
    Records,
)
from stream_ftrl.config.events import KEY, TIMESTAMP, EventSettings
from stream_ftrl.config.times import iso_milliseconds
from stream_ftrl.events.faults import MAX_RECORD_BYTES, Fault
from stream_ftrl.events.scanner import MINUS, NULL, NUMBER, POINT, STRING, ZERO, new_tape, scan
from stream_ftrl.events.spelling import NOWHERE, decimal_of, find, hash_value, new_text
from stream_ftrl.events.xxh64 import NO_SEED, byte, xxh64
from stream_ftrl.kernels import inline, kernel

_UNUSED, _IN_VALUE, _ON_RECORD = range(3)
_LATEST = 253_402_300_799_999  # the last millisecond that ISO 8601 can spell


class _Locator(NamedTuple):
    place: int
    path: Bytes

    @classmethod
    def of(cls, path: str | None) -> Self:
        place = _UNUSED if path is None else _ON_RECORD if path in (KEY, TIMESTAMP) else _IN_VALUE
        return cls(place, np.frombuffer((path or "").encode(), np.uint8))


class Decoder:
    def __init__(self, settings: EventSettings) -> None:
        self._id, self._time = _Locator.of(settings.id), _Locator.of(settings.time)
        self._request = _Locator.of(settings.request_id)

    def decode(self, records: Records) -> Events:
        events = Events.blank(records.size)
        texts = Blobs.blank(records.size)._replace(data=records.values.data)
        _decode(records, self._id, self._request, self._time, events, texts)
        for row in np.flatnonzero(texts.ends).tolist():
            try:
                time = iso_milliseconds(msgspec.json.decode(texts.item(row)))
            except (ValueError, msgspec.DecodeError):
                time = -1
            events.times[row] = time
            events.faults[row] = Fault.NONE if 0 <= time <= _LATEST else Fault.BAD_TIME
        stamped = records.timestamps != NO_TIMESTAMP
        np.minimum(events.times, records.timestamps, out=events.times, where=stamped)
        return events

    def requests(self, keys: Blobs, values: Blobs) -> Hashes:
        """The request of each record that was found sound before."""
        events, zeros = Events.blank(values.size), np.zeros(values.size, np.int64)
        if self._request.place != _UNUSED:
            unused, records = _Locator.of(None), Records(zeros, zeros, zeros, keys, values)
            _decode(records, unused, self._request, unused, events, Blobs.blank(0))
        return events.requests

    def ids(self, keys: Blobs, values: Blobs) -> list[Any]:
        """Each record's id as it was written, to be put into JSON. None where there is none."""
        if self._id.place == _ON_RECORD:
            texts = map(keys.item, range(keys.size))
            return [text.decode(errors="backslashreplace") or None for text in texts]
        ids = Blobs.blank(values.size)._replace(data=values.data)
        _locate(values, self._id.path, ids)
        return [msgspec.Raw(text) if text else None for text in map(ids.item, range(ids.size))]


@kernel
def _decode(
    records: Records,
    id_field: _Locator,
    request: _Locator,
    time: _Locator,
    events: Events,
    texts: Blobs,
) -> None:
    """Times that are text and no number are left in `texts`, quotes included."""
    data, starts, ends = records.values
    longest = (ends - starts).max() if len(starts) else 0
    tape, text = new_tape(longest), new_text(longest)
    parse = _IN_VALUE in (id_field.place, request.place, time.place)
    for row in range(len(starts)):
        size = ends[row] - starts[row]
        if size + records.keys.ends[row] - records.keys.starts[row] > MAX_RECORD_BYTES:
            events.faults[row] = Fault.TOO_LARGE.value
        elif parse:
            events.faults[row] = scan(data, starts[row], ends[row], tape)
        elif size == 0:
            events.faults[row] = Fault.EMPTY.value
        if events.faults[row]:
            continue
        events.ids[row] = _identify(id_field, records.keys, row, data, tape, text)
        events.requests[row] = _identify(request, records.keys, row, data, tape, text)
        if events.ids[row] == NO_REQUEST:
            events.faults[row] = Fault.BAD_ID.value
        elif time.place == _ON_RECORD:
            events.times[row] = records.timestamps[row]
            if records.timestamps[row] == NO_TIMESTAMP:
                events.faults[row] = Fault.MISSING_TIME.value
        else:
            found = find(data, tape, time.path, text)
            if found == NOWHERE or tape[found].kind == NULL:
                events.faults[row] = Fault.MISSING_TIME.value
            else:
                _read_time(tape[found], text, events, texts, row)


@inline
def _read_time(node: Any, text: Bytes, events: Events, texts: Blobs, row: int) -> None:
    digits = decimal_of(texts.data, node, text) if node.kind in (NUMBER, STRING) else 0
    if node.kind == STRING and not digits:
        texts.starts[row], texts.ends[row] = node.start - 1, node.end + 1
        return
    events.times[row] = _epoch_milliseconds(text, digits)
    if events.times[row] < 0:
        events.faults[row] = Fault.BAD_TIME.value


@inline
def _identify(field: _Locator, keys: Blobs, row: int, data: Bytes, tape: Any, text: Bytes) -> Any:
    """The hash of an id, or 0 if there is none."""
    if field.place == _ON_RECORD and keys.ends[row] > keys.starts[row]:
        return xxh64(keys.data, keys.starts[row], keys.ends[row], NO_SEED)
    found = find(data, tape, field.path, text) if field.place == _IN_VALUE else NOWHERE
    if found != NOWHERE:
        node = tape[found]
        if node.kind in (NUMBER, STRING) and node.end > node.start:
            return hash_value(data, node, text, NO_SEED)
    return np.uint64(NO_REQUEST)


@inline
def _epoch_milliseconds(text: Bytes, size: int) -> int:
    """From 1973 to 2286, seconds have 9 or 10 digits, milliseconds 12 or 13, and so on. Else -1."""
    whole = 0
    while whole < size and byte(text, whole) != POINT:
        whole += 1
    if not 9 <= whole <= 19 or whole % 3 == 2 or byte(text, 0) == MINUS:
        return -1
    time = 0
    for digit in range(12 + whole % 3):
        at = digit + (digit >= whole)
        time = 10 * time + (byte(text, at) - ZERO if at < size else 0)
    return time


@kernel
def _locate(values: Blobs, path: Bytes, found: Blobs) -> None:
    starts: Ints = values.starts
    longest = (values.ends - starts).max() if len(starts) else 0
    tape, text = new_tape(longest), new_text(longest)
    for row in range(len(starts)):
        if scan(values.data, starts[row], values.ends[row], tape) == 0:
            at = find(values.data, tape, path, text)
            if at != NOWHERE and tape[at].kind in (NUMBER, STRING):
                quote = tape[at].kind == STRING
                found.starts[row], found.ends[row] = tape[at].start - quote, tape[at].end + quote
