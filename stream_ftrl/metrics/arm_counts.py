"""Counts an experiment's impressions and clicks, so that arms can be compared in constant memory.

**Buckets.** The impressions of one unit are not independent. So each sum is kept for a few hundred
hash buckets of the unit's id, and its variance is read from how the buckets differ. That is done
for every *field* that may be the unit. The first field is the request.

**Strata.** Arms are compared only within short stretches of event time, so that a change of shares
cannot be mistaken for a change of click rates. When such a *stratum* closes, it is folded into sums
for each pair of arms: those of the Cochran-Mantel-Haenszel test.

**Repeats.** A field may be the unit if its values keep to one arm. A small direct-mapped table has
the last arm of each recent value, which shows how often a repeated value has crossed to another.
"""

import math
from itertools import combinations
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import NO_REQUEST, Bools, Examples, Floats, Hashes, Ints
from stream_ftrl.config.base import SECOND
from stream_ftrl.events.units import ABSENT
from stream_ftrl.kernels import inline, kernel, mix64

Sums: TypeAlias = NDArray[np.float64]

BUCKETS = 256
REQUEST = 0
"""The first field. Its id also stands in where an impression lacks another's."""
IMPRESSIONS, CLICKS = range(2)
EXCESS, RESIDUAL = range(2)
REPEATS, CROSSINGS, BY_CHANCE = range(3)

_CELLS = 1024
_VALUE, _ARM, _RUN, _HAS_MOVED = range(4)  # of a cell
_LAST_REQUEST, _LAST_ARM, _RUNS, _TICK, _STRATUM_CLICKS = range(5)  # of the cursor
_LEAST_CLICKS = 32  # of a stratum
_TICK_LENGTH = 10 * SECOND  # a stratum ends only where one of these does


class _Rows(NamedTuple):
    arms: Ints
    ids: Hashes
    labels: Bools
    weights: Floats
    in_split: Bools
    requests: Hashes
    partitions: Ints
    offsets: Ints


