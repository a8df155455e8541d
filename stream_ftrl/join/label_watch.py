"""Follows a feed's examples, and puts them before the rules of `trust` with the feed's evidence."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

import msgspec
import numpy as np

from stream_ftrl.batches import Blobs, LabelledRows
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import format_time
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.decoder import Decoder
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.join.audit import Evidence
from stream_ftrl.join.parts import SHOWN, PartFinder, printable
from stream_ftrl.join.trust import Case, Window, doubt, first_problem, suspicion
from stream_ftrl.join.watermarks import NEVER
from stream_ftrl.metrics.outcomes import Counts, LabelHistory, Problem
from stream_ftrl.metrics.recent import MOST_EXAMPLES, RecentExamples, column

_SHRINK = 4  # each window is the newest part of the one before
_LONGEST_ID = 60
_FIRST_LOOK = 8192  # examples of a pass


class LabelWatch:
    """Says whether the labels in a window can be trusted. One thread may add while another asks."""

    def __init__(
        self, settings: Settings, recent: RecentExamples, history: LabelHistory | None = None
    ) -> None:
        self.history = history or LabelHistory()
        self.doubt: str | None = None
        """What the last call of `problem` suspected, and had too few clicks to be sure of."""
        self.suspicion: Problem | None = None
        """What would explain a fall of the click rate, at that call."""
        self.has_stopped = False
        """Whether its problem is an earlier one, which good labels have not yet outweighed."""
        self._settings = settings
        self._recent = recent
        self._parts = PartFinder(FeatureSpec.of(settings))
        self._judged = recent.seen
        self._detail = "before this start, the labels could not be trusted"

    def keep(self, events: Blobs) -> None:
        """Keep a few records of the batch that the window has just got, for messages."""
        self._parts.keep(events, among=self._recent.held)

    @property
    def _since(self) -> int:
        return self.history.since or NEVER

    def problem(self, evidence: Evidence, is_vouched: bool = False) -> Problem | None:
        """Return the problem that the rules find, or an earlier one that the model still shows.

        `is_vouched` says that a version has passed on these topics, or an operator accepts them.
        """
        usual, spoilt, reason, since = self.history
        new = self._recent.seen - self._judged
        self._judged += new
        batches = self._recent.batches
        watermarks = column(batches, "watermarks")
        first = int(np.count_nonzero(watermarks < self._since))
        size = len(watermarks) - first
        weights = column(batches, "weights")
        labels = column(batches, "labels")

        def counts(rows: slice) -> Counts:
            """Count some of the examples, and the unmatched clicks of the same time."""
            times = watermarks[rows]
            return Counts(
                impressions=float(weights[rows].sum(dtype=np.float64)),
                clicks=int(labels[rows].sum()),
                unmatched=evidence.unmatched_between(int(times[0]), int(times[-1])),
            )

        windows = [
            Window(counts(slice(-each, None)), partial(self._parts.find, batches, each))
            for each in _shrinking(size)
        ]
        older = counts(slice(first, first + size // 2 + 1)) if size else None
        usual = usual or older
        case = self._case(evidence, windows, usual, is_vouched)
        problem = first_problem(case)
        self.has_stopped = not problem
        if problem:
            self._detail = problem.detail
            spoilt = max(spoilt, min(spoilt + new, self._recent.held))
            self.history = LabelHistory(usual, spoilt, problem.reason, since)
            return problem

        self.doubt = doubt(case)
        self.suspicion = suspicion(case)
        # A loss that began in the older half would have been found by now, if there are enough.
        if usual and older and (self._recent.is_full or older.clicks > usual.clicks):
            usual = older
        self.history = LabelHistory(usual, max(spoilt - new, 0), reason, since)
        return Problem(reason, self._detail) if spoilt > new else None

    def _case(
        self, evidence: Evidence, windows: list[Window], usual: Counts | None, is_vouched: bool
    ) -> Case:
        periods = [period for period in evidence.periods if period.time >= self._since]
        reads = np.array([(period.readable, period.unreadable) for period in periods])
        return Case(
            settings=self._settings,
            evidence=evidence,
            fates=list(evidence.fates(self._settings, self._since)),
            reads=[tuple(reads[-each:].sum(axis=0)) for each in _shrinking(len(periods))],
            windows=windows,
            usual=usual,
            is_vouched=is_vouched,
            unmatched_ids=partial(self._unmatched_ids, evidence),
        )

    def _unmatched_ids(self, evidence: Evidence) -> str:
        """Return a sentence with the commonest ids of clicks that found no impression."""
        decoder = Decoder(self._settings.clicks)
        texts = Counter[str]()
        for period in reversed(evidence.periods):
            records = period.records.take(np.isin(period.ids, evidence.clicks["key"]))
            ids = decoder.ids(records.keys, records.values)
            texts.update(msgspec.json.encode(each).decode()[:_LONGEST_ID] for each in ids)
        shown = [printable(text) for text, _ in texts.most_common(SHOWN)]
        return f". Unmatched clicks have ids such as {', '.join(shown)}" if shown else ""


class PassWatch:
    """Fails a pass over a log if its last labels cannot be trusted, or too many before them."""

    def __init__(
        self, settings: Settings, recent: RecentExamples, evidence: Callable[[], Evidence]
    ) -> None:
        self._watch = LabelWatch(settings, recent)
        self._most_lost = settings.join.max_lost_clicks
        self._evidence = evidence
        self._seen = 0
        self._judged = 0
        self._spoilt = 0
        self._problem: str | None = None
        """The first that was found, and when."""

    @property
    def until_next_look(self) -> int:
        """How many more examples it takes. A batch must have no more than that."""
        gap = min(max(self._judged // 2, _FIRST_LOOK), MOST_EXAMPLES)
        return self._judged + gap - self._seen

    def parts(self, size: int) -> Iterator[slice]:
        """Cut a batch where the looks fall. Each part must be added before the next is taken."""
        start = 0
        while start < size:
            stop = min(start + self.until_next_look, size)
            yield slice(start, stop)
            start = stop

    def add(self, events: Blobs, rows: LabelledRows) -> None:
        """Take the window's newest batch, and from time to time judge those since the last look."""
        self._watch.keep(events)
        self._seen += rows.size
        if self.until_next_look <= 0:
            if problem := self._watch.problem(self._evidence()):
                time = format_time(int(rows.watermarks[-1]))
                self._problem = self._problem or f"as of {time}, {problem.detail}"
                self._spoilt += self._seen - self._judged
            self._judged = self._seen

    def finish(self) -> None:
        """Raise if the model must not be used."""
        problem = self._watch.problem(self._evidence())
        if problem and not self._watch.has_stopped:
            raise StreamFtrlError(f"{problem.detail}.")
        if self._problem and (problem or self._spoilt > self._most_lost * self._seen):
            raise StreamFtrlError(f"{self._problem}. Or leave that time out with --skip.")


def _shrinking(size: int) -> Iterator[int]:
    """Yield a size, and then ever smaller parts of it."""
    while size:
        yield size
        size //= _SHRINK
