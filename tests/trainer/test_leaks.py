"""A field that is filled in after the click is never served, and an honest one always is."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml

import stream_ftrl
from stream_ftrl import StreamFtrlError
from stream_ftrl.batches import Blobs, LabelledRows
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.features import FeatureSpec, field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.metrics.recent import RecentExamples
from stream_ftrl.trainer.leaks import LeakWatch
from stream_ftrl.trainer.positions import absence_keys
from tests.harness import cli
from tests.trainer.rig import START, Rig

SETTINGS = {"name": "m", "features": {"*": "category"}, "model": {"memory_budget": "64MiB"}}


def leaks(values, labels, kind="category", rate=1.0):
    settings = build_settings(SETTINGS | {"features": {"x": kind}})
    kept = np.flatnonzero(labels | (np.random.default_rng(len(labels)).random(len(labels)) < rate))
    events = Blobs.of([json.dumps({"features": {"x": values[at]}}).encode() for at in kept])
    hasher = Hasher(FeatureSpec.of(settings), absence_keys(settings))
    rows = LabelledRows.unlabelled(hasher.hash(events)[0])
    weights = np.where(labels[kept], 1, 1 / rate).astype(np.float32)
    recent = RecentExamples()
    recent.add(rows._replace(labels=labels[kept], weights=weights))
    watch = LeakWatch(settings, {field_id("x"): "x"}.get, recent)
    return [leak.name for leak in watch.leaks() if leak.sure]


FORMS = {
    "present": ("category", lambda at: "yes", lambda at: None),
    "absent": ("category", lambda at: None, lambda at: "skipped"),
    "text": ("category", lambda at: f"page{at % 7}", lambda at: ""),
    "distinct": ("category", lambda at: f"click{at}", lambda at: ""),
    "state": ("category", lambda at: "landed", lambda at: f"state{at % 10}"),
    "number": ("number", lambda at: 1 + at / 100, lambda at: 0),
    "sentinel": ("number", lambda at: at / 100, lambda at: -1),
    "larger": ("number", lambda at: 5 + at % 91, lambda at: at % 300 / 100),
    "list": ("list", lambda at: ["scroll", f"buy{at % 5}"], lambda at: []),
}


@pytest.mark.parametrize(("click_rate", "rate"), [(0.02, 1), (0.1, 1), (0.2, 0.1), (0.5, 1)])
@pytest.mark.parametrize("form", FORMS)
def test_a_leak_is_found_in_any_form(form, click_rate, rate):
    random, (kind, clicked, other) = np.random.default_rng(1), FORMS[form]
    labels = random.random(10_000 if rate == 1 else 20_000) < click_rate
    filled = labels & (random.random(len(labels)) < 0.85)
    labels &= random.random(len(labels)) < 0.99  # some clicks come after the window
    values = [(clicked if is_filled else other)(at) for at, is_filled in enumerate(filled)]
    assert leaks(values, labels, kind, rate) == ["x"]


@pytest.mark.parametrize("rate", [1, 0.1, 0.01])
@pytest.mark.parametrize(
    ("shares", "click_rates"),
    [
        ([0.9, 0.1], [0.01, 0.9]),
        ([0.5, 0.5], [0.001, 0.6]),
        ([0.999, 0.001], [0.05, 1]),
        ([0.1] * 10, [0.95] + [0.01] * 9),
        ([0.49, 0.49, 0.02], [0.02, 0.05, 0.99]),
        ([0.5, 0.5], [0.9, 0.99]),
        ([0.05] * 20, [0.05] * 19 + [1]),
        ([1e-5] * 100_000, [0.3] * 100_000),
    ],
    ids=["strong", "decisive", "rare", "first result", "top tier", "high rate", "robot", "id"],
)
def test_an_honest_field_is_no_leak(shares, click_rates, rate):
    random = np.random.default_rng(2)
    for size in (30, 100, 300, 1000, 3000, 10_000):
        values = random.choice(len(shares), size, p=shares)
        labels = random.random(size) < np.array(click_rates)[values]
        assert leaks(values.tolist(), labels, rate=rate) == []


@pytest.mark.parametrize("rate", [1, 0.1])
@pytest.mark.parametrize("blank", [0, None])
def test_an_amount_that_is_mostly_blank_and_decisive_when_large_is_no_leak(blank, rate):
    random = np.random.default_rng(4)
    amounts = np.where(random.random(40_000) < 0.1, random.lognormal(8.5, 1, 40_000), 0).round()
    labels = random.random(40_000) < np.where(amounts > 7000, 0.995, 0.1)
    assert leaks([each or blank for each in amounts.tolist()], labels, "number", rate) == []


@pytest.mark.parametrize("slots", [2, 10])
def test_a_declared_position_is_a_leak_only_if_unclicked_examples_lack_it(slots):
    positions = np.arange(30_000) % slots
    labels = np.random.default_rng(5).random(30_000) < np.where(positions == 0, 0.995, 0.005)
    assert leaks(positions.tolist(), labels, "position") == []
    assert leaks(np.where(labels, positions, None).tolist(), labels, "position") == ["x"]


def table(size=4000, leaking=slice(None)):
    random = np.random.default_rng(3)
    click, dwell = random.random(size) < 0.2, np.zeros(size, int)
    dwell[leaking] = (click * random.integers(500, 90_000, size))[leaking]
    return pd.DataFrame({"site": random.integers(0, 9, size), "dwell": dwell, "click": click})


@pytest.mark.parametrize("leaking", [slice(55_000, None), slice(20_000, 40_000)])
def test_a_leak_in_a_part_of_a_table_is_refused(leaking):
    timed = table(60_000, leaking).assign(timestamp=1_700_000_000 + np.arange(60_000))
    with pytest.raises(StreamFtrlError, match="'dwell' gives the label away"):
        stream_ftrl.fit(SETTINGS, timed, label="click", served=False)


def test_a_refused_fit_leaves_the_files_as_they_were(tmp_path):
    table().to_csv(rows := tmp_path / "rows.csv", index=False)
    (config := tmp_path / "m.yaml").write_text(yaml.safe_dump(SETTINGS))
    (old := tmp_path / "predictions").write_text("old")
    outputs = "--predictions", old, "--weights-out", tmp_path / "w", "--report", tmp_path / "r"
    cli("fit", "-c", config, rows, "--label", "click", *outputs, code=1)
    assert set(tmp_path.iterdir()) == {rows, config, old}
    assert old.read_text() == "old"


def test_compare_refuses_a_leak_that_only_a_variant_has(tmp_path):
    table().to_csv(rows := tmp_path / "rows.csv", index=False)
    settings = SETTINGS | {"features": {"site": "category", "dwell": "ignore"}}
    (config := tmp_path / "m.yaml").write_text(yaml.safe_dump(settings))
    vary = "--vary", "features.dwell=ignore,category"
    result = cli("compare", "-c", config, rows, "--label", "click", *vary, code=1)
    assert "'dwell' gives the label away" in result.stderr


def test_vouching_changes_no_feature():
    plain, vouched = (
        FeatureSpec.of(build_settings(SETTINGS | {"features": {"dwell": entry}}))
        for entry in ("category", {"known_when_scoring": True})
    )
    assert plain == vouched


def test_the_draft_leaves_out_what_check_and_replay_refuse(tmp_path):
    frame, shown, clicked = table(), tmp_path / "shown", tmp_path / "clicked"
    heads = [{"impression_id": f"i{at}", "timestamp": START + 1000 * at} for at in frame.index]
    features = frame[["site", "dwell"]].add_suffix("_ms").to_dict("records")
    events = (head | {"features": own} for head, own in zip(heads, features, strict=True))
    shown.write_text("\n".join(map(json.dumps, events)))
    clicked.write_text("\n".join(json.dumps(heads[at]) for at in frame.index[frame.click]))
    (config := tmp_path / "m.yaml").write_text(yaml.safe_dump(SETTINGS))
    inputs = "-c", config, "--impressions", shown, "--clicks", clicked
    for command in ("check", "replay"):
        assert "'dwell_ms' gives the label away" in cli(command, *inputs, code=1).stderr
    draft = cli("check", *inputs, "--draft").stdout
    assert list(yaml.safe_load(draft)["features"]) == ["site_ms"]
    assert "# Left out, since 'dwell_ms' gives the label away" in draft


def with_landing(batch):
    events = list(map(json.loads, batch.impressions.values))
    for event, label in zip(events, batch.labels, strict=True):
        event["features"]["landed"] = bool(label)
    values = [json.dumps(event).encode() for event in events]
    return batch.impressions._replace(values=values), batch.clicks


def test_run_publishes_a_leak_only_once_it_is_vouched_for():
    rig = Rig().start().run(120, with_landing)
    assert (rig.scorer, rig.status.weights.refusal) == (None, "leak")
    assert rig.start("features.landed={known_when_scoring: true}").run(60, with_landing).scorer


def test_run_stops_publishing_when_a_leak_begins():
    rig = Rig().start().run(150).run(80, with_landing)
    version = rig.scorer.version
    rig.ask("accept")
    assert rig.run(40, with_landing).status.weights.refusal == "leak"
    assert rig.scorer.version == version


def test_a_restart_does_not_clear_a_leak_that_the_stored_examples_cannot_prove():
    def with_rare_landing(batch):
        events = list(map(json.loads, batch.impressions.values))
        for number in np.flatnonzero(batch.labels)[::5]:
            events[number]["features"]["landed"] = True
        values = [json.dumps(event).encode() for event in events]
        return batch.impressions._replace(values=values), batch.clicks

    traffic = {"click_rate": 0.3, "events_per_second": 400, "late_clicks": 0}
    rig = Rig("sampling.negative_rate=0.2", **traffic).start().run(120, with_rare_landing)
    assert rig.status.weights.refusal == "leak"
    version = rig.outputs.publisher.stats().version
    rig.trainer.stop()
    assert rig.start().run(20, with_rare_landing).status.weights.refusal == "leak"
    assert rig.outputs.publisher.stats().version == version
