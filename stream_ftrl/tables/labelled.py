"""Labelled rows in time order. Rows of one time are shuffled, since they may be sorted by label.

A first pass reads each row's label, time and ids through the events' own decoder, into the narrow
table `heads`. So a bad row is refused before anything is learnt, and a second pass can sort.
"""

import logging
from collections.abc import Iterable, Iterator
from itertools import pairwise
from tempfile import TemporaryFile, gettempdir
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import FILTERED, NO_REQUEST, Blobs, Bytes, Events, Hashes, Ints, Records
from stream_ftrl.config.events import ClickSettings, FeatureSettings, ImpressionSettings
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.kernels import copy_bytes, kernel, mix64
from stream_ftrl.tables.layout import column_at, object_sql
from stream_ftrl.tables.survey import feature_sqls, read_dates, unpack
from stream_ftrl.tables.table import SqlTable

log = logging.getLogger(__name__)

FILTERED_OUT, DUPLICATE = 1, 2
_HEAD_ROWS = 2**17  # each INSERT takes milliseconds
_BATCH_BYTES = 2**23
_ANY_TIME, _TESTED = "1000000000", "tested"
RUN_BYTES = 2**25
_SPAN_ROWS, _MOST_SPANS = 8192, 2048  # each run remembers where each span starts


class Columns(NamedTuple):
    label: str
    time: str | None = None
    request: str | None = None
    id: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [name for name in (self.label, self.time, self.request, *self.id) if name]


