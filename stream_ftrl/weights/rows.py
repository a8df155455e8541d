"""A version's weights, or a delta, which has the same shape."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Floats, Hashes, Weights
from stream_ftrl.kernels import kernel, mix64
from stream_ftrl.weights import fixed_point
from stream_ftrl.weights.tables import EMPTY, Layers, Rows, Table, changes, share_base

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
        codes = fixed_point.encode(exact, _salts(keys, rows.width))
        values = np.where(fixed_point.overflows(exact), exact, fixed_point.decode(codes))
        kept = np.flatnonzero(values.any(axis=1) | keep_zeros)
        filled = slice(size, size := size + len(kept))
        out.keys[filled], out.values[filled] = keys[kept], values[kept]
    return Rows(out.keys[:size], out.values[:size])


def _count_overflows(values: Floats) -> int:
    return int(np.count_nonzero(fixed_point.overflows(values)))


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
