"""Importance weights, which make a sample stand for all the traffic."""

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import EXEMPT, Floats


def importance(lots: NDArray[np.float64], negative_rate: float) -> Floats:
    """1 for an exempt example, 1 / r for one that the rate r keeps, and 0 for one that it drops."""
    return np.where(lots == EXEMPT, 1, (lots < negative_rate) / negative_rate).astype(np.float32)
