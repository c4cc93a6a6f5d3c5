"""`validation=` gives the model that the library gives with the same rows as its evaluation set."""

import warnings

import joblib
import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.base import clone, is_classifier
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, ShuffleSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support.boosting import LIGHTGBM, XGBOOST, assert_same_rounds, make_table
from support.jobs import RecordingTracker, run_job
from xgboost import XGBClassifier, XGBRegressor
from xgboost.callback import EarlyStopping

import foldwise as fw
from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch, make_row_ids
from foldwise.cli import main
from foldwise.flows.deployment.parameters import PARAMETER_MODELS
from foldwise.flows.deployment.runs import run_deployed_job
from foldwise.flows.runtime.tracker import Tracker
from foldwise.monoids.common import boosting_rounds
from foldwise.monoids.common.boosting_rounds import RoundMonitor
from foldwise.monoids.validation import Validation

TRAINING, HELD_OUT = make_table(600, 0), make_table(200, 1)
FEATURES, NUMBERS = ["x0", "x1", "kind"], ["x0", "x1", "amount"]
BATCH_ROWS = 300
XGB = XGBRegressor(early_stopping_rounds=3, **XGBOOST)
LGBM = LGBMRegressor(early_stopping_round=3, **LIGHTGBM)
MODELS = [
    XGB,
    XGBClassifier(early_stopping_rounds=3, eval_metric=["merror", "mlogloss"], **XGBOOST),
    LGBM,
    LGBMClassifier(
        early_stopping_rounds=3,
        metric=["multi_logloss", "multi_error"],
        class_weight="balanced",
        **LIGHTGBM,
    ),
]


def get_target(model):
    return "label" if is_classifier(model) else "amount"


def get_mask(fraction):
    row_ids = np.concatenate([make_row_ids(index, BATCH_ROWS) for index in range(2)])
    return Validation(fraction).get_mask(Batch(row_ids, row_ids))


def fit_reference(model, training, held_out, names=FEATURES, weights=None):
    X, y, X_val, y_val = (
        part[name] for part in (training, held_out) for name in (names, get_target(model))
    )
    weight, weight_val = (weights and part[weights] for part in (training, held_out))
    if isinstance(model, HistGradientBoostingRegressor):
        arguments = {"X_val": X_val, "y_val": y_val}
    elif isinstance(model, LGBMClassifier | LGBMRegressor):
        arguments = {"eval_set": [(X_val, y_val)], "eval_sample_weight": [weight_val]}
    else:
        arguments = {"eval_set": [(X_val, y_val)], "sample_weight_eval_set": [weight_val]}
        arguments["verbose"] = False
    with warnings.catch_warnings(action="ignore"):
        return clone(model).fit(X, y, sample_weight=weight, **arguments)


def fit(model, validation, training=TRAINING, names=FEATURES, **options):
    roles = filter(None, [get_target(model), options.get("sample_weight"), options.get("groups")])
    data, options = training[[*names, *roles]], {"target": get_target(model), **options}
    return run_job(fw.fit, model, data, rows=BATCH_ROWS, validation=validation, **options)


