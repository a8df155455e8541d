"""A simulated day of an experiment, whose true click rates are known.

A few users make much of the traffic, and each has a click rate of their own. Traffic and click
rates follow a daily cycle. Ads differ in their click rates too, and are shown in every arm.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import EXEMPT, Blobs, Examples
from stream_ftrl.config.base import DAY, MINUTE
from stream_ftrl.config.loading import build_settings
from stream_ftrl.metrics.experiment import Experiment

START = 1_700_000_000_000
ADS = 30
EVEN = {"a": {"share": 0.5}, "b": {"share": 0.5}}


class Day(NamedTuple):
    """Impressions in the order of their times. Arm 0 is named `a`, and so on."""

    times: np.ndarray
    requests: np.ndarray
    users: np.ndarray
    ads: np.ndarray
    arms: np.ndarray
    labels: np.ndarray

    def take(self, rows):
        return Day(*(column[rows] for column in self))

    @property
    def names(self):
        return [chr(ord("a") + arm) for arm in self.arms.tolist()]

    def examples(self, negative_rate=1.0):
        """Return what a join makes of them. It keeps clicked requests, and a share of the rest."""
        draws = np.random.default_rng(int(self.times[-1])).random(self.requests.max() + 1)
        draws[self.requests[self.labels]] = EXEMPT
        day = self.take(draws[self.requests] < negative_rate)
        draws = draws[day.requests]
        events = [
            f'{{"arm":"{arm}","user":{{"id":{user}}},"features":{{"ad":{ad}}}}}'.encode()
            for arm, user, ad in zip(day.names, day.users.tolist(), day.ads.tolist(), strict=True)
        ]
        return Examples(
            partitions=np.zeros(len(events), np.int64),
            offsets=np.arange(len(events)),
            watermarks=day.times,
            labels=day.labels,
            weights=np.where(draws == EXEMPT, 1, 1 / negative_rate).astype(np.float32),
            draws=draws,
            requests=day.requests.astype(np.uint64),
            keys=Blobs.blank(len(events)),
            values=Blobs.of(events),
        )


def simulate(
    seed,
    requests=20_000,
    users=2000,
    items=1,
    shares: Callable = lambda _: (0.5, 0.5),
    drift: Callable = lambda _: 1,
    lift=0.0,
    better_ads=0.0,
    spread=0.8,
    click_rate=0.05,
):
    """Return a day. `shares` and `drift` are functions of the fraction of it that has passed.

    `lift` is that of arm `b`, which also shows the better of two ads in the share `better_ads` of
    its impressions. `spread` is the standard deviation of the logs of the users' click rates.
    """
    rng = np.random.default_rng(seed)
    grid = np.linspace(0, 1, 1441)
    traffic = np.cumsum(1 + 0.7 * np.sin(2 * np.pi * grid))
    passed = np.interp(np.sort(rng.random(requests)), traffic / traffic[-1], grid).repeat(items)
    activity = rng.lognormal(0, 1.5, users)
    user = rng.choice(users, requests, p=activity / activity.sum()).repeat(items)
    places = rng.random(users)[user]  # a user moves only if a bound passes over their place
    bounds = np.cumsum(np.broadcast_arrays(*shares(passed), passed)[:-1], axis=0)
    arms = (places >= bounds[:-1]).sum(axis=0)

    ads, others = rng.integers(ADS, size=(2, len(user)))
    ads = np.where((arms == 1) & (rng.random(len(user)) < better_ads), np.maximum(ads, others), ads)
    rates = click_rate * rng.lognormal(-(spread**2) / 2, spread, users)[user]
    rates *= np.linspace(0.2, 1.8, ADS)[ads] * (1 + 0.3 * np.cos(2 * np.pi * passed))
    rates *= drift(passed) * np.where(arms == 1, 1 + lift, 1)
    return Day(
        times=START + (passed * DAY).astype(np.int64),
        requests=np.arange(1, requests + 1).repeat(items),
        users=user + users * seed,
        ads=ads,
        arms=arms,
        labels=rng.random(len(user)) < rates,
    )


def settings_of(**experiment):
    tree = {"name": "m", "features": {"*": "category"}, "impressions": {"arm": "arm"}}
    return build_settings(tree | {"experiment": experiment})


def readings(examples, every=MINUTE, **experiment):
    """Yield the result after each stretch of event time."""
    judge = Experiment(settings_of(**experiment))
    ends = examples.watermarks.searchsorted(np.arange(START, START + DAY, every) + every, "right")
    for start, end in zip([0, *ends], ends, strict=False):
        judge.add(examples.take(slice(start, end)))
        yield judge.result()


def final(examples, **experiment):
    [result] = readings(examples, DAY, **experiment)
    return result


def has_verdict(result):
    return any(arm.verdict != "cannot tell" for arm in result.arms.values())


def ramp(first_share):
    """Return traffic in which `b` gets half the users at noon, just as all click rates triple."""

    def shares(passed):
        share = np.where(passed < 0.5, first_share, 0.5)
        return 1 - share, share

    return {"shares": shares, "drift": lambda passed: np.where(passed < 0.5, 0.5, 1.5)}


def plain_z(result):
    """Return the z-score of `b` against `a`, as if all impressions were independent."""
    a, b = result.arms.get("a"), result.arms.get("b")
    if not (a and b and a.clicks and b.clicks):
        return 0.0
    rate = (a.clicks + b.clicks) / (a.impressions + b.impressions)
    variance = rate * (1 - rate) * (1 / a.impressions + 1 / b.impressions)
    return (b.click_rate - a.click_rate) / variance**0.5 if variance else 0.0
