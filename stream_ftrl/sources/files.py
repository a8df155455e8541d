"""Finds input files, and reads JSON Lines files as if they were a topic.

`expand` turns the files, globs and folders that a user names into data files. `open_lines` unpacks
one, and says what it is when it is not JSON Lines. In a `FileSource` each file is a partition,
whose offsets are line numbers, so the join reads files just as it reads Kafka.
"""

import gzip
import re
import resource
import sys
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from io import BufferedIOBase, BufferedReader
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import numpy as np

from stream_ftrl.batches import NO_TIMESTAMP, Blobs, Bools, Bytes, Ints, Records
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.parse_errors import MAX_RECORD_BYTES
from stream_ftrl.kernels import WIDTH, equals, first, kernel

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 8 * 2**20  # of one read, from all files together
_LEAST_BLOCK_BYTES = 2**16  # of each file, however many there are
_QUEUED = 2**20  # bytes in all: a file with more than its even part in memory is not read on
_SHORT_LINE_BYTES = 32  # a block whose lines are shorter on average is searched twice
_NEWLINE = ord("\n")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_BLANK = b" \t\r" + _BYTE_ORDER_MARK

READ_ERRORS = (OSError, EOFError, zlib.error, zstd.ZstdError)
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".zst": zstd.open, ".zstd": zstd.open}
_UNPACK = "Unpack it: only .gz and .zst are read"
_UTF_8 = "Save it as UTF-8"
_EXPORT = "Export it as JSON Lines"
# What a file is, and what to do about it, by a pattern of how it starts.
NOT_TEXT = {
    rb"\xff\xfe\0\0|\0\0\xfe\xff": ("UTF-32", _UTF_8),
    rb"\xff\xfe|\xfe\xff": ("UTF-16", _UTF_8),
    rb"\x1f\x8b": ("gzip", "End its name in .gz"),
    rb"\x28\xb5\x2f\xfd": ("zstd", "End its name in .zst"),
    rb"BZh\d": ("bzip2", _UNPACK),
    rb"\xfd7zXZ": ("xz", _UNPACK),
    rb"\x04\x22\x4d\x18": ("LZ4", _UNPACK),
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": ("a zip file or a spreadsheet", "Unpack it, or export it"),
    rb"Obj\x01|ORC[\n\x11]|ARROW1": ("Avro, ORC or Arrow", _EXPORT),
    rb"[^\0]{0,7}\0": ("UTF-16 or binary", _UTF_8),
}
_NOT_LINES = {
    rb"\[": ("a JSON array", "Write one event a line, as `jq -c '.[]'` does"),
    rb"\{[\r\n]": ("indented JSON", "Write one event a line, as `jq -c .` does"),
    rb"PAR1": ("Parquet", _EXPORT),
    **NOT_TEXT,
}
# What Spark, Hadoop, Athena and Redshift leave beside their parts. `_day=1` is a partition.
_MARKER = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|.*_\$folder\$"
    r"|.*\.(crc|md5|sha1|sha256|sha512|metadata)|(.*[-_.])?manifest(\.json|\.csv)?"
    r"|(MD5|SHA256)SUMS|README(\.md|\.txt)?"
)
_HIDDEN = re.compile(r"\..*|_[^=]*")
_WILDCARD = re.compile(r"[*?[]")


def expand(patterns: Sequence[Path]) -> list[Path]:
    """Return the data files that these files, globs and folders name, each once.

    They will all be read side by side, so it also raises the process's limit on open files.
    """
    files: dict[Path, Path] = {}
    for pattern in patterns:
        if len(patterns) > 1 and _MARKER.fullmatch(pattern.name) and pattern.exists():
            continue  # a shell has expanded `export/*`
        found = [file for match in _matches(pattern) for file in _files_in(match)]
        if not found:
            cause = "the folder holds no data files" if pattern.is_dir() else "No such file"
            raise SettingsError(f"cannot read {pattern}: {cause}")
        files |= {file.resolve(): file for file in found}
    if patterns and not files:
        raise SettingsError(f"{patterns[0]} and the other files are markers, which hold no data")
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    return list(files.values())


def fixed_part(pattern: Path) -> Path:
    """Return the file or folder itself, or the folder in which a glob starts."""
    if pattern.exists():
        return pattern
    return Path(*takewhile(lambda part: not _WILDCARD.search(part), pattern.parts))


