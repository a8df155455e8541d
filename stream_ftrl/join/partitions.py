"""The records of one topic that are read and not yet used, and each partition's clock.

    clock[i] = max(clock[i - 1], min(t[i], ..., t[i + 3]))

So a record is *pending* until three more follow it, and up to three records that are dated ahead
move nothing. A *jump*, by more than the grace, stays pending for a whole run of records. If four in
a row among them return to the old time, the clock stands still until the first of those.

A log's *opening* is a jump too. No old time is known there, so older records might just be late.
They are a return only once they are half of the records so far, and the clock then starts at them.

Records are nodes of one linked list for each partition, and leave from its head.
"""

from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Blobs, Bools, BufferPool, Bytes, Events, Ints, Records, Span
from stream_ftrl.kernels import copy_bytes, inline, kernel, subroutine

NEVER, FOREVER = Span()
NONE = -1
LONGEST_RUN = 12_000
_SAVED_COLUMNS = ("watermark", "frozen_to", "granted", "counted_to", "resume_item")

NODE = np.dtype(
    [("id", "u8"), ("request", "u8")]
    + [
        (name, "i8")
        for name in ("partition", "offset", "item", "time", "watermark", "frozen_to", "next")
    ]
    + [(name, "i8") for name in ("key_start", "value_start", "value_end")]
)
PARTITION = np.dtype(
    [
        (name, "i8")
        for name in (
            "head",
            "tail",
            "first_pending",
            "size",
            "pending",
            "position",  # the next offset to read
            "watermark",
            "frozen_to",  # the clock stands still before this offset
            "taken_watermark",  # these two as they were at the last record that left
            "taken_frozen_to",
            "searched",  # pending records that were searched for a return from a jump
            "last_searched",
            "returning",  # how many of the last of them have returned
            "return_offset",
            "return_time",  # the least among those
            "returned",  # how many of all the searched have
            "believed",  # a jump to no later than this time needs no run
            "frontier",  # no record to come has a clock before it
            "granted",  # the highest frontier that idleness has given
            "older_end",
            "newer_end",
            "counted_to",  # records before this offset were read once before a restart
            "emit_from",  # those before this one were released by another process
            "emit_from_item",
            "resume_offset",  # before a restart, this slate was taken up to the next field
            "resume_item",
            "last_queued",  # the offset of the last record that was neither malformed nor filtered
            "finished",
        )
    ]
)


class Lists(NamedTuple):
    """What kernels see."""

    nodes: Any
    partitions: Any
    lookahead: int
    grace: int
    run: int
    """How many records must stay after a jump. With 0, every jump is believed."""
    start: int
    """What a partition's first record jumps from. FOREVER at the opening of the log."""


