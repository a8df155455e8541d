"""The fresh layer: corrections to linear weights, learnt from early labels.

For each feature, early labels say that its linear weight should be z / h, with the precision h.
Both fade. The model says w, which counts as much as lambda, and so the correction is

    d = (z - h w) / (lambda + h)

w is read anew each time, so whatever the model catches up on is taken off at once. Each field
learns two lambdas. A feature with the evidence n has the less of `usual` and `newcomer` + n / 8:
FTRL takes small steps, so its weight is worth much less than its evidence.
"""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import NO_REQUEST, NO_ROWS, Bools, Features, Floats, Hashes, LabelledRows
from stream_ftrl.fresh.early_share import (
    SHARE,
    STRETCH,
    STRETCHES,
    compare_early,
    count_early,
    count_exact,
    early_share,
    is_implausible,
)
from stream_ftrl.kernels import inline, kernel, prefetch
from stream_ftrl.model.logit import sigmoid
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import NO_QUESTIONS, Answers, Questions

MOST_CORRECTION = 2.0
_IGNORANCE = 0.5  # what a model predicts that has learnt nothing
_STEP = 1 / 128  # corrections move in steps, so that deltas stay small
_SETS, _WAYS, _FIELDS, _REQUESTS = 2**17, 4, 1021, 4096
_SLOT = np.dtype([("key", "u8"), ("z", "f8"), ("h", "f4"), ("field", "u4"), ("clock", "i8")])
_LAMBDA = np.dtype([("value", "f8"), ("squares", "f8")])
_TERM = np.dtype([("slot", "i8"), ("d", "f8"), ("stiffness", "f8"), ("kind", "i8")])
_SCORE = np.dtype(
    [(name, "f8") for name in ("tau", "gain", "loss", "heaviest")] + [("clock", "i8")]
)
_USUAL, _NEWCOMER = range(2)
_FIRST_NEWCOMER, _LEAST_LAMBDA, _MOST_LAMBDAS = 2.0, 0.3, (100_000.0, 1000.0)


class Fitness(IntEnum):
    """Only ON is served."""

    ON = 0
    WARMING = 1
    IMPLAUSIBLE = 2
    NO_GAIN = 3


class Correction(NamedTuple):
    keys: Hashes
    """Ascending."""
    values: Floats

    @classmethod
    def of(cls, by_key: Mapping[int, float]) -> Self:
        keys = sorted(by_key)
        return cls(np.array(keys, np.uint64), np.array([by_key[key] for key in keys], np.float32))

    def beside(self, other: "Correction") -> "Correction":
        """For two that share no key."""
        order = np.argsort(keys := np.append(self.keys, other.keys))
        return Correction(keys[order], np.append(self.values, other.values)[order])


class _Memory(NamedTuple):
    slots: Any
    lambdas: Any
    requests: Hashes
    share: Any
    stretches: Any
    score: Any


