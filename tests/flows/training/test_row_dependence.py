"""Steps whose output depends on other rows are detected, and get all rows in one batch."""

import gc
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, stats
from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin, clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge, SGDRegressor
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from support.jobs import ONE_EPOCH, call_without_warnings, run_job

import foldwise as fw
from foldwise.monoids import rowwise

ROW_COUNT, BATCH_ROWS = 900, 300


def make_frame():
    """Sorted by `day` and `store`. No `user` repeats in a batch; "rare" has one row per batch."""
    generator, index = np.random.default_rng(0), np.arange(ROW_COUNT)
    frame = pd.DataFrame({"x": generator.normal(size=ROW_COUNT) + index / 300})
    frame["day"] = index // BATCH_ROWS
    frame["store"] = frame.day.map(dict(enumerate("abc")))
    frame["user"] = index % BATCH_ROWS
    frame["segment"] = np.where(frame.user == 200, "rare", generator.choice(["u", "v"], ROW_COUNT))
    frame["income"] = frame.x.mask(index == 750)
    return frame


X = make_frame()
y = (X.x + X.day + np.random.default_rng(1).normal(size=ROW_COUNT)).rename("y")

ROW_DEPENDENT = {
    "center": lambda X: X.x - X.x.mean(),
    "center tiny values": lambda X: (X.x - X.x.mean()) * 1e-15,
    "center float32": lambda X: (1000 + X.x - X.x.mean()).astype("float32"),
    "zscore": lambda X: stats.zscore(X.x),
    "divide by maximum": lambda X: X.x / X.x.max(),
    "above median": lambda X: X.x > X.x.median(),
    "low outlier": lambda X: X.x < X.x.mean() - 2.5 * X.x.std(),
    "extreme outlier": lambda X: X.x > X.x.mean() + 5 * X.x.std(),
    "clip low": lambda X: X.x.clip(lower=X.x.quantile(0.01)),
    "clip high": lambda X: X.x.clip(upper=X.x.quantile(0.999)),
    "rank": lambda X: X.x.rank(),
    "qcut": lambda X: pd.qcut(X.x, 4, labels=False),
    "cut": lambda X: pd.cut(X.x, 3, labels=False),
    "shift": lambda X: X.x.shift(fill_value=0),
    "long lag": lambda X: X.x.shift(400, fill_value=0),
    "rolling": lambda X: X.x.rolling(3, min_periods=1).mean(),
    "cumulative maximum of sorted": lambda X: X.day.cummax(),
    "diff of sorted": lambda X: X.day.diff().fillna(0),
    "since first day": lambda X: X.day - X.day.min(),
    "until last day": lambda X: X.day.max() - X.day,
    "position": lambda X: np.arange(len(X)),
    "index": lambda X: X.index.to_numpy(),
    "forward fill": lambda X: X.income.ffill(),
    "interpolate": lambda X: X.income.interpolate(),
    "fill with mean": lambda X: X.income.fillna(X.income.mean()),
    "fill with group mean": lambda X: X.income.fillna(
        X.groupby("segment").income.transform("mean")
    ),
    "diff in groups across batches": lambda X: X.groupby("user").x.diff().fillna(0),
    "diff in groups of two keys": lambda X: X.groupby(["user", "segment"]).x.diff().fillna(0),
    "duplicated across batches": lambda X: X.user.duplicated(),
    "stores per user": lambda X: X.groupby("user").store.transform("nunique"),
    "center a rare group": lambda X: (X.x - X.groupby("segment").x.transform("mean")).where(
        X.segment == "rare", 0
    ),
    "frequency": lambda X: X.store.map(X.store.value_counts()),
    "factorize sorted": lambda X: pd.factorize(X.store)[0],
    "dummies of sorted": lambda X: pd.get_dummies(X.store),
    "dummies without names": lambda X: pd.get_dummies(X.store).to_numpy(),
    "select dummies": lambda X: pd.get_dummies(X.store)[["a", "c"]],
    "drop constant columns": lambda X: X[["x", "day"]].loc[:, lambda part: part.nunique() > 1],
}


def reject_duplicates(X):
    assert X.x.is_unique
    assert not X.duplicated(["day", "user"]).any()
    return X.x


ROWWISE = {
    "arithmetic": lambda X: X.x * X.day + 1,
    "logarithm": lambda X: np.log(X.x.abs() + 1),
    "row mean": lambda X: X[["x", "income"]].mean(axis=1),
    "fill with constant": lambda X: X.income.fillna(0),
    "fixed bins": lambda X: pd.cut(X.x, [-np.inf, 0, 1, np.inf], labels=False),
    "lookup": lambda X: X.store.map({"a": 1, "b": 5}),
    "table lookup": lambda X: np.array([3, 1, 4])[X.day],
    "text": lambda X: X.segment.str.upper() + X.store,
    "lists": lambda X: X.segment.str.split("a").to_frame(),
    "dates": lambda X: pd.to_datetime(X.day, unit="D"),
    "fixed dummies": lambda X: pd.get_dummies(X.store.astype(pd.CategoricalDtype([*"abc"]))),
    "float32 product": lambda X: (
        X[["x", "day"]].to_numpy("float32") @ np.linspace(-1, 1, 18, dtype="float32").reshape(2, 9)
    ),
    "validation": reject_duplicates,
}


@pytest.fixture(autouse=True)
def skip_garbage_collection(monkeypatch):
    """A restart's full collection would take most of each test's time."""
    monkeypatch.setattr(gc, "collect", int)


def make_step(function):
    return FunctionTransformer(lambda X: pd.DataFrame(function(X)))


