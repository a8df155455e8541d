"""Learning: the step for one example, and the kernel that takes it for each row of a batch.

`logit.py` defines the prediction p and the symbols. With error = weight * (p - label):

    gradient of w_i = error x_i
    gradient of v_i = error c_i x_i (s - c_i v_i x_i) / m

The first leaves a_i out, which makes a_i the field's own alpha. `ftrl` turns gradients into steps.
The weight is 1, unless negatives are sampled: see `sampling.py`.
"""

from typing import Any

import numpy as np

from stream_ftrl.batches import NO_REQUEST, Features, LabelledRows
from stream_ftrl.kernels import inline, kernel, subroutine
from stream_ftrl.model import clock, ftrl, simd, tuning
from stream_ftrl.model.admission import draw
from stream_ftrl.model.logit import (
    ablate_fields,
    gather,
    gathered_weight,
    interact,
    is_ablated,
    sigmoid,
)
from stream_ftrl.model.lookup import admit, begin_guessing, look_up
from stream_ftrl.model.sampling import step_weight
from stream_ftrl.model.table import ABSENT, Store, has_capacity, used_bytes
from stream_ftrl.model.tuning import DECAY, FACTORS, LINEAR, UNKNOWN_FIELD
from stream_ftrl.model.workspace import (
    GROUP_SIZE,
    EvictionLimits,
    Hyperparameters,
    Scratch,
    ToLearn,
    ToPredict,
    entries_of,
    place_in_groups,
    unsigned_range,
)


@kernel
def learn(
    store: Store,
    bias: Any,
    params: Hyperparameters,
    to_learn: ToLearn,
    to_predict: ToPredict,
    limits: EvictionLimits,
    learnt: int,
    predicted: int,
) -> tuple[int, int]:
    """Learn rows in order, and make each requested prediction at its turn.

    `learnt` and `predicted` say how many of each are done already. Return both counts when all are
    done, or when the next row must wait for expiry, eviction or a larger index.
    """
    rows = to_learn.rows
    scratch = to_learn.scratch
    turns = to_predict.requests.turns
    counts = store.counts[0]
    begin_guessing(store, rows.features, scratch, learnt)
    begin_guessing(store, to_predict.requests.rows.features, to_predict.scratch, predicted)
    while True:
        if predicted < len(turns) and turns[predicted] <= learnt:
            intercept = ftrl.intercept(bias[0], params.bias)
            predicted = _predict_due(store, intercept, params, to_predict, predicted, learnt)
        if learnt == len(rows.labels):
            return learnt, predicted
        clock.advance(counts, rows.watermarks[learnt], params.longest_step)
        if not _may_learn(store, rows, limits, learnt):
            return learnt, predicted
        admit(store, params, rows, scratch, learnt)
        to_learn.progressive[learnt] = _step(store, bias[0], params, rows, scratch, learnt)
        tuning.count_example(store.tuner, counts.clock)
        learnt += 1


@inline
def _may_learn(store: Store, rows: LabelledRows, limits: EvictionLimits, example: int) -> bool:
    """Return whether the example needs no expiry, eviction or larger index first."""
    entries = rows.features.starts[example + 1] - rows.features.starts[example]
    return (
        store.counts[0].clock < limits.clock
        and used_bytes(store) <= limits.used_bytes
        and has_capacity(store.lookup, store.counts[0].rows + entries, len(store.rows))
    )


# One example


