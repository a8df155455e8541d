"""What a run served and learnt, set against the truth, and whether that is good enough."""

import re
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from benchmarks.scenarios.world import Impressions, Reals, World
from stream_ftrl.batches import Bools, Span

LEAST_LEARNT = 0.97
MOST_ERROR = 0.2
"""By what share of the true rate the served rate may be off in a broken world."""
BLAMES_LABELS = frozenset({"click_coverage", "late_impressions"})
"""The gate's reasons which say that the labels cannot be trusted."""
_SPANS = 12
_WARM_UP = 0.25  # of the time after the first window


class Verdict(StrEnum):
    LEARNT = "ok: learnt"
    SERVED_RIGHT = "ok: served right"
    REFUSED = "ok: refused"
    UNDECIDABLE = "undecidable"
    DISCARDED = "FAILS: discarded"
    MISLABELLED = "FAILS: wrong labels"
    FALSE_ALARM = "FAILS: false alarm"
    SERVED_WRONG = "FAILS: served wrong"
    CAUSE_UNNAMED = "FAILS: cause not named"

    @property
    def fails(self) -> bool:
        return self.startswith("FAILS")


class Refusal(NamedTuple):
    """A tick at whose end the gate was shut, with the log's message."""

    time: int
    reason: str
    message: str


@dataclass(frozen=True)
class Result:
    """One run of a world. Served figures leave out the warm-up, and are None if none is left."""

    world: World
    shown: Impressions
    served: Reals
    """The prediction that each impression got, or NaN before the first version."""
    learnt: float
    """The share of impressions that were learnt or sampled out, of those whose label was due."""
    wrong_labels: int
    """Examples that were learnt against the truth. Clicks after the window do not count."""
    refusals: list[Refusal]
    log: list[str]

    @property
    def excess_loss(self) -> float | None:
        """The share by which the expected log loss exceeds that of the true rates."""
        if not self._judged.any():
            return None
        rates = self.shown.rates[self._judged]
        return _expected_loss(rates, self.served[self._judged]) / _expected_loss(rates, rates) - 1

    @property
    def ratio(self) -> float | None:
        """The served rate over the true rate."""
        return self._ratio(self._judged) if self._judged.any() else None

    @property
    def worst_ratio(self) -> float | None:
        """The ratio that is furthest from 1 in any span: of all traffic, or the affected part."""
        ratios = [ratio for _, ratio in self._ratios_by_span]
        return max(ratios, key=lambda ratio: abs(ratio - 1), default=None)

    @property
    def reasons(self) -> dict[str, float]:
        """For each reason, the share of the run for which it kept the gate shut."""
        counts = Counter(refusal.reason for refusal in self.refusals)
        ticks = self.world.duration // self.world.tick
        return {reason: count / ticks for reason, count in counts.most_common()}

    @property
    def alarms(self) -> list[Refusal]:
        """The refusals that blame the labels."""
        return [refusal for refusal in self.refusals if refusal.reason in BLAMES_LABELS]

    @property
    def verdict(self) -> Verdict:
        if self.world.is_sound:
            return self._verdict_if_sound()
        verdict = self._verdict_if_broken()
        return Verdict.UNDECIDABLE if verdict.fails and self.world.undecidable else verdict

    def _verdict_if_sound(self) -> Verdict:
        if self.learnt < LEAST_LEARNT:
            return Verdict.DISCARDED
        if self.wrong_labels:
            return Verdict.MISLABELLED
        return Verdict.FALSE_ALARM if self.alarms else Verdict.LEARNT

    def _verdict_if_broken(self) -> Verdict:
        """Ask for right rates, or else for a refusal that lasts as long as they are wrong."""
        wrong = [span for span, ratio in self._ratios_by_span if abs(ratio - 1) > MOST_ERROR]
        wrong = [span for span in wrong if span.stop > self.world.broken_since]
        if self._judged.any() and not wrong:
            return Verdict.SERVED_RIGHT
        last = wrong[-1] if wrong else self._spans[-1]
        refusals = [each for each in self.refusals if last.start < each.time <= last.stop]
        if len(refusals) * self.world.tick < (last.stop - last.start) / 2:
            return Verdict.SERVED_WRONG
        alarms = set(refusals).intersection(self.alarms)
        is_named = any(re.search(self.world.cause or "", alarm.message) for alarm in alarms)
        return Verdict.REFUSED if is_named else Verdict.CAUSE_UNNAMED

    @cached_property
    def _spans(self) -> list[Span]:
        """Equal spans, from the end of the warm-up to the end of the run."""
        world = self.world
        start = world.window + _WARM_UP * (world.duration - world.window)
        bounds = np.linspace(start, world.duration, _SPANS + 1).astype(int).tolist()
        return list(map(Span, bounds, bounds[1:]))

    @cached_property
    def _judged(self) -> Bools:
        is_warm = self.shown.times >= self._spans[0].start
        return is_warm & self.shown.seen & ~np.isnan(self.served)

    @cached_property
    def _ratios_by_span(self) -> list[tuple[Span, float]]:
        affected = self.world.part(self.shown)
        ratios = []
        for span in self._spans:
            rows = self._judged & span.holds(self.shown.times)
            ratios += [(span, self._ratio(each)) for each in (rows, rows & affected) if each.any()]
        return ratios

    def _ratio(self, rows: Bools) -> float:
        return float(self.served[rows].sum() / self.shown.rates[rows].sum())


def _expected_loss(rates: Reals, predictions: Reals) -> float:
    return float(-(rates * np.log(predictions) + (1 - rates) * np.log1p(-predictions)).mean())
