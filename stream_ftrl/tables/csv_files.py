"""CSV and TSV as parts. DuckDB reads them strictly, as text, with every option given.

Its sniffer is asked only for the delimiter. Left to choose the rest, it passes over rows in
silence: those before a ragged one, those that start with #, and those between two apostrophes.

DuckDB also refuses mixed line ends and lines of spaces, and reads all between two bare quotes as a
cell. So a file that has anything but well-quoted rows is first copied into one that is tidy.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby, islice
from pathlib import Path
from statistics import mode
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

import numpy as np

from stream_ftrl.errors import SettingsError
from stream_ftrl.sources.files import READ_ERRORS, open_bytes, open_text
from stream_ftrl.tables.parts import Column, Part, check_repeats
from stream_ftrl.tables.sql import UNTYPED, literal, packing, path_list

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

LONGEST_ROW = 2**21
_BOM = "\ufeff"
_CHUNK = 2**20
_QUOTE, _LF, _CR = b'"\n\r'
_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "pipes"}
_SAMPLE_LINES = 100
_NUMBER = re.compile(r"-?\d+(\.\d+)?")

_Rows = Iterator[tuple[int, list[str]]]


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    line: int


class _File(NamedTuple):
    path: Path
    header: Header
    read: Path
    """The file itself, or its tidy copy."""


class _MisfitError(Exception):
    """One way of reading quotes does not fit the file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line} {cause}")
        self.line = line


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
        same_header = list(group)
        if odd := (set(same_header[0].header.names) ^ set(first.header.names)) - {""}:
            raise SettingsError(
                f"only one of {first.path} and {same_header[0].path} has a column {min(odd)!r}. "
                "Each file needs a header, with the same names."
            )
        parts.append(_part(same_header))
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


def is_tidy(path: Path, header: Header) -> bool:
    """Works on whole chunks, so that an ordinary file costs no object per row."""
    if header.line > 1 or len(header.names) == 1 or not header.names[-1]:
        return False
    delimiter = header.delimiter.encode()
    with open_bytes(path) as file:
        first = file.readline(LONGEST_ROW).removeprefix(_BOM.encode())
        crlf = first.endswith(b"\r\n")
        blank = rb'[ \t"%s]+\r?\n' % re.escape(delimiter)
        odd = re.compile(
            rb"\n(?:%s|%s|%s)" % (blank, re.escape(first.rstrip(b"\r\n")), _BOM.encode())
        )
        if not _are_rows(b"\n" + first, header, crlf):
            return False
        while chunk := _chunk(file):
            chunk = b"\n" + chunk + (b"" if chunk.endswith(b"\n") else b"\r\n" if crlf else b"\n")
            if odd.search(chunk) or not _are_rows(chunk, header, crlf):
                return False
            if not chunk.isascii():
                chunk.decode()
    return True


def _chunk(file: BinaryIO) -> bytes:
    """Whole lines, and a few more if those close a quoted cell."""
    pieces = [file.read(_CHUNK), file.readline()]
    quotes = sum(int(np.count_nonzero(np.frombuffer(each, np.uint8) == _QUOTE)) for each in pieces)
    while quotes % 2 and len(pieces) < 1000 and (line := file.readline()):
        pieces.append(line)
        quotes += line.count(b'"')
    return b"".join(pieces)


def _are_rows(lines: bytes, header: Header, crlf: bool) -> bool:
    """Whether the lines end alike, and close their quotes. A line feed comes before the first."""
    if not lines.endswith(b"\n") or (not crlf and b"\r" in lines):
        return False
    text = np.frombuffer(lines, np.uint8)
    if crlf and not np.array_equal(text[1:-1] == _CR, text[2:] == _LF):
        return False
    if b'"' not in lines:
        return True
    delimiter, quotes = header.delimiter.encode(), np.flatnonzero(text == _QUOTE)
    before, after = text[quotes - 1], text[quotes + 1]
    starts = (before == delimiter[0]) | (before == _LF)
    if not starts.any() and delimiter + b' "' not in lines and b'  "' not in lines:
        return b'\n "' not in lines  # quotes within cells, as of JSON in a TSV, are only text
    ends = (after == delimiter[0]) | (after == _LF) | (after == _CR)
    paired = (starts | (before == _QUOTE))[::2].all() and (ends | (after == _QUOTE))[1::2].all()
    if len(quotes) % 2 or not paired:
        return False
    feeds = np.flatnonzero(text == _LF)
    quoted = np.searchsorted(quotes, feeds) % 2 == 1
    if not quoted.any():
        return True
    # Lines within a cell that have a row's separators may be rows between two bare quotes.
    separators = np.diff(np.searchsorted(np.flatnonzero(text == delimiter[0]), feeds))
    spanned = separators[(quoted[:-1] | quoted[1:]) & (np.diff(feeds) > 2)]
    return bool(2 * np.count_nonzero(spanned == len(header.names) - 1) <= len(spanned))


