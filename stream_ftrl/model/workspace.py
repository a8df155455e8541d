"""What the model's kernels are handed: the settings, the rows, and buffers to work in.

A kernel cannot make an array, so its caller allocates all of these.
"""

from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import NO_ROWS, Features, Floats, Ints, LabelledRows
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.kernels import inline
from stream_ftrl.model.clock import longest_step
from stream_ftrl.model.ftrl import Rates

SIMD_WIDTH = 8

LINEAR_WEIGHT = np.dtype([("w", "f4"), ("n", "f4")])
"""A feature's linear weight as it would be published, and the sum of its squared gradients."""

GUESSES = 128
"""How many guessed rows are kept. It is a power of two, and more than lookup runs ahead."""

_LOOKUP = np.dtype(
    [
        ("row", "i4"),  # in the table, or ABSENT
        ("vector", "i4"),  # its index in `Store.vectors`, or ABSENT
        ("idle_seconds", "f4"),  # since its feature was last learnt
        ("tunes", "?"),  # whether it may give its field hypergradients
    ],
    align=True,
)

GROUP_SIZE = 16
_GROUP_COLUMNS = (
    *("x", "w", "root_n", "w_trace", "n_trace"),  # of the entry and its row
    *("a", "decay"),  # its field's scale, and its decay rate times its idle seconds
    *("step_of_z", "new_root_n", "new_w_trace", "new_n_trace"),  # what the step gives
    *("scale_hypergradient", "decay_hypergradient"),
)
LINEAR_GROUP = np.dtype([(name, "f4", (GROUP_SIZE,)) for name in _GROUP_COLUMNS])
"""The linear weights of some entries, as SIMD vectors, so that their steps are taken at once.

No step overwrites its inputs, so an unused element never drifts into numbers that are slow.
"""

_ABLATION = np.dtype(
    [
        ("linear", "f8"),  # the field's part of the linear sum
        ("pairs", "f8"),  # the sum over the pairs that the field is in
        ("interacting", "i8"),  # how many of its entries interact
        ("field", "u4"),  # its number in the tuner
        ("wrong", "f4"),  # the log odds of the wrong label without the field, and later the odds
    ]
)


@cache
def _term_dtype(factors: int) -> np.dtype[np.void]:
    """Return the record for what a prediction derives of a vector, and the update needs again."""
    return np.dtype(
        [
            ("v", "f4", (max(factors, 1),)),
            ("x", "f4"),  # the entry's value, times its field's scale c
            ("hypergradient", "f4"),  # of c
            ("vector", "u4"),  # its index in `Store.vectors`
            ("field", "u1"),
            ("tunes", "?"),  # whether the vector may give its field a hypergradient
        ],
        align=True,
    )


class Hyperparameters(NamedTuple):
    """The settings as kernels see them."""

    bias: Rates
    linear: Rates
    factors: Rates
    deviation: float
    """The standard deviation of a new vector's random start."""
    min_count: int
    """Examples that earn a feature its vector; 0 in a linear model."""
    dropout: float
    self_tuning: bool
    learns_decay: bool
    """Whether each field learns its own half-life."""
    longest_step: int
    """Of the model's clock."""

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        interactions = settings.interactions
        return cls(
            bias=Rates.of(settings.linear.model_copy(update={"l1": 0, "l2": 0})),
            linear=Rates.of(settings.linear),
            factors=Rates.of(interactions),
            deviation=interactions.deviation,
            min_count=interactions.min_count if settings.factors else 0,
            dropout=interactions.dropout,
            self_tuning=settings.self_tuning,
            learns_decay=settings.half_life == "auto",
            longest_step=longest_step(settings.expiry),
        )


class EvictionLimits(NamedTuple):
    """Learning pauses for expiry at this time of its clock, and for eviction above these bytes."""

    clock: int
    used_bytes: int


class PredictionRequests(NamedTuple):
    """Rows that are predicted while others are learnt."""

    rows: LabelledRows
    turns: Ints
    """For each, how many of the others are learnt before it. They ascend."""

    @classmethod
    def at_once(cls, rows: LabelledRows) -> Self:
        """Request all the rows before any other is learnt."""
        return cls(rows, np.zeros(rows.size, np.int64))


NO_PREDICTION_REQUESTS = PredictionRequests.at_once(NO_ROWS)


class Predictions(NamedTuple):
    """The results of `PredictionRequests`."""

    predictions: Floats
    """The chance of a click, for each row."""
    linear: Any
    """A LINEAR_WEIGHT for each entry, as it was at its row's turn. Empty unless asked for."""

    @classmethod
    def empty(cls, features: Features, with_linear: bool = False) -> Self:
        """Return buffers for a kernel to fill."""
        linear = np.zeros(len(features.keys) if with_linear else 0, LINEAR_WEIGHT)
        return cls(np.empty(features.size, np.float32), linear)


class Scratch(NamedTuple):
    """The buffers in which a kernel works on one batch."""

    guesses: NDArray[np.int32]
    """The likely rows of the next entries of the batch, as a ring."""
    lookups: Any
    """For each entry of one example: a _LOOKUP."""
    terms: Any
    """For each vector of one example: a record of `_term_dtype`."""
    groups: Any
    """For each GROUP_SIZE entries of one example: a LINEAR_GROUP."""
    shrinkages: Floats
    """For each vector of one example. Padded, so that SIMD leaves no few to be done singly."""
    ablations: Any
    """For each field of one example: an _ABLATION."""
    ablation_weights: Floats
    """For each row: the weight with which its fields are left out. Empty if no row's are."""
    added_loss: NDArray[np.float64]
    """By the field's number: the loss added without it. Element 0 sums the ablation weights."""

    @classmethod
    def of(
        cls,
        features: Features,
        factors: int,
        ablation_weights: Floats,
        added_loss: NDArray[np.float64],
    ) -> Self:
        """Allocate for these rows. `added_loss` is the model's own array, which outlives them."""
        if len(ablation_weights) not in (0, features.size):
            raise ValueError("every row needs one ablation weight")
        longest_row = np.diff(features.starts).max(initial=0)
        return cls(
            guesses=np.zeros(GUESSES, np.int32),
            lookups=np.zeros(longest_row, _LOOKUP),
            terms=np.empty(longest_row, _term_dtype(factors)),
            groups=np.zeros(longest_row // GROUP_SIZE + 1, LINEAR_GROUP),
            shrinkages=np.zeros(longest_row + SIMD_WIDTH, np.float32),
            ablations=np.empty(longest_row, _ABLATION),
            ablation_weights=ablation_weights,
            added_loss=added_loss,
        )


class ToLearn(NamedTuple):
    """Rows to be learnt, with their buffers."""

    rows: LabelledRows
    scratch: Scratch
    progressive: Floats
    """Is filled with the prediction for each row just before it is learnt."""


class ToPredict(NamedTuple):
    """Rows to be predicted, with their buffers."""

    requests: PredictionRequests
    scratch: Scratch
    results: Predictions


@inline
def unsigned_range(count: int) -> range:
    """Return `range(count)` as unsigned numbers, which saves each access a test for a negative."""
    return range(np.uint64(0), np.uint64(count))


@inline
def place_in_groups(i: int) -> tuple[np.uint64, np.uint64]:
    """Return the number of the group that has an example's i-th entry, and its index there."""
    size = np.uint64(GROUP_SIZE)
    return np.uint64(i) // size, np.uint64(i) % size


@inline
def entries_of(features: Features, example: int) -> range:
    """Return the example's entries, also as unsigned numbers."""
    return range(np.uint64(features.starts[example]), np.uint64(features.starts[example + 1]))
