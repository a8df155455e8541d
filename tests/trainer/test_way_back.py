"""The way back from a promotion stays open."""

from contextlib import nullcontext

import pytest

from stream_ftrl.snapshots.checkpoints import Checkpoints
from stream_ftrl.trainer import restoring
from tests.trainer.rig import Rig


@pytest.fixture
def rig(monkeypatch):
    rig = Rig("checkpoints.keep={recent: 2, hourly: 0, daily: 0}", events_per_second=20)
    monkeypatch.setattr(
        restoring, "checkpoints_log", lambda s: nullcontext(rig.logs[s.topic("checkpoints")])
    )
    return rig.start().run(70)


def replaced(rig):
    log = rig.logs["m.checkpoints"]
    log.compact()
    return {k.chunks.generation: k.replaced_by for k in Checkpoints(log).kept if k.replaced_by}


def test_the_replaced_model_comes_back_after_restarts_and_later_checkpoints(rig):
    old = rig.checkpoint
    rig.start("name=shadow", "model.factors=0").run(70)
    rig.start("model.factors=0", promote="shadow").run(200)
    rig.start("model.factors=0").run(200).start("model.factors=0", promote="shadow").run(200)
    assert replaced(rig) == {old.generation: "shadow"}
    rig.start(promote=f"m@{old.generation}")
    assert rig.trainer.session.pipeline.settled().model.digest() == old.model_digest


def test_only_the_last_three_promotions_keep_a_checkpoint(rig):
    generations = []
    for _ in range(5):
        generations.append(rig.checkpoint.generation)
        rig.start(promote=f"m@{generations[-1]}").run(200)
    assert list(replaced(rig)) == generations[-3:]
