"""Turns hashes back into names.

Kernels know a field by its id and a value by its key, and both are hashes. Metrics, reports and
messages need the text. So one event that has the hash is read again in Python, and what it shows
is cached.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Features, Hashes, Ints
from stream_ftrl.config.events import FeatureSettings, prefix_of
from stream_ftrl.events.features import (
    ALL_OTHERS,
    GROUPING,
    FeatureSpec,
    absence_key,
    at_resolution,
    field_id,
    range_of,
)
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.listing import value_at
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.kernels import kernel

_MOST_FIELDS = 2048
_SEEN_CELLS = 2**18
_LONGEST_LABEL = 100


class Label(NamedTuple):
    field: str
    value: str


class Names:
    """A cache of the names of fields, and of the values that have been asked for."""

    def __init__(self, spec: FeatureSpec, known: Iterable[str] = ()) -> None:
        """`known` names fields that may not turn up in any event, beside the listed ones."""
        self._spec = spec
        self._fields = {field_id(name): name for name in (*known, *spec.listed, *spec.histories)}
        self._seen = np.zeros(_SEEN_CELLS, np.uint32)
        self._values: dict[int, Label] = {}
        """By a feature's key."""

    @cached_property
    def _hasher(self) -> Hasher:
        return Hasher(self._spec)

    def field(self, number: int | None) -> str:
        """Return a field's name. None stands for the fields that share one entry of the model."""
        if number is None:
            return ALL_OTHERS
        return self._fields.get(number) or f"#{number:08x}"

    def learn_fields(self, events: Blobs, features: Features, most: float = _MOST_FIELDS) -> None:
        """Find the names of a batch's new fields, until the `most` are known."""
        entry = -1
        while self._spec.takes_others and len(self._fields) < most:
            entry = _next_unseen(features.fields, self._seen, entry + 1)
            if entry == len(features.fields):
                return
            number = int(features.fields[entry])
            if number not in self._fields:
                self._fields = self._fields_in(_event_of(entry, events, features)) | self._fields

    def learn_values(self, keys: Iterable[int], events: Blobs, features: Features) -> None:
        """Find the field and the value of each of these keys that is new, if the batch has it."""
        for key in keys:
            if self.knows(key):
                continue
            entries = np.flatnonzero(features.keys == np.uint64(key))
            if len(entries):
                event = _event_of(int(entries[0]), events, features)
                number = int(features.fields[entries[0]])
                if name := self._fields.get(number) or self._fields_in(event).get(number):
                    self.learn_value(name, key, event)

    def learn_value(self, name: str, key: int, event: bytes) -> None:
        """Find the value behind a key of this field, in an event that has it."""
        field = self._settings_of(name)
        texts = _texts_in(event, prefix_of(self._spec.path) + name, field.separator)
        self._values[key] = Label(name, _value_among(texts, name, field, key))

    def knows(self, key: int) -> bool:
        return key in self._values

    def label(self, key: int) -> Label:
        """Return a key's field and its value, cut to suit a metric's label.

        Until the key has been found, the field is empty and the value is the key itself.
        """
        name, value = self._values.get(key, Label("", _unnamed(key)))
        if len(value) > _LONGEST_LABEL:
            value = value[:_LONGEST_LABEL] + _unnamed(key)
        return Label(name, value)

    def keep_only(self, keys: Collection[int]) -> None:
        """Drop the values of all other keys."""
        self._values = {key: found for key, found in self._values.items() if key in keys}

    def entries(self, name: str, features: Features) -> tuple[Ints, Ints]:
        """Return the entries that hold a field's values, and the row of each. A number has one."""
        entries, rows = features.of_field(field_id(name))
        if self._settings_of(name).has_resolutions:
            kept = at_resolution(features, GROUPING)[entries]
            return entries[kept], rows[kept]
        return entries, rows

    def values(self, name: str, keys: Hashes, events: Blobs) -> list[str]:
        """Return the value behind each key of a field. The event at its index has it."""
        for row, key in enumerate(keys.tolist()):
            if not self.knows(key):
                self.learn_value(name, key, events.item(row))
        return [self._values[key].value for key in keys.tolist()]

    def column(self, name: str, events: Blobs, features: Features) -> NDArray[np.object_]:
        """Return each example's value of a field, or None. Of a list it is the first item."""
        entries, rows = self.entries(name, features)
        rows, first_entries = np.unique(rows, return_index=True)
        keys, first_seen, key_numbers = np.unique(
            features.keys[entries[first_entries]], return_index=True, return_inverse=True
        )
        values = self.values(name, keys, events.take(rows[first_seen]))
        column = np.full(features.size, None, object)
        column[rows] = np.array(values, object)[key_numbers]
        return column

    def _settings_of(self, name: str) -> FeatureSettings:
        return self._spec.fields.get(name) or self._spec.fields[ALL_OTHERS]

    def _fields_in(self, event: bytes) -> dict[int, str]:
        """Return the names of the event's fields, by their ids."""
        own, names = self._hasher.hash_with_names(event)
        return dict(zip(own.fields.tolist(), names, strict=True))


def _event_of(entry: int, events: Blobs, features: Features) -> bytes:
    return events.item(int(features.starts.searchsorted(entry, "right")) - 1)


def _unnamed(key: int) -> str:
    return f"#{key:016x}"


def _value_among(texts: Iterable[str], name: str, field: FeatureSettings, key: int) -> str:
    """Find the text that hashes to the key. For a number, return its range."""
    if field.has_resolutions:
        return range_of(name, key) or _unnamed(key)
    shown = {}
    if field.buckets:
        bounds = ["", *(f"{bound:g}" for bound in field.buckets), ""]
        shown = {str(number): "..".join(pair) for number, pair in enumerate(pairwise(bounds))}
    seed = hash_text(name)
    for text in shown or texts:
        if hash_text(text, seed) == key:
            return shown.get(text, text)
    return "(absent)" if key == absence_key(name) else _unnamed(key)  # of a position


def _texts_in(event: bytes, likely_path: str, separator: str | None) -> Iterator[str]:
    """Yield the canonical form of every value in the event, and of its items."""
    for path in (likely_path, ""):
        root = value_at(event, path)
        for value in root.scalars() if root else ():
            text = value.text
            yield text
            if separator:
                yield from (item.strip(" ") for item in text.split(separator))


@kernel
def _next_unseen(fields: NDArray[np.uint32], seen: NDArray[np.uint32], start: int) -> int:
    """Return the first entry from `start` whose field is not in `seen`, and put it there.

    `seen` has pairs of cells, so that two fields that share a pair are both remembered.
    """
    for entry in range(start, len(fields)):
        field = fields[np.uint64(entry)]
        pair = np.uint32(field % (_SEEN_CELLS // 2)) * 2
        if seen[pair] != field and seen[pair + 1] != field:
            seen[pair + 1] = seen[pair]
            seen[pair] = field
            return entry
    return len(fields)
