"""The `evaluate` job: the usual metrics of a fitted model beside those of a constant one."""

import warnings
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Unpack

import numpy as np
import pandas as pd
from sklearn import metrics
from sklearn.base import is_classifier, is_regressor
from sklearn.dummy import DummyClassifier, DummyRegressor

from foldwise.backends.errors import FoldwiseError
from foldwise.flows.api.docstrings import document_job
from foldwise.flows.api.launcher import launch_job
from foldwise.flows.api.predict import load_fitted_model
from foldwise.flows.api.score import prepare_scoring
from foldwise.flows.api.search_result import get_estimator
from foldwise.flows.planning.plan import PlannedEstimator
from foldwise.flows.reporting.evaluation import MAX_CURVES, Evaluation
from foldwise.flows.reporting.report import format_markdown_table
from foldwise.flows.runtime.options import JobOptions
from foldwise.flows.training.goals import Goal
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.scoring import create_score_goals, create_scoring_step
from foldwise.flows.training.trainer import Trainer
from foldwise.monoids.metrics import curves
from foldwise.monoids.requests import FitGenerator, ResponseMethod


@document_job
def evaluate(
    model: Any,
    data: Any,
    *,
    target: Hashable | list[Any] | None = None,
    pos_label: Any = None,
    **kwargs: Unpack[JobOptions],
) -> Evaluation:
    """Compute the usual metrics and plots of a fitted classifier or regressor on all of `data`.

    Parameters
    ----------
    $model
    $data
    $target
    pos_label : object, default=None
        The positive class of a binary classifier. By default, it is the greater label.
    $options

    Returns
    -------
    Evaluation
        The metrics beside those of a constant model, the confusion matrix and the plots. A metric
        that is not defined on these rows is NaN, with a warning.

    Examples
    --------
    >>> import foldwise as fw
    >>> import pandas as pd
    >>> from sklearn.naive_bayes import GaussianNB
    >>> frame = pd.DataFrame({"x": [1, 2, 3, 7, 8, 2], "y": list("aaabbb")})
    >>> model = GaussianNB().fit(frame[["x"]], frame["y"])
    >>> fw.evaluate(model, frame, target="y", orchestrate=False).confusion_matrix
    array([[3, 0],
           [1, 2]])
    """
    model = get_estimator(model)
    source, options, roles, _ = prepare_scoring(model, data, target, None, kwargs)
    if not (is_regressor(model) or (is_classifier(model) and len(roles.targets) == 1)):
        raise FoldwiseError(
            "evaluate takes a regressor, or a classifier with one target; use foldwise.score."
        )
    pos_label = _resolve_positive_label(model, pos_label)
    scorers = _create_scorers(model, pos_label)

    def run_job(job: JobContext) -> tuple[Evaluation, Trainer]:
        trainer, planned = load_fitted_model(job, model, roles)
        plot_goals = _create_plot_goals(trainer, planned, model, pos_label)
        scores = _compute_scores(trainer, planned, model, scorers, list(plot_goals.values()))
        results = {name: goal.result for name, goal in plot_goals.items() if not goal.failure}
        results["labels"], results["confusion_matrix"] = results.pop("confusion", (None, None))
        rows = ([name, *map("{:.6g}".format, values)] for name, values in scores.iterrows())
        job.stats.report_sections.append(
            f"### Scores\n\n{format_markdown_table(['metric', *scores], rows)}"
        )
        row_count = trainer.dataset.count_rows()[0]
        return Evaluation(scores, source.name, row_count, pos_label=pos_label, **results), trainer

    return launch_job(
        "evaluate", source, options, {"model": model, "target": roles.target}, run_job
    )


def _resolve_positive_label(model: Any, pos_label: Any) -> Any:
    labels = model.classes_.tolist() if is_classifier(model) else []
    if pos_label is None:
        return labels[1] if len(labels) == 2 else None
    if len(labels) != 2 or pos_label not in labels:
        raise FoldwiseError(
            f"pos_label={pos_label!r} must be one of two classes, but the model has {labels[:20]}."
        )
    return labels[labels.index(pos_label)]


