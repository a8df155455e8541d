"""The records of the examples topic: examples, and marks that say how far a partition has got."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from stream_ftrl.batches import Blobs, Bools, Examples
from stream_ftrl.errors import NewerFormatError
from stream_ftrl.metrics.outcomes import Problem
from stream_ftrl.sources.schemas.describing import Description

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


class _StoredProblem(msgspec.Struct):
    reason: str
    detail: str


class _MarkBody(msgspec.Struct):
    """The JSON after a mark's header, less the members that list the stored fields."""

    problem: _StoredProblem | None = None


class _MarkSchemas(msgspec.Struct):
    schemas: list[Description] = []


def example_frames(examples: Examples, tag: int = WHOLE) -> Iterator[bytes]:
    """Yield each example's record: a header, and then its impression."""
    headers = _headers(
        examples.size,
        kind=examples.labels,
        item=tag,
        watermark=examples.watermarks,
        offset=examples.offsets,
        first=examples.weights,
        second=examples.draws,
    )
    size = HEADER.itemsize
    data, starts, ends = examples.values
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        yield headers[row * size : (row + 1) * size] + data.data[start:end]


def mark_frame(
    watermark: int, offset: int, item: int, due: float, covered: float, live: bool
) -> bytes:
    """Return a mark, which says that no later example of the partition is before `watermark`."""
    kind = LIVE_MARK if live else MARK
    return _headers(
        1, kind=kind, item=item, watermark=watermark, offset=offset, first=due, second=covered
    )


def mark_body(
    fields: msgspec.Struct | None, problem: Problem | None, schemas: Sequence[Description] = ()
) -> bytes:
    """Return what follows a mark's header: the stored fields, a problem and schemas, if any."""
    members = msgspec.structs.asdict(fields) if fields else {}
    if problem:
        members["problem"] = problem._asdict()
    if schemas:
        members["schemas"] = schemas
    return msgspec.json.encode(members) if members else b""


def fields_in_mark(value: bytes) -> bytes:
    """Return what follows a mark's header, or nothing for any other record."""
    is_mark = value.startswith(MAGIC) and len(value) > HEADER.itemsize and value[5] >= MARK
    return value[HEADER.itemsize :] if is_mark else b""


def problem_in_mark(value: bytes) -> Problem | None:
    """Return the problem that a mark reports, if it has one that can be read."""
    try:
        stored = msgspec.json.decode(fields_in_mark(value) or b"{}", type=_MarkBody).problem
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    return Problem(stored.reason, stored.detail) if stored else None


def schemas_in_mark(value: bytes) -> list[Description]:
    """Return the impressions' schemas that a mark lists, if it has any that can be read."""
    try:
        return msgspec.json.decode(fields_in_mark(value) or b"{}", type=_MarkSchemas).schemas
    except (msgspec.DecodeError, UnicodeDecodeError):
        return []


def read_headers(values: Blobs) -> tuple[Any, Bools]:
    """Return each record's header, and whether it has one."""
    headers = np.zeros(values.size, HEADER)
    whole = values.ends - values.starts >= HEADER.itemsize
    if whole.any():
        windows = np.lib.stride_tricks.sliding_window_view(values.data, HEADER.itemsize)
        headers[whole] = windows[values.starts[whole]].view(HEADER).ravel()
    framed = headers["magic"] == MAGIC
    if (newest := int(headers["format"][framed].max(initial=0))) > FORMAT:
        raise NewerFormatError("examples", newest, FORMAT)
    return headers, framed


def _headers(size: int, **columns: Any) -> bytes:
    headers = np.zeros(size, HEADER)
    headers["magic"] = MAGIC
    headers["format"] = FORMAT
    for name, column in columns.items():
        headers[name] = column
    return headers.tobytes()
