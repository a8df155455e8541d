"""`rank` against `predict` on events that plain Python has merged."""

import json
import math
import random

import numpy as np
import pytest

from stream_ftrl import Scorer, StreamFtrlError
from stream_ftrl.batches import Weights
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.snapshots.weights.file import Header, Version
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from tests.events.reference import records
from tests.serving.choosing import plain_predictions

FEATURES = {
    "*": "category",
    "n": "number",
    "b": {"kind": "category", "linear_only": True},
    "ab": {"kind": "cross", "of": ["a", "b"]},
    "deep": {"kind": "cross", "of": ["a", "o.o.a"]},
    "t.0": "category",
}


def some_object(rng, depth=0):
    values = {
        "o": lambda: some_object(rng, depth + 1) if depth < 2 else 1,
        "n": lambda: rng.choice([0, 2, -0.5, None]),
    }
    plain = ["x", "y", 7, None] * 8 + [["x", "y"], [], [{}], {}]
    names = rng.sample(["a", "b", "c", "d", "e", "n", "o", "o", "t", "o.a", "é"], rng.randint(0, 3))
    return {name: values[name]() if name in values else rng.choice(plain) for name in names}


def merge(context, candidate):
    if not (isinstance(context, dict) and isinstance(candidate, dict)):
        return candidate
    return context | {name: merge(context.get(name), value) for name, value in candidate.items()}


def scorer_knowing(events, **tree):
    settings = build_settings({"name": "m", "features": FEATURES, **tree})
    keys = np.unique(Hasher(FeatureSpec.of(settings)).hash(records(*events).values)[0].keys)
    values = np.random.default_rng(0).normal(0, 0.5, (len(keys), 5)).astype(np.float32)
    weights = Weights(-1.0, keys, values[:, 0].copy(), keys, values[:, 1:].copy())
    return Scorer(Version(Header.of(settings, 7, None, 0, 0), SortedWeights.of(weights)))


def prediction_or_nan(scorer, event):
    try:
        return scorer.predict(event)
    except StreamFtrlError:
        return math.nan


@pytest.mark.parametrize("spell", [dict, json.dumps])
def test_rank_equals_predict_on_the_merged_events(spell):
    rng = random.Random(0)
    requests = [
        [{"features": some_object(rng)} if rng.random() < 0.95 else {} for _ in range(20)]
        for _ in range(300)
    ]
    wholes = [[merge(context, each) for each in candidates] for context, *candidates in requests]
    scorer, bad = scorer_knowing([event for events in wholes for event in events]), 0
    for (context, *candidates), events in zip(requests, wholes, strict=True):
        ranking = scorer.rank(spell(context), map(spell, candidates))
        expected = [prediction_or_nan(scorer, event) for event in events]
        assert ranking.tolist() == pytest.approx(expected, abs=1e-9, nan_ok=True)
        assert sorted(ranking.errors) == np.flatnonzero(np.isnan(expected)).tolist()
        bad += len(ranking.errors)
    assert 50 < bad < 3000


@pytest.mark.parametrize("wrap", [dict, lambda flat: {"features": flat}], ids=["flat", "whole"])
def test_many_requests_at_once_get_what_each_gets_alone(wrap):
    rng = random.Random(1)
    objects = [[some_object(rng) for _ in range(rng.randint(1, 4))] for _ in range(1000)]
    scorer = scorer_knowing([{"features": each} for request in objects for each in request])
    requests = [(wrap(context), list(map(wrap, candidates))) for context, *candidates in objects]
    together = plain_predictions(scorer, requests)
    alone = [scorer.rank(*request).tolist() for request in requests]
    assert [each or own for each, own in zip(together, alone, strict=True)] == alone
    assert 100 < sum(map(bool, together)) < 900


def test_bad_candidates_get_reasons_and_the_others_are_answered():
    context, valid = {"features": {"a": "x"}}, {"features": {"b": "y"}}
    scorer = scorer_knowing([merge(context, valid)])
    ranking = scorer.rank(context, [{"features": {"n": "many"}}, valid, "[", {"a": object()}])
    assert ranking[1] == pytest.approx(scorer.predict(merge(context, valid)))
    assert list(ranking.errors) == [0, 2, 3]
    assert "'features.n' is text" in ranking.errors[0]
    assert ranking.version == 7
    assert len(scorer.rank(context, [])) == 0
    with pytest.raises(StreamFtrlError, match="context is not a JSON object"):
        scorer.rank("[]", [valid])


def test_a_slate_is_scored_as_it_is_logged():
    context, items = {"features": {"a": "x"}}, [{"features": {"i": {"sku": n}}} for n in (1, 2)]
    events = [merge(context, item) for item in items]
    scorer = scorer_knowing(events, impressions={"each": "features.i"})
    slate = {"features": {"a": "x", "i": [{"sku": 1}, {"sku": [{}]}, {"sku": 2}]}}
    first, second = scorer.predict_batch(events)
    assert scorer.rank(slate).tolist() == pytest.approx([first, math.nan, second], nan_ok=True)
    ranking = scorer.rank(context, [*items, slate])
    assert ranking[:2].tolist() == pytest.approx([first, second])
    assert list(ranking.errors) == [2]


def test_a_candidate_that_is_no_slate_of_one_item_gets_a_reason():
    context, valid = {"features": {"a": "x"}}, {"features": {"i": ["p"]}}
    scorer = scorer_knowing(
        [{"features": {"a": "x", "i": "p"}}], impressions={"each": "features.i"}
    )
    slates = [{"features": {"i": ["p"] * size}} for size in (0, 1001, 2)]
    ranking = scorer.rank(context, [*slates, valid])
    expected = [math.nan] * 3 + [scorer.predict(merge(context, valid))]
    assert ranking.tolist() == pytest.approx(expected, nan_ok=True)
    for place, cause in enumerate(["is empty", "more than 1000 items", "a slate of 2 items"]):
        assert cause in ranking.errors[place]


def test_an_item_that_is_a_list_is_not_split_again():
    slate = {"features": {"i": [["p", "q"], ["q"], []]}}
    scorer = scorer_knowing([{"features": {"i": ["p", "q"]}}], impressions={"each": "features.i"})
    assert scorer.rank(slate).tolist() == scorer.predict_batch([slate]).tolist()
