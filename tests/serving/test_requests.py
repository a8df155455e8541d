"""What scorers fill in, and what they refuse, in Python, in Java and over HTTP."""

import json
import subprocess

import numpy as np
import pandas as pd
import pytest

from stream_ftrl import Scorer, StreamFtrlError, fit
from tests.serving.server import serving

RATES = np.array([0.4, 0.2, 0.1, 0.05])
PLAIN = {"site": "category", "ad": "category"}
CROSSED = {"site": "category", "pair": {"kind": "cross", "of": ["site", "ad"]}}
CONTEXT, EVENT = {"features": {"site": "a"}}, {"features": {"site": "a", "ad": 1}}


def table(name="position", positions=(1, 2, 3, 4)):
    random, size = np.random.default_rng(0), 6000
    position = np.arange(size) % 4
    columns = {"site": random.choice(["a", "b"], size), "ad": random.integers(3, size=size)}
    clicks = random.random(size) < RATES[position]
    return pd.DataFrame(columns | {name: np.array(positions, object)[position], "click": clicks})


@pytest.fixture
def trained(tmp_path):
    """Fits a scorer, and leaves its weights in the file `weights`."""

    def scorer(features, rows, /, **impressions):
        settings = {"name": "m", "features": features, "impressions": impressions}
        result = fit(settings | {"model": {"memory_budget": "64MiB"}}, rows, label="click")
        result.scorer.save(tmp_path / "weights")
        return result.scorer

    return scorer


def at(position, name="position"):
    return {"features": EVENT["features"] | {name: position}}


@pytest.mark.parametrize(
    ("name", "entry", "positions"),
    [
        ("row", {"row": "position"}, (0, 1, 2, 3)),
        ("row", {"row": "position"}, (1, 2, 3, 4)),
        ("row", {"row": "position"}, ("top", "upper", "lower", "foot")),
        ("row", {"row": "position", "x": {"kind": "cross", "of": ["row", "site"]}}, (1, 2, 3, 4)),
    ],
)
def test_every_call_fills_in_the_first_position(trained, name, entry, positions):
    scorer = trained(PLAIN | entry, table(name, positions))
    first, last = (scorer.predict(at(position, name)) for position in (positions[0], positions[3]))
    assert (first, last) == pytest.approx((0.4, 0.05), abs=0.07)
    assert scorer.predict(EVENT) == scorer.predict(at(None, name)) == first
    assert scorer.predict_batch(pd.DataFrame([EVENT["features"]])) == [first]
    assert scorer.explain(EVENT) == scorer.explain(at(positions[0], name))
    ranking = scorer.rank(CONTEXT, [{"features": {"ad": 1}}, at(positions[3], name)])
    assert list(ranking) == pytest.approx([first, last])
    below = {"features": {"site": "a", name: positions[3]}}
    assert scorer.rank(below, [{"features": {"ad": 1}}])[0] == pytest.approx(last)


def test_an_occasional_zero_is_not_the_first_position(trained):
    rows = table()
    rows.loc[::101, "position"] = 0
    scorer = trained(PLAIN | {"position": "position"}, rows)
    assert scorer.predict(EVENT) == scorer.predict(at(1))


def test_a_position_is_filled_in_though_its_evidence_has_decayed():
    rows = table()
    rows["timestamp"] = 1_700_000_000_000 + np.arange(len(rows)) * 600_000
    settings = {"name": "m", "features": PLAIN | {"position": "position"}}
    scorer = fit(settings, rows, label="click").scorer
    assert scorer.predict(EVENT) == scorer.predict(at(1))


def test_a_position_is_learnt_as_a_linear_only_category_is(trained):
    old, new = (
        trained(PLAIN | {"row": entry}, table("row")).to_csr()
        for entry in ({"linear_only": True}, "position")
    )
    assert (old[1] != new[1]).nnz == 0


def java_rankings(java_scorer, weights, *requests):
    lines = "".join(json.dumps(each) + "\n" for each in requests)
    out = subprocess.check_output([*java_scorer, "--rank", weights], input=lines, text=True)
    return list(map(json.loads, out.splitlines()))


def assert_same(java, ranking):
    assert list(map(float, java["predictions"])) == pytest.approx(
        list(ranking), abs=1e-6, nan_ok=True
    )
    assert {at: why for at, why in enumerate(java["reasons"]) if why} == ranking.errors


