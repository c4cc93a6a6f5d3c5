"""Run one estimator or evaluation function with either library, and print a figure of its result."""

import json
import os
import sys

import numpy as np
import pandas as pd
from sklearn.base import is_classifier, is_regressor
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
lazy from sklearn import (
    calibration,
    decomposition,
    ensemble,
    feature_selection,
    inspection,
    kernel_approximation,
    linear_model,
    metrics,
    model_selection,
    multiclass,
    multioutput,
    preprocessing,
    svm,
)

NUMBERS, TEXT = [f"n{index}" for index in range(12)], ["protocol", "service", "flag"]
ALPHAS, SEED = {"alpha": [1, 1e3, 1e6]}, {"random_state": 0}
TWO_JOBS = {"n_jobs": 2}


def list_members(first, second):
    return [("first", first), ("second", second)]


# The target, and a function that returns the last step.
MODELS = {
    "TransformedTargetRegressor": (
        "amount",
        lambda: TransformedTargetRegressor(Ridge(), func=np.log, inverse_func=np.exp),
    ),
    "CalibratedClassifierCV": (
        "binary",
        lambda: calibration.CalibratedClassifierCV(LogisticRegression(), **TWO_JOBS),
    ),
    "FixedThresholdClassifier": (
        "binary",
        lambda: model_selection.FixedThresholdClassifier(LogisticRegression(), threshold=0.3),
    ),
    "TunedThresholdClassifierCV": (
        "binary",
        lambda: model_selection.TunedThresholdClassifierCV(LogisticRegression(), **TWO_JOBS),
    ),
    "VotingClassifier": (
        "label",
        lambda: ensemble.VotingClassifier(
            list_members(LogisticRegression(), RidgeClassifier()), **TWO_JOBS
        ),
    ),
    "VotingRegressor": (
        "amount",
        lambda: ensemble.VotingRegressor(
            list_members(Ridge(), linear_model.Lasso(0.01)), **TWO_JOBS
        ),
    ),
    "StackingClassifier": (
        "binary",
        lambda: ensemble.StackingClassifier(
            list_members(LogisticRegression(), RidgeClassifier()), **TWO_JOBS
        ),
    ),
    "StackingRegressor": (
        "amount",
        lambda: ensemble.StackingRegressor(
            list_members(Ridge(), linear_model.Lasso(0.01)), **TWO_JOBS
        ),
    ),
    "OneVsRestClassifier": (
        "label",
        lambda: multiclass.OneVsRestClassifier(LogisticRegression(), **TWO_JOBS),
    ),
    "MultiOutputClassifier": (
        ["label", "binary"],
        lambda: multioutput.MultiOutputClassifier(LogisticRegression(), **TWO_JOBS),
    ),
    "MultiOutputRegressor": (
        ["amount", "margin"],
        lambda: multioutput.MultiOutputRegressor(Ridge(), **TWO_JOBS),
    ),
    "SelectFromModel": (
        "amount",
        lambda: feature_selection.SelectFromModel(linear_model.Lasso(0.01)),
    ),
    "RFE": ("amount", lambda: feature_selection.RFE(Ridge(), step=0.1)),
    "GridSearchCV": ("amount", lambda: model_selection.GridSearchCV(Ridge(), ALPHAS, **TWO_JOBS)),
    "RandomizedSearchCV": (
        "amount",
        lambda: model_selection.RandomizedSearchCV(Ridge(), ALPHAS, n_iter=2, **SEED, **TWO_JOBS),
    ),
    "RidgeCV": ("amount", lambda: linear_model.RidgeCV()),
    "RidgeClassifierCV": ("label", lambda: linear_model.RidgeClassifierCV()),
    "LassoCV": ("amount", lambda: linear_model.LassoCV(**TWO_JOBS)),
    "ElasticNetCV": ("amount", lambda: linear_model.ElasticNetCV(**TWO_JOBS)),
    "LogisticRegressionCV": (
        "binary",
        lambda: linear_model.LogisticRegressionCV(scoring="neg_log_loss", **TWO_JOBS),
    ),
    "LinearSVC": ("binary", lambda: svm.LinearSVC()),
    "LinearSVR": ("margin", lambda: svm.LinearSVR(max_iter=100, **SEED)),
    "BayesianRidge": ("amount", lambda: linear_model.BayesianRidge()),
    "TruncatedSVD": ("amount", lambda: decomposition.TruncatedSVD(10, **SEED)),
    "Nystroem": ("amount", lambda: kernel_approximation.Nystroem(**SEED)),
    "SplineTransformer": ("amount", lambda: preprocessing.SplineTransformer()),
    "PowerTransformer": ("amount", lambda: preprocessing.PowerTransformer()),
}
FUNCTIONS = [
    "train_test_split",
    "cross_val_predict",
    "learning_curve",
    "permutation_importance",
    "evaluate",
]


