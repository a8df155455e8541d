"""What every reader of files and frames gives, its checks of column names, and Parquet's reader."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stream_ftrl.errors import SettingsError
from stream_ftrl.tables.sql import identifier, literal, path_list

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_Schema = tuple[tuple[Any, ...], ...]
_WIDEST_DECIMAL = 38  # DuckDB reads wider ones as doubles


class Scan(NamedTuple):
    """The query gives `file`, then `c0`, `c1` and so on, since SQL's names ignore case."""

    query: str
    types: dict[str, str]
    """By the columns' own names, in order."""
    hint: str = ""
    """How the names were found, for one who misses a column."""
    united: bool = False
    """Whether the query is a UNION of several."""


class Column(NamedTuple):
    sql: str
    type: str


class Part(NamedTuple):
    """Files that one call of DuckDB reads."""

    paths: Sequence[Path]
    source: str
    """Follows FROM, and has `file_index`, which counts in `paths`."""
    columns: dict[str, Column]


def check_case(names: Iterable[str]) -> None:
    """DuckDB would rename one of two such columns, or read them as one."""
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(name.lower(), name)) != name:
            raise SettingsError(
                f"the columns {other!r} and {name!r} differ only in case, which is not told apart "
                "in Parquet. Rename one."
            )


def check_repeats(names: Iterable[str], table: object) -> None:
    if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
        raise SettingsError(f"{table} has two columns named {repeated[0]!r}")


def parquet_parts(
    database: "DuckDBPyConnection", paths: Sequence[Path], partitioned: Collection[str]
) -> list[Part]:
    """Return Parquet files as parts, so that no column is read in a type that merges its values."""
    schemas = _schemas(database, paths)
    paths = list(schemas)
    samples = {schemas[path]: path for path in reversed(paths)}
    check_case(".".join(names) for schema in reversed(samples) for names, _ in _fields(schema))
    columns = {schema: _columns(database, samples[schema], schema) for schema in reversed(samples)}
    every = {name: column for each in columns.values() for name, column in each.items()}
    same_types = all(
        each[name].type == column.type if name in each else name not in partitioned
        for each in columns.values()
        for name, column in every.items()
    )
    if paths and same_types:
        return [Part(paths, _source(paths), every)]
    groups = ((schema, list(group)) for schema, group in groupby(paths, schemas.__getitem__))
    return [Part(group, _source(group), columns[schema]) for schema, group in groups]


def _schemas(database: "DuckDBPyConnection", paths: Sequence[Path]) -> dict[Path, _Schema]:
    """Without the files that have no column, as an empty data frame leaves."""
    import duckdb

    query = f"""SELECT file_name, name, coalesce(num_children, 0), coalesce(precision, 0),
        duckdb_type, repetition_type FROM parquet_schema({path_list(paths)})"""
    try:
        files = groupby(database.execute(query).fetchall(), lambda row: row[0])
    except duckdb.Error as error:
        if "at least one non-root column" not in str(error):
            raise
        if len(paths) == 1:
            return {}
        half = len(paths) // 2
        return _schemas(database, paths[:half]) | _schemas(database, paths[half:])
    found = {file: tuple(row[1:] for row in rows) for file, rows in files}
    return {path: found[str(path.absolute())] for path in paths}


def _source(paths: Sequence[Path]) -> str:
    return f"read_parquet({path_list(paths)}, union_by_name = true, hive_partitioning = false)"


def _fields(schema: _Schema) -> Iterator[tuple[tuple[str, ...], int]]:
    """Each field's path and precision. A schema lists its tree depth first."""
    parents: list[tuple[str, ...]] = [()] * schema[0][1]  # one for each child still to come
    for name, children, precision, *_ in schema[1:]:
        yield (names := (*parents.pop(), name)), precision
        parents += [names] * children


def _columns(database: "DuckDBPyConnection", path: Path, schema: _Schema) -> dict[str, Column]:
    found = database.sql(f"FROM {_source([path])}")
    columns = {
        name: Column(identifier(name), str(kind))
        for name, kind in zip(found.columns, found.types, strict=True)
    }
    for (name, *_), precision in _fields(schema):
        if precision > _WIDEST_DECIMAL:
            columns[name] = _wide_decimal(name, columns[name].type)
    return columns


def _wide_decimal(name: str, kind: str) -> Column:
    """Fifteen digits survive. The error is in SQL, so that only a column that is used fails."""
    cell = identifier(name)
    cause = f"the column {name!r} has decimals of more than {_WIDEST_DECIMAL} digits, which are "
    refusal = f"error({literal(cause + 'rounded, so ids would merge. Export it as text.')})"
    if kind != "DOUBLE":
        return Column(f"CASE WHEN {cell} IS NOT NULL THEN {refusal} ELSE {cell} END", kind)
    exact = f"printf('%.14e', {cell})::DOUBLE"
    return Column(f"CASE WHEN abs({cell}) >= 1e15 THEN {refusal} ELSE {exact} END", kind)
