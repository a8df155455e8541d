"""The bias: an FTRL weight with no penalty, on top of the log odds of the first examples.

A bias that started at zero would predict one half, and while it fell every feature would learn to
pull that down. The log odds follow the examples until both labels are common enough to know them.
"""

import math
from typing import Any

import numpy as np

from stream_ftrl.kernels import inline
from stream_ftrl.model import ftrl
from stream_ftrl.model.ftrl import Rates

BIAS = np.dtype([(name, "<f8") for name in ("z", "root_n", "start", "clicked", "unclicked")])
ENOUGH = 100.0


@inline
def intercept(bias: Any, rates: Rates) -> float:
    return float(bias.start + ftrl.weight(bias, rates))


@inline
def update_bias(bias: Any, clicked: bool, weight: float, error: Any, rates: Rates) -> None:
    ftrl.update(bias, ftrl.weight(bias, rates), error, rates)
    if min(bias.clicked, bias.unclicked) < ENOUGH:
        bias.clicked += weight * clicked
        bias.unclicked += weight * (not clicked)
        bias.start = math.log((bias.clicked + 0.5) / (bias.unclicked + 0.5))
