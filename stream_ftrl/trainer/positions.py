"""Finds the place at which a request without a position is scored.

An ad server leaves an item's *position* out, since it has yet to choose it, and scorers fill in the
*first place*. That is the top of the list, unless the log itself often lacks the field: then it is
the absence. The trainer gives an absence a key of its own. With no weight for it, the bias would
have to learn its rate, against the weights of all places, and that takes very long.

Only the impressions that stood at the first place can judge a served prediction.
Clicks further down would favour any model that predicts too low.

A *place* is the key of a position's value, or of its absence. The first place is chosen anew at
fixed counts of examples, so no result depends on where a batch ends.
"""

import json
import logging
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Examples, Features, Hashes, Ints, State, nest, unnest
from stream_ftrl.config.base import DAY
from stream_ftrl.config.events import POSITION, FeatureSettings, is_position, prefix_of
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec, absence_key, field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.schema import Schema, default_at
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.model.model import Model

log = logging.getLogger(__name__)

_NUMBERED = 100  # places that are tried
_COMMON = 0.1  # of the busiest place. A chance 0 in a log that counts from 1 has less.
_OFTEN_ABSENT = 0.05  # of all impressions
_OMITTED_ZERO = 0.5  # of the busiest place's clicks
_HYSTERESIS = 1.25  # favours the present choice, since a change moves every prediction
_LONGEST_PERIOD = 8192  # examples between two choices
_HALF_LIFE = DAY  # of the counts, so that a short fault of the logger moves no prediction
_REMEMBERED_CLICKS = 2000  # however old they are
_MOST_PLACES = 256
_PRIOR_CLICKS = 100  # what a model's weights count for, where there are no counts
_PRIOR_IMPRESSIONS = 1000


def declared_positions(settings: Settings) -> dict[str, FeatureSettings]:
    """Return the positions that scorers can fill in, each as a field of its own."""
    spec = FeatureSpec.of(settings)
    entries = spec.fields | settings.features
    names = set(spec.inputs)
    if spec.each and spec.takes_others:
        names.add(f"{spec.each}.{POSITION}".removeprefix(prefix_of(spec.path)))
    positions = {}
    for name in sorted(names):
        entry = entries.get(name) or entries.get(ALL_OTHERS) or FeatureSettings()
        is_read = name in spec.inputs or entry.kind != "ignore"
        if is_read and is_position(name, entry) and entry.has_one_category:
            positions[name] = entry if entry.buckets else FeatureSettings()
    return positions


def absence_keys(settings: Settings) -> dict[str, int]:
    """Return the key that the trainer gives each listed position, where an event lacks it."""
    listed = FeatureSpec.of(settings).inputs
    return {name: absence_key(name) for name in declared_positions(settings) if name in listed}


class PlaceReader:
    """Reads the places of events."""

    def __init__(self, spec: FeatureSpec, positions: dict[str, FeatureSettings]) -> None:
        own = spec.model_copy(update={"fields": positions})
        self._hasher = Hasher(own)
        self._names = list(positions)
        self._in_rows = all(spec.reading(name) == own.reading(name) for name in positions)

    def read(self, events: Blobs, features: Features | None = None) -> dict[str, Hashes]:
        """Return each event's place, by position. The spec's `features` may save the hashing."""
        if not self._names:
            return {}
        if features is None or not self._in_rows:
            own, parse_errors = self._hasher.hash(events)
            features = own.with_blanks(parse_errors)
        return {name: _places_in(features, name) for name in self._names}


def _places_in(features: Features, name: str) -> Hashes:
    entries, rows = features.of_field(field_id(name))
    places = np.full(features.size, absence_key(name), np.uint64)
    places[rows] = features.keys[entries]
    return places


