"""What a formula takes of a request: each model's predictions, and the request's own numbers."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from stream_ftrl.batches import Blobs
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.candidates import Scanned
from stream_ftrl.serving.formula import Formula
from stream_ftrl.serving.ranking import Scores, refuse_unread
from stream_ftrl.serving.reading.numbers import Numbers, read_numbers
from stream_ftrl.serving.served_model import ServedModel


class RequestColumns(NamedTuple):
    """The inputs of a formula, with an element for each candidate."""

    columns: Numbers
    """The plain predictions by a model's name, and the numbers by theirs."""
    variances: Numbers
    """Of each logit, by the name of a model that explores."""
    errors: dict[int, str]
    """By a candidate's index: why it lacks an input."""


def read_columns(
    formula: Formula, models: Mapping[str, ServedModel], request: Blobs | bytes, explore: bool
) -> RequestColumns:
    """Score a context and its candidates, or else one event as it is logged."""
    if isinstance(request, bytes):
        scanned, by_model = _score_logged(list(models.values()), request, explore)
    else:
        scanned = Scanned.of(request)
        by_model = [model.score(scanned, explore, formula.numbers) for model in models.values()]
    refuse_unread(by_model)
    specs = [model.spec for model in models.values()]
    numbers, errors = read_numbers(scanned, formula.numbers, specs)
    if errors and not isinstance(request, bytes):  # the formula may use the names of the log
        logged = next(iter(models.values())).as_logged.request(scanned)
        others, _ = read_numbers(logged, formula.numbers, specs)
        numbers, errors = _with_others(numbers, errors, others)

    named = dict(zip(models, by_model, strict=True))
    for name, scores in reversed(named.items()):
        prefix = f"{name}: " if len(models) > 1 else ""
        errors |= {index: prefix + cause for index, cause in scores.errors.items()}
    return RequestColumns(
        columns={name: scores.predictions for name, scores in named.items()} | numbers,
        variances={name: s.variances for name, s in named.items() if s.variances is not None},
        errors=errors,
    )


def read_plain_columns(
    formula: Formula, models: Mapping[str, ServedModel], requests: Sequence[Blobs], explore: bool
) -> list[RequestColumns | None]:
    """Return what `read_columns` gives for each of many requests, in far fewer calls.

    It is None for a request that may have an error, or whose candidates must be merged.
    """
    starts = np.cumsum([0, *(request.size for request in requests)])
    is_context = np.zeros(starts[-1], np.bool_)
    is_context[starts[:-1]] = True
    scanned = Scanned.of(Blobs.joined(requests), is_context)
    try:
        named = {n: m.score_apart(scanned, explore, formula.numbers) for n, m in models.items()}
    except StreamFtrlError:  # one of them is too large
        return [None] * len(requests)
    numbers, errors = read_numbers(scanned, formula.numbers, [m.spec for m in models.values()])
    is_special = np.all([each.doubts for each in named.values()], axis=0)
    is_special |= np.any([each.needs_context for each in named.values()], axis=0)
    is_special[1:][list(errors)] = True
    columns = {name: each.predictions[1:] for name, each in named.items()} | numbers
    variances = {n: each.variances[1:] for n, each in named.items() if each.variances is not None}

    def of_request(rows: slice) -> RequestColumns:
        own_columns = {name: column[rows] for name, column in columns.items()}
        return RequestColumns(own_columns, {n: each[rows] for n, each in variances.items()}, {})

    are_special = np.logical_or.reduceat(is_special, starts[:-1]).tolist()
    return [
        None if special else of_request(slice(start, stop - 1))
        for special, (start, stop) in zip(are_special, pairwise(starts.tolist()), strict=True)
    ]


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
    numbers: Numbers, errors: dict[int, str], others: Numbers
) -> tuple[Numbers, dict[int, str]]:
    """Return the numbers, with those of a second reading where the first found none."""
    filled = {name: np.where(np.isnan(own), others[name], own) for name, own in numbers.items()}
    sums = np.sum(list(filled.values()), axis=0)
    return filled, {index: cause for index, cause in errors.items() if not np.isfinite(sums[index])}
