"""Bare items, flat rows, and requests that only some of several models read."""

import gc
import json
import math
import subprocess
import weakref

import numpy as np
import pandas as pd
import pytest

from stream_ftrl import Chooser, Scorer, StreamFtrlError, fit
from stream_ftrl.serving.scorer import source_of
from tests.harness import cli
from tests.serving.choosing import BIAS, scorer

LOGITS = [0.0, 1.0, -1.0]
CHANCES = [1 / (1 + math.exp(-BIAS - logit)) for logit in LOGITS]


@pytest.mark.parametrize(
    ("events", "field", "context", "candidate"),
    [
        ({"each": "items", "path": "$"}, "items.ad", {"site": "a"}, lambda n: {"ad": n}),
        ({"each": "a.items", "path": "$"}, "a.items.ad", {"a": {}}, lambda n: {"ad": n}),
        ({"each": "items", "path": "$"}, "items", {"site": "a"}, lambda n: n),
        ({"each": "items", "path": "$"}, "items", {"site": "a"}, str),
        ({"each": "items", "path": "$"}, "items.ad", {}, lambda n: {"items.ad": n}),
        ({"each": "items", "path": "$"}, "ad", {"items": {}}, lambda n: {"ad": n}),
        ({"each": "features.i"}, "i.ad", {"features": {"site": "a"}}, lambda n: {"ad": n}),
        ({"each": "features.i"}, "i.ad", {"site": "a"}, lambda n: {"i": {"ad": n}}),
        ({"each": "ads", "path": "ads"}, "ad", {"page": 1}, lambda n: {"ad": n}),
        ({"each": "ads", "path": "ads.f"}, "ad", {"page": 1}, lambda n: {"f": {"ad": n}}),
        ({}, "ad", {"site": "a"}, lambda n: {"ad": n}),
        ({}, "ad", {"bid": 1}, lambda n: {"features": {"ad": n}}),
        ({}, "ad.id", {}, lambda n: {"ad": {"id": n}}),
    ],
)
def test_a_candidate_may_lack_what_the_log_has_around_it(events, field, context, candidate):
    model = scorer(LOGITS, field=field, **events)
    ranking = model.rank(context, [candidate(n) for n in range(3)])
    assert ranking.tolist() == pytest.approx(CHANCES)


def test_a_plain_value_is_no_item_where_items_are_objects():
    model = scorer(LOGITS, field="items.ad", path="$", each="items")
    assert list(model.rank({"site": "a"}, [1, {"ad": 1}, None]).errors) == [0, 2]


def test_a_model_that_has_served_is_freed_without_waiting_for_the_collector():
    model = scorer(LOGITS)
    model.rank({"site": "a"}, [{"ad": 1}])  # compiling makes cycles of its own
    model = scorer(LOGITS)
    gc.disable()
    try:
        model.rank({"site": "a"}, [{"ad": 1}])
        served = weakref.ref(source_of(model).model)
        del model
        assert served() is None
    finally:
        gc.enable()


def test_a_bare_item_has_its_bid():
    model = scorer(LOGITS, field="items.ad", path="$", each="items")
    ads = [{"ad": 1, "bid": 1}, {"ad": 2, "bid": 9}]
    choice = Chooser({"click": model}, "bid * click").choose({"site": "a"}, ads)
    assert choice.scores.tolist() == pytest.approx([CHANCES[1], 9 * CHANCES[2]])


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    site = random.integers(3, size=6000)
    ad = random.integers(3, size=6000)
    clicks = random.random(6000) < 0.05 * (1 + site) * (1 + ad)
    return pd.DataFrame({"site": site, "ad": ad, "click": clicks})


@pytest.mark.parametrize("extra_fields", [None, 0, 300], ids=["listed", "all", "too many to list"])
def test_a_scorer_from_a_flat_table_takes_its_rows_as_dicts(table, extra_fields):
    features = {"site": "category", "ad": "category"} if extra_fields is None else {"*": "category"}
    table = table.join(pd.DataFrame({f"f{n}": 1 for n in range(extra_fields or 0)}, table.index))
    settings = {"name": "m", "features": features, "model": {"memory_budget": "64MiB"}}
    model = fit(settings, table, label="click").scorer
    expected = model.predict_batch(table)
    assert expected.max() > 3 * expected.min()
    rows = table.to_dict("records")
    assert model.predict_batch(rows).tolist() == expected.tolist()
    assert model.predict(json.dumps(rows[0])) == expected[0]
    assert model.explain(rows[0]) == model.explain(table[:1])

    context = {name: value for name, value in rows[0].items() if name != "ad"}
    ads = [{"ad": rows[0]["ad"]}]
    for candidates in (ads, pd.DataFrame(ads), [{"features": ads[0]}]):
        assert model.rank(context, candidates)[0] == pytest.approx(expected[0])
    with pytest.raises(StreamFtrlError, match="holds the features is missing"):
        model.predict({"impression_id": 1, "feature": rows[0]})


