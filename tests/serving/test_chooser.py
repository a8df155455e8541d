"""`Chooser` against plain sorts, and against Thompson sampling written out in NumPy."""

import json
import math

import numpy as np
import pytest

from stream_ftrl import Chooser, StreamFtrlError
from tests.serving.choosing import BIAS, ads, scorer

CONTEXT = {"features": {"site": "a"}}
KNOWN = 1e30  # a precision that leaves no doubt
CLICK = [0.0, 0.4, 0.3, -0.5, 0.5, 0.1], [0, 30, 3, 1, 200, 8]
BUY = [0.2, 0.0, -0.3, 0.4, 0.1, 0.0], [5, 2, 50, 0, 100, 20]
BIDS = 1.0, 1.2, 1.5, 0.9, 1.1, 1.3


@pytest.fixture(scope="module")
def both():
    return Chooser({"click": scorer(*CLICK), "buy": scorer(*BUY, version=9)}, "bid * click * buy")


def frequencies(chooser, count, *request, draws=1500):
    """How often each index was chosen, and the propensities that were given for it."""
    given = {}
    for seed in range(draws):
        choice = chooser.choose(*request, count=count, seed=seed)
        for index, propensity in zip(choice.chosen, choice.propensities, strict=True):
            given.setdefault(index, []).append(propensity)
    return {index: len(each) / draws for index, each in given.items()}, given


def test_without_exploration_it_is_a_stable_sort():
    rng = np.random.default_rng(0)
    click, buy = (scorer(rng.integers(2, size=60), np.zeros(60)) for _ in range(2))
    bids = rng.integers(-1, 3, 60).tolist()
    chooser = Chooser({"click": click, "buy": buy}, "bid * click * buy")
    choice = chooser.choose(CONTEXT, ads(*bids), count=50, explore=False)
    clicks, buys = (each.rank(CONTEXT, ads(*bids)).tolist() for each in (click, buy))
    scores = [bid * p * q for bid, p, q in zip(bids, clicks, buys, strict=True)]
    assert choice.scores.tolist() == scores
    assert choice.chosen == sorted(range(60), key=lambda index: -scores[index])[:50]
    assert choice.propensities == [1] * 50
    assert not choice.changed
    drawn = chooser.choose(CONTEXT, ads(*bids), count=50, seed=1)
    assert drawn.changed
    assert drawn.scores.tolist() == scores
    assert drawn.predictions["click"].tolist() == clicks


@pytest.mark.parametrize("count", [1, 3])
def test_propensities_match_the_frequencies_of_repeated_draws(both, count):
    rng, scores = np.random.default_rng(1), np.array(BIDS)
    for logits, precisions in (CLICK, BUY):
        drawn = BIAS + rng.normal(logits, (1 + 4 * np.array(precisions)) ** -0.5, (200_000, 6))
        scores = scores / (1 + np.exp(-drawn))
    exact = np.bincount(np.argsort(-scores)[:, :count].ravel()) / len(scores)
    seen, given = frequencies(both, count, CONTEXT, ads(*BIDS))
    for index, chance in enumerate(exact):
        assert seen[index] == pytest.approx(chance, abs=0.035)
        assert np.mean(given[index]) == pytest.approx(chance, abs=0.004)
        assert np.std(given[index]) < 0.02


@pytest.mark.parametrize(("count", "uniform"), [(3, 0), (3, 0.3), (6, 0.3)])
def test_the_propensities_of_places_match_the_frequencies_too(count, uniform):
    logits, precisions = CLICK
    rng = np.random.default_rng(1)
    drawn = BIAS + rng.normal(logits, (1 + 4 * np.array(precisions)) ** -0.5, (200_000, 6))
    order = np.argsort(-np.array(BIDS) / (1 + np.exp(-drawn)))[:, :count]
    exact = (1 - uniform) * np.eye(6)[order].mean(axis=0) + uniform / 6  # by place and candidate
    chooser = Chooser({"click": scorer(*CLICK)}, "bid * click", uniform)
    seen = np.zeros_like(exact)
    errors = []
    for seed in range(1000):
        choice = chooser.choose(CONTEXT, ads(*BIDS), count, seed=seed)
        seen[range(count), choice.chosen] += 1 / 1000
        errors.append(choice.place_propensities - exact[range(count), choice.chosen])
        assert choice.propensities == pytest.approx(exact.sum(axis=0)[choice.chosen], abs=0.07)
    assert seen == pytest.approx(exact, abs=0.05)
    assert np.mean(errors, axis=0) == pytest.approx(0, abs=0.002)
    assert np.std(errors) < 0.015


def test_a_uniform_share_gives_every_valid_candidate_a_chance():
    chooser = Chooser({"p": scorer([1, 0, 0, 0, 0])}, "bid * p", uniform=0.2)
    seen, given = frequencies(chooser, 1, CONTEXT, ads(1, 1, 1, 1, None), draws=600)
    exact = {0: 0.85, 1: 0.05, 2: 0.05, 3: 0.05}
    assert {index: each[0] for index, each in given.items()} == pytest.approx(exact)
    assert seen == pytest.approx(exact, abs=0.04)
    assert chooser.choose(CONTEXT, ads(1, 1), explore=False).propensities == [1]
    for wrong in (-0.1, 5, math.nan, "0.1"):
        with pytest.raises(StreamFtrlError, match="uniform must be a share"):
            Chooser({"p": scorer([0])}, uniform=wrong)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_ties_go_to_the_earlier_index_in_the_propensities_too(count):
    # Four bids of 0 always tie, and the fifth score is above them half of the time.
    chooser = Chooser({"p": scorer([0] * 5, [0] * 5)}, f"bid * (p - {1 / (1 + math.exp(-BIAS))})")
    _, given = frequencies(chooser, count, CONTEXT, ads(0, 0, 0, 0, 1), draws=30)
    expected = dict.fromkeys(range(count), 1.0) | {count - 1: 0.5, 4: 0.5}
    assert {index: each[0] for index, each in given.items()} == pytest.approx(expected, abs=0.002)


