import time

import numpy as np
import pytest

from stream_ftrl.batches import Blobs, Correction
from stream_ftrl.config.base import HOUR, SECOND
from stream_ftrl.config.loading import build_settings
from stream_ftrl.errors import NewerFormatError
from stream_ftrl.join.audit import Evidence
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.model.model import Model
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.snapshots.weights.log import WeightsReader, list_versions
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights, rounded
from stream_ftrl.trainer.gate.gate import QualityGate
from stream_ftrl.trainer.gating import GateState
from stream_ftrl.trainer.publisher import Publisher
from tests.snapshots.memory_log import MemoryLog
from tests.traffic import Traffic


class Rig:
    """A model that learns simulated traffic and offers its weights."""

    def __init__(self, *overrides, **traffic):
        self.settings = build_settings({"name": "rig", "features": {"*": "category"}}, overrides)
        self.log, self.model = MemoryLog(), Model(self.settings.model)
        self.traffic, self.now, self.unmatched = Traffic(6, **traffic), 0, []
        self._mark = self.publisher = None
        self.restart()

    def restart(self):
        state = (
            GateState(labels=self.publisher.gate.state.labels) if self.publisher else GateState()
        )
        self.publisher = Publisher(self.log, self.settings, time.monotonic, QualityGate, state)

    def step(self, size=5000, relabel=lambda labels: labels, covered=1.0, seconds=30):
        """Returns why the gate is shut, if it is."""
        self.batch = batch = self.traffic.next(size)
        rows = batch.rows()._replace(labels=relabel(batch.labels))
        self.features = rows.features
        self.publisher.gate.observe(Blobs.blank(size), rows, self.model.learn(rows))
        self.unmatched.append((*rows.watermarks[[0, -1]], batch.labels.sum() * (1 - covered)))
        self.publisher.gate.observe_join(Evidence(JoinStats(), np.array(self.unmatched, float)))
        self.now += seconds * SECOND
        self.offer(self.model.weights(self._mark if self.publisher.takes_changes else None))
        self._mark = self.model.change_cursor()
        return self.publisher.stats().refusal

    def offer(self, weights):
        self.publisher.offer(weights, 0, self.model.stats().examples, self.now)

    def warm(self):
        for _ in range(8):
            self.step()
        return self


def arrays(served):
    weights = served.version.weights
    return [[weights.bias], *(part.tolist() for part in (*weights.linear, *weights.factors))]


@pytest.mark.parametrize(("encoding", "tolerance"), [("float32", 1e-6), ("q2.13", 1e-3)])
def test_a_follower_equals_a_late_reader_and_the_trainer(encoding, tolerance):
    overrides = (
        f"weights.encoding={encoding}",
        "weights.gate.enabled=false",
        "model.memory_budget=1MiB",
    )
    rig = Rig(*overrides, id_lifetime=3000)
    follower, dozer, kinds = WeightsReader(rig.log), WeightsReader(rig.log), set()
    for step in range(60):
        rig.step(2000)
        served = follower.poll()
        kinds.add(served.manifest.parent is None)
        assert arrays(served) == arrays(WeightsReader(rig.log).poll())
        predictions = Predictor(served.version.weights).predict(rig.features)
        assert predictions == pytest.approx(rig.model.predict(rig.features), abs=tolerance)
        if step % 25 == 0:
            rig.log.compact()
            rig.restart()
            assert arrays(dozer.poll()) == arrays(served)
    assert kinds == {True, False}
    assert rig.model.stats().evicted