VALID = [
    {"features": {"ad": 1}},
    {"features": {"ad": "new", "note": 1}},
    {"features": {"position": 3}},
    {"features": {"site": None}},
    {},
    {"ad": 1},
]
UNREAD = [{"Ad": 1}, {"features": {"Ad": 1}}, {"features": {"Ad": 1, "position": 2}}]


@pytest.mark.parametrize("features", [PLAIN, CROSSED, {"*": "category"}])
def test_a_candidate_that_is_not_read_gets_a_reason(trained, features, java_scorer, tmp_path):
    cross = {"x": {"kind": "cross", "of": ["site", "position"]}}
    scorer = trained(features | cross | {"position": "position"}, table())
    ranking = scorer.rank(CONTEXT, VALID + UNREAD)
    assert list(np.isnan(ranking)) == [False] * len(VALID) + [True] * len(UNREAD)
    assert list(ranking.errors.values()) == [
        "it has no 'features', the object that holds the features",
        *["none of its fields is a feature of the model (it has 'Ad')"] * 2,
    ]
    with pytest.raises(StreamFtrlError, match=r"event 1: none of its fields .* 'Ad'"):
        scorer.predict_batch([EVENT, UNREAD[1]])
    request = {"context": CONTEXT, "candidates": VALID + UNREAD}
    ranked, alone = java_rankings(java_scorer, tmp_path / "weights", request, UNREAD[1])
    assert_same(ranked, ranking)
    assert_same(alone, scorer.rank(UNREAD[1]))


def test_a_model_of_the_context_alone_asks_nothing_of_candidates(trained):
    scorer = trained({"site": "category"}, table())
    assert scorer.rank(CONTEXT, [{"features": {"ad": 1}}])[0] == scorer.predict(CONTEXT)


def test_the_items_of_slates(trained, java_scorer, tmp_path):
    rows = table("items.$position", (0, 1, 2, 3)).rename(columns={"ad": "items.ad"})
    features = dict.fromkeys(["site", "items.ad", "items.$position"], "category")
    scorer = trained(features, rows, each="items", features="$")
    slate = {"site": "a", "items": [{"ad": 1}, {"ad": 1}, {"Ad": 1}]}
    candidates = [{"items": {"ad": 1}}, {"items": [{"ad": 1}]}, {"ad": 1}, {"items": {"Ad": 1}}]
    candidates += [{"Ad": 1}]
    logged, ranking = scorer.rank(slate), scorer.rank({"site": "a"}, candidates)
    assert list(logged) == pytest.approx([0.4, 0.2, np.nan], abs=0.07, nan_ok=True)
    assert list(ranking) == pytest.approx([logged[0]] * 3 + [np.nan] * 2, nan_ok=True)
    request = {"context": {"site": "a"}, "candidates": candidates}
    rankings = java_rankings(java_scorer, tmp_path / "weights", slate, request)
    assert_same(rankings[0], logged)
    assert_same(rankings[1], ranking)


@pytest.mark.parametrize("features", [PLAIN, CROSSED])
def test_a_table_that_lacks_a_column_is_refused(trained, features):
    scorer = trained(features, rows := table())
    with pytest.raises(StreamFtrlError, match="no column for 'ad'"):
        scorer.predict_batch(rows.rename(columns={"ad": "advert"}))
    capitalised = scorer.predict_batch(rows.rename(columns={"ad": "Ad"}))
    assert capitalised.tolist() == scorer.predict_batch(rows).tolist()
    assert scorer.predict_batch(pd.DataFrame({"site": ["a"], "ad": [None]})) == [
        scorer.predict(CONTEXT)
    ]


def test_over_http(trained, tmp_path):
    trained(PLAIN | {"position": "position"}, table())
    first = pytest.approx(Scorer.load(tmp_path / "weights").predict(at(1)))
    with serving(tmp_path, "--weights", tmp_path / "weights") as server:
        _, ranked = server.post("/v1/rank", {"context": CONTEXT, "candidates": [VALID[0], *UNREAD]})
        assert ranked["predictions"] == [first, None, None, None]
        assert [error["index"] for error in ranked["errors"]] == [1, 2, 3]
        assert server.post("/v1/explain", EVENT)[1]["prediction"] == first
        assert "'Ad'" in server.post("/v1/predict", UNREAD[1])[1]["error"]
