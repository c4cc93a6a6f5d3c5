"""The conformance check for built-in and user-defined operators."""

import copy
import pickle
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from scipy import sparse
from sklearn.base import clone

from foldwise.backends.columnar import batch as batches
from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.flows.api.fit import create_trainer, get_column_roles, train_estimator
from foldwise.flows.api.launcher import launch_job, prepare_job
from foldwise.flows.api.recipe import RECIPE_ATTRIBUTE
from foldwise.flows.data.dataset import ColumnRoles
from foldwise.flows.planning.plan import Step
from foldwise.flows.planning.tasks import APPLY_METHODS, Task
from foldwise.flows.training.batch_evaluator import evaluate_task
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.trainer import Trainer
from foldwise.monoids.common.metadata import needs_routing_for_weights, supports_weights
from foldwise.monoids.monoid import combine
from foldwise.monoids.requests import AggregateRequest
from foldwise.storage.hashing.keys import compute_fingerprint
from foldwise.storage.serialization import codec
from foldwise.storage.sources import read

# Classes of fitted attributes that are compared by their state, since they define no equality.
_COMPOSITE_CLASSES = ("_BSpline", "BSpline", "_CalibratedClassifier", "interp1d")


def check_operator(
    estimator: Any,
    data: pd.DataFrame,
    *,
    target: Any = None,
    sample_weight: str | None = None,
    batch_counts: Sequence[int] = (1, 3, 7),
    tolerance: float = 1e-7,
    ignore: Collection[str] = (),
    reference: Any = None,
) -> None:
    """Check that out-of-core training of `estimator` gives the result of its `fit` method.

    For each batch count, compare the fitted attributes and every output, including that of
    `fit_transform`, and test the monoid laws on the summaries of the last step.

    Parameters
    ----------
    estimator : estimator
        The estimator or pipeline to check. Steps that use random numbers must be seeded.
    data : DataFrame
        Training data, small enough to fit in memory.
    target : str, int or list, default=None
        Name of the target column, or a list of names.
    sample_weight : str, default=None
        Name of the column of sample weights.
    batch_counts : sequence of int, default=(1, 3, 7)
        Numbers of batches to split `data` into.
    tolerance : float, default=1e-7
        Allowed error, relative to the largest absolute value in each column.
    ignore : collection of str, default=()
        Names of fitted attributes that are not compared.
    reference : estimator, default=None
        Estimator to fit in memory instead of `estimator`, if an accurate result needs other
        parameters.

    Raises
    ------
    AssertionError
        If a result differs, or a step has no operator.

    Examples
    --------
    >>> import foldwise as fw
    >>> import pandas as pd
    >>> from sklearn.linear_model import Ridge
    >>> frame = pd.DataFrame({"x": range(6), "y": range(0, 12, 2)})
    >>> fw.check_operator(Ridge(), frame, target="y", batch_counts=[2])
    """
    expected_model = clone(estimator if reference is None else reference)
    expected = _fit_in_memory(expected_model, data, target, sample_weight)
    for batch_count in batch_counts:
        source = read(data, batch_rows=-(-len(data) // batch_count))
        with tempfile.TemporaryDirectory() as store:
            kwargs = {"store": store, "sample_weight": sample_weight}
            fitted, outputs = _fit_out_of_core(estimator, source, target, list(expected), kwargs)
        suffix = f"in {batch_count} batches"
        is_portable = _has_foldwise_classes(fitted) == _has_foldwise_classes(expected_model)
        assert is_portable, "the model's pickle requires foldwise"
        for name in expected:
            assert_close(outputs[name], expected[name], tolerance, f"{name} {suffix}")
        for name in expected.keys() - {"fit_transform"}:
            actual = getattr(fitted, name)(data[vars(fitted)[RECIPE_ATTRIBUTE]["features"]])
            assert_close(actual, expected[name], tolerance, f"the fitted model's {name} {suffix}")
        for name, value in _get_fitted_attributes(_get_final_step(expected_model)).items():
            if name not in ignore:
                actual = getattr(_get_final_step(fitted), name, "absent")
                assert_close(actual, value, tolerance, f"{name} {suffix}", ignore)


def assert_close(
    actual: Any, expected: Any, tolerance: float, label: str, ignore: Collection[str] = ()
) -> None:
    """Assert that floats agree within `tolerance` of their column's maximum, and the rest exactly.

    The fitted attributes `ignore` of any estimator in `expected` are not compared.
    """
    if sparse.issparse(expected):
        assert sparse.issparse(actual), f"{label}: not sparse"
        actual, expected = actual.toarray(), expected.toarray()
    if isinstance(expected, pd.DataFrame | pd.Series):
        assert type(actual) is type(expected), f"{label}: a {type(actual).__name__}"
        actual, expected = _to_column_arrays(actual), _to_column_arrays(expected)
    if hasattr(expected, "steps"):
        actual, expected = actual.steps, expected.steps
    elif hasattr(expected, "get_params"):
        actual, expected = (_get_fitted_attributes(item, ignore) for item in (actual, expected))
    elif type(expected).__name__ in _COMPOSITE_CLASSES:
        actual, expected = actual.__getstate__(), expected.__getstate__()
    if isinstance(expected, np.ndarray) and isinstance(next(expected.flat, None), np.ndarray):
        expected = list(expected)  # arrays of unequal lengths, such as the edges of bins
    if isinstance(expected, dict):
        _assert_equal(set(actual), set(expected), f"{label}: keys")
        for name in expected:
            assert_close(actual[name], expected[name], tolerance, f"{label}[{name!r}]", ignore)
    elif isinstance(expected, list | tuple):
        _assert_equal(len(actual), len(expected), f"{label}: length")
        for index, item in enumerate(actual):
            assert_close(item, expected[index], tolerance, f"{label}[{index}]", ignore)
    else:
        _assert_arrays_close(np.atleast_1d(actual), np.atleast_1d(expected), tolerance, label)


def _assert_equal(actual: object, expected: object, label: str) -> None:
    assert actual == expected, f"{label} {actual}, expected {expected}"


def _to_column_arrays(table: Any) -> dict[Any, Any]:
    return {name: np.asarray(column) for name, column in pd.DataFrame(table).items()}


def _get_fitted_attributes(estimator: Any, ignore: Collection[str] = ()) -> dict[str, Any]:
    attributes = (
        item for item in getattr(estimator, "__dict__", {}).items() if item[0] not in ignore
    )
    return {name: value for name, value in attributes if name.endswith("_") and name[0] != "_"}


def _assert_arrays_close(actual: Any, expected: Any, tolerance: float, label: str) -> None:
    _assert_equal(actual.shape, expected.shape, f"{label}: shape")
    missing_mask = np.asarray(pd.isna(expected))
    assert (pd.isna(actual) == missing_mask).all(), f"{label}: missing values at different indices"
    if expected.dtype.kind == "f":
        magnitude = np.where(np.isfinite(expected), np.abs(expected), 0)
        scale = magnitude.max(axis=0, initial=0) if magnitude.ndim == 2 else magnitude
        atol = tolerance * np.maximum(scale, 1e-3)
        equal_mask = np.isclose(actual.astype(float), expected, 0, atol, equal_nan=True)
    else:
        equal_mask = np.asarray(actual == expected) | missing_mask
        if expected.dtype == object:  # may mix floats and strings
            pairs = zip(actual[~equal_mask], expected[~equal_mask], strict=True)
            is_close = [isinstance(b, float) and np.isclose(a, b, tolerance, 0) for a, b in pairs]
            equal_mask[~equal_mask] = is_close
    actual, expected = actual[~equal_mask], expected[~equal_mask]
    assert equal_mask.all(), f"{label}: {actual[:3]}, expected {expected[:3]}"


def _has_foldwise_classes(model: Any) -> bool:
    try:
        return b"foldwise." in pickle.dumps(model)
    except pickle.PicklingError, AttributeError:
        return False  # the model is not picklable, for example because of a lambda


def _get_final_step(estimator: Any) -> Any:
    return _get_final_step(estimator[-1]) if hasattr(estimator, "steps") else estimator


def _fit_in_memory(
    model: Any, data: pd.DataFrame, target: Any, weight: str | None
) -> dict[str, Any]:
    """Fit `model` with scikit-learn and return its outputs by method name."""
    X = data.drop(columns=list(ColumnRoles(target, weight).auxiliary_columns))
    y = None if target is None else data[target]
    weights, outputs = {}, {}
    for name, step in getattr(model, "steps", [("", model)]) if weight else ():
        if hasattr(step, "fit") and supports_weights(step) and not needs_routing_for_weights(step):
            weights[f"{name}__sample_weight" if name else "sample_weight"] = data[weight].to_numpy()
    if hasattr(model, "fit_transform"):
        outputs["fit_transform"] = model.fit_transform(X, y, **weights)
    else:
        model.fit(X, y, **weights)
    methods = (name for name in APPLY_METHODS if hasattr(model, name))
    return outputs | {name: getattr(model, name)(X) for name in methods}


def _fit_out_of_core(
    estimator: Any, data: Any, target: Any, methods: Sequence[str], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Fit `estimator` with foldwise and return it with the outputs of `methods`."""
    source, options = prepare_job(data, {"orchestrate": False, "collect": False, **kwargs})
    roles = get_column_roles(source, target, options)

    def run_job(job: JobContext) -> tuple[tuple[Any, dict[str, Any]], Trainer]:
        trainer, [planned] = create_trainer(job, [estimator], roles)
        for step in planned.output.upstream[1:]:
            assert step.operator.fidelity != "in-memory", f"{step} has no operator that accepts it"
        planned.output.has_consumers = "fit_transform" in methods
        fitted = train_estimator(trainer, planned)
        outputs = {}
        for name in methods:
            task = Task(name.removeprefix("fit_"), planned.output, training=name == "fit_transform")
            X = _evaluate_task(trainer, task).X
            outputs[name] = features.to_native(X) if "transform" in name else features.to_numpy(X)
        _check_first_requests(trainer, planned.output)
        return (fitted, outputs), trainer

    return launch_job("check", source, options, {}, run_job)


def _evaluate_task(trainer: Trainer, task: Task) -> Batch:
    """Return the output of `task` for all rows."""
    dataset, indices = trainer.dataset, trainer.dataset.manifest
    if task.operation == "scan":
        return batches.stack([dataset.scan_batch(index, dataset.features) for index in indices])
    outputs = (evaluate_task(task._replace(batch=index), trainer.models) for index in indices)
    return batches.stack(list(map(batches.materialize, outputs)))


def _check_first_requests(trainer: Trainer, step: Step) -> None:
    """Check the monoid laws on the summaries that `step` requests first, on three row ranges."""
    if step.branch_input or not step.operator.requires_fit:
        return
    requests = next(step.operator.learn(trainer.goal_factory.get_fit_context(step, None)), ())
    for request in requests if isinstance(requests, tuple) else (requests,):
        if isinstance(request, AggregateRequest):
            task = Task("to_monoid", step, 0, training=True, request=request)
            rows = _evaluate_task(trainer, *trainer.models.get_input_tasks(task))
            row_ranges = np.array_split(np.arange(len(rows)), 3)
            _check_monoid_laws(*(request.to_monoid(rows.take(indices)) for indices in row_ranges))


def _check_monoid_laws(a: Any, b: Any, c: Any) -> None:
    """Check that `combine` is associative and pure, and that its result can be serialized."""
    fingerprint = compute_fingerprint(copy.deepcopy((a, b, c)))
    left, right = combine(combine(a, b), c), combine(a, combine(b, c))
    assert_close(to_comparable(left), to_comparable(right), 1e-7, "combine is not associative")
    assert compute_fingerprint((a, b, c)) == fingerprint, "combine changed its arguments"
    buffers: list[memoryview] = []
    decoded = to_comparable(codec.decode(codec.encode(left, buffers), iter(buffers)))
    assert_close(decoded, to_comparable(left), 0, "the summary changes when it is stored")


def to_comparable(summary: Any) -> Any:
    """Convert `summary` to dicts, lists and NumPy arrays, for `assert_close`."""
    if is_dataclass(summary):
        return {item.name: to_comparable(getattr(summary, item.name)) for item in fields(summary)}
    if isinstance(summary, tuple | list):
        return list(map(to_comparable, summary))
    return summary.to_numpy(zero_copy_only=False) if isinstance(summary, pa.Array) else summary
