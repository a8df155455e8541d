"""The column batches that stages hand to each other. All times are epoch milliseconds."""

import weakref
from collections import deque
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

Bools: TypeAlias = NDArray[np.bool_]
Bytes: TypeAlias = NDArray[np.uint8]
Ints: TypeAlias = NDArray[np.int64]
Hashes: TypeAlias = NDArray[np.uint64]
Floats: TypeAlias = NDArray[np.float32]
State: TypeAlias = dict[str, NDArray[Any]]
"""A stage's memory as named arrays: what a checkpoint stores."""

NO_TIMESTAMP = -1
NO_REQUEST = 0
EXEMPT = -1.0
RESOLUTIONS = 5
"""A number at any scale is this many entries of one field, each with the value 1. No list is."""
FILTERED = 254
"""In place of a fault: `where` leaves the event out, or its slate is empty."""


class Side(IntEnum):
    IMPRESSIONS = 0
    CLICKS = 1
    ONLY_IF = 2
    """The events that confirm impressions. `Settings.sides` says whether a model has them."""

    @property
    def label(self) -> str:
        return self.name.lower()


class Span(NamedTuple):
    """Event time from `start` up to, and without, `stop`. The default is all of time."""

    start: int = -(2**62)
    stop: int = 2**62

    def holds(self, times: Ints) -> Bools:
        return (self.start <= times) & (times < self.stop)


ALL_TIME = Span()


class Weights(NamedTuple):
    """A model's non-zero weights, in no particular order."""

    bias: float
    linear_keys: Hashes
    linear: Floats
    factor_keys: Hashes
    factors: Floats
    """One row for each of `factor_keys`, one column for each factor."""
    shift: float = 0.0
    """The part of `bias` that recentring added."""
    first_places: tuple[tuple[str, int], ...] = ()
    """Each position's name, and the key that scorers give it where an event has none."""
    fields: tuple[int, ...] = ()
    """The ids of the fields that have been learnt. Empty if they are not all known."""
    only_changes: bool = False
    """If set, it has only the rows that may have changed since the last reading, zeros too."""
    evidence_keys: Hashes = np.empty(0, np.uint64)
    evidence: Floats = np.empty(0, np.float32)
    """Of the explored fields' values: the precision that the labels give each one's logit."""
    spreads: tuple[tuple[str, float], ...] = ()
    """Each explored field's name, and the standard deviation of a value that has no evidence."""


class Blobs(NamedTuple):
    """Byte strings as slices of one buffer. The buffer is read-only, so kernels compile once."""

    data: Bytes
    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, items: Sequence[bytes]) -> Self:
        lengths = np.fromiter(map(len, items), np.int64, len(items))
        ends = np.cumsum(lengths)
        return cls(np.frombuffer(b"".join(items), np.uint8), ends - lengths, ends)

    @classmethod
    def joined(cls, parts: Sequence["Blobs"]) -> Self:
        data, starts, ends = zip(*parts, strict=True)
        shifts = np.repeat(np.cumsum([0, *map(len, data[:-1])]), list(map(len, starts)))
        buffer = np.frombuffer(b"".join(data), np.uint8)
        return cls(buffer, np.concatenate(starts) + shifts, np.concatenate(ends) + shifts)

    @classmethod
    def blank(cls, size: int) -> Self:
        return cls(np.frombuffer(b"", np.uint8), np.zeros(size, np.int64), np.zeros(size, np.int64))

    @property
    def size(self) -> int:
        return len(self.starts)

    @property
    def longest(self) -> int:
        return int((self.ends - self.starts).max(initial=0))

    def item(self, row: int) -> bytes:
        return self.data[self.starts[row] : self.ends[row]].tobytes()

    def take(self, rows: Ints | Bools | slice) -> "Blobs":
        return Blobs(self.data, self.starts[rows], self.ends[rows])


