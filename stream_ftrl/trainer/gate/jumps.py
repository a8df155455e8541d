"""Finds the slices whose click rate has jumped.

A slice has jumped if its rate in a span stands out from its own past, and the served version cannot
account for that by what was shown. The first condition leaves a new campaign free to find its
rate. The second lets a new mix of old campaigns through.

A jump shows in every slice that shares its examples. So the slice with the strongest evidence is
taken for the cause, its examples are left out, and the others are tested again. The cause may be a
*newcomer*: a slice that has not jumped, but whose traffic has surged, at another rate.

A cause must have other traffic beside it. The value of a field such as the hour has none, and so
is only another name for all the traffic.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Bools, Ints
from stream_ftrl.metrics.chance import (
    BEYOND_CHANCE,
    CLEARLY,
    Tally,
    exactly,
    log_odds,
    odds_surprise,
    stands_out,
)
from stream_ftrl.metrics.values import ALL
from stream_ftrl.snapshots.weights.log import Jump
from stream_ftrl.trainer.gate.labels import Column, Labels, sigmoid
from stream_ftrl.trainer.gate.slices import SliceCounts

# By what factor the odds must move.
RISE = 3.0
_FALL = 5.0  # items that age fall by less, and lost clicks by more
_WHOLE = 2.0  # of all the traffic, either way
_UNEXPECTED = 1.7  # from what the served version expects
_APART = 1.5  # between a newcomer and the traffic beside it

_SURGE = 2.0  # in a slice's share of the traffic
_NEWCOMERS_PART = 0.1  # of the evidence for all the traffic: several may start together
_LARGEST_SHARE = 2 / 3  # of the traffic of its time
_MOST_CAUSES = 20  # each takes a pass over the window
_PRIOR_CLICKS = 3


class Change(NamedTuple):
    """A slice's click rate before a jump, and after it."""

    before: float
    after: float
    is_return: bool
    """Whether it only undoes an earlier jump, as the end of a sale does."""


def find_changes(
    counts: SliceCounts, older: Tally, labels: Labels, served: Column, earlier: Mapping[int, Jump]
) -> dict[int, Change]:
    """Return the slices that have jumped, without those that only share examples with them.

    `older` has the counts from before the window, and `served` the served version's logits.
    """
    found: dict[int, Change] = {}
    for _ in range(_MOST_CAUSES):
        tests = _Tests(counts, older, labels, served)
        index = tests.strongest()
        if index is None:
            break
        newcomer = tests.newcomer_behind(index)
        key = int(counts.keys[newcomer or index])
        if not newcomer:
            found[key] = tests.change(index, earlier.get(key))
        if key == ALL:
            break
        labels = labels.only(counts.values(key) == 0)
    return found


