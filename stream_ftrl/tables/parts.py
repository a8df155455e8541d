"""What each reader gives for a file, and the reader of frames of pandas, Polars and Arrow."""

import csv
import re
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from stream_ftrl.errors import SettingsError
from stream_ftrl.sources.files import READ_ERRORS
from stream_ftrl.sources.objects import NoJsonError
from stream_ftrl.tables.columns import TEXT, Array, Column, Kind, from_arrow, from_objects

BATCH_BYTES = 2**22
_CELL_BYTES = 8  # besides its value
_Item = TypeVar("_Item")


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


def read_ahead(items: Iterator[_Item]) -> Generator[_Item, None, None]:
    """Yield the items, each made on another thread while the one before it is in use."""
    with ThreadPoolExecutor(1, "table") as thread:
        coming = thread.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = thread.submit(next, items, None)
            yield item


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


def batch_rows(columns: Sequence[Array]) -> int:
    """Return how many rows like these make a batch."""
    row_bytes = sum(each.nbytes / max(len(each), 1) + _CELL_BYTES for each in columns)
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
        step = batch_rows([cells(name, 0, 16).values for name in wanted if len(frame) > 256])
        for start in range(0, len(frame), step):
            size = min(step, len(frame) - start)
            yield Rows(size, {name: cells(name, start, size) for name in wanted})

    # A Series that is the label is most likely one of the frame's own columns, or made of it.
    unlisted += [_name(each.name) for each in added.values() if hasattr(each, "name")]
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
        is_foreign = re.search("Int128|Object", str(series.dtype))
        return from_objects(series.to_list()) if is_foreign else Column(series.to_arrow())
    try:
        if str(getattr(series, "dtype", "object")) != "object":
            return Column(pa.array(series, from_pandas=True))
        kinds = set(map(type, series)) - {type(None)}
        if kinds <= {str, float}:  # floats may be ids that have lost digits, or gaps among text
            return Column(pa.array(series, TEXT if str in kinds else None, from_pandas=True))
        if kinds <= {list, np.ndarray}:
            return Column(pa.array(series, pa.list_(TEXT), from_pandas=True))
    except (pa.ArrowException, TypeError, UnicodeError):
        pass
    return from_objects(series.to_numpy() if hasattr(series, "to_numpy") else series)
