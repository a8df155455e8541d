"""JSON Lines files as a topic: each file is a partition, whose offsets are line numbers."""

from contextlib import ExitStack
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from stream_ftrl.batches import NO_TIMESTAMP, Blobs, Bools, Bytes, Ints, Records
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.faults import MAX_RECORD_BYTES
from stream_ftrl.events.masks import WIDTH, first, newlines
from stream_ftrl.files.opening import READ_ERRORS, open_lines
from stream_ftrl.kernels import kernel

BLOCK_BYTES = 4 * 2**20
_NEWLINE = ord("\n")
_BLANK = b" \t\r\xef\xbb\xbf"  # a byte-order mark too


class LineSource:
    def __init__(
        self, name: str, lines: BufferedIOBase, eager: bool = False, block: int = BLOCK_BYTES
    ) -> None:
        """An eager source gives what has arrived, as suits a pipe, and does not wait for more."""
        self.name, self._lines, self._block_bytes = name, lines, block
        self._eager = eager
        self.positions: Ints = np.ones(1, np.int64)
        self.exhausted: Bools = np.zeros(1, np.bool_)

    def read(self) -> Records:
        try:
            data = self._block()
        except READ_ERRORS as error:
            raise StreamFtrlError(f"cannot read {self.name}: {error}") from None
        self.exhausted[0] = not len(data)
        if not len(data):
            return Records.none()
        ends = _line_ends(data)
        starts = np.concatenate([[0], ends[:-1] + 1])
        numbers = self.positions + np.arange(len(ends))
        self.positions += len(ends)
        filled = data[starts] == ord("{")
        for row in np.flatnonzero(~filled).tolist():
            filled[row] = bool(data[starts[row] : ends[row]].tobytes().strip(_BLANK))
        zeros = np.zeros_like(numbers)
        lines = Blobs(data, starts, ends)
        records = Records(zeros, numbers, zeros + NO_TIMESTAMP, Blobs.blank(len(ends)), lines)
        return records if filled.all() else records.take(filled)

    def _block(self) -> Bytes:
        """Whole lines. Of one that is far too long, only enough is kept to refuse it."""
        block = np.empty(self._block_bytes + MAX_RECORD_BYTES + 2, np.uint8)
        if self._eager:  # `readinto1` would wait for more than what is buffered
            arrived = self._lines.read1(self._block_bytes)
            block[: (size := len(arrived))] = np.frombuffer(arrived, np.uint8)
        else:
            size = self._lines.readinto(block[: self._block_bytes].data)
        if size and block[size - 1] != _NEWLINE:
            tail = rest = self._lines.readline(MAX_RECORD_BYTES + 1)
            while rest and not rest.endswith(b"\n"):
                rest = self._lines.readline(BLOCK_BYTES)
            tail = tail.removesuffix(b"\n") + b"\n"
            block[size : (size := size + len(tail))] = np.frombuffer(tail, np.uint8)
        block.flags.writeable = False
        return block[:size]


class FileSource:
    def __init__(self, *paths: Path) -> None:
        self.name, self._closing = ", ".join(map(str, paths)), ExitStack()
        self._files, self._sources, block = [], [], max(BLOCK_BYTES // len(paths), 2**16)
        with ExitStack() as stack:
            for path in paths:
                raw, lines = open_lines(path, stack)
                self._files.append(raw)
                self._sources.append(LineSource(str(path), lines, block=block))
            self._closing = stack.pop_all()
        self.numbers, self._size = np.arange(len(paths)), sum(path.stat().st_size for path in paths)
        self.positions, self.exhausted = (
            np.ones(len(paths), np.int64),
            np.zeros(len(paths), np.bool_),
        )
        self._wanted = ~self.exhausted

    @property
    def progress(self) -> float | None:
        return sum(file.tell() for file in self._files) / self._size if self._size else None

    def place(self, partition: int, offset: int) -> str:
        return f"{self._sources[partition].name}, line {offset}"

    def throttle(self, queued: Ints, blocking: Bools) -> None:
        self._wanted = blocking | (queued < 1000 // len(queued))

    def read(self, _patience: float) -> Records:
        parts = []
        for number in np.flatnonzero(self._wanted & ~self.exhausted).tolist():
            source = self._sources[number]
            parts.append(source.read())
            parts[-1].partitions[:] = number
            self.positions[number], self.exhausted[number] = (
                source.positions[0],
                source.exhausted[0],
            )
        return parts[0] if len(parts) == 1 else Records.joined([Records.none(), *parts])

    def close(self) -> None:
        self._closing.close()


def _line_ends(data: Bytes) -> Ints:
    ends = np.empty(len(data) // 32, np.int64)
    if (count := _find_line_ends(data, ends)) > len(ends):
        _find_line_ends(data, ends := np.empty(count, np.int64))
    return ends[:count]


@kernel
def _find_line_ends(data: Bytes, ends: Ints) -> int:
    """Returns how many there are, even if `ends` has no room for them."""
    count = 0
    for at in range(0, len(data), WIDTH):
        marks = newlines(data, at) if at + WIDTH <= len(data) else 0
        for place in range(len(data) - at if at + WIDTH > len(data) else 0):
            marks |= (data[at + place] == _NEWLINE) << place
        while marks:
            if count < len(ends):
                ends[count] = at + first(marks)
            count, marks = count + 1, marks & marks - 1
    return count
