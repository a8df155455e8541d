"""A version's weights, or a delta, which has the same shape, and how they are rounded to 16 bits.

The 16-bit encoding is q2.13 (McMahan et al. 2013, section 4.2). A sign, two bits before the point
and thirteen after it cover -4 to 4 in steps of 2^-13. Rounding is

    code = floor(2^13 w + R),    R uniform on [0, 1)

so its error has mean zero. R is drawn from a *salt*, and the same value and salt give the same
code. A weight's salt comes from its key, so an unchanged weight never enters a delta.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Floats, Hashes, Pasts, Weights
from stream_ftrl.kernels import inline, kernel, mix64, unit_interval
from stream_ftrl.snapshots.weights.rows import EMPTY, Layers, Rows, Table, changes, share_base

STEP = 2.0**-13
LOWEST = -(2**15) * STEP
HIGHEST = (2**15 - 1) * STEP
NO_HISTORY = Rows(EMPTY.keys, Pasts().values)
LAYERED = ("linear", "factors", "history")
"""The tables that may be large, of which a version shares what has not changed with the last."""
_ROUNDING_BLOCK = 1 << 16  # rows at a time: salts take twice the memory of the weights


class SortedWeights(NamedTuple):
    """The bias, and five tables of rows that are sorted by feature key."""

    bias: float
    linear: Table
    factors: Table
    corrections: Rows = EMPTY
    """Added to the linear weights when they are served. Never rounded."""
    evidence: Rows = EMPTY
    """For each value of an explored field, the precision of its logit. It changes no prediction."""
    history: Table = NO_HISTORY
    """The past of each value of a field that has history."""

    @classmethod
    def of(cls, weights: Weights, in_place: bool = False) -> Self:
        """Return a model's weights, sorted. With `in_place`, its own large arrays are reused."""
        return cls(
            float(np.float32(weights.bias)),
            Rows.sort(weights.linear_keys, weights.linear.reshape(-1, 1), in_place),
            Rows.sort(weights.factor_keys, weights.factors, in_place),
            evidence=Rows.sort(weights.evidence_keys, weights.evidence.reshape(-1, 1)),
            history=Rows.sort(weights.history.keys, weights.history.values, in_place),
        )

    @property
    def factor_count(self) -> int:
        return self.factors.width

    @property
    def tables(self) -> list[Rows]:
        """All that follows the bias, with any layers merged."""
        return [table.flat() for table in self[1:]]

    @property
    def size(self) -> int:
        """How many rows there are."""
        return sum(len(rows.keys) for rows in self.tables)

    @property
    def is_blank(self) -> bool:
        """Whether every event gets the same prediction."""
        return not (self.linear.total(np.count_nonzero) or self.nonzero())

    def layered(self) -> Self:
        """Return these weights with the large tables as `Layers`, which kernels can search."""
        layers: Any = {name: Layers.of(getattr(self, name)) for name in LAYERED}
        return self._replace(**layers)

    def flat(self) -> "SortedWeights":
        """Return these weights with the large tables as plain `Rows`."""
        return SortedWeights(self.bias, *self.tables)

    def is_near(self, old: "SortedWeights") -> bool:
        """Return whether this is `old`'s base, with few enough changes for a delta."""
        pairs = [(getattr(old, name), getattr(self, name)) for name in LAYERED]
        return all(share_base(was, now) and not Layers.of(now).is_crowded for was, now in pairs)

    def nonzero(self) -> int:
        """Return how many served weights are not zero. A correction alone counts as one."""
        only_corrected = int(np.count_nonzero(self.linear.look_up(self.corrections.keys) == 0))
        learnt = self.linear.total(np.count_nonzero) + self.factors.total(np.count_nonzero)
        return only_corrected + learnt

    def overflows(self) -> int:
        """Return how many weights q2.13 cannot hold."""
        return self.linear.total(_count_overflows) + self.factors.total(_count_overflows)

    def served_linear(self, keys: Hashes) -> Floats:
        """Return the linear weight of each key, with its correction added."""
        return (self.linear.look_up(keys) + self.corrections.look_up(keys))[:, 0]

    def knows(self, keys: Hashes) -> Bools:
        """Return which keys have a linear weight, a correction or factors."""
        return np.logical_or(self.served_linear(keys), self.factors.look_up(keys).any(axis=1))

    def changes_since(self, old: "SortedWeights") -> "SortedWeights":
        """Return the delta that turns `old` into these weights."""
        return SortedWeights(self.bias, *map(changes, old[1:], self[1:]))

    def with_corrections(self, keys: Hashes, values: Floats) -> Self:
        """Return these weights with these corrections and no others. The keys must ascend."""
        kept = values != 0
        return self._replace(corrections=Rows(keys[kept], values[kept, None].astype(np.float32)))

    def updated(self, deltas: Sequence["SortedWeights"]) -> "SortedWeights":
        """Return these weights with deltas applied, oldest first.

        The deltas are folded into one, so that the large tables are passed over only once.
        """
        if not deltas:
            return self
        linear, factors, corrections, evidence, history = _folded(
            [delta.tables for delta in deltas]
        )
        return SortedWeights(
            bias=deltas[-1].bias,
            linear=self.linear.updated(linear),
            factors=self.factors.updated(factors),
            corrections=self.corrections.updated(corrections),
            evidence=self.evidence.updated(evidence),
            history=self.history.updated(history),
        )


