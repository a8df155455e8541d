"""The factorization machine's prediction for one example, with all its fields or without one.

Rendle 2010, "Factorization Machines", with two scales for each field:

    logit = bias + sum_i a_i w_i x_i + (1 / m) sum_{i<j} <c_i v_i, c_j v_j> x_i x_j

Entry i has the value x_i, the linear weight w_i and the factor vector v_i. a_i and c_i are the
scales of its field. The pairs are those of the entries that interact, and m is their number without
any history. A running sum s of c_i v_i x_i gives all pairs in one pass over the entries.

An *ablation* predicts the example again without one field. The loss that this adds, over many
examples, is the field's importance.

Each loop does one short step for all entries. A processor overlaps the turns of such a loop, but
stalls in one that chains a sum, a root and a division.
"""

import math
from typing import Any

import numpy as np

from stream_ftrl.batches import Features, Floats, LabelledRows
from stream_ftrl.events.history import history_size
from stream_ftrl.kernels import inline, subroutine
from stream_ftrl.model import ftrl, simd
from stream_ftrl.model.table import ABSENT, Store
from stream_ftrl.model.tuning import DECAY, FACTORS, LINEAR, UNKNOWN_FIELD
from stream_ftrl.model.workspace import (
    SIMD_WIDTH,
    Hyperparameters,
    Scratch,
    entries_of,
    place_in_groups,
    unsigned_range,
)

MAX_LOGIT = 16.0
"""Keeps a float32 prediction strictly between 0 and 1."""

NO_ABLATIONS = np.zeros(0, np.float32)
"""The ablation weights with which no field is left out."""
_EXAMPLES_A_STRIDE = 2**16  # this many examples are all ablated, then every second, and so on


@inline
def sigmoid(logit: Any) -> float:
    """Return the probability 1 / (1 + exp(-logit)), which is never 0, 1 or NaN."""
    return 1 / (1 + math.exp(-_clip(logit)))


@inline
def _clip(logit: Any) -> float:
    return 0.0 if math.isnan(logit) else float(min(max(logit, -MAX_LOGIT), MAX_LOGIT))


@inline
def gather(
    store: Store, params: Hyperparameters, features: Features, scratch: Scratch, example: int
) -> tuple[float, np.float32, int]:
    """Derive the w and v of an example that was looked up, into `scratch.groups` and `terms`.

    Return sum(a w x), 1 / m, and how many vectors the example has.
    """
    linear = 0.0
    m = -history_size(features, example)
    vector_count = 0
    for i, entry in enumerate(entries_of(features, example)):
        m += features.interacts[entry]
        lookup = scratch.lookups[np.uint64(i)]
        if lookup.row == ABSENT:
            continue
        row = store.rows[np.uint32(lookup.row)]
        x = features.values[entry]
        field = row.field
        scales = store.tuner.scales[field]
        a = scales[LINEAR].value
        w = ftrl.linear_weight(row, params.linear)
        linear += a * (w * x)

        number, at = place_in_groups(i)
        group = scratch.groups[number]
        group.x[at] = x
        group.w[at] = w
        group.a[at] = a
        group.root_n[at] = row.root_n
        if params.learns_decay:
            group.decay[at] = np.float32(scales[DECAY].value) * lookup.idle_seconds
            group.w_trace[at] = row.w_trace
            group.n_trace[at] = row.n_trace
        if lookup.vector != ABSENT:
            term = scratch.terms[np.uint64(vector_count)]
            term.x = scales[FACTORS].value * x
            term.vector = lookup.vector
            term.field = field
            term.tunes = lookup.tunes
            vector_count += 1
    _gather_factors(store, params, scratch, vector_count)
    return linear, np.float32(1 / max(m, 1)), vector_count


@inline
def gathered_weight(scratch: Scratch, i: int) -> np.float32:
    """Return the w of the example's i-th entry."""
    number, at = place_in_groups(i)
    return np.float32(scratch.groups[number].w[at])


@inline
def _gather_factors(
    store: Store, params: Hyperparameters, scratch: Scratch, vector_count: int
) -> None:
    """Derive each listed vector's v."""
    shrinkages = scratch.shrinkages
    for i in unsigned_range(vector_count):
        shrinkages[i] = ftrl.squared_length(store.vectors[scratch.terms[i].vector])
    padding = -vector_count & (SIMD_WIDTH - 1)
    for i in unsigned_range(vector_count + padding):
        shrinkages[i] = ftrl.shrinkage(shrinkages[i], params.factors)
    for i in unsigned_range(vector_count):
        term = scratch.terms[i]
        simd.store(term.v, ftrl.factors(store.vectors[term.vector], shrinkages[i], params.factors))


