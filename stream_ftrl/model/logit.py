"""The factorization machine's prediction for one example. The formula is in `fm`."""

import math
from typing import Any

import numpy as np

from stream_ftrl.batches import Features
from stream_ftrl.kernels import inline, prefetch
from stream_ftrl.model import ftrl, lanes, tuning
from stream_ftrl.model.index import ABSENT, LOOKAHEAD
from stream_ftrl.model.lanes import Lanes
from stream_ftrl.model.table import Store
from stream_ftrl.model.tuning import FACTORS, LINEAR
from stream_ftrl.model.workspace import Hyperparameters, Scratch, entries_of

MAX_LOGIT = 16.0
"""Keeps a float32 prediction strictly between 0 and 1."""


@inline
def gather(
    store: Store,
    rules: Hyperparameters,
    features: Features,
    scratch: Scratch,
    example: int,
    end: int,
) -> tuple[float, np.float32, int]:
    """Derive an example's weights into `terms`. Returns sum(a w x), 1 / m and the vector count."""
    linear, interacting, count, scales = 0.0, 0, 0, store.tuner.scales
    for slot, entry in enumerate(entries_of(features, example)):
        coming = np.uint64(min(int(np.int64(entry)) + LOOKAHEAD, end - 1))
        prefetch(store.vectors, scratch.vectors[coming])
        interacting += features.interacts[entry]
        if scratch.rows[entry] == ABSENT:
            continue
        row, x = store.rows[np.uint32(scratch.rows[entry])], features.values[entry]
        w = scratch.terms[slot].w = ftrl.weight(row, rules.linear)
        linear += scales[row.field, LINEAR].value * (w * x)
        if scratch.vectors[entry] != ABSENT:
            term = scratch.terms[np.uint64(count)]
            term.place, term.field = scratch.vectors[entry], row.field
            term.tunes = not tuning.may_chase_siblings(row, scratch.lately[entry])
            term.x = scales[row.field, FACTORS].value * x
            length = ftrl.length_of(store.vectors[term.place])
            term.nonzero = length > rules.factors.l1
            lanes.store(term.v, ftrl.factors(store.vectors[term.place], length, rules.factors))
            count += 1
    return linear, np.float32(1 / max(interacting, 1)), count


@inline
def interact(store: Store, terms: Any, count: int) -> tuple[float, Lanes]:
    """The sum over pairs, and s. Adding each term against those before it cancels nothing."""
    total = pairs = lanes.zeros_like(store.vectors[0].z)
    for slot in range(count):
        product = lanes.load(terms[slot].v) * terms[slot].x
        pairs = pairs + total * product
        total = total + product
    return lanes.total(pairs), total


@inline
def sigmoid(logit: Any) -> float:
    return 1 / (1 + math.exp(-bounded(logit)))


@inline
def bounded(logit: Any) -> float:
    return 0.0 if math.isnan(logit) else float(min(max(logit, -MAX_LOGIT), MAX_LOGIT))
