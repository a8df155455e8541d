import numba
import numpy as np
import pytest

from stream_ftrl.batches import Blobs, Events, Records
from stream_ftrl.join.partitions import (
    WINNER,
    Partitions,
    advance_tournament,
    begin_tournament,
    new_tournament,
)
from stream_ftrl.join.watermarks import FOREVER


@numba.njit
def offsets_in_order(cursors, lists):
    offsets = []
    begin_tournament(cursors, lists)
    while cursors[WINNER].watermark != FOREVER:
        offsets.append(lists.nodes[cursors[WINNER].node].offset)
        advance_tournament(cursors, lists)
    return np.array(offsets)


@pytest.mark.parametrize("partitions", [0, 1, 2, 3, 7, 8, 200])
def test_settled_records_come_by_watermark_and_then_by_partition(partitions):
    rng, size = np.random.default_rng(partitions), 10 * partitions
    numbers = rng.integers(partitions or 1, size=size) // rng.integers(1, 3, size)  # uneven
    times, blank = np.sort(rng.integers(30, size=size)), Blobs.blank(size)
    queue = Partitions(lookahead=4)
    queue.extend(np.zeros(partitions, np.int64))
    records = Records(numbers, np.arange(size), times, blank, blank)
    queue.push(records, Events.blank(size)._replace(times=times))
    settled = [row for n in range(partitions) for row in np.flatnonzero(numbers == n)[:-3]]

    expected = sorted(settled, key=lambda row: (times[row], numbers[row]))
    assert offsets_in_order(new_tournament(partitions), queue.lists).tolist() == expected