def build_pipeline(step):
    """Put a step for numbers in their branch, and `Ridge` after any transformer."""
    numbers, steps = make_pipeline(SimpleImputer(), StandardScaler()), [step]
    if type(step).__name__ in ("SplineTransformer", "PowerTransformer"):
        numbers, steps = make_pipeline(SimpleImputer(), step), []
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = make_column_transformer((numbers, NUMBERS), (encoder, TEXT))
    return make_pipeline(
        columns, *steps, *[Ridge()] * (not (is_classifier(step) or is_regressor(step)))
    )


def measure_model(model, target, test):
    """Return the score on other rows, or the share of equal labels for several targets."""
    if target == ["label", "binary"]:
        return (model.predict(test) == test[target]).to_numpy().mean()
    return model.score(test, test[target])


def evaluate_in_memory(model, X, y):
    """Compute what `foldwise.evaluate` does for the model, without the constant one."""
    predicted, scores, is_positive = model.predict(X), model.predict_proba(X)[:, 1], y == "yes"
    metrics.confusion_matrix(y, predicted)
    metrics.classification_report(y, predicted)
    for function in (metrics.roc_curve, metrics.precision_recall_curve, metrics.log_loss):
        function(is_positive, scores)
    calibration.calibration_curve(is_positive, scores, n_bins=10, strategy="uniform")
    return metrics.roc_auc_score(is_positive, scores)


def run_sklearn(name, path, test):
    X = pd.read_csv(path, engine="pyarrow")
    if name in MODELS:
        target, create_step = MODELS[name]
        return measure_model(build_pipeline(create_step()).fit(X, X[target]), target, test)
    ridge, y = build_pipeline(Ridge()), X["amount"]
    match name:
        case "train_test_split":
            training, held_out = model_selection.train_test_split(X, **SEED)
            return ridge.fit(training, training["amount"]).score(held_out, held_out["amount"])
        case "cross_val_predict":
            return model_selection.cross_val_predict(ridge, X, y, **TWO_JOBS).std()
        case "learning_curve":
            return model_selection.learning_curve(ridge, X, y, **TWO_JOBS)[2].mean()
        case "permutation_importance":
            model, X = ridge.fit(test[NUMBERS + TEXT], test["amount"]), X[NUMBERS + TEXT]
            return inspection.permutation_importance(
                model, X, y, **SEED, **TWO_JOBS
            ).importances_mean.max()
    model = build_pipeline(LogisticRegression()).fit(test, test["binary"])
    return evaluate_in_memory(model, X, X["binary"])


def run_foldwise(name, path, test):
    import foldwise as fw

    def run(job, model, data=path, target="amount", **options):
        return job(model, data, target=target, memory="1GB", store=os.environ["STORE"], **options)

    if name in MODELS:
        target, create_step = MODELS[name]
        return measure_model(
            run(fw.fit, build_pipeline(create_step()), target=target), target, test
        )
    ridge = build_pipeline(Ridge())
    match name:
        case "train_test_split":
            training, held_out = fw.train_test_split(path)
            return run(fw.score, run(fw.fit, ridge, training), held_out)
        case "cross_val_predict":
            return run(fw.cross_val_predict, ridge).std()
        case "learning_curve":
            return run(fw.learning_curve, ridge)[2].mean()
        case "permutation_importance":
            model = ridge.fit(test[NUMBERS + TEXT], test["amount"])
            return run(fw.permutation_importance, model, **SEED).importances_mean.max()
    model = build_pipeline(LogisticRegression()).fit(test[NUMBERS + TEXT], test["binary"])
    return run(fw.evaluate, model, target="binary").scores.model["roc_auc"]


if __name__ == "__main__":
    library, name, path, test_path = sys.argv[1:]
    run_library = run_sklearn if library == "sklearn" else run_foldwise
    print(json.dumps(float(run_library(name, path, pd.read_csv(test_path)))))
