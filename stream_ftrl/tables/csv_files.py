"""Reads CSV and TSV as text, with PyArrow.

PyArrow takes any quote in silence, and knows no titles or repeated headers. So a file that has
anything but well-quoted rows is first copied into one that is tidy.
"""

import csv
import re
import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from itertools import groupby, islice
from pathlib import Path
from statistics import mode
from tempfile import NamedTemporaryFile
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from stream_ftrl.errors import SettingsError
from stream_ftrl.sources.files import open_bytes, open_text
from stream_ftrl.tables.columns import (
    ABSENT,
    TEXT,
    Column,
    Kind,
    from_arrow,
    matches,
    texts_of,
    without_words,
)
from stream_ftrl.tables.parts import BATCH_BYTES, Part, Rows
from stream_ftrl.threads import read_ahead

LONGEST_ROW = 2**21
_QUOTE = ord('"')
_BOM = "\ufeff"
_SPACES = " \xa0\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "pipes"}
_SAMPLE_LINES = 100
_NUMBER = re.compile(r"-?\d+(\.\d+)?")

_Rows = Iterator[tuple[int, list[str]]]


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    line: int


class _MisfitError(Exception):
    """One way of reading quotes does not fit the file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line} {cause}")
        self.line = line


def csv_part(path: Path) -> Part:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    header, is_even = _header(path)
    copy = None if not header.names or (is_even and is_tidy(path, header)) else tidy(path, header)

    def read(names: Collection[str]) -> Iterator[Rows]:
        if copy:
            yield from _read(Path(copy.name), ",", header, names)
            return
        done = 0
        try:
            for rows in _read(path, header.delimiter, header, names):
                done += rows.size
                yield rows
        except pa.ArrowInvalid:  # a row of another length, which is mended or named
            with tidy(path, header, done) as rest:
                yield from _read(Path(rest.name), ",", header, names)

    if copy:
        weakref.finalize(read, copy.close)
    line = f"line {header.line}" if header.line > 1 else "first line"
    hint = f"Split at {_DELIMITERS.get(header.delimiter, 'its separator')}, its {line}"
    if any(map(_NUMBER.fullmatch, header.names)):
        hint = f"It seems to have no header: add a line that names the columns. {hint}"
    return Part(str(path), list(filter(None, header.names)), read, hint=hint)


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Yield whole lines, and a few more if those close a quoted cell."""
    while chunk := file.read(BATCH_BYTES) + file.readline():
        lines = [chunk]
        is_open = b'"' in chunk and np.count_nonzero(np.frombuffer(chunk, "u1") == _QUOTE) % 2
        limit = file.tell() + LONGEST_ROW
        while is_open and file.tell() < limit and (line := file.readline()):
            lines.append(line)
            is_open ^= line.count(b'"') % 2
        yield b"".join(lines)


def _read(path: Path, delimiter: str, header: Header, names: Collection[str]) -> Iterator[Rows]:
    """Yield the rows of a tidy file, after its first line."""
    unique = [name or f"\0{number}" for number, name in enumerate(header.names)]
    parsing = ParseOptions(delimiter=delimiter, newlines_in_values=True)
    converting = ConvertOptions(
        check_utf8=False,
        column_types=dict.fromkeys(unique, TEXT),
        include_columns=list(names),
        null_values=ABSENT,
        strings_can_be_null=True,
    )
    with open_bytes(path) as file:
        file.readline()
        for chunk in _chunks(file):
            whole = ReadOptions(column_names=unique, block_size=len(chunk) + 1, use_threads=False)
            table = read_csv(pa.BufferReader(chunk), whole, parsing, converting)
            yield Rows(len(table), {name: _trimmed(from_arrow(table[name])) for name in names})


def _trimmed(cells: Column) -> Column:
    texts = cells.values
    data = np.frombuffer(texts.buffers()[2], np.int8)
    if data.min(initial=127) <= ord(" "):  # so is a byte that is not ASCII, with its sign
        texts = without_words(pc.utf8_trim(texts, _SPACES), ABSENT)
    return Column(texts, Kind.CELLS)


