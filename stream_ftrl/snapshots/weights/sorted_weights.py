"""A version's weights, or a delta, which has the same shape."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Floats, Hashes, Weights
from stream_ftrl.kernels import inline, kernel, mix64, unit_interval
from stream_ftrl.snapshots.weights.rows import EMPTY, Layers, Rows, Table, changes, share_base

# MERGED: q2.13: a weight in 16 bits (McMahan et al. 2013, section 4.2).
#
# A sign, two bits before the point and thirteen after it cover -4 to 4 in steps of 2^-13. Rounding is
#
#     code = floor(2^13 w + R),    R uniform on [0, 1)
#
# so its error has mean zero. R is drawn from a salt, and the same value and salt give the same code.

STEP = 2.0**-13
LOWEST, HIGHEST = -(2**15) * STEP, (2**15 - 1) * STEP


def encode_fixed_point(values: Floats, salts: Hashes) -> NDArray[np.int16]:
    """The codes of values of any shape, each with its own salt."""
    if values.size != salts.size:
        raise ValueError("every value needs one salt")
    codes = np.empty(values.shape, np.int16)
    _encode(values.ravel(), salts.ravel(), codes.reshape(-1))
    return codes


def decode_fixed_point(codes: NDArray[np.int16]) -> Floats:
    return codes.astype(np.float32) * np.float32(STEP)


def overflows(values: Floats) -> Bools:
    return (values < LOWEST) | (values > HIGHEST)


@inline
def is_clipped(value: float) -> bool:
    return not LOWEST <= value <= HIGHEST


@inline
def to_fixed_point(value: float, salt: np.uint64) -> np.int16:
    rounded = np.floor(value / STEP + unit_interval(mix64(salt)))
    return np.int16(min(max(rounded, LOWEST / STEP), HIGHEST / STEP))


@kernel
def _encode(values: Floats, salts: Hashes, codes: NDArray[np.int16]) -> None:
    for at in range(len(values)):
        codes[at] = to_fixed_point(values[at], salts[at])


_ROUNDING_BLOCK = 1 << 16  # rows at a time: salts take twice the room of the weights


class SortedWeights(NamedTuple):
    bias: float
    linear: Table
    factors: Table
    corrections: Rows = EMPTY
    """Added to the linear weights when they are served. Never rounded."""
    evidence: Rows = EMPTY
    """Of the explored fields' values. It changes no prediction."""

    @classmethod
    def of(cls, weights: Weights, in_place: bool = False) -> Self:
        return cls(
            float(np.float32(weights.bias)),
            Rows.sort(weights.linear_keys, weights.linear.reshape(-1, 1), in_place),
            Rows.sort(weights.factor_keys, weights.factors, in_place),
            evidence=Rows.sort(weights.evidence_keys, weights.evidence.reshape(-1, 1)),
        )

    @property
    def factor_count(self) -> int:
        return self.factors.width

    @property
    def tables(self) -> tuple[Rows, Rows, Rows, Rows]:
        """Layers are copied into one."""
        return self.linear.flat(), self.factors.flat(), self.corrections, self.evidence

    @property
    def size(self) -> int:
        """How many rows there are."""
        return sum(len(rows.keys) for rows in self.tables)

    @property
    def is_blank(self) -> bool:
        """Whether every event gets the same prediction."""
        return not (self.linear.total(np.count_nonzero) or self.nonzero())

    def layered(self) -> Self:
        return self._replace(linear=Layers.of(self.linear), factors=Layers.of(self.factors))

    def flat(self) -> "SortedWeights":
        return SortedWeights(self.bias, *self.tables)

    def is_near(self, old: "SortedWeights") -> bool:
        """Whether it is `old`'s base with few enough changes for a delta."""
        pairs = (old.linear, self.linear), (old.factors, self.factors)
        return all(share_base(was, now) and not Layers.of(now).is_crowded for was, now in pairs)

    def nonzero(self) -> int:
        only_corrected = int(np.count_nonzero(self.linear.look_up(self.corrections.keys) == 0))
        return only_corrected + sum(t.total(np.count_nonzero) for t in (self.linear, self.factors))

    def overflows(self) -> int:
        """How many weights q2.13 cannot hold."""
        return self.linear.total(_count_overflows) + self.factors.total(_count_overflows)

    def served_linear(self, keys: Hashes) -> Floats:
        return (self.linear.look_up(keys) + self.corrections.look_up(keys))[:, 0]

    def changes_since(self, old: "SortedWeights") -> "SortedWeights":
        linear, factors, corrections, evidence = map(changes, old[1:], self[1:])
        return SortedWeights(self.bias, linear, factors, corrections, evidence)

    def with_corrections(self, keys: Hashes, values: Floats) -> Self:
        """In place of any that it has. The keys must ascend."""
        kept = values != 0
        return self._replace(corrections=Rows(keys[kept], values[kept, None].astype(np.float32)))

    def updated(self, deltas: Sequence["SortedWeights"]) -> "SortedWeights":
        """Apply deltas, oldest first. They are folded together, so that this is done once."""
        if not deltas:
            return self
        linear, factors, corrections, evidence = _folded([delta.tables for delta in deltas])
        large = self.linear.updated(linear), self.factors.updated(factors)
        small = self.corrections.updated(corrections), self.evidence.updated(evidence)
        return SortedWeights(deltas[-1].bias, *large, *small)


def is_finite(weights: Weights) -> bool:
    parts = weights.bias, weights.linear, weights.factors, weights.evidence
    return all(np.isfinite(part).all() for part in parts)


def rounded(weights: SortedWeights, keep_zeros: bool = False) -> SortedWeights:
    """As q2.13 holds them. The bias, and the weights that do not fit, stay exact."""
    linear, factors = (_rounded(rows, keep_zeros) for rows in weights.tables[:2])
    return weights._replace(linear=linear, factors=factors)


def _rounded(rows: Rows, keep_zeros: bool) -> Rows:
    out, size = Rows(np.empty_like(rows.keys), np.empty_like(rows.values)), 0
    for start in range(0, len(rows.keys), _ROUNDING_BLOCK):
        block = slice(start, start + _ROUNDING_BLOCK)
        keys, exact = rows.keys[block], rows.values[block]
        codes = encode_fixed_point(exact, _salts(keys, rows.width))
        values = np.where(overflows(exact), exact, decode_fixed_point(codes))
        kept = np.flatnonzero(values.any(axis=1) | keep_zeros)
        filled = slice(size, size := size + len(kept))
        out.keys[filled], out.values[filled] = keys[kept], values[kept]
    return Rows(out.keys[:size], out.values[:size])


def _count_overflows(values: Floats) -> int:
    return int(np.count_nonzero(overflows(values)))


def _folded(deltas: Sequence[Sequence[Rows]]) -> Sequence[Rows]:
    if len(deltas) == 1:
        return deltas[0]
    pairs = zip(
        _folded(deltas[: len(deltas) // 2]), _folded(deltas[len(deltas) // 2 :]), strict=True
    )
    return [old.updated(new, keep_zeros=True) for old, new in pairs]


def _salts(keys: Hashes, width: int) -> Hashes:
    """A weight's salt never changes, so an unchanged weight rounds the same way every time."""
    salts: Hashes = np.add.outer(keys, np.arange(width, 2 * width, dtype=np.uint64))
    _mix_all(salts.reshape(-1))
    return salts


@kernel
def _mix_all(bits: Hashes) -> None:
    for at in range(len(bits)):
        bits[at] = mix64(bits[at])