@pytest.mark.parametrize("collect", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_fit_matches_library(model, collect):
    mask, options = get_mask(0.3), {"collect": collect, "sample_weight": "weight"}
    for validation, *parts in (
        (fw.read(HELD_OUT, batch_rows=120), TRAINING, HELD_OUT),
        (0.3, TRAINING[~mask], TRAINING[mask]),
    ):
        actual = fit(model, validation, **options)
        assert_same_rounds(
            actual, fit_reference(model, *parts, weights="weight"), HELD_OUT[FEATURES]
        )
        [curves] = actual.evals_result_.values()
        assert all(len(scores) < 30 for scores in curves.values())
        assert actual.get_params() | {"objective": 0} == model.get_params() | {"objective": 0}


@pytest.mark.parametrize("collect", [False, True])
def test_text_labels_and_class_weight_without_sample_weights(collect):
    model = clone(MODELS[3])
    parts = [part.assign(label=np.array([*"zyx"])[part.label]) for part in (TRAINING, HELD_OUT)]
    actual = fit(model, parts[1], parts[0], collect=collect)
    assert_same_rounds(actual, fit_reference(model, *parts), HELD_OUT[FEATURES])


@pytest.mark.parametrize(
    "model",
    [
        clone(LGBM).set_params(linear_tree=True),
        clone(XGB).set_params(tree_method="exact"),
        XGBRegressor(booster="gblinear", early_stopping_rounds=2, n_estimators=20, n_jobs=1),
        XGBRegressor(callbacks=[EarlyStopping(rounds=2, save_best=True)], **XGBOOST),
    ],
)
def test_other_boosters_and_callbacks_match_library(model):
    names = ["x0", "x1"]
    expected = fit_reference(model, TRAINING, HELD_OUT, names)
    assert_same_rounds(fit(model, HELD_OUT, names=names), expected, HELD_OUT[names])


@pytest.mark.parametrize("collect", [False, True])
@pytest.mark.parametrize("model", [XGB, LGBM])
def test_validation_category_order(model, collect):
    kinds = HELD_OUT.kind.astype(str).replace("a", "unseen")
    held_out = HELD_OUT.assign(kind=pd.Categorical(kinds, ["unseen", "c", "b"]))
    known = HELD_OUT.assign(kind=HELD_OUT.kind.mask(HELD_OUT.kind == "a"))
    expected = fit_reference(model, TRAINING, known)
    assert_same_rounds(fit(model, held_out, collect=collect), expected, HELD_OUT[FEATURES])


@pytest.mark.parametrize("cv", [KFold(2), ShuffleSplit(1, random_state=0)])
@pytest.mark.parametrize("model", [LGBM, HistGradientBoostingRegressor(max_iter=4)])
def test_validation_preprocessing_per_split(model, cv):
    names, pipeline = ["x0", "x1"], make_pipeline(StandardScaler(), model)
    options = {"cv": cv, "validation": HELD_OUT, "return_estimator": True, "collect": False}
    result = run_job(fw.cross_validate, pipeline, TRAINING[NUMBERS], target="amount", **options)
    for actual, (rows, _) in zip(result["estimator"], cv.split(TRAINING), strict=True):
        parts = [TRAINING.iloc[np.sort(rows)].copy(), HELD_OUT.copy()]
        scaler = StandardScaler().fit(parts[0][names])
        for part in parts:
            part[names] = scaler.transform(part[names])
        expected = fit_reference(model, *parts, names)
        assert actual[-1].n_iter_ == expected.n_iter_
        assert actual.predict(HELD_OUT[names]) == pytest.approx(expected.predict(parts[1][names]))


@pytest.mark.parametrize("collect", [False, True])
def test_fraction_excludes_test_fold(collect):
    cv, mask, data = KFold(3), get_mask(0.3), TRAINING[[*FEATURES, "amount"]]
    options = {"cv": cv, "validation": 0.3, "return_estimator": True, "collect": collect}
    result = run_job(fw.cross_validate, LGBM, data, target="amount", rows=BATCH_ROWS, **options)
    for actual, (rows, _) in zip(result["estimator"], cv.split(data), strict=True):
        expected = fit_reference(LGBM, data.iloc[rows[~mask[rows]]], data.iloc[rows[mask[rows]]])
        assert_same_rounds(actual, expected, HELD_OUT[FEATURES])


def test_fraction_keeps_groups_whole():
    extras = features.to_table(features.wrap(TRAINING[["group"]]))
    batch = Batch(extras, np.arange(len(TRAINING)), extras=extras)
    mask = Validation(0.3, groups="group").get_mask(batch)
    assert set(TRAINING.group[mask]).isdisjoint(TRAINING.group[~mask])
    expected = fit_reference(LGBM, TRAINING[~mask], TRAINING[mask])
    assert_same_rounds(fit(LGBM, 0.3, groups="group", collect=False), expected, HELD_OUT[FEATURES])


@pytest.mark.parametrize("collect", [False, True])
def test_fraction_with_rare_class(collect):
    training = TRAINING.copy()
    training.loc[get_mask(0.3).argmax(), "label"] = 7
    assert fit(MODELS[3], 0.3, training, collect=collect).classes_.tolist() == [0, 1, 2, 7]


@pytest.mark.parametrize("collect", [False, True])
@pytest.mark.parametrize("model", [XGB, LGBM])
def test_resume_after_best_round_gives_same_model(model, collect, tmp_path, monkeypatch):
    expected, rounds, original = (
        fit(model, HELD_OUT, collect=collect),
        [],
        RoundMonitor.finish_round,
    )
    [[scores]] = (curves.values() for curves in expected.evals_result_.values())

    def finish_round(monitor, round_count, *arguments):
        original(monitor, round_count, *arguments)
        rounds.append(round_count)
        if round_count == len(scores) - 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(RoundMonitor, "finish_round", finish_round)
    monkeypatch.setattr(boosting_rounds, "_MIN_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(boosting_rounds, "_MAX_CHECKPOINT_TIME_FRACTION", np.inf)
    with pytest.raises(KeyboardInterrupt):
        fit(model, HELD_OUT, store=tmp_path, collect=collect)
    actual = fit(model, HELD_OUT, store=tmp_path, collect=collect)
    assert rounds == list(range(1, len(scores)))
    assert_same_rounds(actual, expected, HELD_OUT[FEATURES])


@pytest.mark.parametrize("model", [LGBM, HistGradientBoostingRegressor(max_iter=3)])
@pytest.mark.parametrize("collect", [False, True])
def test_validation_file_cache_invalidation(model, collect, tmp_path):
    curves = []
    for rows in (HELD_OUT[:100], HELD_OUT[50:]):
        rows.to_csv(path := tmp_path / "held-out.csv", index=False)
        fitted = fit(model, path, names=["x0", "x1"], store=tmp_path / "store", collect=collect)
        curves.append(str(getattr(fitted, "evals_result_", None) or fitted.validation_score_))
    assert curves[0] != curves[1]


@pytest.mark.parametrize(
    ("model", "validation", "message"),
    [
        (XGB, None, "early_stopping_rounds=3, which requires validation="),
        (LGBM, None, "early_stopping_round=3, which requires validation="),
        (Ridge(), 0.1, "validation= is for early stopping"),
        (LGBM, 1, "a fraction above 0 and below 1, got 1"),
        (LGBM, True, "got True"),
        (LGBM, 1e-9, "holds out 0 of the 600 rows"),
        (LGBM, "absent.csv", "validation=: .*absent.csv"),
        (LGBM, HELD_OUT.drop(columns="x1"), "validation column.*'x1'"),
        (LGBM, HELD_OUT.assign(amount=np.nan), "validation=: .* no rows with a target"),
        (MODELS[3], HELD_OUT.assign(label=9), "validation= has the label 9"),
    ],
)
def test_invalid_validation_raises(model, validation, message):
    with pytest.raises(fw.FoldwiseError, match=message):
        fit(model, validation)


def test_error_of_earlier_step_names_validation():
    pipeline = make_pipeline(OneHotEncoder(), LGBM)
    with pytest.raises(ValueError, match=r"(?s)unknown categories.*rows of validation="):
        fit(pipeline, HELD_OUT.assign(kind="unseen"), names=["kind"])


def test_model_without_stopping_rule_warns_and_records_scores():
    with pytest.warns(UserWarning, match="has no stopping rule"):
        model = fit(LGBMRegressor(**LIGHTGBM), 0.2, collect=False)
    assert len(model.evals_result_["valid_0"]["l2"]) == 30


@pytest.mark.parametrize(
    ("model", "title"),
    [(XGB, "validation rmse"), (HistGradientBoostingRegressor(max_iter=3), "training score")],
)
def test_report_draws_curve(model, title, monkeypatch):
    tracker, pages = RecordingTracker(monkeypatch), []
    tracker.publish_markdown = lambda name, text: pages.append(text)
    fit(model, 0.2, orchestrate=True)
    assert f"{title} by round](data:image/svg" in pages[-1]


def test_validation_in_estimator_and_explain(tmp_path):
    X, y, held_out = TRAINING[["x0", "x1"]], TRAINING.amount, HELD_OUT[["x0", "x1"]].to_numpy()
    validation = held_out, HELD_OUT.amount.to_numpy()
    model = fw.OutOfCore(XGB, validation=validation, store=str(tmp_path)).fit(X.to_numpy(), y)
    assert_same_rounds(model.estimator_, fit_reference(XGB, TRAINING, HELD_OUT, [*X]), held_out)
    assert run_job(fw.explain, XGB, (X, y), validation=0.1).steps[0].fidelity == "in-memory"


def test_command_line_and_job_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    TRAINING[NUMBERS][:30].to_csv("training.csv", index=False)  # too few rows for a split
    HELD_OUT[NUMBERS].to_csv("held-out.csv", index=False)
    command = "fit training.csv --target amount --model boosting --no-orchestrate --validation"
    assert main([*command.split(), "0.2"]) == 0
    assert joblib.load("model.joblib")[-1].n_iter_ == 10
    assert main([*command.split(), "held-out.csv", "--output", "held-out.csv"]) == 1
    assert "would replace the data" in capsys.readouterr().err
    settings = {"data": "training.csv", "target": "amount", "validation": "held-out.csv"}
    for models, options in {
        "scored": {},
        "fraction": {"model": "boosting", "early_stopping": 0.2},
        "file": {"model": "boosting", "early_stopping": "held-out.csv"},
    }.items():
        job = PARAMETER_MODELS["fit"].from_settings({**settings, **options, "models": models})
        run_deployed_job(job, Tracker())
        [path] = tmp_path.glob(f"{models}/*/model.joblib")
        assert getattr(joblib.load(path)[-1], "n_iter_", None) == (10 if options else None)
