"""What the gate lets through, delays and refuses."""

import numpy as np
import pytest

from stream_ftrl.batches import Correction
from stream_ftrl.config.base import MINUTE
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.snapshots.weights.log import WeightsReader
from tests.trainer.gate.offering import Rig

A_MINUTE = 6000  # impressions


def scaled(factor):
    """Return a function that makes clicks so many times as common, at a rate of 5%."""
    random = np.random.default_rng(0)

    def relabel(labels):
        draws = random.random(len(labels))
        return np.where(labels, draws < factor, draws < (factor - 1) * 0.05 / 0.95)

    return relabel


def minutes(rig, count, relabel=lambda labels: labels):
    return [rig.step(A_MINUTE, relabel) for _ in range(count)]


def test_a_first_version_needs_clicks_and_then_sound_traffic_always_passes():
    rig = Rig()
    assert rig.step(100) == "too_few_clicks"
    rig.step(10_000)
    assert {rig.step(size) for size in [200, 3000] * 25} == {None}


def test_clicks_count_across_restarts():
    rig = Rig()
    reasons = []
    for _ in range(8):
        reasons.append(rig.step(100))
        rig.restart()
    assert (reasons[0], reasons[-1]) == ("too_few_clicks", None)


def test_the_gate_opens_where_one_impression_in_six_thousand_is_clicked():
    rig = Rig(click_rate=0.00016)
    assert [rig.step(100_000) for _ in range(8)][-1] is None


@pytest.mark.parametrize(("factor", "restarts"), [(0.3, False), (0.3, True), (3, True), (8, False)])
def test_a_real_change_is_delayed_for_max_hold_and_then_served(factor, restarts, caplog):
    rig = Rig("weights.gate.max_hold=5m", click_rate=0.05).warm()
    relabel = scaled(factor)
    reasons = []
    for _ in range(20):
        reasons += minutes(rig, 1, relabel)
        if restarts:
            rig.restart()
    assert reasons == ["label_shift"] * 5 + [None] * 15
    assert rig.served_over_true() == pytest.approx(factor, rel=0.15)
    assert "for at most 5m" in caplog.text


@pytest.mark.parametrize("start", [10, 11, 13])
def test_a_field_such_as_the_hour_neither_hides_a_change_nor_prolongs_its_delay(start):
    rig = Rig("weights.gate.max_hold=6m", click_rate=0.05, period=4 * MINUTE)
    minutes(rig, start)
    assert minutes(rig, 16, scaled(5)) == ["label_shift"] * 6 + [None] * 10
    assert rig.served_over_true() == pytest.approx(5, rel=0.15)


def test_the_time_for_which_the_fresh_layer_has_waited_counts_toward_max_hold():
    rig = Rig("weights.gate.max_hold=18m", "fresh.enabled=true", click_rate=0.05).warm()
    assert minutes(rig, 5, scaled(4)) == ["label_shift"] * 3 + [None] * 2


def test_the_end_of_a_sale_is_no_surprise():
    rig = Rig("weights.gate.max_hold=2m", click_rate=0.05).warm()
    assert minutes(rig, 10, scaled(4))[-1] is None
    assert set(minutes(rig, 5)) == {None}
    assert minutes(rig, 10) and minutes(rig, 1, scaled(4)) == ["label_shift"]


@pytest.mark.parametrize("factor", [0.65, 1.6])
def test_a_smaller_change_is_followed_at_once(factor):
    rig = Rig(click_rate=0.05).warm()
    relabel = scaled(factor)
    assert {rig.step(500, relabel) for _ in range(80)} == {None}


def test_without_a_limit_a_change_waits_for_an_operator_to_accept_it():
    rig = Rig("weights.gate.max_hold=null", click_rate=0.05, events_per_second=1).warm()
    assert set(minutes(rig, 10, scaled(4))) == {"label_shift"}
    with pytest.raises(StreamFtrlError, match="snapshots accept"):
        rig.publisher.resume()
    rig.publisher.freeze()
    rig.publisher.resume()
    assert minutes(rig, 1, scaled(4)) == ["label_shift"]
    rig.publisher.gate.accept(rig.watermark)
    assert set(minutes(rig, 5, scaled(4))) == {None}


@pytest.mark.parametrize("seed", range(3))
def test_a_flood_on_all_traffic_that_ends_in_time_is_never_served(seed):
    rig = Rig("weights.gate.max_hold=5m", click_rate=0.05, seed=seed).warm()
    minutes(rig, 3, scaled(8))
    for _ in range(40):
        rig.step(2000)
        assert rig.served_over_true() < 1.5
        assert not rig.publisher.stats().shifted  # its end is no slice's jump
    assert rig.publisher.stats().refusal is None


def test_a_drift_passes_the_gate():
    rig = Rig(drift_at=60_000).warm()
    assert [rig.step() for _ in range(20)][-10:] == [None] * 10


def test_lost_clicks_are_held_back_however_long_and_well_they_are_learnt():
    rig = Rig("weights.gate.max_hold=1m").warm()
    served = rig.publisher.stats().version
    for _ in range(3):
        assert {rig.step(relabel=np.zeros_like, covered=0) for _ in range(6)} == {"click_coverage"}
        rig.restart()
    assert WeightsReader(rig.log).poll().manifest.version == served


