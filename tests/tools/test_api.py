"""`fit`, `replay`, `compare` and `draft` as a notebook uses them."""

import json
import pickle
from datetime import UTC, date, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import yaml

from stream_ftrl import StreamFtrlError, compare, draft, fit, replay
from stream_ftrl.config.loading import load_settings
from stream_ftrl.trainer.restoring import load_named
from tests.harness import cli

START = 1_700_000_000_000
SETTINGS = {"name": "t", "features": {"site": "category", "ad": "category"}}
SAMPLED = SETTINGS | {"sampling": {"negative_rate": 0.3}}
GOLDEN = Path(__file__).parents[1] / "golden"
CONFIG = GOLDEN / "config.yaml"
FILES = {side: GOLDEN / f"{side}.jsonl" for side in ("impressions", "clicks")}


def simulated(size=4000):
    rng = np.random.default_rng(0)
    site = rng.integers(9, size=size)
    return pd.DataFrame(
        {
            "impression_id": [f"i{row}" for row in range(size)],
            "timestamp": START + np.arange(size) // 4 * 5000,
            "site": site,
            "ad": rng.integers(30, size=size),
            "click": rng.random(size) < 0.05 * site,
        }
    )


def digest(result):
    return result.report["model_digest"]


@pytest.fixture
def on_disk(tmp_path):
    """The arguments that name the settings, the table and its label."""
    (tmp_path / "s").write_text(json.dumps(SETTINGS))
    simulated().sample(frac=1, random_state=0).to_csv(tmp_path / "t.csv", index=False)
    return "-c", tmp_path / "s", tmp_path / "t.csv", "--label", "click"


# Predictions


def test_predictions_stand_beside_their_rows_in_any_order():
    ordered = simulated()
    mixed = ordered.sample(frac=1, random_state=0)
    for frame in ordered, mixed:
        found = fit(SETTINGS, frame, label="click").predictions
        frame["p"] = found["prediction"]
        assert found["row"].tolist() == list(range(len(frame)))
        assert found["impression_id"].tolist() == frame.impression_id.tolist()
        assert found["label"].tolist() == frame.click.tolist()
    assert mixed.p.sort_index().equals(ordered.p)


def test_rows_that_were_left_out_get_no_prediction():
    frame = simulated().sample(frac=1, random_state=0).set_index("site", drop=False)
    found = fit(SAMPLED, frame, label="click").predictions
    with pytest.raises(ValueError, match="Length of values"):
        frame["p"] = found["prediction"]
    frame["p"] = pd.Series(found["prediction"], found["row"]).reindex(range(len(frame))).values
    by_id = dict(zip(found["impression_id"], found["prediction"], strict=True))
    assert frame.dropna().set_index("impression_id").p.to_dict() == by_id


@pytest.mark.parametrize("first", [np.int64(-5), np.uint64(2**63 - 5)])
def test_predictions_can_be_joined_on_whole_numbers(first):
    ids = first + np.arange(200, dtype=first.dtype)
    frame = pl.from_pandas(simulated(200).assign(impression_id=ids))
    found = pl.DataFrame(fit(SETTINGS, frame, label="click").predictions)
    assert len(frame.join(found, on="impression_id")) == 200


def test_a_tables_lines_name_their_rows(on_disk, tmp_path):
    cli("fit", *on_disk, "--predictions", tmp_path / "p")
    lines = pd.read_json(tmp_path / "p", lines=True).sort_values("row")
    assert lines.impression_id.tolist() == pd.read_csv(on_disk[2]).impression_id.tolist()
    in_python = fit(SETTINGS, on_disk[2], label="click").predictions
    np.testing.assert_allclose(lines.prediction, in_python["prediction"], rtol=1e-6)


# Forks


@pytest.mark.parametrize("settings", [SETTINGS, SAMPLED])
def test_two_halves_give_the_model_of_the_whole_and_leave_the_first_alone(settings, caplog):
    frame = simulated()
    first = fit(settings, frame[:2000], label="click")
    before = first.scorer.predict_batch(frame)
    whole = fit(settings, frame, label="click")
    for start in first, first, pickle.loads(pickle.dumps(first)):
        assert digest(fit(settings, frame[2000:], label="click", fork_from=start)) == digest(whole)
    assert np.array_equal(first.scorer.predict_batch(frame), before)
    assert not caplog.text


