import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import stream_ftrl
from stream_ftrl.config.base import MINUTE
from stream_ftrl.config.loading import build_settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import SettingsError
from stream_ftrl.tables.feed import table_feed
from stream_ftrl.tools.inputs import TableRows
from stream_ftrl.tools.passes import PassOutputs, fit_table
from tests.harness import cli

START = 1_700_000_000_000
SETTINGS = {"name": "t", "features": {"*": "category"}, "sampling": {"negative_rate": 0.3}}


def simulated(size=3000):
    rng, rows = np.random.default_rng(0), np.arange(size)
    site = rng.integers(0, 9, size)
    return pd.DataFrame(
        {
            "impression_id": [f"i{n}" for n in rows],
            "request_id": [f"r{n // 3}" if n % 30 < 21 else None for n in rows],
            "timestamp": START + rows // 3 * 1000,
            "site": site,
            "click": rng.random(size) < 0.03 * site,
        }
    )


def streams(frame):
    """The impressions and the clicks that would give these rows."""
    events = json.loads(frame.to_json(orient="records"))
    for event in events:
        event["features"] = {"site": event.pop("site")}
    return events, [event for event in events if event["click"]]


def test_a_table_gives_the_model_that_its_rows_give_through_the_join(tmp_path):
    frame, files = simulated(), {}
    frame["timestamp"] += frame.index % 3  # the join does not shuffle ties
    for side, events in zip(("impressions", "clicks"), streams(frame), strict=True):
        files[side] = tmp_path / side
        files[side].write_text("\n".join(map(json.dumps, events)))
    joined = stream_ftrl.replay(SETTINGS, **files, flush=True)
    fitted = stream_ftrl.fit(SETTINGS, frame, label="click")
    assert fitted.report == joined.report
    assert fitted.report["impressions"]["sampled_out"] > 1000
    predictions = pd.DataFrame(fitted.predictions).drop(columns="row")
    pd.testing.assert_frame_equal(predictions, pd.DataFrame(joined.predictions))
    low, high = fitted.scorer.predict_batch({"features": {"site": site}} for site in (0, 8))
    assert high > 2 * low


@pytest.mark.parametrize("transform", ["none", "auto"])
def test_a_model_that_is_worse_than_a_constant_is_named(transform, caplog):
    frame = simulated(20_000).assign(price=np.random.default_rng(1).uniform(1, 3000, 20_000))
    features = {"site": "category", "price": {"kind": "number", "transform": transform}}
    report = stream_ftrl.fit({"name": "t", "features": features}, frame, label="click").report
    raw = transform == "none"
    assert (report["normalized_entropy"] > 1) == raw
    assert ("worse than a constant" in caplog.text) == raw


def test_files_in_any_order_are_sorted(tmp_path):
    frame = simulated(21_000)
    frame[9000:].to_csv(tmp_path / "a.csv.gz", index=False)
    frame[:9000].iloc[:, ::-1].to_csv(tmp_path / "b.csv", index=False)
    shuffled, ordered = (stream_ftrl.fit(SETTINGS, t, label="click") for t in (tmp_path, frame))
    assert shuffled.report == ordered.report


@pytest.mark.parametrize(
    ("time", "pattern"),
    [
        (1767225600, None),
        ("2026-01-01 01:00:00+01:00", None),
        (26010100, "%y%m%d%H"),
        (pd.Timestamp("2026-01-01 01:00", tz="Europe/Paris"), "%y%m%d%H"),
        (pd.Timestamp("2026-01-01").date(), None),
    ],
)
def test_forms_of_time(time, pattern):
    frame = pd.DataFrame({"at": [time, time], "site": "a", "y": [1, 0]})
    settings = SETTINGS | {"impressions": {"time_format": pattern}, "sampling": {}}
    result = stream_ftrl.fit(settings, frame, label="y", time="at")
    assert result.predictions["time"][0] == np.datetime64("2026-01-01")


