"""Verdicts on arms, in simulated days whose true click rates are known."""

import json
from collections import Counter

import numpy as np
import pytest

from stream_ftrl.batches import Blobs
from stream_ftrl.config.base import HOUR, MINUTE
from stream_ftrl.events.units import MOST_FIELDS
from stream_ftrl.metrics.experiment import MOST_COUNTED_ARMS, Experiment
from tests.experiments import (
    EVEN,
    final,
    has_verdict,
    plain_z,
    ramp,
    readings,
    settings_of,
    simulate,
)


def edited(examples, edit):
    """Return the examples with each event changed by `edit(row, event)`."""
    events = (json.loads(examples.value(row)) for row in range(examples.size))
    values = [json.dumps(edit(row, event)).encode() for row, event in enumerate(events)]
    return examples._replace(values=Blobs.of(values))


@pytest.fixture(scope="module")
def lifted():
    return simulate(1, requests=30_000, users=30_000, lift=0.6).examples(0.2)


def test_counts_are_those_of_a_group_by_and_sampling_only_adds_noise():
    day = simulate(0, shares=lambda _: (0.2, 0.5, 0.3))
    shown = Counter(day.names)
    clicked = Counter(day.take(day.labels).names)
    whole = final(day.examples())
    sampled = final(day.examples(0.2))
    assert whole.control == shown.most_common(1)[0][0]
    assert {name: arm[:2] for name, arm in whole.arms.items()} == {
        name: (shown[name], clicked[name]) for name in "abc"
    }
    for name, arm in sampled.arms.items():
        assert arm.clicks == clicked[name]
        assert arm.impressions == pytest.approx(shown[name], rel=0.1)


@pytest.mark.parametrize(
    ("negative_rate", "experiment"), [(1.0, {"unit": "user.id"}), (0.1, {})], ids=["named", "found"]
)
def test_equal_arms_seldom_get_a_verdict_however_often_they_are_read(negative_rate, experiment):
    days = (simulate(seed, requests=6000, users=300).examples(negative_rate) for seed in range(40))
    runs = [list(readings(day, 10 * MINUTE, arms=EVEN, **experiment)) for day in days]
    assert sum(any(map(has_verdict, results)) for results in runs) <= 2
    assert {result.split for results in runs for result in results} == {"fits"}
    assert sum(any(abs(plain_z(each)) > 1.96 for each in results) for results in runs) > 15


