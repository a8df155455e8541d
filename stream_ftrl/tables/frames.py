"""The query that reads a table of pandas, Polars or Arrow."""

from typing import TYPE_CHECKING, Any

from stream_ftrl.tables.formats import Scan, _check_case, _check_repeats, _scan_typed

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def scan_frame(database: "DuckDBPyConnection", frame: Any) -> Scan:
    # Arrow's `columns` are the data, and those of pandas and Polars are the names.
    names = list(
        map(str, frame.column_names if hasattr(type(frame), "column_names") else frame.columns)
    )
    _check_repeats(names, "the table")
    _check_case(names)
    database.register("frame", frame)
    return _scan_typed(database, "frame")
