"""Finds fields that give the label away, such as the time spent after a click.

A field leaks if many of the clicks have values of it that next to no unclicked example has. Each
example is judged by the *others* with its value, and a value that no other has counts as a sign of
a click. So an id tells nothing, and a number that only clicks have tells all.
"""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Bools, Features, Hashes, LabelledRows
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.features import ALL_OTHERS, at_resolution, field_id

log = logging.getLogger(__name__)

_CLICKS, _MOST_EXAMPLES, _SMALL_BATCH = 2000, 250_000, 512
_SCREENED, _FEWEST = 250, 20  # examples of each label
# An honest value may be clicked 9 times in 10, or be 20 times as common in clicks as elsewhere.
_HONEST_ODDS, _HONEST_LIFT, _MARGIN = 9, 20, 0.6
# The share of the clicks that must be given away. It is small for a field that is otherwise blank,
# and large for others, where one value that is always clicked is more likely a robot.
_SHARE_IF_BLANK, _SHARE, _BLANKS = 0.1, 0.75, 3
_SURE_ONCE, _SURE_OFTEN = 7, 16  # minus the log of the chance that an honest field looks so


class Leak(NamedTuple):
    name: str
    share: float
    """Of the clicks, how many it gives away."""
    click_rate: float
    """Of the examples with those values."""
    sure: bool

    @property
    def cause(self) -> str:
        return (
            f"{self.name!r} gives the label away: {self.share:.0%} of the clicks have values of it "
            f"that are clicked {self.click_rate:.0%} of the time"
        )

    @property
    def problem(self) -> str:
        return (
            f"the field {self.cause}. If it is filled in after the click, set it to `ignore` under "
            "`features`. If the ad server has it when it scores, give its entry "
            "`known_when_scoring: true`"
        )


