"""Files or a data frame as one table, which is read in batches of Arrow columns."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from stream_ftrl.errors import SettingsError
from stream_ftrl.sources.files import expand
from stream_ftrl.sources.objects import NoJsonError, is_frame
from stream_ftrl.tables import printed
from stream_ftrl.tables.columns import (
    ABSENT,
    MISSING,
    TEXT,
    Batch,
    Column,
    Kind,
    json_of,
    text_of,
    without_words,
)
from stream_ftrl.tables.files import file_parts
from stream_ftrl.tables.nested import Match, follow
from stream_ftrl.tables.parts import Part, Rows, frame_part, reading
from stream_ftrl.tables.sampling import with_fewer_rows

_NO_OBJECT = *ABSENT, *MISSING, "None"


def table_files(data: Any) -> list[Path]:
    """Return the files of a path, a glob or a folder, or of a list of them. A frame has none."""
    return [] if is_frame(data) else expand(_named(data))


def _named(data: Any) -> list[Path]:
    given = data if isinstance(data, list | tuple) else [data]
    if not given or not all(isinstance(each, str | os.PathLike) for each in given):
        raise SettingsError(
            "a table is a path, a list of paths, or a table of pandas, Polars or Arrow, "
            f"and not this {type(data).__name__}"
        )
    return list(map(Path, given))


class Table:
    """Each part keeps its own types, so a column's type may differ from one batch to the next."""

    def __init__(self, data: Any, added: Mapping[str, Any] = {}, skims: bool = False) -> None:
        """`added` has more columns for a frame. If it `skims`, it skips most of large files."""
        paths = table_files(data)
        self.name = str(paths[0]) if len(paths) == 1 else "the table"
        self._parts = file_parts(_named(data), paths, skims) if paths else [frame_part(data, added)]
        own = dict.fromkeys(name for part in self._parts for name in part.columns)
        lowered = {name.lower(): name for name in own}
        folders = (name for part in self._parts for name in part.folders)
        self._folders = {lowered.get(name.lower(), name): name for name in folders}
        self.columns = list(own | self._folders)
        self.unlisted = {name for part in self._parts for name in part.unlisted}
        self.nested: dict[str, Match] = {}
        """Values within a column, which are read as columns are: by their path, where they lie."""
        self._packed: dict[str, bool] = {}

    def thin_out(self, most_rows: int) -> None:
        """Keep only runs of rows from all over the table, and hold them in memory."""
        self._parts = with_fewer_rows(self._parts, most_rows)

    def describe_columns(self) -> str:
        return f"{self._parts[0].hint} has {', '.join(map(repr, self.columns[:30]))[:600]}."

    def is_exact(self, name: str) -> bool:
        """Return whether a column is known to have neither floats nor text without a type."""
        return all(name in part.exact for part in self._parts)

    def batches(self, names: Iterable[str]) -> Iterator[Batch]:
        """Yield these columns, of which there must be at least one."""
        return (batch for _, batch in self._batches(list(names)))

    def first(self, name: str) -> Column:
        """Return a column's first values that are not absent, if it has any."""
        for batch in self.batches([name]):
            if len(values := batch[name].values.drop_null()):
                return batch[name]._replace(values=values[:2048])
        return Column(pa.nulls(0))

    def unpack(self, name: str) -> None:
        """Have a column that a path goes into read as JSON, if it holds its objects as text."""
        if name in self._packed or name in self.nested:
            return
        self._packed[name] = False
        column = self.first(name)
        if column.is_text or (column.kind == Kind.JSON and column.values[0].as_py()[0] == '"'):
            texts = without_words(text_of(column), _NO_OBJECT).drop_null()
            self._packed[name] = bool(pc.match_substring_regex(texts[:1], r"^\s*[{[]").true_count)

    def refusal(self, row: Any, cause: str, name: str) -> SettingsError:
        """Return an error with the file, the row in it, and the cell's value in place of `{}`."""
        before: dict[str, int] = {}
        for file, batch in self._batches([name]):
            values, kind = batch[name]
            if row < len(values):
                break
            row -= len(values)
            before[file] = before.get(file, 0) + len(values)
        [text] = text_of(Column(values[row : row + 1], kind)).to_pylist()
        cause = cause.replace("{}", repr((text or "")[:80]), 1)
        return SettingsError(f"{file}, row {before.get(file, 0) + row + 1}: {cause}")

    def _batches(self, names: list[str]) -> Iterator[tuple[str, Batch]]:
        paths = {name: self.nested.get(name) or Match(name, "") for name in names}
        outer = dict.fromkeys(path.name for path in paths.values())
        for name in outer.keys() - self.columns:
            raise SettingsError(f"{self.name} has no column {name!r}. {self.describe_columns()}")
        for part in self._parts:
            own = [name for name in part.columns if name in outer]
            with reading(part.name):
                for name in {name for name in own if own.count(name) > 1}:
                    raise NoJsonError(f"in the column {name!r}, two columns have that name")
                for rows in part.read(own):
                    found = {name: self._column(name, part, rows) for name in outer}
                    if rows.size:
                        yield (
                            part.name,
                            {n: follow(found[p.name], p.rest) for n, p in paths.items()},
                        )

    def _column(self, name: str, part: Part, rows: Rows) -> Column:
        column = rows.columns.get(name)
        if (value := part.folders.get(self._folders.get(name, ""))) and value not in ABSENT:
            folder = Column(pa.repeat(pa.scalar(value, TEXT), rows.size), Kind.CELLS)
            if column and column.kind == Kind.JSON:  # each line has keys of its own
                column = Column(pc.coalesce(column.values, json_of(folder)), Kind.JSON)
            column = column or folder
        column = column or Column(pa.nulls(rows.size))
        if not self._packed.get(name):
            return column
        texts = without_words(text_of(column), _NO_OBJECT)
        objects = printed.objects(texts)
        if objects.null_count > texts.null_count:
            raise NoJsonError(f"the column {name!r} has text that is not JSON")
        return Column(objects, Kind.JSON)
