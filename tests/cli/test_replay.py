import csv
import gzip
import json
from datetime import UTC, datetime
from io import BytesIO
from types import SimpleNamespace

import numpy as np
import pytest

from stream_ftrl import Scorer
from stream_ftrl.batches import Blobs
from stream_ftrl.sources.files import LineSource
from stream_ftrl.tools.simulate.messages import Messages, write_lines
from tests.cli.replaying import nonzero, replay
from tests.golden import GOLDEN
from tests.harness import cli
from tests.traffic import Traffic

AVAZU_COUNTS = {"positive": 9615, "negative": 46_047, "duplicate": 299}


@pytest.fixture(scope="module")
def avazu(shared_data, tmp_path_factory):
    """Replays the real log, and gives its report and its output's directory."""
    data, out = shared_data / "avazu", tmp_path_factory.mktemp("avazu")

    def run(*arguments):
        files = data / "impressions.jsonl.gz", data / "clicks.jsonl.gz"
        return replay(out, *files, "--flush", *arguments, config=data / "config.yaml")

    report = run("--predictions", out / "predictions")
    return SimpleNamespace(data=data, out=out, run=run, report=report)


def test_avazu_from_files_gives_its_own_labels_and_the_best_peers_loss(avazu):
    assert nonzero(avazu.report["impressions"]) == AVAZU_COUNTS
    assert avazu.report["log_loss"] <= 0.4148
    with gzip.open(avazu.data / "train.csv.gz", "rt") as file:
        truth = {row["id"]: int(row["click"]) for row in csv.DictReader(file)}
    rows = map(json.loads, (avazu.out / "predictions").read_text().splitlines())
    assert {row["impression_id"]: row["label"] for row in rows} == truth


def test_avazu_through_kafka_with_unlike_partitions(avazu, deployment):
    def messages(name):
        values = gzip.decompress((avazu.data / f"{name}.jsonl.gz").read_bytes()).splitlines()
        events = list(map(json.loads, values))
        return Messages(
            [e["impression_id"].encode() for e in events],
            values,
            np.array([e["timestamp"] for e in events]),
        )

    deployment.impressions = deployment.impressions._replace(partitions=6)
    deployment.clicks = deployment.clicks._replace(partitions=4)
    deployment.write(
        [SimpleNamespace(impressions=messages("impressions"), clicks=messages("clicks"))]
    )
    report = deployment.replay("--flush")
    assert nonzero(report["impressions"]) == AVAZU_COUNTS
    assert report["log_loss"] < 0.42


def test_bloom_admission_on_avazu_holds_a_third_of_the_features(avazu):
    bloom = avazu.run("--set", "model.admission.kind=bloom")
    assert bloom["features"] < 0.34 * avazu.report["features"]
    assert bloom["log_loss"] < 1.005 * avazu.report["log_loss"]


def test_the_same_events_in_another_form_give_the_same_model(tmp_path):
    def rewritten(name, number, time):
        lines = []
        for event in map(json.loads, (GOLDEN / f"{name}.jsonl").read_bytes().splitlines()):
            event |= {
                "timestamp": time(event["timestamp"]),
                "impression_id": number(event["impression_id"]),
            }
            lines += [json.dumps(event, sort_keys=True), " \t"]
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress("\r\n".join(lines).encode("utf-8-sig")))
        return tmp_path / f"{name}.gz"

    files = (
        rewritten(
            "impressions", str, lambda ms: datetime.fromtimestamp(ms / 1000, UTC).isoformat()
        ),
        rewritten("clicks", float, lambda ms: str(ms * 10**6)),
    )
    plain = replay(tmp_path, GOLDEN / "impressions.jsonl", GOLDEN / "clicks.jsonl", "--flush")
    assert replay(tmp_path, *files, "--flush") == plain


def test_outputs_and_what_is_held_without_flush(tmp_path):
    weights, plot, predictions = tmp_path / "w", tmp_path / "curve.png", tmp_path / "p"
    outputs = "--weights-out", weights, "--plot", plot, "--predictions", predictions
    report = replay(tmp_path, GOLDEN / "impressions.jsonl", GOLDEN / "clicks.jsonl", *outputs)
    assert report["impressions"]["held"] > 0
    assert sum(report["impressions"].values()) == 120
    rows = [json.loads(line) for line in predictions.read_text().splitlines()]
    losses = [-np.log(abs(1 - row["label"] - row["prediction"])) for row in rows]
    assert np.average(losses, weights=[row["weight"] for row in rows]) == pytest.approx(
        report["log_loss"]
    )
    assert Scorer.load(weights).to_csr()[1].nnz == report["nonzero_weights"]
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_empty_files_give_a_report_in_valid_json(tmp_path):
    (empty := tmp_path / "empty").touch()
    report = replay(tmp_path, empty, empty, "--flush", "--plot", tmp_path / "curve.png")
    assert (report["log_loss"], nonzero(report["impressions"])) == (None, {})


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ('[\n{"a": 1}\n]'.encode("utf-16"), "events", "is UTF-16"),
        (gzip.compress(b"{}\n" * 1000)[:-20], "events.gz", "cannot read"),
    ],
    ids=["UTF-16", "cut short"],
)
def test_a_file_that_cannot_be_read_is_an_error(tmp_path, content, name, message):
    (tmp_path / name).write_bytes(content)
    files = "--impressions", tmp_path / name, "--clicks", GOLDEN / "clicks.jsonl"
    assert message in cli("replay", "-c", GOLDEN / "config.yaml", *files, code=1).stderr


