import math

import numpy as np
import pytest

from stream_ftrl.config.model import ModelSettings
from stream_ftrl.tools.compare.baselines import Baseline, BaselineSettings
from stream_ftrl.tools.compare.comparison import size_to_reach
from tests.model.reference import (
    as_features,
    corrected_error,
    labelled,
    model,
    progressively,
    random_rows,
    recent_mean,
)

ROWS, LABELS, WEIGHTS = random_rows(1)


def compiled(rows=ROWS, **settings):
    baseline, parts = Baseline(BaselineSettings(**settings), ModelSettings()), []
    for part in (slice(0, 7), slice(7, None)):
        batch = labelled(as_features(rows[part]), LABELS[part], WEIGHTS[part])
        parts += [*progressively(baseline, batch)]
    return np.array(parts), baseline


def plain(kind, alpha=0.08, beta=0.5, l1=0, period=10, theta=1e9, min_count=0):
    """Dense vectors, with every penalty applied at every step. Coordinate 0 is the bias."""
    w, squares, sums, seen = np.zeros((4, 1000))
    inverse_rate = 1
    for t, (row, label, weight) in enumerate(zip(ROWS, LABELS, WEIGHTS, strict=True), start=1):
        x = np.zeros(1000)
        x[[0, *(key + 1 for key, _, _ in row)]] = [1, *(value for _, value, _ in row)]
        yield (prediction := 1 / (1 + math.exp(-w @ x)))
        seen += x != 0
        inverse_rate = inverse_rate if label else recent_mean(inverse_rate, weight)
        g = corrected_error(prediction, label, weight, inverse_rate) * x
        g[1:] *= seen[1:] > min_count
        squares, sums = squares + g**2, sums + g
        rates = alpha / (beta + np.sqrt(np.full(1000, t) if kind == "sgd" else squares))
        w -= rates * g
        v, rate, small = w[1:], rates[1:], np.abs(w[1:]) <= theta
        if kind == "truncation" and t % period == 0:
            v[small] = 0
        elif kind == "truncated-gradient" and t % period == 0:
            v[small] = (np.sign(v) * np.maximum(np.abs(v) - period * rate * l1, 0))[small]
        elif kind == "fobos":
            v[:] = np.sign(v) * np.maximum(np.abs(v) - rate * l1, 0)
        elif kind == "rda":
            v[:] = -rate * np.sign(sums[1:]) * np.maximum(np.abs(sums[1:]) - t * l1, 0)


@pytest.mark.parametrize(
    "settings",
    [
        {"kind": "sgd", "alpha": 0.5},
        {"kind": "adaptive-sgd"},
        {"kind": "count-threshold", "min_count": 20},
        {"kind": "truncation", "theta": 0.05, "period": 7},
        {"kind": "truncated-gradient", "theta": 0.1, "period": 7, "l1": 0.02},
        {"kind": "fobos", "l1": 0.02},
        {"kind": "rda", "l1": 0.02},
    ],
    ids=lambda settings: settings["kind"],
)
def test_each_optimiser_matches_its_plain_reference(settings):
    assert compiled(**settings)[0] == pytest.approx(list(plain(**settings)), abs=1e-5)


def test_ftrl_without_regularisation_is_per_coordinate_sgd():
    ftrl = model(factors=0, linear={"l1": 0, "l2": 0}, self_tuning=False)
    ftrl._bias[["clicked", "unclicked"]] = 100  # so that it starts at zero, as the baseline's does
    predictions = ftrl.learn(labelled(as_features(ROWS), LABELS, WEIGHTS))
    assert predictions == pytest.approx(compiled(kind="adaptive-sgd")[0], abs=1e-5)


def test_fobos_is_truncated_gradient_at_every_step_with_no_threshold():
    fobos, learner = compiled(kind="fobos", l1=0.05)
    assert fobos == pytest.approx(
        compiled(kind="truncated-gradient", l1=0.05, period=1)[0], abs=1e-6
    )
    assert 0 < np.count_nonzero(learner.weights()) < len(learner.weights())


def test_coefficients_in_q2_13_stay_close_and_clipping_is_counted():
    coded, learner = compiled(encoding="q2.13")
    assert 0 < np.abs(coded - compiled()[0]).max() < 2e-3
    assert not (learner.weights() * 2**13 % 1).any() and learner.clipped == 0
    assert compiled(encoding="q2.13", alpha=20)[1].clipped > 0


def test_a_sweep_is_read_off_on_a_logarithmic_axis():
    points = [(10, 0.5), (1000, 0.3)]
    assert [size_to_reach(points, loss) for loss in (0.6, 0.4, 0.2)] == [10, 100, None]
