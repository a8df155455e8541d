"""A large context with many candidates: the answers, and the memory that they take."""

import json
import tracemalloc

import numpy as np
import pytest

from stream_ftrl import Chooser
from stream_ftrl.serving import served_model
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
        ({"features": FIELDS | {"ad": 0}}, lambda n: {"features": {"ad": n % 7}}),
        ({"features": FIELDS}, lambda n: {"features": {"ad": n % 7, f"f{n}": None}}),
        ({"features": FIELDS | {"é": 1}}, lambda n: {"features": {"ad": n % 7}}),
        ({"user": FIELDS}, lambda n: {"features": {"ad": n % 7}}),
        (
            {"features": {"ad": 0}, "user": FIELDS},
            lambda n: {"features": {"ad": n % 7}} | ({"user": 1} if n % 2 else {}),
        ),
        ({"features": FIELDS | {"ad": 0}}, lambda n: {"features": {"ad": n % 7}} if n % 7 else {}),
    ],
    ids=["one member", "one each", "an escape", "no features", "a large member", "empty"],
)
def test_candidates_that_touch_the_context_are_scored(context, candidate):
    assert ranked(scorer(LOGITS), context, candidate).tolist() == pytest.approx(EXPECTED)


def test_slates_of_one_item_are_scored():
    model = scorer(LOGITS, field="i.ad", each="features.i")
    ranking = ranked(model, {"features": FIELDS}, lambda n: {"features": {"i": [{"ad": n % 7}]}})
    assert ranking.tolist() == pytest.approx(EXPECTED)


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


def test_batches_explore_as_merged_events_do(monkeypatch):
    chooser = Chooser({"m": scorer(LOGITS, evidence=range(7))})
    request = {"features": {"site": "a", "ad": 3}}, [{"features": {"ad": n}} for n in range(7)]
    whole = chooser.choose(*request, count=3, seed=1)
    monkeypatch.setattr(served_model, "_CHEAP_BYTES", 0)
    apart = chooser.choose(*request, count=3, seed=1)
    assert min(whole.propensities) < 1
    assert (apart.chosen, apart.propensities) == (whole.chosen, whole.propensities)
