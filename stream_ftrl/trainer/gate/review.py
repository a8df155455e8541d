"""One review of a version: look for jumps in the labels, hold slices, and judge what is left."""

from typing import NamedTuple

import numpy as np
from msgspec import structs

from stream_ftrl.batches import Correction
from stream_ftrl.config.settings import GateSettings
from stream_ftrl.metrics.chance import log_odds
from stream_ftrl.metrics.recent import Sample
from stream_ftrl.metrics.values import ALL
from stream_ftrl.snapshots.weights.log import Jump, SliceHistory, TrafficProfile
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from stream_ftrl.trainer.gate.checks import Rival, judge
from stream_ftrl.trainer.gate.holds import (
    HoldClock,
    hold,
    restrained,
    undisturbed,
    with_changes,
)
from stream_ftrl.trainer.gate.jumps import Change, SliceCounts
from stream_ftrl.trainer.gate.labels import Labels, logit, logits_of, sigmoid
from stream_ftrl.trainer.gating import Clearance, Refusal

PROGRESSIVE, AS_SERVED = range(2)
"""The window's predictions. The second is NaN unless the served version has other features."""
_FRESH_SHARES = 1.0, 0.5, 0.0  # of the fresh layer's corrections, tried in this order


class ServedVersion(NamedTuple):
    """The version to judge against. It lacks the fresh layer, which may have met a flood."""

    weights: SortedWeights
    traffic: TrafficProfile
    watermark: int
    same_features: bool
    is_related: bool
    """Whether the candidate is this model after more learning, and not a new one."""


class Review:
    """Judges one version on a window that is not empty, by the examples from `since` on."""

    def __init__(
        self,
        settings: GateSettings,
        sample: Sample,
        served: ServedVersion | None,
        since: int,
        watermark: int,
    ) -> None:
        self._settings = settings
        self._clock = HoldClock(watermark, settings.max_hold)
        self._features = [rows.features for rows in sample.batches]
        self._progressive = logit(sample.predictions[:, PROGRESSIVE])
        self._traffic = served.traffic if served else TrafficProfile()
        if served and served.watermark < since:
            self._traffic = structs.replace(self._traffic, past={})
        self._counts = SliceCounts(sample.batches, [*self._traffic.past, *self._slices_held])
        labels = Labels.of(sample.batches)
        self._labels = labels.only((since <= labels.watermarks) & (labels.watermarks <= watermark))
        self._rival = self._served(served, sample) if served else self._constant()
        self._traffic = structs.replace(self._traffic, jumps=self._remembered_jumps())
        self._watched = undisturbed(self._labels, self._counts, self._traffic, self._clock)
        self._older = self._counts.before_the_window(
            self._traffic.past, self._watched, self._rival.has_learnt
        )
        self.changes: dict[int, Change] = {}
        """The slices that have jumped since the served version."""
        if served:
            self.changes = self._counts.jumps(
                self._older, self._watched, self._rival.logits, self._traffic.jumps
            )
        self.shifted: tuple[int, ...] = tuple(self.changes.keys() - {ALL})
        """The slices to warn of."""

    @property
    def _slices_held(self) -> set[int]:
        return {*self._traffic.jumps, *self._traffic.held}

    def _served(self, served: ServedVersion, sample: Sample) -> Rival:
        if served.same_features:
            logits = logits_of(served.weights, self._features)
        else:
            logits = logit(sample.predictions[:, AS_SERVED])
            self._labels = self._labels.only(~np.isnan(logits))
            logits = np.nan_to_num(logits)
        has_learnt = self._labels.watermarks <= served.watermark
        return Rival("the served version", logits, has_learnt, not served.is_related)

    def _constant(self) -> Rival:
        labels = self._labels
        logits = np.full(len(labels.clicked), log_odds(labels.counts.sum(axis=1)))
        first_steps = np.arange(len(logits)) < len(logits) // 2  # are no fair test of a model
        return Rival("a constant click rate", logits, first_steps)

    def _remembered_jumps(self) -> dict[int, Jump]:
        """Return the served version's jumps. The first release stored only their corrections."""
        jumps = dict(self._traffic.jumps)
        for key in self._traffic.held.keys() - jumps.keys():
            own = self._labels.only(self._counts.values(key) > 0)
            if own.weights.any():
                odds = log_odds(own.expected(self._rival.logits).sum(axis=1))
                jumps[key] = Jump(self._clock.watermark, float(sigmoid(odds)))
        return jumps

    def let_through(self, since: int) -> None:
        """Take the traffic from this watermark on for the usual one."""
        self._labels = self._labels.only(self._labels.watermarks >= since)
        self._older = np.zeros_like(self._older)
        jumps = with_changes(self._traffic.jumps, self.changes, since)
        self._traffic = structs.replace(self._traffic, jumps=jumps)
        self.changes = {}

    def verdict(self, plain: SortedWeights, fresh: Correction | None) -> Refusal | Clearance:
        """Add the holds to a version, and as much of the fresh layer as the labels bear out."""
        jumps = with_changes(self._traffic.jumps, self.changes, self._clock.watermark)
        traffic = structs.replace(self._traffic, jumps=jumps)
        model = logits_of(plain, self._features)
        holds = hold(traffic, self._labels, self._counts, model, self._clock)
        self.shifted = tuple(holds.corrections)
        is_holding = self._settings.slices == "hold"
        traffic = TrafficProfile({}, holds.jumps, holds.corrections if is_holding else {})
        traffic = structs.replace(traffic, past=self._past(traffic))
        if is_holding:
            plain = plain._replace(bias=float(np.float32(plain.bias + holds.bias)))
        held = Correction.of(traffic.held)
        allowed = restrained(fresh or Correction.of({}), traffic)

        units = self._counts.units(ALL)
        rival = self._rival
        for share in _FRESH_SHARES if len(allowed.keys) else [0.0]:
            corrections = held
            if share:
                corrections = held.beside(allowed._replace(values=allowed.values * share))
            candidate = model
            if len(corrections.keys):
                candidate = logits_of(plain.with_corrections(*corrections), self._features)
            progressive = self._progressive + candidate - model
            refusal = judge(self._settings, holds.others, units, candidate, progressive, rival)
            if not refusal:
                return Clearance(plain, corrections, traffic)
        assert refusal
        return refusal

    def _past(self, traffic: TrafficProfile) -> SliceHistory:
        """Return the slices' counts. That of a slice which has jumped begins anew."""
        labels = undisturbed(self._labels, self._counts, traffic, self._clock)
        new_clicks = labels.only(~self._rival.has_learnt).counts[0].sum()
        has_jumped = np.isin(self._counts.keys, np.fromiter(self.changes, np.uint64))
        return self._counts.history(self._older * ~has_jumped, labels, new_clicks)
