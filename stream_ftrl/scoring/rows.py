"""The rows of a frame as parts of a request: a context, or candidates."""

from collections.abc import Sequence
from contextlib import closing
from functools import reduce
from typing import Any

from stream_ftrl.batches import Blobs
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.events.candidates import merged
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.tables.layout import event_sql, feature_columns
from stream_ftrl.tables.table import SqlTable

_NUMBER = FeatureSettings(kind="number")


def row_events(frame: Any, specs: Sequence[FeatureSpec], numbers: Sequence[str]) -> Blobs:
    """Each has the features of every model, and beside them the columns named in `numbers`."""
    with closing(SqlTable(frame)) as table:
        beside = {n: table.cells[n].feature(_NUMBER) for n in numbers if n in table.cells}
        fields = feature_columns(table, specs, numbers)
        shapes = []
        for path in dict.fromkeys(spec.path for spec in specs):
            batches = table.batches(f"SELECT {event_sql(table, path, fields, beside)} FROM source")
            shapes.append(Blobs.joined([Blobs.blank(0), *(events for (events,) in batches)]))
    return reduce(_merged_rows, shapes)


def _merged_rows(first: Blobs, second: Blobs) -> Blobs:
    return Blobs.of([merged(first.item(row), second.item(row)) for row in range(first.size)])
