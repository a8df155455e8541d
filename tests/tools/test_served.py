import json
import tracemalloc
from contextlib import closing
from copy import deepcopy
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import stream_ftrl
from stream_ftrl.batches import EarlyLabels
from stream_ftrl.config.loading import build_settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.entries import merged, picked
from stream_ftrl.metrics.terminal import print_summary
from stream_ftrl.tools.compare.running import compare_variants
from stream_ftrl.tools.compare.variants import grid
from stream_ftrl.tools.inputs import LogSpan, TableRows
from stream_ftrl.tools.passes import PassOutputs, fit_table
from stream_ftrl.tools.served import Arrivals, PublishSchedule, Wanted
from stream_ftrl.tools.simulate.messages import write_lines
from stream_ftrl.tools.waiting import WaitingRows
from tests.harness import cli
from tests.model.reference import as_features, labelled, model, random_rows
from tests.tools.serving import serve
from tests.traffic import Traffic
from tests.trainer.rig import SETTINGS, Rig

PLAIN = {"name": "m", "features": {"*": "category"}}
START, MINUTE = 1_700_000_000_000, 60_000


def in_batches(rows, size):
    return [
        rows.between(start, min(start + size, rows.size)) for start in range(0, rows.size, size)
    ]


@pytest.mark.parametrize("size", [7, 450, 2000])
def test_each_impression_is_predicted_by_the_labels_that_were_final_at_its_version(size):
    rows = Traffic(6, events_per_second=10, request_size=3).next(2000).rows()
    plain, learnt, expected = model(), 0, []
    for row, watermark in enumerate(rows.watermarks):
        while rows.watermarks[learnt] + 30_000 < watermark // 4000 * 4000:
            plain.learn(rows.between(learnt, learnt := learnt + 1))
        expected += plain.predict(rows.features.between(row, row + 1)).tolist()
    settings = build_settings(SETTINGS, ["weights.interval=4s"])
    served = serve(settings, in_batches(rows, size))
    assert served == pytest.approx(expected, abs=1e-7)


def test_neither_batches_nor_waiting_in_a_file_change_what_is_served(monkeypatch):
    rows, settings = Traffic(6, events_per_second=5).next(30_000).rows(0.5), build_settings(PLAIN)
    whole = serve(settings, [rows])
    monkeypatch.setattr("stream_ftrl.tools.waiting._MOST_BYTES", 40_000)
    monkeypatch.setattr("stream_ftrl.tools.waiting._LEAST_FILE_BYTES", 40_000)
    assert np.array_equal(serve(settings, in_batches(rows, 111)), whole)


def test_keeping_an_interval_behind_spreads_the_learning_and_changes_no_prediction(monkeypatch):
    monkeypatch.setattr("stream_ftrl.tools.waiting._MOST_BYTES", 100_000)
    rng, rows = np.random.default_rng(0), Traffic(3, item_lifetime=20_000).next(60_000).rows()
    settings = build_settings(PLAIN, ["join.window=1m", "join.grace=20s"])
    early = EarlyLabels(rows.labels & (rng.random(rows.size) < 0.6), rows.weights, rows.draws)
    ends = np.cumsum([0, *rng.choice([1, 300, 700, 4000], 200, p=[0.2, 0.4, 0.3, 0.1])])
    spans = list(pairwise([*ends[ends < rows.size], rows.size]))
    batches = [rows.between(*span) for span in spans]
    behind = serve(settings, batches, (early.take(slice(*span)) for span in spans), Wanted.SCORES)
    assert np.array_equal(behind, serve(settings, [rows], iter([early])))
    assert not np.array_equal(behind, serve(settings, [rows]))

    with closing(PublishSchedule(settings)) as schedule:
        plans = (schedule.plan(Arrivals(b, b.weights > 0)) for b in in_batches(rows, 300))
        learnt = [sum(each.due.size for each in plan.rounds) for plan in plans]
    assert max(learnt) < 400 and min(learnt[50:]) > 200


