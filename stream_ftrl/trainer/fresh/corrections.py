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
    Ints,
    LabelledRows,
)
from stream_ftrl.kernels import inline, kernel
from stream_ftrl.model.logit import sigmoid
from stream_ftrl.model.model import Model
from stream_ftrl.model.workspace import NO_PREDICTION_REQUESTS, PredictionRequests, Predictions
from stream_ftrl.trainer.fresh import feature_stats, feature_table, validation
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
from stream_ftrl.trainer.fresh.feature_stats import blank_terms, served_shift
from stream_ftrl.trainer.fresh.feature_table import FeatureStats, entry_count
from stream_ftrl.trainer.fresh.validation import loss_saved

_IGNORANCE = 0.5  # what a model predicts that has learnt nothing
_AHEAD = 8  # exact rows between asking for memory and needing it
_REQUESTS = 4096  # that are remembered, to know the first item of each
_MOST_EARLINESS = 5.0  # in the log of the early share
_MOST_EARLY_RATE = 0.95  # that a share of over 1 may lead one to expect
_SCORE = np.dtype(
    [
        ("gain", "f8"),  # the loss on recent early labels that the layer has saved
        ("heaviest", "f8"),  # the highest importance weight so far
    ]
)


class Fitness(IntEnum):
    """Whether the layer is fit to be served, which only ON is."""

    ON = 0
    WARMING = 1
    IMPLAUSIBLE = 2
    NO_GAIN = 3


class _Memory(NamedTuple):
    """The layer's arrays, which the kernels change in place."""

    stats: FeatureStats
    cells: Any
    """Of `validation.CELL`, by stretch."""
    verdict: Any
    requests: Hashes
    share: Any
    stretches: Any
    score: Any
    reach: Any


class _Rows(NamedTuple):
    """Rows, with the hashes by which an exact label finds its early one."""

    rows: LabelledRows
    hashes: Hashes

    @classmethod
    def of(cls, rows: LabelledRows) -> "_Rows":
        return cls(rows, validation.row_hashes(rows))


class Corrections:
    """Learns early labels beside a model, and gives what is to be added to its linear weights."""

    def __init__(self, lag: int, only_if: bool = False) -> None:
        """`lag` is how long an exact label takes."""
        share = np.zeros(1, SHARE)
        share["most"] = 1 / LEAST_REACH if only_if else 1
        share["width"] = math.ceil(2 * lag / STRETCHES)
        self._memory = _Memory(
            stats=FeatureStats.blank(lag / 2),
            cells=np.zeros((STRETCHES, validation.CELLS), validation.CELL),
            verdict=np.zeros(1, validation.VERDICT),
            requests=np.zeros(_REQUESTS, np.uint64),
            share=share,
            stretches=np.zeros(STRETCHES, STRETCH),
            score=np.zeros(1, _SCORE),
            reach=blank_reach(only_if),
        )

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

    def learn_early(self, rows: LabelledRows, results: Predictions) -> None:
        """Learn rows with early labels, against what `Model.predict_with_linear` gives for them."""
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
        both = exact.features, prediction_requests.rows.features
        terms = blank_terms(max(np.diff(each.starts).max(initial=0) for each in both))
        requested = _Rows.of(prediction_requests.rows)
        turns = prediction_requests.turns
        _follow(self._memory, _Rows.of(exact), requested, turns, early, corrected, terms)
        return corrected.predictions

    def of(self, model: Model) -> Correction:
        """Return what is to be added to the model's linear weights now."""
        stats = self._memory.stats
        slots = np.flatnonzero(stats.slots["h"] > 0)
        keys = stats.keys[slots]
        values = np.empty(len(slots), np.float32)
        _serve(stats, slots, model.linear_of(keys), blank_terms(0), values)
        order = np.flatnonzero(values)[np.argsort(keys[values != 0])]
        return Correction(keys[order], values[order])

    def precisions(self, field: int) -> tuple[Hashes, Floats]:
        """Return how sure the early labels are of a field's features, served or not."""
        return feature_table.precisions(self._memory.stats, field)


