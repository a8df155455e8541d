"""An operator's slips, none of which may harm what is served."""

import gc
import weakref
from contextlib import nullcontext

import msgspec
import numpy as np
import pytest

from stream_ftrl.batches import Span
from stream_ftrl.config.base import DAY, SECOND
from stream_ftrl.errors import GapError, SettingsError
from stream_ftrl.model.model import Model
from stream_ftrl.snapshots.checkpoints import Checkpoints
from stream_ftrl.snapshots.log import OWNER_KEY
from stream_ftrl.tools.simulate.messages import Messages
from stream_ftrl.trainer import restoring
from tests.golden import GOLDEN
from tests.harness import cli
from tests.trainer.readings import predictions
from tests.trainer.rig import START, Rig


def listing(*names):
    return "features={" + ", ".join(f"{name}: category" for name in names) + "}"


def test_a_start_that_is_refused_leaves_the_running_trainer_alone():
    rig = Rig().start().run(70)
    with pytest.raises(GapError):
        rig.start("clicks.topic=other")
    assert len(rig.claims) == 1 and rig.run(60).checkpoint.generation == 2


@pytest.mark.parametrize("released", [False, True])
def test_a_second_model_cannot_write_the_first_ones_weights(released):
    rig = Rig("weights.topic=served").start().run(70)
    if released:
        rig.logs["served"].entries = [
            entry._replace(value=entry.value and entry.value.replace(b',"owner":"m"', b""))
            for entry in rig.logs["served"].entries
            if entry.key != OWNER_KEY
        ]
    with pytest.raises(SettingsError, match=r"served belongs to (the model m|another model)"):
        rig.start("name=shadow")
    version = rig.scorer.version
    assert rig.start().run(40).scorer.version > version


def test_of_two_models_that_start_at_once_only_one_publishes():
    rig = Rig().start()
    rig.logs["m.weights"].append([(OWNER_KEY, b"rival")])
    with pytest.raises(SettingsError, match="belongs to the model rival"):
        rig.run(70)
    assert rig.scorer is None


@pytest.mark.parametrize(
    ("names", "reason"), [(["feild_00"], "no_features"), (["feild_00", "field_05"], "worse")]
)
def test_a_mistyped_allow_list_is_named_and_never_served(names, reason, caplog):
    rig = Rig().start().run(300)
    served = predictions(rig)
    rig.start(listing(*names)).run(120)
    assert predictions(rig) == served and rig.status.weights.refusal == reason
    assert rig.status.missing == {name: name == "feild_00" for name in names}
    assert caplog.text.count("the feature 'feild_00' is in none") == 1
    assert predictions(rig.start().run(60)) != served
    rig.start(listing(*names)).ask("rollback", 1)
    assert len(set(predictions(rig))) == len(served), "a rollback serves its own features"
    rig.crash()


def test_a_model_with_no_features_is_not_published_even_with_the_gate_off():
    rig = Rig(listing("feild"), "weights.gate.enabled=false").start().run(100)
    assert (rig.scorer, rig.status.weights.refusal) == (None, "no_features")


def test_a_new_model_does_not_replace_a_better_one_until_the_operator_says_so():
    rig = Rig("weights.gate.max_loss_increase=1").start().run(400)
    served = predictions(rig)
    rig.start("checkpoints.topic=new", time=rig.clock.time).run(80)
    assert (predictions(rig), rig.status.weights.refusal) == (served, "worse")
    rig.start("checkpoints.topic=new")
    assert rig.outputs.publisher.gate.state.new_at == rig.scorer.version
    rig.ask("accept")
    assert predictions(rig.start("checkpoints.topic=new").run(60)) != served, "after a restart too"


def test_a_feature_that_stops_occurring_is_named():
    def renamed(batch):
        values = [value.replace(b"field_01", b"other") for value in batch.impressions.values]
        return batch.impressions._replace(values=values), batch.clicks

    rig = Rig(listing("field_00", "field_01")).start().run(100)
    assert not any(rig.status.missing.values())
    assert rig.run(70, renamed).status.missing == {"field_00": False, "field_01": True}


def test_a_slice_that_never_occurs_is_named():
    rig = Rig("metrics.slices=[field_00, feild_01]").start().run(100)
    assert rig.status.missing == {"field_00": False, "feild_01": True}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("{kind: number, transform: log}", "number"),
        ("{kind: number, buckets: [1, 2]}", "{kind: number, buckets: [2, 3]}"),
    ],
)
@pytest.mark.parametrize("detour", [False, True])
def test_a_field_that_is_read_in_a_new_way_starts_afresh(before, after, detour):
    def priced(batch):
        pairs = zip(batch.impressions.values, batch.labels, strict=True)
        values = [v.replace(b'es":{', b'es":{"price":%d,' % (1 + 2 * y)) for v, y in pairs]
        return batch.impressions._replace(values=values), batch.clicks

    def price_weight(rig):
        rig.outputs.publisher.force(
            rig.trainer.session.pipeline.settled().model.weights(), 0, 0, 0, rig.settings
        )
        terms = rig.scorer.explain({"features": {"price": 3, "field_00": "b179"}})["fields"]
        return terms["price"], terms["field_00"]

    rig = Rig(f"features.price={before}").start().run(120, priced)
    price, other = price_weight(rig)
    if detour:
        rig.start("features.price=ignore").ask("freeze")
    rig.start(f"features.price={after}")
    assert price and other
    assert price_weight(rig)[0] == 0
    assert price_weight(rig)[1] != 0


