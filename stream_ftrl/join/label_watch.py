"""Follows a feed's examples, and puts them before the rules of `trust` with the feed's evidence."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import msgspec
import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bools, Features, Hashes, LabelledRows
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.features import GROUPING, FeatureSpec, at_resolution
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.names import Names
from stream_ftrl.join.audit import Evidence
from stream_ftrl.join.trust import Case, Counts, Part, Window, first_problem
from stream_ftrl.join.watermarks import NEVER
from stream_ftrl.metrics.chance import BEYOND_CHANCE, falls_short, surprise
from stream_ftrl.metrics.outcomes import Problem
from stream_ftrl.metrics.recent import MOST_EXAMPLES, RecentRows, column, features_at

_SHRINK = 4  # each window is the newest part of the one before
_SMALLEST_WINDOW = 50
_SAMPLED_ROWS = 4000  # of each label, in the search for a part of the traffic
# Of the click rate of the rest. A part must have next to none, and clearly less than a dull ad.
_NEXT_TO_NONE = 0.05
_DULL = 0.2
_KEPT_EVENTS = 1024  # to find the names of values in
_EVENTS_A_BATCH = 256
_SHOWN = 3  # values or ids in a message
_LONGEST_ID = 60


class LabelWatch:
    """Says whether the latest labels can be trusted. One thread may add while another asks."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._recent = RecentRows()
        self._events: tuple[bytes, ...] = ()
        self._usual: Counts | None = None
        self._since = NEVER
        self.coverage: float | None = None
        """Of the latest clicks, as the last call of `problem` found it."""

    def add(self, events: Blobs, rows: LabelledRows) -> None:
        """Take a batch that was learnt, with its records."""
        self._recent.add(rows)
        # The rarer the value of a field, the less it matters, so a few records name nearly all.
        step = max(self._recent.held // _KEPT_EVENTS, rows.size // _EVENTS_A_BATCH, 1)
        first = (rows.size - self._recent.seen) % step
        few = map(events.item, range(first, rows.size, step))
        self._events = (*self._events, *few)[-_KEPT_EVENTS:]

    def forget(self) -> None:
        """Judge only by what comes from now on."""
        self._since = int(column(self._recent.batches, "watermarks").max(initial=self._since)) + 1
        self._usual = None

    def problem(
        self, evidence: Evidence, served: Counts | None = None, accepted: bool = False
    ) -> Problem | None:
        """Return the first problem that the rules find.

        `served` is the traffic of the version that is served, which outlasts a restart.
        `accepted` is an operator's word that the traffic is as it should be.
        """
        batches = self._recent.batches
        watermarks = column(batches, "watermarks")
        first = int(np.count_nonzero(watermarks < self._since))
        size = len(watermarks) - first
        counts = partial(_counts, batches, evidence)
        windows = [
            Window(counts(slice(-each, None)), partial(self._unclicked_parts, batches, each))
            for each in _shrinking(size, min(size, _SMALLEST_WINDOW))
        ]
        oldest = counts(slice(first, first + size // _SHRINK)) if size >= _SHRINK else None
        usual = self._usual or served or oldest
        periods = [period for period in evidence.periods if period.time >= self._since]
        reads = np.array([(period.readable, period.unreadable) for period in periods])
        case = Case(
            settings=self._settings,
            evidence=evidence,
            fates=list(evidence.fates(self._settings, self._since)),
            reads=[tuple(reads[-each:].sum(axis=0)) for each in _shrinking(len(periods), 1)],
            windows=windows,
            usual=usual,
            is_vouched=accepted or served is not None,
            unmatched_ids=partial(self._unmatched_ids, evidence),
        )
        problem = first_problem(case)
        if windows:
            self.coverage = windows[0].counts.coverage
        if problem:  # or the broken traffic would become the usual one
            self._usual = usual
        elif size == len(watermarks) and self._recent.is_full:
            self._usual = counts(slice(size // 2))
        return problem

    def _unclicked_parts(self, batches: list[LabelledRows], newest: int) -> list[Part]:
        """Return each field's values that have next to no clicks among the newest examples."""
        labels = column(batches, "labels")
        weights = column(batches, "weights").astype(np.float64)
        picked = []
        for label in (False, True):
            rows = np.flatnonzero(labels[-newest:] == label) + len(labels) - newest
            step = len(rows) // _SAMPLED_ROWS + 1
            weights[rows] *= step
            picked.append(rows[::step])
        rows = np.sort(np.concatenate(picked))
        features = features_at(batches, rows)
        return [
            Part(partial(self._name, keys[:_SHOWN]), lacking)
            for keys, lacking in _unclicked_values(features, labels[rows], weights[rows])
        ]

    def _name(self, keys: Hashes) -> str:
        """Return the field and the values of these keys, as far as the kept records show them."""
        spec = FeatureSpec.of(self._settings)
        events = Blobs.of(self._events)
        features, parse_errors = Hasher(spec).hash(events)
        names = Names(spec)
        names.learn_values(keys.tolist(), events, features.with_blanks(parse_errors))
        labels = list(map(names.label, keys.tolist()))
        field = max(label.field for label in labels) or "a feature"
        return f"{field} = {' or '.join(repr(label.value) for label in labels)}"

    def _unmatched_ids(self, evidence: Evidence) -> str:
        """Return a sentence with the commonest ids of clicks that found no impression."""
        decoder = Decoder(self._settings.clicks)
        texts = Counter[str]()
        for period in reversed(evidence.periods):
            records = period.records.take(np.isin(period.ids, evidence.clicks["key"]))
            ids = decoder.ids(records.keys, records.values)
            texts.update(msgspec.json.encode(each).decode()[:_LONGEST_ID] for each in ids)
        shown = [
            text if text.isprintable() else ascii(text) for text, _ in texts.most_common(_SHOWN)
        ]
        return f". Unmatched clicks have ids such as {', '.join(shown)}" if shown else ""


class PassWatch:
    """Fails a pass over a log if its last labels cannot be trusted, or too many before them."""

    def __init__(self, settings: Settings, evidence: Callable[[], Evidence]) -> None:
        self._watch = LabelWatch(settings)
        self._most_lost = settings.join.max_lost_clicks
        self._evidence = evidence
        self._seen = 0
        self._judged = 0
        self._spoilt = 0
        self._problem: Problem | None = None

    def add(self, events: Blobs, rows: LabelledRows) -> None:
        """Take a batch that was learnt, and from time to time judge those since the last look."""
        self._watch.add(events, rows)
        self._seen += rows.size
        if self._seen - self._judged >= min(self._judged // 2, MOST_EXAMPLES):
            if problem := self._watch.problem(self._evidence()):
                self._problem = self._problem or problem
                self._spoilt += self._seen - self._judged
            self._judged = self._seen

    def finish(self) -> None:
        """Raise if the model must not be used."""
        earlier = self._problem if self._spoilt > self._most_lost * self._seen else None
        if problem := self._watch.problem(self._evidence()) or earlier:
            raise StreamFtrlError(f"{problem.detail}.")


def _shrinking(size: int, smallest: int) -> Iterator[int]:
    while size >= max(smallest, 1):
        yield size
        size //= _SHRINK


def _counts(batches: list[LabelledRows], evidence: Evidence, rows: slice) -> Counts:
    """Count some of the batches' examples, and the unmatched clicks of the same time."""
    watermarks = column(batches, "watermarks")[rows]
    return Counts(
        impressions=float(column(batches, "weights")[rows].sum(dtype=np.float64)),
        clicks=int(column(batches, "labels")[rows].sum()),
        unmatched=evidence.unmatched_between(watermarks[0], watermarks[-1]),
    )


def _unclicked_values(
    features: Features, labels: Bools, weights: NDArray[np.float64]
) -> list[tuple[Hashes, float]]:
    """Return each field's keys that have next to no clicks, and how many clicks they lack."""
    entries = np.flatnonzero(at_resolution(features, GROUPING))
    rows = features.starts.searchsorted(entries, "right") - 1
    keys, firsts, values = np.unique(features.keys[entries], return_index=True, return_inverse=True)
    fields = features.fields[entries[firsts]]
    shown = np.bincount(values, weights[rows])
    clicks = np.bincount(values, (weights * labels)[rows])
    other_clicks = (weights * labels).sum() - clicks
    expected = shown * other_clicks / np.maximum(weights.sum() - shown, 1)
    # Where each example stands for many impressions, a value with few has only a rough weight.
    basis = np.minimum(other_clicks, np.bincount(values))
    unclicked = surprise(clicks, expected, basis) >= BEYOND_CHANCE
    unclicked &= clicks <= _NEXT_TO_NONE * expected

    found = []
    for field in np.unique(fields[unclicked]):
        own = np.flatnonzero(unclicked & (fields == field))
        own = own[np.argsort(-expected[own])]
        if falls_short(clicks[own].sum(), _DULL * expected[own].sum(), basis[own].sum()):
            found.append((keys[own], float((expected - clicks)[own].sum())))
    return sorted(found, key=lambda part: -part[1])