@kernel
def _summary(memory: _Memory) -> tuple[int, float]:
    return _fitness(memory), early_share(memory.share[0])


@kernel
def _serve(stats: FeatureStats, slots: Ints, linear: Any, terms: Any, values: Floats) -> None:
    feature_stats.serve_slots(stats, slots, linear, terms, values)


@kernel
def _follow(
    memory: _Memory,
    exact: _Rows,
    requested: _Rows,
    turns: Ints,
    early: Bools,
    results: Predictions,
    terms: Any,
) -> None:
    """Take the exact rows, and each request at its turn among them."""
    features = requested.rows.features
    counted = 0
    for row in range(len(turns) + 1):
        while counted < (turns[row] if row < len(turns) else len(exact.hashes)):
            _take_exact(memory, exact, counted, terms)
            counted += 1
        if row == len(turns):
            break
        if early[row]:
            _take_early(memory, requested, results, row, terms)
        elif _fitness(memory) == Fitness.ON.value:
            shift = served_shift(memory.stats, features, row, results.linear, terms)
            results.predictions[row] = sigmoid(_logit(results.predictions[row]) + shift)


@inline
def _fitness(memory: _Memory) -> int:
    """Return the Fitness. Early labels turn the layer on, and exact ones can outweigh them."""
    if not early_share(memory.share[0]):
        return Fitness.WARMING.value
    if is_implausible(memory.share[0]):
        return Fitness.IMPLAUSIBLE.value
    if memory.score[0].gain <= validation.proven_harm(memory.verdict[0]):
        return Fitness.NO_GAIN.value
    return Fitness.ON.value


@inline
def _take_exact(memory: _Memory, exact: _Rows, row: int, terms: Any) -> None:
    """Set a row's exact label beside its early one."""
    rows = exact.rows
    share = memory.share[0]
    clicked = rows.labels[row]
    weight = rows.weights[row]
    number = rows.watermarks[row] // share.width
    if number > share.number:
        elapsed = float(number - share.number) * share.width
        validation.decay(memory.verdict[0], math.exp(-elapsed / memory.stats.time[0].tau))
    reach = reach_of(memory.reach, rows.features, row)
    count_exact(share, memory.stretches, number, reach * clicked)
    if not is_comparable(share, memory.stretches, number):
        return
    ahead = min(row + _AHEAD, len(rows.labels) - 1)
    validation.prefetch_cell(memory.cells, number, exact.hashes[ahead])
    if rows.labels[ahead]:
        feature_table.prefetch_row(memory.stats, rows.features, ahead)
    at, fingerprint = validation.cell_and_fingerprint(exact.hashes[row])
    cell = memory.cells[number % STRETCHES, at]
    early = validation.was_early(cell, fingerprint) if clicked else validation.UNKNOWN
    validation.judge(memory.verdict[0], cell, fingerprint, clicked, early == 0, weight, reach)
    if early != validation.UNKNOWN and early_share(share):
        _learn_earliness(memory, rows.features, row, early, reach, terms)
    if len(memory.reach) and fingerprint >= cell.fingerprint:
        found = max(cell.weight / weight, 1.0) if fingerprint == cell.fingerprint else 0.0
        heaviest = max(memory.score[0].heaviest, weight)
        learn_reach(memory.reach, rows.features, row, found, weight / heaviest)


@inline
def _learn_earliness(
    memory: _Memory, features: Features, row: int, early: int, reach: float, terms: Any
) -> None:
    """Take a step of Newton's method on whether a click was early, as in a Poisson regression."""
    earliness, spread = feature_stats.read_earliness(memory.stats, features, row, terms)
    usual = reach * early_share(memory.share[0])
    share = _own_share(usual, earliness, memory.share[0].most)
    damping = 1 + share * spread
    entries = entry_count(features, row)
    feature_stats.learn_earliness(memory.stats, terms, entries, early - share, share, damping)


