"""Matches an impression with the label events that name it: its clicks, or its confirmations.

Label events wait for their impression in a `RecentIndex`: a hash table with chains, in which one
key may have many rows. Rows are only appended. Once it is full, it is rebuilt without those that
no impression can need any more. The join keeps its clicked requests and recent ids the same way.

`match` notes in each row what became of its label event, and `tally` counts those outcomes.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bytes, Hashes
from stream_ftrl.join.watermarks import NEVER, NONE, Lists
from stream_ftrl.kernels import inline, kernel
from stream_ftrl.metrics.outcomes import DELAY_BOUNDS

# A row's outcome. Checkpoints store these numbers, and these dtypes as they are laid out.
UNUSED = 0  # it has not found its impression
MATCHED = 1  # it is the earliest that counts for its impression
REPEATED = 2  # it counts too, but is not the earliest
MISSED_WINDOW = 3  # its impression was found, but it came too late

ROW = np.dtype(
    [
        ("key", "<u8"),
        ("time", "<i8"),
        ("watermark", "<i8"),
        ("next", "<i4"),
        ("outcome", "i1"),
        ("partition", "<i2"),  # of a label event, or else NONE
    ]
)
MATCHES = np.dtype(
    [
        ("matched", "<i8"),
        ("repeated", "<i8"),
        ("delay_sum", "<i8"),
        ("delays", "<i8", len(DELAY_BOUNDS) + 1),  # a histogram
    ]
)
SKIP = np.dtype(
    [
        ("first", "<i8"),  # the times of the impressions that an outage has spoilt
        ("last", "<i8"),
        ("partition", "<i8"),  # of those impressions, or NONE for all
        ("stream", "<i8"),  # that was silent, or NONE
    ]
)
TALLY = ("late", "unmatched", "held", "due", "covered", "out_of_order")
"""The names of the counts that `tally` returns."""


class Chains(NamedTuple):
    """What kernels see of a `RecentIndex`."""

    rows: Any
    labels: Hashes
    """A label id for each row, or none at all."""
    heads: NDArray[np.int32]
    """The newest row of each chain, or NONE. Their number is a power of two."""
    used: NDArray[np.int64]
    """One number: how many rows are filled."""


class LabelEventsView(NamedTuple):
    """What kernels see of one kind of label event."""

    queue: Lists
    """Those that are read, and not yet indexed."""
    chains: Chains
    streams: Any
    """How dense they have been: rows of `silences.STREAM`."""
    skips: Any
    """Rows of SKIP."""
    postponed_until: int
    """A silence must be judged before a later impression leaves."""
    totals: Any
    """One row of MATCHES."""
    window: int
    reach: int
    """How far past an impression's time they are indexed before it is judged."""


# The index


class RecentIndex:
    """Rows of recent events, by a key that is already a hash.

    Its arrays are resized in place, so it is never held twice. Keep no view of them.
    `tight` spends time on longer chains and more rebuilds, to take under 40 bytes a row.
    `labelled` gives each row a label id.
    """

    def __init__(self, tight: bool = False, labelled: bool = False) -> None:
        self._tight = tight
        self._labelled = labelled
        self.chains = Chains(
            rows=np.empty(0, ROW),
            labels=np.empty(0, np.uint64),
            heads=np.empty(0, np.int32),
            used=np.zeros(1, np.int64),
        )
        self.rebuild(0)

    @property
    def rows(self) -> Any:
        """The rows that are filled."""
        return self.chains.rows[: self.chains.used[0]]

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self.chains)

    def saved(self, since: int) -> Bytes:
        """Return a copy of the rows from this time on, as a checkpoint stores them."""
        saved: Bytes = self.rows.compress(self.rows["time"] >= since).view(np.uint8)
        return saved

    def saved_labels(self, since: int) -> Hashes:
        """Return the label ids of the rows that `saved` returns."""
        labels: Hashes = self.chains.labels[: len(self.rows)][self.rows["time"] >= since]
        return labels

    def restore(self, saved: Bytes, labels: Hashes | None = None) -> None:
        """Replace the rows with saved ones."""
        rows = saved.reshape(-1).view(ROW)
        self.chains.used[0] = len(rows)
        self._resize(0)
        self.rows[:] = rows
        if labels is not None:
            self.chains.labels[: len(rows)] = labels
        _link_all(self.chains)

    def has_capacity(self, extra: int) -> bool:
        """Whether this many more rows fit."""
        return len(self.rows) + extra <= len(self.chains.rows)

    def rebuild(self, extra: int, since: int = NEVER, least_watermark: int = NEVER) -> None:
        """Forget the rows before either bound, and resize so that `extra` more fit."""
        _forget(self.chains, since, least_watermark)
        self._resize(extra)
        _link_all(self.chains)

    def _resize(self, extra: int) -> None:
        """Fit the arrays to the filled rows and `extra` more, with slack, and empty the chains."""
        size = int(self.chains.used[0])
        if self._tight:
            capacity = size + 16 + size // 8 + 2 * extra
            fewest_heads = 3 * capacity // 5
        else:
            capacity = size + 16 + size // 2 + 4 * extra
            fewest_heads = capacity
        self.chains.rows.resize(capacity, refcheck=False)
        self.chains.labels.resize(capacity if self._labelled else 0, refcheck=False)
        self.chains.heads.resize(1 << fewest_heads.bit_length(), refcheck=False)
        self.chains.heads.fill(NONE)


@inline
def chain_of(chains: Chains, key: np.uint64) -> np.uint64:
    """Return the number of the key's chain."""
    return key & np.uint64(len(chains.heads) - 1)


