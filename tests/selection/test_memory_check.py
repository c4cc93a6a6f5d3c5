"""The memory check uses each operator's own memory estimate."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis
from sklearn.linear_model import RidgeClassifier

from foldwise.selection.memory_check import MemoryCheck


@pytest.mark.parametrize(("classes", "allowed"), [(2, True), (50, False)])
def test_boosting_memory_grows_with_class_count(classes, allowed):
    classifier = pytest.importorskip("lightgbm").LGBMClassifier()
    profile = SimpleNamespace(row_count=5_000_000, width=10, class_counts=np.ones(classes))
    assert MemoryCheck(profile, 10**9).can_fit_classifier(classifier, "none") is allowed


@pytest.mark.parametrize(
    ("classifier", "width", "allowed"),
    [
        (RidgeClassifier(), 10_000, True),
        (RidgeClassifier(positive=True), 10_000, False),
        (LinearDiscriminantAnalysis(), 10_000, False),
        (LinearDiscriminantAnalysis(), 2000, True),
        (QuadraticDiscriminantAnalysis(), 2000, False),
    ],
)
def test_only_gram_steps_need_gram_memory(classifier, width, allowed):
    profile = SimpleNamespace(row_count=1_000_000, width=width, class_counts=np.ones(5))
    assert MemoryCheck(profile, 10**9).can_fit_classifier(classifier, "none") is allowed


@pytest.mark.parametrize(("rows", "allowed"), [(1_000_000, False), (100, True)])
def test_preprocessor_collects_rows_if_matrix_exceeds_limit(rows, allowed):
    check = MemoryCheck(SimpleNamespace(row_count=rows, width=10_000, class_counts=[1, 1]), 10**9)
    assert list(map(check.can_fit_preprocessor, ["PCA", "ICA", "FA"])) == [allowed] * 3
    assert check.can_fit_preprocessor("SS")
