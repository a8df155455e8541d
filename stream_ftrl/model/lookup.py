"""Finding each entry's row and vector, admitting features and granting vectors."""

from typing import Any

import numpy as np

from stream_ftrl.batches import NO_REQUEST, RESOLUTIONS, Features, LabelledRows
from stream_ftrl.config.base import MINUTE
from stream_ftrl.kernels import inline, prefetch, subroutine
from stream_ftrl.model import ftrl, tuning
from stream_ftrl.model.table import (
    ABSENT,
    LOOKAHEAD,
    Store,
    find_or_admit,
    find_row,
    guess_row,
    prefetch_cell,
    used_bytes,
)
from stream_ftrl.model.tuning import UNKNOWN_FIELD
from stream_ftrl.model.workspace import Hyperparameters, Scratch, entries_of


@inline
def guess_rows(store: Store, keys: Any, rows: Any, start: int, stop: int) -> None:
    for entry in range(start, stop):
        prefetch_cell(store.lookup, keys[np.uint64(min(entry + LOOKAHEAD, len(keys) - 1))])
        row = guess_row(store.lookup, keys[np.uint64(entry)])
        prefetch(store.rows, row)
        prefetch(store.rows, row + 1)  # a row may end in the next cache line
        rows[np.uint64(entry)] = row


@inline
def look_up(store: Store, features: Features, scratch: Scratch, start: int, stop: int) -> None:
    guess_rows(store, features.keys, scratch.rows, start, stop)
    for entry in range(np.uint64(start), np.uint64(stop)):
        key, row = features.keys[entry], int(np.int64(scratch.rows[entry]))
        if row != ABSENT and store.rows[np.uint64(row)].key != key:
            row = scratch.rows[entry] = find_row(store.lookup, store.rows, key)
        interacts = row != ABSENT and features.interacts[entry]
        number = store.rows[np.uint64(row)].vector if interacts else 0
        scratch.vectors[entry] = len(store.vectors) - number if number > 0 else ABSENT


@inline
def admit(
    store: Store, rules: Hyperparameters, batch: LabelledRows, scratch: Scratch, example: int
) -> None:
    """Settle the row and the vector of each entry, and mark the rows as seen."""
    features, counts = batch.features, store.counts[0]
    counts.watermark = max(counts.watermark, batch.watermarks[example])
    second = min(counts.watermark // 1000, 2**32 - 1)
    # Times that are rounded to the minute, or further, say nothing of what was shown together.
    unnamed = batch.requests[example] == NO_REQUEST and batch.watermarks[example] % MINUTE != 0
    since = max(second - tuning.SIBLING_SECONDS, 0) if unnamed else second
    for entry in entries_of(features, example):
        key, found, place = features.keys[entry], int(np.int64(scratch.rows[entry])), ABSENT
        if found == ABSENT or store.rows[np.uint64(found)].key != key:
            found = scratch.rows[entry] = find_or_admit(store, key)
        if found != ABSENT:
            row = store.rows[np.uint64(found)]
            scratch.lately[entry], scratch.idle[entry] = row.seen > since, second - row.seen
            row.seen = second
            if row.field == UNKNOWN_FIELD:
                row.field = _number_of(store, features, example, int(np.int64(entry)))
            if features.interacts[entry]:
                if row.vector > 0:
                    place = len(store.vectors) - row.vector
                elif rules.min_count > 0:
                    _count_toward_vector(store, rules, row)
        scratch.vectors[entry] = place
    counts.examples += 1


@subroutine
def _number_of(store: Store, features: Features, example: int, entry: int) -> int:
    """Of the entry's scales. Each of a number's resolutions has its own."""
    fields, first, stop = features.fields, entry, entry + 1
    if features.values[entry] == 1:
        while first > features.starts[example] and fields[first - 1] == fields[entry]:
            first -= 1
        while stop < features.starts[example + 1] and fields[stop] == fields[entry]:
            stop += 1
    resolution = entry - first if stop - first == RESOLUTIONS else 0
    return tuning.number_of_resolution(store.tuner, fields[entry], resolution)


@inline
def _count_toward_vector(store: Store, rules: Hyperparameters, row: Any) -> None:
    """A vector granted now takes part from the feature's next example on."""
    if 1 - row.vector < rules.min_count:
        row.vector -= 1
    elif used_bytes(store) + store.vectors.itemsize <= store.block_bytes:
        counts = store.counts[0]
        counts.vectors += 1
        row.vector = counts.vectors
        vector = store.vectors[len(store.vectors) - row.vector]
        ftrl.seed_factors(vector, row.key, rules.deviation, rules.factors)
        counts.nonzero_vectors += ftrl.has_nonzero_factors(vector, rules.factors)