def test_rows_that_a_fork_has_learnt_are_skipped_and_counted(caplog):
    frame = simulated()
    first = fit(SETTINGS, frame[:2000], label="click")
    again = fit(SETTINGS, frame, label="click", fork_from=first)
    assert digest(again) == digest(fit(SETTINGS, frame, label="click"))
    assert again.predictions["row"].tolist() == list(range(2000, 4000))
    compare(SETTINGS, frame, vary={"model.factors": [8]}, fork_from=first)
    assert ["rows up to then are skipped: 2,000" in each for each in caplog.messages] == [True] * 2
    with pytest.raises(StreamFtrlError, match="the table has no later row"):
        fit(SETTINGS, frame[:2000], label="click", fork_from=first)


def test_a_table_without_times_is_learnt_whole_and_the_last_time_is_kept(caplog):
    frame = simulated()
    first = fit(SETTINGS, frame[:2000], label="click")
    second = fit(SETTINGS, frame[2000:].drop(columns="timestamp"), label="click", fork_from=first)
    assert "learnt twice" in caplog.text
    assert second._model.info.examples == 4000
    with pytest.raises(StreamFtrlError, match="the table has no later row"):
        fit(SETTINGS, frame[:2000], label="click", fork_from=second)


def test_a_fork_with_no_row_to_learn_is_told_why():
    frame = simulated()
    first = fit(SETTINGS, frame[:2000], label="click")
    with pytest.raises(StreamFtrlError, match="each row of the table has a weight of 0"):
        fit(SETTINGS, frame[2000:], label="click", weight=np.zeros(2000), fork_from=first)


def test_a_fork_of_a_saved_model_is_saved_with_its_time_and_no_skip(deployment):
    deployment.configure(features=SETTINGS["features"])
    frame = simulated()
    first, second = (f"{deployment.name}-{number}" for number in "12")
    fit(deployment.config, frame[:2000], label="click", save_as=first)
    frame.to_parquet(table := deployment.directory / "table.parquet")
    deployment.cli("fit", table, "--label=click", f"--fork-from={first}@1", f"--as={second}")
    saved = load_named(load_settings(deployment.config), second).manifest
    assert saved.model_digest == digest(fit(deployment.config, frame, label="click"))
    assert (saved.info.clock, saved.info.skips) == (frame.timestamp.max(), [])


