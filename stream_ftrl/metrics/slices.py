"""Loss, calibration and volume for the commonest values of a feature.

A slice is the examples that have one value of the feature. Its sums are kept under the value's key,
which is a hash, for two periods: overall, and with a decay that leaves the recent examples. Only a
common key gets its text, which is read from an event that has it.
"""

import math
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Examples, Features, Floats, Ints
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.names import Names
from stream_ftrl.metrics.quality import SliceQuality, losses
from stream_ftrl.metrics.values import ALL, ValueCounter

SHOWN = 20  # values that get recent figures
NAMED = 100  # values that get their text, and overall figures
_TRACKED = 5000  # values of each period that are kept when the rare ones are forgotten
_MOST_KEYS = 3 * _TRACKED  # with more, the rare ones are forgotten

# The sums are by period, figure and key.
_PERIODS = _OVERALL, _RECENT = range(2)
_FIGURES = _IMPRESSIONS, _CLICKS, _LOSS, _PREDICTED = range(4)


class Slices:
    """Sums up the examples by their value of one feature.

    Sums are exact unless a value was once rarer than `_TRACKED` others, and so forgotten.
    """

    def __init__(self, name: str, spec: FeatureSpec, window: int) -> None:
        self._field = name
        self._names = Names(spec)
        self._window = window
        self._keys = np.zeros(0, np.uint64)  # ascending
        self._sums = _blank_sums(0)

    def add(self, examples: Examples, features: Features, predictions: Floats) -> None:
        """Add each example to the slices that it is in, unless its prediction is NaN."""
        entries, rows = self._names.entries(self._field, features)
        has_prediction = ~np.isnan(predictions[rows])
        rows = rows[has_prediction]
        key_indexes = self._track(features.keys[entries[has_prediction]])

        labels = examples.labels
        columns = np.broadcast_arrays(1, labels, losses(labels, predictions), predictions)
        counter = ValueCounter.of_entries(rows, key_indexes, examples.size, len(self._keys))
        self._sums[_RECENT] *= math.exp(-examples.size / self._window)
        self._sums += counter.sums(examples.weights * np.array(columns))[:, ALL + 1 :]

        self._name_commonest(examples, rows, key_indexes)
        if len(self._keys) > _MOST_KEYS:
            self._forget_rare()

    def overall(self) -> dict[str, SliceQuality]:
        """Return the figures of the commonest values, over all examples so far."""
        return self._figures(_OVERALL, NAMED, ())

    def recent(self, shifted: Collection[int], most: int = SHOWN) -> dict[str, SliceQuality]:
        """Return the recent figures of the `most` commonest values, and of the keys in `shifted`.

        Older examples decay, so that the sums cover about `window` of them.
        """
        return self._figures(_RECENT, most, shifted)

    def _track(self, keys: NDArray[np.uint64]) -> Ints:
        """Give each new key zeroed sums, and return the index of each of `keys`."""
        merged, indexes = np.unique(np.append(self._keys, keys), return_inverse=True)
        old, new = np.split(indexes, [len(self._keys)])
        sums = _blank_sums(len(merged))
        sums[:, :, old] = self._sums
        self._keys = merged
        self._sums = sums
        return new

    def _name_commonest(self, examples: Examples, rows: Ints, key_indexes: Ints) -> None:
        """Read the text of each common key that has none yet, from the first row that has it."""
        for index in np.intersect1d(self._commonest(NAMED), key_indexes).tolist():
            key = int(self._keys[index])
            if not self._names.knows(key):
                row = int(rows[np.argmax(key_indexes == index)])
                self._names.learn_value(self._field, key, examples.values.item(row))

    def _forget_rare(self) -> None:
        kept = self._commonest(_TRACKED)
        self._keys = self._keys[kept]
        self._sums = self._sums[:, :, kept]
        self._names.keep_only(set(self._keys.tolist()))

    def _commonest(self, count: int) -> Ints:
        """Return the indexes of the keys that are among the `count` commonest of either period."""
        return np.unique(np.argsort(-self._sums[:, _IMPRESSIONS], kind="stable")[:, :count])

    def _figures(self, period: int, most: int, shifted: Collection[int]) -> dict[str, SliceQuality]:
        """Return the figures of the `most` commonest values and of `shifted`, commonest first."""
        flagged = np.isin(self._keys, np.fromiter(shifted, np.uint64))
        order = np.argsort(-self._sums[period, _IMPRESSIONS], kind="stable")
        wanted = (np.arange(len(order)) < most) | flagged[order]
        figures: dict[str, SliceQuality] = {}
        for index in order[wanted].tolist():
            impressions, clicks, loss, predicted = self._sums[period, :, index].tolist()
            key = int(self._keys[index])
            value = self._names.label(key).value
            if value in figures:
                value += f"#{key:016x}"  # the key keeps it unique
            if impressions:
                figures[value] = SliceQuality(
                    impressions=impressions,
                    clicks=clicks,
                    log_loss=loss / impressions,
                    calibration=predicted / clicks if clicks else math.nan,
                    shifted=bool(flagged[index]),
                )
        return figures


def _blank_sums(keys: int) -> NDArray[np.float64]:
    return np.zeros((len(_PERIODS), len(_FIGURES), keys))
