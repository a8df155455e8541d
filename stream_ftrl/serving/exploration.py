"""Thompson sampling over a formula, and the chance that it puts a candidate at a place.

Each model adds one normal draw to each candidate's logit. Scores are then independent across
candidates, so a candidate is among the first k with the chance that its score beats the k-th best
of the others. That is estimated by comparing each of many draws of its own with that bar, in each
of many *rounds* in which all candidates are drawn.

A *uniform share* of the requests gets a random slate instead, so that no chance is near 0.
"""

from functools import cache
from numbers import Real
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Floats, Ints
from stream_ftrl.errors import SettingsError
from stream_ftrl.kernels import inline, kernel, subroutine
from stream_ftrl.serving.formula import Columns, Formula

NO_ROW = -1
"""In place of a chosen row: the candidate is not among those that can be chosen."""
NOT_SHOWN = -1

_SHUFFLES = 2**17  # draws that are made once, since making them costs more than all the rest
_QUANTILES = 2**15
_LONG_SLATE = 16


class Effort(NamedTuple):
    """How many draws an estimate of chances takes."""

    rounds: int
    own_draws: int


ROUGH = Effort(rounds=16, own_draws=128)
_FEW_CANDIDATES = Effort(rounds=256, own_draws=1024)
_MANY_CANDIDATES = Effort(rounds=64, own_draws=1024)  # the bar that many set varies less
_NO_DRAWS = Effort(rounds=1, own_draws=1)


