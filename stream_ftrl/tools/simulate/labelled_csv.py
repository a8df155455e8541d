"""A labelled CSV log as the two streams that it came from. Click delays are simulated."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from stream_ftrl.batches import Ints
from stream_ftrl.config.events import ImpressionSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import ALL_OTHERS
from stream_ftrl.tables.columns import Array, Batch, Column, Kind, objects, text_of
from stream_ftrl.tables.labelled import Columns, in_order, read_heads
from stream_ftrl.tables.layout import CATEGORY
from stream_ftrl.tables.survey import Survey
from stream_ftrl.tables.table import Table
from stream_ftrl.tools.simulate.messages import Messages


class CsvBatch(NamedTuple):
    impressions: Messages
    clicks: Messages


class LabelledCsv:
    """Reads the whole file once when it is made, so that a bad one is refused before any write."""

    def __init__(
        self, table: Table, columns: Columns, settings: Settings, rate: float, now: int
    ) -> None:
        self._table = table
        self._columns = columns
        self._join = settings.join
        others = settings.features.get(ALL_OTHERS, CATEGORY)
        names = [name for name in table.columns if name not in columns.names]
        self._features = Survey(table, {n: settings.features.get(n, others) for n in names})
        heads = read_heads(table, columns, ImpressionSettings(), [self._features])
        self._labels = heads.labels
        # Without a time column, the last row's window has just closed.
        lasts = int(len(heads.ids) * 1000 / rate)
        self._start = now - self._join.window - self._join.grace - lasts
        spaced = self._start + (np.arange(len(heads.ids)) * 1000 / rate).astype(np.int64)
        self._times = heads.times if columns.time else spaced
        _, firsts = np.unique(heads.ids, return_index=True)
        for row in np.setdiff1d(np.arange(len(heads.ids)), firsts):
            cause = "the id {} repeats: give --id a column that is unique, or leave it out"
            raise table.refusal(row, cause, columns.id[0])
        delays = np.maximum.accumulate(self._times) - self._times
        for row in np.flatnonzero(delays > self._join.grace):
            cause = "the time goes back, to {}: sort the rows by it"
            raise table.refusal(row, cause, str(columns.time))

    def _write(self, batch: Batch, rows: Ints) -> Array:
        if self._columns.id:
            ids = text_of(batch[self._columns.id[0]])
        else:
            ids = pa.array([f"{self._start}-{row + 2}" for row in rows.tolist()], pa.large_string())
        members = {
            "impression_id": Column(ids),
            "timestamp": Column(pa.array(self._times[rows])),
            "features": Column(objects(self._features.read(batch), len(rows)), Kind.JSON),
        }
        return objects(members, len(rows))

    def __iter__(self) -> Iterator[CsvBatch]:
        rng = np.random.default_rng(0)
        coming: list[tuple[int, str]] = []
        batches = self._table.batches([*self._columns.names, *self._features.fields])
        order = self._times.argsort(kind="stable")
        for rows, texts in in_order(batches, order, len(order), self._write):
            events = list(map(texts.item, range(texts.size)))
            ids = [msgspec.json.decode(event)["impression_id"] for event in events]
            times = self._times[rows]
            clicked = times + (rng.random(len(ids)) ** 3 * self._join.window).astype(np.int64)
            coming += [(int(clicked[row]), ids[row]) for row in np.flatnonzero(self._labels[rows])]
            impressions = Messages([each.encode() for each in ids], events, times)
            yield CsvBatch(impressions, _clicks([c for c in coming if c[0] <= times[-1]]))
            coming = [c for c in coming if c[0] > times[-1]]
        yield CsvBatch(_clicks([]), _clicks(coming))


def _clicks(clicks: list[tuple[int, str]]) -> Messages:
    clicks = sorted(clicks)
    events = [{"impression_id": name, "timestamp": time} for time, name in clicks]
    times = np.array([time for time, _ in clicks], np.int64)
    keys = [name.encode() for _, name in clicks]
    return Messages(keys, list(map(msgspec.json.encode, events)), times)
