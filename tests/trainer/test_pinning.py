"""What `snapshots list --weights` shows can be pinned."""

from stream_ftrl.snapshots.weights.log import list_versions
from stream_ftrl.snapshots.weights.writer import retained
from tests.trainer.rig import Rig


def listed(rig):
    versions = list_versions(rig.logs["m.weights"])
    return [each.version for each in retained(versions, rig.settings.weights.keep)]


def test_each_listed_version_can_be_pinned_minutes_later_and_is_then_deleted():
    rig = Rig("weights.interval=30s", events_per_second=20).start().run(240, tick=30)
    versions = listed(rig)
    rig.run(480, tick=30)
    retired = set(versions) - set(listed(rig))
    assert len(retired) > 1
    assert [rig.ask("pin", version) for version in versions] == [None] * len(versions)
    rig.ask("resume")
    rig.run(480, tick=30)
    assert retired.isdisjoint(each.version for each in list_versions(rig.logs["m.weights"]))
