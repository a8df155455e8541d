"""CSV and TSV as parts. DuckDB reads them strictly, as text, with every option given.

Its sniffer is asked only for the delimiter. Left to choose the rest, it passes over rows in
silence: those before a ragged one, those that start with #, and those between two apostrophes.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby, islice
from pathlib import Path
from statistics import mode
from typing import TYPE_CHECKING, NamedTuple

from stream_ftrl.errors import SettingsError
from stream_ftrl.files.opening import READ_ERRORS, open_text
from stream_ftrl.tables.cells import UNTYPED
from stream_ftrl.tables.scan import Column, Part, check_repeats
from stream_ftrl.tables.sql import literal, packing, path_list
from stream_ftrl.tables.tidying import LONGEST_ROW, Header, is_tidy, tidy

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "pipes"}
_SAMPLE_LINES = 100
_NUMBER = re.compile(r"-?\d+(\.\d+)?")


class _File(NamedTuple):
    path: Path
    header: Header
    read: Path
    """The file itself, or its tidy copy."""


def text_parts(database: "DuckDBPyConnection", paths: Sequence[Path]) -> tuple[list[Part], str]:
    """With a hint of how the names were found."""
    [(scratch,)] = database.sql("SELECT current_setting('temp_directory')").fetchall()
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    files = []
    for number, path in enumerate(paths):
        copy = Path(scratch, f"{number}.csv")
        with _reading(path):
            if header := _header(database, path, copy):
                read = path if is_tidy(path, header) else tidy(path, header, copy)
                files.append(_File(path, header, read))
    if not files:
        return [], ""
    first, parts = files[0], []
    for _, group in groupby(files, lambda f: (f.header.delimiter, f.header.names, packing(f.read))):
        alike = list(group)
        if odd := (set(alike[0].header.names) ^ set(first.header.names)) - {""}:
            raise SettingsError(
                f"only one of {first.path} and {alike[0].path} has a column {min(odd)!r}. "
                "Each file needs a header, with the same names."
            )
        parts.append(_part(alike))
    line = f"line {first.header.line}" if first.header.line > 1 else "first line"
    hint = f"Split at {_DELIMITERS.get(first.header.delimiter, 'its separator')}, its {line}"
    if any(map(_NUMBER.fullmatch, first.header.names)):
        hint = f"It seems to have no header: add a line that names the columns. {hint}"
    return parts, hint


def _part(files: list[_File]) -> Part:
    header = files[0].header
    columns = ", ".join(f"t{n}: 'VARCHAR'" for n in range(len(header.names)))
    source = f"""read_csv({path_list(file.read for file in files)}, {packing(files[0].read)},
        auto_detect = false, header = true, columns = {{{columns}}}, quote = '"', escape = '"',
        delim = {literal(header.delimiter)}, buffer_size = {2 * LONGEST_ROW})"""
    cells = {name: Column(f"trim(t{n})", UNTYPED) for n, name in enumerate(header.names) if name}
    return Part([file.path for file in files], source, cells)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        found = f"it has the byte {error.object[error.start]:#x}, as Windows-1252 or Latin-1 might"
        raise SettingsError(f"{path} is not UTF-8 text: {found}. Save it as UTF-8.") from None
    except (*READ_ERRORS, csv.Error) as error:
        raise SettingsError(f"cannot read {path}: {error}") from None


def _header(database: "DuckDBPyConnection", path: Path, scratch: Path) -> Header | None:
    """The first line that names most columns. Those above it are a title."""
    with open_text(path) as file:
        filled = ((n, line) for n, line in enumerate(file, 1) if line.strip(' \t\r\n,;|"'))
        lines = {n: line.rstrip("\r\n") + "\n" for n, line in islice(filled, _SAMPLE_LINES)}
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\W*', lines[min(lines)])):
        delimiter = stated[1]
        del lines[min(lines)]
    else:
        delimiter = _delimiter(database, path, list(lines.values()), scratch)
    rows = _rows(list(lines.values()), delimiter)
    if not rows:
        return None
    widths = [len(row) for row in rows.values() if len(row) > 1]
    width = mode(widths or [1])
    used = max(_reach(row) for row in rows.values() if len(row) == width)
    # pandas leaves its index without a name.
    full = (n for n, r in rows.items() if len(r) >= used and 2 * r[1:used].count("") < max(used, 1))
    start = next((n for n in full if _reach(rows[n]) > used // 2), 0)
    names = rows[start]
    if not (len(set(names)) < len(names) and any(map(_NUMBER.fullmatch, names))):
        check_repeats(names, path)
    elif any(names.count(name) > 1 for name in names if name):
        raise SettingsError(
            f"{path} seems to have no header: line {list(lines)[start]} holds values. "
            "Add a line that names the columns."
        )
    return Header(delimiter, names, list(lines)[start])


def _reach(row: list[str]) -> int:
    return max((n for n, cell in enumerate(row, 1) if cell), default=0)


def _rows(lines: list[str], delimiter: str) -> dict[int, list[str]]:
    """By the line on which each starts."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, start = {}, 0
    for row in reader:
        rows[start], start = [cell.strip() for cell in row], reader.line_num
    return rows


def _delimiter(database: "DuckDBPyConnection", path: Path, lines: list[str], sample: Path) -> str:
    import duckdb

    usual = "\t" if {".tsv", ".tab"} & set(map(str.lower, path.suffixes)) else ","
    quoted = r'(?<![^\n\t ,;|])"(?:[^"]|"")*+"'
    bare = re.sub(quoted, "x", "".join(lines)).split("\n")
    # What separates only a title's words, or a list's items, is not in the header and every row.
    runs = {each: _longest_run(bare, each) for each in (usual, *_DELIMITERS)}
    run = max(runs.values(), key=len)
    likely = [each for each in runs if len(runs[each]) == len(run)]
    if len(likely) == 1 or not run:
        return likely[0]
    sample.write_text("\n".join(run), encoding="utf-8")
    query = f"""SELECT Delimiter FROM sniff_csv({literal(str(sample))},
        quote = '', comment = '', all_varchar = true, skip = 0)"""
    with suppress(duckdb.InvalidInputException):  # the strict reading will name the line
        [(sniffed,)] = database.sql(query).fetchall()
        return str(sniffed) if sniffed in likely else likely[0]
    return likely[0]


def _longest_run(lines: list[str], delimiter: str) -> list[str]:
    runs = (list(run) for has, run in groupby(lines, lambda line: delimiter in line) if has)
    return max(runs, key=len, default=[])
