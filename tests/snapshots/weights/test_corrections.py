"""Weights with corrections, against the same weights with the two added up in a dict."""

from itertools import pairwise

import numpy as np
import pytest

from stream_ftrl import Scorer
from stream_ftrl.serving.served_model import ServedModel
from stream_ftrl.snapshots.weights.file import Version, read_weights
from stream_ftrl.snapshots.weights.rows import EMPTY, Rows
from tests.golden import GOLDEN, json_lines

HEADER, WEIGHTS = read_weights(GOLDEN / "weights-3-float32.safetensors")
EVENTS = json_lines("weights-3-float32.jsonl")


def as_dict(rows):
    return dict(zip(rows.keys.tolist(), rows.values[:, 0], strict=True))


def added_up(weights):
    linear = as_dict(weights.linear)
    for key, value in as_dict(weights.corrections).items():
        linear[key] = linear.get(key, np.float32(0)) + value
    rows = Rows.sort(np.array(list(linear), np.uint64), np.float32(list(linear.values()))[:, None])
    return weights._replace(corrections=EMPTY)._replace(linear=rows)


def test_every_view_of_a_model_has_its_corrections():
    apart, summed = Version(HEADER, WEIGHTS), Version(HEADER, added_up(WEIGHTS))
    ours, twin = Scorer(apart), Scorer(summed)
    assert ours.predict_batch(EVENTS).tolist() == twin.predict_batch(EVENTS).tolist()
    assert list(map(ours.explain, EVENTS)) == list(map(twin.explain, EVENTS))
    assert ours.to_csr()[0].tolist() == twin.to_csr()[0].tolist()
    assert ours.to_csr()[1].toarray().tolist() == twin.to_csr()[1].toarray().tolist()
    assert apart.weights.nonzero() == summed.weights.nonzero()
    for line in (GOLDEN / "weights-3-float32.jsonl").read_bytes().splitlines():
        assert ServedModel(apart).known(line) == ServedModel(summed).known(line)


@pytest.mark.parametrize("seed", range(5))
def test_deltas_add_change_and_remove_corrections_and_leave_the_plain_weights(seed):
    rng, versions = np.random.default_rng(seed), [WEIGHTS]
    for _ in range(5):
        keys = np.unique(rng.integers(8, size=rng.integers(6), dtype=np.uint64))
        values = rng.integers(3, size=len(keys)).astype(np.float32)
        versions.append(versions[-1].with_corrections(keys, values))
    deltas = [new.changes_since(old) for old, new in pairwise(versions)]
    last = WEIGHTS.updated(deltas)
    assert as_dict(last.corrections) == {k: v for k, v in zip(keys, values, strict=True) if v}
    assert (
        last._replace(corrections=EMPTY).changes_since(WEIGHTS._replace(corrections=EMPTY)).size
        == 0
    )
