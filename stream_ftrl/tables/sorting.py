"""Puts rows of any width in order, in bounded memory.

A row waits until all that rank before it have come. So a table that is nearly in order flows
through memory. When too many wait, they go to a temporary file as a sorted run.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile, gettempdir
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stream_ftrl.batches import Ints
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.tables.columns import Array, blobs_of, texts_of

RUN_BYTES = 2**25
_BATCH_BYTES = 2**22
_READ_BYTES = 2**16  # from each run at a time, on average
_MOST_ROWS = 2**18


def sorted_by(rows: Ints, first: Array, second: Array) -> Ints:
    """Return the rows in the order of two keys, stably. NumPy's `lexsort` takes longer."""
    keys = pa.record_batch({"first": first, "second": second})
    order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names])
    return rows[np.asarray(order, np.uint64)]


class _Stored:
    """Texts in a file, which are sliced as an array of them is."""

    def __init__(self, texts: Array, file: IO[bytes]) -> None:
        blobs = blobs_of(texts).compact()
        self._file = file
        self._offsets = file.tell() + np.append(0, blobs.ends)
        file.write(blobs.data.data)
        file.flush()

    def __getitem__(self, rows: slice) -> Array:
        offsets = self._offsets[rows.start : rows.stop + 1]
        data = os.pread(self._file.fileno(), offsets[-1] - offsets[0], offsets[0])
        return texts_of(data, offsets - offsets[0])


class _Run(NamedTuple):
    ranks: Ints
    texts: Array

    def between(self, start: int, stop: int) -> "_Run":
        rows = slice(*self.ranks.searchsorted([start, stop]).tolist())
        return _Run(self.ranks[rows], self.texts[rows])


def _sorted(runs: list[_Run]) -> _Run:
    ranks = np.concatenate([run.ranks for run in runs])
    texts = pa.concat_arrays([run.texts for run in runs]) if len(runs) > 1 else runs[0].texts
    order = ranks.argsort()
    return _Run(ranks[order], texts.take(order))


def by_rank(batches: Iterable[Array], ranks: Ints) -> Iterator[Array]:
    """Yield the batches' texts in the order of their ranks, which are 0, 1, 2... in any order."""
    first_unread = np.minimum.accumulate(np.append(ranks, len(ranks))[::-1])[::-1]
    sizes = np.zeros(len(ranks), np.int32)
    held: list[_Run] = []
    stored: list[_Run] = []
    read = 0
    done = 0
    with ExitStack() as stack:
        file = None
        for texts in batches:
            run = _Run(ranks[read : read + len(texts)], texts)
            sizes[run.ranks] = blobs_of(texts).lengths
            held.append(_sorted([run]))
            read += len(texts)
            # Rows leave about as fast as they come, so that reading and learning overlap.
            enough = done + len(texts) if read < len(ranks) else read
            while done < min(first_unread[read], enough):
                ready = sizes[done : min(first_unread[read], done + _MOST_ROWS)].cumsum()
                most_bytes = max(_BATCH_BYTES, _READ_BYTES * len(stored))
                stop = done + max(1, int(ready.searchsorted(most_bytes, "right")))
                yield _sorted([each.between(done, stop) for each in held + stored]).texts
                done = stop
            held = [each for each in held if each.ranks[-1] >= done]
            stored = [each for each in stored if each.ranks[-1] >= done]
            if sum(each.texts.nbytes for each in held) > RUN_BYTES:
                run = _sorted([each.between(done, len(ranks)) for each in held])
                try:
                    file = file or stack.enter_context(TemporaryFile())  # it ends with the process
                    stored.append(_Run(run.ranks, _Stored(run.texts, file)))
                except OSError as error:
                    cause = f"no room to sort the table in {gettempdir()}: {error.strerror}"
                    raise StreamFtrlError(f"{cause}. Check TMPDIR.") from None
                held = []
