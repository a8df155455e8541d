"""A version as files that several processes map, so that they share one copy of it.

One file has the header and all that changes from version to version. It names a file for the base
of the linear weights, and one for that of the factors, which are written only when they are new.
"""

import mmap
import secrets
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from stream_ftrl.batches import State, nest, unnest
from stream_ftrl.store.formats import pieces, views
from stream_ftrl.weights.file import Version
from stream_ftrl.weights.header import Header
from stream_ftrl.weights.rows import SortedWeights
from stream_ftrl.weights.tables import Indexed, Layers, Rows

_LARGE, _SMALL = ("linear", "factors"), ("corrections", "evidence")


def store(version: Version, path: Path) -> Version:
    """Returns the version as it is mapped, so that the caller can drop its own copy."""
    needed = _files_of(path)  # on failure, since what is half done would keep a full disk full
    try:
        needed = _write_version(version, path)
    finally:
        for file in _files_of(path) - needed:
            file.unlink()  # whoever has mapped it keeps it
    return load(path, version)


def _write_version(version: Version, path: Path) -> set[Path]:
    """Returns the files of its bases."""
    header, weights = version.header, version.weights.layered()
    arrays: State = {"bias": np.array([weights.bias])}
    notes = {"header": header.text(has_corrections=False, has_overflow=False).decode()}
    for name in _LARGE:
        layers = getattr(weights, name)
        if not (file := layers.file):
            file = path.with_name(f"{path.name}.{secrets.token_hex(8)}.base")
            _write(file, pieces(layers.base._asdict()))
        notes[name] = file.name
        arrays |= nest(name, layers.top._asdict())
    for name in _SMALL:
        arrays |= nest(name, getattr(weights, name)._asdict())
    _write(path, pieces(arrays, notes))
    return {path.with_name(notes[name]) for name in _LARGE}


def _files_of(path: Path) -> set[Path]:
    return {file for file in path.parent.iterdir() if file.name.startswith(f"{path.name}.")}


def load(path: Path, previous: Version | None = None) -> Version:
    """Raises `FileNotFoundError` if a newer version replaces it meanwhile."""
    (notes, arrays), large = _mapped(path), []
    for name in _LARGE:
        file, top = path.with_name(notes[name]), Indexed(**unnest(name, arrays))
        old = previous and getattr(previous.weights, name)
        if isinstance(old, Layers) and old.file == file:
            large.append(replace(old, top=top))
        else:
            large.append(Layers(Indexed(**_mapped(file)[1]), top, file))
    corrections, evidence = (Rows(**unnest(name, arrays)) for name in _SMALL)
    weights = SortedWeights(float(arrays["bias"][0]), large[0], large[1], corrections, evidence)
    return Version(Header.parse(msgspec.json.decode(notes["header"])), weights)


def _write(path: Path, parts: Iterable[memoryview]) -> None:
    with (unfinished := path.with_name(f"{path.name}.part")).open("wb") as file:
        file.writelines(parts)
    unfinished.replace(path)


def _mapped(path: Path) -> tuple[dict[str, str], State]:
    with path.open("rb") as file:
        return views(np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8))
