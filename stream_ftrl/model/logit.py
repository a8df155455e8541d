"""The factorization machine's prediction for one example. The formula is in `fm`.

Each loop does one short step for all entries. A processor overlaps the turns of such a loop, but
stalls in one that chains a sum, a root and a division.
"""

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
from stream_ftrl.model.workspace import SIMD_WIDTH, Hyperparameters, Scratch, entries_of, slots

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
    linear, count = _read_rows(store, rules, features, scratch, example)
    _find_shrinkages(store, rules, scratch, count)
    for slot in slots(count):
        term = scratch.terms[slot]
        vector = store.vectors[term.place]
        lanes.store(term.v, ftrl.factors(vector, scratch.shrinkages[slot], rules.factors))
    interacting, last = 0, np.uint64(end - 1)
    for entry in entries_of(features, example):
        prefetch(store.vectors, scratch.vectors[min(entry + np.uint64(LOOKAHEAD), last)])
        interacting += features.interacts[entry]
    return linear, np.float32(1 / max(interacting, 1)), count


@inline
def _read_rows(
    store: Store, rules: Hyperparameters, features: Features, scratch: Scratch, example: int
) -> tuple[float, int]:
    linear, count = 0.0, 0
    for slot, entry in enumerate(entries_of(features, example)):
        if scratch.rows[entry] == ABSENT:
            continue
        row, x = store.rows[np.uint32(scratch.rows[entry])], features.values[entry]
        field, place = row.field, scratch.vectors[entry]
        scales, tunes = store.tuner.scales[field], tuning.may_tune(row, scratch.lately[entry])
        w = ftrl.weight(row, rules.linear)
        linear += scales[LINEAR].value * (w * x)
        own = scratch.terms[np.uint64(slot)]
        own.w, own.w_tunes = w, tunes
        if place != ABSENT:
            term = scratch.terms[np.uint64(count)]
            term.x = scales[FACTORS].value * x
            term.place, term.field, term.tunes = place, field, tunes
            count += 1
    return linear, count


@inline
def _find_shrinkages(store: Store, rules: Hyperparameters, scratch: Scratch, count: int) -> None:
    shrinkages = scratch.shrinkages
    for slot in slots(count):
        shrinkages[slot] = ftrl.squared_length(store.vectors[scratch.terms[slot].place])
    for slot in slots(count + (-count & SIMD_WIDTH - 1)):
        shrinkages[slot] = ftrl.shrinkage(shrinkages[slot], rules.factors)


@inline
def interact(store: Store, terms: Any, count: int) -> tuple[float, Lanes]:
    """The sum over pairs, and s. Adding each term against those before it cancels nothing."""
    total = pairs = lanes.zeros_like(store.vectors[0].z)
    for slot in slots(count):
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
