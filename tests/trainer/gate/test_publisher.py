import numpy as np
import pytest

from stream_ftrl.batches import Correction
from stream_ftrl.config.base import HOUR, SECOND
from stream_ftrl.errors import NewerFormatError
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.snapshots.weights.log import WeightsReader, chunk_key, list_versions
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights, rounded
from tests.snapshots.memory_log import MemoryLog
from tests.trainer.gate.offering import Rig


def arrays(served):
    weights = served.version.weights
    return [weights.bias, *(part.tobytes() for part in (*weights.linear, *weights.factors))]


@pytest.mark.parametrize(("encoding", "tolerance"), [("float32", 1e-6), ("q2.13", 1e-3)])
def test_a_follower_equals_a_late_reader_and_the_trainer(encoding, tolerance):
    overrides = (
        f"weights.encoding={encoding}",
        "weights.gate.enabled=false",
        "model.memory_budget=1MiB",
    )
    rig = Rig(*overrides, id_lifetime=3000)
    follower, dozer, kinds = WeightsReader(rig.log), WeightsReader(rig.log), set()
    for step in range(60):
        rig.step(2000)
        served = follower.poll()
        kinds.add(served.manifest.parent is None)
        assert arrays(served) == arrays(WeightsReader(rig.log).poll())
        predictions = Predictor(served.version.weights).predict(rig.features)
        assert predictions == pytest.approx(rig.model.predict(rig.features), abs=tolerance)
        if step % 25 == 0:
            rig.log.compact()
            rig.restart()
            assert arrays(dozer.poll()) == arrays(served)
    assert kinds == {True, False}
    assert rig.model.stats().evicted


def test_a_reader_that_misses_a_delta_keeps_its_version_until_the_next_full_one():
    rig = Rig("weights.gate.enabled=false")
    rig.step(50_000)
    reader = WeightsReader(rig.log)
    before = reader.poll().manifest.version
    rig.step(100)
    del rig.log.entries[-2]
    rig.step(100)
    assert reader.poll().manifest.version == before
    rig.step(100, seconds=HOUR // SECOND)
    assert reader.poll().manifest.version == before + 3


def test_the_log_stays_bounded():
    rig = Rig("weights.gate.enabled=false", "weights.keep=2")
    for _ in range(60):
        rig.step(500, seconds=900)
    rig.log.compact()
    versions = list_versions(rig.log)
    assert sum(version.parent is None for version in versions) == 4
    assert len(rig.log.entries) == 2 * len(versions)
    assert len(versions) <= 10


def test_a_pin_serves_an_old_version_until_resumed():
    rig = Rig().warm()
    reader = WeightsReader(rig.log)
    old = reader.poll()
    rig.step()
    rig.publisher.pin(old.manifest.version, rig.now)
    rig.step()
    assert arrays(reader.poll()) == arrays(old)
    rig.publisher.resume()
    rig.step()
    assert arrays(reader.poll()) != arrays(old)


def test_a_newer_format_is_refused_by_name():
    log = MemoryLog()
    log.append([(b"version/1", b'{"format": 4}')])
    with pytest.raises(NewerFormatError, match="weights in format 4"):
        WeightsReader(log).poll()


def test_nothing_is_published_while_the_weights_and_their_corrections_stay_the_same():
    rig, fresh = Rig().warm(), Correction.of({7: 0.5})
    version, examples = rig.publisher.stats().version, rig.model.stats().examples
    for correction, added in [(None, 0), (fresh, 1), (fresh, 1), (None, 2), (None, 2)]:
        rig.publisher.offer(rig.model.weights(), rig.watermark, examples, rig.now, correction)
        assert rig.publisher.stats().version == version + added


@pytest.mark.parametrize("encoding", ["float32", "q2.13"])
def test_changes_alone_publish_what_the_whole_model_would(encoding):
    overrides = f"weights.encoding={encoding}", "model.linear.l1=0.5", "model.memory_budget=2MiB"
    rig, kinds = Rig(*overrides, id_lifetime=20_000).warm(), set()
    follower, offer = WeightsReader(rig.log), rig.offer
    rig.offer = lambda weights, _: (kinds.add(weights.only_changes), offer(weights))
    for step in range(40):
        if rig.step(2000, covered=0 if step in (10, 11) else 1):
            kinds.add("refused")
            continue
        whole = SortedWeights.of(rig.model.weights())
        whole = rounded(whole) if encoding == "q2.13" else whole
        served = follower.poll().version.weights
        for ours, theirs in zip(served.tables[:2], whole.tables, strict=False):
            assert np.array_equal(ours.keys, theirs.keys)
            assert np.array_equal(ours.values, theirs.values)
        assert rig.publisher.stats().nonzero == served.flat().nonzero()
    assert kinds >= {True, False}


def test_a_reader_keeps_only_the_version_that_it_serves():
    rig, kept = Rig().warm(), []
    rig.restart()
    for _ in range(4):
        rig.step(200)
    reader = WeightsReader(rig.log, lambda version: kept.append(version.header.version) or version)
    served = reader.poll().manifest.version
    rig.step(200)
    lost = b"chunk/%d/0" % (served - 1), b"chunk/%d/0" % (served + 1)
    rig.log.entries = [entry for entry in rig.log.entries if entry.key not in lost]
    assert reader.poll().manifest.version == served
    assert kept == [served]


def test_a_version_whose_chain_is_broken_is_not_listed():
    rig = Rig("weights.gate.enabled=false")
    for examples in (50_000, 100, 100):
        rig.step(examples)
    full, first, second = list_versions(rig.log)
    assert second.parent == first.version
    rig.log.entries = [each for each in rig.log.entries if each.key != chunk_key(first.version, 0)]
    assert list_versions(rig.log) == [full]
    rig.log.truncate(full.start + 1)
    assert not list_versions(rig.log)
