"""Finds the field and the value behind a slice's key, in the next event that has it."""

from collections.abc import Collection

import numpy as np

from stream_ftrl.batches import Blobs, Features
from stream_ftrl.evaluation.slice_names import SliceNames
from stream_ftrl.events.features import ALL_OTHERS, FeatureSpec
from stream_ftrl.events.hasher import Hasher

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
