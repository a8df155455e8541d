"""The sample of a long pass, beside all of its examples. The streams are simulated."""

import numpy as np
import pytest

from stream_ftrl.metrics.quality import Curve, difference, evaluate
from stream_ftrl.metrics.sample import FIGURES, SampleEvaluator, Sampler

WHOLE = 1024


@pytest.fixture(autouse=True)
def short_passes_are_long(monkeypatch):
    monkeypatch.setattr("stream_ftrl.metrics.sample._WHOLE", WHOLE)


def stream(seed, size, bias, rate):
    """Slates of 8 whose items differ by place, predicted better as the pass goes on."""
    rng, rows = np.random.default_rng(seed), np.arange(size)
    logits = bias + rng.normal(size=size // 8)[rows // 8] - 0.2 * (rows % 8) + rows / size
    labels = rng.random(size) < 1 / (1 + np.exp(-logits))
    guesses = logits + rng.normal(size=size) * (1.2 - rows / size)
    weights = np.where(labels, 1, 1 / rate).astype(np.float32)
    predictions = (1 / (1 + np.exp(-guesses))).astype(np.float32)
    kept = labels | (rng.random(size // 8) < rate)[rows // 8]
    return labels[kept], weights[kept], predictions[kept]


def sample_of(labels, *more):
    strides = Sampler().strides(labels, np.ones(len(labels), bool))
    return [column[strides > 0] for column in (labels, *more, strides)]


@pytest.mark.parametrize(
    ("size", "bias", "rate"), [(4000, -1, 1), (40_000, -1, 1), (40_000, -6, 1), (80_000, -3, 0.3)]
)
def test_figures_are_unbiased_and_intervals_cover_those_of_all_examples(size, bias, rate):
    errors, margins = [], []
    for seed in range(200):
        columns, evaluator = stream(seed, size, bias, rate), SampleEvaluator()
        evaluator.add(*sample_of(*columns))
        whole, estimate = evaluate(*columns), evaluator.estimate(len(columns[0]))
        errors.append([getattr(estimate.quality, name) - getattr(whole, name) for name in FIGURES])
        margins.append([(high - low) / 2 for low, high in estimate.intervals.values()])
    spread = np.std(errors, axis=0)
    assert (np.abs(np.mean(errors, axis=0)) < 0.25 * spread).all()
    assert (np.mean(np.abs(errors) <= margins, axis=0) >= 0.91).all()
    assert (np.mean(margins, axis=0) < 3.3 * spread).all()


def test_the_interval_of_a_difference_covers_that_of_all_examples():
    covered = []
    for seed in range(200):
        labels, weights, first = stream(seed, 40_000, -1, 1)
        second = first ** np.float32(1.1)
        whole, sampled = [Curve(), Curve()], [Curve(), Curve()]
        for at, predictions in enumerate((first, second)):
            whole[at].add(labels, weights, predictions)
            sampled[at].add(*sample_of(labels, weights, predictions))
        found = difference(*sampled)
        covered.append(found.low <= difference(*whole).difference <= found.high)
    assert np.mean(covered) >= 0.92
    np.testing.assert_allclose(sampled[0].points(), whole[0].points(), rtol=0.3)


def test_rare_kinds_stay_whole_wherever_batches_end():
    rows = np.arange(64_000)
    labels, at_first = rows % 101 == 0, rows % 80 == 0
    strides, sampler = Sampler().strides(labels, at_first), Sampler()
    batches = np.array_split(rows, 37)
    assert np.array_equal(
        np.hstack([sampler.strides(labels[b], at_first[b]) for b in batches]), strides
    )
    assert sampler.examples_at_first == 800
    assert (strides[labels | at_first | (rows < WHOLE)] == 1).all()
    assert strides.sum() == pytest.approx(len(rows), abs=32)
    assert np.count_nonzero(strides) < 0.1 * len(rows)
    assert (Sampler(takes_all=True).strides(labels, at_first) == 1).all()
