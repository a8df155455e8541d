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
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stream_ftrl.batches import Bools, Features, Floats, Hashes, Ints
from stream_ftrl.kernels import inline, kernel, prefetch, subroutine
from stream_ftrl.model import ftrl, lanes, tuning
from stream_ftrl.model.admission import draw
from stream_ftrl.model.bias import intercept, update_bias
from stream_ftrl.model.ftrl import Rates
from stream_ftrl.model.index import ABSENT, LOOKAHEAD, expect, find, guess
from stream_ftrl.model.lanes import Lanes
from stream_ftrl.model.table import Store, find_or_admit, index_has_room, used_bytes
from stream_ftrl.model.tuning import FACTORS, LINEAR, UNKNOWN_FIELD

MAX_LOGIT = 16.0
"""Keeps a float32 prediction strictly between 0 and 1."""
_RUN = 64
_PROBES = 2**16  # fields are left out of this many examples, then of every second, and so on
STANDING = np.dtype([("w", "f4"), ("n", "f4")])
"""A feature's linear weight as it would be published, and the evidence behind it."""
PROBE = np.dtype([("field", "u4"), ("wrong", "f4")])
"""A field's number, and the log odds of the wrong label without it, which become the odds."""


class Hyperparameters(NamedTuple):
    """The settings as kernels see them."""

    bias: Rates
    linear: Rates
    factors: Rates
    deviation: float
    min_count: int
    """Examples that earn a feature its vector; 0 in a linear model."""
    dropout: float
    self_tuning: bool


class TrainingBatch(NamedTuple):
    features: Features
    labels: Bools
    weights: Floats
    clocks: Ints
    requests: Hashes
    predictions: Floats


class UpkeepLimits(NamedTuple):
    """Learning stops for upkeep at this event time, or above this many bytes in use."""

    clock: int
    used_bytes: int


class Scratch(NamedTuple):
    rows: NDArray[np.int32]
    """For each entry of the batch: its row, or ABSENT."""
    vectors: NDArray[np.int32]
    """For each entry of the batch: its vector's place, or ABSENT."""
    terms: Any
    """For each entry of one example: what the prediction found and the update needs again."""
    standings: Any
    """Empty, or a STANDING for each entry of the examples that are only predicted."""
    probes: Any
    """A PROBE for each field of one example."""
    left_out: NDArray[np.float64]
    """By the field's number: the loss added without it. Place 0 has the weight of all examples."""


@kernel
def learn(
    store: Store,
    bias: Any,
    rules: Hyperparameters,
    batch: TrainingBatch,
    scratch: Scratch,
    limits: UpkeepLimits,
    first: int,
) -> int:
    """Predict and learn examples from `first` on. Returns the first that must wait for upkeep."""
    starts = batch.features.starts
    while first < len(batch.labels):
        last = min(first + _RUN, len(batch.labels))
        _guess_rows(store, batch.features.keys, scratch.rows, starts[first], starts[last])
        stop = first
        while stop < last and _may_learn(store, batch, limits, stop):
            if batch.weights[stop] > 0:
                _enrol(store, rules, batch, scratch, stop)
            else:
                _look_up(store, batch.features, scratch, starts[stop], starts[stop + 1])
            stop += 1
        for example in range(first, stop):
            _step(store, bias[0], rules, batch, scratch, example, starts[stop])
        if stop < last:
            return stop
        first = stop
    return first


@kernel
def predict(
    store: Store,
    bias: Any,
    rules: Hyperparameters,
    features: Features,
    scratch: Scratch,
    out: Floats,
) -> None:
    _look_up(store, features, scratch, features.starts[0], features.starts[-1])
    for example in range(len(out)):
        linear, scale, count = _gather(store, rules, features, scratch, example, len(features.keys))
        pairs, _ = _interact(store, scratch.terms, count)
        out[example] = sigmoid(intercept(bias[0], rules.bias) + linear + scale * pairs)
        _note_standings(store, features, scratch, example)


@inline
def _note_standings(store: Store, features: Features, scratch: Scratch, example: int) -> None:
    for slot, entry in enumerate(_entries(features, example)):
        if len(scratch.standings) and scratch.rows[entry] != ABSENT:
            row, standing = store.rows[scratch.rows[entry]], scratch.standings[entry]
            standing.w = store.tuner.scales[row.field, LINEAR].value * scratch.terms[slot].w
            standing.n = row.root_n * row.root_n


@inline
def _guess_rows(store: Store, keys: Any, rows: Any, start: int, stop: int) -> None:
    for entry in range(start, stop):
        expect(store.lookup, keys[np.uint64(min(entry + LOOKAHEAD, len(keys) - 1))])
        row = guess(store.lookup, keys[np.uint64(entry)])
        prefetch(store.rows, row)
        prefetch(store.rows, row + 1)  # a row may end in the next cache line
        rows[np.uint64(entry)] = row


