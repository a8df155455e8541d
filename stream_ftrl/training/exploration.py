"""What is published of the explored fields: each value's evidence, and each field's spread."""

import numpy as np

from stream_ftrl.batches import Weights
from stream_ftrl.events.features import field_id
from stream_ftrl.model.model import Model

_WELL_KNOWN, _LEAST_SPREAD = 3.0, 0.2


def with_evidence(weights: Weights, model: Model, names: list[str], rate: float) -> Weights:
    keys, evidence, spreads = [weights.evidence_keys], [weights.evidence], []
    for name in names:
        own = model.keys(field_id(name))
        linear = model.linear_of(own)
        known = linear["w"][linear["n"] > _WELL_KNOWN]
        spreads.append((name, max(float(known.std()) if len(known) else 0.0, _LEAST_SPREAD)))
        keys.append(own)
        evidence.append(linear["n"])
    return weights._replace(
        evidence_keys=np.concatenate(keys),
        evidence=np.concatenate(evidence),
        spreads=tuple(spreads),
    )
