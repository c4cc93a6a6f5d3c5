"""`OutOfCore` behaves like the estimator that it wraps."""

import pytest
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks
from support.jobs import FEATURES, make_preprocessed_pipeline
from support.tables import make_table_subset

import foldwise as fw

FRAME = make_table_subset(FEATURES, "label")
X, Y = FRAME[FEATURES], FRAME.label


@parametrize_with_checks([fw.OutOfCore(Ridge()), fw.OutOfCore(RidgeClassifier())])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_grid_search_matches_unwrapped_estimator():
    alphas, name = [1, 500], "ridgeclassifier__alpha"
    wrapped = GridSearchCV(
        fw.OutOfCore(make_preprocessed_pipeline(RidgeClassifier())),
        {f"estimator__{name}": alphas},
        cv=2,
    )
    unwrapped = GridSearchCV(make_preprocessed_pipeline(RidgeClassifier()), {name: alphas}, cv=2)
    assert wrapped.fit(X, Y).cv_results_["mean_test_score"] == pytest.approx(
        unwrapped.fit(X, Y).cv_results_["mean_test_score"]
    )


def test_path_input_matches_in_memory_fit(tmp_path):
    FRAME.to_parquet(path := tmp_path / "table.parquet")
    model = fw.OutOfCore(make_preprocessed_pipeline(RidgeClassifier()), target="label").fit(path)
    expected = make_preprocessed_pipeline(RidgeClassifier()).fit(X, Y)
    assert model.predict(path).tolist() == expected.predict(X).tolist()
    assert model.score(path) == pytest.approx(expected.score(X, Y))
    with pytest.raises(fw.FoldwiseError, match="y requires in-memory X"):
        model.fit(path, Y)


def test_predict_drops_target_column():
    frame = make_table_subset(["normal"], "amount")
    expected = Ridge().fit(frame[["normal"]], frame.amount).predict(frame[["normal"]])
    assert fw.OutOfCore(Ridge(), target="amount").fit(frame).predict(frame) == pytest.approx(
        expected
    )