def test_a_bad_row_is_named_with_its_file(tmp_path):
    (tmp_path / "a.csv").write_text("y,site\n1,a\n0,a\n")
    (tmp_path / "b.csv").write_text("y,site\n1,a\n2,a\n")
    with pytest.raises(SettingsError, match=r"b\.csv, row 2: the label '2' is not 0 or 1"):
        stream_ftrl.fit(SETTINGS, tmp_path, label="y")


def test_only_a_column_that_gives_the_label_away_is_refused():
    frame = simulated()
    frame["dwell"], frame["user"] = frame.click * (frame.index + 0.5), frame.index
    with pytest.raises(stream_ftrl.StreamFtrlError, match=r"^the field 'dwell' [^;]*$"):
        stream_ftrl.fit(SETTINGS, frame, label="click")


def test_run_goes_on_from_the_last_row_with_no_gap_and_nothing_twice(deployment):
    deployment.configure(sampling={"negative_rate": 0.3})
    deployment.write([])
    frame, saved = simulated(), f"{deployment.name}-warm"
    frame["timestamp"] += frame.index % 3  # the join does not shuffle ties
    for topic, events in zip(
        (deployment.impressions, deployment.clicks), streams(frame), strict=True
    ):
        deployment.send(topic.name, [(event, 0) for event in events])
    deployment.close_clicks(START + 1000 * 1000)
    whole = deployment.replay("--flush")
    frame[:1500].to_parquet(table := deployment.directory / "table.parquet")
    assert "Saved." in deployment.cli("fit", table, "--label", "click", "--as", saved).stdout
    deployment.learns_all_of(deployment.start("run", "--set", f"name={saved}"), whole, saved)


def test_a_model_is_saved_only_with_a_time_to_go_on_from(deployment):
    frame, options = simulated(30), {"label": "click", "save_as": deployment.name}
    with pytest.raises(SettingsError, match="needs --time"):
        stream_ftrl.fit(deployment.config, frame.drop(columns="timestamp"), **options)
    with pytest.raises(SettingsError, match="ends in the future"):
        stream_ftrl.fit(
            deployment.config, frame.assign(timestamp=wall_time() + 60 * MINUTE), **options
        )


def test_the_example_runs(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(Path(__file__).parents[2] / "examples/warm_start.py"), run_name="__main__")
    learnt, constant = map(float, capsys.readouterr().out.split()[2:7:4])
    assert learnt < constant


def test_a_frame_gives_slices_and_logged_predictions_and_is_scored_as_its_events(tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"app": rng.random(3000) < 0.5, "ad": rng.integers(5, size=3000) * 1.0, "old": 0.3}
    )
    frame["click"] = rng.random(3000) < 0.1 + 0.4 * frame["app"]
    settings = {
        "name": "m",
        "features": {"*": "category"},
        "metrics": {"slices": ["app", "ad"]},
        "impressions": {"logged_prediction": "old"},
    }
    result = stream_ftrl.fit(settings, frame, label="click")
    rows = result.predictions["impression_id"].astype(int) - 1
    assert result.predictions["app"].tolist() == [str(each).lower() for each in frame["app"][rows]]
    assert result.report["slices"]["ad"].keys() == set("01234")
    assert set(result.predictions["ad"]) == set("01234")
    assert result.report["logged_prediction"]["logged"]["examples"] == 3000
    assert list(result.report["field_importance"]) == ["app", "ad"]
    events = [{"features": row} for row in frame[["app", "ad"]].to_dict("records")]
    scored = result.scorer.predict_batch(frame[["ad", "app"]].assign(click=1))
    assert scored == pytest.approx(result.scorer.predict_batch(events), abs=1e-9)

    frame.to_csv(tmp_path / "t.csv"), (tmp_path / "c").write_text(json.dumps(settings))
    cli(
        "fit",
        "-c",
        tmp_path / "c",
        tmp_path / "t.csv",
        "--label",
        "click",
        "--fields-plot",
        tmp_path / "f.svg",
    )
    assert "app" in (tmp_path / "f.svg").read_text()


