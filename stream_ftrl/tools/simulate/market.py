"""A closed loop: a Chooser picks an ad for each request, and only that ad is shown and logged.

An ad multiplies the click rate of a request by its appeal, and its clicks have delays of their own.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Ints
from stream_ftrl.serving.chooser import Chooser
from stream_ftrl.tools.simulate.messages import Messages
from stream_ftrl.tools.simulate.traffic import Traffic

FEATURES = {"*": "category", "ad": {"kind": "category", "explore": True}}
"""The `features` of a model that learns a market."""
_APPEAL_DEVIATION = 0.4  # of its logarithm
_MEAN_DELAYS = 1 / 40, 1 / 5  # the least and the most, in windows
_HIGHEST_RATE = 0.99


class Ad(NamedTuple):
    name: str
    appeal: float
    """Its click rate over that of the best old ad."""
    mean_delay: float


class Shown(NamedTuple):
    """The truth about impressions, in time order."""

    times: Ints
    ads: Ints
    """Indices into `Market.ads`."""
    probabilities: NDArray[np.float64]
    usual: NDArray[np.float64]
    """What the best old ad's chance of a click would have been."""
    labels: Bools

    def between(self, start: int, end: int) -> "Shown":
        first, last = np.searchsorted(self.times, [start, end])
        return Shown._make(column[first:last] for column in self)

    def share_of(self, ad: int) -> float:
        return int((self.ads == ad).sum()) / max(len(self.ads), 1)

    def losses(self) -> NDArray[np.float64]:
        """Each impression's log loss under the true probabilities."""
        return -np.log(np.where(self.labels, self.probabilities, 1 - self.probabilities))


class MarketBatch(NamedTuple):
    impressions: Messages
    clicks: Messages


class Market:
    """Answers each event of `requests` with one ad. Their click rate is that of the best old ad.

    Until it is given a `chooser`, it shows ads at random, the better ones more often: the history
    that an earlier system left. One thread may call `next` while another launches and watches.

    most_waiting: how many requests may wait for the chooser. Older ones go unanswered, so a busy
        machine serves less traffic and does not fall ever further behind the clock.
    """

    def __init__(
        self, requests: Traffic, old_ads: int = 30, most_waiting: float = math.inf
    ) -> None:
        self.start, self.events_per_second = requests.start, requests.events_per_second
        self.chooser: Chooser | None = None
        self._requests, self._most_waiting = requests, most_waiting
        self._ad_rng, self._rng = np.random.default_rng([requests.seed, 4]).spawn(2)
        self.ads: tuple[Ad, ...] = ()
        logs = self._ad_rng.normal(0, _APPEAL_DEVIATION, old_ads)
        for appeal in np.exp(logs - logs.max()).tolist():
            self.launch(appeal)
        self._shown: list[Shown] = []
        self._coming: list[tuple[int, bytes]] = []

    def launch(self, appeal: float) -> int:
        """Makes a new ad a candidate for every request from now on, and returns its index."""
        delay = self._requests.window * np.exp(self._ad_rng.uniform(*np.log(_MEAN_DELAYS)))
        self.ads += (Ad(f"ad-{len(self.ads)}", appeal, float(delay)),)
        return len(self.ads) - 1

    @property
    def position(self) -> int:
        return self._requests.position

    @property
    def clicks_to_come(self) -> int:
        return len(self._coming)

    @property
    def shown(self) -> Shown:
        """Everything so far. There must have been a batch."""
        return Shown._make(map(np.concatenate, zip(*self._shown[:], strict=True)))

    def next(self, size: int, clicks_before: int | None = None) -> MarketBatch:
        """The next impressions, and the clicks before a time: by default, the next impression's."""
        if (chooser := self.chooser) and size > self._most_waiting:
            size -= self._requests.next(size - int(self._most_waiting)).size
        batch, ads, window = self._requests.next(size), self.ads, self._requests.window
        ids, contexts, times = batch.impressions
        appeals, delays = np.array([(ad.appeal, ad.mean_delay) for ad in ads]).T
        if chooser:
            candidates = [b'{"features":{"ad":"%b"}}' % ad.name.encode() for ad in ads]
            seeds = self._rng.integers(2**32, size=size).tolist()
            decisions = (
                chooser.choose(context, candidates, seed=seed)
                for context, seed in zip(contexts, seeds, strict=True)
            )
            chosen = np.array([decision.chosen[0] for decision in decisions], np.int64)
        else:
            chosen = self._rng.choice(len(ads), size, p=appeals**2 / (appeals**2).sum())

        usual = batch.probabilities.astype(np.float64)
        probabilities = np.minimum(usual * appeals[chosen], _HIGHEST_RATE)
        labels = self._rng.random(size) < probabilities
        self._shown.append(Shown(times, chosen, probabilities, usual, labels))
        clicked = times + np.minimum(self._rng.exponential(delays[chosen]), window).astype(np.int64)
        self._coming += [(int(clicked[row]), ids[row]) for row in labels.nonzero()[0].tolist()]

        # A request ends with its features, so the ad goes in before the last two braces.
        values = [
            b'%b,"ad":"%b"}}' % (context[:-2], ads[ad].name.encode())
            for context, ad in zip(contexts, chosen.tolist(), strict=True)
        ]
        if clicks_before is None:
            clicks_before = int(self._requests.time_of(self.position))
        return MarketBatch(Messages(ids, values, times), self._clicks(clicks_before))

    def _clicks(self, before: int) -> Messages:
        due = sorted(click for click in self._coming if click[0] < before)
        self._coming = [click for click in self._coming if click[0] >= before]
        values = [b'{"impression_id":"%b","timestamp":%d}' % (name, time) for time, name in due]
        times = np.array([time for time, _ in due], np.int64)
        return Messages([name for _, name in due], values, times)
