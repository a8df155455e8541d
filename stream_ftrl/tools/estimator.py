"""`FTRLClassifier`: the feed and the learner of `fit`, behind scikit-learn's interface."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stream_ftrl.batches import Blobs, Bools, Bytes, Ints, State, unnest
from stream_ftrl.config.events import KEY, TIMESTAMP
from stream_ftrl.config.loading import build_settings
from stream_ftrl.config.settings import Settings
from stream_ftrl.config.times import wall_time
from stream_ftrl.errors import StreamFtrlError
from stream_ftrl.events.explaining import explain_parse_error
from stream_ftrl.events.features import FeatureSpec
from stream_ftrl.events.hasher import Hasher
from stream_ftrl.events.parse_errors import ParseError
from stream_ftrl.model.model import Model
from stream_ftrl.serving.scorer import Scorer
from stream_ftrl.snapshots.weights.file import Header, Version
from stream_ftrl.sources.objects import is_frame
from stream_ftrl.tables.feed import table_feed
from stream_ftrl.tables.layout import table_events
from stream_ftrl.tools.inputs import refuse_history
from stream_ftrl.trainer.learner import Learner, Restored

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
    from sklearn.utils.multiclass import unique_labels
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "FTRLClassifier needs scikit-learn 1.6 or later: install stream-ftrl's `sklearn` extra."
    ) from error

# Only a Kafka record has these, so no column is taken for an id or a time.
_NO_OWN_COLUMNS = {"id": KEY, "time": TIMESTAMP, "request_id": None}
_ONE_TIME = np.datetime64("2000-01-01", "ms")  # rows of one time are shuffled
_BEYOND_CHANCE = 1e-4


class FTRLClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A factorization machine for two classes, learnt by FTRL in one pass over the rows.

    `features` and `model` are those sections of the settings. Without `features`, columns of floats
    are numbers and all others categories. An array's columns are called `x0`, `x1` and so on.
    `factors` replaces `model.factors`, and `alpha`, `l1` and `l2` those of `model.linear`.
    """

    def __init__(
        self,
        features: Mapping[str, Any] | None = None,
        *,
        factors: int | None = None,
        alpha: float | None = None,
        l1: float | None = None,
        l2: float | None = None,
        model: Mapping[str, Any] | None = None,
    ) -> None:
        self.features = features
        self.factors = factors
        self.alpha = alpha
        self.l1 = l1
        self.l2 = l2
        self.model = model

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the rows, with a new model."""
        self.__dict__.pop("_learner", None)
        y = column_or_1d(y, warn=True)
        classes = _two_classes(y, classes=y)
        weights = _weights(sample_weight, y)
        if not all(weights[y == each].any() for each in classes):
            raise ValueError("each of the two classes needs a sample weight above zero.")
        return self.partial_fit(X, y, classes, sample_weight)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Go on learning. The first call needs `classes` if its one label is neither 0 nor 1."""
        is_new = not self.__sklearn_is_fitted__()
        table = self._table(X, reset=is_new)
        y = column_or_1d(y, warn=True)
        check_consistent_length(table, y)
        if is_new:
            self.classes_ = _two_classes(y, classes)
        given = unique_labels(y, y if classes is None else classes)
        if len(others := np.setdiff1d(given, self.classes_)):
            raise ValueError(f"the labels {others} are not among the classes, {self.classes_}.")

        learner = _TableLearner(self._settings(table)) if is_new else self._learner
        if is_new:
            learner.events(table[:1])  # a feature that has no column is refused now
        learner.learn_table(table, y == self.classes_[1], _weights(sample_weight, y))
        self._learner: _TableLearner = learner
        return self

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Return each row's chance of each of `classes_`."""
        check_is_fitted(self)
        chances = self._learner.predict_table(self._table(X, reset=False))
        return np.column_stack([1 - chances, chances])

    def predict(self, X: Any) -> NDArray[Any]:
        """Return each row's likelier class."""
        likelier = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[likelier])

    @property
    def scorer_(self) -> Scorer:
        """A `Scorer` with the weights as they are now. It gives the chance of the second class."""
        check_is_fitted(self)
        return self._learner.scorer()

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_learner")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.allow_nan = True
        tags.input_tags.string = True
        return tags

    def _settings(self, table: Any) -> Settings:
        features = self.features
        if features is None:
            features = {
                name: "number" if _has_floats(table[name]) else "category" for name in self._columns
            }
        tree = {"name": "model", "impressions": _NO_OWN_COLUMNS}
        replaced = {
            "factors": self.factors,
            "linear.alpha": self.alpha,
            "linear.l1": self.l1,
            "linear.l2": self.l2,
        }
        overrides = [f"model.{key}={value}" for key, value in replaced.items() if value is not None]
        settings = build_settings(tree | {"features": features, "model": self.model}, overrides)
        remedy = "Use `stream_ftrl.fit` with `time`"
        refuse_history([FeatureSpec.of(settings)], "FTRLClassifier", remedy)
        return settings

    def _table(self, X: Any, reset: bool) -> Any:
        """Return a frame with the first one's names. Unnamed columns go by their positions."""
        names = []
        if is_frame(X):
            labels = X.column_names if isinstance(X, pa.Table | pa.RecordBatch) else X.columns
            names = [name for name in labels if isinstance(name, str)]
        else:
            dtype = object if isinstance(X, list | tuple) else None  # or all might become text
            X = check_array(X, dtype=dtype, ensure_all_finite=False, estimator=self)
        validate_data(self, X, reset=reset, skip_check_array=True)
        if reset:
            self._columns = names or [f"x{number}" for number in range(self.n_features_in_)]
        if set(names) == set(self._columns):
            return X
        if hasattr(type(X), "iloc"):
            return X.set_axis(self._columns, axis=1)
        return pa.table(list(map(_arrow_column, np.asarray(X).T)), self._columns)


