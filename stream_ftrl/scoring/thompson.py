"""Thompson sampling over a formula, and the chance that it chooses what it chose.

Each model adds one normal draw to each candidate's logit. Scores are then independent across
candidates, so a candidate is chosen with the chance that its score beats the count-th best of the
others. That is estimated by comparing each of its own draws with that bar in each of many rounds.
"""

from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Floats, Ints
from stream_ftrl.scoring.formula import Columns, Formula

_ROUNDS, _OWN_DRAWS = 256, 1024
_SHUFFLES = 2**20  # draws that are made once, since making them costs more than all the rest


class Contest(NamedTuple):
    """The candidates that can be chosen."""

    formula: Formula
    columns: Columns
    """The plain predictions, and the numbers."""
    deviations: dict[str, Floats]
    """Of each candidate's logit, by the name of a model that is unsure."""

    def take(self, rows: Ints) -> "Contest":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Contest(self.formula, columns, {n: d[rows] for n, d in self.deviations.items()})

    def scores(self, draws: Floats) -> NDArray[np.float64]:
        """By candidate and round, from standard normal draws by model, candidate and round."""
        columns = {name: column[:, None] for name, column in self.columns.items()}
        for (name, deviation), draw in zip(self.deviations.items(), draws, strict=True):
            # sigmoid(logit(p) + d) = p / (p + (1 - p) exp(-d)). The divisor is in float32 for
            # speed, and is exactly 1 where d is 0.
            chance, divisor = columns[name].astype(np.float32), draw * -deviation[:, None]
            with np.errstate(over="ignore"):
                np.exp(divisor, out=divisor)
            divisor *= 1 - chance
            divisor += chance
            columns[name] = columns[name] / divisor
        scores = self.formula(columns)
        scores[~np.isfinite(scores)] = -np.inf
        return scores


def best(scores: NDArray[np.float64], count: int) -> Ints:
    """Of equal scores, the earlier wins."""
    return np.argsort(-scores, axis=0, kind="stable")[:count]


def sample(contest: Contest, count: int, rng: np.random.Generator) -> tuple[Ints, list[float]]:
    """The chosen rows, best first, and the chance of each to be among the chosen."""
    models, size = len(contest.deviations), len(next(iter(contest.deviations.values())))
    chosen = best(contest.scores(rng.standard_normal((models, size, 1), np.float32))[:, 0], count)
    if count >= size:
        return chosen, [1.0] * size
    rounds = contest.scores(_stratified(models, size, _ROUNDS, rng))
    own = np.sort(contest.take(chosen).scores(_stratified(models, 1, _OWN_DRAWS, rng)))
    # The draw that won counts too, so that no estimate is 0.
    return chosen, ((_wins(rounds, chosen, own) + 1) / (_OWN_DRAWS + 1)).tolist()


def prepare() -> None:
    """Makes the draws now, which the first request would otherwise wait for."""
    for width in (_ROUNDS, _OWN_DRAWS):
        _shuffles(_SHUFFLES // width, width)


def _wins(
    rounds: NDArray[np.float64], chosen: Ints, own: NDArray[np.float64]
) -> NDArray[np.float64]:
    """For each chosen row: how many of its own sorted scores are chosen in the average round."""
    count, wins, holders = len(chosen), np.empty(len(chosen)), None
    ascending = np.sort(rounds.T.copy())
    last_in, first_out = ascending[:, -count], ascending[:, -count - 1]
    for at, row in enumerate(chosen):
        bars = np.where(rounds[row] >= last_in, first_out, last_in)
        beaten, reached = own[at].searchsorted(bars, "right"), own[at].searchsorted(bars, "left")
        if (beaten != reached).any():  # a tie goes by place, so it matters who sets the bar
            holders = best(rounds, count + 1)[-2:] if holders is None else holders
            is_in = (rounds[row] > last_in) | ((rounds[row] == last_in) & (row <= holders[0]))
            beaten = np.where(row < np.where(is_in, holders[1], holders[0]), reached, beaten)
        wins[at] = own.shape[1] - beaten.mean()
    return wins


def _stratified(models: int, size: int, width: int, rng: np.random.Generator) -> Floats:
    """For each model and candidate, the normal's quantiles in an order of their own."""
    shuffles = _shuffles(max(_SHUFFLES // width, 1 << (models * size).bit_length()), width)
    return shuffles[rng.choice(len(shuffles), (models, size), replace=False)]


@cache
def _shuffles(rows: int, width: int) -> Floats:
    quantiles = np.array([NormalDist().inv_cdf((at + 0.5) / width) for at in range(width)], "f4")
    return np.random.default_rng(0).permuted(np.tile(quantiles, (rows, 1)), axis=1)
