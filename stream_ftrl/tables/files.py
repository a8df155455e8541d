"""Tells the files' format, and reads Parquet, JSON Lines and partition folders."""

import math
import os
import re
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import unquote
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stream_ftrl.config.encoding import check_encoding
from stream_ftrl.errors import SettingsError
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.sources.files import NOT_TEXT, LineSource, fixed_part, open_bytes, open_lines
from stream_ftrl.sources.objects import NoJsonError
from stream_ftrl.tables.columns import Column, Kind, from_arrow, from_objects
from stream_ftrl.tables.csv_files import csv_part
from stream_ftrl.tables.nested import Members, scanned
from stream_ftrl.tables.parts import (
    BATCH_BYTES,
    CELL_BYTES,
    Part,
    Rows,
    batch_rows,
    index_of,
    reading,
)
from stream_ftrl.tables.sampling import sample_of, spread, with_fewer_lines

_FORMATS = {".parquet": "Parquet", ".pq": "Parquet", ".csv": "CSV", ".tsv": "CSV", ".tab": "CSV"}
_FORMATS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON Lines")
_PACKED = ".gz", ".zst", ".zstd"
_UNREAD = {
    rb"PAR1\x15": ("Parquet that is packed or cut short", "Unpack it, or copy it again"),
    **NOT_TEXT,
}
_SKIMMED_FILES = 32
_SKIMMED_CELLS = 2**25  # of Parquet
_LOGS = {"_delta_log": "a Delta", "metadata/*.metadata.json*": "an Iceberg", ".hoodie": "a Hudi"}


def file_parts(named: Sequence[Path], paths: Sequence[Path], skims: bool = False) -> list[Part]:
    """Return a part for each of the `paths`, which the `named` files, globs and folders hold.

    If it `skims`, the parts have only some of the files, and stretches of the large ones.
    """
    if len(paths) > 1 or not named[0].is_file():  # one file, named by itself, is what it is
        _refuse_logged_tables(paths)
    forms = {path: form for path in paths if (form := _format(path))}
    examples = {form: path for path, form in forms.items()}
    if len(examples) > 1:
        (one, first), (other, second), *_ = examples.items()
        raise SettingsError(
            f"the files mix {one} and {other}, as {first} and {second} do: give files of one format"
        )
    parts = []
    folders = _partitions(named, list(forms))
    chosen = spread(list(forms), _SKIMMED_FILES) if skims else list(forms)
    for path in chosen:
        with reading(path):
            form = forms[path]
            part = _skimmed(path, form, 1 / len(chosen)) if skims else _part(path, form)
        parts += [part._replace(folders=folders[path])] if part.columns else []
    if not parts:
        raise SettingsError(f"{paths[0]} is empty")
    _check_names(parts, "CSV" in examples)
    return parts


def _part(path: Path, form: str) -> Part:
    return {"Parquet": _parquet_part, "JSON Lines": _json_part, "CSV": csv_part}[form](path)


def _skimmed(path: Path, form: str, share: float) -> Part:
    """Return as much of a file as its `share` of a sample allows."""
    if form == "Parquet":
        file = pq.read_metadata(path)
        fitting = share * _SKIMMED_CELLS / max(file.num_rows * file.num_columns, 1)
        groups = spread(range(file.num_row_groups), math.ceil(fitting * file.num_row_groups))
        part = _parquet_part(path)._replace(read=partial(_read_parquet, path, chosen=groups))
        is_whole = len(groups) == file.num_row_groups
    else:
        folder = TemporaryDirectory(prefix="stream-ftrl-")
        copy = with_fewer_lines(path, path.suffix in _PACKED, share, Path(folder.name))
        part = _part(copy, form)
        weakref.finalize(part.read, folder.cleanup)
        is_whole = copy is path
    return part if is_whole else part._replace(name=sample_of(str(path)))


def _refuse_logged_tables(paths: Sequence[Path]) -> None:
    folders = {path.parent.resolve() for path in paths}
    for folder in sorted({above for each in folders for above in (each, *each.parents)}):
        for log, kind in _LOGS.items():
            if any(folder.glob(log)):
                raise SettingsError(
                    f"{folder} is {kind} table, whose files also hold replaced and deleted rows. "
                    "Export its current rows as plain Parquet, or read it with its own library "
                    "and give the frame to stream_ftrl.fit."
                )


def _check_names(parts: list[Part], must_be_equal: bool) -> None:
    """Refuse files in which one column would be read as two."""
    first = parts[0]
    for part in parts:
        odd = sorted({*part.columns} ^ {*first.columns})
        if must_be_equal and odd:
            raise SettingsError(
                f"only one of {first.name} and {part.name} has a column {odd[0]!r}. "
                "Each file needs a header, with the same names."
            )
        lacking = {name.lower(): name for name in odd if name in first.columns}
        for name in odd:
            if (other := lacking.get(name.lower(), name)) != name and name in part.columns:
                raise SettingsError(
                    f"the columns {other!r} and {name!r} differ only in case, in {first.name} "
                    f"and {part.name}. Rename one."
                )


