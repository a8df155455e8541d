"""A live trainer's counts of arms, through crashes, new settings, forks and promotions."""

import zlib
from collections import Counter
from contextlib import nullcontext

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from stream_ftrl.metrics.catalogue import CATALOGUE
from stream_ftrl.metrics.collector import StatusCollector
from stream_ftrl.trainer import restoring
from tests.trainer.rig import Rig

EVEN = "experiment.arms={a: {share: 0.5}, b: {share: 0.5}}"
UNEVEN = "experiment.arms={a: {share: 0.9}, b: {share: 0.1}}"


class ArmsRig(Rig):
    """Its impressions name an arm and a user, and it keeps its own list of them."""

    def __init__(self, *overrides):
        own = "impressions.arm=arm", "sampling.negative_rate=1"
        super().__init__(*own, *overrides, events_per_second=20)
        self.share = 0.5
        self.sent = []

    def run(self, seconds):
        return super().run(seconds, self._with_arms)

    def _with_arms(self, batch):
        values = []
        for value, time in zip(batch.impressions.values, batch.impressions.times, strict=True):
            user = zlib.crc32(value) % 10_000
            arm = "b" if user < 10_000 * self.share else "a"
            values.append(b'{"arm":"%s","user":%d,%s' % (arm.encode(), user, value[1:]))
            self.sent.append((time, arm))
        return batch.impressions._replace(values=values), batch.clicks

    @property
    def result(self):
        return self.trainer.session.describe(self.status).experiment

    def counted(self):
        return {name: arm.impressions for name, arm in self.result.arms.items()}

    def expected(self, since=0):
        """Count the impressions that the model has learnt, which are the oldest."""
        learnt = sorted(self.sent)[: self.trainer.session.pipeline.settled().model.stats().examples]
        return Counter(arm for time, arm in learnt if time >= since)


def test_a_crash_and_a_rollback_change_no_figure():
    steady = ArmsRig(EVEN).start().run(240)
    rig = ArmsRig(EVEN).start().run(150).start().run(40)
    rig.ask("rollback", 1)
    rig.clock.time -= 1000  # which asking took
    assert rig.run(50).result == steady.result
    assert rig.counted() == rig.expected()
    assert sum(arm.clicks for arm in rig.result.arms.values()) > 50


def test_a_new_name_counts_only_what_is_served_from_then_on_even_after_a_rollback():
    rig = ArmsRig().start().run(130)
    renamed_at = rig.clock.time
    rig.start("experiment.name=second").run(90)
    assert rig.counted() == rig.expected(renamed_at)
    rig.ask("rollback", 1)
    assert rig.run(10).counted() == rig.expected(renamed_at)


def test_new_shares_test_the_split_afresh_and_keep_the_counts():
    rig = ArmsRig(UNEVEN)
    rig.share = 0.1
    assert rig.start().run(130).result.split == "fits"
    rig.share = 0.5
    assert rig.run(90).result.split == "broken"
    assert rig.start(EVEN).run(90).result.split == "fits"
    assert rig.counted() == rig.expected()


def test_a_fork_starts_from_zero_and_a_promotion_keeps_the_models_own_counts(monkeypatch):
    rig = ArmsRig()
    monkeypatch.setattr(
        restoring, "checkpoints_log", lambda s: nullcontext(rig.logs[s.topic("checkpoints")])
    )
    rig.start().run(250)
    rig.start("name=shadow", fork_from="m@1")
    assert rig.counted() == {}
    rig.trainer.stop()  # so the promoted model is far behind the one that it replaces
    rig.start(promote="shadow").run(40)
    assert rig.counted() == rig.expected()


def test_the_metrics_show_each_arm():
    rig = ArmsRig(EVEN).start().run(100)
    registry = CollectorRegistry()
    registry.register(StatusCollector(CATALOGUE, lambda: rig.status))

    def value(name, **labels):
        return registry.get_sample_value(f"stream_ftrl_{name}", {"model": "m", **labels})

    arm = rig.status.experiment.arms["b"]
    assert value("arm_impressions", arm="b") == pytest.approx(rig.expected()["b"], abs=50)
    assert value("arm_click_rate", arm="b") == arm.clicks / arm.impressions
    assert value("arm_difference", arm="b", bound="low") == arm.low < 0
    assert value("arm_difference", arm="a", bound="mean") is None
    assert value("arm_verdict", arm="b", verdict="cannot tell") == 1
    assert value("experiment_split_broken") == 0
    assert b'control="a"' in generate_latest(registry)
