"""The column batches that stages hand to each other.

A batch is a named tuple of NumPy arrays, with one element for each row. So no stage makes a Python
object for a record, and a kernel can take a batch as it is. On a record's way to the model:

    Records, with their Events --join--> Examples --hash--> LabelledRows --learn--> Weights

All times are epoch milliseconds.
"""

from collections.abc import Mapping, Sequence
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
"""In place of a sampling draw: the example is kept at any rate."""
NEVER_KEPT = 1.0
"""In place of a sampling draw: the example is dropped at any rate."""
RESOLUTIONS = 5
"""How many entries a plain number becomes. All have its field and the value 1, as no list's do."""
HISTORY_PARTS = 6
"""And how many the history of a value becomes."""
FILTERED = 254
"""The `parse_errors` value of a valid event that `where` leaves out, or whose slate is empty."""

PAST_WIDTH = 3
"""The numbers in a value's past."""

_COLUMN_BYTES = 56  # of a record's row in `Records`


class Side(IntEnum):
    """An input of the join."""

    IMPRESSIONS = 0
    CLICKS = 1
    ONLY_IF = 2
    """The events that confirm impressions. `Settings.sides` says whether a model has them."""

    @property
    def label(self) -> str:
        """The side's name in settings, metrics and messages."""
        return self.name.lower()


class Span(NamedTuple):
    """Event time from `start` up to, and without, `stop`. The default is all of time."""

    start: int = -(2**62)
    stop: int = 2**62

    def holds(self, times: Ints) -> Bools:
        """Return which of the times lie in the span."""
        return (self.start <= times) & (times < self.stop)


ALL_TIME = Span()


class Pasts(NamedTuple):
    """What is known of the values that have history. `events/history.py` has the columns."""

    keys: Hashes = np.empty(0, np.uint64)
    values: NDArray[np.uint32] = np.empty((0, PAST_WIDTH), np.uint32)
    now: int = 0
    """The second from which their idle times and ages are taken."""


class Weights(NamedTuple):
    """A model's non-zero weights, in no particular order."""

    bias: float
    linear_keys: Hashes
    linear: Floats
    factor_keys: Hashes
    factors: Floats
    """One row for each of `factor_keys`, one column for each factor."""
    first_places: tuple[tuple[str, int], ...] = ()
    """Each position's name, and the key that scorers give it where an event has none."""
    fields: tuple[int, ...] = ()
    """The ids of the fields that have been learnt. Empty if they are not all known."""
    only_changes: bool = False
    """If set, it has only the rows that may have changed since the last export, zeros too."""
    evidence_keys: Hashes = np.empty(0, np.uint64)
    evidence: Floats = np.empty(0, np.float32)
    """For each of `evidence_keys`, an explored field's value: the precision of its logit."""
    spreads: tuple[tuple[str, float], ...] = ()
    """Each explored field's name, and the standard deviation of a value that has no labels yet."""
    schema: Mapping[str, Any] = {}
    """The `Schema` of the impressions, if they are Avro or Protobuf."""
    history: Pasts = Pasts()


class Correction(NamedTuple):
    """What is added to some linear weights when they are served."""

    keys: Hashes
    """Ascending."""
    values: Floats

    @classmethod
    def of(cls, by_key: Mapping[int, float]) -> Self:
        keys = sorted(by_key)
        return cls(np.array(keys, np.uint64), np.array([by_key[key] for key in keys], np.float32))

    def beside(self, other: "Correction") -> "Correction":
        """Return both as one. They must have no key in common."""
        keys = np.append(self.keys, other.keys)
        order = np.argsort(keys)
        return Correction(keys[order], np.append(self.values, other.values)[order])


