"""A labelled CSV log as the two streams that it came from. Click delays are simulated."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from stream_ftrl.config.events import FeatureSettings, ImpressionSettings
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import ALL_OTHERS
from stream_ftrl.tables.labelled import Columns, LabelledTable
from stream_ftrl.tables.layout import object_sql
from stream_ftrl.tables.table import SqlTable
from stream_ftrl.tools.simulate.messages import Messages


class CsvBatch(NamedTuple):
    impressions: Messages
    clicks: Messages


class LabelledCsv:
    """Reads the whole file once when it is made, so that a bad one is refused before any write."""

    def __init__(
        self, table: SqlTable, columns: Columns, settings: Settings, rate: float, now: int
    ) -> None:
        self._rows = LabelledTable(table, columns, ImpressionSettings())
        self._join, self._rate = settings.join, rate
        # Without a time column, the last row's window has just closed.
        lasts = int(self._rows.size * 1000 / rate)
        self._start = now - self._join.window - self._join.grace - lasts
        others = settings.features.get(ALL_OTHERS, FeatureSettings())
        features = {
            name: cell.feature(settings.features.get(name, others))
            for name, cell in table.cells.items()
            if name not in columns.names
        }
        self._features = object_sql(features) if features else "'{}'"
        self._check()

    def _check(self) -> None:
        table, columns = self._rows.table, self._rows.columns
        if (repeat := self._rows.first_repeat()) is not None:
            cause = "the id {} repeats: give --id a column that is unique, or leave it out"
            raise table.refusal(repeat, cause, table.cell(columns.id[0]))
        if columns.time:
            late = f"time < max(time) OVER (ORDER BY number) - {self._join.grace}"
            for (row,) in table.rows(f"SELECT number FROM heads QUALIFY {late} ORDER BY 1 LIMIT 1"):
                cause = "the time goes back, to {}: sort the rows by it"
                raise table.refusal(row, cause, table.cell(columns.time))

    def __iter__(self) -> Iterator[CsvBatch]:
        table, columns, rng = self._rows.table, self._rows.columns, np.random.default_rng(0)
        coming: list[tuple[int, str]] = []
        named = table.cell(columns.id[0]).text if columns.id else f"'{self._start}-' || number + 2"
        for names, times, labels, features in self._rows.batches(
            f"{named}, {'time' if columns.time else 'number'}, label, {self._features}",
            ties="number",
        ):
            ids = [names.item(row).decode() for row in range(names.size)]
            if not columns.time:
                times = self._start + (times * 1000 / self._rate).astype(np.int64)
            clicked = times + (rng.random(len(ids)) ** 3 * self._join.window).astype(np.int64)
            coming += [(int(clicked[row]), ids[row]) for row in np.flatnonzero(labels)]
            texts = map(features.item, range(features.size))
            events = [
                {"impression_id": name, "timestamp": time, "features": msgspec.Raw(own)}
                for name, time, own in zip(ids, times.tolist(), texts, strict=True)
            ]
            latest = int(times[-1])
            yield CsvBatch(_messages(events), _clicks([c for c in coming if c[0] <= latest]))
            coming = [c for c in coming if c[0] > latest]
        yield CsvBatch(_messages([]), _clicks(coming))


def _clicks(clicks: list[tuple[int, str]]) -> Messages:
    return _messages([{"impression_id": name, "timestamp": time} for time, name in sorted(clicks)])


def _messages(events: list[dict[str, object]]) -> Messages:
    keys = [str(event["impression_id"]).encode() for event in events]
    times = np.array([event["timestamp"] for event in events], np.int64)
    return Messages(keys, list(map(msgspec.json.encode, events)), times)
