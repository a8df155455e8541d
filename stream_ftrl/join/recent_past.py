"""Remembers which values had the last clicks, where clicks are sparse.

There a stream is overdue only once the impressions of its last clicks have left the join. Without
them, nothing tells the end of a campaign from an outage until the next click, hours later.
"""

from typing import Any

import numpy as np

from stream_ftrl.batches import Bools, Features, Floats, Ints
from stream_ftrl.events.features import grouping_entries
from stream_ftrl.metrics.chance import BEYOND_CHANCE, surprise

MOST_EXAMPLES = 10_000
_MOST_ENTRIES = 2**21  # so there are fewer examples if they are wide
_MOST = 0.5  # a value is gone if it has lost most of its share

ENTRY = np.dtype(
    [
        ("age", "<i4"),  # how many examples have left since its own
        ("watermark", "<i8"),
        ("weight", "<f4"),
        ("clicked", "?"),
        ("field", "<u4"),
        ("value", "<u2"),  # a part of the key, too short to identify anyone
    ]
)
"""One value of one example. Checkpoints store this layout."""
_RAW = np.dtype((np.void, ENTRY.itemsize))  # NumPy would copy an ENTRY one field at a time


class RecentPast:
    """The values of the last examples that were released."""

    def __init__(self) -> None:
        self.entries: Any = np.empty(0, ENTRY)

    def add(self, features: Features, watermarks: Ints, labels: Bools, weights: Floats) -> None:
        """Take the next examples, of which there must be at most MOST_EXAMPLES."""
        chosen, rows = grouping_entries(features)
        new = np.empty(len(rows), ENTRY)
        new["age"] = features.size - 1 - rows
        new["watermark"] = watermarks[rows]
        new["weight"] = weights[rows]
        new["clicked"] = labels[rows]
        new["field"] = features.fields[chosen]
        new["value"] = features.keys[chosen].astype(np.uint16)
        self.entries["age"] += features.size
        self.entries = np.append(self.entries.view(_RAW), new.view(_RAW)).view(ENTRY)
        ages = self.entries["age"]  # they descend
        too_old = MOST_EXAMPLES
        if len(ages) > _MOST_ENTRIES:
            too_old = min(too_old, ages[-_MOST_ENTRIES - 1])
        self.entries = self.entries[np.count_nonzero(ages >= too_old) :]

    def forget(self, before: int) -> None:
        kept = self.entries["watermark"] >= before
        if not kept.all():
            self.entries = self.entries.view(_RAW)[kept].view(ENTRY)

    def clicks_gone(self, until: int, shown: Features) -> int:
        """Return how many clicks up to a watermark were on values that are hardly `shown` now.

        It is the most for any one field whose other values were clicked less, beyond chance.
        """
        past = self.entries[self.entries["watermark"] <= until]
        examples = past[np.unique(past["age"], return_index=True)[1]]
        total = examples["weight"].sum()
        clicks = np.count_nonzero(examples["clicked"])
        if not clicks:
            return 0
        chosen, _ = grouping_entries(shown)
        counts_now = np.bincount(shown.keys[chosen].astype(np.uint16), minlength=2**16)
        values, numbers, counts = np.unique(past["value"], return_inverse=True, return_counts=True)
        expected = np.bincount(numbers, past["weight"]) * shown.size / total
        seen = counts_now[values]
        is_gone = (seen < _MOST * expected) & (surprise(seen, expected, counts) >= BEYOND_CHANCE)
        gone_entries = past[is_gone[numbers]]

        most = 0
        for field in np.unique(gone_entries["field"]):
            ages = gone_entries["age"][gone_entries["field"] == field]
            gone = examples[np.isin(examples["age"], ages)]
            gone_clicks = int(np.count_nonzero(gone["clicked"]))
            at_their_rate = gone_clicks * (total / gone["weight"].sum() - 1)
            if surprise(clicks - gone_clicks, at_their_rate, gone_clicks) >= BEYOND_CHANCE:
                most = max(most, gone_clicks)
        return most
