"""The factorization machine's prediction for one example. The formula is in `fm`.

Each loop does one short step for all entries. A processor overlaps the turns of such a loop, but
stalls in one that chains a sum, a root and a division.
"""

import math
from typing import Any

import numpy as np

from stream_ftrl.batches import Features, Floats, LabelledRows
from stream_ftrl.kernels import inline, prefetch, subroutine
from stream_ftrl.model import ftrl, simd, tuning
from stream_ftrl.model.simd import Lanes
from stream_ftrl.model.table import ABSENT, LOOKAHEAD, Store
from stream_ftrl.model.tuning import FACTORS, LINEAR, UNKNOWN_FIELD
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
        simd.store(term.v, ftrl.factors(vector, scratch.shrinkages[slot], rules.factors))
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
        w = ftrl.linear_weight(row, rules.linear)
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
    total = pairs = simd.zeros_like(store.vectors[0].z)
    for slot in slots(count):
        product = simd.load(terms[slot].v) * terms[slot].x
        pairs = pairs + total * product
        total = total + product
    return simd.total(pairs), total


@inline
def sigmoid(logit: Any) -> float:
    return 1 / (1 + math.exp(-bounded(logit)))


@inline
def bounded(logit: Any) -> float:
    return 0.0 if math.isnan(logit) else float(min(max(logit, -MAX_LOGIT), MAX_LOGIT))


# MERGED: What each field is worth: the loss that an example would add without it.

NO_ABLATIONS = np.zeros(0, np.float32)
_PROBES = 2**16  # fields are left out of this many examples, then of every second, and so on


def ablation_weights(before: int, weights: Floats) -> Floats:
    """What each example stands for, after `before` others. 0 for one that is not probed."""
    numbers = np.arange(before, before + len(weights))
    strides = 1 + numbers // _PROBES
    return np.where(numbers % strides, 0, strides * weights).astype(np.float32)


@inline
def is_probed(scratch: Scratch, example: int) -> bool:
    return len(scratch.probed) > 0 and scratch.probed[example] > 0


@subroutine
def leave_fields_out(
    store: Store,
    batch: LabelledRows,
    scratch: Scratch,
    example: int,
    count: int,
    linear: float,
) -> None:
    """Predict as a scorer would for an event that lacks the field, for each field in turn."""
    features, clicked = batch.features, batch.labels[example]
    terms, probes = scratch.terms, scratch.probes
    pairs, total = interact(store, terms, count)
    interacting = 0
    for entry in entries_of(features, example):
        interacting += features.interacts[entry]
    found = _take_shares(store, features, scratch, example, total)
    for at in slots(found):
        probe = probes[at]
        rest = (pairs - probe.pairs) / max(interacting - probe.interacting, 1)
        logit = bounded(linear - probe.linear + rest)
        probe.wrong = -logit if clicked else logit
    prediction = np.float32(sigmoid(linear + pairs / max(interacting, 1)))
    whole = np.float32(prediction if clicked else 1 - prediction)
    _add_losses(scratch, found, whole, scratch.probed[example])


@inline
def _take_shares(
    store: Store, features: Features, scratch: Scratch, example: int, total: Lanes
) -> int:
    """Fill a probe for each field that the model knows a value of, and return how many."""
    terms, last = scratch.terms, np.uint64(features.starts[example + 1] - 1)
    vector, found = 0, 0
    number, interacting, linear, pairs, rest = 0, 0, 0.0, 0.0, total
    for slot, entry in enumerate(entries_of(features, example)):
        interacting += features.interacts[entry]
        if scratch.rows[entry] != ABSENT:
            number = int(store.rows[np.uint32(scratch.rows[entry])].field)
            w = store.tuner.scales[np.uint8(number), LINEAR].value * terms[np.uint64(slot)].w
            linear += w * features.values[entry]
            if scratch.vectors[entry] != ABSENT:
                term = terms[np.uint64(vector)]
                product = simd.load(term.v) * term.x
                rest, vector = rest - product, vector + 1
                pairs += simd.total(rest * product)
        if entry == last or features.fields[entry + np.uint64(1)] != features.fields[entry]:
            probe = scratch.probes[np.uint64(found)]
            probe.field, probe.interacting = number, interacting
            probe.linear, probe.pairs = linear, pairs
            found += number != UNKNOWN_FIELD
            number, interacting, linear, pairs, rest = 0, 0, 0.0, 0.0, total
    return found


@inline
def _add_losses(scratch: Scratch, count: int, whole: np.float32, weight: float) -> None:
    """`whole` is the label's chance with all fields. Calls overlap only in loops this short."""
    probes = scratch.probes
    for at in slots(count):
        probes[at].wrong = np.exp(probes[at].wrong)
    for at in slots(count):
        added = np.log(whole * (np.float32(1) + probes[at].wrong))
        scratch.left_out[probes[at].field] += weight * added
    scratch.left_out[UNKNOWN_FIELD] += weight
