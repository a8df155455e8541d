"""Ours beside the logged predictions, each example judged by the version served at its time.

An example gets its label a window and a grace after it was served. The versions since then wait in
the weights log, which is read that far behind, so only one of them is in memory.
"""

import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np

from stream_ftrl.batches import Examples, Floats
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.metrics.logged import LoggedComparison, LoggedPredictions
from stream_ftrl.serving.served_model import ServedModel
from stream_ftrl.snapshots.log import Log, backwards
from stream_ftrl.snapshots.weights.log import WeightsReader, manifest_in

log = logging.getLogger(__name__)

_MOST_WAITING = 16  # batches; more are left out, so that learning never waits for the comparison


class _Release(NamedTuple):
    since: int
    version: int
    offset: int


class ServedHistory:
    """What the weights log was serving, at times that only move forward."""

    def __init__(self, weights: Log) -> None:
        self._log = weights
        self._releases: list[_Release] = []
        self._looked_to, self._reader = 0, WeightsReader(weights)
        self._loaded: _Release | None = None
        self._model: ServedModel | None = None

    def predict(self, examples: Examples) -> Floats:
        """NaN where no version was served, or the log no longer tells which one was."""
        predictions, releases = np.full(examples.size, np.nan, np.float32), self._releases
        if not releases or releases[-1].since <= examples.watermarks.max():
            self._look_ahead(int(examples.watermarks.min()))
        times = np.maximum.accumulate(np.array([each.since for each in releases], np.int64))
        places = np.searchsorted(times, examples.watermarks, "right") - 1
        for place in np.unique(places[places >= 0]).tolist():
            release, *following = releases[place : place + 2]
            if following and following[0].version != release.version + 1:
                continue  # the next version is gone, so nothing says when this one ended
            if model := self._load(release):
                rows = np.flatnonzero(places == place)
                valid, parse_errors = model.predict(examples.values.take(rows))
                predictions[rows[parse_errors == 0]] = valid
        del releases[: max(places.max(), 0)]
        return predictions

    def _look_ahead(self, earliest: int) -> None:
        first, stop = self._log.bounds()
        if stop < self._looked_to:  # the topic was made again
            self._releases.clear()
            self._looked_to, self._reader = 0, WeightsReader(self._log)
        found = []
        for entry in backwards(self._log, max(first, self._looked_to), stop):
            if manifest := manifest_in(entry):
                # Where events are dated ahead, no version may judge what it has learnt.
                since = max(manifest.published_at, (manifest.clock or 0) + 1)
                found.append(_Release(since, manifest.version, entry.offset))
                if since <= earliest:
                    break
        self._releases += reversed(found)
        self._looked_to = stop

    def _load(self, release: _Release) -> ServedModel | None:
        if release != self._loaded:
            served = self._reader.poll(until=release.offset + 1)
            is_whole = served and served.manifest.version == release.version
            self._model = ServedModel(served.version) if served and is_whole else None
            self._loaded = release
        return self._model


class ServedComparison:
    """Judges on a thread of its own, since it reads Kafka and builds a scorer for each version."""

    def __init__(self, weights: Log, path: str, window: int) -> None:
        self._history, self._logged = ServedHistory(weights), LoggedPredictions(path, window)
        self._thread = ThreadPoolExecutor(1, "incumbent")
        self._waiting: deque[Future[None]] = deque()
        self._failing = False
        self._recent = self._logged.recent()
        self._summary = self._thread.submit(self._logged.recent)

    @classmethod
    def of(cls, settings: Settings, weights: Log) -> Self | None:
        path = settings.impressions.logged_prediction
        return cls(weights, path, settings.metrics.window) if path else None

    def observe(self, examples: Examples) -> None:
        while self._waiting and self._waiting[0].done():
            self._waiting.popleft().result()
        if examples.size and len(self._waiting) < _MOST_WAITING:
            self._waiting.append(self._thread.submit(self._judge, examples))

    def recent(self) -> LoggedComparison:
        """As of an earlier call, since it does not wait for the thread."""
        if self._summary.done():
            self._recent = self._summary.result()
            self._summary = self._thread.submit(self._logged.recent)
        return self._recent

    def wait(self) -> None:
        self._thread.submit(bool).result()  # jobs run in order

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
        self._failing = True  # the log is closed next, which is nothing to warn of

    def _judge(self, examples: Examples) -> None:
        try:
            ours = self._history.predict(examples)
        except StreamFtrlError as error:
            if not self._failing:
                log.warning("the comparison with the logged predictions pauses: %s", error)
            self._failing = True
            return
        self._failing = False
        self._logged.add(examples, ours)
