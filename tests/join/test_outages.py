"""Simulated logs with known labels, whole through the joiner: what it skips, and what it learns."""

from typing import NamedTuple

import numpy as np
import pytest

from stream_ftrl.batches import Blobs, Events, Records, Side
from stream_ftrl.config.base import DAY, HOUR, MINUTE, SECOND
from stream_ftrl.config.loading import build_settings
from stream_ftrl.join import outages
from stream_ftrl.join.joiner import Joiner

START = 1_700_006_400_000  # a midnight
ADS = 50
RECORDS = Blobs.of([b'{"features": {"ad": %d}}' % ad for ad in range(ADS)])


class Outcome(NamedTuple):
    skipped: float
    """The share of the impressions."""
    wrong_labels: int


class Log:
    """Impressions of ads that differ in their click rates and delays."""

    def __init__(self, size, span, seed, delay=20 * SECOND, click_rate=0.05, times=None):
        self.random = np.random.default_rng(seed)
        self.times = np.sort(self.random.integers(0, span, size) if times is None else times)
        self.size = len(self.times)
        self.ads = self.random.integers(1, ADS, self.size)
        self.rates = click_rate * np.exp(self.random.normal(0, 0.4, ADS))[self.ads]
        delays = self.random.exponential(delay, self.size) * np.geomspace(0.4, 2, ADS)[self.ads]
        self.click_times = self.times + delays.astype(np.int64)
        self.lost = np.zeros(self.size, bool)

    def clicks_between(self, first, last):
        return (first <= self.click_times) & (self.click_times < last)

    def lose(self, first, length):
        self.lost |= self.clicks_between(first, first + length)
        return self

    def batch(self, every, taking):
        self.click_times = (self.click_times // every + 1) * every
        self.click_times += self.random.integers(0, taking, self.size)
        return self

    def join(self, window=10 * MINUTE, shown_in=None, clicked_in=None):
        """The last two give the partition of each impression, and that of its click."""
        settings = {"name": "x", "features": {"*": "category"}, "join": {"window": f"{window}ms"}}
        joiner = Joiner(build_settings(settings))
        ids = self.random.bit_generator.random_raw(self.size)
        clicked = self.random.random(self.size) < self.rates
        clicks = np.flatnonzero(clicked & ~self.lost)
        clicks = clicks[np.argsort(self.click_times[clicks], kind="stable")]
        sides = (np.arange(self.size), self.times, shown_in), (clicks, self.click_times, clicked_in)
        for side, (rows, times, partitions) in zip(Side, sides, strict=False):
            partitions = np.zeros(len(rows), int) if partitions is None else partitions[rows]
            values = RECORDS.take(self.ads[rows])
            offsets = np.arange(len(rows))
            events = Events.blank(len(rows))._replace(ids=ids[rows], times=START + times[rows])
            queue = joiner.queues[side]
            queue.extend(np.zeros(partitions.max() + 1, np.int64))
            joiner.add(side, Records(partitions, offsets, events.times, values, values), events)
            queue.finish(queue.everywhere)
        examples = joiner.release()
        truth = clicked & (self.click_times - self.times <= window)
        wrong = np.count_nonzero(examples.labels != truth[examples.offsets])
        return Outcome(joiner.stats().impressions["skipped"] / self.size, wrong)


@pytest.fixture(params=range(3))
def seed(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["", "too heavy to read ahead"])
def heavy(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(outages, "MOST_READ_AHEAD", outages.Amount(4000, 2**30))
    return request.param


@pytest.mark.parametrize(("size", "other_rate"), [(150_000, 0), (40_000, 0.0005), (5000, 0.0005)])
def test_a_campaign_that_has_most_clicks_goes_off(seed, size, other_rate):
    log = Log(size, 8 * HOUR, seed)
    is_main = (log.times // HOUR % 2 == 0) & (log.random.random(size) < 0.3)
    log.ads[is_main] = 0
    log.rates = np.where(is_main, 0.1, other_rate)
    assert log.join() == (0, 0)
    assert log.join(clicked_in=log.ads % 4) == (0, 0)


@pytest.mark.parametrize("between", [0, 10_000])
def test_bursts_of_push_traffic(seed, heavy, between):
    random = np.random.default_rng(seed)
    bursts = random.integers(0, 12, 60_000) * 2 * HOUR + random.integers(0, 2 * MINUTE, 60_000)
    times = np.append(bursts, random.integers(0, DAY, between))
    assert Log(0, 0, seed, times=times).join() == (0, 0)


@pytest.mark.parametrize("push_ad", [0, None], ids=["a feature tells", "none does"])
def test_bursts_over_traffic_that_is_rarely_clicked(seed, push_ad):
    random = np.random.default_rng(seed)
    bursts = random.integers(0, 12, 60_000) * 2 * HOUR + random.integers(0, 2 * MINUTE, 60_000)
    log = Log(0, 0, seed, times=np.append(bursts, random.integers(0, DAY, 20_000)))
    is_push = log.times % (2 * HOUR) < 2 * MINUTE
    log.rates = np.where(is_push, 0.05, 0.002)
    if push_ad is not None:
        log.ads[is_push] = push_ad
    assert log.join() == (0, 0)


def test_clicks_that_are_cut_off_as_a_burst_ends(seed):
    random = np.random.default_rng(seed)
    burst = HOUR + random.integers(0, 2 * MINUTE, 20_000)
    log = Log(0, 0, seed, times=np.append(burst, random.integers(0, 3 * HOUR, 5000)))
    assert log.lose(HOUR + 2 * MINUTE, HOUR).join().wrong_labels == 0


def test_an_export_of_clicks_that_begins_late(seed, heavy):
    skipped, wrong = Log(100_000, 4 * HOUR, seed).lose(0, 2 * HOUR).join()
    assert (skipped, wrong) == (pytest.approx(0.52, abs=0.01), 0)


@pytest.mark.parametrize(("every", "taking"), [(5, MINUTE), (5, 150 * SECOND), (8, SECOND)])
def test_clicks_that_a_job_stamps(seed, heavy, every, taking):
    assert Log(100_000, 2 * HOUR, seed).batch(every * MINUTE, taking).join() == (0, 0)


@pytest.mark.parametrize("delay", [MINUTE, 2 * HOUR])
@pytest.mark.parametrize("opens", [8 * HOUR, 15 * HOUR])
def test_office_hours_under_a_window_of_a_day(seed, delay, opens):
    log = Log(60_000, 4 * DAY, seed, delay, click_rate=0.2)
    hour = log.click_times % DAY
    morning = log.click_times - hour + opens + log.random.integers(0, HOUR, log.size)
    log.click_times = np.where(hour < opens, morning, log.click_times)
    assert log.join(DAY) == (0, 0)


def test_a_pause_whose_clicks_come_at_twice_the_pace(seed, heavy):
    log = Log(100_000, 2 * HOUR, seed)
    log.click_times += 3 * MINUTE * log.clicks_between(HOUR, HOUR + 3 * MINUTE)
    assert log.join() == (0, 0)


@pytest.mark.parametrize(("window", "delay"), [(10 * MINUTE, 20 * SECOND), (HOUR, 5 * MINUTE)])
def test_an_hour_of_lost_clicks_gives_no_wrong_label(seed, heavy, window, delay):
    skipped, wrong = Log(400_000, 4 * HOUR, seed, delay).lose(2 * HOUR, HOUR).join(window)
    assert wrong == 0
    assert skipped <= (HOUR + window + 11 * MINUTE) / (4 * HOUR)


@pytest.mark.parametrize("seconds", [1, 5, 20, 60])
def test_a_feature_of_the_time_does_not_explain_an_outage(seed, seconds):
    log = Log(30_000, 4 * HOUR, seed).lose(2 * HOUR + seconds * SECOND, 50 * MINUTE)
    log.ads = log.times // HOUR
    assert log.join().wrong_labels == 0


def test_an_outage_is_found_among_batches_and_after_another(seed):
    log = Log(100_000, 5 * HOUR, seed).batch(5 * MINUTE, MINUTE)
    assert log.lose(HOUR, HOUR).lose(2 * HOUR + 10 * MINUTE, HOUR).join().wrong_labels == 0


def test_quick_clicks_under_a_long_window_cost_only_their_hour(seed, heavy):
    skipped, wrong = Log(200_000, 2 * DAY, seed).lose(30 * HOUR, HOUR).join(DAY)
    assert wrong == 0
    assert skipped < 1.5 / 48


@pytest.mark.parametrize(("minutes", "most_hours"), [(2, 0), (60, 7)])
def test_slow_purchases_are_skipped_only_where_a_real_share_was_lost(seed, minutes, most_hours):
    log = Log(200_000, 2 * DAY, seed, 2 * HOUR, click_rate=0.2).lose(DAY, minutes * MINUTE)
    skipped, wrong = log.join(DAY)
    assert skipped <= most_hours / 48
    assert 0 < wrong < 100  # of the 900 purchases that an hour has


def test_a_day_is_lost_at_a_hundred_clicks_a_day(seed):
    skipped, wrong = Log(20_000, 10 * DAY, seed).lose(5 * DAY, DAY).join()
    assert skipped == pytest.approx(0.09, abs=0.02)
    assert wrong < 35


def test_a_lost_partition_spoils_only_the_co_partitioned_impressions(seed):
    log = Log(100_000, 4 * HOUR, seed)
    partitions = log.random.integers(0, 4, log.size)
    log.lost = log.clicks_between(2 * HOUR, 3 * HOUR) & (partitions == 1)
    skipped, wrong = log.join(shown_in=partitions, clicked_in=partitions)
    assert wrong == 0
    assert skipped == pytest.approx(80 / 240 / 4, abs=0.005)


def test_a_file_for_each_half_hour_is_spoilt_like_any_other(seed):
    log = Log(100_000, 4 * HOUR, seed).lose(2 * HOUR, HOUR)
    assert log.join(shown_in=log.times // (30 * MINUTE)).wrong_labels == 0


def sparse_campaign(seed, off_for):
    """Return a log in which the campaign with a click a minute goes off after three hours."""
    log = Log(12_000, 10 * HOUR, seed)
    is_on = (log.times < 3 * HOUR) | (log.times >= 3 * HOUR + off_for)
    is_main = is_on & (log.random.random(log.size) < 0.3)
    log.ads[is_main] = 0
    log.rates = np.where(is_main, 0.17, 0)
    return log


def follow(log, every, restarts=False):
    """Join a log as it grows. Returns each example's label, and the longest wait."""
    settings = build_settings({"name": "x", "features": {"*": "category"}})
    joiner = Joiner(settings)
    clicks = np.flatnonzero((np.random.default_rng(0).random(log.size) < log.rates) & ~log.lost)
    clicks = clicks[np.argsort(log.click_times[clicks], kind="stable")]
    sides = (np.arange(log.size), log.times), (clicks, log.click_times)
    for queue in joiner.queues:
        queue.extend(np.zeros(1, np.int64))
    labels = {}
    longest_wait = 0
    for now in range(every, 10 * HOUR + 1, every):
        if restarts:
            joiner = Joiner(settings, state=joiner.state())
        for side, (rows, times) in zip(Side, sides, strict=False):
            first = joiner.queues[side].table["position"][0]
            offsets = np.arange(first, times[rows].searchsorted(now))
            new = rows[offsets]
            values = RECORDS.take(log.ads[new])
            ids = new.astype(np.uint64) + 1
            events = Events.blank(len(new))._replace(ids=ids, times=START + times[new])
            joiner.add(side, Records(0 * offsets, offsets, events.times, values, values), events)
        ends = tuple(queue.table["position"].copy() for queue in joiner.queues)
        for _ in range(2):  # it takes two looks to find a partition idle
            joiner.observe_ends(ends, START + now)
        examples = joiner.release()
        labels.update(zip(examples.offsets.tolist(), examples.labels.tolist(), strict=True))
        longest_wait = max(longest_wait, START + now - max(joiner.watermark, START))
    return labels, longest_wait


def test_the_join_goes_on_when_the_campaign_with_all_of_few_clicks_ends(seed):
    labels, longest_wait = follow(sparse_campaign(seed, off_for=4 * HOUR), every=5 * MINUTE)
    assert longest_wait < 30 * MINUTE
    assert list(labels) == list(range(len(labels)))


def test_an_outage_is_found_when_the_campaign_comes_back_during_it(seed):
    log = sparse_campaign(seed, off_for=HOUR).lose(3 * HOUR + 30 * MINUTE, 4 * HOUR)
    skipped, wrong = log.join()
    assert skipped == pytest.approx(0.35, abs=0.05)
    assert wrong < 15  # of 210 lost clicks


@pytest.mark.parametrize("lost", [0, 3 * HOUR])
def test_a_campaigns_end_is_judged_alike_in_any_batches_and_through_restarts(seed, lost):
    log = sparse_campaign(seed, off_for=HOUR).lose(3 * HOUR + 30 * MINUTE, lost)
    at_once, _ = follow(log, every=10 * HOUR)
    assert follow(log, every=5 * MINUTE, restarts=True)[0] == at_once