def test_a_reader_that_misses_a_delta_keeps_its_version_until_the_next_full_one():
    rig = Rig("weights.gate.enabled=false")
    rig.step(50_000)
    reader = WeightsReader(rig.log)
    before = reader.poll().manifest.version
    rig.step(100)
    del rig.log.entries[-2]
    rig.step(100)
    assert reader.poll().manifest.version == before
    rig.step(100, seconds=HOUR // SECOND)
    assert reader.poll().manifest.version == before + 3


def test_the_log_stays_bounded():
    rig = Rig("weights.gate.enabled=false", "weights.keep=2")
    for _ in range(60):
        rig.step(500, seconds=900)
    rig.log.compact()
    versions = list_versions(rig.log)
    assert sum(version.parent is None for version in versions) == 4
    assert len(rig.log.entries) == 2 * len(versions)
    assert len(versions) <= 10


def test_a_first_version_needs_clicks_and_then_sound_traffic_always_passes():
    rig = Rig()
    assert rig.step(100) == "too_few_clicks"
    rig.step(10_000)
    assert {rig.step(size) for size in [200, 3000] * 25} == {None}


def test_a_drift_passes_the_gate_in_the_end():
    rig = Rig(drift_at=60_000).warm()
    assert [rig.step() for _ in range(20)][-3:] == [None] * 3


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"relabel": np.logical_not}, "label_shift"),
        ({"relabel": np.zeros_like, "covered": 0}, "click_coverage"),
    ],
)
def test_bad_labels_are_held_back_however_well_they_are_learnt(fault, reason, caplog):
    rig = Rig().warm()
    served = rig.publisher.stats().version
    for _ in range(3):
        assert {rig.step(**fault) for _ in range(6)} == {reason}
        rig.restart()
    assert WeightsReader(rig.log).poll().manifest.version == served
    assert f"held the weights back ({reason})" in caplog.text


def test_bad_weights_are_held_back():
    rig = Rig().warm()
    good = rig.model.weights()
    for weights, reason in [
        (good._replace(bias=np.nan), "not_finite"),
        (good._replace(bias=good.bias + 1), "calibration"),
        (good._replace(linear=good.linear * 1e-6, factors=good.factors * 0, bias=-2.2), "worse"),
    ]:
        rig.offer(weights)
        assert rig.publisher.stats().refusal == reason


def test_resume_accepts_a_real_change_of_the_click_rate():
    rig = Rig().warm()
    rig.traffic = Traffic(6, click_rate=0.4)
    assert {rig.step() for _ in range(5)} == {"label_shift"}
    rig.publisher.gate.resume()
    assert rig.step() is None


def test_a_pin_serves_an_old_version_until_resumed():
    rig = Rig().warm()
    reader = WeightsReader(rig.log)
    old = reader.poll()
    rig.step()
    rig.publisher.pin(old.manifest.version, rig.now)
    rig.step()
    assert arrays(reader.poll()) == arrays(old)
    rig.publisher.gate.resume()
    rig.step()
    assert arrays(reader.poll()) != arrays(old)


def test_a_newer_format_is_refused_by_name():
    log = MemoryLog()
    log.append([(b"version/1", b'{"format": 4}')])
    with pytest.raises(NewerFormatError, match="weights in format 4"):
        WeightsReader(log).poll()


def test_the_gate_opens_where_one_impression_in_six_thousand_is_clicked():
    rig = Rig(click_rate=0.00016)
    assert [rig.step(100_000) for _ in range(8)][-1] is None


def test_nothing_is_published_while_the_weights_and_their_corrections_stay_the_same():
    rig, fresh = Rig().warm(), Correction.of({7: 0.5})
    version, examples = rig.publisher.stats().version, rig.model.stats().examples
    for correction, added in [(None, 0), (fresh, 1), (fresh, 1), (None, 2), (None, 2)]:
        rig.publisher.offer(rig.model.weights(), 0, examples, rig.now, correction)
        assert rig.publisher.stats().version == version + added


@pytest.mark.parametrize(
    ("shift", "reason"), [(-1, "calibration"), (1, "calibration"), (0.2, None)]
)
def test_recentring_does_not_hide_a_model_that_is_off(shift, reason):
    rig = Rig().warm()
    good = rig.model.weights()
    rig.offer(good._replace(bias=good.bias + 0.01, shift=shift))
    assert rig.publisher.stats().refusal == reason


class Campaigns(Rig):
    """Ten campaigns at 5%. Bots click so many more impressions of the first."""

    def __init__(self, *overrides, launches=None, **traffic):
        launches = {0: 1, **(launches or {})}
        super().__init__(*overrides, click_rate=0.05, launches=launches, **traffic)
        self.random, self.bots = np.random.default_rng(0), 0

    def run(self, steps, bots=0.0, size=2000):
        """How many slices are held after each step."""
        self.bots, held = bots, []
        for _ in range(steps):
            self.step(size, self.flooded)
            held.append(len(self.publisher.stats().shifted))
        return held

    def flooded(self, labels):
        return labels | self.batch.of_launch(0) & (self.random.random(len(labels)) < self.bots)

    def served_over_true(self, rows):
        served = Predictor(WeightsReader(self.log).poll().version.weights).predict(self.features)
        return served[rows].sum() / self.batch.probabilities[rows].sum()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("versions", [1, 10])