def test_weights_are_no_start_of_a_fork(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scorer = fit(SETTINGS, simulated(), label="click").scorer
    scorer.save("weights")
    for start in scorer, "weights", Path("weights"), "gone/weights", "gone.safetensors":
        with pytest.raises(StreamFtrlError, match="lack the optimiser's state"):
            fit(SETTINGS, simulated(), label="click", fork_from=start)


# Nothing to learn


def events(directory, shown, clicked, start=START):
    """Files of so many impressions, of which the first are clicked."""
    ids = [{"impression_id": n, "timestamp": start + n} for n in range(shown)]
    lines = [json.dumps(each | {"features": {"site": "a"}}) for each in ids]
    (directory / "shown").write_text("\n".join(lines))
    clicks = [json.dumps(each | {"timestamp": each["timestamp"] + 500}) for each in ids[:clicked]]
    (directory / "clicked").write_text("\n".join(clicks))
    return {"impressions": directory / "shown", "clicks": directory / "clicked"}


@pytest.mark.parametrize(
    ("shown", "clicked", "flush", "cause"),
    [
        (0, 0, True, "no example was learnt.* has no impression"),
        (20, 5, False, "no example was learnt.* 20 held.* --flush"),
        (20, 0, True, "no positive example was learnt.* 20 negative"),
        (20, 20, True, "no negative example was learnt.* 20 positive"),
    ],
)
def test_a_pass_without_both_labels_gives_no_scorer(shown, clicked, flush, cause, tmp_path):
    with pytest.raises(StreamFtrlError, match=cause):
        replay(SETTINGS, **events(tmp_path, shown, clicked), flush=flush)


def test_filtered_files_are_not_said_to_be_unsorted(tmp_path):
    settings = SETTINGS | {"impressions": {"where": {"kind": "shown"}}}
    with pytest.raises(StreamFtrlError, match=r"20 filtered\.$"):
        replay(settings, **events(tmp_path, 20, 5), flush=True)


def test_such_a_pass_has_a_report_but_no_weights_and_no_saved_model(deployment):
    directory = deployment.directory
    files = [f"--{side}={path}" for side, path in events(directory, 20, 0).items()]
    assert deployment.replay(*files, "--flush")["impressions"]["negative"] == 20
    for output in f"--weights-out={directory / 'w'}", f"--as={deployment.name}":
        assert "no positive" in deployment.cli("replay", *files, "--flush", output, code=1).stderr
    assert not (directory / "w").exists()
    with pytest.raises(StreamFtrlError, match="no checkpoint"):
        load_named(load_settings(deployment.config), deployment.name)


def test_a_fork_may_go_on_with_one_label(tmp_path):
    frame = simulated()
    first = fit(SETTINGS, frame, label="click")
    files = events(tmp_path, 20, 0, start=int(frame.timestamp.max()) + 1)
    unclicked = frame[:20].assign(click=False, timestamp=frame.timestamp.max() + 1)
    before = first.scorer.predict_batch(frame).mean()
    for second in (
        replay(SETTINGS, **files, flush=True, fork_from=first),
        fit(SETTINGS, unclicked, label="click", fork_from=first),
    ):
        assert second.scorer.predict_batch(frame).mean() < before


# Comparisons and drafts


def test_compare_gives_what_the_command_gives(on_disk, tmp_path):
    axes = "--vary=model.factors=0,3", "--vary=features.site=category,ignore"
    cli("compare", *on_disk, *axes, "--report", tmp_path / "r")
    vary = {"model.factors": np.array([0, 3]), "features.site": ("category", "ignore")}
    result = compare(SETTINGS, pd.read_csv(on_disk[2]), vary=vary)
    assert result.report == json.loads((tmp_path / "r").read_text())
    assert len(repr(result).splitlines()) == 5
    assert repr(result).splitlines()[2].endswith("worse")


def test_compare_takes_files_and_values_of_any_kind():
    site = {"kind": "list", "separator": ","}
    vary = {"features.site": [site], "model.half_life": [None]}
    [variant] = compare(SETTINGS, **FILES, flush=True, vary=vary).report
    tree = SETTINGS | {"features": {"site": site, "ad": "category"}, "model": {"half_life": None}}
    alone = replay(tree, **FILES, flush=True).report
    assert variant["log_loss"] == pytest.approx(alone["log_loss"])


def test_a_value_to_try_may_be_an_array():
    settings = SETTINGS | {"features": {"site": "number"}}
    vary = {"features.site.buckets": [np.array([2, 5]), [np.int64(2), 5]]}
    first, second = compare(settings, simulated(500), vary=vary).report
    assert first["setting"] == second["setting"] == "features.site.buckets=[2,5]"


def test_a_draft_shows_as_the_commands_and_goes_into_fit(on_disk):
    frame = pd.read_csv(on_disk[2])
    drafted = draft(frame)
    assert repr(drafted) == cli("check", "--draft", on_disk[2]).stdout
    assert digest(fit(drafted, frame, label="click")) == digest(fit(SETTINGS, frame, label="click"))
    drafted["features"]["ad"] = "ignore"
    assert yaml.safe_load(str(drafted))["features"] == {"site": "category", "ad": "ignore"}


def test_a_draft_of_a_table_without_times_goes_into_fit():
    frame = simulated().drop(columns="timestamp")
    drafted, listed = (fit(each, frame, label="click") for each in (draft(frame), SETTINGS))
    assert digest(drafted) == digest(listed)


def test_a_draft_of_files_goes_into_replay():
    assert replay(draft(**FILES), **FILES, flush=True).report["impressions"]["positive"] > 0


def test_a_draft_says_what_needs_an_edit(caplog):
    drafted = draft(simulated().assign(site=1, ad=1))
    [problem] = drafted.problems
    assert problem in caplog.text
    assert repr(drafted).endswith(f"# the draft needs an edit: {problem}.\n")


# Summaries and curves


def test_a_result_shows_as_a_few_lines():
    result = fit(SETTINGS, simulated(), label="click")
    assert f"log loss {result.report['served_log_loss']:.4f}" in repr(result)
    assert len(repr(result).splitlines()) < 8


@pytest.mark.parametrize(("size", "column"), [(4000, "served_prediction"), (150, "prediction")])
def test_the_curve_is_the_loss_so_far_beside_the_constant_rates(size, column, tmp_path):
    frame = simulated(size)
    result = fit(SAMPLED, frame.assign(timestamp=START + 1000 * frame.index), label="click")
    rows = pd.DataFrame(result.predictions).dropna(subset=column)
    rate = np.average(rows.label, weights=rows.weight)
    own, constant = (
        (-np.log(abs(1 - rows.label - predictions)) * rows.weight).cumsum().to_numpy()
        for predictions in (rows[column], rate)
    )
    level = constant[-1] / rows.weight.sum()
    curve, flat = result.plot(tmp_path / "curve.svg").lines
    examples, drawn = curve.get_data()
    assert examples[-1] == len(rows)
    np.testing.assert_allclose(drawn, (own / constant * level)[examples - 1], rtol=1e-4)
    assert drawn[-1] == pytest.approx(result.report[column.replace("prediction", "log_loss")], 1e-4)
    assert flat.get_ydata() == pytest.approx([level, level], 1e-4)
    assert "constant rate" in (tmp_path / "curve.svg").read_text()


# Arguments


def test_a_start_may_be_a_time_of_any_type():
    times = replay(CONFIG, **FILES, flush=True).predictions["time"]
    middle = times[len(times) // 2]
    zoned = pd.Timestamp(middle, tz=UTC).tz_convert("Asia/Tokyo")
    for start in middle, middle.item(), zoned:
        later = replay(CONFIG, **FILES, flush=True, start=start).predictions["time"]
        assert later.min() == middle
    for start in date(2001, 1, 1), datetime.now(UTC) - zoned + timedelta(days=1):
        assert len(replay(CONFIG, **FILES, flush=True, start=start).predictions["time"]) == len(
            times
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda frame: fit(frame, SETTINGS, label="click"), "settings must be .* DataFrame"),
        (lambda frame: draft(SETTINGS, frame), "settings must be .* DataFrame"),
        (lambda _: draft(CONFIG), "table first"),
        (lambda frame: fit(None, frame, label="click"), "settings must be .* NoneType"),
        (lambda frame: fit("name: t\nsecret", frame, label="click"), "a file's path.* str$"),
        (lambda frame: fit(SETTINGS, frame, label="click", fork_from={}), "fork_from must be"),
        (lambda frame: fit(SETTINGS, frame, label="click", save_as=CONFIG), "save_as must be"),
        (lambda frame: replay(SETTINGS, impressions=frame, clicks=frame), "impressions must be"),
        (lambda _: replay(CONFIG, **FILES, start=START), "start must be"),
        (lambda frame: compare(SETTINGS, frame, vary=["model.factors=0,8"]), "vary must be a dict"),
        (lambda frame: compare(SETTINGS, frame, vary={"model.factors": 8}), "list of the values"),
        (lambda frame: compare(SETTINGS, frame, vary={"model.factors": []}), "a value is empty"),
        (lambda frame: compare(SETTINGS, frame, start="3d"), "a table is read whole"),
        (lambda frame: draft(frame, label=frame.click), "label must be a column's name"),
    ],
)
def test_a_wrong_argument_gets_our_own_message(call, message):
    with pytest.raises(StreamFtrlError, match=message):
        call(simulated(50))
