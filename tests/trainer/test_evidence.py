"""The evidence of explored fields goes wherever the weights go, and changes none of them."""

import json
from contextlib import nullcontext

import numpy as np
import pytest

from stream_ftrl.snapshots.weights.file import read_weights
from stream_ftrl.snapshots.weights.log import WeightsReader
from stream_ftrl.trainer import operations, restoring
from tests.events.reference import key
from tests.trainer.rig import Rig

ON, OFF = "features.ad={explore: true}", "features.ad=category"
ADS = {key("ad", f"a{n}") for n in range(5)}


def with_ads(batch):
    values = []
    for n, value in enumerate(batch.impressions.values):
        event = json.loads(value)
        event["features"]["ad"] = f"a{n % 5}"
        values.append(json.dumps(event).encode())
    return batch.impressions._replace(values=values), batch.clicks


def started(*overrides):
    return Rig("weights.gate.enabled=false", *overrides, events_per_second=30).start()


def served(rig):
    return WeightsReader(rig.logs["m.weights"]).poll()


def evidence(version):
    keys, values = version.weights.evidence
    return dict(zip(keys.tolist(), values.ravel().tolist(), strict=True))


@pytest.fixture
def exported(monkeypatch, tmp_path):
    def exported(rig, generation=None):
        for module in (restoring, operations):
            log = nullcontext(rig.logs["m.checkpoints"])
            monkeypatch.setattr(module, "checkpoints_log", lambda _, log=log: log)
        monkeypatch.setattr(operations, "log_if_any", lambda _, name: nullcontext(rig.logs[name]))
        operations.export_weights(rig.settings, tmp_path / "weights", generation)
        return read_weights(tmp_path / "weights")

    return exported


def test_deltas_and_exports_hold_it_exactly_in_either_encoding(exported):
    for encoding in ("float32", "q2.13"):
        rig = started(ON, f"weights.encoding={encoding}").run(150, with_ads)
        for _ in range(12):
            before = evidence(served(rig).version)
            manifest, version = served(rig.run(10, with_ads))
            if manifest.parent and evidence(version) != before:
                break
        else:
            pytest.fail("no delta changed the evidence")
        assert evidence(version).keys() == ADS
        assert evidence(version) == evidence(rig.outputs.publisher._writer.served.version)
        assert evidence(exported(rig)) == evidence(version)
        assert exported(rig).header.spreads == version.header.spreads != {}
        rig.ask("freeze")  # which writes a checkpoint
        saved = evidence(exported(rig, rig.checkpoint.generation))
        rig.ask("rollback", rig.checkpoint.generation)
        assert evidence(served(rig).version) == saved
        assert min(saved.values()) > 4  # beyond what q2.13 holds


def test_a_pin_brings_back_its_own_without_what_was_forgotten(exported):
    rig = started(ON)
    while not served(rig):  # the first version of an hour stays in the topic
        rig.run(2, with_ads)
    rig.ask("freeze")
    (manifest, old), generation = served(rig), rig.checkpoint.generation
    rig.ask("resume")
    newer = evidence(served(rig.run(20, with_ads)).version)
    assert newer != evidence(old)
    rig.ask("freeze")
    gone = key("ad", "a0")
    assert rig.ask("forget", features=operations.hashed_features(["ad=a0"])) is None
    assert evidence(served(rig).version) == {ad: newer[ad] for ad in ADS - {gone}}
    assert rig.ask("pin", manifest.version) is None
    assert evidence(served(rig).version) == {ad: evidence(old)[ad] for ad in ADS - {gone}}
    assert served(rig).version.header.spreads == old.header.spreads
    assert evidence(exported(rig, generation)).keys() == ADS - {gone}
    rig.ask("resume")
    assert evidence(served(rig.run(20, with_ads)).version).keys() == ADS - {gone}


@pytest.mark.parametrize(("first", "then"), [(OFF, ON), (ON, OFF)])
def test_turning_it_on_or_off_changes_no_weight(first, then):
    """Against a twin that is restarted as it was. The gate must not take it for a new model."""
    versions = []
    for entry in (first, then):
        rig = Rig(first, "weights.gate.min_clicks=50", events_per_second=100)
        rig.start().run(120, with_ads).ask("freeze")
        rig.ask("resume")  # each writes a checkpoint
        rig.start(entry)
        assert rig.outputs.publisher.gate._served.is_related
        versions.append(served(rig.run(20, with_ads)).version)
    twin, turned = versions
    assert turned.header.examples == twin.header.examples
    assert turned.weights.bias == twin.weights.bias
    for table in ("linear", "factors"):
        np.testing.assert_equal(*(tuple(getattr(each.weights, table)) for each in versions))
    assert evidence(turned).keys() == (ADS if then == ON else set())
    assert list(turned.header.spreads) == (["ad"] if then == ON else [])


def test_evidence_alone_is_no_model():
    rig = started(ON, "model.factors=0", "model.linear.l1=1e9").run(70, with_ads)
    assert served(rig) is None
