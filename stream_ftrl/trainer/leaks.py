"""Finds fields that give the label away, such as the time spent after a click.

A field that is filled in after the click shows in one of two ways:

- It is blank in the unclicked examples, so all its other values, taken together, are clicked.
- It is overwritten, so most of the clicks have values of it that next to no unclicked example has.
  Each example is judged by the *others* with its value, and a value that no other has counts as a
  sign of a click. So an id tells nothing, and a number that only clicks have tells all.

An honest field may have values that are nearly always clicked, such as a large amount. But it has
others that are not, and those hold more of the clicks.
"""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Bools, Features, Hashes, LabelledRows
from stream_ftrl.config.events import FeatureSettings, is_position
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.features import ALL_OTHERS, absence_key, at_resolution
from stream_ftrl.metrics.chance import Tally, exactly, log_odds, stands_out
from stream_ftrl.metrics.recent import (
    MOST_EXAMPLES,
    RecentExamples,
    column,
    features_at,
    most_sampled,
    spread,
)
from stream_ftrl.metrics.values import ALL, ValueCounter, tally

log = logging.getLogger(__name__)

# The examples of each label in the quick look at all fields: at most, and at least.
_SCREENED = 250
_FEWEST = 20
_FIELDS_AT_ONCE = 2048  # each takes a number for every screened example
_VALUES_AT_ONCE = 2**21  # of the suspects, in all the examples
_SCREENED_LIFT = 5  # a suspect's telling values are this many times as common in clicks
# An honest value may be clicked 9 times in 10, or be 20 times as common in clicks as elsewhere.
_HONEST_ODDS = 9
_HONEST_LIFT = 20
_SHARE_IF_UNSURE = 0.5
# The surprise that makes a leak sure: at a single look at all examples, and at one look of many.
_SURE_ONCE = 7
_SURE_OFTEN = 16
_DROPPED_BITS = 19  # of a float32, which leaves four bits of the mantissa


class _Sign(NamedTuple):
    """What some values of a field must show, for it to be a leak."""

    share: float
    """Of all clicks, they have at least this many."""
    factor: float
    """By this their odds of a click exceed those of an honest value."""


_FILLED_IN = _Sign(share=0.1, factor=1.7)
_OVERWRITTEN = _Sign(share=0.75, factor=4)


class Leak(NamedTuple):
    """A field that gives the label away."""

    field: int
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
    """Looks for leaks in a window of examples. `name_of` gives a field's name by its id."""

    def __init__(
        self, settings: Settings, name_of: Callable[[int], str], recent: RecentExamples
    ) -> None:
        self._fields = settings.features
        self._name_of = name_of
        self._recent = recent
        self._next_look = 0

    def leaks(self, known: Collection[int] = ()) -> list[Leak]:
        """Return the leaks that no entry of `features` vouches for, the sure ones first.

        The fields whose ids are `known` were sure leaks before, so they need not be proven again.
        """
        batches = self._recent.batches
        bar = _SURE_ONCE if self._recent.seen == self._recent.held else _SURE_OFTEN
        found = []
        for field, values in _values_by_field(batches, {*_suspects(batches), *known}):
            name = self._name_of(field)
            entries = dict(self._entries(name))
            if not any(entry.known_when_scoring for entry in entries.values()):
                positions = [part for part, entry in entries.items() if is_position(part, entry)]
                own_bar = 0 if field in known else bar
                found.append(_leak(batches, field, values, name, positions, own_bar))
        return sorted(filter(None, found), key=lambda leak: (not leak.sure, leak.name))

    def follow(self) -> None:
        """Raise if there is a sure leak. A pass calls it for each batch, and it seldom looks."""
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

    def _entries(self, name: str) -> Iterator[tuple[str, FeatureSettings]]:
        """Yield the name and the settings of a field, and of those that it is made of."""
        entry = self._fields.get(name) or self._fields.get(ALL_OTHERS) or FeatureSettings()
        yield name, entry
        for part in entry.of:
            yield from self._entries(part)


def _refuse(leaks: Sequence[Leak]) -> None:
    """Raise if any of the leaks is sure."""
    problems = [leak.problem for leak in leaks if leak.sure]
    if problems:
        raise StreamFtrlError(";\n  ".join(problems) + ".")


