"""What is published of the explored fields: each value's evidence, and each field's spread.

The evidence is the precision of a value's logit. Without sampling that is FTRL's n, about one for
each click. Sampling at the rate r makes n larger by the factor c = 1 - p + p / r, where p is the
value's click rate, though it makes the estimate less precise by the same factor. So the evidence
is n / c^2. What the fresh layer has from early labels is not inflated, and is divided by c once.
"""

from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import Floats, Hashes, Weights
from stream_ftrl.events.features import field_id
from stream_ftrl.fresh.corrections import Corrections
from stream_ftrl.model.model import Model

_WELL_KNOWN, _LEAST_SPREAD, _ROUNDS = 3.0, 0.2, 4
_STEPS_AN_OCTAVE, _LEAST = 4, 2**-6  # evidence moves in steps, so that deltas stay small


class Sampling(NamedTuple):
    click_rate: float
    negative_rate: float


def with_evidence(
    weights: Weights, model: Model, early: Corrections | None, names: list[str], sampling: Sampling
) -> Weights:
    keys, evidence, spreads = [weights.evidence_keys], [weights.evidence], []
    for name in names:
        own, precisions, spread = _of_field(field_id(name), model, early, sampling)
        kept = precisions >= _LEAST
        steps = np.rint(_STEPS_AN_OCTAVE * np.log2(precisions[kept]))
        keys.append(own[kept])
        evidence.append(np.exp2(steps / _STEPS_AN_OCTAVE).astype(np.float32))
        spreads.append((name, spread))
    # Rows that do not know their field are listed for each.
    distinct, firsts = np.unique(np.concatenate(keys), return_index=True)
    amounts = np.concatenate(evidence)[firsts]
    return weights._replace(evidence_keys=distinct, evidence=amounts, spreads=tuple(spreads))


def _of_field(
    field: int, model: Model, early: Corrections | None, sampling: Sampling
) -> tuple[Hashes, Floats, float]:
    keys = model.keys(field)
    early_keys, early_precisions = early.precisions(field) if early else (keys[:0], 0.0)
    keys = np.union1d(keys, early_keys)
    linear = model.linear_of(keys)
    w, n = linear["w"].astype(np.float64), linear["n"].astype(np.float64)
    inflation = _inflation(w, n, sampling)
    clicks, precisions = n / inflation, n / inflation**2
    usual = w @ clicks / max(clicks.sum(), _LEAST)
    # A newcomer starts at 0, and must be able to challenge the values that get the clicks.
    known = w[precisions > _WELL_KNOWN]
    spread = float(max(np.sqrt(known @ known / max(len(known), 1)), usual / 2, _LEAST_SPREAD))
    places = keys.searchsorted(early_keys)
    precisions[places] += early_precisions / inflation[places]
    return keys, precisions, round(spread, 2)


def _inflation(w: Any, n: Any, sampling: Sampling) -> Any:
    """c. The values' odds go with exp(w). Over their n / c clicks, the mean of 1 / p is known."""
    inflation, ratios = np.ones(len(w)), np.exp(w.clip(-20, 20))
    usual_odds = sampling.click_rate / max(1 - sampling.click_rate, _LEAST)
    for _ in range(_ROUNDS):
        clicks = n / inflation + _LEAST
        odds = usual_odds * ratios * (clicks / ratios).sum() / (clicks.sum() or 1)
        p = odds / (1 + odds)
        inflation = 1 - p + p / sampling.negative_rate
    return inflation
