"""Importance weights, which make a sample stand for all the traffic."""

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import EXEMPT, Floats


def importance(draws: NDArray[np.float64], negative_rate: float) -> Floats:
    """1 for an exempt example, 1 / r for one that the rate r keeps, and 0 for one that it drops."""
    return np.where(draws == EXEMPT, 1, (draws < negative_rate) / negative_rate).astype(np.float32)
