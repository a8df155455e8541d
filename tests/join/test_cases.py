"""Single situations, each with the answer that a user would expect."""

import pytest

from stream_ftrl.batches import Side
from tests.join.driver import GRACE, WINDOW, Driver
from tests.join.oracle import Event


def steady(start, stop):
    return [Event(time + 1, time) for time in range(start, stop, 5)]


@pytest.mark.parametrize(
    ("delay", "outcome"),
    [
        (-GRACE - 1, "negative"),
        (-GRACE, "positive"),
        (WINDOW, "positive"),
        (WINDOW + 1, "negative"),
    ],
)
def test_the_window_includes_both_its_edges(delay, outcome):
    driver = Driver([[Event(1, 1000)]], [[Event(1, 1000 + delay)]])
    assert driver.read_all().flush().counts() == {outcome: 1}


def test_clicks_are_matched_repeated_late_or_unmatched():
    clicks = [Event(1, 1030), Event(1, 1040), Event(9, 1050), Event(2, 1000 + WINDOW + 50)]
    driver = Driver([[Event(1, 1000), Event(2, 1000)]], [clicks]).read_all().flush()
    stats = driver.joiner.stats()
    once = dict.fromkeys(["matched", "duplicate", "late", "unmatched"], 1)
    assert stats.clicks == {**once, "malformed": 0, "filtered": 0, "held": 0}
    assert (stats.clicks_due, stats.clicks_covered, stats.delay_sum_ms) == (4, 2, 30)


def test_records_dated_far_ahead_leave_their_neighbours_alone():
    shown = steady(0, 1000)
    shown[50:50] = [Event(10**6 + n, 10**9) for n in range(3)]
    clicks = steady(0, 1000)
    clicks.insert(80, Event(7, 10**9))
    assert Driver([shown], [clicks]).read_all().flush().counts() == {"positive": 200, "early": 3}


def test_busy_clicks_that_stop_hold_the_join_until_their_backlog_arrives():
    clicks = steady(0, 1000)
    driver = Driver([steady(0, 5000)], [clicks]).read_all()
    for wall_time in (9000, 9500):
        driver.observe_ends(wall_time)
    assert set(driver.release().counts()) == {"positive", "held"}
    assert driver.joiner.wait().awaited[Side.CLICKS].all()

    clicks += steady(1000, 5000)
    assert driver.read_all().flush().counts() == {"positive": 1000}


def test_a_span_whose_clicks_are_lost_is_skipped_unless_the_guard_is_off():
    logs = [steady(0, 5000)], [steady(0, 1000) + steady(3000, 5000)]
    counts = Driver(*logs).read_all().flush().counts()
    assert counts.keys() == {"positive", "skipped"}
    assert 400 < counts["skipped"] <= 482  # at most a window and two graces more
    unguarded = Driver(*logs, guard=False).read_all().flush()
    assert unguarded.counts() == {"positive": 600, "negative": 400}


def test_idle_partitions_release_a_sparse_stream_after_two_equal_end_offsets():
    driver = Driver([[Event(1, 0), Event(2, 10)], []], [[Event(2, 50)], []]).read_all()
    driver.observe_ends(5000)
    assert driver.release().counts() == {"held": 2}
    driver.observe_ends(5400)
    assert driver.release().counts() == {"positive": 1, "negative": 1}


def test_a_break_in_the_watch_is_not_idleness():
    driver = Driver([[Event(1, 0)]], [[]]).read_all()
    driver.observe_ends(5000)
    driver.joiner.forget_ends()
    driver.observe_ends(65_000)
    assert driver.release().counts() == {"held": 1}


def test_a_record_dated_before_what_idleness_granted_is_counted():
    clicks = []
    driver = Driver([[Event(1, 0)]], [clicks]).read_all()
    for wall_time in (5000, 5500):
        driver.observe_ends(wall_time)
    driver.release()
    clicks.append(Event(1, 20))
    driver.read(Side.CLICKS, 0)
    assert (driver.counts(), driver.joiner.stats().after_quiet) == ({"negative": 1}, 1)


def test_requests_are_sampled_whole_and_clicked_ones_keep_weight_one():
    shown = [Event(n + 1, n, request=1 + n // 4) for n in range(4000)]
    clicks = [event for event in shown if event.id % 40 == 1]
    driver = Driver([shown], [clicks], rate=0.25, guard=False).read_all().flush()
    weights = {}
    for _, offset, _, weight in driver.examples:
        weights.setdefault(shown[offset].request, []).append(weight)
    clicked = {click.request for click in clicks}
    assert clicked <= set(weights)
    assert all(seen == [1 if r in clicked else 4] * 4 for r, seen in weights.items())
    assert sum(map(sum, weights.values())) == pytest.approx(4000, rel=0.15)
