"""A closed loop without Kafka, a minute at a time: only what is chosen is shown, and learnt.

The learner, the fresh layer, the published weights and their uncertainty are the product's. A
minute's requests are chosen together, since a `Chooser` call for each would take hours.
"""

from collections import deque
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import EXEMPT, Features, LabelledRows
from stream_ftrl.config.base import MINUTE
from stream_ftrl.config.loading import build_settings
from stream_ftrl.events.features import field_id
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.serving.uncertainty import Uncertainty
from stream_ftrl.snapshots.weights.file import Header, Version
from stream_ftrl.snapshots.weights.sorted_weights import SortedWeights
from stream_ftrl.trainer.fresh.corrections import Corrections, Fitness
from stream_ftrl.trainer.learner import Learner

SITES, SPREAD, START = 6, 0.5, 1_700_000_000_000
FIELDS = np.array([field_id("ad"), field_id("site")], np.uint32)


class Minute(NamedTuple):
    shown: np.ndarray
    """The ad of each request."""
    expected_clicks: float
    best_clicks: float


def features(ads, sites):
    size, keys = len(ads), np.stack([ads, sites], 1).ravel()
    ones = np.ones(2 * size, np.float32)
    return Features(np.arange(0, 2 * size + 1, 2), keys, ones, ones > 0, np.tile(FIELDS, size))


class Market:
    """`policy` is `explore`, `plain` or `random`, which picks at random in 10% of the requests."""

    def __init__(self, policy, ads, click_rate, negative_rate=1.0, seed=0):
        """`click_rate` is that of a good ad."""
        fields = {"ad": {"explore": True}, "site": "category"}
        self.settings = build_settings(
            {"name": "x", "features": fields, "sampling": {"negative_rate": negative_rate}}
        )
        self.policy, self.minutes = policy, 0
        self.learner, self.layer = Learner(self.settings), Corrections(self.settings.lag)
        self.world, self._traffic, self._draws = np.random.default_rng(seed).spawn(3)
        self._sites = self.world.bit_generator.random_raw(SITES)
        mean_logit = np.log(click_rate / (1 - click_rate)) - 1.5 * SPREAD
        self._site_logits = self.world.normal(mean_logit, 0.4, SITES)
        self.keys, self.effects, self._delays = np.zeros(ads, np.uint64), *np.zeros((2, ads))
        self.replace(np.arange(ads))
        self._exact = deque()

    def replace(self, ads, effects=None):
        self.keys[ads] = self.world.bit_generator.random_raw(len(ads))
        self.effects[ads] = self.world.normal(0, SPREAD, len(ads)) if effects is None else effects
        self._delays[ads] = np.exp(self.world.uniform(np.log(10), np.log(120), len(ads)))

    def version(self):
        weights = self.learner.weights(self.layer)
        rows = SortedWeights.of(weights)
        if self.layer.fitness is Fitness.ON:
            rows = rows.with_corrections(*self.layer.of(self.learner.model))
        return Version(Header.of(self.settings, 1, 0, 0, 0).describing(weights), rows)

    def minute(self, requests, offered):
        rng, ads = self._traffic, len(self.keys)
        sites = rng.integers(0, SITES, requests)
        candidates = (rng.integers(0, ads, (requests, 1)) + rng.permutation(ads)[:offered]) % ads
        shown = candidates[np.arange(requests), self._choose(sites, candidates)]
        rates, best = (
            1 / (1 + np.exp(-self._site_logits[sites] - effects))
            for effects in (self.effects[shown], self.effects[candidates].max(1))
        )
        delays = np.where(
            rng.random(requests) < rates, rng.exponential(self._delays[shown]), np.inf
        )
        self._learn(features(self.keys[shown], self._sites[sites]), 1000 * delays)
        return Minute(shown, rates.sum(), best.sum())

    def _choose(self, sites, candidates):
        version, rng, ads = self.version(), self._draws, len(self.keys)
        table = features(np.tile(self.keys, SITES), self._sites.repeat(ads))
        p = Predictor(version.weights).predict(table).reshape(SITES, ads)
        deviations = np.sqrt(Uncertainty(version).variances(table.first(ads)))
        sizes = deviations[candidates] if self.policy == "explore" else 1e-9  # this breaks ties
        logits = np.log(p / (1 - p))[sites[:, None], candidates]
        best = (logits + sizes * rng.standard_normal(candidates.shape, np.float32)).argmax(1)
        at_random = rng.random(len(best)) < 0.1 * (self.policy == "random")
        return np.where(at_random, rng.integers(0, candidates.shape[1], len(best)), best)

    def _learn(self, shown, delays):
        settings, size, rate = self.settings, shown.size, self.settings.sampling.negative_rate
        watermarks = START + self.minutes * MINUTE + np.arange(size) * MINUTE // size
        requests, draws = self._traffic.bit_generator.random_raw(size), self._traffic.random(size)

        def labelled(window):
            labels = delays < window
            weights = np.where(labels, 1, 1 / rate).astype(np.float32)
            columns = labels, weights, watermarks, requests, np.where(labels, EXEMPT, draws)
            return LabelledRows(shown, *columns).take(np.flatnonzero(labels | (draws < rate)))

        self._exact.append(labelled(settings.join.window))
        if len(self._exact) > settings.lag // MINUTE:
            rows = self._exact.popleft()
            self.learner.evaluator.add(rows.labels, rows.weights, self.learner.model.learn(rows))
            self.layer.learn_exact(rows)
        early = labelled(settings.fresh.window)
        self.layer.learn_early(early, self.learner.model.predict_with_linear(early))
        self.minutes += 1


def share_of_best(policy, click_rate, negative_rate, seed, hours=5, requests=3000):
    """After the first hour. Each of 300 ads lasts four hours on average, and 40 are on offer."""
    market, minutes = Market(policy, 300, click_rate, negative_rate, seed), []
    for _ in range(60 * hours):
        market.replace(np.flatnonzero(market.world.random(300) < 1 / 240))
        minutes.append(market.minute(requests, 40)[1:])
    earned, possible = np.sum(minutes[60:], axis=0)
    return earned / possible


def launch(policy, times_best, negative_rate=1.0, seed=0, minutes=30, requests=3000):
    """A newcomer replaces the worst of 30 old ads. Returns its share of each minute's traffic."""
    market = Market(policy, 30, 0.05, negative_rate, seed)
    for _ in range(90):
        market.minute(requests, 30)
    ad = market.effects.argmin()
    market.replace([ad], market.effects.max() + np.log(times_best))
    return np.array([np.mean(market.minute(requests, 30).shown == ad) for _ in range(minutes)])
