"""Served loss of rows whose click delays are known, with both joins done by arithmetic."""

import time
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Features, LabelledRows
from stream_ftrl.config.loading import build_settings
from stream_ftrl.evaluation.quality import evaluate
from tests.evaluation.serving import serve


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
        labels = self.labels & (self.delays <= window)
        draws = np.random.default_rng(0).random(len(labels))
        weights = np.where(labels, 1, (draws < rate) / rate).astype(np.float32)
        requests = np.zeros(len(labels), np.uint64)
        rows = LabelledRows(self.features, labels, weights, self.times, requests, draws)
        for start in range(0, len(labels), size):
            yield rows.take(start + np.flatnonzero(weights[start : start + size]))


class Served(NamedTuple):
    """Of the last two thirds, against the true labels."""

    loss: float
    calibration: float
    predictions: np.ndarray
    cpu: float


def served(log, *overrides, size=20_000):
    settings = build_settings({"name": "m", "features": {"*": "category"}}, overrides)
    rate, started = settings.sampling.negative_rate, time.process_time()
    early = log.rows(settings.fresh.window, rate, size) if settings.fresh.enabled else None
    predictions = serve(settings, log.rows(settings.join.window, rate, size), early)
    cpu = time.process_time() - started
    [truth] = log.rows(np.inf, rate, len(log.labels))
    quality = evaluate(*(each[len(each) // 3 :] for each in (*truth[1:3], predictions)))
    return Served(quality.log_loss, quality.calibration, predictions, cpu)
