"""How the loss changes along the stream."""

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Floats
from stream_ftrl.evaluation.quality import losses

_STEPS = 64


class Curve:
    """Log loss by examples, in a bounded number of ever wider steps."""

    def __init__(self) -> None:
        self._sums = np.zeros((2, _STEPS))  # of weighted loss, and of weight
        self._width, self._seen = 64, 0

    def add(self, labels: Bools, weights: Floats, predictions: Floats) -> None:
        numbers = np.arange(self._seen, self._seen + len(labels))
        self._seen += len(labels)
        while self._seen > self._width * _STEPS:
            halved = self._sums.reshape(2, -1, 2).sum(axis=2)
            self._sums, self._width = np.pad(halved, ((0, 0), (0, _STEPS // 2))), 2 * self._width
        self._sums[0] += np.bincount(
            numbers // self._width, weights * losses(labels, predictions), _STEPS
        )
        self._sums[1] += np.bincount(numbers // self._width, weights, _STEPS)

    def blocks(self) -> NDArray[np.float64]:
        """The sums of loss and of weight in up to 32 stretches of the stream."""
        pairs: NDArray[np.float64] = self._sums.reshape(2, -1, 2).sum(axis=2)
        return pairs[:, pairs[1] > 0]

    def points(self) -> list[tuple[float, float]]:
        """Of whole steps alone: the last few examples would only add noise."""
        sums, weights = self._sums[:, : self._seen // self._width]
        return [((n + 1) * self._width, float(loss)) for n, loss in enumerate(sums / weights)]
