"""Where a request without a position is scored, and that served predictions are judged there."""

import json

import numpy as np
import pandas as pd
import pytest

from stream_ftrl import fit, replay
from stream_ftrl.batches import Blobs, Examples, unnest
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.features import FeatureSpec, absence_key
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.schema import ROOT, Type
from stream_ftrl.events.stream_hasher import StreamHasher
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.metrics.quality import evaluate
from stream_ftrl.tools.compare.running import compare_variants
from stream_ftrl.tools.compare.variants import Variant
from stream_ftrl.tools.inputs import LogSpan, TableRows
from stream_ftrl.trainer.learner import Learner, Restored

MIDNIGHT = 1_767_225_600_000
DAY = 86_400_000
ADS = 0.2 * np.exp(np.linspace(-0.5, 0.5, 10))  # click rates at the top
CROSS = {"x": {"kind": "cross", "of": ["slot", "ad"]}}


def settings(features, **others):
    own = {"name": "m", "features": {"ad": "category"} | features}
    return own | {"model": {"memory_budget": "64MiB"}} | others


def log(size, places=3, seed=0):
    """Simulated impressions, with their true click rates at the `top` and at their `real` place."""
    random = np.random.default_rng(seed)
    ad = random.integers(len(ADS), size=size)
    slot = np.arange(size) % places
    real = ADS[ad] / (1 + slot) ** 0.7
    columns = {"ad": ad, "slot": pd.array(slot, "Int64"), "top": ADS[ad], "real": real}
    times = MIDNIGHT + 200 * np.arange(size)
    return pd.DataFrame(columns | {"click": random.random(size) < real, "timestamp": times})


def asked(scorer, ads=range(10), **given):
    """Return what an ad server gets for each ad."""
    return np.asarray(scorer.rank({"features": given}, [{"features": {"ad": a}} for a in ads]))


def key(value, name="slot"):
    return hash_text(str(value), hash_text(name))


@pytest.mark.parametrize("name", ["rank", "position", "job_position", "pos_terminal", "slot"])
def test_no_position_is_guessed_from_a_name(name):
    rows = log(40_000, places=1)
    random = np.random.default_rng(1)
    tier = random.integers(1, 5, len(rows))
    guest = random.random(len(rows)) < 0.3
    rates = rows["top"] * np.where(guest, 0.4, np.where(tier == 1, 2, 1))
    rows = rows[["ad", "timestamp"]].assign(click=random.random(len(rows)) < rates)
    rows[name] = pd.Series(tier, dtype="Int64").mask(guest)
    scorer = fit(settings({"*": "category"}), rows, label="click").scorer
    assert name not in scorer.explain({"features": {"ad": 1}})["fields"]
    assert asked(scorer).mean() == pytest.approx(0.4 * ADS.mean(), rel=0.15)


def test_an_unknown_place_that_the_log_often_has_is_scored_at_its_own_rate():
    rows = log(30_000)
    random = np.random.default_rng(1)
    place = random.choice(3, len(rows), p=[0.5, 0.3, 0.2])
    rows["slot"] = pd.array([None, 1, 3], "Int64")[place]
    rows["click"] = random.random(len(rows)) < np.array([0.03, 0.15, 0.04])[place]
    scorer = fit(settings({"slot": "position"}), rows, label="click").scorer
    rates = [asked(scorer, **given).mean() for given in ({}, {"slot": 1}, {"slot": 3})]
    assert rates == pytest.approx([0.03, 0.15, 0.04], rel=0.2)
    assert scorer.predict_batch(rows[["ad"]][:10]) == pytest.approx(asked(scorer, rows["ad"][:10]))


@pytest.mark.parametrize(("places", "size"), [(3, 30_000), (50, 200_000)])
def test_a_zero_that_the_logger_leaves_out_is_scored_as_the_top(places, size):
    rows = log(size, places)
    rows["slot"] = rows["slot"].mask(rows["slot"] == 0)
    scorer = fit(settings({"slot": "position"}), rows, label="click", served=False).scorer
    assert asked(scorer).mean() == pytest.approx(ADS.mean(), rel=0.12)