@pytest.mark.parametrize("traffic", [{"users": 500}, {"users": 10**5, "items": 5}])
def test_the_interval_is_as_wide_as_random_splits_of_the_users_make_it(traffic):
    day = simulate(3, requests=30_000 // traffic.get("items", 1), **traffic)
    _, users = np.unique(day.users, return_inverse=True)
    splits = np.random.default_rng(0).random((300, users.max() + 1)) < 0.5
    spread = np.std([day.labels[b[users]].mean() - day.labels[~b[users]].mean() for b in splits])
    arm = final(day.examples(), arms=EVEN).arms["b"]
    assert 2.7 < (arm.high - arm.difference) / spread < 4.5


@pytest.mark.parametrize("first_share", [0.1, 0.0], ids=["a ramp", "a late arm"])
def test_arms_are_compared_only_while_they_run_together(first_share):
    examples = simulate(4, requests=40_000, users=10**5, **ramp(first_share)).examples(0.2)
    results = list(readings(examples, HOUR))
    assert plain_z(results[-1]) > 8
    assert not any(map(has_verdict, results))


def test_users_stay_the_unit_when_a_ramp_moves_many_of_them():
    for seed in range(3):
        results = list(readings(simulate(seed, **ramp(0.1)).examples(0.1), HOUR))
        assert {result.unit for result in results[12:]} == {"user.id"}


def test_an_arm_that_replaces_the_control_gets_no_verdict():
    traffic = ramp(0.0) | {"shares": lambda passed: (passed < 0.5, passed >= 0.5)}
    result = final(simulate(5, **traffic).examples())
    assert plain_z(result) > 8
    assert not has_verdict(result)


def test_a_lift_of_a_tenth_is_found_though_it_comes_from_showing_better_ads():
    day = simulate(6, requests=200_000, users=10**6, better_ads=0.36)
    arm = final(day.examples(0.25), arms=EVEN).arms["b"]
    assert arm.verdict == "better"
    assert arm.low < 0.1 * day.labels[day.arms == 0].mean() < arm.high


def test_the_first_listed_arm_is_the_control(lifted):
    forwards = final(lifted, arms=EVEN)
    backwards = final(lifted, arms=dict(reversed(EVEN.items())))
    assert [arm.verdict for arm in forwards.arms.values()] == ["cannot tell", "better"]
    assert (backwards.control, backwards.arms["a"].verdict) == ("b", "worse")
    assert backwards.arms["a"].high == pytest.approx(-forwards.arms["b"].low)


def test_a_field_that_only_describes_the_arm_costs_no_power(lifted):
    described = edited(lifted, lambda row, event: event | {"model": f"{event['arm']}{row % 2}"})
    assert final(described, arms=EVEN).arms == final(lifted, arms=EVEN).arms


def test_a_field_that_may_be_taken_for_the_unit_is_named_with_the_remedy(lifted):
    hosts = edited(lifted, lambda row, event: event | {"host": f"{event['arm']}{row % 5}"})
    assert "split by 'host', set experiment.unit" in final(hosts, arms=EVEN).arms["b"].reason
    assert final(hosts, arms=EVEN, unit="user.id").arms["b"].verdict == "better"


def test_the_unit_is_found_though_many_impressions_share_a_placeholder():
    def anonymous(row, event):
        return event | {"user": {"id": "unknown"}} if row % 3 == 0 else event

    assert final(edited(simulate(7, users=300).examples(0.2), anonymous)).unit == "user.id"


def test_the_unit_is_found_though_its_ids_come_back_only_after_thousands_of_others():
    rng = np.random.default_rng(0)
    users = np.tile(np.arange(20_000), 3)
    arms, labels = (rng.random((2, 20_000)) < [[0.5], [0.05]])[:, users]
    day = simulate(7, requests=len(users))._replace(users=users, arms=1 * arms, labels=labels)
    assert final(day.examples()).unit == "user.id"


def test_users_are_no_unit_where_requests_are_split():
    day = simulate(8, users=300, items=4, requests=5000)
    by_request = np.random.default_rng(0).integers(2, size=5001)[day.requests]
    assert final(day._replace(arms=by_request).examples()).unit == "$request"


def test_three_clicks_to_none_are_no_verdict():
    day = simulate(9, requests=3000, shares=lambda _: (0.99, 0.01))
    labels = (day.arms == 1) & (np.cumsum(day.arms) <= 3)
    assert not has_verdict(final(day._replace(labels=labels).examples()))


@pytest.mark.parametrize("experiment", [{"unit": "user.id"}, {}], ids=["named", "found"])
@pytest.mark.parametrize("logged", [0.7, 0.0], ids=["some are lost", "all are lost"])
def test_a_broken_split_is_found_and_gives_no_verdict(logged, experiment, caplog):
    day = simulate(10, requests=30_000, users=10**5, lift=0.6)
    is_logged = (day.arms == 0) | (np.random.default_rng(0).random(30_000) < logged)
    *_, result = readings(day.take(is_logged).examples(0.2), HOUR, arms=EVEN, **experiment)
    assert (result.split, has_verdict(result)) == ("broken", False)
    assert "'b' has" in result.arms["b"].reason
    assert caplog.text.count("the split is broken") == 1


def test_a_unit_that_impressions_lack_gives_no_verdict(lifted):
    result = final(lifted, unit="visitor", arms=EVEN)
    assert result.arms["b"][-2:] == ("cannot tell", "most impressions lack the unit, 'visitor'")


def test_a_unit_may_hide_behind_too_many_fields():
    wide = {f"f{number}": number for number in range(MOST_FIELDS)}
    result = final(edited(simulate(11, requests=300).examples(), lambda _, event: wide | event))
    assert any("too many fields" in arm.reason for arm in result.arms.values())


def test_no_sum_depends_on_where_batches_end_or_on_a_restore():
    def with_late_fields(row, event):
        return event | {f"late{row // 700}": row % 50}

    traffic = {"shares": lambda passed: (0.5, 0.5 - 0.2 * (passed > 0.6), 0.2 * (passed > 0.6))}
    examples = edited(
        simulate(12, requests=2000, items=3, **traffic).examples(0.5), with_late_fields
    )
    settings = settings_of(arms=EVEN)
    whole = Experiment(settings)
    whole.add(examples)
    pieces = Experiment(settings)
    ends = np.sort(np.random.default_rng(0).integers(examples.size, size=60)).tolist()
    for start, end in zip([0, *ends], [*ends, examples.size], strict=True):
        pieces.add(examples.take(slice(start, end)))
        pieces.result()
        pieces = Experiment(settings, pieces.state())
    np.testing.assert_equal(pieces.state(), whole.state())
    assert pieces.result() == whole.result()


def test_any_scalar_names_an_arm_and_nothing_else_does():
    values = ["a", 7, 7.0, "7", True, "é\x1b", "x" * 999, "x" * 998, None, "", [1], {"b": 1}]
    examples = simulate(13, requests=len(values)).examples()
    result = final(edited(examples, lambda row, event: event | {"arm": values[row]}))
    assert {name[:5]: arm.impressions for name, arm in result.arms.items() if len(name) < 9} == {
        "a": 1,
        "7": 3,
        "true": 1,
        "é\x1b": 1,
    }
    assert sorted(map(len, result.arms))[-3:] == [4, 117, 117]
    assert result.without_arm == 4


def test_arms_beyond_the_limit_are_counted_together_and_leave_room_for_the_listed(caplog):
    def many(row, event):
        return event | {"arm": row} if row < 100 else event

    result = final(edited(simulate(14, requests=200).examples(), many), arms=EVEN)
    assert len(result.arms) == MOST_COUNTED_ARMS
    assert result.arms["a"].impressions + result.arms["b"].impressions == 100
    assert result.in_other_arms == 100 - (MOST_COUNTED_ARMS - 2)
    assert "experiment.name" in caplog.text


def test_a_path_that_no_impression_has_is_warned_of_once(caplog):
    examples = edited(simulate(15, requests=500).examples(), lambda _, event: {"variant": "a"})
    *_, result = readings(examples, HOUR)
    assert (result.arms, result.control, result.without_arm) == ({}, None, 500)
    assert caplog.text.count("hardly any impression has an arm") == 1
