"""Decides what to show, from several models, the request's own numbers, and exploration."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.serving.columns import read_columns
from stream_ftrl.serving.exploration import Candidates, best, checked_share, sample
from stream_ftrl.serving.formula import Formula, check_all_used
from stream_ftrl.serving.offline.estimators import Estimate
from stream_ftrl.serving.offline.evaluation import Evaluation
from stream_ftrl.serving.reading.requests import Event, Reader
from stream_ftrl.serving.scorer import Scorer, source_of
from stream_ftrl.serving.served_model import ServedModel


@dataclass(frozen=True, eq=False)
class Choice:
    chosen: list[int]
    """The indexes of the candidates to show, best first."""
    scores: NDArray[np.float64]
    """The formula on the plain predictions, for each candidate. NaN for one in `errors`."""
    predictions: dict[str, NDArray[np.float64]]
    """By a model's name: what `Scorer.rank` gives. No draw moves them."""
    propensities: list[float]
    """For each of `chosen`: an estimate of its chance to be among the chosen."""
    place_propensities: list[float]
    """For each of `chosen`: an estimate of its chance to be at its place."""
    versions: dict[str, int]
    errors: dict[int, str]
    """By a candidate's index: why it cannot be chosen."""
    changed: bool
    """Whether `chosen` would have been different without exploration."""


class Chooser:
    """Chooses by `score`: arithmetic over the scorers' names and numbers of the request.

    With one scorer, the score is its prediction unless one is given. `uniform` is the share of the
    exploring choices that are made at random. Any number of threads may call it, and each call uses
    one version of each model.
    """

    def __init__(
        self, scorers: Mapping[str, Scorer], score: str | None = None, uniform: float = 0.0
    ) -> None:
        self._uniform = checked_share(uniform)
        self._formula = Formula(score, list(scorers))
        check_all_used(list(scorers), [self._formula])
        self._sources = {name: source_of(scorer) for name, scorer in scorers.items()}

    def choose(
        self,
        context: Event,
        candidates: Iterable[Event] | None = None,
        count: int = 1,
        explore: bool = True,
        seed: int | None = None,
    ) -> Choice:
        """Return the best `count` candidates, or all the valid ones if there are fewer.

        The context and candidates are those of `Scorer.rank`. The same seed, request and versions
        give the same answer.
        """
        if not isinstance(count, Integral) or count < 1:
            raise StreamFtrlError(f"count must be a whole number from 1, and is {count!r}.")
        if not (seed is None or isinstance(seed, Integral)):
            raise StreamFtrlError(f"seed must be a whole number, and is {seed!r}.")
        models = self._models()
        reader = Reader([model.as_logged for model in models.values()], self._formula.numbers)
        request, errors = reader.request_or_event(context, candidates)
        choice = decide(self._formula, models, request, int(count), explore, seed, self._uniform)
        choice.errors.update(errors)
        return choice

    def evaluate(self, decisions: Iterable[Event], explore: bool = False) -> Estimate:
        """Estimate what this chooser would have earned on decisions that another policy logged.

        A decision is a dict, or its JSON. It has the `context` and `candidates` of a request, the
        `chosen` and the propensities of its answer, and `rewards`, one for each of `chosen`.
        """
        evaluation = Evaluation(self._formula, self._models(), explore, self._uniform)
        evaluation.add_all(decisions)
        return evaluation.estimate()

    def _models(self) -> dict[str, ServedModel]:
        """Return the version of each model that is now in use."""
        return {name: source.model for name, source in self._sources.items()}


def decide(
    formula: Formula,
    models: Mapping[str, ServedModel],
    request: Blobs | bytes,
    count: int,
    explore: bool,
    seed: int | None,
    uniform: float,
) -> Choice:
    """Choose for a context and its candidates, or else for one event as it is logged."""
    columns, variances, errors = read_columns(formula, models, request, explore)
    scores = formula(columns).copy()  # or it may be a model's own array
    for index in (~np.isfinite(scores)).nonzero()[0].tolist():
        errors.setdefault(index, "its score is not finite")
    scores[list(errors)] = np.nan

    (valid,) = np.isfinite(scores).nonzero()
    chosen = plain = best(scores[valid], count)
    propensities = [1.0] * len(plain)
    place_propensities = [1.0] * len(plain)
    if explore and len(valid) and (variances or uniform):
        rng = np.random.default_rng(None if seed is None else int(seed) % 2**64)
        candidates = Candidates.of(formula, columns, variances, valid)
        chosen, propensities, place_propensities = sample(candidates, count, uniform, rng)
    return Choice(
        chosen=valid[chosen].tolist(),
        scores=scores,
        predictions={name: columns[name] for name in models},
        propensities=propensities,
        place_propensities=place_propensities,
        versions={name: model.header.version for name, model in models.items()},
        errors=dict(sorted(errors.items())),
        changed=chosen.tolist() != plain.tolist(),
    )