def test_a_long_shot_has_a_propensity_above_zero():
    chooser = Chooser({"p": scorer([3.5] + [0] * 500, [KNOWN] + [0] * 500)})
    _, given = frequencies(chooser, 1, CONTEXT, ads(*[1] * 501), draws=60)
    rare = [each[0] for index, each in given.items() if index]
    assert rare
    assert all(0 < propensity < 0.002 for propensity in rare)


def test_a_large_constant_does_not_round_the_draws_away():
    models = {"click": scorer(*CLICK)}
    plain, raised = (
        Chooser(models, score).choose(CONTEXT, ads(*BIDS), seed=3)
        for score in (None, "1e9 + click")
    )
    assert raised.chosen == plain.chosen
    assert raised.propensities == pytest.approx(plain.propensities, abs=1e-3)


def test_a_seed_repeats_the_answer(both):
    def answer(seed):
        choice = both.choose(CONTEXT, ads(*BIDS), 3, seed=seed)
        return *choice.chosen, *choice.propensities

    assert answer(-5) == answer(-5)
    assert len({answer(None) for _ in range(5)}) > 1
    assert both.choose(CONTEXT, []).versions == {"click": 7, "buy": 9}


@pytest.mark.parametrize("candidate", [{}, {"site": "a"}], ids=["apart", "merged"])
def test_the_contexts_values_get_no_draw(candidate):
    cross = {"kind": "cross", "of": ["site", "hour"], "explore": True}
    model = scorer([0, 0.01], features={"site": {"explore": True}, "both": cross})
    candidates = [{"features": candidate | {"ad": ad}} for ad in range(2)]
    context = {"features": {"site": "a", "hour": 3}}
    assert frequencies(Chooser({"p": model}), 1, context, candidates, draws=20)[1] == {1: [1] * 20}


def test_merged_candidates_and_slates_get_the_same_draws():
    options = {"field": "i.ad", "features": {"site": {"explore": True}}}
    models = {"click": scorer(*CLICK, **options, each="features.i"), "buy": scorer(*BUY, **options)}
    items = [{"ad": ad, "bid": bid} for ad, bid in enumerate(BIDS)]
    chooser = Chooser(models, "i.bid * click * buy")
    apart = chooser.choose(CONTEXT, [{"features": {"i": item}} for item in items], 2, seed=4)
    merged = [{"features": {"site": "a", "i": item}} for item in items]
    assert not apart.errors
    assert apart.propensities[0] < 1
    for request in (CONTEXT, merged), ({"features": {"site": "a", "i": items}}, None):
        choice = chooser.choose(*request, count=2, seed=4)
        assert choice.chosen == apart.chosen
        assert choice.scores == pytest.approx(apart.scores)
        assert choice.propensities == pytest.approx(apart.propensities)
    one = Chooser({"click": models["click"]}, "bid * click")
    choice = one.choose(CONTEXT, [{"features": {"i": items[2:3]}}, {"features": {"i": items}}])
    assert choice.scores[0] == pytest.approx(BIDS[2] * apart.predictions["click"][2])
    assert choice.errors == {1: "it is a slate of 6 items"}


def test_a_number_comes_from_the_candidate_or_else_the_context():
    chooser = Chooser({"p": scorer([0])}, "deal.bid + 0 * p")
    candidates = [
        {"deal": {"bid": 1}, "features": {"ad": 0, "deal": {"bid": 9}}},
        {"features": {"ad": 0, "deal": {"bid": 2.5}}},
        {"deal.bid": "3e-2", "features": {"ad": 0}},
        {"deal": {}, "features": {"ad": 0}},
    ]
    for context in ({"deal": {"bid": 4}} | CONTEXT, {"features": {"deal": {"bid": 4}}}):
        assert chooser.choose(context, candidates).scores.tolist() == [1, 2.5, 0.03, 4]


@pytest.mark.parametrize("explore", [True, False])
def test_a_bad_candidate_gets_a_reason_and_is_never_chosen(explore):
    chooser = Chooser({"click": scorer(*CLICK), "buy": scorer(*BUY)}, "click * buy / bid")
    bids = "null", "NaN", "1e999", '"high"', '""', "true", "[1]", "0", "-1"
    candidates = [f'{{"bid": {bid}, "features": {{"ad": 1}}}}' for bid in bids]
    candidates += [json.dumps({"features": {"ad": 1}}), "7"]
    choice = chooser.choose(CONTEXT, candidates, count=5, explore=explore)
    assert (choice.chosen, choice.propensities) == ([8], [1])
    assert choice.errors == {
        **dict.fromkeys([0, 1], "its 'bid' is null or not finite"),
        2: "its 'bid' is not finite",
        **dict.fromkeys([3, 4, 5, 6], "its 'bid' is not a number"),
        7: "its score is not finite",
        9: "it has no 'bid', which the score needs",
        10: "click: the record is not one JSON object",
    }
    assert np.flatnonzero(np.isnan(choice.scores)).tolist() == list(choice.errors)
    assert choice.predictions["click"][9] > 0


@pytest.mark.parametrize("wrong", [{"count": 0}, {"count": 1.5}, {"seed": "a"}, {"context": "[]"}])
def test_wrong_arguments_are_refused(both, wrong):
    with pytest.raises(StreamFtrlError, match=next(iter(wrong))):
        both.choose(**{"context": CONTEXT, "candidates": ads(1)} | wrong)
