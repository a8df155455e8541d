"""S, the chance that an example was confirmed within the fresh window, and so had an early label.

With `only_if`, an exact click was early with the chance S F, while an early label is a click with
the chance F p. Were S taken for a part of F, the layer would serve p / S. So S is learnt apart, by
a logistic regression on whether exact examples are found among the early ones. It has all of them
to learn from, and not only the clicks.
"""

from typing import Any

import numpy as np

from stream_ftrl.batches import Features
from stream_ftrl.kernels import inline
from stream_ftrl.model.logit import sigmoid

LEAST_REACH = 0.02
_WEIGHTS = 2**18
_WEIGHT = np.dtype([("w", "f4"), ("h", "f4")])
_PRIOR, _MOST_EVIDENCE, _LEAST_CURVATURE = 5.0, 200.0, 0.02


def blank_reach(only_if: bool) -> Any:
    """Hashed weights, and then a bias. Without `only_if` there are none, and S is 1."""
    return np.zeros(_WEIGHTS + 1 if only_if else 0, _WEIGHT)


@inline
def reach_of(weights: Any, features: Features, row: int) -> float:
    return max(_predict(weights, features, row), LEAST_REACH) if len(weights) else 1.0


@inline
def learn_reach(weights: Any, features: Features, row: int, found: float, weight: float) -> None:
    """One step of Newton's method. `found` is over 1 for a row that stands for unsampled ones."""
    first, stop = features.starts[row], features.starts[row + 1]
    reach, spread = _predict(weights, features, row), 0.0
    curvature = max(reach * (1 - reach), _LEAST_CURVATURE)
    for entry in range(first, stop + 1):
        at, x = _term(features, entry, stop)
        spread += x * x / (_PRIOR + weights[at].h)
    step = weight / (1 + curvature * spread)
    for entry in range(first, stop + 1):
        at, x = _term(features, entry, stop)
        own = weights[at]
        own.w += step * (found - reach) * x / (_PRIOR + own.h)
        own.h = min(own.h + step * curvature * x * x, _MOST_EVIDENCE)


@inline
def _predict(weights: Any, features: Features, row: int) -> float:
    logit, stop = 0.0, features.starts[row + 1]
    for entry in range(features.starts[row], stop + 1):
        at, x = _term(features, entry, stop)
        logit += weights[at].w * x
    return sigmoid(logit)


@inline
def _term(features: Features, entry: int, stop: int) -> tuple[int, float]:
    """The bias follows a row's last entry."""
    if entry == stop:
        return _WEIGHTS, 1.0
    return int(np.int64(features.keys[entry] % np.uint64(_WEIGHTS))), 1.0 * features.values[entry]