def examples_of(rows):
    events = rows[["ad", "slot"]].to_json(orient="records", lines=True).splitlines()
    size = len(rows)
    return Examples(
        partitions=np.zeros(size, np.int64),
        offsets=np.arange(size),
        watermarks=rows["timestamp"].to_numpy(copy=True),
        labels=rows["click"].to_numpy(copy=True),
        weights=np.where(rows["click"], 1, 1 / 0.7).astype(np.float32),
        draws=np.zeros(size),
        requests=np.zeros(size, np.uint64),
        keys=Blobs.blank(size),
        values=Blobs.of([b'{"features":%s}' % event.encode() for event in events]),
    )


def learner_of(entry="position", **restored):
    built = build_settings(settings({"slot": entry}))
    return Learner(built, (), Restored.blank(built)._replace(**restored))


def teach(learner, rows, batch=5000):
    """Return which rows stood at the first place."""
    examples = examples_of(rows)
    parts = (examples.take(slice(at, at + batch)) for at in range(0, len(rows), batch))
    batches = map(learner.featurizer.hash, parts)
    return np.concatenate([learner.learn(b, learner.place(b)).at_first for b in batches])


def first_place(learner):
    return dict(learner.weights().first_places)["slot"]


@pytest.mark.parametrize("places", [3, 50])
@pytest.mark.parametrize("top", [0, 1])
def test_a_position_that_is_seldom_lost_is_filled_in(places, top):
    rows = log(30_000, places)
    rows["slot"] = (rows["slot"] + top).mask(np.random.default_rng(1).random(len(rows)) < 0.01)
    learner = learner_of()
    teach(learner, rows)
    assert first_place(learner) == key(top)


@pytest.mark.parametrize(
    ("default", "values", "shares", "first"),
    [
        ("UNKNOWN", ["UNKNOWN", "ABOVE", "BELOW"], [0.2, 0.5, 0.3], "UNKNOWN"),
        ("UNKNOWN", ["UNKNOWN", "ABOVE", "BELOW"], [0.01, 0.6, 0.39], "ABOVE"),
        (0, [0, 1, 2], [0.06, 0.84, 0.1], 0),
        (0, [0, 1, 2], [0.01, 0.5, 0.49], 1),
    ],
)
def test_a_schemas_default_counts_as_absent(default, values, shares, first):
    rows = log(20_000)
    rows["slot"] = np.random.default_rng(1).choice(values, len(rows), p=shares)
    schema = {
        ROOT: Type("record", members={"features": "F"}),
        "F": Type("record", members={"slot": "plain"}, defaults={"slot": default}),
    }
    learner = learner_of(schema=schema)
    teach(learner, rows)
    assert first_place(learner) == key(first)


def test_the_first_place_follows_a_change_of_the_logger_and_does_not_flap():
    learner = learner_of()
    found = []
    for seed, lost in enumerate([0, 0.3, *[0.045] * 8, 0, 0, *[0.045] * 4]):
        rows = log(20_000, seed=seed)
        rows["timestamp"] = MIDNIGHT + 1000 * 86_400 * 4 * (seed * 20_000 + rows.index) // 20_000
        rows["slot"] = rows["slot"].mask(np.random.default_rng(seed + 99).random(len(rows)) < lost)
        teach(learner, rows)
        found.append(first_place(learner))
    assert found[0] == key(0)
    assert set(found[1:10]) == {absence_key("slot")}
    assert set(found[11:]) == {key(0)}


def test_a_short_fault_of_the_logger_moves_no_prediction_and_a_long_one_is_logged(caplog):
    learner = learner_of()
    rows = log(80_000)
    rows["slot"] = rows["slot"].mask(rows.index >= 55_800)
    teach(learner, rows[:57_344])
    assert first_place(learner) == key(0)
    assert not caplog.text
    teach(learner, rows[57_344:])
    assert first_place(learner) == absence_key("slot")
    assert "without 'slot' is now scored at its absence" in caplog.text


