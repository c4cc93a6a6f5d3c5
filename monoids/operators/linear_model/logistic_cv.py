"""The operator for LogisticRegressionCV."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import get_scorer

from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import DataError
from foldwise.monoids.common.targets import compute_class_weights
from foldwise.monoids.compat.sklearn import Scorer
from foldwise.monoids.meta import MetaOperator, encode_target, learn_classes, weigh_classes
from foldwise.monoids.metrics.scorers import ScoringContext, evaluate_scorer
from foldwise.monoids.nested import StepInput
from foldwise.monoids.operator import Fidelity, FitContext
from foldwise.monoids.operators.linear_model.glm import LogisticRegressionOperator
from foldwise.monoids.operators.linear_model.linear import LinearModelOperator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitGenerator, gather_generators
from foldwise.monoids.summaries.counts import WEIGHTED_LABEL_COUNTS

_SOLVER_PARAMETERS = ("fit_intercept", "intercept_scaling", "max_iter", "solver", "tol")


@register(LogisticRegressionCV)
class LogisticRegressionCVOperator(LinearModelOperator, MetaOperator):
    """The folds share passes, and each fit starts from that of the previous alpha. `n_iter_` refers
    to foldwise's iterations. With `use_legacy_attributes`, or a plain function as `scoring`, it
    is fitted in memory.
    """

    fidelity: Fidelity = "converged"
    is_rowwise = has_logistic_link = True
    convergent = False

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        is_scorer = isinstance(estimator.scoring, str | Scorer | None)
        return is_scorer and estimator.use_legacy_attributes is not True

    def list_parts(self) -> Sequence[Any]:
        return ()

    def fit_parts(self, rows: StepInput, context: FitContext) -> Any:
        classes, _ = learn_classes(rows, context)
        everything = np.arange(len(classes))
        overrides = {"cv": [(everything, everything)], "max_iter": 1, "scoring": None, "verbose": 0}
        dummy_batch = context.repeat_example(max(len(classes), context.width + 1))
        fitted = self.fit_witness(dummy_batch, np.resize(classes, len(dummy_batch)), **overrides)
        totals = rows.aggregate(WEIGHTED_LABEL_COUNTS).to_sorted()[1]
        rows = weigh_classes(rows, compute_class_weights(fitted.class_weight, classes, totals))
        rows = rows.map_metadata(partial(encode_target, classes))
        folds = rows.split(fitted.cv, is_classifier=True)
        paths = rows.run_together(
            (training, _learn_paths(fitted, context)) for training in folds.training
        )
        scorer = get_scorer("accuracy" if fitted.scoring in ("warn", None) else fitted.scoring)
        is_weighted = rows.example.weights is not None
        trials = [
            (test, model) for test, path in zip(folds.test, paths, strict=True) for model in path
        ]
        limit = context.memory_limit // len(trials)
        scores = rows.run_together(
            (
                test.append_model(model),
                evaluate_scorer(scorer, ScoringContext(model, (), 1, limit, is_weighted)),
            )
            for test, model in trials
        )
        shape = len(paths), len(fitted.l1_ratios_), len(fitted.alphas_)
        _record_trials(fitted, [model for _, model in trials], np.reshape(scores, shape))
        _select_model(fitted, rows, context)
        return fitted


def _create_operator(fitted: Any, l1_ratio: float) -> LogisticRegressionOperator:
    options = {name: getattr(fitted, name) for name in _SOLVER_PARAMETERS}
    return LogisticRegressionOperator(LogisticRegression(l1_ratio=float(l1_ratio), **options))


def _learn_paths(fitted: Any, context: FitContext) -> FitGenerator[list[Any]]:
    """Return a model for each L1 ratio and each alpha, in that order."""
    operators = (_create_operator(fitted, ratio) for ratio in fitted.l1_ratios_)
    paths = yield from gather_generators(
        [item.learn_path(context, fitted.alphas_) for item in operators]
    )
    if len(paths[0][0].classes_) < len(fitted.classes_):
        raise DataError("the training rows of one of its folds lack a class; use stratified folds.")
    return [model for path in paths for model in path]


def _record_trials(fitted: Any, models: Sequence[Any], scores: Array) -> None:
    points = [np.column_stack([model.coef_, model.intercept_]) for model in models]
    paths = np.reshape(points, (*scores.shape, *points[0].shape))
    fitted.coefs_paths_ = paths if fitted.fit_intercept else paths[..., :-1]
    fitted.n_iter_ = np.reshape([model.n_iter_[0] for model in models], scores.shape)
    fitted.scores_ = scores


def _select_model(fitted: Any, rows: StepInput, context: FitContext) -> None:
    """Set the coefficients: of a refit with the best mean score, or the mean of each fold's best."""
    scores = fitted.scores_.sum(axis=0, keepdims=True) if fitted.refit else fitted.scores_
    by_alpha = scores.mT.reshape(len(scores), -1)  # ties go to the first alpha
    alphas, ratios = np.divmod(by_alpha.argmax(axis=1), scores.shape[1])
    fitted.alpha_ = float(fitted.alphas_[alphas].mean())
    if not isinstance(fitted.Cs, str):
        fitted.alpha_ = float(1 / fitted._Cs_[alphas].mean())
    fitted._C_ = 1 / fitted.alpha_ if fitted.alpha_ else np.inf
    fitted.l1_ratio_ = float(fitted.l1_ratios_[ratios].mean())
    if fitted.refit:
        [model] = rows.run(
            _create_operator(fitted, fitted.l1_ratio_).learn_path(context, [fitted.alpha_])
        )
        fitted.coef_, fitted.intercept_ = model.coef_, model.intercept_
        return
    point = fitted.coefs_paths_[np.arange(len(scores)), ratios, alphas].mean(axis=0)
    fitted.coef_ = point[:, : context.width]
    fitted.intercept_ = point[:, -1] * fitted.fit_intercept
