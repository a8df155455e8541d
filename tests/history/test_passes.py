"""History in `fit`, `replay` and `compare`, and what it is worth."""

import json

import numpy as np
import pytest

import stream_ftrl
from stream_ftrl.config.base import DAY, MINUTE
from stream_ftrl.config.loading import build_settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.tools.check.inputs import take_sample
from stream_ftrl.tools.estimator import FTRLClassifier
from stream_ftrl.tools.inputs import LogSpan
from tests.funnel import Funnel, sometimes
from tests.history.worlds import CONTEXT, IDS, REGULARS, START, Losses, World, settings

SMALL = World(ageing=0.8, moods=1, rows=20_000, days=1, items=300, users=50, visits=100).table()
EXACT = {"weights": {"encoding": "float32"}}


def fit(given, table=SMALL, **options):
    return stream_ftrl.fit(given, table, label="click", time="time", **options)


@pytest.mark.parametrize("rate", [1, 0.1])
@pytest.mark.parametrize("world", [World(ageing=0.8), REGULARS])
def test_it_closes_half_of_the_gap_to_the_true_rates(world, rate):
    assert Losses.of(world.table(), rate=rate).gap_closed >= 0.5


@pytest.mark.parametrize("rate", [1, 0.1])
def test_it_costs_next_to_nothing_where_the_past_says_nothing(rate):
    assert Losses.of(World().table(), rate=rate).change <= 0.002


@pytest.mark.parametrize("row", [3000, 9000, 19_000])
def test_the_served_prediction_is_that_of_a_scorer_with_the_labels_that_were_final(row):
    given = settings(**EXACT)
    checked = build_settings(given)
    times = SMALL["time"].to_numpy()
    published = times[row] - times[row] % checked.weights.interval
    version = fit(given, SMALL[: times.searchsorted(published - checked.lag)]).scorer
    served = fit(given).predictions["served_prediction"][row]
    assert version.predict_batch(SMALL[row : row + 1]) == pytest.approx([served], abs=1e-6)


@pytest.mark.parametrize("rate", [1, 0.3])
def test_the_model_is_the_same_served_or_not(rate):
    given = settings(rate=rate)
    assert fit(given, served=False).report["model_digest"] == fit(given).report["model_digest"]


def test_a_pass_goes_on_with_the_history_of_the_one_before():
    _, rows = np.unique(SMALL["time"], return_index=True)  # ties go by their place in the table
    table = SMALL.take(rows)
    second = fit(settings(), table[7777:], fork_from=fit(settings(), table[:7777]))
    assert second.report["model_digest"] == fit(settings(), table).report["model_digest"]


def test_each_variant_of_a_comparison_equals_its_own_pass():
    vary = {"features.item.history": [False, True], "sampling.negative_rate": [1, 0.3]}
    report = stream_ftrl.compare(settings(["user"]), SMALL, vary=vary, time="time").report
    alone = [
        fit(settings(history, rate)).report["nonzero_weights"]
        for history in (["user"], IDS)
        for rate in (1, 0.3)
    ]
    assert [variant["nonzero_weights"] for variant in report] == alone
    assert report[2]["served_log_loss"] == pytest.approx(fit(settings()).report["served_log_loss"])
    assert report[2]["served_log_loss"] < report[0]["served_log_loss"]


@pytest.mark.parametrize("name", ["item", "typo"])
def test_a_comparison_warns_of_history_for_a_field_that_never_occurs(name, caplog):
    vary = {f"features.{name}.history": [False, True]}
    given = {"name": "past", "features": {"item": "category"}}
    stream_ftrl.compare(given, SMALL[:2000], vary=vary, time="time")
    assert ("give the same features" in caplog.text) == (name == "typo")


def test_it_is_one_field_in_the_report():
    importance = fit(settings()).report["field_importance"]
    assert importance.keys() == {*CONTEXT, *IDS, "history of user", "history of item"}
    assert min(importance["history of user"], importance["history of item"]) > 0.001


