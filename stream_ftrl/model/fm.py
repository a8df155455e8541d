"""The factorization machine's kernels (Rendle 2010, "Factorization Machines").

    logit = bias + sum_i a_i w_i x_i + (1 / m) sum_{i<j} <c_i v_i, c_j v_j> x_i x_j

a and c are the scales of the entry's field, and the pairs are those of the m entries that interact.
A running sum s of c_i v_i x_i gives them in one pass over the entries, and the gradient for v_i is
c_i x_i (s - c_i v_i x_i) / m. That for w_i leaves a_i out, which makes a_i the field's own alpha.

Examples are taken in short runs, in three passes: guess each key's row from the index, confirm it
(admitting features and granting vectors), then predict and update. Each pass asks for memory well
before it needs it. The first two never look at a weight, so where a run ends changes nothing.
"""

import math
from typing import Any

import numpy as np

from stream_ftrl.batches import NO_REQUEST, Features, Floats, LabelledRows
from stream_ftrl.kernels import inline, kernel, subroutine
from stream_ftrl.model import ftrl, simd, tuning
from stream_ftrl.model.admission import draw
from stream_ftrl.model.ftrl import intercept, update_bias
from stream_ftrl.model.logit import gather, interact, is_probed, leave_fields_out, sigmoid
from stream_ftrl.model.lookup import admit, guess_rows, look_up
from stream_ftrl.model.simd import Lanes
from stream_ftrl.model.table import ABSENT, Store, index_has_room, used_bytes
from stream_ftrl.model.tuning import FACTORS, FORGETTING, LINEAR, UNKNOWN_FIELD
from stream_ftrl.model.workspace import (
    Asking,
    Centre,
    EvictionLimits,
    Hyperparameters,
    Scratch,
    entries_of,
    slots,
)

_RUN = 16


@kernel
def learn(
    store: Store,
    bias: Any,
    rules: Hyperparameters,
    learning: tuple[LabelledRows, Scratch, Floats],
    asking: Asking,
    centre: Centre,
    limits: EvictionLimits,
    done: tuple[int, int],
) -> tuple[int, int]:
    """Go on after `done` examples and questions. Returns both counts when upkeep is due."""
    (batch, scratch, predictions), (prediction_requests, _, _), (first, answered) = (
        learning,
        asking,
        done,
    )
    starts, turns = batch.features.starts, prediction_requests.turns
    while True:
        if answered < len(turns) and turns[answered] <= first:
            base = _centred(store, intercept(bias[0], rules.bias), rules, centre)
            while answered < len(turns) and turns[answered] <= first:
                answered = _answer_run(store, base, rules, asking, answered)
        last = min(first + _RUN, turns[answered] if answered < len(turns) else len(batch.labels))
        guess_rows(store, batch.features.keys, scratch.rows, starts[first], starts[last])
        stop = first
        while stop < last and _may_learn(store, batch, limits, stop):
            admit(store, rules, batch, scratch, stop)
            stop += 1
        for example in range(first, stop):
            predictions[example] = _step(
                store, bias[0], rules, batch, scratch, example, starts[stop]
            )
        if stop == first:
            return stop, answered
        first = stop


@subroutine
def _centred(store: Store, base: float, rules: Hyperparameters, centre: Centre) -> float:
    """The intercept that keeps the anchors at their level, however the weights have wandered."""
    predictions, answered, total = centre.anchors[2].predictions, 0, 0.0
    while answered < len(predictions):
        answered = _answer_run(store, base, rules, centre.anchors, answered)
    for p in predictions:
        total += math.log(p / (1.0 - p))
    return base + centre.level - total / answered if answered else base


@subroutine
def _answer_run(
    store: Store, base: float, rules: Hyperparameters, asking: Asking, first: int
) -> int:
    """Predict some questions that share a turn, and return the next."""
    (rows, turns), scratch, answers = asking
    features, stop = rows.features, first + 1
    while stop < min(first + _RUN, len(turns)) and turns[stop] == turns[first]:
        stop += 1
    end = features.starts[stop]
    look_up(store, features, scratch, features.starts[first], end)
    for example in range(first, stop):
        linear, scale, count = gather(store, rules, features, scratch, example, end)
        pairs, _ = interact(store, scratch.terms, count)
        answers.predictions[example] = sigmoid(base + linear + scale * pairs)
        if is_probed(scratch, example):
            leave_fields_out(store, rows, scratch, example, count, base + linear)
        if len(answers.linear):
            _read_linear(store, features, scratch, example, answers.linear)
    return stop


@inline
def _read_linear(
    store: Store, features: Features, scratch: Scratch, example: int, linear: Any
) -> None:
    for slot, entry in enumerate(entries_of(features, example)):
        if scratch.rows[entry] != ABSENT:
            row = store.rows[scratch.rows[entry]]
            linear[entry].w = store.tuner.scales[row.field, LINEAR].value * scratch.terms[slot].w
            linear[entry].n = row.root_n * row.root_n


