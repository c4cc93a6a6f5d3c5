"""`explain` predicts the refusals of `fit`."""

import time

import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.feature_selection import SelectKBest
from sklearn.preprocessing import OneHotEncoder
from support.jobs import run_job

import foldwise as fw
from foldwise.backends.runtime import allocator
from foldwise.flows.training import samples
from foldwise.monoids.common.extrapolation import extrapolate_peak
from foldwise.monoids.fallback import InMemoryOperator, IterativeOperator
from foldwise.monoids.registry import list_operators


class LateAllocatingRegressor(RegressorMixin, BaseEstimator):
    """Takes `row_size` bytes per row and `seconds`, but only on more than 1,000 rows."""

    def __init__(self, row_size=0, seconds=0.0):
        self.row_size, self.seconds = row_size, seconds

    def fit(self, X, y):
        if len(X) > 1000:
            self.size_ = len(np.ones(self.row_size * len(X), np.uint8))
            time.sleep(self.seconds)
        return self


def get_budget(extra_bytes):
    allocator.release_free_memory()
    return psutil.Process().memory_info().rss + extra_bytes


def explain_step(estimator, data, **options):
    return run_job(fw.explain, estimator, data, memory=get_budget(100_000_000), **options).steps[0]


def make_regression(row_count):
    X = np.random.default_rng(0).random((row_count, 10))
    return X, X.sum(axis=1)


@pytest.mark.parametrize(("row_size", "fidelity"), [(100, "in-memory"), (8000, "refused")])
def test_memory_beyond_head_is_measured(row_size, fidelity):
    step = explain_step(LateAllocatingRegressor(row_size), make_regression(12_000))
    assert step.fidelity == fidelity


def test_slow_sample_fit_stops_at_timeout(monkeypatch):
    monkeypatch.setattr(samples, "_TOTAL_TIMEOUT", 0.6)
    start_time = time.monotonic()
    step = explain_step(LateAllocatingRegressor(seconds=60), make_regression(12_000))
    assert step.fidelity == "in-memory"
    assert time.monotonic() - start_time < 30


def test_class_per_row_is_refused_like_fit():
    data = make_regression(70_000)
    assert explain_step(SelectKBest(k=2), data, rows=7000).fidelity == "refused"
    with pytest.raises(fw.BudgetError):
        run_job(fw.fit, SelectKBest(k=2), data, rows=7000, memory=get_budget(100_000_000))


@pytest.mark.parametrize(("category_count", "fidelity"), [(5000, "exact"), (2**40, "refused")])
def test_many_categories_differ_from_unique_values(category_count, fidelity, monkeypatch):
    values = np.random.default_rng(0).integers(category_count, size=200_000)
    source = fw.read(pd.DataFrame({"user": values}))
    monkeypatch.setattr(source, "estimate_rows", lambda: 10_000_000)
    step = explain_step(OneHotEncoder(), source)
    assert step.fidelity == fidelity
    assert ("column 'user'" in step.note) == (fidelity == "refused")


def test_extrapolate_peak_separates_curvature_from_noise():
    squares = [8 * row_count**2 for row_count in (500, 1000, 2000)]
    assert extrapolate_peak(squares, 2000, 20_000) == pytest.approx(8 * 20_000**2)
    assert extrapolate_peak([24_000_000, 22_000_000, 25_000_000], 1000, 20_000) < 60_000_000


def test_operators_with_memory_checks_can_refuse_rows():
    list_operators()  # imports them
    pending = [InMemoryOperator]
    for operator in pending:
        pending += operator.__subclasses__()
        has_check = operator.check_memory is not IterativeOperator.check_memory
        assert operator.can_refuse_rows == has_check, operator
