"""Online gradient descent: w <- w - rate * g, with one rate for all or one for each coordinate.

Count-thresholded descent (OGD-Count in McMahan et al. 2013) holds a weight at zero until its
feature has been seen more than k times, and then descends as usual.
"""

import math

from stream_ftrl.kernels import inline


@inline
def global_rate(alpha: float, beta: float, step: int) -> float:
    """alpha / (beta + sqrt(t)) at the t-th example (Zinkevich 2003)."""
    return alpha / (beta + math.sqrt(step))


@inline
def coordinate_rate(alpha: float, beta: float, squares: float) -> float:
    """alpha / (beta + sqrt(n)), where n sums the coordinate's squared gradients, the latest too.

    This is equation 2 of McMahan et al. 2013, and the rate that FTRL uses.
    """
    return alpha / (beta + math.sqrt(squares))
