"""A live trainer goes on from a checkpoint of format 3 as if it had never stopped."""

import numpy as np
import pytest

from stream_ftrl.join.joiner import Joiner
from stream_ftrl.join.matching import ROW
from stream_ftrl.tools.simulate.messages import Messages
from tests.trainer.rig import START, Rig

OLD_ROW = [("key", "u8"), ("time", "i8"), ("watermark", "i8"), ("next", "i4"), ("outcome", "i1")]
NO_CLICKS = Messages([], [], np.zeros(0, int))


def as_format_3(state, other_hashes):
    """With `other_hashes`, the clicks are indexed as upper-case UUIDs were."""
    old = {name: state[name] for name in state if not name.endswith(("skips", "postponed"))}
    old["totals"] = state["totals"][:-1]
    old["history"] = np.array([START, state["totals"][-1]])
    old["clicks.outages"] = np.empty((0, 2), np.int64)
    for name in ("ids", "requests", "clicks.rows"):
        rows = state[name].view(ROW)[[name for name, _ in OLD_ROW]].astype(OLD_ROW)
        rows["key"] ^= np.uint64(other_hashes and name == "clicks.rows")
        old[name] = rows.view(np.uint8)
    for name in ("impressions.partitions", "clicks.partitions"):
        old[name] = state[name][:6]
    return old


@pytest.mark.parametrize("other_hashes", [False, True])
@pytest.mark.parametrize("in_an_outage", [False, True])
def test_the_model_is_that_of_an_unbroken_run(monkeypatch, other_hashes, in_an_outage):
    def run(upgrade):
        rig = Rig().start().run(80)
        if in_an_outage:
            rig.run(50, lambda batch: (batch.impressions, NO_CLICKS))
        if upgrade:
            state = Joiner.state
            with monkeypatch.context() as patch:
                patch.setattr(Joiner, "state", lambda self: as_format_3(state(self), other_hashes))
                rig.trainer.stop()
            rig.start().trainer.stop()  # a checkpoint before anything is read again
            rig.start()
        rig.run(120).trainer.stop()
        return rig.checkpoint.model_digest, rig.status.join

    digest, counts = run(upgrade=False)
    upgraded_digest, upgraded_counts = run(upgrade=True)
    assert upgraded_digest == digest
    assert upgraded_counts.impressions | {"held": 0} == counts.impressions | {"held": 0}
    assert bool(counts.impressions["skipped"]) == in_an_outage
    if not other_hashes:
        assert upgraded_counts.clicks == counts.clicks
