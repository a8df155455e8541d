"""How the clicks or confirmations follow the impressions, and what window that suggests."""

import math
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Events, Ints
from stream_ftrl.config.base import MINUTE

_WINDOWS = [minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 20, 30, 60, 120, 360, 1440)]
_FEWEST = 100  # clicks, of which one is the slowest percent


class Matching(NamedTuple):
    share: float | None
    """Of the clicks, how many have an impression."""
    estimated: bool
    """From rates, since the impressions of only a part of the time were read."""
    delays: Ints
    watched: int
    """How long the sample goes on after its middle impression."""
    noun: str = "clicks"

    @property
    def shortfall(self) -> str | None:
        """Why the sample cannot suggest a window, if it cannot."""
        if len(self.delays) < _FEWEST:
            count = len(self.delays)
            return f"too small: it has {count} matched {self.noun}, and {_FEWEST} are needed"
        if self.watched < max(2 * np.percentile(self.delays, 99), MINUTE):
            return f"too short: slower {self.noun} would come after its end"
        return None

    @property
    def fresh_window(self) -> int | None:
        """The shortest round window that takes in a fifth of the clicks."""
        if not self.window:
            return None
        needed = np.quantile(self.delays, 0.2)
        return next((w for w in (30_000, *_WINDOWS) if needed <= w < self.window), None)

    @property
    def window(self) -> int | None:
        """The shortest round window that takes in 99% of the clicks."""
        if self.shortfall:
            return None
        return round_window(float(np.percentile(self.delays, 99)))


def round_window(needed: float) -> int:
    return next((w for w in _WINDOWS if w >= needed), math.ceil(needed / MINUTE) * MINUTE)


def match(impressions: Events, clicks: Events, all_impressions: bool, from_start: bool) -> Matching:
    """Both samples begin at one time, and the clicks run at least as far as the impressions."""
    shown, clicked = impressions.faults == 0, clicks.faults == 0
    ids, first = np.unique(impressions.ids[shown], return_index=True)
    times, click_times = impressions.times[shown][first], clicks.times[clicked]
    if not (len(ids) and len(click_times)):
        return Matching(None, False, np.empty(0, np.int64), 0)
    places = np.searchsorted(ids, clicks.ids[clicked]).clip(max=len(ids) - 1)
    found = ids[places] == clicks.ids[clicked]
    delays = (click_times - times[places])[found]
    watched = int(max(times.max(), click_times.max()) - np.median(times))
    if not all_impressions:
        rate_of_all = len(click_times) / max(np.ptp(click_times), 1)
        share = min(len(delays) / max(np.ptp(times), 1) / rate_of_all, 1.0)
        return Matching(share, True, delays, watched)
    # The first clicks of a sample from mid-log belong to impressions before it.
    settled = click_times >= times.min() + (0 if from_start or not len(delays) else delays.max())
    share = float(found[settled].mean() if settled.any() else found.mean())
    return Matching(share, False, delays, watched)