class PlaceCounts:
    """One position's recent impressions and clicks by place, and its first place."""

    def __init__(self, name: str) -> None:
        self._absent = absence_key(name)
        self.first = self._absent
        self._numbered = [hash_text(str(place), hash_text(name)) for place in range(_NUMBERED)]
        self._places = np.zeros(0, np.uint64)  # ascending
        self._counts = np.zeros((0, 2))  # impressions and clicks

    @classmethod
    def restore(cls, name: str, state: State) -> Self:
        counts = cls(name)
        counts.first = int(state["first"][0])
        counts._places = state["places"].copy()
        counts._counts = state["counts"].copy()
        return counts

    @classmethod
    def from_model(cls, name: str, model: Model) -> Self:
        """Start from the places that a model has learnt, if any."""
        counts = cls(name)
        shares = model.fields.gradient_shares(field_id(name))
        if not shares and name.endswith(POSITION) and model.stats().examples:
            shares = {counts._numbered[0]: 1.0}  # it is read for a cross alone
        if total := sum(shares.values()):
            rows = counts._rows_of(np.array(list(shares), np.uint64))
            prior = np.array([_PRIOR_IMPRESSIONS, _PRIOR_CLICKS]) / total
            counts._counts[rows] = np.outer(list(shares.values()), prior)
            counts.choose(None, 0)
        return counts

    def state(self) -> State:
        return {
            "first": np.array([self.first], np.uint64),
            "places": self._places.copy(),
            "counts": self._counts.copy(),
        }

    def add(self, places: Hashes, examples: Examples) -> None:
        """Count examples one at a time, so that rounding does not depend on where batches end."""
        rows = self._rows_of(places)
        weights = examples.weights.astype(np.float64)
        clicked = np.flatnonzero(examples.labels)
        np.add.at(self._counts[:, 0], rows, weights)
        np.add.at(self._counts[:, 1], rows[clicked], weights[clicked])

    def choose(self, default: int | None, elapsed: int) -> None:
        """Choose the first place, let the counts decay, and drop the rarest places.

        `elapsed` is the event time since the last choice. `default` is the place that a schema
        gives an unset field: one more way to be absent.
        """
        self.first = self._first_place(default)
        least = _REMEMBERED_CLICKS / max(self._counts[:, 1].sum(), _REMEMBERED_CLICKS)
        self._counts *= max(0.5 ** (elapsed / _HALF_LIFE), least)
        kept = np.sort(np.argsort(-self._counts[:, 0], kind="stable")[:_MOST_PLACES])
        self._places = self._places[kept]
        self._counts = self._counts[kept]

    def _first_place(self, default: int | None) -> int:
        """Return an absence that matters, or the lowest common number, or the most clicked word."""
        places = self._places
        is_chosen = places == np.uint64(self.first)
        counts = self._counts * np.where(is_chosen, _HYSTERESIS, 1)[:, None]
        is_given = places != np.uint64(self._absent)
        most = counts[is_given].max(axis=0, initial=0)
        common = set(places[is_given & (counts > _COMMON * most).any(axis=1)].tolist())

        is_absent = ~is_given | (places == np.uint64(default or self._absent))
        impressions, clicks = counts[is_absent].sum(axis=0)
        is_often_absent = impressions >= _OFTEN_ABSENT * self._counts[:, 0].sum()
        omits_zero = self._numbered[0] not in common and clicks > _OMITTED_ZERO * most[1]
        if is_often_absent or omits_zero:
            return int(places[is_absent][counts[is_absent, 0].argmax()])
        busiest = int(places[is_given][np.lexsort(counts[is_given].T)[-1]])
        return next((place for place in self._numbered if place in common), busiest)

    def _rows_of(self, places: Hashes) -> Ints:
        """Return each place's row in the counts. A new place gets one."""
        rows = self._places.searchsorted(places)
        is_new = np.append(self._places, np.uint64(0))[rows] != places
        if not is_new.any():
            return rows
        new = np.unique(places[is_new])
        before = self._places.searchsorted(new)
        self._places = np.insert(self._places, before, new)
        self._counts = np.insert(self._counts, before, 0, axis=0)
        return self._places.searchsorted(places)


class Placed(NamedTuple):
    """Where a batch's examples stood."""

    at_first: Bools
    """Which of them stood at the first place of every position."""
    stretches: list[tuple[slice, dict[str, int]]]
    """Runs of examples, with the first places that held for them."""


