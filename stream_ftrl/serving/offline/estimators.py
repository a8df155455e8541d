"""The value of a new policy on a log, with an interval, and a verdict against the logged policy.

A shown item has a reward r, a predicted reward q, and the importance weight w: the new policy's
chance to show it there, over the logged propensity. The doubly robust estimate of a decision is

    the q that the new policy expects  +  the sum over the shown items of w (r - q)

(Dudik, Langford and Li 2011). It is unbiased whatever q is, provided that the logged policy could
have made each choice of the new one. Then w is 1 on average, so the weights show when it could not.

If a slate's log has only the chances of being among the chosen, w ignores the place. Each reward is
then also scaled by how much more the item's new place earns than its logged one.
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
    not_shown: int = 0
    """Chosen items that earn nothing, since the join has no impression of them."""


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


class _Terms(NamedTuple):
    """The parts of the estimate, for each decision."""

    weighted: Column
    """The sum of w r."""
    unchecked: Column
    """The expected q, less the sum of w q. It is 0 on average, unless the log lacks choices."""
    of_places: Column
    """What the items gain at their new places, where w is only that of being in the slate."""
    logged: Column


def estimate(log: Log) -> Estimate:
    """Return the estimate of a log in which the new policy shows something."""
    terms = _terms(log)
    support = _support(log, terms.unchecked)
    slack = _slack(terms.unchecked, support.missing, log.items.rewards)
    robust = terms.weighted + terms.unchecked
    weights = log.items.weights
    low, high = _interval(log, robust, terms.of_places, weights) + slack
    gain_low, gain_high = (
        _interval(log, robust - terms.logged, terms.of_places, weights - 1) + slack
    )

    reason = _doubt(support, is_clear=gain_low > 0 or gain_high < 0)
    value = float((robust + terms.of_places).mean())
    weighted = float((terms.weighted + terms.of_places).mean())
    logged = float(terms.logged.mean())
    return Estimate(
        verdict="cannot tell" if reason else "better" if gain_low > 0 else "worse",
        reason=reason,
        value=value,
        low=float(low),
        high=float(high),
        self_normalised=weighted / (support.coverage or math.nan),
        logged=logged,
        difference=value - logged,
        difference_low=float(gain_low),
        difference_high=float(gain_high),
        decisions=log.size,
        effective_sample_size=support.sample_size,
        coverage=support.coverage,
    )


def _terms(log: Log) -> _Terms:
    items = log.items
    expected, predicted = _best_prediction(log)
    weighted = items.weights * items.rewards
    return _Terms(
        weighted=log.sums(weighted),
        unchecked=expected - log.sums(items.weights * predicted),
        of_places=log.sums(weighted * (_place_ratios(items) - 1)),
        logged=log.sums(items.rewards),
    )


def _support(log: Log, unchecked: Column) -> _Support:
    """Judge by the weights. Where they fall short of 1 by chance, others make up for it.

    A few missing choices may hold much of what the model expects, so that is tested too.
    """
    weights = log.items.weights
    has_reward = log.items.rewards != 0
    shortfalls = log.requests.filled - log.sums(weights)
    can_be_chance = _effective_size(np.maximum(weights - 1, 0)) >= _FEW
    is_real = not can_be_chance or _is_positive(shortfalls) or _is_positive(unchecked)
    effective_items = _effective_size(weights)
    return _Support(
        coverage=float(weights.sum() / log.requests.filled.sum()),
        missing=float(shortfalls.mean()) if is_real and shortfalls.mean() > _ROUNDING else 0.0,
        is_overweight=_is_positive(-shortfalls),
        sample_size=effective_items / float(log.requests.counts.mean()),
        rewarded=max(_effective_size(weights[has_reward]), effective_items * has_reward.mean()),
    )


def _slack(unchecked: Column, missing: float, rewards: Column) -> Column:
    """Return how far each end of an interval must move, for what no logged reward has checked."""
    supposed = unchecked.mean()
    if missing:  # those choices may have earned anything from the least reward to the greatest
        ends = missing * np.array([min(rewards.min(), 0), rewards.max()]) - supposed
    else:  # some may still be missing, so the model is believed only as far as chance explains
        error = _standard_error(unchecked)
        ends = np.array([error, -error]) - supposed
    return np.array([min(ends[0], 0), max(ends[1], 0)])


def _interval(log: Log, terms: Column, of_places: Column, factors: Column) -> Column:
    """Return the 95% interval of a mean, whether or not places matter.

    Each reward is in the terms with a factor. Where rewards are few, their spread understates the
    error, so two more are supposed, as in the interval of Agresti and Coull.
    """
    reward = _typical(log.items.rewards) or 1
    one_more = _typical(factors) * reward / log.size
    ends = []
    for each in terms, terms + of_places:
        margin = _Z_95 * math.hypot(_standard_error(each), one_more, one_more) + _ROUNDING * reward
        ends += [each.mean() - margin, each.mean() + margin]
    return np.array([min(ends), max(ends)])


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
    predicted = np.bincount(items.places, items.predicted[:, 0]) + _ROUNDING
    effects = rewarded / (predicted + predicted.sum() / rewarded.sum())
    ratios: Column = effects[items.new_places] / effects[items.places]
    return ratios


def _standard_error(terms: Column) -> float:
    return float(terms.std() / math.sqrt(len(terms)))


def _is_positive(terms: Column) -> bool:
    """Return whether a mean is above 0 by more than chance."""
    return bool(terms.mean() > _Z_BEYOND_CHANCE * _standard_error(terms))


def _typical(values: Column) -> float:
    """Return the size of the values that make up most of their sum of squares."""
    squares = np.square(values)
    return float(np.average(np.abs(values), weights=squares)) if squares.any() else 0.0


def _effective_size(weights: Column) -> float:
    """Return Kish's effective sample size."""
    return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0