def _header(path: Path) -> tuple[Header, bool]:
    """Return the first line that names most columns, and whether the next rows are as long."""
    with open_text(path) as file:
        filled = ((n, line) for n, line in enumerate(file, 1) if line.strip(' \t\r\n,;|"'))
        lines = {n: line.rstrip("\r\n") + "\n" for n, line in islice(filled, _SAMPLE_LINES)}
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\W*', lines[min(lines)])):
        delimiter = stated[1]
        del lines[min(lines)]
    else:
        delimiter = _delimiter(path, "".join(lines.values()))
    reader = csv.reader(lines.values(), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    for number in lines:  # a row is known by the line on which it starts
        if reader.line_num < len(lines) and number == list(lines)[reader.line_num]:
            rows[number] = [cell.strip() for cell in next(reader)]
    if not rows:
        return Header(delimiter, [], 1), True
    width = mode([len(row) for row in rows.values() if len(row) > 1] or [1])
    used = max(_reach(row) for row in rows.values() if len(row) == width)
    # pandas leaves its index without a name.
    full = (n for n, r in rows.items() if len(r) >= used and 2 * r[1:used].count("") < max(used, 1))
    start = next((n for n in full if _reach(rows[n]) > used // 2), min(rows))
    names = rows[start]
    for name, count in Counter(filter(None, names)).items():
        if count > 1 and any(map(_NUMBER.fullmatch, names)):
            raise SettingsError(
                f"{path} seems to have no header: line {start} holds values. "
                "Add a line that names the columns."
            )
        if count > 1:
            raise SettingsError(f"{path} has two columns named {name!r}")
    return Header(delimiter, names, start), all(len(row) == len(names) for row in rows.values())


def _reach(row: list[str]) -> int:
    return max((n for n, cell in enumerate(row, 1) if cell), default=0)


def _delimiter(path: Path, text: str) -> str:
    """Return the separator that most lines in a row have, and then that most have as often."""
    lines = re.sub(r'(?<![^\n\t ,;|])"(?:[^"]|"")*+"', "x", text).split("\n")

    def fit(delimiter: str) -> tuple[int, int]:
        counts = [line.count(delimiter) for line in lines]
        run = max((list(run) for has, run in groupby(counts, bool) if has), key=len, default=[])
        return len(run), max(Counter(run).values(), default=0)

    usual = "\t" if {".tsv", ".tab"} & set(map(str.lower, path.suffixes)) else ","
    return max((usual, *_DELIMITERS), key=fit)


def is_tidy(path: Path, header: Header) -> bool:
    """Tell whether a file has only its header and well-quoted rows, with no object for a row."""
    if header.line > 1 or len(header.names) == 1 or not header.names[-1]:
        return False
    if not header.delimiter.isascii():
        return False
    mark = rf"\x{ord(header.delimiter):02x}"
    # Lines within a cell that have separators may be rows between two bare quotes.
    cell = rf'"([^"\r\n]|"")*"|"([^"{mark}]|"")*"|[ ]*([^" {mark}\r\n][^{mark}\r\n]*)?'
    rows = rf"(({cell})({mark}({cell}))*(\r?\n|$))*"
    with open_bytes(path) as file:
        first = file.readline(LONGEST_ROW).removeprefix(_BOM.encode())
        names = first.rstrip(b"\r\n")
        blank = rf'[ \t"{mark}]+\r?(\n|$)'.encode()
        odd = re.compile(rb"\n(?:%s|%s|%s)" % (blank, re.escape(names), _BOM.encode()))
        # The search holds the GIL, and the match does not. So the two run side by side.
        chunks = ((chunk, odd.search(b"\n" + chunk)) for chunk in _chunks(file))
        with closing(read_ahead(chunks)) as searched:
            for chunk, has_odd_line in searched:
                whole = texts_of(chunk, np.array([0, len(chunk)]))
                if has_odd_line or (b'"' in chunk and not matches(whole, rows).true_count):
                    return False
                if b"\r" in chunk and re.search(rb"\r(?!\n)", chunk):
                    return False
                if not chunk.isascii():
                    chunk.decode()
    return b"\r" not in names and names.count(b'"') % 2 == 0


def tidy(path: Path, header: Header, skipped: int = 0) -> IO[str]:
    """Return a temporary copy with commas. Quotes are read in the first way that fits all rows."""
    misfits = []
    for reading in (_quoted, _escaped, _padded, _bare):
        out = NamedTemporaryFile("w", encoding="utf-8", newline="", prefix="stream-ftrl-")  # noqa: SIM115
        with open_text(path) as file:
            title = {line.strip() for line in islice(file, header.line - 1)}
            lines = (line.removeprefix(_BOM) for line in file)
            try:
                rows = islice(_fitted(reading(lines, header), header, title), skipped, None)
                out.write("\n")  # in place of the header
                csv.writer(out, quoting=csv.QUOTE_ALL).writerows(rows)
                out.flush()
                return out
            except _MisfitError as misfit:
                misfits.append(misfit)
                out.close()
    raise SettingsError(f"cannot read {path}: {max(misfits, key=lambda misfit: misfit.line)}")


def _fitted(rows: _Rows, header: Header, title: set[str]) -> Iterator[list[str]]:
    """Without blank rows, nor the titles and headers of files that were joined end to end."""
    names, width = header.names, len(header.names)
    named = max(n for n, name in enumerate(names, 1) if name)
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

    return _quoted((re.sub(r'\\[\\"]|"', requote, line) for line in lines), header)


def _padded(lines: Iterable[str], header: Header) -> _Rows:
    """With spaces after a closing quote, as in columns that were lined up."""
    mark = re.escape(header.delimiter)
    padded = re.compile(rf'((?:^|{mark}) *"(?:[^"]|"")*+") *')
    return _quoted((padded.sub(r"\1", line) for line in lines), header)


def _bare(lines: Iterable[str], header: Header) -> _Rows:
    """Quotes are text. Not so in a file that shows that its writer quotes cells."""
    for number, line in enumerate(lines, header.line):
        row = line.rstrip("\r\n").split(header.delimiter)
        telling = '"' in line and (header.delimiter != "\t" or number == header.line)
        if telling and any(re.fullmatch(r'\s*".*"\s*', cell) for cell in row):
            raise _bad_quote(header.line)  # the other readings know the line
        yield number, row
