"""What is published beside the weights, so that scorers can explore and fill in positions.

*Evidence* is the precision of a value's logit, for the fields that are explored. That is FTRL's n:
about one for each click, and less where negatives are sampled. The fresh layer adds what it has
from early labels. It counts them by their importance weights, so its precision is divided by
1 - p + p / r, for the click rate p and the sampling rate r.

A model that is not told an item's *position* predicts for some position far down. So scorers fill
in the first, which treats all candidates the same. It is read off the model, and needs no state.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from stream_ftrl.batches import Floats, Hashes, Weights
from stream_ftrl.config.events import POSITION, FeatureSettings
from stream_ftrl.events.features import ALL_OTHERS, field_id
from stream_ftrl.events.xxh64 import hash_text
from stream_ftrl.model.model import Model

_WELL_KNOWN = 3.0  # the evidence from which a value counts toward its field's spread
_LEAST_SPREAD = 0.2
_STEPS_AN_OCTAVE = 4  # evidence moves in steps, so that deltas stay small
_LEAST = 2**-6

_SURE_WORDS = {"position", "pos"}
_LIKELY_WORDS = {"rank", "slot", "index", "idx"}
_NUMBERED = 100  # positions that are tried
_COMMON = (
    0.1  # of the busiest position's evidence. A chance 0 in a log that counts from 1 has less.
)
_USUAL = 0.8  # of all evidence. Where a field is absent more often, its absence says something.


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


def first_positions(
    model: Model, entries: Mapping[str, FeatureSettings], learnt: list[str]
) -> Iterator[tuple[str, int]]:
    """Yield each position's name, and its first value's key. `learnt` names the model's fields."""
    parts = {part for entry in entries.values() for part in entry.of}
    for name in sorted({*entries, *parts, *learnt}):
        entry = entries.get(name) or entries.get(ALL_OTHERS) or FeatureSettings(kind="ignore")
        declared = entry.kind == "position" or name.endswith(POSITION)
        if not (entry.has_one_category and (declared or _is_named_like_a_position(name, entry))):
            continue
        numbered = [hash_text(str(place), hash_text(name)) for place in range(_NUMBERED)]
        shares = model.gradient_shares(field_id(name))
        if not shares:
            if name.endswith(POSITION) and name in parts and not entry.buckets:
                yield name, numbered[0]  # it is read for a cross alone
            continue
        busiest = max(shares, key=shares.__getitem__)  # among words, the one that draws most clicks
        common = (key for key in numbered if shares.get(key, 0) > _COMMON * shares[busiest])
        first = next(common, busiest)
        fits = entry.linear_only or first in numbered[:2]
        # The evidence decays, and an older checkpoint has counted no clicks.
        usual = max(sum(shares.values()), model.share_with(field_id(name))) >= _USUAL
        if declared or (fits and usual):
            yield name, first


def _is_named_like_a_position(name: str, entry: FeatureSettings) -> bool:
    """Guess from its name whether a field is a position.

    `ad_rank` may be one and `user_rank` is none, so such names need `linear_only` too.
    """
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name.rpartition(".")[2])}
    likely = words & _LIKELY_WORDS and (entry.linear_only or len(words) == 1)
    return bool(words & _SURE_WORDS or likely)
