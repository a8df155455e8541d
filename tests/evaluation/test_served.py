import numpy as np
import pytest

from stream_ftrl.config.loading import build_settings
from stream_ftrl.evaluation.served import ServedLoss
from stream_ftrl.simulate.traffic import Traffic
from tests.live.rig import SETTINGS, Rig
from tests.model.reference import model


@pytest.mark.parametrize("size", [7, 450, 2000])
def test_each_impression_is_predicted_by_the_model_of_a_window_and_a_grace_before(size):
    rows = Traffic(6, events_per_second=10, request_size=3).next(2000).rows()
    plain, learnt, expected = model(), 0, []
    for row, clock in enumerate(rows.clocks):
        while rows.clocks[learnt] + 30_000 < clock:
            plain.learn(rows.between(learnt, learnt := learnt + 1))
        expected += plain.predict(rows.features.between(row, row + 1)).tolist()
    served = ServedLoss(build_settings(SETTINGS))
    parts = [served.add(rows.between(start, start + size)) for start in range(0, 2000, size)]
    assert np.concatenate(parts) == pytest.approx(expected, abs=1e-7)


def test_fields_under_the_star_are_named_and_keep_their_names_over_a_restart():
    rig = Rig().start().run(130)
    saved = rig.checkpoint.info.scales
    assert list(saved) == [f"field_{n:02}" for n in range(6)] and len(set(saved.values())) == 6
    assert rig.start().status.scales == saved


def test_a_field_whose_name_python_cannot_spell_survives_a_restart():
    def odd_fields(batch):
        odd = rb'"features":{"\ud800":1,"big":%s,' % (b"9" * 5000)
        values = [value.replace(b'"features":{', odd) for value in batch.impressions.values]
        return batch.impressions._replace(values=values), batch.clicks

    rig = Rig(events_per_second=10).start().run(70, odd_fields)
    assert len(rig.start().status.scales) == 8 and "big" in rig.status.scales
