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
    """The standard deviation of a user's mood, in log odds."""
    tastes: float = 0.0
    """The standard deviation of what two pairs of the context's fields add together."""
    rows: int = 400_000
    days: int = 8
    users: int = 1000
    items: int = 4000
    click_rate: float = 0.08
    lifetime: int = 12 * HOUR
    mood_lasts: int = 12 * HOUR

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

        # Some items are shown several times as often as others.
        births = np.sort(rng.uniform(-self.lifetime, self.days * DAY, self.items))
        shares = np.append(0, rng.lognormal(0, 0.8, self.items).cumsum())
        oldest, newest = shares[births.searchsorted([times - self.lifetime, times])]
        items = shares.searchsorted(rng.uniform(oldest, newest), "right") - 1
        doublings = np.log2(1 + (times - births[items]) / (HOUR / 2))
        logits += rng.normal(0, 0.3, self.items)[items]
        logits -= self.ageing * (doublings - doublings.mean())

        # Each user's moods change at a pace of their own.
        users = _skewed(rng, self.users, self.rows)
        lengths = self.mood_lasts * rng.uniform(0.5, 1.5, self.users)
        spells = (times / lengths[users] + rng.random(self.users)[users]).astype(int)
        logits += rng.normal(0, 0.3, self.users)[users]
        logits += self.moods * rng.normal(0, 1, (self.users, spells.max() + 1))[users, spells]

        rates = 1 / (1 + np.exp(-logits))
        clicks = rng.random(self.rows) < rates
        own = {"user": users, "item": items, "time": START + times, "click": clicks, "rate": rates}
        return pa.table(columns | own)

    def _times(self, rng):
        """Return ascending times, of which a day's peak has three times what its night has."""
        even = np.sort(rng.uniform(0, self.days, self.rows))
        return (DAY * (even + np.sin(2 * np.pi * even) / (4 * np.pi))).astype(np.int64)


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
    def of(cls, table, history=IDS, rate=1.0):
        return cls(*_losses(table, (), rate), _losses(table, history, rate)[1])

    @property
    def gap_closed(self):
        return (self.without - self.with_history) / (self.without - self.floor)

    @property
    def change(self):
        return self.with_history / self.without - 1


def _losses(table, history, rate):
    """Return the loss of the true rates, and that of what was served."""
    result = stream_ftrl.fit(settings(history, rate), table, label="click", time="time")
    columns = result.predictions
    served = ~np.isnan(columns["served_prediction"])
    true = table["rate"].to_numpy()[columns["row"][served]]
    predictions = np.array([true, columns["served_prediction"][served]])
    losses = -(true * np.log(predictions) + (1 - true) * np.log(1 - predictions))
    return np.average(losses, 1, columns["weight"][served]).tolist()
