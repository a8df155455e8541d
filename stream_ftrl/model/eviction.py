"""Passes over the whole table: expiry, eviction, and the export of the weights.

Each way of removing features picks rows. The rest are then moved together, so that rows and vectors
stay dense and in order of arrival, and the index is built afresh.
"""

from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Bools, Floats, Hashes, Ints, State, Weights
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.kernels import inline, kernel
from stream_ftrl.model import ftrl, simd
from stream_ftrl.model.table import INDEX_BYTES_A_ROW, ROW, Store, Table
from stream_ftrl.model.tuning import (
    FACTORS,
    LINEAR,
    OTHER_FIELDS,
    UNKNOWN_FIELD,
    Tuner,
    own_numbers,
)
from stream_ftrl.model.workspace import Hyperparameters

_GRADES = 2**15  # as many as the top half of a positive float32 has values
EVICT_ABOVE = 0.98  # of the block
EVICT_DOWN_TO = 0.88


# Removing features


def budget_for(state: State, settings: ModelSettings) -> int:
    """Return about the least memory budget in which a saved model's features all stay."""
    block = (state["rows"].nbytes + state["vectors"].nbytes) / EVICT_DOWN_TO
    return int(block * (1 + INDEX_BYTES_A_ROW / ROW.itemsize)) + settings.admission.filter_bytes


