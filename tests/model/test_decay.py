"""Half-lives that each field learns."""

import numpy as np
import pytest

from stream_ftrl.config.base import DAY, MINUTE
from stream_ftrl.model.model import Model
from tests.model.drifting import DRIFTING, STEADY, months, sampled
from tests.model.reference import (
    as_features,
    labelled,
    log_loss,
    model,
    progressive,
    progressively,
    random_rows,
)


@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_matches_the_plain_algorithm_over_weeks(seed):
    learner = model(linear={"alpha": 0.3}, interactions={"deviation": 0.3})
    rows, labels, weights = random_rows(seed, 2500)
    minutes = np.random.default_rng(seed).geometric(0.1, len(rows)).cumsum()
    expected = list(progressive(learner.settings, rows, labels, weights, minutes=minutes.tolist()))
    predicted = learner.learn(labelled(as_features(rows), labels, weights, minutes * MINUTE))
    assert predicted == pytest.approx(expected, abs=2e-4)
    assert (
        max(abs(np.log(each / (7 * 86_400))) for each in learner.fields.half_lives().values()) > 0.3
    )


def losses(memories, rate, half_lives, daily=10_000):
    rows = sampled(months(memories, daily=daily)[0], rate)
    return [log_loss(rows.labels, progressively(model(half_life=h), rows)) for h in half_lives]


@pytest.mark.parametrize("rate", [1, 0.1])
def test_where_some_fields_drift_it_beats_the_best_fixed_half_life(rate):
    learnt, *fixed = losses(DRIFTING, rate, ["auto", "1d", "3d"])
    assert learnt < 0.998 * min(fixed)


@pytest.mark.parametrize("rate", [1, 0.1])
def test_where_nothing_drifts_it_costs_next_to_nothing(rate):
    learnt, never = losses(STEADY, rate, ["auto", None], daily=5000)
    assert learnt < 1.001 * never


def test_restores_and_batch_sizes_change_no_byte():
    rows, _ = months(DRIFTING, days=30, daily=2000)
    whole, pieces = model(), model()
    whole.learn(rows)
    cuts = np.sort(np.random.default_rng(0).integers(rows.size, size=12))
    for part in np.split(np.arange(rows.size), cuts):
        pieces.learn(rows.take(part))
        pieces = Model.restore(pieces.settings, pieces.state(), pieces.settings)
    assert pieces.digest() == whole.digest()
    assert min(whole.fields.half_lives().values()) * 1000 < 7 * DAY
