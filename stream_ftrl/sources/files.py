"""Finds and opens input files, and says what a file is when it is not JSON Lines."""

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
from stream_ftrl.kernels import WIDTH, first, kernel, newlines

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

READ_ERRORS = (OSError, EOFError, zlib.error, zstd.ZstdError)
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".zst": zstd.open, ".zstd": zstd.open}
_UNPACK, _UTF_8 = "Unpack it: only .gz and .zst are read", "Save it as UTF-8"
_FORMS = {
    b"[": ("a JSON array", "Write one event a line, as `jq -c '.[]'` does"),
    b"{\n": ("indented JSON", "Write one event a line, as `jq -c .` does"),
    b"{\r": ("indented JSON", "Write one event a line, as `jq -c .` does"),
    b"\xff\xfe": ("UTF-16", _UTF_8),
    b"\xfe\xff": ("UTF-16", _UTF_8),
    b"{\0": ("UTF-16", _UTF_8),
    b"\0{": ("UTF-16", _UTF_8),
    b"\x1f\x8b": ("gzip", "End its name in .gz"),
    b"\x28\xb5\x2f\xfd": ("zstd", "End its name in .zst"),
    b"BZh": ("bzip2", _UNPACK),
    b"\xfd7zXZ": ("xz", _UNPACK),
    b"PK\3\4": ("zip", _UNPACK),
    b"\4\x22\x4d\x18": ("LZ4", _UNPACK),
    b"PAR1": ("Parquet", "Export it as JSON Lines"),
    b"Obj\1": ("Avro", "Export it as JSON Lines"),
}
# What Spark, Hadoop, Athena and Redshift leave beside their parts. `_day=1` is a partition.
_MARKER = re.compile(
    r"_SUCCESS|_(common_)?metadata|_(started|committed)_\w+|.*_\$folder\$"
    r"|.*\.(crc|md5|sha1|sha256|sha512|metadata)|(.*[-_.])?manifest(\.json|\.csv)?"
    r"|(MD5|SHA256)SUMS|README(\.md|\.txt)?"
)
_HIDDEN = re.compile(r"\..*|_[^=]*")


def expand(patterns: Sequence[Path]) -> list[Path]:
    """The files that these files, globs and folders name, each once."""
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
    with suppress(ValueError, OSError):  # they are all read side by side
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
    return list(files.values())


def fixed_part(pattern: Path) -> Path:
    """The file or folder itself, or the folder in which a glob starts."""
    if pattern.exists():
        return pattern
    return Path(*takewhile(lambda part: not re.search(r"[*?[]", part), pattern.parts))


def _matches(pattern: Path) -> list[Path]:
    if (root := fixed_part(pattern)) == pattern:
        return [pattern] if pattern.exists() else []
    rest = pattern.relative_to(root)
    asked = [part for part in rest.parts if not part.startswith("*")]

    def wanted(name: str) -> bool:
        return _is_data(name) or any(fnmatchcase(name, part) for part in asked)

    matches = sorted(root.glob(str(rest)))
    return [match for match in matches if all(map(wanted, match.relative_to(root).parts))]


def _is_data(name: str) -> bool:
    return not (_HIDDEN.fullmatch(name) or _MARKER.fullmatch(name))


def _files_in(path: Path) -> list[Path]:
    """Without the hidden files and markers, such as _SUCCESS, that exports leave."""
    if not path.is_dir():
        return [path]
    entries = (entry for entry in sorted(path.iterdir()) if _is_data(entry.name))
    return [file for entry in entries for file in _files_in(entry)]


def open_bytes(path: Path) -> BinaryIO:
    file: BinaryIO = _OPENERS.get(path.suffix, open)(path, "rb")
    return file


def open_text(path: Path) -> TextIO:
    file: TextIO = _OPENERS.get(path.suffix, open)(path, "rt", encoding="utf-8-sig", newline="")
    return file


def open_lines(path: Path, stack: ExitStack) -> tuple[BufferedReader, Any]:
    """The file, and its unpacked content."""
    try:
        raw = stack.enter_context(path.open("rb"))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    try:
        lines = stack.enter_context(_OPENERS[path.suffix](raw)) if path.suffix in _OPENERS else raw
        head = lines.peek(64).removeprefix(b"\xef\xbb\xbf").lstrip()
    except READ_ERRORS as error:
        raise StreamFtrlError(f"cannot read {path}: {error}") from None
    for start, (form, remedy) in _FORMS.items():
        if head.startswith(start):
            raise StreamFtrlError(f"{path} is {form}, not JSON Lines. {remedy}.")
    if b"}\r{" in head.partition(b"\n")[0]:
        raise StreamFtrlError(
            f"the lines of {path} end in a bare carriage return. Save it with LF or CRLF."
        )
    return raw, lines


