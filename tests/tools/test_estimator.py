"""`FTRLClassifier`, against `fit` and against scikit-learn's own checks."""

import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

import stream_ftrl
from stream_ftrl import FTRLClassifier, Scorer, StreamFtrlError
from stream_ftrl.model.model import Model

EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "an online learner takes one step for a weighted row, and several for a repeated one"
    ),
}
FEATURES = {"site": "category", "ad": "category", "price": "number"}


@parametrize_with_checks([FTRLClassifier()], expected_failed_checks=lambda _: EXPECTED_FAILURES)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_columns_must_keep_their_names():
    check_dataframe_column_names_consistency("FTRLClassifier", FTRLClassifier())


def simulated(size):
    """Rows whose clicks go by a pair of fields, so that only factors can learn them."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "site": random.choice(["news", "sport"], size),
            "ad": random.integers(4, size=size),
            "price": random.choice([0.5, 20.0, np.nan], size),
        }
    )
    matches = (rows.site == "news") == (rows.ad < 2)
    return rows, (random.random(size) < 0.1 + 0.5 * matches).to_numpy()


X, Y = simulated(3000)


def digest(classifier):
    return classifier._learner.model.digest()


def digest_of_fit(features, table, model=None, **options):
    settings = {"name": "x", "features": features, "model": model}
    return stream_ftrl.fit(settings, table, label=Y, served=False, **options).report["model_digest"]


def test_the_same_rows_and_settings_give_the_model_of_fit():
    assert digest(FTRLClassifier().fit(X, Y)) == digest_of_fit(FEATURES, X)
    features = {"*": "category", "both": {"kind": "cross", "of": ["site", "ad"]}}
    model = {"factors": 16, "linear": {"beta": 1}}
    weights = np.arange(len(X)) % 3
    classifier = FTRLClassifier(features, factors=3, alpha=0.2, l1=0, l2=1e-05, model=model)
    classifier.fit(X, Y, sample_weight=weights)
    same = {"factors": 3, "linear": {"alpha": 0.2, "beta": 1, "l1": 0, "l2": 1e-05}}
    assert digest(classifier) == digest_of_fit(features, X, same, weight=weights)
    assert model == {"factors": 16, "linear": {"beta": 1}}


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows.astype(object),
        lambda rows: rows.convert_dtypes().astype(object),
        lambda rows: rows.astype({"x0": "category", "x1": "Int8", "x2": "Float32"}),
        lambda rows: rows.convert_dtypes(dtype_backend="pyarrow"),
        lambda rows: rows.set_axis([7, 8, 9], axis=1).set_axis(rows.index[::-1]),
        pl.from_pandas,
        pa.table,
        pd.DataFrame.to_numpy,
        lambda rows: rows.to_numpy().tolist(),
    ],
)
def test_every_form_of_a_table_gives_one_model(form):
    rows = X.set_axis(["x0", "x1", "x2"], axis=1)
    expected = FTRLClassifier().fit(rows, Y)
    classifier = FTRLClassifier().fit(form(rows), Y)
    assert digest(classifier) == digest(expected)
    np.testing.assert_equal(classifier.predict_proba(form(rows)), expected.predict_proba(rows))


@pytest.mark.filterwarnings("ignore:X .* feature names")
def test_columns_without_names_go_by_position():
    named = FTRLClassifier().fit(X, Y)
    np.testing.assert_equal(named.predict_proba(X.to_numpy()), named.predict_proba(X))
    unnamed = FTRLClassifier().fit(X.to_numpy(), Y)
    for table in (X, pl.from_pandas(X), pa.table(X)):
        np.testing.assert_equal(unnamed.predict_proba(table), unnamed.predict_proba(X.to_numpy()))


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", np.longdouble])
def test_all_floats_are_numbers(dtype):
    prices = X[["price"]].to_numpy()
    assert digest(FTRLClassifier().fit(prices.astype(dtype), Y)) == digest(
        FTRLClassifier({"x0": "number"}).fit(prices, Y)
    )


def test_a_column_of_several_types_has_the_keys_of_its_values():
    cells = [7.0, "seven", True, None, np.nan, 2**70]
    classifier = FTRLClassifier(l1=0).fit([[cell] for cell in cells], [1, 0, 1, 0, 1, 0])
    chances = classifier.scorer_.predict_batch([{"features": {"x0": cell}} for cell in cells])
    assert len(set(chances)) == 5
    assert classifier.predict_proba([[cell] for cell in cells])[:, 1] == pytest.approx(chances)


@pytest.mark.parametrize(
    "name",
    [
        *("impression_id", "timestamp", "request_id", "click", "label", "weight", "features"),
        *("features.x", "a[0]", "AD", "${HOME}", "a b"),
    ],
)
def test_every_column_is_a_feature_whatever_its_name(name):
    rows = pd.DataFrame({name: np.where(Y, 5, 6), "ad": X.ad})[:300]
    classifier = FTRLClassifier().fit(rows, Y[:300])
    assert classifier.score(rows, Y[:300]) == 1
    assert set(classifier.scorer_.effects(rows)["field"]) == {name, "ad"}


@pytest.mark.parametrize("classes", [["no", "yes"], [-1, 1], [2, 7], [False, True], [0.0, 1.0]])
def test_any_two_labels(classes):
    classifier = FTRLClassifier().fit(X, pd.Series(np.array(classes)[Y.astype(int)]))
    assert classifier.classes_.tolist() == classes
    assert digest(classifier) == digest(FTRLClassifier().fit(X, Y))
    assert set(classifier.predict(X)) == set(classes)


def test_batches_give_the_model_of_one_fit_with_no_copy_of_it(monkeypatch):
    expected = digest(FTRLClassifier().fit(X, Y))
    for copying in ("weights", "state"):
        monkeypatch.delattr(Model, copying)
    classifier = FTRLClassifier()
    for rows in np.split(np.arange(len(X)), [1, 2, 3, 500]):  # a single row has one class
        classifier.partial_fit(X.iloc[rows], Y[rows])
        classifier.predict_proba(X[:5])
    assert digest(classifier) == expected


def test_a_pickled_classifier_goes_on_as_the_original():
    original = FTRLClassifier(FEATURES | {"ad": "position"}).fit(X[:1000], Y[:1000])
    assert original.scorer_ is original.scorer_
    copy = pickle.loads(pickled := pickle.dumps(original))
    assert len(pickled) < 2**20
    for classifier in (original, copy):
        classifier.partial_fit(X[1000:], Y[1000:])
    assert digest(copy) == digest(original)
    placeless = X.assign(ad=None)
    np.testing.assert_equal(copy.predict_proba(placeless), original.predict_proba(placeless))
    chances = original.predict_proba(placeless)[:, 1]
    assert original.scorer_.predict_batch(placeless) == pytest.approx(chances, abs=1e-6)


def test_its_scorer_can_be_saved(tmp_path):
    classifier = FTRLClassifier().fit(X, Y)
    classifier.scorer_.save(tmp_path / "weights")
    chances = Scorer.load(tmp_path / "weights").predict_batch(X.to_dict("records"))
    assert chances == pytest.approx(classifier.predict_proba(X)[:, 1], abs=1e-6)


def test_weights_undo_the_sampling_of_negatives():
    rows, labels = simulated(20_000)
    kept = labels | (np.arange(len(rows)) % 4 == 0)
    weights = np.where(labels, 1, 4)[kept]
    classifier = FTRLClassifier().fit(rows[kept], labels[kept], sample_weight=weights)
    assert classifier.predict_proba(rows)[:, 1].mean() == pytest.approx(labels.mean(), rel=0.1)


def test_model_selection():
    pipeline = make_pipeline(FunctionTransformer(), FTRLClassifier(FEATURES))
    assert cross_val_score(clone(pipeline), X, Y, cv=3, scoring="roc_auc").min() > 0.7
    grid = {"factors": np.array([0, 3]), "l2": np.logspace(-5, 0, 2)}
    search = GridSearchCV(FTRLClassifier(), grid, scoring="neg_log_loss", cv=2).fit(X, Y)
    assert search.best_params_["factors"] == 3


def test_a_fold_that_ends_in_one_label_is_calibrated():
    """The last stratified fold learns the first rows of each class, and one class ends sooner."""
    order = np.r_[:2000, 2000 + np.flatnonzero(~Y[2000:])[:50]]
    rows = pd.get_dummies(X.assign(row=X.index % 40), columns=["row"])
    chances = FTRLClassifier().fit(rows.iloc[order], Y[order]).predict_proba(rows)[:, 1]
    assert chances.mean() == pytest.approx(Y.mean(), rel=0.2)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="one class"):
        FTRLClassifier().fit(X, np.zeros(len(X)))
    with pytest.raises(ValueError, match="Give both as `classes`"):
        FTRLClassifier().partial_fit(X[:1], ["no"])
    with pytest.raises(ValueError, match=r"\['maybe'\] are not among the classes"):
        FTRLClassifier().partial_fit(X[:1], ["maybe"], classes=["no", "yes"])
    with pytest.raises(StreamFtrlError, match=r"model\.linear\.alpha"):
        FTRLClassifier(alpha=-1).fit(X, Y)
    with pytest.raises(ValueError, match="each of the two classes needs a sample weight"):
        FTRLClassifier().fit(X, Y, sample_weight=Y)
    with pytest.raises(StreamFtrlError, match="no column for 'prise'"):
        FTRLClassifier({"ad": "category", "prise": "number"}).fit(X, Y)
    bad = X[:3].assign(price=["1", "dear", "3"])
    classifier = FTRLClassifier().fit(X, Y)
    with pytest.raises(StreamFtrlError, match=r"row 1: .*price"):
        classifier.predict(bad)
    with pytest.raises(StreamFtrlError, match=r"row 1: .*price"):
        classifier.partial_fit(bad, Y[:3])


def test_only_the_classifier_needs_scikit_learn():
    program = (
        "import sys; sys.modules['sklearn'] = None; from stream_ftrl import *; print(fit.__name__);"
        "from stream_ftrl import FTRLClassifier"
    )
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ran.stdout == "fit\n"
    assert "install stream-ftrl's `sklearn` extra" in ran.stderr.splitlines()[-1]
