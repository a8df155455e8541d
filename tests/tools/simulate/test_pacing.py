from threading import Event

import pytest

from stream_ftrl.tools.simulate.traffic import paced
from tests.traffic import Traffic


class Clock(Event):
    """A stop signal whose waits take no time, and move the clock instead."""

    def __init__(self, now):
        super().__init__()
        self.now = now

    def wait(self, timeout):
        self.now += round(timeout * 1000)


@pytest.mark.parametrize(("rate", "events", "backlog"), [(0.7, 30, 0), (3000, 25_000, 7000)])
def test_events_come_when_they_are_due_and_are_those_of_a_backlog(rate, events, backlog):
    def traffic():
        return Traffic(2, click_rate=0.3, events_per_second=rate, window=4000, start=10**6)

    clock, impressions, clicks = Clock(10**6 + backlog), [], []
    for batch in paced(traffic(), events, clock, lambda: clock.now):
        for time in [*batch.impressions.times, *batch.clicks.times]:
            assert time < clock.now <= max(time + 50, 10**6 + backlog)
        impressions += batch.impressions.values
        clicks += batch.clicks.values

    whole = list(traffic().batches(events))
    assert impressions == [value for batch in whole for value in batch.impressions.values]
    assert clicks == [value for batch in whole for value in batch.clicks.values]


def test_endless_traffic_ends_when_it_is_stopped():
    clock, traffic = Clock(0), Traffic(2, start=0, events_per_second=100)
    for _ in paced(traffic, stop=clock, clock=lambda: clock.now):
        if clock.now == 3000:
            clock.set()
    assert traffic.position == 300