def is_finite(weights: Weights) -> bool:
    parts = weights.bias, weights.linear, weights.factors, weights.evidence
    return all(np.isfinite(part).all() for part in parts)


def rounded(weights: SortedWeights, keep_zeros: bool = False) -> SortedWeights:
    """Return the weights as q2.13 holds them. The bias, and those that do not fit, stay exact.

    Rows that round to zeros are dropped, unless `keep_zeros`: in a delta they are removals.
    """
    return weights._replace(
        linear=_rounded(weights.linear.flat(), keep_zeros),
        factors=_rounded(weights.factors.flat(), keep_zeros),
    )


def _rounded(rows: Rows, keep_zeros: bool) -> Rows:
    out = Rows(np.empty_like(rows.keys), np.empty_like(rows.values))
    size = 0
    for start in range(0, len(rows.keys), _ROUNDING_BLOCK):
        block = slice(start, start + _ROUNDING_BLOCK)
        keys = rows.keys[block]
        exact = rows.values[block]
        codes = encode_fixed_point(exact, _salts(keys, rows.width))
        values = np.where(overflows(exact), exact, decode_fixed_point(codes))
        kept = np.flatnonzero(values.any(axis=1) | keep_zeros)
        filled = slice(size, size + len(kept))
        out.keys[filled] = keys[kept]
        out.values[filled] = values[kept]
        size += len(kept)
    return Rows(out.keys[:size], out.values[:size])


def _count_overflows(values: Floats) -> int:
    return int(np.count_nonzero(overflows(values)))


def _folded(deltas: Sequence[Sequence[Rows]]) -> Sequence[Rows]:
    """Return the tables of one delta that does what these do in turn. It merges them by halves."""
    if len(deltas) == 1:
        return deltas[0]
    middle = len(deltas) // 2
    older = _folded(deltas[:middle])
    newer = _folded(deltas[middle:])
    return [old.updated(new, keep_zeros=True) for old, new in zip(older, newer, strict=True)]


def _salts(keys: Hashes, width: int) -> Hashes:
    """Return a salt for each key and column. It never changes, so neither does the rounding."""
    salts: Hashes = np.add.outer(keys, np.arange(width, 2 * width, dtype=np.uint64))
    _mix_all(salts.reshape(-1))
    return salts


@kernel
def _mix_all(bits: Hashes) -> None:
    for at in range(len(bits)):
        bits[at] = mix64(bits[at])


def encode_fixed_point(values: Floats, salts: Hashes) -> NDArray[np.int16]:
    """Return the q2.13 codes of values of any shape, each rounded with its own salt."""
    if values.size != salts.size:
        raise ValueError("every value needs one salt")
    codes = np.empty(values.shape, np.int16)
    _encode(values.ravel(), salts.ravel(), codes.reshape(-1))
    return codes


def decode_fixed_point(codes: NDArray[np.int16]) -> Floats:
    return codes.astype(np.float32) * np.float32(STEP)


def overflows(values: Floats) -> Bools:
    """Return which of the values q2.13 cannot hold."""
    return (values < LOWEST) | (values > HIGHEST)


@inline
def is_clipped(value: float) -> bool:
    return not LOWEST <= value <= HIGHEST


@inline
def to_fixed_point(value: float, salt: np.uint64) -> np.int16:
    """Return a value's q2.13 code, rounded at random by its salt, and clipped to the range."""
    rounded = np.floor(value / STEP + unit_interval(mix64(salt)))
    return np.int16(min(max(rounded, LOWEST / STEP), HIGHEST / STEP))


@kernel
def _encode(values: Floats, salts: Hashes, codes: NDArray[np.int16]) -> None:
    for at in range(len(values)):
        codes[at] = to_fixed_point(values[at], salts[at])
