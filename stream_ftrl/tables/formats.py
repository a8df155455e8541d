"""Tells the files' format, and joins their parts and partition folders into one query.

Folders say two things about their files: partition columns, and logs that overrule a listing.
"""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import groupby
from os import SEEK_END
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from stream_ftrl.config.encoding import check_encoding
from stream_ftrl.errors import SettingsError
from stream_ftrl.sources.files import READ_ERRORS, fixed_part, open_bytes, open_lines
from stream_ftrl.tables.csv_files import text_parts
from stream_ftrl.tables.parts import Column, Part, Scan, parquet_parts
from stream_ftrl.tables.sql import PACKED, UNTYPED, blob_text, literal, packing, path_list, pointer

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_FORMATS = {".parquet": "Parquet", ".pq": "Parquet", ".csv": "CSV", ".tsv": "CSV", ".tab": "CSV"}
_FORMATS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON Lines")
_READ = "Give Parquet, CSV, TSV or JSON Lines, plain or as .gz or .zst"
_UTF_8 = "Save it as UTF-8"
_UNREAD = {
    (b"\xff\xfe\0\0", b"\0\0\xfe\xff"): f"UTF-32. {_UTF_8}",
    (b"\xff\xfe", b"\xfe\xff"): f"UTF-16. {_UTF_8}",
    (b"\x1f\x8b",): "gzip. End its name in .gz",
    (b"\x28\xb5\x2f\xfd",): "zstd. End its name in .zst",
    (b"PK\3\4", b"\xd0\xcf\x11\xe0"): f"a zip file or a spreadsheet. {_READ}",
    (b"BZh9", b"\xfd7zXZ", b"\4\x22\x4d\x18"): f"bzip2, xz or LZ4. {_READ}",
    (b"Obj\1", b"ORC\n", b"ORC\x11", b"ARROW1"): f"Avro, ORC or Arrow. {_READ}",
}
_NO_TYPE = '"NULL"'

_LOGS = {"_delta_log": "a Delta", "metadata/*.metadata.json*": "an Iceberg", ".hoodie": "a Hudi"}
_NULL = "__HIVE_DEFAULT_PARTITION__"
# These are padded so that folders sort. Elsewhere `007` may be an id, and stays as it is.
_TIME_PART = re.compile(r"(.*_)?(month|day|hour|minute|week|mm|dd|hh|hr)", re.IGNORECASE)


def scan_files(
    database: "DuckDBPyConnection", named: Sequence[Path], paths: Sequence[Path]
) -> Scan:
    """`paths` are the files of the `named` files, globs and folders."""
    refuse_logged_tables(named, paths)
    forms = {path: form for path in paths if (form := _format(path))}
    examples = {form: path for path, form in forms.items()}
    if len(examples) > 1:
        (one, first), (other, second), *_ = examples.items()
        raise SettingsError(
            f"the files mix {one} and {other}, as {first} and {second} do: give files of one format"
        )
    folders = partitions(named, filled := list(forms))
    keys = dict.fromkeys(key for each in folders.values() for key in each)
    parts: list[Part] = []
    hint = ""
    if "Parquet" in examples:
        parts = parquet_parts(database, filled, keys)
    elif "JSON Lines" in examples:
        parts = _json_parts(database, filled)
    elif examples:
        parts, hint = text_parts(database, filled)
    if not parts:
        raise SettingsError(f"{paths[0]} is empty")
    by_lower_case = {name.lower(): name for part in parts for name in part.columns}
    for part in parts:
        for key in keys:
            _add_partition(
                part, by_lower_case.get(key.lower(), key), [folders[p].get(key) for p in part.paths]
            )
    return _unite(parts, hint)


def refuse_logged_tables(named: Sequence[Path], paths: Sequence[Path]) -> None:
    """Their folders keep replaced and deleted rows. One file, named by itself, is what it is."""
    if len(paths) == 1 and named[0].is_file():
        return
    folders = {path.parent.resolve() for path in paths}
    for folder in sorted({above for each in folders for above in (each, *each.parents)}):
        for log, kind in _LOGS.items():
            if any(folder.glob(log)):
                raise SettingsError(
                    f"{folder} is {kind} table, whose files also hold replaced and deleted rows. "
                    "Export its current rows as plain Parquet, or read it with its own library "
                    "and give the frame to stream_ftrl.fit."
                )


def partitions(named: Sequence[Path], paths: Sequence[Path]) -> dict[Path, dict[str, str | None]]:
    """Each file's `name=value` folders, beneath the one folder that holds all that was named."""
    root = os.path.commonpath([os.path.normpath(fixed_part(each).absolute()) for each in named])
    return {
        path: dict(
            _partition(folder)
            for folder in Path(os.path.relpath(path, root)).parent.parts
            if "=" in folder[1:]
        )
        for path in paths
    }


def _partition(folder: str) -> tuple[str, str | None]:
    name, value = (unquote(text, errors="surrogateescape") for text in folder.split("=", 1))
    check_encoding(name + value, f"the folder {folder}")
    if _TIME_PART.fullmatch(name) and re.fullmatch(r"0\d", value):
        return name, value[1]
    return name, None if value == _NULL else value


