"""A baseline scikit-learn pipeline, built from the column types of a table."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any, get_args

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge, RidgeClassifier
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler
lazy from sklearn import ensemble

from foldwise.backends.errors import DataError, FoldwiseError
from foldwise.flows.api.docstrings import document_job
from foldwise.flows.runtime.options import ModelType, TaskType, require_choice
from foldwise.storage.sources import read
from foldwise.storage.sources.source import SchemaChangedError, Source

_MAX_CATEGORIES = 100
# With the code for missing values, this is the most that histogram boosting takes.
_MAX_CATEGORY_CODES = 254
# As a fraction of the rows, the leaf size bounds the forest's size for any row count.
_FOREST_PARAMETERS = {
    "n_estimators": 50,
    "min_samples_leaf": 0.0002,
    "max_features": "sqrt",
    "random_state": 0,
}
_MAX_CLASSES = 20
_HASHED_FEATURE_COUNT = 256
_DATE_PARTS = ("year", "month", "day", "day_of_week", "hour")

type _ColumnsByKind = defaultdict[str, list[Hashable]]


@document_job
def default_pipeline(
    data: Any,
    *,
    target: Hashable,
    model: ModelType = "linear",
    task: TaskType | None = None,
    without: Sequence[Hashable] = (),
) -> Pipeline:
    """Build a scikit-learn pipeline for `data` from the column types in its first rows.

    The pipeline scales numbers, encodes categories, splits dates into components, hashes free text
    and drops IDs. For a linear model, it imputes missing numbers and one-hot encodes categories.
    Trees get the missing values, and one code per category.

    Parameters
    ----------
    $data
    target : str or int
        Name of the target column.
    model : {"linear", "boosting", "forest"}, default="linear"
        The final step: `Ridge`, histogram gradient boosting or a random forest, as a classifier or
        a regressor.
    task : {"classification", "regression"}, default=None
        By default, classification if the target is text, boolean or has at most 20 distinct
        integer values, and regression otherwise.
    without : sequence of column names, default=()
        Columns to exclude from the features.

    Returns
    -------
    Pipeline
        An unfitted pipeline with the steps "columns" and "model". It does not depend on foldwise.

    Examples
    --------
    >>> import foldwise as fw
    >>> import pandas as pd
    >>> frame = pd.DataFrame({"age": [31, 45, 27], "churned": ["no", "yes", "no"]})
    >>> fw.default_pipeline(frame, target="churned")["model"]
    RidgeClassifier()
    """
    require_choice("model", model, get_args(ModelType))
    require_choice("task", task, (None, *get_args(TaskType)))
    if isinstance(target, list | None):
        raise FoldwiseError(f"The default pipeline predicts one column, got target={target!r}.")
    source = read(data)
    source.discover_columns()  # the pipeline lists its columns, including late JSON keys
    source.schema.require_columns([target], "target column")
    if source.head().to_pandas().isna().all().any():
        source.infer_full_schema()  # the type of an empty column depends on later rows
    head = source.head().to_pandas()
    excluded_names = [target, *without, *source.schema.index_names]
    columns_by_kind: _ColumnsByKind = defaultdict(list)
    for position, (name, column) in enumerate(head.drop(columns=excluded_names).items()):
        kind = _infer_column_kind(name, column.dropna())
        columns_by_kind[kind].append(name if isinstance(name, str) else position)
    if not (branches := _build_branches(columns_by_kind, model == "linear")):
        raise DataError(
            f"{source.name} has no feature columns other than IDs; pass a custom pipeline."
        )
    is_classification = task == "classification" if task else _is_class_target(source, head[target])
    # With dense output, scikit-learn uses a direct solver; foldwise does not materialize the zeros.
    columns = ColumnTransformer(branches, sparse_threshold=0)
    estimator = _build_model(model, is_classification, len(columns_by_kind["categories"]))
    return Pipeline([("columns", columns), ("model", estimator)])


def _build_model(model: ModelType, is_classification: bool, categorical_count: int) -> Any:
    """Return the final step. For trees, the first `categorical_count` columns are category codes."""
    if model == "linear":
        return RidgeClassifier() if is_classification else Ridge()
    suffix = "Classifier" if is_classification else "Regressor"
    if model == "forest":
        return getattr(ensemble, f"RandomForest{suffix}")(**_FOREST_PARAMETERS)
    return getattr(ensemble, f"HistGradientBoosting{suffix}")(
        categorical_features=list(range(categorical_count)) or None,
        validation_fraction=None,  # its stratified split rejects a class with one row
        random_state=0,
    )


def _infer_column_kind(name: Hashable, values: pd.Series) -> str:
    is_unique = len(values) >= 20 and values.is_unique
    if values.dtype.kind == "M":
        return "dates"
    if values.dtype.kind in "biuf":
        has_id_name = re.search(r"(^|[_ .])id$|[a-z]I[dD]$|^ID$|^Id$|^index$|^Unnamed", str(name))
        may_be_id = is_unique and values.dtype.kind in "iu"
        is_id = may_be_id and (has_id_name or (values.diff().iloc[1:] == 1).all())
        return "ids" if is_id else "numbers"
    if values.nunique() > len(values) / 2 and values.astype(str).str.count(r"\s+\S").mean() >= 2:
        return "words"
    return "ids" if is_unique else "categories"


def _is_class_target(source: Source, head_values: pd.Series) -> bool:
    if head_values.dtype.kind not in "iuf":
        return True
    values = head_values.dropna()
    # Leading targets that are sorted, constant or missing are not representative of the rest.
    is_sorted = values.is_monotonic_increasing or values.is_monotonic_decreasing
    if is_sorted and _has_few_integers(values):
        return _scan_for_class_target(source, head_values.name)
    return _has_few_integers(values)


def _scan_for_class_target(source: Source, target: Hashable) -> bool:
    distinct_values = np.empty(0)
    try:
        for partition in source.iter_partitions():
            values = partition.read([target]).to_pandas()[target].dropna()
            distinct_values = np.union1d(distinct_values, values.unique())
            if not _has_few_integers(pd.Series(distinct_values)):
                return False
    except SchemaChangedError:
        source.infer_full_schema()
        return _is_class_target(source, source.head().to_pandas()[target])
    return True


def _has_few_integers(values: pd.Series) -> bool:
    return bool((values % 1 == 0).all()) and values.nunique() <= _MAX_CLASSES


def _build_branches(
    columns_by_kind: _ColumnsByKind, is_linear: bool
) -> list[tuple[str, Any, list[Hashable]]]:
    """Return a branch for each kind that has columns, and one for each column of free text."""
    date_parts = FeatureUnion([(part, _build_date_getter(part)) for part in _DATE_PARTS])
    branches = [
        ("numbers", _build_number_branch(is_linear), columns_by_kind["numbers"]),
        ("dates", _build_number_branch(is_linear, date_parts), columns_by_kind["dates"]),
    ]
    categories = "categories", _build_encoder(is_linear), columns_by_kind["categories"]
    branches.insert(1 if is_linear else 0, categories)
    for index, name in enumerate(columns_by_kind["words"]):
        branches.append((f"words{index}", _build_text_branch(), [name]))
    return [(name, transformer, columns) for name, transformer, columns in branches if columns]


def _build_encoder(is_linear: bool) -> Any:
    if is_linear:
        return OneHotEncoder(handle_unknown="infrequent_if_exist", max_categories=_MAX_CATEGORIES)
    return OrdinalEncoder(
        handle_unknown="use_encoded_value", unknown_value=-1, max_categories=_MAX_CATEGORY_CODES
    )


def _build_number_branch(is_linear: bool, *first_steps: Any) -> Pipeline:
    # For trees, scaling converts nullable columns, and keeps large values distinct in float32.
    imputers = [SimpleImputer(keep_empty_features=True)] if is_linear else []
    return make_pipeline(*first_steps, *imputers, StandardScaler())


def _build_date_getter(part: str) -> FunctionTransformer:
    return FunctionTransformer(pd.DataFrame.apply, kw_args={"func": attrgetter(f"dt.{part}")})


def _build_text_branch() -> Pipeline:
    imputer = SimpleImputer(strategy="constant", fill_value="", keep_empty_features=True)
    vectorizer = HashingVectorizer(n_features=_HASHED_FEATURE_COUNT)
    return make_pipeline(imputer, FunctionTransformer(np.ravel), vectorizer)
