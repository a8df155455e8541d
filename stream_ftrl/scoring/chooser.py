"""Decides what to show, from several models, the request's own numbers, and exploration."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.candidates import Scanned
from stream_ftrl.scoring.formula import Formula
from stream_ftrl.scoring.numbers import read_numbers
from stream_ftrl.scoring.requests import Event, Reader, as_json, as_rows, check_context
from stream_ftrl.scoring.scorer import Scorer, source_of
from stream_ftrl.scoring.served_model import Ranking, ServedModel
from stream_ftrl.scoring.thompson import Contest, best, sample


@dataclass(frozen=True, eq=False)
class Choice:
    chosen: list[int]
    """The places of the candidates to show, best first."""
    scores: NDArray[np.float64]
    """The formula on the plain predictions, for each candidate. NaN for one in `errors`."""
    predictions: dict[str, NDArray[np.float64]]
    """By a model's name: what `Scorer.rank` gives. No draw moves them."""
    propensities: list[float]
    """For each of `chosen`: an estimate of its chance to be among the chosen."""
    versions: dict[str, int]
    errors: dict[int, str]
    """By a candidate's place: why it cannot be chosen."""
    changed: bool
    """Whether `chosen` would have been different without exploration."""


class Chooser:
    """Chooses by `score`: arithmetic over the scorers' names and numbers of the request.

    With one scorer, the score is its prediction unless one is given. Any number of threads may call
    it, and each call uses one version of each model.
    """

    def __init__(self, scorers: Mapping[str, Scorer], score: str | None = None) -> None:
        self._formula = Formula(score, list(scorers))
        self._sources = {name: source_of(scorer) for name, scorer in scorers.items()}

    def choose(
        self,
        context: Event,
        candidates: Iterable[Event] | None = None,
        count: int = 1,
        explore: bool = True,
        seed: int | None = None,
    ) -> Choice:
        """The best `count` candidates, or all the sound ones if there are fewer.

        The context and candidates are those of `Scorer.rank`. The same seed, request and versions
        give the same answer.
        """
        if not isinstance(count, Integral) or count < 1:
            raise StreamFtrlError(f"count must be a whole number from 1, and is {count!r}.")
        if not (seed is None or isinstance(seed, Integral)):
            raise StreamFtrlError(f"seed must be a whole number, and is {seed!r}.")
        models = {name: source.model for name, source in self._sources.items()}
        if candidates is None and (frame := as_rows(context)) is not None:
            context, candidates = {}, frame
        if candidates is None:
            check_context(text := as_json(context))
            return decide(self._formula, models, text, count, explore, seed)
        reader = Reader([model.spec for model in models.values()], self._formula.numbers)
        request, errors = reader.request(context, candidates)
        choice = decide(self._formula, models, request, count, explore, seed)
        choice.errors.update(errors)
        return choice


def decide(
    formula: Formula,
    models: Mapping[str, ServedModel],
    request: Blobs | bytes,
    count: int,
    explore: bool,
    seed: int | None,
) -> Choice:
    """The request is a context and its candidates, or else one event as it is logged."""
    if isinstance(request, bytes):
        scanned, rankings = _rank_logged(models, request, explore)
    else:
        scanned = Scanned.of(request)
        rankings = {name: model.rank(scanned, explore) for name, model in models.items()}
    numbers, errors = read_numbers(scanned, formula.numbers, [m.spec for m in models.values()])
    for name, ranking in reversed(rankings.items()):
        prefix = f"{name}: " if len(models) > 1 else ""
        errors |= {place: prefix + cause for place, cause in ranking.errors.items()}
    predictions = {name: np.asarray(ranking) for name, ranking in rankings.items()}
    scores = formula(columns := predictions | numbers).copy()  # or it may be a model's own array
    for place in np.flatnonzero(~np.isfinite(scores)).tolist():
        errors.setdefault(place, "its score is not finite")
    scores[list(errors)] = np.nan

    sound = np.flatnonzero(~np.isnan(scores))
    chosen = plain = best(scores[sound], count)
    propensities = [1.0] * len(plain)
    deviations = {
        name: np.sqrt(ranking.variances, dtype=np.float32)
        for name, ranking in rankings.items()
        if ranking.variances is not None and ranking.variances[sound].any()
    }
    if deviations:
        rng = np.random.default_rng(None if seed is None else int(seed) % 2**64)
        chosen, propensities = sample(Contest(formula, columns, deviations).take(sound), count, rng)
    return Choice(
        chosen=sound[chosen].tolist(),
        scores=scores,
        predictions=predictions,
        propensities=propensities,
        versions={name: ranking.version for name, ranking in rankings.items()},
        errors=dict(sorted(errors.items())),
        changed=not np.array_equal(chosen, plain),
    )


def _rank_logged(
    models: Mapping[str, ServedModel], event: bytes, explore: bool
) -> tuple[Scanned, dict[str, Ranking]]:
    """The items as candidates of an empty context, and each model's ranking of them."""
    splitters = {model.spec.each: model for model in models.values() if model.spec.each}
    if len(splitters) > 1:
        paths = " and ".join(map(repr, splitters))
        raise StreamFtrlError(f"the models have their slates at {paths}, so give candidates.")
    splitter = next(iter((splitters or models).values()))
    if (items := splitter.logged_items(event)) is None:
        items = Blobs.of([event])
    rankings = {
        # Each splits for itself if it can, since only some want the items numbered.
        name: model.rank_logged(event, explore)
        if model.spec.each
        else model.rank_items(items, explore)
        for name, model in models.items()
    }
    return Scanned.of(Blobs.joined([Blobs.of([b"{}"]), items])), rankings
