import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.cluster import MiniBatchKMeans
from sklearn.datasets import make_blobs, make_classification, make_regression
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Perceptron, SGDClassifier, SGDRegressor
from sklearn.neural_network import MLPClassifier, MLPRegressor
from support.operators import (
    Case,
    check_case,
    check_scores,
    fit_in_batches,
    format_case_id,
    make_one_hot_pipeline,
    make_scaled_pipeline,
)
from support.tables import NUMERIC_COLUMNS, TEXT_COLUMNS, make_table_subset

import foldwise as fw
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import BudgetError
from foldwise.monoids.operators.linear_model.sgd_update import UpdateRule
from foldwise.monoids.registry import create_operator

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

IN_ORDER = {"max_iter": 2, "tol": None, "shuffle": False}
NETWORK = {"hidden_layer_sizes": (5, 3), "max_iter": 3, "shuffle": False, "random_state": 0}
PASSIVE = {"penalty": None, "eta0": 0.1, **IN_ORDER}


CASES = [
    Case(SGDClassifier(average=True, **IN_ORDER), NUMERIC_COLUMNS, "label", weighted=True),
    Case(SGDClassifier("log_loss", alpha=0.1, average=500, **IN_ORDER), NUMERIC_COLUMNS, "binary"),
    Case(
        SGDClassifier("modified_huber", alpha=1, class_weight={"mid": 3}, **IN_ORDER),
        NUMERIC_COLUMNS,
        "label",
    ),
    Case(
        SGDClassifier(learning_rate="pa1", fit_intercept=False, **IN_ORDER),
        NUMERIC_COLUMNS,
        "binary",
    ),
    Case(SGDClassifier(learning_rate="invscaling", **IN_ORDER), NUMERIC_COLUMNS[:2], "count"),
    Case(make_one_hot_pipeline(SGDClassifier("log_loss", **IN_ORDER)), TEXT_COLUMNS, "label"),
    Case(
        SGDRegressor("huber", average=10_000, **IN_ORDER), NUMERIC_COLUMNS, "amount", weighted=True
    ),
    Case(
        make_scaled_pipeline(SGDRegressor(average=True, **IN_ORDER)), NUMERIC_COLUMNS[:2], "count"
    ),
    Case(Perceptron(penalty="l2", class_weight="balanced", **IN_ORDER), NUMERIC_COLUMNS, "colour"),
    Case(SGDClassifier(learning_rate="pa2", **PASSIVE), NUMERIC_COLUMNS, "label"),
    Case(
        SGDRegressor("epsilon_insensitive", learning_rate="pa1", **PASSIVE),
        NUMERIC_COLUMNS,
        "amount",
    ),
    Case(MLPClassifier(batch_size=32, **NETWORK), NUMERIC_COLUMNS, "label", weighted=True),
    Case(
        MLPClassifier(solver="sgd", learning_rate="invscaling", **NETWORK),
        NUMERIC_COLUMNS,
        "binary",
    ),
    Case(make_one_hot_pipeline(MLPClassifier(**NETWORK)), TEXT_COLUMNS, "label"),
    Case(
        MLPRegressor(activation="tanh", batch_size=1000, **NETWORK),
        NUMERIC_COLUMNS[:2],
        ["amount", "drifting"],
    ),
    Case(MLPRegressor(loss="poisson", **NETWORK), NUMERIC_COLUMNS[:2], "count"),
    Case(
        MLPRegressor(**NETWORK | {"max_iter": 30, "tol": 50, "n_iter_no_change": 2}),
        NUMERIC_COLUMNS,
        "amount",
    ),
]


@pytest.mark.parametrize("case", CASES, ids=format_case_id)
def test_operator_matches_sklearn(case):
    check_case(case)


def make_sorted_frame(X, y):
    """Sort by the target, which is the worst order for a sequential learner."""
    frame = pd.DataFrame(X).add_prefix("x").assign(y=y).sort_values("y", ignore_index=True)
    return frame, frame.drop(columns="y"), frame.y


def make_class_data(rows, count=3):
    options = {"n_informative": 6, "n_clusters_per_class": 1, "class_sep": 1.5, "random_state": 1}
    return make_sorted_frame(*make_classification(rows, 8, n_classes=count, **options))


def make_regression_data(rows):
    X, y = make_regression(rows, 5, noise=30, random_state=0)
    return make_sorted_frame(X, y / y.std())


@pytest.mark.parametrize("batch_rows", [4_500, 15_000])
def test_default_sgd_on_input_sorted_by_label(batch_rows):
    frame, X, y = make_class_data(40_000)
    expected = SGDClassifier(random_state=0).fit(X, y)
    fitted = fit_in_batches(SGDClassifier(random_state=0), frame, "y", batch_rows)
    assert fitted.score(X, y) > expected.score(X, y) - 0.01
    assert expected.n_iter_ / 2 <= fitted.n_iter_ <= 2 * expected.n_iter_
    assert fitted.t_ == fitted.n_iter_ * len(frame) + 1


