"""The model: learns batches, keeps within its memory, and is saved and restored exactly.

The kernel learns until an example needs upkeep first: event time has reached the next sweep, the
table is nearly full, or the index must grow. The first two follow from the examples alone and the
third changes no result, so the model does not depend on how examples are batched.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import (
    NO_ROWS,
    Bytes,
    Features,
    Floats,
    Hashes,
    LabelledRows,
    Span,
    State,
    Weights,
)
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.model import eviction, fm, ftrl, tuning
from stream_ftrl.model.ftrl import BIAS, Rates
from stream_ftrl.model.logit import NO_ABLATIONS
from stream_ftrl.model.state import digest, upgraded, without_vectors
from stream_ftrl.model.table import ROW, Table, block_bytes
from stream_ftrl.model.tuning import FORGETTING, OTHER_FIELDS
from stream_ftrl.model.workspace import (
    NO_PREDICTION_REQUESTS,
    PROBE,
    SIMD_WIDTH,
    Asking,
    Centre,
    EvictionLimits,
    Hyperparameters,
    PredictionRequests,
    Predictions,
    Scratch,
)

_SWEEPS_A_PERIOD = 16
_EVICT_ABOVE, _EVICT_DOWN_TO = 0.98, 0.88
_RETUNE_CHUNK = 2**15  # bounds NumPy's temporaries


class ModelStats(NamedTuple):
    examples: int
    features: int
    factor_vectors: int
    nonzero_linear: int
    nonzero_factors: int
    """Vectors, not their elements."""
    nonzero_weights: int
    """Linear weights and the elements of vectors."""
    bytes: int
    budget_bytes: int
    evicted: int
    expired: int


class ChangeCursor(NamedTuple):
    """A moment, from which on the changes of the weights can be found."""

    second: int
    scales: Any
    layout_changes: int


class Model:
    def __init__(self, settings: ModelSettings, least_bytes: int = 0) -> None:
        self.settings = settings
        self._rules = _rules(settings)
        self._table = Table(settings, least_bytes)
        self._bias = np.zeros(1, BIAS)
        self._left_out = np.zeros(OTHER_FIELDS + 1)
        periods = [period for period in (settings.expiry, settings.fixed_half_life) if period]
        self._sweep_interval = min(periods) // _SWEEPS_A_PERIOD if periods else Span().stop
        self._nothing = self._asking(NO_PREDICTION_REQUESTS)
        self._centre = self._plain = Centre(self._nothing, 0.0)

    def learn(self, rows: LabelledRows, probed: Floats = NO_ABLATIONS) -> Floats:
        """Learn the rows in order. Returns what was predicted for each before it was learnt."""
        return self._run(rows, probed, self._nothing, self._plain)

    def predict(self, features: Features) -> Floats:
        """By the weights as they are, without recentring."""
        asking = self._asking(PredictionRequests.at_once(LabelledRows.unlabelled(features)))
        self._run(NO_ROWS, NO_ABLATIONS, asking, self._plain)
        return asking[2].predictions

    def answer(self, rows: LabelledRows, with_linear: bool = False) -> Predictions:
        return self.learn_and_predict(NO_ROWS, PredictionRequests.at_once(rows), with_linear)[1]

    def linear_of(self, keys: Hashes) -> Any:
        """A LINEAR_WEIGHT for each key. Zeros for one that the model lacks."""
        size, ones = len(keys), np.ones(len(keys), np.float32)
        alone = Features(np.arange(size + 1), keys, ones, ones == 0, np.zeros(size, np.uint32))
        return self.answer(LabelledRows.unlabelled(alone), with_linear=True).linear

    def learn_and_predict(
        self,
        rows: LabelledRows,
        prediction_requests: PredictionRequests,
        with_linear: bool = False,
        probed: Floats = NO_ABLATIONS,
    ) -> tuple[Floats, Predictions]:
        """Learn the rows, and predict each question at its turn, as a version would."""
        turns = prediction_requests.turns
        if len(turns) != prediction_requests.rows.size or turns.max(initial=0) > rows.size:
            raise ValueError("every question needs one turn among the rows")
        asking = self._asking(prediction_requests, with_linear, probed)
        return self._run(rows, NO_ABLATIONS, asking, self._centre), asking[2]

    def recentre(self, anchors: Features, level: float) -> None:
        """From now on, shift the answers so that the anchors have this mean logit."""
        prediction_requests = PredictionRequests.at_once(LabelledRows.unlabelled(anchors))
        self._centre = Centre(self._asking(prediction_requests), level)

    def _asking(
        self,
        prediction_requests: PredictionRequests,
        with_linear: bool = False,
        probed: Floats = NO_ABLATIONS,
    ) -> Asking:
        asked = prediction_requests.rows.features
        return (
            prediction_requests,
            self._scratch(asked, probed),
            Predictions.room(asked, with_linear),
        )

    def _run(self, rows: LabelledRows, probed: Floats, asking: Asking, centre: Centre) -> Floats:
        if {len(column) for column in rows[1:]} != {rows.features.size}:
            raise ValueError("every example needs one label, weight, clock and request")
        predictions = np.empty(rows.size, np.float32)
        scratch, table = self._scratch(rows.features, probed), self._table
        work = (rows, scratch, predictions), asking, centre
        done, limits = (0, 0), EvictionLimits(0, 0)
        while done != (rows.size, asking[0].rows.size):
            if done[0] < rows.size:
                limits = self._keep_up(int(rows.watermarks[done[0]]))
                table.reserve(len(scratch.terms))
            done = fm.learn(table.store, self._bias, self._rules, *work, limits, done)
        return predictions

    def mark(self) -> ChangeCursor:
        scales = self._table.store.tuner.scales["value"][:, :FORGETTING].copy()
        return ChangeCursor(
            min(int(self._table.counts["watermark"]) // 1000, 2**32 - 1),
            scales,
            self._table.layout_changes,
        )

    def knows_changes_since(self, mark: ChangeCursor) -> bool:
        return mark.layout_changes == self._table.layout_changes

    def weights(self, since: ChangeCursor | None = None) -> Weights:
        """All that are not zero, or else those that may have changed since a mark."""
        chosen = eviction.Selection(0, np.ones(OTHER_FIELDS + 1, np.bool_), False)
        if since and self.knows_changes_since(since):
            chosen = eviction.Selection(
                since.second, (self.mark().scales != since.scales).any(1), True
            )
        stats, width = self.stats(), self.settings.factors
        # Unused pages take no memory.
        linear = np.empty(stats.features, np.uint64), np.empty(stats.features, np.float32)
        most = stats.factor_vectors
        factors = np.empty(most, np.uint64), np.empty(most, _factors_dtype(width))
        rows, vectors = eviction.read_weights(
            self._table.store, self._rules, chosen, linear, factors
        )
        matrix = factors[1][:vectors].view(np.float32).reshape(vectors, width)
        columns = linear[0][:rows], linear[1][:rows], factors[0][:vectors], matrix
        bias = eviction.read_bias(self._bias, self._rules)
        return Weights(bias, *columns, only_changes=chosen.zeros_too)

    def stats(self) -> ModelStats:
        counts = self._table.counts
        linear, vectors = int(counts["nonzero_rows"]), int(counts["nonzero_vectors"])
        return ModelStats(
            examples=int(counts["examples"]),
            features=int(counts["rows"]),
            factor_vectors=int(counts["vectors"]),
            nonzero_linear=linear,
            nonzero_factors=vectors,
            nonzero_weights=linear + vectors * self.settings.factors,
            bytes=self._table.total_bytes,
            budget_bytes=self.settings.memory_budget,
            evicted=int(counts["evicted"]),
            expired=int(counts["expired"]),
        )

    def field_ids(self) -> tuple[int, ...]:
        """None at all if some are past the limit, or came from a checkpoint that had no fields."""
        ids = self.scales().keys()
        if None in ids or (self._table.rows["field"] == tuning.UNKNOWN_FIELD).any():
            return ()
        return tuple(each for each in ids if each is not None)

    def evidence(self, field_id: int) -> dict[int, float]:
        """By key, the field's shares of all squared gradients, which are about those of clicks."""
        if (number := self._by_field(list(range(OTHER_FIELDS + 1))).get(field_id)) is None:
            return {}
        rows = self._table.rows[self._table.rows["field"] == number]
        shares = (rows["root_n"] / (self._bias["root_n"][0] or 1)) ** 2
        return dict(zip(rows["key"].tolist(), shares.tolist(), strict=True))

    def reserve_fields(self, field_ids: Iterable[int]) -> None:
        """Give these fields scales of their own before any that merely turn up."""
        for field_id in field_ids:
            tuning.register(self._table.store.tuner, field_id)

    def forget_field(self, field_id: int, keys: Iterable[int]) -> None:
        eviction.forget_field(self._table, field_id, np.fromiter(keys, np.uint64))
        eviction.count_nonzero(self._table.store, self._rules)

    def forget(self, keys: Hashes) -> None:
        eviction.forget_keys(self._table, keys)
        eviction.count_nonzero(self._table.store, self._rules)

    def keys(self, field_id: int | None = None) -> Hashes:
        if field_id is None:
            return self._table.rows["key"].copy()
        return eviction.keys_of_field(self._table, field_id)

    def scales(self) -> dict[int | None, tuple[float, float]]:
        """Of linear weights and of factors, by the field's id. None: the fields past the limit."""
        scales = self._table.store.tuner.scales["value"][:, :FORGETTING]
        return self._by_field(list(map(tuple, scales.tolist())))

    def half_lives(self) -> dict[int | None, float]:
        """In seconds, by the field's id, if they are learnt."""
        rates = self._table.store.tuner.scales["value"][:, FORGETTING]
        learnt = self._rules.learns_to_forget
        return self._by_field((3600 * np.log(2) / rates).tolist()) if learnt else {}

    def importance(self) -> dict[int | None, float]:
        """The log loss that leaving each field out has added, on the rows that were probed."""
        ids, added = self._table.store.tuner.field_ids, self._left_out / max(self._left_out[0], 1)
        return self._by_field([float(added[1:][ids[1:] == each].sum()) for each in ids])

    def _by_field(self, values: list[Any]) -> dict[int | None, Any]:
        """Of a number's resolutions, the one with the largest linear scale stands for it."""
        tuner, chosen = self._table.store.tuner, dict[int | None, int]()
        ids = [*tuner.field_ids[:OTHER_FIELDS].tolist(), None]
        linear, untuned = tuner.scales[:, tuning.LINEAR], tuner.scales[tuning.UNKNOWN_FIELD, 0]
        sizes = (linear["value"] * (linear["history"] != untuned["history"])).tolist()
        for number in range(1, tuner.progress["fields"][0] + 1):
            if sizes[number] > sizes[chosen.setdefault(ids[number], number)]:
                chosen[ids[number]] = number
        return {field: values[number] for field, number in chosen.items()}

    def digest(self) -> str:
        return digest(self._views())

    def state(self, room: Bytes | None = None) -> State:
        """A copy, in `room` as far as that goes."""
        state, used = {}, 0
        for name, array in self._views().items():
            if room is not None and used + array.nbytes <= len(room):
                state[name] = (
                    room[used : used + array.nbytes].view(array.dtype).reshape(array.shape)
                )
                state[name][...] = array
                used += array.nbytes + -array.nbytes % 8
            else:
                state[name] = array.copy()
        return state

    @classmethod
    def restore(cls, settings: ModelSettings, state: State, saved: ModelSettings) -> Self:
        """Continue under `settings` from a state that was taken under `saved`."""
        state, allowed = upgraded(state), block_bytes(settings)
        if settings.factors != saved.factors:
            state = without_vectors(state, settings)
            saved = saved.model_copy(update={"factors": settings.factors})
        size = state["rows"].nbytes + state["vectors"].nbytes
        if allowed < min(size, block_bytes(saved)):
            roomy = cls.restore(saved, state, saved)
            roomy._evict(int(allowed * _EVICT_DOWN_TO))
            state, size = roomy._views(), 0
        model = cls(settings, size)
        table = model._table
        model._load(state)
        # New learning rates must not move the weights. New penalties are meant to.
        paced = {
            name: getattr(saved, name).model_copy(
                update=getattr(settings, name).model_dump(include={"alpha", "beta"})
            )
            for name in ("linear", "interactions")
        }
        model._retune(_rules(saved), _rules(saved.model_copy(update=paced)))
        table.reindex()
        eviction.count_nonzero(table.store, model._rules)
        return model

    def _views(self) -> State:
        table = self._table
        return {
            "counts": table.store.counts.view(np.int64),
            "bias": self._bias.view(np.float64),
            "rows": table.rows.view(np.uint8).reshape(-1, ROW.itemsize),
            "vectors": table.vectors.view(np.float32),
            "filter": table.store.admission.counters,
            "filter_raised": table.store.admission.raised,
            **table.store.tuner.views(),
        }

    def _load(self, state: State) -> None:
        self._views()["counts"][:] = state["counts"]  # which gives the other views their sizes
        views, names = self._views(), ["bias", "rows", "vectors", *self._table.store.tuner.views()]
        if len(views["filter"]) == len(state["filter"]):  # one of another size starts empty
            names += ["filter", "filter_raised"]
        for name in names:
            views[name][:] = state[name]

    def _scratch(self, features: Features, probed: Floats) -> Scratch:
        if len(probed) not in (0, features.size):
            raise ValueError("every row needs one weight for its probes")
        rows, vectors, idle = np.empty((3, len(features.keys)), np.int32)
        longest = np.diff(features.starts).max(initial=0)
        terms = np.empty(longest, _term_dtype(self.settings.factors))
        lately, probes = np.empty(len(features.keys), np.bool_), np.empty(longest, PROBE)
        shrinkages = np.zeros(longest + SIMD_WIDTH, np.float32)
        by_entry = rows, vectors, lately, idle.view(np.float32)
        return Scratch(*by_entry, terms, shrinkages, probes, probed, self._left_out)

    def _keep_up(self, watermark: int) -> EvictionLimits:
        """Do what is due before an example of this time, and say when more will be."""
        table, interval = self._table, self._sweep_interval
        before = int(table.counts["watermark"])
        now = table.counts["watermark"] = max(before, watermark)
        if (sweeps := now // interval - before // interval) and table.counts["examples"]:
            if self.settings.expiry:
                table.counts["expired"] += eviction.expire(
                    table, now - now % interval - self.settings.expiry
                )
            if half_life := self.settings.fixed_half_life:
                decay = 0.5 ** (sweeps * interval / half_life)
                self._retune(self._rules, self._rules, decay)
            eviction.count_nonzero(table.store, self._rules)
        full = int(table.store.block_bytes * _EVICT_ABOVE)
        if table.used_bytes > full:
            self._evict(int(table.store.block_bytes * _EVICT_DOWN_TO))
        return EvictionLimits((now // interval + 1) * interval, full)

    def _evict(self, target_bytes: int) -> None:
        self._table.counts["evicted"] += eviction.evict(self._table, target_bytes)
        eviction.count_nonzero(self._table.store, self._rules)

    def _retune(self, old: Hyperparameters, new: Hyperparameters, decay: float = 1.0) -> None:
        for cells, before, after in (
            (self._bias, old.bias, new.bias),
            (self._table.rows, old.linear, new.linear),
            (self._table.vectors, old.factors, new.factors),
        ):
            if before != after or decay < 1:
                self._table.layout_changes += 1
                for start in range(0, len(cells), _RETUNE_CHUNK):
                    ftrl.retune(cells[start : start + _RETUNE_CHUNK], before, after, decay)


def _rules(settings: ModelSettings) -> Hyperparameters:
    linear, interactions = settings.linear, settings.interactions
    bias = linear.model_copy(update={"l1": 0, "l2": 0})
    return Hyperparameters(
        Rates.of(bias),
        Rates.of(linear),
        Rates.of(interactions),
        interactions.deviation,
        interactions.min_count if settings.factors else 0,
        interactions.dropout,
        settings.self_tuning,
        settings.half_life == "auto",
    )


@cache
def _factors_dtype(factors: int) -> np.dtype[np.void]:
    return np.dtype([("v", "f4", (max(factors, 1),))])


@cache
def _term_dtype(factors: int) -> np.dtype[np.void]:
    rest = [("x", "f4"), ("signal", "f4"), ("place", "u4"), ("w", "f4")]
    rest += [("field", "u1"), ("tunes", "?"), ("w_tunes", "?")]
    return np.dtype([*_factors_dtype(factors).descr, *rest], align=True)