class Blobs(NamedTuple):
    """Byte strings as slices of one buffer. The buffer is read-only, so kernels compile once."""

    data: Bytes
    starts: Ints
    ends: Ints

    @classmethod
    def of(cls, items: Sequence[bytes]) -> Self:
        """Copy the strings into one buffer."""
        lengths = np.fromiter(map(len, items), np.int64, len(items))
        ends = np.cumsum(lengths)
        return cls(np.frombuffer(b"".join(items), np.uint8), ends - lengths, ends)

    @classmethod
    def joined(cls, parts: Sequence["Blobs"]) -> Self:
        """Concatenate the parts, which copies their whole buffers."""
        buffer_starts = np.cumsum([0] + [len(part.data) for part in parts[:-1]])
        shifts = np.repeat(buffer_starts, [part.size for part in parts])
        buffers: list[Any] = [part.data for part in parts]
        return cls(
            data=np.frombuffer(b"".join(buffers), np.uint8),
            starts=np.concatenate([part.starts for part in parts]) + shifts,
            ends=np.concatenate([part.ends for part in parts]) + shifts,
        )

    @classmethod
    def blank(cls, size: int) -> Self:
        """Return this many empty strings."""
        return cls(np.frombuffer(b"", np.uint8), np.zeros(size, np.int64), np.zeros(size, np.int64))

    @property
    def size(self) -> int:
        return len(self.starts)

    @property
    def lengths(self) -> Ints:
        return self.ends - self.starts

    @property
    def longest(self) -> int:
        """The length of the longest string."""
        return int(self.lengths.max(initial=0))

    def item(self, row: int) -> bytes:
        return self.data[self.starts[row] : self.ends[row]].tobytes()

    def take(self, rows: Ints | Bools | slice) -> "Blobs":
        """Return the chosen strings, which share this buffer."""
        return Blobs(self.data, self.starts[rows], self.ends[rows])

    def compact(self) -> "Blobs":
        """Return the strings with only that part of the buffer in which they lie."""
        first = self.starts.min(initial=len(self.data))
        data = self.data[first : self.ends.max(initial=0)]
        return Blobs(data, self.starts - first, self.ends - first)


class Context(NamedTuple):
    """The text before and after each item of a slate. A slate's items share it."""

    before: Blobs
    after: Blobs

    def take(self, rows: Ints | Bools | slice) -> "Context":
        return Context(self.before.take(rows), self.after.take(rows))


class Records(NamedTuple):
    """Raw records of one topic, in offset order within each partition. A tombstone is empty."""

    partitions: Ints
    offsets: Ints
    timestamps: Ints
    keys: Blobs
    values: Blobs
    context: Context | None = None
    """Set once slates are split. A value is then only its item's part of the record."""

    @classmethod
    def joined(cls, parts: Sequence["Records"]) -> Self:
        """Concatenate the parts, which have no context."""
        return cls(
            partitions=np.concatenate([part.partitions for part in parts]),
            offsets=np.concatenate([part.offsets for part in parts]),
            timestamps=np.concatenate([part.timestamps for part in parts]),
            keys=Blobs.joined([part.keys for part in parts]),
            values=Blobs.joined([part.values for part in parts]),
        )

    @classmethod
    def of(cls, values: Blobs) -> Self:
        """Wrap values that come from no log, as one partition with no keys or timestamps."""
        return cls(
            partitions=np.zeros(values.size, np.int64),
            offsets=np.arange(values.size),
            timestamps=np.full(values.size, NO_TIMESTAMP, np.int64),
            keys=Blobs.blank(values.size),
            values=values,
        )

    @classmethod
    def none(cls) -> Self:
        empty = np.empty(0, np.int64)
        return cls(empty, empty, empty, Blobs.blank(0), Blobs.blank(0))

    @property
    def size(self) -> int:
        return len(self.offsets)

    @property
    def pieces(self) -> tuple[Blobs, ...]:
        """The strings that make up the whole values, in order."""
        if self.context is None:
            return (self.values,)
        return self.context.before, self.values, self.context.after

    @property
    def sizes(self) -> Ints:
        """The bytes of each key and whole value."""
        return sum((piece.lengths for piece in self.pieces), self.keys.lengths)

    @property
    def memory(self) -> int:
        """About how many bytes the batch keeps alive."""
        buffers = {id(blobs.data): len(blobs.data) for blobs in (self.keys, *self.pieces)}
        return sum(buffers.values()) + _COLUMN_BYTES * self.size

    def value(self, row: int) -> bytes:
        """Return one whole value."""
        return b"".join(piece.item(row) for piece in self.pieces)

    def first_bytes(self, most: int) -> "Records":
        """Return the first records that have about this many bytes: at least one."""
        return self.take(slice(int(np.cumsum(self.sizes).searchsorted(most)) + 1))

    def take(self, rows: Ints | Bools | slice) -> "Records":
        return Records(
            partitions=self.partitions[rows],
            offsets=self.offsets[rows],
            timestamps=self.timestamps[rows],
            keys=self.keys.take(rows),
            values=self.values.take(rows),
            context=self.context and self.context.take(rows),
        )


