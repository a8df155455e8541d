import json

import pytest

from stream_ftrl.config.base import HOUR, MINUTE
from stream_ftrl.config.times import format_time, wall_time
from stream_ftrl.trainer import operations
from tests.system.topics import delete_records

START = 1_700_000_000_000


def at(minutes):
    return format_time(START + minutes * MINUTE)


def test_a_time_range_has_the_labels_that_the_whole_log_gives(deployment):
    deployment.load(36_000, events_per_second=10)
    path, labelled = deployment.directory / "predictions", []
    for arguments in (["--flush"], ["--from", at(20), "--to", at(30)]):
        deployment.replay("--predictions", path, *arguments)
        labelled.append(
            [(row["impression_id"], row["label"]) for row in map(json.loads, path.open())]
        )
    assert labelled[1] == labelled[0][12_000:18_000]


def test_run_from_backfills_and_publishes_only_once_caught_up(deployment):
    deployment.configure(weights={"interval": "10ms"}, logs={"interval": "100ms", "format": "json"})
    start = wall_time() // MINUTE * MINUTE - 3 * HOUR
    deployment.load(720_000, start=start)
    since = format_time(start + 20 * MINUTE)
    report, trainer = (
        deployment.replay("--flush", "--from", since),
        deployment.start("run", "--from", since),
    )
    deployment.learns_all_of(trainer, report)
    trainer.until(lambda: operations.list_weights(deployment.settings))
    assert operations.list_weights(deployment.settings)[0]["examples"] > 599_000
    lines = [json.loads(line) for line in trainer.stop().splitlines()]
    assert any(line.get("state") == "backfilling" and "eta_seconds" in line for line in lines)


def test_replay_as_leaves_a_model_that_run_continues_and_a_fork_copies(deployment):
    deployment.load(36_000, events_per_second=10)
    report, saved, fork = (
        deployment.replay("--flush"),
        f"{deployment.name}-a",
        f"{deployment.name}-b",
    )
    half = deployment.replay("--to", at(30), "--as", saved)
    assert deployment.newest(saved)["model_digest"] == half["model_digest"]
    assert deployment.newest() == {}

    continued = deployment.start("run", "--set", f"name={saved}")
    deployment.learns_all_of(continued, report, saved)
    shadow = deployment.start("run", "--set", f"name={fork}", "--fork-from", f"{saved}@1")
    shadow.says(f"restored checkpoint 1 of {saved}: 18,000 examples")
    deployment.learns_all_of(shadow, report, fork)
    continued.stop()
    borrowed = "--set", f"checkpoints.topic={saved}.checkpoints"
    assert f"belongs to the model {saved}" in deployment.cli("run", *borrowed, code=2).stderr


def test_changed_settings_apply_and_are_recorded(deployment):
    deployment.load(36_000, events_per_second=10)
    deployment.replay("--to", at(30), "--as", deployment.name)
    deployment.configure(
        model={"linear": {"alpha": 0.3}, "factors": 3},
        join={"window": "5m"},
        logs={"interval": "5s"},
    )
    deployment.start().reaches("learning").stop()
    [change] = json.loads(deployment.cli("snapshots", "show").stdout)["changes"]
    assert change["settings"] == {
        "join.window": ["10m", "5m"],
        "model.linear.alpha": [0.08, 0.3],
        "model.factors": [8, 3],
    }
    assert change["examples"] == 18_000


def test_starts_outside_the_log_and_empty_partitions_get_a_clear_answer(deployment):
    deployment.load(6000, events_per_second=10)
    error = deployment.cli("replay", "--from", "1h", code=2).stderr
    assert f"its newest record is from {format_time(START + 599_900)}" in error

    delete_records(deployment, deployment.impressions.name)
    deployment.load(6000, events_per_second=10, start=START + HOUR)
    fresh = "--set", "fresh.enabled=true"  # which reads the span a second time
    warning = deployment.cli("replay", "--from", at(0), "--flush", *fresh).stderr
    assert warning.count("Starting at its oldest") == 1
    assert (
        f"retention has deleted what came before. Starting at its oldest, from {at(60)}" in warning
    )

    deployment.cluster.grow_topic(deployment.clicks.name, 3)
    warning = deployment.cli("replay").stderr
    assert "6,000 impressions are held" in warning
    assert f"past the end of {deployment.clicks.name}, partition 2" in warning


def test_a_replay_and_a_comparison_start_warm_from_a_saved_model(deployment):
    deployment.load(36_000, events_per_second=10)
    deployment.replay("--to", at(30), "--as", saved := f"{deployment.name}-a")
    cold = deployment.replay("--flush", "--from", at(30))
    warm = deployment.replay("--flush", "--fork-from", saved)
    assert warm["model_digest"] == deployment.replay("--flush")["model_digest"]
    assert warm["served_log_loss"] < cold["served_log_loss"]
    unserved = 10 * deployment.settings.lag / 1000
    assert warm["served_examples"] == pytest.approx(18_000 - unserved, abs=300)

    table, grid = deployment.directory / "table", ("--vary", "model.linear.l2=0,1")
    deployment.cli("compare", "--flush", "--fork-from", saved, *grid, "--report", table)
    losses = [row["served_log_loss"] for row in json.loads(table.read_text())]
    assert losses == pytest.approx([warm["served_log_loss"]] * 2, rel=0.003)
    early = deployment.cli("replay", "--fork-from", saved, "--from", at(10), code=2)
    assert "judged on labels that it knows" in early.stderr
