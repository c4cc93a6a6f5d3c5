"""An estimator with partial_fit but no operator gets the epochs of its fit, or a BudgetError."""

import numpy as np
import pytest
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.decomposition import LatentDirichletAllocation
from sklearn.linear_model import SGDRegressor
from sklearn.multioutput import MultiOutputRegressor
from sklearn.neural_network import MLPRegressor
from support.jobs import run_job

import foldwise as fw

X = np.random.default_rng(0).random((600, 3))
y = X @ [1.0, 2.0, 3.0]


class GradientRegressor(RegressorMixin, BaseEstimator):
    def __init__(self, n_epochs=1):
        self.n_epochs = n_epochs

    def fit(self, X, y):
        for _ in range(self.n_epochs):
            self.partial_fit(X, y)
        return self

    def partial_fit(self, X, y):
        self.coef_ = getattr(self, "coef_", np.zeros(X.shape[1]))
        for row, value in zip(X, y, strict=True):
            self.coef_ = self.coef_ + 0.001 * (value - row @ self.coef_) * row
        return self

    def predict(self, X):
        return X @ self.coef_

    shuffle = False


class HiddenEpochsRegressor(GradientRegressor):
    def __init__(self, rounds=5):
        self.rounds = rounds

    n_epochs = property(lambda self: self.rounds)


class LogTargetRegressor(SGDRegressor):
    def fit(self, X, y):
        return super().fit(X, np.log(y))


@pytest.mark.parametrize("n_epochs", [1, 3])
def test_epoch_count_honored(n_epochs):
    estimator = GradientRegressor(n_epochs)
    actual = run_job(fw.fit, estimator, (X, y), rows=300, collect=False)
    assert np.allclose(actual.coef_, clone(estimator).fit(X, y).coef_)


class UnknownMetaRegressor(MultiOutputRegressor):
    """A subclass has no operator."""


def test_nested_epoch_count_honored():
    estimator = UnknownMetaRegressor(SGDRegressor(max_iter=4, tol=None, random_state=0))
    targets = np.c_[y, -y]
    actual = run_job(fw.fit, estimator, (X, targets), rows=300, collect=False)
    expected = estimator.fit(X, targets)
    assert actual.estimators_[0].t_ == expected.estimators_[0].t_
    assert actual.score(X, targets) == pytest.approx(expected.score(X, targets), abs=0.01)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (UnknownMetaRegressor(MLPRegressor()), "stopping rule estimator__tol=0.0001"),
        (LatentDirichletAllocation(), "stopping rule"),
        (HiddenEpochsRegressor(), "one call of its partial_fit does not give"),
        (LogTargetRegressor(max_iter=1, tol=None), "only be fitted in memory, which"),
    ],
)
def test_unreproducible_fit_rejected(estimator, message):
    with pytest.raises(fw.BudgetError, match=message):
        run_job(fw.fit, estimator, (X, y), rows=200, collect=False)
    assert run_job(fw.explain, estimator, (X, y), collect=False).steps[0].fidelity == "refused"
