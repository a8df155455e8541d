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
_FEW = 10  # effective items, below which their spread says little
_ROUNDING = 1e-9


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


class _Support(NamedTuple):
    """How much a log can say of the new policy's choices."""

    coverage: float
    missing: float
    """The new policy's choices for a decision that the log could not have made, or else 0."""
    is_overweight: bool
    """Whether the weights are larger than true propensities could make them."""
    sample_size: float
    rewarded: float
    """The effective number of items with a reward: those seen, or else those to be expected."""


def estimate(log: Log) -> Estimate:
    """Return the estimate of a log in which the new policy shows something."""
    weights = log.items.weights
    rewards = log.items.rewards
    expected, predicted = _best_prediction(log)
    unchecked = expected - log.sums(weights * predicted)  # 0 on average, if the log lacks nothing
    weighted = log.sums(weights * rewards)
    of_places = log.sums(weights * rewards * (_place_ratios(log.items) - 1))
    logged = log.sums(rewards)

    # A missing choice may have earned anything from the least reward to the greatest.
    support = _support(log)
    slack = np.zeros(2)
    if support.missing:
        possible = support.missing * np.array([min(rewards.min(), 0), rewards.max()])
        slack = np.clip(possible - unchecked.mean(), [-np.inf, 0], [0, np.inf])

    def interval(terms: Column, factors: Column) -> list[float]:
        """Bound a mean in which each reward has a factor, whether or not places matter."""
        one_more = _typical(factors) * (_typical(rewards) or 1) / log.size
        ends = [*_interval(terms, one_more), *_interval(terms + of_places, one_more)]
        return [float(min(ends) + slack[0]), float(max(ends) + slack[1])]

    value = float((unchecked + weighted + of_places).mean())
    low, high = interval(unchecked + weighted, weights)
    gain_low, gain_high = interval(unchecked + weighted - logged, weights - 1)
    reason = _doubt(support, is_clear=gain_low > 0 or gain_high < 0)
    return Estimate(
        verdict="cannot tell" if reason else "better" if gain_low > 0 else "worse",
        reason=reason,
        value=value,
        low=low,
        high=high,
        self_normalised=float((weighted + of_places).mean()) / (support.coverage or math.nan),
        logged=float(logged.mean()),
        difference=value - float(logged.mean()),
        difference_low=gain_low,
        difference_high=gain_high,
        decisions=log.size,
        effective_sample_size=support.sample_size,
        coverage=support.coverage,
    )


def _support(log: Log) -> _Support:
    """Judge by the weights. Where they fall short of 1 by chance, others make up for it."""
    weights = log.items.weights
    has_reward = log.items.rewards != 0
    shortfalls = log.requests.filled - log.sums(weights)
    chance = _Z_BEYOND_CHANCE * shortfalls.std() / math.sqrt(log.size)
    can_be_chance = _effective_size(np.maximum(weights - 1, 0)) >= _FEW
    is_missing = shortfalls.mean() > (chance if can_be_chance else 0) + _ROUNDING
    effective_items = _effective_size(weights)
    return _Support(
        coverage=float(weights.sum() / log.requests.filled.sum()),
        missing=float(shortfalls.mean()) if is_missing else 0.0,
        is_overweight=bool(shortfalls.mean() < -chance - _ROUNDING),
        sample_size=effective_items / float(log.requests.counts.mean()),
        rewarded=max(_effective_size(weights[has_reward]), effective_items * has_reward.mean()),
    )


def _doubt(support: _Support, is_clear: bool) -> str | None:
    """Return why there is no verdict, if there is none. `is_clear` goes by the interval alone."""
    hardly_holds = "the log hardly holds the new policy's choices"
    lacks = f"{100 * (1 - support.coverage):.3g}%"
    if support.missing and support.coverage < _LEAST_COVERAGE:
        return f"{hardly_holds}: it lacks {lacks} of them"
    if support.sample_size < _LEAST_SAMPLE:
        return f"{hardly_holds}: its effective sample size is {support.sample_size:.0f}"
    if support.is_overweight and support.coverage > 1 / _LEAST_COVERAGE:
        return f"the propensities are too low: the weights average {support.coverage:.2f}, not 1"
    if support.rewarded < _FEW:
        return "too few of the new policy's choices in the log have a reward"
    if is_clear:
        return None
    if support.missing:
        return f"the log lacks {lacks} of the new policy's choices, so the difference may be 0"
    return "the interval of the difference includes 0"


def _best_prediction(log: Log) -> tuple[Column, Column]:
    """Return q for the decisions and the items: the model or the score that fits the rewards best.

    Rewards that are not clicks have a unit of their own, so each is first scaled to them.
    """
    predicted = log.items.predicted
    rewards = log.items.rewards
    scales = np.ones(predicted.shape[1])
    if not np.isin(rewards, (0, 1)).all():
        squares = np.square(predicted).sum(axis=0)
        scales = (predicted * rewards[:, None]).sum(axis=0) / np.where(squares, squares, 1)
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


def _interval(terms: Column, one_more: float) -> tuple[float, float]:
    """Return the 95% interval of a mean, which one more reward would move by `one_more`.

    Where rewards are few, their spread understates the error. So two more are supposed, as in the
    interval of Agresti and Coull.
    """
    margin = _Z_95 * math.sqrt(terms.var() / len(terms) + 2 * one_more**2)
    return terms.mean() - margin, terms.mean() + margin


def _typical(values: Column) -> float:
    """Return the size of the values that make up most of their sum of squares."""
    squares = np.square(values)
    return float(np.average(np.abs(values), weights=squares)) if squares.any() else 0.0


def _effective_size(weights: Column) -> float:
    """Return Kish's effective sample size."""
    return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0