def test_batches_and_restarts_change_nothing_and_the_counts_are_bounded():
    rows = log(20_000, 10)
    rows["slot"] = (
        rows["slot"].mask(rows.index % 3 == 1, pd.Series(rows.index)).mask(rows.index > 15_000)
    )
    whole = learner_of()
    expected = teach(whole, rows, len(rows))
    before = learner_of()
    head = teach(before, rows[:7001], 333)
    after = learner_of(model=before.model, positions=unnest("positions", before.state()))
    assert np.array_equal(np.append(head, teach(after, rows[7001:], 777)), expected)
    np.testing.assert_equal(after.positions.state(), whole.positions.state())
    assert sum(array.nbytes for array in whole.positions.state().values()) < 10_000


def test_a_position_without_counts_starts_from_the_model():
    rows = log(20_000, 10)
    rows["slot"] += 1
    old = learner_of({"linear_only": True})
    teach(old, rows)
    assert old.weights().first_places == ()
    new = learner_of(model=old.model)
    assert first_place(new) == key(1)
    assert np.array_equal(teach(new, rows[5:500]), rows["slot"][5:500] == 1)


@pytest.mark.parametrize("features", [{"slot": "position"}, CROSS, {"slot": "position"} | CROSS])
def test_both_hashers_give_an_absence_the_same_key(features):
    spec = FeatureSpec.of(build_settings(settings(features | {"n": "number"})))
    shapes = [{}, {"slot": None}, {"slot": 2}, {"slot": None, "n": 1}, {"n": 1, "slot": None}]
    events = [json.dumps({"features": {"ad": 1} | each}).encode() for each in shapes]
    events = Blobs.of(events * 400)
    absences = {"slot": absence_key("slot")}
    expected, _ = Hasher(spec, absences).hash(events)
    fast = StreamHasher(spec, absences)
    for _ in range(4):
        np.testing.assert_equal(tuple(fast.hash_batch(events)[0]), tuple(expected))


def test_a_position_that_no_event_has_is_warned_of_and_is_a_slice(caplog):
    rows = log(3000).assign(slot=None)
    given = settings({"slot": "position"}, metrics={"slices": ["slot"]})
    report = fit(given, rows, label="click", served=False).report
    assert list(report["slices"]["slot"]) == ["(absent)"]
    assert "the feature 'slot' is in none of the last" in caplog.text


def two_days(lost=0.0):
    """Return two days' impressions. With a version a day, the first serves all of the second."""
    first = log(20_000)
    second = log(10_000, seed=1)
    second["timestamp"] += DAY
    for rows in (first, second):
        rows["slot"] = rows["slot"].mask(np.random.default_rng(2).random(len(rows)) < lost)
    return first, second


@pytest.mark.parametrize(
    ("features", "lost", "covered"),
    [
        ({"slot": "position"}, 0, "slot == 0"),
        ({"slot": {"kind": "position", "linear_only": False}} | CROSS, 0.01, "slot == 0"),
        ({"slot": "position"} | CROSS, 0.4, "slot.isna()"),
    ],
)
def test_served_figures_are_those_of_a_scorer_that_is_given_no_position(features, lost, covered):
    first, second = two_days(lost)
    given = settings(features, weights={"interval": "1d"})
    answers = asked(fit(given, first, label="click").scorer)[second["ad"]]
    result = fit(given, pd.concat([first, second]), label="click")
    served = result.predictions["served_prediction"]
    assert np.isnan(served[: len(first)]).all()
    assert served[len(first) :] == pytest.approx(answers, rel=1e-3)
    assert_served_figures(result.report, second.assign(answer=answers).query(covered))


def test_served_figures_of_a_field_that_is_only_named_rank_cover_all_examples():
    first, second = (rows.rename(columns={"slot": "rank"}) for rows in two_days(0.1))
    given = settings({"rank": "category"}, weights={"interval": "1d"})
    answers = fit(given, first, label="click").scorer.predict_batch(second)
    result = fit(given, pd.concat([first, second]), label="click")
    assert_served_figures(result.report, second.assign(answer=answers))