@pytest.mark.parametrize("function", ROW_DEPENDENT.values(), ids=list(ROW_DEPENDENT))
def test_row_dependent_function_matches_scikit_learn(function):
    step = make_step(function).fit(X)
    actual = run_job(fw.transform, step, X, rows=BATCH_ROWS)
    np.testing.assert_allclose(actual.astype(float), step.transform(X).astype(float), rtol=1e-9)


@pytest.mark.parametrize("function", ROWWISE.values(), ids=list(ROWWISE))
def test_rowwise_function_runs_by_batches(function):
    step = make_step(function).fit(X)
    actual = run_job(fw.transform, step, X, rows=BATCH_ROWS, collect=False)
    assert pd.DataFrame(actual.to_numpy()).equals(pd.DataFrame(step.transform(X).to_numpy()))


@pytest.mark.parametrize("name", ["center a rare group", "dummies of sorted", "select dummies"])
@pytest.mark.parametrize("fuse", [True, False])
def test_fit_with_row_dependent_function_matches_scikit_learn(name, fuse):
    pipeline = make_pipeline(make_step(ROW_DEPENDENT[name]), StandardScaler(), Ridge())
    actual = run_job(fw.fit, pipeline, (X, y), rows=BATCH_ROWS, fuse=fuse)
    np.testing.assert_allclose(actual.predict(X), clone(pipeline).fit(X, y).predict(X))


def test_row_dependent_function_after_trained_step_is_detected_in_cross_validation():
    scale = make_column_transformer(
        (StandardScaler(), ["x"]), remainder="passthrough", verbose_feature_names_out=False
    ).set_output(transform="pandas")
    pipeline = make_pipeline(scale, make_step(ROW_DEPENDENT["center a rare group"]), Ridge())
    actual = run_job(fw.cross_val_score, pipeline, (X, y), rows=BATCH_ROWS, cv=2)
    np.testing.assert_allclose(actual, cross_val_score(pipeline, X, y, cv=2))


def test_fold_with_different_columns_raises():
    pipeline = make_pipeline(make_step(ROW_DEPENDENT["dummies of sorted"]), Ridge())
    with pytest.raises(fw.FoldwiseError, match="output columns for one fold differ"):
        run_job(fw.cross_val_score, pipeline, (X, y), rows=BATCH_ROWS, cv=3)


def test_partial_transform_detects_row_dependence():
    function = ROW_DEPENDENT["center a rare group"]
    pipeline = make_pipeline(make_step(function), SGDRegressor(**ONE_EPOCH))
    actual = run_job(fw.fit, pipeline, (X, y), rows=BATCH_ROWS, regime="partial-transform")
    np.testing.assert_allclose(
        actual[-1].coef_, call_without_warnings(pipeline.fit, X, y)[-1].coef_
    )


def test_sparse_row_dependence_is_detected():
    def scale_columns(X):
        return sparse.csr_matrix(X[["day"]] / max(X.day.max(), 1))

    step = FunctionTransformer(scale_columns).fit(X)
    assert (run_job(fw.transform, step, X, rows=BATCH_ROWS) != step.transform(X)).nnz == 0


class RankRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.is_fitted_ = True
        return self

    def predict(self, X):
        return X.x.rank(pct=True).to_numpy()


def test_row_dependent_predict_matches_scikit_learn():
    model = RankRegressor().fit(X, y)
    np.testing.assert_array_equal(run_job(fw.predict, model, X, rows=BATCH_ROWS), model.predict(X))


def test_row_dependent_function_raises_budget_error_despite_stored_batches(tmp_path):
    pipeline = make_pipeline(make_step(ROW_DEPENDENT["center a rare group"]), Ridge())
    for _ in range(2):
        with pytest.raises(fw.BudgetError, match="depends on the other rows"):
            run_job(fw.fit, pipeline, (X, y), rows=BATCH_ROWS, collect=False, store=tmp_path)


@pytest.fixture
def checked_row_counts(monkeypatch):
    row_counts, original = [], rowwise.check_rebatching

    def count_rows(kernel, batch, *arguments):
        row_counts.append(len(batch))
        return original(kernel, batch, *arguments)

    monkeypatch.setattr(rowwise, "check_rebatching", count_rows)
    return row_counts


@pytest.mark.parametrize("first_step", ["passthrough", StandardScaler()])
def test_search_checks_every_row_once(first_step, checked_row_counts):
    square = FunctionTransformer(lambda X: X**2)
    pipeline = make_pipeline(first_step, square, StandardScaler(), Ridge())
    grid = {"ridge__alpha": [1, 10]}
    run_job(fw.search, pipeline, grid, (X[["x"]], y), rows=400, cv=3, refit=False)
    assert sum(checked_row_counts) == ROW_COUNT


class Doubler(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        self.is_fitted_ = True
        return self

    def transform(self, X):
        return X * 2


@pytest.mark.parametrize("step", [FunctionTransformer(np.round), Doubler()])
def test_declared_step_is_not_checked(step, checked_row_counts):
    pipeline = make_pipeline(fw.declare_rowwise(clone(step)), Ridge())
    model = pickle.loads(pickle.dumps(run_job(fw.fit, pipeline, (X[["x"]], y), rows=BATCH_ROWS)))
    run_job(fw.predict, model, X[["x"]], rows=BATCH_ROWS)
    assert not checked_row_counts
    run_job(fw.transform, clone(step).fit(X[["x"]]), X[["x"]], rows=BATCH_ROWS)
    assert sum(checked_row_counts) == ROW_COUNT


def test_declared_step_pickles_without_foldwise():
    assert b"foldwise." not in pickle.dumps(fw.declare_rowwise(FunctionTransformer(np.round)))


@pytest.mark.parametrize("value", [np.round, make_pipeline(Ridge())])
def test_declare_rowwise_rejects_function_and_pipeline(value):
    with pytest.raises(fw.FoldwiseError, match="takes a single step"):
        fw.declare_rowwise(value)
