"""Slices, logged predictions, which fields matter, and a flood on one slice."""

import json
from collections import defaultdict
from contextlib import nullcontext

import numpy as np
import pytest
from sklearn.metrics import log_loss

from stream_ftrl.config.loading import build_settings
from stream_ftrl.errors import SettingsError
from stream_ftrl.metrics.catalogue import SLICES
from stream_ftrl.snapshots.weights.log import WeightsReader
from stream_ftrl.trainer import restoring
from tests.cli.replaying import replay
from tests.model.reference import labelled, model
from tests.traffic import Traffic
from tests.trainer.rig import Rig

APPS = ['a "b"\n', "007", 7.50, True]
SPELT = ['a "b"\n', "007", "7.5", "true"]


def test_figures_match_a_plain_computation(tmp_path):
    rng, events, clicks, slices = np.random.default_rng(0), [], [], []
    for n in range(6000):
        app, age, tags = rng.integers(4), int(rng.integers(60)), list(rng.choice(list("xyz"), 2))
        features = {"app": APPS[app], "age": age, "tags": ", ".join(tags), "noise": n % 7}
        features["theirs"] = 0.1 + 0.2 * app if n % 3 else None
        events.append({"impression_id": n, "timestamp": 1_700_000_000 + n, "features": features})
        clicks += events[-1:] if rng.random() < 0.1 + 0.2 * app else []
        slices.append(
            {("app", SPELT[app]), ("age", "18.." if age >= 18 else "..18")}
            | {("tags", tag) for tag in tags}
        )
    kinds = {"age": {"kind": "number", "buckets": [18]}, "tags": {"kind": "list", "separator": ","}}
    settings = {
        "name": "m",
        "features": {"*": "category", **kinds},
        "impressions": {"logged_prediction": "features.theirs"},
        "sampling": {"negative_rate": 0.5},
        "metrics": {"slices": ["app", "age", "tags"]},
    }
    for name, lines in {"i": events, "c": clicks, "s": [settings]}.items():
        (tmp_path / name).write_text("\n".join(map(json.dumps, lines)))
    more = "--flush", "--predictions", tmp_path / "p"
    report = replay(tmp_path, tmp_path / "i", tmp_path / "c", *more, config=tmp_path / "s")

    rows = defaultdict(list)
    for line in (tmp_path / "p").read_text().splitlines():
        n, label, weight, _, ours = json.loads(line).values()
        if ours is None:
            continue
        for each in slices[n]:
            rows[each].append((label, weight, ours))
        if theirs := events[n]["features"]["theirs"]:
            rows["logged"].append((label, weight, theirs))
            rows["ours"].append((label, weight, ours))
    found = {(f, v): q for f, each in report["slices"].items() for v, q in each.items()}
    found |= report["logged_prediction"]
    for name in ("difference", "low", "high", "verdict"):
        del found["ours"][name]
    assert found.keys() == rows.keys()
    for name, figures in found.items():
        labels, weights, predictions = np.transpose(rows[name])
        plain = {
            "examples": len(labels),
            "impressions": weights.sum(),
            "clicks": labels.sum(),
            "log_loss": log_loss(labels, predictions, sample_weight=weights),
            "calibration": weights @ predictions / labels.sum(),
        }
        assert figures == pytest.approx({key: plain[key] for key in figures}, rel=1e-5)
    first, *others = report["field_importance"]
    assert first == "app" and set(others) == {"age", "tags", "noise"}


def test_a_slice_must_have_categories():
    with pytest.raises(SettingsError, match="price must be a feature with categories"):
        features = {"price": {"kind": "number", "transform": "log"}}
        build_settings({"name": "m", "features": features, "metrics": {"slices": ["price"]}})


def test_importance_is_the_loss_added_by_predicting_without_the_field():
    batch, learner, added = Traffic(3, interactions=2).next(1500), model(), np.zeros(3)
    for row in range(batch.size):
        one = batch.features().between(row, row + 1)
        one = one._replace(fields=np.array([5, 5, 6], np.uint32))
        for at, kept in enumerate(([0, 1, 2], [2], [0, 1])):
            less = one._make((np.array([0, len(kept)]), *(column[kept] for column in one[1:])))
            p = learner.predict(less)[0]
            added[at] -= np.log(p if batch.labels[row] else 1 - p)
        learner.learn(labelled(one, batch.labels[row]), np.ones(1, np.float32))
    assert list(learner.fields.importance().values()) == pytest.approx(
        (added[1:] - added[0]) / 1500, abs=1e-6
    )


