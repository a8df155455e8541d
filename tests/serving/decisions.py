"""A simulated ad market whose click rates are known, and the decisions that are logged in it."""

from functools import cache

import numpy as np
import pyarrow as pa

from stream_ftrl import Chooser, fit

SITES = 6
ADS = 40
CANDIDATES = 10
REQUESTS = 500
ATTENTION = np.array([1.0, 0.6, 0.35])
"""By what factor each place of a slate lowers the click rate."""

_rng = np.random.default_rng(0)
_logits = -2 + _rng.normal(0, 0.4, ADS) + _rng.normal(0, 0.3, (SITES, ADS))
RATES = 1 / (1 + np.exp(-_logits - _rng.normal(0, 0.4, (SITES, 1))))
SITE_OF = _rng.choice(SITES, REQUESTS, p=np.arange(1, SITES + 1) / 21)
ADS_OF = np.array([_rng.choice(ADS, CANDIDATES, replace=False) for _ in range(REQUESTS)])
TRUE_RATES = RATES[SITE_OF[:, None], ADS_OF]
"""By request and candidate, at the first place."""


@cache
def request(number):
    return {
        "context": {"features": {"site": int(SITE_OF[number])}},
        "candidates": [{"features": {"ad": ad}} for ad in ADS_OF[number].tolist()],
    }


@cache
def learnt(impressions, knows_sites=False):
    """Return a model of so many random impressions. One that knows sites has their own tastes."""
    rng = np.random.default_rng(impressions)
    sites, ads = rng.integers(SITES, size=impressions), rng.integers(ADS, size=impressions)
    table = pa.table(
        {"site": sites, "ad": ads, "click": rng.random(impressions) < RATES[sites, ads]}
    )
    features = {"site": "category", "ad": {"explore": True}}
    if knows_sites:
        features["taste"] = {"kind": "cross", "of": ["site", "ad"]}
    settings = {"name": "click", "features": features, "model": {"factors": 0}}
    return fit(settings, table, label="click", served=False).scorer


def chooser(*arguments, uniform=0.0, **options):
    return Chooser({"click": learnt(*arguments, **options)}, uniform=uniform)


def predictions(scorer):
    """Return a model's predictions by request and candidate."""
    return np.array([scorer.rank(**request(number)) for number in range(REQUESTS)])


def true_value(policy, count, explore=False, repeats=1):
    """Return the clicks that a chooser earns for a request, on average."""
    total = 0.0
    for seed in range(repeats * REQUESTS):
        number = seed % REQUESTS
        chosen = policy.choose(**request(number), count=count, explore=explore, seed=seed).chosen
        total += TRUE_RATES[number, chosen] @ ATTENTION[:count]
    return total / (repeats * REQUESTS)


def closed_loop(policy, size, count, seed):
    """Return the decisions of a chooser that explores, each with the clicks that it got."""
    rng = np.random.default_rng(seed)
    decisions = []
    for number in rng.integers(REQUESTS, size=size).tolist():
        choice = policy.choose(**request(number), count=count, seed=rng.integers(2**62))
        rates = TRUE_RATES[number, choice.chosen] * ATTENTION[:count]
        answer = {
            "chosen": choice.chosen,
            "propensities": choice.propensities,
            "place_propensities": choice.place_propensities,
            "rewards": (rng.random(count) < rates).astype(int).tolist(),
        }
        decisions.append(request(number) | answer | {"request": number})
    return decisions
