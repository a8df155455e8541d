"""`serve`, as a client in another language meets it."""

import errno
import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from stream_ftrl import Chooser, Scorer, StreamFtrlError
from stream_ftrl.cli.serving import serve
from stream_ftrl.config.loading import build_settings
from stream_ftrl.serving.http.launch import metric_labels
from stream_ftrl.serving.http.metrics import ServerMetrics
from stream_ftrl.snapshots.weights.file import write_weights
from tests.golden import EVENTS, GOLDEN
from tests.harness import until
from tests.serving.choosing import ads, model
from tests.serving.server import serving
from tests.system.topics import live_traffic

pytestmark = pytest.mark.new_interpreter

WEIGHTS = GOLDEN / "weights-1-float32.safetensors"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(
        tmp_path_factory.mktemp("serve"), "--weights", WEIGHTS, "--max-candidates", 50
    ) as server:
        yield server


def test_answers_through_curl_equal_the_python_scorers(server, program):
    scorer, request = Scorer.load(WEIGHTS), {"context": EVENTS[0], "candidates": [*EVENTS, 7]}
    curl = [
        program("curl"),
        "-sS",
        "--noproxy",
        "*",
        "-d",
        json.dumps(request),
        f"{server.address}/v1/rank",
    ]
    assert json.loads(subprocess.check_output(curl)) == {
        "predictions": [*scorer.rank(EVENTS[0], EVENTS).tolist(), None],
        "version": scorer.version,
        "errors": [{"index": len(EVENTS), "error": "the record is not one JSON object"}],
    }
    one = {"prediction": scorer.predict(EVENTS[1]), "version": scorer.version}
    assert server.post("/v1/predict", EVENTS[1]) == (200, one)
    assert server.post("/v1/explain", EVENTS[1]) == (200, one | scorer.explain(EVENTS[1]))
    assert server.metric("serve_events_total", outcome="malformed") == 1
    assert server.post("/v1/explain", '{"x": 1e9999999999999999999, "features": {}}')[0] == 200
    wide = server.post("/v1/explain", {"features": {f"f{n}": "a" for n in range(301)}})[1]
    assert wide["prediction"]
    assert "too many features" in wide["error"]
    assert "pairs" not in wide


@pytest.mark.parametrize(
    "client",
    [
        "java Post.java",
        "go run post.go",
        "node post.mjs",
        f"{sys.executable} post.py",
    ],
    ids=["java", "go", "node", "python"],
)
def test_stock_clients_are_answered(server, program, client):
    name, *words = client.split()
    command = [program(name), *words, f"http://{server.address}/v1/predict", json.dumps(EVENTS[1])]
    lines = subprocess.check_output(command, cwd=Path(__file__).parent / "clients", timeout=300)
    expected = server.post("/v1/predict", EVENTS[1])[1]
    assert list(map(json.loads, lines.splitlines())) == [expected] * 4


@pytest.mark.parametrize(
    "header", ["Accept: */*", "Transfer-Encoding: chunked", "Expect: 100-continue"]
)
def test_curls_offer_of_http2_is_ignored(server, program, header):
    words = [program("curl"), "-sS", "--noproxy", "*", "--http2", "-H", header]
    words += ["-d", json.dumps(EVENTS[1]), f"{server.address}/v1/predict"]
    assert json.loads(subprocess.check_output(words)) == server.post("/v1/predict", EVENTS[1])[1]


@pytest.mark.parametrize("route", ["/v1/rank", "/v1/choose"])
def test_nan_and_infinity_in_a_body_are_absent(server, route):
    body = (
        '{"context": {"features": {"site": 7, "x": %s}}, "candidates": [{"features": {"x": %s}}]}'
    )
    absent = server.post(route, body % ("null", "null"))
    assert absent[0] == 200
    assert not absent[1].get("errors")
    assert server.post(route, body % ("NaN", "-Infinity")) == absent


