"""What exact labels tell of early ones."""

import numpy as np
import pytest

from stream_ftrl.model.workspace import PredictionRequests, Predictions
from stream_ftrl.trainer.fresh import validation
from stream_ftrl.trainer.fresh.corrections import Corrections, Fitness
from tests.traffic import Traffic

LAG = 900_000


def follow(layer, exact, early):
    """With a model that predicts 10% for everything."""
    results = Predictions.empty(early.features, with_linear=True)
    results.predictions[:] = 0.1
    layer.follow(exact, PredictionRequests.at_once(early), np.ones(early.size, np.bool_), results)


@pytest.mark.parametrize("rate", [1, 0.1])
@pytest.mark.parametrize(
    ("rates_differ", "fitness"), [(True, Fitness.ON), (False, Fitness.NO_GAIN)]
)
def test_the_same_early_labels_are_judged_by_the_exact_ones(rates_differ, fitness, rate):
    """One value has four times the early clicks of the rest, by its rate or by its speed."""
    batch, rng = Traffic(1).next(60_000), np.random.default_rng(0)
    rows, draws, kept = batch.rows(), rng.random(60_000), rng.random(60_000) < rate
    favoured = batch.codes[0] == batch.codes[0, 0]
    chances = np.where(favoured, 0.08, 0.02)
    exact = draws < (chances * 0.1 / chances.mean() if rates_differ else 0.1)

    def sampled(labels):
        weights = np.where(labels, 1, 1 / rate).astype(np.float32)
        return rows._replace(labels=labels, weights=weights).take(np.flatnonzero(labels | kept))

    layer, none = Corrections(LAG), rows.between(0, 0)
    follow(layer, none, sampled(draws < chances))
    assert layer.fitness == Fitness.ON
    layer.learn_exact(sampled(exact))
    assert layer.fitness == fitness
    assert (layer.gain > 0) == rates_differ


def test_a_crowded_cell_samples_early_and_late_clicks_alike():
    rng, found = np.random.default_rng(0), []
    for cell in np.zeros(3000, validation.CELL).view(np.recarray):
        fingerprints = rng.integers(1, 2**32, 10).tolist()
        for fingerprint in fingerprints[: rng.binomial(10, 0.3)]:
            validation.keep_click.py_func(cell, fingerprint)
        found += [validation.was_early.py_func(cell, fingerprint) for fingerprint in fingerprints]
    assert found.count(1) / (found.count(1) + found.count(0)) == pytest.approx(0.3, abs=0.02)
