"""Thompson sampling over a formula, and the chance that it chooses what it chose.

Each model adds one normal draw to each candidate's logit. Scores are then independent across
candidates, so a candidate is chosen with the chance that its score beats the count-th best of the
others. That is estimated by comparing each of its own draws with that bar in each of many rounds.

The size of a draw comes from the candidate's explored fields. The weights give each value the
precision n that its examples lend to its log odds, and each field the spread s of its values. The
value then has the variance 1 / (1 / s^2 + 4 n), and a row's variance is the sum over its entries,
each times x^2.

So a newcomer's draws have their full size, and a well-known value's half of it. Full draws for all
spend more clicks on values that are known to be second best than they win back.
"""

from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import NO_ROWS, Features, Floats, Ints
from stream_ftrl.events.features import field_id
from stream_ftrl.kernels import inline, kernel
from stream_ftrl.serving.formula import Columns, Formula
from stream_ftrl.snapshots.weights.file import Version
from stream_ftrl.snapshots.weights.rows import ABSENT, Indexed, find

_CONFIDENCE = 4  # the factor of n
_OWN_DRAWS = 1024
_SHUFFLES = 2**17  # draws that are made once, since making them costs more than all the rest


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


class Candidates(NamedTuple):
    """The candidates that can be chosen."""

    formula: Formula
    columns: Columns
    """The plain predictions, and the numbers."""
    deviations: dict[str, Floats]
    """Of each candidate's logit, by the name of a model that is unsure."""

    def take(self, rows: Ints) -> "Candidates":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Candidates(self.formula, columns, {n: d[rows] for n, d in self.deviations.items()})

    def scores(self, draws: Floats) -> NDArray[np.float64]:
        """By candidate and round, from standard normal draws by model, candidate and round."""
        columns = {name: column[:, None] for name, column in self.columns.items()}
        for (name, deviation), draw in zip(self.deviations.items(), draws, strict=True):
            shrinks, drawn = draw * -deviation[:, None], np.empty((len(deviation), draw.shape[1]))
            with np.errstate(over="ignore"):
                np.exp(shrinks, out=shrinks)  # in float32, which is several times as fast
            _move(self.columns[name], shrinks, drawn)
            columns[name] = drawn
        scores = self.formula(columns)
        _demote_undefined(scores.reshape(-1))
        return scores


@kernel
def _move(chances: NDArray[np.float64], shrinks: Floats, drawn: NDArray[np.float64]) -> None:
    """sigmoid(logit(p) + d) = p / (p + (1 - p) exp(-d)), which is exactly p where d is 0."""
    for row, chance in enumerate(chances):
        for at in range(drawn.shape[1]):
            drawn[row, at] = chance / (chance + (1 - chance) * shrinks[row, at])


@kernel
def _demote_undefined(scores: NDArray[np.float64]) -> None:
    for at in range(len(scores)):
        scores[at] = scores[at] if abs(scores[at]) < np.inf else -np.inf


def best(scores: NDArray[np.float64], count: int) -> Ints:
    """Of equal scores, the earlier wins."""
    return np.argsort(-scores, kind="stable")[:count]


def sample(
    candidates: Candidates, count: int, rng: np.random.Generator
) -> tuple[Ints, list[float]]:
    """The chosen rows, best first, and the chance of each to be among the chosen."""
    models, size = len(candidates.deviations), len(next(iter(candidates.deviations.values())))
    draws = rng.standard_normal((models, size, 1), np.float32)
    chosen = best(candidates.scores(draws)[:, 0], count)
    if count >= size:
        return chosen, [1.0] * size
    turns = 256 if size <= 60 else 64  # the bar that many candidates set varies less
    rounds = candidates.scores(_stratified(models, size, turns, rng))
    own = np.sort(candidates.take(chosen).scores(_stratified(models, 1, _OWN_DRAWS, rng)))
    wins, heaps = np.zeros(count, np.int64), np.empty((turns, count + 1), np.int64)
    _find_leaders(rounds, heaps, np.empty(turns))
    _count_wins(rounds, heaps, chosen, own, wins)
    # The draw that won counts too, so that no estimate is 0.
    return chosen, ((wins / turns + 1) / (_OWN_DRAWS + 1)).tolist()


def prepare_sampling() -> None:
    """Loads the kernels and makes the draws, which the first request would wait for."""
    for size in (2, 100):
        columns, deviations = {"p": np.full(size, 0.5)}, {"p": np.ones(size, np.float32)}
        sample(Candidates(Formula(None, ["p"]), columns, deviations), 1, np.random.default_rng(0))


@inline
def _beats(score: float, row: int, other_score: float, other: int) -> bool:
    return score > other_score or (score == other_score and row < other)


@inline
def _is_worse(scores: NDArray[np.float64], row: int, other: int) -> bool:
    return _beats(scores[other], other, scores[row], row)


@inline
def _sink(scores: NDArray[np.float64], heap: Ints, at: int, row: int) -> None:
    """Puts the row at this index of a heap whose root is its worst, or as far below as it must."""
    while 2 * at + 1 < len(heap):
        child = 2 * at + 1
        if child + 1 < len(heap) and _is_worse(scores, heap[child + 1], heap[child]):
            child += 1
        if _is_worse(scores, row, heap[child]):
            break
        heap[at], at = heap[child], child
    heap[at] = row


@kernel
def _find_leaders(rounds: NDArray[np.float64], heaps: Ints, bars: NDArray[np.float64]) -> None:
    """Fills each round's heap with its best rows: the chosen, and at the root the next one."""
    for turn in range(len(heaps)):
        for row in range(heaps.shape[1] - 1, -1, -1):
            _sink(rounds[:, turn], heaps[turn], row, row)
        bars[turn] = rounds[heaps[turn, 0], turn]
    for row in range(heaps.shape[1], len(rounds)):
        for turn in range(len(heaps)):
            if rounds[row, turn] > bars[turn]:
                _sink(rounds[:, turn], heaps[turn], 0, row)
                bars[turn] = rounds[heaps[turn, 0], turn]


@kernel
def _count_wins(
    rounds: NDArray[np.float64], heaps: Ints, chosen: Ints, own: NDArray[np.float64], wins: Ints
) -> None:
    """For each chosen row, over all rounds: how many of its own sorted scores would be chosen."""
    for turn in range(len(heaps)):
        scores, first_out, last_in = rounds[:, turn], heaps[turn, 0], heaps[turn, 1]
        if heaps.shape[1] > 2 and _is_worse(scores, heaps[turn, 2], last_in):
            last_in = heaps[turn, 2]
        for at, row in enumerate(chosen):
            rival = first_out if _is_worse(scores, first_out, row) else last_in
            low, high = 0, own.shape[1]
            while low < high:
                middle = (low + high) // 2
                if _beats(own[at, middle], row, scores[rival], rival):
                    high = middle
                else:
                    low = middle + 1
            wins[at] += own.shape[1] - low


def _stratified(models: int, size: int, width: int, rng: np.random.Generator) -> Floats:
    """For each model and candidate, the normal's quantiles in an order of their own."""
    shuffles = _shuffles(max(_SHUFFLES // width, 1 << (models * size).bit_length()), width)
    return shuffles[rng.choice(len(shuffles), (models, size), replace=False)]


@cache
def _shuffles(rows: int, width: int) -> Floats:
    quantiles = np.array([NormalDist().inv_cdf((at + 0.5) / width) for at in range(width)], "f4")
    return np.random.default_rng(0).permuted(np.tile(quantiles, (rows, 1)), axis=1)
