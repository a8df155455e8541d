import numpy as np
import pytest

from stream_ftrl.config.base import DAY, HOUR, MINUTE, SECOND
from stream_ftrl.join.zones import zone_offset

ORDINARY = {
    "seconds": lambda rng, n: rng.uniform(SECOND, 20 * SECOND, n),
    "minutes": lambda rng, n: rng.exponential(5 * MINUTE, n),
    "a long tail": lambda rng, n: rng.lognormal(np.log(30 * SECOND), 2.5, n),
    "skewed clocks": lambda rng, n: rng.normal(5 * SECOND, 15 * SECOND, n),
    "times to the minute": lambda rng, n: (rng.random(n) < 0.2) * MINUTE,
}
SOUND = ORDINARY | {
    "purchases": lambda rng, n: rng.lognormal(np.log(3 * HOUR), 1, n),
    "purchases after an hour": lambda rng, n: HOUR + rng.exponential(2 * HOUR, n),
    "purchases around eight hours": lambda rng, n: rng.normal(8 * HOUR, HOUR, n),
    "hourly batches": lambda rng, n: rng.uniform(0, HOUR, n),
    "hourly batches, an hour behind": lambda rng, n: rng.uniform(HOUR, 2 * HOUR, n),
    "clicks rounded down to the hour": lambda rng, n: rng.uniform(-HOUR, 0, n),
    "clicks rounded down to the day": lambda rng, n: rng.uniform(-DAY, 0, n),
    "both rounded to the hour": lambda rng, n: rng.poisson(3, n) * HOUR,
    "clicks rounded up, and impressions down": lambda _, n: np.full(n, HOUR),
    "both rounded to the day": lambda rng, n: rng.poisson(1, n) * DAY,
    "trials that end after a day": lambda rng, n: DAY + rng.exponential(MINUTE, n),
}


def drawn(draw, size, seed=0):
    return draw(np.random.default_rng(seed), size).astype(np.int64)


@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.parametrize("hours", [-11, -8, -5.75, -3.5, -1, 1, 5.5, 5.75, 8, 12.75, 14])
def test_a_zone_is_found_under_ordinary_delays(name, hours):
    offset = int(hours * HOUR)
    assert zone_offset(drawn(ORDINARY[name], 100) + offset) == offset


def test_of_several_zones_the_commonest_is_given():
    offsets = np.repeat([-5, -6, -8], [40, 30, 30]) * HOUR
    assert zone_offset(drawn(ORDINARY["seconds"], 100) + offsets) == -5 * HOUR


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.parametrize("size", [0, 3, 30, 100, 5000])
def test_sound_delays_are_no_zone(name, size):
    assert {zone_offset(drawn(SOUND[name], size, seed)) for seed in range(50)} == {None}
