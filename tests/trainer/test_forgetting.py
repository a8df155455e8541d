"""A forgotten feature is gone, with its crosses, and nothing brings it back."""

import itertools
import json
from contextlib import nullcontext

import numpy as np
import pytest

from stream_ftrl.batches import Blobs
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.snapshots.checkpoints import Checkpoints
from stream_ftrl.snapshots.weights.file import decode
from stream_ftrl.snapshots.weights.log import WeightsReader
from stream_ftrl.trainer import operations, restoring
from tests.trainer.rig import Rig

ANN = operations.hashed_features(["person=ann"])
PAIR = "features.pair={kind: cross, of: [shop, person]}"


def with_people(batch):
    values = []
    for n, value in enumerate(batch.impressions.values):
        event = json.loads(value)
        event["features"] |= {"person": ["ann", "bob"][n % 2], "shop": n % 3, "land": "fr"}
        values.append(json.dumps(event).encode())
    return batch.impressions._replace(values=values), batch.clicks


@pytest.fixture
def rig(monkeypatch):
    rig = Rig(PAIR, "weights.gate.enabled=false", events_per_second=30)
    for module in (restoring, operations):
        monkeypatch.setattr(
            module, "checkpoints_log", lambda s: nullcontext(rig.logs[s.topic("checkpoints")])
        )
    return rig.start().run(70, with_people)


def served(rig):
    return WeightsReader(rig.logs["m.weights"]).poll()


def keys_in(weights):
    return {key for rows in weights[1:] for key in rows.keys.tolist()}


def keys_of(rig, person):
    """The person's own, and its three crosses."""
    hasher = Hasher(FeatureSpec.of(rig.settings))

    def keys(**more):
        events = [json.dumps({"features": {"shop": n, **more}}).encode() for n in range(3)]
        return set(hasher.hash(Blobs.of(events))[0].keys.tolist())

    return keys(person=person) - keys()


def held(rig, person):
    """How many of them are served, and how many are anywhere in the newest checkpoint."""
    keys, found = keys_of(rig, person), Checkpoints(rig.logs["m.checkpoints"])
    saved = b"".join(array.tobytes() for array in found.load_newest().state.values())
    in_saved = sum(key.to_bytes(8, "little") in saved for key in keys)
    return len(keys & keys_in(served(rig).version.weights)), in_saved


def test_it_goes_at_once_even_while_frozen_and_nothing_else_does(rig):
    rig.ask("freeze")
    before = keys_in(served(rig).version.weights)
    assert held(rig, "ann") == (4, 4)
    assert rig.ask("forget", features=ANN) is None
    assert held(rig, "ann") == (0, 0)
    assert keys_in(served(rig).version.weights) == before - keys_of(rig, "ann")
    assert rig.checkpoint.info.frozen


@pytest.mark.parametrize("way", ["rollback", "pin", "promote"])
def test_no_way_back_and_no_event_brings_it_back(rig, way):
    generation = rig.checkpoint.generation
    rig.run(20, with_people).ask("freeze" if way == "pin" else "resume")
    version = served(rig).manifest.version
    rig.ask("forget", features=ANN)
    rig.start()
    if way == "promote":
        rig.start(promote=f"m@{generation}")
    else:
        assert rig.ask(way, generation if way == "rollback" else version) is None
    assert held(rig, "ann") == (0, 0)
    rig.run(70, with_people)
    assert (held(rig, "ann"), held(rig, "bob")) == ((0, 0), (4, 4))


def test_an_export_of_an_older_generation_lacks_it(rig, tmp_path):
    generation, path = rig.checkpoint.generation, tmp_path / "weights"
    rig.ask("forget", features=ANN)
    operations.export_weights(rig.settings, path, generation)
    keys = keys_in(decode(np.fromfile(path, np.uint8)).weights)
    assert keys & (keys_of(rig, "ann") | keys_of(rig, "bob")) == keys_of(rig, "bob")


def keys_with(rig, *pairs):
    """The keys that go with any of the values, in all events of `with_people`."""
    hasher = Hasher(FeatureSpec.of(rig.settings))
    found = set()
    for person, shop in itertools.product(["ann", "bob"], range(3)):
        whole = {"person": person, "shop": shop, "land": "fr"}
        rest = {name: value for name, value in whole.items() if f"{name}={value}" not in pairs}
        events = [json.dumps({"features": each}).encode() for each in (whole, rest)]
        all_keys, kept = (set(hasher.hash(Blobs.of([each]))[0].keys.tolist()) for each in events)
        found |= all_keys - kept
    return found


@pytest.mark.parametrize("requests", [[["person=ann", "shop=1"]], [["person=ann"], ["shop=1"]]])
@pytest.mark.parametrize("way", ["none", "rollback", "pin"])
def test_the_crosses_of_two_forgotten_values_go(requests, way):
    triple = "features.triple={kind: cross, of: [land, shop, person]}"
    rig = Rig(PAIR, triple, "weights.gate.enabled=false", events_per_second=30)
    rig.start().run(70, with_people)
    generation = rig.checkpoint.generation
    rig.run(20, with_people).ask("freeze")
    keys = keys_with(rig, "person=ann", "shop=1")
    before = keys_in(served(rig).version.weights)
    assert len(keys & before) == 2 + 4 + 4
    for pairs in requests:
        assert rig.ask("forget", features=operations.hashed_features(pairs)) is None
    assert keys_in(served(rig).version.weights) == before - keys
    rig.start()
    if way != "none":
        assert rig.ask(way, generation if way == "rollback" else 1) is None
    assert not keys & keys_in(served(rig).version.weights)
    assert not keys & set(rig.trainer.session.pipeline.settled().model.keys().tolist())


def test_a_served_cross_goes_though_the_model_has_lost_its_other_part(rig):
    rig.ask("freeze")
    shop = operations.hashed_features(["shop=1"])["shop"]
    rig.trainer.session.pipeline.settled().model.forget(np.array(shop, np.uint64))  # as if expired
    rig.ask("forget", features=ANN)
    assert not keys_of(rig, "ann") & keys_in(served(rig).version.weights)


def test_a_misspelt_field_is_refused(rig):
    refusal = rig.ask("forget", features=operations.hashed_features(["persno=ann"]))
    assert "no category or list named 'persno'" in refusal


def test_a_field_may_have_an_equals_sign_in_brackets():
    assert list(operations.hashed_features(["p[key=user].value=a=b"])) == ["p[key=user].value"]
