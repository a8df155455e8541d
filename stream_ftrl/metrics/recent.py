"""The latest examples that were learnt, for the checks that look at their features."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import NO_ROWS, Features, Ints, LabelledRows

# Enough are held for this many clicks, up to a limit.
_CLICKS = 2000
MOST_EXAMPLES = 250_000
_SMALL_BATCH = 512  # smaller ones are joined, so that a trickle does not leave a long list


class _Batch(NamedTuple):
    rows: LabelledRows
    clicks: int


class RecentRows:
    """Holds the latest batches without a copy. One thread may add while another reads."""

    def __init__(self) -> None:
        self.seen = 0
        """How many examples were ever added."""
        self.held = 0
        self._batches: tuple[_Batch, ...] = ()
        self._clicks = 0
        self._wanted_clicks = float(_CLICKS)

    @property
    def batches(self) -> list[LabelledRows]:
        """The oldest first."""
        return [batch.rows for batch in self._batches]

    @property
    def is_full(self) -> bool:
        return self._is_enough(self._clicks, self.held)

    def add(self, rows: LabelledRows) -> None:
        """Hold a batch, and let go of the oldest ones that are no longer needed."""
        if not rows.size:
            return
        new = _Batch(rows, int(np.count_nonzero(rows.labels)))
        self._clicks += new.clicks
        self.held += rows.size
        self.seen += rows.size
        # The fewer negatives are kept, the more clicks it takes to miss them.
        self._wanted_clicks = max(self._wanted_clicks, _CLICKS * float(rows.weights.max()))
        batches = list(self._batches)
        if batches and batches[-1].rows.size + rows.size <= _SMALL_BATCH:
            last = batches.pop()
            new = _Batch(LabelledRows.joined([last.rows, rows]), last.clicks + new.clicks)
        batches.append(new)
        while self._is_enough(self._clicks - batches[0].clicks, self.held - batches[0].rows.size):
            oldest = batches.pop(0)
            self._clicks -= oldest.clicks
            self.held -= oldest.rows.size
        self._batches = tuple(batches)

    def _is_enough(self, clicks: int, examples: int) -> bool:
        return clicks >= self._wanted_clicks or examples >= MOST_EXAMPLES


def column(batches: Sequence[LabelledRows], name: str) -> Any:
    """Return one column of all the batches."""
    return np.concatenate([getattr(rows, name) for rows in (NO_ROWS, *batches)])


def features_at(batches: Sequence[LabelledRows], picked: Ints) -> Features:
    """Return the features of some rows. Their numbers ascend, and run on through the batches."""
    firsts = np.cumsum([0, *(rows.size for rows in batches)])
    parts = zip(batches, np.split(picked, picked.searchsorted(firsts[1:-1])), firsts, strict=False)
    return Features.joined([rows.features.take(at - first) for rows, at, first in parts])