def _format(path: Path) -> str | None:
    """By its first bytes, since warehouses write parts without an extension. None if empty."""
    if not path.is_file():
        raise SettingsError(f"{path} is not a regular file, and a table is read twice")
    check_encoding(str(path.absolute()), f"the path {path.absolute()}")
    try:
        with open_bytes(path) as file:
            head = file.read(256)
    except READ_ERRORS as error:
        if _is_parquet(path):  # such as part.parquet.gz, packed only within
            return "Parquet"
        raise SettingsError(f"cannot read {path}: {error}") from None
    if not head:
        return None
    if head.startswith(b"PAR1\x15") or _is_parquet(path):
        if path.suffix in PACKED:
            raise SettingsError(f"cannot read {path}: it is packed Parquet. Unpack it.")
        return "Parquet"
    for starts, cause in _UNREAD.items():
        if head.startswith(starts):
            raise SettingsError(f"cannot read {path}: it is {cause}.")
    if b"\0" in head[:8]:
        raise SettingsError(f"cannot read {path}: it is UTF-16, or not text. {_UTF_8}.")
    suffix = Path(path.stem if path.suffix in PACKED else path).suffix.lower()
    is_json = head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{")
    return _FORMATS.get(suffix, "JSON Lines" if is_json else "CSV")


def _is_parquet(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        start = file.read(4)
        file.seek(-4, SEEK_END)
        return start == file.read() == b"PAR1"
    return False


def _json_parts(database: "DuckDBPyConnection", paths: Sequence[Path]) -> list[Part]:
    for path in paths:
        with ExitStack() as stack:
            _, content = open_lines(path, stack)  # names an array or indented JSON
            if content.peek(1).startswith((b"#", b"//", b"```")):
                raise SettingsError(f"{path}, line 1: JSON has no comments or fences. Remove them.")
    groups = [list(same_packing) for _, same_packing in groupby(paths, packing)]
    sources = [f"read_ndjson_objects({path_list(group)}, {packing(group[0])})" for group in groups]
    lines = " UNION ALL ".join(f"SELECT json FROM {source}" for source in sources)
    keys = f"SELECT DISTINCT unnest(json_keys(json)) FROM ({lines}) ORDER BY 1"
    names = [name for (name,) in database.sql(keys).fetchall()]
    if not names:
        raise SettingsError(f"{paths[0]} has no rows: JSON Lines has one object on each line")
    pointers = ", ".join(map(pointer, names))
    cells = f"SELECT file_index, json_extract(json, [{pointers}]) AS cells"
    columns = {name: Column(f"cells[{n}]", "JSON") for n, name in enumerate(names, 1)}
    return [
        Part(group, f"({cells} FROM {source})", dict(columns))
        for group, source in zip(groups, sources, strict=True)
    ]


def _by_file(values: Sequence[str | None]) -> str:
    texts = ["NULL" if value is None else literal(value) for value in values]
    if len(set(texts)) == 1:
        return f"{texts[0]}::VARCHAR"
    return f"[{', '.join(texts)}][file_index::BIGINT + 1]"


def _add_partition(part: Part, name: str, values: list[str | None]) -> None:
    folder = Column(_by_file(values), UNTYPED)
    own = part.columns.setdefault(name, folder)
    if own.type == "JSON":  # each line has keys of its own
        part.columns[name] = Column(f"coalesce({own.sql}, {_json(name, folder)})", "JSON")


def _unite(parts: list[Part], hint: str) -> Scan:
    found: dict[str, set[str]] = {}
    for part in parts:
        for name, column in part.columns.items():
            found.setdefault(name, set()).add(column.type)
    types = {name: _common_type(kinds - {_NO_TYPE} or kinds) for name, kinds in found.items()}
    queries = []
    for part in parts:
        cells = (
            f"{_converted(name, part.columns.get(name), kind)} AS c{n}"
            for n, (name, kind) in enumerate(types.items())
        )
        file = _by_file([str(path.absolute()) for path in part.paths])
        queries.append(f"SELECT {file} AS file, {', '.join(cells)} FROM {part.source}")
    return Scan(" UNION ALL ".join(queries), types, hint, len(queries) > 1)


def _common_type(kinds: set[str]) -> str:
    """DuckDB would make doubles of integers and doubles. In JSON each value stays what it is."""
    if len(kinds) == 1:
        return min(kinds)
    if all(re.fullmatch(r"DATE|TIMESTAMP[\w ]*", kind) for kind in kinds):
        return "TIMESTAMP"
    return "JSON"


def _converted(name: str, column: Column | None, kind: str) -> str:
    if column is None or (column.type == _NO_TYPE != kind):
        return "NULL"
    if column.type == kind:
        return column.sql
    return _json(name, column) if kind == "JSON" else f"{column.sql}::{kind}"


def _json(name: str, column: Column) -> str:
    cell = column.sql
    if column.type == UNTYPED:
        plain = rf"regexp_full_match({cell}, 'true|false|-?(0|[1-9]\d*)')"
        return f"CASE WHEN {plain} THEN {cell}::JSON ELSE to_json({cell}) END"
    if column.type in ("FLOAT", "DOUBLE"):  # as text, a 32-bit 0.1 gains no digits
        exact = 2 ** (24 if column.type == "FLOAT" else 53)
        cause = (
            f"the column {name!r} is {column.type} in only some files, and has numbers too large "
            "for that type to tell apart. Export it with one type."
        )
        return f"""CASE WHEN NOT isfinite({cell}) THEN NULL
            WHEN abs({cell}) > {exact} THEN error({literal(cause)})
            ELSE {cell}::VARCHAR::JSON END"""
    if column.type.startswith("DECIMAL"):
        return f"{cell}::VARCHAR::JSON"
    return f"to_json({blob_text(cell)})" if column.type == "BLOB" else f"to_json({cell})"
