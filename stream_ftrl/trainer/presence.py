"""Notices a listed feature or a slice that never occurs, or has stopped: often a mistyped name."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from stream_ftrl.batches import Bools, Features
from stream_ftrl.events.features import field_id

log = logging.getLogger(__name__)

# A feature is missing after this many examples without it, or this many times its longest absence.
_MISSING_AFTER = 2000
_ABSENCE_FACTOR = 10
_GLANCE = 1024  # entries, among which most fields are found


class Presence:
    """Warns when one of the named fields has been in no example for too long."""

    def __init__(self, names: Sequence[str], absences: Mapping[str, int]) -> None:
        """`absences` has the key that stands for each position where an event lacks it."""
        self._names = names
        self._ids = np.array(list(map(field_id, names)), np.uint32)
        self._absences = list(absences.values())
        self._absent = np.zeros(len(names), np.int64)
        """For how many examples each has been absent."""
        self._longest = np.zeros(len(names), np.int64)
        """The longest absence from which each has come back."""
        self._seen = np.zeros(len(names), np.bool_)

    def observe(self, features: Features) -> None:
        """Take a batch, and warn of each field that has gone missing with it."""
        before = self.missing()
        found = self._occur(features, slice(_GLANCE))
        if not found.all():
            found = self._occur(features, slice(None))
        np.maximum(self._longest, self._absent, out=self._longest, where=found & self._seen)
        self._absent = np.where(found, 0, self._absent + features.size)
        self._seen |= found
        for number, (name, missing) in enumerate(self.missing().items()):
            if missing and not before[name]:
                self._warn(number)

    def _occur(self, features: Features, entries: slice) -> Bools:
        """Return which of the named fields have a value among some entries."""
        fields = features.fields[entries]
        if self._absences:
            fields = fields[~np.isin(features.keys[entries], np.array(self._absences, np.uint64))]
        fields = np.sort(fields)
        return fields.searchsorted(self._ids) < fields.searchsorted(self._ids, "right")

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
