"""Goes through all partitions' settled records in the order in which they leave, and takes none.

With P partitions, the cursor of partition p is at place P + p. Each place below P has the earlier
of those at twice it and the next, so a step takes log P comparisons, and not P.
"""

from typing import Any

import numpy as np

from stream_ftrl.join.partitions import FOREVER, Lists
from stream_ftrl.kernels import inline, prefetch

WINNER = 1
"""The place of the earliest cursor. Its clock is FOREVER once no record is left."""
_CURSOR = np.dtype([(name, "i8") for name in ("watermark", "partition", "node", "left")])


def new(partitions: int) -> Any:
    cursors = np.zeros(2 * max(partitions, 1), _CURSOR)
    cursors["watermark"] = FOREVER
    return cursors


@inline
def begin(cursors: Any, lists: Lists) -> None:
    for number, partition in enumerate(lists.partitions):
        cursor = cursors[len(lists.partitions) + number]
        cursor.partition = number
        _point(cursor, lists, partition.head, partition.size - partition.pending)
    for place in range(len(lists.partitions) - 1, 0, -1):
        _play(cursors, place)


@inline
def advance(cursors: Any, lists: Lists) -> None:
    place = len(lists.partitions) + cursors[WINNER].partition
    cursor = cursors[place]
    _point(cursor, lists, lists.nodes[cursor.node].next, cursor.left - 1)
    while place > WINNER:
        place //= 2
        _play(cursors, place)


@inline
def _point(cursor: Any, lists: Lists, node: int, left: int) -> None:
    cursor.node, cursor.left = node, left
    cursor.watermark = lists.nodes[node].watermark if left else FOREVER
    if left > 1:
        prefetch(lists.nodes, lists.nodes[node].next)
        prefetch(lists.nodes, lists.nodes[node].next + 1)  # a node ends in the next cache line


@inline
def _play(cursors: Any, place: int) -> None:
    one, other = cursors[2 * place], cursors[2 * place + 1]
    other_wins = (other.watermark, other.partition) < (one.watermark, one.partition)
    cursors[place] = cursors[2 * place + other_wins]