class ArmCounts(NamedTuple):
    """All the sums of an experiment. Each example counts with its importance weight."""

    totals: Sums
    """By arm: IMPRESSIONS and CLICKS."""
    stratum: Sums
    """The same of the open stratum, and then by field and bucket."""
    stratum_examples: Ints
    """By arm."""
    overlaps: Sums
    """By pair: its Mantel-Haenszel weight, which is the sum of n m / (n + m) over the strata."""
    pairs: Sums
    """By pair: EXCESS and RESIDUAL, as `fold` defines them, and then by field and bucket."""
    sizes: Sums
    """By arm, field and bucket: the impressions since the shares last changed."""
    greatest: Hashes
    """By field and bucket: its greatest value, whose repeats show however long they take."""
    cells: NDArray[np.uint32]
    """By field and cell: a part of a recent value's hash, and what is remembered of it."""
    repeats: Sums
    """By field: the REPEATS of values, their CROSSINGS, and how many would cross BY_CHANCE."""
    last_crossed: Hashes
    """By field: the value that last crossed."""
    cursor: Ints

    @classmethod
    def blank(cls, arms: int = 0, fields: int = 1) -> Self:
        """Return counts of zero."""
        pairs = math.comb(arms, 2)
        return cls(
            totals=np.zeros((arms, 2)),
            stratum=np.zeros((arms, 2, fields, BUCKETS)),
            stratum_examples=np.zeros(arms, np.int64),
            overlaps=np.zeros(pairs),
            pairs=np.zeros((pairs, 2, fields, BUCKETS)),
            sizes=np.zeros((arms, fields, BUCKETS)),
            greatest=np.zeros((fields, BUCKETS), np.uint64),
            cells=np.zeros((fields, _CELLS, 4), np.uint32),
            repeats=np.zeros((fields, 3)),
            last_crossed=np.zeros(fields, np.uint64),
            cursor=np.zeros(_STRATUM_CLICKS + 1, np.int64),
        )

    def grown(self, arms: int, fields: int) -> Self:
        """Return the counts with room for this many arms and fields."""
        known = len(self.greatest)
        if (arms, fields) == (len(self.totals), known):
            return self
        grown = self.blank(arms, fields)
        for name, old in self._asdict().items():
            getattr(grown, name)[tuple(map(slice, old.shape))] = old
        for sums in grown.stratum, grown.pairs, grown.sizes:  # earlier impressions lacked the field
            sums[..., known:, :] = sums[..., [REQUEST], :]
        return grown

    def add(self, examples: Examples, arms: Ints, ids: Hashes, split_since: int) -> None:
        """Count examples, given each one's arm and its ids in the fields after the request."""
        cursor = self.cursor
        rows = _Rows(
            arms=arms,
            ids=ids,
            labels=examples.labels,
            weights=examples.weights,
            in_split=examples.watermarks >= split_since,
            requests=examples.requests,
            partitions=examples.partitions,
            offsets=examples.offsets,
        )
        ticks = np.maximum.accumulate(np.append(cursor[_TICK], examples.watermarks // _TICK_LENGTH))
        clicks_before = np.cumsum(np.append(cursor[_STRATUM_CLICKS], examples.labels))
        start = 0
        closed_clicks = 0
        for row in np.flatnonzero(np.diff(ticks)).tolist():
            if clicks_before[row] - closed_clicks >= _LEAST_CLICKS:
                _count(self, rows, start, row)
                self._close_stratum()
                start = row
                closed_clicks = clicks_before[row]
        _count(self, rows, start, examples.size)
        cursor[_TICK] = ticks[-1]
        cursor[_STRATUM_CLICKS] = clicks_before[-1] - closed_clicks

    def compared(self, arm: int, control: int, fields: Ints) -> tuple[float, Sums]:
        """Return a pair's weight, and its sums in some fields, with the open stratum's."""
        earlier, later = sorted((arm, control))
        pair = _pair_of(earlier, later)
        overlap, sums = fold(self.stratum[earlier][:, fields], self.stratum[later][:, fields])
        sums += self.pairs[pair][:, fields]
        return overlap + self.overlaps[pair], sums if arm == later else -sums

    def _close_stratum(self) -> None:
        for earlier, later in combinations(np.flatnonzero(self.stratum_examples).tolist(), 2):
            overlap, sums = fold(self.stratum[earlier], self.stratum[later])
            self.overlaps[_pair_of(earlier, later)] += overlap
            self.pairs[_pair_of(earlier, later)] += sums
        self.stratum[:] = 0
        self.stratum_examples[:] = 0


def fold(one: Sums, other: Sums) -> tuple[float, Sums]:
    """Return the weight and the sums of one stratum, for two arms. The first field is the request.

    An arm's residual is its clicks, less those that the click rate of both arms would give it.
    EXCESS adds up to the residual of `other`, which is the weight times the difference in click
    rates. RESIDUAL is that of both arms, scaled to vary as EXCESS would over all random splits.
    """
    size, clicks = one[:, REQUEST].sum(axis=1)
    other_size, other_clicks = other[:, REQUEST].sum(axis=1)
    sums = np.zeros_like(one)
    if not (size and other_size):
        return 0.0, sums
    share = other_size / (size + other_size)
    rate = (clicks + other_clicks) / (size + other_size)
    residual = one[CLICKS] - rate * one[IMPRESSIONS]
    other_residual = other[CLICKS] - rate * other[IMPRESSIONS]
    sums[EXCESS] = (1 - share) * other_residual - share * residual
    sums[RESIDUAL] = math.sqrt(share * (1 - share)) * (residual + other_residual)
    return size * share, sums


def _pair_of(earlier: int, later: int) -> int:
    """Return the number of a pair of arms. A new arm's pairs come after all others."""
    return math.comb(later, 2) + earlier


@kernel
def _count(counts: ArmCounts, rows: _Rows, start: int, stop: int) -> None:
    cursor = counts.cursor
    examples = counts.stratum_examples.sum()
    for row in range(start, stop):
        arm = rows.arms[row]
        weight = rows.weights[row]
        request = rows.requests[row]
        if request == NO_REQUEST:  # the items of a slate have one record
            request = mix64(mix64(np.uint64(rows.partitions[row])) + np.uint64(rows.offsets[row]))
        is_new_request = np.int64(request) != cursor[_LAST_REQUEST]
        cursor[_LAST_REQUEST] = np.int64(request)
        cursor[_RUNS] += arm != cursor[_LAST_ARM]
        cursor[_LAST_ARM] = arm
        examples += 1
        counts.stratum_examples[arm] += 1
        counts.totals[arm, IMPRESSIONS] += weight
        counts.totals[arm, CLICKS] += weight * rows.labels[row]

        for field in range(len(counts.greatest)):
            value = np.uint64(ABSENT) if field == REQUEST else rows.ids[row, field - 1]
            # Arms and sampling go by hashes too, which the buckets must not follow.
            bucket = mix64(~(request if value == ABSENT else value)) % np.uint64(BUCKETS)
            counts.stratum[arm, IMPRESSIONS, field, bucket] += weight
            if rows.labels[row]:
                counts.stratum[arm, CLICKS, field, bucket] += weight
            if rows.in_split[row]:
                counts.sizes[arm, field, bucket] += weight
            if value != ABSENT and is_new_request:
                counts.repeats[field, REPEATS] += value == counts.greatest[field, bucket]
                counts.greatest[field, bucket] = max(counts.greatest[field, bucket], value)
                _note_value(counts, field, value, arm, examples)


@inline
def _note_value(counts: ArmCounts, field: int, value: Any, arm: int, examples: int) -> None:
    """Remember a value's arm, and count whether it has kept to the one that it had before.

    A *run* is a stretch of the log with one arm. Within it, any value keeps to its arm. A value's
    first move is no crossing, since units do move when the shares change.
    """
    cell = counts.cells[field, value % np.uint64(_CELLS)]
    short_value = np.uint32(value >> np.uint64(32))
    run = np.uint32(counts.cursor[_RUNS])
    if cell[_VALUE] != short_value:
        cell[_HAS_MOVED] = False
    elif value != counts.last_crossed[field]:  # one such as "unknown" says little of the others
        counts.repeats[field, REPEATS] += 1
        if cell[_RUN] != run:
            counts.repeats[field, BY_CHANCE] += 1 - counts.stratum_examples[cell[_ARM]] / examples
        if cell[_ARM] != arm and cell[_HAS_MOVED]:
            counts.repeats[field, CROSSINGS] += 1
            counts.last_crossed[field] = value
        cell[_HAS_MOVED] |= cell[_ARM] != arm
    cell[_VALUE] = short_value
    cell[_ARM] = arm
    cell[_RUN] = run