class Records(NamedTuple):
    """Raw records of one topic, in offset order within each partition. A tombstone is empty."""

    partitions: Ints
    offsets: Ints
    timestamps: Ints
    keys: Blobs
    values: Blobs

    @classmethod
    def joined(cls, parts: Sequence["Records"]) -> Self:
        partitions, offsets, timestamps, keys, values = zip(*parts, strict=True)
        numbers = np.concatenate(partitions), np.concatenate(offsets), np.concatenate(timestamps)
        return cls(*numbers, Blobs.joined(keys), Blobs.joined(values))

    @classmethod
    def of(cls, values: Blobs) -> Self:
        """Values that come from no log."""
        rows = np.arange(values.size)
        return cls(0 * rows, rows, 0 * rows + NO_TIMESTAMP, Blobs.blank(values.size), values)

    @classmethod
    def none(cls) -> Self:
        empty = np.empty(0, np.int64)
        return cls(empty, empty, empty, Blobs.blank(0), Blobs.blank(0))

    @property
    def size(self) -> int:
        return len(self.offsets)

    def take(self, rows: Ints | Bools | slice) -> "Records":
        columns = (self.partitions[rows], self.offsets[rows], self.timestamps[rows])
        return Records(*columns, self.keys.take(rows), self.values.take(rows))


class Events(NamedTuple):
    """What the join needs of each record, row for row. Only `faults` is valid in a faulty row."""

    ids: Hashes
    requests: Hashes
    """Of a confirmation: its label id."""
    times: Ints
    parse_errors: Bytes
    """0 for a sound record, else the reason that it is malformed, or that it is filtered."""
    items: Ints
    """The place in its slate. A slate's items share one offset."""

    @classmethod
    def blank(cls, size: int) -> Self:
        ids, requests = np.zeros(size, np.uint64), np.zeros(size, np.uint64)
        times, items = np.zeros((2, size), np.int64)
        return cls(ids, requests, times, np.zeros(size, np.uint8), items)

    def record_rows(self) -> Ints:
        """The row of each one's record before slates were split. A record has one first item."""
        rows: Ints = np.cumsum(self.items == 0) - 1
        return rows


class Examples(NamedTuple):
    """Labelled, sampled impressions in learning order, with their records still raw."""

    partitions: Ints
    offsets: Ints
    watermarks: Ints
    labels: Bools
    weights: Floats
    draws: NDArray[np.float64]
    """The draw that sampling went by, from 0 to 1. EXEMPT for what is kept at any rate."""
    requests: Hashes
    keys: Blobs
    values: Blobs

    @classmethod
    def none(cls) -> Self:
        rows, blobs = NO_ROWS, Blobs.blank(0)
        sampled = rows.labels, rows.weights, rows.draws, rows.requests
        return cls(rows.watermarks, rows.watermarks, rows.watermarks, *sampled, blobs, blobs)

    @property
    def size(self) -> int:
        return len(self.offsets)

    def take(self, rows: Ints | Bools | slice) -> "Examples":
        columns: list[Any] = [column[rows] for column in self[:-2]]
        return Examples._make((*columns, self.keys.take(rows), self.values.take(rows)))


class Features(NamedTuple):
    """Sparse rows: example i owns entries `starts[i]` to `starts[i + 1]`, each key at most once."""

    starts: Ints
    keys: Hashes
    values: Floats
    interacts: Bools
    """False for an entry of a linear-only field."""
    fields: NDArray[np.uint32]
    """The low half of the hash of the field's name. A field's entries stand together."""

    @classmethod
    def joined(cls, parts: Sequence["Features"]) -> Self:
        sizes = np.concatenate([[0], *(np.diff(part.starts) for part in parts)])
        entries = [[each[p.starts[0] : p.starts[-1]] for each in p[1:]] for p in parts]
        return cls(np.cumsum(sizes), *map(np.concatenate, zip(*entries, strict=True)))

    @classmethod
    def empty(cls, rows: int, entries: int) -> Self:
        """Room for a kernel to fill."""
        keys, values = np.empty(entries, np.uint64), np.empty(entries, np.float32)
        interacts, fields = np.empty(entries, np.bool_), np.empty(entries, np.uint32)
        return cls(np.empty(rows + 1, np.int64), keys, values, interacts, fields)

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    def first(self, rows: int) -> "Features":
        starts, keys, values, interacts, fields = self
        end = starts[rows]
        return Features(starts[: rows + 1], keys[:end], values[:end], interacts[:end], fields[:end])

    def of_field(self, field: int) -> tuple[Ints, Ints]:
        """The field's entries, and the row of each."""
        entries = np.flatnonzero(self.fields == field)
        return entries, np.searchsorted(self.starts, entries, "right") - 1

    def with_blanks(self, parse_errors: Bytes) -> "Features":
        """With an empty row for each record that had a fault."""
        return self._replace(starts=self.starts[np.cumsum(np.append(0, parse_errors == 0))])

    def between(self, start: int, stop: int) -> "Features":
        """These rows, with no copy of their entries."""
        starts = self.starts[start : stop + 1]
        entries: list[Any] = [column[starts[0] : starts[-1]] for column in self[1:]]
        return Features(starts - starts[0], *entries)

    def take(self, rows: Ints) -> "Features":
        sizes = np.diff(self.starts)[rows]
        starts = np.concatenate([[0], np.cumsum(sizes)])
        places = np.repeat(self.starts[rows] - starts[:-1], sizes) + np.arange(starts[-1])
        entries: list[Any] = [column[places] for column in self[1:]]
        return Features(starts, *entries)


