"""One review of a version: look for jumps in the labels, hold slices, and judge what is left."""

from typing import NamedTuple

import numpy as np
from msgspec import structs

from stream_ftrl.batches import Correction, Span
from stream_ftrl.config.settings import Settings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.history import without_history
from stream_ftrl.metrics.chance import log_odds
from stream_ftrl.metrics.recent import Sample
from stream_ftrl.metrics.values import ALL
from stream_ftrl.serving.history import PublishedHistory
from stream_ftrl.snapshots.weights.file import Version
from stream_ftrl.snapshots.weights.log import Jump, SliceHistory, TrafficProfile
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from stream_ftrl.trainer.gate.checks import Rival, clearly_worse, judge
from stream_ftrl.trainer.gate.holds import HoldClock, bounded, fresh_layer_waits, hold, undisturbed
from stream_ftrl.trainer.gate.jumps import Change, find_changes
from stream_ftrl.trainer.gate.labels import Column, Labels, logit, logits_of, sigmoid
from stream_ftrl.trainer.gate.slices import SliceCounts
from stream_ftrl.trainer.gating import Clearance, Refusal

PROGRESSIVE, AS_SERVED = range(2)
"""The window's predictions. The second is NaN unless the served version has other features."""
_FRESH_SHARES = 1.0, 0.5  # of the fresh layer's corrections, tried in this order


class ServedVersion(NamedTuple):
    """The version to judge against. It lacks the fresh layer, which may have met a flood."""

    weights: SortedWeights
    history: PublishedHistory
    watermark: int
    same_features: bool
    is_related: bool
    """Whether the candidate is this model after more learning, and not a new one."""


