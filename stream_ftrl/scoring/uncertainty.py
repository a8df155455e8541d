"""How unsure a version is of each row's logit, going by its explored fields.

A value with the evidence n, in a field whose values have the spread s, has the variance
1 / (1 / s^2 + 4 n). A row's variance is the sum over its entries, each times x^2.

So a newcomer's draws have their full size, and a well-known value's half of it. Full draws for all
spend more clicks on values that are known to be second best than they win back.
"""

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Features
from stream_ftrl.events.features import field_id
from stream_ftrl.weights.file import Version

_CONFIDENCE = 4


class Uncertainty:
    def __init__(self, version: Version) -> None:
        self._evidence = version.weights.evidence
        self._spreads = {field_id(name): s for name, s in version.header.spreads.items()}
        self.explores = bool(self._spreads)

    def variances(self, features: Features) -> NDArray[np.float64]:
        total = np.zeros(features.size)
        for field, spread in self._spreads.items():
            entries, rows = features.of_field(field)
            evidence = self._evidence.look_up(features.keys[entries])[:, 0]
            each = features.values[entries] ** 2 / (spread**-2 + _CONFIDENCE * evidence)
            total += np.bincount(rows, each, features.size)
        return total
