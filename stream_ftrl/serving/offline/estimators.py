"""The value of a new policy on a log, with an interval, and a verdict against the logged policy.

A shown item has a reward r, a predicted reward q, and the importance weight w: the new policy's
chance to show it there, over the logged propensity. The doubly robust estimate of a decision is

    the q that the new policy expects  +  the sum over the shown items of w (r - q)

(Dudik, Langford and Li 2011). It is unbiased whatever q is, provided that the logged policy could
have made each choice of the new one. Then w is 1 on average, so the weights show when it could not.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Hashes, Ints

Column: TypeAlias = NDArray[np.float64]

_Z_95 = 1.96
_Z_BEYOND_CHANCE = 3.5
_LEAST_COVERAGE = 0.8
_LEAST_SAMPLE = 100  # effective decisions
_LEAST_REWARDED = 10  # effective items with a reward


class Requests(NamedTuple):
    """One row for each decision."""

    times: Ints
    counts: Ints
    """How many items the logged policy showed."""
    filled: Ints
    """How many the new policy would show. It is fewer if it cannot score enough candidates."""
    predicted: Column
    """What the new policy expects, with a column for each model and one for the score."""


class Items(NamedTuple):
    """One row for each shown item, in the order of their decisions."""

    ids: Hashes
    weights: Column
    predicted: Column
    """With the same columns as for requests."""
    places: Ints
    new_places: Ints
    """Where the new policy would put it, if its weight is only that of being in the slate."""
    rewards: Column


class Log(NamedTuple):
    """Logged decisions beside what a new policy would have done."""

    requests: Requests
    items: Items

    @classmethod
    def joined(cls, parts: Sequence["Log"]) -> Self:
        requests, items = zip(*parts, strict=True)
        return cls(
            Requests(*map(np.concatenate, zip(*requests, strict=True))),
            Items(*map(np.concatenate, zip(*items, strict=True))),
        )

    @property
    def size(self) -> int:
        return len(self.requests.counts)

    def take(self, decisions: Bools) -> "Log":
        items = decisions.repeat(self.requests.counts)
        return Log(
            Requests._make(column[decisions] for column in self.requests),
            Items._make(column[items] for column in self.items),
        )

    def sums(self, of_items: Column | Bools) -> Column:
        """Return the sum over each decision's items."""
        decisions = np.arange(self.size).repeat(self.requests.counts)
        return np.bincount(decisions, of_items, self.size).astype(np.float64)


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What a chooser would have earned. Each figure is a reward for a decision, or else NaN."""

    verdict: str
    """Against the logged policy: `better`, `worse` or `cannot tell`."""
    reason: str | None
    """Why it cannot tell."""
    value: float = math.nan
    """The doubly robust estimate. `low` and `high` bound its 95% interval."""
    low: float = math.nan
    high: float = math.nan
    self_normalised: float = math.nan
    """A second estimate, from the weights and the rewards alone."""
    logged: float = math.nan
    """What the logged policy earned."""
    difference: float = math.nan
    """`value` minus `logged`, with a paired 95% interval."""
    difference_low: float = math.nan
    difference_high: float = math.nan
    decisions: int = 0
    """How many the estimate is of."""
    effective_sample_size: float = 0.0
    """How many decisions of the chooser itself would say as much."""
    coverage: float = math.nan
    """The mean weight: about the share of the chooser's choices that the log could have made."""
    malformed: int = 0
    errors: tuple[str, ...] = ()
    """For each cause of a malformed decision: how many have it, and the first of them."""
    already_learnt: int = 0
    """Decisions that are left out, since a model has learnt up to their `timestamp`."""
    unlabelled: int = 0
    """Decisions that are left out, since the join has no labels for their time."""


class _Interval(NamedTuple):
    low: float
    high: float