def test_an_output_never_overwrites_an_input(tmp_path):
    (events := tmp_path / "events").write_text("precious")
    files = "--impressions", events, "--clicks", events, "--predictions", events
    assert "something else" in cli("replay", "-c", GOLDEN / "config.yaml", *files, code=2).stderr
    assert events.read_text() == "precious"


@pytest.mark.parametrize("block", [1, 7, 64])
def test_lines_do_not_depend_on_where_blocks_end(block, monkeypatch):
    monkeypatch.setattr("stream_ftrl.sources.files.MAX_RECORD_BYTES", 100)
    text = BytesIO(b"{a}\n\n" + b"x" * 5000 + b"\n {b}\n{c}")
    lines, found = LineSource("lines", text, block=block), {}
    while not lines.exhausted.all():
        batch = lines.read()
        found |= {
            line: Blobs.item(batch.values, row) for row, line in enumerate(batch.offsets.tolist())
        }
    assert 100 < len(found.pop(3)) < 200
    assert found == {1: b"{a}", 4: b" {b}", 5: b"{c}"}


def test_served_loss_is_the_same_in_replay_and_compare_and_leaves_the_model_alone(tmp_path):
    files, soon = (
        (GOLDEN / "impressions.jsonl", GOLDEN / "clicks.jsonl"),
        ["--set", "weights.gate.min_clicks=1", "--set", "weights.interval=1s"],
    )
    plain, served = (replay(tmp_path, *files, "--flush", *more) for more in (["--no-served"], soon))
    assert plain.pop("field_importance") != served["field_importance"]
    assert plain.items() < served.items()
    assert served["served_log_loss"] not in (None, served["log_loss"])
    inputs = "-c", GOLDEN / "config.yaml", "--impressions", files[0], "--clicks", files[1], *soon
    table = tmp_path / "table.json"
    cli("compare", *inputs, "--flush", "--served", "--vary", "model.factors=8", "--report", table)
    [row] = json.loads(table.read_text())
    assert row["served_log_loss"] == pytest.approx(served["served_log_loss"])


def test_a_replay_of_no_impression_says_so(tmp_path):
    files = tmp_path / "shown", tmp_path / "clicked"
    write_lines(Traffic(3).batches(1000), *files)
    (config := tmp_path / "c").write_text('name: m\nfeatures: {"*": category}')
    replay = "replay", "-c", config, "--impressions", files[0], "--clicks", files[1], "--flush"
    assert "there is no impression" in cli(*replay, "--to", "2001-01-01").stderr
    assert "there is no impression" not in cli(*replay).stderr


@pytest.mark.parametrize("command", [["replay"], ["compare", "--vary", "model.factors=0,8"]])
def test_served_loss_on_a_short_span_comes_with_a_warning(command, tmp_path):
    files = tmp_path / "shown", tmp_path / "clicked"
    (config := tmp_path / "c").write_text('name: m\nfeatures: {"*": category}')
    inputs = "-c", config, "--impressions", files[0], "--clicks", files[1], "--flush", "--served"
    for seconds, warnings in ((600, 1), (3600, 0)):
        write_lines(Traffic(3, events_per_second=1).batches(seconds), *files)
        assert cli(*command, *inputs).stderr.count("no version could have been") == warnings


def test_a_replay_in_which_no_click_matches_writes_no_weights(tmp_path):
    files, weights = (tmp_path / "shown", tmp_path / "clicked"), tmp_path / "w"
    write_lines(Traffic(3, events_per_second=1).batches(5000), *files)
    files[1].write_text(files[1].read_text().replace('"impression_id":"', '"impression_id":"c'))
    (config := tmp_path / "c").write_text('name: m\nfeatures: {"*": category}')
    inputs = "-c", config, "--impressions", files[0], "--clicks", files[1], "--flush"
    assert "error: none of" in cli("replay", *inputs, "--weights-out", weights, code=1).stderr
    assert not weights.exists()


@pytest.mark.parametrize(
    ("lost", "warns"),
    [(slice(0), False), (slice(-1200, None), True), (slice(1200, 2400), True)],
    ids=["nothing", "the end", "the middle"],
)
def test_a_flush_of_live_traffic_warns_only_of_clicks_that_are_lost(lost, warns, tmp_path):
    files = tmp_path / "shown", tmp_path / "clicked"
    write_lines([Traffic(3, events_per_second=10).next(50_000)], *files)
    clicks = files[1].read_text().splitlines(keepends=True)
    del clicks[lost]
    files[1].write_text("".join(clicks))
    (config := tmp_path / "c").write_text('name: m\nfeatures: {"*": category}')
    inputs = "-c", config, "--impressions", files[0], "--clicks", files[1]
    done = cli("replay", *inputs, "--flush", "--no-served")
    assert "skipped" in done.stdout
    assert ("seem to be lost" in done.stderr) == warns
    assert warns or ("could still come" in done.stderr and "WARNING" not in done.stderr)
