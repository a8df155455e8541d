"""Labelled rows in time order, rows of one time in the order given.

A first pass reads each row's label, time and ids through the events' own decoder, into the narrow
table `heads`. So a bad row is refused before anything is learnt, and a second pass can sort.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import NO_REQUEST, Blobs, Hashes, Records
from stream_ftrl.config.events import ClickSettings
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.faults import Fault
from stream_ftrl.kernels import mix64
from stream_ftrl.tables.layout import object_sql
from stream_ftrl.tables.table import SqlTable

_ANY_TIME = "1000000000"


class Columns(NamedTuple):
    label: str
    time: str | None = None
    request: str | None = None
    id: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [name for name in (self.label, self.time, self.request, *self.id) if name]


class LabelledTable:
    """`heads` has `number`, `label`, `time`, `id`, `request` and `draw`. Without a column of times
    or of ids, a row's number stands in."""

    def __init__(self, table: SqlTable, columns: Columns, time_format: str | None = None) -> None:
        self.table, self.columns, self.size = table, columns, 0
        self._in_order, self.last_time = True, 0
        for name in columns.names:
            table.cell(name)
        # The reader's own connection is busy with the rows.
        with table.reading(), table.database.cursor() as writer:
            writer.execute(
                """CREATE TABLE heads (number BIGINT, label BOOLEAN, time BIGINT,
                id UBIGINT, request UBIGINT, draw DOUBLE)"""
            )
            for batch in self._heads(time_format):
                writer.register("batch", batch)
                writer.execute("INSERT INTO heads FROM batch")
        if not self.size:
            raise SettingsError(f"{table.name} has no rows")

    def batches(
        self, select: str, where: str = "true", heads: str = "heads"
    ) -> Iterator[list[tuple[Any, ...]]]:
        order = "" if self._in_order else "ORDER BY time, number"
        return self.table.batches(
            f"SELECT {select} FROM source POSITIONAL JOIN {heads} WHERE {where} {order}"
        )

    def first_repeat(self) -> int | None:
        """The first row whose id an earlier row has."""
        if not self.columns.id:
            return None
        later = "SELECT number FROM heads QUALIFY number > min(number) OVER (PARTITION BY id)"
        row: int | None = self.table.rows(f"SELECT min(number) FROM ({later})")[0][0]
        return row

    def _heads(self, time_format: str | None) -> Iterator[dict[str, NDArray[Any]]]:
        table, (label, time, request, ids) = self.table, self.columns
        parts = {f"id{n}": table.cell(name).category() for n, name in enumerate(ids)} or {"id": "1"}
        members = parts | {"timestamp": table.cell(time).time() if time else _ANY_TIME}
        members |= {"request_id": table.cell(request).category()} if request else {}
        pattern = time_format if time and not table.cell(time).is_moment else None
        decoder = Decoder(ClickSettings(id=tuple(parts), time_format=pattern))
        query = f"SELECT {table.cell(label).label()}, encode({object_sql(members)}) FROM source"
        for marks, texts in table.batches(query):
            labels, events = (
                np.array(marks),
                decoder.decode(Records.of(Blobs.of(texts)), wall_time()),
            )
            numbers = self.size + np.arange(len(labels))
            for row in np.flatnonzero((labels < 0) | (events.faults != 0)):
                raise self._refusal(numbers[row], Fault(events.faults[row]), pattern)
            times = events.times if time else numbers
            hashes = events.ids if ids else numbers.astype(np.uint64) + 1
            self._in_order &= bool((np.diff(times, prepend=self.last_time) >= 0).all())
            self.size += len(labels)
            self.last_time = max(self.last_time, int(times.max()))
            yield {
                "number": numbers,
                "label": labels == 1,
                "time": times,
                "id": hashes,
                "request": events.requests,
                "draw": _draws(np.where(events.requests == NO_REQUEST, hashes, events.requests)),
            }

    def _refusal(self, row: int, fault: Fault, pattern: str | None) -> SettingsError:
        label, time, _, ids = self.columns
        if not fault:
            return self.table.refusal(row, "the label {} is not 0 or 1", self.table.cell(label))
        if fault in (Fault.BAD_TIME, Fault.MISSING_TIME) and time:
            unfit = pattern and fault == Fault.BAD_TIME
            cause = f"the time does not fit time_format, {pattern}" if unfit else fault.cause
            return self.table.refusal(row, f"{cause} ({time} is {{}})", self.table.cell(time))
        name = (*ids, label)[0]
        return self.table.refusal(row, f"{fault.cause} ({name} is {{}})", self.table.cell(name))


def _draws(hashes: Hashes) -> NDArray[np.float64]:
    """The join's draws, for a whole array."""
    mixed: Hashes = cast(Any, mix64).py_func(hashes)
    return (mixed >> np.uint64(11)).astype(np.float64) * 2.0**-53