class LabelledRows(NamedTuple):
    """Hashed examples in learning order, without their records. Columns are as in `Examples`."""

    features: Features
    labels: Bools
    weights: Floats
    watermarks: Ints
    requests: Hashes
    draws: NDArray[np.float64]

    @classmethod
    def of(cls, examples: Examples, features: Features) -> Self:
        return cls(features, *(getattr(examples, name) for name in cls._fields[1:]))

    @classmethod
    def unlabelled(cls, features: Features) -> Self:
        """Rows that are only to be predicted."""
        kinds = np.bool_, np.float32, np.int64, np.uint64, np.float64
        columns: list[Any] = [np.zeros(features.size, kind) for kind in kinds]
        return cls(features, *columns)

    @classmethod
    def joined(cls, parts: Sequence["LabelledRows"]) -> "LabelledRows":
        if len(parts) < 2:
            return parts[0] if parts else NO_ROWS
        features, *columns = zip(*parts, strict=True)
        return cls(Features.joined(features), *map(np.concatenate, columns))

    @property
    def size(self) -> int:
        return len(self.labels)

    def between(self, start: int, stop: int) -> "LabelledRows":
        columns: list[Any] = [column[start:stop] for column in self[1:]]
        return LabelledRows(self.features.between(start, stop), *columns)

    def take(self, rows: Ints) -> "LabelledRows":
        columns: list[Any] = [column[rows] for column in self[1:]]
        return LabelledRows(self.features.take(rows), *columns)


NO_ROWS = LabelledRows.unlabelled(Features.empty(0, 0)._replace(starts=np.zeros(1, np.int64)))


class Entry(NamedTuple):
    """One record of a keyed log."""

    offset: int
    key: bytes
    value: bytes | None
    """None is a tombstone. Compaction may remove any entry that a later one shares a key with."""


def nest(prefix: str, state: State) -> State:
    return {f"{prefix}.{name}": array for name, array in state.items()}


def unnest(prefix: str, state: State) -> State:
    head = f"{prefix}."
    return {name.removeprefix(head): a for name, a in state.items() if name.startswith(head)}


# MERGED: Large arrays whose memory is used again, since the system clears every new page first.

_MOST_POOLED_BYTES = 2**27  # a queue is that long only for a while, as at the opening of a log


class BufferPool:
    def __init__(self, kind: Any) -> None:
        self._kind = np.dtype(kind)
        self._free: deque[Bytes] = deque(maxlen=1)

    def empty(self, least: int) -> Any:
        """At least this many items. The memory comes back once no view of it is left."""
        size = least * self._kind.itemsize
        memory = self._free.pop() if self._free else None
        if memory is None or not size <= len(memory) <= 2 * size:
            memory = np.empty((least + least // 4) * self._kind.itemsize, np.uint8)
        # Behind a memoryview, it is `array` that views keep alive, and not only `memory`.
        array = np.frombuffer(memory.data, self._kind)
        if len(memory) <= _MOST_POOLED_BYTES:
            weakref.finalize(array, self._free.append, memory)
        return array
