"""Queues the records of one topic that are read and not yet used.

Records are nodes of one linked list for each partition, and leave from its head. Nodes are only
appended. Once their buffer is full, those that are still queued move to a new one. A record's bytes
stay in the batch that it came in, and are copied only if it becomes an example.
`watermarks` says when a record is pending and when it is settled, and has the shared types.
"""

from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Events, Ints, Records, Span
from stream_ftrl.join.held import HeldBatches
from stream_ftrl.join.watermarks import (
    FOREVER,
    NEVER,
    NODE,
    NONE,
    PARTITION,
    Lists,
    refresh_frontiers,
    settle,
)
from stream_ftrl.kernels import inline, kernel

LONGEST_RUN = 12_000
"""The most records of one partition that are read after a jump, to see whether they return."""
MOST_RUN_BYTES = 192 * 2**20
"""The same in bytes, of all partitions together."""
MOST_RELEASED_BYTES = 9 * 2**20
"""A batch of examples ends with the one that takes it past this."""
_MOST_WASTED_BYTES = 64 * 2**20  # of held batches, beyond half as much again as is queued
_NODE_BYTES = NODE.itemsize
# The rows that `saved` gives after the offsets, by the column into which each is restored.
_SAVED_COLUMNS = ("watermark", "frozen_to", "granted", "counted_to", "resume_item", "emit_from")


class Amount(NamedTuple):
    """A limit on records, which is reached by their number or by their bytes."""

    records: int
    bytes: int

    def is_reached_by(self, nodes: Any) -> bool:
        return len(nodes) >= self.records or bool(nodes["size"].sum() >= self.bytes)

    def first_of(self, nodes: Any) -> Any:
        """Return the nodes up to the one that reaches it."""
        fitting = int(np.cumsum(nodes["size"]).searchsorted(self.bytes))
        return nodes[: min(fitting + 1, self.records)]


class _Arrivals(NamedTuple):
    """A batch's columns, beside its `Events`."""

    batch: int
    partitions: Ints
    offsets: Ints
    sizes: Ints
    key_lengths: Ints


