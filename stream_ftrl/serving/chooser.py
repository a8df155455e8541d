"""Decides what to show, from several models, the request's own numbers, and exploration."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bytes
from stream_ftrl.config.events import WHOLE_EVENT
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.candidates import Scanned
from stream_ftrl.events.canonical import NOWHERE, decimal_of, new_text, to_float
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.paths import find_nth, packed
from stream_ftrl.events.scanner import ALIAS, ARRAY, NULL, NUMBER, STRING, Tape
from stream_ftrl.kernels import kernel, subroutine
from stream_ftrl.serving.exploration import Candidates, best, sample
from stream_ftrl.serving.formula import Formula
from stream_ftrl.serving.ranking import Scores, rankings
from stream_ftrl.serving.reading.requests import Event, Reader, as_rows, check_context
from stream_ftrl.serving.scorer import Scorer, source_of
from stream_ftrl.serving.served_model import ServedModel

_Numbers: TypeAlias = dict[str, NDArray[np.float64]]

# What came of reading one of a formula's numbers.
_VALID, _MISSING, _NULL, _NO_NUMBER, _NOT_FINITE = range(5)
_CAUSES = {
    _MISSING: "it has no {!r}, which the score needs",
    _NULL: "its {!r} is null or not finite",
    _NO_NUMBER: "its {!r} is not a number",
    _NOT_FINITE: "its {!r} is not finite",
}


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
    versions: dict[str, int]
    errors: dict[int, str]
    """By a candidate's index: why it cannot be chosen."""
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
        """The best `count` candidates, or all the valid ones if there are fewer.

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
        reader = Reader([model.as_logged for model in models.values()], self._formula.numbers)
        if candidates is None:
            check_context(text := reader.one(context))
            return decide(self._formula, models, text, count, explore, seed)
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
        scanned, by_model = _score_logged(list(models.values()), request, explore)
    else:
        scanned = Scanned.of(request)
        by_model = [model.score(scanned, explore, formula.numbers) for model in models.values()]
    ranked = dict(zip(models, rankings(by_model), strict=True))
    specs = [model.spec for model in models.values()]
    numbers, errors = read_numbers(scanned, formula.numbers, specs)
    if errors and not isinstance(request, bytes):  # the formula may use the names of the log
        logged = next(iter(models.values())).as_logged.request(scanned)
        others, _ = read_numbers(logged, formula.numbers, specs)
        numbers, errors = _with_others(numbers, errors, others)
    for name, ranking in reversed(ranked.items()):
        prefix = f"{name}: " if len(models) > 1 else ""
        errors |= {index: prefix + cause for index, cause in ranking.errors.items()}
    predictions = {name: np.asarray(ranking) for name, ranking in ranked.items()}
    scores = formula(columns := predictions | numbers).copy()  # or it may be a model's own array
    for index in np.flatnonzero(~np.isfinite(scores)).tolist():
        errors.setdefault(index, "its score is not finite")
    scores[list(errors)] = np.nan

    valid = np.flatnonzero(~np.isnan(scores))
    chosen = plain = best(scores[valid], count)
    propensities = [1.0] * len(plain)
    deviations = {
        name: np.sqrt(ranking.variances, dtype=np.float32)
        for name, ranking in ranked.items()
        if ranking.variances is not None and ranking.variances[valid].any()
    }
    if deviations:
        rng = np.random.default_rng(None if seed is None else int(seed) % 2**64)
        candidates = Candidates(formula, columns, deviations).take(valid)
        chosen, propensities = sample(candidates, count, rng)
    return Choice(
        chosen=valid[chosen].tolist(),
        scores=scores,
        predictions=predictions,
        propensities=propensities,
        versions={name: ranking.version for name, ranking in ranked.items()},
        errors=dict(sorted(errors.items())),
        changed=not np.array_equal(chosen, plain),
    )


def _score_logged(
    models: Sequence[ServedModel], event: bytes, explore: bool
) -> tuple[Scanned, list[Scores]]:
    """Return the items as candidates of an empty context, and each model's scores of them."""
    splitters = {model.spec.each: model for model in models if model.spec.each}
    if len(splitters) > 1:
        paths = " and ".join(map(repr, splitters))
        raise StreamFtrlError(f"the models have their slates at {paths}, so give candidates.")
    items = next(iter(splitters.values())).logged_items(event) if splitters else None
    if items is None:
        items = Blobs.of([event])
    scores = [
        # Each splits for itself if it can, since only some want the items numbered.
        model.score_items(items, explore)
        if splitters and not model.spec.each
        else model.score_logged(event, explore)
        for model in models
    ]
    return Scanned.of(Blobs.joined([Blobs.of([b"{}"]), items])), scores


