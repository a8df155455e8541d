"""A gate that has shut on lost clicks stays shut while the model still shows them."""

import pytest

from stream_ftrl.batches import Span
from tests.trainer.rig import Rig


def a_third_mangled(batch):
    values = [
        value.replace(b'id":"', b'id":"x') if number % 3 == 0 else value
        for number, value in enumerate(batch.clicks.values)
    ]
    return batch.impressions, batch.clicks._replace(values=values)


@pytest.fixture
def rig():
    rig = Rig(click_rate=0.1, late_clicks=0).start().run(300)
    assert rig.status.weights.refusal is None
    assert rig.run(240, a_third_mangled).status.weights.refusal == "click_coverage"
    return rig


def test_a_restart_does_not_open_it(rig):
    version = rig.scorer.version
    for _ in range(4):
        rig.trainer.stop()
        assert rig.start().run(80, a_third_mangled).status.weights.refusal == "click_coverage"
    assert rig.scorer.version == version


def test_it_opens_once_good_labels_outweigh_the_bad(rig, caplog):
    version = rig.scorer.version
    assert rig.run(120).scorer.version == version
    assert rig.run(400).status.weights.refusal is None
    assert "Until the model has learnt as many good labels" in caplog.text


def test_an_operator_may_open_it_sooner(rig):
    rig.run(50).ask("accept")
    assert rig.run(40).status.weights.refusal is None


def test_a_rollback_with_a_skip_opens_it_at_once():
    def half_unreadable(batch):
        values = [value[: 20 if at % 2 else None] for at, value in enumerate(batch.clicks.values)]
        return batch.impressions, batch.clicks._replace(values=values)

    rig = Rig(click_rate=0.1, late_clicks=0).start().run(200)
    good, began = rig.checkpoint.generation, rig.clock.time
    assert rig.run(200, half_unreadable).status.weights.refusal == "click_coverage"
    ended = rig.clock.time
    assert rig.run(2).ask("rollback", good, [Span(began - 20_000, ended)]) is None
    version = rig.scorer.version
    assert rig.run(70).status.weights.refusal is None
    assert rig.scorer.version > version
