"""The records of the examples topic: examples, and marks that say how far a partition has got."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Examples
from stream_ftrl.errors import NewerFormatError

FORMAT = 1
MAGIC = b"sftx"
NEGATIVE, POSITIVE, MARK, LIVE_MARK = range(4)
WHOLE = 0
"""The tag of an example that was not trimmed."""
HEADER = np.dtype(
    [
        ("magic", "S4"),
        ("format", "u1"),
        ("kind", "u1"),
        ("item", "<u2"),  # an example's tag, or the items of a mark's slate that are done
        ("watermark", "<i8"),
        ("offset", "<i8"),  # in the impressions topic
        ("first", "<f8"),  # an example's weight, or a mark's share of the clicks newly due
        ("second", "<f8"),  # an example's draw, or a mark's share of the clicks newly covered
    ]
)


def example_frames(examples: Examples, tag: int = WHOLE) -> Iterator[bytes]:
    columns = (examples.watermarks, examples.offsets, examples.weights, examples.draws, tag)
    heads, size = _headers(examples.size, examples.labels, *columns), HEADER.itemsize
    data, starts, ends = examples.values
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        yield heads[row * size : (row + 1) * size] + data.data[start:end]


def mark_frame(
    watermark: int, offset: int, item: int, due: float, covered: float, live: bool
) -> bytes:
    """Return a mark, which says that no later example of the partition is before `watermark`."""
    return _headers(1, LIVE_MARK if live else MARK, watermark, offset, due, covered, item)


def fields_in_mark(value: bytes) -> bytes:
    """What follows a mark's header. Empty for any other record."""
    is_mark = value.startswith(MAGIC) and len(value) > HEADER.itemsize and value[5] >= MARK
    return value[HEADER.itemsize :] if is_mark else b""


def read_headers(values: Blobs) -> tuple[Any, Bools]:
    """Each record's header, and whether it has one."""
    headers = np.zeros(values.size, HEADER)
    whole = values.ends - values.starts >= HEADER.itemsize
    if whole.any():
        windows = np.lib.stride_tricks.sliding_window_view(values.data, HEADER.itemsize)
        headers[whole] = windows[values.starts[whole]].view(HEADER).ravel()
    framed = headers["magic"] == MAGIC
    if (newest := int(headers["format"][framed].max(initial=0))) > FORMAT:
        raise NewerFormatError("examples", newest, FORMAT)
    return headers, framed


def _headers(size: int, *columns: Any) -> bytes:
    headers = np.zeros(size, HEADER)
    headers["magic"], headers["format"] = MAGIC, FORMAT
    for name, column in zip(
        ("kind", "watermark", "offset", "first", "second", "item"), columns, strict=False
    ):
        headers[name] = column
    return headers.tobytes()
