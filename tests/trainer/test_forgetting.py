"""A forgotten feature is gone, with its crosses, and nothing brings it back."""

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


def with_people(batch):
    values = []
    for n, value in enumerate(batch.impressions.values):
        event = json.loads(value)
        event["features"] |= {"person": ["ann", "bob"][n % 2], "shop": n % 3}
        values.append(json.dumps(event).encode())
    return batch.impressions._replace(values=values), batch.clicks


@pytest.fixture
def rig(monkeypatch):
    cross = "features.pair={kind: cross, of: [shop, person]}"
    rig = Rig(cross, "weights.gate.enabled=false", events_per_second=30)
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


def test_a_misspelt_field_is_refused(rig):
    refusal = rig.ask("forget", features=operations.hashed_features(["persno=ann"]))
    assert "no category or list named 'persno'" in refusal


def test_a_field_may_have_an_equals_sign_in_brackets():
    assert list(operations.hashed_features(["p[key=user].value=a=b"])) == ["p[key=user].value"]
