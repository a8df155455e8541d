import numpy as np
import pytest
from sklearn import metrics

from stream_ftrl.batches import EXEMPT
from stream_ftrl.join.rules import importance
from stream_ftrl.metrics.quality import Evaluator
from tests.model.reference import (
    as_features,
    labelled,
    log_loss,
    model,
    progressive,
    random_rows,
    teach,
)
from tests.traffic import Traffic


def learn(learner, rows, labels, weights=1):
    return learner.learn(labelled(as_features(rows), labels, weights))


@pytest.mark.parametrize("factors", [0, 3, 8])
@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_matches_the_plain_algorithm(factors, seed):
    pairing = {"min_count": 1 + 2 * seed, "l1": 0.2 * seed, "deviation": 0.3}
    learner = model(factors=factors, linear={"l1": 0.5 * seed}, interactions=pairing)
    rows, labels, weights = random_rows(seed)
    expected = list(progressive(learner.settings, rows, labels, weights))
    assert learn(learner, rows, labels, weights) == pytest.approx(expected, abs=2e-5)


def test_three_steps_worked_out_on_paper():
    """One feature with x = 1, alpha = beta = l2 = 1, l1 = 0.25, and the labels 1, 1, 0.

    1. p = 1/2 and g = -1/2. For both the bias and the weight, z = -0.5 and sqrt(n) = 0.5.
       b = 0.5 / 1.5 = 0.33333 and w = (0.5 - 0.25) / 2.5 = 0.1. The log odds are ln 3 = 1.09861.
    2. p = sigmoid(1.53194) = 0.82229 and g = -0.17771. sqrt(n) = 0.53064, so sigma = 0.03064.
       Bias: z = -0.67771 - 0.01021 = -0.68792, b = 0.44943. The log odds are ln 5 = 1.60944.
       Weight: z = -0.67771 - 0.00306 = -0.68077, w = 0.43077 / 2.53064 = 0.17022.
    3. p = sigmoid(2.22909) = 0.90283 = g. sqrt(n) = 1.04723, so sigma = 0.51659.
       Bias: z = 0.21491 - 0.23217 = -0.01726, b = 0.00843. The log odds are ln 5/3 = 0.51083.
       Weight: z = 0.22206 - 0.08793 = 0.13413, which is within l1, so w = 0.
    """
    learner = model(factors=0, linear={"alpha": 1, "beta": 1, "l1": 0.25, "l2": 1})
    predictions = learn(learner, [[(7, 1, True)]] * 3, [1, 1, 0])
    assert predictions == pytest.approx([0.5, 0.82229, 0.90283], abs=1e-5)
    weights = learner.weights()
    assert [weights.bias, *weights.linear] == pytest.approx([0.51926], abs=1e-5)


def test_factors_learn_xor_with_l1_on_and_a_linear_model_cannot():
    bits = np.random.default_rng(0).integers(2, size=(4000, 2))
    rows, labels = [[(1 + a, 1, True), (3 + b, 1, True)] for a, b in bits], bits[:, 0] != bits[:, 1]
    penalties = {"linear": {"l1": 1}, "interactions": {"l1": 0.1}}
    losses = [
        log_loss(labels[-500:], learn(model(factors=k, **penalties), rows, labels)[-500:])
        for k in (8, 0)
    ]
    assert losses[0] < 0.05 < 0.68 < losses[1]


def test_extreme_values_leave_the_model_finite():
    rows, labels, weights = random_rows(0)
    rows = [[(key, x * 1e15 ** (key % 2), both) for key, x, both in row] for row in rows]
    learner = model()
    predictions = learn(learner, rows, labels, weights * 1e4)
    weights = learner.weights()
    assert all(np.isfinite(part).all() for part in (weights.bias, weights.linear, weights.factors))
    assert ((predictions > 0) & (predictions < 1)).all()


def test_metrics_match_scikit_learn_overall_and_in_the_window():
    rng = np.random.default_rng(0)
    predictions = rng.beta(1, 6, 20_000).astype(np.float32)
    labels = rng.random(20_000) < predictions * 1.2
    weights = np.where(labels, 1, rng.choice([1, 10], 20_000)).astype(np.float32)
    evaluator = Evaluator(window=5000)
    for part in np.array_split(np.arange(20_000), 7):
        evaluator = Evaluator(5000, evaluator.state())
        evaluator.add(labels[part], weights[part], predictions[part])

    for quality, rows in (
        (evaluator.overall(), slice(None)),
        (evaluator.recent(), slice(-5000, None)),
    ):
        y, p, w = labels[rows], predictions[rows].astype(float), weights[rows].astype(float)
        loss, rate = metrics.log_loss(y, p, sample_weight=w), np.average(y, weights=w)
        constant = metrics.log_loss(y, np.full(len(y), rate), sample_weight=w)
        assert quality.log_loss == pytest.approx(loss, rel=1e-6)
        assert quality.normalized_entropy == pytest.approx(loss / constant, rel=1e-6)
        assert quality.auc == pytest.approx(metrics.roc_auc_score(y, p, sample_weight=w), abs=1e-4)
        assert quality.calibration == pytest.approx(np.average(p, weights=w) / rate, rel=1e-6)


def sampled(batch, rate):
    return importance(
        np.where(batch.labels, EXEMPT, np.random.default_rng(0).random(batch.size)), rate
    )


def test_a_tenth_of_the_negatives_keeps_predictions_calibrated_on_all_the_traffic():
    batch = Traffic(click_rate=0.03).next(400_000)
    predictions = teach(model(), batch, sampled(batch, 0.1))
    assert predictions.mean() / batch.labels.mean() == pytest.approx(1, abs=0.05)


def losses_with_and_without_factors(batch, rate):
    runs = (teach(model(factors=factors), batch, sampled(batch, rate)) for factors in (8, 0))
    return [log_loss(batch.labels, predictions) for predictions in runs]


def test_default_factors_close_half_the_gap_to_the_floor():
    batch = Traffic(12).next(600_000)
    paired, linear = losses_with_and_without_factors(batch, 1.0)
    assert linear - paired > 0.5 * (linear - batch.losses().mean())


@pytest.mark.parametrize("fields", [6, 40])
@pytest.mark.parametrize("rate", [1.0, 0.1])
def test_default_factors_cost_little_where_there_are_no_interactions(fields, rate):
    paired, linear = losses_with_and_without_factors(
        Traffic(fields, interactions=0).next(300_000), rate
    )
    assert paired < 1.005 * linear
