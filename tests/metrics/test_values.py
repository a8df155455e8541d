"""The counter by value and the test of chance, against plain sums and against simulated chance."""

from collections import defaultdict

import numpy as np
import pytest

from stream_ftrl.metrics.chance import odds_surprise, stands_out
from stream_ftrl.metrics.recent import RecentExamples, column
from stream_ftrl.metrics.values import ALL, ValueCounter, tally
from tests.traffic import Traffic


def test_sums_match_a_plain_loop():
    random = np.random.default_rng(0)
    values = [random.choice(9, random.integers(4), replace=False) for _ in range(300)]
    columns = random.random((2, 300))
    groups = random.integers(3, size=300)
    plain = defaultdict(float)
    for row, own in enumerate(values):
        for value in {ALL, *own.tolist()}:
            for number in range(2):
                plain[number, value, groups[row]] += columns[number, row]

    starts = np.cumsum([0, *map(len, values)])
    sums = ValueCounter(starts, np.concatenate(values), 9).sums(columns, groups)
    assert {index: sums[index] for index in plain} == pytest.approx(plain)
    assert sums.sum() == pytest.approx(sum(plain.values()))


def slates(random, rate, requests=3000, size=20):
    """Return a counter by site (1 to 10) and slot (11 on), and the columns that a join keeps."""
    labels = random.random((requests, size)) < 0.01
    is_clicked = labels.any(axis=1)
    kept = np.flatnonzero(is_clicked | (random.random(requests) < rate))
    sites = random.integers(1, 11, len(kept)).repeat(size)
    slots = np.tile(np.arange(size), len(kept)) + 11
    order = random.permutation(len(sites))  # the rows of a request need not come together
    numbers = np.column_stack([sites, slots])[order].ravel()
    counter = ValueCounter(np.arange(len(sites) + 1) * 2, numbers, 11 + size)
    weights = np.where(is_clicked, 1, 1 / rate)[kept].repeat(size)
    ids = (kept + 1).repeat(size).astype(np.uint64)
    return counter, labels[kept].ravel()[order], weights[order], ids[order]


def test_a_unit_is_what_one_request_adds():
    counter, *columns = slates(np.random.default_rng(1), rate=0.1)
    clicks, others = counter.units(*columns)
    assert others.tolist() == pytest.approx([200] * 11 + [10] * 20)
    assert clicks[11:].tolist() == pytest.approx([1] * 20)
    assert clicks[ALL] == pytest.approx(1.19, abs=0.06)


@pytest.mark.parametrize("rate", [1, 0.1, 0.01])
def test_equal_rates_surprise_no_more_than_chance_does(rate):
    """Without a change, the surprise is half of a chi-square with one degree of freedom."""
    random = np.random.default_rng(2)
    surprises = []
    for _ in range(30):
        counter, labels, weights, ids = slates(random, rate)
        halves = counter.sums(tally(labels, weights), (ids % 2).astype(np.int64))
        units = counter.units(labels, weights, ids)
        surprises += odds_surprise(halves[..., 0], halves[..., 1], units)[1:11].tolist()
    assert 0.25 < np.mean(surprises) < 0.65
    assert max(surprises) < 8


@pytest.mark.parametrize(
    ("seen", "stands"), [((90, 1000), True), ((9, 100), False), ((45_000, 10**6), False)]
)
def test_a_change_stands_out_only_if_it_is_both_large_and_beyond_chance(seen, stands):
    assert stands_out(np.array(seen), np.array([30_000, 10**6]), np.ones(2), factor=2) == stands


def test_a_restored_window_has_the_newest_examples_and_their_predictions():
    recent = RecentExamples()
    for batch in Traffic(3).batches(30_000, drain=False):
        recent.add(batch.rows(), batch.probabilities[:, None])
    whole = recent.sample()
    restored = RecentExamples.restore(recent.state()).sample()
    [rows] = restored.batches
    assert rows.labels.sum() == 500
    assert np.array_equal(rows.watermarks, column(whole.batches, "watermarks")[-rows.size :])
    assert np.array_equal(restored.predictions, whole.predictions[-rows.size :])
    keys = np.concatenate([each.features.keys for each in whole.batches])
    assert np.array_equal(rows.features.keys, keys[-len(rows.features.keys) :])
