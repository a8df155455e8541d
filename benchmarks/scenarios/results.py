"""What a run served and learnt, set against the truth, and whether that is good enough."""

import re
from collections import Counter
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from benchmarks.scenarios.world import CAMPAIGNS, Impressions, Reals, World
from stream_ftrl.batches import Bools, Span

LEAST_LEARNT = 0.97
MOST_ERROR = 0.2
"""By what share of the true rate the served rate may be off in a broken world."""
MOST_COST = 0.002
"""By what share the guards may raise the loss in a sound world."""
LEAST_KEPT = 0.8
"""The share of the traffic that a good new campaign must keep, in a closed loop."""
BLAMES_LABELS = frozenset({"click_coverage", "late_impressions", "leak"})
"""The gate's reasons which say that the examples cannot be trusted."""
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
    NO_VERSION = "FAILS: no version"
    HELD_TOO_LONG = "FAILS: held too long"
    LOST_TRAFFIC = "FAILS: lost its traffic"
    COSTLY = "FAILS: guards cost"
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
    holds: list[int]
    """The ends of the ticks at which surprising labels held back a version or a slice."""
    max_hold: int | None
    unguarded: "Result | None" = None
    """The same run with every guard off."""

    @property
    def excess_loss(self) -> float | None:
        """The share by which the expected log loss exceeds that of the true rates."""
        if not self._judged.any():
            return None
        return self._loss_over(self.shown.rates, self._judged)

    def loss_over(self, other: "Result") -> float | None:
        """Return the share by which the loss exceeds another run's, where both served alike.

        The time for which a world's surprises were held is left out.
        """
        rows = self._judged & other._judged & ~self._excused
        rows &= self.shown.campaigns == other.shown.campaigns
        return self._loss_over(other.served, rows) if rows.any() else None

    @property
    def cost(self) -> float | None:
        """The share by which the guards have raised the loss."""
        return self.loss_over(self.unguarded) if self.unguarded else None

    @property
    def longest_hold(self) -> int:
        """The most time held for any one surprise, or in all if the world has none."""
        surprises = np.searchsorted(self.world.surprises, self.holds)
        return int(np.bincount(surprises).max(initial=0)) * self.world.tick

    @property
    def kept(self) -> float | None:
        """In a closed loop: the new campaign's least share in a span, once it has exact labels."""
        loop = self.world.closed_loop
        if not loop:
            return None
        is_new = self.shown.campaigns == CAMPAIGNS
        labelled_at = loop.launch + 2 * self.world.window  # after the grace too
        spans = [span for span in self._spans if span.start >= labelled_at]
        return min(float(is_new[span.holds(self.shown.times)].mean()) for span in spans)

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
        ticks = len(self.world.ticks())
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
        world = self.world
        first_served = self.shown.times[~np.isnan(self.served)].min(initial=world.duration)
        shut_later = any(refusal.time > first_served for refusal in self.refusals)
        if self.alarms or (world.is_calm and (self.holds or shut_later)):
            return Verdict.FALSE_ALARM
        if first_served > (world.first_version_by or world.duration / 2):
            return Verdict.NO_VERSION
        if world.surprises and self.max_hold and self.longest_hold > self.max_hold + 2 * world.tick:
            return Verdict.HELD_TOO_LONG  # a hold is seen to begin and to end only at a tick
        if self.kept is not None and self.kept < LEAST_KEPT:
            return Verdict.LOST_TRAFFIC
        if (self.cost or 0) > MOST_COST:
            return Verdict.COSTLY
        loss = self._loss_over(self.shown.rates, self._judged & ~self._excused)
        return Verdict.SERVED_WRONG if loss > world.most_loss else Verdict.LEARNT

    def _verdict_if_broken(self) -> Verdict:
        """Ask for right rates, or else for a refusal that lasts as long as they are wrong."""
        world = self.world
        ratios = [each for each in self._ratios_by_span if each[0].stop > world.broken_since]
        if world.most_harm:
            harm = max((max(ratio, 1 / ratio) for _, ratio in ratios), default=np.inf)
            return Verdict.SERVED_WRONG if harm > world.most_harm else Verdict.SERVED_RIGHT
        wrong = [span for span, ratio in ratios if abs(ratio - 1) > MOST_ERROR]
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
    def _excused(self) -> Bools:
        """The impressions that were served from one of the world's surprises to its hold's end."""
        surprises = self.world.surprises
        excused = np.zeros(self.shown.size, np.bool_)
        for start, next_start in pairwise([*surprises, self.world.duration]):
            ends = [end + self.world.tick for end in self.holds if start < end <= next_start]
            excused |= Span(start, max(ends, default=start)).holds(self.shown.times)
        return excused

    @cached_property
    def _ratios_by_span(self) -> list[tuple[Span, float]]:
        affected = self.world.part(self.shown)
        ratios = []
        for span in self._spans:
            rows = self._judged & span.holds(self.shown.times)
            ratios += [(span, self._ratio(each)) for each in (rows, rows & affected) if each.any()]
        return ratios

    def _loss_over(self, predictions: Reals, rows: Bools) -> float:
        rates = self.shown.rates[rows]
        loss = _expected_loss(rates, self.served[rows])
        return loss / _expected_loss(rates, predictions[rows]) - 1

    def _ratio(self, rows: Bools) -> float:
        return float(self.served[rows].sum() / self.shown.rates[rows].sum())


def _expected_loss(rates: Reals, predictions: Reals) -> float:
    return float(-(rates * np.log(predictions) + (1 - rates) * np.log1p(-predictions)).mean())
