"""Weights beyond the range of q2.13, against the same weights in float32."""

import numpy as np
import pytest
from msgspec import structs

from stream_ftrl import Scorer, fit
from stream_ftrl.snapshots.weights.file import Version, decode, encode, read_weights
from stream_ftrl.snapshots.weights.rows import Rows
from stream_ftrl.snapshots.weights.sorted_weights import STEP, SortedWeights, rounded
from tests.golden import GOLDEN

HEADER = read_weights(GOLDEN / "weights-3-q2.13.safetensors").header


def stored(weights, parent=None):
    data = encode(Version(structs.replace(HEADER, parent=parent), weights))
    return decode(np.frombuffer(data, np.uint8)).weights


def test_a_dead_slot_is_served_at_its_rate(tmp_path):
    rng, table = np.random.default_rng(0), tmp_path / "rows.csv"
    slots = rng.integers(10, size=40_000)
    clicks = (rng.random(len(slots)) < 0.4) & (slots > 0)
    table.write_text(
        "slot,click\n"
        + "".join(f"s{s},{c:d}\n" for s, c in zip(slots, clicks.tolist(), strict=True))
    )
    settings = {
        "name": "m",
        "features": {"slot": "category"},
        "model": {"linear": {"alpha": 1}, "factors": 0},
    }
    exact = fit(settings, table, label="click").scorer
    header, weights = exact._source.model.header, exact._source.model.weights
    assert weights.linear.values.min() < -5
    path = tmp_path / "weights"
    path.write_bytes(encode(Version(structs.replace(header, encoding="q2.13"), rounded(weights))))
    dead = {"features": {"slot": "s0"}}
    assert Scorer.load(path).predict(dead) == pytest.approx(exact.predict(dead), rel=1e-3)


@pytest.mark.parametrize("width", [0, 1, 4])
def test_no_weight_moves_by_more_than_a_step_in_a_file_or_through_deltas(width):
    rng, every_key = np.random.default_rng(width), np.arange(50, dtype=np.uint64)

    def rows(width):
        keys = every_key[rng.random(50) < 0.7]
        return Rows(keys, rng.normal(0, 4, (len(keys), width)).astype(np.float32))

    served = None
    for _ in range(5):
        exact = SortedWeights(-9.5, rows(1), rows(width))
        new = rounded(exact)
        served = served.updated([stored(new.changes_since(served), 1)]) if served else stored(new)
        assert served.bias == -9.5
        for ours, wanted in ((served.linear, exact.linear), (served.factors, exact.factors)):
            assert ours.look_up(every_key) == pytest.approx(wanted.look_up(every_key), abs=STEP)
