"""What decides whether and when each row is learnt: its label, weight, time and ids.

A first pass reads these through the events' own decoder. So a bad row is refused before anything
is learnt, and a second pass can give the rows in any order.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stream_ftrl.batches import FILTERED, Blobs, Bools, Events, Floats, Hashes, Ints, Records
from stream_ftrl.config.events import BOUNDS, ClickSettings, FeatureSettings, ImpressionSettings
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.tables import dates
from stream_ftrl.tables.columns import (
    TEXT,
    Array,
    Batch,
    Column,
    blobs_of,
    each_distinct,
    objects,
    text_of,
)
from stream_ftrl.tables.layout import CATEGORY, NUMBER, column_at
from stream_ftrl.tables.sorting import by_rank
from stream_ftrl.tables.survey import Survey, by_cell, floats_of
from stream_ftrl.tables.table import Table
from stream_ftrl.threads import read_ahead

log = logging.getLogger(__name__)

NO_LABEL = -1
_LABELS = dict.fromkeys(["true", "t", "yes", "y", "1,0", "1,00", 1], 1)
_LABELS |= dict.fromkeys(["false", "f", "no", "n", "0,0", "0,00", 0, -1], 0)
_ANY_TIME = 10**12
MAX_WEIGHT = 1e9


class Columns(NamedTuple):
    label: str
    time: str | None = None
    request: str | None = None
    id: tuple[str, ...] = ()
    weight: str | None = None

    @property
    def names(self) -> list[str]:
        return list(filter(None, (self.label, self.time, self.request, *self.id, self.weight)))


class Heads(NamedTuple):
    """A row for each of the table's. Without ids, its number from 1 stands in."""

    labels: Bools
    weights: Floats
    """0 for a row that `where` leaves out."""
    times: Ints
    ids: Hashes
    requests: Hashes


def labels_of(column: Column) -> NDArray[np.int8]:
    """Return 1, 0 or NO_LABEL for each row."""

    def label(text: str) -> int:
        with suppress(ValueError):
            return _LABELS.get(float(text), NO_LABEL)
        return _LABELS.get(text.lower(), NO_LABEL)

    return np.asarray(each_distinct(text_of(column), label, pa.int8()).fill_null(NO_LABEL))


def read_heads(
    table: Table, columns: Columns, events: ImpressionSettings, surveys: Sequence[Survey]
) -> Heads:
    """Read every row's head. The same pass completes the `surveys` of other columns."""
    reader = _HeadReader(table, columns, events)
    surveyed = [name for survey in surveys for name in survey.needed]
    buffers = [bytearray() for _ in Heads._fields]  # these grow without a second copy
    heads = None
    for batch in read_ahead(table.batches([*columns.names, *reader.tested.fields, *surveyed])):
        heads = reader.read(batch)
        for buffer, column in zip(buffers, heads, strict=True):
            buffer.extend(np.asarray(column).data)
        for survey in surveys:
            survey.add(batch)
    if not heads:
        raise SettingsError(f"{table.name} has no rows")
    return Heads._make(map(np.frombuffer, buffers, [np.asarray(each).dtype for each in heads]))