def test_values_that_the_model_does_not_know_are_counted(server):
    event = {"features": dict.fromkeys(EVENTS[0]["features"], "77")}
    until(
        lambda: (
            server.post("/v1/predict", event)
            and server.metric("serve_values_total", kind="unknown")
        ),
        10,
    )
    assert server.metric("serve_age_seconds") > 0


def test_requests_past_the_limits_are_refused_at_once(server):
    with server.begin(2**30) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert server.post("/v1/rank", {"context": {}, "candidates": [{}] * 51})[0] == 422
    for body in (
        "{",
        "[" * 10**5,
        {"context": 1},
        {"context": {}, "candidate": []},
        b'{"\xff": 1}',
    ):
        assert server.post("/v1/rank", body)[0] == 400


def test_schemathesis_finds_nothing(server, tmp_path):
    command = [
        sys.executable,
        "-m",
        "schemathesis.cli",
        "run",
        f"http://{server.address}/openapi.json",
    ]
    options = "--checks=all", "--max-examples=40", "--seed=1"
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "Tested: 7" in result.stdout, result.stdout


@pytest.mark.parametrize("workers", [1, 2])
def test_choices_equal_the_python_choosers(tmp_path, workers):
    write_weights(tmp_path / "a", *model([0, 0.1, 0.2], [0, 1, 2], version=3))
    write_weights(tmp_path / "b", *model([0.1, 0, 0], version=4))
    scorers = {"click": Scorer.load(tmp_path / "a"), "buy": Scorer.load(tmp_path / "b")}
    chooser, changed = Chooser(scorers, score := "bid * click * buy"), 0
    request = {"context": {"features": {"site": "a"}}, "candidates": ads(1, 1, 1, "x")}
    models = "--model", f"click={tmp_path / 'a'}", "--model", f"buy={tmp_path / 'b'}"
    with serving(tmp_path, *models, "--score", score, "--workers", workers) as server:
        for seed in range(10):
            choice = chooser.choose(**request, count=2, seed=seed)
            changed += choice.chosen != chooser.choose(**request, count=2, explore=False).chosen
            assert server.post("/v1/choose", request | {"count": 2, "seed": seed})[1] == {
                "chosen": choice.chosen,
                "scores": [*choice.scores[:3], None],
                "predictions": {name: list(each) for name, each in choice.predictions.items()},
                "propensities": choice.propensities,
                "place_propensities": choice.place_propensities,
                "versions": {"click": 3, "buy": 4},
                "errors": [{"index": 3, "error": "its 'bid' is not a number"}],
            }
        assert server.post("/v1/rank", request)[1]["version"] == 3
        assert server.post("/v1/choose", request | {"count": 0})[0] == 400
        assert server.metric("serve_choices_total") == 10
        assert 0 < server.metric("serve_changed_choices_total") == changed
        assert server.metric("serve_version", model="buy") == 4