class Partitions:
    def __init__(self, lookahead: int, grace: int = 0, runs: int = 0, start: int = FOREVER) -> None:
        """`runs` is how many records all partitions together may read ahead after jumps."""
        self.lists = Lists(np.empty(0, NODE), np.zeros(0, PARTITION), lookahead, grace, 0, start)
        self._runs = runs
        self._bytes = np.empty(0, np.uint8)
        self._nodes_used = self._bytes_used = 0
        self._spare_nodes, self._spare_bytes = BufferPool(NODE), BufferPool(np.uint8)

    @property
    def table(self) -> Any:
        return self.lists.partitions

    @property
    def size(self) -> int:
        return int(self.table["size"].sum())

    @property
    def bytes(self) -> int:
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
        """Queue the sound records. Their bytes are copied, so a batch is not kept alive."""
        sizes = ((blobs.ends - blobs.starts).sum() for blobs in (records.keys, records.values))
        self._make_room(records.size, int(sum(sizes)))
        self._nodes_used, self._bytes_used = _push(
            self.lists, self._bytes, self._nodes_used, self._bytes_used, records, events
        )

    def finish(self, complete: Bools) -> None:
        """Say which partitions have no more to come, ever."""
        self.table["finished"] |= complete

    def believe(self, read_through: Bools, now: int) -> None:
        """Say which partitions have no more for now. Their jumps to the past are then believed."""
        self.table["believed"][read_through] = now

    def advance(self, positions: Ints) -> None:
        """Say how far each partition is read. Transaction markers take offsets too."""
        known = self.table["position"][: len(positions)]  # a partition may have been added since
        np.maximum(known, positions, out=known)

    def refresh(self, idle_until: int) -> None:
        """Settle what idle and finished partitions allow, and set every frontier."""
        _refresh(self.lists, idle_until)

    def next_watermark(self) -> int:
        """The least clock that a record not yet taken can have."""
        return int(self._settled_watermarks(self.table["frontier"]).min(initial=FOREVER))

    def short(self) -> Bools:
        """The partitions that are not read far enough for the earliest record to leave."""
        table, heads = self.table, np.append(self._settled_watermarks(FOREVER), FOREVER)
        oldest, among_equals = heads.min(), np.arange(len(table)) < heads.argmin()
        short: Bools = (table["watermark"] < oldest + among_equals) & (table["finished"] == 0)
        return short

    def resume_offsets(self) -> Ints:
        """Where reading goes on after a restore. What waits is read again."""
        return self._heads("offset", self.table["size"] > 0, self.table["position"])

    def resume_items(self) -> Ints:
        """How many items of the slate at each of those offsets have left."""
        unread = self.table["resume_item"] * (self.table["position"] <= self.table["resume_offset"])
        return self._heads("item", self.table["size"] > 0, unread)

    def saved(self) -> Ints:
        table = self.table
        counted = np.maximum(table["counted_to"], table["position"])
        columns = [table["taken_watermark"], table["taken_frozen_to"], table["granted"], counted]
        return np.stack([self.resume_offsets(), *columns, self.resume_items()])

    def restore(self, saved: Ints) -> None:
        offsets, *columns = saved
        self.extend(offsets)
        table = self.table
        for name, column in zip(_SAVED_COLUMNS, columns, strict=False):
            table[name] = column
        table["resume_offset"] = offsets
        table["taken_watermark"], table["taken_frozen_to"] = table["watermark"], table["frozen_to"]

    def count_within(self, span: Span) -> int:
        return _count_within(self.lists, *span)

    def blobs(self, nodes: Any) -> tuple[Blobs, Blobs]:
        """Keys and values. They stay valid: no byte is overwritten while a view of it lives."""
        data, middle = self._bytes.view(), nodes["value_start"].copy()
        data.flags.writeable = False
        keys = Blobs(data, nodes["key_start"].copy(), middle)
        return keys, Blobs(data, middle, nodes["value_end"].copy())

    def _settled_watermarks(self, otherwise: Ints | int) -> Ints:
        return self._heads("watermark", self.table["size"] > self.table["pending"], otherwise)

    def _heads(self, column: str, where: Bools, otherwise: Ints | int) -> Ints:
        values = np.full(len(self.table), otherwise, np.int64)
        values[where] = self.lists.nodes[column][self.table["head"][where]]
        return values

    def _make_room(self, nodes: int, size: int) -> None:
        old, old_bytes = self.lists, self._bytes
        if self._nodes_used + nodes > len(old.nodes) or self._bytes_used + size > len(old_bytes):
            room = self._spare_nodes.empty(3 * self.size // 2 + 3 * nodes + 64)
            self.lists = old._replace(nodes=room)
            self._bytes = self._spare_bytes.empty(3 * _live_bytes(old) // 2 + 3 * size + 4096)
            self._nodes_used, self._bytes_used = _move(old, old_bytes, self.lists, self._bytes)


@inline
def has_settled(partition: Any) -> bool:
    return bool(partition.size > partition.pending)


@inline
def earliest(lists: Lists) -> int:
    """The partition whose settled head has the least clock, the first among equals. Or NONE."""
    best, least = NONE, FOREVER
    for number in range(len(lists.partitions)):
        partition = lists.partitions[number]
        if has_settled(partition) and lists.nodes[np.uint64(partition.head)].watermark < least:
            best, least = number, lists.nodes[np.uint64(partition.head)].watermark
    return best


@inline
def take(lists: Lists, partition: Any) -> None:
    node = lists.nodes[partition.head]
    partition.taken_watermark, partition.taken_frozen_to = node.watermark, node.frozen_to
    partition.head, partition.size = node.next, partition.size - 1


@inline
def frontier_of(partition: Any, trust_idle: bool) -> int:
    return int(partition.frontier if trust_idle or partition.finished else partition.watermark)


@inline
def least_frontier(lists: Lists, trust_idle: bool) -> tuple[int, int]:
    """With the first partition that has it. No record to come sorts before this pair."""
    least, first = FOREVER, 0
    for number in range(len(lists.partitions)):
        if frontier_of(lists.partitions[number], trust_idle) < least:
            least, first = frontier_of(lists.partitions[number], trust_idle), number
    return least, first


@subroutine
def count_settled(lists: Lists, first: int, last: int) -> int:
    """The settled records with a clock from `first` to `last`, both included."""
    count = 0
    for partition in lists.partitions:
        at = partition.head
        for _ in range(partition.size - partition.pending):
            count, at = count + (first <= lists.nodes[at].watermark <= last), lists.nodes[at].next
    return count


@inline
def _least_pending(lists: Lists, partition: Any, most: int) -> int:
    least, at = FOREVER, partition.first_pending
    for _ in range(min(partition.pending, most)):
        least, at = min(least, lists.nodes[at].time), lists.nodes[at].next
    return least


@subroutine
def _returns(lists: Lists, partition: Any, jump: int, opening: bool) -> bool:
    """Whether the run after a jump comes back. The search goes on where the last call left it."""
    while partition.searched < min(partition.pending, lists.run):
        at = (
            lists.nodes[partition.last_searched].next
            if partition.searched
            else partition.first_pending
        )
        node = lists.nodes[at]
        back = partition.watermark - lists.grace <= node.time < jump - lists.grace
        partition.returning = partition.returning + 1 if back and partition.searched else int(back)
        partition.returned = (partition.returned if partition.searched else 0) + back
        partition.last_searched, partition.searched = at, partition.searched + 1
        if partition.returning == 1:
            partition.return_offset, partition.return_time = node.offset, node.time
        partition.return_time = min(partition.return_time, node.time)
        outnumbered = opening and 2 * partition.returned < partition.searched
        if partition.returning >= lists.lookahead and not outnumbered:
            return True
    return False


@inline
def _settle(lists: Lists, partition: Any, believed: int, ended: bool) -> bool:
    """Give the oldest pending record its clock, unless it is a jump that is still in doubt.

    A partition that has `ended`, if only for now, has returned if its very last record has.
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
    node.watermark, node.frozen_to = partition.watermark, partition.frozen_to
    partition.first_pending, partition.pending = node.next, partition.pending - 1
    return True


@kernel
def _push(
    lists: Lists, data: Bytes, used: int, size: int, records: Records, events: Events
) -> tuple[int, int]:
    keys, values = records.keys, records.values
    for row in range(len(records.offsets)):
        partition = lists.partitions[records.partitions[row]]
        partition.position = records.offsets[row] + 1
        if events.parse_errors[row] or (
            records.offsets[row] == partition.resume_offset
            and events.items[row] < partition.resume_item
        ):
            continue
        node = lists.nodes[used]
        node.item, partition.last_queued = events.items[row], records.offsets[row]
        node.id, node.request, node.time = events.ids[row], events.requests[row], events.times[row]
        node.partition, node.offset = records.partitions[row], records.offsets[row]
        node.watermark, node.next, node.key_start = node.time, NONE, size
        node.value_start = copy_bytes(keys.data, keys.starts[row], keys.ends[row], data, size)
        size = copy_bytes(values.data, values.starts[row], values.ends[row], data, node.value_start)
        node.value_end = size
        if partition.size:
            lists.nodes[partition.tail].next = used
        else:
            partition.head = used
        if not partition.pending:
            partition.first_pending = used
        partition.tail, used = used, used + 1
        partition.size += 1
        partition.pending += 1
        while partition.pending >= lists.lookahead and _settle(lists, partition, NEVER, False):
            pass
    return used, size


@kernel
def _refresh(lists: Lists, idle_until: int) -> None:
    for partition in lists.partitions:
        read_through = 0 <= partition.newer_end <= partition.position
        unused = partition.last_queued < partition.older_end  # it has grown by no record of ours
        idle = read_through and (partition.older_end == partition.newer_end or unused)
        believed = max(partition.believed, idle_until + lists.grace if read_through else NEVER)
        believed = FOREVER if partition.finished else believed
        while partition.pending and (
            partition.finished
            or partition.pending >= lists.lookahead
            or (idle and _least_pending(lists, partition, lists.lookahead) <= idle_until)
        ):
            if not _settle(lists, partition, believed, idle or partition.finished > 0):
                break
        partition.frontier = FOREVER if partition.finished else partition.watermark
        if idle:
            until = min(idle_until, _least_pending(lists, partition, partition.pending))
            partition.frontier = max(partition.frontier, until)
            partition.granted = max(partition.granted, until)


@kernel
def _live_bytes(lists: Lists) -> int:
    size = 0
    for partition in lists.partitions:
        at = partition.head
        for _ in range(partition.size):
            size += lists.nodes[at].value_end - lists.nodes[at].key_start
            at = lists.nodes[at].next
    return size


@kernel
def _count_within(lists: Lists, start: int, stop: int) -> int:
    count = 0
    for partition in lists.partitions:
        at = partition.head
        for _ in range(partition.size):
            count += start <= lists.nodes[at].watermark < stop
            at = lists.nodes[at].next
    return count


@kernel
def _move(old: Lists, old_data: Bytes, new: Lists, data: Bytes) -> tuple[int, int]:
    used = size = 0
    for partition in new.partitions:
        at, partition.head = partition.head, used
        for _ in range(partition.size):
            new.nodes[used] = old.nodes[at]
            node, at = new.nodes[used], old.nodes[at].next
            shift, used = size - node.key_start, used + 1
            size = copy_bytes(old_data, node.key_start, node.value_end, data, size)
            node.key_start += shift
            node.value_start += shift
            node.value_end, node.next = size, used
        partition.tail, partition.first_pending = used - 1, used - partition.pending
        partition.last_searched = partition.first_pending + partition.searched - 1
    return used, size
