"""`Scorer.effects`, against simulated effects and against scoring changed rows."""

import numpy as np
import pandas as pd
import pytest

import stream_ftrl
from stream_ftrl import Scorer, StreamFtrlError
from tests.serving.test_java import model

FEATURES = {
    "site": "category",
    "tags": "list",
    "price": "number",
    "score": {"kind": "number", "transform": "none"},
    "bid": {"kind": "number", "transform": "log"},
    "user.age": {"kind": "number", "buckets": [18, 35]},
    "slot": {"kind": "category", "linear_only": True},
}
CHOICES = {
    "site": ["news", "Köln", "", 7, None],
    "tags": [["a"], ["a", "b"], ["b", "c", "d"], None],
    "price": [-3, 0, 17, 20, 100, None],
    "score": [0, 0.25, 0.3, 2, None],
    "bid": [15.9, 16, None],
    "user.age": [9, 18, 20, 70, None],
    "slot": [0, 1],
}
RANGES = {
    "price": {-3: "-4..-3", 0: "0", 17: "16..24", 20: "16..24", 100: "96..128"},
    "score": {0: "0", 0.25: "0.25..0.375", 0.3: "0.25..0.375", 2: "2..3"},
    "bid": {15.9: "12..16", 16: "16..24"},
    "user.age": {9: "..18", 18: "18..35", 20: "18..35", 70: "35.."},
}


def lines(columns):
    return {(f, v): (count, effect) for f, v, count, effect in zip(*columns.values(), strict=True)}


def values_of(name, given):
    if given is None or isinstance(given, list):
        return given or [None]
    return [RANGES[name][given] if name in RANGES else str(given)]


@pytest.mark.parametrize("factors", [0, 4])
def test_an_effect_is_what_the_mean_logit_gains_if_every_row_has_the_value(factors):
    random = np.random.default_rng(0)
    rows = [
        {name: each[random.integers(len(each))] for name, each in CHOICES.items()}
        for _ in range(60)
    ]
    scorer = Scorer(model([{"features": row} for row in rows], FEATURES, factors))

    def mean_logit(name, value):
        chances = scorer.predict_batch([row | {name: value} for row in rows])
        return np.log(chances / (1 - chances)).mean()

    expected = {}
    for name in CHOICES:
        logits = np.array([mean_logit(name, row[name]) for row in rows])
        for row, gain in zip(rows, logits - logits.mean(), strict=True):
            for value in values_of(name, row[name]):
                expected.setdefault((name, value), []).append(gain)
    found = lines(scorer.effects(rows))
    assert found == {
        line: (len(gains), pytest.approx(np.mean(gains), abs=1e-5))
        for line, gains in expected.items()
    }
    prices = [value for name, value in found if name == "price"]
    assert prices == ["-4..-3", "0", "16..24", "96..128", None]


def test_simulated_effects_are_found():
    random = np.random.default_rng(0)
    size = 40_000
    site = random.choice(["news", "sport", "games"], size)
    app = random.random(size) < 0.5
    on_sale = random.random(size) < 0.5
    frame = pd.DataFrame(
        {
            "site": site,
            "app": app,
            # It goes with the site and its clicks, and has no effect of its own.
            "theme": np.where(random.random(size) < 0.6, site, "plain"),
            "tags": [["sale" if each else "full", f"t{n % 3}"] for n, each in enumerate(on_sale)],
            "price": random.choice([10, 100, np.nan], size),
        }
    )
    frame.loc[random.random(size) < 0.2, "theme"] = "sport"
    logit = -2 + (site == "sport") * (0.5 + 1.4 * app) + 0.8 * on_sale + 0.9 * frame.price.isna()
    frame["click"] = random.random(size) < 1 / (1 + np.exp(-logit))
    settings = {"name": "x", "features": {"*": "category", "tags": "list", "price": "number"}}
    scorer = stream_ftrl.fit(settings, frame, label="click", served=False).scorer

    table = pd.DataFrame(scorer.effects(frame))
    assert list(table.field.unique()) == ["tags", "price", "app", "site", "theme"]
    found = lines(scorer.effects(frame))
    truth = {
        ("site", "sport"): 0.8,
        ("site", "news"): -0.4,
        ("app", "true"): 0.7 / 3,
        ("theme", "games"): 0,
        ("theme", "sport"): 0,
        ("tags", "sale"): 0.4,
        ("tags", "t1"): 0,
        ("price", "8..12"): -0.3,
        ("price", None): 0.6,
    }
    assert {line: found[line][1] for line in truth} == pytest.approx(truth, abs=0.12)
    assert found["price", None][0] == frame.price.isna().sum()


def test_a_cross_is_named_by_its_parts():
    features = {
        "site": "ignore",
        "price": "number",
        "age": {"kind": "number", "buckets": [18]},
        "all": {"kind": "cross", "of": ["site", "price", "age", "ad.id"]},
    }
    row = {"site": "news", "price": 17, "age": 30, "ad": {"id": 1}}
    rows = [row, row, row | {"ad": {"id": 2}, "age": 3}, row | {"site": None}]
    scorer = Scorer(model([{"features": row} for row in rows], features, factors=0))
    terms = np.array([scorer.explain(row)["fields"].get("all", 0) for row in rows])
    terms -= terms.mean()
    assert [each for each in lines(scorer.effects(rows)).items() if each[0][0] == "all"] == [
        (("all", "news * 16..24 * 18.. * 1"), (2, pytest.approx(terms[0], abs=1e-6))),
        (("all", "news * 16..24 * ..18 * 2"), (1, pytest.approx(terms[2], abs=1e-6))),
        (("all", None), (1, pytest.approx(terms[3], abs=1e-6))),
    ]


def test_a_position_that_is_left_out_is_absent():
    frame = pd.DataFrame({"ad": [1, 2] * 50, "slot": [0, 0, 1, 1] * 25, "click": [1, 0] * 50})
    features = {"ad": {"known_when_scoring": True}, "slot": "position"}
    scorer = stream_ftrl.fit({"name": "x", "features": features}, frame, label="click").scorer
    assert lines(scorer.effects(frame[["ad"]]))["slot", None] == (100, pytest.approx(0))
    assert lines(scorer.effects(frame))["slot", "1"][0] == 50


def test_no_events_empty_events_and_malformed_ones():
    scorer = Scorer(model([{"features": {"price": 1}}], {"price": "number"}))
    assert pd.DataFrame(scorer.effects([])).shape == (0, 4)
    assert lines(scorer.effects([{"features": {}}])) == {("price", None): (1, 0)}
    with pytest.raises(StreamFtrlError, match=r"event 1: .*price"):
        scorer.effects([{"price": 1}, {"price": "dear"}])
