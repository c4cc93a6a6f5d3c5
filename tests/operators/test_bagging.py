import doctest
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_classification, make_friedman1
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import cross_val_score
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_estimator
from support.operators import Case, fit_in_batches, format_case_id
from support.tables import NULLABLE_COLUMNS, NUMERIC_COLUMNS, TEXT_COLUMNS, make_table_subset

import foldwise as fw
from foldwise.monoids.estimators import bagging
from foldwise.monoids.estimators.bagging import (
    BatchedBaggingClassifier,
    BatchedBaggingRegressor,
    Ensemble,
)

SMALL = {"batch_size": 90, "random_state": 0}
CASES = [
    Case(
        BatchedBaggingClassifier(**SMALL),
        NUMERIC_COLUMNS + NULLABLE_COLUMNS,
        "label",
        weighted=True,
    ),
    Case(BatchedBaggingClassifier(GaussianNB(), voting="soft", **SMALL), NUMERIC_COLUMNS, "colour"),
    Case(make_pipeline(OneHotEncoder(), BatchedBaggingClassifier(**SMALL)), TEXT_COLUMNS, "binary"),
    Case(BatchedBaggingRegressor(**SMALL), NUMERIC_COLUMNS, "amount"),
]


@pytest.mark.parametrize("case", CASES, ids=format_case_id)
def test_single_batch_matches_in_memory_fit(case):
    weight = "weight" if case.weighted else None
    frame = make_table_subset(case.features, case.target, *[weight] * case.weighted)
    fw.check_operator(
        case.estimator,
        frame,
        target=case.target,
        sample_weight=weight,
        batch_counts=[1],
        ignore=["estimators_"],
    )


@pytest.mark.parametrize("model", [BatchedBaggingClassifier(), BatchedBaggingRegressor()])
def test_sklearn_estimator_checks_pass(model):
    check_estimator(model, on_skip=None)


def split_train_test(X, y):
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y)
    return frame[:6_000], frame[6_000:].drop(columns="y"), frame.y[6_000:]


def make_class_data():
    return split_train_test(
        *make_classification(9_000, 8, n_informative=5, n_classes=4, random_state=0)
    )


@pytest.mark.parametrize(
    ("model", "data", "batch_rows"),
    [
        (BatchedBaggingClassifier(random_state=0), make_class_data(), 400),
        (BatchedBaggingClassifier(random_state=0), make_class_data(), 1_000),
        (
            BatchedBaggingRegressor(random_state=0),
            split_train_test(*make_friedman1(9_000, 5, random_state=0)),
            1_000,
        ),
    ],
)
def test_sorted_input_matches_shuffled_accuracy(model, data, batch_rows):
    frame, X, y = data
    shuffled = fit_in_batches(model, frame, "y", batch_rows)
    ordered = fit_in_batches(model, frame.sort_values("y"), "y", batch_rows)
    assert len(ordered.estimators_) == ordered.n_batches_ == len(frame) // batch_rows
    assert ordered.score(X, y) > shuffled.score(X, y) - 0.02 > 0.6


def test_ensemble_size_depends_on_max_size_only():
    frame, X, _ = make_class_data()
    model = BatchedBaggingClassifier(max_size="50kB", random_state=0)
    with pytest.warns(UserWarning, match="of 20 batches"):
        small_budget, large_budget = (
            fit_in_batches(model, frame, "y", 300, memory=memory) for memory in ("4GB", "40GB")
        )
    assert 30_000 < sum(len(pickle.dumps(member)) for member in small_budget.estimators_) <= 50_000
    np.testing.assert_array_equal(small_budget.predict_proba(X), large_budget.predict_proba(X))


def test_full_ensemble_combines_associatively():
    a, b, c = (Ensemble.from_model("x" * size, limit=200) for size in (100, 150, 1))
    left, right = a.combine(b).combine(c), a.combine(b.combine(c))
    assert left.members == right.members == a.members
    assert left.batch_count == right.batch_count == 3


def test_single_class_batches_and_new_class_in_last_row():
    frame = pd.DataFrame({"x": np.arange(40.0), "y": ["usual"] * 39 + ["rare"]})
    fitted = fit_in_batches(
        BatchedBaggingClassifier(LogisticRegression(), voting="soft"), frame, "y", 10
    )
    assert fitted.classes_.tolist() == ["rare", "usual"]
    np.testing.assert_allclose(fitted.predict_proba(frame[["x"]]).sum(axis=1), 1)


def test_class_weight_uses_original_labels():
    frame = pd.DataFrame({"x": 0, "y": [1, 1, 1, 2] * 10})
    model = BatchedBaggingClassifier(DecisionTreeClassifier(class_weight={2: 100}), random_state=0)
    assert fit_in_batches(model, frame, "y", 20).predict(frame[["x"]][:1]) == [2]


def test_invalid_input_raises():
    frame = make_class_data()[0][:100]
    with pytest.raises(ValueError, match="non-zero"):
        fit_in_batches(BatchedBaggingClassifier(), frame.assign(w=0.0), "y", 50, sample_weight="w")
    with pytest.raises(ValueError, match="needs probabilities"):
        fit_in_batches(BatchedBaggingClassifier(RidgeClassifier(), voting="soft"), frame, "y", 50)
    with pytest.raises(ValueError, match="not a size"):
        fit_in_batches(BatchedBaggingRegressor(max_size="much"), frame, "y", 50)
    with pytest.raises(ValueError, match="could not convert"):
        fit_in_batches(BatchedBaggingRegressor(), frame.assign(x0="text"), "y", 50)


def test_cross_validation_excludes_holdout():
    frame = make_class_data()[0][:1_200]
    model, options = BatchedBaggingClassifier(random_state=0), {"target": "y", "orchestrate": False}
    expected = cross_val_score(model, frame.drop(columns="y"), frame.y, cv=3)
    np.testing.assert_allclose(fw.cross_val_score(model, frame, cv=3, **options), expected)
    unrelated = fw.read(frame.assign(y=np.sort(frame.y)), batch_rows=400)
    assert fw.cross_val_score(model, unrelated, cv=3, **options).mean() < 0.32


def test_partial_transform_adds_one_model_per_batch():
    frame, X, y = make_class_data()
    fitted = fit_in_batches(
        BatchedBaggingClassifier(random_state=0), frame, "y", 2_000, regime="partial-transform"
    )
    assert len(fitted.estimators_) == 3
    assert fitted.score(X, y) > 0.6


def test_docstring():
    assert doctest.testmod(bagging) == (0, 7)
