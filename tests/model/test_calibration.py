import numpy as np
import pytest

from stream_ftrl.batches import EXEMPT, Features
from stream_ftrl.join.rules import importance
from stream_ftrl.model.calibration import BiasCalibration
from tests.model.reference import labelled, model
from tests.traffic import Traffic
from tests.trainer.rig import Rig


def bursts(size, seed, lift=0.0):
    """1% are clicked. Half of the 40 fields are a user's, and a user's rows come together."""
    rng = np.random.default_rng(seed)
    user = np.arange(size).repeat(np.minimum(rng.zipf(1.6, size), 300))[:size]
    sizes = np.tile([3, 8, 30, 200, 2000], 8)
    codes = (rng.random((size, 40)) ** 3 * sizes).astype(int)
    codes[:, :20], codes[:, 0] = codes[user, :20], user
    logit = rng.normal(0, 0.12, (40, 2000))[np.arange(1, 40), codes[:, 1:]].sum(axis=1)
    odds = np.exp(logit + lift)
    odds *= 0.0102 / odds[: size // 2].mean()
    moody = odds * np.exp(rng.normal(-(0.8**2) / 2, 0.8, size)[user])  # no model can know a mood
    keys = ((codes * 40 + np.arange(1, 41)).astype(np.uint64) * 0x9E3779B97F4A7C15).ravel()
    ones, fields = np.ones(keys.size, np.float32), np.tile(np.arange(40, dtype=np.uint32), size)
    features = Features(np.arange(size + 1) * 40, keys, ones, ones > 0, fields)
    return labelled(features, rng.random(size) < moody / (1 + moody)), odds / (1 + odds)


def versions(rows, truth, moments):
    """Predicted over true clicks in the rows after each moment: plain, and calibrated."""
    learner, bias_calibration, learnt, ratios = model(), BiasCalibration(), 0, []
    for moment in moments:
        part = rows.between(learnt, learnt := moment)
        bias_calibration.add(part, learner.learn(part))
        coming = np.arange(moment, moment + 45_000, 15)
        plain = learner.predict(rows.features.take(coming))
        odds = plain / (1 - plain) * np.exp(bias_calibration.calibrate(learner))
        assert learner.predict_as_served(rows.take(coming)).predictions == pytest.approx(
            odds / (1 + odds), 1e-4
        )
        ratios.append(np.array([plain.sum(), (odds / (1 + odds)).sum()]) / truth[coming].sum())
    return np.transpose(ratios)


def test_versions_at_fifty_moments_are_within_seven_percent_of_the_truth():
    plain, calibrated = abs(versions(*bursts(400_000, 0), range(100_000, 350_000, 5000)) - 1)
    assert calibrated.mean() < 0.07 < plain.mean()


@pytest.mark.parametrize(("clicked", "rate"), [(0.1, 0.1), (0.02, 0.1), (0.02, 0.02)])
def test_sampling_does_not_bias_the_versions(clicked, rate):
    traffic, rng = Traffic(12, click_rate=clicked), np.random.default_rng(0)
    learner, bias_calibration, ratios = model(), BiasCalibration(), []
    for _ in range(20):
        batch = traffic.next(15_000)
        rows, draws = batch.rows(), np.where(batch.labels, EXEMPT, rng.random(batch.size))
        bias_calibration.calibrate(learner)
        ratios.append(learner.predict_as_served(rows).predictions.sum() / batch.probabilities.sum())
        rows = rows._replace(weights=importance(draws, rate), draws=draws)
        kept = rows.take(np.flatnonzero(rows.weights))
        bias_calibration.add(kept, learner.learn(kept))
    assert np.mean(ratios[2:]) == pytest.approx(1, abs=0.05)


def test_the_gate_passes_a_sound_model_that_is_sampled_hard():
    rig = Rig("sampling.negative_rate=0.02", events_per_second=500, click_rate=0.03)
    assert rig.start().run(150).status.weights.refusals["calibration"] == 0
    later = rig.traffic.next(20_000)
    served = rig.scorer.predict_batch(later.impressions.values)
    assert served.mean() == pytest.approx(later.probabilities.mean(), rel=0.2)


def test_older_clicks_do_not_hold_back_a_rate_that_has_moved():
    lift = np.log(3) * (np.arange(200_000) >= 120_000)
    _, [calibrated] = versions(*bursts(200_000, 1, lift), [140_000])
    assert calibrated == pytest.approx(1, abs=0.2)


def test_a_restart_changes_no_shift():
    rig = Rig().start().run(130)
    rig.trainer.stop()
    before = rig.trainer.session.pipeline.settled().weights()
    assert before.shift != 0
    assert rig.start().trainer.session.pipeline.settled().weights().shift == before.shift
