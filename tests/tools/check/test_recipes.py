"""Each recipe learns its planted signal, from its own settings and from a draft."""

import gzip
import json
import re

import pytest
import yaml

from stream_ftrl.cli.passes import check, replay
from stream_ftrl.config.loading import build_settings
from tests.harness import cli
from tests.tools.check.samples import FUNNELS, RECIPES, SHAPES, simulate


def files_of(name):
    if name in FUNNELS:
        files = ([RECIPES / name / f"{file}.jsonl.gz"] for file in FUNNELS[name][1])
        return dict(zip(("impressions", "only_if", "clicks"), files, strict=True))
    files = sorted((RECIPES / name).glob("*.gz"))
    return {"impressions": files[-1:], "clicks": files[:1]}


def explored(tree):
    settings = build_settings(tree)
    inner = f"{settings.impressions.features}.".removeprefix("$.")
    return [inner + name for name, field in settings.features.items() if field.explore]


def assert_learns(name, config, tmp_path):
    check(config, **files_of(name))
    replay(config, **files_of(name), flush=True, report=tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    counts = report["impressions"]
    assert (counts["positive"], counts["negative"]) == simulate(name)[1:]
    assert report["normalized_entropy"] < 0.85


def test_every_recipe_is_tested():
    assert {path.name for path in RECIPES.iterdir()} == set(SHAPES)


@pytest.mark.parametrize("name", SHAPES)
def test_the_sample_is_small_and_is_what_the_generator_writes(name):
    files = {path.name: path.read_bytes() for path in (RECIPES / name).glob("*.gz")}
    assert sum(map(len, files.values())) < 64_000
    assert {file: gzip.decompress(data) for file, data in files.items()} == simulate(name)[0]


@pytest.mark.parametrize("name", SHAPES)
def test_the_recipe_learns_the_planted_signal(name, tmp_path):
    assert_learns(name, RECIPES / name / "config.yaml", tmp_path)


@pytest.mark.parametrize("name", SHAPES)
def test_a_draft_from_the_bare_files_learns_it_too(name, tmp_path, capsys):
    # Orders name only the clicks, which could then be the impressions.
    hints = ["impressions.where.event_name=ad_impression"] if name == "purchases" else []
    check(overrides=hints, **files_of(name), draft=True)
    (config := tmp_path / "draft.yaml").write_text(capsys.readouterr().out)
    assert_learns(name, config, tmp_path)
    drafted, shipped = (
        yaml.safe_load(path.read_text()) for path in (config, RECIPES / name / "config.yaml")
    )
    for side in files_of(name):
        for key in ("each", "id", "label_id", "request_id", "time"):
            assert drafted[side].get(key) == shipped[side].get(key)
    assert len(drafted["features"]) <= len(shipped["features"]) + 2  # the user's id is one
    assert explored(drafted) == explored(shipped)
    assert len(explored(drafted)) == (0 if "openrtb" in name else 1)  # a bid request has no ad


# What these write without a deprecated enrichment or code of your own, by their source and docs.
SENT = {
    "segment": r"properties\..*|context\.(locale|timezone|userAgent|(page|campaign|library)\..*)",
    "snowplow": r"(unstruct_event|contexts)_\w+_1\W.*|app_id|platform|(geo|page|mkt|refr)_\w+",
}


@pytest.mark.parametrize(
    ("name", "source"),
    [("segment", "segment"), ("snowplow", "snowplow"), ("purchases", "snowplow")],
)
def test_a_recipe_lists_only_fields_that_its_source_sends(name, source):
    features = yaml.safe_load((RECIPES / name / "config.yaml").read_text())["features"]
    assert [field for field in features if not re.fullmatch(SENT[source], field)] == []


def test_deleted_rows_and_their_tombstones_are_not_malformed(deployment, capsys):
    files, positive, negative = simulate("debezium")
    deployment.write([])
    tree = yaml.safe_load((RECIPES / "debezium/config.yaml").read_text())
    tree["kafka"] = deployment.broker.properties
    for side in ("impressions", "clicks"):
        tree[side]["topic"], records = getattr(deployment, side).name, []
        for line in files[f"{side}.jsonl.gz"].splitlines():
            change = json.loads(line)
            deleted = change | {"op": "d", "before": {"id": change["after"]["id"]}, "after": None}
            records += [(line, 0), (json.dumps(deleted), 0), (None, 0)]
        deployment.send(tree[side]["topic"], records)
    deployment.config.write_text(yaml.safe_dump(tree))
    check(deployment.config)
    report = deployment.replay("--flush")
    counts = report["impressions"]
    assert (counts["positive"], counts["negative"]) == (positive, negative)
    assert counts["malformed"] == report["clicks"]["malformed"] == 0

    bare = {side: {"topic": tree[side]["topic"]} for side in ("impressions", "clicks")}
    bare |= {"name": "a", "kafka": tree["kafka"], "features": {"*": "category"}}
    deployment.config.write_text(yaml.safe_dump(bare))
    capsys.readouterr()
    check(deployment.config, draft=True)
    drafted = yaml.safe_load(capsys.readouterr().out)
    assert drafted["impressions"]["where"] == drafted["clicks"]["where"] == {"op": "c"}


def test_serial_ids_do_not_win_where_the_impressions_are_cut_short(monkeypatch, capsys):
    monkeypatch.setattr("stream_ftrl.tools.check.fields._MOST_ROWS", 400)
    check(**files_of("debezium"), draft=True)
    assert yaml.safe_load(capsys.readouterr().out)["clicks"]["id"] == "after.impression_id"


def test_the_command_takes_files():
    events = RECIPES / "segment/events.jsonl.gz"
    result = cli("check", "--impressions", events, "--clicks", events, code=1)
    assert "impressions.where and clicks.where must tell them apart" in result.stderr
