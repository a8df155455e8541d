"""Finds and opens input files, and says what a file is when it is not JSON Lines."""

import gzip
import re
import resource
import sys
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from io import BufferedReader
from itertools import takewhile
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from stream_ftrl.errors import SettingsError, StreamFtrlError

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
