"""`check_operator` detects faulty operators."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn.base import BaseEstimator, TransformerMixin
from support.jobs import run_job
from support.tables import NUMERIC_COLUMNS, make_table_subset

import foldwise as fw


class Mean(fw.Monoid):
    rows: int
    value: np.ndarray
    fault: str

    def combine(self, other):
        rows = self.rows + other.rows
        fraction = 0.5 if self.fault == "unweighted" else other.rows / rows
        value = self.value + fraction * (other.value - self.value)
        if self.fault == "mutating" and other.value.flags.writeable:
            other.value[:] = value
        return Mean(rows, value, self.fault)


class Centerer(TransformerMixin, BaseEstimator):
    def __init__(self, fault="none"):
        self.fault = fault

    def fit(self, X, y=None):
        self.mean_, self.rows_ = np.mean(np.asarray(X), axis=0), len(X)
        return self

    def transform(self, X):
        return np.asarray(X) - self.mean_


@fw.register(Centerer)
class CentererOperator(fw.Operator):
    def to_monoid(self, batch):
        return Mean(
            len(batch), np.mean(np.asarray(batch.native()[0]), axis=0), self.estimator.fault
        )

    def from_monoid(self, summary, context):
        fitted = self.fit_witness(context.example)
        fitted.mean_ = summary.value
        fitted.rows_ = fitted.rows_ if fitted.fault == "incomplete" else summary.rows
        return fitted


def test_valid_operator_passes_and_trains_out_of_core():
    fw.check_operator(Centerer(), make_table_subset(NUMERIC_COLUMNS))
    assert (
        run_job(
            fw.fit, Centerer(), make_table_subset(NUMERIC_COLUMNS), rows=30, collect=False
        ).rows_
        == 400
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("unweighted", "not associative"),
        ("mutating", "combine"),
        ("incomplete", "rows_ in 1 batches"),
    ],
)
def test_faulty_operator_fails(fault, message):
    with pytest.raises(AssertionError, match=message):
        fw.check_operator(Centerer(fault), make_table_subset(NUMERIC_COLUMNS))


def test_operator_module_imports_standalone():
    """Unpickling a stored result or a Spark task imports the module directly."""
    code = "import foldwise.monoids.operators.impute.simple"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
