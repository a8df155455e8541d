"""Queues the records of one topic that are read and not yet used, and gives each its watermark.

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

Records are nodes of one linked list for each partition, and leave from its head. Nodes and bytes
are only appended. Once a buffer is full, those that are still queued move to a new one.
"""

from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import (
    ALL_TIME,
    Blobs,
    Bools,
    BufferPool,
    Bytes,
    Events,
    Ints,
    Records,
    Span,
)
from stream_ftrl.kernels import copy_bytes, inline, kernel, subroutine

NEVER = ALL_TIME.start
"""A time before all others."""
FOREVER = ALL_TIME.stop
"""A time after all others."""
NONE = -1
"""In place of an index or an offset."""
LONGEST_RUN = 12_000
"""The most records of one partition that are read after a jump, to see whether they return."""
# The rows that `saved` gives after the offsets, by the column into which each is restored.
_SAVED_COLUMNS = ("watermark", "frozen_to", "granted", "counted_to", "resume_item")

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
        ("key_start", "i8"),
        ("value_start", "i8"),  # the key ends here
        ("value_end", "i8"),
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
            "pending",
            "position",  # the next offset to read
            # The watermark.
            "watermark",
            "frozen_to",  # the watermark stands still before this offset
            "taken_watermark",  # these two as they were at the last record that left
            "taken_frozen_to",
            # The search for a return from a jump.
            "searched",  # how many pending records were searched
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
            "emit_from",  # those before this offset and item were released by another process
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
    start: int
    """What a partition's first record jumps from. FOREVER at the opening of the log."""