def expire(table: Table, before: int) -> int:
    """Remove the features last seen before this time of the model's clock. Return how many."""
    return _remove(table, table.rows["seen"] < max(before // 1000, 0))


def evict(table: Table, target_bytes: int) -> int:
    """Remove the least useful features until the rest fit the target. Return how many.

    A feature's use is sqrt(n) / (1 + idle seconds): how much it has learnt, and how lately.
    """
    to_delete = np.zeros(table.size, np.bool_)
    excess = table.used_bytes - target_bytes
    _pick_least_useful(table.store, excess, np.zeros(_GRADES, np.int64), to_delete)
    return _remove(table, to_delete)


def forget_keys(table: Table, keys: Hashes) -> int:
    """Remove these features. Return how many of them the table had."""
    return _remove(table, np.isin(table.rows["key"], keys))


def forget_field(table: Table, field_id: int, keys: Hashes) -> int:
    """Remove a field's features and reset its scales. Return how many features went.

    `keys` finds those of its rows that do not know their field.
    """
    tuner = table.store.tuner
    to_delete = np.isin(table.rows["key"], keys)
    for number in own_numbers(tuner, field_id):
        to_delete |= table.rows["field"] == number
        tuner.scales[number] = Tuner.new().scales[number]
    return _remove(table, to_delete)


def keys_of_field(table: Table, field_id: int) -> Hashes:
    """Return the keys that may be the field's, which include those of rows that know no field."""
    numbers = own_numbers(table.store.tuner, field_id) or [OTHER_FIELDS]
    keys: Hashes = table.rows["key"][np.isin(table.rows["field"], [UNKNOWN_FIELD, *numbers])]
    return keys


def _remove(table: Table, to_delete: Bools) -> int:
    removed = int(np.count_nonzero(to_delete))
    if removed:
        _compact(table.store, to_delete, np.zeros(len(table.vectors) + 1, np.int32))
        table.reindex()
        table.layout_changes += 1
    return removed


@inline
def _grade(row: Any, second: int) -> int:
    """Return the row's use, coarsely: the top bits of a positive float32 sort as it does."""
    use = np.float32(row.root_n / (1 + second - row.seen))
    return int(use.view(np.uint32) >> 16)


@inline
def _bytes_of(store: Store, row: Any) -> int:
    return int(store.rows.itemsize + (row.vector > 0) * store.vectors.itemsize)


@kernel
def _pick_least_useful(store: Store, excess: int, bytes_by_grade: Ints, to_delete: Bools) -> None:
    """Set `to_delete` for the lowest grades that free `excess` bytes. A histogram saves a sort."""
    second = store.counts[0].clock // 1000
    for number in range(len(to_delete)):
        row = store.rows[number]
        bytes_by_grade[_grade(row, second)] += _bytes_of(store, row)
    cut = 0
    while bytes_by_grade[cut] < excess:
        excess -= bytes_by_grade[cut]
        cut += 1
    for number in range(len(to_delete)):
        row = store.rows[number]
        grade = _grade(row, second)
        to_delete[number] = grade < cut
        if grade == cut and excess > 0:  # among equals, the oldest go
            to_delete[number] = True
            excess -= _bytes_of(store, row)


@kernel
def _compact(store: Store, to_delete: Bools, renumbered: Any) -> None:
    """Close the gaps, keeping rows and vectors in order.

    `renumbered` starts as zeros. By a vector's old number, it gets first whether the vector stays,
    and then its new number.
    """
    rows = store.rows
    vectors = store.vectors
    counts = store.counts[0]
    for number in range(len(to_delete)):
        if not to_delete[number] and rows[number].vector > 0:
            renumbered[rows[number].vector] = 1
    counts.vectors = 0
    for number in range(1, len(renumbered)):
        if renumbered[number]:
            counts.vectors += 1
            renumbered[number] = counts.vectors
            vectors[-counts.vectors] = vectors[-number]
    counts.rows = 0
    for number in range(len(to_delete)):
        if not to_delete[number]:
            if rows[number].vector > 0:
                rows[number].vector = renumbered[rows[number].vector]
            rows[counts.rows] = rows[number]
            counts.rows += 1


@kernel
def count_nonzero(store: Store, params: Hyperparameters) -> None:
    """Count the rows and vectors that are not zero.

    Learning keeps both counts as it goes. Anything else that changes the table must call this.
    """
    counts = store.counts[0]
    counts.nonzero_rows = counts.nonzero_vectors = 0
    for number in range(counts.rows):
        counts.nonzero_rows += ftrl.is_nonzero(store.rows[number], params.linear)
    for number in range(1, counts.vectors + 1):
        counts.nonzero_vectors += ftrl.has_nonzero_factors(store.vectors[-number], params.factors)


# Exporting the weights


class Selection(NamedTuple):
    """Which rows to export: those learnt from the second `since` on, and all of some fields."""

    since: int
    fields: Bools
    """By the field's number."""
    zeros_too: bool

    @classmethod
    def all_nonzero(cls) -> Self:
        return cls(since=0, fields=np.ones(OTHER_FIELDS + 1, np.bool_), zeros_too=False)


class _Export(NamedTuple):
    """Buffers for the columns of `Weights`."""

    linear_keys: Hashes
    linear: Floats
    factor_keys: Hashes
    factors: Any
    """Records with one field, `v`, since that is what `simd` stores to."""


def export_weights(
    table: Table, bias: Any, params: Hyperparameters, factors: int, selection: Selection
) -> Weights:
    """Return the selected weights, each times its field's scale, as a scorer takes them."""
    # Large enough for all. Unused pages take no memory.
    out = _Export(
        linear_keys=np.empty(table.size, np.uint64),
        linear=np.empty(table.size, np.float32),
        factor_keys=np.empty(len(table.vectors), np.uint64),
        factors=np.empty(len(table.vectors), _factors_dtype(factors)),
    )
    rows, vectors = _read_weights(table.store, params, selection, out)
    return Weights(
        bias=_read_bias(bias, params),
        linear_keys=out.linear_keys[:rows],
        linear=out.linear[:rows],
        factor_keys=out.factor_keys[:vectors],
        factors=out.factors[:vectors].view(np.float32).reshape(vectors, factors),
        only_changes=selection.zeros_too,
    )


@cache
def _factors_dtype(factors: int) -> np.dtype[np.void]:
    return np.dtype([("v", "f4", (max(factors, 1),))])


@kernel
def _read_weights(
    store: Store, params: Hyperparameters, selection: Selection, out: _Export
) -> tuple[int, int]:
    """Fill `out`, and return how many linear weights and how many vectors it has."""
    scales = store.tuner.scales
    rows = vectors = 0
    for number in range(store.counts[0].rows):
        row = store.rows[number]
        if row.seen < selection.since and not selection.fields[row.field]:
            continue
        if selection.zeros_too or ftrl.is_nonzero(row, params.linear):
            w = ftrl.linear_weight(row, params.linear)
            out.linear_keys[rows] = row.key
            out.linear[rows] = scales[row.field, LINEAR].value * w
            rows += 1
        if row.vector <= 0:
            continue
        vector = store.vectors[-row.vector]
        if selection.zeros_too or ftrl.has_nonzero_factors(vector, params.factors):
            shrunk = ftrl.shrinkage(ftrl.squared_length(vector), params.factors)
            v = ftrl.factors(vector, shrunk, params.factors)
            out.factor_keys[vectors] = row.key
            simd.store(out.factors[vectors].v, v * scales[row.field, FACTORS].value)
            vectors += 1
    return rows, vectors


@kernel
def _read_bias(bias: Any, params: Hyperparameters) -> float:
    return ftrl.intercept(bias[0], params.bias)