def estimate(log: Log) -> Estimate:
    """Return the estimate of a log in which the new policy shows something."""
    items = log.items
    expected, predicted = _best_prediction(log)
    terms = expected + log.sums(items.weights * (items.rewards - predicted))
    moves = log.sums(items.weights * items.rewards * (_place_ratios(items) - 1))
    logged = log.sums(items.rewards)

    # How much of the new policy the log lacks, and what the model has supposed of that part.
    shortfalls = log.requests.filled - log.sums(items.weights)
    is_partial = _exceeds_zero(shortfalls)
    unknown = _Interval(0.0, 0.0)
    if is_partial:
        supposed = (expected - log.sums(items.weights * predicted)).mean()
        possible = shortfalls.mean() * np.array([items.rewards.min(), items.rewards.max()])
        unknown = _Interval(min(min(possible[0], 0) - supposed, 0), max(possible[1] - supposed, 0))

    def interval(of_decisions: Column, factors: Column) -> _Interval:
        """Bound a mean in which each reward has a factor, whether or not places matter."""
        one_more = _typical(factors) * _typical(items.rewards) / log.size
        ends = [_interval(each, one_more) for each in (of_decisions, of_decisions + moves)]
        return _Interval(np.min(ends) + unknown.low, np.max(ends) + unknown.high)

    value = float((terms + moves).mean())
    bounds = interval(terms, items.weights)
    gain = interval(terms - logged, items.weights - 1)
    coverage = float(items.weights.sum() / log.requests.filled.sum())
    sample = _effective_size(items.weights) / log.requests.counts.mean()
    rewarded = max(
        _effective_size(items.weights) * np.mean(items.rewards != 0),
        _effective_size(items.weights[items.rewards != 0]),
    )

    reason = None
    if sample < _LEAST_SAMPLE or (is_partial and coverage < _LEAST_COVERAGE):
        reason = _hardly_held(coverage if is_partial else None, sample)
    elif _exceeds_zero(-shortfalls) and coverage > 1 / _LEAST_COVERAGE:
        reason = f"the propensities are too low: the weights average {coverage:.2f}, and not 1"
    elif rewarded < _LEAST_REWARDED:
        reason = "too few of the new policy's choices in the log have a reward"
    elif gain.low <= 0 <= gain.high:
        reason = "the interval of the difference includes 0"
        if is_partial:
            reason += f", and the log lacks {1 - coverage:.1%} of the new policy's choices"
    weighted = float(items.weights @ items.rewards + moves.sum())
    return Estimate(
        verdict="cannot tell" if reason else "better" if gain.low > 0 else "worse",
        reason=reason,
        value=value,
        low=float(bounds.low),
        high=float(bounds.high),
        self_normalised=weighted / log.size / coverage if coverage else math.nan,
        logged=float(logged.mean()),
        difference=value - float(logged.mean()),
        difference_low=float(gain.low),
        difference_high=float(gain.high),
        decisions=log.size,
        effective_sample_size=float(sample),
        coverage=coverage,
    )


def _hardly_held(coverage: float | None, sample: float) -> str:
    if coverage is None:
        return f"the log hardly holds the new policy's choices: it is worth {sample:.0f} decisions"
    return f"the log hardly holds the new policy's choices: it lacks {1 - coverage:.0%} of them"


def _best_prediction(log: Log) -> tuple[Column, Column]:
    """Return q for the decisions and the items: the model or the score that fits the rewards best.

    Rewards that are not clicks have a unit of their own, so each is first scaled to them.
    """
    predicted = log.items.predicted
    rewards = log.items.rewards
    scales = np.ones(predicted.shape[1])
    if not np.isin(rewards, (0, 1)).all():
        squares = np.square(predicted).sum(axis=0)
        scales = rewards @ predicted / np.where(squares, squares, 1)
    column = np.square(scales * predicted - rewards[:, None]).sum(axis=0).argmin()
    return scales[column] * log.requests.predicted[:, column], scales[column] * predicted[:, column]


def _place_ratios(items: Items) -> Column:
    """Return by what factor each item's reward would change at its new place.

    A place's effect is its rewards over its predictions, with one more reward so that none is 0.
    """
    rewarded = np.bincount(items.places, items.rewards != 0) + 1
    predicted = np.bincount(items.places, items.predicted[:, 0])
    effects = rewarded / (predicted + predicted.sum() / rewarded.sum())
    ratios: Column = effects[items.new_places] / effects[items.places]
    return ratios


def _interval(terms: Column, one_more: float) -> _Interval:
    """Return the 95% interval of a mean, which one more reward would move by `one_more`.

    Where rewards are few, their spread understates the error. So two more are supposed, as in the
    interval of Agresti and Coull.
    """
    margin = _Z_95 * math.sqrt(terms.var() / len(terms) + 2 * one_more**2)
    return _Interval(terms.mean() - margin, terms.mean() + margin)


def _exceeds_zero(terms: Column) -> bool:
    """Return whether a mean is above 0 by more than chance, and more than rounding."""
    return bool(terms.mean() > _Z_BEYOND_CHANCE * terms.std() / math.sqrt(len(terms)) + 1e-9)


def _typical(values: Column) -> float:
    """Return the size of the values that make up most of their sum of squares."""
    squares = np.square(values)
    return float(squares @ np.abs(values) / squares.sum()) if squares.any() else 0.0


def _effective_size(weights: Column) -> float:
    """Return Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0