def mean_prediction(result):
    return result.scorer.predict_batch({"features": {"site": site}} for site in range(9)).mean()


@pytest.mark.parametrize(
    "kept", [[], ["impression_id"], ["timestamp"], ["timestamp", "request_id"]]
)
def test_a_table_that_is_sorted_by_label_gives_the_true_rate(kept, tmp_path):
    frame = simulated(30_000).sort_values("click", ascending=False, kind="stable")
    frame["timestamp"] -= frame.timestamp % (24 * 60 * MINUTE)
    first, again = (
        stream_ftrl.fit(SETTINGS, frame[["site", "click", *kept]], label="click") for _ in "12"
    )
    assert mean_prediction(first) == pytest.approx(0.12, rel=0.08)
    assert first.report["auc"] < 0.75
    assert first.report == again.report
    if "request_id" in kept:
        lines = tmp_path / "predictions"
        rows = TableRows(frame[["site", "click", *kept]], "click")
        fit_table(build_settings(SETTINGS), rows, False, PassOutputs(predictions=lines))
        order = pd.read_json(lines, lines=True).row
        requests = frame.request_id.iloc[order].dropna()
        assert (requests != requests.shift()).sum() == requests.nunique()


@pytest.mark.parametrize("path", ["bot", "features.bot", "user.bot"])
def test_where_applies_as_in_a_run(path):
    frame = simulated()
    bots = frame.assign(click=True, impression_id="b" + frame.impression_id, bot=True)
    both = pd.concat([frame.assign(bot=False), bots])
    both["user"] = [{"bot": each} for each in both.bot]
    settings = SETTINGS | {"features": {"site": "category"}}
    where = {"impressions": {"where": {path: {"not": True}, "type": "impression"}}}
    clean = stream_ftrl.fit(settings, frame, label="click").report
    found = stream_ftrl.fit(settings | where, both, label="click").report
    assert found["model_digest"] == clean["model_digest"]
    assert found["impressions"] == clean["impressions"] | {"filtered": len(bots)}
    with pytest.raises(SettingsError, match=f"leaves rows out by '{path}', but"):
        stream_ftrl.fit(settings | where, frame, label="click")


def test_a_repeated_id_counts_once_within_a_grace():
    frame = simulated()
    clicked = frame[frame.click]
    both = pd.concat([clicked.assign(click=False), frame, clicked]).sort_index(kind="stable")
    clean, found = (stream_ftrl.fit(SETTINGS, t, label="click").report for t in (frame, both))
    assert found["model_digest"] == clean["model_digest"]
    assert found["impressions"] == clean["impressions"] | {"duplicate": 2 * len(clicked)}
    next_day = pd.concat([frame, frame.assign(timestamp=frame.timestamp + 24 * 60 * MINUTE)])
    assert not stream_ftrl.fit(SETTINGS, next_day, label="click").report["impressions"]["duplicate"]


def test_an_id_that_names_a_request_is_refused():
    frame = simulated()
    frame["impression_id"] = frame.index // 3
    with pytest.raises(SettingsError, match="repeats an id with other features"):
        stream_ftrl.fit(SETTINGS, frame, label="click")


def rare_clicks(size=200_000):
    """Two sites, whose true rates are 1% and 4%."""
    rng = np.random.default_rng(0)
    site = rng.integers(0, 2, size)
    clicks = rng.random(size) < np.array([0.01, 0.04])[site]
    return pd.DataFrame({"timestamp": START + np.arange(size), "site": site, "click": clicks})


def by_site(result):
    return result.scorer.predict_batch({"features": {"site": site}} for site in (0, 1))


