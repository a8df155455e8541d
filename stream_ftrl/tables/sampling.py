"""Takes a bounded sample of a table: runs of rows from all over it.

Runs keep a request's rows together. They are spread, since an export may be sorted by its label.
"""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from stream_ftrl.batches import Ints
from stream_ftrl.sources.files import open_bytes
from stream_ftrl.tables.parts import Part, Rows, reading

_MOST_TEXT_BYTES = 2**24
_MOST_UNPACKED_BYTES = 2**27  # a packed file must be unpacked to be passed over
_BLOCKS = 64
_RUN = 200  # rows

_Item = TypeVar("_Item")


def spread(items: Sequence[_Item], most: int) -> list[_Item]:
    """Return up to `most` items at even steps, from the first to the last."""
    steps = np.linspace(0, len(items) - 1, min(len(items), most))
    return [items[round(step)] for step in steps]


def with_fewer_lines(path: Path, is_packed: bool, share: float, folder: Path) -> Path:
    """Return a text file that fits its `share` of a sample, or else a copy of blocks of it."""
    size = path.stat().st_size
    if is_packed:
        with open_bytes(path) as file:
            size = file.seek(int(share * _MOST_UNPACKED_BYTES))
    block = int(share * _MOST_TEXT_BYTES / _BLOCKS)
    if size <= block * _BLOCKS:
        return path
    copy = folder / f"sample{Path(path.stem if is_packed else path).suffix}"
    with open_bytes(path) as file, copy.open("wb") as out:
        for start in spread(range(size - block), _BLOCKS):
            if start > file.tell():
                file.seek(start)
                file.readline()
            out.write(file.read(block) + file.readline())
    return copy


def sample_of(name: str) -> str:
    """Return what a message calls a sample, whose rows have other numbers than the table's."""
    return f"a sample of {name.removeprefix('a sample of ')}"


class _Runs(NamedTuple):
    """A batch of a part, with the number of each row's run."""

    part: Part
    rows: Rows
    numbers: Ints

    def every(self, step: int) -> "_Runs":
        """Return the batch with only every nth run."""
        kept = np.flatnonzero(self.numbers % step == 0)
        if len(kept) == self.rows.size:
            return self
        columns = {name: column.take(kept) for name, column in self.rows.columns.items()}
        return _Runs(self.part, Rows(len(kept), columns), self.numbers[kept])


def with_fewer_rows(parts: list[Part], most_rows: int) -> list[Part]:
    """Read the parts once, and return them from memory with at most about `most_rows` in all."""
    step = 1
    seen = 0
    held: list[_Runs] = []
    for part in parts:
        with reading(part.name):
            for rows in part.read(part.columns):
                runs = _Runs(part, rows, (seen + np.arange(rows.size)) // _RUN)
                held.append(runs.every(step))
                seen += rows.size
                while seen > step * most_rows:
                    step *= 2
                    held = [each.every(step) for each in held]
    held = [runs for runs in held if runs.rows.size]

    def from_memory(part: Part) -> Part:
        def read(_: Collection[str]) -> Iterator[Rows]:
            return (runs.rows for runs in held if runs.part is part)

        return part._replace(name=sample_of(part.name) if step > 1 else part.name, read=read)

    return list(map(from_memory, parts))