class _TableLearner(Learner):
    """A learner that is handed tables, and can be pickled."""

    _scorer: Scorer | None = None

    def learn_table(self, table: Any, labels: Bools, weights: NDArray[np.float64]) -> None:
        self._scorer = None
        times = np.full(len(labels), _ONE_TIME) if _ends_in_run(labels) else None
        with closing(table_feed(self._settings, table, labels, times, weight=weights)) as feed:
            for examples in iter(feed.next, None):
                batch = self.featurizer.hash(examples)
                self._refuse_any(batch.parse_errors, batch.rejected.values, batch.rejected.offsets)
                self.learn(batch, self.place(batch))

    def events(self, table: Any) -> Blobs:
        needed = [name for name in self.spec.inputs if name not in self.positions.counts]
        return table_events(table, self.spec, needed)

    def predict_table(self, table: Any) -> NDArray[np.float64]:
        """Predict by the model itself, since a scorer would take a copy of it after each batch."""
        events = self.events(table)
        features, parse_errors = Hasher(self.spec, self.positions.first_places()).hash(events)
        self._refuse_any(parse_errors, events, np.arange(events.size))
        return self.model.predict(features).astype(np.float64)

    def scorer(self) -> Scorer:
        if not self._scorer:
            header = Header.of(self._settings, 0, None, self.model.stats().examples, wall_time())
            self._scorer = Scorer(Version.of(header, self.weights()))
        return self._scorer

    def _refuse_any(self, parse_errors: Bytes, events: Blobs, rows: Ints) -> None:
        for at in np.flatnonzero(parse_errors).tolist():
            cause = explain_parse_error(ParseError(parse_errors[at]), events.item(at), self.spec)
            raise StreamFtrlError(f"cannot read row {rows[at]}: {cause}.")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._settings, self.readings, self.state())


def _unpickled(settings: Settings, readings: dict[str, str], state: State) -> _TableLearner:
    model = Model.restore(settings.model, unnest("model", state), settings.model)
    restored = Restored(model, readings, forgotten={}, positions=unnest("positions", state))
    return _TableLearner(settings, restored=restored)


def _two_classes(y: NDArray[Any], classes: Any) -> NDArray[Any]:
    """Return the classes in order. Unless they are given, a lone 0 or 1 implies the other."""
    found: NDArray[Any] = unique_labels(y if classes is None else classes)
    if classes is None and set(found) <= {0, 1}:
        return np.array([0, 1], found.dtype)
    if len(found) > 2:
        raise ValueError(f"Only binary classification is supported, not {len(found)} classes.")
    if len(found) < 2:
        remedy = " Give both as `classes`." if classes is None else ""
        raise ValueError(f"there is at most one class, {found}, and two are needed.{remedy}")
    return found


def _ends_in_run(labels: Bools) -> bool:
    """Return whether the last rows have one label beyond chance, as a stratified fold's do.

    An online learner would follow them, and be far off for any other rows.
    """
    as_last = labels[::-1] == labels[-1:]
    return not as_last.all() and as_last.mean() ** as_last.argmin() < _BEYOND_CHANCE


def _weights(given: Any, y: NDArray[Any]) -> NDArray[np.float64]:
    weights = np.asarray(1 if given is None else given)
    if weights.ndim and weights.shape != y.shape:
        raise ValueError(f"sample_weight has the shape {weights.shape}, and y has {y.shape}.")
    return np.full(y.shape, weights, np.float64)


def _has_floats(column: Any) -> bool:
    """Return whether a column of Arrow, pandas or Polars holds floats."""
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return bool(pa.types.is_floating(column.type))
    if hasattr(type(column), "iloc"):
        return bool(column.dropna().infer_objects().dtype.kind == "f")
    return bool(column.dtype.is_float())


def _arrow_column(values: NDArray[Any]) -> Any:
    if values.dtype.kind == "f":  # Arrow has no longer floats, and only the native byte order
        values = values.astype(f"f{min(values.itemsize, 8)}", copy=False)
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # values of several types
        return pa.array(list(map(_arrow_text, values)))


def _arrow_text(value: object) -> Any:
    try:
        return pa.scalar(value, from_pandas=True).cast(pa.string())
    except (pa.ArrowException, OverflowError):
        return pa.scalar(str(value))
