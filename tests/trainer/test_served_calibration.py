"""The calibration metrics are those of what scorers get, though the model may know better."""

import json
from functools import partial

import numpy as np
import pytest

from stream_ftrl.serving.served_model import ServedModel
from stream_ftrl.trainer import served_calibration
from stream_ftrl.trainer.operations import hashed_features
from tests.trainer.rig import Rig


def in_shops(batch, lost=()):
    """Give each impression a shop, and lose the clicks of some shops."""
    shops = {key: "ab"[key[-1] % 2] for key in (*batch.impressions.keys, *batch.clicks.keys)}
    values = []
    for key, value in zip(batch.impressions.keys, batch.impressions.values, strict=True):
        event = json.loads(value)
        event["features"]["shop"] = shops[key]
        values.append(json.dumps(event).encode())
    keys, clicks, times = batch.clicks
    kept = [n for n, key in enumerate(keys) if shops[key] not in lost or n % 2]
    left = batch.clicks._make([[keys[n] for n in kept], [clicks[n] for n in kept], times[kept]])
    return batch.impressions._replace(values=values), left


HALF_OF_A = partial(in_shops, lost="a")


@pytest.fixture
def rig():
    overrides = "metrics={window: 8000, slices: [shop]}", "weights.gate.enabled=false"
    return Rig(*overrides, events_per_second=300).start().run(140, in_shops)


def calibrations(rig):
    """Overall, and of each shop."""
    shops = rig.status.slices["shop"]
    return [rig.status.quality.calibration, shops["a"].calibration, shops["b"].calibration]


def test_a_frozen_version_is_judged_until_a_new_one_is_served(rig):
    assert calibrations(rig) == pytest.approx([1, 1, 1], rel=0.12)
    rig.ask("freeze")
    assert calibrations(rig.run(180, HALF_OF_A)) == pytest.approx([4 / 3, 2, 1], rel=0.12)
    own = rig.trainer.session.pipeline.settled().evaluator.recent()
    assert own.calibration == pytest.approx(1, rel=0.1)
    rig.ask("resume")
    assert calibrations(rig.run(140, HALF_OF_A)) == pytest.approx([1, 1, 1], rel=0.12)


def test_the_served_version_is_judged_with_its_own_features(rig):
    rig.run(180, HALF_OF_A).ask("freeze")
    rig.start("features.shop=category", "features.*=ignore").run(100, HALF_OF_A)
    assert calibrations(rig) == pytest.approx([1, 1, 1], rel=0.12)


def test_its_corrections_count(rig):
    rig.ask("freeze")
    writer = rig.outputs.publisher._writer
    version = writer.served.version
    key = np.array(hashed_features(["shop=a"])["shop"], np.uint64)
    weights = version.weights.with_corrections(key, np.array([-1], np.float32))
    writer.served = writer.served._replace(version=version._replace(weights=weights))
    _, corrected, other = calibrations(rig.run(140, in_shops))
    assert corrected < 0.55 and other == pytest.approx(1, rel=0.12)


def test_the_progressive_figure_stands_after_a_restart_until_there_are_enough_clicks(rig):
    rig.ask("freeze")
    rig.run(100, HALF_OF_A).start().run(2, HALF_OF_A)
    session = rig.trainer.session
    assert session.describe(rig.status).quality == session.pipeline.settled().evaluator.recent()
    assert rig.run(60, HALF_OF_A).status.quality.calibration > 1.2


def test_heavy_traffic_is_sampled(rig, monkeypatch):
    sizes = []
    predict = ServedModel.predict

    def counting(model, events):
        sizes.append(events.size)
        return predict(model, events)

    monkeypatch.setattr(ServedModel, "predict", counting)
    monkeypatch.setattr(served_calibration, "_ROWS_PER_SECOND", 50)
    rig.run(20, in_shops, tick=1)
    assert 500 < sum(sizes) <= 20 * 50