def _matches(pattern: Path) -> list[Path]:
    """Return what a path or glob names. A leading `*` matches no hidden file or marker."""
    root = fixed_part(pattern)
    if root == pattern:
        return [pattern] if pattern.exists() else []
    rest = pattern.relative_to(root)
    explicit = [part for part in rest.parts if not part.startswith("*")]

    def wanted(name: str) -> bool:
        return _is_data(name) or any(fnmatchcase(name, part) for part in explicit)

    matches = sorted(root.glob(str(rest)))
    return [match for match in matches if all(map(wanted, match.relative_to(root).parts))]


def _is_data(name: str) -> bool:
    return not (_HIDDEN.fullmatch(name) or _MARKER.fullmatch(name))


def _files_in(path: Path) -> list[Path]:
    """Return a file itself, or all beneath a folder except hidden files and markers."""
    if not path.is_dir():
        return [path]
    entries = (entry for entry in sorted(path.iterdir()) if _is_data(entry.name))
    return [file for entry in entries for file in _files_in(entry)]


def open_bytes(path: Path) -> BinaryIO:
    """Open a file's content, unpacked if its name ends in .gz or .zst."""
    file: BinaryIO = _OPENERS.get(path.suffix, open)(path, "rb")
    return file


def open_text(path: Path) -> TextIO:
    """Open a file's unpacked content as UTF-8, with its line ends as they are."""
    file: TextIO = _OPENERS.get(path.suffix, open)(path, "rt", encoding="utf-8-sig", newline="")
    return file


def open_lines(path: Path, stack: ExitStack, arrays: bool = False) -> tuple[BufferedReader, Any]:
    """Open a file until `stack` closes, and return it and its unpacked content.

    Raises if its first bytes show that it is not JSON Lines. With `arrays`, a line may be one.
    """
    try:
        raw = stack.enter_context(path.open("rb"))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    try:
        lines = stack.enter_context(_OPENERS[path.suffix](raw)) if path.suffix in _OPENERS else raw
        head = lines.peek(64).removeprefix(_BYTE_ORDER_MARK).lstrip()
    except READ_ERRORS as error:
        raise StreamFtrlError(f"cannot read {path}: {error}") from None
    if not (arrays and head.startswith(b"[")):
        _refuse_other_formats(path, head)
    return raw, lines


def _refuse_one_big_array(name: str, first_line: bytes) -> None:
    """Raise if a file begins with an array that goes past its line, or is too long for a record."""
    text = first_line.strip(_BLANK)
    if text.startswith(b"[") and (len(first_line) > MAX_RECORD_BYTES or not text.endswith(b"]")):
        _refuse_other_formats(name, text)


def _refuse_other_formats(path: Path | str, head: bytes) -> None:
    for start, (form, remedy) in _NOT_LINES.items():
        if re.match(start, head):
            raise StreamFtrlError(f"{path} is {form}, not JSON Lines. {remedy}.")
    if b"}\r{" in head.partition(b"\n")[0]:
        raise StreamFtrlError(
            f"the lines of {path} end in a bare carriage return. Save it with LF or CRLF."
        )


class LineSource:
    """Reads one stream of lines as records, about `block` bytes at a time.

    An eager source gives what has arrived, as suits a pipe, and does not wait for more.
    """

    def __init__(
        self, name: str, lines: BufferedIOBase, eager: bool = False, block: int = BLOCK_BYTES
    ) -> None:
        self.name = name
        self._lines = lines
        self._block_bytes = block
        self._eager = eager
        self.positions: Ints = np.ones(1, np.int64)
        self.exhausted: Bools = np.zeros(1, np.bool_)

    def read(self) -> Records:
        """Return the next lines that are not blank, with their numbers from 1 as offsets."""
        try:
            data = self._block()
        except READ_ERRORS as error:
            raise StreamFtrlError(f"cannot read {self.name}: {error}") from None
        self.exhausted[0] = not len(data)
        if not len(data):
            return Records.none()
        ends = _line_ends(data)
        starts = np.concatenate([[0], ends[:-1] + 1])
        numbers = self.positions + np.arange(len(ends))
        self.positions += len(ends)
        heads = data[starts]
        filled = (heads == ord("{")) | (heads == ord("["))  # so few lines are left to look at
        for row in np.flatnonzero(~filled).tolist():
            filled[row] = bool(data[starts[row] : ends[row]].tobytes().strip(_BLANK))
        records = Records(
            partitions=np.zeros_like(numbers),
            offsets=numbers,
            timestamps=np.full_like(numbers, NO_TIMESTAMP),
            keys=Blobs.blank(len(ends)),
            values=Blobs(data, starts, ends),
        )
        return records if filled.all() else records.take(filled)

    def _block(self) -> Bytes:
        """Return the next block of whole lines, each with its newline. It is empty at the end."""
        block = np.empty(self._block_bytes + MAX_RECORD_BYTES + 2, np.uint8)
        if self._eager:  # `readinto1` would wait for more than what is buffered
            arrived = self._lines.read1(self._block_bytes)
            size = len(arrived)
            block[:size] = np.frombuffer(arrived, np.uint8)
        else:
            size = self._lines.readinto(block[: self._block_bytes].data)
        if size and block[size - 1] != _NEWLINE:
            tail = self._rest_of_line()
            block[size : size + len(tail)] = np.frombuffer(tail, np.uint8)
            size += len(tail)
        block.flags.writeable = False
        return block[:size]

    def _rest_of_line(self) -> bytes:
        """Read on to the line's end. Of one that is far too long, keep only enough to refuse it."""
        kept = self._lines.readline(MAX_RECORD_BYTES + 1)
        last = kept
        while last and not last.endswith(b"\n"):
            last = self._lines.readline(BLOCK_BYTES)
        return kept.removesuffix(b"\n") + b"\n"


