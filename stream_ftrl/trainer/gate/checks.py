"""The gate's tests of a version.

An online learner fits whatever it is fed. After an hour of wrong labels it is well calibrated on
them and beats the served version, so judging the new version alone is not enough. The gate first
asks about the *labels*: does the served version, which has not learnt them, still recognise
them? All that this needs from the past
is in the weights topic, so a restart does not open the gate. Only then is the new version judged.

A check fails when the error is both large and beyond chance. It looks at all the recent examples,
then their newest quarter, and so on, so that an error that has just begun is not averaged away.
"""

from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Features
from stream_ftrl.config.settings import GateSettings
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.snapshots.weights.log import TrafficProfile
from stream_ftrl.trainer.gate.recent_examples import (
    SIGMAS,
    Column,
    LabelSample,
    RecentBatch,
    moved_by,
    odds_apart,
    predict_all,
    progressive_of,
    scales,
)
from stream_ftrl.trainer.gating import Reason, Refusal

_SHIFT = 2.0  # the factor by which the odds of a click must move


class ServedVersion(NamedTuple):
    """The served version to judge against, less the fresh layer, which has seen later labels."""

    predictor: Predictor
    traffic: TrafficProfile
    learnt: int
    """Examples before this position may have been learnt by it, which would flatter it."""
    same_features: bool
    related: bool
    """Whether the candidate is this model after more learning, and not a new one."""

    def rows_of(self, batches: list[RecentBatch]) -> list[Features]:
        return [batch.rows.features if self.same_features else batch.as_served for batch in batches]


def judge(
    settings: GateSettings,
    candidate: Predictor,
    shift: float,
    served_version: ServedVersion | None,
    batches: list[RecentBatch],
) -> Refusal | TrafficProfile:
    """Why the candidate is refused, or else the traffic on which it passed.

    It is judged without the `shift` of bias calibration, which makes any model look calibrated.
    """
    usual = served_version.traffic if served_version else TrafficProfile()
    if not batches:
        return _too_few_clicks(settings, 0)

    sample = LabelSample.of(batches)
    size = len(sample.labels)
    if served_version:
        own = served_version.rows_of(batches)
        rival, rival_name = predict_all(served_version.predictor, own), "the served version"
        unseen = min(size, batches[-1].stop - served_version.learnt)
        if refusal := _label_shift(sample, rival, usual, max(_SHIFT, settings.max_miscalibration)):
            return refusal
    else:
        rival, rival_name = np.full(size, sample.click_rate), "a constant click rate"
        unseen = size // 2  # the older half may hold the model's first steps
    if (clicks := sum(batch.clicks for batch in batches)) < settings.min_clicks:
        return _too_few_clicks(settings, clicks)

    predictions = predict_all(candidate, [batch.rows.features for batch in batches])
    predictions = moved_by(predictions, -shift)
    progressive = progressive_of(batches)
    tolerance = settings.max_loss_increase
    return (
        _miscalibration(sample, predictions, progressive, settings.max_miscalibration)
        # The weights, and the learner on examples that neither had seen.
        or _worse(sample, predictions, rival, size, rival_name, tolerance)
        or _worse(sample, progressive, rival, unseen, rival_name, tolerance)
        or (
            _no_better(sample, progressive, rival)
            if served_version and not served_version.related
            else None
        )
        or TrafficProfile(sample.click_rate)
    )


def _no_better(sample: LabelSample, ours: Column, served: Column) -> Refusal | None:
    """A new model, or one with other features, gets no benefit of the doubt."""
    loss, rival_loss = sample.mean(sample.losses(ours)), sample.mean(sample.losses(served))
    detail = (
        f"it is a new model with the log loss {loss:.4f}, and the served one has {rival_loss:.4f}"
    )
    return Refusal(Reason.WORSE, detail) if loss > rival_loss else None


def _too_few_clicks(settings: GateSettings, clicks: int) -> Refusal:
    detail = f"the recent examples hold {clicks} clicks, and {settings.min_clicks} are needed"
    return Refusal(Reason.TOO_FEW_CLICKS, detail)


def _label_shift(
    whole: LabelSample, served: Column, usual: TrafficProfile, factor: float
) -> Refusal | None:
    for size in scales(len(served)):
        sample, expected = whole.newest(size), served[-size:]
        rate, mean = sample.click_rate, sample.mean(expected)
        # At an unchanged click rate it is the served version that is wrong, and should be replaced.
        moved = usual.click_rate is None or odds_apart(rate, usual.click_rate) > factor
        if moved and sample.is_miscalibrated(expected, factor):
            detail = f"the click rate is {rate:.2%} where the served version expects {mean:.2%}"
            return Refusal(Reason.LABEL_SHIFT, detail)
        # Near a click rate of one half, flipped labels show only in the ranking.
        testable = SIGMAS**2 < sample.labels.sum() < size - SIGMAS**2 and np.ptp(expected) > 0
        if testable and sample.is_clearly_positive((rate - sample.labels) * (expected - mean)):
            detail = "the clicks fall on the impressions that the served version ranks low"
            return Refusal(Reason.LABEL_SHIFT, detail)
    return None


def _miscalibration(
    whole: LabelSample, predictions: Column, progressive: Column, factor: float
) -> Refusal | None:
    for size in scales(len(predictions)):
        sample, learnt = whole.newest(size), predictions[-size:]
        expected = moved_by(learnt, sample.optimism(learnt, progressive[-size:]))
        if sample.is_miscalibrated(expected, factor):
            mean, rate = sample.mean(expected), sample.click_rate
            detail = f"it predicts a click rate of {mean:.2%} where {rate:.2%} is observed"
            return Refusal(Reason.CALIBRATION, detail)
    return None


def _worse(
    whole: LabelSample, ours: Column, theirs: Column, newest: int, rival: str, tolerance: float
) -> Refusal | None:
    our_losses, their_losses = whole.losses(ours), whole.losses(theirs)
    for size in scales(newest):
        sample, our, their = whole.newest(size), our_losses[-size:], their_losses[-size:]
        if sample.labels.sum() < SIGMAS**2:  # the test needs clicks to know the variance
            break
        loss, rival_loss = sample.mean(our), sample.mean(their)
        if loss > rival_loss * (1 + tolerance) and sample.is_clearly_positive(our - their):
            detail = f"its log loss is {loss:.4f}, and that of {rival} is {rival_loss:.4f}"
            return Refusal(Reason.WORSE, detail)
    return None
