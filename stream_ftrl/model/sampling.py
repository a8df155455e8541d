"""Learning from sampled negatives, by the log-odds correction.

A sampled negative has the importance weight W = 1 / r. A gradient W times as large would make the
step overshoot, and to damp it alone would raise every prediction. So the model follows the
likelihood of the labels given that their examples were kept. Among those, a
prediction p is a click with the chance

    q = W p / (1 + (W - 1) p),    whose log odds are those of p, plus log W

and the slope of the log loss is q - label, which is never beyond 1. That equals

    importance weight * (p - label) / (1 + (W - 1) p)

The divisor is the same for both labels, so the true rate is still where the steps cancel, and the
weights need no correction when they are served. This form also holds for the negatives of a
clicked request, which are kept at weight 1. Without sampling the divisor is 1.
"""

from typing import Any

from stream_ftrl.batches import EXEMPT, LabelledRows
from stream_ftrl.kernels import inline

_RECENT = 256  # negatives


@inline
def step_weight(counts: Any, rows: LabelledRows, example: int, p: float) -> float:
    """Return what the example's p - label is multiplied by. `counts` is the table's record.

    W is the mean weight of recent sampled negatives. An exempt example does not tell W, and the
    rows of a table may have any weights: by an example's own, the divisor would differ by label.
    """
    weight = rows.weights[example]
    if rows.draws[example] != EXEMPT:
        mean = counts.left_out + 1
        counts.left_out = mean + (weight - mean) / (_RECENT if counts.left_out else 1) - 1
    return float(weight / (1 + counts.left_out * p))
