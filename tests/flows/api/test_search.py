"""Searches equal GridSearchCV and RandomizedSearchCV. Also tests of the Gram algebra."""

import numpy as np
import pytest
from scipy import stats
from sklearn.compose import make_column_transformer
from sklearn.exceptions import FitFailedWarning
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from support.jobs import FEATURES, call_without_warnings, make_preprocessed_pipeline, run_job
from support.tables import (
    NULLABLE_COLUMNS,
    NUMERIC_COLUMNS,
    TEXT_COLUMNS,
    make_table,
    make_table_subset,
)

import foldwise as fw
from foldwise.flows.api.check_operator import assert_close
from foldwise.monoids.common import algebra

FRAME = make_table_subset(FEATURES, "label")
X, Y = FRAME[FEATURES], FRAME.label
SCALER = "columntransformer__numbers__standardscaler"


def assert_search_results_equal(actual, expected):
    assert actual.cv_results_.keys() == expected.cv_results_.keys()
    for name, values in expected.cv_results_.items():
        if name.startswith("param"):
            assert list(map(repr, actual.cv_results_[name])) == list(map(repr, values))
        elif not name.endswith("_time"):
            assert actual.cv_results_[name] == pytest.approx(values, abs=1e-12, nan_ok=True), name
    assert (actual.best_index_, actual.n_splits_) == (expected.best_index_, expected.n_splits_)
    assert actual.best_score_ == pytest.approx(expected.best_score_)
    assert actual.best_estimator_.predict(X).tolist() == expected.predict(X).tolist()


def test_grid_candidates_share_one_summary():
    grid = {SCALER: [StandardScaler(), MinMaxScaler()], "ridgeclassifier__alpha": [0.1, 10, 300]}
    options = {
        "cv": 3,
        "scoring": ["accuracy", "f1_macro"],
        "refit": "f1_macro",
        "return_train_score": True,
    }
    actual = run_job(
        fw.search,
        make_preprocessed_pipeline(RidgeClassifier()),
        grid,
        FRAME,
        target="label",
        rows=90,
        **options,
    )
    assert fw.last_report().passes == 4  # the folds, the summaries, the scores, the refit
    assert_search_results_equal(
        actual,
        GridSearchCV(make_preprocessed_pipeline(RidgeClassifier()), grid, **options).fit(X, Y),
    )


def test_randomized_search_matches_scikit_learn():
    space = {"ridgeclassifier__alpha": stats.loguniform(0.1, 1e3), "selectkbest__k": [2, 4, 6]}
    pipeline = make_preprocessed_pipeline(SelectKBest(), RidgeClassifier())
    options = {"n_iter": 4, "cv": 3, "random_state": 3}
    actual = call_without_warnings(
        run_job, fw.search, pipeline, space, FRAME, target="label", rows=90, **options
    )
    assert_search_results_equal(
        actual, call_without_warnings(RandomizedSearchCV(pipeline, space, **options).fit, X, Y)
    )


def test_multiple_grids_with_in_memory_and_failing_candidates():
    pipeline = Pipeline([*make_preprocessed_pipeline().steps, ("model", RidgeClassifier())])
    grids = [
        {"model__alpha": [1, -1]},
        {"model": [DecisionTreeClassifier(random_state=0)], "model__max_depth": [2, 4]},
        {"columntransformer__numbers__simpleimputer": ["passthrough"]},
    ]
    with pytest.warns(FitFailedWarning, match="6 fits failed out of a total of 15"):
        actual = run_job(fw.search, pipeline, grids, FRAME, target="label", cv=3, rows=90)
    assert_search_results_equal(
        actual, call_without_warnings(GridSearchCV(pipeline, grids, cv=3).fit, X, Y)
    )


def test_pipeline_list_is_searched():
    pipelines = [
        make_preprocessed_pipeline(DecisionTreeClassifier(max_depth=1)),
        make_preprocessed_pipeline(RidgeClassifier()),
    ]
    actual = run_job(fw.search, pipelines, None, FRAME, target="label", rows=90, refit=False)
    means = [cross_val_score(pipeline, X, Y).mean() for pipeline in pipelines]
    assert actual.cv_results_["mean_test_score"] == pytest.approx(means)
    assert (actual.best_params_, actual.best_estimator_) == ({"pipeline": pipelines[1]}, None)