def tidy(path: Path, header: Header, copy: Path) -> Path:
    """Reads quotes in the first way that gives every row its cells."""
    misfits = []
    for reading in (_quoted, _escaped, _padded, _bare):
        with open_text(path) as file, copy.open("w", encoding="utf-8", newline="") as out:
            title = {line.strip() for line in islice(file, header.line - 1)}
            lines = (line.removeprefix(_BOM) for line in file)
            try:
                rows = _fitted(reading(lines, header), header, title)
                csv.writer(out, delimiter=header.delimiter, quoting=csv.QUOTE_ALL).writerows(rows)
                return copy
            except _MisfitError as misfit:
                misfits.append(misfit)
    raise SettingsError(f"cannot read {path}: {max(misfits, key=lambda misfit: misfit.line)}")


def _fitted(rows: _Rows, header: Header, title: set[str]) -> Iterator[list[str]]:
    """Without blank rows, nor the titles and headers of files that were joined end to end."""
    names, width = header.names, len(header.names)
    named = max(n for n, name in enumerate(names, 1) if name)
    yield names
    for line, row in islice(rows, 1, None):
        if not (row and row[0].strip()) and not "".join(row).strip():
            continue
        if row[0].strip() == names[0] and [cell.strip() for cell in row] == names:
            continue
        if title and header.delimiter.join(row).strip() in title:
            continue
        if len(row) != width:
            if len(row) < named or "".join(row[width:]).strip():
                cause = f"has {len(row)} cells, and the header on line {header.line} has {width}"
                if any(cell.endswith("\\") for cell in row):
                    cause += ". Quote such a cell: a backslash does not escape a separator"
                raise _MisfitError(line, cause)
            row = (row + [""] * width)[:width]
        yield row


def _quoted(lines: Iterable[str], header: Header) -> _Rows:
    """As RFC 4180 has it, unless every cell of several lines looks like rows that it swallowed."""
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    line, swallowed, valid = header.line, 0, False
    try:
        for row in reader:
            end = header.line + reader.line_num
            if end - line > 1 and not valid:
                spanned = [each for each in header.delimiter.join(row).splitlines() if each.strip()]
                whole = sum(each.count(header.delimiter) == len(row) - 1 for each in spanned)
                valid, swallowed = 2 * whole <= max(len(spanned), 2), swallowed or line
            yield line, row
            line = end
    except csv.Error:
        raise _bad_quote(line) from None
    if swallowed and not valid:
        raise _bad_quote(swallowed)


def _bad_quote(line: int) -> _MisfitError:
    remedy = 'Quote the whole cell, and write a quote within it as "".'
    return _MisfitError(line, f"has a quote that does not end its cell. {remedy}")


def _escaped(lines: Iterable[str], header: Header) -> _Rows:
    """As Spark writes: a backslash escapes a quote or a backslash, within quotes only."""
    inside = False

    def requote(found: re.Match[str]) -> str:
        nonlocal inside
        inside ^= found[0] == '"'
        return {'\\"': '""', "\\\\": "\\", '"': '"'}[found[0]] if inside else found[0]

    return _quoted(_replaced(lines, r'\\[\\"]|"', requote), header)


def _padded(lines: Iterable[str], header: Header) -> _Rows:
    """With spaces after a closing quote, as in columns that were lined up."""
    pattern = r'("(?:[^"]|"")*+") *'
    return _quoted(_replaced(lines, pattern, lambda found: found[1]), header)


def _replaced(
    lines: Iterable[str], pattern: str, replacement: Callable[[re.Match[str]], str]
) -> Iterator[str]:
    replace = re.compile(pattern).sub
    return (replace(replacement, line) for line in lines)


def _bare(lines: Iterable[str], header: Header) -> _Rows:
    """Quotes are text. Not so in a file that shows that its writer quotes cells."""
    for number, line in enumerate(lines, header.line):
        row = line.rstrip("\r\n").split(header.delimiter)
        telling = '"' in line and (header.delimiter != "\t" or number == header.line)
        if telling and any(re.fullmatch(r'\s*".*"\s*', cell) for cell in row):
            raise _bad_quote(header.line)  # the other readings know the line
        yield number, row