class Partitions:
    """The queues of one topic. It has no partitions until `extend` is called.

    `runs` is how many records all partitions together may read ahead after jumps. Without
    `keeps_bytes`, only the records' ids and times are queued.
    """

    def __init__(
        self,
        lookahead: int,
        grace: int = 0,
        runs: int = 0,
        start: int = FOREVER,
        keeps_bytes: bool = True,
    ) -> None:
        self.lists = Lists(
            nodes=np.empty(0, NODE),
            partitions=np.zeros(0, PARTITION),
            lookahead=lookahead,
            grace=grace,
            run=0,
            run_bytes=0,
            start=start,
        )
        self._runs = runs
        self._keeps_bytes = keeps_bytes
        self._held = HeldBatches()
        self._nodes_used = 0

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
        """The memory in use, with that of the records that have left and are not yet freed."""
        return self._nodes_used * _NODE_BYTES + self._held.bytes

    def extend(self, offsets: Ints) -> None:
        """Add the partitions that are new. `offsets` has a start for every partition."""
        new = np.zeros(max(len(offsets) - len(self.table), 0), PARTITION)
        new[["head", "tail", "first_pending", "older_end", "newer_end", "last_queued"]] = NONE
        new[["watermark", "taken_watermark", "frontier", "granted", "believed"]] = NEVER
        new["position"] = offsets[len(self.table) :]
        table = np.concatenate([self.table, new])
        count = max(len(table), 1)
        self.lists = self.lists._replace(
            partitions=table,
            run=min(LONGEST_RUN, self._runs // count),
            run_bytes=MOST_RUN_BYTES // count,
        )

    def push(self, records: Records, events: Events) -> None:
        """Queue the valid records."""
        self._reserve(records.size)
        arrivals = _Arrivals(
            batch=self._held.add(records) if self._keeps_bytes else NONE,
            partitions=records.partitions,
            offsets=records.offsets,
            sizes=records.sizes if self._keeps_bytes else np.zeros(records.size, np.int64),
            key_lengths=records.keys.lengths,
        )
        self._nodes_used = _push(self.lists, self._nodes_used, arrivals, events)

    def holds(self, amount: Amount) -> bool:
        """Return whether at least this much is queued."""
        size = self.size
        held = int(self.table["bytes"].sum()) - size * _NODE_BYTES
        return size >= amount.records or held >= amount.bytes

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
        refresh_frontiers(self.lists, idle_until)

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

    @property
    def everywhere(self) -> Bools:
        """The mask of all partitions."""
        return np.ones(len(self.table), np.bool_)

    @property
    def growing(self) -> Bools:
        """The mask of all but the partitions that a replay has read to their end."""
        growing: Bools = self.table["believed"] == NEVER
        return growing

    def next_settled(self, partitions: Bools) -> int:
        """Return the least watermark of these partitions' settled records, or FOREVER."""
        return int(self._settled_watermarks(FOREVER)[partitions].min(initial=FOREVER))

    def frontiers(self, partitions: Bools, trust_idle: bool) -> Ints:
        """Return each partition's `frontier_of`, or FOREVER if it is not among these."""
        table = self.table
        trusted = trust_idle | (table["finished"] > 0)
        frontiers = np.where(trusted, table["frontier"], table["watermark"])
        return np.where(partitions, frontiers, FOREVER)

    def look_ahead(self, partitions: Bools, frontiers: Ints, until: int, most: Amount) -> Any:
        """Return a copy of the next nodes of these partitions up to a watermark, in their order.

        They stay queued. It returns None until the frontiers show that all of them are read, or
        the `most` that are wanted.
        """
        frontier = frontiers.min()
        if frontier <= until and not self.holds(most):
            return None
        known_until = np.full(len(partitions), min(until, frontier))
        if frontier <= until:  # among equal watermarks, an earlier partition may have more to come
            known_until[frontiers.argmin() + 1 :] -= 1
        found = np.empty(self.size, np.int64)
        count, size = _settled_until(self.lists, partitions, known_until, found)
        if frontier <= until and count < most.records and size < most.bytes:
            return None
        order = np.argsort(self.lists.nodes["watermark"][found[:count]], kind="stable")
        return most.first_of(self.lists.nodes.take(found[order[: most.records]]))

    def rewind(self, offsets: Ints) -> None:
        """Read restored partitions from earlier offsets. `emit_from` marks what is read again."""
        table = self.table
        table["emit_from"] = np.maximum(table["emit_from"], table["position"])
        table["position"] = np.minimum(table["position"], offsets)
        table[["watermark", "taken_watermark"]] = NEVER
        table[["frozen_to", "taken_frozen_to", "resume_item"]] = 0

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
                table["emit_from"],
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
        """Return a copy of these nodes' keys and values. Those that have left last until `push`."""
        return self._held.gather(nodes)

    def _settled_watermarks(self, otherwise: Ints | int) -> Ints:
        """Return the watermark of each partition's head, or `otherwise` where none is settled."""
        return self._heads("watermark", self.table["size"] > self.table["pending"], otherwise)

    def _heads(self, column: str, where: Bools, otherwise: Ints | int) -> Ints:
        """Return a column of the heads of the partitions in `where`, and `otherwise` elsewhere."""
        values = np.full(len(self.table), otherwise, np.int64)
        values[where] = self.lists.nodes[column][self.table["head"][where]]
        return values

    def _reserve(self, more: int) -> None:
        """Make room for more nodes, and free the memory of the records that have left."""
        table = self.table
        oldest = self._heads("batch", table["size"] > 0, self._held.next_number)
        self._held.drop_before(int(oldest.min(initial=self._held.next_number)))
        # A partition that is ahead of the others keeps alive every batch since its head's.
        is_wasteful = self._held.bytes > 3 * table["bytes"].sum() // 2 + _MOST_WASTED_BYTES
        old = self.lists
        if is_wasteful or self._nodes_used + more > len(old.nodes):
            # Half as much again as is queued, and three such batches, so that moves are rare.
            self.lists = old._replace(nodes=np.empty(3 * self.size // 2 + 3 * more + 64, NODE))
            self._nodes_used = _move(old, self.lists)
        if is_wasteful:
            self._held.compact(self.lists.nodes[: self._nodes_used])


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
    partition.bytes -= _NODE_BYTES + node.size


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


@kernel
def _settled_until(lists: Lists, wanted: Bools, until: Ints, out: Ints) -> tuple[int, int]:
    """List these partitions' settled nodes up to each one's watermark. Return count and bytes."""
    count = 0
    size = 0
    for number, partition in enumerate(lists.partitions):
        at = partition.head
        for _ in range(partition.size - partition.pending if wanted[number] else 0):
            if lists.nodes[at].watermark > until[number]:
                break
            out[count] = at
            count += 1
            size += lists.nodes[at]["size"]
            at = lists.nodes[at].next
    return count, size


@kernel
def _count_within(lists: Lists, start: int, stop: int) -> int:
    count = 0
    for partition in lists.partitions:
        at = partition.head
        for _ in range(partition.size):
            count += start <= lists.nodes[at].watermark < stop
            at = lists.nodes[at].next
    return count


# Queueing records


@kernel
def _push(lists: Lists, used: int, arrivals: _Arrivals, events: Events) -> int:
    """Append the valid records after `used` nodes, and return how many there are then."""
    for row, offset in enumerate(arrivals.offsets):
        number = arrivals.partitions[row]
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
        node.batch = arrivals.batch
        node.row = row
        node.size = arrivals.sizes[row]
        node.has_key = arrivals.key_lengths[row] > 0
        _append(lists, partition, used)
        used += 1
        while partition.pending >= lists.lookahead:
            if not settle(lists, partition, NEVER, False):
                break
    return used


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
    partition.bytes += _NODE_BYTES + lists.nodes[at].size
    partition.pending += 1


@kernel
def _move(old: Lists, new: Lists) -> int:
    """Copy the queued nodes to a new buffer, and return how many there are.

    Each partition's nodes then stand together. Both lists have the same table of partitions.
    """
    used = 0
    for partition in new.partitions:
        at = partition.head
        partition.head = used
        for _ in range(partition.size):
            new.nodes[used] = old.nodes[at]
            new.nodes[used].next = used + 1
            at = old.nodes[at].next
            used += 1
        partition.tail = used - 1
        partition.first_pending = used - partition.pending
        partition.last_searched = partition.first_pending + partition.searched - 1
    return used
