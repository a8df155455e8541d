"""Weights with history, as each way of scoring meets them."""

import math

import numpy as np
import pytest

import stream_ftrl
from stream_ftrl import Chooser, Scorer
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.serving import history
from stream_ftrl.snapshots.weights import file
from tests.history.worlds import CONTEXT, World, settings
from tests.serving.server import serving

TABLE = World(ageing=0.8, moods=1, rows=20_000, days=1, items=300, users=50, visits=100).table()
LAST = TABLE[-40:].to_pylist()
REQUEST = {"features": {name: LAST[0][name] for name in (*CONTEXT, "user")}}
ITEMS = [*(row["item"] for row in LAST), "new", None]
CANDIDATES = [{"features": {"item": item}} for item in ITEMS]
EVENTS = [{"features": REQUEST["features"] | {"item": item}} for item in ITEMS]


@pytest.fixture(scope="module", params=["ids", "a cross too"])
def path(request, tmp_path_factory):
    given = settings()
    given["features"]["item"]["explore"] = True
    if request.param != "ids":
        given["features"]["pair"] = {"kind": "cross", "of": ["user", "item"], "history": True}
    path = tmp_path_factory.mktemp("history") / "weights"
    stream_ftrl.fit(given, TABLE, label="click", time="time").scorer.save(path)
    return path


def test_rank_and_choose_give_the_predictions_of_whole_events(path):
    scorer = Scorer.load(path)
    expected = [scorer.predict(event) for event in EVENTS]
    assert scorer.predict_batch(EVENTS) == pytest.approx(expected, abs=1e-9)
    assert scorer.rank(REQUEST, CANDIDATES) == pytest.approx(expected, abs=1e-6)
    chooser = Chooser({"ctr": scorer})
    assert list(chooser.choose(REQUEST, CANDIDATES, explore=False).chosen) == [np.argmax(expected)]
    assert len({chooser.choose(REQUEST, CANDIDATES, seed=n).chosen[0] for n in range(50)}) > 1


def test_rank_looks_the_user_up_once(path, monkeypatch):
    looked_up = []
    look_up = history._look_up
    monkeypatch.setattr(
        history, "_look_up", lambda *given: looked_up.append(given) or look_up(*given)
    )
    Scorer.load(path).rank(REQUEST, CANDIDATES)
    users = looked_up[-1][-1].values[:, -1]
    assert np.count_nonzero(users) == 1


def test_a_candidate_may_bring_its_own_user(path):
    scorer = Scorer.load(path)
    other = {"user": LAST[-1]["user"], "item": ITEMS[0]}
    whole = {"features": REQUEST["features"] | other}
    assert scorer.rank(REQUEST, [{"features": other}]) == pytest.approx([scorer.predict(whole)])


def test_under_a_wildcard_a_full_context_needs_nothing_of_its_candidates():
    given = {"name": "past", "features": {"*": "category", "user": {"history": True}}}
    table = TABLE.drop_columns("rate")
    scorer = stream_ftrl.fit(given, table, label="click", time="time").scorer
    ranked = scorer.rank(EVENTS[0], [{"features": {"bid": 2}}])
    assert ranked[0] == pytest.approx(scorer.predict(EVENTS[0]), abs=0.02)


def test_explain_shows_one_field_and_adds_up(path):
    scorer = Scorer.load(path)
    known = scorer.explain(EVENTS[0])
    assert {"history of user", "history of item"} < known["fields"].keys()
    assert "history of item * history of user" in known["pairs"]
    logit = known["bias"] + sum(known["fields"].values()) + sum(known["pairs"].values())
    assert 1 / (1 + math.exp(-logit)) == pytest.approx(scorer.predict(EVENTS[0]), abs=1e-6)
    assert "history of item" not in scorer.explain(EVENTS[-2])["fields"]


def test_the_effect_of_a_value_includes_its_history(path):
    scorer = Scorer.load(path)
    events = EVENTS[:-2]
    effects = scorer.effects(events)
    assert not [field for field in effects["field"] if "history" in field]
    if "pair" not in effects["field"]:
        found = dict(zip(effects["value"], effects["effect"], strict=True))
        own = [found[str(item)] for item in ITEMS[:-2]]
        predictions = scorer.predict_batch(events)
        assert np.corrcoef(own, np.log(predictions / (1 - predictions)))[0, 1] > 0.999


def test_a_scorer_that_does_not_know_history_refuses_it_by_name(path, monkeypatch):
    monkeypatch.setattr(file, "_KNOWN", tuple(set(file._KNOWN) - {"history"}))
    with pytest.raises(StreamFtrlError, match="history"):
        Scorer.load(path)


@pytest.mark.new_interpreter
def test_the_workers_of_a_server_agree_with_python(path, tmp_path):
    scorer = Scorer.load(path)
    with serving(tmp_path, "--weights", path, "--workers", 2) as server:
        _, ranked = server.post("/v1/rank", {"context": REQUEST, "candidates": CANDIDATES})
        _, one = server.post("/v1/predict", EVENTS[0])
    assert ranked["predictions"] == scorer.rank(REQUEST, CANDIDATES).tolist()
    assert one["prediction"] == scorer.predict(EVENTS[0])
