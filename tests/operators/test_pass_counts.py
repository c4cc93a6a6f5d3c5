"""Tests of the pass counts that operators declare."""

import numpy as np
import pytest
from sklearn.cluster import KMeans
from sklearn.datasets import load_iris
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.dummy import DummyRegressor
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import RobustScaler

import foldwise as fw
from foldwise.monoids.operator import format_passes
from foldwise.monoids.registry import create_operator


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (TfidfTransformer(use_idf=False), "0"),
        (LinearDiscriminantAnalysis(), "1"),
        (LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto"), "2"),
        (DummyRegressor(), "1"),
        (RobustScaler(), "1 to 3"),
        (KMeans(), "1 or more"),
    ],
)
def test_pass_count_depends_on_parameters(estimator, expected):
    assert format_passes(create_operator(estimator)) == expected


def test_partial_transform_accepts_default_lda():
    frame = load_iris(as_frame=True).frame.sample(frac=1, random_state=0)
    estimator = LinearDiscriminantAnalysis()
    options = {"target": "target", "regime": "partial-transform", "orchestrate": False}
    actual = fw.fit(estimator, fw.read(frame, batch_rows=50), **options)
    expected = estimator.fit(frame.drop(columns="target"), frame["target"])
    np.testing.assert_allclose(actual.coef_, expected.coef_)
