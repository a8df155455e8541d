"""The rows of a frame as parts of a request: a context, or candidates."""

from collections.abc import Sequence
from contextlib import closing
from functools import reduce
from typing import Any

from stream_ftrl.batches import Blobs
from stream_ftrl.config.events import WHOLE_EVENT, FeatureSettings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.merging import merged
from stream_ftrl.tables.layout import Layout
from stream_ftrl.tables.names import find
from stream_ftrl.tables.table import SqlTable

_NUMBER = FeatureSettings(kind="number")


def row_events(frame: Any, specs: Sequence[FeatureSpec], numbers: Sequence[str]) -> Blobs:
    """Each has the features of every model, and beside them the columns named in `numbers`."""
    with closing(SqlTable(frame)) as table:
        found = {path: name for path in numbers if (name := find(table, path, WHOLE_EVENT))}
        beside = {path: table.cell(name).feature(_NUMBER) for path, name in found.items()}
        shapes = []
        for first in {spec.path: spec for spec in specs}.values():
            event = Layout(table, [first, *specs], numbers).event_sql(beside, found.values())
            shapes.append(table.texts(f"SELECT {event} FROM source"))
    return reduce(_merged_rows, shapes)


def _merged_rows(first: Blobs, second: Blobs) -> Blobs:
    return Blobs.of([merged(first.item(row), second.item(row)) for row in range(first.size)])
