"""Puts rows of any width in the order of their ranks, through a file and in bounded memory.

Rows are written in runs, each sorted by rank. A span of ranks is then one stretch of each run.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from tempfile import TemporaryFile, gettempdir
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Blobs, Bytes, Ints
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.kernels import copy_bytes, kernel

RUN_BYTES = 2**25
_SPAN_ROWS, _MOST_SPANS = 8192, 2048  # each run remembers where each span starts


class _Rows(NamedTuple):
    """A record has a row's rank and numbers, and the length of each of its texts."""

    records: Any
    data: Bytes
    """Each row's texts, one row after another."""


class _Run(NamedTuple):
    records: Ints
    """Where in the file each span's records start, and where the last ends."""
    data: Ints


def by_rank(batches: Iterable[list[Any]], size: int) -> Iterator[list[Any]]:
    """The first column is the rank, which takes each value below `size` once. It is left out."""
    span = max(_SPAN_ROWS, size // _MOST_SPANS)
    bounds, runs = np.arange(0, size + span, span), []
    try:
        with TemporaryFile() as file:  # it has no name, so it ends with the process
            for columns in _gathered(batches):
                texts = [n for n, column in enumerate(columns) if isinstance(column, Blobs)]
                records, data = _sorted(columns)
                cuts = np.searchsorted(records["f0"], bounds)
                ends = np.concatenate([[0], np.cumsum(_lengths(records, texts).sum(axis=1))])
                start, kind = file.tell(), records.dtype
                runs.append(_Run(start + cuts * kind.itemsize, start + records.nbytes + ends[cuts]))
                file.writelines([records.view(np.uint8).data, data.data])
            for number in range(len(bounds) - 1):
                records = _read(file, [run.records[number : number + 2] for run in runs]).view(kind)
                data = _read(file, [run.data[number : number + 2] for run in runs])
                yield _columns(_Rows(records, data), texts)[1:]
    except OSError as error:
        raise StreamFtrlError(
            f"no room to sort the table in {gettempdir()}: {error.strerror}. Check TMPDIR."
        ) from None


def _gathered(batches: Iterable[list[Any]]) -> Iterator[list[Any]]:
    """Batches of about RUN_BYTES."""
    held, size = [], 0
    for batch in batches:
        held.append(batch)
        size += sum((each.data if isinstance(each, Blobs) else each).nbytes for each in batch)
        if size >= RUN_BYTES:
            yield _joined(held)
            held, size = [], 0
    if held:
        yield _joined(held)


def _joined(batches: list[list[Any]]) -> list[Any]:
    return [
        Blobs.joined(parts) if isinstance(parts[0], Blobs) else np.concatenate(parts)
        for parts in zip(*batches, strict=True)
    ]


def _sorted(columns: list[Any]) -> _Rows:
    order = np.argsort(columns[0])
    numbers = [each.ends - each.starts if isinstance(each, Blobs) else each for each in columns]
    records = np.asarray(np.rec.fromarrays([each[order] for each in numbers]))
    texts = [n for n, column in enumerate(columns) if isinstance(column, Blobs)]
    starts, ends = _places(records, texts)
    data = np.empty(ends.max(initial=0), np.uint8)
    for place, number in enumerate(texts):
        own = columns[number].take(order)
        _copy(own.data, own.starts, own.ends, data, starts[:, place].copy())
    return _Rows(records, data)


def _columns(rows: _Rows, texts: list[int]) -> list[Any]:
    order, (starts, ends) = np.argsort(rows.records["f0"]), _places(rows.records, texts)
    columns = [rows.records[name][order] for name in rows.records.dtype.names]
    rows.data.flags.writeable = False
    for place, number in enumerate(texts):
        columns[number] = Blobs(rows.data, starts[order, place], ends[order, place])
    return columns


def _lengths(records: Any, texts: list[int]) -> Ints:
    return np.column_stack([records[f"f{number}"] for number in texts])


def _places(records: Any, texts: list[int]) -> tuple[Ints, Ints]:
    lengths = _lengths(records, texts)
    ends = np.cumsum(lengths).reshape(lengths.shape)
    return ends - lengths, ends


def _read(file: Any, stretches: list[Ints]) -> Bytes:
    places = np.cumsum([0, *(end - start for start, end in stretches)])
    data = np.empty(places[-1], np.uint8)
    for (start, _), (first, stop) in zip(stretches, pairwise(places), strict=True):
        file.seek(start)
        file.readinto(data[first:stop])
    return data


@kernel
def _copy(source: Bytes, starts: Ints, ends: Ints, target: Bytes, places: Ints) -> None:
    for row in range(len(starts)):
        copy_bytes(source, starts[row], ends[row], target, places[row])