@inline
def first_with_key(chains: Chains, key: np.uint64) -> int:
    """Return the key's newest row, or NONE."""
    return _find(chains, chains.heads[chain_of(chains, key)], key)


@inline
def next_with_key(chains: Chains, at: int) -> int:
    """Return the next older row with the same key as this one, or NONE."""
    return _find(chains, chains.rows[at].next, chains.rows[at].key)


@inline
def _find(chains: Chains, start: int, key: np.uint64) -> int:
    """Return the first row with the key, going along a chain from the row `start`. Or NONE."""
    at = np.int64(start)
    while at != NONE and chains.rows[at].key != key:
        at = np.int64(chains.rows[at].next)
    return int(at)


@inline
def holds(chains: Chains, key: np.uint64, label: np.uint64) -> bool:
    """Whether a row has the key, and also the label id if rows have one."""
    at = first_with_key(chains, key)
    while at != NONE and len(chains.labels) and chains.labels[at] != label:
        at = next_with_key(chains, at)
    return at != NONE


@inline
def insert(chains: Chains, key: np.uint64, time: int, watermark: int, partition: int) -> None:
    """Append a row. The caller has made sure that it fits."""
    row = chains.rows[chains.used[0]]
    row.key = key
    row.time = time
    row.watermark = watermark
    row.outcome = UNUSED
    row.partition = partition
    _link(chains, chains.used[0])
    chains.used[0] += 1


@inline
def _link(chains: Chains, at: int) -> None:
    """Put a row at the head of its key's chain."""
    chain = chain_of(chains, chains.rows[at].key)
    chains.rows[at].next = chains.heads[chain]
    chains.heads[chain] = at


@kernel
def _link_all(chains: Chains) -> None:
    for at in range(chains.used[0]):
        _link(chains, at)


@kernel
def _forget(chains: Chains, since: int, least_watermark: int) -> None:
    """Drop the rows before either bound, and close the gaps. The rest must be linked anew."""
    kept = 0
    for at in range(chains.used[0]):
        if chains.rows[at].time >= since and chains.rows[at].watermark >= least_watermark:
            chains.rows[kept] = chains.rows[at]
            if len(chains.labels):
                chains.labels[kept] = chains.labels[at]
            kept += 1
    chains.used[0] = kept


# Matching


@inline
def counts_for(label_event: Any, time: int, window: int, grace: int) -> bool:
    """Whether it is dated within the window of an impression, and came before that one closed."""
    in_window = time - grace <= label_event.time <= time + window
    return bool(in_window and label_event.watermark <= time + window + grace)


@inline
def any_counts(chains: Chains, key: np.uint64, time: int, window: int, grace: int) -> bool:
    """Whether a row with the key counts for an impression of this time. It changes no outcome."""
    at = first_with_key(chains, key)
    while at != NONE and not counts_for(chains.rows[at], time, window, grace):
        at = next_with_key(chains, at)
    return at != NONE


@inline
def may_be_lost(label_events: LabelEventsView, impression: Any) -> bool:
    """Whether an outage may have taken this impression's label events."""
    lost = False
    for skip in label_events.skips:
        is_meant = skip.partition in (NONE, impression.partition)
        lost |= is_meant and skip.first <= impression.time <= skip.last
    return lost


@inline
def match(label_events: LabelEventsView, key: np.uint64, time: int) -> bool:
    """Return whether a label event with the key counts for an impression of this time.

    It also gives each of them its outcome. The earliest is the match, and the others repeat it.
    """
    rows = label_events.chains.rows
    totals = label_events.totals[0]
    found = False
    earliest = NONE
    at = first_with_key(label_events.chains, key)
    while at != NONE:
        label_event = rows[at]
        if counts_for(label_event, time, label_events.window, label_events.queue.grace):
            found = True
            if label_event.outcome in (UNUSED, MISSED_WINDOW):
                label_event.outcome = REPEATED
                totals.repeated += 1
                if earliest == NONE or label_event.time <= rows[earliest].time:
                    earliest = at
        elif label_event.outcome == UNUSED and label_event.time > time:
            label_event.outcome = MISSED_WINDOW
        at = next_with_key(label_events.chains, at)
    if earliest != NONE:
        rows[earliest].outcome = MATCHED
        totals.repeated -= 1
        totals.matched += 1
        _count_delay(totals, max(rows[earliest].time - time, 0))
    return found


@inline
def _count_delay(totals: Any, delay: int) -> None:
    totals.delay_sum += delay
    bucket = 0
    for bound in DELAY_BOUNDS:
        bucket += delay > bound
    totals.delays[bucket] += 1


@kernel
def tally(
    index: Chains, before: int, watermark: int, grace: int, due_from: int
) -> tuple[int, int, int, int, int, int]:
    """Return the counts that TALLY names, of the label events before a time.

    One is *due* once the join's `watermark` has passed its time, and *covered* if it has found its
    impression by then. One that has not is *held*, and can still do so for two graces. Then it is
    *late* if it missed its window or came over a grace out of order, and otherwise *unmatched*.
    """
    late = lost = held = due = covered = out_of_order = 0
    for at in range(index.used[0]):
        row = index.rows[at]
        if row.time < before:
            used = (row.outcome == MATCHED) | (row.outcome == REPEATED)
            is_lost = (not used) & (row.time < watermark - 2 * grace)
            is_behind = row.time < row.watermark - grace
            is_due = due_from <= row.time < watermark
            late += is_lost & ((row.outcome == MISSED_WINDOW) | is_behind)
            lost += is_lost
            held += not (used | is_lost)
            due += is_due
            covered += is_due & used
            out_of_order += is_behind & (not used)
    return late, lost - late, held, due, covered, out_of_order
