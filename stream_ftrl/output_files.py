"""Writes an output file whole or not at all: beside its target first, and then in its place."""

import errno
import io
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from stream_ftrl.errors import StreamFtrlError


def write_whole(path: Path, data: bytes) -> None:
    """Replace a file with these bytes, or leave it as it was."""
    with whole_file(path) as file:
        file.write(data)


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the path's place once the block has ended well.

    What cannot be replaced, such as a pipe or /dev/stdout, is written at once.
    """
    with _naming(path):
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".{secrets.token_hex(8)}.partial")
        is_replaced = _can_replace(path, target)
        file = io.BufferedWriter(_File(partial if is_replaced else path, path))
    if not is_replaced:
        with file:
            yield file
        return
    try:
        with file:
            _copy_permissions(target, partial)
            yield file
            file.flush()
            with _naming(path):
                os.fsync(file.fileno())  # some file systems find only now that they are full
        with _naming(path):
            _replace(target, partial)
    finally:
        partial.unlink(missing_ok=True)


class _File(io.FileIO):
    """Names the output in its own errors, so that those of other files are not taken for them."""

    def __init__(self, path: Path, output: Path) -> None:
        super().__init__(path, "wb")
        self._output = output

    def write(self, data: Any) -> int:
        with _naming(self._output):
            return super().write(data)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # its reader has had enough, as `head` does
        raise
    except OSError as error:
        raise StreamFtrlError(f"cannot write {path}: {error.strerror}.") from error


def _can_replace(path: Path, target: Path) -> bool:
    """Whether the path leads to no file yet, or to a plain one in a writable directory."""
    try:
        is_plain = stat.S_ISREG(path.stat().st_mode)
    except FileNotFoundError:
        return True
    return is_plain and not _is_descriptor(path) and os.access(target.parent, os.W_OK)


def _is_descriptor(path: Path) -> bool:
    """Whether the path stands for a file that is already open, as /dev/stdout does."""
    folder = path.parent.resolve()
    if folder.is_relative_to("/proc") or folder == Path("/dev/fd"):
        return True
    return path.is_symlink() and _is_descriptor(folder / path.readlink())


def _copy_permissions(old: Path, new: Path) -> None:
    """Copy the mode, the group and the owner, if there is an old file and as far as allowed."""
    with suppress(OSError):
        shutil.copymode(old, new)
    with suppress(OSError):
        os.chown(new, -1, old.stat().st_gid)
        os.chown(new, old.stat().st_uid, -1)


def _replace(target: Path, partial: Path) -> None:
    try:
        partial.replace(target)
    except OSError as error:
        # A file that is mounted into a container, or another user's in /tmp, can only be rewritten.
        if error.errno not in (errno.EBUSY, errno.EPERM):
            raise
        shutil.copyfile(partial, target)
