"""Notices a listed feature or a slice that never occurs, or has stopped: often a mistyped name."""

import logging
from collections.abc import Sequence

import numpy as np

from stream_ftrl.batches import Features
from stream_ftrl.events.features import field_id

log = logging.getLogger(__name__)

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
