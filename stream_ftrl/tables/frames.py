"""The query that reads a table of pandas, Polars or Arrow.

DuckDB is given only the types that it reads faithfully, and every other column as JSON. A column
that cannot be read becomes an error in SQL, which only a query that uses the column meets.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stream_ftrl.errors import SettingsError
from stream_ftrl.tables.objects import NoJsonError, to_json
from stream_ftrl.tables.parts import Scan
from stream_ftrl.tables.sql import literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_ARROW_MISREAD = re.compile(r"halffloat|decimal256|duration|extension<|\bnull\b(?<!not null)")
_POLARS_MISREAD = re.compile(r"\b(Duration|Float16|U?Int128|Object|Null)\b")
_SAVED_INDEX = re.compile(r"__index_level_\d+__")


class _Json(NamedTuple):
    """A column as the JSON of each value, or None where it is absent."""

    texts: Any


@dataclass
class _Stream:
    """Given a frame of Polars itself, DuckDB would import PyArrow."""

    frame: Any

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        return self.frame.__arrow_c_stream__()


def scan_frame(database: "DuckDBPyConnection", frame: Any) -> Scan:
    library = _library(frame)
    named = [(name, each) for name, each in library.columns() if not _SAVED_INDEX.fullmatch(name)]
    if not named:
        raise SettingsError("the table has no columns")
    counts, columns = Counter(name for name, _ in named), {}
    cells: dict[str, tuple[str, str]] = {}  # SQL, and the type unless DuckDB is to tell it
    for name, column in dict(named).items():
        own = f"c{len(cells)}"
        try:
            if counts[name] > 1:
                raise NoJsonError("two columns have that name")
            column = library.readable(column)
            cells[name] = (f"{own}::JSON", "JSON") if isinstance(column, _Json) else (own, "")
        except NoJsonError as error:
            cause = literal(f"in the column {name!r}, {error}")
            cells[name], column = (f"error({cause})::JSON", "JSON"), _Json([None] * len(frame))
        columns[own] = library.texts(column.texts) if isinstance(column, _Json) else column
    database.register("frame", library.joined(columns))
    selected, types = [], dict[str, str]()
    found_types = map(str, database.sql("FROM frame").types)
    for (name, (sql, kind)), found in zip(cells.items(), found_types, strict=True):
        if not kind and (kind := _plain_type(found)) != found:
            sql = f"{sql}::{kind}"
        selected.append(f"{sql} AS c{len(types)}")
        types[name] = kind
    return Scan(f"SELECT NULL AS file, {', '.join(selected)} FROM frame", types)


def _plain_type(found: str) -> str:
    if re.fullmatch(r"TIMESTAMP[\w ]*", found):
        return "TIMESTAMP WITH TIME ZONE" if "TZ" in found or "ZONE" in found else "TIMESTAMP"
    return "VARCHAR" if found.startswith("ENUM(") and found.endswith(")") else found


def _json(values: Iterable[Any]) -> _Json:
    return _Json([None if text == b"null" else text.decode() for text in map(to_json, values)])


def _name(label: Any) -> str:
    """Columns in levels are a path."""
    if isinstance(label, tuple):
        return ".".join(filter(None, map(_name, label)))
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


class _Pandas(NamedTuple):
    frame: Any

    def columns(self) -> Iterator[tuple[str, Any]]:
        return ((_name(label), each.reset_index(drop=True)) for label, each in self.frame.items())

    def readable(self, column: Any) -> Any:
        import pandas as pd

        dtype = column.dtype
        if isinstance(dtype, pd.ArrowDtype):
            arrow = column.array.__arrow_array__()
            return found if isinstance(found := _Arrow.readable(arrow), _Json) else column
        if isinstance(dtype, pd.CategoricalDtype):
            if dtype.categories.inferred_type == "string":
                return column
            if dtype.categories.dtype.kind in "fM":
                return self.readable(column.astype(dtype.categories.dtype))
            texts = np.array([*_json(dtype.categories.to_numpy()).texts, None], object)
            return _Json(texts[column.cat.codes])
        if isinstance(dtype, pd.SparseDtype):
            return self.readable(column.sparse.to_dense())
        if dtype.kind == "M":
            return (column.dt.tz_convert("UTC") if column.dt.tz else column).dt.as_unit("us")
        if isinstance(dtype, np.dtype) and not dtype.isnative:
            return self.readable(column.astype(dtype.newbyteorder("=")))
        if isinstance(dtype, pd.StringDtype) or dtype.kind in "biu":
            return column
        if dtype.kind == "f" and dtype.itemsize in (4, 8):
            return column
        values = column.to_numpy()
        kinds = set(map(type, values[column.notna()])) if values.dtype == object else None
        if kinds == {str}:
            return column.astype(pd.StringDtype("python"))
        if kinds and kinds <= {float, np.float64}:  # they may be ids that have lost digits
            return column.astype("Float64")
        return _json(values)

    def texts(self, texts: Any) -> Any:
        import pandas as pd

        return pd.array(texts, pd.StringDtype("python"))

    def joined(self, columns: dict[str, Any]) -> Any:
        import pandas as pd

        return pd.DataFrame(columns, copy=False)


class _Polars(NamedTuple):
    frame: Any

    def columns(self) -> Iterator[tuple[str, Any]]:
        return ((each.name, each) for each in self.frame.get_columns())

    def readable(self, column: Any) -> Any:
        if not _POLARS_MISREAD.search(kind := str(column.dtype)):
            return column
        return _json(column.to_numpy() if "Float16" in kind else column.to_list())

    def texts(self, texts: Any) -> Any:
        import polars as pl

        return pl.Series(texts, dtype=pl.String)

    def joined(self, columns: dict[str, Any]) -> Any:
        return _Stream(type(self.frame)(columns))


class _Arrow(NamedTuple):
    frame: Any

    def columns(self) -> Iterator[tuple[str, Any]]:
        return zip(self.frame.column_names, self.frame.columns, strict=True)

    @staticmethod
    def readable(column: Any) -> Any:
        if not _ARROW_MISREAD.search(kind := str(column.type)):
            return column
        if kind.startswith("extension<pandas."):  # Arrow holds only its inner numbers
            return _json(column.to_pandas())
        halves = "halffloat" in kind
        return _json(column.to_numpy(zero_copy_only=False) if halves else column.to_pylist())

    def texts(self, texts: Any) -> Any:
        import pyarrow as pa

        return pa.array(texts, pa.large_string())

    def joined(self, columns: dict[str, Any]) -> Any:
        import pyarrow as pa

        return pa.table(columns)


def _library(frame: Any) -> _Pandas | _Polars | _Arrow:
    if hasattr(type(frame), "iloc"):
        return _Pandas(frame)
    if hasattr(type(frame), "get_columns"):
        return _Polars(frame)
    import pyarrow as pa

    return _Arrow(pa.table(frame))
