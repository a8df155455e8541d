"""Matches an impression with the reactions that name it: its clicks, or its confirmations."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bytes, Hashes, Ints
from stream_ftrl.join.partitions import NEVER, NONE, Lists
from stream_ftrl.kernels import inline, kernel
from stream_ftrl.metrics.outcomes import DELAY_BOUNDS

# MERGED: Recent reactions and ids: a hash table with chains, in which one key may have many rows.

ROW = np.dtype(
    [("key", "<u8"), ("time", "<i8"), ("watermark", "<i8"), ("next", "<i4"), ("outcome", "i1")]
)


class Chains(NamedTuple):
    rows: Any
    labels: Hashes
    """A label id for each row, or none at all."""
    heads: NDArray[np.int32]
    used: NDArray[np.int64]
    """One number: how many rows are filled."""


class Recent:
    """Its arrays are resized in place, so it is never held twice. Keep no view of them."""

    def __init__(self, tight: bool = False, labelled: bool = False) -> None:
        """`tight` spends time on longer chains and more rebuilds, to take under 40 bytes a row."""
        self._tight, self._labelled = tight, labelled
        columns = np.empty(0, ROW), np.empty(0, np.uint64), np.empty(0, np.int32)
        self.chains = Chains(*columns, np.zeros(1, np.int64))
        self.rebuild(0)

    @property
    def rows(self) -> Any:
        return self.chains.rows[: self.chains.used[0]]

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self.chains)

    def saved(self, since: int) -> Bytes:
        saved: Bytes = self.rows.compress(self.rows["time"] >= since).view(np.uint8)
        return saved

    def saved_labels(self, since: int) -> Hashes:
        labels: Hashes = self.chains.labels[: len(self.rows)][self.rows["time"] >= since]
        return labels

    def restore(self, saved: Bytes, labels: Hashes | None = None) -> None:
        rows = saved.reshape(-1).view(ROW)
        self.chains.used[0] = len(rows)
        self._resize(0)
        self.rows[:] = rows
        if labels is not None:
            self.chains.labels[: len(rows)] = labels
        _link_all(self.chains)

    def has_room(self, extra: int) -> bool:
        return len(self.rows) + extra <= len(self.chains.rows)

    def rebuild(self, extra: int, since: int = NEVER, least_watermark: int = NEVER) -> None:
        """Forget the rows before these bounds, and make room for more."""
        _forget(self.chains, since, least_watermark)
        self._resize(extra)
        _link_all(self.chains)

    def _resize(self, extra: int) -> None:
        size = int(self.chains.used[0])
        room = size + 16 + (size // 8 + 2 * extra if self._tight else size // 2 + 4 * extra)
        cells = 1 << (3 * room // 5 if self._tight else room).bit_length()
        self.chains.rows.resize(room, refcheck=False)
        self.chains.labels.resize(room if self._labelled else 0, refcheck=False)
        self.chains.heads.resize(cells, refcheck=False)
        self.chains.heads.fill(NONE)


@inline
def chain_of(chains: Chains, key: np.uint64) -> np.uint64:
    return key & np.uint64(len(chains.heads) - 1)


@inline
def first_with_key(chains: Chains, key: np.uint64) -> int:
    """The key's newest row, or NONE."""
    return _from(chains, chains.heads[chain_of(chains, key)], key)


@inline
def next_with_key(chains: Chains, at: int) -> int:
    return _from(chains, chains.rows[at].next, chains.rows[at].key)


@inline
def _from(chains: Chains, start: int, key: np.uint64) -> int:
    at = np.int64(start)
    while at != NONE and chains.rows[at].key != key:
        at = np.int64(chains.rows[at].next)
    return int(at)


@inline
def remember(chains: Chains, key: np.uint64, time: int, watermark: int) -> None:
    row = chains.rows[chains.used[0]]
    row.key, row.time, row.watermark, row.outcome = key, time, watermark, 0
    _link(chains, chains.used[0])
    chains.used[0] += 1