def _with_others(
    numbers: _Numbers, errors: dict[int, str], others: _Numbers
) -> tuple[_Numbers, dict[int, str]]:
    """Return the numbers, with those of a second reading where the first found none."""
    filled = {name: np.where(np.isnan(own), others[name], own) for name, own in numbers.items()}
    sums = np.sum(list(filled.values()), axis=0)
    return filled, {index: cause for index, cause in errors.items() if not np.isfinite(sums[index])}


def read_numbers(
    request: Scanned, names: Sequence[str], specs: Sequence[FeatureSpec]
) -> tuple[_Numbers, dict[int, str]]:
    """Read a formula's numbers, such as bids, from a scanned request.

    Returns a column for each name, and by index the reason why a candidate lacks a number. A name
    is looked for at the top of the candidate, in its features, and in its item if it is a slate's.
    Then the same goes for the context.
    """
    slates = list(dict.fromkeys(spec.each for spec in specs if spec.each))
    objects = [*(spec.path for spec in specs if spec.path != WHOLE_EVENT), *slates]
    prefixes = ["", *(f"{path}." for path in dict.fromkeys(objects))]
    size, text, arrays = request.events.size, new_text(request.events.longest), packed(slates)
    columns, errors = {}, dict[int, str]()
    for name in names:
        values, outcomes = np.empty(size), np.empty(size, np.uint8)
        paths = packed([prefix + name for prefix in prefixes])
        _read(request, paths, arrays, text, values, outcomes)
        columns[name] = values[1:]
        for index in np.flatnonzero(outcomes[1:]).tolist():
            errors.setdefault(index, _CAUSES[outcomes[index + 1]].format(name))
    return columns, errors


@kernel
def _read(
    request: Scanned,
    paths: Blobs,
    slates: Blobs,
    text: Bytes,
    values: NDArray[np.float64],
    outcomes: Bytes,
) -> None:
    data = request.events.data
    for record in range(len(values)):
        value, outcome = math.nan, _MISSING
        if request.roots[record] != NOWHERE:
            tape = request.tape[request.roots[record] :]
            node = _first_found(data, tape, paths, slates, text)
            if node != NOWHERE:
                kind = tape[node].kind
                outcome = _NULL if kind == NULL else _NO_NUMBER
                size = decimal_of(data, tape[node], text) if NUMBER <= kind <= STRING else 0
                if size:
                    value, outcome = to_float(text, size), _NOT_FINITE
        if record and outcome == _MISSING:
            value, outcome = values[0], outcomes[0]
        values[record] = value
        outcomes[record] = _VALID if math.isfinite(value) else outcome


@subroutine
def _first_found(data: Bytes, tape: Tape, paths: Blobs, slates: Blobs, text: Bytes) -> int:
    """A slate of one item stands for that item meanwhile, as it does for a model."""
    array = found = NOWHERE
    for slate in range(len(slates.starts)):
        at = find_nth(data, tape, slates, slate, text)
        filled = at != NOWHERE and tape[at].kind == ARRAY and tape[at].after > at + 1
        if filled and tape[at + 1].after == tape[at].after:
            array = at
    node = tape[max(array, 0)]
    kind, start = node.kind, node.start
    if array != NOWHERE:
        node.kind, node.start = ALIAS, array + 1
    for path in range(len(paths.starts)):
        if found == NOWHERE:
            found = find_nth(data, tape, paths, path, text)
    node.kind, node.start = kind, start
    return found
