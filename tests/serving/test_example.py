"""The example's weights, in every scorer."""

import json
import runpy
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest

from stream_ftrl import Scorer
from tests.serving.server import serving

EXAMPLE = Path(__file__).parents[2] / "examples/warm_start.py"
EVENTS = [{"site": site, "ad": ad} for site in ("sport", "news", "new") for ad in (3, 30)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The file that the example saves, and what its own scorer predicts."""
    with chdir(directory := tmp_path_factory.mktemp("example")):
        scorer = runpy.run_path(str(EXAMPLE))["scorer"]
    return directory / "weights.safetensors", scorer.predict_batch(EVENTS).tolist()


def test_the_saved_model_has_learnt_the_simulated_rates(saved):
    path, predictions = saved
    assert Scorer.load(path).predict_batch(EVENTS).tolist() == predictions
    assert predictions[:4] == pytest.approx([0.22, 0.02, 0.02, 0.02], abs=0.03)


def test_serve_loads_it(saved, tmp_path):
    path, predictions = saved
    with serving(tmp_path, "--weights", path) as server:
        answers = [server.post("/v1/predict", event)[1]["prediction"] for event in EVENTS]
    assert answers == predictions


def test_java_loads_it(saved, java_scorer):
    path, predictions = saved
    lines = "".join(f"{json.dumps(event)}\n" for event in EVENTS)
    printed = subprocess.check_output([*java_scorer, path], input=lines, text=True)
    assert list(map(float, printed.split())) == pytest.approx(predictions, abs=1e-6)
