"""What `History` gives each row, and what it keeps."""

import json
from itertools import pairwise

import numpy as np
import pytest

from stream_ftrl.batches import EXEMPT, Blobs, LabelledRows
from stream_ftrl.config.base import DAY, HOUR, MINUTE
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.features import FeatureSpec, field_id
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.history import without_history
from stream_ftrl.model.history import History, new_history
from stream_ftrl.model.workspace import PredictionRequests
from tests.history import twin
from tests.history.worlds import START

FEATURES = {"site": "category", "user": {"history": True}}


def settings_with(*overrides):
    return build_settings({"name": "past", "features": FEATURES}, overrides)


def random_log(seed, size=1500, mean_gap=MINUTE, values=40):
    """Return bursts and pauses, with busy values, rare ones, absent ones and sampled negatives."""
    rng = np.random.default_rng(seed)
    gaps = rng.choice([0, 0.01, 1, 20], size, p=[0.3, 0.3, 0.37, 0.03]) * rng.exponential(1, size)
    labels = rng.random(size) < 0.3
    return twin.Log(
        times=START + (mean_gap * gaps.cumsum()).astype(np.int64),
        values=(values * rng.random(size) ** 3).astype(int) - 1,
        labels=labels,
        weights=np.where(labels, 1.0, rng.choice([1.0, 10.0], size)),
    )


def rows_of(log, start=0, stop=None):
    log = twin.Log(*(column[start:stop] for column in log))
    users = [None if value < 0 else value for value in log.values.tolist()]
    events = [json.dumps({"features": {"site": "a", "user": user}}).encode() for user in users]
    features, _ = Hasher(FeatureSpec.of(settings_with())).hash(Blobs.of(events))
    size = len(events)
    others = np.zeros(size, np.uint64), np.full(size, EXEMPT)
    return LabelledRows(features, log.labels, log.weights.astype(np.float32), log.times, *others)


def history_keys(rows):
    """Return a list of keys for each row."""
    entries, owners = rows.features.of_field(field_id("history of user"))
    return [rows.features.keys[entries[owners == row]].tolist() for row in range(rows.size)]


def stored(history):
    return {name: array.tobytes() for name, array in history.views().items()}


@pytest.mark.parametrize(
    ("seed", "window", "mean_gap"),
    [(0, "15m", MINUTE), (1, "1s", 500), (2, "2h", 10 * MINUTE), (3, "47s", 3000)],
)
def test_it_equals_its_twin_as_learnt_and_as_served(seed, window, mean_gap):
    settings = settings_with(f"join.window={window}", "join.grace=3s")
    log = random_log(seed, mean_gap=mean_gap)
    rows = rows_of(log)
    asked = PredictionRequests.at_once(rows)._replace(turns=np.arange(rows.size))
    learnt, served = new_history(settings).follow(rows, asked)

    def expected(row, known):
        return twin.keys("user", twin.categories(log, log.values[row], known, settings.lag))

    delayed = [expected(row, twin.known_at(log, row, settings.lag)) for row in range(rows.size)]
    assert sum(map(bool, delayed)) > rows.size / 2
    assert history_keys(learnt) == delayed
    assert history_keys(served.rows) == [expected(row, row) for row in range(rows.size)]
    assert np.array_equal(without_history(learnt.features).keys, rows.features.keys)


@pytest.mark.parametrize("seed", range(3))
def test_no_example_sees_a_label_of_its_last_window_and_grace(seed):
    settings = settings_with("join.window=10m", "join.grace=5m")
    log = random_log(seed, size=600, mean_gap=10_000, values=4)

    def seen_by(row, flipped):
        changed = log._replace(labels=log.labels ^ flipped)
        return history_keys(new_history(settings).follow(rows_of(changed, 0, row + 1))[0])[row]

    saw_older = []
    for row in range(300, 600, 10):
        age = log.times[row] - log.times
        as_it_was = seen_by(row, False)
        assert seen_by(row, age <= 15 * MINUTE) == as_it_was
        saw_older.append(seen_by(row, age <= 45 * MINUTE) != as_it_was)
    assert np.mean(saw_older) > 0.25


