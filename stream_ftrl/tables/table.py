"""Files or a data frame as `source`, in a DuckDB of bounded memory that spills to disk.

A query's result comes as columns, through Arrow's C stream interface, which needs no PyArrow.
"""

import ctypes
import os
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_char_p, c_int, c_int64, c_void_p
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from stream_ftrl.batches import Blobs
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.sources.files import expand
from stream_ftrl.tables.formats import scan_files
from stream_ftrl.tables.frames import scan_frame
from stream_ftrl.tables.sql import Cell

MEMORY_LIMIT = "512MB"
_BATCH_ROWS = 8192
# After the cause, DuckDB quotes the row and advises on options that users cannot set.
_ADVICE = re.compile(r"Original Line:.*\n|\n\s*(Possible |file = |LINE \d|Try )(?s:.*)")

_NUMBERS = {b"c": "i1", b"i": "i4", b"l": "i8", b"L": "u8", b"g": "f8"}
_BOOLEAN, _TEXTS = b"b", (b"U", b"Z")  # texts with 64-bit offsets
_Release = CFUNCTYPE(None, c_void_p)


def is_frame(value: object) -> bool:
    """Whether it is a table of pandas, Polars or Arrow, none of which need be installed."""
    return hasattr(value, "__arrow_c_stream__") and hasattr(value, "columns")


def table_files(data: Any) -> list[Path]:
    """The files of a path, a glob or a folder, or of a list of them. A data frame has none."""
    return [] if is_frame(data) else expand(_named(data))


def _named(data: Any) -> list[Path]:
    given = data if isinstance(data, list | tuple) else [data]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise SettingsError(
            "a table is a path, a list of paths, or a table of pandas, Polars or Arrow, "
            f"and not this {type(data).__name__}"
        )
    return list(map(Path, given))


class SqlTable:
    def __init__(self, data: Any) -> None:
        import duckdb  # scorers that see no table do not wait for it

        paths = table_files(data)
        self.name = str(paths[0]) if len(paths) == 1 else "the table"
        with ExitStack() as stack, self.reading():
            config: dict[str, Any] = {
                "arrow_large_buffer_size": True,
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "memory_limit": MEMORY_LIMIT,
                "threads": 2,  # each needs memory of its own, and learning sets the pace
                "temp_directory": stack.enter_context(TemporaryDirectory(prefix="stream-ftrl-")),
            }
            self.database = stack.enter_context(duckdb.connect(config=config))
            stack.callback(self.database.interrupt)  # closing would wait for a query that was left
            self.database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            scan = (
                scan_files(self.database, _named(data), paths)
                if paths
                else scan_frame(self.database, data)
            )
            # A join by position may take the parts of a UNION in another order, so it is stored.
            kind = "TABLE" if scan.united else "VIEW"
            self.database.execute(f"CREATE TEMP {kind} source AS {scan.query}")
            self._stack = stack.pop_all()
        self._hint = scan.hint or "It"
        self.cells = {name: Cell(f"c{n}", t) for n, (name, t) in enumerate(scan.types.items())}
        self.columns = list(self.cells)
        self.nested: dict[str, list[str]] = {}
        """For the cells that lie within a column: its name, and the keys that lead to them."""

    def cell(self, name: str) -> Cell:
        if name not in self.cells:
            raise SettingsError(f"{self.name} has no column {name!r}. {self.describe_columns()}")
        return self.cells[name]

    def describe_columns(self) -> str:
        return f"{self._hint} has {', '.join(map(repr, self.columns[:30]))[:600]}."

    def batches(self, query: str, rows: int = _BATCH_ROWS) -> Generator[list[Any], None, None]:
        """Arrays and `Blobs`, a batch at a time. End or close it before another query."""
        with self.reading():
            yield from column_batches(self.database.sql(query), rows)

    def texts(self, query: str) -> Blobs:
        """All of a query's one column of text."""
        return Blobs.joined([Blobs.blank(0), *(texts for (texts,) in self.batches(query))])

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        with self.reading():
            return self.database.execute(query).fetchall()

    def refusal(self, row: int, cause: str, cell: Cell) -> SettingsError:
        """Names the file, the row in it, and the cell's value in place of `{}`."""
        [(file, text)] = self.rows(f"SELECT file, {cell.text} FROM source LIMIT 1 OFFSET {row}")
        counts = self.rows(f"SELECT file, count(*) FROM (FROM source LIMIT {row + 1}) GROUP BY 1")
        value = repr((text or "")[:80])
        return SettingsError(
            f"{file or self.name}, row {dict(counts)[file]}: {cause.replace('{}', value, 1)}"
        )

    @contextmanager
    def reading(self) -> Iterator[None]:
        import duckdb

        try:
            yield
        except RuntimeError as error:  # how DuckDB passes on Ctrl-C
            if isinstance(error.__cause__, KeyboardInterrupt):
                raise error.__cause__ from None
            raise
        except (duckdb.Error, StreamError) as error:
            if (cause := str(error).partition("\n")[0]).startswith("Out of Memory"):
                message = (
                    f"no room to sort or read {self.name}: {cause}. List fewer columns under "
                    "`features` if it has many hundreds, and else check TMPDIR."
                )
                raise StreamFtrlError(message) from None
            cause = _cause(str(error))
            file = re.search(r"\n\s*file = (.*)", str(error))
            raise SettingsError(f"cannot read {file[1] if file else self.name}: {cause}") from None

    def close(self) -> None:
        self._stack.close()


