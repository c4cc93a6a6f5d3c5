"""The jobs with JSON arguments and results: import paths for objects, URLs for data and models."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from foldwise.backends.columnar import columns
from foldwise.backends.errors import FoldwiseError
from foldwise.flows.api.cross_validation import cross_validate
from foldwise.flows.api.default_pipeline import default_pipeline
from foldwise.flows.api.evaluate import evaluate
from foldwise.flows.api.explain import Explanation, explain
from foldwise.flows.api.fit import fit
from foldwise.flows.api.predict import predict
from foldwise.flows.api.score import score
from foldwise.flows.api.search import search
from foldwise.flows.deployment import object_loader
from foldwise.flows.deployment.object_loader import load_data, load_model, load_object, save_model
from foldwise.flows.folds.hashed import HashedKFold
from foldwise.flows.reporting.report import last_report
from foldwise.monoids.metrics.scorers import get_default_metric, resolve_scorers, set_positive_label
from foldwise.storage.output.atomic_write import check_no_overlap, open_atomic
from foldwise.storage.remote.urls import redact
from foldwise.storage.sources.source import Source

type Json = dict[str, Any]
type Data = str | Sequence[str] | Source


def run_fit(data: Data, *, output: str, **settings: Any) -> Json:
    """Fit the pipeline and save the model to the URL `output`."""
    pipeline, source, kwargs = _load_training_inputs(data, **settings)
    _check_model_output(output, pipeline, source, kwargs.get("validation"))
    save_model(fit(pipeline, source, **kwargs), output)
    return _build_result(model=output)


def run_cv(data: Data, **settings: Any) -> Json:
    """Cross-validate the pipeline and return the test scores of each metric."""
    pipeline, source, kwargs = _load_training_inputs(data, **settings)
    result = cross_validate(pipeline, source, **(kwargs := _resolve_cv_arguments(source, **kwargs)))
    scores = {
        name.removeprefix("test_"): result[name] for name in result if name.startswith("test_")
    }
    return _build_result(scores=scores, metric=_name_metric(pipeline, kwargs["scoring"]))


def run_search(
    data: Data, *, grid: str | Json | None = None, output: str | None = None, **settings: Any
) -> Json:
    """Search `grid`. With `output`, refit the best candidate and save it to that URL."""
    pipeline, source, kwargs = _load_training_inputs(data, **settings)
    if output:
        _check_model_output(output, pipeline, source, kwargs.get("validation"))
    kwargs = _resolve_cv_arguments(source, **kwargs)
    refit = next(iter(kwargs["scoring"] or [True])) if output else False
    result = search(pipeline, _load_grid(grid), source, refit=refit, **kwargs)
    if output:
        save_model(result.best_estimator_, output)
    table, prefixes = result.cv_results_, ("params", "iter", "mean_test", "std_test")
    names = [name for name in table if name.startswith(prefixes)]
    rows = [{name: table[name][index] for name in names} for index in range(len(table["params"]))]
    best = {"best_params": result.best_params_, "best_index": result.best_index_}
    best["metric"] = _name_metric(pipeline, kwargs["scoring"])
    return _build_result(**best, best_score=result.best_score_, candidates=rows, model=output)


def run_predict(
    model: str, data: Data, *, reading: Json | None = None, keep: Sequence[str] = (), **kwargs: Any
) -> Json:
    """Apply the model at the URL `model` and write the predictions to `kwargs["output"]`."""
    estimator = load_model(model)  # first, so that swapped arguments get the clearer error
    source = load_data(data, reading)
    predict(estimator, source, keep=[resolve_column_name(source, name) for name in keep], **kwargs)
    return _build_result(output=kwargs["output"])


def run_evaluate(
    model: str,
    data: Data,
    *,
    output: str,
    reading: Json | None = None,
    pos_label: str | None = None,
    **kwargs: Any,
) -> Json:
    """Evaluate the model at the URL `model`, and write the HTML page to the URL `output`."""
    estimator, source = load_model(model), load_data(data, reading)
    check_no_overlap(output, source)
    if not output.lower().endswith((".html", ".htm")):
        raise FoldwiseError(f"--output must be an .html file, got {redact(output)}.")
    label = _parse_label(pos_label, getattr(estimator, "classes_", ()))
    result = evaluate(
        estimator, source, pos_label=label, **kwargs | _resolve_role_columns(source, kwargs)
    )
    with open_atomic(output) as file:
        file.write(result.to_html().encode())
    summary = {name: getattr(result, name) for name in ("pos_label", "labels", "confusion_matrix")}
    return _build_result(metrics=result.scores.to_dict("index"), **summary, output=output)


def score_model(
    model: str,
    source: Source,
    *,
    scoring: Sequence[str],
    pos_label: str | None = None,
    **kwargs: Any,
) -> Json:
    """Return the scores of the model at the URL `model`, by metric name."""
    kwargs |= _resolve_role_columns(source, kwargs)
    scorers = _resolve_scoring(scoring, pos_label, source, kwargs.get("target"))
    scores = score(load_model(model), source, scoring=scorers, **kwargs)
    return scores if isinstance(scores, dict) else {"score": scores}


def run_explain(data: Data, *, graph: str | None = None, **settings: Any) -> Explanation:
    """Explain the pipeline. With `graph`, write the SVG task graph to that URL."""
    pipeline, source, kwargs = _load_training_inputs(data, **settings)
    explanation = explain(pipeline, source, **kwargs)
    if graph:
        check_no_overlap(graph, source)
        with open_atomic(graph) as file:
            file.write(explanation.graph.encode())
    return explanation


def to_json_value(value: Any) -> Any:
    """Convert `value` to strict JSON: NaN becomes None, and an estimator its repr."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        value = {field.name: getattr(value, field.name) for field in fields if field.repr}
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(name): to_json_value(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_json_value, value))
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else repr(value)


