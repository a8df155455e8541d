import gzip
import json

import numpy as np
import pytest

from stream_ftrl.tools.simulate.messages import write_lines
from tests.traffic import Traffic


def streams(batches):
    batches = list(batches)
    return (
        [value for batch in batches for value in batch.impressions.values],
        [value for batch in batches for value in batch.clicks.values],
    )


def test_batch_size_changes_nothing():
    def run(size):
        traffic = Traffic(12, request_size=3, id_lifetime=5000, drift_at=9000, window=20_000)
        return streams(traffic.batches(20_000, size))

    assert run(20_000) == run(777)
    assert run(8192) == run(777)


def test_seeds_share_no_ids():
    assert not set(Traffic(2, seed=1).next(100).ids) & set(Traffic(2, seed=2).next(100).ids)


@pytest.mark.parametrize("start", [0, 1_700_000_000_000])
def test_labels_are_what_a_join_of_the_json_gives(start):
    traffic = Traffic(6, window=5000, late_clicks=0.3, request_size=4, start=start)
    batches = list(traffic.batches(6000, 1000))
    impressions, clicks = ([json.loads(value) for value in side] for side in streams(batches))
    shown = {event["impression_id"]: event for event in impressions}
    delays = {
        click["impression_id"]: click["timestamp"] - shown[click["impression_id"]]["timestamp"]
        for click in clicks
    }
    labels = np.concatenate([batch.labels for batch in batches])

    assert list(shown) == [name for batch in batches for name in batch.ids]
    assert labels.tolist() == [0 <= delays.get(name, -1) <= 5000 for name in shown]
    assert len(clicks) / labels.sum() == pytest.approx(1.3, abs=0.07)
    times = [click["timestamp"] for click in clicks]
    assert times == np.concatenate([b.clicks.times for b in batches]).tolist()
    assert sorted(times) == np.concatenate([b.clicks.times for b in batches]).tolist()
    assert all(
        click["request_id"] == shown[click["impression_id"]]["request_id"] for click in clicks
    )
    assert len({event["request_id"] for event in impressions}) == 1500


def test_direct_features_name_the_same_values_as_the_json():
    batch = Traffic(id_lifetime=500).next(2000)
    values = [item for v in batch.impressions.values for item in json.loads(v)["features"].items()]
    keys = batch.features().keys.tolist()
    assert len(set(zip(values, keys, strict=True))) == len(set(keys))
    assert len(set(values)) == len(set(keys))
    assert 520 < len(batch.impressions.values[0]) < 560


@pytest.mark.parametrize(("fields", "rate"), [(1, 0.5), (6, 0.02), (22, 0.1), (40, 0.3)])
def test_click_rate_comes_out_as_asked_and_probabilities_are_true(fields, rate):
    batch = Traffic(fields, click_rate=rate).next(200_000)
    assert batch.labels.mean() == pytest.approx(rate, rel=0.05)
    likely = batch.probabilities > np.median(batch.probabilities)
    assert batch.labels[likely].mean() == pytest.approx(
        batch.probabilities[likely].mean(), rel=0.05
    )


@pytest.mark.parametrize("interactions", [0.0, 1.0])
def test_no_linear_model_explains_the_interactions(interactions):
    batch = Traffic(3, interactions=interactions).next(20_000)
    logits = np.log(batch.probabilities / (1 - batch.probabilities))
    keys = batch.features().keys.reshape(batch.size, 3)
    one_hot = (keys[:, :, None] == np.unique(keys)).any(axis=1).astype(float)
    fit = np.linalg.lstsq(one_hot.T @ one_hot, one_hot.T @ logits)[0]
    assert np.std(logits - one_hot @ fit) == pytest.approx(interactions, rel=0.25, abs=1e-3)


def test_churn_retires_the_ids_of_large_fields_only():
    traffic = Traffic(4, id_lifetime=10_000)
    early, _, late = (traffic.next(10_000).codes for _ in range(3))
    assert set(early[0]) == set(late[0])
    assert not set(early[3]) & set(late[3])


def test_drift_changes_the_truth_from_its_event_on():
    steady, drifting = Traffic(6).next(30_000), Traffic(6, drift_at=10_000).next(30_000)
    assert np.array_equal(steady.codes, drifting.codes)
    assert np.array_equal(steady.probabilities[:10_000], drifting.probabilities[:10_000])
    assert np.corrcoef(steady.probabilities[10_000:], drifting.probabilities[10_000:])[0, 1] < 0.5


def test_files_hold_both_streams(tmp_path):
    write_lines(Traffic(3).batches(500), tmp_path / "i.jsonl", tmp_path / "c.jsonl.gz")
    impressions, clicks = streams(Traffic(3).batches(500))
    assert (tmp_path / "i.jsonl").read_bytes().splitlines() == impressions
    assert gzip.decompress((tmp_path / "c.jsonl.gz").read_bytes()).splitlines() == clicks


def test_slates_share_their_context_and_items_appear_and_age():
    batch = Traffic(6, request_size=10, slates=True, item_lifetime=20_000).next(100_000)
    by_request = batch.codes.reshape(7, -1, 10)
    assert (by_request == by_request[..., :1]).all(axis=(1, 2)).tolist() == [1, 0, 1, 0, 1, 0, 0]
    _, first, item = np.unique(batch.codes[-1], return_index=True, return_inverse=True)
    ages = np.arange(batch.size) - first[item]
    assert len(first) > 1000
    assert batch.labels[ages < 2000].mean() > 1.3 * batch.labels[ages > 15_000].mean()
