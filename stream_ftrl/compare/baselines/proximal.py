"""The two relatives of FTRL that solve for an L1 penalty of lambda on every example.

Both get per-coordinate rates here, as in McMahan 2011, "Follow-the-Regularized-Leader and Mirror
Descent: Equivalence Theorems and L1 Regularization".
"""

from stream_ftrl.kernels import inline


@inline
def soft_threshold(value: float, threshold: float) -> float:
    return value - min(max(value, -threshold), threshold)


@inline
def fobos(weight: float, steps: int, rate: float, l1: float) -> float:
    """Forward-backward splitting (Duchi and Singer 2009). After each gradient step,

        w <- argmin_v (v - w)^2 / 2 + rate * lambda * |v| = soft_threshold(w, rate * lambda).

    Thresholds add up, so this takes `steps` of them at once.
    """
    return soft_threshold(weight, steps * rate * l1)


@inline
def rda(gradients: float, steps: int, rate: float, l1: float) -> float:
    """Regularised dual averaging (Xiao 2010). With G the sum of the gradients of t examples,

        w = argmin_v G * v + t * lambda * |v| + v^2 / (2 * rate)
          = -rate * soft_threshold(G, t * lambda).

    Its quadratic term is centred on zero, where FTRL-Proximal's follows the weights.
    """
    return -rate * soft_threshold(gradients, steps * l1)