def test_only_confirmed_impressions_count(tmp_path):
    rng = np.random.default_rng(0)
    campaigns = rng.integers(3, size=4000)
    delays = rng.uniform(0, MINUTE, 4000)
    confirmed = sometimes(rng, np.array([1, 0.5, 0])[campaigns], delays)
    clicked = confirmed + sometimes(rng, 0.2, delays)
    funnel = Funnel(START + 1000 * np.arange(4000), campaigns, confirmed, clicked)
    given = {
        "name": "seen",
        "features": {"campaign": {"history": True}},
        "only_if": {"topic": "seen"},
        "fresh": {"enabled": True},
    }
    scorer = stream_ftrl.replay(given, **funnel.files(tmp_path), flush=True).scorer
    explained = [scorer.explain({"features": {"campaign": f"c{n}"}})["fields"] for n in range(3)]
    assert ["history of campaign" in fields for fields in explained] == [True, True, False]


def test_slates_give_the_model_of_their_items(tmp_path):
    rows = SMALL[:6000].to_pylist()
    slates, singles, clicks = [], [], []
    for first in range(0, len(rows), 3):
        time, user = rows[first]["time"], rows[first]["user"]
        items = [{"id": f"i{n}", "item": rows[n]["item"]} for n in range(first, first + 3)]
        slates.append({"timestamp": time, "user": user, "items": items})
        singles += [{"timestamp": time, "user": user, "items": item} for item in items]
        hit = [n for n in range(first, first + 3) if rows[n]["click"]]
        clicks += [{"impression_id": f"i{n}", "timestamp": time + 1000} for n in hit]

    def pasts(impressions, **more):
        files = {"impressions": tmp_path / "impressions", "clicks": tmp_path / "clicks"}
        for path, events in zip(files.values(), (impressions, clicks), strict=True):
            path.write_text("\n".join(map(json.dumps, events)))
        given = {
            "name": "slates",
            "impressions": {"id": "items.id", "features": "$", **more},
            "features": {name: {"history": True} for name in ("user", "items.item")},
        }
        scorer = stream_ftrl.replay(given, **files, flush=True).scorer
        return [column.tolist() for column in scorer._source.model.weights.history]

    assert len(pasts(singles)[0]) > 100
    assert pasts(slates, each="items") == pasts(singles)


def test_a_table_without_times_is_refused_with_the_cause():
    cause = r"features\.item: history needs each row's time"
    timeless = SMALL.drop_columns("time")
    with pytest.raises(SettingsError, match=cause):
        stream_ftrl.fit(settings(), timeless, label="click")
    with pytest.raises(SettingsError, match=cause):
        stream_ftrl.compare(settings(()), timeless, vary={"features.item.history": [False, True]})
    with pytest.raises(SettingsError, match=cause):
        take_sample(build_settings(settings()), timeless, "click", None, None, LogSpan(), False)
    with pytest.raises(SettingsError, match=cause):
        FTRLClassifier(features={"item": {"history": True}}).fit(timeless, timeless["click"])


def test_a_table_that_is_dated_by_the_day_has_the_history_of_the_days_before():
    table = World(ageing=0.8, rows=60_000, days=30, items=600, lifetime=4 * DAY).table()
    days = table.set_column(6, "time", [table["time"].to_numpy() // DAY * DAY])
    assert Losses.of(days, ["item"]).change < 0


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        ({"price": {"kind": "number", "history": True}}, "needs a category or a cross"),
        ({"tags": {"kind": "list", "history": True}}, "needs a category or a cross"),
        ({"*": {"history": True}}, "cannot have history. Name the id's field"),
        ({"items.$position": {"history": True}}, "a position cannot have history"),
        ({"ad": {"history": True}, "history of ad": "category"}, "ad's history has that name"),
    ],
)
def test_settings_that_make_no_sense_are_refused(features, cause):
    with pytest.raises(SettingsError, match=cause):
        build_settings({"name": "past", "features": features})