class Partitions:
    """The queues of one topic. It has no partitions until `extend` is called.

    `runs` is how many records all partitions together may read ahead after jumps.
    """

    def __init__(self, lookahead: int, grace: int = 0, runs: int = 0, start: int = FOREVER) -> None:
        self.lists = Lists(
            nodes=np.empty(0, NODE),
            partitions=np.zeros(0, PARTITION),
            lookahead=lookahead,
            grace=grace,
            run=0,
            start=start,
        )
        self._runs = runs
        self._bytes = np.empty(0, np.uint8)
        self._nodes_used = 0
        self._bytes_used = 0
        self._node_pool = BufferPool(NODE)
        self._byte_pool = BufferPool(np.uint8)

    @property
    def table(self) -> Any:
        """A row of PARTITION for each partition."""
        return self.lists.partitions

    @property
    def size(self) -> int:
        """How many records are queued, settled or pending."""
        return int(self.table["size"].sum())

    @property
    def bytes(self) -> int:
        """How much of the buffers is filled, with the records that left since the last move."""
        return self._nodes_used * NODE.itemsize + self._bytes_used

    def extend(self, offsets: Ints) -> None:
        """Add the partitions that are new. `offsets` has a start for every partition."""
        new = np.zeros(max(len(offsets) - len(self.table), 0), PARTITION)
        new[["head", "tail", "first_pending", "older_end", "newer_end", "last_queued"]] = NONE
        new[["watermark", "taken_watermark", "frontier", "granted", "believed"]] = NEVER
        new["position"] = offsets[len(self.table) :]
        table = np.concatenate([self.table, new])
        run = min(LONGEST_RUN, self._runs // max(len(table), 1))
        self.lists = self.lists._replace(partitions=table, run=run)

    def push(self, records: Records, events: Events) -> None:
        """Queue the valid records. Their bytes are copied, so a batch is not kept alive."""
        sizes = ((blobs.ends - blobs.starts).sum() for blobs in (records.keys, records.values))
        self._reserve(records.size, int(sum(sizes)))
        self._nodes_used, self._bytes_used = _push(
            self.lists, self._bytes, self._nodes_used, self._bytes_used, records, events
        )

    def finish(self, complete: Bools) -> None:
        """Say which partitions have no more to come, ever."""
        self.table["finished"] |= complete

    def believe(self, read_through: Bools, now: int) -> None:
        """Say which partitions have no more for now. Their jumps up to `now` then need no run."""
        self.table["believed"][read_through] = now

    def advance(self, positions: Ints) -> None:
        """Say how far each partition is read. Transaction markers take offsets too."""
        known = self.table["position"][: len(positions)]  # a partition may have been added since
        np.maximum(known, positions, out=known)

    def refresh(self, idle_until: int) -> None:
        """Settle what idle and finished partitions allow, and set every frontier.

        An idle partition is taken to be complete up to the time `idle_until`.
        """
        _refresh(self.lists, idle_until)

    def next_watermark(self) -> int:
        """Return the least watermark that a record not yet taken can have."""
        return int(self._settled_watermarks(self.table["frontier"]).min(initial=FOREVER))

    def short(self) -> Bools:
        """Return which partitions are not read far enough for the earliest record to leave."""
        table = self.table
        heads = np.append(self._settled_watermarks(FOREVER), FOREVER)
        wins_ties = np.arange(len(table)) < heads.argmin()
        short: Bools = (table["watermark"] < heads.min() + wins_ties) & (table["finished"] == 0)
        return short

    def not_past(self, time: int) -> Bools:
        """Return which partitions are unfinished and not read past a time. With NEVER, none is."""
        behind: Bools = (self.table["watermark"] <= time) & (self.table["finished"] == 0)
        return behind & (time != NEVER)

    def resume_offsets(self) -> Ints:
        """Return the offsets at which reading goes on after a restore. What waits is read again."""
        return self._heads("offset", self.table["size"] > 0, self.table["position"])

    def resume_items(self) -> Ints:
        """Return how many items of the slate at each of the `resume_offsets` have left."""
        table = self.table
        not_read_again = table["position"] <= table["resume_offset"]
        return self._heads("item", table["size"] > 0, table["resume_item"] * not_read_again)

    def saved(self) -> Ints:
        """Return what a checkpoint stores: each partition as it was when its last record left."""
        table = self.table
        return np.stack(
            [
                self.resume_offsets(),
                table["taken_watermark"],
                table["taken_frozen_to"],
                table["granted"],
                np.maximum(table["counted_to"], table["position"]),
                self.resume_items(),
            ]
        )

    def restore(self, saved: Ints) -> None:
        """Add the partitions of a checkpoint, with empty queues."""
        offsets, *columns = saved
        self.extend(offsets)
        table = self.table
        for name, column in zip(_SAVED_COLUMNS, columns, strict=False):  # old formats have fewer
            table[name] = column
        table["resume_offset"] = offsets
        table["taken_watermark"] = table["watermark"]
        table["taken_frozen_to"] = table["frozen_to"]

    def count_within(self, span: Span) -> int:
        """Count the queued records with a watermark in the span. Pending ones go by their time."""
        return _count_within(self.lists, span.start, span.stop)

    def blobs(self, nodes: Any) -> tuple[Blobs, Blobs]:
        """Return the keys and the values of these nodes, without a copy.

        They stay valid: no byte is overwritten while a view of it lives.
        """
        data = self._bytes.view()
        data.flags.writeable = False
        value_starts = nodes["value_start"].copy()
        keys = Blobs(data, nodes["key_start"].copy(), value_starts)
        values = Blobs(data, value_starts, nodes["value_end"].copy())
        return keys, values

    def _settled_watermarks(self, otherwise: Ints | int) -> Ints:
        """Return the watermark of each partition's head, or `otherwise` where none is settled."""
        return self._heads("watermark", self.table["size"] > self.table["pending"], otherwise)

    def _heads(self, column: str, where: Bools, otherwise: Ints | int) -> Ints:
        """Return a column of the heads of the partitions in `where`, and `otherwise` elsewhere."""
        values = np.full(len(self.table), otherwise, np.int64)
        values[where] = self.lists.nodes[column][self.table["head"][where]]
        return values

    def _reserve(self, nodes: int, size: int) -> None:
        """Move the queued records to new buffers, unless this many more nodes and bytes fit."""
        old = self.lists
        old_bytes = self._bytes
        if self._nodes_used + nodes > len(old.nodes) or self._bytes_used + size > len(old_bytes):
            # Half as much again as is queued, and three such batches, so that moves are rare.
            buffer = self._node_pool.empty(3 * self.size // 2 + 3 * nodes + 64)
            self.lists = old._replace(nodes=buffer)
            self._bytes = self._byte_pool.empty(3 * _live_bytes(old) // 2 + 3 * size + 4096)
            self._nodes_used, self._bytes_used = _move(old, old_bytes, self.lists, self._bytes)


# Taking records in order


@inline
def has_settled(partition: Any) -> bool:
    """Whether the partition's head has its watermark."""
    return bool(partition.size > partition.pending)


@inline
def earliest(lists: Lists) -> int:
    """Return the partition whose settled head has the least watermark, or NONE.

    Among equals it is the first.
    """
    best = NONE
    least = FOREVER
    for number in range(len(lists.partitions)):
        partition = lists.partitions[number]
        head = np.uint64(partition.head)  # so that Numba does not test for a negative index
        if has_settled(partition) and lists.nodes[head].watermark < least:
            best = number
            least = lists.nodes[head].watermark
    return best


@inline
def take(lists: Lists, partition: Any) -> None:
    """Remove the partition's head from its queue. The node stays valid until the next push."""
    node = lists.nodes[partition.head]
    partition.taken_watermark = node.watermark
    partition.taken_frozen_to = node.frozen_to
    partition.head = node.next
    partition.size -= 1


@inline
def frontier_of(partition: Any, trust_idle: bool) -> int:
    """Return the partition's frontier. What idleness has added counts only with `trust_idle`."""
    return int(partition.frontier if trust_idle or partition.finished else partition.watermark)


@inline
def least_frontier(lists: Lists, trust_idle: bool) -> tuple[int, int]:
    """Return the least frontier, and the first partition that has it.

    No record to come sorts before this pair.
    """
    least = FOREVER
    first = 0
    for number in range(len(lists.partitions)):
        frontier = frontier_of(lists.partitions[number], trust_idle)
        if frontier < least:
            least = frontier
            first = number
    return least, first


@inline
def is_before_unread(watermark: int, partition: int, least: tuple[int, int]) -> bool:
    """Whether a settled record sorts before all that are still to come, by `least_frontier`."""
    frontier, first_there = least
    wins_ties = partition <= first_there
    return watermark < frontier + wins_ties


@subroutine
def count_settled(lists: Lists, first: int, last: int) -> int:
    """Count the settled records with a watermark from `first` to `last`, both included."""
    count = 0
    for partition in lists.partitions:
        at = partition.head
        for _ in range(partition.size - partition.pending):
            count += first <= lists.nodes[at].watermark <= last
            at = lists.nodes[at].next
    return count


@kernel
def _count_within(lists: Lists, start: int, stop: int) -> int:
    count = 0
    for partition in lists.partitions:
        at = partition.head
        for _ in range(partition.size):
            count += start <= lists.nodes[at].watermark < stop
            at = lists.nodes[at].next
    return count


# Queueing records, and settling their watermarks


@kernel
def _push(
    lists: Lists, data: Bytes, used: int, size: int, records: Records, events: Events
) -> tuple[int, int]:
    """Append the valid records after `used` nodes and `size` bytes, and return both anew."""
    keys = records.keys
    values = records.values
    for row in range(len(records.offsets)):
        number = records.partitions[row]
        offset = records.offsets[row]
        item = events.items[row]
        partition = lists.partitions[number]
        partition.position = offset + 1
        left_before_restart = offset == partition.resume_offset and item < partition.resume_item
        if events.parse_errors[row] or left_before_restart:
            continue
        partition.last_queued = offset
        node = lists.nodes[used]
        node.id = events.ids[row]
        node.request = events.requests[row]
        node.partition = number
        node.offset = offset
        node.item = item
        node.time = events.times[row]
        node.watermark = node.time
        node.next = NONE
        node.key_start = size
        node.value_start = copy_bytes(keys.data, keys.starts[row], keys.ends[row], data, size)
        size = copy_bytes(values.data, values.starts[row], values.ends[row], data, node.value_start)
        node.value_end = size
        _append(lists, partition, used)
        used += 1
        while partition.pending >= lists.lookahead:
            if not _settle(lists, partition, NEVER, False):
                break
    return used, size


@inline
def _append(lists: Lists, partition: Any, at: int) -> None:
    """Link a node to the tail of the partition's list, as a pending record."""
    if partition.size:
        lists.nodes[partition.tail].next = at
    else:
        partition.head = at
    if not partition.pending:
        partition.first_pending = at
    partition.tail = at
    partition.size += 1
    partition.pending += 1


@kernel
def _refresh(lists: Lists, idle_until: int) -> None:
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
            if not _settle(lists, partition, believed, idle or finished):
                break
        partition.frontier = FOREVER if finished else partition.watermark
        if idle:
            until = min(idle_until, _least_pending(lists, partition, partition.pending))
            partition.frontier = max(partition.frontier, until)
            partition.granted = max(partition.granted, until)


@inline
def _settle(lists: Lists, partition: Any, believed: int, ended: bool) -> bool:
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
        cut_short = ended and partition.returning > 0 and partition.pending < lists.run
        if returned or (cut_short and not opening):
            partition.frozen_to = partition.return_offset
            if opening:
                partition.watermark = partition.return_time
        elif partition.pending < lists.run and watermark > believed:
            return False
        partition.searched = 0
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


@subroutine
def _returns(lists: Lists, partition: Any, jump: int, opening: bool) -> bool:
    """Whether the run after a jump to this time comes back to the old time.

    The search goes on where the last call left it.
    """
    while partition.searched < min(partition.pending, lists.run):
        if partition.searched:
            at = lists.nodes[partition.last_searched].next
        else:
            at = partition.first_pending
            partition.returning = 0
            partition.returned = 0
        partition.last_searched = at
        partition.searched += 1
        node = lists.nodes[at]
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


# Moving to new buffers


@kernel
def _live_bytes(lists: Lists) -> int:
    """Return the size of the queued records' keys and values."""
    size = 0
    for partition in lists.partitions:
        at = partition.head
        for _ in range(partition.size):
            size += lists.nodes[at].value_end - lists.nodes[at].key_start
            at = lists.nodes[at].next
    return size


@kernel
def _move(old: Lists, old_data: Bytes, new: Lists, data: Bytes) -> tuple[int, int]:
    """Copy the queued records to new buffers, and return how many nodes and bytes they fill.

    Each partition's records then stand together. Both lists have the same table of partitions.
    """
    used = 0
    size = 0
    for partition in new.partitions:
        at = partition.head
        partition.head = used
        for _ in range(partition.size):
            new.nodes[used] = old.nodes[at]
            node = new.nodes[used]
            at = old.nodes[at].next
            used += 1
            shift = size - node.key_start
            size = copy_bytes(old_data, node.key_start, node.value_end, data, size)
            node.key_start += shift
            node.value_start += shift
            node.value_end = size
            node.next = used
        partition.tail = used - 1
        partition.first_pending = used - partition.pending
        partition.last_searched = partition.first_pending + partition.searched - 1
    return used, size
