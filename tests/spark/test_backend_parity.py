"""Operators, metrics and folds give the same results on both backends."""

import math

import numpy as np
import pandas as pd
import pytest
from flows.api.test_metrics import CASES as METRICS  # noqa: TID251
from flows.api.test_metrics import FRAME as SCORED  # noqa: TID251
from operators import test_bagging, test_core, test_encoders, test_iterative, test_one_pass
from operators import test_project as projecting
from operators import test_quantiles as quantiles
from operators import test_sequential as sequential
from operators import test_text as text
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import Ridge, RidgeClassifier, SGDClassifier
from sklearn.model_selection import GroupShuffleSplit, TimeSeriesSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from support.jobs import (
    FEATURES,
    ONE_EPOCH,
    call_without_warnings,
    make_preprocessed_pipeline,
    run_job,
)
from support.operators import format_case_id
from support.tables import NUMERIC_COLUMNS, make_table, make_table_subset

import foldwise as fw
from foldwise.flows.api.check_operator import assert_close
from foldwise.flows.api.fit import create_trainer, get_column_roles
from foldwise.flows.api.launcher import launch_job, prepare_job

ROWS = 100
TABLES = (test_core, test_encoders, test_one_pass, projecting, quantiles, text)
TABLES += (test_iterative, test_bagging, sequential)