def test_flipped_labels_are_held_back_however_well_they_are_learnt():
    rig = Rig().warm()
    served = rig.publisher.stats().version
    assert {rig.step(relabel=np.logical_not) for _ in range(10)} == {"label_shift"}
    assert rig.publisher.stats().version == served


def test_bad_weights_are_held_back():
    rig = Rig().warm()
    good = rig.model.weights()
    for weights, reason in [
        (good._replace(bias=np.nan), "not_finite"),
        (good._replace(bias=good.bias + 1), "calibration"),
        (good._replace(bias=good.bias - 1), "calibration"),
        (good._replace(linear=good.linear * 1e-6, factors=good.factors * 0, bias=-2.2), "worse"),
        (good._replace(bias=good.bias + 0.2), None),
    ]:
        rig.offer(weights)
        assert rig.publisher.stats().refusal == reason


@pytest.mark.parametrize(("added", "served"), [(0.2, 0.2), (0.7, 0.35), (-1, 0)])
def test_the_fresh_layer_is_served_as_far_as_the_labels_bear_it_out(added, served):
    rig = Rig("fresh.enabled=true", click_rate=0.05).warm()
    features = rig.features
    keys = np.unique(features.keys[features.starts[:-1]])  # each example has one of them
    assert rig.step(fresh=Correction(keys, np.full(len(keys), added, np.float32))) is None
    corrections = WeightsReader(rig.log).poll().version.weights.corrections
    assert corrections.look_up(keys) == pytest.approx(served)


class Campaigns(Rig):
    """Ten campaigns at 5%. Bots click so many more impressions of the first."""

    def __init__(self, *overrides, launches=None, **traffic):
        launches = {0: 1, **(launches or {})}
        super().__init__(*overrides, click_rate=0.05, launches=launches, **traffic)
        self.random = np.random.default_rng(0)

    def run(self, steps, bots=0.0, size=2000, lost=0.0):
        """Return how many slices are held after each step."""

        def relabel(labels):
            draws = np.where(self.batch.of_launch(0), self.random.random(len(labels)), 1)
            return (labels | (draws < bots)) & (draws >= lost)

        held = []
        for _ in range(steps):
            assert self.step(size, relabel) is None
            held.append(len(self.publisher.stats().shifted))
        return held

    @property
    def first_over_true(self):
        return self.served_over_true(self.batch.of_launch(0))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("versions", [1, 10])
def test_a_flood_is_held_from_the_first_version_on_and_through_kills(versions, seed):
    rig = Campaigns(seed=seed)
    rig.run(versions)
    for _ in range(3):
        rig.restart()
        assert rig.run(4, bots=0.4) == [1] * 4
        # Unheld, it would be near 9. One version knows the campaign by only ten clicks or so.
        assert 0.5 < rig.first_over_true < (2 if versions == 1 else 1.5)
        assert rig.served_over_true(~rig.batch.of_launch(0)) == pytest.approx(1, abs=0.2)


def test_a_flash_sale_is_held_for_max_hold_and_its_end_not_at_all():
    rig = Campaigns("weights.gate.max_hold=5m")
    rig.run(10, size=A_MINUTE)
    assert rig.run(15, bots=0.4, size=A_MINUTE) == [1] * 5 + [0] * 10
    assert rig.first_over_true > 7
    rig.run(1, size=A_MINUTE)
    assert rig.first_over_true < 1.5


def test_older_labels_in_the_window_prolong_no_hold():
    """The window has all of this: a quiet time, a sale, another quiet time and a second sale."""
    rig = Campaigns("weights.gate.max_hold=5m", events_per_second=5)
    for _ in range(2):
        rig.run(10, size=1500)
        rig.run(10, bots=0.4, size=300)
        assert not rig.publisher.served.manifest.traffic.held
        assert rig.first_over_true > 3


def test_a_hold_outlasts_max_hold_only_while_the_labels_bear_it_out():
    rig = Campaigns("weights.gate.max_hold=2m")
    rig.run(10)
    rig.run(3, bots=0.4)
    for _ in range(25):
        held = rig.run(1, size=5000)
        assert rig.first_over_true < 1.6
    assert held == [0]


def test_a_flood_that_begins_while_all_versions_wait_gets_a_hold_of_its_own():
    rig = Campaigns("weights.gate.max_hold=6m")
    rig.run(10, size=A_MINUTE)
    tripled = scaled(3)
    assert minutes(rig, 4, tripled) == ["label_shift"] * 4
    reasons = minutes(rig, 5, lambda labels: tripled(labels) | rig.batch.of_launch(0))
    assert reasons == ["label_shift"] * 2 + [None] * 3
    assert rig.first_over_true < 3.5
    assert rig.served_over_true(~rig.batch.of_launch(0)) == pytest.approx(3, rel=0.15)


def test_a_slice_that_loses_its_clicks_is_held_too():
    rig = Campaigns()
    rig.run(10, size=A_MINUTE)
    assert rig.run(6, lost=1, size=A_MINUTE)[-4:] == [1] * 4
    assert rig.first_over_true > 0.7


@pytest.mark.parametrize("factor", [0.1, 4, 10])
def test_a_new_campaign_is_not_held(factor):
    assert not any(Campaigns(launches={21_000: factor}).run(20))


def test_new_campaigns_that_together_double_the_clicks_are_not_held():
    assert not any(Campaigns(launches={21_000 + n: 8 for n in range(4)}).run(20))
