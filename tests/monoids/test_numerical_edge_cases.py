"""Numerical edge cases on which batched implementations commonly fail."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.compose import make_column_transformer
from sklearn.feature_selection import SelectKBest, SelectPercentile, f_classif, f_regression
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge, RidgeClassifier, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
)
from support.jobs import ONE_EPOCH, call_without_warnings, run_job
from support.tables import NUMERIC_COLUMNS, make_table_subset

import foldwise as fw

pytestmark = [
    pytest.mark.parametrize("rows", [7, 100, 1000]),
    pytest.mark.usefixtures("one_worker"),
]
RNG = np.random.default_rng(0)
SECONDS = RNG.normal(0, 300**0.5, 301).round()


def test_scaler_ignores_missing_values(rows):
    frame = make_table_subset(["gapped"])
    scaler = run_job(fw.fit, StandardScaler(), frame, rows=rows)
    assert scaler.mean_[0] == pytest.approx(frame.gapped.mean(), 1e-12)
    assert scaler.var_[0] == pytest.approx(frame.gapped.var(ddof=0), 1e-12)


@pytest.mark.parametrize("dtype", [int, float])
def test_timestamp_variance_is_precise(rows, dtype):
    noise = np.random.default_rng(1).normal(size=len(SECONDS))
    centered = pd.DataFrame(
        {"time": SECONDS, "amount": SECONDS / 9 + noise, "late": SECONDS + 9 * noise > 0}
    )
    frame = centered.assign(time=(SECONDS + 1.7e9).astype(dtype))
    assert run_job(fw.fit, StandardScaler(), frame[["time"]], rows=rows).var_[0] == pytest.approx(
        SECONDS.var(), 1e-7
    )
    for test, target in ((f_classif, "late"), (f_regression, "amount")):
        fitted = run_job(
            fw.fit, SelectKBest(test, k=1), frame[["time", target]], target=target, rows=rows
        )
        assert fitted.scores_ == pytest.approx(test(centered[["time"]], centered[target])[0], 1e-7)
    for model in (Ridge(), make_pipeline(StandardScaler(), Ridge())):
        fitted = run_job(fw.fit, model, frame[["time", "amount"]], target="amount", rows=rows)
        expected = model.fit(centered[["time"]], centered.amount).predict(centered[["time"]])
        assert fitted.predict(frame[["time"]]) == pytest.approx(expected, abs=1e-6)
    fitted = Ridge().fit(centered[["amount"]], frame.time)
    score = run_job(fw.score, fitted, frame[["amount", "time"]], target="time", rows=rows)
    assert score == pytest.approx(fitted.score(centered[["amount"]], frame.time), 1e-7)


@pytest.mark.parametrize(
    "step",
    [
        SimpleImputer(),
        SimpleImputer(keep_empty_features=True, add_indicator=True),
        SimpleImputer(strategy="most_frequent"),
        SimpleImputer(strategy="constant"),
        StandardScaler(),
        MinMaxScaler(),
        OneHotEncoder(),
    ],
    ids=repr,
)
def test_column_missing_in_some_or_all_batches(rows, step):
    frame = make_table_subset(["late", "count"]).assign(never=np.nan)
    call_without_warnings(fw.check_operator, step, frame, batch_counts=[-(-len(frame) // rows)])


def test_constant_float_column_has_unit_scale(rows):
    frame = pd.DataFrame({"x": np.full(301, 0.1), "y": SECONDS})
    assert run_job(fw.fit, StandardScaler(), frame[["x"]], rows=rows).scale_.tolist() == [1]
    pipeline = run_job(
        fw.fit, make_pipeline(StandardScaler(), Ridge()), frame, target="y", rows=rows
    )
    assert pipeline[0].scale_.tolist() == [1]
    assert pipeline[1].coef_.tolist() == [0]


def test_empty_and_single_row_batches(rows):
    frame = make_table_subset(NUMERIC_COLUMNS, "label", rows=rows + 1 if rows > 7 else 22)
    parts = [frame[:0], frame[:rows], frame[:0], frame[rows:-1], frame[-1:]]
    for last in (RidgeClassifier(), SGDClassifier(**ONE_EPOCH)):
        pipeline = make_pipeline(StandardScaler(), last)
        fitted = run_job(fw.fit, pipeline, iter(parts), target="label")
        assert fitted[-1].coef_ == pytest.approx(
            pipeline.fit(frame[NUMERIC_COLUMNS], frame.label)[-1].coef_, 1e-7
        )


def test_most_frequent_tie_selects_smallest_value(rows):
    frame = pd.DataFrame({"x": [2, 2, np.nan, np.nan, 1, 1] * 5})
    assert run_job(
        fw.fit, SimpleImputer(strategy="most_frequent"), frame, rows=rows
    ).statistics_.tolist() == [1]


def test_missing_string_is_encoded_as_category(rows):
    frame = make_table_subset(["city"])
    encoder = run_job(fw.fit, OneHotEncoder(), frame, rows=rows)
    totals = np.ravel(run_job(fw.transform, encoder, frame, rows=rows).sum(axis=0))
    assert (totals.sum(), totals[-1]) == (len(frame), frame.city.isna().sum())


def test_new_category_and_class_in_last_batch(rows):
    frame = make_table_subset(["colour"], "binary")
    frame.loc[len(frame) - 1, "binary"] = "maybe"
    for last in (RidgeClassifier(), SGDClassifier(**ONE_EPOCH)):
        fitted = run_job(
            fw.fit, make_pipeline(OrdinalEncoder(), last), frame, target="binary", rows=rows
        )
        assert fitted[0].categories_[0].tolist() == ["amber", "blue", "green", "red"]
        assert fitted.classes_.tolist() == ["maybe", "no", "yes"]


def test_tied_scores(rows):
    frame = make_table_subset(["normal"], "label")
    frame = frame.assign(b=frame.normal, c=frame.normal, d=frame.normal)
    best = run_job(fw.fit, SelectKBest(k=2), frame, target="label", rows=rows)
    percentile = run_job(fw.fit, SelectPercentile(percentile=50), frame, target="label", rows=rows)
    assert (best.get_support(True).tolist(), percentile.get_support(True).tolist()) == (
        [2, 3],
        [0, 1],
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.mean(),
        lambda x: x.fillna(x.median()),
        lambda x: x.clip(upper=x.quantile(0.99), axis=1),
        lambda x: x.diff(),
        lambda x: x.rank(),
    ],
)
def test_row_dependent_function_receives_all_rows(rows, function):
    frame = make_table_subset(["gapped", "drifting"])
    pipeline = make_pipeline(FunctionTransformer(function), StandardScaler())
    fitted = run_job(fw.fit, pipeline, frame, rows=rows)
    expected = pipeline.fit_transform(frame)
    assert fitted[1].var_ == pytest.approx(pipeline[1].var_, 1e-9)
    np.testing.assert_allclose(run_job(fw.transform, fitted, frame, rows=rows), expected, atol=1e-9)
    with pytest.raises(fw.BudgetError, match=r"'functiontransformer'.*depends on the other rows"):
        run_job(fw.fit, pipeline, frame, rows=rows, collect=False)


@pytest.mark.parametrize("common_first", [True, False])
@pytest.mark.parametrize("fraction", [0.1, 0.9])
def test_sparse_output_depends_on_all_rows(rows, fraction, common_first):
    dropped, others = ["a"] * int(400 * fraction), ["b", "c"] * (200 - int(200 * fraction))
    frame = pd.DataFrame({"x": dropped + others if common_first else others + dropped})
    columns = make_column_transformer((OneHotEncoder(drop="first"), ["x"]))
    fitted = run_job(fw.fit, columns, frame, rows=rows)
    assert (
        sparse.issparse(fitted.transform(frame))
        == sparse.issparse(columns.fit_transform(frame))
        == (fraction > 0.5)
    )
