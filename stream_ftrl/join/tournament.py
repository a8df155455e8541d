"""Goes through all partitions' settled records in the order in which they leave, and takes none.

The outage tests use it to look at the impressions that wait. Each partition has a cursor, and the
cursors are the leaves of a tournament tree, which is kept in an array. With P partitions, that of
partition p has the index P + p. Each index i below P has a copy of the earlier of those at 2i and
2i + 1. So a step takes log P comparisons, and not P.
"""

from typing import Any

import numpy as np

from stream_ftrl.join.partitions import FOREVER, Lists
from stream_ftrl.kernels import inline, prefetch

WINNER = 1
"""The index of the earliest cursor. Its watermark is FOREVER once no record is left."""
_CURSOR = np.dtype(
    [
        ("watermark", "i8"),
        ("partition", "i8"),
        ("node", "i8"),
        ("left", "i8"),  # the partition's settled records from this node on
    ]
)


def new(partitions: int) -> Any:
    """Return the array for a tournament among this many partitions."""
    cursors = np.zeros(2 * max(partitions, 1), _CURSOR)
    cursors["watermark"] = FOREVER
    return cursors


@inline
def begin(cursors: Any, lists: Lists) -> None:
    """Point each cursor at its partition's head, and find the winner."""
    for number, partition in enumerate(lists.partitions):
        cursor = cursors[len(lists.partitions) + number]
        cursor.partition = number
        _point(cursor, lists, partition.head, partition.size - partition.pending)
    for index in range(len(lists.partitions) - 1, 0, -1):
        _play(cursors, index)


@inline
def advance(cursors: Any, lists: Lists) -> None:
    """Move the winner's cursor to its next record, and find the new winner."""
    index = len(lists.partitions) + cursors[WINNER].partition
    cursor = cursors[index]
    _point(cursor, lists, lists.nodes[cursor.node].next, cursor.left - 1)
    while index > WINNER:
        index //= 2
        _play(cursors, index)


@inline
def _point(cursor: Any, lists: Lists, node: int, left: int) -> None:
    """Set a cursor to a node, and start loading the node after it."""
    cursor.node = node
    cursor.left = left
    cursor.watermark = lists.nodes[node].watermark if left else FOREVER
    if left > 1:
        prefetch(lists.nodes, lists.nodes[node].next)
        prefetch(lists.nodes, lists.nodes[node].next + 1)  # a node ends in the next cache line


@inline
def _play(cursors: Any, index: int) -> None:
    """Copy the earlier of this index's two children to it."""
    one = cursors[2 * index]
    other = cursors[2 * index + 1]
    other_wins = (other.watermark, other.partition) < (one.watermark, one.partition)
    cursors[index] = cursors[2 * index + other_wins]
