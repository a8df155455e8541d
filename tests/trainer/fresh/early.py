"""Served loss of rows whose click delays are known, with both joins done by arithmetic."""

import time
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import EXEMPT, EarlyLabels, Features, LabelledRows
from stream_ftrl.config.base import MINUTE, SECOND
from stream_ftrl.config.loading import build_settings
from stream_ftrl.join.rules import importance
from stream_ftrl.metrics.quality import evaluate
from tests.tools.serving import serve
from tests.traffic import Traffic

THIRTYFOLD = SECOND * np.array([45, 10, 300, 15, 205, 21, 141, 31, 96, 66])
"""Mean delays of ten campaigns. A launch takes the first, whose early share is the usual one."""


class Log(NamedTuple):
    features: Features
    labels: np.ndarray
    times: np.ndarray
    delays: np.ndarray

    @classmethod
    def simulated(cls, traffic, events):
        batch, delays = traffic.next(events, clicks_before=2**62), np.zeros(events)
        clicked, at = batch.arrivals
        delays[clicked] = at - batch.times[clicked]
        return cls(batch.features(), batch.labels, batch.times, delays)

    def rows(self, window, rate, size):
        requests = np.zeros(len(self.labels), np.uint64)
        labels, weights, draws = self._labelled(window, rate)
        rows = LabelledRows(self.features, labels, weights, self.times, requests, draws)
        return map(rows.take, self._kept(window, rate, size))

    def early_labels(self, short_window, window, rate, size):
        """For each batch of `rows`."""
        return map(self._labelled(short_window, rate).take, self._kept(window, rate, size))

    def _labelled(self, window, rate):
        labels = self.labels & (self.delays <= window)
        draws = np.where(labels, EXEMPT, np.random.default_rng(0).random(len(labels)))
        return EarlyLabels(labels, importance(draws, rate), draws)

    def _kept(self, window, rate, size):
        weights = self._labelled(window, rate).weights
        for start in range(0, len(weights), size):
            yield start + np.flatnonzero(weights[start : start + size])


class Served(NamedTuple):
    """Of the last two thirds, against the true labels."""

    loss: float
    calibration: float
    predictions: np.ndarray
    cpu: float


def served(log, *overrides, size=20_000):
    settings = build_settings({"name": "m", "features": {"*": "category"}}, overrides)
    rate, started = settings.sampling.negative_rate, time.process_time()
    batching = settings.join.window, rate, size
    early = log.early_labels(settings.fresh.window, *batching) if settings.fresh.enabled else None
    predictions = serve(settings, log.rows(*batching), early)
    cpu = time.process_time() - started
    [truth] = log.rows(np.inf, rate, len(log.labels))
    quality = evaluate(*(each[len(each) // 3 :] for each in (*truth[1:3], predictions)))
    return Served(quality.log_loss, quality.calibration, predictions, cpu)


class Campaigns:
    """Ten simulated campaigns at one click rate, whose delays differ thirtyfold."""

    def __init__(self, minutes, **traffic):
        traffic = {"fields": 4, "mean_delays": THIRTYFOLD} | traffic
        events = minutes * 60 * traffic.setdefault("events_per_second", 100)
        self.log = Log.simulated(Traffic(**traffic), events)
        self.batch = Traffic(**traffic).next(events)

    def ratios(self, predictions, rows, span):
        """The served rate of these rows over their true one, in each span of time."""
        spans = (self.log.times[rows] - self.log.times[rows][0]) // span
        truth = self.batch.probabilities[rows]
        return np.bincount(spans, predictions[rows]) / np.bincount(spans, truth)

    def worst_error(self, predictions, span=MINUTE):
        """Of any campaign in any such span of the last two thirds."""
        codes, first = self.batch.codes[-1], len(predictions) // 3
        rows = (first + np.flatnonzero(codes[first:] == code) for code in np.unique(codes))
        return max(np.abs(self.ratios(predictions, own, span) - 1).max() for own in rows)

    def seconds_to_find(self, predictions, launch=0):
        """Until the new campaign is served within a fifth of its rate."""
        ratios = self.ratios(predictions, self.batch.of_launch(launch), 5 * SECOND)
        return 5 * (1 + min(np.flatnonzero(np.abs(ratios - 1) < 0.2), default=np.inf))
