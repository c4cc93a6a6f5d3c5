"""The `cross_val_predict` job: each row's output from the model of the split that tests it."""

from collections.abc import Hashable, Sequence
from os import PathLike
from types import SimpleNamespace
from typing import Any, Literal, Unpack

import numpy as np
from sklearn.base import is_classifier

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.api.cross_validation import prepare_cross_validation
from foldwise.flows.api.docstrings import document_job
from foldwise.flows.api.fit import get_column_roles
from foldwise.flows.api.launcher import launch_job
from foldwise.flows.api.predict import prepare_prediction
from foldwise.flows.api.prediction_pass import PredictionPass
from foldwise.flows.data.dataset import ColumnRoles
from foldwise.flows.folds.out_of_fold import OutOfFoldKernel, learn_test_holdouts
from foldwise.flows.planning.plan import INP, PlannedEstimator
from foldwise.flows.planning.tasks import APPLY_METHODS, Task
from foldwise.flows.runtime.options import JobOptions, PredictMethod, require_choice
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.reused_steps import PlannedPart, create_kernel_step
from foldwise.flows.training.trainer import Trainer
from foldwise.flows.training.trials import CrossValidationConfig
from foldwise.monoids.common.metadata import get_final_estimator
from foldwise.monoids.meta import AlignedResponse


@document_job
def cross_val_predict(
    pipeline: Any,
    data: Any,
    *,
    target: Hashable | list[Any] | None = None,
    cv: Any = None,
    method: PredictMethod | Literal["predict_log_proba"] = "predict",
    output: str | PathLike[str] | None = None,
    keep: Sequence[Hashable] = (),
    validation: Any = None,
    **kwargs: Unpack[JobOptions],
) -> Any:
    """Predict each row with a model that was not trained on it, like scikit-learn's function.

    `cv` must test each row exactly once. A row without a target is predicted by the first split's
    model, so the result has one entry per row of `data`, in order.

    Parameters
    ----------
    pipeline : estimator
        A scikit-learn estimator or pipeline. It is not modified.
    $data
    $target
    $cv
    method : str, default="predict"
        "predict", "predict_proba", "predict_log_proba", "decision_function" or "transform".
    $output
    $keep
    $validation
    $options

    Returns
    -------
    ndarray, Spark DataFrame or None
        What the method returns for all rows; a DataFrame on Spark; None if `output` is set.

    Examples
    --------
    >>> import foldwise as fw
    >>> import pandas as pd
    >>> from sklearn.linear_model import Ridge
    >>> frame = pd.DataFrame({"x": range(6), "y": range(0, 12, 2)})
    >>> fw.cross_val_predict(Ridge(alpha=0), frame, target="y", cv=3, orchestrate=False)[1:].round(6)
    array([ 2.,  4.,  6.,  8., 10.])
    """
    require_choice("method", method, (*APPLY_METHODS, "predict_log_proba"))
    config = CrossValidationConfig(cv, error_score="raise", validation=validation)
    source, options, keep = prepare_prediction(data, output, keep, kwargs)
    # A meta-estimator's class has the methods that an instance may have only once it is fitted.
    if not (hasattr(pipeline, method) or hasattr(type(get_final_estimator(pipeline)), method)):
        raise FoldwiseError(f"method={method!r} is unavailable: the pipeline has no {method}.")
    roles = get_column_roles(source, target, options)
    source.require_columns(keep, "column")

    def run_job(job: JobContext) -> tuple[Any, Trainer]:
        trainer, [planned] = prepare_cross_validation(
            job, [pipeline], roles, config, is_scored=False
        )
        kernel, model = _train_folds(trainer, planned, method)
        names = filter(trainer.dataset.required_features.__contains__, trainer.dataset.features)
        predictor = Trainer(
            job, job.create_dataset(ColumnRoles(extras=tuple(keep), features=tuple(names)))
        )
        step = create_kernel_step(INP, kernel)
        predictor.dataset.require_features(predictor.dataset.features)
        predictor.run_goals([predictor.goal_factory.get_goal(step, None)])
        return PredictionPass(predictor, Task("transform", step), model, method).run(
            output
        ), trainer

    request = {"pipeline": pipeline, "target": roles.target, "cv": config.cv, "method": method}
    return launch_job("cv-predict", source, options, request, run_job)


def _train_folds(
    trainer: Trainer, planned: PlannedEstimator, method: str
) -> tuple[OutOfFoldKernel, Any]:
    """Return the kernel for all rows, and a model from which its output columns get their names."""
    folds = trainer.dataset.folds
    holdouts = trainer.run_generator("Folds", learn_test_holdouts(folds))
    goals = [goal for holdout in folds.holdouts for goal in trainer.get_goals(planned, holdout)]
    trainer.run_goals(goals, is_final=False)
    parts = [
        PlannedPart.from_models(planned, trainer.models, holdout) for holdout in folds.holdouts
    ]
    model, classes = parts[0].estimator, None
    if is_classifier(model) and len(trainer.dataset.roles.targets) == 1 and method != "transform":
        classes = np.unique(np.concatenate([part.estimator.classes_ for part in parts]))
        model = SimpleNamespace(classes_=classes)
    return OutOfFoldKernel(
        holdouts, [AlignedResponse(part, method, classes) for part in parts]
    ), model
