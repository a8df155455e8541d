"""The truth behind simulated traffic: which ids turn up, and how likely each row is to be clicked.

    logit = bias + sum_f w[f, rank_f] + sum_{f<g} <v[f, rank_f], v[g, rank_g]>

Fields are independent, and within a field the id of rank r has a chance of about 1/r (Zipf).
Every w and v has mean zero under those chances. An interaction therefore adds nothing, on
average, to the logit of any one id, and a linear model cannot learn it.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Floats

RANK = 3
LINEAR_DEVIATION = 0.8
_CALIBRATION_ROWS = 50_000

Ranks = NDArray[np.int32]
"""One row for each field, one column for each event."""


class WorldField(NamedTuple):
    cardinality: int
    strength: float
    """The relative size of the linear effects."""
    interacts: bool = False


FIELD_CYCLE = (
    WorldField(30, 1.0, interacts=True),
    WorldField(200, 1.0, interacts=True),
    WorldField(8, 1.0),
    WorldField(100_000, 0.4),
    WorldField(60, 0.0, interacts=True),
    WorldField(1_000, 0.0),
    WorldField(4, 1.0),
    WorldField(500, 1.0, interacts=True),
    WorldField(3_000, 0.7),
    WorldField(24, 0.0),
    WorldField(1_000_000, 0.0),
)


def uneven(fields: list[WorldField]) -> list[WorldField]:
    """As in real logs: each useful field is worth half as much as the one before, the later half
    of the fields are noise, and only the first three that can interact do."""
    useful = [at for at, field in enumerate(fields[: len(fields) // 2 + 1]) if field.strength]
    paired = [at for at, field in enumerate(fields) if field.interacts][:3]
    return [
        WorldField(field.cardinality, 0.5 ** useful.index(at) if at in useful else 0, at in paired)
        for at, field in enumerate(fields)
    ]


def draw_ranks(fields: list[WorldField], draws: Floats) -> Ranks:
    """From uniform draws. Rank r has the chance log((r + 2) / (r + 1)) / log(cardinality + 1)."""
    cardinalities = np.array([[field.cardinality] for field in fields], np.int32)
    draws *= np.log1p(cardinalities, dtype=np.float32)
    ranks: Ranks = np.minimum(np.exp(draws).astype(np.int32), cardinalities) - 1
    return ranks


class World:
    """One draw of all effects, with the bias that gives the click rate asked for."""

    def __init__(
        self,
        fields: list[WorldField],
        click_rate: float,
        interactions: float,
        rng: np.random.Generator,
    ) -> None:
        scale = LINEAR_DEVIATION / np.linalg.norm([field.strength for field in fields])
        self._linear = {
            index: _effects(field, 1, scale * field.strength, rng)[0]
            for index, field in enumerate(fields)
            if field.strength
        }
        paired = [index for index, field in enumerate(fields) if field.interacts]
        terms = max(1, RANK * len(paired) * (len(paired) - 1) // 2)
        scale = (interactions**2 / terms) ** 0.25
        self._vectors = {index: _effects(fields[index], RANK, scale, rng) for index in paired}
        ranks = draw_ranks(fields, rng.random((len(fields), _CALIBRATION_ROWS), np.float32))
        self._bias = _bias_for(click_rate, self._effect(ranks))

    def probabilities(self, ranks: Ranks, shifts: Floats) -> Floats:
        """`shifts` are added to the logits."""
        return _sigmoid(self._effect(ranks) + self._bias + shifts)

    def _effect(self, ranks: Ranks) -> Floats:
        effect = np.zeros(ranks.shape[1], np.float32)
        for field, weights in self._linear.items():
            effect += weights.take(ranks[field])
        earlier = np.zeros((RANK, ranks.shape[1]), np.float32)
        for field, table in self._vectors.items():
            vectors = table.take(ranks[field], axis=1)
            effect += (earlier * vectors).sum(axis=0)
            earlier += vectors
        return effect


def _effects(field: WorldField, rows: int, deviation: float, rng: np.random.Generator) -> Floats:
    """Random effects with mean zero and the given deviation, under the ids' own chances."""
    chances = np.diff(np.log1p(np.arange(field.cardinality + 1))) / np.log1p(field.cardinality)
    effects = rng.standard_normal((rows, field.cardinality))
    effects -= (effects * chances).sum(axis=1, keepdims=True)
    effects *= deviation / np.sqrt((effects**2 * chances).sum(axis=1, keepdims=True))
    return effects.astype(np.float32)


def _bias_for(click_rate: float, effects: Floats) -> float:
    low, high = -30.0, 30.0
    while high - low > 1e-4:
        middle = (low + high) / 2
        if _sigmoid(effects + middle).mean() < click_rate:
            low = middle
        else:
            high = middle
    return low


def _sigmoid(logits: Floats) -> Floats:
    # Beyond 16, float32 rounds the result to 1, and the floor's log loss would be undefined.
    return np.asarray(1 / (1 + np.exp(-logits.clip(-60, 16))), np.float32)
