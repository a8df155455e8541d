"""A model as serving sees it."""

from typing import NamedTuple

from stream_ftrl.batches import Floats, Hashes


class Weights(NamedTuple):
    """The non-zero weights, in no particular order."""

    bias: float
    linear_keys: Hashes
    linear: Floats
    factor_keys: Hashes
    factors: Floats
    """One row for each of `factor_keys`, one column for each factor."""