def test_threaded_multiclass_is_identical_to_partial_fit():
    frame, X, y = make_class_data(12_000, count=5)
    frame = frame.sample(frac=1, random_state=0)
    model = SGDClassifier(**IN_ORDER | {"max_iter": 1})
    fitted = fit_in_batches(model, frame, "y", 6_000)
    for half in (frame[:6_000], frame[6_000:]):
        model.partial_fit(half[X.columns], half.y, classes=y.unique())
    np.testing.assert_array_equal(fitted.coef_, model.coef_)
    np.testing.assert_array_equal(fitted.intercept_, model.intercept_)


@pytest.mark.parametrize("loss", SGDClassifier.loss_functions)
def test_objective_matches_sklearn(loss, capsys):
    _, X, y = make_class_data(200, count=2)
    # With this learning rate, the coefficients are unchanged when scikit-learn prints its
    # objective.
    model = SGDClassifier(loss, penalty="elasticnet", alpha=0.1, learning_rate="constant")
    model.set_params(eta0=1e-12, max_iter=1, verbose=1)
    coef = np.linspace(-1, 1, 8)
    model.fit(X, y, coef_init=coef.copy(), intercept_init=[0.5])
    printed = float(capsys.readouterr().out.partition("Objective: ")[2].split()[0])
    rule = UpdateRule(model)
    objective = rule.compute_objective(X.to_numpy(), np.where(y, 1, rule.negative_label), coef, 0.5)
    assert objective / len(y) == pytest.approx(printed, abs=1e-5)


@pytest.mark.parametrize(
    ("model", "make_data"),
    [
        (SGDRegressor(), make_regression_data),
        (
            SGDRegressor(penalty="elasticnet", learning_rate="adaptive", n_iter_no_change=2),
            make_regression_data,
        ),
        (SGDRegressor(early_stopping=True), make_regression_data),
        (SGDClassifier(alpha=0.01, early_stopping=True, validation_fraction=0.3), make_class_data),
        (
            MLPClassifier(8, learning_rate_init=0.03, early_stopping=True, n_iter_no_change=3),
            make_class_data,
        ),
        (
            MLPRegressor(
                hidden_layer_sizes=8, learning_rate_init=0.03, early_stopping=True, tol=0.01
            ),
            make_regression_data,
        ),
        (
            MLPClassifier(
                8,
                solver="sgd",
                learning_rate="adaptive",
                learning_rate_init=0.05,
                tol=0.01,
                n_iter_no_change=1,
            ),
            make_class_data,
        ),
    ],
    ids=lambda value: "" if callable(value) else "".join(repr(value).split()),
)
@pytest.mark.usefixtures("one_worker")
def test_epoch_count_is_close_to_sklearn(model, make_data):
    frame, X, y = make_data(4_000)
    model = clone(model).set_params(random_state=0)
    with warnings.catch_warnings(action="error", category=ConvergenceWarning):
        fitted, expected = fit_in_batches(model, frame, "y", 1_500), model.fit(X, y)
    assert fitted.score(X, y) > expected.score(X, y) - 0.015
    assert expected.n_iter_ / 2 <= fitted.n_iter_ <= 2 * expected.n_iter_
    assert fitted.get_params() == expected.get_params()


def test_mlp_restores_best_epoch_and_excludes_validation_rows():
    frame, _, _ = make_class_data(2_000)
    fitted = fit_in_batches(
        MLPClassifier(4, early_stopping=True, max_iter=4, random_state=0), frame, "y", 700
    )
    assert fitted.best_validation_score_ == max(fitted.validation_scores_)
    assert len(fitted.validation_scores_) == len(fitted.loss_curve_) == fitted.n_iter_ == 4
    assert fitted.t_ / (4 * len(frame)) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("model", [SGDClassifier(max_iter=2), MLPClassifier(4, max_iter=2)])
def test_max_iter_emits_convergence_warning(model):
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        assert fit_in_batches(model, make_class_data(300)[0], "y", 100).n_iter_ == 2


def test_mlp_multilabel_target():
    frame = make_table_subset(NUMERIC_COLUMNS).assign(
        a=lambda f: f.normal > 3, b=lambda f: f.skewed > 1
    )
    fw.check_operator(
        MLPClassifier(**NETWORK), frame.astype({"a": int, "b": int}), target=["a", "b"]
    )


