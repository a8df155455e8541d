"""The records of one topic that are read and not yet used, and each partition's clock.

    clock[i] = max(clock[i - 1], min(t[i], ..., t[i + 3]))

So a record is *pending* until three more follow it, and up to three records that are dated ahead
move nothing. Records are nodes of one linked list for each partition, and leave from its head.
"""

from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Bytes, Events, Ints, Records, Span
from stream_ftrl.kernels import inline, kernel

NEVER, FOREVER = Span()
NONE = -1
BUSY_STEPS, REMEMBERED_STEPS = 24, 32

NODE = np.dtype(
    [("id", "u8"), ("request", "u8")]
    + [(name, "i8") for name in ("partition", "offset", "time", "clock", "steps", "next")]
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
            "clock",
            "steps",  # one bit for each recent clock step, set if it was small
            "taken_clock",  # these two as they were at the last record that left
            "taken_steps",
            "frontier",  # no record to come has a clock before it
            "granted",  # the highest frontier that idleness has given
            "older_end",
            "newer_end",
            "counted_to",  # records before this offset were read once before a restart
            "emit_from",  # those before this one were released by another process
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
    guarded: bool
    """Whether partitions can be busy."""


class Partitions:
    def __init__(self, lookahead: int, grace: int = 0, guarded: bool = False) -> None:
        self.lists = Lists(np.empty(0, NODE), np.zeros(0, PARTITION), lookahead, grace, guarded)
        self.outages = np.empty((0, 2), np.int64)
        self._bytes = np.empty(0, np.uint8)
        self._nodes_used = self._bytes_used = 0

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
        new[["head", "tail", "first_pending", "older_end", "newer_end"]] = NONE
        new[["clock", "taken_clock", "frontier", "granted"]] = NEVER
        new["position"] = offsets[len(self.table) :]
        self.lists = self.lists._replace(partitions=np.concatenate([self.table, new]))

    def push(self, records: Records, events: Events) -> None:
        """Queue the sound records. Their bytes are copied, so a batch is not kept alive."""
        sizes = ((blobs.ends - blobs.starts).sum() for blobs in (records.keys, records.values))
        self._make_room(records.size, int(sum(sizes)))
        outages = np.empty((records.size, 2), np.int64)
        self._nodes_used, self._bytes_used, found = _push(
            self.lists, self._bytes, self._nodes_used, self._bytes_used, records, events, outages
        )
        self.note_outages(outages[:found])

    def finish(self, complete: Bools) -> None:
        """Say which partitions have no more to come, ever."""
        self.table["finished"] |= complete

    def advance(self, positions: Ints) -> None:
        """Say how far each partition is read. Transaction markers take offsets too."""
        known = self.table["position"][: len(positions)]  # a partition may have been added since
        np.maximum(known, positions, out=known)

    def refresh(self, idle_until: int) -> None:
        """Settle what idle and finished partitions allow, and set every frontier."""
        outages = np.empty((self.lists.lookahead * len(self.table), 2), np.int64)
        self.note_outages(outages[: _refresh(self.lists, idle_until, outages)])

    def busy(self) -> Bools:
        busy: Bools = np.bitwise_count(self.table["steps"]) >= BUSY_STEPS
        return busy & self.lists.guarded

    def next_clock(self) -> int:
        """The least clock that a record not yet taken can have."""
        return int(self._settled_clocks(self.table["frontier"]).min(initial=FOREVER))

    def short(self) -> Bools:
        """The partitions that are not read far enough for the earliest record to leave."""
        table, oldest = self.table, self._settled_clocks(FOREVER).min(initial=FOREVER)
        short: Bools = (table["clock"] <= oldest) & (table["finished"] == 0)
        return short

    def resume_offsets(self) -> Ints:
        """Where reading goes on after a restore. What waits is read again."""
        return self._heads("offset", self.table["size"] > 0, self.table["position"])

    def count_within(self, span: Span) -> int:
        return _count_within(self.lists, *span)

    def blobs(self, nodes: Any) -> tuple[Blobs, Blobs]:
        """Keys and values. They stay valid: bytes once written are never overwritten."""
        data, middle = self._bytes.view(), nodes["value_start"].copy()
        data.flags.writeable = False
        keys = Blobs(data, nodes["key_start"].copy(), middle)
        return keys, Blobs(data, middle, nodes["value_end"].copy())

    def note_outages(self, outages: Ints) -> None:
        if len(outages):  # a restart finds some of them again
            self.outages = np.unique(np.concatenate([self.outages, outages]), axis=0)

    def _settled_clocks(self, otherwise: Ints | int) -> Ints:
        return self._heads("clock", self.table["size"] > self.table["pending"], otherwise)

    def _heads(self, column: str, where: Bools, otherwise: Ints | int) -> Ints:
        values = np.full(len(self.table), otherwise, np.int64)
        values[where] = self.lists.nodes[column][self.table["head"][where]]
        return values

    def _make_room(self, nodes: int, size: int) -> None:
        old, old_bytes = self.lists, self._bytes
        if self._nodes_used + nodes > len(old.nodes) or self._bytes_used + size > len(old_bytes):
            self.lists = old._replace(nodes=np.empty(2 * self.size + 3 * nodes + 64, NODE))
            self._bytes = np.empty(2 * _live_bytes(old) + 3 * size + 4096, np.uint8)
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
        if has_settled(partition) and lists.nodes[np.uint64(partition.head)].clock < least:
            best, least = number, lists.nodes[np.uint64(partition.head)].clock
    return best


@inline
def take(lists: Lists, partition: Any) -> None:
    node = lists.nodes[partition.head]
    partition.taken_clock, partition.taken_steps = node.clock, node.steps
    partition.head, partition.size = node.next, partition.size - 1


@inline
def _is_busy(lists: Lists, partition: Any) -> bool:
    small = 0
    for step in range(REMEMBERED_STEPS):
        small += partition.steps >> step & 1
    return lists.guarded and small >= BUSY_STEPS


@inline
def _least_pending(lists: Lists, partition: Any) -> int:
    least, at = FOREVER, partition.first_pending
    for _ in range(partition.pending):
        least, at = min(least, lists.nodes[at].time), lists.nodes[at].next
    return least


@inline
def _settle(lists: Lists, partition: Any, outages: Ints, found: int) -> int:
    """Give the oldest pending record its clock. A long step of a busy partition is an outage."""
    clock = max(partition.clock, _least_pending(lists, partition))
    if partition.clock != NEVER:
        step = clock - partition.clock
        if step > lists.grace and _is_busy(lists, partition):
            outages[found, 0], outages[found, 1] = partition.clock, clock
            found += 1
        small = step <= lists.grace // 10
        partition.steps = (partition.steps << 1 | small) & (2**REMEMBERED_STEPS - 1)
    node = lists.nodes[partition.first_pending]
    node.clock, node.steps, partition.clock = clock, partition.steps, clock
    partition.first_pending, partition.pending = node.next, partition.pending - 1
    return found


@inline
def _copy(source: Bytes, start: int, end: int, target: Bytes, at: int) -> int:
    for step in range(end - start):
        target[np.uint64(at + step)] = source[np.uint64(start + step)]
    return at + end - start


@kernel
def _push(
    lists: Lists, data: Bytes, used: int, size: int, records: Records, events: Events, outages: Ints
) -> tuple[int, int, int]:
    keys, values, found = records.keys, records.values, 0
    for row in range(len(records.offsets)):
        partition = lists.partitions[records.partitions[row]]
        partition.position = records.offsets[row] + 1
        if events.faults[row]:
            continue
        node = lists.nodes[used]
        node.id, node.request, node.time = events.ids[row], events.requests[row], events.times[row]
        node.partition, node.offset = records.partitions[row], records.offsets[row]
        node.clock, node.next, node.key_start = node.time, NONE, size
        node.value_start = _copy(keys.data, keys.starts[row], keys.ends[row], data, size)
        size = _copy(values.data, values.starts[row], values.ends[row], data, node.value_start)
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
        if partition.pending == lists.lookahead:
            found = _settle(lists, partition, outages, found)
    return used, size, found


@kernel
def _refresh(lists: Lists, idle_until: int, outages: Ints) -> int:
    found = 0
    for partition in lists.partitions:
        still = 0 <= partition.older_end == partition.newer_end <= partition.position
        while partition.pending and (
            partition.finished
            or (
                still
                and not _is_busy(lists, partition)
                and _least_pending(lists, partition) <= idle_until
            )
        ):
            found = _settle(lists, partition, outages, found)
        partition.frontier = FOREVER if partition.finished else partition.clock
        if still and not _is_busy(lists, partition):
            partition.frontier = max(partition.frontier, idle_until)
            partition.granted = max(partition.granted, idle_until)
    return found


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
            count += start <= lists.nodes[at].clock < stop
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
            size = _copy(old_data, node.key_start, node.value_end, data, size)
            node.key_start += shift
            node.value_start += shift
            node.value_end, node.next = size, used
        partition.tail, partition.first_pending = used - 1, used - partition.pending
    return used, size