KEPT = {
    "a tenth of the negatives": lambda frame, draws: np.where(frame.click, 1, 0.1),
    "negatives by site": lambda frame, draws: np.where(frame.click, 1, 0.5 - 0.45 * frame.site),
    "any row at any rate": lambda frame, draws: np.where(draws < 0.5, 0.1, 0.9),
}


@pytest.mark.parametrize("rate", [1, 0.3])
@pytest.mark.parametrize("kept", KEPT)
def test_weights_give_a_downsampled_table_its_true_rates(kept, rate):
    frame, rng = rare_clicks(), np.random.default_rng(1)
    chance = KEPT[kept](frame, rng.random(len(frame)))
    table = frame.assign(w=1 / chance)[rng.random(len(frame)) < chance]
    result = stream_ftrl.fit(
        SETTINGS | {"sampling": {"negative_rate": rate}}, table, label="click", weight="w"
    )
    assert by_site(result) == pytest.approx([0.01, 0.04], rel=0.2)
    assert list(result.report["field_importance"]) == ["site"]
    learnt = table.iloc[result.predictions["row"]]
    expected = learnt.w * np.where(learnt.click, 1, 1 / rate)
    assert result.predictions["weight"] == pytest.approx(expected.to_numpy())


def test_a_weight_of_zero_leaves_the_row_out_and_each_form_of_weights_agrees(tmp_path):
    frame = simulated().assign(w=lambda frame: frame.index % 4 / 2)
    expected = stream_ftrl.fit(SETTINGS, frame[frame.w > 0], label="click", weight="w")
    frame.to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    for table, label, weight in [
        (tmp_path / "t.csv", "click", "w"),
        (frame, frame.click, frame.w),
        (frame.drop(columns=["click", "w"]), frame.click.tolist(), frame.w.to_numpy()),
    ]:
        found = stream_ftrl.fit(SETTINGS, table, label=label, weight=weight)
        assert found.report["model_digest"] == expected.report["model_digest"]


def test_each_variant_of_a_comparison_multiplies_the_weights_by_its_own_sampling():
    frame = simulated().assign(w=lambda frame: 0.5 + frame.index % 3)
    rates = [0.25, 0.5]
    found = stream_ftrl.compare(SETTINGS, frame, weight="w", vary={"sampling.negative_rate": rates})
    for rate, row in zip(rates, found.report, strict=True):
        settings = SETTINGS | {"sampling": {"negative_rate": rate}}
        alone = stream_ftrl.fit(settings, frame, label="click", weight="w").report
        assert row["log_loss"] == pytest.approx(alone["log_loss"], rel=1e-6)


@pytest.mark.parametrize("weight", [-1, None, "heavy", float("inf"), 1e30])
def test_a_bad_weight_is_refused(weight):
    frame = simulated(30).assign(w=pd.Series([1, weight, *[1] * 28], dtype=object))
    with pytest.raises(SettingsError, match=r"row 2: the weight '.*' is not a number from 0 to"):
        stream_ftrl.fit(SETTINGS, frame, label="click", weight="w")


@pytest.mark.parametrize(
    ("label", "cause"),
    [([0, 1], "has 2 values for 30 rows"), (np.zeros((30, 2)), "not this ndarray"), (None, "name")],
)
def test_values_that_cannot_be_the_labels_are_refused(label, cause):
    with pytest.raises(SettingsError, match=f"`label` .*{cause}"):
        stream_ftrl.fit(SETTINGS, simulated(30), label=label)


@pytest.mark.parametrize(("click", "other"), [(-1, 0), (1, 1)])
def test_a_table_of_one_class_is_refused_and_writes_no_weights(click, other, tmp_path):
    frame = simulated()
    frame.assign(click=np.where(frame.click, click, other)).to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "c").write_text(json.dumps(SETTINGS))
    options = "--label", "click", "--weights-out", tmp_path / "w"
    done = cli("fit", "-c", tmp_path / "c", tmp_path / "t.csv", *options, code=2)
    assert "a model needs both" in done.stderr
    assert not (tmp_path / "w").exists()


