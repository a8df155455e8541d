"""The early labels that one join gives, beside a second join with the short window and grace."""

import random

import pytest

from stream_ftrl.batches import Side
from tests.join.driver import GRACE, WINDOW, Driver, logs_of, read_at_random
from tests.join.oracle import Event

SHORT_WINDOW, SHORT_GRACE = EARLY = 60, 30


def simulated_logs(rng, by_label):
    """Impressions, clicks and confirmations. Some are later than the short grace, or than both."""
    widths, records = [rng.randint(1, 3) for _ in Side], []

    def send(side, event):
        delay = rng.randrange(2 * GRACE if rng.random() < 0.1 and event.time > GRACE else 5)
        records.append((event.time + delay, side, rng.randrange(widths[side]), event))

    def after(time):
        edge = rng.choice([-SHORT_GRACE - 1, -SHORT_GRACE, SHORT_WINDOW, SHORT_WINDOW + 1])
        return time + (edge if rng.random() < 0.1 else int(rng.expovariate(1 / SHORT_WINDOW)))

    for time in range(1000):
        shown = Event(rng.getrandbits(64), time, rng.choice([0, 1 + time // 3]))
        send(Side.IMPRESSIONS, shown)
        for _ in range(rng.choice([0, 1, 1, 2])):
            label = rng.getrandbits(64) if by_label else shown.id
            send(Side.ONLY_IF, Event(shown.id, after(time), label))
            while rng.random() < 0.35:
                send(Side.CLICKS, Event(label, after(time), shown.request))
    return logs_of(widths, sorted(records, key=lambda record: record[0]))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rate", [1.0, 0.3])
@pytest.mark.parametrize("only_if", [None, {}, {"window": "40ms"}, {"label_id": "own"}])
def test_they_are_those_of_a_second_join(seed, rate, only_if):
    rng = random.Random(seed)
    shown, clicks, confirmations = simulated_logs(rng, "label_id" in (only_if or {}))
    options = {"rate": rate, "guard": False, "only_if": only_if}
    options["confirmations"] = None if only_if is None else confirmations
    one = Driver(shown, clicks, times=(WINDOW, GRACE), early=EARLY, **options)
    read_at_random(one, rng)
    second = Driver(shown, clicks, times=EARLY, **options).read_all().flush()
    assert one.flush().early_examples == second.examples
    assert 50 < len(second.examples) < len(one.examples)
    assert one.examples == Driver(shown, clicks, **options).read_all().flush().examples
