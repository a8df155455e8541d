import numpy as np
import pytest

from stream_ftrl.config.base import DAY, HOUR, MINUTE
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import PredictionRequests
from tests.model.reference import as_features, labelled, model

START = 1_700_006_400_000
YEAR = 365 * DAY


def rows_at(times, keys):
    """One example for each of these times after the start, with one key each."""
    keys = np.broadcast_to(keys, len(times)).tolist()
    features = as_features([[(key, 1.0, True)] for key in keys])
    return labelled(features, np.arange(len(times)) % 3 == 0, watermarks=START + np.array(times))


def taught(**settings):
    """Return a model that has learnt the keys 1 to 40 in its first hour."""
    learner = model(**settings)
    learner.learn(rows_at(np.arange(3600) * 1000, 1 + np.arange(3600) // 3 % 40))
    return learner


@pytest.mark.parametrize("expiry", ["30d", "2d"])
@pytest.mark.parametrize(
    "times",
    [[YEAR], [8000 * YEAR], 35 * DAY + np.arange(300) * 1000, np.arange(1, 50) * YEAR],
    ids=["wrong year", "year 10000", "break", "scattered dates"],
)
def test_gaps_expire_nothing(times, expiry):
    learner = taught(expiry=expiry)
    learner.learn(rows_at(times, 99))
    assert learner.stats().features == 41


def test_rows_that_are_dated_by_the_month_expire_nothing():
    learner = taught()
    learner.learn(rows_at(np.arange(1, 7).repeat(100) * 31 * DAY, 99))
    assert learner.stats().features == 41


@pytest.mark.parametrize(
    "times",
    [np.arange(40 * 1440) * MINUTE, np.arange(40 * 24) * HOUR, np.arange(40).repeat(30) * DAY],
    ids=["steady", "sparse", "dated by the day"],
)
@pytest.mark.parametrize("wrong", [[], [YEAR], [8000 * YEAR], [-START]])
def test_idle_features_expire_on_time_even_after_a_wrong_date(times, wrong):
    learner = taught()
    times = HOUR + times
    learner.learn(rows_at([*wrong, *times[times < 28 * DAY]], 99))
    assert learner.stats().expired == 0
    learner.learn(rows_at(times[(times >= 28 * DAY) & (times < 33 * DAY)], 99))
    assert (learner.stats().features, learner.stats().expired) == (1, 40)


@pytest.mark.parametrize("wrong", [-START, 8000 * YEAR])
def test_a_wrong_first_date_neither_wipes_the_model_nor_stops_expiry(wrong):
    learner = model()
    learner.learn(rows_at([wrong, 0], [1, 2]))
    learner.learn(rows_at(np.arange(20 * 24) * HOUR, 3))
    assert learner.stats().expired == 0
    learner.learn(rows_at(np.arange(20 * 24, 35 * 24) * HOUR, 4))
    assert sorted(learner.keys()) == [3, 4]


@pytest.mark.parametrize("half_life", ["auto", "7d"])
def test_a_gap_decays_n_by_about_a_day(half_life):
    learner = taught(half_life=half_life)
    key = np.array([1], np.uint64)
    before = learner.linear_of(key)["n"][0]
    learner.learn(rows_at([YEAR], 1))
    assert 0.8 < learner.linear_of(key)["n"][0] / before < 1


def test_a_gap_of_a_year_evicts_what_one_of_a_day_does():
    kept = []
    for gap in (DAY + HOUR, YEAR):
        learner = taught(memory_budget="1MiB")
        learner.learn(rows_at(gap + np.arange(40_000) * 1000, 100 + np.arange(40_000)))
        assert learner.stats().evicted
        kept.append(learner.keys().tolist())
    assert kept[0] == kept[1]


def test_changes_are_found_after_a_wrong_date():
    learner = taught(self_tuning=False)
    learner.learn(rows_at([YEAR], 1))
    learner.learn(rows_at([HOUR, HOUR + MINUTE], [2, 3]))
    cursor = learner.change_cursor()
    learner.learn(rows_at([HOUR, HOUR + 2 * MINUTE], [4, 5]))
    assert sorted(learner.weights(cursor).linear_keys) == [3, 4, 5]


def test_gaps_give_the_same_model_and_predictions_wherever_batches_end():
    rng = np.random.default_rng(0)
    gaps = rng.choice(
        [0, MINUTE, HOUR, -MINUTE, YEAR, -YEAR], 600, p=[0.3, 0.4, 0.2, 0.06, 0.02, 0.02]
    )
    rows = rows_at(np.cumsum(gaps), rng.integers(1, 300, 600))
    results = []
    for size in (600, 7, 1):
        learner = model(expiry="1d", half_life="1d", memory_budget="1MiB")
        predictions = []
        for start in range(0, rows.size, size):
            part = rows.between(start, min(start + size, rows.size))
            requests = PredictionRequests(part, np.arange(part.size))
            predictions += learner.learn_and_predict(part, requests)[1].predictions.tolist()
            learner = Model.restore(learner.settings, learner.state(), learner.settings)
        results.append((learner.digest(), predictions))
    assert learner.stats().expired
    assert results[0] == results[1] == results[2]


def test_a_state_without_a_clock_goes_on_from_its_watermark():
    learner = taught()
    state = learner.state()
    older = Model.restore(
        learner.settings, state | {"counts": state["counts"][:8]}, learner.settings
    )
    assert older.change_cursor().second == learner.change_cursor().second
    older.learn(rows_at(np.arange(1, 72) * HOUR, 99))
    assert older.stats().features == 41
