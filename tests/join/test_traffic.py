"""Traffic that people really have, with the default window and grace."""

import random

import pytest

from stream_ftrl.batches import Side, Span
from stream_ftrl.config.base import DAY, HOUR, MINUTE, SECOND
from tests.join.driver import Driver
from tests.join.oracle import Event

TIMES = 10 * MINUTE, 5 * MINUTE


def traffic(hours, click_rate, pace=lambda _: SECOND):
    """Impressions, and their clicks, each in time order."""
    rng, now, shown, clicks = random.Random(1), DAY, [], []
    while now < DAY + hours * HOUR:
        shown.append(Event(rng.getrandbits(64), now := now + pace(now - DAY)))
        if rng.random() < click_rate:
            clicks.append(Event(shown[-1].id, now + int(TIMES[0] * rng.random() ** 3)))
    return shown, sorted(clicks, key=lambda click: click.time)


def by_key(events, partitions):
    return [[event for event in events if event.id % partitions == n] for n in range(partitions)]


def joined(impressions, clicks, truth, **options):
    """The outcomes. Every label must be the truth."""
    driver = Driver(impressions, clicks, times=TIMES, **options).read_all().flush()
    clicked = {click.id for click in truth}
    assert all((impressions[p][at].id in clicked) == label for p, at, label, _ in driver.examples)
    counts = driver.counts()
    return {"learnt": counts.pop("positive", 0) + counts.pop("negative", 0), **counts}


def test_sparse_clicks_of_which_some_are_repeated_30_times():
    shown, clicks = traffic(48, 1 / 18, lambda _: 10 * SECOND)
    repeated = [
        click._replace(time=click.time + 50 * n)
        for click in clicks
        for n in range(30 if click.id % 20 == 0 else 1)
    ]
    assert joined([shown], [repeated], clicks) == {"learnt": len(shown)}


@pytest.mark.parametrize("partitions", [1, 3])
def test_traffic_that_falls_abruptly_for_the_night(partitions):
    shown, clicks = traffic(12, 0.05, lambda time: 60_000 if 2 < time / HOUR < 10 else 300)
    assert joined([shown], by_key(clicks, partitions), clicks) == {"learnt": len(shown)}


