"""Copies chosen records of several batches into one buffer, with each slate's item made whole."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Blobs, Bytes, Ints, Records
from stream_ftrl.kernels import WIDTH, copy_bytes, kernel


class Pick(NamedTuple):
    """Some records of one batch, and the row that each is to have."""

    records: Records
    rows: Ints
    targets: Ints


def gather(picks: Iterable[Pick], sizes: Ints) -> tuple[Blobs, Blobs]:
    """Return the picked keys and values. `sizes` has the `Records.sizes` of each target."""
    ends = np.cumsum(sizes)
    starts = ends - sizes
    data = np.empty(int(sizes.sum()) + WIDTH, np.uint8)  # so that SIMD loads may pass the end
    data[-WIDTH:] = 0
    key_ends = starts.copy()
    filled_to = starts.copy()
    for records, rows, targets in picks:
        if len(records.keys.data):
            _append(records.keys, rows, targets, data, filled_to)
            key_ends[targets] = filled_to[targets]
        for piece in records.pieces:
            _append(piece, rows, targets, data, filled_to)
    data.flags.writeable = False
    return Blobs(data, starts, key_ends), Blobs(data, key_ends, ends)


def copied(records: Records) -> Records:
    """Return the records in a buffer of their own, with each item's context written around it."""
    rows = np.arange(records.size)
    keys, values = gather([Pick(records, rows, rows)], records.sizes)
    return records._replace(keys=keys, values=values, context=None)


def whole(records: Records) -> Records:
    """Return records whose values are whole. Only a slate's items are copied for that."""
    return records if records.context is None else copied(records)


@kernel
def _append(strings: Blobs, rows: Ints, targets: Ints, out: Bytes, filled_to: Ints) -> None:
    """Append the string of each row to what its target has so far."""
    for number, row in enumerate(rows):
        target = targets[number]
        start = strings.starts[row]
        end = strings.ends[row]
        filled_to[target] = copy_bytes(strings.data, start, end, out, filled_to[target])