class FileSource:
    """Reads files side by side, as the partitions of a topic. Arrays have an element for each."""

    def __init__(self, *paths: Path) -> None:
        self.name = ", ".join(map(str, paths))
        self.slots = np.arange(len(paths))
        self.positions = np.ones(len(paths), np.int64)
        self.exhausted = np.zeros(len(paths), np.bool_)
        self.may_stall = not all(path.is_file() for path in paths)
        self._wanted = np.ones(len(paths), np.bool_)
        self._files: list[BufferedReader] = []
        self._sources: list[LineSource] = []
        block = max(BLOCK_BYTES // len(paths), _LEAST_BLOCK_BYTES)
        with ExitStack() as stack:
            for path in paths:
                raw, lines = open_lines(path, stack, arrays=True)
                self._files.append(raw)
                self._sources.append(LineSource(str(path), lines, block=block))
            self._closing = stack.pop_all()
        self._size = sum(path.stat().st_size for path in paths)

    @property
    def progress(self) -> float | None:
        """The fraction of the files' bytes that has been read. None if they have no size."""
        return sum(file.tell() for file in self._files) / self._size if self._size else None

    def locate(self, partition: int, offset: int) -> str:
        """Return a record's file and line as text, for a message."""
        return f"{self._sources[partition].name}, line {offset}"

    def throttle(self, queued: Ints, blocking: Bools) -> None:
        """Read on only in the files that the join waits for, or that have few bytes `queued`."""
        self._wanted = blocking | (queued < _QUEUED // len(queued))

    def read(self, _timeout: float) -> Records:
        """Return the next block of each file that is not held back."""
        parts = []
        for number in np.flatnonzero(self._wanted & ~self.exhausted).tolist():
            source = self._sources[number]
            records = source.read()
            if records.size and self.positions[number] == 1:
                _refuse_one_big_array(source.name, records.values.item(0))
            records.partitions[:] = number
            parts.append(records)
            self.positions[number] = source.positions[0]
            self.exhausted[number] = source.exhausted[0]
        return parts[0] if len(parts) == 1 else Records.joined([Records.none(), *parts])

    def close(self) -> None:
        self._closing.close()


def _line_ends(data: Bytes) -> Ints:
    """Return the index of each newline. NumPy's `flatnonzero` takes several times as long."""
    ends = np.empty(len(data) // _SHORT_LINE_BYTES, np.int64)
    count = _find_line_ends(data, ends)
    if count > len(ends):
        ends = np.empty(count, np.int64)
        _find_line_ends(data, ends)
    return ends[:count]


@kernel
def _find_line_ends(data: Bytes, ends: Ints) -> int:
    """Put the newlines' indexes into `ends`, as far as they fit, and return how many there are."""
    count = 0
    for at in range(0, len(data), WIDTH):
        mask = 0  # bit i is set if byte `at + i` is a newline
        if at + WIDTH <= len(data):
            mask = equals(data, at, _NEWLINE)
        else:
            for bit in range(len(data) - at):
                mask |= (data[at + bit] == _NEWLINE) << bit
        while mask:
            if count < len(ends):
                ends[count] = at + first(mask)
            count += 1
            mask &= mask - 1  # clears the lowest bit
    return count