@inline
def _may_learn(store: Store, batch: LabelledRows, limits: EvictionLimits, example: int) -> bool:
    entries = batch.features.starts[example + 1] - batch.features.starts[example]
    return (
        batch.watermarks[example] < limits.watermark
        and used_bytes(store) <= limits.used_bytes
        and index_has_room(store, entries)
    )


@inline
def _step(
    store: Store,
    bias: Any,
    rules: Hyperparameters,
    batch: LabelledRows,
    scratch: Scratch,
    example: int,
    end: int,
) -> float:
    features, terms, weight = batch.features, scratch.terms, batch.weights[example]
    linear, scale, count = gather(store, rules, features, scratch, example, end)
    linear += intercept(bias, rules.bias)
    pairs, total = interact(store, terms, count)
    prediction = progressive = sigmoid(linear + scale * pairs)
    if is_probed(scratch, example):
        leave_fields_out(store, batch, scratch, example, count, linear)
    if rules.dropout > 0:
        _drop_out(terms, count, rules.dropout, np.float64(bias.z).view(np.int64))
        pairs, total = interact(store, terms, count)
        prediction = sigmoid(linear + scale * pairs)

    error = np.float32(weight * (prediction - batch.labels[example]))
    request = batch.requests[example]
    first = request == NO_REQUEST or tuning.is_first_of_its_request(store.tuner, request)
    update_bias(bias, batch.labels[example], weight, error, rules.bias)
    curvature = np.float32(weight * prediction * (1 - prediction))
    _update_linear(store, rules, features, scratch, example, error, curvature, first)
    _update_factors(store, rules, scratch, count, total, error * scale)
    if first and rules.self_tuning:
        _signal_factors(store, terms, count)
    tuning.count_example(store.tuner, batch.watermarks[example])
    return progressive


@inline
def _update_linear(
    store: Store,
    rules: Hyperparameters,
    features: Features,
    scratch: Scratch,
    example: int,
    error: np.float32,
    curvature: np.float32,
    first: bool,
) -> None:
    change, field, of_scale, of_rate = 0, np.uint8(UNKNOWN_FIELD), 0.0, 0.0
    for slot, entry in enumerate(entries_of(features, example)):
        if scratch.rows[entry] == ABSENT:
            continue
        row, term = store.rows[np.uint32(scratch.rows[entry])], scratch.terms[np.uint64(slot)]
        if row.field != field:
            field, of_scale, of_rate = row.field, 0.0, 0.0
        scales, x, w = store.tuner.scales[field], features.values[entry], term.w
        a, gradient, tunes = np.float32(scales[LINEAR].value), error * x, first and term.w_tunes
        change -= ftrl.is_nonzero(row, rules.linear)
        if rules.learns_to_forget:
            if tunes:
                of_rate = tuning.add_signal(scales[FORGETTING], -a * gradient * row.trace, of_rate)
            faded = np.float32(scales[FORGETTING].value) * scratch.idle[entry]
            ftrl.update_with_decay(row, w, gradient, a * curvature * x * x, faded, rules.linear)
        else:
            ftrl.update_weight(row, w, gradient, rules.linear)
        change += ftrl.is_nonzero(row, rules.linear)
        if tunes and rules.self_tuning:
            of_scale = tuning.add_signal(scales[LINEAR], -a * gradient * w, of_scale)
    store.counts[0].nonzero_rows += change


@inline
def _update_factors(
    store: Store,
    rules: Hyperparameters,
    scratch: Scratch,
    count: int,
    total: Lanes,
    error: np.float32,
) -> None:
    change = 0
    for slot in slots(count):
        term = scratch.terms[slot]
        vector, v = store.vectors[term.place], simd.load(term.v)
        gradient = (total - v * term.x) * (error * term.x)
        ftrl.update_factors(vector, v, gradient, rules.factors)
        term.signal = -simd.total(v * gradient)
        change -= scratch.shrinkages[slot] < 0
    for slot in slots(count):
        change += ftrl.has_nonzero_factors(store.vectors[scratch.terms[slot].place], rules.factors)
    store.counts[0].nonzero_vectors += change


@inline
def _signal_factors(store: Store, terms: Any, count: int) -> None:
    field, signal = np.uint8(UNKNOWN_FIELD), 0.0
    for slot in slots(count):
        term = terms[slot]
        if term.tunes:
            earlier, field = signal if term.field == field else 0.0, term.field
            signal = tuning.add_signal(store.tuner.scales[field, FACTORS], term.signal, earlier)


@inline
def _drop_out(terms: Any, count: int, dropout: float, salt: Any) -> None:
    """The salt is the bias's z: new at every step, and the same in every replay."""
    for slot in range(count):
        kept = draw(np.uint64(slot), salt) >= dropout
        terms[slot].x *= kept / (1 - dropout)
