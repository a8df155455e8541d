import json
from collections import Counter

import numpy as np

from stream_ftrl.batches import Features
from stream_ftrl.config.loading import build_settings
from stream_ftrl.metrics.quality import Curve, difference
from stream_ftrl.tools.simulate.messages import write_lines
from tests.harness import cli
from tests.model.reference import labelled
from tests.tools.serving import serve
from tests.traffic import Traffic

SETTINGS = build_settings(
    {"name": "m", "features": {"*": "category"}}, ["model.memory_budget=8MiB"]
)


def verdict_on_twins(seed, size=10_000):
    """Two fields have the same effects, and each variant sees one. Rows come in runs of 20."""
    rng, ones, curves = np.random.default_rng(seed), np.ones(size, np.float32), []
    values = rng.integers(10, size=(2, size // 20)).repeat(20, axis=1)
    labels = rng.random(size) < 1 / (1 + np.exp(2 - np.linspace(-1, 1, 10)[values].sum(axis=0)))
    for own in values:
        keys, fields = (own + 1).astype(np.uint64), np.zeros(size, np.uint32)
        features = Features(np.arange(size + 1), keys, ones, ones > 0, fields)
        rows = labelled(features, labels)._replace(watermarks=np.arange(size) * 1000)
        judged = slice(size // 10, size)
        curves.append(Curve())
        curves[-1].add(labels[judged], ones[judged], serve(SETTINGS, [rows])[judged])
    return difference(*curves).verdict


def test_about_five_in_a_hundred_comparisons_of_equals_claim_a_difference():
    verdicts = Counter(map(verdict_on_twins, range(200)))
    print(verdicts)
    assert 4 <= verdicts["better"] + verdicts["worse"] <= 18


def test_compare_varies_features_and_gives_verdicts(tmp_path):
    files = tmp_path / "shown", tmp_path / "clicked"
    write_lines(Traffic(3, events_per_second=5).batches(40_000), *files)
    (config := tmp_path / "c").write_text('name: m\nfeatures: {"*": category}')
    axis = "features.field_02=category,ignore,{kind: list, max_items: 3}"
    inputs = "-c", config, "--impressions", files[0], "--clicks", files[1], "--flush"
    said = cli("compare", *inputs, "--vary", axis, "--report", tmp_path / "r").stderr
    assert said.count("give the same features") == 1 and "ignore" not in said
    first, without, same = json.loads((tmp_path / "r").read_text())
    assert [each["verdict"] for each in (first, without, same)] == [None, "worse", "cannot tell"]
    assert without["low"] < without["served_log_loss"] - first["served_log_loss"] < without["high"]