def test_a_flood_is_held_from_the_first_version_on_and_through_kills(versions, seed):
    rig = Campaigns("join.window=1m", seed=seed)
    rig.run(versions)
    assert rig.publisher.stats().version == versions
    for _ in range(3):
        rig.restart()
        assert rig.run(4, bots=0.4) == [1] * 4
        # Unheld, it would be near 9. One version knows the campaign by only ten clicks or so.
        assert 0.5 < rig.served_over_true(rig.batch.of_launch(0)) < (2 if versions == 1 else 1.5)
        assert rig.served_over_true(~rig.batch.of_launch(0)) == pytest.approx(1, abs=0.2)


def test_the_clicks_of_a_flood_do_not_raise_the_other_slices_through_recentring():
    rig = Campaigns()
    rig.run(10), rig.run(5, bots=0.4)
    weights = rig.model.weights()
    rig.offer(weights._replace(bias=weights.bias + 0.5, shift=weights.shift + 0.5))
    assert rig.publisher.stats().refusal is None
    assert rig.served_over_true(~rig.batch.of_launch(0)) == pytest.approx(1, abs=0.15)


def test_a_hold_ends_once_the_model_has_forgotten_the_flood():
    rig = Campaigns("join.window=1m")
    rig.run(10), rig.run(3, bots=0.4)
    for _ in range(25):
        held = rig.run(1, size=5000)
        assert rig.served_over_true(rig.batch.of_launch(0)) < 1.6
    assert held == [0]


def test_a_moderate_jump_is_held_for_one_window():
    rig = Campaigns("join.window=2m")
    rig.run(10, size=10_000)
    assert rig.run(7, bots=0.125, size=10_000) == [1, 1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize("factor", [0.1, 4, 10])
def test_a_new_campaign_is_not_held(factor):
    assert not any(Campaigns(launches={21_000: factor}).run(20))


@pytest.mark.parametrize("seed", range(3))
def test_no_hold_outlasts_two_windows_of_a_drift(seed):
    held = Campaigns("join.window=2m", drift_at=50_000, seed=seed).run(22, size=5000)
    assert not any(held[18:])


@pytest.mark.parametrize("encoding", ["float32", "q2.13"])
def test_changes_alone_publish_what_the_whole_model_would(encoding):
    overrides = f"weights.encoding={encoding}", "model.linear.l1=0.5", "model.memory_budget=2MiB"
    rig, kinds = Rig(*overrides, id_lifetime=20_000).warm(), set()
    follower, offer = WeightsReader(rig.log), rig.offer
    rig.offer = lambda weights: (kinds.add(weights.only_changes), offer(weights))
    for step in range(40):
        if rig.step(2000, covered=0 if step in (10, 11) else 1):
            kinds.add("refused")
            continue
        whole = SortedWeights.of(rig.model.weights())
        whole = rounded(whole) if encoding == "q2.13" else whole
        served = follower.poll().version.weights
        for ours, theirs in zip(served.tables[:2], whole.tables, strict=False):
            assert np.array_equal(ours.keys, theirs.keys)
            assert np.array_equal(ours.values, theirs.values)
        assert rig.publisher.stats().nonzero == served.flat().nonzero()
    assert kinds >= {True, False}


def test_a_reader_keeps_only_the_version_that_it_serves():
    rig, kept = Rig().warm(), []
    rig.restart()
    for _ in range(4):
        rig.step(200)
    reader = WeightsReader(rig.log, lambda version: kept.append(version.header.version) or version)
    served = reader.poll().manifest.version
    rig.step(200)
    lost = b"chunk/%d/0" % (served - 1), b"chunk/%d/0" % (served + 1)
    rig.log.entries = [entry for entry in rig.log.entries if entry.key not in lost]
    assert reader.poll().manifest.version == served
    assert kept == [served]
