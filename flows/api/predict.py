"""The `predict` and `transform` jobs, which apply a fitted model to every row."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from typing import Any, Unpack

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.api.docstrings import document_job
from foldwise.flows.api.launcher import launch_job, prepare_job
from foldwise.flows.api.prediction_pass import PredictionPass
from foldwise.flows.api.recipe import RECIPE_ATTRIBUTE, apply_recipe
from foldwise.flows.api.search_result import get_estimator
from foldwise.flows.data.dataset import ColumnRoles
from foldwise.flows.planning.plan import INP, PlannedEstimator
from foldwise.flows.planning.tasks import APPLY_METHODS, Task
from foldwise.flows.runtime.options import JobOptions, Options, PredictMethod, require_choice
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.trainer import Trainer
from foldwise.storage.output.atomic_write import check_no_overlap
from foldwise.storage.output.writers import check_output_format
from foldwise.storage.sources.frames import FrameSource
from foldwise.storage.sources.source import Source


@document_job
def predict(
    model: Any,
    data: Any,
    *,
    output: str | PathLike[str] | None = None,
    method: PredictMethod = "predict",
    keep: Sequence[Hashable] = (),
    **kwargs: Unpack[JobOptions],
) -> Any:
    """Apply a fitted model to every row of `data`, in order.

    Parameters
    ----------
    $model
    $data
    $output
    method : {"predict", "predict_proba", "decision_function", "transform"}, default="predict"
        The method of `model` to call.
    $keep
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
    >>> model = Ridge(alpha=0).fit(frame[["x"]], frame["y"])
    >>> fw.predict(model, pd.DataFrame({"x": [10, 20]}), orchestrate=False).round(6)
    array([20., 40.])
    """
    require_choice("method", method, APPLY_METHODS)
    model = get_estimator(model)
    source, options, keep = prepare_prediction(data, output, keep, kwargs)
    source = apply_recipe(model, source, keep_empty_rows=True)
    source.require_columns(keep, "column")
    if isinstance(source, FrameSource):  # its outputs are never stored for a resumed job
        source = source.with_random_keys()

    def run_job(job: JobContext) -> tuple[Any, Trainer]:
        if not hasattr(model, method):
            raise FoldwiseError(f"method={method!r} is unavailable: the model has no {method}.")
        targets = ColumnRoles(source.target).targets
        names = tuple(name for name in source.schema.names if name not in targets)
        trainer, planned = load_fitted_model(
            job, model, ColumnRoles(extras=tuple(keep), features=names)
        )
        return PredictionPass(trainer, Task(method, planned.output), model, method).run(
            output
        ), trainer

    kind = "transform" if method == "transform" else "predict"
    request = {"model": model, "method": method, "keep": keep}
    return launch_job(kind, source, options, request, run_job)


@document_job
def transform(
    model: Any,
    data: Any,
    *,
    output: str | PathLike[str] | None = None,
    keep: Sequence[Hashable] = (),
    **kwargs: Unpack[JobOptions],
) -> Any:
    """Apply a fitted transformer to every row of `data`, in order.

    Parameters
    ----------
    $model
    $data
    $output
    $keep
    $options

    Returns
    -------
    ndarray, sparse matrix, DataFrame or None
        What `model.transform` returns for all rows; a DataFrame on Spark; None if `output` is set.

    Examples
    --------
    >>> import foldwise as fw
    >>> import pandas as pd
    >>> from sklearn.preprocessing import MinMaxScaler
    >>> frame = pd.DataFrame({"x": [0, 1, 4]})
    >>> fw.transform(MinMaxScaler().fit(frame), frame, orchestrate=False).tolist()
    [[0.0], [0.25], [1.0]]
    """
    return predict(model, data, output=output, method="transform", keep=keep, **kwargs)


def prepare_prediction(
    data: Any, output: Any, keep: Sequence[Hashable], kwargs: Mapping[str, Any]
) -> tuple[Source, Options, Sequence[Hashable]]:
    """Validate the arguments of a job that outputs rows. Return its source, options and `keep`."""
    keep = [keep] if isinstance(keep, str) else keep
    if output is not None:
        check_output_format(output)
    source, options = prepare_job(data, kwargs)
    if keep and output is None and options.backend != "spark":
        raise FoldwiseError(f"keep={keep!r} requires an output file; pass output=.")
    if output is not None:
        check_no_overlap(output, source)
    return source, options, keep


def load_fitted_model(
    job: JobContext, model: Any, roles: ColumnRoles
) -> tuple[Trainer, PlannedEstimator]:
    """Return a trainer that holds the fitted steps of `model`, and its plan. Columns match by name."""
    recipe = vars(model).get(RECIPE_ATTRIBUTE, {})
    names = recipe.get("features") or list(getattr(model, "feature_names_in_", ()))
    schema, planned = job.source.schema, job.plan.add_estimator(model, fitted=True)
    if planned.output is INP:
        raise FoldwiseError("The pipeline has no step to apply.")
    if names and (job.source.form == "frame" or not isinstance(names[0], str)):
        # A ColumnTransformer does not require the columns that it drops.
        first_steps = (step for step in planned.output.upstream if INP in step.inputs)
        columns_by_step = (step.operator.get_required_columns(names) for step in first_steps)
        required_names = dict.fromkeys(name for columns in columns_by_step for name in columns)
        schema.require_columns(required_names, "input column")
        # Raise a column's parse error before a step fails on its provisional type.
        invalid_names = [name for name in schema.invalid_names if name in required_names]
        if invalid_names and job.manifest.has_partition(0):
            job.manifest.partitions[0].read(invalid_names)
        roles = replace(roles, features=tuple(name for name in names if name in schema.dtypes))
    trainer = Trainer(job, job.create_dataset(roles))
    trainer.prepare_pipelines([planned])
    trainer.run_goals(trainer.get_goals(planned))
    return trainer, planned
