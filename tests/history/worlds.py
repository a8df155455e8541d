"""Simulated tables in which items age, users have moods, or neither. Each row has its true rate."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

import stream_ftrl
from stream_ftrl.config.base import DAY, HOUR

START = 1_700_000_000_000
CONTEXT = {"site": 50, "device": 4, "country": 20, "slot": 6}
IDS = ("user", "item")


class World(NamedTuple):
    ageing: float = 0.0
    """What an item's log odds lose each time that its age doubles."""
    moods: float = 0.0
    """What a user's mood adds to the log odds, or takes from them, for the whole of a visit."""
    tastes: float = 0.0
    """The standard deviation of what two pairs of the context's fields add together."""
    rows: int = 400_000
    days: float = 8
    click_rate: float = 0.08
    items: int = 4000
    lifetime: int = 12 * HOUR
    users: int = 500
    visits: int = 2000
    visit: int = 6 * HOUR

    def table(self, seed=0):
        rng = np.random.default_rng(seed)
        times = self._times(rng)
        columns = {name: _skewed(rng, size, self.rows) for name, size in CONTEXT.items()}
        logits = np.full(self.rows, np.log(self.click_rate / (1 - self.click_rate)))
        for name, size in CONTEXT.items():
            logits += rng.normal(0, 0.3, size)[columns[name]]
        for pair in (("site", "country"), ("device", "slot")):
            one, other = (rng.normal(0, 1, (CONTEXT[name], 2))[columns[name]] for name in pair)
            logits += self.tastes / 2 * (one * other).sum(axis=1)

        items, ages = _among_living(rng, times, self.items, self.lifetime)
        doublings = np.log2(1 + ages / (HOUR / 2))
        logits += rng.normal(0, 0.2, self.items)[items]
        logits -= self.ageing * (doublings - doublings.mean())

        visits, _ = _among_living(rng, times, self.visits, self.visit)
        users = rng.permutation(self.users)[visits % self.users]
        logits += rng.normal(0, 0.2, self.users)[users]
        logits += rng.choice([-self.moods, self.moods], self.visits)[visits]

        rates = 1 / (1 + np.exp(-logits))
        clicks = rng.random(self.rows) < rates
        own = {"user": users, "item": items, "time": START + times, "click": clicks, "rate": rates}
        return pa.table(columns | own)

    def _times(self, rng):
        """Return ascending times, of which a day's peak has three times what its night has."""
        even = np.sort(rng.uniform(0, self.days, self.rows))
        return (DAY * (even + np.sin(2 * np.pi * even) / (4 * np.pi))).astype(np.int64)


REGULARS = World(moods=1.5, users=200, visits=4000, visit=3 * HOUR)


def _among_living(rng, times, count, lifetime):
    """Pick for each time one of the things that live then, and return it and its age.

    Some are picked several times as often as others.
    """
    births = np.sort(rng.uniform(-lifetime, times[-1], count))
    shares = np.append(0, rng.lognormal(0, 0.8, count).cumsum())
    oldest, newest = shares[births.searchsorted([times - lifetime, times])]
    picked = shares.searchsorted(rng.uniform(oldest, newest), "right") - 1
    return picked, times - births[picked]


def _skewed(rng, values, size):
    shares = 1 / np.sqrt(np.arange(values) + 1.0)
    return rng.choice(values, size, p=shares / shares.sum())


def settings(history=IDS, rate=1.0, **sections):
    features = dict.fromkeys([*CONTEXT, *IDS], "category")
    features |= {name: {"history": True} for name in history}
    return {"name": "past", "features": features, "sampling": {"negative_rate": rate}} | sections


class Losses(NamedTuple):
    """Served log losses, each the mean over the labels that a row's true rate may give."""

    floor: float
    without: float
    with_history: float

    @classmethod
    def of(cls, table, history=IDS, rate=1.0, **sections):
        floor, without = _losses(table, settings((), rate, **sections))
        _, with_history = _losses(table, settings(history, rate, **sections))
        return cls(floor, without, with_history)

    @property
    def gap_closed(self):
        return (self.without - self.with_history) / (self.without - self.floor)

    @property
    def change(self):
        return self.with_history / self.without - 1


def _losses(table, given):
    """Return the loss of the true rates, and that of what was served."""
    result = stream_ftrl.fit(given, table, label="click", time="time")
    columns = result.predictions
    served = ~np.isnan(columns["served_prediction"])
    true = table["rate"].to_numpy()[columns["row"][served]]
    predictions = np.array([true, columns["served_prediction"][served]])
    losses = -(true * np.log(predictions) + (1 - true) * np.log(1 - predictions))
    return np.average(losses, 1, columns["weight"][served]).tolist()