def resolve_column_name(source: Source, text: Any) -> Any:
    """Return the column name whose string form is `text`. Headerless files have integer names."""
    return next((name for name in source.schema.names if str(name) == str(text)), text)


def _load_training_inputs(
    data: Data, pipeline: str | None = None, **kwargs: Any
) -> tuple[Any, Source, Json]:
    """Return the pipeline, the source and the remaining keyword arguments of the job."""
    source = load_data(data, reading := kwargs.pop("reading", None))
    if "validation" in kwargs:
        kwargs["validation"] = object_loader.load_validation(kwargs["validation"], reading)
    roles = _resolve_role_columns(source, kwargs)
    choices = {name: value for name in ("task", "model") if (value := kwargs.pop(name, None))}
    for name, value in choices.items() if pipeline else ():
        raise FoldwiseError(
            f"--{name} is for the default pipeline; remove --{name} {value} or --pipeline {pipeline}."
        )
    if pipeline:
        return load_object(pipeline), source, kwargs | roles
    if "target" not in roles:
        raise FoldwiseError("Name the column to predict with --target, or pass a --pipeline.")
    excluded_names = [name for role, name in roles.items() if role != "target"]
    source.schema.require_columns(excluded_names, "column")
    estimator = default_pipeline(source, target=roles["target"], without=excluded_names, **choices)
    return estimator, source, kwargs | roles


def _check_model_output(url: str, pipeline: Any, source: Source, validation: Any) -> None:
    """Raise unless the fitted `pipeline` can be saved to `url`, so that training is not wasted."""
    object_loader.require_picklable(pipeline)
    check_no_overlap(url, source)
    if isinstance(validation, Source):
        check_no_overlap(url, validation)


def _resolve_role_columns(source: Source, kwargs: Json) -> Json:
    roles = filter(kwargs.get, ("target", "sample_weight", "groups"))
    return {role: resolve_column_name(source, kwargs[role]) for role in roles}


def _resolve_cv_arguments(
    source: Source,
    *,
    cv: int | str = 5,
    shuffle: bool = False,
    scoring: Sequence[str] = (),
    pos_label: str | None = None,
    **kwargs: Any,
) -> Json:
    """Convert `cv`, a fold count or an import path, and `scoring` to arguments of the job."""
    splitter: Any = int(cv) if str(cv).isdigit() else load_object(str(cv))
    if shuffle and not isinstance(splitter, int):
        raise FoldwiseError(
            f"--shuffle needs a number of folds, got --cv {cv}; enable shuffling in that splitter."
        )
    if shuffle and kwargs.get("groups") is None:  # with groups, a fold count already shuffles
        splitter = HashedKFold(splitter)
    scorers = _resolve_scoring(scoring, pos_label, source, kwargs.get("target"))
    return {"cv": splitter, "scoring": scorers, **kwargs}


def _resolve_scoring(
    scoring: Sequence[str], pos_label: str | None, source: Source, target: Any
) -> Any:
    """Return the argument `scoring` for these metric names, with `pos_label` as the positive class."""
    names = [scoring] if isinstance(scoring, str) else list(scoring)
    if pos_label is None:
        return names or None
    if not names or target is None:
        raise FoldwiseError("--pos-label needs --target, and a metric such as --scoring f1.")
    source.require_columns([target], "target column")
    label = _parse_label(pos_label, columns.to_pandas(source.head()[target]).dropna().unique())
    return {
        name: set_positive_label(scorer, label) for name, scorer in resolve_scorers(names).items()
    }


def _parse_label(text: str | None, examples: Sequence[Any]) -> Any:
    """Return `text` as a number or a Boolean, unless the labels in `examples` are text."""
    if text is None or not len(examples) or isinstance(examples[0], str):
        return text
    with suppress(ValueError):
        return json.loads(text.lower())
    return text


def _name_metric(pipeline: Any, scoring: Any) -> str:
    """Return the name of the first metric, which ranks the candidates of a search."""
    return str(next(iter(scoring))) if scoring else get_default_metric(pipeline)


def _load_grid(grid: str | Json | None) -> Any:
    if not isinstance(grid, str):
        return grid
    try:
        return json.loads(grid) if grid.lstrip().startswith(("{", "[")) else load_object(grid)
    except json.JSONDecodeError as error:
        example = '{"model__alpha": [1, 10]}'
        raise FoldwiseError(f"--grid is not JSON ({error}); use the form {example}.") from None


def _build_result(**result: Any) -> Json:
    """Return `result` with its URLs redacted and the report of the last job."""
    urls = {name: redact(result[name]) for name in ("model", "output") if result.get(name)}
    return {**result, **urls, "report": last_report()}