@pytest.mark.parametrize(
    "model", [SGDRegressor(**IN_ORDER), MLPRegressor(**NETWORK), MiniBatchKMeans(3, random_state=0)]
)
@pytest.mark.usefixtures("one_worker")
def test_float32_is_preserved(model):
    frame, X, y = (part.astype(np.float32) for part in make_regression_data(500))
    fitted, expected = fit_in_batches(model, frame, "y", 200), clone(model).fit(X, y)
    assert fitted.predict(X).dtype == expected.predict(X).dtype
    assert fitted.score(X, y) == pytest.approx(expected.score(X, y), rel=0.1)


@pytest.mark.parametrize("model", [SGDClassifier(), MLPClassifier(4), MiniBatchKMeans(2)])
@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN"), (np.inf, "infinity")])
def test_invalid_value_in_last_row_raises(model, value, message):
    frame, _, _ = make_class_data(300)
    frame.loc[299, "x0"] = value
    with pytest.raises(ValueError, match=message):
        fit_in_batches(model, frame, "y", 100)


def test_invalid_targets_and_parameters_raise():
    frame, _, _ = make_regression_data(100)
    with pytest.raises(ValueError, match="Unknown label type"):
        fit_in_batches(SGDClassifier(), frame, "y", 50)
    with pytest.raises(ValueError, match="greater than one"):
        fit_in_batches(SGDClassifier(), frame.assign(y=1), "y", 50)
    with pytest.raises(ValueError, match="1d array"):
        fit_in_batches(SGDRegressor(), frame, ["y", "x0"], rows=50)
    with pytest.raises(ValueError, match="'penalty' parameter"):
        fit_in_batches(SGDRegressor(penalty="l3"), frame, "y", 50)
    with pytest.raises(ValueError, match="non-zero"):
        fit_in_batches(SGDRegressor(), frame.assign(w=0.0), "y", 50, sample_weight="w")
    with pytest.raises(ValueError, match="validation set is empty"):
        fit_in_batches(SGDRegressor(early_stopping=True, validation_fraction=1e-9), frame, "y", 50)
    with pytest.raises(BudgetError, match="only be fitted in memory"):
        fit_in_batches(MLPRegressor(solver="lbfgs"), frame, "y", 50)


@pytest.mark.parametrize(
    "options",
    [{}, {"tol": 1e-3, "max_no_improvement": None}, {"compute_labels": False, "batch_size": 100}],
)
@pytest.mark.parametrize("weighted", [False, True])
def test_minibatch_kmeans_on_input_sorted_by_cluster(options, weighted):
    _, X, y = make_sorted_frame(*make_blobs(9_000, 3, centers=5, cluster_std=0.5, random_state=4))
    weights = 10.0 * (y != 2) * (1 + y) if weighted else None
    model = MiniBatchKMeans(5 - weighted, n_init=3, random_state=0, **options)
    data = X.assign(w=weights) if weighted else X
    fitted = fit_in_batches(model, data, rows=2_000, sample_weight="w" if weighted else None)
    inertia = -fitted.score(X, sample_weight=weights)
    assert inertia < -1.02 * model.fit(X, sample_weight=weights).score(X, sample_weight=weights)
    assert fitted.inertia_ == pytest.approx(inertia, rel=1e-9 if model.compute_labels else 0.2)
    assert fitted.n_iter_ < model.max_iter
    assert not hasattr(fitted, "labels_")


@pytest.mark.parametrize(
    "model",
    [
        SGDClassifier(average=True),
        MLPClassifier(4, batch_size=64, learning_rate_init=0.05),
        MiniBatchKMeans(3, batch_size=16),
    ],
)
def test_build_estimator_preserves_state(model):
    """Building the model between batches changes neither earlier nor later models."""
    _, X, y = make_class_data(300)
    operator = create_operator(clone(model).set_params(random_state=0))
    rows = Batch(Table.from_pandas(X), np.arange(300), Table.from_pandas(y))
    rows = rows.take(np.random.default_rng(0).permutation(300))
    inspected, baseline = (
        operator.create_state(*np.unique(y, return_counts=True)) for _ in range(2)
    )
    models = []
    for start in range(0, 300, 100):
        batch = rows.take(slice(start, start + 100))
        inspected, baseline = (
            operator.update_state(inspected, batch),
            operator.update_state(baseline, batch),
        )
        fitted = operator.build_estimator(inspected)
        models.append((fitted, fitted.score(X, y)))
    assert all(fitted.score(X, y) == score for fitted, score in models)
    assert operator.build_estimator(baseline).score(X, y) == models[-1][1] != models[0][1]
    assert b"foldwise" not in pickle.dumps(models[-1][0])


@pytest.mark.parametrize("model", [SGDClassifier(**IN_ORDER), MLPClassifier(**NETWORK)])
def test_cross_validation_matches_sklearn(model):
    check_scores(make_scaled_pipeline(model), make_table_subset(NUMERIC_COLUMNS, "label"), "label")
