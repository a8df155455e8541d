"""What people and advertisers do. All of it is real, so the trainer should learn it."""

import numpy as np
from numpy.random import Generator

from benchmarks.scenarios.world import (
    CAMPAIGNS,
    PLATFORMS,
    Behaviour,
    Impressions,
    Part,
    Reals,
    Volume,
)
from stream_ftrl.batches import Bools, Ints
from stream_ftrl.config.base import DAY, HOUR, MINUTE

# Parts of the traffic


def platform(name: str) -> Part:
    return lambda shown: shown.platforms == PLATFORMS.index(name)


def unclicked(part: Part) -> Part:
    return lambda shown: part(shown) & ~shown.clicked


def extra_campaign(shown: Impressions) -> Bools:
    """Pick the campaign that `launch` or `main_campaign` adds."""
    return shown.campaigns == CAMPAIGNS


# Volumes


def daily_cycle(times: Ints) -> Reals:
    """Give nine times as much traffic at 16:00 as at 04:00."""
    return 1 - 0.8 * np.cos(2 * np.pi * (times - 4 * HOUR) / DAY)


def nightfall(at: int, level: float) -> Volume:
    """Let the traffic fall to this share of itself within five minutes."""
    return lambda times: np.interp(times, [at, at + 5 * MINUTE], [1, level])


def bursts(every: int, lasting: int, factor: float) -> Volume:
    """Multiply the traffic for a short while, as a push notification does."""
    return lambda times: np.where(times % every < lasting, factor, 1.0)


# Behaviours


def launch(at: int, share: float, factor: float) -> Behaviour:
    """Give a share of the traffic to a new campaign, at `factor` times the usual click rate."""

    def change(shown: Impressions, random: Generator) -> None:
        chosen = (shown.times >= at) & (random.random(shown.size) < share)
        _add_campaign(shown, chosen, factor)

    return change


def main_campaign(off_every_other: int) -> Behaviour:
    """Give nearly all clicks to one campaign, which is on and off by turns."""

    def change(shown: Impressions, random: Generator) -> None:
        is_on = shown.times // off_every_other % 2 == 0
        chosen = is_on & (random.random(shown.size) < 0.3)
        _add_campaign(shown, chosen, 3.3)
        shown.rates[~chosen] *= 0.015

    return change


def office_hours(opens: int) -> Behaviour:
    """Put off the clicks between midnight and `opens`, to the hour after it."""

    def change(shown: Impressions, random: Generator) -> None:
        time_of_day = shown.click_times % DAY
        wait = opens - time_of_day + random.integers(HOUR, size=shown.size)
        shown.click_times += np.where(time_of_day < opens, wait, 0)

    return change


def stragglers(share: float, delay: int) -> Behaviour:
    """Let a share of the clicks come later, by `delay` on average."""

    def change(shown: Impressions, random: Generator) -> None:
        chosen = random.random(shown.size) < share
        shown.click_times[chosen] += random.exponential(delay, chosen.sum()).astype(np.int64)

    return change


def _add_campaign(shown: Impressions, chosen: Bools, factor: float) -> None:
    """Show the extra campaign in place of the chosen ones, whose effects leave the rates."""
    totals = np.bincount(shown.campaigns, shown.rates)
    effects = totals / np.bincount(shown.campaigns) / shown.rates.mean()
    shown.rates[chosen] *= factor / effects[shown.campaigns[chosen]]
    shown.campaigns[chosen] = CAMPAIGNS