@pytest.mark.parametrize(
    ("models", "score", "cause"),
    [
        (["click"], None, "expected NAME=FILE"),
        (["click=none"], None, "cannot read none"),
        (["click=m.yaml", f"click={WEIGHTS}"], None, "two models are named"),
        (["click=m.yaml", f"buy={WEIGHTS}"], None, "need a score"),
        (["click=m.yaml"], "bid * clik", "Did you mean 'click'"),
    ],
)
def test_wrong_models_are_refused_before_any_wait(models, score, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (tmp_path / "m.yaml").write_text("name: m\nfeatures: {ad: category}")
    with pytest.raises(StreamFtrlError, match=cause):
        serve(models=models, score=score)


def test_a_token_is_required_and_sigterm_drains(tmp_path, monkeypatch):
    monkeypatch.setenv("STREAM_FTRL_TOKEN", "s3cret\n")
    with serving(tmp_path, "--weights", WEIGHTS, "--workers", 2) as server:
        codes = [
            server.post("/v1/predict", EVENTS[0], Authorization=each)[0]
            for each in ("", "Bearer é", "Bearer s3cret") * 4
        ]
        assert codes == [401, 401, 200] * 4
        assert server.get("/readyz")
        assert server.metric("serve_requests_total") == 12
        assert "s3cret" not in server.stop()
    monkeypatch.delenv("STREAM_FTRL_TOKEN")
    with serving(tmp_path, "--weights", WEIGHTS) as server, server.begin(2) as connection:
        server.get("/healthz")
        server.child.send_signal(signal.SIGTERM)
        until(lambda: _is_refused(server))
        connection.sendall(b"{}")
        assert connection.recv(100).startswith(b"HTTP/1.1 200")
        server.ends(0)


def test_workers_end_with_a_supervisor_that_is_killed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with serving(tmp_path, "--weights", WEIGHTS, "--workers", 2) as server:
        assert server.get("/healthz")
        host, port = server.address.split(":")
        assert list(tmp_path.glob("*/weights/*.base"))
        server.kill()
        until(lambda: _is_closed(host, int(port)), 60)
        assert not list(tmp_path.glob("*/weights/*.base"))


def test_workers_map_one_copy_and_restart_without_its_origin(tmp_path):
    write_weights(file := tmp_path / "a", *model([0, 0.1, 0.2]))
    with serving(tmp_path, "--weights", file, "--workers", 2) as server:
        answer = server.post("/v1/predict", {"features": {"ad": 2}})
        server.until(lambda: len(_mapped_bases(server)) == 2)
        first, second = (bases := _mapped_bases(server)).values()
        assert first == second
        file.unlink()
        for worker in bases:
            os.kill(worker, signal.SIGKILL)
        server.until(lambda: _mapped_bases(server).keys() - bases.keys())
        assert server.post("/v1/predict", {"features": {"ad": 2}}) == answer


def _mapped_bases(server):
    """By the id of each worker that has mapped the three large tables: their files."""
    pid, found = server.child.pid, {}
    for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
        with suppress(OSError):
            found[int(child)] = set(
                re.findall(r"\S+\.base", Path(f"/proc/{child}/maps").read_text())
            )
    return {child: files for child, files in found.items() if len(files) == 3}


def _is_closed(host, port):
    with socket.socket() as client:
        return client.connect_ex((host, port)) == errno.ECONNREFUSED


def _is_refused(server):
    try:
        return not server.get("/healthz")
    except OSError:
        return True


def test_metrics_have_the_trainers_name_and_a_file_never_takes_it():
    ads = build_settings({"name": "ads", "features": {"ad": "category"}})
    labels = metric_labels({"click": ads, "again": ads, "ads": WEIGHTS, "old": WEIGHTS})
    assert labels == {"click": "ads", "again": "ads", "ads": "ads (file)", "old": "old"}
    metrics = ServerMetrics(labels)
    metrics.count_values("again", [("ad", True)])
    page = metrics.page({"click": (7, 9.0), "again": (8, 1.0), "ads": (1, 99.0)}).decode()
    assert set(re.findall(r'model="(.*?)"', page)) == {"ads", "ads (file)"}
    assert 'serve_version{model="ads"} 7' in page
    assert 'serve_age_seconds{model="ads"} 9' in page


@pytest.mark.parametrize("workers", [1, 2])
def test_it_waits_for_weights_and_follows_them(deployment, workers):
    models = "--model", f"new={deployment.config}", "--model", f"o-1={WEIGHTS}", "--score=new+o-1"
    models += (f"--workers={workers}",)
    with live_traffic(deployment), serving(deployment.directory, *models) as server:
        server.says("waiting for weights")
        deployment.start()
        first = server.post("/v1/predict", {"features": {}})[1]["version"]
        server.until(lambda: server.post("/v1/predict", {"features": {}})[1]["version"] > first)
        choose = "/v1/choose", {"context": {"features": {}}}
        server.until(lambda: server.post(*choose)[1]["versions"]["new"] > first)
        assert server.metric("serve_version", model=deployment.name) >= first
        assert set(re.findall(r'model="(.*?)"', server.get("/metrics"))) == {deployment.name, "o-1"}
