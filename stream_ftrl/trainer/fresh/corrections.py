"""The fresh layer: corrections to linear weights, learnt from early labels."""

import math
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from stream_ftrl.batches import (
    NO_REQUEST,
    NO_ROWS,
    Bools,
    Correction,
    Features,
    Floats,
    Hashes,
    LabelledRows,
)
from stream_ftrl.kernels import inline, kernel
from stream_ftrl.model.logit import sigmoid
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import NO_PREDICTION_REQUESTS, PredictionRequests, Predictions
from stream_ftrl.trainer.fresh import feature_stats, validation
from stream_ftrl.trainer.fresh.early_rates import (
    LEAST_REACH,
    SHARE,
    STRETCH,
    STRETCHES,
    blank_reach,
    compare_early,
    count_early,
    count_exact,
    early_share,
    is_comparable,
    is_implausible,
    learn_reach,
    reach_of,
)
from stream_ftrl.trainer.fresh.feature_stats import FeatureStats
from stream_ftrl.trainer.fresh.validation import log_loss

_IGNORANCE = 0.5  # what a model predicts that has learnt nothing
_STEP = 1 / 128  # corrections move in steps, so that deltas stay small
_REQUESTS = 4096
_TERM = np.dtype([("slot", "i8"), ("d", "f8"), ("e", "f8"), ("stiffness", "f8"), ("kind", "i8")])
_SCORE = np.dtype([("gain", "f8"), ("heaviest", "f8")])
_MOST_EARLINESS = 5.0  # in the log of the early share
_MOST_EARLY_RATE = 0.95  # that a share of over 1 may lead one to expect
_TIMED, _MOST_MISSED = 1000, 100  # early clicks of a feature: remembered, and enough to trust


class Fitness(IntEnum):
    """Only ON is served."""

    ON = 0
    WARMING = 1
    IMPLAUSIBLE = 2
    NO_GAIN = 3


class _Memory(NamedTuple):
    stats: FeatureStats
    cells: Any
    verdict: Any
    requests: Hashes
    share: Any
    stretches: Any
    score: Any
    reach: Any


