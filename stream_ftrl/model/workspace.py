"""What the model's kernels are handed: the settings, a batch and room to work in."""

from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import NO_ROWS, Bools, Features, Floats, Ints, LabelledRows
from stream_ftrl.kernels import inline
from stream_ftrl.model.ftrl import Rates

LINEAR_WEIGHT = np.dtype([("w", "f4"), ("n", "f4")])
"""A feature's linear weight as it would be published, and the evidence behind it."""
PROBE = np.dtype(
    [("linear", "f8"), ("pairs", "f8"), ("interacting", "i8"), ("field", "u4"), ("wrong", "f4")]
)
"""A field's shares of an example, its number, and the log odds of the wrong label without it."""
SIMD_WIDTH = 8


class Hyperparameters(NamedTuple):
    """The settings as kernels see them."""

    bias: Rates
    linear: Rates
    factors: Rates
    deviation: float
    min_count: int
    """Examples that earn a feature its vector; 0 in a linear model."""
    dropout: float
    self_tuning: bool
    learns_to_forget: bool


class PredictionRequests(NamedTuple):
    """Rows that are predicted while others are learnt."""

    rows: LabelledRows
    turns: Ints
    """For each, how many of the others are learnt before it. They ascend."""

    @classmethod
    def at_once(cls, rows: LabelledRows) -> Self:
        return cls(rows, np.zeros(rows.size, np.int64))


NO_PREDICTION_REQUESTS = PredictionRequests.at_once(NO_ROWS)


class Predictions(NamedTuple):
    predictions: Floats
    linear: Any
    """A LINEAR_WEIGHT for each entry, as it was at its row's turn. Empty unless asked for."""

    @classmethod
    def room(cls, asked: Features, with_linear: bool = False) -> Self:
        linear = np.zeros(len(asked.keys) if with_linear else 0, LINEAR_WEIGHT)
        return cls(np.empty(asked.size, np.float32), linear)


class EvictionLimits(NamedTuple):
    """Learning stops for upkeep at this event time, or above this many bytes in use."""

    watermark: int
    used_bytes: int


class Scratch(NamedTuple):
    rows: NDArray[np.int32]
    """For each entry of the batch: its row, or ABSENT."""
    vectors: NDArray[np.int32]
    """For each entry of the batch: its vector's place, or ABSENT."""
    lately: Bools
    """For each entry of the batch: whether it may be a sibling's, as it was seen just now."""
    idle: Floats
    """For each entry of the batch: the seconds since it was last learnt."""
    terms: Any
    """For each entry of one example: what the prediction found and the update needs again."""
    shrinkages: Floats
    """For each vector of one example. Padded, so that SIMD leaves no few to be done singly."""
    probes: Any
    """A PROBE for each field of one example."""
    probed: Floats
    """For each row: the weight with which its fields are left out. Empty if no row's are."""
    left_out: NDArray[np.float64]
    """By the field's number: the loss added without it. Place 0 has the weight of all examples."""


Asking: TypeAlias = tuple[PredictionRequests, Scratch, Predictions]


class Centre(NamedTuple):
    """Answers are shifted so that the mean logit of the anchors is `level`, if there are any."""

    anchors: Asking
    level: float


@inline
def entries_of(features: Features, example: int) -> range:
    """Unsigned, which spares every array access a test for a negative index."""
    return range(np.uint64(features.starts[example]), np.uint64(features.starts[example + 1]))


@inline
def slots(count: int) -> range:
    """Unsigned too."""
    return range(np.uint64(0), np.uint64(count))