def _get_response_method(model: Any) -> ResponseMethod | None:
    methods: list[ResponseMethod] = ["predict_proba", "decision_function"]
    return next((method for method in methods if hasattr(model, method)), None)


def _create_scorers(model: Any, pos_label: Any) -> dict[str, Any]:
    """Return the scorers by name. None of them negates its metric."""
    create = metrics.make_scorer
    if is_regressor(model):
        names = ("r2_score", "root_mean_squared_error", "mean_absolute_error")
        return {name.removesuffix("_score"): create(getattr(metrics, name)) for name in names}
    scorers = {name: metrics.get_scorer(name) for name in ("accuracy", "balanced_accuracy")}
    is_binary, response = pos_label is not None, _get_response_method(model)
    positive = {"pos_label": pos_label}
    for name in ("precision", "recall", "f1"):
        function = partial(create, getattr(metrics, f"{name}_score"), zero_division=0)
        scorers |= (
            {name: function(**positive)}
            if is_binary
            else {f"{name}_macro": function(average="macro")}
        )
    create_ranking = partial(create, response_method=("predict_proba", "decision_function"))
    if response and is_binary:
        scorers["roc_auc"] = create_ranking(metrics.roc_auc_score)
        scorers["average_precision"] = create_ranking(metrics.average_precision_score, **positive)
    if response == "predict_proba":
        if not is_binary and len(model.classes_) <= MAX_CURVES:
            scorers["roc_auc_ovr"] = metrics.get_scorer("roc_auc_ovr")
        scorers["log_loss"] = create(metrics.log_loss, response_method=response)
        options = positive if is_binary else {}
        scorers["brier_score"] = create(
            metrics.brier_score_loss, response_method=response, **options
        )
    return scorers


def _create_plot_goals(
    trainer: Trainer, planned: PlannedEstimator, model: Any, pos_label: Any
) -> dict[str, Goal]:
    generators: dict[str, Callable[[], FitGenerator[Any]]] = {"sample": curves.sample_predictions}
    if is_classifier(model):
        is_weighted, labels = trainer.dataset.roles.weights is not None, model.classes_.tolist()
        generators = {"confusion": partial(curves.compute_confusion_matrix, is_weighted)}
        if (response := _get_response_method(model)) and len(labels) <= MAX_CURVES:
            positives = list(range(len(labels))) if pos_label is None else [labels.index(pos_label)]
            generators["curves"] = partial(
                curves.compute_class_curves, model.classes_, positives, response
            )
    create_goal = partial(
        trainer.goal_factory.create_reader_goal, create_scoring_step(planned), None, None
    )
    return {name: create_goal(generator) for name, generator in generators.items()}


def _compute_scores(
    trainer: Trainer,
    planned: PlannedEstimator,
    model: Any,
    scorers: dict[str, Any],
    other_goals: list[Goal],
) -> pd.DataFrame:
    """Score `model` and a constant model, in the same passes as `other_goals`."""
    dummy = DummyClassifier() if is_classifier(model) else DummyRegressor()
    constant = trainer.job.plan.add_estimator(dummy)
    get_constant = partial(trainer.goal_factory.assemble_estimator, constant, None)
    columns = {
        name: create_score_goals(trainer, create_scoring_step(item), scorers, None, None, get_model)
        for name, item, get_model in (
            ("model", planned, lambda: model),
            ("constant", constant, get_constant),
        )
    }
    goals = [goal for column in columns.values() for goal in column.values()]
    trainer.run_goals([*goals, *other_goals], is_final=False, strict=False)
    failures = {name: goal.failure for name, goal in columns["model"].items() if goal.failure}
    if len(failures) == len(scorers):
        raise next(iter(failures.values()))
    for name, failure in failures.items():
        warnings.warn(f"{name} is not defined on these rows: {failure}", stacklevel=1)
    values = {
        name: {metric: goal.result for metric, goal in column.items()}
        for name, column in columns.items()
    }
    return pd.DataFrame(values, dtype=np.float64)