@inline
def _step(
    store: Store,
    bias: Any,
    params: Hyperparameters,
    rows: LabelledRows,
    scratch: Scratch,
    example: int,
) -> float:
    """Predict the example, move every weight that it has, and return the prediction."""
    features = rows.features
    terms = scratch.terms
    linear, per_m, vector_count = gather(store, params, features, scratch, example)
    linear += ftrl.intercept(bias, params.bias)
    pairs, s = interact(store, terms, vector_count)
    progressive = sigmoid(linear + per_m * pairs)
    p = progressive  # dropout replaces it for the gradient
    if is_ablated(scratch, example):
        ablate_fields(store, rows, scratch, example, vector_count, linear)
    if params.dropout > 0:
        salt = np.float64(bias.z).view(np.int64)  # new at every step, and the same in every replay
        _drop_out(terms, vector_count, params.dropout, salt)
        pairs, s = interact(store, terms, vector_count)
        p = sigmoid(linear + per_m * pairs)

    weight = step_weight(store.counts[0], rows, example, p)
    error = np.float32(weight * (p - rows.labels[example]))
    request = rows.requests[example]
    tunes = request == NO_REQUEST or tuning.is_first_of_its_request(store.tuner, request)
    ftrl.update_bias(bias, rows.labels[example], rows.weights[example], error, params.bias)
    curvature = np.float32(weight * p * (1 - p))
    entry_count = features.starts[example + 1] - features.starts[example]
    for number in unsigned_range((entry_count + GROUP_SIZE - 1) // GROUP_SIZE):
        _step_linear(scratch.groups[number], error, curvature, params.linear)
    _update_factors(store, params, scratch, vector_count, s, error * per_m)
    _update_linear(store, params, scratch, entry_count, tunes)
    if tunes and params.self_tuning:
        _tune_factor_scales(store, terms, vector_count)
    return progressive


@inline
def _drop_out(terms: Any, vector_count: int, dropout: float, salt: Any) -> None:
    """Leave each vector out with the chance `dropout`, and scale the rest up to make up for it."""
    for i in range(vector_count):
        kept = draw(np.uint64(i), salt) >= dropout
        terms[i].x *= kept / (1 - dropout)


@inline
def _step_linear(group: Any, error: np.float32, curvature: np.float32, rates: ftrl.Rates) -> None:
    """Work out a group's steps, and the hypergradients of its fields' scales and decay rates."""
    x = simd.load(group.x)
    a = simd.load(group.a)
    g = error * x
    ftrl.step_with_decay(group, g, a * curvature * x * x, rates)
    slope = -1 * a * g
    simd.store(group.scale_hypergradient, slope * simd.load(group.w))
    simd.store(group.decay_hypergradient, slope * simd.load(group.w_trace))


@inline
def _update_linear(
    store: Store, params: Hyperparameters, scratch: Scratch, entry_count: int, example_tunes: bool
) -> None:
    """Move each linear weight by its step, and give its field the hypergradients."""
    more_nonzero = 0
    field = np.uint8(UNKNOWN_FIELD)
    scale_sum = decay_sum = 0.0  # of the hypergradients of the field's entries so far
    for i in unsigned_range(entry_count):
        lookup = scratch.lookups[i]
        if lookup.row == ABSENT:
            continue
        row = store.rows[np.uint32(lookup.row)]
        number, at = place_in_groups(i)
        group = scratch.groups[number]
        if row.field != field:
            field = row.field
            scale_sum = decay_sum = 0.0
        more_nonzero -= ftrl.is_nonzero(row, params.linear)
        row.z += group.step_of_z[at]
        more_nonzero += ftrl.is_nonzero(row, params.linear)
        row.root_n = group.new_root_n[at]
        if params.learns_decay:
            row.w_trace = group.new_w_trace[at]
            row.n_trace = group.new_n_trace[at]

        if example_tunes and lookup.tunes:
            scales = store.tuner.scales[field]
            if params.learns_decay:
                hypergradient = group.decay_hypergradient[at]
                decay_sum = tuning.add_hypergradient(scales[DECAY], hypergradient, decay_sum)
            if params.self_tuning:
                hypergradient = group.scale_hypergradient[at]
                scale_sum = tuning.add_hypergradient(scales[LINEAR], hypergradient, scale_sum)
    store.counts[0].nonzero_rows += more_nonzero


@inline
def _update_factors(
    store: Store,
    params: Hyperparameters,
    scratch: Scratch,
    vector_count: int,
    s: simd.Vector,
    error_per_m: np.float32,
) -> None:
    """Move each vector, and note the hypergradient of its field's scale in its term."""
    more_nonzero = 0
    for i in unsigned_range(vector_count):
        term = scratch.terms[i]
        vector = store.vectors[term.vector]
        v = simd.load(term.v)
        g = (s - v * term.x) * (error_per_m * term.x)
        ftrl.update_factors(vector, v, g, params.factors)
        term.hypergradient = -simd.total(v * g)
        more_nonzero -= scratch.shrinkages[i] < 0  # it was not zero before the step
    for i in unsigned_range(vector_count):
        vector = store.vectors[scratch.terms[i].vector]
        more_nonzero += ftrl.has_nonzero_factors(vector, params.factors)
    store.counts[0].nonzero_vectors += more_nonzero


@inline
def _tune_factor_scales(store: Store, terms: Any, vector_count: int) -> None:
    """Give each field the hypergradients that `_update_factors` noted."""
    field = np.uint8(UNKNOWN_FIELD)
    field_sum = 0.0
    for i in unsigned_range(vector_count):
        term = terms[i]
        if term.tunes:
            earlier = field_sum if term.field == field else 0.0
            field = term.field
            scale = store.tuner.scales[field, FACTORS]
            field_sum = tuning.add_hypergradient(scale, term.hypergradient, earlier)


# Requested predictions


@subroutine
def _predict_due(
    store: Store,
    intercept: float,
    params: Hyperparameters,
    to_predict: ToPredict,
    example: int,
    learnt: int,
) -> int:
    """Predict the requests whose turn has come, from `example` on. Return the next request."""
    rows = to_predict.requests.rows
    turns = to_predict.requests.turns
    scratch = to_predict.scratch
    results = to_predict.results
    features = rows.features
    while example < len(turns) and turns[example] <= learnt:
        look_up(store, features, scratch, example)
        linear, per_m, vector_count = gather(store, params, features, scratch, example)
        pairs, _ = interact(store, scratch.terms, vector_count)
        results.predictions[example] = sigmoid(intercept + linear + per_m * pairs)
        if is_ablated(scratch, example):
            ablate_fields(store, rows, scratch, example, vector_count, intercept + linear)
        if len(results.linear):
            _read_linear(store, features, scratch, example, results.linear)
        example += 1
    return example


@inline
def _read_linear(
    store: Store, features: Features, scratch: Scratch, example: int, linear: Any
) -> None:
    """Fill in the LINEAR_WEIGHT of each entry that the model knows."""
    for i, entry in enumerate(entries_of(features, example)):
        if scratch.lookups[i].row != ABSENT:
            row = store.rows[scratch.lookups[i].row]
            a = store.tuner.scales[row.field, LINEAR].value
            linear[entry].w = a * gathered_weight(scratch, i)
            linear[entry].n = row.root_n * row.root_n
