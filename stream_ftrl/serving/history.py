"""Gives rows the history that a version carries. No scorer reads a clock or another topic."""

from stream_ftrl.batches import PAST_WIDTH, Features
from stream_ftrl.events.history import HistoryFields, Lookups, with_history
from stream_ftrl.kernels import kernel
from stream_ftrl.snapshots.weights.file import Version
from stream_ftrl.snapshots.weights.rows import ABSENT, Indexed, Layers, find


class PublishedHistory:
    """The pasts of one version. Immutable, so any number of threads may share it."""

    def __init__(self, version: Version) -> None:
        names = version.header.spec.with_history
        self._fields = HistoryFields.of(names) if names else None
        self._pasts = Layers.of(version.weights.history)
        self._now = version.header.history_now or 0

    def added_to(self, features: Features) -> Features:
        """Return hashed rows with their history, or as they are if no field has one."""
        if not self._fields:
            return features
        lookups = Lookups.of(features, self._fields)
        _look_up(self._pasts.top, self._pasts.base, self._now, lookups)
        return with_history(features, self._fields, lookups)


@kernel
def _look_up(top: Indexed, base: Indexed, now: int, lookups: Lookups) -> None:
    """Fill in the past of each value. A row on top hides the base's."""
    for row in range(len(lookups.nows)):
        lookups.nows[row] = now
        for field, key in enumerate(lookups.values[row]):
            table = top if find(top, key) != ABSENT else base
            found = find(table, key)
            if found != ABSENT:
                for column in range(PAST_WIDTH):
                    lookups.pasts[row, field, column] = table.values[found, column]
