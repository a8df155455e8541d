"""History in the live trainer: its checkpoints, its versions and its operations."""

from contextlib import nullcontext

import numpy as np
import pytest

from stream_ftrl.events.features import field_id
from stream_ftrl.events.history import without_history
from stream_ftrl.metrics.catalogue import MODEL
from stream_ftrl.serving.history import PublishedHistory
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.snapshots.weights.log import WeightsReader
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from stream_ftrl.trainer import operations, restoring
from stream_ftrl.trainer.gate.labels import sigmoid
from stream_ftrl.trainer.gate.review import Review
from tests.trainer.readings import predictions
from tests.trainer.rig import Rig
from tests.trainer.test_forgetting import ANN, held, keys_of, served, with_people
from tests.trainer.test_served_comparison import Watched
from tests.trainer.test_trainer import final_digest

HISTORY = (
    "features.field_05={history: true}",
    "features.pair={kind: cross, of: [field_01, field_02], history: true}",
)
NO_GATE = "weights.gate.enabled=false"
FRESH = "fresh={enabled: true, window: 4s, grace: 2s}"


def model_of(rig):
    return rig.trainer.session.pipeline.settled().model


def pasts_in(weights):
    keys, values = weights.history.flat()
    return dict(zip(keys.tolist(), values.tolist(), strict=True))


def counted(rig):
    return pasts_in(SortedWeights.of(model_of(rig).weights()))


@pytest.mark.parametrize("more", [[], ["sampling.negative_rate=0.3", "model.expiry=1m", FRESH]])
def test_crashes_change_no_byte(more):
    calm = Rig(*HISTORY, *more, id_lifetime=2000).start().run(300)
    crashing = Rig(*HISTORY, *more, id_lifetime=2000).start()
    for seconds in (70, 10, 64, 116, 40):
        crashing.run(seconds).start()
    assert model_of(calm).history.size > 100
    assert final_digest(crashing) == final_digest(calm)


def test_the_digest_covers_the_history():
    model = model_of(Rig(*HISTORY).start().run(60))
    before = model.digest()
    model.history.forget(model.history.keys()[:1])
    assert model.digest() != before


@pytest.mark.parametrize("expiry", ["30d", "1m"])
def test_a_follower_of_the_deltas_has_the_history_of_the_model(expiry):
    rig = Rig(*HISTORY, NO_GATE, f"model.expiry={expiry}", id_lifetime=2000).start().run(60)
    follower = WeightsReader(rig.logs["m.weights"])
    offer = rig.outputs.publisher.offer
    offered = []

    def note_and_offer(*given, **named):
        offered.append(counted(rig))
        offer(*given, **named)

    rig.outputs.publisher.offer = note_and_offer
    deltas = 0
    for _ in range(20):
        rig.run(10)
        manifest, version = follower.poll()
        assert pasts_in(version.weights) == offered[-1]
        deltas += manifest.parent is not None
    assert deltas >= 8
    assert bool(offered[0].keys() - offered[-1].keys()) == (expiry == "1m")


def test_a_delta_has_only_the_values_that_were_seen():
    rig = Rig(*HISTORY, NO_GATE, id_lifetime=2000).start().run(300)
    before = served(rig).version.weights
    cursor = model_of(rig).change_cursor()
    rig.run(10)
    changed = served(rig).version.weights.changes_since(before).history
    assert 0 < len(changed.keys) < len(before.history.keys) / 5
    assert len(model_of(rig).weights(cursor).history.keys) < len(before.history.keys) / 5


def test_the_served_loss_is_that_of_the_versions(monkeypatch):
    watched = Watched(monkeypatch, *HISTORY, FRESH).run(200)
    assert pasts_in(served(watched.rig).version.weights)
    assert watched.largest_error() < 1e-6


def test_a_rollback_takes_the_history_back():
    rig = Rig(*HISTORY).start().run(70)
    rig.ask("freeze")
    generation = rig.checkpoint.generation
    then = counted(rig)
    assert counted(rig.run(60)) != then
    assert rig.ask("rollback", generation) is None
    assert pasts_in(served(rig).version.weights) == then


