"""A promotion keeps the model's skips, and one that would do harm stops no trainer."""

from contextlib import nullcontext

import pytest
from msgspec import structs

from stream_ftrl.batches import Span
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.times import parse_span
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.metrics.outcomes import LabelHistory
from stream_ftrl.snapshots.checkpoints import Checkpoints
from stream_ftrl.trainer import restoring, start
from stream_ftrl.trainer.requests import format_span
from tests.trainer.rig import START, Rig

FLOOD = Span(START + 80 * SECOND + 500, START + 100 * SECOND + 500)


@pytest.fixture
def rig(monkeypatch):
    """Its generation 1 is from before the flood."""
    rig = Rig(events_per_second=20)
    monkeypatch.setattr(
        restoring, "checkpoints_log", lambda s: nullcontext(rig.logs[s.topic("checkpoints")])
    )
    return rig.start().run(190)


def refusal(rig, source):
    running = rig.trainer
    with pytest.raises(StreamFtrlError, match="cannot promote") as error:
        rig.start(promote=source)
    assert rig.trainer is running
    return str(error.value)


def challenger_with(rig, monkeypatch, **info):
    """Make `shadow` name a copy of the model, whose checkpoint says this."""
    own = Checkpoints(rig.logs["m.checkpoints"]).load_newest()
    manifest = own.manifest
    settings = manifest.info.settings | {"name": "shadow"}
    info = structs.replace(manifest.info, settings=settings, **info)
    other = own._replace(manifest=structs.replace(manifest, info=info))
    monkeypatch.setattr(start, "load_named", lambda *_: other)


def test_an_older_generation_does_not_learn_a_flood_that_was_rolled_back(rig):
    rig.ask("rollback", 1, [FLOOD])
    skipped = rig.run(20).status.join.impressions["skipped"]
    rig.start(promote="m@1").run(70)
    assert rig.checkpoint.info.skips == [FLOOD]
    assert rig.status.join.impressions["skipped"] == skipped > 0


def test_the_skips_of_both_models_stay(rig, monkeypatch):
    later = Span(START + 400 * SECOND, START + 410 * SECOND)
    challenger_with(rig, monkeypatch, skips=[FLOOD])
    rig.ask("rollback", 1, [later])
    assert rig.start(promote="shadow").run(70).checkpoint.info.skips == [FLOOD, later]


def test_a_challenger_that_has_learnt_the_flood_is_refused(rig):
    rig.start("name=shadow", fork_from="m@1").run(70)
    rig.start().ask("rollback", 1, [FLOOD])
    assert "which m skips" in refusal(rig, "m@3")
    assert f"--skip {format_span(FLOOD)}" in refusal(rig, "shadow")


def test_the_skip_that_a_refusal_prints_is_enough(rig, monkeypatch):
    challenger_with(rig, monkeypatch, skips=[parse_span(format_span(FLOOD), START)])
    rig.ask("rollback", 1, [FLOOD])
    assert rig.start(promote="shadow").run(70).checkpoint.info.promoted == "shadow"


def test_a_span_that_was_unskipped_refuses_nothing(rig):
    rig.ask("rollback", 1, [FLOOD])
    rig.ask("unskip", skips=[FLOOD])
    assert rig.start(promote="m@3").run(70).checkpoint.info.promoted == "m@3"


def test_a_challenger_that_began_after_the_flood_is_promoted(rig):
    rig.ask("rollback", 1, [FLOOD])
    rig.start("name=shadow", time=FLOOD.stop).run(70)
    assert rig.start(promote="shadow").run(70).checkpoint.info.skips == [FLOOD]


def test_a_challenger_from_a_table_is_promoted_with_a_warning(rig, monkeypatch, caplog):
    challenger_with(rig, monkeypatch, inputs=[])
    rig.ask("rollback", 1, [FLOOD])
    assert rig.start(promote="shadow").run(70).checkpoint.info.skips == [FLOOD]
    assert "was started from data that had this span" in caplog.text


def test_a_flood_that_retention_has_deleted_refuses_nothing(rig, monkeypatch):
    challenger_with(rig, monkeypatch)
    rig.ask("rollback", 1, [FLOOD])
    oldest_times = rig.cluster.oldest_times
    monkeypatch.setattr(rig.cluster, "oldest_times", lambda e: oldest_times(e).clip(FLOOD.stop))
    assert rig.start(promote="shadow").run(70).checkpoint.info.promoted == "shadow"


def test_a_challenger_whose_gate_is_shut_is_refused(rig):
    rig.start("name=shadow", "features={absent: category, '*': ignore}").run(70)
    assert "its gate is shut (no_features)" in refusal(rig.start(), "shadow")


@pytest.mark.parametrize(
    ("info", "cause"),
    [
        ({"refusal": "leak"}, "shut (leak)"),
        ({"labels": LabelHistory(None, 9, "click_coverage")}, "shut (click_coverage)"),
        ({"frozen": True}, "it is frozen"),
    ],
)
def test_the_refusal_names_its_cause(rig, monkeypatch, info, cause):
    challenger_with(rig, monkeypatch, **{"refusal": None} | info)
    assert cause in refusal(rig, "shadow")


@pytest.mark.parametrize("reason", [None, "too_few_clicks"])
def test_a_challenger_that_has_not_been_judged_is_promoted(rig, monkeypatch, reason):
    challenger_with(rig, monkeypatch, refusal=reason)
    assert rig.start(promote="shadow").run(70).checkpoint.info.promoted == "shadow"


def test_the_way_back_is_open_to_a_model_that_was_frozen(rig):
    rig.ask("freeze")
    source = f"m@{rig.checkpoint.generation}"
    assert rig.start(promote=source).run(70).checkpoint.info.promoted == source
