"""The model: learns batches, keeps within its memory, and is saved and restored exactly.

The kernel learns until an example must wait for Python: the clock has reached the next *sweep*,
which expires idle features and applies a fixed half-life; the table is nearly full; or the index
must grow. The first two follow from the examples alone and the third changes no result, so the
model does not depend on how examples are batched.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from stream_ftrl.batches import (
    NO_ROWS,
    Bytes,
    Features,
    Floats,
    Hashes,
    LabelledRows,
    State,
    Weights,
    nest,
)
from stream_ftrl.config.model import ModelSettings
from stream_ftrl.model import clock, eviction, fm, ftrl
from stream_ftrl.model.eviction import EVICT_ABOVE, EVICT_DOWN_TO
from stream_ftrl.model.fields import Fields
from stream_ftrl.model.history import History, saved_budget
from stream_ftrl.model.logit import NO_ABLATIONS
from stream_ftrl.model.state import digest, upgraded, without_vectors
from stream_ftrl.model.table import LAST_SECOND, ROW, Table, block_bytes
from stream_ftrl.model.tuning import DECAY
from stream_ftrl.model.workspace import (
    NO_PREDICTION_REQUESTS,
    EvictionLimits,
    Hyperparameters,
    PredictionRequests,
    Predictions,
    Scratch,
    ToLearn,
    ToPredict,
)

_RETUNE_CHUNK = 2**15  # bounds NumPy's temporaries


class ModelStats(NamedTuple):
    """How much a model has learnt, and how large it is."""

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
    history_values: int = 0
    history_evicted: int = 0


class ChangeCursor(NamedTuple):
    """A moment, from which on the changes of the weights can be found."""

    second: int
    """Of the model's clock. A row that was learnt since has been seen at or after it."""
    scales: Any
    """Each field's two scales. If one moves, so do all the field's weights."""
    layout_changes: int
    history_second: int


