import numpy as np
import pytest

from stream_ftrl.config.base import HOUR
from stream_ftrl.model.model import Model
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from tests.model.reference import (
    as_features,
    labelled,
    log_loss,
    model,
    progressive,
    random_rows,
    teach,
)
from tests.traffic import Traffic


@pytest.mark.parametrize("tuning", [True, False])
@pytest.mark.parametrize("seed", range(2))
def test_the_kernel_matches_the_plain_algorithm_with_lists_and_slates(seed, tuning):
    learner = model(self_tuning=tuning, interactions={"deviation": 0.3})
    rows, labels, weights = random_rows(seed, 2000)
    rows = [
        [*row, (700 + at % 3, 0.7, True), (710 + at % 5, 0.7, True)] for at, row in enumerate(rows)
    ]
    requests = np.random.default_rng(seed).integers(900, size=2000).astype(np.uint64)
    hashes, watermarks = requests * np.uint64(2**32 + 1), np.zeros(2000, int)
    expected = list(progressive(learner.settings, rows, labels, weights, requests.tolist()))
    predicted = learner.learn(labelled(as_features(rows), labels, weights, watermarks, hashes))
    assert predicted == pytest.approx(expected, abs=1e-4)
    assert (set(learner.fields.scales().values()) != {(1, 1)}) == tuning


def test_useful_fields_grow_noise_shrinks_and_the_scales_fold_into_the_weights():
    batch, tuned = Traffic(22, uneven=True).next(300_000), model()
    losses = [log_loss(batch.labels, teach(m, batch)) for m in (tuned, model(self_tuning=False))]
    assert losses[0] < 0.99 * losses[1]
    scales = tuned.fields.scales()
    assert scales[0][1] > 1 > 0.5 > scales[16][1] and scales[16][0] < 0.5
    served = Predictor(SortedWeights.of(tuned.weights())).predict(batch.features())
    assert served == pytest.approx(tuned.predict(batch.features()), abs=1e-5)


def test_scales_stand_still_within_a_period_which_an_hour_ends():
    learner, traffic = model(), Traffic(6, events_per_second=1000)
    teach(learner, traffic.next(100_000))
    seen = []
    for hours in range(4):
        for _ in range(4):
            traffic.start += HOUR * (hours > 1)
            teach(learner, traffic.next(130))
            seen.append(learner.state()["scales"].reshape(-1, 5)[:, :2].tobytes())
    assert len(set(seen[:8])) <= 2 and len(set(seen[8:])) >= 4


def test_fields_past_the_limit_share_their_scales():
    learner, ones = model(), np.ones(600, np.float32)
    learner.fields.reserve([299])
    rows = [[(100 * field, 1, True) for field in range(300)]] * 600
    learner.learn(labelled(as_features(rows), np.arange(600) % 3 == 0, ones))
    assert list(learner.fields.scales()) == [299, *range(253), None]
    assert learner.stats().features == 300


@pytest.mark.parametrize("rate", [0.002, 0.5])
def test_the_first_predictions_are_near_the_click_rate(rate):
    batches = [Traffic(click_rate=rate, seed=seed).next(10_000) for seed in range(5)]
    predicted = sum(teach(model(), batch).sum() for batch in batches)
    assert predicted / sum(batch.labels.sum() for batch in batches) == pytest.approx(1, abs=0.35)


def test_a_full_model_of_format_1_opens_whole_and_tunes_from_there():
    old, traffic = model(self_tuning=False, memory_budget="1MiB", factors=0), Traffic(6)
    teach(old, traffic.next(50_000))
    state = {name: old.state()[name] for name in ("counts", "vectors", "filter", "filter_raised")}
    full = int(2**20 // 34 * 0.98)  # rows had 28 bytes, and 6 of the index
    rows = np.resize(old.state()["rows"][:, :28], (full, 28))
    added = rows[old.stats().features :, :8]
    added[:] = np.random.default_rng(0).integers(256, size=added.shape)
    state["counts"][2] = full
    state |= {"rows": rows, "bias": old.state()["bias"][:2]}
    new = Model.restore(old.settings.model_copy(update={"self_tuning": True}), state, old.settings)
    assert (new.stats().features, new.stats().evicted, new.fields.scales()) == (full, 0, {})
    teach(new, batch := traffic.next(5000))
    assert len(set(new.fields.scales().values())) == 6
    served = Predictor(SortedWeights.of(new.weights())).predict(batch.features())
    assert served == pytest.approx(new.predict(batch.features()), abs=1e-5)
