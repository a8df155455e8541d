"""Live, ours beside the logged predictions is what a scorer that follows the topic gave."""

import json
from bisect import bisect_right

import numpy as np
import pytest

from stream_ftrl.batches import Examples
from stream_ftrl.events.features import absence_key
from stream_ftrl.metrics.catalogue import LOGGED
from stream_ftrl.metrics.logged import LoggedPredictions
from stream_ftrl.snapshots.weights.log import WeightsReader, manifest_in
from tests.trainer.rig import Rig


class Watched:
    """A trainer, a scorer that follows it, and what the trainer compared."""

    def __init__(self, monkeypatch, *overrides, logged=lambda batch: batch.probabilities):
        self.rig = Rig("impressions.logged_prediction=theirs", *overrides, events_per_second=100)
        self.times, self.scorers, self.compared, self._logged = [], [], [], logged
        self._follower, add = WeightsReader(self.rig.logs["m.weights"]), LoggedPredictions.add

        def note(predictions, examples: Examples, ours):
            events = map(examples.values.item, range(examples.size))
            pairs = zip(map(json.loads, events), ours.tolist(), strict=True)
            self.compared += [(event, p) for event, p in pairs if not np.isnan(p)]
            add(predictions, examples, ours)

        monkeypatch.setattr(LoggedPredictions, "add", note)
        self.rig.start()

    def run(self, seconds):
        for _ in range(0, seconds, 2):
            before = self._follower.served
            self.rig.run(2, self._send).trainer.session.comparison.wait()
            if self._follower.poll() is not before:
                self.times.append(self.rig.clock.now())
                self.scorers.append(self.rig.scorer)
        return self

    def _send(self, batch):
        pairs = zip(batch.impressions.values, self._logged(batch).tolist(), strict=True)
        values = [json.dumps(json.loads(value) | {"theirs": p}).encode() for value, p in pairs]
        return batch.impressions._replace(values=values), batch.clicks

    def largest_error(self):
        return max(
            abs(self.scorers[bisect_right(self.times, e["timestamp"]) - 1].predict(e) - ours)
            for e, ours in self.compared[::7]
        )

    @property
    def compared_times(self):
        return np.array([event["timestamp"] for event, _ in self.compared])


def test_each_example_is_judged_by_the_version_of_its_time(monkeypatch):
    watched = Watched(monkeypatch, "fresh={enabled: true, window: 4s, grace: 2s}").run(200)
    assert any(len(each._source.model.weights.corrections.keys) for each in watched.scorers[:-4])
    assert watched.largest_error() < 1e-6
    times = watched.compared_times
    assert 0 <= times.min() - watched.times[0] < 1000
    assert len(times) == pytest.approx(np.ptp(times) / 10, rel=0.01)


def test_a_freeze_and_a_restart_with_other_features_are_judged_as_served(monkeypatch):
    watched = Watched(monkeypatch).run(100)
    watched.rig.outputs.publisher.freeze()
    watched.run(80).rig.start("features.field_02=ignore")
    restarted = watched.rig.clock.now()
    watched.rig.outputs.publisher.resume()
    assert watched.run(80).compared_times.max() > restarted + 30_000
    assert watched.largest_error() < 1e-6


def test_examples_whose_version_has_been_compacted_away_are_left_out(monkeypatch):
    watched = Watched(monkeypatch).run(100)
    log, (gone_from, gone_to) = watched.rig.logs["m.weights"], watched.times[-2:]
    watched.rig.start()  # it has seen no version yet, and begins a new chain
    gone = [entry for entry in log.entries if manifest_in(entry)][-2]
    log.entries.remove(gone)
    times = watched.run(80).compared_times
    assert not ((gone_from <= times) & (times < gone_to)).any()
    assert times.max() > gone_to + 20_000
    assert watched.largest_error() < 1e-6


@pytest.mark.parametrize(("factor", "verdict"), [(1, "worse"), (0.05, "better")])
def test_ours_loses_to_the_truth_and_beats_a_poor_incumbent(monkeypatch, factor, verdict):
    watched = Watched(monkeypatch, logged=lambda batch: factor * batch.probabilities).run(120)
    exported = {each.name: each.read(watched.rig.status.logged) for each in LOGGED.metrics}
    losses, bounds = (
        exported["logged_prediction_log_loss"],
        exported["logged_prediction_difference"],
    )
    assert exported["logged_prediction_verdict"][verdict]
    assert bounds["mean"] == pytest.approx(losses["ours"] - losses["logged"], rel=1e-3)
    assert bounds["low"] < bounds["mean"] < bounds["high"]


class Slots:
    """A trainer on simulated ads in three places, whose ad server asks for no place."""

    RATES = np.linspace(0.2, 0.6, 5)  # at the top

    def __init__(self, logged, top):
        features = "features={ad: category, slot: position}"
        self.rig = Rig("impressions.logged_prediction=theirs", features, events_per_second=150)
        self._logged = logged
        self._top = top
        self._random = np.random.default_rng(0)
        self.rig.start()
        self.run(240)

    def run(self, seconds):
        for _ in range(0, seconds, 10):
            self.rig.run(10, self._send).trainer.session.comparison.wait()

    def _send(self, batch):
        keys, values, times = batch.impressions
        ads = self._random.integers(5, size=len(keys))
        slots = self._random.integers(3, size=len(keys))
        real = self.RATES[ads] / (1 + slots)
        own = self.RATES
        if scorer := self.rig.scorer:
            own = scorer.rank({"features": {}}, [{"features": {"ad": ad}} for ad in range(5)])
        theirs = self._logged(own=own[ads], top=self.RATES[ads], real=real)
        shown = []
        for value, ad, slot, p in zip(values, ads.tolist(), slots.tolist(), theirs, strict=True):
            features = {"ad": ad, "slot": slot or self._top}
            event = json.loads(value) | {"features": features, "theirs": float(p)}
            shown.append(json.dumps(event).encode())
        hit = np.flatnonzero(self._random.random(len(keys)) < real)
        clicks = [[keys[at] for at in hit], [shown[at] for at in hit], times[hit]]
        return batch.impressions._replace(values=shown), batch.clicks._make(clicks)


@pytest.mark.parametrize("top", [0, None])
def test_with_a_position_a_model_does_not_beat_itself(top):
    qualities, difference = Slots(lambda own, **_: own, top).rig.status.logged
    assert qualities["ours"].examples > 5000
    assert qualities["ours"].click_rate == pytest.approx(Slots.RATES.mean(), abs=0.02)
    assert difference.difference == pytest.approx(0, abs=1e-6)
    assert difference.verdict == "cannot tell"


@pytest.mark.parametrize(
    ("logged", "is_beaten"),
    [
        (lambda top, **_: top, False),
        (lambda real, **_: real, False),
        (lambda top, **_: 0.6 * top, True),
    ],
)
def test_with_a_position_only_a_worse_model_is_beaten(logged, is_beaten):
    difference = Slots(logged, 0).rig.status.logged.difference
    assert difference.low is not None
    assert (difference.verdict == "better") == is_beaten


def test_a_restart_keeps_an_absence_as_the_first_place():
    slots = Slots(lambda own, **_: own, None)
    restarted = slots.rig.start().trainer.session.pipeline.settled()
    assert restarted.positions.first_places() == {"slot": absence_key("slot")}
    slots.run(60)
    assert slots.rig.scorer.predict({"features": {"ad": 2}}) == pytest.approx(0.4, abs=0.06)
