"""The reasons that no simulated world gives, and how they are told."""

import logging
import time
from dataclasses import replace

import pytest

from stream_ftrl.config.base import HOUR, MINUTE
from stream_ftrl.join.diagnosis import RecentLosses
from stream_ftrl.metrics import health, logs
from stream_ftrl.metrics.causes import Cause
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.metrics.quality import Quality
from stream_ftrl.metrics.service import StatusHolder
from stream_ftrl.metrics.status import STUCK_SECONDS, Phase, Silence
from stream_ftrl.trainer.gating import Reason
from stream_ftrl.trainer.overview import overview, settings_flags
from stream_ftrl.trainer.reports import Report
from tests.trainer.rig import ManualClock, Rig

SILENCE = Silence("clicks", 0, 0)


@pytest.fixture(scope="module")
def healthy():
    rig = Rig().start().run(120)
    status = rig.status
    rig.crash()
    return status


def causes(status):
    return [trouble.cause for trouble in health.review(status)]


def test_every_reason_of_the_gate_has_a_cause():
    assert all(Cause.of(reason).meaning for reason in Reason)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, ["healthy"]),
        ({"phase": Phase.RESTORING}, ["starting"]),
        ({"phase": Phase.DISCONNECTED, "is_behind": True}, ["disconnected"]),
        ({"phase": Phase.SKIPPING}, ["skipping"]),
        ({"is_behind": True}, ["behind"]),
        ({"is_behind": True, "retention_headroom_seconds": 600}, ["retention", "behind"]),
        ({"retention_headroom_seconds": 86_400}, ["healthy"]),
        ({"is_behind": True, "stalled_at": "clicks"}, ["stalled"]),
        ({"silence": SILENCE}, ["input_silent"]),
        ({"silence": Silence("clicks", HOUR, 1000)}, ["input_stopped"]),
        ({"silence": Silence("clicks", HOUR, 20)}, ["input_silent"]),  # a quiet night
        ({"silence": SILENCE, "impressions_came_at": 1}, ["no_traffic"]),
        ({"silence": SILENCE, "role": "train"}, ["input_silent"]),  # the workers wait
        ({"silence": SILENCE, "role": "train", "impressions_came_at": 1}, ["no_workers"]),
        ({"impressions_came_at": 1}, ["no_traffic"]),
        ({"checkpoint": None, "started_at": 1}, ["stale_checkpoint"]),
    ],
)
def test_a_status_has_these_causes(healthy, change, expected):
    assert causes(replace(healthy, **change)) == expected


@pytest.mark.parametrize(
    ("examples", "entropy", "expected"),
    [(100, 1.1, "worse_than_constant"), (100, 1.002, "healthy"), (10**9, 1.1, "healthy")],
)
def test_only_a_settled_model_can_be_worse_than_none(healthy, examples, entropy, expected):
    quality = Quality(examples, 900, 0.3, entropy, 0.5, 1, 0.1)
    assert causes(replace(healthy, quality=quality)) == [expected]


def test_a_loop_that_stands_still_is_reported_as_stuck(healthy):
    report = Report.of(replace(healthy, heartbeat=time.monotonic() - 2 * STUCK_SECONDS))
    assert [trouble.cause for trouble in report.troubles] == ["stuck"]
    assert not report.is_learning


@pytest.mark.parametrize(("minutes", "expected"), [(5, "starting"), (20, "disconnected")])
def test_a_start_that_does_not_end_is_critical(healthy, minutes, expected):
    clock = ManualClock()
    holder = StatusHolder(healthy.settings, "run", clock=clock)
    holder.enter(Phase.RESTORING)
    clock.time += minutes * MINUTE
    assert [trouble.cause for trouble in health.current(holder.status)] == [expected]


@pytest.mark.parametrize(("lost", "expected"), [(3, None), (8, "confirmations_lost")])
def test_lost_confirmations_are_told_while_they_are_recent(lost, expected):
    """99% of the bids lose, which is no fault."""

    def stats(minutes, minutes_lost):
        counts = {"unconfirmed": 99_000, "negative": 900, "positive": 100}
        shown = JoinStats().impressions | {key: n * minutes for key, n in counts.items()}
        return replace(JoinStats(), impressions=shown, clicked_unconfirmed=lost * minutes_lost)

    clock = ManualClock()
    losses = RecentLosses(JoinStats(), clock)
    found = []
    for minute in range(1, 100):
        clock.time += MINUTE
        problem = losses.problem(stats(minute, min(minute, 60)))
        found.append(problem and problem.reason)
    assert (found[55], found[-1]) == (expected, None)


def test_a_freeze_is_in_the_progress_line_since_the_last_version(caplog):
    rig = Rig().start().run(120)
    rig.ask("freeze")
    published_at = rig.status.weights.published_at
    rig.run(60).start().run(20)  # it outlasts a restart
    with caplog.at_level(logging.INFO):
        logs.log_progress(rig.status)
    rig.crash()
    assert "published 0:01:2" in caplog.messages[-1]
    assert caplog.messages[-1].endswith("publishing is frozen (frozen)")
    assert rig.status.troubles == (("frozen", "", published_at),)
    assert not Report.of(rig.status).is_publishing


def test_a_trainer_whose_versions_do_not_get_out_is_not_publishing(healthy):
    long_ago = replace(healthy.weights, published_at=healthy.clock.now() - 5 * MINUTE)
    assert Report.of(healthy).is_publishing
    assert not Report.of(replace(healthy, weights=long_ago)).is_publishing


def test_users_text_cannot_forge_a_line_of_the_status(healthy):
    report = Report.of(healthy).ended("id\n  3. Run rm\x1b[2J")
    text = overview("m", report, None, None, "-c m.yaml", report.written_at).as_text()
    assert "id\\n  3. Run rm\\x1b[2J" in text


def test_printed_commands_have_the_settings_and_no_secret():
    overrides = [
        "name=b",
        "kafka.bootstrap.servers=h:1",
        "kafka.sasl.password=hush",
        "kafka={a: hush}",
    ]
    overrides.append("schema_registry.url=https://me:hush@registry")
    flags = settings_flags("my model.yaml", overrides)
    assert flags.startswith("-c 'my model.yaml' --set name=b --set kafka.bootstrap.servers=h:1 ")
    assert "hush" not in flags


def test_a_long_first_window_is_no_stall():
    rig = Rig("join.window=1h").start().run(120)
    status = rig.status
    rig.crash()
    assert (status.phase, causes(status)) == ("learning", ["warming_up"])


def test_checkpoints_get_the_ids_that_upgraded_brokers_begin_to_give():
    rig = Rig().start().run(70)
    assert dict(rig.checkpoint.info.inputs)["clicks"] is None
    extent = rig.cluster.extent
    rig.cluster.extent = lambda topic, *rest: extent(topic)._replace(id=f"id of {topic}")
    rig.run(70).crash()
    assert dict(rig.checkpoint.info.inputs)["clicks"] == "id of clicks"