class Events(NamedTuple):
    """What the join needs of each record, row for row.

    In a row that has a parse error, the other columns mean nothing.
    """

    ids: Hashes
    """The hash of the id by which clicks and impressions are matched."""
    requests: Hashes
    """The hash of the request's id, or NO_REQUEST. A confirmation has its label id here."""
    times: Ints
    parse_errors: Bytes
    """0 for a valid record, else the reason that it is malformed, or FILTERED."""
    items: Ints
    """The item's index in its slate. A slate's items share one offset."""

    @classmethod
    def blank(cls, size: int) -> Self:
        """Return this many rows of zeros, for a kernel to fill."""
        return cls(
            ids=np.zeros(size, np.uint64),
            requests=np.zeros(size, np.uint64),
            times=np.zeros(size, np.int64),
            parse_errors=np.zeros(size, np.uint8),
            items=np.zeros(size, np.int64),
        )

    @property
    def records(self) -> int:
        """How many records the events came from."""
        return int(np.count_nonzero(self.items == 0))

    def record_rows(self) -> Ints:
        """Return the row that each event's record had before slates were split into items."""
        rows: Ints = np.cumsum(self.items == 0) - 1  # every record has one first item
        return rows


class EarlyLabels(NamedTuple):
    """What the fresh layer's short window says of some examples. Columns are as in `Examples`."""

    labels: Bools
    weights: Floats
    """0 for an example that has no early label, or that sampling drops by its early label."""
    draws: NDArray[np.float64]
    """NEVER_KEPT for an example that has no early label."""

    def take(self, rows: Ints | Bools | slice) -> "EarlyLabels":
        return EarlyLabels(self.labels[rows], self.weights[rows], self.draws[rows])


class Examples(NamedTuple):
    """Labelled, sampled impressions in learning order, with their records still raw."""

    partitions: Ints
    offsets: Ints
    watermarks: Ints
    """The event time that the impression's partition had reached with it."""
    labels: Bools
    weights: Floats
    """Importance weights: how many impressions each example stands for."""
    draws: NDArray[np.float64]
    """The draw that sampling went by, from 0 to 1. EXEMPT for what is kept at any rate."""
    requests: Hashes
    keys: Blobs
    values: Blobs
    early: EarlyLabels | None = None
    """Only in a pass that serves the fresh layer."""

    @classmethod
    def none(cls) -> Self:
        no_ints = np.zeros(0, np.int64)
        no_blobs = Blobs.blank(0)
        return cls(
            partitions=no_ints,
            offsets=no_ints,
            watermarks=no_ints,
            labels=NO_ROWS.labels,
            weights=NO_ROWS.weights,
            draws=NO_ROWS.draws,
            requests=NO_ROWS.requests,
            keys=no_blobs,
            values=no_blobs,
        )

    @property
    def size(self) -> int:
        return len(self.offsets)

    def value(self, row: int) -> bytes:
        return self.values.item(row)

    def take(self, rows: Ints | Bools | slice) -> "Examples":
        return Examples(
            partitions=self.partitions[rows],
            offsets=self.offsets[rows],
            watermarks=self.watermarks[rows],
            labels=self.labels[rows],
            weights=self.weights[rows],
            draws=self.draws[rows],
            requests=self.requests[rows],
            keys=self.keys.take(rows),
            values=self.values.take(rows),
            early=self.early and self.early.take(rows),
        )


