"""Loss, calibration and volume for the commonest values of a feature."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from stream_ftrl.batches import Examples, Features, Floats
from stream_ftrl.config.events import FeatureSettings
from stream_ftrl.events.names import SliceNames
from stream_ftrl.metrics.quality import SliceQuality, losses

SHOWN, _NAMED, _TRACKED, _LONGEST_NAME = 20, 100, 5000, 100
_OVERALL, _RECENT = range(2)


class Slices:
    """Sums are exact unless a value was once rarer than `_TRACKED` others, and so forgotten."""

    def __init__(self, name: str, field: FeatureSettings, window: int) -> None:
        self._names, self._window = SliceNames(name, field), window
        self._keys = np.zeros(0, np.uint64)
        self._sums = np.zeros((2, 4, 0))  # of impressions, clicks, loss and predictions, by key
        self._values: dict[int, str] = {}

    def add(self, examples: Examples, features: Features, predictions: Floats) -> None:
        entries, rows = self._names.entries(features)
        entries, rows = entries[judged := ~np.isnan(predictions[rows])], rows[judged]
        labels, weights, predicted = (
            examples.labels[rows],
            examples.weights[rows],
            predictions[rows],
        )
        keys, places = np.unique(np.append(self._keys, features.keys[entries]), return_inverse=True)
        old, new = np.split(places, [len(self._keys)])
        sums = np.zeros((2, 4, len(keys)))
        sums[:, :, old] = self._sums
        sums[_RECENT] *= math.exp(-examples.size / self._window)
        for at, column in enumerate(
            np.broadcast_arrays(1, labels, losses(labels, predicted), predicted)
        ):
            sums[:, at] += np.bincount(new, weights * column, len(keys))
        self._keys, self._sums = keys, sums
        for place in np.intersect1d(self._commonest(_NAMED), new).tolist():
            if (key := int(keys[place])) not in self._values:
                record = examples.values.item(int(rows[np.argmax(new == place)]))
                self._values[key] = self._names.value_in(record, key)
        if len(keys) > 3 * _TRACKED:
            kept = self._commonest(_TRACKED)
            self._keys, self._sums = keys[kept], sums[:, :, kept]
            self._values = {
                key: self._values[key] for key in self._values.keys() & set(self._keys.tolist())
            }

    def overall(self) -> dict[str, SliceQuality]:
        return self._figures(_OVERALL, _NAMED, ())

    def recent(self, shifted: Collection[int]) -> dict[str, SliceQuality]:
        """Older examples fade, so that the sums cover about `window` of them."""
        return self._figures(_RECENT, SHOWN, shifted)

    def _figures(self, period: int, most: int, shifted: Collection[int]) -> dict[str, SliceQuality]:
        flagged = np.isin(self._keys, np.fromiter(shifted, np.uint64))
        order = np.argsort(-self._sums[period, 0], kind="stable")
        figures: dict[str, SliceQuality] = {}
        for place in order[(np.arange(len(order)) < most) | flagged[order]].tolist():
            shown, clicks, loss, predicted = self._sums[period, :, place].tolist()
            key = int(self._keys[place])
            value = self._values.get(key, "")
            if key not in self._values or len(value) > _LONGEST_NAME or value in figures:
                value = f"{value[:_LONGEST_NAME]}#{key:016x}"
            if shown:
                calibration = predicted / clicks if clicks else math.nan
                figures[value] = SliceQuality(
                    shown, clicks, loss / shown, calibration, bool(flagged[place])
                )
        return figures

    def _commonest(self, count: int) -> Any:
        return np.unique(np.argsort(-self._sums[:, 0], kind="stable")[:, :count])
