"""The live loop, in memory."""

import json
import threading

import msgspec
import numpy as np
import pytest

from stream_ftrl.batches import Span
from stream_ftrl.config.base import SECOND
from stream_ftrl.errors import FencedError
from stream_ftrl.metrics.service import StatusHolder
from stream_ftrl.snapshots.manifests import Request
from stream_ftrl.tools.simulate.messages import Messages
from tests.golden import EVENTS, GOLDEN, expected, golden_log
from tests.golden import SETTINGS as GOLDEN_SETTINGS
from tests.trainer.readings import predictions
from tests.trainer.rig import START, MemoryWriter, Rig


def final_digest(rig):
    rig.turn(20)
    rig.trainer.stop()
    return rig.checkpoint.model_digest


def test_checkpoints_and_versions_come_at_their_intervals():
    rig = Rig().start().run(130)
    assert (rig.checkpoint.generation, rig.checkpoint.written_at) == (2, START + 120 * SECOND)
    version = rig.scorer.version
    assert rig.run(50).scorer.version == version + 5
    assert rig.status.phase == "learning"


def test_slow_readings_of_all_the_weights_leave_checkpoints_their_turn():
    rig = Rig("model.expiry=1m", id_lifetime=2000).start().run(120)
    outputs, offer, done = rig.outputs, rig.outputs.publisher.offer, threading.Semaphore(0)
    outputs.publisher.offer = lambda *given, **named: done.acquire() and offer(*given, **named)

    def turn():
        """Each version lasts until the next is due."""
        if rig.clock.time % (10 * SECOND) == 0 and not outputs.publishing.idle():
            done.release()
            outputs.publishing.wait()
        for _ in range(4):
            rig.trainer.step()
            outputs.checkpointing.wait()

    rig.turn, generation, version = turn, rig.checkpoint.generation, rig.scorer.version
    try:
        rig.run(300, tick=2)
    finally:
        done.release(2)
    assert rig.checkpoint.generation >= generation + 4
    assert rig.scorer.version >= version + 20


def test_a_request_that_waited_is_seen_before_the_first_checkpoint_of_a_slow_start():
    rig = Rig("checkpoints.keep={recent: 2, hourly: 0, daily: 0}").start().run(130)
    rig.crash()
    request = msgspec.json.encode(Request("rollback", 1))
    [offset] = rig.logs["m.checkpoints"].append([(b"request/0", request)])
    rig.start().clock.time += 120 * SECOND  # as if restoring had taken that long
    rig.turn()
    assert rig.checkpoint.generation == 3
    assert rig.checkpoint.info.requests_done > offset
    assert rig.checkpoint.info.refusals == {}


def test_crashes_change_nothing():
    crashing = Rig().start()
    for _ in range(4):
        crashing.run(50).start()
    assert final_digest(crashing.run(20)) == final_digest(Rig().start().run(220))


def test_a_freeze_outlasts_a_restart_and_a_pin_serves_the_old_version():
    rig = Rig().start().run(50)
    old, served = rig.scorer.version, predictions(rig)
    assert predictions(rig.run(10)) != served
    assert "lacks it" in rig.ask("pin", 999)
    assert rig.ask("pin", old) is None
    assert predictions(rig.start().run(30)) == served and rig.status.weights.frozen
    rig.ask("resume")
    assert predictions(rig.run(30)) != served


def test_a_rollback_is_applied_once_and_leaves_its_span_out():
    rig = Rig().start().run(200)
    span = Span(START + 100 * SECOND, START + 130 * SECOND)
    assert rig.ask("rollback", 1, [span]) is None
    rig.run(10, tick=2).start().run(10, tick=2)
    assert rig.status.join.impressions["skipped"] == 3000
    assert rig.checkpoint.info.skips == [span]


def test_the_gate_gets_click_coverage_though_no_status_is_shown(monkeypatch):
    def unknown_ids(batch):
        values = [value.replace(b'id":"', b'id":"x') for value in batch.clicks.values]
        return batch.impressions, batch.clicks._replace(values=values)

    rig = Rig().start().run(100)
    monkeypatch.setattr(rig.trainer, "_show_status", lambda: None)
    monkeypatch.setattr(StatusHolder, "show", None)
    assert rig.run(100, unknown_ids).outputs.publisher.stats().refusal == "click_coverage"


def test_a_newer_writer_stops_the_loop():
    rig = Rig().start().run(4)
    MemoryWriter(rig.logs, rig.claims)
    with pytest.raises(FencedError):
        rig.run(4)


def test_a_trainer_continues_from_the_released_checkpoint_with_its_predictions():
    rig = Rig()
    rig.traffic, log = None, golden_log("checkpoints-1.log")
    del log.entries[-1]  # an operator's request
    rig.logs["golden.checkpoints"], rig.clock.time = log, START + 3600 * SECOND
    reached = rig.start(settings=GOLDEN_SETTINGS).checkpoint.info

    def write(topic, span):
        lines = np.array((GOLDEN / f"{topic}.jsonl").read_bytes().splitlines())
        times = np.array([json.loads(line)["timestamp"] for line in lines])
        chosen = lines[span.holds(times)].tolist()
        rig.cluster.write(topic, Messages([b""] * len(chosen), chosen, times[span.holds(times)]))

    rig.crash()
    write("clicks", Span())
    write("impressions", Span(stop=reached.clock + 1))
    rig.start(settings=GOLDEN_SETTINGS).run(100)
    assert rig.status.model.examples == reached.examples
    assert rig.scorer.predict_batch(EVENTS).tolist() == expected()

    write("impressions", Span(reached.clock + 1))
    assert rig.run(100).status.model.examples > reached.examples


def test_a_category_that_becomes_a_position_keeps_its_weights_and_is_filled_in():
    plain, event = Rig().start().run(50), {"features": {"field_01": "new"}}
    changed = Rig().start().run(50)
    for rig in (plain, changed):
        rig.trainer.stop()
    plain.start("features.field_00={linear_only: true}").run(50)
    changed.start("features.field_00=position").run(50)
    assert final_digest(changed) == final_digest(plain)
    assert "field_00" not in plain.scorer.explain(event)["fields"]
    assert "field_00" in changed.scorer.explain(event)["fields"]
