"""Recent clicks and ids: a hash table with chains, in which one key may have many rows."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.join.partitions import NEVER, NONE
from stream_ftrl.kernels import inline, kernel

ROW = np.dtype(
    [("key", "<u8"), ("time", "<i8"), ("clock", "<i8"), ("outcome", "<i4"), ("next", "<i4")]
)


class Chains(NamedTuple):
    rows: Any
    heads: NDArray[np.int32]
    used: NDArray[np.int64]
    """One number: how many rows are filled."""


class Recent:
    def __init__(self, saved: NDArray[np.uint8] | None = None) -> None:
        self._rebuild(np.empty(0, ROW) if saved is None else saved.reshape(-1).view(ROW), 0)

    @property
    def rows(self) -> Any:
        return self.chains.rows[: self.chains.used[0]]

    @property
    def bytes(self) -> int:
        return int(self.chains.rows.nbytes + self.chains.heads.nbytes)

    def state(self, since: int) -> NDArray[np.uint8]:
        saved: NDArray[np.uint8] = self.rows[self.rows["time"] >= since].view(np.uint8)
        return saved

    def reserve(self, extra: int, since: int, least_clock: int = NEVER) -> Any:
        """Make room for more rows. Returns those that it forgot: all are before these bounds."""
        rows = self.rows
        if len(rows) + extra <= len(self.chains.rows):
            return rows[:0]
        kept = (rows["time"] >= since) & (rows["clock"] >= least_clock)
        self._rebuild(rows.compress(kept), extra)
        return rows.compress(~kept)

    def _rebuild(self, rows: Any, extra: int) -> None:
        room = 3 * len(rows) // 2 + 4 * extra + 16
        heads = np.full(1 << room.bit_length(), NONE, np.int32)
        self.chains = Chains(np.empty(room, ROW), heads, np.zeros(1, np.int64))
        _insert_all(self.chains, rows)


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
def insert(chains: Chains, key: np.uint64, time: int, clock: int, outcome: int) -> None:
    row = chains.rows[chains.used[0]]
    row.key, row.time, row.clock, row.outcome = key, time, clock, outcome
    row.next = chains.heads[cell(chains, key)]
    chains.heads[cell(chains, key)] = chains.used[0]
    chains.used[0] += 1


@kernel
def _insert_all(chains: Chains, rows: Any) -> None:
    for row in rows:
        insert(chains, row.key, row.time, row.clock, row.outcome)
