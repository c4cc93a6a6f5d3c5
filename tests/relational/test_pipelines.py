"""The row-preserving steps as parts of a pipeline."""

import doctest
import io
import subprocess
import sys

import joblib
import narwhals as nw
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support.jobs import FEATURES, run_job
from support.relational import assert_frames_match, backend  # noqa: F401
from support.spark import spark  # noqa: F401
from support.tables import make_table_subset

import foldwise as fw
from foldwise.backends.relational import expressions
from foldwise.monoids.relational import preserving
from foldwise.relational import (
    Aggregate,
    Alias,
    ConcatFeatures,
    Filter,
    GroupBy,
    Join,
    Map,
    OrderBy,
    Project,
    Scan,
    col,
    hashed,
    nth,
    replace,
    when,
)
from foldwise.storage.hashing.keys import compute_fingerprint

DATA = make_table_subset(FEATURES, "amount")
X, y = DATA[FEATURES], DATA.amount


def make_derived_columns(limit=4):
    return Map(
        {
            "ratio": col("normal") / (col("skewed") + 1),
            "high": col("gapped") > limit,
            "late": col("late").cast(nw.Int64),
            "many": when(col("count") > 3).then(1).otherwise(0),
            "colour": replace("colour", {"amber": "red"}),
            "bucket": hashed("city") % 4,
        },
        remainder="passthrough",
    )


def make_relational_pipeline():
    numbers = [Project(["ratio", "high", "late", "many"]), SimpleImputer(), StandardScaler()]
    codes = [Project(["colour", "bucket"]), OneHotEncoder(sparse_output=False)]
    return make_pipeline(
        make_derived_columns(),
        Alias("derived"),
        ConcatFeatures(numbers, codes),
        Map({"both": col("ratio") * col("colour_red")}, remainder="passthrough"),
        Ridge(),
    )


@pytest.mark.parametrize("rows", [None, 37])
def test_pipeline_trains_out_of_core(rows):
    expected = make_relational_pipeline().fit(X, y)
    model = run_job(
        fw.fit, make_relational_pipeline(), DATA, target="amount", rows=rows, collect=False
    )
    np.testing.assert_allclose(model[-1].coef_, expected[-1].coef_, 1e-7)
    assert list(model[:-1].get_feature_names_out()) == list(expected[-1].feature_names_in_)
    np.testing.assert_allclose(run_job(fw.predict, model, X, rows=rows), expected.predict(X), 1e-7)


def test_pipeline_cross_validation_matches_sklearn(backend):  # noqa: F811
    keywords = {"target": "amount", "cv": 3, "backend": backend, "collect": False}
    scores = run_job(fw.cross_val_score, make_relational_pipeline(), DATA, rows=150, **keywords)
    np.testing.assert_allclose(
        scores, cross_val_score(make_relational_pipeline(), X, y, cv=3), 1e-7
    )


def test_search_over_expressions_matches_sklearn():
    model = make_pipeline(Map({"x": "normal"}), Ridge())
    grid = {"map__columns": [{"x": col("skewed")}, {"x": col("normal") - col("skewed")}]}
    actual = run_job(fw.search, model, grid, DATA, target="amount", rows=150)
    expected = GridSearchCV(model, grid).fit(X, y)
    assert actual.best_index_ == expected.best_index_ == 1
    assert actual.best_score_ == pytest.approx(expected.best_score_, 1e-7)


@pytest.mark.parametrize(
    "step",
    [
        make_derived_columns(),
        Alias("name"),
        ConcatFeatures(Project(["city"]), [Map({"n": col("count") + 1}), StandardScaler()]),
        make_column_transformer((Map({"n": col("count") ** 2}), ["count"])),
        make_pipeline(Project({"type": "number"}), SimpleImputer(), Map({"n": nth(0) * col("x4")})),
    ],
    ids=lambda step: type(step).__name__,
)
def test_conformance(step):
    fw.check_operator(step, X, batch_counts=(1, 7))


def test_map_preserves_index_and_passthrough_columns():
    frame = pd.DataFrame({"a": pd.Categorical(["u", "v"]), "b": np.float32([1, 2])}, index=[7, 3])
    result = Map({"c": col("a") == "u"}, remainder="passthrough").fit_transform(frame)
    pd.testing.assert_frame_equal(result, frame.assign(c=[1.0, 0.0]))


def test_transform_single_row_with_missing_values():
    step = make_derived_columns().fit(X)
    row = X[:1].assign(city=np.nan, gapped=None, colour=np.nan)
    assert_frames_match(
        step.transform(row)[["high", "colour", "bucket"]],
        row[["city"] * 3].set_axis(["high", "colour", "bucket"], axis=1),
    )


def test_pickled_model_predictions_unchanged():
    model, file = clone(make_relational_pipeline()).fit(X, y), io.BytesIO()
    joblib.dump(model, file)
    file.seek(0)
    np.testing.assert_array_equal(joblib.load(file).predict(X), model.predict(X))


def test_fingerprint_depends_on_expressions():
    step = make_derived_columns()
    before = compute_fingerprint(step)
    clone(step).fit_transform(X)
    assert before == compute_fingerprint(step) == compute_fingerprint(make_derived_columns())
    a, b = col("a"), col("b")
    others = [a, b, a + 1, a + 1.0, a + 2, a - 1, 1 - a, a + b, a == "b", a == b, hashed(a)]
    others += [a.cast(nw.Int64), a.cast(nw.Float64), a.is_in([1]), a.is_in([2])]
    others += [replace(a, {1: 2}), replace(a, {1: 3}), when(a).then(1), when(a).then(2)]
    assert len({compute_fingerprint(Map({"x": expression})) for expression in others}) == len(
        others
    )


def test_results_reused_until_expression_changes(tmp_path):
    def fit(power):
        model = make_pipeline(Map({"x": col("skewed") ** power}), StandardScaler())
        mean = fw.fit(model, fw.read(X, batch_rows=100), store=tmp_path, orchestrate=False)[1].mean_
        assert mean == pytest.approx((X.skewed**power).mean())
        return fw.last_report().reused

    assert [bool(fit(power)) for power in (2, 2, 3)] == [False, True, False]


def test_cross_row_expression_raises():
    center_step = Map({"x": col("normal") - col("normal").mean()})
    with pytest.raises(fw.FoldwiseError, match="depends on other rows"):
        run_job(fw.fit, make_pipeline(center_step, Ridge()), DATA, target="amount", rows=50)


@pytest.mark.parametrize(
    "step",
    [Filter("a"), OrderBy("a"), Join("t", "a"), Scan("t"), GroupBy("a"), Aggregate({})],
    ids=lambda step: type(step).__name__,
)
def test_row_changing_step_in_pipeline_raises(step):
    model = make_pipeline(ConcatFeatures(step, Alias("all")), Ridge())
    message = f"{type(step).__name__} changes the rows.*prepare"
    with pytest.raises(fw.FoldwiseError, match=message):
        run_job(fw.fit, model, DATA, target="amount", collect=False)
    with pytest.raises(fw.FoldwiseError, match=message):
        model.fit(X, y)


def test_import_loads_no_engine():
    code = "import sys, foldwise.relational; print({'duckdb', 'pyspark'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("module", [preserving, expressions], ids=lambda module: module.__name__)
def test_docstring(module):
    failed, attempted = doctest.testmod(module)
    assert attempted
    assert not failed
