"""Weights sorted by key, so that a delta is found, and applied, in one pass.

An absent key and a row of zeros mean the same to a prediction. A delta therefore has the shape of
a model: it holds the new value of each row that changed, and zeros for each that was removed.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Floats, Hashes, Weights
from stream_ftrl.kernels import inline, kernel, mix64
from stream_ftrl.weights import fixed_point

_ROUNDING_BLOCK = 1 << 16  # rows at a time: salts take twice the room of the weights


class Rows(NamedTuple):
    """One row of `values` for each of `keys`, which ascend."""

    keys: Hashes
    values: Floats

    @classmethod
    def sort(cls, keys: Hashes, values: Floats) -> Self:
        order = np.argsort(keys)
        return cls(keys[order], values.take(order, axis=0))

    def read_only(self) -> "Rows":
        """As rows from a file are. Kernels would otherwise be compiled for each mix of the two."""
        rows = Rows(self.keys.view(), self.values.view())
        rows.keys.flags.writeable = rows.values.flags.writeable = False
        return rows

    def look_up(self, keys: Hashes) -> Floats:
        """A row for each key, with zeros for one that is absent."""
        values = np.zeros((len(keys), self.values.shape[1]), np.float32)
        if len(self.keys):
            places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
            found = self.keys[places] == keys
            values[found] = self.values[places[found]]
        return values


EMPTY = Rows(np.empty(0, np.uint64), np.empty((0, 1), np.float32))


class SortedWeights(NamedTuple):
    """A whole model or a delta."""

    bias: float
    linear: Rows
    factors: Rows
    corrections: Rows = EMPTY
    """Added to the linear weights when they are served. Never rounded."""
    evidence: Rows = EMPTY
    """Of the explored fields' values. It changes no prediction."""

    @classmethod
    def of(cls, weights: Weights) -> Self:
        return cls(
            float(np.float32(weights.bias)),
            Rows.sort(weights.linear_keys, weights.linear.reshape(-1, 1)),
            Rows.sort(weights.factor_keys, weights.factors),
            evidence=Rows.sort(weights.evidence_keys, weights.evidence.reshape(-1, 1)),
        )

    @property
    def factor_count(self) -> int:
        return int(self.factors.values.shape[1])

    @property
    def tables(self) -> tuple[Rows, ...]:
        return self[1:]

    @property
    def size(self) -> int:
        """How many rows there are."""
        return sum(len(rows.keys) for rows in self.tables)

    @property
    def is_blank(self) -> bool:
        """Whether every event gets the same prediction."""
        return self.size == len(self.evidence.keys)

    def nonzero(self) -> int:
        only_corrected = self.linear.look_up(self.corrections.keys) == 0
        parts = self.linear.values, self.factors.values, only_corrected
        return sum(int(np.count_nonzero(part)) for part in parts)

    def served_linear(self, keys: Hashes) -> Floats:
        return (self.linear.look_up(keys) + self.corrections.look_up(keys))[:, 0]

    def changes_since(self, old: "SortedWeights") -> "SortedWeights":
        pairs = zip(old.tables, self.tables, strict=True)
        return SortedWeights(self.bias, *(_merged(_changes, *pair) for pair in pairs))

    def with_corrections(self, keys: Hashes, values: Floats) -> Self:
        """In place of any that it has. The keys must ascend."""
        kept = values != 0
        return self._replace(corrections=Rows(keys[kept], values[kept, None].astype(np.float32)))

    def updated(self, deltas: Sequence["SortedWeights"]) -> "SortedWeights":
        """Apply deltas, oldest first. They are folded together, so the model is copied once."""
        return _overlaid(self, _folded(deltas), keep_zeros=False) if deltas else self


def is_finite(weights: Weights) -> bool:
    parts = weights.bias, weights.linear, weights.factors, weights.evidence
    return all(np.isfinite(part).all() for part in parts)