@inline
def _look_up(store: Store, features: Features, scratch: Scratch, start: int, stop: int) -> None:
    for entry in range(start, stop):
        row = find(store.lookup, store.rows, features.keys[entry])
        number = store.rows[row].vector if row != ABSENT and features.interacts[entry] else 0
        scratch.rows[entry] = row
        scratch.vectors[entry] = len(store.vectors) - number if number > 0 else ABSENT


@inline
def _may_learn(store: Store, batch: TrainingBatch, limits: UpkeepLimits, example: int) -> bool:
    entries = batch.features.starts[example + 1] - batch.features.starts[example]
    return (
        batch.clocks[example] < limits.clock
        and used_bytes(store) <= limits.used_bytes
        and index_has_room(store, entries)
    )


@inline
def _enrol(
    store: Store, rules: Hyperparameters, batch: TrainingBatch, scratch: Scratch, example: int
) -> None:
    """Settle the row and the vector of each entry, and mark the rows as seen."""
    features, counts = batch.features, store.counts[0]
    counts.clock = max(counts.clock, batch.clocks[example])
    second = min(counts.clock // 1000, 2**32 - 1)
    for entry in _entries(features, example):
        key, found, place = features.keys[entry], int(np.int64(scratch.rows[entry])), ABSENT
        if found == ABSENT or store.rows[np.uint64(found)].key != key:
            found = scratch.rows[entry] = find_or_admit(store, key)
        if found != ABSENT:
            row = store.rows[np.uint64(found)]
            row.seen = second
            if row.field == UNKNOWN_FIELD:
                row.field = tuning.number_of(store.tuner, features.fields[entry])
            if features.interacts[entry]:
                if row.vector > 0:
                    place = len(store.vectors) - row.vector
                elif rules.min_count > 0:
                    _count_toward_vector(store, rules, row)
        scratch.vectors[entry] = place
    counts.examples += 1


@inline
def _count_toward_vector(store: Store, rules: Hyperparameters, row: Any) -> None:
    """A vector granted now takes part from the feature's next example on."""
    if 1 - row.vector < rules.min_count:
        row.vector -= 1
    elif used_bytes(store) + store.vectors.itemsize <= store.block_bytes:
        counts = store.counts[0]
        counts.vectors += 1
        row.vector = counts.vectors
        vector = store.vectors[len(store.vectors) - row.vector]
        ftrl.seed_factors(vector, row.key, rules.deviation, rules.factors)
        counts.nonzero_vectors += ftrl.has_nonzero_factors(vector, rules.factors)


@inline
def _step(
    store: Store,
    bias: Any,
    rules: Hyperparameters,
    batch: TrainingBatch,
    scratch: Scratch,
    example: int,
    end: int,
) -> None:
    features, terms, weight = batch.features, scratch.terms, batch.weights[example]
    linear, scale, count = _gather(store, rules, features, scratch, example, end)
    linear += intercept(bias, rules.bias)
    pairs, total = _interact(store, terms, count)
    prediction = batch.predictions[example] = sigmoid(linear + scale * pairs)
    if weight == 0:
        _note_standings(store, features, scratch, example)
        return
    number = store.tuner.progress[0].examples
    stride = 1 + number // _PROBES
    if number % stride == 0:
        _leave_fields_out(store, batch, scratch, example, count, linear, stride * weight)
    if rules.dropout > 0:
        _drop_out(terms, count, rules.dropout, np.float64(bias.z).view(np.int64))
        pairs, total = _interact(store, terms, count)
        prediction = sigmoid(linear + scale * pairs)

    error = np.float32(weight * (prediction - batch.labels[example]))
    tunes = rules.self_tuning and tuning.is_first_of_its_request(
        store.tuner, batch.requests[example]
    )
    update_bias(bias, batch.labels[example], weight, error, rules.bias)
    _update_linear(store, rules, features, scratch, example, error, tunes)
    _update_factors(store, rules, terms, count, total, error * scale, tunes)
    tuning.count_example(store.tuner, batch.clocks[example])


@subroutine
def _leave_fields_out(
    store: Store,
    batch: TrainingBatch,
    scratch: Scratch,
    example: int,
    count: int,
    linear: float,
    weight: float,
) -> None:
    """Predict as a scorer would for an event that lacks the field, for each field in turn."""
    features, clicked = batch.features, batch.labels[example]
    terms, probes = scratch.terms, scratch.probes
    first, stop = features.starts[example], features.starts[example + 1]
    pairs, total = _interact(store, terms, count)
    interacting, entry, vector, found = 0, first, 0, 0
    for each in range(first, stop):
        interacting += features.interacts[each]
    while entry < stop:
        field, number, own_linear, others = features.fields[entry], 0, 0.0, interacting
        rest, own_pairs = total, 0.0
        while entry < stop and features.fields[entry] == field:
            others -= features.interacts[entry]
            if scratch.rows[entry] != ABSENT:
                number = int(store.rows[scratch.rows[entry]].field)
                w = store.tuner.scales[number, LINEAR].value * terms[entry - first].w
                own_linear += w * features.values[entry]
                if scratch.vectors[entry] != ABSENT:
                    product = lanes.load(terms[vector].v) * terms[vector].x
                    rest, vector = rest - product, vector + 1
                    own_pairs += lanes.total(rest * product)
            entry += 1
        if number:
            logit = _bounded(linear - own_linear + (pairs - own_pairs) / max(others, 1))
            probes[found].field, probes[found].wrong = number, -logit if clicked else logit
            found += 1
    whole = np.float32(batch.predictions[example] if clicked else 1 - batch.predictions[example])
    _add_losses(scratch, found, whole, weight)


@inline
def _add_losses(scratch: Scratch, count: int, whole: np.float32, weight: float) -> None:
    """`whole` is the label's chance with all fields. Calls overlap only in loops this short."""
    probes = scratch.probes
    for at in range(count):
        probes[at].wrong = np.exp(probes[at].wrong)
    for at in range(count):
        added = np.log(whole * (np.float32(1) + probes[at].wrong))
        scratch.left_out[probes[at].field] += weight * added
    scratch.left_out[UNKNOWN_FIELD] += weight


@inline
def _update_linear(
    store: Store,
    rules: Hyperparameters,
    features: Features,
    scratch: Scratch,
    example: int,
    error: np.float32,
    tunes: bool,
) -> None:
    change, field, signal = 0, np.uint8(UNKNOWN_FIELD), 0.0
    for slot, entry in enumerate(_entries(features, example)):
        if scratch.rows[entry] != ABSENT:
            row, w = store.rows[np.uint32(scratch.rows[entry])], scratch.terms[slot].w
            gradient = error * features.values[entry]
            change -= ftrl.is_nonzero(row, rules.linear)
            ftrl.update(row, w, gradient, rules.linear)
            change += ftrl.is_nonzero(row, rules.linear)
            if tunes:
                earlier, field = signal if row.field == field else 0.0, row.field
                scale = store.tuner.scales[field, LINEAR]
                signal = tuning.add_signal(scale, -scale.value * w * gradient, earlier)
    store.counts[0].nonzero_rows += change


@inline
def _update_factors(
    store: Store,
    rules: Hyperparameters,
    terms: Any,
    count: int,
    total: Lanes,
    error: np.float32,
    tunes: bool,
) -> None:
    change, field, signal = 0, np.uint8(UNKNOWN_FIELD), 0.0
    for slot in range(count):
        term = terms[slot]
        vector, v = store.vectors[term.place], lanes.load(term.v)
        gradient = (total - v * term.x) * (error * term.x)
        ftrl.update_factors(vector, v, gradient, rules.factors)
        change += ftrl.has_nonzero_factors(vector, rules.factors) - term.nonzero
        if tunes:
            earlier, field = signal if term.field == field else 0.0, term.field
            scale = store.tuner.scales[field, FACTORS]
            signal = tuning.add_signal(scale, -lanes.total(v * gradient), earlier)
    store.counts[0].nonzero_vectors += change


@inline
def _gather(
    store: Store,
    rules: Hyperparameters,
    features: Features,
    scratch: Scratch,
    example: int,
    end: int,
) -> tuple[float, np.float32, int]:
    """Derive an example's weights into `terms`. Returns sum(a w x), 1 / m and the vector count."""
    linear, interacting, count, scales = 0.0, 0, 0, store.tuner.scales
    for slot, entry in enumerate(_entries(features, example)):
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
            term.x = scales[row.field, FACTORS].value * x
            length = ftrl.length_of(store.vectors[term.place])
            term.nonzero = length > rules.factors.l1
            lanes.store(term.v, ftrl.factors(store.vectors[term.place], length, rules.factors))
            count += 1
    return linear, np.float32(1 / max(interacting, 1)), count


@inline
def _interact(store: Store, terms: Any, count: int) -> tuple[float, Lanes]:
    """The sum over pairs, and s. Adding each term against those before it cancels nothing."""
    total = pairs = lanes.zeros_like(store.vectors[0].z)
    for slot in range(count):
        product = lanes.load(terms[slot].v) * terms[slot].x
        pairs = pairs + total * product
        total = total + product
    return lanes.total(pairs), total


@inline
def _drop_out(terms: Any, count: int, dropout: float, salt: Any) -> None:
    """The salt is the bias's z: new at every step, and the same in every replay."""
    for slot in range(count):
        kept = draw(np.uint64(slot), salt) >= dropout
        terms[slot].x *= kept / (1 - dropout)


@inline
def _entries(features: Features, example: int) -> range:
    """Unsigned, which spares every array access a test for a negative index."""
    return range(np.uint64(features.starts[example]), np.uint64(features.starts[example + 1]))


@inline
def sigmoid(logit: Any) -> float:
    return 1 / (1 + math.exp(-_bounded(logit)))


@inline
def _bounded(logit: Any) -> float:
    return 0.0 if math.isnan(logit) else float(min(max(logit, -MAX_LOGIT), MAX_LOGIT))
