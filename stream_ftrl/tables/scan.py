"""What every reader of files and frames gives, and the checks of column names that they share."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from stream_ftrl.errors import SettingsError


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
