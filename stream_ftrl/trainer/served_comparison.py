"""Compares the logged predictions with ours, by the version that was served at each one's time.

An example gets its label a window and a grace after it was served. The versions since then wait in
the weights log, which is read that far behind, so only one of them is in memory.
"""

import logging
from functools import partial
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Blobs, Bools, Examples, Floats
from stream_ftrl.config.settings import Settings
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.features import FeatureSpec, absence_key
from stream_ftrl.metrics.logged import LoggedComparison, LoggedPredictions
from stream_ftrl.serving.served_model import ServedModel
from stream_ftrl.snapshots.log import Log, backwards
from stream_ftrl.snapshots.weights.log import WeightsReader, manifest_in
from stream_ftrl.threads import Stage
from stream_ftrl.trainer.positions import PlaceReader, declared_positions

log = logging.getLogger(__name__)

_MOST_WAITING = 16  # batches; more are left out, so that learning never waits for the comparison


class _Release(NamedTuple):
    since: int
    version: int
    offset: int


class ServedHistory:
    """What the weights log was serving, at times that only move forward."""

    def __init__(self, weights: Log, settings: Settings) -> None:
        self._log = weights
        self._places = PlaceReader(FeatureSpec.of(settings), declared_positions(settings))
        self._releases: list[_Release] = []
        self._looked_to, self._reader = 0, WeightsReader(weights)
        self._loaded: _Release | None = None
        self._model: ServedModel | None = None

    def predict(self, examples: Examples) -> Floats:
        """Predict each example by the version of its time, as an ad server had it predicted.

        That is NaN if the version is unknown, or if the example did not stand at its first place.
        """
        predictions = np.full(examples.size, np.nan, np.float32)
        releases = self._releases
        if not releases or releases[-1].since <= examples.watermarks.max():
            self._look_ahead(int(examples.watermarks.min()))
        times = np.maximum.accumulate(np.array([each.since for each in releases], np.int64))
        numbers = np.searchsorted(times, examples.watermarks, "right") - 1
        for number in np.unique(numbers[numbers >= 0]).tolist():
            release, *following = releases[number : number + 2]
            if following and following[0].version != release.version + 1:
                continue  # the next version is gone, so nothing says when this one ended
            if model := self._load(release):
                rows = np.flatnonzero(numbers == number)
                rows = rows[self._at_first(examples.values.take(rows), model)]
                predictions[rows], _ = model.predict(examples.values.take(rows))
        del releases[: max(numbers.max(), 0)]
        return predictions

    def _at_first(self, events: Blobs, model: ServedModel) -> Bools:
        """Return which events stood where a version scores a request without positions."""
        at_first = np.ones(events.size, np.bool_)
        for name, places in self._places.read(events).items():
            at_first &= places == np.uint64(model.header.first_places.get(name, absence_key(name)))
        return at_first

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

    def __init__(self, weights: Log, path: str, settings: Settings) -> None:
        self._history = ServedHistory(weights, settings)
        self._logged = LoggedPredictions(path, settings.metrics.window)
        self._judging = Stage("comparison")
        self._failing = False
        self._recent = self._logged.recent()
        self._summary = self._judging.submit(self._logged.recent)

    def observe(self, examples: Examples) -> None:
        """Have a batch judged, unless too many wait."""
        self._judging.collect()
        if examples.size and self._judging.backlog < _MOST_WAITING:
            self._judging.submit(partial(self._judge, examples))

    def recent(self) -> LoggedComparison:
        """Return the comparison as of an earlier call, so as not to wait for the thread."""
        self._judging.collect()
        if self._summary.done():
            self._recent = self._summary.result()
            self._summary = self._judging.submit(self._logged.recent)
        return self._recent

    def wait(self) -> None:
        self._judging.wait()

    def close(self) -> None:
        self._judging.close(wait=False)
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