def sessions(size=100_000, bias=-2.0):
    """Each session has a mood, and ends before its first label is final."""
    rng, session = np.random.default_rng(0), np.arange(size) // 10
    ad = rng.integers(50, size=size)
    logit = bias + rng.normal(0, 0.6, 50)[ad]
    moods, shares = np.polynomial.hermite_e.hermegauss(31)
    starts = rng.integers(600 * MINUTE, size=size // 10)[session]
    moody = logit + rng.normal(0, 1.2, size // 10)[session]
    columns = {
        "timestamp": START + starts + rng.integers(3 * MINUTE, size=size),
        "ad": ad,
        "session": session,
        "best": 1 / (1 + np.exp(-logit[:, None] - 1.2 * moods)) @ shares / shares.sum(),
        "click": rng.random(size) < 1 / (1 + np.exp(-moody)),
    }
    return pd.DataFrame(columns)


def test_a_session_id_is_worth_nothing_and_an_optimal_incumbent_is_not_beaten(tmp_path):
    table, settings = sessions(), {**PLAIN, "impressions": {"logged_prediction": "best"}}
    report = stream_ftrl.fit(settings, table, label="click").report
    logged, ours = report["logged_prediction"].values()
    assert report["log_loss"] < logged["log_loss"] - 0.01  # which is how the progressive flatters
    assert ours["log_loss"] == pytest.approx(report["served_log_loss"])
    assert ours["verdict"] == "worse"
    assert 0 < ours["low"] < ours["log_loss"] - logged["log_loss"] < ours["high"]
    assert report["field_importance"]["ad"] > 20 * abs(report["field_importance"]["session"])

    table.to_parquet(tmp_path / "t.parquet")
    (tmp_path / "s").write_text(json.dumps(settings))
    axis, out = "features.session=ignore,category", tmp_path / "r"
    cli("compare", "-c", tmp_path / "s", tmp_path / "t.parquet", "--vary", axis, "--report", out)
    without, with_it = json.loads(out.read_text())
    assert with_it["log_loss"] < without["log_loss"] - 0.01
    assert with_it["verdict"] != "better"
    assert with_it["served_log_loss"] == pytest.approx(report["served_log_loss"])


def test_examples_from_before_any_version_are_left_out():
    table = sessions(bias=-5.5).drop(columns=["session", "best"])
    result = stream_ftrl.fit(PLAIN, table, label="click")
    found = pd.DataFrame(result.predictions)
    enough = found.time[found.label == 1].sort_values().iloc[49]
    lag = pd.Timedelta(milliseconds=build_settings(PLAIN).lag)
    blind = found.time.dt.floor("30s") <= enough + lag
    assert found.served_prediction.isna().equals(blind)
    assert result.report["served_examples"] == (~blind).sum()
    assert result.report["served_calibration"] == pytest.approx(1, abs=0.12)
    plain = stream_ftrl.fit(PLAIN, table, label="click", served=False)
    assert np.array_equal(plain.predictions["prediction"], found.prediction)
    assert plain.report["model_digest"] == result.report["model_digest"]


def test_a_long_pass_judges_a_sample_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr("stream_ftrl.metrics.sample._WHOLE", 4096)
    table, tree = sessions(), {**PLAIN, "impressions": {"logged_prediction": "best"}}
    whole = stream_ftrl.fit(tree, table, label="click").report
    done = fit_table(build_settings(tree), TableRows(table, "click"), True, PassOutputs())
    report = done.report
    assert whole["served_judged"] == whole["served_examples"] == report["served_examples"]
    assert report["served_judged"] < 0.2 * report["served_examples"]
    for name, (low, high) in report["served_intervals"].items():
        assert whole["served_intervals"][name] == pytest.approx([whole[f"served_{name}"]] * 2)
        assert low < whole[f"served_{name}"] < high < 1.15 * low
    for name in ("model_digest", "log_loss", "impressions"):
        assert report[name] == whole[name]
    assert report["field_importance"]["ad"] == pytest.approx(whole["field_importance"]["ad"], 0.2)

    ours = report["logged_prediction"]["ours"]
    assert ours["examples"] == report["served_judged"]
    assert ours["log_loss"] == pytest.approx(report["served_log_loss"])
    assert ours["low"] < whole["logged_prediction"]["ours"]["difference"] < ours["high"]
    print_summary(done.status, done.digest, 1.0)
    assert (
        f"{report['served_judged']:,} of {report['served_examples']:,}" in capsys.readouterr().out
    )


def test_slices_are_of_every_example_and_variants_share_a_sample(monkeypatch):
    monkeypatch.setattr("stream_ftrl.metrics.sample._WHOLE", 4096)
    rows = TableRows(sessions().drop(columns="best"), "click")
    sliced = {**PLAIN, "metrics": {"slices": ["ad"]}}
    report = fit_table(build_settings(sliced), rows, True, PassOutputs()).report
    assert report["served_judged"] == report["served_examples"]
    assert report["slices"] == stream_ftrl.fit(sliced, rows.data, label="click").report["slices"]

    settings = build_settings(PLAIN)
    variants = grid(["features.ad=category,ignore"], lambda more: build_settings(PLAIN, more))
    comparison = compare_variants(settings, variants, rows, LogSpan(), True, None)
    with_it, without = comparison.results()
    alone = fit_table(settings, rows, True, PassOutputs()).report
    assert comparison.sample == (alone["served_judged"], alone["served_examples"])
    assert with_it["served_log_loss"] == alone["served_log_loss"]
    assert without["served_judged"] == alone["served_judged"]
    assert without["verdict"] == "worse"


def test_what_waits_in_memory_is_bounded_by_bytes(monkeypatch):
    monkeypatch.setattr("stream_ftrl.tools.waiting._MOST_BYTES", 2**20)
    traffic, waiting = Traffic(20), WaitingRows(10**9)
    batches = [traffic.next(1000).rows() for _ in range(50)]
    tracemalloc.start()
    for rows in batches:
        waiting.hold(deepcopy(rows))
    for rows, due in zip(batches, waiting.due(2**62), strict=True):
        assert np.array_equal(due.features.keys, rows.features.keys)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    waiting.close()
    assert peak < 3 * 2**20 < sum(rows.nbytes for rows in batches) / 5


def test_a_full_temporary_directory_is_named(monkeypatch):
    monkeypatch.setattr("stream_ftrl.tools.waiting._MOST_BYTES", 0)
    monkeypatch.setattr("stream_ftrl.tools.waiting.TemporaryFile", partial(open, "/dev/full", "wb"))
    batches = in_batches(Traffic(2).next(20).rows(), 10)
    with pytest.raises(StreamFtrlError, match=r"No space left.*TMPDIR"):
        serve(build_settings(PLAIN), batches)


@pytest.mark.parametrize("seed", range(10))
def test_rows_are_picked_and_merged_as_numpy_would(seed):
    entries, labels, weights = random_rows(seed, 8)
    rows = labelled(as_features(entries), labels, weights, np.arange(8))
    chosen = np.random.default_rng(seed).random(8) < seed / 9
    indexes, order = np.flatnonzero(chosen), np.argsort(chosen, kind="stable")
    np.testing.assert_equal(picked(rows, indexes), rows.take(indexes))
    np.testing.assert_equal(merged(rows.between(0, 5), rows.between(5, 8), order), rows.take(order))


def test_a_table_without_times_says_that_it_has_only_the_progressive_loss(caplog):
    report = stream_ftrl.fit(PLAIN, sessions(1000)[["ad", "click"]], label="click").report
    assert "only the progressive loss" in caplog.text
    assert "served_log_loss" not in report


def test_compare_serves_the_fresh_layer_as_a_replay_does(tmp_path):
    files = tmp_path / "shown", tmp_path / "clicked"
    write_lines(Traffic(3, events_per_second=10, item_lifetime=8000).batches(60_000), *files)
    (tmp_path / "s").write_text(json.dumps(PLAIN))
    inputs = "-c", tmp_path / "s", "--impressions", files[0], "--clicks", files[1]
    more = "--set", "fresh.enabled=true", "--vary", "sampling.negative_rate=1,0.5"
    cli("compare", *inputs, *more, "--report", tmp_path / "r")
    full, half = (each["served_log_loss"] for each in json.loads((tmp_path / "r").read_text()))
    plain, fresh = (
        stream_ftrl.replay(
            {**PLAIN, "fresh": {"enabled": on}}, impressions=files[0], clicks=files[1]
        ).report["served_log_loss"]
        for on in (False, True)
    )
    assert full == pytest.approx(fresh)
    assert full < plain
    assert full < half < 1.03 * full


def test_fields_under_the_star_are_named_and_keep_their_names_over_a_restart():
    rig = Rig().start().run(130)
    saved = rig.checkpoint.info.scales
    assert list(saved) == [f"field_{n:02}" for n in range(6)] and len(set(saved.values())) == 6
    assert rig.start().status.scales == saved


def test_a_field_whose_name_python_cannot_spell_survives_a_restart():
    def odd_fields(batch):
        odd = rb'"features":{"\ud800":1,"big":%s,' % (b"9" * 5000)
        values = [value.replace(b'"features":{', odd) for value in batch.impressions.values]
        return batch.impressions._replace(values=values), batch.clicks

    rig = Rig(events_per_second=10).start().run(70, odd_fields)
    assert len(rig.start().status.scales) == 8 and "big" in rig.status.scales


@pytest.mark.parametrize(("gap", "spread"), [(7000, 0), (50, 900)])
def test_without_a_request_id_self_tuning_does_not_chase_siblings(gap, spread):
    rng, page = np.random.default_rng(0), np.arange(100_000) // 10
    member, ad = rng.integers(4000, size=10_000)[page], rng.integers(100, size=len(page))
    logit = -2.6 + rng.normal(0, 0.6, 100)[ad] + rng.normal(0, 1.5, 10_000)[page]
    times = START + page * gap + rng.integers(spread + 1, size=len(page))
    clicks = rng.random(len(page)) < 1 / (1 + np.exp(-logit))
    table = pd.DataFrame(
        {"timestamp": times, "ad": ad, "member": member, "page": page, "y": clicks}
    )
    features = {"ad": "category", "member": "category"}
    settings = {"name": "m", "features": features, "join": {"window": "1m", "grace": "10s"}}
    unnamed, named = (
        stream_ftrl.fit(settings, table, label="y", request=column).report["served_log_loss"]
        for column in (None, "page")
    )
    assert unnamed < 1.008 * named
