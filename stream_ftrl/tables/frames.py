"""The query that reads a table of pandas, Polars or Arrow."""

from typing import TYPE_CHECKING, Any

from stream_ftrl.tables.scan import Scan, check_case, check_repeats
from stream_ftrl.tables.sql import identifier

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def scan_frame(database: "DuckDBPyConnection", frame: Any) -> Scan:
    # Arrow's `columns` are the data, and those of pandas and Polars are the names.
    names = list(
        map(str, frame.column_names if hasattr(type(frame), "column_names") else frame.columns)
    )
    check_repeats(names, "the table")
    check_case(names)
    database.register("frame", frame)
    found = database.sql("FROM frame")
    types = dict(zip(found.columns, map(str, found.types), strict=True))
    cells = ", ".join(f"{identifier(name)} AS c{n}" for n, name in enumerate(types))
    return Scan(f"SELECT NULL AS file, {cells} FROM frame", types)
