"""The join with a third source, beside a plain three-way join. All traffic is simulated."""

import random
from collections import Counter

import numpy as np
import pytest

from stream_ftrl.batches import Blobs, Events, Records, Side
from stream_ftrl.config.base import DAY, HOUR, MINUTE, SECOND
from stream_ftrl.config.loading import build_settings
from stream_ftrl.join.joiner import Joiner
from tests.join import oracle
from tests.join.driver import GRACE, WINDOW, Driver, as_examples, logs_of, read_at_random
from tests.join.oracle import Event

SEEDS = range(60)
TIMES = 10 * MINUTE, 5 * MINUTE


class Funnel:
    """A random stream. A wild one breaks the grace, and has silences and wrong clocks."""

    def __init__(self, seed, wild=True):
        self.rng = rng = random.Random(seed)
        self.window, self.by_label = rng.choice([WINDOW // 4, WINDOW, 3 * WINDOW]), seed % 2
        self.widths, self.records, self._wild = [rng.randint(1, 3) for _ in Side], [], wild
        self._silent = rng.choice([Side.CLICKS, Side.ONLY_IF]), rng.choice([0, 80, 400]) * wild
        self._ahead = rng.choice([*Side, None, None]) if wild else None
        pace, now, ids = rng.choice([2, 5, 150]), 0, []
        for number in range(rng.randrange(400)):
            now += rng.randrange(2 * pace)
            ids.append(rng.choice(ids[-60:]) if ids and rng.random() < 0.1 else rng.getrandbits(64))
            self._show(Event(ids[-1], now, rng.choice([0, 1 + number // 3])))
        self.records.sort(key=lambda record: record[0])
        self.logs = logs_of(self.widths, self.records)

    def driver(self, logs=None, **options):
        shown, clicks, confirmations = logs or self.logs
        only_if = {"window": f"{self.window}ms", "label_id": "own" if self.by_label else None}
        return Driver(shown, clicks, confirmations=confirmations, only_if=only_if, **options)

    def expected(self, rate=1.0):
        return oracle.three_way(*self.logs, (WINDOW, self.window), GRACE, rate, self.by_label)

    def _show(self, shown):
        self._send(Side.IMPRESSIONS, shown)
        for _ in range(self.rng.choice([0, 1, 1, 2])):
            label = self.rng.getrandbits(64) if self.by_label else shown.id
            if self.rng.random() < 0.9:
                self._send(Side.ONLY_IF, Event(shown.id, self._after(shown, self.window), label))
            while self.rng.random() < 0.4:
                self._send(Side.CLICKS, Event(label, self._after(shown, WINDOW), shown.request))

    def _after(self, shown, window):
        edge = self.rng.choice([-GRACE - 1, -GRACE, window, window + 1])
        return shown.time + (edge if self.rng.random() < 0.1 else self.rng.randrange(window // 2))

    def _send(self, side, event):
        rng, (silent, length) = self.rng, self._silent
        disordered = self._wild and rng.random() < 0.05
        arrival = event.time + rng.randrange(
            *(-5 * GRACE, 5 * GRACE) if disordered else (GRACE // 2,)
        )
        if side is silent and 0 <= event.time - 500 < length:
            return
        if side is self._ahead and 300 < arrival < 350:
            event = event._replace(time=event.time + 12 * GRACE)
        event = event._replace(malformed=rng.random() < 0.03)
        self.records.append((arrival, side, rng.randrange(self.widths[side]), event))


@pytest.mark.parametrize("seed", SEEDS)
def test_any_interleaving_and_restore_gives_a_plain_three_way_join(seed):
    funnel = Funnel(seed)
    rate = funnel.rng.choice([1.0, 0.3])
    driver, expected = funnel.driver(rate=rate, guard=False), funnel.expected(rate)
    read_at_random(driver, funnel.rng)
    assert driver.flush().examples == as_examples(expected)
    counts = driver.counts()
    counts.pop("malformed", 0)
    assert counts == Counter(outcome for _, outcome, _ in expected)
    confirmations = driver.joiner.stats().confirmations
    assert sum(confirmations.values()) == sum(map(len, funnel.logs[Side.ONLY_IF]))
    assert confirmations["held"] == 0


@pytest.mark.parametrize("seed", SEEDS)
def test_outages_are_a_function_of_the_log(seed):
    funnel = Funnel(seed)
    whole, driver, frugal = funnel.driver().read_all().flush(), funnel.driver(), funnel.driver()
    read_at_random(driver, funnel.rng)
    assert driver.flush().examples == whole.examples
    assert driver.counts() == whole.counts()
    while frugal.flush().unread():
        blocking = frugal.joiner.wait().blocking
        frugal.read(*next((side, p) for side, p in frugal.unread() if blocking[side][p]), 5)
    assert frugal.examples == whole.examples


def test_the_random_logs_reach_every_outcome():
    reached = {name for seed in SEEDS for name in Funnel(seed).driver().read_all().flush().counts()}
    assert reached >= {"positive", "negative", "unconfirmed", "skipped", "duplicate", "late"}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_live_run_with_idle_partitions_equals_a_replay(seed):
    funnel = Funnel(seed, wild=False)
    rng, logs, observed_at = funnel.rng, logs_of(funnel.widths, []), -1000
    driver = funnel.driver(logs)
    for arrival, side, partition, event in funnel.records:
        while observed_at + 30 < arrival:
            observed_at += 30
            driver.observe_ends(observed_at)
            driver.release()
        logs[side][partition].append(event)
        if rng.random() < 0.7:
            driver.read(*rng.choice(driver.unread()), rng.choice([1, 50]))
        if rng.random() < 0.01:
            driver.restart()
    assert driver.read_all().flush().examples == funnel.driver().read_all().flush().examples


def four_hours(by_label):
    """Of two impressions a second, 60% are confirmed, and a third of those get a label."""
    rng, logs = random.Random(0), ([], [], [])
    for time in range(DAY, DAY + 4 * HOUR, SECOND // 2):
        logs[Side.IMPRESSIONS].append(shown := Event(rng.getrandbits(64), time))
        if rng.random() < 0.6:
            label, seen = rng.getrandbits(64) if by_label else shown.id, time + rng.randrange(9000)
            logs[Side.ONLY_IF].append(Event(shown.id, seen, label))
            if rng.random() < 1 / 3:
                logs[Side.CLICKS].append(Event(label, seen + rng.randrange(2 * MINUTE)))
    return [sorted(log, key=lambda event: event.time) for log in logs]


def joined(shown, clicks, confirmations, by_label):
    only_if = {"label_id": "own"} if by_label else {}
    driver = Driver([shown], [clicks], times=TIMES, confirmations=[confirmations], only_if=only_if)
    return driver.read_all().flush()


@pytest.mark.parametrize("by_label", [False, True])
@pytest.mark.parametrize("side", [Side.CLICKS, Side.ONLY_IF])
@pytest.mark.parametrize("length", [HOUR, 3 * MINUTE, DAY])
def test_a_loss_of_either_source_is_skipped_and_gives_no_wrong_label(side, by_label, length):
    logs = four_hours(by_label)
    valid = joined(*logs, by_label)
    assert "skipped" not in valid.counts()
    logs[side] = [event for event in logs[side] if not 0 < event.time - DAY - HOUR < length]
    driver = joined(*logs, by_label)
    assert set(driver.examples) < set(valid.examples)
    lost = 2 * min(length, 3 * HOUR) / SECOND
    assert lost < driver.counts()["skipped"] < lost + 2 * 21 * 60


def test_the_join_holds_while_confirmations_are_silent_and_takes_their_backlog():
    shown, clicks, confirmations = four_hours(by_label=False)
    so_far = [event for event in confirmations if event.time < DAY + HOUR]
    driver = Driver([shown], [clicks], times=TIMES, confirmations=[so_far]).read_all()
    for now in range(DAY + 4 * HOUR, DAY + 9 * HOUR, 30 * MINUTE):
        driver.observe_ends(now)
        driver.release()
    assert driver.joiner.watermark < DAY + HOUR
    assert driver.joiner.wait().awaited[Side.ONLY_IF].all()
    so_far += confirmations[len(so_far) :]
    assert driver.read_all().flush().examples == joined(shown, clicks, so_far, False).examples


def test_a_clicked_impression_without_its_confirmation_is_counted_and_not_learnt():
    shown = [Event(1, 1000), Event(2, 1001), Event(3, 1002)]
    driver = Driver([shown], [[Event(1, 1005), Event(2, 1005)]], confirmations=[[Event(2, 1003)]])
    assert driver.read_all().flush().examples == [(0, 1, True, 1.0)]
    stats = driver.joiner.stats()
    assert (stats.impressions["unconfirmed"], stats.clicked_unconfirmed) == (2, 1)


def test_a_confirmation_that_waits_takes_under_40_bytes():
    joiner = Joiner(build_settings({"name": "x", "features": {"*": "category"}, "only_if": {}}))
    for queue in joiner.queues:
        queue.extend(np.zeros(1, np.int64))

    def add(side, offsets):
        events = Events.blank(len(offsets))
        events.ids[:], events.times[:] = (
            np.random.default_rng(offsets[0]).bit_generator.random_raw(len(offsets)),
            DAY + offsets // 5,
        )
        records = Records.of(Blobs.blank(len(offsets)))._replace(offsets=offsets)
        joiner.add(side, records, events)
        joiner.release()

    add(Side.IMPRESSIONS, np.arange(20_000))
    sizes = []
    for first in range(0, 3_000_000, 10_000):
        add(Side.ONLY_IF, np.arange(first, first + 10_000))
        if first > 2_000_000 and first % 100_000 == 0:
            stats = joiner.stats()
            sizes.append((stats.bytes - 5_000_000) / stats.confirmations["held"])
    assert min(sizes) > 29
    assert max(sizes) < 40