def test_a_time_that_the_settings_name_must_be_in_the_table():
    settings, frame = SETTINGS | {"impressions": {"time": "shown_at"}}, simulated(300)
    with pytest.raises(SettingsError, match=r"time is 'shown_at', but the table has no"):
        stream_ftrl.fit(settings, frame, label="click")
    assert "time" in stream_ftrl.fit(settings, frame, label="click", time="timestamp").predictions


def learnt_rows(labels):
    settings = build_settings(SETTINGS | {"sampling": {"negative_rate": 1}})
    feed = table_feed(settings, pd.DataFrame({"site": "a", "click": labels}), "click")
    return np.concatenate([examples.offsets for examples in iter(feed.next, None)])


def in_time_order(rate, size=60_000):
    return np.random.default_rng(0).random(size) < np.resize(rate, size)


def with_rows(labels, rows, label):
    labels[rows] = label
    return labels


@pytest.mark.parametrize(
    "labels",
    [
        in_time_order(0.02),
        in_time_order(0.5, 40),
        in_time_order(np.geomspace(0.3, 0.01, 60_000)),
        in_time_order(np.repeat([0.1, 0.01], 5000)),  # by day and by night
        in_time_order(np.random.default_rng(1).beta(2, 3, 3000).repeat(20)),  # users' sessions
        with_rows(in_time_order(0.05), slice(9000, 9040), True),  # a bot
        np.resize([True, *[False] * 9], 60_000),  # the clicked item of each request comes first
    ],
)
def test_a_table_without_times_keeps_its_order(labels):
    assert (learnt_rows(labels) == np.arange(len(labels))).all()


@pytest.mark.parametrize(
    "labels",
    [
        np.sort(in_time_order(0.02)),
        np.sort(in_time_order(0.5, 100))[::-1],
        np.sort(in_time_order(0.02).reshape(30, -1)).ravel(),  # each day by itself
        np.append(in_time_order(0.02), [True] * 200),  # late clicks
        np.append(in_time_order(0.1), [True] * 100),  # few, but the model would end on them
        np.append(in_time_order(0.1), [False] * 9000),  # added negatives
    ],
)
def test_a_table_whose_order_follows_the_label_is_shuffled(labels):
    last = labels[learnt_rows(labels)[-len(labels) // 2 :]]
    assert last.mean() == pytest.approx(labels.mean(), rel=0.2)
    assert (learnt_rows(labels) != np.arange(len(labels))).mean() > 0.9


def test_a_weight_that_is_made_of_a_feature_leaves_it_a_feature():
    frame = simulated()
    result = stream_ftrl.fit(SETTINGS, frame, label="click", weight=1 / (frame.site + 1))
    assert list(result.report["field_importance"]) == ["site"]


def test_a_repeated_id_has_the_weight_of_its_clicked_row():
    frame = simulated().assign(w=lambda frame: np.where(frame.click, 1, 10))
    both = pd.concat([frame[frame.click].assign(click=False, w=10), frame])
    clean, found = (stream_ftrl.fit(SETTINGS, t, label="click", weight="w") for t in (frame, both))
    assert found.report["log_loss"] == pytest.approx(clean.report["log_loss"], rel=0.01)
    assert set(found.predictions["weight"][found.predictions["label"] == 1]) == {1}


def test_a_bound_reads_its_column_as_numbers(tmp_path):
    cells = ["7,5", "007", "1,7e18", "4,5", "N/A"]
    rows = "".join(f"{cell};a;{n % 2}\n" for n, cell in enumerate(cells))
    (tmp_path / "t.csv").write_text(f"seconds;site;click\n{rows}")
    where = {"impressions": {"where": {"seconds": {"above": 5}}}}
    settings = {"name": "t", "features": {"site": "category"}} | where
    result = stream_ftrl.fit(settings, tmp_path / "t.csv", label="click")
    assert list(result.predictions["row"]) == [0, 1, 2]