class LabelledTable:
    """`heads` has `number`, `label`, `time`, `id`, `request`, `draw`, `shuffle` and `outcome`.

    Without ids, a row's number stands in. `outcome` is set if the row is not to be learnt.
    """

    def __init__(self, table: SqlTable, columns: Columns, events: ImpressionSettings) -> None:
        self.table, self.columns, self.size = table, columns, 0
        self._in_order, self.last_time = True, 0
        for name in columns.names:
            table.cell(name)
        # The reader's own connection is busy with the rows.
        with table.reading(), table.database.cursor() as writer:
            writer.execute(
                """CREATE TABLE heads (number BIGINT, label BOOLEAN, time BIGINT,
                id UBIGINT, request UBIGINT, draw DOUBLE, shuffle UBIGINT, outcome TINYINT)"""
            )
            for batch in self._heads(events):
                writer.register("batch", batch)
                writer.execute("INSERT INTO heads FROM batch")
        if not self.size:
            raise SettingsError(f"{table.name} has no rows")

    def batches(
        self, select: str, where: str = "true", heads: str = "heads", ties: str = "shuffle"
    ) -> Iterator[list[Any]]:
        rows = f"{select} FROM source POSITIONAL JOIN {heads}"
        if self._in_order:
            return _bounded(self.table.batches(f"SELECT {rows} WHERE {where}"))
        # DuckDB sorts only the heads: it runs out of memory on wide rows, however much may spill.
        self.table.rows(
            f"""CREATE OR REPLACE TABLE ranks AS SELECT rank FROM (
                SELECT number, row_number() OVER (
                    ORDER BY NOT ({where}), time, {ties}, number) - 1 AS rank FROM {heads}
            ) ORDER BY number"""
        )
        [(size,)] = self.table.rows(f"SELECT count(*) FROM {heads} WHERE {where}")
        ranked = self.table.batches(f"SELECT rank, {rows} POSITIONAL JOIN ranks WHERE {where}")
        return _bounded(by_rank(ranked, size))

    def first_repeat(self) -> int | None:
        """The first row whose id an earlier row has."""
        later = "SELECT number FROM heads QUALIFY number > min(number) OVER (PARTITION BY id)"
        row: int | None = self.table.rows(f"SELECT min(number) FROM ({later})")[0][0]
        return row

    def drop_repeats(self, grace: int) -> bool:
        """As in the join, an id counts once within a grace, and is clicked if any repeat is.

        False if none repeats. Otherwise `repeats` has the `first` row of each row's group.
        """
        kept = "FROM heads WHERE outcome = 0"
        if not self.table.rows(f"SELECT count(*) > count(DISTINCT id) {kept}")[0][0]:
            return False
        self.table.rows(
            f"""CREATE TABLE repeats AS
            WITH gaps AS (
                SELECT *, time - lag(time) OVER (PARTITION BY id ORDER BY time, number) AS gap
                FROM (SELECT * {kept} QUALIFY count(*) OVER (PARTITION BY id) > 1)
            ), runs AS (
                SELECT *, count(*) FILTER (gap > {grace}) OVER (
                    PARTITION BY id ORDER BY time, number) AS run FROM gaps
            )
            SELECT number, coalesce(gap <= {grace}, false) AS repeats,
                min(number) OVER own AS first, bool_or(label) OVER own AS clicked
            FROM runs WINDOW own AS (PARTITION BY id, run);
            UPDATE heads SET label = CASE WHEN repeats.repeats THEN label ELSE clicked END,
                outcome = {DUPLICATE} * repeats.repeats::INT
            FROM repeats WHERE heads.number = repeats.number"""
        )
        return True

    def _heads(self, events: ImpressionSettings) -> Iterator[dict[str, NDArray[Any]]]:
        table, (label, time, request, ids) = self.table, self.columns
        parts = {f"id{n}": table.cell(name).category() for n, name in enumerate(ids)} or {"id": "1"}
        members = parts | {"timestamp": self._time(time, events) if time else _ANY_TIME}
        members |= {"request_id": table.cell(request).category()} if request else {}
        pattern = events.time_format if time and not table.cell(time).is_moment else None
        tested, where = _where(table, events)
        members |= {_TESTED: object_sql(tested)} if tested else {}
        decoder = Decoder(ClickSettings(id=tuple(parts), time_format=pattern, where=where))
        only_labels = not (time or request or ids or tested)
        head = "''" if only_labels else object_sql(members)
        query = f"SELECT {table.cell(label).label()}, {head} FROM source"
        last, batches = None, table.batches(query, _HEAD_ROWS)
        for labels, texts in batches:
            found = Events.blank(texts.size)
            if not only_labels:
                found = decoder.decode(Records.of(texts), wall_time())
            numbers, counts = self.size + np.arange(len(labels)), found.parse_errors != FILTERED
            for row in np.flatnonzero(counts & ((labels < 0) | (found.parse_errors != 0))):
                batches.close()
                raise self._refusal(numbers[row], ParseError(found.parse_errors[row]), pattern)
            times = found.times if time else 0 * numbers
            hashes = found.ids if ids else numbers.astype(np.uint64) + 1
            together = np.where(found.requests == NO_REQUEST, hashes, found.requests)
            if counts.any():
                steps = np.diff(times[counts], prepend=-1 if last is None else last[0])
                same = np.diff(together[counts], prepend=np.uint64(last[1] if last else 0)) == 0
                self._in_order &= bool(((steps > 0) | (steps == 0) & same).all())
                last = times[counts][-1], together[counts][-1]
                self.last_time = max(self.last_time, int(times.max()))
            self.size += len(labels)
            mixed = _mixed(together)
            yield {
                "number": numbers,
                "label": labels == 1,
                "time": times,
                "id": hashes,
                "request": found.requests,
                "draw": (mixed >> np.uint64(11)).astype(np.float64) * 2.0**-53,  # as the join's
                "shuffle": _mixed(mixed),  # by the draw itself, the kept negatives would come first
                "outcome": np.where(counts, 0, FILTERED_OUT).astype(np.int8),
            }

    def _time(self, name: str, events: ImpressionSettings) -> str:
        cell = self.table.cell(name)
        return (cell if events.time_format else read_dates(self.table, name, cell)).time()

    def _refusal(self, row: int, parse_error: ParseError, pattern: str | None) -> SettingsError:
        label, time, _, ids = self.columns
        if not parse_error:
            return self.table.refusal(row, "the label {} is not 0 or 1", self.table.cell(label))
        if parse_error in (ParseError.BAD_TIME, ParseError.MISSING_TIME) and time:
            unfit = pattern and parse_error == ParseError.BAD_TIME
            cause = f"the time does not fit time_format, {pattern}" if unfit else parse_error.cause
            return self.table.refusal(row, f"{cause} ({time} is {{}})", self.table.cell(time))
        name = (*ids, label)[0]
        return self.table.refusal(
            row, f"{parse_error.cause} ({name} is {{}})", self.table.cell(name)
        )


