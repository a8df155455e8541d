"""The query that reads files of each format, with no type left to DuckDB's sniffer."""

import csv
import glob
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from stream_ftrl.config.encoding import check_encoding
from stream_ftrl.errors import SettingsError
from stream_ftrl.files.opening import READ_ERRORS, open_text
from stream_ftrl.tables.cells import UNTYPED
from stream_ftrl.tables.sql import identifier, literal, literals

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_PACKED = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}
_FORMATS = {".parquet": "Parquet", ".pq": "Parquet", ".tsv": "TSV", ".tab": "TSV"}
_FORMATS |= dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON Lines")
_UNREAD = (".bz2", ".xz", ".zip", ".lz4", ".xlsx", ".xls", ".avro", ".orc", ".feather", ".arrow")
_FILE = "stream_ftrl_file"


class Scan(NamedTuple):
    """The query gives `file`, then `c0`, `c1` and so on, since SQL's names ignore case."""

    query: str
    types: dict[str, str]
    """By the columns' own names, in order."""
    hint: str = ""
    """How the names were found, for one who misses a column."""
    united: bool = False
    """Whether the query is a UNION of several."""


def scan_files(database: "DuckDBPyConnection", paths: Sequence[Path]) -> Scan:
    form, *others = dict.fromkeys(map(_format, paths))
    if others:
        raise SettingsError(f"the files mix {form} and {others[0]}: give files of one format")
    if form == "Parquet":
        _check_case(_parquet_names(database, paths))
        options = f"union_by_name = true, hive_types_autocast = false, filename = '{_FILE}'"
        return _scan_typed(database, f"read_parquet({_listed(paths)}, {options})", _FILE)
    if form == "JSON Lines":
        return _scan_json(database, paths)
    return _scan_text(paths, "\t" if form == "TSV" else ",")


def _check_case(names: Iterable[str]) -> None:
    """DuckDB would rename one of two such columns, or read them as one."""
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(name.lower(), name)) != name:
            raise SettingsError(
                f"the columns {other!r} and {name!r} differ only in case, which is not told apart "
                "in Parquet and data frames. Rename one."
            )


def _check_repeats(names: list[str], table: object) -> None:
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise SettingsError(f"{table} has two columns named {repeated[0]!r}")


def _parquet_names(database: "DuckDBPyConnection", paths: Sequence[Path]) -> Iterator[str]:
    """As the files spell them, with dots for nested ones. A schema lists its tree depth first."""
    prefixes: list[str] = []  # one for each child that is still to come
    query = f"SELECT name, coalesce(num_children, 0) FROM parquet_schema({_listed(paths)})"
    for name, children in database.sql(query).fetchall():
        if prefixes:
            yield (path := prefixes.pop() + name)
            prefixes += [f"{path}."] * children
        else:  # the root of the next file
            prefixes = [""] * children


def _scan_typed(database: "DuckDBPyConnection", source: str, file: str = "NULL") -> Scan:
    found = database.sql(f"FROM {source}")
    types = {n: str(t) for n, t in zip(found.columns, found.types, strict=True) if n != _FILE}
    cells = ", ".join(f"{identifier(name)} AS c{n}" for n, name in enumerate(types))
    return Scan(f"SELECT {file} AS file, {cells} FROM {source}", types)


def _format(path: Path) -> str:
    if not path.is_file():
        raise SettingsError(f"{path} is not a regular file, and a table is read twice")
    check_encoding(str(path.absolute()), f"the path {path.absolute()}")
    suffix = Path(path.stem if path.suffix in _PACKED else path).suffix.lower()
    if suffix in _UNREAD:
        raise SettingsError(
            f"cannot read {path}: give Parquet, CSV, TSV or JSON Lines, plain or as .gz or .zst"
        )
    return _FORMATS.get(suffix, "CSV")


def _listed(paths: Sequence[Path]) -> str:
    return f"[{literals(glob.escape(str(path.absolute())) for path in paths)}]"


def _packing(path: Path) -> str:
    return f"compression = '{_PACKED.get(path.suffix, 'uncompressed')}', hive_partitioning = false"


def _scan_json(database: "DuckDBPyConnection", paths: Sequence[Path]) -> Scan:
    sources = [f"{_listed(list(alike))}, {how}" for how, alike in groupby(paths, _packing)]
    lines = " UNION ALL ".join(
        f"SELECT filename AS file, json FROM read_ndjson_objects({source}, filename = true)"
        for source in sources
    )
    keys = f"SELECT DISTINCT unnest(json_keys(json)) FROM ({lines}) ORDER BY 1"
    names = [name for (name,) in database.sql(keys).fetchall()]
    if not names:
        raise SettingsError(f"{paths[0]} has no rows: JSON Lines has one object on each line")
    pointers = literals("/" + name.replace("~", "~0").replace("/", "~1") for name in names)
    cells = ", ".join(f"cells[{n + 1}] AS c{n}" for n in range(len(names)))
    rows = f"SELECT file, json_extract(json, [{pointers}]) AS cells FROM ({lines})"
    return Scan(
        f"SELECT file, {cells} FROM ({rows})", dict.fromkeys(names, "JSON"), united=len(sources) > 1
    )


def _scan_text(paths: Sequence[Path], delimiter: str) -> Scan:
    headers = {path: _header(path, delimiter) for path in paths}
    names, queries = list(filter(None, headers[paths[0]][1])), []
    for ((skip, header), packing), group in groupby(paths, lambda p: (headers[p], _packing(p))):
        alike = list(group)
        if odd := set(filter(None, header)) ^ set(names):
            raise SettingsError(f"only one of {paths[0]} and {alike[0]} has a column {min(odd)!r}")
        columns = ", ".join(f"t{n}: 'VARCHAR'" for n in range(len(header)))
        texts = [f"trim(t{header.index(name)})" for name in names]
        cells = ", ".join(f"{text} AS c{n}" for n, text in enumerate(texts))
        queries.append(
            f"""SELECT filename AS file, {cells} FROM read_csv({_listed(alike)}, {packing},
                auto_detect = false, header = true, skip = {skip}, columns = {{{columns}}},
                delim = {literal(delimiter)}, quote = '"', escape = '"', filename = true,
                buffer_size = 4194304)
            WHERE {" OR ".join(f"{text} <> ''" for text in texts)}"""
        )
    hint = f"Split at {'commas' if delimiter == ',' else 'tabs'}, its first line"
    return Scan(" UNION ALL ".join(queries), dict.fromkeys(names, UNTYPED), hint, len(queries) > 1)


def _header(path: Path, delimiter: str) -> tuple[int, list[str]]:
    """How many blank lines come first, and the names. DuckDB would rename a repeated one."""
    try:
        with open_text(path) as file:
            lines = enumerate(csv.reader(file, delimiter=delimiter, skipinitialspace=True))
            skip, cells = next(((n, c) for n, c in lines if any(map(str.strip, c))), (0, []))
    except UnicodeDecodeError:
        raise SettingsError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except (*READ_ERRORS, csv.Error) as error:
        raise SettingsError(f"cannot read {path}: {error}") from None
    if not (names := [name.strip() for name in cells]):
        raise SettingsError(f"{path} is empty")
    _check_repeats(names, path)
    return skip, names