def test_a_skip_shows_in_the_state_and_can_be_removed():
    rig = Rig().start().run(100)
    span = Span(START + 60 * SECOND, START + DAY)
    assert rig.ask("rollback", 1, [span]) is None
    assert rig.run(20).status.phase == "skipping"
    assert "no skip overlaps" in rig.ask("unskip", skips=[Span(0, 1)])
    assert rig.ask("unskip", skips=[span]) is None
    assert rig.ask("rollback", 2) is None
    assert rig.run(20).status.phase == "learning" and not rig.checkpoint.info.skips
    rig.ask("rollback", 1)
    assert rig.run(10).status.join.impressions["skipped"] == 0


def test_a_skip_that_ends_in_the_future_needs_force():
    arguments = "snapshots", "rollback", 1, "--skip", "1h..2099-01-01", "-c", GOLDEN / "config.yaml"
    assert "Pass --force" in cli(*arguments, code=2).stderr


def test_a_rollback_to_a_checkpoint_that_holds_part_of_the_skip_is_refused():
    rig = Rig().start().run(190)
    span, version = Span(START + 80 * SECOND, START + 100 * SECOND), rig.scorer.version
    assert "Choose one with an earlier clock" in rig.ask("rollback", 2, [span])
    assert rig.scorer.version == version and rig.ask("rollback", 1, [span]) is None
    assert "earlier clock" in rig.ask("rollback", 3), "nor later, with the skip in force"


@pytest.mark.parametrize("early_traffic", [0, 1])
def test_a_warm_start_keeps_its_clock_until_the_log_has_passed_it(early_traffic, monkeypatch):
    rig = Rig().start().run(130)
    learnt = Checkpoints(rig.logs["m.checkpoints"]).load_newest()
    info = msgspec.structs.replace(learnt.manifest.info, inputs=[], clock=rig.clock.time)
    fitted = learnt._replace(manifest=msgspec.structs.replace(learnt.manifest, info=info))
    monkeypatch.setattr("stream_ftrl.trainer.start.load_fork", lambda *_: fitted)
    rig.start("name=warm", fork_from="m").run(20 * early_traffic).ask("freeze")
    assert rig.checkpoint.info.clock == info.clock
    rig.start("name=warm").ask("resume")
    span = Span(info.clock - SECOND, info.clock)
    assert "earlier clock" in rig.ask("rollback", rig.checkpoint.generation, [span])


def test_a_fork_that_is_taken_back_in_time_remembers_what_it_has_learnt(caplog, monkeypatch):
    rig = Rig().start().run(130)
    parent = Checkpoints(rig.logs["m.checkpoints"]).load_newest()
    monkeypatch.setattr("stream_ftrl.trainer.start.load_fork", lambda *_: parent)
    learnt = parent.manifest.info.clock
    rig.cluster.topics.clear()
    rig.start("name=fork", fork_from="m", time=START + SECOND).ask("freeze")
    assert "learnt twice" in caplog.text
    rig.start("name=fork").ask("resume")
    assert rig.checkpoint.info.clock < learnt - SECOND
    span = Span(learnt - SECOND, learnt)
    assert "earlier clock" in rig.ask("rollback", rig.checkpoint.generation, [span])


def test_a_rollback_lets_go_of_the_old_model_first(monkeypatch):
    rig, restore, alive = Rig().start().run(70), Model.restore, []
    old = weakref.ref(rig.trainer.session.pipeline.settled().model)
    monkeypatch.setattr(Model, "restore", lambda *given: alive.append(old()) or restore(*given))
    gc.disable()
    try:
        assert rig.ask("rollback", 1) is None and set(alive) == {None}
    finally:
        gc.enable()


def flooded(batch):
    times = np.repeat(batch.times, 2)
    strays = [msgspec.json.encode({"impression_id": -t, "timestamp": t}) for t in times.tolist()]
    keys, values, own = batch.clicks
    return batch.impressions, Messages([*keys, *strays], [*values, *strays], np.append(own, times))


def test_a_flood_of_stray_clicks_leaves_the_gate_open():
    rig = Rig().start().run(200).run(60, flooded)
    version = rig.scorer.version
    assert rig.run(50, flooded).scorer.version == version + 5


def test_accept_opens_the_gate_for_a_first_version_in_a_flood():
    rig = Rig().start().run(100, flooded)
    assert rig.status.weights.refusal == "click_coverage"
    assert "snapshots accept" in rig.ask("resume")
    assert rig.run(40, flooded).scorer is None
    rig.ask("accept")
    version = rig.run(40, flooded).scorer.version
    assert rig.run(30, flooded).scorer.version > version


def test_a_fork_starts_its_own_quality_window(monkeypatch):
    rig = Rig().start().run(130)
    parent = Checkpoints(rig.logs["m.checkpoints"]).load_newest()
    monkeypatch.setattr("stream_ftrl.trainer.start.load_fork", lambda *_: parent)
    status = rig.start("name=fork", fork_from="m").status
    assert status.model.examples > 0
    assert status.quality.examples == 0


def test_a_healthy_trainer_reports_the_rate_of_its_traffic():
    rig = Rig(events_per_second=50)
    rig.run(100).start().run(10, tick=2)
    rates = [rig.run(10, tick=2).status.events_per_second for _ in range(60)]
    assert min(rates) > 40 and rates[-1] == pytest.approx(50, rel=0.1)


def test_a_rollback_across_a_promotion_to_other_factors_goes_on_with_the_new_ones(monkeypatch):
    rig = Rig().start().run(70)
    monkeypatch.setattr(
        restoring, "checkpoints_log", lambda s: nullcontext(rig.logs[s.topic("checkpoints")])
    )
    before = rig.checkpoint.generation
    rig.start("name=shadow", "model.factors=0").run(70).start(
        "model.factors=0", promote="shadow"
    ).run(10)
    rig.ask("rollback", before)
    assert rig.checkpoint.info.changes[-1].settings == {"model.factors": (8, 0)}
    assert rig.run(10).status.phase == "learning"
