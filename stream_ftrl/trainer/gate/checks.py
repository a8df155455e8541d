"""Compares a version, as it would be served, with the one that is served.

A version is held back only if that leaves the ad server with a better one. So the labels must
favour the served version beyond chance, and by much. The newest labels that can tell the two apart
come first, since older ones may be of a world that has changed.
"""

from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Bools
from stream_ftrl.config.settings import GateSettings
from stream_ftrl.metrics.chance import BEYOND_CHANCE, CLEARLY, Tally, exactly, log_odds, stands_out
from stream_ftrl.trainer.gate.labels import Column, Labels, sigmoid
from stream_ftrl.trainer.gating import Reason, Refusal


class Rival(NamedTuple):
    """What a version is compared with: the served one, or at first a constant click rate."""

    name: str
    logits: Column
    has_learnt: Bools
    """The examples that would flatter it."""
    must_be_matched: bool = False
    """A new model, or one with other features, gets no benefit of the doubt."""


def judge(
    settings: GateSettings,
    labels: Labels,
    units: Tally,
    candidate: Column,
    progressive: Column,
    rival: Rival,
) -> Refusal | None:
    """Return why a version is refused, if it is. `progressive` is what it had not yet learnt."""
    return (
        clearly_worse(settings, labels, units, candidate, rival)
        or clearly_worse(settings, labels.only(~rival.has_learnt), units, progressive, rival)
        or (_no_better(labels, progressive, rival) if rival.must_be_matched else None)
    )


def clearly_worse(
    settings: GateSettings, labels: Labels, units: Tally, ours: Column, rival: Rival
) -> Refusal | None:
    """Refuse predictions that are worse than the rival's, by much and beyond chance."""
    gains = labels.by_span(labels.gains(ours, rival.logits, units))
    if gains.min() > -BEYOND_CHANCE:
        return None
    seen = labels.by_span(labels.counts)
    expected = labels.by_span(labels.expected(ours))
    factor = settings.max_miscalibration
    is_off = stands_out(seen, exactly(expected), units[:, None], factor, CLEARLY)
    # While the model follows a change, both are off on the older labels.
    apart = log_odds(expected) - log_odds(labels.by_span(labels.expected(rival.logits)))
    is_off &= abs(apart) > np.log(factor) / 2
    losses = labels.by_span(labels.losses(ours))
    rival_losses = labels.by_span(labels.losses(rival.logits))

    for span in np.flatnonzero(abs(gains) > BEYOND_CHANCE):
        if gains[span] > 0:
            return None
        if is_off[span]:
            predicted = sigmoid(log_odds(expected[:, span]))
            observed = sigmoid(log_odds(seen[:, span]))
            detail = f"it predicts a click rate of {predicted:.2%} where {observed:.2%} is observed"
            return Refusal(Reason.CALIBRATION, detail)
        if losses[span] > rival_losses[span] * (1 + settings.max_loss_increase):
            loss, rival_loss = np.array([losses[span], rival_losses[span]]) / seen[:, span].sum()
            detail = f"its log loss is {loss:.4f}, and that of {rival.name} is {rival_loss:.4f}"
            return Refusal(Reason.WORSE, detail)
    return None


def _no_better(labels: Labels, ours: Column, rival: Rival) -> Refusal | None:
    impressions = max(labels.weights.sum(), 1)
    loss = labels.losses(ours).sum() / impressions
    rival_loss = labels.losses(rival.logits).sum() / impressions
    detail = (
        f"it is a new model with the log loss {loss:.4f}, and the served one has {rival_loss:.4f}"
    )
    return Refusal(Reason.WORSE, detail) if loss > rival_loss else None