class _Tests:
    """Tests every span of every slice. Counts are by label, slice and span."""

    def __init__(self, counts: SliceCounts, older: Tally, labels: Labels, served: Column) -> None:
        self._counts = counts
        self._labels = labels
        self._units = counts.all_units[..., None]
        self._seen = counts.by_span(labels, labels.counts)
        self._expected = counts.by_span(labels, labels.expected(served))
        self._before = older[..., None] + _before_each_span(self._seen)
        self._direction = np.sign(log_odds(self._seen) - log_odds(self._before))
        self._factor = np.where(self._direction > 0, RISE, _FALL)
        self._factor[ALL] = _WHOLE
        self._bar = BEYOND_CHANCE + math.log(len(counts.keys))  # each slice is another try
        has_moved = self._against(self._before) > 0
        self._evidence = has_moved * self._unaccounted_for()
        """By slice and span: the surprise of a jump, or 0 if there is none."""

    def _unaccounted_for(self) -> Any:
        """Return the surprise where the served version cannot account for a span, and else 0."""
        seen = self._seen
        expected = self._expected
        seen_before = _before_each_span(seen)
        expected_before = _before_each_span(expected)
        # Versions follow a jump in part, and then overrate the time before it by as much. So the
        # span is also set against that time, moved by the new mix and as the other traffic has.
        mix = log_odds(expected) - log_odds(expected_before)
        others = _error_of_others(seen, expected) - _error_of_others(seen_before, expected_before)
        moved = _with_odds_moved(seen_before, mix + others)
        surprise = np.maximum(self._against(exactly(expected)), self._against(moved))
        # What they have followed all the way was a drift, such as the daily cycle.
        error = self._direction * (log_odds(seen) - log_odds(expected))
        return surprise * (error > math.log(_UNEXPECTED))

    def _against(self, usual: Tally) -> Any:
        """Return the surprise where a span stands out from `usual` as it has moved, and else 0."""
        stands = stands_out(self._seen, usual, self._units, self._factor, self._bar)
        stands &= np.sign(log_odds(self._seen) - log_odds(usual)) == self._direction
        return stands * odds_surprise(self._seen, usual, self._units)

    def strongest(self) -> int | None:
        """Return the index of the slice with the most evidence of a jump, if any has some."""
        for index in _ranked(self._evidence, above=0).tolist():
            if index == ALL:
                return ALL
            own, beside = self._side_by_side(index, self._evidence[index].argmax())
            if own.sum() < _LARGEST_SHARE * (own + beside).sum():
                return int(index)
        return None

    def newcomer_behind(self, jumped: int) -> int | None:
        """Return the index of a newcomer that explains a slice's jump, if there is one."""
        shown = self._seen.sum(axis=0)
        earlier = self._before.sum(axis=0)
        has_surged = shown * earlier[ALL] > _SURGE * earlier * shown[ALL]
        is_new = has_surged & ~self._evidence.any(axis=1, keepdims=True)
        surprise = is_new * odds_surprise(self._seen, self._before[:, [jumped]], self._units)
        to_beat = self._evidence[jumped].max() * (_NEWCOMERS_PART if jumped == ALL else 1)
        for index in _ranked(surprise, above=max(to_beat, self._bar / 2)).tolist():
            # It may have begun with little traffic, in a longer span.
            own, beside = self._side_by_side(index, surprise[index].argmax() + 2)
            if stands_out(own, beside, self._units[:, ALL, 0], _APART, CLEARLY):
                return int(index)
        return None

    def _side_by_side(self, index: int, span: Any) -> tuple[Tally, Tally]:
        """Count a slice's examples in a span, and all the others since the first of those."""
        is_own: Bools = self._counts.values(int(self._counts.keys[index])) > 0
        is_own &= self._labels.spans <= span
        is_beside = np.logical_or.accumulate(is_own) & ~is_own
        counts = self._labels.counts
        return counts @ is_own, counts @ is_beside

    def change(self, index: int, earlier: Jump | None) -> Change:
        """Describe a slice's jump."""
        span = self._evidence[index].argmax()
        # A short past says little, so it is drawn towards the usual rate.
        usual = self._before[:, ALL] + 1
        pasts = log_odds(self._before[:, index] + _PRIOR_CLICKS * usual / usual[0])
        # A past may have the start of the jump, and the served version may have learnt it.
        expected = log_odds(self._expected[:, index, span])
        estimates = np.append(pasts[self._evidence[index] > 0], expected)
        before = estimates.min() if self._direction[index, span] > 0 else estimates.max()
        after = log_odds(self._seen[:, index, span])
        is_return = False
        if earlier:
            former = np.reshape([earlier.rate, 1 - earlier.rate], (2, 1, 1))
            goes_beyond = self._against(exactly(former * self._seen.sum(axis=0)))
            is_return = not goes_beyond[index, span]
        return Change(float(sigmoid(before)), float(sigmoid(after)), is_return)


def _before_each_span(counts: Tally) -> Tally:
    """Return the part of the window that is older than each span."""
    return (counts[..., -1:] - counts).clip(0)


def _error_of_others(seen: Tally, expected: Tally) -> Any:
    """Return for each slice by how much the log odds of the other traffic exceed those expected."""
    others_seen = seen[:, [ALL]] - seen
    others_expected = expected[:, [ALL]] - expected
    return log_odds(others_seen.clip(0) + 1) - log_odds(others_expected.clip(0) + 1)


def _with_odds_moved(counts: Tally, logits: Any) -> Tally:
    """Return counts with other log odds. Neither grows, since that would add evidence."""
    return np.asarray(counts * np.exp(np.minimum([logits, -logits], 0)))


def _ranked(scores: Any, above: float) -> Ints:
    """Return the indexes of the few slices with the highest scores in any span, the best first."""
    best = scores.max(axis=1)
    order = np.argsort(-best, kind="stable")[:_MOST_CAUSES]
    return np.asarray(order[best[order] > above])
