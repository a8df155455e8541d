"""What the trainer publishes for exploration, and what comes of it. All traffic is simulated."""

import numpy as np
import pandas as pd
import pytest

import stream_ftrl
from tests.serving.market import Market, launch, share_of_best


def published_precisions(negative_rate):
    """Of ads that are clicked 2% and 30% of the time, with what one would know without sampling."""
    rng, rates, sizes = np.random.default_rng(0), np.array([0.02, 0.3]), np.array([90_000, 10_000])
    ads = rng.permutation(np.repeat([0, 1], sizes))
    settings = {
        "name": "x",
        "features": {"ad": {"explore": True}},
        "sampling": {"negative_rate": negative_rate},
    }
    frame = pd.DataFrame({"ad": ads, "click": rng.random(len(ads)) < rates[ads]})
    scorer = stream_ftrl.fit(settings, frame, label="click", served=False).scorer
    weights = scorer._source.model.weights
    by_rate = weights.served_linear(weights.evidence.keys).argsort()
    return weights.evidence.values[by_rate, 0], rates, sizes


@pytest.mark.parametrize("negative_rate", [1, 0.05])
def test_the_published_precision_is_that_of_the_log_odds_of_the_kept_examples(negative_rate):
    published, rates, sizes = published_precisions(negative_rate)
    variances = 1 / (sizes * rates) + (1 / negative_rate) / (sizes * (1 - rates))
    assert np.all(published < 1.25 / variances)
    assert np.all(published > 0.5 / variances)


def test_early_labels_count_before_any_exact_one():
    market = Market("explore", 30, 0.05)
    for _ in range(40):
        market.minute(2000, 30)
    market.replace([0])
    assert market.version().weights.evidence.look_up(market.keys[:1]) == 0
    assert np.any(market.minute(2000, 30).shown == 0)
    assert market.version().weights.evidence.look_up(market.keys[:1]) > 0
    assert market.learner.model.linear_of(market.keys[:1])["n"] == 0


@pytest.mark.parametrize(("negative_rate", "seed"), [(1, 3), (0.1, 4)])
def test_a_good_newcomer_is_found_though_its_clicks_are_slow(negative_rate, seed):
    assert launch("explore", 2, negative_rate, seed)[-5:].mean() > 0.9


def test_a_plain_ranking_never_shows_it():
    assert not launch("plain", 2, minutes=10).any()


def test_a_bad_newcomer_gets_under_1_percent_of_the_traffic():
    assert 0 < launch("explore", 0.2, seed=4).mean() < 0.01


def test_among_ads_that_come_and_go_it_earns_more_than_without():
    explore, plain = (share_of_best(policy, 0.05, 1, 0, hours=3) for policy in ("explore", "plain"))
    assert explore > plain