def _bounded(batches: Iterator[list[Any]]) -> Iterator[list[Any]]:
    """Wide rows go in fewer at a time, since their features take several times their text."""
    for batch in batches:
        size = sum(len(column.data) for column in batch if isinstance(column, Blobs))
        rows = batch[0].size
        step = -(-rows // (1 + size // _BATCH_BYTES))
        for first in range(0, rows, step):
            part = slice(first, first + step)
            yield [each.take(part) if isinstance(each, Blobs) else each[part] for each in batch]


def _where(table: SqlTable, events: ImpressionSettings) -> tuple[dict[str, str], dict[str, Any]]:
    """The SQL of the columns that `where` tests, and its conditions on them."""
    columns, conditions = {}, {}
    for number, (path, test) in enumerate(events.where.items()):
        if found := column_at(table, path, events.features):
            name, rest = found
            unpack(table, [name] if rest else [])
            columns[f"c{number}"] = feature_sqls(table, {name: FeatureSettings()})[name]
            conditions[f"{_TESTED}.c{number}{rest}"] = test
        elif isinstance(test, dict):
            raise SettingsError(
                f"impressions.where leaves rows out by {path!r}, but {table.name} has no such "
                f"column. Export it too, or take it out of `where`. {table.describe_columns()}"
            )
        else:  # such as `type: impression`, which only tells events apart in a topic
            log.info("%s has no column %r, so every row counts as passing it", table.name, path)
    return columns, conditions


def _mixed(hashes: Hashes) -> Hashes:
    mixed: Hashes = cast(Any, mix64).py_func(hashes)
    return mixed


class _Rows(NamedTuple):
    """A record has a row's rank and numbers, and the length of each of its texts."""

    records: Any
    data: Bytes
    """Each row's texts, one row after another."""


class _Run(NamedTuple):
    records: Ints
    """Where in the file each span's records start, and where the last ends."""
    data: Ints


def by_rank(batches: Iterable[list[Any]], size: int) -> Iterator[list[Any]]:
    """Yield rows of any width in the order of their ranks, through a file and in bounded memory.

    The first column is the rank, which takes each value below `size` once. It is left out. Rows are
    written in runs, each sorted by rank. A span of ranks is then one stretch of each run.
    """
    span = max(_SPAN_ROWS, size // _MOST_SPANS)
    bounds, runs = np.arange(0, size + span, span), []
    try:
        with TemporaryFile() as file:  # it has no name, so it ends with the process
            for columns in _gathered(batches):
                texts = [n for n, column in enumerate(columns) if isinstance(column, Blobs)]
                records, data = _sorted(columns)
                cuts = np.searchsorted(records["f0"], bounds)
                ends = np.concatenate([[0], np.cumsum(_lengths(records, texts).sum(axis=1))])
                start, kind = file.tell(), records.dtype
                runs.append(_Run(start + cuts * kind.itemsize, start + records.nbytes + ends[cuts]))
                file.writelines([records.view(np.uint8).data, data.data])
            for number in range(len(bounds) - 1):
                records = _read(file, [run.records[number : number + 2] for run in runs]).view(kind)
                data = _read(file, [run.data[number : number + 2] for run in runs])
                yield _columns(_Rows(records, data), texts)[1:]
    except OSError as error:
        raise StreamFtrlError(
            f"no room to sort the table in {gettempdir()}: {error.strerror}. Check TMPDIR."
        ) from None


def _gathered(batches: Iterable[list[Any]]) -> Iterator[list[Any]]:
    """Batches of about RUN_BYTES."""
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += sum((each.data if isinstance(each, Blobs) else each).nbytes for each in batch)
        if size >= RUN_BYTES:
            yield _joined(held)
            held, size = [], 0
    if held:
        yield _joined(held)


def _joined(batches: list[list[Any]]) -> list[Any]:
    return [
        Blobs.joined(parts) if isinstance(parts[0], Blobs) else np.concatenate(parts)
        for parts in zip(*batches, strict=True)
    ]


def _sorted(columns: list[Any]) -> _Rows:
    order = np.argsort(columns[0])
    numbers = [each.ends - each.starts if isinstance(each, Blobs) else each for each in columns]
    records = np.asarray(np.rec.fromarrays([each[order] for each in numbers]))
    texts = [n for n, column in enumerate(columns) if isinstance(column, Blobs)]
    starts, ends = _text_bounds(records, texts)
    data = np.empty(ends.max(initial=0), np.uint8)
    for text_number, number in enumerate(texts):
        own = columns[number].take(order)
        _copy(own.data, own.starts, own.ends, data, starts[:, text_number].copy())
    return _Rows(records, data)


def _columns(rows: _Rows, texts: list[int]) -> list[Any]:
    order, (starts, ends) = np.argsort(rows.records["f0"]), _text_bounds(rows.records, texts)
    columns = [rows.records[name][order] for name in rows.records.dtype.names]
    rows.data.flags.writeable = False
    for text_number, number in enumerate(texts):
        columns[number] = Blobs(rows.data, starts[order, text_number], ends[order, text_number])
    return columns


def _lengths(records: Any, texts: list[int]) -> Ints:
    return np.column_stack([records[f"f{number}"] for number in texts])


def _text_bounds(records: Any, texts: list[int]) -> tuple[Ints, Ints]:
    lengths = _lengths(records, texts)
    ends = np.cumsum(lengths).reshape(lengths.shape)
    return ends - lengths, ends


def _read(file: Any, stretches: list[Ints]) -> Bytes:
    offsets = np.cumsum([0, *(end - start for start, end in stretches)])
    data = np.empty(offsets[-1], np.uint8)
    for (start, _), (first, stop) in zip(stretches, pairwise(offsets), strict=True):
        file.seek(start)
        file.readinto(data[first:stop])
    return data


@kernel
def _copy(source: Bytes, starts: Ints, ends: Ints, target: Bytes, offsets: Ints) -> None:
    for row in range(len(starts)):
        copy_bytes(source, starts[row], ends[row], target, offsets[row])
