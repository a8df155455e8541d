from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Features, Ints
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.events.features import (
    ALL_OTHERS,
    GROUPING,
    FeatureSpec,
    at_resolution,
    field_id,
    range_of,
)
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.listing import value_at
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.kernels import kernel

# MERGED: The names of fields, which kernels know by their hashes alone.

OTHERS = "*"
_MOST_NAMES, _CELLS = 2048, 2**18


class FieldNames:
    def __init__(self, hasher: Hasher, known: Iterable[str]) -> None:
        self._hasher, self._names = hasher, {field_id(name): name for name in known}
        self._met = np.zeros(_CELLS, np.uint32)

    def of(self, field: int | None) -> str:
        return OTHERS if field is None else self._names.get(field) or f"#{field:08x}"

    def observe(self, records: Blobs, features: Features) -> None:
        """One event that has a new field is read in Python."""
        entry = -1
        while len(self._names) < _MOST_NAMES:
            if (entry := _next_new(features.fields, self._met, entry + 1)) == len(features.fields):
                return
            if (field := int(features.fields[entry])) not in self._names:
                row = int(features.starts.searchsorted(entry, "right")) - 1
                own, names = self._hasher.hash_with_names(records.item(row))
                self._names[field] = dict(zip(own.fields.tolist(), names, strict=True)).get(
                    field, ""
                )


@kernel
def _next_new(fields: NDArray[np.uint32], met: NDArray[np.uint32], start: int) -> int:
    """`met` has pairs of cells, so that two fields that share a pair are both remembered."""
    for entry in range(start, len(fields)):
        field = fields[np.uint64(entry)]
        pair = np.uint32(field % (_CELLS // 2)) * 2
        if met[pair] != field and met[pair + 1] != field:
            met[pair], met[pair + 1] = field, met[pair]
            return entry
    return len(fields)


# MERGED: The values behind a feature's keys, as text.


class SliceNames:
    def __init__(self, name: str, field: FeatureSettings) -> None:
        self._name, self._field = name, field
        self._known: dict[int, str] = {}

    def entries(self, features: Features) -> tuple[Ints, Ints]:
        """The field's entries, and the row of each. A number has one."""
        entries, rows = features.of_field(field_id(self._name))
        if self._field.has_resolutions:
            kept = at_resolution(features, GROUPING)[entries]
            return entries[kept], rows[kept]
        return entries, rows

    def column(self, records: Blobs, features: Features) -> NDArray[np.object_]:
        """Each example's value or None. Of a list, its first item."""
        entries, rows = self.entries(features)
        rows, firsts = np.unique(rows, return_index=True)
        keys, seen_at, places = np.unique(
            features.keys[entries[firsts]], return_index=True, return_inverse=True
        )
        for key, row in zip(keys.tolist(), rows[seen_at].tolist(), strict=True):
            if key not in self._known:
                self._known[key] = self.value_in(records.item(row), key)
        column = np.full(features.size, None, object)
        column[rows] = np.array([self._known[key] for key in keys.tolist()], object)[places]
        return column

    def value_in(self, record: bytes, key: int) -> str:
        """A key is a hash, so this looks for the text in the record that gives it."""
        if self._field.has_resolutions:
            return range_of(self._name, key) or f"#{key:016x}"
        bounds = ["", *(f"{bound:g}" for bound in self._field.buckets), ""]
        names = {str(n): "..".join(pair) for n, pair in enumerate(pairwise(bounds))}
        if not self._field.buckets:
            names = {text: text for text in self._spellings(record)}
        seed = hash_text(self._name)
        return next(
            (name for text, name in names.items() if hash_text(text, seed) == key), f"#{key:016x}"
        )

    def _spellings(self, record: bytes) -> Iterator[str]:
        event, separator = value_at(record), self._field.separator
        for value in event.scalars() if event else ():
            yield (text := value.text)
            if separator:
                yield from (item.strip(" ") for item in text.split(separator))


# MERGED: Finds the field and the value behind a slice's key, in the next event that has it.

_LONGEST_NAME = 100


class SliceNaming:
    def __init__(self, spec: FeatureSpec) -> None:
        self._fields, self._hasher = spec.fields, Hasher(spec)
        self._names: dict[int, tuple[str, str]] = {}

    def look_for(self, keys: Collection[int], events: Blobs, features: Features) -> None:
        names = {key: self._names.get(key) or self._find(key, events, features) for key in keys}
        self._names = {key: name for key, name in names.items() if name}

    def of(self, key: int) -> tuple[str, str]:
        """The field is empty until the slice has been seen."""
        return self._names.get(key, ("", f"#{key:016x}"))

    def _find(self, key: int, events: Blobs, features: Features) -> tuple[str, str] | None:
        entries = np.flatnonzero(features.keys == np.uint64(key))
        if not len(entries):
            return None
        event = events.item(int(np.searchsorted(features.starts, entries[0], "right")) - 1)
        own, fields = self._hasher.hash_with_names(event)
        if not (field := dict(zip(own.keys.tolist(), fields, strict=True)).get(key)):
            return None
        settings = self._fields.get(field) or self._fields[ALL_OTHERS]
        value = SliceNames(field, settings).value_in(event, key)
        return field, value if len(
            value
        ) <= _LONGEST_NAME else f"{value[:_LONGEST_NAME]}#{key:016x}"
