"""A large context with many candidates: the answers, and the memory that they take."""

import json
import tracemalloc

import numpy as np
import pytest

from stream_ftrl import Chooser
from tests.serving.choosing import scorer

FIELDS, CANDIDATES = {f"f{n}": "a" for n in range(20_000)}, 2000
LOGITS = np.linspace(-1, 1, 7)
EXPECTED = [1 / (1 + np.exp(2 - LOGITS[n % 7])) for n in range(CANDIDATES)]


def ranked(model, context, candidate):
    """Fails if Python and NumPy held 200 MB. A copy of the context for each candidate is 500."""
    context, candidates = json.dumps(context), [json.dumps(candidate(n)) for n in range(CANDIDATES)]
    model.rank(context, candidates[:8])  # compiles
    tracemalloc.start()
    try:
        ranking = model.rank(context, candidates)
        assert tracemalloc.get_traced_memory()[1] < 200e6
    finally:
        tracemalloc.stop()
    return ranking


@pytest.mark.parametrize(
    ("context", "candidate"),
    [
        ({"features": FIELDS}, lambda n: {"features": {"ad": n % 7}}),
        ({"features": FIELDS | {"é": 1}}, lambda n: {"features": {"ad": n % 7}}),
        ({"user": FIELDS}, lambda n: {"features": {"ad": n % 7}}),
        (FIELDS | {"site": "a"}, lambda n: {"ad": n % 7}),
    ],
    ids=["apart", "an escape", "no features", "flat"],
)
def test_candidates_that_only_add_to_the_context_are_all_scored(context, candidate):
    assert ranked(scorer(LOGITS), context, candidate).tolist() == pytest.approx(EXPECTED)


@pytest.mark.parametrize(
    ("options", "context", "candidate"),
    [
        ({}, {"ad": 0}, lambda n: {"ad": n % 7}),
        ({}, {}, lambda n: {"ad": n % 7, f"f{n}": None}),
        ({"field": "i.ad", "each": "features.i"}, {}, lambda n: {"i": [{"ad": n % 7}]}),
    ],
    ids=["one member", "one each", "slates of one item"],
)
def test_candidates_that_need_a_copy_of_it_are_scored_up_to_the_cap(options, context, candidate):
    model = scorer(LOGITS, **options)
    ranking = ranked(model, {"features": FIELDS | context}, lambda n: {"features": candidate(n)})
    scored = min(ranking.errors)
    assert 16 * 2**20 < scored * len(json.dumps(FIELDS)) < 32 * 2**20
    assert ranking[:scored].tolist() == pytest.approx(EXPECTED[:scored])
    assert np.isnan(ranking[scored:]).all()
    assert all("copy of so large a context" in cause for cause in ranking.errors.values())


@pytest.mark.parametrize(
    ("options", "candidate", "first", "last"),
    [
        ({"features": {"*": {}}}, {"f0": 1}, "more than 4096 features", "more than 4096 features"),
        ({}, {"ad": [{}]}, "does not fit its kind", "copy of so large a context"),
        ({}, {"f0": 1}, "(it has 'f0', 'f1', 'f2')", "copy of so large a context"),
        ({"each": "features.ad"}, {"ad": [1] * 60}, "a slate of 60", "copy of so large a context"),
    ],
    ids=["too many features", "malformed", "unread", "slates"],
)
def test_bad_candidates_get_reasons(options, candidate, first, last):
    model = scorer(LOGITS, **options)
    ranking = ranked(model, {"features": FIELDS}, lambda _: {"features": candidate})
    assert np.isnan(ranking).all()
    assert first in ranking.errors[0]
    assert last in ranking.errors[CANDIDATES - 1]


def test_a_long_name_is_not_repeated_for_each_field_within_it():
    context = {"features": {"n" * 50_000: dict.fromkeys(list(FIELDS)[:5000], 1)}}
    ranking = ranked(scorer(LOGITS), context, lambda n: {"features": {"ad": n}})
    assert "name over 1024 bytes" in ranking.errors[0]


def test_merged_candidates_explore_as_those_apart_do():
    chooser = Chooser({"m": scorer(LOGITS, evidence=range(7))})
    candidates = [{"features": {"ad": n}} for n in range(7)]
    apart = chooser.choose({"features": {"site": "a"}}, candidates, count=3, seed=1)
    merged = chooser.choose({"features": {"site": "a", "ad": "x"}}, candidates, count=3, seed=1)
    assert min(apart.propensities) < 1
    assert (merged.chosen, merged.propensities) == (apart.chosen, apart.propensities)
