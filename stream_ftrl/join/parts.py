"""Finds the parts of the traffic that have next to no clicks, such as one platform's.

A *part* is the examples with some values of one field, or without that field.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bools, Features, Hashes, Ints, LabelledRows
from stream_ftrl.events.features import FeatureSpec, grouping_entries
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.names import Names
from stream_ftrl.metrics.chance import BEYOND_CHANCE, falls_short, surprise
from stream_ftrl.metrics.recent import column, features_at, most_sampled
from stream_ftrl.metrics.values import ALL, ValueCounter

SHOWN = 3
"""How many values or ids a message shows."""
# Of the click rate of the rest. A part must have next to none, and surely less than a dull ad.
_NEXT_TO_NONE = 0.05
_DULL = 0.15
_SAMPLED_ROWS = 4000  # of each label
_KEPT_EVENTS = 1024
_KEPT_BYTES = 2**22  # if the records are long, fewer are kept
_EVENTS_A_BATCH = 32  # once that many are kept


class Part(NamedTuple):
    """A part that has next to no clicks."""

    name: Callable[[], str]
    lacking: float
    """How many clicks it would have had at the rate of the rest."""
    is_sure: bool
    """Whether enough clicks have shown that it is not merely dull."""


class PartFinder:
    """Searches examples for such parts, and keeps a few of their records to name them by."""

    def __init__(self, spec: FeatureSpec) -> None:
        self._spec = spec
        self._events: tuple[bytes, ...] = ()
        self._random = np.random.default_rng(0)

    def keep(self, events: Blobs, among: int) -> None:
        """Keep a few of a batch's records, so that all are spread over `among` examples."""
        most = min(_KEPT_EVENTS, _KEPT_BYTES // max(events.longest, 1) + 1)
        wanted = max(most - len(self._events), _EVENTS_A_BATCH)
        step = max(among // most, events.size // wanted, 1)
        # Not every n-th, which in traffic that takes turns could all be of one kind.
        count = self._random.binomial(events.size, 1 / step)
        rows = self._random.choice(events.size, count, replace=False)
        few = map(events.item, rows.tolist())
        self._events = (*self._events, *few)[-most:]

    def find(self, batches: Sequence[LabelledRows], newest: int) -> list[Part]:
        """Return each field's part among the newest examples, the one that lacks most first."""
        rows, weights = _sample(batches, newest)
        values = _Values(features_at(batches, rows))
        labels = column(batches, "labels")[rows]
        own_clicks = weights * labels
        shown = values.sums(weights)
        clicks = values.sums(own_clicks)
        other_clicks = own_clicks.sum() - clicks
        expected = shown * other_clicks / np.maximum(weights.sum() - shown, 1)
        # Where each request stands for many impressions, a value with few has a rough weight.
        requests = shown / values.units(labels, weights, column(batches, "requests")[rows])
        basis = np.minimum(other_clicks, requests)
        unclicked = surprise(clicks, expected, basis) >= BEYOND_CHANCE
        unclicked &= clicks <= _NEXT_TO_NONE * expected

        parts = []
        for field in np.unique(values.fields[unclicked]).tolist():
            own = np.flatnonzero(unclicked & (values.fields == field))
            largest = own[np.argsort(-expected[own])[:SHOWN]]
            part = Part(
                name=partial(self._name, field, values.keys[largest]),
                lacking=float((expected - clicks)[own].sum()),
                is_sure=falls_short(
                    clicks[own].sum(), _DULL * expected[own].sum(), basis[own].sum()
                ),
            )
            parts.append(part)
        return sorted(parts, key=lambda part: -part.lacking)

    def _name(self, field: int, keys: Hashes) -> str:
        """Return a field and these values of it, as far as the kept records show them."""
        events = Blobs.of(self._events)
        features, parse_errors = Hasher(self._spec).hash(events)
        features = features.with_blanks(parse_errors)
        names = Names(self._spec)
        names.learn_fields(events, features)
        names.learn_values(keys.tolist(), events, features)
        name = printable(names.field(field))
        if keys[0] == field:
            return f"no {name}"
        texts = [repr(names.label(key).value) for key in keys.tolist() if key != field]
        return f"{name} = {' or '.join(texts)}"


def printable(text: str) -> str:
    """Return a user's text, escaped if it could pass for something else in a log."""
    return text if text.isprintable() else ascii(text)


def _sample(batches: Sequence[LabelledRows], newest: int) -> tuple[Ints, NDArray[np.float64]]:
    """Return some of the newest examples of each label, and how many each stands for."""
    labels = column(batches, "labels")
    weights = column(batches, "weights").astype(np.float64)
    most = min(_SAMPLED_ROWS, most_sampled(batches) // 2)
    picked = []
    for label in (False, True):
        rows = np.flatnonzero(labels[-newest:] == label) + len(labels) - newest
        step = len(rows) // most + 1
        weights[rows] *= step
        picked.append(rows[::step])
    rows = np.sort(np.concatenate(picked))
    return rows, weights[rows]


class _Values:
    """The distinct values of some rows. To be absent is one too, with the field's id for a key."""

    def __init__(self, features: Features) -> None:
        entries, rows = grouping_entries(features)
        keys, firsts, indexes = np.unique(
            features.keys[entries], return_index=True, return_inverse=True
        )
        self._counter = ValueCounter.of_entries(rows, indexes, features.size, len(keys))
        ids, self._field_of_value = np.unique(features.fields[entries[firsts]], return_inverse=True)
        self.keys: Hashes = np.append(keys, ids.astype(np.uint64))
        self.fields = np.append(ids[self._field_of_value], ids)

    def sums(self, of_rows: NDArray[np.float64]) -> NDArray[np.float64]:
        """Add up a number of each row, for each value."""
        sums = self._counter.sums(of_rows[None])[0]
        absent = sums[ALL] - np.bincount(self._field_of_value, sums[1:])
        return np.append(sums[1:], absent.clip(min=0))  # a list counts its row several times

    def units(self, labels: Bools, weights: Any, requests: Hashes) -> NDArray[np.float64]:
        """Return what one request adds to each value's unclicked impressions."""
        units = self._counter.units(labels, weights, requests)[1]
        return np.append(units[1:], np.full(len(self.keys) - len(units) + 1, units[ALL]))