def to_spark_frame(spark, frame):
    """Return two halves around an empty partition. Missing numbers alternate null and NaN."""

    def convert_value(value, index):
        is_missing = isinstance(value, float) and math.isnan(value)
        return None if is_missing and index % 2 else value

    text = frame.select_dtypes("str").columns
    objects = frame.astype(object).assign(
        **{name: frame[name].astype(object).where(frame[name].notna(), None) for name in text}
    )
    rows = [
        [convert_value(value, index) for value in row]
        for index, row in enumerate(objects.to_numpy().tolist())
    ]
    halves = [rows[: len(rows) // 2], [], rows[len(rows) // 2 :]]
    spark_types = {"float64": "double", "int64": "long", "str": "string"}
    schema = ", ".join(f"{name} {spark_types[str(dtype)]}" for name, dtype in frame.dtypes.items())
    parts = spark.sparkContext.parallelize(halves, 3).flatMap(iter)
    return spark.createDataFrame(parts, schema).localCheckpoint()


@pytest.fixture(scope="module")
def frames(spark):
    frame = make_table().assign(won=SCORED.won, price=SCORED.price)
    return frame, to_spark_frame(spark, frame)


def get_first_cases():
    """Return the first unweighted, single-target case of each estimator class."""
    first_cases = {}
    for case in (case for module in TABLES for case in module.CASES):
        last = case.estimator[-1] if hasattr(case.estimator, "steps") else case.estimator
        if not case.weighted and not isinstance(case.target, list):
            first_cases.setdefault(type(last), case)
    return list(first_cases.values())


def fit_all(cases, data, target, **keywords):
    """Fit all `cases` in one job, so that they share passes."""
    source, options = prepare_job(data, {"collect": False, **keywords})
    roles = get_column_roles(source, target, options)

    def make_case_pipeline(case):
        selector = make_column_transformer(
            ("passthrough", case.features), verbose_feature_names_out=False
        )
        return make_pipeline(selector.set_output(transform="pandas"), case.estimator)

    def run_body(job):
        trainer, parts = create_trainer(job, list(map(make_case_pipeline, cases)), roles)
        trainer.run_goals(goal for part in parts for goal in trainer.get_goals(part))
        return [trainer.goal_factory.assemble_estimator(part, None)[-1] for part in parts], trainer

    return launch_job("fit", source, options, {}, run_body)


@pytest.mark.parametrize("target", sorted({str(case.target) for case in get_first_cases()}))
def test_operators_match_across_backends(frames, target):
    cases = [case for case in get_first_cases() if str(case.target) == target]
    target = cases[0].target
    pandas_result, spark_result = (
        call_without_warnings(run_job, fit_all, cases, data, target=target, rows=ROWS)
        for data in frames
    )
    assert fw.last_report().received
    for case, expected, actual in zip(cases, pandas_result, spark_result, strict=True):
        X = frames[0][case.features]
        method = "predict" if hasattr(expected, "predict") else "transform"
        outputs = (call_without_warnings(getattr(model, method), X) for model in (actual, expected))
        assert_close(*outputs, 1e-7, format_case_id(case))


@pytest.mark.parametrize("name", ["binary", "classes", "two targets"])
def test_metrics_match_across_backends(frames, name):
    model, target, scoring = METRICS[name]
    model = call_without_warnings(model.fit, frames[0][NUMERIC_COLUMNS], frames[0][target])
    keywords = {"target": target, "scoring": scoring, "sample_weight": "weight", "rows": ROWS}
    pandas_result, spark_result = (run_job(fw.score, model, data, **keywords) for data in frames)
    assert spark_result == pytest.approx(pandas_result, rel=1e-7)


@pytest.mark.parametrize(
    ("cv", "groups"),
    [
        (3, None),
        (TimeSeriesSplit(2), None),
        (GroupShuffleSplit(2, random_state=0), "count"),
        (fw.HashedKFold(2), None),
    ],
    ids=lambda item: type(item).__name__,
)
def test_folds_match_sklearn(frames, cv, groups):
    frame, data = frames
    selected = ["normal", "skewed", "gapped", "city", "label", *filter(None, [groups])]
    pipeline = make_preprocessed_pipeline(RidgeClassifier())
    pipeline[0].transformers = [
        (name, step, [item for item in columns if item in selected[:4]])
        for name, step, columns in pipeline[0].transformers
    ]
    expected = cross_val_score(
        pipeline, frame[selected[:4]], frame.label, cv=cv, groups=groups and frame[groups]
    )
    keywords = {"target": "label", "cv": cv, "groups": groups, "rows": 70}
    scores = run_job(fw.cross_val_score, pipeline, data.select(selected), **keywords)
    assert scores == pytest.approx(expected, abs=1e-7)


@pytest.mark.usefixtures("spark")
def test_shuffled_epochs_bit_identical_in_every_fold(tmp_path):
    make_table_subset(NUMERIC_COLUMNS, "label").to_csv(path := tmp_path / "rows.csv", index=False)
    pipeline = make_pipeline(StandardScaler(), SGDClassifier(max_iter=2, tol=None, random_state=0))
    keywords = {"target": "label", "cv": 2, "return_estimator": True, "collect": False, "rows": 37}
    pandas_result, spark_result = (
        run_job(fw.cross_validate, pipeline, path, backend=backend, **keywords)
        for backend in ("pandas", "spark")
    )
    assert fw.last_report().rows == 400
    assert (pandas_result["test_score"] == spark_result["test_score"]).all()
    for expected, actual in zip(pandas_result["estimator"], spark_result["estimator"], strict=True):
        assert (actual[0].var_ == expected[0].var_).all()
        assert (actual[1].coef_ == expected[1].coef_).all()


@pytest.mark.usefixtures("spark")
def test_search_tolerates_failing_candidate():
    def reject_late_rows(X):
        if (X[:, 3] > 19).any():
            raise ValueError("too late")
        return X

    pipeline = make_pipeline(FunctionTransformer(np.asarray), FunctionTransformer(), Ridge())
    grid = [{"ridge__alpha": [1, 1000]}, {"functiontransformer-2__func": [reject_late_rows]}]
    keywords = {"target": "amount", "cv": fw.HashedKFold(2), "rows": ROWS}
    pandas_result = call_without_warnings(
        run_job, fw.search, pipeline, grid, make_table_subset(NUMERIC_COLUMNS, "amount"), **keywords
    )
    with pytest.warns(match="too late"):
        spark_result = run_job(
            fw.search,
            pipeline,
            grid,
            make_table_subset(NUMERIC_COLUMNS, "amount"),
            backend="spark",
            **keywords,
        )
    means = (search.cv_results_["mean_test_score"] for search in (pandas_result, spark_result))
    np.testing.assert_array_equal(*means)
    assert (spark_result.best_estimator_[-1].coef_ == pandas_result.best_estimator_[-1].coef_).all()


@pytest.mark.parametrize(
    ("last", "keywords"),
    [
        (RandomForestClassifier(3, random_state=0), {}),
        (SGDClassifier(**ONE_EPOCH), {"regime": "partial-transform"}),
    ],
    ids=["in memory", "partial-transform"],
)
def test_driver_side_training_preserves_row_order(frames, last, keywords):
    frame, data = (
        frames[0][[*NUMERIC_COLUMNS, "label"]],
        frames[1].select(*NUMERIC_COLUMNS, "label"),
    )
    pipeline = make_pipeline(StandardScaler(), last)
    models = (
        run_job(fw.fit, pipeline, item, target="label", rows=200, **keywords)
        for item in (frame, data)
    )
    np.testing.assert_array_equal(*(model.predict(frame[NUMERIC_COLUMNS]) for model in models))


def test_row_dependent_step_receives_all_rows(frames):
    frame, data = (
        frames[0][[*NUMERIC_COLUMNS, "amount"]],
        frames[1].select(*NUMERIC_COLUMNS, "amount"),
    )
    pipeline = make_pipeline(FunctionTransformer(lambda X: X - X.mean()), Ridge())
    result = run_job(fw.predict, run_job(fw.fit, pipeline, data, target="amount"), data).toArrow()
    expected = pipeline.fit(frame[NUMERIC_COLUMNS], frame.amount).predict(frame[NUMERIC_COLUMNS])
    np.testing.assert_allclose(result["prediction"], expected, rtol=1e-7)


def test_predictions_keep_order_in_frame_and_files(frames, tmp_path):
    frame, data = frames
    model = make_preprocessed_pipeline(RidgeClassifier()).fit(frame[FEATURES], frame.label)
    keywords = {"method": "decision_function", "keep": ["note", "gapped"], "rows": 70}
    run_job(fw.predict, model, frame, output=tmp_path / "here.parquet", **keywords)
    expected = pd.read_parquet(tmp_path / "here.parquet")
    result = run_job(fw.predict, model, data, **keywords).toArrow()
    assert result["gapped"].null_count == frame.gapped.isna().sum()
    pd.testing.assert_frame_equal(result.to_pandas(), expected, rtol=1e-7)
    run_job(fw.predict, model, data, output=tmp_path / "here.parquet", **keywords)
    assert len(list((tmp_path / "here.parquet").iterdir())) == 2
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "here.parquet"), expected, rtol=1e-7)
    assert fw.last_report().rows == len(frame)