def test_turning_it_on_keeps_the_weights_and_turning_it_off_drops_only_its_own(caplog):
    rig = Rig().start().run(130)
    final_digest(rig)
    before = SortedWeights.of(model_of(rig).weights())
    after = SortedWeights.of(model_of(rig.start(HISTORY[0])).weights())
    assert after.bias == before.bias
    assert not after.changes_since(before).size

    rig.run(130)
    assert pasts_in(served(rig).version.weights)
    final_digest(rig)
    own = model_of(rig).keys(field_id("history of field_05"))
    others = np.setdiff1d(model_of(rig).keys(), own)
    assert len(own) > 10
    assert np.array_equal(np.sort(model_of(rig.start()).keys()), others)
    assert "the history of field_05 is dropped" in caplog.text
    assert not pasts_in(served(rig.run(60)).version.weights)
    assert not [name for name in rig.start().run(10).status.scales if name.startswith("#")]


def test_the_gate_judges_an_old_version_with_the_history_that_it_serves(monkeypatch):
    rig = Rig(*HISTORY, id_lifetime=2000).start().run(100)
    rig.ask("freeze")
    old = served(rig)
    rig.run(100)
    reviews = []
    verdict = Review.verdict

    def note(review, *given):
        reviews.append(review)
        return verdict(review, *given)

    monkeypatch.setattr(Review, "verdict", note)
    rig.ask("resume")
    rig.run(10)
    newest = without_history(reviews[0]._features[-1])
    as_served = Predictor(old.version.weights).predict(
        PublishedHistory(old.version).added_to(newest)
    )
    assert sigmoid(reviews[0]._rival.logits[-newest.size :]) == pytest.approx(as_served)


def test_a_pinned_version_serves_the_history_that_it_had():
    rig = Rig(*HISTORY).start().run(100)
    version, then = rig.scorer.version, predictions(rig)
    assert predictions(rig.run(10)) != then
    assert rig.ask("pin", version) is None
    assert predictions(rig) == then


@pytest.mark.parametrize("way", ["none", "rollback", "pin"])
def test_a_forgotten_person_has_no_history_and_gets_none(monkeypatch, way):
    pair = "features.pair={kind: cross, of: [shop, person], history: true}"
    rig = Rig("features.person={history: true}", pair, NO_GATE, events_per_second=30)
    for module in (restoring, operations):
        monkeypatch.setattr(
            module, "checkpoints_log", lambda _: nullcontext(rig.logs["m.checkpoints"])
        )
    rig.start().run(70, with_people)
    generation = rig.checkpoint.generation
    ann, bob = keys_of(rig, "ann"), keys_of(rig, "bob")
    assert pasts_in(served(rig.run(20, with_people)).version.weights).keys() == ann | bob

    rig.ask("freeze" if way == "pin" else "resume")
    version = rig.scorer.version
    assert rig.ask("forget", features=ANN) is None
    if way != "none":
        assert rig.start().ask(way, generation if way == "rollback" else version) is None
    for seconds in (0, 70):
        rig.run(seconds, with_people)
        assert held(rig, "ann") == (0, 0)
        assert pasts_in(served(rig).version.weights).keys() == bob


@pytest.mark.parametrize("admission", ["all", "bloom", "poisson"])
def test_forgetting_says_when_a_cross_may_keep_a_persons_history(admission, caplog):
    pair = "features.pair={kind: cross, of: [shop, person], history: true}"
    rig = Rig(pair, f"model.admission.kind={admission}").start().run(70, with_people)
    rig.ask("forget", features=ANN)
    assert ("the cross pair may hold" in caplog.text) == (admission != "all")


def test_the_budget_holds_weights_and_history_together():
    rig = Rig(*HISTORY, "model.memory_budget=1MiB", id_lifetime=200, events_per_second=1000)
    rig.start()
    for _ in range(15):
        assert model_of(rig.run(10)).stats().bytes <= 2**20
    exported = {each.name: each.read(rig.status.model) for each in MODEL.metrics}
    assert exported["history_evicted_total"] > 0
    assert exported["history_values"] > 1000


def test_the_metrics_show_it_as_one_field():
    scales = Rig(*HISTORY).start().run(130).status.scales
    assert {name for name in scales if "history" in name} == {
        "history of field_05",
        "history of pair",
    }