def rounded(weights: SortedWeights) -> tuple[SortedWeights, int]:
    """The weights as q2.13 holds them, and how many do not fit. Those and the bias stay exact."""
    linear, clipped_linear = _rounded(weights.linear)
    factors, clipped_factors = _rounded(weights.factors)
    return weights._replace(linear=linear, factors=factors), clipped_linear + clipped_factors


def _rounded(rows: Rows) -> tuple[Rows, int]:
    width = rows.values.shape[1]
    values, clipped = np.empty_like(rows.values), 0
    for start in range(0, len(rows.keys), _ROUNDING_BLOCK):
        block = slice(start, start + _ROUNDING_BLOCK)
        codes, count = fixed_point.encode(rows.values[block], _salts(rows.keys[block], width))
        exact = rows.values[block]
        values[block] = np.where(fixed_point.overflows(exact), exact, fixed_point.decode(codes))
        clipped += count
    kept = values.any(axis=1)
    return Rows(rows.keys[kept], values.compress(kept, axis=0)), clipped


def _folded(deltas: Sequence[SortedWeights]) -> SortedWeights:
    if len(deltas) == 1:
        return deltas[0]
    middle = len(deltas) // 2
    return _overlaid(_folded(deltas[:middle]), _folded(deltas[middle:]), keep_zeros=True)


def _overlaid(old: SortedWeights, new: SortedWeights, keep_zeros: bool) -> SortedWeights:
    pairs = zip(old.tables, new.tables, strict=True)
    return SortedWeights(new.bias, *(_merged(_overlay, *pair, keep_zeros) for pair in pairs))


def _merged(merge: Callable[..., int], old: Rows, new: Rows, *options: bool) -> Rows:
    most = len(old.keys) + len(new.keys)  # unused pages take no memory
    out = Rows(np.empty(most, np.uint64), np.empty((most, new.values.shape[1]), np.float32))
    size = merge(old.read_only(), new.read_only(), out, *options)
    return Rows(out.keys[:size], out.values[:size])


def _salts(keys: Hashes, width: int) -> Hashes:
    """A weight's salt never changes, so an unchanged weight rounds the same way every time."""
    salts: Hashes = np.add.outer(keys, np.arange(width, 2 * width, dtype=np.uint64))
    _mix_all(salts.reshape(-1))
    return salts


@kernel
def _mix_all(bits: Hashes) -> None:
    for at in range(len(bits)):
        bits[at] = mix64(bits[at])


@inline
def _comes_first(keys: Hashes, at: int, others: Hashes, other_at: int) -> bool:
    return at < len(keys) and (other_at == len(others) or keys[at] < others[other_at])


@kernel
def _changes(older: Rows, newer: Rows, out: Rows) -> int:
    (old_keys, old_values), (new_keys, new_values), (keys, values) = older, newer, out
    old = new = size = 0
    while old < len(old_keys) or new < len(new_keys):
        removed = _comes_first(old_keys, old, new_keys, new)
        added = _comes_first(new_keys, new, old_keys, old)
        keys[size] = old_keys[old] if removed else new_keys[new]
        changed = False
        for column in range(values.shape[1]):
            before = np.float32(0) if added else old_values[old, column]
            after = np.float32(0) if removed else new_values[new, column]
            values[size, column] = after
            changed |= before != after
        size += changed
        old += not added
        new += not removed
    return size


@kernel
def _overlay(older: Rows, newer: Rows, out: Rows, keep_zeros: bool) -> int:
    (old_keys, old_values), (new_keys, new_values), (keys, values) = older, newer, out
    old = new = size = 0
    while old < len(old_keys) or new < len(new_keys):
        untouched = _comes_first(old_keys, old, new_keys, new)
        added = _comes_first(new_keys, new, old_keys, old)
        keys[size] = old_keys[old] if untouched else new_keys[new]
        kept = keep_zeros
        for column in range(values.shape[1]):
            value = old_values[old, column] if untouched else new_values[new, column]
            values[size, column] = value
            kept |= value != 0
        size += kept
        old += not added
        new += not untouched
    return size