class Review:
    """Judges one version by the window's examples in a span, which ends with its watermark."""

    def __init__(
        self,
        settings: Settings,
        sample: Sample,
        served: ServedVersion | None,
        traffic: TrafficProfile,
        span: Span,
    ) -> None:
        """`traffic` is what the gate knew when the last version passed."""
        self._settings = settings.weights.gate
        self._lag = settings.lag
        self._checks_fresh_layer = fresh_layer_waits(settings)
        self._clock = HoldClock.of(settings, span.stop - 1)
        self._has_history = bool(FeatureSpec.of(settings).with_history)
        self._features = [rows.features for rows in sample.batches]
        self._progressive = logit(sample.predictions[:, PROGRESSIVE])
        labels = Labels.of(sample.batches)
        self._labels = labels.only(span.holds(labels.watermarks))
        self._rival = self._served(served, sample) if served else self._constant()
        self._counts = SliceCounts(sample.batches, [*traffic.past, *traffic.jumps, *traffic.held])
        self._traffic = structs.replace(traffic, jumps=self._jumps_of(traffic))
        self._watched = undisturbed(self._labels, self._counts, self._traffic, self._clock)
        has_learnt = self._rival.has_learnt
        self._older = self._counts.before_the_window(traffic.past, self._watched, has_learnt)

    def _served(self, served: ServedVersion, sample: Sample) -> Rival:
        """Return the served version as the rival, and leave out what it has not predicted."""
        if served.same_features:
            logits = logits_of(served.weights, self._features)
            is_beyond = self._labels.watermarks > served.watermark + self._lag
            if self._has_history and is_beyond.any():  # they have a newer history than it serves
                own = self._with_own_history(served.weights, served.history)
                logits = np.where(is_beyond, own, logits)
        else:
            logits = logit(sample.predictions[:, AS_SERVED])
            self._labels = self._labels.only(~np.isnan(logits))
            logits = np.nan_to_num(logits)
        has_learnt = self._labels.watermarks <= served.watermark
        return Rival("the served version", logits, has_learnt, not served.is_related)

    def _with_own_history(self, weights: SortedWeights, history: PublishedHistory) -> Column:
        """Return a version's logits, with its history in place of that of the examples."""
        rows = [history.added_to(without_history(each)) for each in self._features]
        return logits_of(weights, rows)

    def _constant(self) -> Rival:
        labels = self._labels
        logits = np.full(len(labels.clicked), log_odds(labels.counts.sum(axis=1)))
        first_steps = np.arange(len(logits)) < len(logits) // 2  # are no fair test of a model
        return Rival("a constant click rate", logits, first_steps)

    def _jumps_of(self, traffic: TrafficProfile) -> dict[int, Jump]:
        """Return the served version's jumps. The first release stored only their corrections."""
        jumps = dict(traffic.jumps)
        for key in traffic.held.keys() - jumps.keys():
            own = self._labels.only(self._counts.values(key) > 0)
            if own.weights.any():
                odds = log_odds(own.expected(self._rival.logits).sum(axis=1))
                jumps[key] = Jump(self._clock.watermark, float(sigmoid(odds)))
        return jumps

    def changes(self) -> dict[int, Change]:
        """Return the slices that have jumped since the served version."""
        served = self._rival.logits
        return find_changes(self._counts, self._older, self._watched, served, self._traffic.jumps)

    def verdict(
        self, version: Version, fresh: Correction | None, new: dict[int, Jump]
    ) -> Refusal | Clearance:
        """Judge a version with its holds, the `new` ones too, and add the fresh layer."""
        plain = version.weights
        model = logits_of(plain, self._features)
        traffic = structs.replace(self._traffic, jumps=self._traffic.jumps | new)
        to_hold = self._logits_to_hold(version, model, traffic.jumps.keys() - {ALL})
        holds = hold(traffic, self._labels, self._counts, to_hold, self._clock)
        traffic = TrafficProfile(jumps=holds.jumps)
        candidate = model
        if self._settings.slices == "hold":
            traffic = structs.replace(traffic, held=holds.corrections)
            plain = plain._replace(bias=float(np.float32(plain.bias + holds.bias)))
            candidate = model + holds.bias  # only the other examples are judged

        progressive = self._progressive + candidate - model
        units = self._counts.units(ALL)
        refusal = judge(self._settings, holds.others, units, candidate, progressive, self._rival)
        if refusal:
            return refusal
        traffic = structs.replace(traffic, past=self._past(traffic, new))
        corrections = Correction.of(traffic.held)
        if fresh:
            allowed = self._allowed(fresh, traffic, holds.others, plain, candidate)
            corrections = corrections.beside(allowed)
        return Clearance(plain, corrections, traffic)

    def _logits_to_hold(self, version: Version, logits: Column, slices: set[int]) -> Column:
        """Return the logits, with the version's own history for the examples of these slices.

        Examples have the history of a lag before them, which knows less of a jump than is served.
        """
        if not (self._has_history and slices):
            return logits
        own = self._with_own_history(version.weights, PublishedHistory(version))
        return np.where(sum(map(self._counts.values, slices)) > 0, own, logits)

    def _past(self, traffic: TrafficProfile, new: dict[int, Jump]) -> SliceHistory:
        """Return the slices' counts. That of a slice which has jumped begins anew."""
        labels = undisturbed(self._labels, self._counts, traffic, self._clock)
        new_clicks = labels.only(~self._rival.has_learnt).counts[0].sum()
        has_jumped = np.isin(self._counts.keys, np.fromiter(new, np.uint64))
        return self._counts.history(self._older * ~has_jumped, labels, new_clicks)

    def _allowed(
        self,
        fresh: Correction,
        traffic: TrafficProfile,
        labels: Labels,
        plain: SortedWeights,
        without: Column,
    ) -> Correction:
        """Return as much of the fresh layer as the exact labels bear out.

        It meets a flood before they do. If they take longer than `max_hold`, it is not checked.
        """
        is_free = ~np.isin(fresh.keys, np.fromiter(traffic.held, np.uint64))
        fresh = Correction(fresh.keys[is_free], fresh.values[is_free])
        if not self._checks_fresh_layer:
            return fresh
        fresh = bounded(fresh, traffic.past)
        added = logits_of(plain.with_corrections(*fresh), self._features) - without
        units = self._counts.units(ALL)
        rival = self._rival._replace(logits=without)
        for share in _FRESH_SHARES:
            if not clearly_worse(self._settings, labels, units, without + share * added, rival):
                return fresh._replace(values=fresh.values * np.float32(share))
        return Correction.of({})
