"""What to use in place of a step that can only be fitted in memory."""

from contextlib import suppress
from typing import Any

from sklearn.utils import get_tags

_TRANSFORMER = (
    "fit it on a sample and wrap it in sklearn.frozen.FrozenEstimator, or write an operator for it "
    "with foldwise.register"
)
_BY_CLASS_NAME = {
    "ARDRegression": "BayesianRidge",
    "GaussianProcessClassifier": "LogisticRegression after Nystroem",
    "GaussianProcessRegressor": "BayesianRidge after Nystroem",
    "IterativeImputer": "SimpleImputer(add_indicator=True)",
    "KNNImputer": "SimpleImputer(add_indicator=True)",
    "KernelPCA": "PCA after Nystroem",
    "KernelRidge": "Ridge after Nystroem",
    "LassoLars": "Lasso",
    "LassoLarsCV": "LassoCV",
    "LassoLarsIC": "LassoCV",
    "NuSVC": "LinearSVC after Nystroem",
    "NuSVR": "LinearSVR after Nystroem",
    "OneVsOneClassifier": "OneVsRestClassifier",
    "RFECV": "RFE in a search over n_features_to_select",
    "SVC": "LinearSVC after Nystroem",
    "SVR": "LinearSVR after Nystroem",
}
_BY_ESTIMATOR_TYPE = {
    "classifier": "HistGradientBoostingClassifier, or this model in BatchedBaggingClassifier",
    "regressor": "HistGradientBoostingRegressor, or this model in BatchedBaggingRegressor",
    "clusterer": "KMeans",
}


def get_remedy(estimator: Any) -> str:
    """Return an imperative clause that names a way to train such a step out of core."""
    estimator_type = ""
    with suppress(AttributeError):  # an estimator without tags
        estimator_type = get_tags(estimator).estimator_type
    alternative = _BY_CLASS_NAME.get(type(estimator).__name__)
    if not (alternative := alternative or _BY_ESTIMATOR_TYPE.get(estimator_type)):
        return _TRANSFORMER
    remedy = f"use {alternative}, which trains out of core"
    return remedy if estimator_type else f"{remedy}, or {_TRANSFORMER}"
