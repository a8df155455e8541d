"""Counts the past of each value that has history, so that it is learnt with no skew.

A version knows only the labels that were final when it was published, a *lag* after their
impressions. So an example of time t must be learnt with the past as it was at t - lag, while a
version carries all that is counted. Each value therefore has two pasts:

    count ─> latest ─> a queue, for one lag ─> delayed
             published                         learnt with

The queue has one entry for a value and a *step* of time, which is filled in when the step ends. So
a busy value needs few entries, and an example sees just what a version would that was published as
a step began. For either past, *now* is the time of the last value that was counted in it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Bools, Ints, LabelledRows
from stream_ftrl.config.base import DAY, HOUR, SECOND
from stream_ftrl.events.history import (
    COUNTED,
    FIRST_SEEN,
    LAST_SEEN,
    NO_VALUE,
    HistoryFields,
    Lookups,
)
from stream_ftrl.kernels import inline, kernel, prefetch, subroutine
from stream_ftrl.model import clock
from stream_ftrl.model.table import (
    ABSENT,
    LAST_SECOND,
    LOOKAHEAD,
    Index,
    find_row,
    guess_row,
    has_capacity,
    index_row,
    prefetch_cell,
)
from stream_ftrl.model.workspace import EvictionLimits

_HALF_LIVES = (HOUR / SECOND, 7 * DAY / SECOND)
_NO_LIFT = 128  # in a byte, which is then never 0

_PAST = np.dtype([("last_seen", "<u4"), ("counted", "<u4")])
VALUE = np.dtype(
    [
        ("key", "<u8"),
        ("impressions", "<f8", (2,)),  # by half-life. In float32, a busy value's would stall.
        ("clicks", "<f8", (2,)),
        ("field", "<u4"),  # the id of its history
        ("first_seen", "<u4"),  # in seconds of the clock
        ("latest", _PAST),
        ("delayed", _PAST),
    ]
)
"""One cache line."""
QUEUED = np.dtype([("value", "<u4"), ("past", _PAST)])
VALUE_BYTES = VALUE.itemsize
QUEUED_BYTES = 2 * QUEUED.itemsize
"""What an entry counts for, with one that has left the queue and not yet made way."""
COUNTS = np.dtype(
    [
        *((name, "<i8") for name in ("examples", "watermark", "clock", "allowance_used")),
        ("budget", "<i8"),  # in bytes
        ("values", "<i8"),
        ("evicted", "<i8"),
        ("queued", "<i8"),
        ("unfilled", "<i8"),  # the newest entries of the queue: those of this step
        ("step_start", "<i8"),  # the second of its first example
        ("latest", "<i8"),  # the second of the last value that was counted
        ("delayed", "<i8"),  # and of the last one that has left the queue
        ("impressions", "<f8"),  # of all examples, with the longer half-life
        ("clicks", "<f8"),
    ]
)


class Counters(NamedTuple):
    """All that is counted, as kernels see it.

    `values` fill one block from the bottom, and `queue` from the top.
    """

    lookup: Index
    values: Any
    queue: Any
    released: Ints
    """One number: how many entries at the top have left the queue. They never outnumber it."""
    counts: Any
    """One record of COUNTS."""
    fields: HistoryFields
    lag: int
    step: int
    """In seconds."""
    longest_step: int
    """Of the clock."""


@kernel
def follow(
    counters: Counters,
    rows: LabelledRows,
    lookups: Lookups,
    requested: Lookups,
    turns: Ints,
    limits: EvictionLimits,
    counted: int,
    answered: int,
) -> tuple[int, int]:
    """Look up each row's delayed pasts and count it. At its turn, a request gets the latest ones.

    `counted` and `answered` say how many of each are done already. Return both counts when all are
    done, or when the next row must wait for expiry, eviction or a larger index.
    """
    counts = counters.counts[0]
    while True:
        while answered < len(turns) and turns[answered] <= counted:
            _look_up_latest(counters, requested, answered)
            answered += 1
        if counted == len(rows.labels):
            return counted, answered
        clock.advance(counts, rows.watermarks[counted], counters.longest_step)
        if not _may_count(counters, limits):
            return counted, answered
        second = min(counts.clock // SECOND, LAST_SECOND)
        if second // counters.step != counts.step_start // counters.step:
            _begin_step(counters, second)
        _release(counters)
        _count_example(counters, rows, lookups, counted, second)
        counted += 1


@inline
def _may_count(counters: Counters, limits: EvictionLimits) -> bool:
    """Return whether the next example needs no expiry, eviction or larger index first."""
    counts = counters.counts[0]
    values = counts.values + len(counters.fields.ids)
    return bool(
        counts.clock < limits.clock
        and counts.values * VALUE_BYTES + counts.queued * QUEUED_BYTES <= limits.used_bytes
        and has_capacity(counters.lookup, values, len(counters.values))
    )


# Looking up


@inline
def _prefetch_values(counters: Counters, lookups: Lookups, row: int) -> None:
    """Ask for the memory that later rows will need."""
    last = len(lookups.nows) - 1
    for field in range(len(counters.fields.ids)):
        prefetch_cell(counters.lookup, lookups.values[min(row + LOOKAHEAD // 2, last), field])
        key = lookups.values[min(row + LOOKAHEAD // 4, last), field]
        prefetch(counters.values, guess_row(counters.lookup, key))


@inline
def _look_up_latest(counters: Counters, lookups: Lookups, row: int) -> None:
    """Fill in a row's pasts as a version would have them now."""
    _prefetch_values(counters, lookups, row)
    lookups.nows[row] = counters.counts[0].latest
    for field in range(len(counters.fields.ids)):
        number = find_row(counters.lookup, counters.values, lookups.values[row, field])
        if number != ABSENT:
            value = counters.values[number]
            _copy_past(value, value.latest, lookups.pasts[row, field])


