import numpy as np
import pandas as pd
import pytest

from stream_ftrl import fit
from stream_ftrl.batches import EXEMPT
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import NO_PREDICTION_REQUESTS, PredictionRequests
from stream_ftrl.tools.compare.baselines import Baseline, BaselineSettings
from tests.model.reference import as_features, labelled, log_loss, model
from tests.traffic import Traffic


def held_out(learner, traffic, rate, events):
    """Learn sampled traffic. Return the impressions that follow each batch, as predicted."""
    labels, truth, predictions = [], [], []
    for _ in range(20):
        learner.learn_and_predict(traffic.next(events // 20).rows(rate), NO_PREDICTION_REQUESTS)
        coming = traffic.next(2000)
        requests = PredictionRequests.at_once(coming.rows())
        nothing = coming.rows().between(0, 0)
        predictions.append(learner.learn_and_predict(nothing, requests)[1].predictions)
        labels.append(coming.labels)
        truth.append(coming.probabilities)
    return (np.concatenate(each[5:]) for each in (labels, truth, predictions))


@pytest.mark.parametrize("kind", ["model", "adaptive-sgd", "sgd"])
def test_heavy_negatives_among_common_clicks_leave_the_loss_below_a_constants(kind):
    learner = model()
    if kind != "model":
        learner = Baseline(BaselineSettings(kind=kind), learner.settings)
    labels, _, predictions = held_out(learner, Traffic(22, click_rate=0.4), 0.01, 400_000)
    assert log_loss(labels, predictions) < log_loss(labels, labels.mean())


def test_a_hundredth_of_kuairands_negatives_beats_a_constant(shared_data):
    table = pd.read_parquet(shared_data / "kuairand" / "log.parquet")
    settings = {"name": "m", "features": {"*": "category"}, "sampling": {"negative_rate": 0.01}}
    report = fit(settings, table, label="click", time="time").report
    assert report["served_log_loss"] < 0.6864


@pytest.mark.parametrize("rate", [0.1, 0.01])
@pytest.mark.parametrize("click_rate", [0.02, 0.4])
def test_sampling_does_not_bias_the_predictions(click_rate, rate):
    _, truth, predictions = held_out(model(), Traffic(6, click_rate=click_rate), rate, 1_000_000)
    assert predictions.mean() == pytest.approx(truth.mean(), rel=0.05)


@pytest.mark.parametrize("weight", [100, 10_000, 1e9])
def test_a_negative_of_any_weight_takes_the_step_of_a_gradient_below_one(weight):
    learner = model(half_life=None)
    learner.learn(labelled(as_features([[(1, 1.0, True)]]), False, weight))
    assert 0.9 < learner.linear_of(np.array([1], np.uint64))["n"][0] <= 1


def test_negatives_that_are_exempt_from_sampling_count_once():
    rng = np.random.default_rng(0)
    size = 400_000
    labels = rng.random(size) < 0.3
    exempt = labels | (rng.random(size) < 0.5)
    rows = labelled(as_features([[(1, 1.0, True)]] * size), labels, np.where(exempt, 1, 20))
    rows = rows._replace(draws=np.where(exempt, EXEMPT, 0.0))
    predictions = model().learn(rows.take(np.flatnonzero(exempt | (rng.random(size) < 1 / 20))))
    assert predictions[20_000:].mean() == pytest.approx(0.3, rel=0.03)


def test_the_rate_that_clicks_go_by_survives_a_restart():
    rows = Traffic(6, click_rate=0.4).next(20_000).rows(0.01)
    cut = int(np.flatnonzero(~rows.labels)[50]) + 1
    assert rows.labels[cut]
    whole, first = model(), model()
    whole.learn(rows)
    first.learn(rows.between(0, cut))
    second = Model.restore(first.settings, first.state(), first.settings)
    second.learn(rows.between(cut, rows.size))
    assert second.digest() == whole.digest()