class _HeadReader:
    def __init__(self, table: Table, columns: Columns, events: ImpressionSettings) -> None:
        self._table = table
        self._columns = columns
        self._size = 0
        self._weights = Survey(table, {columns.weight: NUMBER} if columns.weight else {}).complete()
        tested, where = _where(table, events)
        self.tested = Survey(table, tested).complete()
        self._pattern = events.time_format
        ids = tuple(f"id{number}" for number in range(len(columns.id) or 1))
        self._decoders = {
            pattern: Decoder(ClickSettings(id=ids, time_format=pattern, where=where))
            for pattern in {None, events.time_format}
        }

    @cached_property
    def _day_first(self) -> bool:
        time = str(self._columns.time)
        texts = (text_of(batch[time]) for batch in self._table.batches([time]))
        return dates.is_day_first(texts, f"{self._table.name}: the column {time!r}")

    def read(self, batch: Batch) -> Heads:
        label, time, _, ids, weight = self._columns
        labels = labels_of(batch[label])
        size = len(labels)
        pattern = self._pattern if time and not _is_moment(batch[time]) else None
        found = self._decoded(batch, size, pattern)
        if time and not pattern and ParseError.BAD_TIME in found.parse_errors:
            rewrite = partial(dates.as_iso_8601, day_first=self._day_first)
            in_iso = Column(each_distinct(text_of(batch[time]), rewrite))
            found = self._decoded({**batch, time: in_iso}, size, pattern)
        counts = found.parse_errors != FILTERED
        weights = floats_of(self._weights.read(batch)[weight]) if weight else np.ones(size)
        for row in np.flatnonzero(counts & (found.parse_errors != 0)):
            error = ParseError(found.parse_errors[row])
            is_time = time and error in (ParseError.BAD_TIME, ParseError.MISSING_TIME)
            name = time if time and is_time else (*ids, label)[0]
            unfit = pattern and error == ParseError.BAD_TIME
            cause = f"the time does not fit time_format, {pattern}" if unfit else error.cause
            raise self._table.refusal(self._size + row, f"{cause} ({name} is {{}})", name)
        for row in np.flatnonzero(counts & (labels == NO_LABEL)):
            raise self._table.refusal(self._size + row, "the label {} is not 0 or 1", label)
        for row in np.flatnonzero(counts & ~((weights >= 0) & (weights <= MAX_WEIGHT))):
            cause = f"the weight {{}} is not a number from 0 to {MAX_WEIGHT:,.0f}"
            raise self._table.refusal(self._size + row, cause, weight or label)
        numbers = np.arange(self._size + 1, self._size + size + 1, dtype=np.uint64)
        self._size += size
        return Heads(
            labels=labels == 1,
            weights=np.where(counts, weights, 0).astype(np.float32),
            times=found.times * counts if time else np.zeros(size, np.int64),
            ids=found.ids if ids else numbers,
            requests=found.requests,
        )

    def _decoded(self, batch: Batch, size: int, pattern: str | None) -> Events:
        _, time, request, ids, _ = self._columns
        members = {f"id{number}": by_cell(batch[name]) for number, name in enumerate(ids)}
        for number, column in enumerate(self.tested.read(batch).values()):
            members[f"tested{number}"] = column
        if request:
            members["request_id"] = by_cell(batch[request])
        if not (members or time):
            return Events.blank(size)
        members.setdefault("id0", Column(pa.repeat(pa.scalar("1", TEXT), size)))
        times = batch[time] if time else Column(pa.repeat(_ANY_TIME, size))
        if _is_moment(times):
            times = Column(times.values.cast(pa.timestamp("ms"), safe=False).view(pa.int64()))
        members["timestamp"] = times
        records = Records.of(blobs_of(objects(members, size)))
        return self._decoders[pattern].decode(records, wall_time())


def _is_moment(column: Column) -> bool:
    return bool(pa.types.is_timestamp(column.values.type) or pa.types.is_date(column.values.type))


def _where(
    table: Table, events: ImpressionSettings
) -> tuple[dict[str, FeatureSettings], dict[str, Any]]:
    """Return the columns that `where` tests, and its conditions on them by their numbers."""
    fields: dict[str, FeatureSettings] = {}
    conditions = {}
    for path, test in events.where.items():
        if match := column_at(table, path, events.features):
            has_bound = isinstance(test, dict) and test.keys() & BOUNDS
            fields[match.name] = NUMBER if has_bound and not match.rest else CATEGORY
            conditions[f"tested{list(fields).index(match.name)}{match.rest}"] = test
        elif isinstance(test, dict):
            raise SettingsError(
                f"impressions.where leaves rows out by {path!r}, but {table.name} has no such "
                f"column. Export it too, or take it out of `where`. {table.describe_columns()}"
            )
        else:  # such as `type: impression`, which only tells events apart in a topic
            log.info("%s has no column %r, so every row counts as passing it", table.name, path)
    return fields, conditions


def in_order(
    batches: Iterable[Batch], order: Ints, size: int, write: Callable[[Batch, Ints], Array]
) -> Iterator[tuple[Ints, Blobs]]:
    """Yield the numbers of the rows in `order`, and what `write` makes of them, batch by batch."""
    ranks = np.full(size, -1)
    ranks[order] = np.arange(len(order))

    def written() -> Iterator[Array]:
        start = 0
        for batch in batches:
            stop = start + len(next(iter(batch.values())).values)
            kept = np.flatnonzero(ranks[start:stop] >= 0)
            if len(kept) == stop - start:
                yield write(batch, start + kept)
            elif len(kept):
                yield write({name: each.take(kept) for name, each in batch.items()}, start + kept)
            start = stop
        if start != size:
            raise SettingsError("the table has changed while it was being read")

    is_sorted = (order[:-1] < order[1:]).all()
    done = 0
    for texts in written() if is_sorted else by_rank(written(), ranks[ranks >= 0]):
        yield order[done : done + len(texts)], blobs_of(texts)
        done += len(texts)