class Model:
    """A factorization machine that learns hashed rows, one at a time and in order."""

    def __init__(
        self, settings: ModelSettings, history: History | None = None, least_bytes: int = 0
    ) -> None:
        self.settings = settings
        self.history = history
        """It is saved and published with the weights. Rows must go through it before they come."""
        self._params = Hyperparameters.of(settings)
        self._table = Table(_less_budget(settings, history.budget if history else 0), least_bytes)
        self._bias = np.zeros(1, ftrl.BIAS)
        self.fields = Fields(settings, self._table, self._bias, history)
        self._sweep_interval = clock.sweep_interval(settings.expiry, settings.fixed_half_life)
        self._no_requests = self._to_predict(NO_PREDICTION_REQUESTS)

    # Learning and predicting

    def learn(self, rows: LabelledRows, ablation_weights: Floats = NO_ABLATIONS) -> Floats:
        """Learn the rows in order. Return what was predicted for each just before it was learnt.

        Rows that have an ablation weight count toward `importance`.
        """
        return self._run(rows, ablation_weights, self._no_requests)

    def predict(self, features: Features) -> Floats:
        """Return each row's chance of a click."""
        requests = PredictionRequests.at_once(LabelledRows.unlabelled(features))
        _, results = self.learn_and_predict(NO_ROWS, requests)
        return results.predictions

    def predict_with_linear(self, rows: LabelledRows) -> Predictions:
        """Return each row's chance of a click, and the linear weight of each entry."""
        _, results = self.learn_and_predict(
            NO_ROWS, PredictionRequests.at_once(rows), with_linear=True
        )
        return results

    def learn_and_predict(
        self,
        rows: LabelledRows,
        prediction_requests: PredictionRequests,
        with_linear: bool = False,
        ablation_weights: Floats = NO_ABLATIONS,
    ) -> tuple[Floats, Predictions]:
        """Learn the rows, and predict each request at its turn, as a version would.

        Return the rows' progressive predictions, and the requested ones. The ablation weights are
        those of the requests.
        """
        turns = prediction_requests.turns
        if len(turns) != prediction_requests.rows.size or turns.max(initial=0) > rows.size:
            raise ValueError("every prediction request needs one turn among the rows")
        to_predict = self._to_predict(prediction_requests, with_linear, ablation_weights)
        progressive = self._run(rows, NO_ABLATIONS, to_predict)
        return progressive, to_predict.results

    def _to_predict(
        self,
        requests: PredictionRequests,
        with_linear: bool = False,
        ablation_weights: Floats = NO_ABLATIONS,
    ) -> ToPredict:
        features = requests.rows.features
        scratch = self._scratch(features, ablation_weights)
        return ToPredict(requests, scratch, Predictions.empty(features, with_linear))

    def _scratch(self, features: Features, ablation_weights: Floats) -> Scratch:
        return Scratch.of(features, self.settings.factors, ablation_weights, self.fields.added_loss)

    def _run(self, rows: LabelledRows, ablation_weights: Floats, to_predict: ToPredict) -> Floats:
        """Call the kernel until all is learnt and predicted. Return the progressive predictions."""
        features, *columns = rows
        if {len(column) for column in columns} != {rows.features.size}:
            raise ValueError("every example needs one label, weight, watermark and request")
        scratch = self._scratch(features, ablation_weights)
        to_learn = ToLearn(
            rows=rows,
            scratch=scratch,
            progressive=np.empty(rows.size, np.float32),
        )
        learnt = predicted = 0
        while learnt < rows.size or predicted < to_predict.requests.rows.size:
            limits = self._limits()
            learnt, predicted = fm.learn(
                self._table.store,
                self._bias,
                self._params,
                to_learn,
                to_predict,
                limits,
                learnt,
                predicted,
            )
            if learnt < rows.size:
                self._sweep_and_evict(limits)
                self._table.reserve(len(scratch.terms))  # the longest row may be all new
        return to_learn.progressive

    # Expiry, eviction and forgetting

    def _limits(self) -> EvictionLimits:
        """Return when the next sweep and the next eviction are due."""
        return EvictionLimits(
            clock=clock.next_sweep(int(self._table.counts["clock"]), self._sweep_interval),
            used_bytes=int(self._table.store.block_bytes * EVICT_ABOVE),
        )

    def _sweep_and_evict(self, limits: EvictionLimits) -> None:
        """Do what is due, now that the kernel has stopped at one of these limits."""
        table = self._table
        interval = self._sweep_interval
        now = int(table.counts["clock"])
        if now >= limits.clock and table.counts["examples"]:
            time = now - now % interval
            self._sweep(time, elapsed=time - limits.clock + interval)
        if table.used_bytes > limits.used_bytes:
            self._evict(int(table.store.block_bytes * EVICT_DOWN_TO))

    def _sweep(self, time: int, elapsed: int) -> None:
        """Expire the features that are idle at this time, and let n decay by a fixed half-life."""
        table = self._table
        if self.settings.expiry:
            table.counts["expired"] += eviction.expire(table, time - self.settings.expiry)
        if half_life := self.settings.fixed_half_life:
            self._retune(self._params, self._params, decay=0.5 ** (elapsed / half_life))
        eviction.count_nonzero(table.store, self._params)

    def _evict(self, target_bytes: int) -> None:
        self._table.counts["evicted"] += eviction.evict(self._table, target_bytes)
        eviction.count_nonzero(self._table.store, self._params)

    def _retune(self, old: Hyperparameters, new: Hyperparameters, decay: float = 1.0) -> None:
        """Change the learning rates and scale every n by `decay`, but leave the weights."""
        for records, before, after in (
            (self._bias, old.bias, new.bias),
            (self._table.rows, old.linear, new.linear),
            (self._table.vectors, old.factors, new.factors),
        ):
            if before != after or decay < 1:
                self._table.layout_changes += 1
                for start in range(0, len(records), _RETUNE_CHUNK):
                    ftrl.retune(records[start : start + _RETUNE_CHUNK], before, after, decay)

    def forget(self, keys: Hashes) -> None:
        """Remove these features, and their history."""
        if self.history:
            self.history.forget(keys)
        eviction.forget_keys(self._table, keys)
        eviction.count_nonzero(self._table.store, self._params)

    def forget_field(self, field_id: int, keys: Iterable[int]) -> None:
        """Start a field afresh. `keys` finds those of its rows that do not know their field."""
        if self.history:
            self.history.forget_field(field_id)
        eviction.forget_field(self._table, field_id, np.fromiter(keys, np.uint64))
        eviction.count_nonzero(self._table.store, self._params)

    # Weights

    def weights(self, since: ChangeCursor | None = None) -> Weights:
        """Return all weights that are not zero, or only those that may have changed `since`."""
        if since and self.knows_changes_since(since):
            rescaled = (self.change_cursor().scales != since.scales).any(axis=1)
            selection = eviction.Selection(since.second, rescaled, zeros_too=True)
            seen_since = since.history_second
        else:
            selection = eviction.Selection.all_nonzero()
            seen_since = 0
        weights = eviction.export_weights(
            self._table, self._bias, self._params, self.settings.factors, selection
        )
        return weights._replace(history=self.history.pasts(seen_since)) if self.history else weights

    def change_cursor(self) -> ChangeCursor:
        """Return a cursor for now, which `weights` takes to give only what changes from here on."""
        table = self._table
        return ChangeCursor(
            second=min(int(table.counts["clock"]) // 1000, LAST_SECOND),
            scales=table.store.tuner.scales["value"][:, :DECAY].copy(),
            layout_changes=table.layout_changes + (self.history.removals if self.history else 0),
            history_second=self.history.last_second if self.history else 0,
        )

    def knows_changes_since(self, cursor: ChangeCursor) -> bool:
        """Return False if rows have gone since, or have changed without being learnt."""
        return cursor.layout_changes == self.change_cursor().layout_changes

    def linear_of(self, keys: Hashes) -> Any:
        """Return a LINEAR_WEIGHT for each key, with zeros for one that the model lacks."""
        row_for_each = Features(
            starts=np.arange(len(keys) + 1),
            keys=keys,
            values=np.ones(len(keys), np.float32),
            interacts=np.zeros(len(keys), np.bool_),
            fields=np.zeros(len(keys), np.uint32),
        )
        return self.predict_with_linear(LabelledRows.unlabelled(row_for_each)).linear

    def keys(self, field_id: int | None = None) -> Hashes:
        """Return the keys of all features, or of those that may be of one field."""
        if field_id is None:
            return self._table.rows["key"].copy()
        return eviction.keys_of_field(self._table, field_id)

    def stats(self) -> ModelStats:
        counts = self._table.counts
        history = self.history
        nonzero_rows = int(counts["nonzero_rows"])
        nonzero_vectors = int(counts["nonzero_vectors"])
        return ModelStats(
            examples=int(counts["examples"]),
            features=int(counts["rows"]),
            factor_vectors=int(counts["vectors"]),
            nonzero_linear=nonzero_rows,
            nonzero_factors=nonzero_vectors,
            nonzero_weights=nonzero_rows + nonzero_vectors * self.settings.factors,
            bytes=self._table.total_bytes + (history.total_bytes if history else 0),
            budget_bytes=self.settings.memory_budget,
            evicted=int(counts["evicted"]),
            expired=int(counts["expired"]),
            history_values=history.size if history else 0,
            history_evicted=history.evicted if history else 0,
        )

    # Saving and restoring

    def digest(self) -> str:
        """Return a fingerprint of all that the model has learnt."""
        return digest(self._views())

    def state(self, buffer: Bytes | None = None) -> State:
        """Return a copy of all that the model has learnt. Arrays that fit are put in `buffer`."""
        state = {}
        used = 0
        for name, array in self._views().items():
            end = used + array.nbytes
            if buffer is not None and end <= len(buffer):
                state[name] = buffer[used:end].view(array.dtype).reshape(array.shape)
                state[name][...] = array
                used = end + -end % 8  # keeps the next array aligned
            else:
                state[name] = array.copy()
        return state

    @classmethod
    def restore(
        cls,
        settings: ModelSettings,
        state: State,
        saved: ModelSettings,
        history: History | None = None,
    ) -> Self:
        """Continue under `settings` from a state that was taken under `saved`.

        Another number of factors drops the vectors, and a smaller budget evicts down to it.
        """
        state = upgraded(state)
        if settings.factors != saved.factors:
            state = without_vectors(state, settings)
            saved = saved.model_copy(update={"factors": settings.factors})
        saved = _less_budget(saved, saved_budget(state))
        allowed = block_bytes(_less_budget(settings, history.budget if history else 0))
        size = state["rows"].nbytes + state["vectors"].nbytes
        if allowed < min(size, block_bytes(saved)):
            own = {name: array for name, array in state.items() if not name.startswith("history.")}
            larger = cls.restore(saved, own, saved)
            larger._evict(int(allowed * EVICT_DOWN_TO))
            state = larger._views()
            size = 0
        model = cls(settings, history, least_bytes=size)
        model._load(state)
        # New learning rates must not move the weights. New penalties are meant to.
        with_new_rates = _with_learning_rates(saved, of=settings)
        model._retune(Hyperparameters.of(saved), Hyperparameters.of(with_new_rates))
        model._table.reindex()
        eviction.count_nonzero(model._table.store, model._params)
        return model

    def _views(self) -> State:
        """Return the arrays as a checkpoint stores them, without a copy."""
        table = self._table
        return {
            "counts": table.store.counts.view(np.int64),
            "bias": self._bias.view(np.float64),
            "rows": table.rows.view(np.uint8).reshape(-1, ROW.itemsize),
            "vectors": table.vectors.view(np.float32),
            "filter": table.store.admission.counters,
            "filter_raised": table.store.admission.raised,
            **table.store.tuner.views(),
            **nest("history", self.history.views() if self.history else {}),
        }

    def _load(self, state: State) -> None:
        self._views()["counts"][:] = state["counts"]  # which gives the other views their sizes
        views = self._views()
        names = ["bias", "rows", "vectors", *self._table.store.tuner.views()]
        if len(views["filter"]) == len(state["filter"]):  # one of another size starts empty
            names += ["filter", "filter_raised"]
        for name in names:
            views[name][:] = state[name]


def _less_budget(settings: ModelSettings, taken: int) -> ModelSettings:
    """Return the settings with what is left of the memory budget."""
    return settings.model_copy(update={"memory_budget": settings.memory_budget - taken})


def _with_learning_rates(settings: ModelSettings, of: ModelSettings) -> ModelSettings:
    """Return `settings` with the alphas and betas of the others."""
    rates = {"alpha", "beta"}
    linear = settings.linear.model_copy(update=of.linear.model_dump(include=rates))
    factors = settings.interactions.model_copy(update=of.interactions.model_dump(include=rates))
    return settings.model_copy(update={"linear": linear, "interactions": factors})
