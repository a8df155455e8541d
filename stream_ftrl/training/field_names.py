"""The names of fields, which kernels know by their hashes alone."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Features
from stream_ftrl.events.features import field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.kernels import kernel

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