@inline
def _take_early(
    memory: _Memory, requested: _Rows, results: Predictions, row: int, terms: Any
) -> None:
    """Learn a row's early label, and keep what is needed when its exact one comes."""
    rows = requested.rows
    share = memory.share[0]
    watermark = rows.watermarks[row]
    alone = results.predictions[row]
    number = watermark // share.width
    time = memory.stats.time[0]
    if memory.stretches[number % STRETCHES].number != number:
        validation.forget_stretch(memory.cells, number)
    count_early(share, memory.stretches, number, rows.labels[row])
    at, fingerprint = validation.cell_and_fingerprint(requested.hashes[row])
    ahead = min(row + 1, len(rows.labels) - 1)
    validation.prefetch_cell(memory.cells, number, requested.hashes[ahead])
    cell = memory.cells[number % STRETCHES, at]
    if rows.labels[row]:
        validation.keep_click(cell, fingerprint)
    if alone == _IGNORANCE:
        if rows.labels[row]:
            feature_table.miss_click(memory.stats, rows.features, row)
        if len(memory.reach):
            validation.keep_predictions(cell, fingerprint, rows.weights[row], 0.0, 0.0)
        return
    if watermark > time.watermark:
        kept = math.exp((time.watermark - watermark) / time.tau)
        memory.score[0].gain *= kept
        feature_table.decay(memory.stats, kept)
        time.watermark = watermark
    # The items of a request come together, so no server could have learnt one from another.
    judges = _is_first_of(memory.requests, rows.requests[row])
    served = _learn_rate(memory, rows, results, row, judges, terms)
    judged = alone if judges else 0.0
    validation.keep_predictions(cell, fingerprint, rows.weights[row], judged, served)


@inline
def _learn_rate(
    memory: _Memory, rows: LabelledRows, results: Predictions, row: int, judges: bool, terms: Any
) -> float:
    """Take a step of Newton's method on the early label, whose chance is q = F p.

    Return what the early labels would have had served for this row.
    """
    score = memory.score[0]
    clicked = rows.labels[row]
    weight = rows.weights[row]
    alone = results.predictions[row]
    logit = _logit(alone)
    sums = feature_stats.read_corrections(memory.stats, rows.features, row, results.linear, terms)
    usual = early_share(memory.share[0])
    p = sigmoid(logit + sums.shift)
    most = min(memory.share[0].most, max(_MOST_EARLY_RATE / max(p, alone), 1.0))
    share = _own_share(usual, sums.earliness, most)
    q = share * p
    predicted = weight * alone * (share / usual if usual else 1.0)
    compare_early(memory.share[0], clicked, predicted, weight * q)
    if not share or is_implausible(memory.share[0]):
        return float(alone)

    served = sigmoid(logit + sums.trusted_shift) if score.gain > 0 else float(alone)
    if judges:
        score.gain += weight * loss_saved(share * alone, q, clicked)
    slope = (1 - p) / (1 - q)
    g = weight * (clicked - q) * slope
    u = weight * q * (1 - q) * slope * slope
    # Were heavy negatives damped more than clicks, predictions would be too high.
    score.heaviest = max(score.heaviest, weight)
    damping = 1 + u / weight * score.heaviest * sums.spread
    entries = entry_count(rows.features, row)
    feature_stats.learn_corrections(memory.stats, terms, entries, g, u, damping, judges)
    return served


@inline
def _own_share(usual: float, earliness: float, most: float) -> float:
    """Return the share of a row's clicks that come early."""
    return min(usual * math.exp(min(max(earliness, -_MOST_EARLINESS), _MOST_EARLINESS)), most)


@inline
def _is_first_of(requests: Hashes, request: np.uint64) -> bool:
    """Note a row's request, and return whether the row is its first."""
    cell = request % np.uint64(_REQUESTS)
    is_new = requests[cell] != request
    requests[cell] = request
    return bool(is_new or request == NO_REQUEST)


@inline
def _logit(p: Any) -> float:
    return math.log(p / (1.0 - p))
