"""What folders say about the files in them: partition columns, and logs that overrule a listing."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from stream_ftrl.config.encoding import check_encoding
from stream_ftrl.errors import SettingsError
from stream_ftrl.files.opening import fixed_part

_LOGS = {"_delta_log": "a Delta", "metadata/*.metadata.json*": "an Iceberg", ".hoodie": "a Hudi"}
_NULL = "__HIVE_DEFAULT_PARTITION__"
# These are padded so that folders sort. Elsewhere `007` may be an id, and stays as it is.
_CLOCK = re.compile(r"(.*_)?(month|day|hour|minute|week|mm|dd|hh|hr)", re.IGNORECASE)


def refuse_logged_tables(named: Sequence[Path], paths: Sequence[Path]) -> None:
    """Their folders keep replaced and deleted rows. One file, named by itself, is what it is."""
    if len(paths) == 1 and named[0].is_file():
        return
    folders = {path.parent.resolve() for path in paths}
    for folder in sorted({above for each in folders for above in (each, *each.parents)}):
        for log, kind in _LOGS.items():
            if any(folder.glob(log)):
                raise SettingsError(
                    f"{folder} is {kind} table, whose files also hold replaced and deleted rows. "
                    "Export its current rows as plain Parquet, or read it with its own library "
                    "and give the frame to stream_ftrl.fit."
                )


def partitions(named: Sequence[Path], paths: Sequence[Path]) -> dict[Path, dict[str, str | None]]:
    """Each file's `name=value` folders, beneath the one folder that holds all that was named."""
    root = os.path.commonpath([os.path.normpath(fixed_part(each).absolute()) for each in named])
    return {
        path: dict(
            _partition(folder)
            for folder in Path(os.path.relpath(path, root)).parent.parts
            if "=" in folder[1:]
        )
        for path in paths
    }


def _partition(folder: str) -> tuple[str, str | None]:
    name, value = (unquote(text, errors="surrogateescape") for text in folder.split("=", 1))
    check_encoding(name + value, f"the folder {folder}")
    if _CLOCK.fullmatch(name) and re.fullmatch(r"0\d", value):
        return name, value[1]
    return name, None if value == _NULL else value