class Corrections:
    def __init__(self, lag: int) -> None:
        """`lag` is how long an exact label takes."""
        self._memory = memory = _Memory(
            np.zeros(_SETS * _WAYS, _SLOT),
            np.zeros((_FIELDS, 2), _LAMBDA),
            np.zeros(_REQUESTS, np.uint64),
            np.zeros(1, SHARE),
            np.zeros(STRETCHES, STRETCH),
            np.zeros(1, _SCORE),
        )
        memory.share["width"], memory.score["tau"] = -(-2 * lag // STRETCHES), lag / 2

    @property
    def fitness(self) -> Fitness:
        return Fitness(_summary(self._memory)[0])

    @property
    def early_share(self) -> float:
        return _summary(self._memory)[1]

    @property
    def gain(self) -> float:
        """The share of the model's loss on recent early labels that the layer saves."""
        score = self._memory.score[0]
        return float(score["gain"] / score["loss"]) if score["loss"] else 0.0

    def learn_exact(self, rows: LabelledRows) -> None:
        """Take rows that the model has learnt."""
        self.follow(rows, NO_QUESTIONS, np.zeros(0, np.bool_), Answers.room(NO_ROWS.features))

    def learn_early(self, rows: LabelledRows, model: Model) -> None:
        answers = model.answer(rows, with_linear=True)
        self.follow(NO_ROWS, Questions.at_once(rows), np.ones(rows.size, np.bool_), answers)

    def follow(
        self, exact: LabelledRows, questions: Questions, early: Bools, answers: Answers
    ) -> Floats:
        """Go through what the model has just learnt and answered, in the same order.

        The `early` questions are learnt. Returns the predictions, with the others corrected.
        """
        corrected = answers._replace(predictions=answers.predictions.copy())
        terms = np.empty(np.diff(questions.rows.features.starts).max(initial=0), _TERM)
        _follow(self._memory, exact, questions, early, corrected, terms)
        return corrected.predictions

    def of(self, model: Model) -> Correction:
        """What is to be added to the model's linear weights now."""
        slots = self._memory.slots[self._memory.slots["h"] > 0]
        size, keys = len(slots), slots["key"].copy()
        ones, values = np.ones(size, np.float32), np.empty(size, np.float32)
        alone = Features(np.arange(size + 1), keys, ones, ones == 0, slots["field"].copy())
        linear = model.answer(LabelledRows.unlabelled(alone), with_linear=True).linear
        _serve(self._memory, slots, linear, values)
        order = np.flatnonzero(values)[np.argsort(keys[values != 0])]
        return Correction(keys[order], values[order])


@kernel
def _summary(memory: _Memory) -> tuple[int, float]:
    return _fitness(memory), early_share(memory.share[0])


@kernel
def _serve(memory: _Memory, slots: Any, linear: Any, values: Floats) -> None:
    for at in range(len(slots)):
        values[at] = _in_steps(_correction(memory, slots[at], linear[at])[0])


@kernel
def _follow(
    memory: _Memory,
    exact: LabelledRows,
    questions: Questions,
    early: Bools,
    answers: Answers,
    terms: Any,
) -> None:
    (rows, turns), share, counted = questions, memory.share[0], 0
    for row in range(len(turns) + 1):
        while counted < (turns[row] if row < len(turns) else len(exact.labels)):
            count_exact(share, memory.stretches, exact.clocks[counted], exact.labels[counted])
            counted += 1
        if row == len(turns):
            break
        if early[row]:
            count_early(share, memory.stretches, rows.clocks[row], rows.labels[row])
            if answers.predictions[row] != _IGNORANCE:
                _learn(memory, rows, answers, row, terms)
        elif _fitness(memory) == Fitness.ON.value:
            answers.predictions[row] = _corrected(memory, rows.features, answers, row)


@inline
def _corrected(memory: _Memory, features: Features, answers: Answers, row: int) -> float:
    logit = _logit(answers.predictions[row])
    for entry in range(features.starts[row], features.starts[row + 1]):
        slot = memory.slots[_place(memory, features.keys[entry])]
        if slot.key == features.keys[entry]:
            d = _correction(memory, slot, answers.linear[entry])[0]
            logit += _in_steps(d) * features.values[entry]
    return sigmoid(logit)


@inline
def _fitness(memory: _Memory) -> int:
    if not early_share(memory.share[0]):
        return Fitness.WARMING.value
    if is_implausible(memory.share[0]):
        return Fitness.IMPLAUSIBLE.value
    return Fitness.ON.value if memory.score[0].gain > 0 else Fitness.NO_GAIN.value


@inline
def _learn(memory: _Memory, rows: LabelledRows, answers: Answers, row: int, terms: Any) -> None:
    """One step of Newton's method on the early label, whose chance is q = F p."""
    features, score, share = rows.features, memory.score[0], early_share(memory.share[0])
    first, stop = features.starts[row], features.starts[row + 1]
    clicked, weight, alone = rows.labels[row], rows.weights[row], answers.predictions[row]
    if rows.clocks[row] > score.clock:
        kept = math.exp((score.clock - rows.clocks[row]) / score.tau)
        score.gain, score.loss, score.clock = kept * score.gain, kept * score.loss, rows.clocks[row]
    logit, spread = _logit(alone), 0.0
    for entry in range(first, stop):
        coming = features.keys[min(entry + 16, len(features.keys) - 1)]
        prefetch(memory.slots, _first_way(coming))
        prefetch(memory.slots, _first_way(coming) + 2)
        term, x = terms[entry - first], features.values[entry]
        term.slot = _claim(memory, features.keys[entry], features.fields[entry], stop - first)
        slot = memory.slots[term.slot]
        term.d, term.stiffness, term.kind = _correction(memory, slot, answers.linear[entry])
        logit, spread = logit + term.d * x, spread + x * x / term.stiffness
    p = sigmoid(logit)
    q = share * p
    compare_early(memory.share[0], clicked, weight * alone, weight * q)
    if not share or is_implausible(memory.share[0]):
        return
    slope = (1 - p) / (1 - q)
    g, u = weight * (clicked - q) * slope, weight * q * (1 - q) * slope * slope
    # The items of a request come together, so no server could have learnt one from another.
    judges = _is_first_of(memory.requests, rows.requests[row])
    if judges:
        loss = _loss(share * alone, clicked)
        score.loss += weight * loss
        score.gain += weight * (loss - _loss(q, clicked))
    # Were heavy negatives damped more than clicks, predictions would be too high.
    score.heaviest = max(score.heaviest, weight)
    damping = 1 + u / weight * score.heaviest * spread
    for entry in range(first, stop):
        term, x = terms[entry - first], features.values[entry]
        slot = memory.slots[term.slot]
        if judges and term.d:
            _tune(memory, slot.field, term, g * term.d * x)
        slot.z += (g * x + u * x * x * (term.d + answers.linear[entry].w)) / damping
        slot.h += u * x * x / damping


@inline
def _tune(memory: _Memory, field: int, term: Any, benefit: float) -> None:
    own = memory.lambdas[field % _FIELDS, term.kind]
    signal = benefit * own.value / term.stiffness
    own.squares += signal * signal
    step = math.exp(-0.3 * signal / math.sqrt(0.01 + own.squares))
    own.value = min(max(own.value * step, _LEAST_LAMBDA), _MOST_LAMBDAS[term.kind])


@inline
def _correction(memory: _Memory, slot: Any, weight: Any) -> tuple[float, float, int]:
    """d, lambda + h, and which of the field's lambdas applies."""
    kept, lambdas = _kept(memory, slot), memory.lambdas[slot.field % _FIELDS]
    usual, newcomer = lambdas[_USUAL].value, lambdas[_NEWCOMER].value + weight.n / 8
    stiffness = min(usual, newcomer) + kept * slot.h
    d = kept * (slot.z - slot.h * weight.w) / stiffness
    kind = _NEWCOMER if newcomer < usual else _USUAL
    return min(max(d, -MOST_CORRECTION), MOST_CORRECTION), stiffness, kind


@inline
def _kept(memory: _Memory, slot: Any) -> float:
    age = memory.score[0].clock - slot.clock
    return math.exp(-age / memory.score[0].tau) if age else 1.0


@inline
def _first_way(key: np.uint64) -> int:
    return int(np.int64(key % np.uint64(_SETS))) * _WAYS


@inline
def _place(memory: _Memory, key: np.uint64) -> int:
    """The key's slot, or else the one of its set that knows least."""
    first = weakest = _first_way(key)
    for at in range(first, first + _WAYS):
        if memory.slots[at].key == key:
            return at
    least = math.inf
    for at in range(first, first + _WAYS):
        slot = memory.slots[at]
        if (h := slot.h * _kept(memory, slot) if slot.h else 0.0) < least:
            weakest, least = at, h
    return weakest


@inline
def _claim(memory: _Memory, key: np.uint64, field: int, entries: int) -> int:
    """The key's slot, faded up to now."""
    at, lambdas = _place(memory, key), memory.lambdas[field % _FIELDS]
    slot = memory.slots[at]
    kept = _kept(memory, slot) if slot.key == key else 0.0
    slot.key, slot.field, slot.clock = key, field, memory.score[0].clock
    slot.z, slot.h = kept * slot.z, kept * slot.h
    if not lambdas[_USUAL].value:
        lambdas[_USUAL].value, lambdas[_NEWCOMER].value = 2 * entries, _FIRST_NEWCOMER
    return at


@inline
def _is_first_of(requests: Hashes, request: np.uint64) -> bool:
    cell = request % np.uint64(_REQUESTS)
    first, requests[cell] = requests[cell] != request, request
    return bool(first or request == NO_REQUEST)


@inline
def _in_steps(d: float) -> float:
    return float(np.rint(d / _STEP) * _STEP)


@inline
def _logit(p: Any) -> float:
    return math.log(p / (1.0 - p))


@inline
def _loss(q: float, clicked: bool) -> float:
    return -math.log(q if clicked else 1 - q)
