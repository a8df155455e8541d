"""Finds and opens input files, and says what a file is when it is not JSON Lines."""

import gzip
import resource
import sys
import zlib
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from io import BufferedReader
from pathlib import Path
from typing import Any, TextIO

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


def expand(patterns: Sequence[Path]) -> list[Path]:
    """The files that these files, globs and folders name, each once."""
    files: dict[Path, Path] = {}
    for pattern in patterns:
        root = Path(pattern.anchor)
        matches = [pattern] if pattern.exists() else root.glob(str(pattern.relative_to(root)))
        found = [file for match in sorted(matches) for file in _files_in(match)]
        if not found:
            raise SettingsError(f"cannot read {pattern}: No such file")
        files |= {file.resolve(): file for file in found}
    with suppress(ValueError, OSError):  # they are all read side by side
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2
        )
    return list(files.values())


def _files_in(path: Path) -> list[Path]:
    """Without the hidden files and markers, such as _SUCCESS, that exports leave."""
    if not path.is_dir():
        return [path]
    entries = (entry for entry in sorted(path.iterdir()) if not entry.name.startswith((".", "_")))
    return [file for entry in entries for file in _files_in(entry)]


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
    return raw, lines