class Features(NamedTuple):
    """Hashed features as a sparse matrix, in compressed rows (CSR).

    An *entry* is one feature of one row. Row i owns the entries from `starts[i]` up to
    `starts[i + 1]`, and has each key at most once. The other columns have one element an entry.
    """

    starts: Ints
    keys: Hashes
    values: Floats
    interacts: Bools
    """False for an entry of a linear-only field."""
    fields: NDArray[np.uint32]
    """The low half of the hash of the field's name. A field's entries stand together."""

    @classmethod
    def joined(cls, parts: Sequence["Features"]) -> Self:
        """Concatenate the parts' rows."""
        sizes = np.concatenate([[0], *(np.diff(part.starts) for part in parts)])
        used = [(part, slice(part.starts[0], part.starts[-1])) for part in parts]
        return cls(
            starts=np.cumsum(sizes),
            keys=np.concatenate([part.keys[entries] for part, entries in used]),
            values=np.concatenate([part.values[entries] for part, entries in used]),
            interacts=np.concatenate([part.interacts[entries] for part, entries in used]),
            fields=np.concatenate([part.fields[entries] for part, entries in used]),
        )

    @classmethod
    def empty(cls, rows: int, entries: int) -> Self:
        """Return uninitialised buffers for a kernel to fill."""
        return cls(
            starts=np.empty(rows + 1, np.int64),
            keys=np.empty(entries, np.uint64),
            values=np.empty(entries, np.float32),
            interacts=np.empty(entries, np.bool_),
            fields=np.empty(entries, np.uint32),
        )

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.starts) - 1

    def first(self, rows: int) -> "Features":
        """Return the first rows, without a copy."""
        return self.with_entries(self.starts[: rows + 1], slice(self.starts[rows]))

    def between(self, start: int, stop: int) -> "Features":
        """Return the rows from `start` up to `stop`, without a copy of their entries."""
        starts = self.starts[start : stop + 1]
        return self.with_entries(starts - starts[0], slice(starts[0], starts[-1]))

    def take(self, rows: Ints) -> "Features":
        """Return a copy of these rows, in this order."""
        sizes = np.diff(self.starts)[rows]
        starts = np.concatenate([[0], np.cumsum(sizes)])
        entries = np.repeat(self.starts[rows] - starts[:-1], sizes) + np.arange(starts[-1])
        return self.with_entries(starts, entries)

    def without(self, to_delete: Bools) -> "Features":
        """Return the rows without some of their entries."""
        if not to_delete.any():
            return self
        starts = self.starts - np.flatnonzero(to_delete).searchsorted(self.starts)
        return self.with_entries(starts, ~to_delete)

    def of_field(self, field: int) -> tuple[Ints, Ints]:
        """Return the field's entries, and the row of each."""
        entries = np.flatnonzero(self.fields == field)
        return entries, np.searchsorted(self.starts, entries, "right") - 1

    def with_blanks(self, parse_errors: Bytes) -> "Features":
        """Return a row for every record: an empty one for each that had a parse error."""
        valid_before = np.cumsum(np.append(0, parse_errors == 0))
        return self._replace(starts=self.starts[valid_before])

    def with_entries(self, starts: Ints, entries: Ints | Bools | slice) -> "Features":
        """Return these entries, in rows that have these starts."""
        return Features(
            starts=starts,
            keys=self.keys[entries],
            values=self.values[entries],
            interacts=self.interacts[entries],
            fields=self.fields[entries],
        )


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
        """Return the examples with their hashed features in place of their records."""
        return cls(
            features=features,
            labels=examples.labels,
            weights=examples.weights,
            watermarks=examples.watermarks,
            requests=examples.requests,
            draws=examples.draws,
        )

    @classmethod
    def unlabelled(cls, features: Features) -> Self:
        """Return rows that are only to be predicted, with zeros in the other columns."""
        return cls(
            features=features,
            labels=np.zeros(features.size, np.bool_),
            weights=np.zeros(features.size, np.float32),
            watermarks=np.zeros(features.size, np.int64),
            requests=np.zeros(features.size, np.uint64),
            draws=np.zeros(features.size, np.float64),
        )

    @classmethod
    def joined(cls, parts: Sequence["LabelledRows"]) -> "LabelledRows":
        """Concatenate the parts. A single part is not copied."""
        if len(parts) < 2:
            return parts[0] if parts else NO_ROWS
        return cls(
            features=Features.joined([part.features for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            weights=np.concatenate([part.weights for part in parts]),
            watermarks=np.concatenate([part.watermarks for part in parts]),
            requests=np.concatenate([part.requests for part in parts]),
            draws=np.concatenate([part.draws for part in parts]),
        )

    @property
    def size(self) -> int:
        return len(self.labels)

    @property
    def nbytes(self) -> int:
        columns: list[Any] = [*self.features, *self[1:]]
        return sum(column.nbytes for column in columns)

    def between(self, start: int, stop: int) -> "LabelledRows":
        """Return the rows from `start` up to `stop`, as views of these."""
        return self._with_rows(self.features.between(start, stop), slice(start, stop))

    def take(self, rows: Ints) -> "LabelledRows":
        """Return a copy of these rows, in this order."""
        return self._with_rows(self.features.take(rows), rows)

    def _with_rows(self, features: Features, rows: Ints | slice) -> "LabelledRows":
        return LabelledRows(
            features=features,
            labels=self.labels[rows],
            weights=self.weights[rows],
            watermarks=self.watermarks[rows],
            requests=self.requests[rows],
            draws=self.draws[rows],
        )


NO_ROWS = LabelledRows.unlabelled(Features.empty(0, 0)._replace(starts=np.zeros(1, np.int64)))


class LogEntry(NamedTuple):
    """One record of a keyed log."""

    offset: int
    key: bytes
    value: bytes | None
    """None is a tombstone. Compaction may remove any entry that a later one shares a key with."""


def nest(prefix: str, state: State) -> State:
    """Return the arrays under the names `prefix.name`, so that stages can share a checkpoint."""
    return {f"{prefix}.{name}": array for name, array in state.items()}


def unnest(prefix: str, state: State) -> State:
    """Return the arrays that `nest` put under this prefix, by their own names."""
    head = f"{prefix}."
    return {name.removeprefix(head): a for name, a in state.items() if name.startswith(head)}
