"""A JSON Lines file as a topic of one partition, whose offsets are line numbers."""

import gzip
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from stream_ftrl.batches import NO_TIMESTAMP, Blobs, Bools, Bytes, Ints, Records
from stream_ftrl.errors import SettingsError, StreamFtrlError
from stream_ftrl.events.faults import MAX_RECORD_BYTES
from stream_ftrl.events.masks import WIDTH, first, newlines
from stream_ftrl.kernels import kernel

BLOCK_BYTES = 4 * 2**20
_BLANK = b" \t\r\xef\xbb\xbf"  # a byte-order mark too


class LineSource:
    def __init__(self, name: str, lines: BufferedIOBase, eager: bool = False) -> None:
        """An eager source gives what has arrived, as suits a pipe, and does not wait for more."""
        self.name, self._lines = name, lines
        self._read = lines.read1 if eager else lines.read
        self.positions: Ints = np.ones(1, np.int64)
        self.exhausted: Bools = np.zeros(1, np.bool_)

    def place(self, _partition: int, offset: int) -> str:
        return f"{self.name}, line {offset}"

    def throttle(self, _queued: Ints, _hungry: Bools) -> None:
        """One partition is read or it is not."""

    def read(self, _patience: float) -> Records:
        try:
            block = self._block()
        except (OSError, EOFError, zlib.error) as error:
            raise StreamFtrlError(f"cannot read {self.name}: {error}") from None
        self.exhausted[0] = not block
        if not block:
            return Records.none()
        data = np.frombuffer(block, np.uint8)
        ends = _line_ends(data)
        starts = np.concatenate([[0], ends[:-1] + 1])
        numbers = self.positions + np.arange(len(ends))
        self.positions += len(ends)
        filled = data[starts] == ord("{")
        for row in np.flatnonzero(~filled).tolist():
            filled[row] = bool(block[starts[row] : ends[row]].strip(_BLANK))
        zeros = np.zeros_like(numbers)
        lines = Blobs(data, starts, ends)
        return Records(zeros, numbers, zeros + NO_TIMESTAMP, Blobs.blank(len(ends)), lines).take(
            filled
        )

    def _block(self) -> bytes:
        """Whole lines. Of one that is far too long, only enough is kept to refuse it."""
        head = self._read(BLOCK_BYTES)
        if not head or head.endswith(b"\n"):
            return head
        tail = rest = self._lines.readline(MAX_RECORD_BYTES + 1)
        while rest and not rest.endswith(b"\n"):
            rest = self._lines.readline(BLOCK_BYTES)
        return b"".join((head, tail.removesuffix(b"\n"), b"\n"))


class FileSource(LineSource):
    def __init__(self, path: Path) -> None:
        try:
            self._file = path.open("rb")
        except OSError as error:
            raise SettingsError(f"cannot read {path}: {error.strerror}") from None
        self._size = path.stat().st_size
        super().__init__(
            str(path), gzip.GzipFile(fileobj=self._file) if path.suffix == ".gz" else self._file
        )

    @property
    def progress(self) -> float | None:
        return self._file.tell() / self._size if self._size else None

    def close(self) -> None:
        self._file.close()


@kernel
def _line_ends(data: Bytes) -> Ints:
    ends, whole = [], len(data) - len(data) % WIDTH
    for at in range(0, whole, WIDTH):
        marks = newlines(data, at)
        while marks:
            ends.append(at + first(marks))
            marks &= marks - 1
    ends.extend([at for at in range(whole, len(data)) if data[at] == ord("\n")])
    return np.array(ends)
