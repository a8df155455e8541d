"""A queue in which hashed rows wait for a fixed lag: in memory up to a limit, and then in files."""

import pickle
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from tempfile import TemporaryFile
from typing import IO, Any, Generic, NamedTuple, Protocol, TypeVar

from stream_ftrl.batches import Ints
from stream_ftrl.errors import StreamFtrlError

_MOST_BYTES = 64 * 2**20  # of a queue in memory
_LEAST_FILE_BYTES = 2**26
_FILES = 8  # a file takes this part of the queue, so that few are open


class _Batch(Protocol):
    """What the queue needs of its rows, as `LabelledRows` has it."""

    @property
    def size(self) -> int: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def watermarks(self) -> Ints: ...

    def between(self, start: int, stop: int) -> Any: ...


Rows = TypeVar("Rows", bound=_Batch)


class _Held(NamedTuple):
    """What is left of a batch in memory."""

    rows: Any
    nbytes: int
    """Of the whole batch, whose arrays live as long as any of its rows."""


class _Spilled(NamedTuple):
    """A batch in a file."""

    file: IO[bytes]
    offset: int
    nbytes: int


class WaitingRows(Generic[Rows]):
    """Holds rows until `lag` has passed since their watermarks."""

    def __init__(self, lag: int) -> None:
        self.lag = lag
        self._batches = deque[_Held | _Spilled]()
        self._bytes = 0
        """Of all the batches, wherever they are."""
        self._spill = _Spill()

    def hold(self, rows: Rows) -> None:
        """Add rows to the end of the queue.

        A long queue goes to files altogether, since the part that fits would save little time.
        """
        if not rows.size:
            return
        self._bytes += rows.nbytes
        if self._bytes <= _MOST_BYTES or not self._batches:
            self._batches.append(_Held(rows, rows.nbytes))
            return
        try:
            self._batches.append(self._spill.write(rows, self._bytes // _FILES))
        except OSError as error:
            raise StreamFtrlError(
                f"cannot keep a window of examples in a temporary file ({error.strerror}). "
                "Set TMPDIR to a directory with more space, or pass --no-served."
            ) from None

    def due(self, now: int) -> Iterator[Rows]:
        """Take out the rows whose lag has ended before this time, at most a batch at a time."""
        while self._batches:
            oldest = self._batches[0]
            if isinstance(oldest, _Spilled):
                oldest = self._batches[0] = _Held(self._spill.read(oldest), oldest.nbytes)
            rows = oldest.rows
            count = int(rows.watermarks.searchsorted(now - self.lag))
            if not count:
                return
            if count < rows.size:
                self._batches[0] = oldest._replace(rows=rows.between(count, rows.size))
            else:
                self._batches.popleft()
                self._bytes -= oldest.nbytes
            yield rows.between(0, count)

    def close(self) -> None:
        self._spill.close()


class _Spill:
    """Temporary files of batches, which are read back in the order of writing."""

    def __init__(self) -> None:
        self._files = deque[IO[bytes]]()
        self._spare: IO[bytes] | None = None
        """A file that has been read. To write over it takes less time than to grow a new one."""
        self._end = 0
        """Of what has been written to the last file."""

    def write(self, rows: _Batch, file_bytes: int) -> _Spilled:
        """Append a batch to the last file, or to the next if that has so many bytes already."""
        if not self._files or self._end > max(_LEAST_FILE_BYTES, file_bytes):
            self._files.append(self._spare or TemporaryFile())  # noqa: SIM115
            self._spare = None
            self._end = 0
        file = self._files[-1]
        offset = file.seek(self._end)
        pickle.dump(rows, file, protocol=5)  # which copies no large array on the way
        file.flush()
        self._end = file.tell()
        return _Spilled(file, offset, rows.nbytes)

    def read(self, batch: _Spilled) -> Any:
        if self._files[0] is not batch.file:
            if self._spare:
                self._spare.close()
            self._spare = self._files.popleft()
        batch.file.seek(batch.offset)
        return pickle.load(batch.file)

    def close(self) -> None:
        for file in filter(None, (*self._files, self._spare)):
            with suppress(OSError):  # a write that failed is tried again
                file.close()
