"""The values behind a feature's keys, as text."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Features, Ints
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.events.features import field_id
from stream_ftrl.events.listing import value_at
from stream_ftrl.events.resolutions import GROUPING, at_resolution, range_of
from stream_ftrl.events.xxh64 import hash_text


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
