"""Watches the fields of the examples for two mistakes in the settings or the data.

`LeakWatch` finds fields that give the label away, such as the time spent after a click. A field
leaks if many of the clicks have values of it that next to no unclicked example has. Each example is
judged by the *others* with its value, and a value that no other has counts as a sign of a click. So
an id tells nothing, and a number that only clicks have tells all.

`Presence` notices a listed feature or a slice that never occurs, or has stopped. That is often a
mistyped name.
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
from stream_ftrl.metrics.recent import MOST_EXAMPLES, RecentRows, column, features_at

log = logging.getLogger(__name__)

# The examples of each label in the quick look at all fields: at most, and at least.
_SCREENED = 250
_FEWEST = 20
_SCREENED_LIFT = 5  # a suspect's telling values are this many times as common in clicks
# An honest value may be clicked 9 times in 10, or be 20 times as common in clicks as elsewhere.
_HONEST_ODDS = 9
_HONEST_LIFT = 20
_MARGIN = 0.6  # a leak's values have at most this part of the negatives that honest ones would
# The share of the clicks that must be given away. It is small for a field that is otherwise blank,
# and large for others, where one value that is always clicked is more likely a robot.
_SHARE_IF_BLANK = 0.1
_SHARE = 0.75
_SHARE_IF_UNSURE = 0.5
# A field is blank if this many values have this share of the negatives.
_BLANKS = 3
_BLANK_SHARE = 0.95
# Minus the log of the chance that an honest field looks so: with all examples held, and otherwise.
_SURE_ONCE = 7
_SURE_OFTEN = 16
_DROPPED_BITS = 19  # of a float32, which leaves four bits of the mantissa

# A feature is missing after this many examples without it, or this many times its longest absence.
_MISSING_AFTER = 2000
_ABSENCE_FACTOR = 10
_GLANCE = 1024  # entries, among which most fields are found


class Leak(NamedTuple):
    """A field that gives the label away."""

    name: str
    share: float
    """Of the clicks, how many it gives away."""
    click_rate: float
    """Of the examples with those values."""
    sure: bool
    """Whether it is beyond chance."""

    @property
    def cause(self) -> str:
        """What was found, for a message."""
        return (
            f"{self.name!r} gives the label away: {self.share:.0%} of the clicks have values of it "
            f"that are clicked {self.click_rate:.0%} of the time"
        )

    @property
    def problem(self) -> str:
        """The cause with its remedies."""
        return (
            f"the field {self.cause}. If it is filled in after the click, set it to `ignore` under "
            "`features`. If the ad server has it when it scores, give its entry "
            "`known_when_scoring: true`"
        )


class LeakWatch:
    """Looks for leaks in the recent examples, which it holds without a copy.

    One thread may add while another looks. `name_of` gives a field's name by its id.
    """

    def __init__(self, settings: Settings, name_of: Callable[[int], str]) -> None:
        self._fields = settings.features
        self._name_of = name_of
        self._recent = RecentRows()
        self._next_look = 0

    def add(self, rows: LabelledRows) -> None:
        self._recent.add(rows)

    def leaks(self) -> list[Leak]:
        """Return the leaks that no entry of `features` vouches for, the sure ones first."""
        batches = self._recent.batches
        needed = _SURE_ONCE if self._recent.seen == self._recent.held else _SURE_OFTEN
        found = []
        for field in _suspects(batches):
            name = self._name_of(field)
            if not self._is_vouched(name):
                found.append(_leak(batches, field, name, needed))
        return sorted(filter(None, found), key=lambda leak: (not leak.sure, leak.name))

    def follow(self, rows: LabelledRows) -> None:
        """Add a batch of a pass over a log, and from time to time raise if there is a sure leak."""
        self.add(rows)
        seen = self._recent.seen
        if seen >= self._next_look and self._recent.is_full:
            self._next_look = seen + min(seen // 2, MOST_EXAMPLES)
            _refuse(self.leaks())

    def finish(self) -> None:
        """End a pass: raise if there is a sure leak, and warn of the others."""
        leaks = self.leaks()
        _refuse(leaks)
        for leak in leaks:
            log.warning("too few examples were kept to be sure, but %s.", leak.problem)

    def _is_vouched(self, name: str) -> bool:
        """Whether the field, or one that it is made of, is `known_when_scoring`."""
        entry = self._fields.get(name) or self._fields.get(ALL_OTHERS)
        return bool(entry and (entry.known_when_scoring or any(map(self._is_vouched, entry.of))))


def _refuse(leaks: Sequence[Leak]) -> None:
    """Raise if any of the leaks is sure."""
    problems = [leak.problem for leak in leaks if leak.sure]
    if problems:
        raise StreamFtrlError(";\n  ".join(problems) + ".")


def _suspects(batches: Sequence[LabelledRows]) -> list[int]:
    """Return the ids of the fields that may leak, by a look at a few examples of each label."""
    labels = column(batches, "labels")
    clicked = np.flatnonzero(labels)
    unclicked = np.flatnonzero(~labels)
    size = min(_SCREENED, len(clicked), len(unclicked))
    if size < _FEWEST:
        return []
    spaced = [side[np.arange(size) * len(side) // size] for side in (clicked, unclicked)]
    picked = np.sort(np.concatenate(spaced))
    labels = labels[picked]
    sample = features_at(batches, picked)

    fewest = _SHARE_IF_BLANK * size / 2
    fields, counts = np.unique(sample.fields[at_resolution(sample, 0)], return_counts=True)
    fields = fields[counts >= fewest]
    if not len(fields):
        return []
    telling, _ = _telling(_values(sample, fields), labels, np.ones(2 * size), _HONEST_LIFT / 2)
    clicks = telling[:, labels].sum(axis=1)
    others = telling[:, ~labels].sum(axis=1)
    return list(map(int, fields[(clicks >= fewest) & (_SCREENED_LIFT * others <= clicks)]))


def _leak(batches: Sequence[LabelledRows], field: int, name: str, needed: float) -> Leak | None:
    """Test one field on all the examples. A leak is sure if its surprise is at least `needed`."""
    labels = column(batches, "labels")
    weights = column(batches, "weights").astype(np.float64)
    values = np.hstack([_values(rows.features, np.array([field], np.uint32)) for rows in batches])
    (telling,), unclicked = _telling(values, labels, weights, _HONEST_ODDS / 2)
    clicks = int((telling & labels).sum())
    others = float(weights[telling & ~labels].sum())
    share = clicks / int(labels.sum())
    negatives = float(unclicked.sum())
    blank = np.sort(unclicked)[-_BLANKS:].sum() >= _BLANK_SHARE * negatives
    honest = min(clicks / _HONEST_ODDS, share * negatives / _HONEST_LIFT)
    if share < (_SHARE_IF_BLANK if blank else _SHARE) or others > _MARGIN * honest:
        return None
    # Chernoff's bound for a Poisson count, of the negatives that sampling has kept.
    surprise = (honest - others + others * math.log(others / honest or 1)) / weights.max()
    sure = bool(surprise >= needed)
    if sure or share > _SHARE_IF_UNSURE:
        return Leak(name, share, clicks / (clicks + others), sure)
    return None


def _values(features: Features, fields: Any) -> Hashes:
    """Return a hash of the value for each of these sorted fields, and each row.

    Numbers count to 5% or 10%.
    """
    entries = np.flatnonzero(np.isin(features.fields, fields) & at_resolution(features, 2))
    rows = features.starts.searchsorted(entries, "right") - 1
    field_numbers = fields.searchsorted(features.fields[entries])
    rounded = (features.values[entries].view(np.uint32) >> _DROPPED_BITS).astype(np.uint64)
    values = np.repeat(fields.astype(np.uint64)[:, None], features.size, axis=1)
    np.add.at(values, (field_numbers, rows), features.keys[entries] * (2 * rounded + 1))
    return values


def _telling(values: Hashes, labels: Bools, weights: Any, odds: float) -> tuple[Bools, Any]:
    """Return which values tell of a click, and the weight of each distinct value's negatives.

    One does if the other examples with it have at least these odds of a click, or there are none.
    """
    _, groups = np.unique(values.ravel(), return_inverse=True)
    own_clicks = weights * labels
    own_negatives = weights * ~labels
    clicks = np.bincount(groups, np.tile(own_clicks, len(values)))
    negatives = np.bincount(groups, np.tile(own_negatives, len(values)))
    other_clicks = clicks[groups].reshape(values.shape) - own_clicks
    other_negatives = negatives[groups].reshape(values.shape) - own_negatives
    return other_clicks >= odds * other_negatives, negatives


class Presence:
    """Warns when one of the named fields has been in no example for too long."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._ids = np.array(list(map(field_id, names)), np.uint32)
        self._absent = np.zeros(len(names), np.int64)
        """For how many examples each has been absent."""
        self._longest = np.zeros(len(names), np.int64)
        """The longest absence from which each has come back."""
        self._seen = np.zeros(len(names), np.bool_)

    def observe(self, features: Features) -> None:
        """Take a batch, and warn of each field that has gone missing with it."""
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
        """Return for each name whether its field is missing now."""
        overdue = self._absent >= np.maximum(_MISSING_AFTER, _ABSENCE_FACTOR * self._longest)
        return dict(zip(self._names, overdue.tolist(), strict=True))

    def finish(self) -> None:
        """Warn of the fields that never occurred, in an input too short for them to go missing."""
        unreported = (self._absent > 0) & (self._absent < _MISSING_AFTER)
        for number in np.flatnonzero(~self._seen & unreported).tolist():
            self._warn(number)

    def _warn(self, number: int) -> None:
        log.warning(
            "the feature %r is in none of the last %s examples. Check its name in the settings, "
            "and its producer: `stream-ftrl check` lists the fields that events have.",
            self._names[number],
            f"{self._absent[number]:,}",
        )
