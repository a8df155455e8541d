"""A model that learns simulated traffic and offers its weights, with no join or broker."""

import time

import numpy as np

from stream_ftrl.batches import Blobs
from stream_ftrl.config.base import SECOND
from stream_ftrl.config.loading import build_settings
from stream_ftrl.join.audit import Evidence
from stream_ftrl.metrics.outcomes import JoinStats
from stream_ftrl.model.model import Model
from stream_ftrl.serving.predictor import Predictor
from stream_ftrl.snapshots.weights.log import WeightsReader
from stream_ftrl.tools.simulate.traffic import scramble
from stream_ftrl.trainer.gate.gate import QualityGate
from stream_ftrl.trainer.gating import GateState
from stream_ftrl.trainer.publisher import Publisher
from tests.snapshots.memory_log import MemoryLog
from tests.traffic import Traffic


class Rig:
    """Its traffic has 100 impressions a second, so 6,000 take a minute of event time."""

    def __init__(self, *overrides, period=None, **traffic):
        """With a `period`, the first field has the number of the period, as an hour does."""
        self._period = period
        self.settings = build_settings({"name": "rig", "features": {"*": "category"}}, overrides)
        self.log = MemoryLog()
        self.model = Model(self.settings.model)
        self.traffic = Traffic(6, **traffic)
        self.now = self.watermark = 0
        self.unmatched = []
        self._cursor = None
        self.publisher = Publisher(
            self.log, self.settings, time.monotonic, QualityGate, GateState()
        )

    def restart(self):
        gate = self.publisher.gate
        self.publisher = Publisher(self.log, self.settings, time.monotonic, QualityGate, gate.state)
        self.publisher.gate.restart(gate.memory())
        self.unmatched = []

    def step(self, size=5000, relabel=lambda labels: labels, covered=1.0, seconds=30, fresh=None):
        """Learn a batch and offer a version. Return why the gate is shut, if it is."""
        self.batch = batch = self.traffic.next(size)
        rows = batch.rows()._replace(labels=relabel(batch.labels))
        if self._period:
            numbers = (rows.watermarks // self._period).astype(np.uint64)
            rows.features.keys[rows.features.starts[:-1]] = scramble(numbers)
        self.features = rows.features
        self.watermark = int(rows.watermarks[-1])
        self.publisher.gate.observe(Blobs.blank(size), rows, self.model.learn(rows))
        self.unmatched.append((*rows.watermarks[[0, -1]], batch.labels.sum() * (1 - covered)))
        self.publisher.gate.observe_join(Evidence(JoinStats(), np.array(self.unmatched, float)))
        self.now += seconds * SECOND
        weights = self.model.weights(self._cursor if self.publisher.takes_changes else None)
        self.offer(weights, fresh)
        self._cursor = self.model.change_cursor()
        return self.publisher.stats().refusal

    def offer(self, weights, fresh=None):
        self.publisher.offer(weights, self.watermark, self.model.stats().examples, self.now, fresh)

    def warm(self):
        for _ in range(8):
            self.step()
        return self

    def served_over_true(self, rows=slice(None)):
        """Compare the served version with the truth, on the last batch."""
        served = Predictor(WeightsReader(self.log).poll().version.weights).predict(self.features)
        return served[rows].sum() / self.batch.probabilities[rows].sum()
