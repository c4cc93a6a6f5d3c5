"""A candidate that is cut from a larger model equals its own fit."""

import numpy as np
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn import ensemble
from sklearn.base import clone, is_classifier
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold
from support.boosting import LIGHTGBM, XGBOOST, assert_same_rounds, make_table
from support.jobs import run_job
from xgboost import XGBClassifier, XGBRegressor, XGBRFRegressor
from xgboost.callback import LearningRateScheduler

import foldwise as fw
from foldwise.flows.training.goal_factory import GoalFactory
from foldwise.monoids.common.prefixes import get_prefix_rule
from foldwise.monoids.operators import lightgbm
from foldwise.monoids.registry import create_operator

TABLE = make_table(400, 0)
X = TABLE[["x0", "x1"]]
SAMPLING = {"subsample": 0.7, "colsample_bytree": 0.6}
SMALL = {"max_depth": 2, "random_state": 0}


@pytest.fixture
def trained_counts(monkeypatch):
    """The `n_estimators` of each model that is trained instead of derived."""
    counts, original = [], GoalFactory._fit_within_budget

    def record_fit(factory, operator, *arguments):
        counts.append(operator.estimator.n_estimators)
        return original(factory, operator, *arguments)

    monkeypatch.setattr(GoalFactory, "_fit_within_budget", record_fit)
    return counts


def fit(model, X=X, **options):
    return run_job(
        fw.fit, model, (X, TABLE.label if is_classifier(model) else TABLE.amount), **options
    )


def search(model, grid, **options):
    options = {"cv": KFold(2), "refit": False, **options}
    return run_job(fw.search, model, grid, (X, TABLE.amount), **options).cv_results_


@pytest.mark.parametrize("collect", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        ensemble.RandomForestClassifier(**SMALL),
        ensemble.ExtraTreesRegressor(**SMALL),
        ensemble.BaggingRegressor(max_features=1, max_samples=30, random_state=0),
        ensemble.AdaBoostClassifier(random_state=0),
        ensemble.AdaBoostRegressor(random_state=0),
        ensemble.GradientBoostingRegressor(subsample=0.7, **SMALL),
        ensemble.HistGradientBoostingClassifier(early_stopping=True, max_features=0.5, **SMALL),
    ],
)
def test_truncated_sklearn_model_equals_own_fit(model, collect):
    rule = get_prefix_rule(create_operator(model))
    large, expected = (
        fit(clone(model).set_params(**{rule.parameter: count}), collect=collect) for count in (3, 2)
    )
    actual = rule.truncate(large, 2)
    assert getattr(large, rule.parameter) == 3
    assert_same_rounds(actual, expected, X)
    assert vars(actual).keys() == vars(expected).keys()
    for name, value in vars(expected).items():
        if isinstance(value, list | np.ndarray):
            assert len(vars(actual)[name]) == len(value), name
        if np.asarray(value, object if isinstance(value, list) else None).dtype.kind in "biuf":
            np.testing.assert_array_equal(vars(actual)[name], value, name)


@pytest.mark.parametrize("collect", [False, True])
@pytest.mark.parametrize(
    ("model", "validation"),
    [
        (XGBClassifier(**SAMPLING, **XGBOOST), None),
        (XGBRegressor(early_stopping_rounds=3, **XGBOOST), 0.3),
        (LGBMClassifier(subsample_freq=1, **SAMPLING, **LIGHTGBM), None),
        (LGBMRegressor(min_split_gain=20, **LIGHTGBM), None),
        (LGBMRegressor(early_stopping_round=3, subsample_freq=1, **SAMPLING, **LIGHTGBM), 0.3),
    ],
)
def test_truncated_booster_equals_own_fit(model, validation, collect):
    data, options = TABLE[["x0", "x1", "kind"]], {"collect": collect, "validation": validation}
    large, rule = fit(model, data, **options), get_prefix_rule(create_operator(model))
    for count in (2, 7, 25) if validation else (12,):
        expected = fit(clone(model).set_params(n_estimators=count), data, **options)
        assert_same_rounds(actual := rule.truncate(large, count), expected, data)
        np.testing.assert_array_equal(actual.feature_importances_, expected.feature_importances_)
        if hasattr(expected, "booster_"):
            assert actual.booster_.model_to_string() == expected.booster_.model_to_string()
        else:
            assert actual.get_booster().save_raw() == expected.get_booster().save_raw()


def test_no_truncation_of_sampled_lightgbm_with_empty_rounds():
    model = LGBMRegressor(min_split_gain=20, subsample_freq=1, **SAMPLING, **LIGHTGBM)
    assert get_prefix_rule(create_operator(model)).truncate(fit(model), 10) is None


@pytest.mark.parametrize(
    "model",
    [
        ensemble.RandomForestRegressor(oob_score=True),
        LGBMRegressor(boosting_type="dart"),
        LGBMRegressor(num_iterations=5),
        XGBRegressor(rate_drop=0.2),
        XGBRegressor(booster="gblinear"),
        XGBRegressor(callbacks=[LearningRateScheduler([0.1])]),
        XGBRFRegressor(),
    ],
)
def test_model_without_prefixes_has_no_rule(model):
    assert get_prefix_rule(create_operator(model)) is None


def test_search_trains_largest_and_bins_once(trained_counts, monkeypatch):
    calls, original = [], lightgbm._build_datasets
    monkeypatch.setattr(
        lightgbm, "_build_datasets", lambda *args: calls.append(1) or original(*args)
    )
    model = LGBMRegressor(**LIGHTGBM)
    grid = {"learning_rate": [0.1, 0.5], "max_bin": [7, 255], "n_estimators": [2, 6, 4]}
    actual = search(model, grid, collect=False)
    expected = GridSearchCV(model, grid, cv=KFold(2)).fit(X, TABLE.amount).cv_results_
    assert actual["mean_test_score"] == pytest.approx(expected["mean_test_score"])
    assert (trained_counts, len(calls)) == ([6] * 8, 4)
    assert actual["mean_fit_time"][0] >= actual["mean_fit_time"][1] / 3


def test_prefix_sharing_in_memory(trained_counts):
    model, grid = ensemble.BaggingRegressor(Ridge(), random_state=0), {"n_estimators": [1, 3, 2, 3]}
    expected = GridSearchCV(model, grid, cv=KFold(2)).fit(X, TABLE.amount).cv_results_
    assert search(model, grid)["mean_test_score"] == pytest.approx(expected["mean_test_score"])
    assert trained_counts == [3, 3]


def test_largest_candidate_failure_isolation():
    def compute_gradients(y, scores):
        if len(np.unique(scores)) > 4:
            raise ValueError("too many rounds")
        return scores - y, np.ones_like(scores)

    model = LGBMRegressor(objective=compute_gradients, num_leaves=2, **LIGHTGBM)
    with pytest.warns(FitFailedWarning):
        scores = search(model, {"n_estimators": [0, 2, 20]})["mean_test_score"]
    assert np.isnan(scores).tolist() == [True, False, True]


def test_halving_and_refit_train_only_remaining_candidates(trained_counts):
    model = LGBMRegressor(**LIGHTGBM | {"learning_rate": 1})
    results = search(model, {"n_estimators": [2, 3, 25, 30]}, halving=True, refit=True)
    assert results["param_n_estimators"].tolist()[4:] == [2, 3]
    assert trained_counts[:4] == [30, 30, 3, 3]
    assert len(trained_counts) == 5