class Candidates(NamedTuple):
    """Candidates, of one request or of several."""

    formula: Formula
    columns: Columns
    """The plain predictions, and the numbers."""
    deviations: dict[str, Floats]
    """Of each candidate's logit, by the name of a model that is unsure."""

    @classmethod
    def of(cls, formula: Formula, columns: Columns, variances: Columns, valid: Ints) -> Self:
        """Return the `valid` candidates. A model that is sure of them all gets no draws."""
        deviations = {
            name: np.sqrt(each[valid], dtype=np.float32)
            for name, each in variances.items()
            if each[valid].any()
        }
        return cls(formula, {name: each[valid] for name, each in columns.items()}, deviations)

    @property
    def size(self) -> int:
        return len(self.columns[self.formula.models[0]])

    def take(self, rows: Ints) -> "Candidates":
        columns = {name: column[rows] for name, column in self.columns.items()}
        return Candidates(self.formula, columns, {n: d[rows] for n, d in self.deviations.items()})

    def scores(self, draws: Floats) -> NDArray[np.float64]:
        """Return scores by candidate and round, of normal draws by model, candidate and round."""
        columns = {name: column[:, None] for name, column in self.columns.items()}
        for (name, deviation), draw in zip(self.deviations.items(), draws, strict=True):
            shrinks = draw * -deviation[:, None]
            with np.errstate(over="ignore"):
                np.exp(shrinks, out=shrinks)  # in float32, which is several times as fast
            columns[name] = np.empty(shrinks.shape)
            _move(self.columns[name], shrinks, columns[name])
        scores = np.ascontiguousarray(self.formula(columns))
        _demote_undefined(scores.reshape(-1))
        return scores

    def stratified_scores(self, width: int, rng: np.random.Generator) -> NDArray[np.float64]:
        """Return `width` scores of each candidate, from stratified draws in a random order."""
        shape = len(self.deviations), self.size
        orders = max(_SHUFFLES // width, 1 << (shape[0] * shape[1]).bit_length())
        return self.scores(_shuffles(orders, width)[rng.choice(orders, shape, replace=False)])


@cache
def _shuffles(rows: int, width: int) -> Floats:
    """Return rows that have one draw from each of `width` equally likely ranges of the normal.

    The ranges' midpoints would not do: a few of them spread less than the normal does.
    """
    rng = np.random.default_rng(0)
    ranges = _quantiles().reshape(width, -1)
    draws = ranges[np.arange(width), rng.integers(ranges.shape[1], size=(rows, width))]
    return rng.permuted(draws, axis=1)


@cache
def _quantiles() -> Floats:
    levels = (np.arange(_QUANTILES) + 0.5) / _QUANTILES
    return np.fromiter(map(NormalDist().inv_cdf, levels.tolist()), np.float32)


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


class Slates(NamedTuple):
    """What was chosen in some requests, whose candidates stand one after another."""

    starts: Ints
    """The row of each request's first candidate, and then the end of the last."""
    chosen: Ints
    """The rows of each request's slate, best first."""
    chosen_starts: Ints
    """Where each request's slate starts in `chosen`, and then the end of the last."""


class Chances(NamedTuple):
    """How likely a policy is to show some slates' items, and any candidate at all."""

    at_place: NDArray[np.float64]
    """For each chosen row: the chance that it is at the place where it was."""
    in_slate: NDArray[np.float64]
    """For each chosen row: the chance that it is at any place of a slate as long."""
    shown: NDArray[np.float64]
    """For each candidate: a rougher estimate of the same, which is the share of the rounds."""
    places: Ints
    """For each candidate: its place in one of the rounds that show it, or else NOT_SHOWN."""


def checked_share(uniform: object) -> float:
    """Return a caller's uniform share, or refuse it."""
    if not (isinstance(uniform, Real) and 0 <= float(uniform) <= 1):
        raise SettingsError(f"uniform must be a share from 0 to 1, and is {uniform!r}.")
    return float(uniform)


def best(scores: NDArray[np.float64], count: int) -> Ints:
    """Return the rows of the highest scores. Of equal ones, the earlier wins."""
    return np.argsort(-scores, kind="stable")[:count]


def sample(
    candidates: Candidates, count: int, uniform: float, rng: np.random.Generator
) -> tuple[Ints, list[float], list[float]]:
    """Return the chosen rows, best first, the chance of each to be chosen, and at its place."""
    size = candidates.size
    count = min(count, size)
    if uniform and rng.random() < uniform:
        chosen = rng.choice(size, count, replace=False)
    else:
        draws = rng.standard_normal((len(candidates.deviations), size, 1), np.float32)
        chosen = best(candidates.scores(draws)[:, 0], count)
    effort = _FEW_CANDIDATES if size <= 60 else _MANY_CANDIDATES
    if count == size > _LONG_SLATE:  # all are chosen for certain, and only their order is drawn
        effort = ROUGH
    slate = Slates(np.array([0, size]), chosen, np.array([0, count]))
    found = chances(candidates, slate, uniform, effort, rng)
    least = 0 if uniform else 1 / (effort.own_draws + 1)  # it was chosen, so its chance is not 0
    return chosen, found.in_slate.clip(least, 1).tolist(), found.at_place.clip(least, 1).tolist()


def chances(
    candidates: Candidates, slates: Slates, uniform: float, effort: Effort, rng: np.random.Generator
) -> Chances:
    """Estimate how likely these slates' items are. Without draws, the chances are exact."""
    found = Chances(
        at_place=np.zeros(len(slates.chosen)),
        in_slate=np.zeros(len(slates.chosen)),
        shown=np.zeros(candidates.size),
        places=np.full(candidates.size, NOT_SHOWN),
    )
    if candidates.size:
        effort = effort if candidates.deviations else _NO_DRAWS
        rounds = candidates.stratified_scores(effort.rounds, rng)
        own = np.sort(candidates.take(slates.chosen).stratified_scores(effort.own_draws, rng))
        _add_chances(rounds, own, slates, uniform, np.empty(candidates.size, np.int64), found)
    return found


def prepare_sampling() -> None:
    """Load the kernels and make the draws, which the first request would wait for."""
    formula = Formula(None, ["p"])
    for size, count in (2, 1), (100, 1), (100, 100):
        candidates = Candidates(formula, {"p": np.full(size, 0.5)}, {"p": np.ones(size, "f4")})
        sample(candidates, count, 0.0, np.random.default_rng(0))


@kernel
def _add_chances(
    rounds: NDArray[np.float64],
    own: NDArray[np.float64],
    slates: Slates,
    uniform: float,
    buffer: Ints,
    out: Chances,
) -> None:
    """Add up each request's chances. `own` has the sorted draws of each chosen row."""
    of_round = (1 - uniform) / rounds.shape[1]
    of_draw = of_round / own.shape[1]
    for request in range(len(slates.starts) - 1):
        start = slates.starts[request]
        size = slates.starts[request + 1] - start
        first = slates.chosen_starts[request]
        count = min(slates.chosen_starts[request + 1] - first, size)
        leaders = buffer[: min(count + 1, size)]
        for turn in range(rounds.shape[1] if count else 0):
            scores = rounds[:, turn]
            _find_leaders(scores, start, start + size, leaders)
            for place in range(count):
                out.shown[leaders[place]] += of_round
                out.places[leaders[place]] = place
            for item in range(first, slates.chosen_starts[request + 1]):
                row = slates.chosen[item]
                if row != NO_ROW:
                    place = item - first
                    wins = _wins(own[item], row, scores, leaders, place)
                    higher = _wins(own[item], row, scores, leaders, place - 1) if place else 0
                    out.at_place[item] += of_draw * (wins - higher)
                    if place != count - 1:
                        wins = _wins(own[item], row, scores, leaders, count - 1)
                    out.in_slate[item] += of_draw * wins
        _add_uniform(slates, request, count, uniform, out)


@inline
def _add_uniform(slates: Slates, request: int, count: int, uniform: float, out: Chances) -> None:
    """Add the chances of a random slate, in which any candidate is as likely at any place."""
    start = slates.starts[request]
    stop = slates.starts[request + 1]
    chance = uniform / (stop - start)
    for row in range(start, stop):
        out.shown[row] += chance * count
    first = slates.chosen_starts[request]
    for item in range(first, slates.chosen_starts[request + 1]):
        if slates.chosen[item] != NO_ROW:
            out.at_place[item] += chance * (item - first < count)
            out.in_slate[item] += chance * count


@inline
def _wins(
    draws: NDArray[np.float64], row: int, scores: NDArray[np.float64], leaders: Ints, place: int
) -> int:
    """Count a row's sorted draws that would put it at this place of a round, or higher."""
    if place >= len(leaders) - 1:  # there are too few others to keep it out
        return len(draws)
    is_ahead = not _is_worse(scores, row, leaders[place])
    rival = leaders[place + is_ahead]
    low = 0
    high = len(draws)
    while low < high:
        middle = (low + high) // 2
        if _beats(draws[middle], row, scores[rival], rival):
            high = middle
        else:
            low = middle + 1
    return len(draws) - low


@subroutine
def _find_leaders(scores: NDArray[np.float64], start: int, stop: int, leaders: Ints) -> None:
    """Fill `leaders` with the best of the rows from `start` up to `stop`, in order: a heap sort."""
    for at in range(len(leaders) - 1, -1, -1):
        _sink(scores, leaders, at, start + at)
    bar = scores[leaders[0]]
    for row in range(start + len(leaders), stop):
        if scores[row] > bar:
            _sink(scores, leaders, 0, row)
            bar = scores[leaders[0]]
    for last in range(len(leaders) - 1, 0, -1):
        row = leaders[last]
        leaders[last] = leaders[0]
        _sink(scores, leaders[:last], 0, row)


@inline
def _sink(scores: NDArray[np.float64], heap: Ints, at: int, row: int) -> None:
    """Put the row at this index of a heap whose root is its worst, or as far below as it must."""
    while 2 * at + 1 < len(heap):
        child = 2 * at + 1
        if child + 1 < len(heap) and _is_worse(scores, heap[child + 1], heap[child]):
            child += 1
        if _is_worse(scores, row, heap[child]):
            break
        heap[at] = heap[child]
        at = child
    heap[at] = row


@inline
def _beats(score: float, row: int, other_score: float, other: int) -> bool:
    return score > other_score or (score == other_score and row < other)


@inline
def _is_worse(scores: NDArray[np.float64], row: int, other: int) -> bool:
    return _beats(scores[other], other, scores[row], row)