class Positions:
    """Follows the first place of each position along a stream."""

    def __init__(
        self,
        spec: FeatureSpec,
        positions: dict[str, FeatureSettings],
        counts: Mapping[str, PlaceCounts],
        examples: int = 0,
        chosen_at: int = 0,
    ) -> None:
        """A position starts from its `counts`, if it has any.

        `examples` have been counted, and the last choice was at the watermark `chosen_at`.
        """
        self.counts = {name: counts.get(name) or PlaceCounts(name) for name in positions}
        self._spec = spec
        self._reader = PlaceReader(spec, positions)
        self._examples = examples
        self._chosen_at = chosen_at

    @classmethod
    def restore(cls, settings: Settings, state: State, model: Model) -> Self:
        """Go on from a checkpoint's counts, and from the model for a position that has none."""
        positions = declared_positions(settings)
        counts = {}
        examples, chosen_at = state["progress"].tolist() if state else (0, 0)
        for name in positions:
            if saved := unnest(_prefix(name), state):
                counts[name] = PlaceCounts.restore(name, saved)
            else:
                counts[name] = PlaceCounts.from_model(name, model)
                examples = 0
        return cls(FeatureSpec.of(settings), positions, counts, examples, chosen_at)

    def state(self) -> State:
        """Return copies of the arrays that a checkpoint holds."""
        state = {"progress": np.array([self._examples, self._chosen_at])} if self.counts else {}
        for name, counts in self.counts.items():
            state |= nest(_prefix(name), counts.state())
        return state

    def first_places(self) -> dict[str, int]:
        """Return the key that scorers are to fill in, for each position that needs one."""
        return {
            name: counts.first
            for name, counts in self.counts.items()
            # Under "*", events need not have a `$position`, and the trainer fills in none.
            if name in self._spec.inputs or counts.first != absence_key(name)
        }

    def follow(self, examples: Examples, features: Features, schema: Schema) -> Placed:
        """Count a batch. Each example is placed by a choice that was made before it."""
        placed = Placed(np.ones(examples.size, np.bool_), [])
        places = self._reader.read(examples.values, features)
        start = 0
        while self.counts and start < examples.size:
            next_choice = _next_choice(self._examples)
            stretch = slice(start, min(start + next_choice - self._examples, examples.size))
            placed.stretches.append((stretch, self.first_places()))
            self._examples += stretch.stop - start
            for name, counts in self.counts.items():
                own = places[name][stretch]
                placed.at_first[stretch] &= own == np.uint64(counts.first)
                counts.add(own, examples.take(stretch))
            if self._examples == next_choice:
                self._choose(int(examples.watermarks[stretch.stop - 1]), schema)
            start = stretch.stop
        return placed

    def _choose(self, watermark: int, schema: Schema) -> None:
        elapsed = max(watermark - self._chosen_at, 0) if self._chosen_at else 0
        self._chosen_at = watermark
        for name, counts in self.counts.items():
            before = counts.first
            counts.choose(self._default_place(name, schema), elapsed)
            if counts.first != before and self._examples > _LONGEST_PERIOD:
                log.warning(
                    "a request without %r is now scored at %s, since the logged places have "
                    "changed. That moves its prediction.",
                    name,
                    "its absence" if counts.first == absence_key(name) else "another place",
                )

    def _default_place(self, name: str, schema: Schema) -> int | None:
        """Return the place that the trainer reads where the field was not set, if there is one."""
        default = default_at(schema, prefix_of(self._spec.path) + name)
        if default is None:
            return None
        text = default if isinstance(default, str) else json.dumps(default)
        return hash_text(text, hash_text(name))


def _next_choice(examples: int) -> int:
    """Return the count of examples at which first places are next chosen. It doubles at first."""
    period = min(1 << examples.bit_length(), _LONGEST_PERIOD)
    return (examples // period + 1) * period


def _prefix(name: str) -> str:
    """Return the name of a position's arrays in a checkpoint. Its own name may have dots."""
    return f"{hash_text(name):016x}"
