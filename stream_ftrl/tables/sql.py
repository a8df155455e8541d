"""Users' names and paths inside SQL."""

import glob
from collections.abc import Iterable
from pathlib import Path

PACKED = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd"}


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def literals(texts: Iterable[str]) -> str:
    return ", ".join(map(literal, texts))


def pointer(key: str) -> str:
    """The JSON pointer to a member, whatever its name holds."""
    return literal("/" + key.replace("~", "~0").replace("/", "~1"))


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def path_list(paths: Iterable[Path]) -> str:
    return f"[{literals(glob.escape(str(path.absolute())) for path in paths)}]"


def packing(path: Path) -> str:
    """The options by which DuckDB takes a text file as it is named, and its folders as nothing."""
    return f"compression = '{PACKED.get(path.suffix, 'uncompressed')}', hive_partitioning = false"


def let(name: str, value: str, body: str) -> str:
    """The body, in which the name stands for a value that is computed once."""
    return f"list_transform([{value}], lambda {name}: {body})[1]"
