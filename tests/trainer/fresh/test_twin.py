from itertools import pairwise

import numpy as np
import pytest

from stream_ftrl.model.workspace import PredictionRequests
from stream_ftrl.trainer.fresh.corrections import Corrections
from tests.model.reference import as_features, labelled, model, random_rows
from tests.trainer.fresh.reference import Layer

LAG, STEP = 60_000, 200


def entries_by_row(features, *more):
    columns = features.keys, features.fields, features.values, *more
    flat = list(zip(*(column.tolist() for column in columns), strict=True))
    return [flat[start:stop] for start, stop in pairwise(features.starts)]


@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_matches_its_plain_twin(seed):
    """In each step the model learns old rows. Then new ones are in turn served and learnt early."""
    entries, labels, weights = random_rows(seed, 4000)
    watermarks, rng = 1_700_000_000_000 + 100 * np.arange(4000), np.random.default_rng(seed)
    labels |= np.array([row[0][0] == 2 for row in entries]) & (np.arange(4000) > 2000)
    exact = labelled(as_features(entries), labels, np.where(labels, 1, weights), watermarks)
    early = exact._replace(labels=labels & (rng.random(4000) < 0.6))
    learner, layer, twin, moved = model(), Corrections(LAG), Layer(LAG), 0
    for start in range(LAG // 100, 4000, STEP):
        old = exact.between(start - LAG // 100, start - LAG // 100 + STEP)
        new, is_early = early.between(start, start + STEP), np.arange(STEP) % 4 > 0
        prediction_requests = PredictionRequests(new, np.full(STEP, STEP))
        results = learner.learn_and_predict(old, prediction_requests, with_linear=True)[1]
        served = layer.follow(old, prediction_requests, is_early, results)

        for row, own in enumerate(entries_by_row(old.features)):
            twin.learn_exact(own, *(column[row].item() for column in old[1:4]))
        requested = entries_by_row(new.features, results.linear["w"], results.linear["n"])
        uncorrected = results.predictions.tolist()
        for row, (own, alone) in enumerate(zip(requested, uncorrected, strict=True)):
            if is_early[row]:
                twin.learn_early(own, alone, *(column[row].item() for column in new[1:4]))
            else:
                assert served[row] == pytest.approx(twin.predict(own, alone), abs=1e-4)
                moved += abs(served[row] - alone) > 0.001
    assert moved > 50
    assert layer.gain == pytest.approx(twin.validation.gain / twin.validation.loss, abs=1e-5)
