"""Refuses an output file before the work that would fill it is done."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from stream_ftrl.errors import SettingsError


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    taken, made = [path for path in inputs if path and path.exists()], []
    try:
        for path in filter(None, outputs):
            if path.is_char_device() or path.is_fifo():
                continue
            existed = path.exists()
            path.open("ab").close()  # only trying tells: `os.access` says yes to root
            made += [] if existed else [path.resolve()]
            if any(map(path.samefile, taken)):
                raise SettingsError(
                    f"cannot write {path}: the command uses that file for something else"
                )
            taken.append(path)
    except OSError as error:
        raise SettingsError(
            f"cannot write {path}: it is not a file in a writable directory ({error.strerror})"
        ) from None
    finally:
        for path in made:
            path.unlink()


@contextmanager
def kept_on_success(path: Path) -> Iterator[BinaryIO]:
    """Replaces the file once the block has ended well. Pipes and links are written at once."""
    if path.is_symlink() or (path.exists() and not path.is_file()):
        with path.open("wb") as file:
            yield file
        return
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