class LeakWatch:
    """Holds the recent examples, without a copy. One thread may add while another looks."""

    def __init__(self, settings: Settings, name_of: Callable[[int], str]) -> None:
        self._fields, self._name_of = settings.features, name_of
        self._batches: tuple[tuple[LabelledRows, int], ...] = ()
        self._clicks = self._examples = self._seen = self._next_look = 0
        self._wanted = float(_CLICKS)

    def add(self, rows: LabelledRows) -> None:
        if not rows.size:
            return
        batches, clicks = list(self._batches), int(np.count_nonzero(rows.labels))
        self._clicks, self._examples = self._clicks + clicks, self._examples + rows.size
        self._seen += rows.size
        # The fewer negatives are kept, the more clicks it takes to miss them.
        self._wanted = max(self._wanted, _CLICKS * float(rows.weights.max()))
        if batches and batches[-1][0].size + rows.size <= _SMALL_BATCH:
            last, its_clicks = batches.pop()
            rows, clicks = LabelledRows.joined([last, rows]), clicks + its_clicks
        batches.append((rows, clicks))
        while self._is_enough(self._clicks - batches[0][1], self._examples - batches[0][0].size):
            oldest, its_clicks = batches.pop(0)
            self._clicks, self._examples = self._clicks - its_clicks, self._examples - oldest.size
        self._batches = tuple(batches)

    def _is_enough(self, clicks: int, examples: int) -> bool:
        return clicks >= self._wanted or examples >= _MOST_EXAMPLES

    def leaks(self) -> list[Leak]:
        """Those that no entry vouches for, the sure ones first."""
        batches = [rows for rows, _ in self._batches]
        needed = _SURE_ONCE if self._seen == self._examples else _SURE_OFTEN
        found = (
            _leak(batches, field, name, needed)
            for field in _suspects(batches)
            if not self._is_vouched(name := self._name_of(field))
        )
        return sorted(filter(None, found), key=lambda leak: (not leak.sure, leak.name))

    def _is_vouched(self, name: str) -> bool:
        entry = self._fields.get(name) or self._fields.get(ALL_OTHERS)
        return bool(entry and (entry.known_when_scoring or any(map(self._is_vouched, entry.of))))

    def follow(self, rows: LabelledRows) -> None:
        """For a pass: add, and refuse from time to time."""
        self.add(rows)
        if self._seen >= self._next_look and self._is_enough(self._clicks, self._examples):
            self._next_look = self._seen + min(self._seen // 2, _MOST_EXAMPLES)
            _refuse(self.leaks())

    def finish(self) -> None:
        _refuse(leaks := self.leaks())
        for leak in leaks:
            log.warning("too few examples were kept to be sure, but %s.", leak.problem)


def _refuse(leaks: Sequence[Leak]) -> None:
    if problems := [leak.problem for leak in leaks if leak.sure]:
        raise StreamFtrlError(";\n  ".join(problems) + ".")


def _suspects(batches: Sequence[LabelledRows]) -> list[int]:
    """A quick look at all the fields, in a few examples of each label."""
    labels = np.concatenate([np.zeros(0, np.bool_), *(rows.labels for rows in batches)])
    sides = np.flatnonzero(labels), np.flatnonzero(~labels)
    if (size := min(_SCREENED, *map(len, sides))) < _FEWEST:
        return []
    picked = np.sort(np.concatenate([side[np.arange(size) * len(side) // size] for side in sides]))
    firsts = np.cumsum([0, *(rows.size for rows in batches)])
    parts = zip(batches, np.split(picked, picked.searchsorted(firsts[1:-1])), firsts, strict=False)
    sample = Features.joined([rows.features.take(at - first) for rows, at, first in parts])
    fields, counts = np.unique(sample.fields[at_resolution(sample, 0)], return_counts=True)
    fields, labels = fields[counts >= _SHARE_IF_BLANK * size / 2], labels[picked]
    if not len(fields):
        return []
    telling, _ = _telling(_values(sample, fields), labels, np.ones(2 * size), _HONEST_LIFT / 2)
    clicks, others = telling[:, labels].sum(axis=1), telling[:, ~labels].sum(axis=1)
    return list(map(int, fields[(clicks >= _SHARE_IF_BLANK * size / 2) & (5 * others <= clicks)]))


def _leak(batches: Sequence[LabelledRows], field: int, name: str, needed: float) -> Leak | None:
    labels = np.concatenate([rows.labels for rows in batches])
    weights = np.concatenate([rows.weights for rows in batches], dtype=np.float64)
    values = np.hstack([_values(rows.features, np.array([field], np.uint32)) for rows in batches])
    (telling,), unclicked = _telling(values, labels, weights, _HONEST_ODDS / 2)
    clicks, others = int((telling & labels).sum()), float(weights[telling & ~labels].sum())
    share, negatives = clicks / int(labels.sum()), float(unclicked.sum())
    blank = np.sort(unclicked)[-_BLANKS:].sum() >= 0.95 * negatives
    honest = min(clicks / _HONEST_ODDS, share * negatives / _HONEST_LIFT)
    if share < (_SHARE_IF_BLANK if blank else _SHARE) or others > _MARGIN * honest:
        return None
    # Chernoff's bound for a Poisson count, of the negatives that sampling has kept.
    surprise = (honest - others + others * math.log(others / honest or 1)) / weights.max()
    sure = bool(surprise >= needed)
    return Leak(name, share, clicks / (clicks + others), sure) if sure or share > 0.5 else None


def _values(features: Features, fields: Any) -> Hashes:
    """A hash for each of these sorted fields and each row. Numbers count to 5% or 10%."""
    entries = np.flatnonzero(np.isin(features.fields, fields) & at_resolution(features, 2))
    rows = features.starts.searchsorted(entries, "right") - 1
    rounded = (features.values[entries].view(np.uint32) >> 19).astype(np.uint64)
    values = np.repeat(fields.astype(np.uint64)[:, None], features.size, axis=1)
    places = fields.searchsorted(features.fields[entries]), rows
    np.add.at(values, places, features.keys[entries] * (2 * rounded + 1))
    return values


def _telling(values: Hashes, labels: Bools, weights: Any, odds: float) -> tuple[Bools, Any]:
    """Where the other examples with the value have these odds of a click, if there are any.

    Also the weight of each value's negatives.
    """
    groups = np.unique(values.ravel(), return_inverse=True)[1]
    own = weights * labels, weights * ~labels
    sums = [np.bincount(groups, np.tile(each, len(values))) for each in own]
    clicks, negatives = (
        total[groups].reshape(values.shape) - each for total, each in zip(sums, own, strict=True)
    )
    return clicks >= odds * negatives, sums[1]


# MERGED: Notices a listed feature or a slice that never occurs, or has stopped: often a mistyped name.

PATIENCE = 2000  # examples. A feature that has been absent before gets ten times that absence.
_GLANCE = 1024  # entries, among which most fields are found


class Presence:
    def __init__(self, names: Sequence[str]) -> None:
        self._names, self._ids = names, np.array(list(map(field_id, names)), np.uint32)
        self._absent, self._longest = np.zeros((2, len(names)), np.int64)
        self._seen = np.zeros(len(names), np.bool_)

    def observe(self, features: Features) -> None:
        before = self.missing()
        found = (self._ids[:, None] == features.fields[:_GLANCE]).any(axis=1)
        for number in np.flatnonzero(~found).tolist():
            found[number] = (features.fields == self._ids[number]).any()
        np.maximum(self._longest, self._absent, out=self._longest, where=found & self._seen)
        self._absent = np.where(found, 0, self._absent + features.size)
        self._seen |= found
        for number, (name, missing) in enumerate(self.missing().items()):
            if missing and not before[name]:
                self._warn(number)

    def missing(self) -> dict[str, bool]:
        overdue = self._absent >= np.maximum(PATIENCE, 10 * self._longest)
        return dict(zip(self._names, overdue.tolist(), strict=True))

    def finish(self) -> None:
        """An input can end before patience does."""
        for number in np.flatnonzero(~self._seen & (self._absent > 0) & (self._absent < PATIENCE)):
            self._warn(int(number))

    def _warn(self, number: int) -> None:
        log.warning(
            "the feature %r is in none of the last %s examples. Check its name in the settings, "
            "and its producer: `stream-ftrl check` lists the fields that events have.",
            *(self._names[number], f"{self._absent[number]:,}"),
        )
