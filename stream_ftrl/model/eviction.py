"""Passes over the whole table: forgetting features, and reading out the weights."""

from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Bools, Hashes, Ints
from stream_ftrl.kernels import inline, kernel
from stream_ftrl.model import ftrl, simd
from stream_ftrl.model.ftrl import intercept
from stream_ftrl.model.table import Store, Table
from stream_ftrl.model.tuning import FACTORS, LINEAR, OTHER_FIELDS, UNKNOWN_FIELD
from stream_ftrl.model.workspace import Hyperparameters

_GRADES = 2**15


def expire(table: Table, before: int) -> int:
    """Forget the features last seen before this event time. Returns how many."""
    return _remove(table, table.rows["seen"] < max(before // 1000, 0))


def forget_field(table: Table, field_id: int, keys: Hashes) -> int:
    """Start a field afresh. `keys` finds its rows that do not know their field."""
    tuner, rows = table.store.tuner, table.rows
    to_delete = np.isin(rows["key"], keys)
    for number in np.flatnonzero(tuner.field_ids[1:OTHER_FIELDS] == field_id) + 1:
        to_delete |= rows["field"] == number
        tuner.scales[number] = tuner.new().scales[number]
    return _remove(table, to_delete)


def forget_keys(table: Table, keys: Hashes) -> int:
    return _remove(table, np.isin(table.rows["key"], keys))


def keys_of_field(table: Table, field_id: int) -> Hashes:
    """With those of the rows that do not know their field."""
    own = np.flatnonzero(table.store.tuner.field_ids[1:OTHER_FIELDS] == field_id) + 1
    numbers = [UNKNOWN_FIELD, *(own.tolist() or [OTHER_FIELDS])]
    keys: Hashes = table.rows["key"][np.isin(table.rows["field"], numbers)]
    return keys


def evict(table: Table, target_bytes: int) -> int:
    """Forget the least useful features until the rest fit the target. Returns how many.

    A feature's use is sqrt(n) / (1 + idle seconds): how much it has learnt, and how lately.
    """
    to_delete = np.zeros(table.size, np.bool_)
    _mark_least_useful(
        table.store, table.used_bytes - target_bytes, np.zeros(_GRADES, np.int64), to_delete
    )
    return _remove(table, to_delete)


def _remove(table: Table, to_delete: Bools) -> int:
    removed = int(np.count_nonzero(to_delete))
    if removed:
        _compact(table.store, to_delete, np.zeros(len(table.vectors) + 1, np.int32))
        table.reindex()
        table.layout_changes += 1
    return removed


@inline
def _grade(row: Any, second: int) -> int:
    """The top bits of a positive float32, which sort as it does."""
    use = np.float32(row.root_n / (1 + second - row.seen))
    return int(use.view(np.uint32) >> 16)


@inline
def _bytes_of(store: Store, row: Any) -> int:
    return int(store.rows.itemsize + (row.vector > 0) * store.vectors.itemsize)


@kernel
def _mark_least_useful(store: Store, excess: int, bytes_by_grade: Ints, to_delete: Bools) -> None:
    second = store.counts[0].watermark // 1000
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
    """Close the gaps, keeping rows and vectors in order."""
    rows, vectors, counts = store.rows, store.vectors, store.counts[0]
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
def count_nonzero(store: Store, rules: Hyperparameters) -> None:
    """Learning keeps these two counts as it goes; anything else that changes the table recounts."""
    counts = store.counts[0]
    counts.nonzero_rows = counts.nonzero_vectors = 0
    for number in range(counts.rows):
        counts.nonzero_rows += ftrl.is_nonzero(store.rows[number], rules.linear)
    for number in range(1, counts.vectors + 1):
        counts.nonzero_vectors += ftrl.has_nonzero_factors(store.vectors[-number], rules.factors)


class Selection(NamedTuple):
    """The rows that were learnt from this second on, or whose field is marked."""

    since: int
    fields: Bools
    zeros_too: bool


@kernel
def read_weights(
    store: Store, rules: Hyperparameters, chosen: Selection, linear: Any, factors: Any
) -> tuple[int, int]:
    """Fill each pair of arrays with keys and weights, times their scales. Returns how many."""
    weights, vectors, scales = 0, 0, store.tuner.scales
    for number in range(store.counts[0].rows):
        row = store.rows[number]
        if row.seen < chosen.since and not chosen.fields[row.field]:
            continue
        if chosen.zeros_too or ftrl.is_nonzero(row, rules.linear):
            linear[0][weights] = row.key
            linear[1][weights] = scales[row.field, LINEAR].value * ftrl.linear_weight(
                row, rules.linear
            )
            weights += 1
        if row.vector <= 0:
            continue
        vector = store.vectors[-row.vector]
        if chosen.zeros_too or ftrl.has_nonzero_factors(vector, rules.factors):
            factors[0][vectors] = row.key
            shrunk = ftrl.shrinkage(ftrl.squared_length(vector), rules.factors)
            v = ftrl.factors(vector, shrunk, rules.factors)
            simd.store(factors[1][vectors].v, v * scales[row.field, FACTORS].value)
            vectors += 1
    return weights, vectors


@kernel
def read_bias(bias: Any, rules: Hyperparameters) -> float:
    return intercept(bias[0], rules.bias)