@inline
def _copy_past(value: Any, past: Any, out: Any) -> None:
    out[FIRST_SEEN] = value.first_seen
    out[LAST_SEEN] = past.last_seen
    out[COUNTED] = past.counted


@kernel
def read_latest(values: Any, since: int, keys: Any, pasts: Any) -> int:
    """Fill in the values that were seen from this second on, and return how many there are."""
    size = 0
    for value in values:
        if value.latest.last_seen >= since:
            keys[size] = value.key
            _copy_past(value, value.latest, pasts[size])
            size += 1
    return size


@kernel
def compact(values: Any, to_delete: Bools) -> int:
    """Close the gaps among the values, and return how many are left."""
    size = 0
    for number in range(len(values)):
        values[size] = values[number]
        size += not to_delete[number]
    return size


# Counting


@inline
def _count_example(
    counters: Counters, rows: LabelledRows, lookups: Lookups, row: int, second: int
) -> None:
    """Fill in a row's delayed pasts, and add its label to each of its values."""
    counts = counters.counts[0]
    weight = np.float64(rows.weights[row])
    clicks = weight * rows.labels[row]
    counts.impressions += weight
    counts.clicks += clicks
    click_rate = counts.clicks / counts.impressions
    _prefetch_values(counters, lookups, row)
    lookups.nows[row] = counts.delayed
    for field in range(len(counters.fields.ids)):
        key = lookups.values[row, field]
        if key == NO_VALUE:
            continue
        number = find_row(counters.lookup, counters.values, key)
        if number == ABSENT:
            number = _add_value(counters, key, counters.fields.ids[field], second)
        value = counters.values[number]
        _copy_past(value, value.delayed, lookups.pasts[row, field])
        if value.latest.last_seen < counts.step_start or not value.latest.counted:
            _enqueue(counters, number)
        _count_value(value, weight, clicks, click_rate, second)
        counts.latest = second
    counts.examples += 1
    clock.refill(counts, counters.longest_step)