@pytest.mark.parametrize("seed", range(4))
def test_batch_sizes_and_restores_change_no_byte_with_expiry_and_eviction(seed):
    settings = settings_with("model.expiry=6h")
    log = random_log(seed, size=6000, mean_gap=20_000, values=5000)
    budget = 24_000 if seed % 2 else 240_000
    whole = History(settings, budget)
    expected = history_keys(whole.follow(rows_of(log))[0])
    assert whole.removals > 5
    assert bool(whole.evicted) == bool(seed % 2)

    rng = np.random.default_rng(seed)
    cuts = np.unique([0, 1, 2, 6000, *rng.integers(6000, size=60)]).tolist()
    history = History(settings, budget)
    found = []
    for start, stop in pairwise(cuts):
        found += history_keys(history.follow(rows_of(log, start, stop))[0])
        assert history.total_bytes <= budget
        if rng.random() < 0.5:
            history = History.restore(settings, budget, history.views())
    assert found == expected
    assert stored(history) == stored(whole)


def steady_log(values, gap):
    size = len(values)
    times = START + gap * np.arange(size)
    return twin.Log(times, np.asarray(values), np.arange(size) % 5 == 0, np.ones(size))


def has_past(history, *values):
    asked = rows_of(steady_log(values, 0))
    return list(map(bool, history_keys(history.as_served(asked))))


def test_an_idle_value_expires():
    history = new_history(settings_with("model.expiry=2d"))
    log = steady_log([1, *[2] * 80], HOUR)
    history.follow(rows_of(log, 0, 47))
    assert has_past(history, 1, 2) == [True, True]
    history.follow(rows_of(log, 47))
    assert has_past(history, 1, 2) == [False, True]


def test_a_long_break_expires_nothing():
    history = new_history(settings_with("model.expiry=7d"))
    log = steady_log([1, *[2] * 10], MINUTE)
    log.times[5:] += 400 * DAY
    history.follow(rows_of(log))
    assert has_past(history, 1, 2) == [True, True]


@pytest.mark.parametrize("window", ["10m", "2d", "6d"])
def test_rows_that_are_dated_by_the_week_see_the_last_week_under_any_shorter_window(window):
    weeks = np.repeat(np.arange(6), 50)
    log = steady_log(weeks - np.arange(300) % 2, 0)._replace(times=START + 7 * DAY * weeks)
    rows, _ = new_history(settings_with(f"join.window={window}")).follow(rows_of(log))
    assert list(map(bool, history_keys(rows)[50:])) == [False, True] * 125


def test_values_that_come_once_make_way_for_busy_ones():
    history = History(settings_with(), 100_000)
    values = np.arange(20_000)
    values[::20] = values[::20] // 20 % 10
    history.follow(rows_of(steady_log(values, 10_000)))
    assert history.evicted > 17_000
    assert has_past(history, *range(10), 19_999) == [True] * 11
    ages = history.pasts().values[:, 0]
    assert (ages < START // 1000 + 2000).sum() == 10  # the busy ones were never begun anew


def test_a_smaller_budget_evicts_down_to_it_and_a_larger_one_loses_nothing():
    settings = settings_with()
    history = History(settings, 1_000_000)
    history.follow(rows_of(steady_log(range(5000), 1000)))
    smaller = History.restore(settings, 100_000, history.views())
    assert 500 < smaller.size < 1500
    assert smaller.total_bytes <= 100_000
    assert has_past(smaller, 0, 4999) == [False, True]
    assert (
        stored(History.restore(settings, 2_000_000, history.views()))["values"]
        == (stored(history)["values"])
    )


def test_forgetting_one_value_leaves_the_others_as_they_were():
    settings = settings_with()
    log = random_log(5, mean_gap=5000, values=10)
    kept, purged = new_history(settings), new_history(settings)
    for history in (kept, purged):
        history.follow(rows_of(log, 0, 1000))
    purged.forget(rows_of(steady_log([0], 0)).features.keys)
    assert has_past(purged, 0, 1) == [False, True]
    later = log._replace(values=np.where(log.values == 0, 1, log.values))
    one, other = (history_keys(each.follow(rows_of(later, 1000))[0]) for each in (kept, purged))
    assert sum(a != b for a, b in zip(one, other, strict=True)) < 10  # "now" may differ at first