def _partitions(named: Sequence[Path], paths: list[Path]) -> dict[Path, dict[str, str | None]]:
    """Return each file's `name=value` folders, beneath the one that holds all that was named."""
    root = os.path.commonpath([os.path.normpath(fixed_part(each).absolute()) for each in named])
    relative = {path: f"/{os.path.relpath(path, root)}" for path in paths}
    names = dict.fromkeys(re.findall(r"/([^/=\n]+)=[^/\n]*(?=/)", "\n".join(relative.values())))
    if not names:
        return {path: {} for path in paths}
    from pyarrow import dataset

    hive = dataset.HivePartitioning(pa.schema((unquote(name), pa.string()) for name in names))
    with reading(root):
        keys = {path: dataset.get_partition_keys(hive.parse(relative[path])) for path in paths}
    found: dict[Path, dict[str, str | None]] = {path: {} for path in paths}
    for name in hive.schema.names:
        values = {path: keys[path].get(name) for path in paths}
        # Hours and days are padded so that folders sort. Beside `007`, they may be ids.
        are_whole = all(re.fullmatch(r"0?\d|[1-9]\d*", each or "0") for each in values.values())
        for path, value in values.items():
            found[path][name] = str(int(value)) if value and are_whole else value
    return found


def _format(path: Path) -> str | None:
    """Tell a format by its content, since warehouses write parts with no extension."""
    if not path.is_file():
        raise SettingsError(f"{path} is not a regular file, and a table is read twice")
    check_encoding(str(path.absolute()), f"the path {path.absolute()}")
    with suppress(OSError), path.open("rb") as file:
        start = file.read(4)
        file.seek(-4, os.SEEK_END)
        if start == file.read() == b"PAR1":
            return "Parquet"
    with reading(path), open_bytes(path) as file:
        head = file.read(256)
    for pattern, (form, remedy) in _UNREAD.items():
        if re.match(pattern, head):
            raise SettingsError(f"cannot read {path}: it is {form}. {remedy}.")
    suffix = Path(path.stem if path.suffix in _PACKED else path).suffix.lower()
    is_json = head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
    return _FORMATS.get(suffix, "JSON Lines" if is_json else "CSV") if head else None


def _parquet_part(path: Path) -> Part:
    schema = pq.read_schema(path)
    exact = {field.name for field in schema if not pa.types.is_floating(field.type)}
    return Part(str(path), schema.names, partial(_read_parquet, path), exact, index_of(schema))


def _read_parquet(
    path: Path, names: Collection[str], chosen: list[int] | None = None
) -> Iterator[Rows]:
    """Yield these columns of all row groups, or of the `chosen` ones."""
    with pq.ParquetFile(
        path, buffer_size=2**16, pre_buffer=False, coerce_int96_timestamp_unit="us"
    ) as file:
        read = partial(file.iter_batches, row_groups=chosen, columns=list(names), use_threads=False)
        logical = {column.path: str(column.logical_type) for column in file.schema}
        types = {field.name: field.type for field in file.schema_arrow}
        for name in names:
            is_variant = "<metadata: binary not null, value: binary" in str(types[name])
            if is_variant or logical.get(name) == "Interval":
                raise NoJsonError(f"the column {name!r} is a VARIANT or INTERVAL. Cast it to text.")
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        row_bytes = sum(group.total_byte_size for group in groups) / max(file.metadata.num_rows, 1)
        for first in islice(read(16), 1):
            for batch in read(batch_rows(map(from_arrow, first.columns), row_bytes)):
                found = {name: _parquet_column(batch[name], logical.get(name)) for name in names}
                yield Rows(batch.num_rows, found)


def _parquet_column(values: pa.Array, logical_type: str | None) -> Column:
    """Read JSON and UUIDs in one way, whether or not this PyArrow has types for them."""
    if logical_type == "UUID" and values.type == pa.binary(16):
        return from_objects(each and UUID(bytes=each) for each in values.to_pylist())
    column = from_arrow(values)
    return column._replace(kind=Kind.JSON) if logical_type == "JSON" else column


def _json_part(path: Path) -> Part:
    def read(names: Collection[str]) -> Iterator[Rows]:
        batches = _json_lines(path, most_rows=BATCH_BYTES // CELL_BYTES // max(len(names), 1) + 1)
        return (Rows(len(each.parse_errors), each.named(names)) for each in batches)

    names = sorted({name for each in _json_lines(path) for name in each.names})
    return Part(str(path), names, read, exact=set(names))


def _json_lines(path: Path, most_rows: int = BATCH_BYTES) -> Iterator[Members]:
    with ExitStack() as stack:
        _, content = open_lines(path, stack)  # it names an array, or indented JSON
        if content.peek(1).startswith((b"#", b"//", b"```")):
            raise SettingsError(f"{path}, line 1: JSON has no comments or fences. Remove them.")
        lines = LineSource(str(path), content, block=BATCH_BYTES)
        while not lines.exhausted.all():
            records = lines.read()
            for start in range(0, records.size, most_rows):
                members = scanned(records.values.take(slice(start, start + most_rows)))
                for row in np.flatnonzero(members.parse_errors):
                    cause = ParseError(members.parse_errors[row]).cause
                    line = records.offsets[start + row]
                    raise SettingsError(f"Malformed JSON in {path}, line {line}: {cause}")
                yield members