class Flood:
    """Bots click most impressions of one campaign in ten."""

    def __init__(self, response, *overrides, share=0.6):
        self.share = share
        traffic = {
            "click_rate": 0.03,
            "interactions": 0,
            "events_per_second": 300,
            "launches": {0: 1},
        }
        self.rig = Rig(f"weights.gate.slices={response}", *overrides, **traffic)
        self.sample, self.random = Traffic(6, **traffic).next(3000), np.random.default_rng(0)
        self.rig.start().run(160)
        self.usual = self.rates()

    def rates(self):
        predictions, own = (
            self.rig.scorer.predict_batch(self.sample.impressions.values),
            self.sample.of_launch(0),
        )
        return np.array([predictions[own].mean(), predictions[~own].mean()])

    def send(self, batch):
        rows = np.flatnonzero(batch.of_launch(0) & (self.random.random(batch.size) < self.share))
        keys, values, times = ([column[row] for row in rows] for column in batch.impressions)
        self.rig.cluster.write(
            "clicks", (bots := batch.clicks._make((keys, values, np.array(times))))
        )
        assert bots.size
        return batch.impressions, batch.clicks


def test_a_flooded_slice_is_held_while_the_rest_is_published(caplog):
    flood = Flood("hold")
    version = flood.rig.run(100, flood.send).scorer.version
    assert flood.rig.start().run(40, flood.send).scorer.version > version + 2
    assert flood.rates() == pytest.approx(flood.usual, rel=0.5)
    assert "the click rate of field_06 = " in caplog.text
    [(field, value)] = flood.rig.status.weights.shifted.values()
    assert field == "field_06"
    gauge = next(metric for metric in SLICES.metrics if metric.name == "slice_shifted")
    assert gauge.read(flood.rig.status) == {(field, value): 1}
    assert flood.rig.run(60).status.weights.shifted and flood.rates()[0] < 1.5 * flood.usual[0]


def test_with_sampling_a_hold_leaves_the_rest_at_its_true_rate():
    flood = Flood("hold", "sampling.negative_rate=0.03")
    assert flood.rig.run(100, flood.send).status.weights.shifted
    truth = flood.sample.probabilities[~flood.sample.of_launch(0)].mean()
    served = [flood.rig.run(20, flood.send) and flood.rates()[1] for _ in range(5)]
    assert np.mean(served) == pytest.approx(truth, rel=0.2)


def test_a_flooded_slice_can_shut_the_gate_and_be_accepted():
    flood = Flood("shut")
    assert flood.rig.run(100, flood.send).status.weights.refusal == "label_shift"
    flood.rig.ask("accept")
    assert flood.rig.run(60, flood.send).status.weights.refusal is None and flood.rates()[0] > 0.4


def test_a_hold_outlasts_a_change_of_features():
    flood = Flood("hold")
    flood.rig.run(100, flood.send).start("features.field_05=ignore").run(80, flood.send)
    assert flood.rig.status.weights.shifted and flood.rates()[0] < 1.5 * flood.usual[0]


@pytest.mark.parametrize("way", ["rollback", "promote"])
def test_a_hold_outlasts_a_return_to_a_model_that_has_learnt_the_flood(way, monkeypatch):
    flood = Flood("hold")
    monkeypatch.setattr(
        restoring, "checkpoints_log", lambda _: nullcontext(rig.logs["m.checkpoints"])
    )
    rig = flood.rig.run(100, flood.send)
    rig.trainer.stop()
    generation = rig.start().checkpoint.generation
    if way == "promote":
        rig.start(promote=f"m@{generation}")
    else:
        assert rig.ask("rollback", generation) is None
    assert rig.run(60, flood.send).status.weights.shifted
    assert flood.rates()[0] < 1.5 * flood.usual[0]


FRESH = "fresh.enabled=true", "fresh.window=4s", "fresh.grace=2s", "join.window=1m"


def test_a_start_withdraws_the_fresh_layer_that_a_crash_left():
    flood = Flood("hold", *FRESH, share=0.15)
    reader = WeightsReader(flood.rig.run(30, flood.send).logs["m.weights"])
    assert reader.poll().manifest.fresh
    assert flood.rates()[0] > 1.5 * flood.usual[0]
    flood.rig.start()
    assert not len(reader.poll().version.weights.corrections.keys)
    assert flood.rates() == pytest.approx(flood.usual, rel=0.3)
    flood.rig.run(120, flood.send)
    assert flood.rates()[0] < 1.5 * flood.usual[0]


def test_the_fresh_layer_does_not_spread_a_flood_over_all_the_traffic():
    flood = Flood("hold", *FRESH)
    assert flood.rig.run(30, flood.send) and flood.rates()[1] < 1.5 * flood.usual[1]


def test_the_fresh_layer_does_not_wait_for_labels_that_take_longer_than_max_hold():
    flood = Flood("hold", *FRESH, "weights.gate.max_hold=30s")
    assert flood.rig.run(30, flood.send) and flood.rates()[0] > 8 * flood.usual[0]
