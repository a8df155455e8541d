"""Gives each queued record of a partition its watermark.

A partition's *watermark* is the event time that it has reached. With t[i] the time of record i,

    watermark[i] = max(watermark[i - 1], min(t[i], ..., t[i + 3]))

So up to three records that are dated ahead move nothing. A record is *pending* until three more
follow it, or its partition is idle or finished. Then it is *settled*: it has its watermark, and
may leave. A partition's *frontier* is the least watermark that a record still unsettled can get.

A producer with a wrong clock may write many records that are dated ahead. So a *jump*, by more than
the grace, stays pending for a whole *run* of records. If four in a row among them *return* to the
old time, the watermark stands still until the first of those. Otherwise the jump is *believed*.

A log's *opening* is a jump too. No old time is known there, so older records might just be late.
They are a return only once they are half of the records so far, and the watermark starts at them.

A partition is *idle* if it is read to its end, and has had no record of ours between the last two
looks at its end offset. Its frontier then moves on with the time, so that it holds up no other.
"""

from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import ALL_TIME
from stream_ftrl.kernels import inline, kernel, subroutine

NEVER = ALL_TIME.start
"""A time before all others."""
FOREVER = ALL_TIME.stop
"""A time after all others."""
NONE = -1
"""In place of an index or an offset."""

NODE = np.dtype(
    [
        ("id", "u8"),
        ("request", "u8"),
        ("partition", "i8"),
        ("offset", "i8"),
        ("item", "i8"),  # its number in its slate
        ("time", "i8"),
        ("watermark", "i8"),  # its time, while it is pending
        ("frozen_to", "i8"),  # its partition's, when it was settled
        ("next", "i8"),
        ("batch", "i8"),  # its number in `HeldBatches`
        ("row", "i8"),
        ("size", "i4"),  # the bytes of its key and whole value, if those are held
        ("has_key", "i4"),
    ]
)
PARTITION = np.dtype(
    [
        (name, "i8")
        for name in (
            # The list: settled nodes, and then pending ones.
            "head",
            "tail",
            "first_pending",
            "size",
            "bytes",  # the nodes' own, and their sizes
            "pending",
            "position",  # the next offset to read
            # The watermark.
            "watermark",
            "frozen_to",  # the watermark stands still before this offset
            "taken_watermark",  # these two as they were at the last record that left
            "taken_frozen_to",
            # The search for a return from a jump.
            "searched",  # how many pending records were searched
            "searched_bytes",
            "last_searched",
            "returning",  # how many of the last of them have returned
            "return_offset",  # the first of those
            "return_time",  # the least among those
            "returned",  # how many of all the searched have
            "believed",  # a jump to no later than this time needs no run
            # Idleness.
            "frontier",  # no record to come has a watermark before it
            "granted",  # the highest frontier that idleness has given
            "older_end",  # the end offset at the last look but one
            "newer_end",  # and at the last
            # Restarts.
            "counted_to",  # records before this offset were read once before a restart
            "emit_from",  # those before this offset and item were taken by another process
            "emit_from_item",
            "resume_offset",  # before a restart, the slate at this offset was taken up to this item
            "resume_item",
            # The end.
            "last_queued",  # the offset of the last record that was neither malformed nor filtered
            "finished",  # 1 if no more is to come, ever
        )
    ]
)


class Lists(NamedTuple):
    """What kernels see of `Partitions`."""

    nodes: Any
    partitions: Any
    lookahead: int
    """How many records in a row it takes to move a watermark."""
    grace: int
    run: int
    """How many records must stay after a jump. With 0, every jump is believed."""
    run_bytes: int
    """A run of large records ends sooner, once it has this many bytes."""
    start: int
    """What a partition's first record jumps from. FOREVER at the opening of the log."""


@kernel
def refresh_frontiers(lists: Lists, idle_until: int) -> None:
    """Settle what idle and finished partitions allow, and set every frontier."""
    for partition in lists.partitions:
        finished = partition.finished > 0
        read_through = 0 <= partition.newer_end <= partition.position
        unused = partition.last_queued < partition.older_end  # it has grown by no record of ours
        idle = read_through and (partition.older_end == partition.newer_end or unused)
        believed = partition.believed
        if finished:
            believed = FOREVER
        elif read_through:  # a jump is believed once its time has come
            believed = max(believed, idle_until + lists.grace)
        while partition.pending and (
            finished
            or partition.pending >= lists.lookahead
            or (idle and _least_pending(lists, partition, lists.lookahead) <= idle_until)
        ):
            if not settle(lists, partition, believed, idle or finished):
                break
        partition.frontier = FOREVER if finished else partition.watermark
        if idle:
            until = min(idle_until, _least_pending(lists, partition, partition.pending))
            partition.frontier = max(partition.frontier, until)
            partition.granted = max(partition.granted, until)


@inline
def settle(lists: Lists, partition: Any, believed: int, ended: bool) -> bool:
    """Give the oldest pending record its watermark. Return False if it is a jump still in doubt.

    A jump up to the time `believed` needs no whole run. A partition that has `ended`, if only for
    now, has returned if its very last record has.
    """
    node = lists.nodes[partition.first_pending]
    watermark = max(partition.watermark, _least_pending(lists, partition, lists.lookahead))
    before = lists.start if partition.watermark == NEVER else partition.watermark
    opening = before == FOREVER
    jumps = opening or watermark - lists.grace > before
    if node.offset >= partition.frozen_to and lists.run and jumps:
        returned = _returns(lists, partition, watermark, opening)
        is_unfinished = _is_run_open(lists, partition)
        cut_short = ended and partition.returning > 0 and is_unfinished
        if returned or (cut_short and not opening):
            partition.frozen_to = partition.return_offset
            if opening:
                partition.watermark = partition.return_time
        elif is_unfinished and watermark > believed:
            return False
        partition.searched = 0
        partition.searched_bytes = 0
    if node.offset >= partition.frozen_to:
        partition.watermark = watermark
    node.watermark = partition.watermark
    node.frozen_to = partition.frozen_to
    partition.first_pending = node.next
    partition.pending -= 1
    return True


@inline
def _least_pending(lists: Lists, partition: Any, most: int) -> int:
    """Return the least time among the first `most` pending records, or FOREVER if there is none."""
    least = FOREVER
    at = partition.first_pending
    for _ in range(min(partition.pending, most)):
        least = min(least, lists.nodes[at].time)
        at = lists.nodes[at].next
    return least


@inline
def _is_run_open(lists: Lists, partition: Any) -> bool:
    """Whether less than a whole run has been searched."""
    return bool(partition.searched < lists.run and partition.searched_bytes < lists.run_bytes)


@subroutine
def _returns(lists: Lists, partition: Any, jump: int, opening: bool) -> bool:
    """Whether the run after a jump to this time comes back to the old time.

    The search goes on where the last call left it.
    """
    while partition.searched < partition.pending and _is_run_open(lists, partition):
        if partition.searched:
            at = lists.nodes[partition.last_searched].next
        else:
            at = partition.first_pending
            partition.returning = 0
            partition.returned = 0
        partition.last_searched = at
        partition.searched += 1
        node = lists.nodes[at]
        partition.searched_bytes += node.size
        if partition.watermark - lists.grace <= node.time < jump - lists.grace:
            partition.returning += 1
            partition.returned += 1
        else:
            partition.returning = 0
        if partition.returning == 1:
            partition.return_offset = node.offset
            partition.return_time = node.time
        partition.return_time = min(partition.return_time, node.time)
        outnumbered = opening and 2 * partition.returned < partition.searched
        if partition.returning >= lists.lookahead and not outnumbered:
            return True
    return False
