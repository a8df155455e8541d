"""The sample by which a long pass judges what it would have served, and how sure its figures are.

It is a stratified sample. Clicks and other examples are counted apart, and so are those at the
first place and elsewhere. So a rare kind stays whole while a common one is thinned. The first
examples of each kind are all taken. After those, one is taken from each block of `stride`
consecutive ones, and stands for the whole block. Strides grow as the pass goes on.

Which one is taken follows from a hash of the block's number. So the sample is a function of the
log, and cannot fall in step with the items of a slate.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Floats, Ints
from stream_ftrl.kernels import inline, kernel, mix64
from stream_ftrl.metrics.quality import Quality, add_example, blank_totals, quality_of

FIGURES = "log_loss", "auc", "normalized_entropy", "calibration"
"""Those that get an interval."""

_WHOLE = 2**18  # examples of each kind. A multiple of every stride.
_FIRST_STRIDE = 4
_LONGEST_STRIDE = 32
_GROUPS = 16
_QUANTILE = 2.131  # of Student's t, at 97.5% and with one degree of freedom less than groups


class Estimate(NamedTuple):
    """The quality of some examples, as far as the judged ones tell it."""

    examples: int
    quality: Quality
    """Its own counts are of the judged examples."""
    intervals: dict[str, tuple[float, float]]
    """For each of FIGURES: a 95% interval for what all the examples would give."""

    @property
    def is_sampled(self) -> bool:
        return self.quality.examples != self.examples


class Sampler:
    """Chooses the examples of a stream that are to be judged. With `takes_all`, that is each."""

    def __init__(self, takes_all: bool = False) -> None:
        self._whole = 2**62 if takes_all else _WHOLE
        self._counts = np.zeros((2, 2), np.int64)
        """By whether they stood at the first place, and by label."""

    @property
    def examples_at_first(self) -> int:
        """How many of the examples so far stood at the first place."""
        return int(self._counts[1].sum())

    def strides(self, labels: Bools, at_first: Bools) -> Ints:
        """Return how many examples each of the next ones stands for, or 0 if it is passed over."""
        strides = np.empty(len(labels), np.int64)
        _choose(labels, at_first, self._whole, self._counts, strides)
        return strides


@kernel
def _choose(labels: Bools, at_first: Bools, whole: int, counts: Ints, strides: Ints) -> None:
    for example in range(len(labels)):
        place = int(at_first[example])
        label = int(labels[example])
        number = counts[place, label]
        counts[place, label] += 1
        stride = _stride(number, whole)
        block = number & -stride
        chosen = block + (np.int64(mix64(np.uint64(block))) & (stride - 1))
        strides[example] = stride if number == chosen else 0


@inline
def _stride(number: int, whole: int) -> int:
    """Return the stride at this example of its kind. It doubles whenever their number has."""
    if number < whole:
        return 1
    stride = _FIRST_STRIDE
    while stride < _LONGEST_STRIDE and number >= 2 * whole * (stride // _FIRST_STRIDE):
        stride *= 2
    return stride


class SampleEvaluator:
    """Keeps totals of a sample's examples.

    Those that stand for others go to the groups in turn, so that the groups are similar samples.
    The intervals are the jackknife's, which leaves out each group in turn.
    """

    def __init__(self) -> None:
        # Group 0 has the examples that stand for themselves.
        sums, histogram = blank_totals()
        self._sums = np.zeros((1 + _GROUPS, *sums.shape))
        self._histograms = np.zeros((1 + _GROUPS, *histogram.shape))
        self._assigned = np.zeros(2, np.int64)
        """By label."""

    def add(
        self, labels: Bools, weights: Floats, predictions: Floats, strides: Ints | None = None
    ) -> None:
        if strides is None:
            strides = np.ones(len(labels), np.int64)
        if not len(labels) == len(weights) == len(predictions) == len(strides):
            raise ValueError("every example needs one label, weight, prediction and stride")
        _assign(labels, weights, predictions, strides, self._assigned, self._sums, self._histograms)

    def overall(self) -> Quality:
        """Return the quality of the examples that the sample stands for."""
        return self._quality(np.ones(1 + _GROUPS))

    def estimate(self, examples: int) -> Estimate:
        """Return that quality with its intervals. The sample was drawn from so many `examples`."""
        quality = self.overall()
        replicates = [self._without(group) for group in range(1, 1 + _GROUPS)]
        intervals = {}
        for name in FIGURES:
            figure = getattr(quality, name)
            deviations = [getattr(replicate, name) - figure for replicate in replicates]
            margin = _QUANTILE * math.sqrt((_GROUPS - 1) * np.var(deviations))
            intervals[name] = figure - margin, figure + margin
        return Estimate(examples, quality, intervals)

    def _without(self, group: int) -> Quality:
        """Return the quality if the other groups stand for this one."""
        factors = np.full(1 + _GROUPS, _GROUPS / (_GROUPS - 1))
        factors[0] = 1
        factors[group] = 0
        return self._quality(factors)

    def _quality(self, factors: NDArray[np.float64]) -> Quality:
        """Return the quality with the totals of each group multiplied by its factor."""
        sums = np.einsum("g,gs->s", factors, self._sums)
        return quality_of(sums, np.einsum("g,glb->lb", factors, self._histograms))


@kernel
def _assign(
    labels: Bools,
    weights: Floats,
    predictions: Floats,
    strides: Ints,
    assigned: Ints,
    sums: NDArray[np.float64],
    histograms: NDArray[np.float64],
) -> None:
    """Add each example to the totals of its group."""
    for example in range(len(labels)):
        clicked = labels[example]
        group = 0
        if strides[example] > 1:
            group = 1 + assigned[int(clicked)] % _GROUPS
            assigned[int(clicked)] += 1
        weight = weights[example] * strides[example]
        add_example(clicked, weight, predictions[example], sums[group], histograms[group])
