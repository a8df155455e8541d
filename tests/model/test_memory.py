import numpy as np
import pytest

from stream_ftrl.batches import Features
from stream_ftrl.config.base import HOUR
from stream_ftrl.model.model import Model
from stream_ftrl.snapshots.weights import sorted_weights
from tests.model.reference import labelled, model, teach
from tests.traffic import Traffic

VARIED = {"id_lifetime": 5000, "events_per_second": 40, "request_size": 5, "slates": True}
EVERYTHING_ON = {
    "admission": {"kind": "bloom", "min_count": 2, "filter_size": "64KiB"},
    "interactions": {"dropout": 0.1, "min_count": 3},
    "memory_budget": "1MiB",
    "expiry": "10m",
    "half_life": "30m",
}


def see(learner, keys, watermark=0):
    """One unclicked example for each key."""
    keys = np.array(keys, np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    size = len(keys)
    ones, yes = np.ones(size, np.float32), np.ones(size, bool)
    features = Features(np.arange(size + 1), keys, ones, yes, np.zeros(size, np.uint32))
    learner.learn(labelled(features, labels=False, watermarks=watermark))
    return learner.stats()


@pytest.mark.parametrize(
    "admission", [EVERYTHING_ON["admission"], {"kind": "poisson", "probability": 0.5}]
)
def test_batch_sizes_and_restores_do_not_change_the_model(admission):
    settings = EVERYTHING_ON | {"admission": admission}
    whole, pieces = model(**settings), model(**settings)
    teach(whole, Traffic(**VARIED).next(60_000))
    traffic, rng = Traffic(**VARIED), np.random.default_rng(0)
    while left := 60_000 - traffic.position:
        teach(pieces, traffic.next(min(left, rng.choice([1, 70, 3000]))))
        pieces = Model.restore(pieces.settings, pieces.state(), pieces.settings)
    assert pieces.digest() == whole.digest()
    assert whole.stats().evicted and whole.stats().bytes <= 2**20


def test_bloom_admits_at_the_set_count_and_never_fills_up():
    learner = model(admission={"kind": "bloom", "min_count": 3, "filter_size": "64KiB"})
    assert [see(learner, [5]).features for _ in range(3)] == [0, 0, 1]
    assert see(learner, range(10, 2_000_000)).features < 2_000_000 * 0.01


def test_poisson_admits_its_share_of_features_seen_once():
    learner = model(admission={"kind": "poisson", "probability": 0.1})
    assert see(learner, range(50_000)).features == pytest.approx(5000, rel=0.05)


def test_a_vector_is_earned_and_can_be_zero_as_a_whole():
    learner = model(interactions={"min_count": 4})
    assert [see(learner, [1]).factor_vectors for _ in range(4)] == [0, 0, 0, 1]
    penalised = model(interactions={"l1": 1})
    teach(penalised, Traffic(6).next(50_000))
    stats, weights = penalised.stats(), penalised.weights()
    assert 0 < stats.nonzero_factors == len(weights.factors) < stats.factor_vectors
    assert weights.factors.all()


def test_the_budget_evicts_rare_features_and_keeps_busy_ones():
    learner = model(memory_budget="1MiB", linear={"l1": 0})
    for start in range(100, 200_000, 1000):
        stats = see(learner, [1] * 5 + [*range(start, start + 1000)], watermark=start * 10)
        assert stats.bytes <= 2**20
    assert stats.evicted > 150_000
    assert learner.state()["rows"][0, :8].view(np.uint64) == 0x9E3779B97F4A7C15


def test_decay_keeps_the_rates_up_so_that_a_drift_is_learnt_sooner():
    batch = Traffic(6, drift_at=300_000, events_per_second=10).next(320_000)
    errors = [
        np.abs(teach(model(**settings, self_tuning=False), batch) - batch.probabilities)[
            -10_000:
        ].mean()
        for settings in ({"half_life": "20m"}, {"half_life": None})
    ]
    assert errors[0] < 0.9 * errors[1]


def test_new_rates_keep_the_weights():
    old = model()
    teach(old, Traffic(6).next(20_000))
    faster = model(linear={"alpha": 0.5}, interactions={"alpha": 0.05, "beta": 1}).settings
    new = Model.restore(faster, old.state(), old.settings)
    for name in ("bias", "linear_keys", "linear", "factor_keys", "factors"):
        before = getattr(old.weights(), name)
        after = getattr(new.weights(), name)
        np.testing.assert_allclose(after, before, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("before", "after"), [(8, 3), (8, 0), (0, 8)])
def test_other_factors_keep_the_linear_weights_and_scales_and_the_vectors_start_afresh(
    before, after
):
    old, traffic = model(factors=before), Traffic(6)
    teach(old, traffic.next(20_000))
    new = Model.restore(model(factors=after).settings, old.state(), old.settings)
    assert new.weights().linear.tolist() == old.weights().linear.tolist()
    assert (new.weights().bias, new.fields.scales()) == (old.weights().bias, old.fields.scales())
    assert new.weights().factors.shape == (0, after)
    teach(new, traffic.next(20_000))
    assert bool(new.weights().factors.size) == bool(after)


def test_a_full_model_with_the_shorter_rows_of_a_release_opens_whole():
    old = model(memory_budget="2MiB", factors=0)
    see(old, range(26_000))
    settings = model(memory_budget="1MiB", factors=0).settings
    state = old.state()
    state |= {"rows": state["rows"][:, :29], "scales": state["scales"][:, :10]}
    assert Model.restore(settings, state, settings).stats().features == 26_000


def test_a_smaller_budget_at_restart_evicts_down_to_it():
    old = model()
    see(old, range(100_000))
    stats = Model.restore(model(memory_budget="1MiB").settings, old.state(), old.settings).stats()
    assert 20_000 < stats.features == 100_000 - stats.evicted and stats.bytes <= 2**20


def test_a_model_without_vectors_can_decay_and_change_its_rates():
    learner = model(half_life="1h", factors=0)
    see(learner, [1], watermark=HOUR)
    assert see(learner, [1], watermark=3 * HOUR).examples == 2
    empty = model()
    assert (
        Model.restore(model(linear={"alpha": 1}).settings, empty.state(), empty.settings)
        .stats()
        .features
        == 0
    )


def test_q2_13_rounds_without_bias_and_clips():
    value = np.full(100_000, 0.3 * sorted_weights.STEP - 1, np.float32)
    codes = sorted_weights.encode_fixed_point(value, np.arange(100_000, dtype=np.uint64))
    assert set(codes.tolist()) == {-8192, -8191}
    assert codes.mean() == pytest.approx(-8191.7, abs=0.01)
    codes = sorted_weights.encode_fixed_point(np.float32([-9, 3.5, 4]), np.zeros(3, np.uint64))
    assert codes.tolist() == [-32768, 28672, 32767]
