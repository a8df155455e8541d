"""Sparsity by truncation (Langford, Li and Zhang 2009, "Sparse Online Learning via Truncated
Gradient"). After the gradient step of every K-th example, each weight with |w| <= theta

    becomes 0                                            in simple truncation,
    becomes sign(w) * max(0, |w| - K * rate * lambda)    in truncated gradient.

A weight that is within theta stays so while its feature is absent, and its rate stands still.
All the truncations that it has missed can therefore be made at once, when it is next read.
"""

import math

from stream_ftrl.kernels import inline


@inline
def truncations(first: int, stop: int, period: int) -> int:
    """How many of the steps from `first` up to, and without, `stop` are multiples of K."""
    return (stop - 1) // period - (first - 1) // period


@inline
def simple_truncation(weight: float, times: int, theta: float) -> float:
    return 0.0 if times > 0 and abs(weight) <= theta else weight


@inline
def truncated_gradient(weight: float, times: int, gravity: float, theta: float) -> float:
    """`gravity` is the pull of one truncation, K * rate * lambda."""
    if abs(weight) > theta:
        return weight
    return math.copysign(max(0.0, abs(weight) - times * gravity), weight)