@inline
def _link(chains: Chains, at: int) -> None:
    head = chain_of(chains, chains.rows[at].key)
    chains.rows[at].next, chains.heads[head] = chains.heads[head], at


@kernel
def _link_all(chains: Chains) -> None:
    for at in range(chains.used[0]):
        _link(chains, at)


@kernel
def _forget(chains: Chains, since: int, least_watermark: int) -> None:
    kept = 0
    for at in range(chains.used[0]):
        if chains.rows[at].time >= since and chains.rows[at].watermark >= least_watermark:
            chains.rows[kept] = chains.rows[at]
            if len(chains.labels):
                chains.labels[kept] = chains.labels[at]
            kept += 1
    chains.used[0] = kept


UNUSED, MATCHED, REPEATED, MISSED_WINDOW = range(4)
MATCHES = np.dtype(
    [
        ("matched", "<i8"),
        ("repeated", "<i8"),
        ("delay_sum", "<i8"),
        ("delays", "<i8", len(DELAY_BOUNDS) + 1),
    ]
)
TALLY = ("late", "unmatched", "held", "due", "covered", "out_of_order")


class Known(NamedTuple):
    """What kernels see of one kind of reaction."""

    queue: Lists
    chains: Chains
    streams: Any
    outages: Ints
    totals: Any
    window: int
    reach: int
    """How far past an impression's time they are indexed before it is judged."""


@inline
def counts_for(label_event: Any, time: int, window: int, grace: int) -> bool:
    in_window = time - grace <= label_event.time <= time + window
    return bool(in_window and label_event.watermark <= time + window + grace)


@inline
def may_be_lost(known: Known, time: int) -> bool:
    """Whether an outage may have taken the reactions to an impression of this time."""
    lost, grace = False, known.queue.grace
    for outage in range(len(known.outages)):
        began, ended = known.outages[outage, 0], known.outages[outage, 1]
        lost |= began <= time + known.window + grace and ended >= time - grace
    return lost


@inline
def match(known: Known, key: np.uint64, time: int) -> bool:
    """Whether a reaction counts. The earliest is the match, and the others repeat it."""
    rows, totals = known.chains.rows, known.totals[0]
    at, found, earliest = first_with_key(known.chains, key), False, NONE
    while at != NONE:
        label_event = rows[at]
        if counts_for(label_event, time, known.window, known.queue.grace):
            found = True
            if label_event.outcome in (UNUSED, MISSED_WINDOW):
                label_event.outcome = REPEATED
                totals.repeated += 1
                if earliest == NONE or label_event.time <= rows[earliest].time:
                    earliest = at
        elif label_event.outcome == UNUSED and label_event.time > time:
            label_event.outcome = MISSED_WINDOW
        at = next_with_key(known.chains, at)
    if earliest != NONE:
        rows[earliest].outcome, delay = MATCHED, max(rows[earliest].time - time, 0)
        totals.repeated -= 1
        totals.matched += 1
        totals.delay_sum += delay
        bucket = 0
        for bound in DELAY_BOUNDS:
            bucket += delay > bound
        totals.delays[bucket] += 1
    return found


@kernel
def tally(
    index: Chains, before: int, watermark: int, grace: int, due_from: int
) -> tuple[int, int, int, int, int, int]:
    """The counts that TALLY names, of the reactions before a time.

    One is *due* once the join has passed its time, and *covered* if it has found its impression.
    One that has not can still do so for two graces.
    """
    late = lost = held = due = covered = out_of_order = 0
    for at in range(index.used[0]):
        row = index.rows[at]
        if row.time < before:
            used = (row.outcome == MATCHED) | (row.outcome == REPEATED)
            is_lost = (not used) & (row.time < watermark - 2 * grace)
            is_behind, is_due = row.time < row.watermark - grace, due_from <= row.time < watermark
            late += is_lost & ((row.outcome == MISSED_WINDOW) | is_behind)
            lost, held = lost + is_lost, held + (not (used | is_lost))
            due, covered = due + is_due, covered + (is_due & used)
            out_of_order += is_behind & (not used)
    return late, lost - late, held, due, covered, out_of_order
