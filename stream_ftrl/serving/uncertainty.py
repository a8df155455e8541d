"""How unsure a model is of a candidate, which sets the size of its draw in exploration.

The size of a draw comes from the candidate's explored fields. The weights give each value the
precision n that its examples lend to its log odds, and each field the spread s of its values. The
value then has the variance 1 / (1 / s^2 + 4 n), and a row's variance is the sum over its entries,
each times x^2.

So a newcomer's draws have their full size, and a well-known value's half of it. Full draws for all
spend more clicks on values that are known to be second best than they win back.
"""

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import NO_ROWS, Features
from stream_ftrl.events.features import field_id
from stream_ftrl.kernels import kernel
from stream_ftrl.snapshots.weights.file import Version
from stream_ftrl.snapshots.weights.rows import ABSENT, Indexed, find

_CONFIDENCE = 4  # the factor of n


class Uncertainty:
    """How unsure a version is of each row's logit, going by its explored fields."""

    def __init__(self, version: Version) -> None:
        self._precisions = Indexed.of(version.weights.evidence)
        self._spreads = {field_id(name): s for name, s in version.header.spreads.items()}
        self.explores = bool(self._spreads)

    def variances(self, features: Features) -> NDArray[np.float64]:
        total = np.zeros(features.size)
        for field, spread in self._spreads.items():
            _add_variances(features, field, spread, self._precisions, total)
        return total


def prepare_uncertainty() -> None:
    """Loads the kernel, which the first request would wait for."""
    _add_variances(NO_ROWS.features, 0, 1.0, Indexed.none(), np.zeros(0))


@kernel
def _add_variances(
    features: Features,
    field: int,
    spread: float,
    precisions: Indexed,
    total: NDArray[np.float64],
) -> None:
    for row in range(len(total)):
        for entry in range(features.starts[row], features.starts[row + 1]):
            if features.fields[entry] == field:
                at = find(precisions, features.keys[entry])
                known = 0.0 if at == ABSENT else precisions.values[at, 0]
                precision = 1 / spread**2 + _CONFIDENCE * known
                total[row] += features.values[entry] ** 2 / precision
