import random
from collections import Counter

import pytest

from stream_ftrl.batches import Side, Span
from stream_ftrl.join import outages
from tests.join import oracle
from tests.join.driver import GRACE, WINDOW, Driver, as_examples, logs_of, read_at_random
from tests.join.oracle import Event

SEEDS = range(120)


def arrivals(rng, wild):
    """(arrival, side, partition, event) of a random stream. A wild one breaks the grace."""
    widths = rng.randint(1, 4), rng.randint(1, 3)
    pace, click_rate = rng.choice([2, 5, 150]), rng.choice([0.1, 0.9])
    cut_off = range(700, 10**6) if wild else range(0)  # a live run knows of no end
    silence = rng.choice([range(0), range(500, 800), range(500, 580), cut_off])
    records, now, ids = [], 0, []
    quirk = rng.choice(
        ["none", "repeats", "night", "sticky", "one partition"] + wild * ["rounded", "wrong clock"]
    )
    wrong_side, wrong = (
        rng.choice([Side.IMPRESSIONS, Side.CLICKS]),
        range(at := rng.choice([0, 300]), at + rng.randrange(30, 200)),
    )

    def send(side, event):
        delay = rng.randrange(GRACE // 2)
        if wild and rng.random() < 0.05:
            delay = rng.randrange(-5 * GRACE, 5 * GRACE)
        event = event._replace(malformed=rng.random() < 0.03)
        arrival, partition = event.time + delay, rng.randrange(widths[side])
        if quirk == "sticky" and side is Side.CLICKS:
            partition = arrival // 250 % widths[side]
        elif quirk == "rounded":
            event = event._replace(time=event.time - event.time % (4 * GRACE))
        elif quirk == "wrong clock" and side is wrong_side and arrival in wrong:
            event = event._replace(time=event.time + 12 * GRACE)
        if (
            side is Side.IMPRESSIONS
            or event.time not in silence
            or (quirk == "one partition" and partition)
        ):
            copies = 30 if quirk == "repeats" and side is Side.CLICKS and rng.random() < 0.05 else 1
            records.extend([(arrival, side, partition, event)] * copies)

    for number in range(rng.randrange(400)):
        now += rng.randrange(2 * pace) * (40 if quirk == "night" and 400 < now < 2000 else 1)
        repeat = ids and rng.random() < 0.1
        ids.append(rng.choice(ids[-60:]) if repeat else rng.getrandbits(64))
        request = rng.choice([0, 1 + number // 3])
        send(Side.IMPRESSIONS, Event(ids[-1], now, request))
        while rng.random() < click_rate * 0.8:
            edge = rng.choice([-GRACE - 1, -GRACE, WINDOW, WINDOW + 1])
            time = now + (edge if rng.random() < 0.1 else rng.randrange(WINDOW // 2))
            send(Side.CLICKS, Event(ids[-1], time, request))
    return widths, sorted(records, key=lambda record: record[0])


@pytest.mark.parametrize("seed", SEEDS)
def test_any_interleaving_batch_size_and_restore_gives_the_oracles_result(seed):
    rng = random.Random(seed)
    logs = logs_of(*arrivals(rng, wild=True))
    rate = rng.choice([1.0, 0.3])
    expected = oracle.join(*logs, WINDOW, GRACE, rate)
    driver = Driver(*logs, rate, guard=False)

    read_at_random(driver, rng)
    stats = driver.release().joiner.stats()
    assert sum(stats.impressions.values()) == sum(map(len, logs[0]))
    assert sum(stats.clicks.values()) == sum(map(len, logs[1]))

    driver.flush()
    assert driver.examples == as_examples(expected)
    broken = Counter("malformed" for events in logs[0] for event in events if event.malformed)
    assert driver.counts() == Counter(outcome for _, outcome, _ in expected) + broken
    clicks = driver.joiner.stats().clicks
    assert (sum(clicks.values()), clicks["held"]) == (sum(map(len, logs[1])), 0)


def at_one_go(*logs, **options):
    return Driver(*logs, **options).read_all().flush()


@pytest.mark.parametrize("seed", SEEDS)
def test_the_guard_only_skips_and_the_same_however_the_log_is_read(seed, monkeypatch):
    rng = random.Random(seed)
    if seed % 2:
        monkeypatch.setattr(outages, "MOST_READ_AHEAD", outages.Amount(50, 2**30))
    logs = logs_of(*arrivals(rng, wild=True))
    keyed = rng.random() < 0.7
    driver = Driver(*logs, keyed=keyed)
    read_at_random(driver, rng)
    assert driver.flush().examples == at_one_go(*logs, keyed=keyed).examples
    unguarded = as_examples(oracle.join(*logs, WINDOW, GRACE))
    learnt = set(driver.examples)
    assert driver.examples == [example for example in unguarded if example in learnt]
    assert len(unguarded) - len(learnt) == driver.counts().get("skipped", 0)


def test_the_random_logs_reach_every_outcome():
    reached = Counter()
    for seed in SEEDS:
        logs = logs_of(*arrivals(random.Random(seed), wild=True))
        reached.update(at_one_go(*logs, rate=0.3).counts().keys())
    assert len(reached) == 8
    assert reached["skipped"] >= 5


@pytest.mark.parametrize("seed", SEEDS)
def test_reading_only_blocking_partitions_never_stalls(seed):
    logs = logs_of(*arrivals(random.Random(seed), wild=True))
    driver = Driver(*logs).flush()
    while driver.unread():
        blocking = driver.joiner.wait().blocking
        side, partition = next((s, p) for s, p in driver.unread() if blocking[s][p])
        driver.read(side, partition, 5)
        driver.flush()
    assert driver.examples == at_one_go(*logs).examples


@pytest.mark.parametrize("seed", SEEDS[:60])
def test_live_equals_replay_unless_a_record_is_counted_as_after_quiet(seed):
    rng = random.Random(seed)
    widths, records = arrivals(rng, wild=False)
    records = [record for record in records if record[0] >= record[3].time]
    logs = logs_of(widths, [])
    driver, observed_at = Driver(*logs), -1000
    for arrival, side, partition, event in records:
        while observed_at + 30 < arrival:
            observed_at += 30
            driver.observe_ends(observed_at)
            driver.release()
        logs[side][partition].append(event)
        if rng.random() < 0.7:
            driver.read(*rng.choice(driver.unread()), rng.choice([1, 50]))
        if rng.random() < 0.01:
            driver.restart()
    driver.read_all().flush()
    assert driver.joiner.stats().after_quiet == 0
    assert driver.examples == at_one_go(*logs).examples


@pytest.mark.parametrize("seed", SEEDS)
def test_a_span_from_mid_log_has_the_labels_of_the_whole_log(seed):
    rng = random.Random(seed)
    logs = logs_of(*arrivals(rng, wild=False))
    span = Span(*sorted(rng.sample(range(1500), 2)))

    def seek(events, back):
        later = (at for at, event in enumerate(events) if event.time >= span.start - 2 * GRACE)
        return max(next(later, len(events)) - back, 0)

    starts = [
        [seek(events, back) for events in log] for log, back in zip(logs, (0, 64), strict=True)
    ]
    driver = Driver(*logs, guard=False, span=span, starts=starts)
    read_at_random(driver, rng)
    whole = oracle.join(*logs, WINDOW, GRACE)
    within = [result for result in whole if span.start <= result[0].watermark < span.stop]
    assert driver.flush().examples == as_examples(within)
    assert driver.joiner.wait().watermark >= span.stop