def _suspects(batches: Sequence[LabelledRows]) -> list[int]:
    """Return the ids of the fields that may leak, by a look at a few examples of each label."""
    labels = column(batches, "labels")
    sides = np.flatnonzero(labels), np.flatnonzero(~labels)
    size = min(_SCREENED, most_sampled(batches) // 2, *map(len, sides))
    if size < _FEWEST:
        return []
    picked = np.sort(np.concatenate([spread(side, size) for side in sides]))
    labels = labels[picked]
    sample = features_at(batches, picked)

    fewest = _FILLED_IN.share * size / 2
    fields, counts = np.unique(sample.fields[at_resolution(sample, 0)], return_counts=True)
    fields = fields[counts >= fewest]
    suspects = []
    for start in range(0, len(fields), _FIELDS_AT_ONCE):
        some = fields[start : start + _FIELDS_AT_ONCE]
        suspects += some[_are_telling(sample, labels, some, fewest)].tolist()
    return suspects


def _are_telling(sample: Features, labels: Bools, fields: Any, fewest: float) -> Bools:
    """Return which fields have values that `fewest` clicks have, and hardly any other example."""
    own = tally(labels, np.ones(len(labels)))
    others = _totals(_values(sample, fields), own) - own[:, None]
    telling = others[0] >= _HONEST_LIFT / 2 * others[1]
    clicks, unclicked = own @ telling.T
    return np.asarray((clicks >= fewest) & (_SCREENED_LIFT * unclicked <= clicks))


def _values_by_field(
    batches: Sequence[LabelledRows], field_ids: Collection[int]
) -> Iterator[tuple[int, Hashes]]:
    """Yield each field with its value in every example. One pass over the rows serves many."""
    if not batches:
        return
    fields = np.array(sorted(field_ids), np.uint32)
    step = _VALUES_AT_ONCE // sum(rows.size for rows in batches) + 1
    for start in range(0, len(fields), step):
        some = fields[start : start + step]
        values = np.hstack([_values(rows.features, some) for rows in batches])
        yield from zip(some.tolist(), values, strict=True)


def _leak(
    batches: Sequence[LabelledRows],
    field: int,
    values: Hashes,
    name: str,
    positions: list[str],
    bar: float,
) -> Leak | None:
    """Test one field by its value in each example. A leak is sure if its surprise reaches `bar`.

    `positions` names those that the field is, or is made of.
    """
    labels = column(batches, "labels")
    if labels.all() or not labels.any():
        return None
    weights = column(batches, "weights")
    own = tally(labels, weights)
    totals = _totals(values[None], own)[:, 0]
    is_present = values != field
    if positions:  # scorers fill it in, so it misleads them only if unclicked examples lack it
        lacking = [_lacks_position(rows.features, positions) for rows in batches]
        signs = {_FILLED_IN: is_present & ~np.concatenate(lacking)}
    else:
        others = totals - own
        signs = {
            _FILLED_IN: ~_is_blank(values, is_present, totals),
            _OVERWRITTEN: others[0] >= _HONEST_ODDS / 2 * others[1],
        }

    # The examples that show each sign are counted as a value of their own.
    numbers = np.transpose(list(signs.values())) * np.arange(1, len(signs) + 1)
    starts = np.arange(len(labels) + 1) * len(signs)
    counter = ValueCounter(starts, numbers.ravel(), len(signs) + 1)
    counts = counter.sums(own)
    honest = np.array([max(_HONEST_ODDS, _HONEST_LIFT * math.exp(log_odds(counts[:, ALL]))), 1])
    found = []
    for number, sign in enumerate(signs, 1):
        seen = counts[:, number]
        share = seen[0] / counts[0, ALL]
        if share >= sign.share and log_odds(seen) > log_odds(honest) + math.log(sign.factor):
            units = counter.units(labels, weights, column(batches, "requests"))
            usual = exactly(honest * seen.sum())
            sure = bool(stands_out(seen, usual, units[:, number], sign.factor, bar))
            if sure or share > _SHARE_IF_UNSURE:
                found.append(Leak(field, name, share, seen[0] / seen.sum(), sure))
    return max(found, key=lambda leak: leak.sure, default=None)


def _lacks_position(features: Features, positions: list[str]) -> Bools:
    """Return which rows are of events that lacked any of these positions."""
    absences = np.array(list(map(absence_key, positions)), np.uint64)
    entries = np.flatnonzero(np.isin(features.keys, absences))
    lacks = np.zeros(features.size, np.bool_)
    lacks[features.starts.searchsorted(entries, "right") - 1] = True
    return lacks


def _is_blank(values: Hashes, is_present: Bools, totals: Tally) -> Bools:
    """Return which examples lack the field, or have the value that stands for none, such as 0."""
    usual = np.argmax(totals[1] * is_present)
    is_default = totals[0, usual] < _HONEST_ODDS * totals[1, usual]
    return np.asarray(~is_present | (is_default & (values == values[usual])))


def _values(features: Features, fields: Any) -> Hashes:
    """Return a hash of the value for each of these sorted fields, and each row.

    Numbers count to 5% or 10%.
    """
    entries = np.flatnonzero(_is_among(features.fields, fields) & at_resolution(features, 2))
    rows = features.starts.searchsorted(entries, "right") - 1
    field_numbers = fields.searchsorted(features.fields[entries])
    rounded = (features.values[entries].view(np.uint32) >> _DROPPED_BITS).astype(np.uint64)
    values = np.repeat(fields.astype(np.uint64)[:, None], features.size, axis=1)
    np.add.at(values, (field_numbers, rows), features.keys[entries] * (2 * rounded + 1))
    return values


def _is_among(entries: Any, fields: Any) -> Bools:
    """Return which entries have one of these sorted fields. `np.isin` would sort the entries."""
    return np.asarray(fields.take(fields.searchsorted(entries), mode="clip") == entries)


def _totals(values: Hashes, own: Tally) -> Tally:
    """Return, for each field and row, the counts of all the rows that have the same value."""
    distinct, numbers = np.unique(values.T.ravel(), return_inverse=True)
    starts = np.arange(values.shape[1] + 1) * len(values)
    sums = ValueCounter(starts, numbers + 1, len(distinct) + 1).sums(own)
    return sums[:, numbers.reshape(values.T.shape).T + 1]