def test_with_the_fresh_layer_too_a_requests_answer_does_not_depend_on_the_logged_place(tmp_path):
    rows = log(30_000).rename_axis("impression_id").reset_index()
    rows["click"] |= (rows.index > 20_000) & (rows["ad"] == 0)  # for the layer to correct
    rows["features"] = rows[["ad", "slot"]].to_dict("records")
    files = {"impressions": tmp_path / "impressions.jsonl", "clicks": tmp_path / "clicks.jsonl"}
    rows.to_json(files["impressions"], orient="records", lines=True)
    rows[rows["click"]].to_json(files["clicks"], orient="records", lines=True)
    results = []
    for enabled in (False, True):
        given = settings({"slot": "position"}, fresh={"enabled": enabled})
        results.append(replay(given, **files, flush=True))
    assert results[1].report["served_log_loss"] < results[0].report["served_log_loss"]
    rows["served"] = results[1].predictions["served_prediction"]
    version = rows["timestamp"] // build_settings(given).weights.interval
    assert rows.groupby([version, "ad"])["served"].std().max() < 1e-6


def assert_served_figures(report, rows):
    answers = rows["answer"].to_numpy(np.float32, copy=True)
    quality = evaluate(rows["click"].to_numpy(copy=True), np.ones(len(rows), np.float32), answers)
    for name in ("examples", "log_loss", "auc", "calibration"):
        assert report[f"served_{name}"] == pytest.approx(getattr(quality, name), rel=1e-3)


@pytest.mark.parametrize("served", [True, False])
@pytest.mark.parametrize(
    ("logged", "verdicts"),
    [
        ("top", {"cannot tell", "worse"}),
        ("real", {"cannot tell", "worse"}),
        ("0.6 * top", {"better"}),
        ("top * noise", {"better"}),
    ],
)
def test_only_a_worse_logged_model_is_beaten(logged, verdicts, served):
    rows = log(90_000)
    rows["noise"] = np.random.default_rng(1).uniform(0.3, 1.7, len(rows))
    rows["theirs"] = rows.eval(logged)
    given = settings({"slot": "position"}, impressions={"logged_prediction": "features.theirs"})
    report = fit(given, rows, label="click", served=served).report
    assert report["logged_prediction"]["ours"]["verdict"] in verdicts


def test_a_model_does_not_beat_itself():
    first, second = two_days()
    given = settings({"slot": "position"}, weights={"interval": "1d"})
    rows = pd.concat([first, second])
    rows["theirs"] = asked(fit(given, first, label="click").scorer)[rows["ad"]]
    given["impressions"] = {"logged_prediction": "features.theirs"}
    ours = fit(given, rows, label="click").report["logged_prediction"]["ours"]
    assert ours["difference"] == pytest.approx(0, abs=1e-5)
    assert ours["verdict"] == "cannot tell"


@pytest.mark.parametrize("name", ["slot", "items.$position"])
def test_compare_judges_all_variants_at_the_first_place(name):
    rows = log(40_000).rename(columns={"slot": name})
    cross = {"x": {"kind": "cross", "of": [name, "ad"]}}
    declared = {name: "position"} if name == "slot" else cross
    without, with_position = (build_settings(settings(each)) for each in ({}, declared))
    variants = [Variant("ftrl", "without", without), Variant("ftrl", "with", with_position)]
    comparison = compare_variants(
        without, variants, TableRows(rows, "click"), LogSpan(), True, None
    )
    blind, told = comparison.results()
    assert blind["served_calibration"] == pytest.approx(rows["real"].mean() / ADS.mean(), rel=0.1)
    assert told["served_calibration"] == pytest.approx(1, rel=0.1)
    assert told["verdict"] == "better"
    assert blind["calibration"] == pytest.approx(1, rel=0.05)
