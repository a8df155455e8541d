"""Recent reactions and ids: a hash table with chains, in which one key may have many rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bytes, Hashes
from stream_ftrl.join.partitions import NEVER, NONE
from stream_ftrl.kernels import inline, kernel

ROW = np.dtype(
    [("key", "<u8"), ("time", "<i8"), ("clock", "<i8"), ("next", "<i4"), ("outcome", "i1")]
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

    def rebuild(self, extra: int, since: int = NEVER, least_clock: int = NEVER) -> None:
        """Forget the rows before these bounds, and make room for more."""
        _forget(self.chains, since, least_clock)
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
def cell(chains: Chains, key: np.uint64) -> np.uint64:
    return key & np.uint64(len(chains.heads) - 1)


@inline
def first(chains: Chains, key: np.uint64) -> int:
    """The key's newest row, or NONE."""
    return _from(chains, chains.heads[cell(chains, key)], key)


@inline
def following(chains: Chains, at: int) -> int:
    return _from(chains, chains.rows[at].next, chains.rows[at].key)


@inline
def _from(chains: Chains, start: int, key: np.uint64) -> int:
    at = np.int64(start)
    while at != NONE and chains.rows[at].key != key:
        at = np.int64(chains.rows[at].next)
    return int(at)


@inline
def insert(chains: Chains, key: np.uint64, time: int, clock: int) -> None:
    row = chains.rows[chains.used[0]]
    row.key, row.time, row.clock, row.outcome = key, time, clock, 0
    _link(chains, chains.used[0])
    chains.used[0] += 1


@inline
def _link(chains: Chains, at: int) -> None:
    head = cell(chains, chains.rows[at].key)
    chains.rows[at].next, chains.heads[head] = chains.heads[head], at


@kernel
def _link_all(chains: Chains) -> None:
    for at in range(chains.used[0]):
        _link(chains, at)


@kernel
def _forget(chains: Chains, since: int, least_clock: int) -> None:
    kept = 0
    for at in range(chains.used[0]):
        if chains.rows[at].time >= since and chains.rows[at].clock >= least_clock:
            chains.rows[kept] = chains.rows[at]
            if len(chains.labels):
                chains.labels[kept] = chains.labels[at]
            kept += 1
    chains.used[0] = kept