@inline
def interact(store: Store, terms: Any, vector_count: int) -> tuple[float, simd.Vector]:
    """Return the sum over all pairs, and s, the sum of c v x.

    Each term is multiplied with the sum of those before it. Rendle's (s^2 - sum of squares) / 2
    gives the same, but loses digits to cancellation.
    """
    s = pairs = simd.zeros_like(store.vectors[0].z)
    for i in unsigned_range(vector_count):
        cvx = simd.load(terms[i].v) * terms[i].x
        pairs = pairs + s * cvx
        s = s + cvx
    return simd.total(pairs), s


# Ablations


def ablation_weights(before: int, weights: Floats) -> Floats:
    """Return what each example's ablations stand for, or 0 for an example that is passed over.

    `before` examples came before these. The more there were, the fewer are ablated.
    """
    ablated = np.zeros(len(weights), np.float32)
    start = 0
    while start < len(weights):
        stride = 1 + (before + start) // _EXAMPLES_A_STRIDE
        stop = stride * _EXAMPLES_A_STRIDE - before
        picked = slice(start + -(before + start) % stride, stop, stride)
        ablated[picked] = stride * weights[picked]
        start = stop
    return ablated


@inline
def is_ablated(scratch: Scratch, example: int) -> bool:
    """Return whether the example's fields are to be left out in turn."""
    return len(scratch.ablation_weights) > 0 and scratch.ablation_weights[example] > 0


@subroutine
def ablate_fields(
    store: Store,
    rows: LabelledRows,
    scratch: Scratch,
    example: int,
    vector_count: int,
    linear: float,
) -> None:
    """Predict as a scorer would without each field in turn, and count the loss that this adds.

    The example has just been gathered, and `linear` includes the bias.
    """
    features = rows.features
    clicked = rows.labels[example]
    pairs, s = interact(store, scratch.terms, vector_count)
    m = -history_size(features, example)
    for entry in entries_of(features, example):
        m += features.interacts[entry]
    field_count = _split_by_field(store, features, scratch, example, s)
    for i in unsigned_range(field_count):
        ablation = scratch.ablations[i]
        other_pairs = (pairs - ablation.pairs) / max(m - ablation.interacting, 1)
        logit = _clip(linear - ablation.linear + other_pairs)
        ablation.wrong = -logit if clicked else logit
    prediction = np.float32(sigmoid(linear + pairs / max(m, 1)))
    likelihood = np.float32(prediction if clicked else 1 - prediction)
    _add_losses(scratch, field_count, likelihood, scratch.ablation_weights[example])


@inline
def _split_by_field(
    store: Store, features: Features, scratch: Scratch, example: int, s: simd.Vector
) -> int:
    """Note each field's part of the logit in `scratch.ablations`, and return how many there are.

    A field is passed over if the model knows none of its entries.
    """
    terms = scratch.terms
    last = np.uint64(features.starts[example + 1] - 1)
    before_history = len(entries_of(features, example)) - history_size(features, example)
    field_count = vector_count = 0
    field = interacting = 0
    linear = pairs = 0.0
    others = s  # without the field's vectors so far, so that no pair counts twice
    for i, entry in enumerate(entries_of(features, example)):
        interacting += features.interacts[entry] and i < before_history
        lookup = scratch.lookups[np.uint64(i)]
        if lookup.row != ABSENT:
            field = int(store.rows[np.uint32(lookup.row)].field)
            a = store.tuner.scales[np.uint8(field), LINEAR].value
            linear += a * gathered_weight(scratch, i) * features.values[entry]
            if lookup.vector != ABSENT:
                term = terms[np.uint64(vector_count)]
                vector_count += 1
                cvx = simd.load(term.v) * term.x
                others = others - cvx
                pairs += simd.total(others * cvx)
        if entry == last or features.fields[entry + np.uint64(1)] != features.fields[entry]:
            ablation = scratch.ablations[np.uint64(field_count)]
            ablation.field = field
            ablation.interacting = interacting
            ablation.linear = linear
            ablation.pairs = pairs
            field_count += field != UNKNOWN_FIELD
            field = interacting = 0
            linear = pairs = 0.0
            others = s
    return field_count


@inline
def _add_losses(scratch: Scratch, field_count: int, likelihood: np.float32, weight: float) -> None:
    """Add each field's log loss, less that of the whole example, to `scratch.added_loss`.

    `likelihood` is the label's chance with all fields. Without one, it is 1 / (1 + the odds of the
    wrong label). exp and log have a loop each, since calls overlap only in loops this short.
    """
    ablations = scratch.ablations
    for i in unsigned_range(field_count):
        ablations[i].wrong = np.exp(ablations[i].wrong)
    for i in unsigned_range(field_count):
        added = np.log(likelihood * (np.float32(1) + ablations[i].wrong))
        scratch.added_loss[ablations[i].field] += weight * added
    scratch.added_loss[UNKNOWN_FIELD] += weight