@pytest.mark.parametrize(
    "wrap", [lambda fields: {"features": fields}, dict], ids=["nested", "flat"]
)
@pytest.mark.parametrize("optional", ["age", "brand"])
def test_an_optional_field_of_one_model_costs_no_candidate(optional, wrap):
    chooser = Chooser(
        {"click": scorer(LOGITS), "buy": scorer(LOGITS, field=optional)}, "bid * click * buy"
    )
    ads = [wrap({"ad": 0, "brand": 1}) | {"bid": 1}, wrap({"ad": 0}) | {"bid": 9}]
    for context in (wrap({"site": "a"}), {}):
        choice = chooser.choose(context, ads)
        assert (choice.chosen, choice.errors) == ([1], {})
        assert choice.scores[1] == pytest.approx(9 * CHANCES[0] ** 2)


def test_a_flat_request_needs_no_field_of_one_of_the_models():
    buy = scorer(LOGITS, field="age", features={"site": {"kind": "ignore"}})
    chooser = Chooser({"click": scorer(LOGITS), "buy": buy}, "bid * click * buy")
    choice = chooser.choose({"site": "a", "bid": 1}, [{"ad": 0, "bid": 9}, {"ad": 1}])
    assert choice.scores.tolist() == pytest.approx([9 * CHANCES[0] ** 2, CHANCES[1] * CHANCES[0]])
    assert chooser.choose({"ad": 0, "bid": 9}).scores[0] == choice.scores[0]


def test_a_table_may_hold_bare_items():
    features = {"ad": {}, "items.price": {"kind": "number"}}
    model = scorer(LOGITS, field="items.ad", features=features, each="features.items")
    ranking = model.rank({"site": "a"}, pd.DataFrame({"ad": [0, 1, 2], "note": "x"}))
    assert ranking.tolist() == pytest.approx(CHANCES)


def test_a_bid_or_an_id_in_a_flat_row_is_no_feature_under_the_star(table, java_scorer, tmp_path):
    table = table.assign(click=table["click"] | (table["site"] == table["ad"]))
    table.to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "m.yaml").write_text('{name: m, features: {"*": category}}')
    weights = tmp_path / "weights"
    cli(
        "fit",
        "-c",
        tmp_path / "m.yaml",
        tmp_path / "log.csv",
        "--label",
        "click",
        "--weights-out",
        weights,
    )
    model = Scorer.load(weights)
    expected = model.predict({"features": {"site": 1, "ad": 1}})
    assert model.predict({"features": {"site": 1, "ad": 1, "bid": 2}}) < expected - 0.01

    row = {"impression_id": 7, "site": 1, "o": {"x": "a", "y": [1]}, "ad": 1, "bid": 2}
    assert model.predict(json.dumps(row, indent=1)) == expected
    request = {"context": {"site": 1, "request_id": "r"}, "candidates": [{"bid": 2, "ad": 1}]}
    assert model.rank(**request)[0] == pytest.approx(expected)
    java = subprocess.check_output(
        [*java_scorer, "--rank", weights], input=json.dumps(request), text=True
    )
    assert json.loads(java)["predictions"] == [pytest.approx(expected, abs=1e-6)]
    line = cli("score", "--weights", weights, stdin=json.dumps(row)).stdout
    assert json.loads(line) == {"impression_id": 7, "prediction": expected}


def test_only_what_no_model_reads_is_refused():
    chooser = Chooser({"click": scorer(LOGITS), "buy": scorer(LOGITS, field="age")}, "click * buy")
    candidates = [{"features": fields} for fields in ({"Ad": 1}, {"age": 1}, {"ad": 2})]
    choice = chooser.choose({"features": {"site": "a"}}, candidates)
    assert choice.errors == {0: "click: none of its fields is a feature of the model (it has 'Ad')"}
    assert np.isnan([each[0] for each in choice.predictions.values()]).all()
    assert chooser.choose(candidates[2]).chosen == [0]
    assert chooser.choose(candidates[0]).chosen == []