# MERGED: JSON Lines files as a topic: each file is a partition, whose offsets are line numbers.

BLOCK_BYTES = 4 * 2**20
_NEWLINE = ord("\n")
_BLANK = b" \t\r\xef\xbb\xbf"  # a byte-order mark too


class LineSource:
    def __init__(
        self, name: str, lines: BufferedIOBase, eager: bool = False, block: int = BLOCK_BYTES
    ) -> None:
        """An eager source gives what has arrived, as suits a pipe, and does not wait for more."""
        self.name, self._lines, self._block_bytes = name, lines, block
        self._eager = eager
        self.positions: Ints = np.ones(1, np.int64)
        self.exhausted: Bools = np.zeros(1, np.bool_)

    def read(self) -> Records:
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
        filled = data[starts] == ord("{")
        for row in np.flatnonzero(~filled).tolist():
            filled[row] = bool(data[starts[row] : ends[row]].tobytes().strip(_BLANK))
        zeros = np.zeros_like(numbers)
        lines = Blobs(data, starts, ends)
        records = Records(zeros, numbers, zeros + NO_TIMESTAMP, Blobs.blank(len(ends)), lines)
        return records if filled.all() else records.take(filled)

    def _block(self) -> Bytes:
        """Whole lines. Of one that is far too long, only enough is kept to refuse it."""
        block = np.empty(self._block_bytes + MAX_RECORD_BYTES + 2, np.uint8)
        if self._eager:  # `readinto1` would wait for more than what is buffered
            arrived = self._lines.read1(self._block_bytes)
            block[: (size := len(arrived))] = np.frombuffer(arrived, np.uint8)
        else:
            size = self._lines.readinto(block[: self._block_bytes].data)
        if size and block[size - 1] != _NEWLINE:
            tail = rest = self._lines.readline(MAX_RECORD_BYTES + 1)
            while rest and not rest.endswith(b"\n"):
                rest = self._lines.readline(BLOCK_BYTES)
            tail = tail.removesuffix(b"\n") + b"\n"
            block[size : (size := size + len(tail))] = np.frombuffer(tail, np.uint8)
        block.flags.writeable = False
        return block[:size]


class FileSource:
    def __init__(self, *paths: Path) -> None:
        self.name, self._closing = ", ".join(map(str, paths)), ExitStack()
        self._files, self._sources, block = [], [], max(BLOCK_BYTES // len(paths), 2**16)
        with ExitStack() as stack:
            for path in paths:
                raw, lines = open_lines(path, stack)
                self._files.append(raw)
                self._sources.append(LineSource(str(path), lines, block=block))
            self._closing = stack.pop_all()
        self.numbers, self._size = np.arange(len(paths)), sum(path.stat().st_size for path in paths)
        self.positions, self.exhausted = (
            np.ones(len(paths), np.int64),
            np.zeros(len(paths), np.bool_),
        )
        self._wanted = ~self.exhausted

    @property
    def progress(self) -> float | None:
        return sum(file.tell() for file in self._files) / self._size if self._size else None

    def place(self, partition: int, offset: int) -> str:
        return f"{self._sources[partition].name}, line {offset}"

    def throttle(self, queued: Ints, blocking: Bools) -> None:
        self._wanted = blocking | (queued < 1000 // len(queued))

    def read(self, _timeout: float) -> Records:
        parts = []
        for number in np.flatnonzero(self._wanted & ~self.exhausted).tolist():
            source = self._sources[number]
            parts.append(source.read())
            parts[-1].partitions[:] = number
            self.positions[number], self.exhausted[number] = (
                source.positions[0],
                source.exhausted[0],
            )
        return parts[0] if len(parts) == 1 else Records.joined([Records.none(), *parts])

    def close(self) -> None:
        self._closing.close()


def _line_ends(data: Bytes) -> Ints:
    ends = np.empty(len(data) // 32, np.int64)
    if (count := _find_line_ends(data, ends)) > len(ends):
        _find_line_ends(data, ends := np.empty(count, np.int64))
    return ends[:count]


@kernel
def _find_line_ends(data: Bytes, ends: Ints) -> int:
    """Returns how many there are, even if `ends` has no room for them."""
    count = 0
    for at in range(0, len(data), WIDTH):
        marks = newlines(data, at) if at + WIDTH <= len(data) else 0
        for place in range(len(data) - at if at + WIDTH > len(data) else 0):
            marks |= (data[at + place] == _NEWLINE) << place
        while marks:
            if count < len(ends):
                ends[count] = at + first(marks)
            count, marks = count + 1, marks & marks - 1
    return count
