"""What is published beside the weights, so that scorers can explore.

*Evidence* is the precision of a value's logit, for the fields that are explored. That is FTRL's n:
about one for each click, and less where negatives are sampled. The fresh layer adds what it has
from early labels. It counts them by their importance weights, so its precision is divided by
1 - p + p / r, for the click rate p and the sampling rate r.
"""

from typing import Any, Protocol

import numpy as np

from stream_ftrl.batches import Floats, Hashes, Weights
from stream_ftrl.events.features import field_id
from stream_ftrl.model.model import Model

_WELL_KNOWN = 3.0  # the evidence from which a value counts toward its field's spread
_LEAST_SPREAD = 0.2
_STEPS_AN_OCTAVE = 4  # evidence moves in steps, so that deltas stay small
_LEAST = 2**-6


class EarlyEvidence(Protocol):
    """What the fresh layer knows of values whose exact labels have not come yet."""

    def precisions(self, field: int) -> tuple[Hashes, Any]:
        """Return the keys of a field's values, and the precision of each."""


def with_evidence(
    weights: Weights,
    model: Model,
    early: EarlyEvidence | None,
    names: list[str],
    early_inflation: float,
) -> Weights:
    """Return the weights with the evidence of each value of these fields, and their spreads.

    The precisions of `early` are divided by `early_inflation`.
    """
    keys = [weights.evidence_keys]
    evidence = [weights.evidence]
    spreads = []
    for name in names:
        own, precisions, spread = _of_field(field_id(name), model, early, early_inflation)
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
    field: int, model: Model, early: EarlyEvidence | None, early_inflation: float
) -> tuple[Hashes, Floats, float]:
    """Return a field's keys, the evidence of each, and the deviation of a new value's logit."""
    keys = model.keys(field)
    early_keys, early_precisions = early.precisions(field) if early else (keys[:0], 0.0)
    keys = np.union1d(keys, early_keys)
    linear = model.linear_of(keys)
    w = linear["w"].astype(np.float64)
    precisions = linear["n"].astype(np.float64)
    usual = w @ precisions / max(precisions.sum(), _LEAST)
    # A newcomer starts at 0, and must be able to challenge the values that get the clicks.
    known = w[precisions > _WELL_KNOWN]
    spread = float(max(np.sqrt(known @ known / max(len(known), 1)), usual / 2, _LEAST_SPREAD))
    precisions[keys.searchsorted(early_keys)] += early_precisions / early_inflation
    return keys, precisions, round(spread, 2)
