"""Turns the past of a value into features. The trainer and every scorer do it by this one code.

A field with `history: true` gives a second field, such as `history of item_id`. That has six
categories, or *parts*, which say what a weight cannot: how old the value is, and how it has done
lately. Their weights are shared by all values, so they also help one that has hardly been seen.

    count, by the hour and by the week    round(2 log2(n + 1))
    lift, by the hour and by the week     round(6 ln((c + 1) / (n * the overall click rate + 1)))
    idle                                  the bit length of the minutes since it was last seen
    age                                   the bit length of the minutes since it was first seen

n and c are its impressions and clicks. `model/history.py` counts them, and works out the first four
parts. A *past* is those four, as the bytes of one number, and the two times. Counts decay only when
the value is seen, so the hour's parts also say for how many hours it has been idle since.

A row's history stands after its other entries, and a value with no past has none. It interacts, but
does not count toward the m by which pairs are divided: a past would else weaken all other pairs.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import HISTORY_PARTS, PAST_WIDTH, Bools, Bytes, Features, Hashes, Ints
from stream_ftrl.config.events import history_name
from stream_ftrl.events.entries import copy_entries
from stream_ftrl.events.features import field_id, key_of
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.kernels import inline, kernel, last

FIRST_SEEN, LAST_SEEN, COUNTED = range(3)
"""The columns of a past. COUNTED is 0 only where there is none."""
NO_VALUE = np.uint64(0)

_IDLE, _AGE = 4, 5  # the parts before them are the bytes of COUNTED, from the lowest
_BY_THE_HOUR = (0, 2)
_MOST_IDLE_HOURS = 2
_CATEGORIES = 256 * (_MOST_IDLE_HOURS + 1)  # of a part


class HistoryFields(NamedTuple):
    """The fields that have history, as kernels see them."""

    sources: NDArray[np.uint32]
    """The id of each field itself."""
    ids: NDArray[np.uint32]
    """The id of its history."""
    keys: Hashes
    """By field, part and category."""

    @classmethod
    def of(cls, names: Sequence[str]) -> Self:
        keys = np.empty((len(names), HISTORY_PARTS, _CATEGORIES), np.uint64)
        for name, own in zip(names, keys, strict=True):
            _hash_categories(np.uint64(hash_text(history_name(name))), np.empty(4, np.uint8), own)
        return cls(
            sources=np.array([field_id(name) for name in names], np.uint32),
            ids=np.array([field_id(history_name(name)) for name in names], np.uint32),
            keys=keys,
        )


class Lookups(NamedTuple):
    """The values of some rows, and buffers for what is known of them."""

    values: Hashes
    """By row and field: the value's key, or NO_VALUE."""
    pasts: NDArray[np.uint32]
    """By row, field and column. They start as zeros."""
    nows: Ints
    """By row: the second from which idle time and age are taken."""

    @classmethod
    def of(cls, features: Features, fields: HistoryFields) -> Self:
        values = np.empty((features.size, len(fields.ids)), np.uint64)
        _find_values(features, fields.sources, values)
        pasts = np.zeros((*values.shape, PAST_WIDTH), np.uint32)
        return cls(values, pasts, np.empty(features.size, np.int64))


def with_history(features: Features, fields: HistoryFields, lookups: Lookups) -> Features:
    """Return a copy of the rows, each with the parts of the pasts that were found for it."""
    out = Features.empty(features.size, len(features.keys) + HISTORY_PARTS * lookups.values.size)
    _append_parts(features, fields, lookups, out)
    return out.first(features.size)


@inline
def history_size(features: Features, row: int) -> int:
    """Return how many of a row's last entries are history.

    Each history is known by its run of six entries of one field, which interact and are 1.
    """
    fields = features.fields
    stop = int(features.starts[row + 1])
    while (
        stop - HISTORY_PARTS > features.starts[row]
        and fields[stop - 1] == fields[stop - HISTORY_PARTS] != fields[stop - HISTORY_PARTS - 1]
        and features.values[stop - 1] == 1
        and features.interacts[stop - 1]
    ):
        stop -= HISTORY_PARTS
    return int(features.starts[row + 1] - stop)


def without_history(features: Features) -> Features:
    """Return the rows as they were hashed."""
    return features.without(is_history(features))


def is_history(features: Features) -> Bools:
    """Return which entries are parts of a history."""
    mask = np.zeros(len(features.keys), np.bool_)
    _mark_history(features, mask)
    return mask


@kernel
def _mark_history(features: Features, mask: Bools) -> None:
    for row in range(len(features.starts) - 1):
        stop = features.starts[row + 1]
        for entry in range(stop - history_size(features, row), stop):
            mask[entry] = True


@kernel
def _hash_categories(name: np.uint64, text: Bytes, keys: Hashes) -> None:
    for part in range(HISTORY_PARTS):
        for category in range(_CATEGORIES):
            keys[part, category] = key_of(category, part, name, text)


@kernel
def _find_values(features: Features, sources: NDArray[np.uint32], values: Hashes) -> None:
    """Fill in each row's value of each field. Of an array, that is the first item."""
    for row in range(len(values)):
        entries = range(np.uint64(features.starts[row]), np.uint64(features.starts[row + 1]))
        for field in range(len(sources)):
            values[row, field] = NO_VALUE
            for entry in entries:
                if features.fields[entry] == sources[field]:
                    values[row, field] = features.keys[entry]
                    break


@kernel
def _append_parts(
    features: Features, fields: HistoryFields, lookups: Lookups, out: Features
) -> None:
    used = 0
    out.starts[0] = 0
    for row in range(len(lookups.nows)):
        used = copy_entries(features, features.starts[row], features.starts[row + 1], out, used)
        for field in range(len(fields.ids)):
            past = lookups.pasts[row, field]
            if not past[COUNTED]:
                continue
            for part in range(HISTORY_PARTS):
                at = np.uint64(used + part)
                out.keys[at] = fields.keys[field, part, _category(past, part, lookups.nows[row])]
                out.values[at] = 1
                out.interacts[at] = True
                out.fields[at] = fields.ids[field]
            used += HISTORY_PARTS
        out.starts[row + 1] = used


@inline
def _category(past: NDArray[np.uint32], part: int, now: int) -> np.uint64:
    """Return the category of one part."""
    idle_minutes = (now - past[LAST_SEEN]) // 60
    if part == _IDLE:
        return np.uint64(_bit_length(idle_minutes))
    if part == _AGE:
        return np.uint64(_bit_length((now - past[FIRST_SEEN]) // 60))
    idle_hours = min(idle_minutes // 60, _MOST_IDLE_HOURS) if part in _BY_THE_HOUR else 0
    return np.uint64(256 * idle_hours + (past[COUNTED] >> 8 * part & 0xFF))


@inline
def _bit_length(number: int) -> int:
    return last(number) + 1
