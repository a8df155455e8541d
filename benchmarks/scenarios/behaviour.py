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
    draw_tastes,
    everything,
)
from stream_ftrl.batches import ALL_TIME, Bools, Ints, Span
from stream_ftrl.config.base import DAY, HOUR, MINUTE

# Parts of the traffic


def platform(name: str) -> Part:
    return lambda shown: shown.platforms == PLATFORMS.index(name)


def campaign(number: int) -> Part:
    return lambda shown: shown.campaigns == number


def unclicked(part: Part) -> Part:
    return lambda shown: part(shown) & ~shown.clicked


def extra_campaign(shown: Impressions) -> Bools:
    """Pick the campaign that `launch`, `main_campaign` or a closed loop adds."""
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


def jump(
    factor: float, since: int, lasting: int = ALL_TIME.stop, part: Part = everything
) -> Behaviour:
    """Multiply the click rate, for good or for a while."""

    def change(shown: Impressions, _random: Generator) -> None:
        shown.rates[part(shown) & Span(since, since + lasting).holds(shown.times)] *= factor

    return change


def new_tastes(at: int) -> Behaviour:
    """Draw the effect of every campaign, site and platform anew. The mean rate stays."""

    def change(shown: Impressions, random: Generator) -> None:
        after = shown.times >= at
        _, rates = draw_tastes(shown.campaigns, shown.sites, shown.platforms, random)
        shown.rates[after] = rates[after] * shown.rates.mean() / rates.mean()

    return change


def daily_rates(shown: Impressions, _random: Generator) -> None:
    """Give three times the click rate at 06:00 as at 18:00."""
    shown.rates *= np.exp(0.55 * np.sin(2 * np.pi * shown.times / DAY))


def ageing_items(lifetime: int) -> Behaviour:
    """Let each campaign replace its item once a lifetime, in which its rate falls to a quarter."""

    def change(shown: Impressions, _random: Generator) -> None:
        generations, ages = np.divmod(shown.times / lifetime + shown.campaigns / CAMPAIGNS, 1)
        shown.fields["item"] = generations.astype(np.int64) * CAMPAIGNS + shown.campaigns
        shown.rates *= 2 * 0.25**ages

    return change


def large_amounts(shown: Impressions, random: Generator) -> None:
    """Add a discount that is mostly 0. The few large ones are nearly always clicked."""
    amounts = random.choice([0, 5, 500], shown.size, p=[0.93, 0.05, 0.02])
    shown.fields["amount"] = amounts
    shown.rates[amounts == 5] *= 1.5
    shown.rates[amounts == 500] = 0.95


def first_result_wins(shown: Impressions, _random: Generator) -> None:
    """Click the first of a slate nearly always and the others hardly, as in a brand's search."""
    shown.rates = np.where(shown.positions == 0, 0.95, 0.01)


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
