"""Learning: the step for one example, and the kernel that takes it for each row of a batch.

`logit.py` defines the prediction p and the symbols. With error = weight * (p - label):

    gradient of w_i = error x_i
    gradient of v_i = error c_i x_i (s - c_i v_i x_i) / m

The first leaves a_i out, which makes a_i the field's own alpha. `ftrl` turns gradients into steps.
The weight is 1, unless negatives are sampled: see `sampling.py`.

Examples are taken in short runs, in three passes: guess each key's row from the index, confirm it
(admitting features and granting vectors), then predict and update. Each pass asks for memory well
before it needs it. The first two never look at a weight, so where a run ends changes nothing.
"""

from typing import Any

import numpy as np

from stream_ftrl.batches import NO_REQUEST, Features, LabelledRows
from stream_ftrl.kernels import inline, kernel, subroutine
from stream_ftrl.model import clock, ftrl, simd, tuning
from stream_ftrl.model.admission import draw
from stream_ftrl.model.logit import ablate_fields, gather, interact, is_ablated, sigmoid
from stream_ftrl.model.lookup import admit, guess_rows, look_up
from stream_ftrl.model.sampling import step_weight
from stream_ftrl.model.table import ABSENT, Store, index_has_capacity, used_bytes
from stream_ftrl.model.tuning import DECAY, FACTORS, LINEAR, UNKNOWN_FIELD
from stream_ftrl.model.workspace import (
    EvictionLimits,
    Hyperparameters,
    Scratch,
    ToLearn,
    ToPredict,
    entries_of,
    unsigned_range,
)

_RUN = 16
"""How many examples go through each pass together."""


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
    starts = rows.features.starts
    turns = to_predict.requests.turns
    while True:
        while predicted < len(turns) and turns[predicted] <= learnt:
            intercept = ftrl.intercept(bias[0], params.bias)
            predicted = _predict_run(store, intercept, params, to_predict, predicted)
        next_turn = turns[predicted] if predicted < len(turns) else len(rows.labels)
        run_end = min(learnt + _RUN, next_turn)

        guess_rows(store, rows.features.keys, scratch.rows, starts[learnt], starts[run_end])
        admitted = learnt
        while admitted < run_end:
            clock.advance(store.counts[0], rows.watermarks[admitted], params.longest_step)
            if not _may_learn(store, rows, limits, admitted):
                break
            to_learn.clocks[admitted] = store.counts[0].clock
            admit(store, params, rows, scratch, admitted)
            admitted += 1
        for example in range(learnt, admitted):
            prediction = _step(store, bias[0], params, rows, scratch, example, starts[admitted])
            to_learn.progressive[example] = prediction
            tuning.count_example(store.tuner, to_learn.clocks[example])

        if admitted == learnt:
            return admitted, predicted
        learnt = admitted


@inline
def _may_learn(store: Store, rows: LabelledRows, limits: EvictionLimits, example: int) -> bool:
    """Return whether the example needs no expiry, eviction or larger index first."""
    entries = rows.features.starts[example + 1] - rows.features.starts[example]
    return (
        store.counts[0].clock < limits.clock
        and used_bytes(store) <= limits.used_bytes
        and index_has_capacity(store, entries)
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
    looked_up: int,
) -> float:
    """Predict the example, move every weight that it has, and return the prediction."""
    features = rows.features
    terms = scratch.terms
    linear, per_m, vector_count = gather(store, params, features, scratch, example, looked_up)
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
    _update_linear(store, params, features, scratch, example, error, curvature, tunes)
    _update_factors(store, params, scratch, vector_count, s, error * per_m)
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
def _update_linear(
    store: Store,
    params: Hyperparameters,
    features: Features,
    scratch: Scratch,
    example: int,
    error: np.float32,
    curvature: np.float32,
    example_tunes: bool,
) -> None:
    """Move each linear weight, and give its field the hypergradients of its scale and decay."""
    more_nonzero = 0
    field = np.uint8(UNKNOWN_FIELD)
    scale_sum = decay_sum = 0.0  # of the hypergradients of the field's entries so far
    for i, entry in enumerate(entries_of(features, example)):
        if scratch.rows[entry] == ABSENT:
            continue
        row = store.rows[np.uint32(scratch.rows[entry])]
        term = scratch.terms[np.uint64(i)]
        if row.field != field:
            field = row.field
            scale_sum = decay_sum = 0.0
        scales = store.tuner.scales[field]
        x = features.values[entry]
        w = term.w
        a = np.float32(scales[LINEAR].value)
        g = error * x
        tunes = example_tunes and term.w_tunes

        more_nonzero -= ftrl.is_nonzero(row, params.linear)
        if params.learns_decay:
            if tunes:
                decay_sum = tuning.add_hypergradient(scales[DECAY], -a * g * row.w_trace, decay_sum)
            decay = np.float32(scales[DECAY].value) * scratch.idle_seconds[entry]
            ftrl.update_with_decay(row, w, g, a * curvature * x * x, decay, params.linear)
        else:
            ftrl.update_weight(row, w, g, params.linear)
        more_nonzero += ftrl.is_nonzero(row, params.linear)
        if tunes and params.self_tuning:
            scale_sum = tuning.add_hypergradient(scales[LINEAR], -a * g * w, scale_sum)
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
        if term.v_tunes:
            earlier = field_sum if term.field == field else 0.0
            field = term.field
            scale = store.tuner.scales[field, FACTORS]
            field_sum = tuning.add_hypergradient(scale, term.hypergradient, earlier)


# Requested predictions


@subroutine
def _predict_run(
    store: Store, intercept: float, params: Hyperparameters, to_predict: ToPredict, first: int
) -> int:
    """Predict a run of requests that share a turn, from `first` on. Return the next request."""
    rows = to_predict.requests.rows
    turns = to_predict.requests.turns
    scratch = to_predict.scratch
    results = to_predict.results
    features = rows.features
    stop = first + 1
    while stop < min(first + _RUN, len(turns)) and turns[stop] == turns[first]:
        stop += 1
    looked_up = features.starts[stop]
    look_up(store, features, scratch, features.starts[first], looked_up)
    for example in range(first, stop):
        linear, per_m, vector_count = gather(store, params, features, scratch, example, looked_up)
        pairs, _ = interact(store, scratch.terms, vector_count)
        results.predictions[example] = sigmoid(intercept + linear + per_m * pairs)
        if is_ablated(scratch, example):
            ablate_fields(store, rows, scratch, example, vector_count, intercept + linear)
        if len(results.linear):
            _read_linear(store, features, scratch, example, results.linear)
    return stop


@inline
def _read_linear(
    store: Store, features: Features, scratch: Scratch, example: int, linear: Any
) -> None:
    """Fill in the LINEAR_WEIGHT of each entry that the model knows."""
    for i, entry in enumerate(entries_of(features, example)):
        if scratch.rows[entry] != ABSENT:
            row = store.rows[scratch.rows[entry]]
            linear[entry].w = store.tuner.scales[row.field, LINEAR].value * scratch.terms[i].w
            linear[entry].n = row.root_n * row.root_n