@inline
def _add_value(counters: Counters, key: np.uint64, field: int, second: int) -> int:
    """Give a new value a row with no past, and return its number."""
    number = int(counters.counts[0].values)
    counters.counts[0].values += 1
    value = counters.values[number]
    value.key = key
    value.field = field
    value.first_seen = value.latest.last_seen = second
    value.latest.counted = value.delayed.counted = value.delayed.last_seen = 0
    for span in range(len(_HALF_LIVES)):
        value.impressions[span] = value.clicks[span] = 0.0
    index_row(counters.lookup, key, number)
    return number


@inline
def _count_value(value: Any, weight: float, clicks: float, click_rate: float, second: int) -> None:
    """Let a value's sums decay since it was last seen, add an example, and derive its parts."""
    idle = second - value.latest.last_seen
    counted = 0
    for span in range(len(_HALF_LIVES)):
        kept = math.exp(idle * (-math.log(2) / _HALF_LIVES[span])) if idle else 1.0
        n = value.impressions[span] = kept * value.impressions[span] + weight
        c = value.clicks[span] = kept * value.clicks[span] + clicks
        count = round(2 * math.log2(n + 1))
        lift = round(6 * math.log((c + 1) / (n * click_rate + 1)))
        counted |= min(count, 255) << 8 * span
        counted |= min(max(_NO_LIFT + lift, 1), 255) << 8 * (span + 2)
    value.latest.last_seen = second
    value.latest.counted = counted


# The queue


@inline
def _position(counters: Counters, entry: int) -> int:
    """Return where an entry of the queue is. The oldest is entry 0."""
    return int(len(counters.queue) - 1 - counters.released[0] - entry)


@inline
def _enqueue(counters: Counters, number: int) -> None:
    """Add an entry for a value that is seen for the first time in this step."""
    counts = counters.counts[0]
    entry = counters.queue[_position(counters, counts.queued)]
    entry.value = number
    entry.past.last_seen = entry.past.counted = 0
    counts.queued += 1
    counts.unfilled += 1


@inline
def _value_of(counters: Counters, entry: int) -> Any:
    """Return an entry's value, and ask for the memory of a later one's."""
    later = min(entry + LOOKAHEAD, counters.counts[0].queued - 1)
    prefetch(counters.values, counters.queue[_position(counters, later)].value)
    return counters.values[counters.queue[_position(counters, entry)].value]


@subroutine
def _begin_step(counters: Counters, second: int) -> None:
    """Fill in the entries of the step that has ended, and let the overall sums decay."""
    counts = counters.counts[0]
    for entry in range(counts.queued - counts.unfilled, counts.queued):
        latest = _value_of(counters, entry).latest
        past = counters.queue[_position(counters, entry)].past
        past.last_seen = latest.last_seen
        past.counted = latest.counted
    counts.unfilled = 0
    kept = 0.5 ** ((second - counts.step_start) / _HALF_LIVES[-1])
    counts.impressions *= kept
    counts.clicks *= kept
    counts.step_start = second


@inline
def _release(counters: Counters) -> None:
    """Make the pasts of every step that ended a lag ago the delayed ones."""
    counts = counters.counts[0]
    horizon = (counts.clock - counters.lag) // (SECOND * counters.step) * counters.step
    while counts.queued > counts.unfilled:
        past = counters.queue[_position(counters, 0)].past
        if past.last_seen >= horizon:
            break
        delayed = _value_of(counters, 0).delayed
        delayed.last_seen = past.last_seen
        delayed.counted = past.counted
        counts.delayed = max(counts.delayed, past.last_seen)
        counts.queued -= 1
        counters.released[0] += 1
    if counters.released[0] > counts.queued:
        for entry in range(counts.queued):
            counters.queue[-1 - entry] = counters.queue[_position(counters, entry)]
        counters.released[0] = 0