@pytest.mark.parametrize(("producers", "keyed"), [(1, False), (1, True), (4, False)])
def test_producers_that_stay_on_one_partition_for_230_clicks(producers, keyed):
    (shown, clicks), rng = traffic(12, 0.2), random.Random(0)
    partitions = [[] for _ in range(6)]
    choices = [[rng.randrange(6) for _ in range(99)] for _ in range(producers)]
    for number, click in enumerate(clicks):
        partitions[choices[number % producers][number // producers // 230]].append(click)
    assert joined([shown], partitions, clicks, keyed=keyed) == {"learnt": len(shown)}


@pytest.mark.parametrize("unit", [HOUR, DAY])
def test_times_rounded_to_the_hour_or_the_day(unit):
    shown, clicks = traffic(60, 0.2, lambda _: 10 * SECOND)
    shown, clicked = (
        [event._replace(time=event.time // unit * unit) for event in shown],
        {c.id for c in clicks},
    )
    clicks = [event for event in shown if event.id in clicked]
    assert joined(by_key(shown, 3), by_key(clicks, 2), clicks) == {"learnt": len(shown)}


@pytest.mark.parametrize("side", [Side.IMPRESSIONS, Side.CLICKS])
@pytest.mark.parametrize("length", [4, 10_000])
@pytest.mark.parametrize("click_rate", [0.2, 0.005])
def test_a_run_of_records_dated_an_hour_ahead_harms_no_other(side, length, click_rate):
    shown, clicks = traffic(4, click_rate)
    logs = [list(shown), list(clicks)]
    at = len(logs[side]) // 3
    logs[side][at:at] = [Event(n + 1, logs[side][at].time + HOUR + n) for n in range(length)]
    early = {"early": length} if side is Side.IMPRESSIONS else {}
    assert joined([logs[0]], [logs[1]], clicks) == {"learnt": len(shown), **early}

    start = logs[side][at].time - 10 * MINUTE  # seeking by time then lands on the run
    starts = [[next(n for n, e in enumerate(log) if e.time >= start - 10 * MINUTE)] for log in logs]
    later = sum(event.time >= start for event in shown)
    assert joined([logs[0]], [logs[1]], clicks, span=Span(start), starts=starts) == {
        "learnt": later
    }


@pytest.mark.parametrize("lost", [range(6), [2]], ids=["all partitions", "one of six"])
@pytest.mark.parametrize("clicks_a_minute", [30, 600])
def test_an_hours_loss_of_clicks_gives_no_false_negative(lost, clicks_a_minute):
    shown, clicks = traffic(3, 0.5, lambda _: 30_000 // clicks_a_minute)
    hour = range(DAY + HOUR, DAY + 2 * HOUR)
    left = [click for click in clicks if click.id % 6 not in lost or click.time not in hour]
    counts = joined([shown], by_key(left, 6), clicks)
    assert counts["skipped"] / len(shown) == pytest.approx(78 / 180, abs=0.02)


def test_impressions_of_one_timestamp_leave_as_they_are_read():
    shown = [Event(n + 1, DAY) for n in range(3000)]
    driver = Driver([shown[:2000], shown[2000:]], [[]], times=TIMES).believe().flush()
    driver.read(Side.IMPRESSIONS, 1, 10)
    for _ in range(10):
        driver.read(Side.IMPRESSIONS, 0, 100)
        assert driver.release().counts()["held"] == 13
        assert driver.joiner.wait().blocking[Side.IMPRESSIONS].tolist() == [True, False]


@pytest.mark.parametrize("twist", ["an isolated click", "impressions pause too"])
def test_an_outage_is_one_to_its_end(twist):
    shown, clicks = traffic(3, 0.2)
    left = [click for click in clicks if not HOUR < click.time - DAY < 2 * HOUR]
    if twist == "an isolated click":
        left = sorted([*left, Event(1, DAY + 90 * MINUTE)], key=lambda click: click.time)
    else:
        shown = [event for event in shown if not HOUR < event.time - DAY < 70 * MINUTE]
    assert joined([shown], [left], clicks)["skipped"] > 3600


def test_the_plain_end_of_heavy_traffic_is_no_outage():
    shown, clicks = traffic(0.07, 0.01, lambda _: 1)
    assert joined([shown], by_key(clicks, 2), clicks) == {"learnt": len(shown)}


@pytest.mark.parametrize(("seconds", "outcome"), [(6, "learnt"), (90, "skipped")])
def test_a_silence_lasts_only_until_the_log_ends(seconds, outcome):
    """Two minutes after traffic has begun, a partition of one click a second falls silent."""
    shown = [Event(n + 1, DAY + 10 * n) for n in range(100 * (120 + seconds))]
    clicks = [shown[:12_001:100], shown[5::10]]
    assert joined([shown], clicks, [*clicks[0], *clicks[1]]) == {"learnt": 0, outcome: len(shown)}


def test_a_wrong_run_near_the_end_of_a_sparse_partition_harms_no_other():
    shown = [Event(n + 1, DAY + n * 10 * MINUTE) for n in range(6)]
    wrong = [Event(99, DAY + 3 * HOUR)] * 4
    assert joined([shown], [[*shown[:4], *wrong, *shown[4:]]], shown) == {"learnt": 6}


def before(time, events):
    return [event for event in events if event.time <= time]


@pytest.mark.parametrize(("clicks_later", "partitions"), [(-MINUTE, 1), (0, 3), (MINUTE, 1)])
@pytest.mark.parametrize(
    ("hours", "click_rate", "pace"),
    [(2, 0.1, 100), (0.1, 0.1, 100), (0.3, 0.02, 4)],
    ids=["usual", "shorter than the window", "too heavy to read ahead"],
)
def test_a_tail_whose_clicks_were_cut_off_is_skipped(
    hours, click_rate, pace, clicks_later, partitions
):
    shown, clicks = traffic(hours, click_rate, lambda _: pace)
    left = before(shown[-1].time + clicks_later, clicks)
    closed = len(before(left[-1].time - sum(TIMES), shown))
    assert joined([shown], by_key(left, partitions), clicks)["learnt"] == pytest.approx(
        closed, rel=0.03
    )


@pytest.mark.parametrize("cut", [False, True])
def test_sparse_slow_conversions_are_labelled_to_their_end_unless_they_were_cut_off(cut):
    rng, shown = random.Random(2), traffic(72, 0, lambda _: 30 * SECOND)[0]
    clicks = [e._replace(time=e.time + int(DAY * rng.random() ** 3)) for e in shown[::20]]
    clicks = sorted(before(shown[-1].time + DAY * (not cut), clicks), key=lambda click: click.time)
    counts = Driver([shown], [clicks], times=(DAY, TIMES[1])).read_all().flush().counts()
    assert counts.get("skipped", 0) / len(shown) == pytest.approx(0.31 * cut, abs=0.02 * cut)


@pytest.mark.parametrize(("hours", "pace"), [(1, 100), (0.3, 4)])
def test_a_complete_log_is_labelled_to_its_end(hours, pace):
    shown, clicks = traffic(hours, 0.05, lambda _: pace)
    assert joined([shown], by_key(clicks, 6), clicks) == {"learnt": len(shown)}


@pytest.mark.parametrize("lost", [range(3), [2]], ids=["all partitions", "one of three"])
@pytest.mark.parametrize("seconds", [70, 290])
def test_a_loss_of_clicks_for_less_than_a_grace_gives_no_false_negative(seconds, lost):
    shown, clicks = traffic(2, 0.3, lambda _: 100)
    gap = range(DAY + HOUR, DAY + HOUR + seconds * SECOND)
    left = [click for click in clicks if click.id % 3 not in lost or click.time not in gap]
    skipped = joined([shown], by_key(left, 3), clicks)["skipped"]
    assert 10 * (15 * 60 + seconds) <= skipped <= 10 * (20 * 60 + seconds)


@pytest.mark.parametrize("minutes", [2, 30])
def test_a_span_that_both_topics_lose_gives_no_false_negative(minutes):
    shown, clicks = traffic(2, 0.1, lambda _: 100)
    gap = range(DAY + HOUR, DAY + HOUR + minutes * MINUTE)
    logs = ([[event for event in log if event.time not in gap]] for log in (shown, clicks))
    assert joined(*logs, clicks)["skipped"] == pytest.approx(10 * 20 * 60, rel=0.05)


@pytest.mark.parametrize("minutes", [2, 4, 30])
def test_traffic_that_really_pauses_loses_nothing(minutes):
    shown, clicks = traffic(3, 0.1, lambda time: 100 if time % (20 * MINUTE) else minutes * MINUTE)
    assert joined([shown], by_key(clicks, 2), clicks) == {"learnt": len(shown)}


@pytest.mark.parametrize("unit", [MINUTE, 4 * MINUTE])
def test_clicks_that_are_dated_by_their_batch_lose_nothing(unit):
    shown, clicks = traffic(3, 0.1, lambda _: 100)
    batched = [click._replace(time=click.time // unit * unit) for click in clicks]
    assert joined([shown], [batched], clicks) == {"learnt": len(shown)}


@pytest.mark.parametrize("side", [Side.IMPRESSIONS, Side.CLICKS])
@pytest.mark.parametrize("length", [4, 300])
def test_first_records_that_are_dated_ahead_harm_no_other(side, length):
    shown, clicks = traffic(4, 0.2)
    logs = [list(shown), list(clicks)]
    logs[side][:0] = [Event(n + 1, DAY + 2 * HOUR) for n in range(length)]
    early = {"early": length} if side is Side.IMPRESSIONS else {}
    assert joined([logs[0]], [logs[1]], clicks) == {"learnt": len(shown), **early}


def test_old_records_soon_after_the_start_do_not_make_the_first_ones_early():
    shown, clicks = traffic(1, 0.2)
    old = [Event(n + 1, DAY - HOUR) for n in range(50)]
    counts = joined([[*shown[:500], *old, *shown[500:]]], [clicks], clicks)
    assert counts == {"learnt": len(shown), "late": 50}
