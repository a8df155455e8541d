"""Works out how likely a chooser is to make each logged choice, for many decisions at once."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.serving.columns import RequestColumns
from stream_ftrl.serving.exploration import NO_ROW, NOT_SHOWN, ROUGH, Candidates, Slates, chances
from stream_ftrl.serving.formula import Formula
from stream_ftrl.serving.offline.decisions import Decision, Keys
from stream_ftrl.serving.offline.estimators import Items, Log, Requests
from stream_ftrl.serving.reading.numbers import Numbers


class Scored(NamedTuple):
    """A logged decision, and what the chooser's models make of its request."""

    decision: Decision
    read: RequestColumns
    size: int
    """How many candidates it has."""


def weighed(
    batch: Sequence[Scored], keys: Keys, formula: Formula, uniform: float, rng: np.random.Generator
) -> Log:
    """Return the decisions with the importance weight of each shown item."""
    decisions = [each.decision for each in batch]
    starts = np.cumsum([0, *(each.size for each in batch)])
    counts = np.array([len(decision.chosen) for decision in decisions])
    columns = _joined([each.read.columns for each in batch])
    predicted = np.column_stack([*(columns[name] for name in formula.models), formula(columns)])
    is_valid = np.isfinite(predicted).all(axis=1)
    for each in columns.values():
        is_valid &= np.isfinite(each)

    # From here on, rows are counted among the candidates that the chooser could choose.
    (valid,) = is_valid.nonzero()
    valid_before = np.append(0, np.cumsum(is_valid))
    chosen = _flat((each.chosen for each in decisions), np.int64) + starts[:-1].repeat(counts)
    slates = Slates(
        starts=valid_before[starts],
        chosen=np.where(is_valid[chosen], valid_before[chosen], NO_ROW),
        chosen_starts=np.append(0, np.cumsum(counts)),
    )
    variances = _joined([each.read.variances for each in batch])
    candidates = Candidates.of(formula, columns, variances, valid)
    found = chances(candidates, slates, uniform, ROUGH, rng)

    request_of_row = np.arange(len(batch)).repeat(np.diff(slates.starts))
    expected = found.shown[:, None] * predicted[valid]
    requests = Requests(
        times=keys.times,
        counts=counts,
        filled=np.minimum(counts, np.diff(slates.starts)),
        predicted=np.column_stack([np.bincount(request_of_row, e, len(batch)) for e in expected.T]),
    )

    places = np.arange(len(chosen)) - slates.chosen_starts[:-1].repeat(counts)
    by_place = np.repeat([each.place_propensities is not None for each in decisions], counts)
    logged = _flat((each.place_propensities or each.propensities for each in decisions), np.float64)
    new_places = np.append(found.places, NOT_SHOWN)[slates.chosen]  # NO_ROW is the last
    items = Items(
        ids=keys.ids,
        weights=np.where(by_place, found.at_place, found.in_slate) / logged,
        predicted=np.where(is_valid[chosen, None], predicted[chosen], 0),
        places=places,
        new_places=np.where(by_place | (new_places == NOT_SHOWN), places, new_places),
        rewards=_flat((each.rewards or [] for each in decisions), np.float64),
    )
    return Log(requests, items)


def _joined(parts: Sequence[Numbers]) -> Numbers:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _flat(lists: Iterable[Sequence[float]], kind: type) -> NDArray[Any]:
    return np.fromiter(chain.from_iterable(lists), kind)
