"""The two rates that relate early labels to exact ones, and whether early clicks are plausible.

F, the *early share*, is the usual share of clicks that come in the fresh window. It is early clicks
over exact clicks, in the stretches of time that both joins have labelled. Until there are some,
early clicks over the model's predicted clicks stand in.

S, the *reach*, is the chance that an example was confirmed within the fresh window, and so had an
early label. It is 1 without `only_if`. With it, an exact click was early with the chance S F, while
an early label is a click with the chance F p. Were S taken for a part of F, the layer would serve
p / S. So S is learnt apart, by a logistic regression on whether exact examples are found among the
early ones. It has all of them to learn from, and not only the clicks. An exact click then counts as
S in F, which is over 1 if what is confirmed early is clicked much more than the rest.
"""

import math
from typing import Any

import numpy as np

from stream_ftrl.batches import Features
from stream_ftrl.kernels import inline
from stream_ftrl.model.logit import sigmoid

STRETCHES = 256
"""They cover twice the time that an exact label takes."""
STRETCH = np.dtype([("number", "i8"), ("early", "i8"), ("doubted", "?")], align=True)
SHARE = np.dtype(
    [("width", "i8"), ("number", "i8"), ("clicks", "f8")]  # of the stretch being labelled
    + [(name, "f8") for name in ("most", "early", "exact", "seen", "predicted")]
    + [(name, "f8") for name in ("recent", "expected", "unaided")]
)
_FEWEST_CLICKS = 30
_STAND_IN_CLICKS = 200
_LONG = 20_000  # clicks that are remembered for F
_SHORT = 100  # and for what is plausible
_FEWER = 0.7
_MORE = 2.0
_SIGMAS = 4.0

LEAST_REACH = 0.02
_WEIGHTS = 2**18
_WEIGHT = np.dtype([("w", "f4"), ("h", "f4")])
_PRIOR_PRECISION = 5.0
_MOST_PRECISION = 200.0
_LEAST_CURVATURE = 0.02


@inline
def early_share(share: Any) -> float:
    """Return F, or 0 while it is not known."""
    if share.seen < _FEWEST_CLICKS:
        return 0.0
    stand_in = _STAND_IN_CLICKS * share.seen / share.predicted
    return float(min((share.early + stand_in) / (share.exact + _STAND_IN_CLICKS), share.most))


@inline
def is_implausible(share: Any) -> bool:
    """Lost clicks are judged by the model alone, since the layer soon expects them."""
    return _exceeds(share.unaided, share.recent, 1 / _FEWER) or _exceeds(
        share.recent, share.expected, _MORE
    )


@inline
def _exceeds(one: float, other: float, factor: float) -> bool:
    # Sums that decay have half the variance of counts.
    return one > factor * other and one - other > _SIGMAS * math.sqrt(one / 2)


@inline
def count_early(share: Any, stretches: Any, number: int, clicked: bool) -> None:
    """Count an early label in the stretch of this number."""
    stretch = stretches[number % STRETCHES]
    if stretch.number != number:
        stretch.number = number
        stretch.early = 0
        stretch.doubted = False
    stretch.early += clicked
    stretch.doubted |= is_implausible(share)


@inline
def compare_early(share: Any, clicked: bool, predicted: float, expected: float) -> None:
    """`predicted` clicks are the model's, and `expected` ones are early ones, with the layer."""
    if expected > 0:
        kept = math.exp(-(expected + clicked) / (2 * _SHORT))
        share.unaided = kept * share.unaided + early_share(share) * predicted
        share.recent = kept * share.recent + clicked
        share.expected = kept * share.expected + expected
    if not is_implausible(share):
        kept = 1 - clicked / _LONG
        share.seen = kept * share.seen + clicked
        share.predicted = kept * share.predicted + predicted


@inline
def is_comparable(share: Any, stretches: Any, number: int) -> bool:
    """Whether the stretch has early labels that can be set beside its exact ones."""
    stretch = stretches[number % STRETCHES]
    # A doubt that has passed was an outage. One that lasts is how clicks now come.
    return bool(stretch.number == number and (not stretch.doubted or is_implausible(share)))


@inline
def count_exact(share: Any, stretches: Any, number: int, clicks: float) -> None:
    """Count an exact label in the stretch of this number. The one before it is then complete."""
    if number > share.number:
        stretch = stretches[share.number % STRETCHES]
        if is_comparable(share, stretches, share.number):
            kept = math.exp(-share.clicks / (_STAND_IN_CLICKS if stretch.doubted else _LONG))
            share.early = kept * share.early + stretch.early
            share.exact = kept * share.exact + share.clicks
        share.number = number
        share.clicks = 0
    share.clicks += clicks


def blank_reach(only_if: bool) -> Any:
    """Return S's hashed weights, and then a bias. Without `only_if` there are none, and S is 1."""
    return np.zeros(_WEIGHTS + 1 if only_if else 0, _WEIGHT)


@inline
def reach_of(weights: Any, features: Features, row: int) -> float:
    """Return the row's S."""
    return max(_predict(weights, features, row), LEAST_REACH) if len(weights) else 1.0


@inline
def learn_reach(weights: Any, features: Features, row: int, found: float, weight: float) -> None:
    """One step of Newton's method. `found` is over 1 for a row that stands for unsampled ones."""
    first = features.starts[row]
    stop = features.starts[row + 1]
    reach = _predict(weights, features, row)
    spread = 0.0
    curvature = max(reach * (1 - reach), _LEAST_CURVATURE)
    for entry in range(first, stop + 1):
        at, x = _term(features, entry, stop)
        spread += x * x / (_PRIOR_PRECISION + weights[at].h)
    step = weight / (1 + curvature * spread)
    for entry in range(first, stop + 1):
        at, x = _term(features, entry, stop)
        own = weights[at]
        own.w += step * (found - reach) * x / (_PRIOR_PRECISION + own.h)
        own.h = min(own.h + step * curvature * x * x, _MOST_PRECISION)


@inline
def _predict(weights: Any, features: Features, row: int) -> float:
    logit = 0.0
    stop = features.starts[row + 1]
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
