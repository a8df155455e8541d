"""The window: the latest examples that were learnt, which every guard of the labels looks at."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import NO_ROWS, Features, Floats, Hashes, Ints, LabelledRows, State

# Enough are held for this many clicks, up to a limit.
_CLICKS = 2000
MOST_EXAMPLES = 250_000
_SMALL_BATCH = 512  # smaller ones are joined, so that a trickle does not leave a long list
# A checkpoint has only the newest. Heavy traffic soon fills the window again.
_STORED_CLICKS = 500
_MOST_STORED = 10_000
_COLUMNS = LabelledRows._fields[1:]


class _Batch(NamedTuple):
    rows: LabelledRows
    predictions: Floats
    clicks: int


class Sample(NamedTuple):
    """The window at one moment, oldest first."""

    batches: list[LabelledRows]
    predictions: Floats
    """For each example, the row of predictions that came with it."""


class RecentExamples:
    """Holds the latest batches without a copy. One thread may add while another reads."""

    def __init__(self) -> None:
        self.seen = 0
        """How many examples were ever added."""
        self.held = 0
        self._batches: tuple[_Batch, ...] = ()
        self._clicks = 0
        self._wanted_clicks = float(_CLICKS)

    @classmethod
    def restore(cls, state: State) -> Self:
        """Return the window that `state` gave. That of an older checkpoint is empty."""
        recent = cls()
        if state:
            features = Features._make(state[name].copy() for name in Features._fields)
            rows = LabelledRows(features, *(state[name].copy() for name in _COLUMNS))
            recent.add(rows, state["predictions"].copy())
        return recent

    @property
    def batches(self) -> list[LabelledRows]:
        """The oldest first."""
        return [batch.rows for batch in self._batches]

    @property
    def is_full(self) -> bool:
        return self._is_enough(self._clicks, self.held)

    def sample(self) -> Sample:
        batches = self._batches
        predictions = [batch.predictions for batch in batches] or [np.empty((0, 0), np.float32)]
        return Sample([batch.rows for batch in batches], np.concatenate(predictions))

    def add(self, rows: LabelledRows, predictions: Floats | None = None) -> None:
        """Hold a batch, and let go of the oldest ones that are no longer needed."""
        if not rows.size:
            return
        if predictions is None:
            predictions = np.empty((rows.size, 0), np.float32)
        new = _Batch(rows, predictions, int(np.count_nonzero(rows.labels)))
        self._clicks += new.clicks
        self.held += rows.size
        self.seen += rows.size
        # The fewer negatives are kept, the more clicks it takes to miss them.
        self._wanted_clicks = max(self._wanted_clicks, _CLICKS * float(rows.weights.max()))
        batches = list(self._batches)
        if batches and batches[-1].rows.size + rows.size <= _SMALL_BATCH:
            last = batches.pop()
            new = _Batch(
                rows=LabelledRows.joined([last.rows, rows]),
                predictions=np.concatenate([last.predictions, predictions]),
                clicks=last.clicks + new.clicks,
            )
        batches.append(new)
        while self._is_enough(self._clicks - batches[0].clicks, self.held - batches[0].rows.size):
            oldest = batches.pop(0)
            self._clicks -= oldest.clicks
            self.held -= oldest.rows.size
        self._batches = tuple(batches)

    def forget(self, traces: Callable[[Hashes], Hashes]) -> None:
        """Let go of the examples with any of the keys that `traces` picks from those held."""
        batches = self._batches
        keys = traces(np.concatenate([each.features.keys for each in (NO_ROWS, *self.batches)]))
        seen = self.seen
        self._batches = ()
        self._clicks = 0
        self.held = 0
        for rows, predictions, _ in batches:
            found = np.append(0, np.isin(rows.features.keys, keys).cumsum())
            kept = np.flatnonzero(np.diff(found[rows.features.starts]) == 0)
            self.add(rows.take(kept), predictions[kept])
        self.seen = seen

    def state(self) -> State:
        """Return a copy of the newest examples."""
        batches, predictions = self.sample()
        if not batches:
            return {}
        later_clicks = column(batches, "labels")[::-1].cumsum()
        size = min(int(later_clicks.searchsorted(_STORED_CLICKS)) + 1, _MOST_STORED)
        newest = np.arange(len(later_clicks))[-size:]
        return {
            **features_at(batches, newest)._asdict(),
            **{name: column(batches, name)[newest] for name in _COLUMNS},
            "predictions": predictions[newest],
        }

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


def spread(rows: Ints, size: int) -> Ints:
    """Return `size` of the rows, evenly spaced, or all if they are fewer."""
    size = min(size, len(rows))
    return rows[np.arange(size) * len(rows) // max(size, 1)]