def _cause(message: str) -> str:
    return " ".join(_ADVICE.sub("", message).rpartition("Input Error: ")[2].split())


class StreamError(Exception):
    """The query failed after it had begun to give rows. The text is DuckDB's."""


class _Schema(Structure):
    pass


class _Array(Structure):
    pass


_Schema._fields_ = [
    *((name, c_char_p) for name in ("format", "name", "metadata")),
    *((name, c_int64) for name in ("flags", "n_children")),
    ("children", POINTER(POINTER(_Schema))),
    ("dictionary", c_void_p),
    ("release", _Release),
    ("private_data", c_void_p),
]
_Array._fields_ = [
    *((name, c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
    ("buffers", POINTER(c_void_p)),
    ("children", POINTER(POINTER(_Array))),
    ("dictionary", c_void_p),
    ("release", _Release),
    ("private_data", c_void_p),
]


class _Stream(Structure):
    _fields_ = (
        ("get_schema", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("get_next", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("get_last_error", CFUNCTYPE(c_char_p, c_void_p)),
    )


_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def column_batches(result: Any, most_rows: int) -> Iterator[list[Any]]:
    """Numbers come as arrays and texts as `Blobs`. No column may hold NULL."""
    # `__arrow_c_stream__` does this with 131,072 rows, which can take hundreds of megabytes.
    capsule = result._submit("stream", most_rows).arrow_capsule()  # it owns the stream
    stream = _Stream.from_address(_pointer_in(capsule, b"arrow_array_stream"))
    schema = _fetched(stream, stream.get_schema, _Schema())
    formats = [schema.children[n].contents.format for n in range(schema.n_children)]
    schema.release(byref(schema))
    while (batch := _fetched(stream, stream.get_next, _Array())).release:
        try:
            columns = [(batch.children[n].contents, form) for n, form in enumerate(formats)]
            for first in range(0, batch.length, most_rows):
                rows = range(first, min(first + most_rows, batch.length))
                yield [_copied(column, form, rows) for column, form in columns]
        finally:
            batch.release(byref(batch))


def _fetched(stream: _Stream, get: Any, out: Any) -> Any:
    if get(byref(stream), byref(out)):
        raise StreamError(stream.get_last_error(byref(stream)).decode(errors="replace"))
    return out


def _copied(column: _Array, form: bytes, rows: range) -> Any:
    def buffer(number: int, kind: str, first: int, stop: int) -> Any:
        width = np.dtype(kind).itemsize
        address = (column.buffers[number] or 0) + first * width
        return np.frombuffer(ctypes.string_at(address, (stop - first) * width), kind)

    if column.null_count:
        raise ValueError("a column of the query holds NULL")
    first, stop = column.offset + rows.start, column.offset + rows.stop
    if form == _BOOLEAN:
        bits = np.unpackbits(buffer(1, "u1", first // 8, (stop + 7) // 8), bitorder="little")
        return bits[first % 8 :][: len(rows)].view(np.bool_)
    if form in _TEXTS:
        offsets = buffer(1, "i8", first, stop + 1)
        data = buffer(2, "u1", int(offsets[0]), int(offsets[-1]))
        return Blobs(data, offsets[:-1] - offsets[0], offsets[1:] - offsets[0])
    return buffer(1, _NUMBERS[form], first, stop).copy()  # kernels are compiled for writable ones
