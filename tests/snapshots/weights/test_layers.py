import numpy as np
import pytest

from stream_ftrl.batches import Features
from stream_ftrl.serving import source
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.snapshots.weights.file import Header, Version
from stream_ftrl.snapshots.weights.rows import Layers, Rows, changes
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from tests.golden import SETTINGS

KEYS = np.append(np.random.default_rng(0).bit_generator.random_raw(200), np.uint64([0, 2**64 - 1]))


def drawn(rng, size, width, zeros=0.0):
    values = rng.normal(size=(size, width)) * (rng.random((size, 1)) >= zeros)
    return Rows.sort(rng.choice(KEYS, size, replace=False), values.astype(np.float32))


def as_dict(rows):
    return dict(zip(rows.keys.tolist(), rows.values.tolist(), strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_layers_are_a_dict_with_its_changes_applied(seed):
    rng = np.random.default_rng(seed)
    layers = Layers.of(drawn(rng, rng.integers(100), 3))
    expected = as_dict(layers)
    for _ in range(6):
        delta, before, old = drawn(rng, rng.integers(40), 3, zeros=0.4), expected, layers
        expected = {key: row for key, row in (before | as_dict(delta)).items() if any(row)}
        layers = old.with_changes(delta)
        assert as_dict(layers) == expected
        assert layers.look_up(KEYS).tolist() == [expected.get(k, [0] * 3) for k in KEYS.tolist()]
        assert layers.total(np.count_nonzero) == 3 * len(expected)
        differ = {key for key in before | expected if before.get(key) != expected.get(key)}
        for new in (layers, old.with_rows(layers.flat())):
            assert as_dict(changes(old, new)) == {key: expected.get(key, [0] * 3) for key in differ}


def test_mapped_versions_predict_the_same_and_share_their_base(tmp_path):
    rng, path, header = np.random.default_rng(0), tmp_path / "m.1", Header.of(SETTINGS, 1, 0, 0, 0)
    ones = np.ones(200, np.float32)
    features = Features(np.arange(0, 201, 4), KEYS[:200], ones, ones > 0, ones.astype(np.uint32))

    def weights(zeros):
        return SortedWeights(0.5, *(drawn(rng, 80, width, zeros) for width in (1, 4, 1, 1)))

    flat, loaded, bases = weights(0), None, set()
    stored = source.store_mapped(Version(header, flat), path)
    for delta in (weights(0.3) for _ in range(3)):
        flat = flat.updated([delta])
        stored = source.store_mapped(Version(header, stored.weights.updated([delta])), path)
        loaded = source.load_mapped(path, loaded)
        expected = Predictor(flat).predict(features)
        assert np.array_equal(Predictor(loaded.weights).predict(features), expected)
        bases |= set(tmp_path.glob("*.base"))
    assert loaded.header == header
    assert len(bases) == 3
    source.store_mapped(Version(header, weights(0)), path)
    assert not bases & set(tmp_path.iterdir())
    assert np.array_equal(Predictor(loaded.weights).predict(features), expected)


def test_a_write_that_fails_leaves_only_the_last_version(tmp_path, monkeypatch):
    rng, path, header = np.random.default_rng(0), tmp_path / "0", Header.of(SETTINGS, 1, 0, 0, 0)
    version = Version(header, SortedWeights(0.5, drawn(rng, 80, 1), drawn(rng, 80, 4)))
    source.store_mapped(version, path)
    before, pieces = set(tmp_path.iterdir()), source.pieces

    def failing_at_the_last(arrays, notes=None):
        yield from pieces(arrays)
        if notes:
            raise OSError("no space left")

    monkeypatch.setattr(source, "pieces", failing_at_the_last)
    with pytest.raises(OSError, match="no space"):
        source.store_mapped(version, path)
    assert set(tmp_path.iterdir()) == before
