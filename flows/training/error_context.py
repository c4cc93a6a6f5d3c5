"""Column names for the errors of steps that know a column only by position, or not at all."""

import re
from collections.abc import Hashable, Iterable, Sequence

from pandas.api.types import infer_dtype

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Column
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError, FoldwiseError
from foldwise.flows.data.dataset import Dataset
from foldwise.flows.planning.plan import INP, Step
from foldwise.flows.training.goals import StepGoals

# The column is None if it is part of a matrix, which is always numeric.
type _NamedColumn = tuple[Hashable, Column | None]
# The messages of Python, NumPy, pandas and the estimators for strings or dates as input. The
# exception type is not enough, since a step that accepts strings may fail for other reasons.
_NOT_NUMERIC_PATTERN = re.compile(
    "could not convert|must be a string or a real number|have a common DType|dtype='numeric'"
    "|Cannot cast (Date|Time|Period|.* dtype to float)|dtypes .*must be int|non-numeric data"
    "|ufunc .*(not support|cannot use operands)|cannot perform the numpy op"
    "|convertible to a numeric|does not support dtype object"
)
_VALUE_PATTERN = re.compile("could not convert string to float: (.*)$")
_KERNEL_ERROR_PATTERN = re.compile(r"Column (.+?) (?:of its input )?((?:is not numeric|holds).*); ")
_NUMERIC_TYPES = ("boolean", "decimal", "empty", "floating", "integer", "mixed-integer-float")


def add_column_context(
    error: Exception, dataset: Dataset, goals: StepGoals, step: Step, holdout: int | None
) -> Exception:
    """Return a `DataError` that names the column behind `error`, or else `error` itself."""
    message = str(error)
    if not isinstance(error, FoldwiseError):
        inputs = _NOT_NUMERIC_PATTERN.search(message) and _get_inputs(dataset, goals, step, holdout)
        return (inputs and _translate_library_error(message, inputs, dataset.get_head().y)) or error
    # A kernel may know a column only by position, and cannot tell the target from a feature.
    if not (match := _KERNEL_ERROR_PATTERN.match(message)):
        return error
    label, problem = match.groups()
    if not label.isdigit():
        targets = {repr(name): name for name in dataset.roles.targets}
        return _create_target_error(targets[label], problem) if label in targets else error
    names = (name for name, _ in _get_inputs(dataset, goals, step, holdout))
    if isinstance(name := dict(enumerate(names)).get(int(label)), str):
        return DataError(f"Column {name!r}{message[match.end(1) :]}")
    return error


def _translate_library_error(
    message: str, inputs: Sequence[_NamedColumn], y: Table | None
) -> DataError | None:
    match = _VALUE_PATTERN.search(message)
    features = _find_non_numeric(inputs, match)
    targets = _find_non_numeric(zip(y.names, y.columns, strict=True), match) if y else {}
    # The target comes last, because a classifier accepts string labels.
    names_with_value = [name for group in (features, targets) for name in group if group[name]]
    if not (names := names_with_value[:1] or list(features or targets)):
        return None
    problem = f"is not numeric ({match[0]})" if match else "is not numeric"
    if names[0] not in features:
        return _create_target_error(names[0], problem)
    if len(names) == 1:
        return DataError(f"Column {names[0]!r} {problem}; encode it first or leave it out.")
    listing = ", ".join(map(repr, names))
    return DataError(f"Columns {listing} are not numeric; encode them first or leave them out.")


def _create_target_error(name: Hashable, problem: str) -> DataError:
    remedy = "use a classifier" if "numeric" in problem else "fix or drop those rows"
    return DataError(f"The target {name!r} {problem}; {remedy}.")


def _find_non_numeric(
    named_columns: Iterable[_NamedColumn], match: re.Match[str] | None
) -> dict[Hashable, bool]:
    """Map the name of each non-numeric column to whether it contains the value in `match`."""
    return {
        name: match is not None and match[1] in map(repr, values)
        for name, column in named_columns
        if column is not None
        and infer_dtype(values := columns.to_numpy(column, object)) not in _NUMERIC_TYPES
    }


def _get_inputs(
    dataset: Dataset, goals: StepGoals, step: Step, holdout: int | None
) -> list[_NamedColumn]:
    """Return example input columns of `step` under the user's names, if they were computed."""
    outputs: dict[Step, list[_NamedColumn]] = {}
    for ancestor in step.upstream[:-1]:
        example = dataset.get_head() if ancestor is INP else _find_example(goals, ancestor, holdout)
        if example is None:
            return []
        X = example.X
        names: Sequence[Hashable] = [name for step in ancestor.inputs for name, _ in outputs[step]]
        if isinstance(X, Table) and (X.form != "array" or ancestor is INP):
            names = X.names
        elif len(names) != X.shape[1]:
            names = range(X.shape[1])
        values = X.columns if isinstance(X, Table) else [None] * X.shape[1]
        outputs[ancestor] = list(zip(names, values, strict=True))
    return [column for parent in step.inputs for column in outputs[parent]]


def _find_example(goals: StepGoals, step: Step, holdout: int | None) -> Batch | None:
    goal = goals.get((step, holdout if step.depends_on_training else None))
    # Only a cached example is used, since computing it may be what failed.
    return vars(goal.result).get("example") if goal and goal.result else None
