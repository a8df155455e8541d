"""The window: the latest examples that were learnt, which every guard of the labels looks at."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import NO_ROWS, Features, Floats, Hashes, Ints, LabelledRows, State
from stream_ftrl.events.history import without_history

# Enough are held for this many clicks, up to a limit of examples and one of entries.
_CLICKS = 2000
MOST_EXAMPLES = 250_000
_MOST_ENTRIES = 2**23  # of 17 bytes each
# Batches that are smaller in both are joined, so that a trickle does not leave a long list.
_SMALL_BATCH = 512
_SMALL_BATCH_ENTRIES = 2**16
_SAMPLED_ENTRIES = 1_000_000  # in the rows that are copied out of the window
# A checkpoint has only the newest. Heavy traffic soon fills the window again.
_STORED_CLICKS = 500
_MOST_STORED = 10_000
_COLUMNS = LabelledRows._fields[1:]


class _Size(NamedTuple):
    examples: int = 0
    entries: int = 0
    clicks: int = 0

    @classmethod
    def of(cls, rows: LabelledRows) -> Self:
        return cls(rows.size, _entries_in(rows), int(np.count_nonzero(rows.labels)))

    def plus(self, other: "_Size") -> "_Size":
        return _Size._make(map(operator.add, self, other))

    def minus(self, other: "_Size") -> "_Size":
        return _Size._make(map(operator.sub, self, other))


class _Batch(NamedTuple):
    rows: LabelledRows
    predictions: Floats
    size: _Size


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
        self._batches: tuple[_Batch, ...] = ()
        self._size = _Size()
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
    def held(self) -> int:
        """How many examples it holds."""
        return self._size.examples

    @property
    def is_full(self) -> bool:
        return self._is_enough(self._size)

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
        new = _Batch(rows, predictions, _Size.of(rows))
        self._size = self._size.plus(new.size)
        self.seen += rows.size
        # The fewer negatives are kept, the more clicks it takes to miss them.
        self._wanted_clicks = max(self._wanted_clicks, _CLICKS * float(rows.weights.max()))
        batches = list(self._batches)
        if batches and _is_small(batches[-1].size.plus(new.size)):
            last = batches.pop()
            new = _Batch(
                rows=LabelledRows.joined([last.rows, rows]),
                predictions=np.concatenate([last.predictions, predictions]),
                size=last.size.plus(new.size),
            )
        batches.append(new)
        while self._is_enough(rest := self._size.minus(batches[0].size)):
            batches.pop(0)
            self._size = rest
        self._batches = tuple(batches)

    def forget(self, traces: Callable[[Hashes], Hashes]) -> None:
        """Let go of the examples with any of the keys that `traces` picks from those held."""
        batches = self._batches
        keys = traces(np.concatenate([each.features.keys for each in (NO_ROWS, *self.batches)]))
        seen = self.seen
        self._batches = ()
        self._size = _Size()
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
        size = min(
            int(later_clicks.searchsorted(_STORED_CLICKS)) + 1, _MOST_STORED, most_sampled(batches)
        )
        newest = np.arange(len(later_clicks))[-size:]
        return {
            **_whole_rows(batches, newest)._asdict(),
            **{name: column(batches, name)[newest] for name in _COLUMNS},
            "predictions": predictions[newest],
        }

    def _is_enough(self, size: _Size) -> bool:
        is_at_limit = size.examples >= MOST_EXAMPLES or size.entries >= _MOST_ENTRIES
        return is_at_limit or size.clicks >= self._wanted_clicks


def _is_small(size: _Size) -> bool:
    return size.examples <= _SMALL_BATCH and size.entries <= _SMALL_BATCH_ENTRIES


def _entries_in(rows: LabelledRows) -> int:
    return int(rows.features.starts[-1] - rows.features.starts[0])


def most_sampled(batches: Sequence[LabelledRows]) -> int:
    """Return how many rows of these batches may be copied, by how wide they are on average."""
    examples = sum(rows.size for rows in batches)
    entries = sum(map(_entries_in, batches))
    return _SAMPLED_ENTRIES * max(examples, 1) // max(entries, 1)


def column(batches: Sequence[LabelledRows], name: str) -> Any:
    """Return one column of all the batches."""
    return np.concatenate([getattr(rows, name) for rows in (NO_ROWS, *batches)])


def features_at(batches: Sequence[LabelledRows], picked: Ints) -> Features:
    """Return what the events of some rows had. Their history is no part of the traffic."""
    return without_history(_whole_rows(batches, picked))


def _whole_rows(batches: Sequence[LabelledRows], picked: Ints) -> Features:
    """Return the features of some rows. Their numbers ascend, and run on through the batches."""
    firsts = np.cumsum([0, *(rows.size for rows in batches)])
    parts = zip(batches, np.split(picked, picked.searchsorted(firsts[1:-1])), firsts, strict=False)
    return Features.joined([rows.features.take(at - first) for rows, at, first in parts])


def spread(rows: Ints, size: int) -> Ints:
    """Return `size` of the rows, evenly spaced, or all if they are fewer."""
    size = min(size, len(rows))
    return rows[np.arange(size) * len(rows) // max(size, 1)]
