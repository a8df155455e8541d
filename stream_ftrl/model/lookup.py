"""Lookup: finds the row and the vector of each entry of an example, for `Scratch.lookups`.

An entry takes three reads that may each miss the cache: its cell of the index, its row and its
vector. So each is asked for LOOKAHEAD entries before the next, and the row is *guessed* from the
index alone. By the time that a guess is checked against its row's key, all three are in the cache.

`look_up` checks for a prediction, and changes nothing. `admit` checks for learning, so it also lets
new features in and grants vectors.
"""

from typing import Any

import numpy as np

from stream_ftrl.batches import HISTORY_PARTS, NO_REQUEST, RESOLUTIONS, Features, LabelledRows
from stream_ftrl.config.base import MINUTE
from stream_ftrl.kernels import inline, prefetch, subroutine
from stream_ftrl.model import clock, ftrl, tuning
from stream_ftrl.model.table import (
    ABSENT,
    LAST_SECOND,
    LOOKAHEAD,
    Store,
    find_or_admit,
    find_row,
    guess_row,
    prefetch_cell,
    used_bytes,
)
from stream_ftrl.model.tuning import UNKNOWN_FIELD
from stream_ftrl.model.workspace import GUESSES, Hyperparameters, Scratch, entries_of

_ONE_AHEAD = np.uint64(LOOKAHEAD)
_TWO_AHEAD = np.uint64(2 * LOOKAHEAD)
_THREE_AHEAD = np.uint64(3 * LOOKAHEAD)
_RING = np.uint64(GUESSES)


@subroutine
def begin_guessing(store: Store, features: Features, scratch: Scratch, example: int) -> None:
    """Guess the rows of the first entries from this example on, as `_next_guess` would have."""
    start = features.starts[example]
    for entry in range(start, min(start + 2 * LOOKAHEAD, len(features.keys))):
        scratch.guesses[entry % GUESSES] = guess_row(store.lookup, features.keys[entry])


@inline
def _next_guess(store: Store, keys: Any, guesses: Any, entry: Any) -> int:
    """Return the entry's likely row, and ask for the memory of later entries."""
    last = np.uint64(len(keys) - 1)
    prefetch_cell(store.lookup, keys[min(entry + _THREE_AHEAD, last)])

    row = guess_row(store.lookup, keys[min(entry + _TWO_AHEAD, last)])
    prefetch(store.rows, row)
    prefetch(store.rows, row + 1)  # a row may end in the next cache line
    guesses[(entry + _TWO_AHEAD) % _RING] = row

    row = max(guesses[(entry + _ONE_AHEAD) % _RING], 0)
    prefetch(store.vectors, len(store.vectors) - max(store.rows[np.uint64(row)].vector, 1))
    return int(np.int64(guesses[entry % _RING]))


@inline
def look_up(store: Store, features: Features, scratch: Scratch, example: int) -> None:
    """Find the row and the vector of each entry, without changing the table."""
    for i, entry in enumerate(entries_of(features, example)):
        key = features.keys[entry]
        row = _next_guess(store, features.keys, scratch.guesses, entry)
        if row == ABSENT or store.rows[np.uint64(row)].key != key:
            row = find_row(store.lookup, store.rows, key)
        interacts = row != ABSENT and features.interacts[entry]
        number = store.rows[np.uint64(row)].vector if interacts else 0
        lookup = scratch.lookups[np.uint64(i)]
        lookup.row = row
        lookup.vector = len(store.vectors) - number if number > 0 else ABSENT


@inline
def admit(
    store: Store, params: Hyperparameters, rows: LabelledRows, scratch: Scratch, example: int
) -> None:
    """Find the row and the vector of each entry, and count the example as learnt.

    A new feature gets a row if admission lets it in. Each row is stamped with the clock, which has
    been advanced to this example.
    """
    features = rows.features
    counts = store.counts[0]
    second = min(counts.clock // 1000, LAST_SECOND)
    # Without a request id, only the time says what was shown together. Times that are rounded to
    # the minute, or further, do not.
    by_time = rows.requests[example] == NO_REQUEST and rows.watermarks[example] % MINUTE != 0
    slate_start = max(second - tuning.SIBLING_SECONDS, 0) if by_time else second
    for i, entry in enumerate(entries_of(features, example)):
        key = features.keys[entry]
        found = _next_guess(store, features.keys, scratch.guesses, entry)
        if found == ABSENT or store.rows[np.uint64(found)].key != key:
            found = find_or_admit(store, key)
        lookup = scratch.lookups[np.uint64(i)]
        vector = ABSENT
        if found != ABSENT:
            row = store.rows[np.uint64(found)]
            last_seen = row.seen
            lookup.tunes = tuning.may_tune(row, last_seen > slate_start)
            lookup.idle_seconds = second - last_seen
            row.seen = second
            if row.field == UNKNOWN_FIELD:
                row.field = _field_number(store, features, example, int(np.int64(entry)))
            if features.interacts[entry]:
                if row.vector > 0:
                    vector = len(store.vectors) - row.vector
                elif params.min_count > 0:
                    _count_toward_vector(store, params, row)
        lookup.row = found
        lookup.vector = vector
    counts.examples += 1
    clock.refill(counts, params.longest_step)


@subroutine
def _field_number(store: Store, features: Features, example: int, entry: int) -> int:
    """Return the number under which the tuner keeps the entry's scales.

    Each resolution of a number has its own, and so has each part of a history. Those are known by
    how many entries they have.
    """
    fields = features.fields
    first = entry
    stop = entry + 1
    if features.values[entry] == 1:
        while first > features.starts[example] and fields[first - 1] == fields[entry]:
            first -= 1
        while stop < features.starts[example + 1] and fields[stop] == fields[entry]:
            stop += 1
    parts = stop - first
    part = entry - first if parts in (RESOLUTIONS, HISTORY_PARTS) else 0
    return tuning.number_of_part(store.tuner, fields[entry], part, parts)


@inline
def _count_toward_vector(store: Store, params: Hyperparameters, row: Any) -> None:
    """Count an example of a feature that has no vector, and grant it one at its `min_count`-th.

    A vector granted now takes part from the feature's next example on.
    """
    examples = 1 - row.vector
    if examples < params.min_count:
        row.vector -= 1
    elif used_bytes(store) + store.vectors.itemsize <= store.block_bytes:
        counts = store.counts[0]
        counts.vectors += 1
        row.vector = counts.vectors
        vector = store.vectors[len(store.vectors) - row.vector]
        ftrl.seed_factors(vector, row.key, params.deviation, params.factors)
        counts.nonzero_vectors += ftrl.has_nonzero_factors(vector, params.factors)