class Corrections:
    def __init__(self, lag: int, only_if: bool = False) -> None:
        """`lag` is how long an exact label takes."""
        self._memory = memory = _Memory(
            FeatureStats.blank(lag / 2),
            np.zeros((STRETCHES, validation.CELLS), validation.CELL),
            np.zeros(1, validation.VERDICT),
            np.zeros(_REQUESTS, np.uint64),
            np.zeros(1, SHARE),
            np.zeros(STRETCHES, STRETCH),
            np.zeros(1, _SCORE),
            blank_reach(only_if),
        )
        memory.share["most"] = 1 / LEAST_REACH if only_if else 1
        memory.share["width"] = -(-2 * lag // STRETCHES)

    @property
    def fitness(self) -> Fitness:
        return Fitness(_summary(self._memory)[0])

    @property
    def early_share(self) -> float:
        return _summary(self._memory)[1]

    @property
    def gain(self) -> float:
        """The share of the model's loss on recent exact labels that the layer saves."""
        verdict = self._memory.verdict[0]
        return float(verdict["gain"] / verdict["loss"]) if verdict["loss"] else 0.0

    def learn_exact(self, rows: LabelledRows) -> None:
        """Take rows that the model has learnt."""
        none = Predictions.empty(NO_ROWS.features)
        self.follow(rows, NO_PREDICTION_REQUESTS, np.zeros(0, np.bool_), none)

    def learn_early(self, rows: LabelledRows, model: Model) -> None:
        """Learn rows with early labels, against what the model predicts for them now."""
        results = model.predict_with_linear(rows)
        requests = PredictionRequests.at_once(rows)
        self.follow(NO_ROWS, requests, np.ones(rows.size, np.bool_), results)

    def follow(
        self,
        exact: LabelledRows,
        prediction_requests: PredictionRequests,
        early: Bools,
        results: Predictions,
    ) -> Floats:
        """Go through what the model has just learnt and predicted, in the same order.

        The `early` requests are learnt. Return the predictions, with the others corrected.
        """
        corrected = results._replace(predictions=results.predictions.copy())
        widest = max(
            np.diff(r.features.starts).max(initial=0) for r in (exact, prediction_requests.rows)
        )
        terms = np.empty(widest, _TERM)
        _follow(self._memory, exact, prediction_requests, early, corrected, terms)
        return corrected.predictions

    def of(self, model: Model) -> Correction:
        """What is to be added to the model's linear weights now."""
        slots = self._memory.stats.slots
        slots = slots[slots["h"] > 0]
        keys, values = slots["key"].copy(), np.empty(len(slots), np.float32)
        _serve(self._memory, slots, model.linear_of(keys), values)
        order = np.flatnonzero(values)[np.argsort(keys[values != 0])]
        return Correction(keys[order], values[order])

    def precisions(self, field: int) -> tuple[Hashes, Floats]:
        """How sure the early labels are of the field's features, whether or not they are served."""
        return feature_stats.precisions(self._memory.stats, field)


@kernel
def _summary(memory: _Memory) -> tuple[int, float]:
    return _fitness(memory), early_share(memory.share[0])


@kernel
def _serve(memory: _Memory, slots: Any, linear: Any, values: Floats) -> None:
    for at in range(len(slots)):
        values[at] = _served(memory.stats, slots[at], linear[at])


@kernel
def _follow(
    memory: _Memory,
    exact: LabelledRows,
    prediction_requests: PredictionRequests,
    early: Bools,
    results: Predictions,
    terms: Any,
) -> None:
    rows = prediction_requests.rows
    turns = prediction_requests.turns
    counted = 0
    for row in range(len(turns) + 1):
        while counted < (turns[row] if row < len(turns) else len(exact.labels)):
            _take_exact(memory, exact, counted, terms)
            counted += 1
        if row == len(turns):
            break
        if early[row]:
            _take_early(memory, rows, results, row, terms)
        elif _fitness(memory) == Fitness.ON.value:
            results.predictions[row] = _corrected(memory.stats, rows.features, results, row)


@inline
def _corrected(stats: FeatureStats, features: Features, results: Predictions, row: int) -> float:
    logit = _logit(results.predictions[row])
    for entry in range(features.starts[row], features.starts[row + 1]):
        slot = stats.slots[feature_stats.find_slot(stats, features.keys[entry])]
        if slot.key == features.keys[entry]:
            logit += _served(stats, slot, results.linear[entry]) * features.values[entry]
    return sigmoid(logit)


@inline
def _served(stats: FeatureStats, slot: Any, weight: Any) -> float:
    d = feature_stats.trust(slot) * feature_stats.correction(stats, slot, weight)[0]
    return float(np.rint(d / _STEP) * _STEP)


@inline
def _fitness(memory: _Memory) -> int:
    """Early labels turn the layer on, since they are in time. Exact ones can outweigh them."""
    if not early_share(memory.share[0]):
        return Fitness.WARMING.value
    if is_implausible(memory.share[0]):
        return Fitness.IMPLAUSIBLE.value
    if memory.score[0].gain <= validation.proven_harm(memory.verdict[0]):
        return Fitness.NO_GAIN.value
    return Fitness.ON.value


@inline
def _take_exact(memory: _Memory, rows: LabelledRows, row: int, terms: Any) -> None:
    share, clicked, weight = memory.share[0], rows.labels[row], rows.weights[row]
    number = rows.watermarks[row] // share.width
    if number > share.number:
        elapsed = float(number - share.number) * share.width
        validation.decay(memory.verdict[0], math.exp(-elapsed / memory.stats.time[0].tau))
    reach = reach_of(memory.reach, rows.features, row)
    count_exact(share, memory.stretches, rows.watermarks[row], reach * clicked)
    if not is_comparable(share, memory.stretches, number):
        return
    at, fingerprint = validation.cell_and_fingerprint(rows, row)
    cell = memory.cells[number % STRETCHES, at]
    early = validation.was_early(cell, fingerprint) if clicked else validation.UNKNOWN
    validation.judge(memory.verdict[0], cell, fingerprint, clicked, early == 0, weight, reach)
    if early != validation.UNKNOWN and early_share(share):
        usual = reach * early_share(share)
        _learn_earliness(memory.stats, rows.features, row, early, usual, share.most, terms)
    if len(memory.reach) and fingerprint >= cell.fingerprint:
        found = max(cell.weight / weight, 1.0) if fingerprint == cell.fingerprint else 0.0
        heaviest = max(memory.score[0].heaviest, weight)
        learn_reach(memory.reach, rows.features, row, found, weight / heaviest)


@inline
def _learn_earliness(
    stats: FeatureStats,
    features: Features,
    row: int,
    early: int,
    usual: float,
    most: float,
    terms: Any,
) -> None:
    """One step of Newton's method on whether a click was early, as in a Poisson regression."""
    first, stop = features.starts[row], features.starts[row + 1]
    earliness = spread = 0.0
    for entry in range(first, stop):
        term, x = terms[entry - first], features.values[entry]
        term.slot = feature_stats.claim(
            stats, features.keys[entry], features.fields[entry], stop - first
        )
        term.e, term.stiffness = feature_stats.earliness(stats, stats.slots[term.slot])
        term.kind = feature_stats.EARLINESS
        earliness, spread = earliness + term.e * x, spread + x * x / term.stiffness
    share = _own_share(usual, earliness, most)
    g, damping = early - share, 1 + share * spread
    for entry in range(first, stop):
        term, x = terms[entry - first], features.values[entry]
        slot, u = stats.slots[term.slot], share * x * x / damping
        if term.e:
            feature_stats.tune(stats, slot.field, term, g * term.e * x)
        kept = 1 / (1 + u / _TIMED)
        slot.early_z = kept * (slot.early_z + g * x / damping + u * term.e)
        slot.early_h = kept * (slot.early_h + u)


@inline
def _take_early(
    memory: _Memory, rows: LabelledRows, results: Predictions, row: int, terms: Any
) -> None:
    share = memory.share[0]
    watermark = rows.watermarks[row]
    alone = results.predictions[row]
    number = watermark // share.width
    time = memory.stats.time[0]
    if memory.stretches[number % STRETCHES].number != number:
        validation.forget_stretch(memory.cells, number)
    count_early(share, memory.stretches, watermark, rows.labels[row])
    at, fingerprint = validation.cell_and_fingerprint(rows, row)
    cell = memory.cells[number % STRETCHES, at]
    if rows.labels[row]:
        validation.keep_click(cell, fingerprint)
    if alone == _IGNORANCE:
        if rows.labels[row]:
            _miss_click(memory.stats, rows.features, row)
        if len(memory.reach):
            validation.keep_predictions(cell, fingerprint, rows.weights[row], 0.0, 0.0)
        return
    if watermark > time.watermark:
        memory.score[0].gain *= math.exp((time.watermark - watermark) / time.tau)
        time.watermark = watermark
    # The items of a request come together, so no server could have learnt one from another.
    judges = _is_first_of(memory.requests, rows.requests[row])
    served = _learn_rate(memory, rows, results, row, judges, terms)
    judged = alone if judges else 0.0
    validation.keep_predictions(cell, fingerprint, rows.weights[row], judged, served)


@inline
def _miss_click(stats: FeatureStats, features: Features, row: int) -> None:
    """A feature that is older than the model is no newcomer, though the model takes it for one."""
    first, stop = features.starts[row], features.starts[row + 1]
    for entry in range(first, stop):
        at = feature_stats.claim(stats, features.keys[entry], features.fields[entry], stop - first)
        stats.slots[at].missed += 1


@inline
def _learn_rate(
    memory: _Memory, rows: LabelledRows, results: Predictions, row: int, judges: bool, terms: Any
) -> float:
    """One step of Newton's method on the early label, whose chance is q = F p.

    Returns what the early labels would have had served for this row.
    """
    features = rows.features
    stats = memory.stats
    score = memory.score[0]
    first, stop = features.starts[row], features.starts[row + 1]
    clicked = rows.labels[row]
    weight = rows.weights[row]
    alone = results.predictions[row]
    shift = trusted = earliness = spread = 0.0
    for entry in range(first, stop):
        feature_stats.prefetch_set(stats, features.keys[min(entry + 16, len(features.keys) - 1)])
        term = terms[entry - first]
        x = features.values[entry]
        linear = results.linear[entry]
        term.slot = feature_stats.claim(
            stats, features.keys[entry], features.fields[entry], stop - first
        )
        slot = stats.slots[term.slot]
        if not slot.h:
            slot.missed = min(max(slot.missed, linear.n / 4), _MOST_MISSED)
        term.d, term.stiffness, term.kind = feature_stats.correction(stats, slot, linear)
        term.e = feature_stats.earliness(stats, slot)[0]
        shift, trusted = shift + term.d * x, trusted + feature_stats.trust(slot) * term.d * x
        earliness, spread = earliness + term.e * x, spread + x * x / term.stiffness
    usual = early_share(memory.share[0])
    p = sigmoid(_logit(alone) + shift)
    most = min(memory.share[0].most, max(_MOST_EARLY_RATE / max(p, alone), 1.0))
    share = _own_share(usual, earliness, most)
    q = share * p
    compare_early(
        memory.share[0], clicked, weight * alone * (share / usual if usual else 1.0), weight * q
    )
    if not share or is_implausible(memory.share[0]):
        return float(alone)
    served = sigmoid(_logit(alone) + trusted) if score.gain > 0 else float(alone)
    slope = (1 - p) / (1 - q)
    g, u = weight * (clicked - q) * slope, weight * q * (1 - q) * slope * slope
    if judges:
        score.gain += weight * (log_loss(share * alone, clicked) - log_loss(q, clicked))
    # Were heavy negatives damped more than clicks, predictions would be too high.
    score.heaviest = max(score.heaviest, weight)
    damping = 1 + u / weight * score.heaviest * spread
    for entry in range(first, stop):
        term, x = terms[entry - first], features.values[entry]
        slot = stats.slots[term.slot]
        if judges and term.d:
            feature_stats.tune(stats, slot.field, term, g * term.d * x)
        slot.z += (g * x + u * x * x * (term.d + term.e + results.linear[entry].w)) / damping
        slot.h += u * x * x / damping
    return served


@inline
def _own_share(usual: float, earliness: float, most: float) -> float:
    return min(usual * math.exp(min(max(earliness, -_MOST_EARLINESS), _MOST_EARLINESS)), most)


@inline
def _is_first_of(requests: Hashes, request: np.uint64) -> bool:
    cell = request % np.uint64(_REQUESTS)
    first, requests[cell] = requests[cell] != request, request
    return bool(first or request == NO_REQUEST)


@inline
def _logit(p: Any) -> float:
    return math.log(p / (1.0 - p))
