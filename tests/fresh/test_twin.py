import numpy as np
import pytest

from stream_ftrl.fresh.corrections import Corrections
from stream_ftrl.model.workspace import Questions
from tests.fresh.reference import Layer
from tests.model.reference import as_features, labelled, model, random_rows

LAG, STEP = 60_000, 200


@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_matches_its_plain_twin(seed):
    """In each step the model learns old rows. Then new ones are in turn served and learnt early."""
    entries, labels, weights = random_rows(seed, 4000)
    clocks, rng = 1_700_000_000_000 + 100 * np.arange(4000), np.random.default_rng(seed)
    labels |= np.array([row[0][0] == 2 for row in entries]) & (np.arange(4000) > 2000)
    exact = labelled(as_features(entries), labels, np.where(labels, 1, weights), clocks)
    early = exact._replace(labels=labels & (rng.random(4000) < 0.6))
    learner, layer, twin, moved = model(), Corrections(LAG), Layer(LAG), 0
    for start in range(LAG // 100, 4000, STEP):
        old = exact.between(start - LAG // 100, start - LAG // 100 + STEP)
        new, is_early = early.between(start, start + STEP), np.arange(STEP) % 4 > 0
        questions = Questions(new, np.full(STEP, STEP))
        answers = learner.learn_and_answer(old, questions, with_linear=True)[1]
        served = layer.follow(old, questions, is_early, answers)

        for clock, clicked in zip(old.clocks.tolist(), old.labels.tolist(), strict=True):
            twin.share.count_exact(clock, clicked)
        features, linear = new.features, answers.linear
        columns = features.keys, features.fields, features.values, linear["w"], linear["n"]
        flat = list(zip(*(column.tolist() for column in columns), strict=True))
        for row, alone in enumerate(answers.predictions.tolist()):
            own = flat[features.starts[row] : features.starts[row + 1]]
            if is_early[row]:
                twin.learn(own, alone, *(column[row].item() for column in new[1:4]))
            else:
                assert served[row] == pytest.approx(twin.predict(own, alone), abs=1e-4)
                moved += abs(served[row] - alone) > 0.001
    assert moved > 50
