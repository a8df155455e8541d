"""Refuses an output file before the work that would fill it is done."""

import os
from collections.abc import Sequence
from pathlib import Path

from stream_ftrl.errors import SettingsError


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    taken = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in taken and not path.is_char_device():
            raise SettingsError(
                f"cannot write {path}: the command uses that file for something else"
            )
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise SettingsError(f"cannot write {path}: it is not a file in a writable directory")
        taken.add(path.resolve())
