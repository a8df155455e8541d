"""The way back that `status` prints: it must work, and throw away nothing that is sound."""

import re
from dataclasses import replace

import pytest
from msgspec import structs

from stream_ftrl.batches import Span
from stream_ftrl.config.base import HOUR, MINUTE
from stream_ftrl.config.times import parse_span
from stream_ftrl.metrics.causes import Cause
from stream_ftrl.metrics.status import Trouble
from stream_ftrl.snapshots.checkpoints import Checkpoints, CheckpointWriter
from stream_ftrl.trainer.overview import overview
from stream_ftrl.trainer.reports import Report
from tests.snapshots.memory_log import MemoryLog
from tests.trainer.rig import START, Rig


@pytest.fixture
def rig():
    rig = Rig(events_per_second=20).start().run(600)
    yield rig
    rig.crash()


def commands(rig, cause, log=None, **changes):
    """Return the commands that are printed for this cause, without the program's name."""
    now = rig.clock.now()
    report = structs.replace(Report.of(rig.status), troubles=[Trouble(cause, "", now)], **changes)
    [item] = overview("m", report, log or rig.logs["m.checkpoints"], None, "", now).items
    return [
        step.command.removeprefix("stream-ftrl ").strip() for step in item.steps if step.command
    ]


def test_a_checkpoint_that_a_rollback_has_left_behind_is_never_named(rig):
    assert rig.ask("rollback", 3, [Span(START + 4 * MINUTE, START + 9 * MINUTE)]) is None
    rig.clock.time += HOUR
    rig.run(20).start().run(70)
    rollback = commands(rig, Cause.UNMATCHED_CLICKS, safe_until=START + 8 * MINUTE)[-1]
    generation, skip = re.fullmatch(r"snapshots rollback (\d+) --skip (\S+)", rollback).groups()
    assert set(rig.checkpoint.info.abandoned) >= set(range(4, 10))
    assert rig.ask("rollback", int(generation), [parse_span(skip, rig.clock.now())]) is None


def test_the_first_of_an_hour_is_passed_over_if_it_was_left_behind(rig):
    rig.clock.time += HOUR
    rig.run(120)
    before = commands(rig, Cause.LEAK, safe_until=rig.clock.now())
    assert rig.ask("rollback", 3) is None
    assert (
        commands(rig, Cause.LEAK, safe_until=rig.clock.now()) == ["snapshots rollback 1"] != before
    )


@pytest.mark.parametrize(("cause", "skips"), [(Cause.LEAK, False), (Cause.SLOW_CLICKS, True)])
def test_the_workers_examples_are_left_out_only_if_they_are_wrong(rig, cause, skips):
    [rollback] = commands(rig, cause, role="train", safe_until=START + 5 * MINUTE)
    assert ("--skip" in rollback) == skips


def test_a_model_from_a_replay_is_not_deleted_though_it_has_published_nothing(rig):
    assert "snapshots delete" in commands(rig, Cause.UNMATCHED_CLICKS, safe_until=None)
    seeded = MemoryLog()
    writer = CheckpointWriter(seeded, Checkpoints(seeded), rig.settings.checkpoints.keep)
    writer.save(*rig.trainer.session.snapshot(None), rig.clock.now())
    _, rollback = commands(rig, Cause.UNMATCHED_CLICKS, seeded, safe_until=None)
    skip = parse_span(rollback.removeprefix("snapshots rollback 1 --skip "), rig.clock.now())
    assert 0 < skip.start - Checkpoints(seeded).newest.info.clock <= 1000


def test_a_bad_model_that_the_gate_lets_pass_goes_back_to_before_it_was_bad(rig):
    trouble = Trouble(Cause.WORSE_THAN_CONSTANT, "", START + 5 * MINUTE)
    assert Report.of(rig.status).safe_until > trouble.since
    assert Report.of(replace(rig.status, troubles=(trouble,))).safe_until < trouble.since
