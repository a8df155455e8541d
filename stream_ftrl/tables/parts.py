"""What each reader gives for a file, and the reader of frames of pandas, Polars and Arrow."""

import csv
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import pyarrow as pa

from stream_ftrl.errors import SettingsError
from stream_ftrl.sources.files import READ_ERRORS
from stream_ftrl.sources.objects import NoJsonError
from stream_ftrl.tables.columns import TEXT, Column, Kind, from_arrow, from_objects

BATCH_BYTES = 2**22
CELL_BYTES = 8  # besides its value
_FEW_ROWS = 256
_ABSENT_TYPES = {"NoneType", "NAType", "NaTType"}


class Rows(NamedTuple):
    size: int
    columns: dict[str, Column]


class Part(NamedTuple):
    """A file or a frame."""

    name: str
    columns: Sequence[str]
    read: Callable[[Collection[str]], Iterator[Rows]]
    """Reads some of the columns."""
    exact: Collection[str] = ()
    """Columns that are known to have neither floats nor text without a type."""
    unlisted: Collection[str] = ()
    """Columns that `"*"` does not take, such as the index of pandas."""
    folders: Mapping[str, str | None] = {}
    hint: str = "It"
    """How the names were found, for one who misses a column."""


@contextmanager
def reading(name: object) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        found = f"it has the byte {error.object[error.start]:#x}, as Windows-1252 or Latin-1 might"
        raise SettingsError(f"{name} is not UTF-8 text: {found}. Save it as UTF-8.") from None
    except (*READ_ERRORS, csv.Error, pa.ArrowException, NoJsonError) as error:
        cause = re.sub(r"(?s)(columns, got \d+):.*", r"\1", str(error))  # it quotes the row
        raise SettingsError(f"cannot read {name}: {cause}") from None


def batch_rows(first: Iterable[Column], mean_row_bytes: float) -> int:
    """Return how many rows make a batch. The `first` rows show what dictionaries hide."""
    sizes = [values.nbytes / max(len(values), 1) for values, _ in first]
    row_bytes = max(sum(sizes), mean_row_bytes) + CELL_BYTES * len(sizes)
    return 1 + int(2 * BATCH_BYTES / max(row_bytes, 128))


def index_of(schema: Any) -> list[str]:
    """Return the columns in which pandas has saved an index."""
    saved = (schema.pandas_metadata or {}).get("index_columns", [])
    return [name for name in schema.names if name in saved or name.startswith("__index_level_")]


def frame_part(frame: Any, added: Mapping[str, Any]) -> Part:
    """Return a frame with some more columns. One that is not used cannot fail."""
    unlisted = []
    if hasattr(type(frame), "iloc"):
        given = [(_name(label), series) for label, series in frame.items()]
    elif hasattr(type(frame), "get_columns"):
        given = [(series.name, series) for series in frame.get_columns()]
    else:
        frame = pa.table(frame)
        given = list(zip(frame.column_names, frame.columns, strict=True))
        unlisted = index_of(frame.schema)
    names = [name for name, _ in given] + list(added)
    series = {**dict(given), **added}

    @cache
    def converted(name: str) -> Column:
        return _column(series[name])

    def cells(name: str, start: int, size: int) -> Column:
        try:
            values, kind = converted(name)
            part = values.slice(start, size)
            return Column(part, kind) if kind == Kind.JSON else from_arrow(part)
        except NoJsonError as error:
            raise NoJsonError(f"in the column {name!r}, {error}") from None

    def read(wanted: Collection[str]) -> Iterator[Rows]:
        step = _FEW_ROWS
        if len(frame) > _FEW_ROWS:
            first = [cells(name, 0, 16) for name in wanted]
            step = batch_rows(first, sum(converted(n).values.nbytes for n in wanted) / len(frame))
        for start in range(0, len(frame), step):
            size = min(step, len(frame) - start)
            yield Rows(size, {name: cells(name, start, size) for name in wanted})

    return Part("the table", names, read, unlisted=unlisted)


def _name(label: Any) -> str:
    """Return a column's name. Those of columns in levels are a path."""
    if isinstance(label, tuple):
        return ".".join(filter(None, map(_name, label)))
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def _column(series: Any) -> Column:
    """Leave to Arrow what it converts faithfully, and read the rest as Python's values."""
    if isinstance(series, pa.Array | pa.ChunkedArray):
        return Column(series)
    if hasattr(type(series), "to_arrow"):  # of Polars
        is_foreign = re.search(r"Int128\b|\bObject\b", str(series.dtype))
        return from_objects(series.to_list()) if is_foreign else Column(series.to_arrow())
    try:
        dtype = type(getattr(series, "dtype", None)).__name__
        if dtype == "SparseDtype":
            return _column(series.sparse.to_dense())
        if dtype not in ("ObjectDType", "NoneType"):
            return Column(pa.array(series, from_pandas=True))
        kinds = {kind.__name__ for kind in set(map(type, series))} - _ABSENT_TYPES
        if kinds <= {"str", "float"}:  # floats may be ids that have lost digits, or gaps in text
            return Column(pa.array(series, TEXT if "str" in kinds else None, from_pandas=True))
        if kinds <= {"list", "ndarray"}:
            return Column(pa.array(series, pa.list_(TEXT), from_pandas=True))
    except (pa.ArrowException, TypeError, UnicodeError):
        pass
    return from_objects(series.to_numpy() if hasattr(series, "to_numpy") else series)
