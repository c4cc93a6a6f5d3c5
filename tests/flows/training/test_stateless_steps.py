"""Transformer classes without an operator that learn nothing, and the remedies for those that do."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator, TransformerMixin, clone
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.kernel_approximation import AdditiveChi2Sampler
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline, make_union
from support.operators import fit_in_batches
from support.tables import make_table_subset

import foldwise as fw

pytestmark = pytest.mark.usefixtures("one_worker")


class AddRatio(TransformerMixin, BaseEstimator):
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return X.assign(ratio=X["count"] / X["skewed"])


class RememberColumns(AddRatio):
    def fit(self, X, y=None):
        self.columns_, self.n_features_in_ = list(X.select_dtypes("number").columns), X.shape[1]
        return self


class PlainClass:
    def fit(self, X, y=None):
        return self

    def transform(self, X):
        return X * 2


class OwnFitTransform(RememberColumns):
    def fit_transform(self, X, y=None):
        return self.fit(X, y).transform(X)


class PlainLearner(PlainClass):
    def fit(self, X, y=None):
        self.mean = X.mean()
        return self

    def transform(self, X):
        return X - self.mean


class LeakInFitTransform(AddRatio):
    def fit_transform(self, X, y=None):
        return self.transform(X).assign(ratio=y)


class LearnIfFrame(AddRatio):
    def fit(self, X, y=None):
        self.mean_ = X.mean() if isinstance(X, pd.DataFrame) else 0
        return self


class LearnInClosure(AddRatio):
    def fit(self, X, y=None):
        self.means_ = list(map(lambda name: X[name].mean(), ["count"]))  # noqa: C417
        return self


class LearnFromTarget(AddRatio):
    def fit(self, X, y=None):
        self.size_ = len(y)
        return self


class LearnInFitTransform(AddRatio):
    def fit_transform(self, X, y=None):
        self.mean_ = X.mean()
        return self.transform(X)


class CenterPerBatch(AddRatio):
    def transform(self, X):
        return X - X.mean()


FRAME = make_table_subset(["skewed", "count"], "amount")


@pytest.mark.parametrize(
    "step",
    [AddRatio(), RememberColumns(), PlainClass(), OwnFitTransform(), AdditiveChi2Sampler()],
    ids=lambda step: type(step).__name__,
)
def test_stateless_transformer_trains_out_of_core(step):
    model = make_pipeline(step, Ridge())
    explanation = fw.explain(model, FRAME, target="amount", collect=False)
    assert explanation.steps[0].fidelity == "exact"
    actual, expected = (
        fit_in_batches(model, FRAME, "amount"),
        clone(model).fit(FRAME[["skewed", "count"]], FRAME.amount),
    )
    np.testing.assert_allclose(actual[-1].coef_, expected[-1].coef_)


@pytest.mark.parametrize(
    "container",
    [
        make_column_transformer((AddRatio(), ["skewed", "count"])),
        make_column_transformer((make_pipeline(RememberColumns()), [0, 1]), ("passthrough", [0])),
        ColumnTransformer([], remainder=AddRatio()),
        make_union(AddRatio(), AdditiveChi2Sampler()),
    ],
    ids=["column", "nested", "remainder", "union"],
)
def test_stateless_transformer_trains_inside_container(container):
    model, X = make_pipeline(container, Ridge()), FRAME[["skewed", "count"]]
    actual, expected = fit_in_batches(model, FRAME, "amount"), clone(model).fit(X, FRAME.amount)
    np.testing.assert_allclose(actual.predict(X), expected.predict(X), rtol=1e-6)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        *(
            (step(), "FrozenEstimator.*foldwise.register")
            for step in (
                LearnIfFrame,
                LearnInClosure,
                LearnFromTarget,
                LearnInFitTransform,
                LeakInFitTransform,
            )
        ),
        (CenterPerBatch(), "depends on the other rows"),
    ],
    ids=repr,
)
def test_row_dependent_transformer_rejected(step, message):
    with pytest.raises(fw.BudgetError, match=message):
        fit_in_batches(make_pipeline(step, Ridge()), FRAME, "amount")


def test_step_without_get_params_is_fitted_in_memory():
    model, options = make_pipeline(PlainLearner(), Ridge()), {"target": "amount"}
    assert fw.explain(model, FRAME, **options).steps[0].fidelity == "in-memory"
    expected = cross_val_score(model, FRAME[["skewed", "count"]], FRAME.amount, cv=2)
    actual = fw.cross_val_score(model, FRAME, cv=2, orchestrate=False, **options)
    np.testing.assert_allclose(actual, expected)


def test_predictor_remedy_matches_task():
    with pytest.raises(fw.BudgetError, match="use HistGradientBoostingRegressor"):
        fit_in_batches(KNeighborsRegressor(), FRAME, "amount")
