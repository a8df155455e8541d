"""The recent examples and click counts that the gate judges by.

One thread adds while another reads. There is no lock: what is shared is a tuple that is replaced
and never changed, and each attribute has one thread that writes it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Bools, Features, Floats, LabelledRows

_CLICKS = 1000  # enough to compare two losses to about a percent
_MOST_EXAMPLES = 250_000
_EXAMPLES_A_CLICK = _MOST_EXAMPLES // _CLICKS
_SMALL_BATCH = 512  # smaller ones are joined, so that a trickle does not leave a long list
_COVERAGE_CLICKS = 200
_FEWEST_COVERAGE_CLICKS = 50


class EvidenceBatch(NamedTuple):
    first: int
    """How many examples had been added before this batch."""
    clicks: int
    rows: LabelledRows
    as_served: Features
    """The same examples, hashed as the served version hashes them."""
    predictions: Floats
    """Progressive: each was made before its example was learnt."""

    @property
    def stop(self) -> int:
        return self.first + self.rows.size

    def only(self, kept: Bools) -> "EvidenceBatch":
        if kept.all():
            return self
        rows = self.rows.take(places := np.flatnonzero(kept))
        columns = rows, self.as_served.take(places), self.predictions[kept]
        return EvidenceBatch(self.stop - rows.size, int(rows.labels.sum()), *columns)


class _Counts(NamedTuple):
    due: int
    covered: int


class Evidence:
    def __init__(self, min_clicks: int) -> None:
        self._wanted_clicks = max(_CLICKS, min_clicks)
        self._batches: tuple[EvidenceBatch, ...] = ()
        self._counts: tuple[_Counts, ...] = ()
        self._totals, self._random = np.zeros(2), np.random.default_rng(0)
        """Recent clicks and examples."""
        self._forgotten = 0
        self._forgotten_counts: tuple[_Counts, ...] = ()

    @property
    def seen(self) -> int:
        batches = self._batches
        return batches[-1].stop if batches else 0

    def add(self, rows: LabelledRows, as_served: Features, predictions: Floats) -> None:
        clicks = int(rows.labels.sum())
        new = EvidenceBatch(self.seen, clicks, rows, as_served, predictions)
        self._totals = self._totals * math.exp(-clicks / _CLICKS) + (clicks, rows.size)
        if (thinning := int(self._totals[1] / (self._totals[0] + 1) / _EXAMPLES_A_CLICK)) > 1:
            # Where clicks are this rare, a sample of the others lets enough of them fit.
            weights = (np.where(rows.labels, 1, thinning) * rows.weights).astype(np.float32)
            drawn = rows.labels | (self._random.random(rows.size) * thinning < 1)
            new = (
                new._replace(rows=rows._replace(weights=weights))
                .only(drawn)
                ._replace(first=new.first)
            )
        if not new.rows.size:
            return
        batches = list(self._batches)
        last = batches[-1] if batches else None
        if last and last.first >= self._forgotten and new.stop - last.first <= _SMALL_BATCH:
            new = _joined([batches.pop(), new])
        kept, clicks = [new], new.clicks
        while batches and self._wants_more(clicks, new.stop - kept[-1].first):
            kept.append(batches.pop())
            clicks += kept[-1].clicks
        self._batches = tuple(reversed(kept))

    def _wants_more(self, clicks: int, examples: int) -> bool:
        return clicks < self._wanted_clicks and examples < _MOST_EXAMPLES

    def add_clicks(self, due: int, covered: int) -> None:
        """Take the join's cumulative counts. They fall only when a rollback replaces the join."""
        counts = self._counts
        if counts and due == counts[-1].due:
            return
        if counts and due < counts[-1].due:
            counts = ()
        while len(counts) > 1 and due - counts[1].due >= _COVERAGE_CLICKS:
            counts = counts[1:]
        self._counts = (*counts, _Counts(due, covered))

    def forget(self) -> None:
        """Judge only by what is added from now on."""
        self._forgotten, self._forgotten_counts = self.seen, self._counts[:-1]

    def batches(self) -> list[EvidenceBatch]:
        return [batch for batch in self._batches if batch.first >= self._forgotten]

    def coverage(self) -> float | None:
        """The share of the latest clicks that found their impression, if there are enough."""
        forgotten = set(map(id, self._forgotten_counts))
        counts = [count for count in self._counts if id(count) not in forgotten]
        if not counts or counts[-1].due - counts[0].due < _FEWEST_COVERAGE_CLICKS:
            return None
        return (counts[-1].covered - counts[0].covered) / (counts[-1].due - counts[0].due)


def _joined(batches: Sequence[EvidenceBatch]) -> EvidenceBatch:
    return EvidenceBatch(
        batches[0].first,
        sum(batch.clicks for batch in batches),
        LabelledRows.joined([batch.rows for batch in batches]),
        Features.joined([batch.as_served for batch in batches]),
        np.concatenate([batch.predictions for batch in batches]),
    )
