"""The conversion of batches to the matrices and targets that scikit-learn's trees see."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier
from sklearn.utils import check_array, get_tags
from sklearn.utils.multiclass import check_classification_targets

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.backends.columnar.lookup import UNKNOWN, CategoryLookup
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.monoids.blocks import Block, Piece
from foldwise.monoids.common.targets import compute_class_weights
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.fallback import get_class_counts
from foldwise.monoids.operator import FitContext, suppress_warnings
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import ValueCounts


@dataclass(frozen=True)
class InputFormat:
    """What all rows determine about the encoding of one estimator's input."""

    estimator_name: str
    allows_nan: bool
    is_weighted: bool
    #: The sorted categories of each categorical column, by index. NaN may be the last.
    categories: dict[int, Array]
    #: The classes of each output and their row counts. Both are empty for regression.
    classes: tuple[Array, ...]
    class_counts: tuple[Array, ...]

    def to_matrix(self, batch: Batch, dtype: Any) -> Any:
        """Return the features of `batch`, with the index of each category in its place."""
        X = batch.X
        if self.categories:
            table = features.to_table(X)
            parts = list(table.columns)
            for index, categories in self.categories.items():
                column = columns.dictionary_encode(parts[index])
                codes = CategoryLookup(categories)(column)
                is_missing = (codes == UNKNOWN) | (categories != categories).take(codes)
                parts[index] = np.where(is_missing, np.nan, codes).take(column.codes)
            X = Table(tuple(parts), table.names, table.row_count)
        with np.errstate(over="ignore"):
            return features.to_numeric_matrix(X, dtype)

    def to_checked_matrix(self, batch: Batch) -> Any:
        """Return the float32 features of `batch`, or raise scikit-learn's error."""
        allows_nan = self.allows_nan and not features.is_sparse(batch.X)
        return check_array(
            self.to_matrix(batch, np.float32),
            accept_sparse="csr",
            ensure_all_finite="allow-nan" if allows_nan else True,
            estimator=self.estimator_name,
            input_name="X",
        )

    def encode_targets(self, batch: Batch) -> Piece:
        """Return "targets", with one column per output, and "sample_weights" if there are any."""
        if self.classes:
            dtype = np.min_scalar_type(max(map(len, self.classes)))
            labels = map(columns.dictionary_encode, batch.target.columns)
            pairs = zip(self.classes, labels, strict=True)
            codes = [CategoryLookup(classes)(label).take(label.codes) for classes, label in pairs]
            if min(column.min(initial=0) for column in codes) == UNKNOWN:
                raise DataError("the validation data has a class that the training data lacks.")
            targets = np.column_stack(codes).astype(dtype)
        else:
            matrix = features.to_numeric_matrix(batch.target)
            targets = check_array(matrix, order="C", input_name="y")
        return {"targets": targets} | (
            {"sample_weights": batch.weights} if self.is_weighted else {}
        )

    def make_dummy_data(self, example: Batch) -> tuple[Batch, Any]:
        """Return rows and a target with the layout of `example`, and every class and category."""
        row_count = max(len(example), 2, *map(len, (*self.classes, *self.categories.values())))
        batch = example.take(np.arange(row_count) % len(example))
        if self.categories:
            table = features.to_table(batch.X)
            parts = list(table.columns)
            for index, categories in self.categories.items():
                dtype = "category" if parts[index].dtype == "category" else categories.dtype
                parts[index] = pd.Series(np.resize(categories, row_count), dtype=dtype)
            batch = replace(batch, X=replace(table, columns=tuple(parts)))
        outputs = self.classes or [np.ones(1)] * batch.target.shape[1]
        y = np.column_stack([np.resize(values, row_count) for values in outputs])
        return batch, y[:, 0] if batch.target.form == "series" else y

    def with_class_indices(self) -> InputFormat:
        """Return the format for an estimator that applies `class_weight` to each class's index."""
        return replace(self, classes=tuple(np.arange(len(classes)) for classes in self.classes))

    def compute_class_weights(self, setting: Any, totals: Any = None) -> list[Array]:
        """Return the weights of each output's classes. `totals` replace `class_counts`."""
        if not setting:
            return []
        settings = setting if isinstance(setting, list) else [setting] * len(self.classes)
        with np.errstate(divide="ignore"):
            tables = map(
                compute_class_weights,
                settings,
                self.classes,
                totals or self.class_counts,
                strict=True,
            )
            weights = [np.nan_to_num(list((table or {}).values()), posinf=0) for table in tables]
        if any((values < 0).any() for values in weights):
            raise ValueError(f"class_weight={setting!r} must not have a negative weight.")
        return weights


def get_row_weights(
    block: Block, class_weights: Sequence[Array], use_samples: bool = True
) -> Array:
    """Return the product of each row's class weights and, with `use_samples`, its own weight."""
    targets = block["targets"]
    has_weights = use_samples and "sample_weights" in block
    weights: Array = block["sample_weights"] if has_weights else np.ones(len(targets))
    for output, table in enumerate(class_weights):
        weights = weights * table.take(targets[:, output])
    return weights


def request_input_format(estimator: Any, context: FitContext) -> FitGenerator[InputFormat]:
    if is_classifier(estimator):  # before each value of a continuous target is counted
        with suppress_warnings():
            check_classification_targets(context.example.target.to_native())
    setting = getattr(estimator, "categorical_features", None)
    mask = compat.check_categorical_features(features.to_native(context.example.X), setting)
    indices = [] if mask is None or context.is_sparse else np.flatnonzero(mask).tolist()
    values = (yield AggregateRequest(_count_values, {"indices": indices})) if indices else ()
    labels = (yield TARGET_COUNTS) if is_classifier(estimator) else ()
    classes = list(map(get_class_counts, labels))
    return InputFormat(
        type(estimator).__name__,
        get_tags(estimator).input_tags.allow_nan,
        context.is_weighted,
        {index: counts.to_sorted()[0] for index, counts in zip(indices, values, strict=True)},
        tuple(values for values, _ in classes),
        tuple(counts for _, counts in classes),
    )


def _count_values(batch: Batch, indices: list[int]) -> tuple[ValueCounts, ...]:
    return tuple(
        map(ValueCounts.from_column, features.to_table(batch.X).take_columns(indices).columns)
    )


def _count_targets(batch: Batch) -> tuple[ValueCounts, ...]:
    return tuple(map(ValueCounts.from_column, batch.target.columns))


TARGET_COUNTS = AggregateRequest(_count_targets, view="source")