def test_successive_halving_ends_on_all_rows_for_any_batch_size():
    frame, grid = (
        make_table_subset(NUMERIC_COLUMNS, "amount", rows=3000),
        {"alpha": np.logspace(0, 8, 10).tolist()},
    )
    actual, other = (
        run_job(fw.search, Ridge(), grid, frame, target="amount", cv=3, halving=True, rows=rows)
        for rows in (700, 3000)
    )
    results = actual.cv_results_
    assert results["iter"].tolist() == [0] * 10 + [1] * 4 + [2] * 2
    assert sorted(set(results["n_resources"])) == [333, 1000, 3000]
    assert results["mean_test_score"] == pytest.approx(other.cv_results_["mean_test_score"], 1e-9)
    assert results["mean_test_score"][0] != pytest.approx(results["mean_test_score"][10], 1e-4)
    expected = GridSearchCV(Ridge(), grid, cv=3).fit(frame[NUMERIC_COLUMNS], frame.amount)
    assert (actual.best_params_, actual.best_score_) == (
        expected.best_params_,
        pytest.approx(expected.best_score_),
    )


def make_random_pipeline(generator, last):
    def choose_one(*choices):
        return choices[generator.integers(len(choices))]

    imputer = SimpleImputer(
        strategy=choose_one("mean", "constant"), add_indicator=choose_one(True, False)
    )
    steps = [imputer, choose_one(StandardScaler(), MinMaxScaler(), StandardScaler(with_mean=False))]
    encoder = choose_one(
        OneHotEncoder(),
        OneHotEncoder(drop="first", min_frequency=9),
        OrdinalEncoder(encoded_missing_value=-1),
    )
    text = make_pipeline(
        choose_one("passthrough", SimpleImputer(strategy="most_frequent")), encoder
    )
    columns = make_column_transformer(
        (make_pipeline(*steps[:: choose_one(1, -1)]), [*NULLABLE_COLUMNS, "time", "flat"]),
        (text, choose_one(TEXT_COLUMNS, ["count", "late"])),
        (choose_one("passthrough", StandardScaler()), NUMERIC_COLUMNS),
        sparse_threshold=0,
    )
    return make_pipeline(columns, choose_one("passthrough", StandardScaler(), MinMaxScaler()), last)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.usefixtures("one_worker")
def test_gram_algebra_matches_stepwise_training_in_one_pass(seed):
    generator = np.random.default_rng(seed)
    last, target = [(Ridge(), "amount"), (RidgeClassifier(), "label")][seed % 2]
    frame = make_table(seed)[[*FEATURES, target]].assign(
        time=1.7e9 + generator.integers(60, size=400), flat=0.1
    )
    pipeline = make_random_pipeline(generator, last)
    options = {"target": target, "rows": int(generator.integers(30, 200))}
    derived = run_job(fw.fit, pipeline, frame, **options)
    assert fw.last_report().passes == 1
    stepwise = run_job(fw.fit, pipeline, frame, algebra=False, **options)
    assert fw.last_report().passes > 1
    assert_close(derived[:-1].transform(frame), stepwise[:-1].transform(frame), 1e-7, "features")
    assert_close(derived[-1].coef_, stepwise[-1].coef_, 1e-6, "coefficients")


def test_wide_table_falls_back_to_stepwise_training(monkeypatch):
    monkeypatch.setattr(algebra, "MAX_WIDTH", 60)
    frame = make_table_subset(FEATURES, "label", rows=1500)
    frame.loc[1200:, "city"] = [f"town {row % 40}" for row in range(300)]
    fitted = run_job(
        fw.fit, make_preprocessed_pipeline(RidgeClassifier()), frame, target="label", rows=400
    )
    assert fw.last_report().passes == 4
    expected = make_preprocessed_pipeline(RidgeClassifier()).fit(frame[FEATURES], frame.label)
    assert_close(fitted[-1].coef_, expected[-1].coef_, 1e-7, "coefficients")


def test_gram_algebra_trains_leading_steps_in_cross_validation():
    pipeline = make_preprocessed_pipeline(SelectKBest(k=4), RidgeClassifier())
    options = {"target": "label", "rows": 90}
    derived, passes = (
        run_job(fw.cross_val_score, pipeline, FRAME, **options),
        fw.last_report().passes,
    )
    assert (
        derived.tolist()
        == run_job(fw.cross_val_score, pipeline, FRAME, algebra=False, **options).tolist()
    )
    assert passes == fw.last_report().passes - 1


@pytest.mark.parametrize(("strategy", "spills"), [("mean", 0), ("median", 4)])
def test_parsed_batches_spill_only_for_later_pass(tmp_path, strategy, spills):
    make_table_subset(NULLABLE_COLUMNS, "amount").to_csv(tmp_path / "table.csv", index=False)
    pipeline = make_pipeline(SimpleImputer(strategy=strategy), StandardScaler(), Ridge())
    run_job(fw.fit, pipeline, tmp_path / "table.csv", target="amount", rows=100)
    assert fw.last_report().spills == spills
