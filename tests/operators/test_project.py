import doctest

import numpy as np
import pandas as pd
import pytest
from category_encoders import HashingEncoder
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder
from sklearn.utils.estimator_checks import check_estimator
from support.jobs import FEATURES
from support.operators import Case, check_case, check_scores, fit_in_batches, format_case_id
from support.tables import NUMERIC_COLUMNS, TEXT_COLUMNS, make_table_subset

from foldwise.monoids.estimators import project
from foldwise.monoids.estimators.project import Project, categorical
from foldwise.monoids.summaries.distinct import BoundedSet

FIGURE_21 = make_pipeline(
    make_union(
        make_pipeline(
            Project(categorical(5)), SimpleImputer(strategy="constant"), HashingEncoder()
        ),
        make_pipeline(Project({"type": "number"}, categorical(5)), SimpleImputer(), MinMaxScaler()),
    ),
    SelectKBest(k=5),
    RidgeClassifier(),
)
CASES = [
    Case(Project(), FEATURES),
    Case(Project(["city", 0]), FEATURES),
    Case(Project({"type": "string"}, "city"), FEATURES),
    Case(Project(categorical(7), categorical(4)), FEATURES),
    Case(Project(drop_columns=categorical(5)).set_output(transform="pandas"), FEATURES),
    Case(make_pipeline(MinMaxScaler(), Project(categorical(12))), NUMERIC_COLUMNS),
    Case(make_pipeline(OneHotEncoder(), Project(categorical(2), [1, -1])), TEXT_COLUMNS),
    Case(FIGURE_21, FEATURES, "binary"),
]
TYPED_FRAME = pd.DataFrame(
    {
        "whole": [1, 2, 3],
        "real": [0.5, np.nan, 0.5],
        "flag": [True, False, True],
        "text": ["a", None, "b"],
        "level": pd.Categorical(["x", "x", "x"], ["x", "y", "z"]),
        "day": pd.date_range("2020-01-01", periods=3),
    }
)


@pytest.mark.parametrize("case", CASES, ids=format_case_id)
def test_operator_matches_in_memory_fit(case):
    check_case(case)


@pytest.mark.parametrize(
    ("estimator", "expected"),
    [
        (Project({"type": "number"}), ["whole", "real"]),
        (Project({"type": "integer"}), ["whole"]),
        (Project({"type": "boolean"}), ["flag"]),
        (Project({"type": "string"}), ["text", "level"]),
        (Project({"type": "datetime"}), ["day"]),
        (Project(categorical(1)), ["real", "level"]),
        (Project(categorical(2), {"type": "string"}), ["real", "flag"]),
        (Project(["day", "whole", -2], "whole"), ["day", "level"]),
        (Project("day", categorical(3)), []),
    ],
    ids=repr,
)
def test_selectors_return_expected_columns(estimator, expected):
    batched = fit_in_batches(estimator, TYPED_FRAME, rows=1)
    for fitted in (batched, estimator.fit(TYPED_FRAME)):
        pd.testing.assert_frame_equal(fitted.transform(TYPED_FRAME), TYPED_FRAME[expected])
        assert list(fitted.get_feature_names_out()) == expected


@pytest.mark.parametrize("rows", [700, 3000])
def test_categorical_counts_value_in_last_row(rows):
    frame = pd.DataFrame({"few": np.arange(3000) % 3, "more": [*np.arange(2999) % 3, 9]})
    fitted = fit_in_batches(Project(categorical(3)), frame, rows=rows)
    assert list(fitted.get_feature_names_out()) == ["few"]


def test_bounded_set_drops_values_above_limit():
    low, high = BoundedSet.from_column(np.arange(3), 4), BoundedSet.from_column(np.arange(2, 5), 4)
    assert low.combine(low).count == 3
    assert low.combine(high).values is None


@pytest.mark.parametrize(
    ("selector", "message"),
    [("txet", "did you mean 'text'"), ([6], "no column 6"), ({"type": "text"}, "one of")],
)
def test_invalid_selector_raises(selector, message):
    with pytest.raises(ValueError, match=message):
        fit_in_batches(Project(selector), TYPED_FRAME)


@pytest.mark.filterwarnings("ignore:Features .* are constant", "ignore:invalid value")
def test_cross_validation():
    check_scores(FIGURE_21, make_table_subset(FEATURES, "binary"), "binary")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator", [Project(), Project([0]), Project(categorical(500))], ids=repr
)
def test_scikit_learn_checks(estimator):
    check_estimator(estimator)


def test_docstring():
    results = doctest.testmod(project)
    assert results.attempted
    assert not results.failed
