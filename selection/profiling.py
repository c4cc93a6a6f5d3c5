"""One pass over a data set of any size, which collects column statistics and a sample."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import BudgetError, DataError, FoldwiseError
from foldwise.backends.runtime.sizes import format_size
from foldwise.flows.api.fit import get_column_roles
from foldwise.flows.data.dataset import ColumnRoles
from foldwise.flows.runtime.options import Options
from foldwise.flows.training.job import JobContext
from foldwise.flows.training.trainer import Trainer
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.counts import LABEL_COUNTS
from foldwise.monoids.summaries.distinct import BoundedSet
from foldwise.monoids.summaries.sample import sample_rows
from foldwise.selection.cleaning import Cleaner, make_cleaner
from foldwise.selection.column_statistics import ColumnSums, summarize_columns
from foldwise.storage.sources.source import Source

_MIN_ROWS = 10
_MAX_CLASSES, _MAX_NUMERIC_CLASSES = 1_000, 100
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES, _MIN_SAMPLE_ROWS = 20_000, 2_500_000, 200
# Bytes to reserve per value of the sample while the samples of the batches are merged.
_BYTES_PER_VALUE = 128
# Copies of the sample: cleaned, split into folds, preprocessed, and inside the estimator.
_COPIES = 4


@dataclass(frozen=True)
class DataProfile:
    """Statistics of all rows, and the cleaned sample `X` and `y`.

    Every contiguous slice of the sample is stratified.
    """

    cleaner: Cleaner
    class_counts: Array
    origin: Array
    sums: ColumnSums
    distinct: tuple[BoundedSet, ...]
    X: Array
    y: Array
    #: The index of each row of `X` in the sample, which is in the order of the data set.
    order: Array
    #: The number of cleaned columns for all rows, which may have categories that the sample lacks.
    width: int
    #: The code of each row's group, if the job has `groups`.
    groups: Array | None = None

    @property
    def row_count(self) -> int:
        return int(self.class_counts.sum())


def get_classification_roles(source: Source, target: Any, options: Options) -> ColumnRoles:
    """Return the column roles, or raise if the first rows are not a classification task."""
    if options.sample_weight is not None:
        raise FoldwiseError(f"recommend takes no sample_weight, got {options.sample_weight!r}.")
    roles = get_column_roles(source, target, options)
    if len(roles.targets) != 1:
        raise FoldwiseError(f"Name the one column that holds the classes; got target={target!r}.")
    [name] = roles.targets
    _check_classes(name, columns.to_pandas(source.head()[name]).dropna().drop_duplicates())
    return ColumnRoles(name, groups=roles.groups)


def compute_profile(job: JobContext, roles: ColumnRoles, seed: int) -> tuple[DataProfile, Trainer]:
    """Profile the job's data in one pass, and return the profile with the trainer that read it."""
    [target] = roles.targets
    group_names: list[Hashable] = [] if roles.groups is None else [roles.groups]
    spec = make_cleaner(job.source, target, seed, group_names)
    # The groups are read like a feature, because a sample keeps only features and targets.
    trainer = Trainer(job, job.create_dataset(ColumnRoles(target)))
    feature_names = [name for name in trainer.dataset.features if name not in group_names]
    head = features.to_numeric_matrix(job.source.head().select(spec.numeric_columns))
    origin = np.nan_to_num(pd.DataFrame(head).median().to_numpy(), posinf=0, neginf=0)
    names = {"numbers": spec.numeric_columns, "categories": spec.categorical_columns}
    options = {**names, "origin": origin, "limit": spec.max_categories}
    size = _get_sample_size(len(trainer.dataset.features), job.budget.step_limit)
    requests = LABEL_COUNTS, AggregateRequest(summarize_columns, options), sample_rows(size, seed)
    labels, summary, sample = aggregate_in_one_pass(trainer, *requests)
    classes, counts = labels.to_sorted()
    _check_classes(target, pd.Series(classes))
    if len(classes) < 2 or counts.sum() < _MIN_ROWS:
        raise DataError(
            f"{job.source.name} has {counts.sum()} rows of {len(classes)} classes; advice needs at "
            f"least {_MIN_ROWS} rows and two classes."
        )
    sums, distinct = summary
    one_hot_width = sum(np.clip(values.count, 1, values.limit) for values in distinct)
    width = int(len(spec.numeric_columns) + one_hot_width)
    size = _get_sample_size(width, job.budget.step_limit)
    if (required := _COPIES * 8 * min(size, len(sample.rows)) * width) > job.budget.step_limit:
        raise BudgetError(
            f"A sample of {width:,} cleaned columns takes about {format_size(required)}, and "
            f"{format_size(job.budget.step_limit)} is left. Raise memory=, or give it fewer columns."
        )
    table = features.to_table(sample.rows.X)
    frame, y = table.select(feature_names).to_native(), sample.rows.target.to_native()
    order = make_stratified_order(y := np.asarray(y), seed)[:size]
    X = np.asarray(clone(spec.transformer).fit_transform(frame.take(order, axis=0)), np.float64)
    width = max(width, X.shape[1])
    groups = columns.dictionary_encode(table[roles.groups]).codes[order] if group_names else None
    profile = DataProfile(spec, counts, origin, sums, distinct, X, y[order], order, width, groups)
    return profile, trainer


def aggregate_in_one_pass(trainer: Trainer, *requests: AggregateRequest) -> tuple[Any, ...]:
    """Return the results of `requests`, from one pass that caches no batch."""

    def request_all() -> FitGenerator[Any]:
        return (yield requests)

    trainer.dataset.require_features(trainer.dataset.features)
    results: tuple[Any, ...] = trainer.run_generator("profile", request_all(), is_final=True)
    if results[0] is None:
        raise trainer.dataset.create_empty_error()
    return results


def make_stratified_order(y: Array, seed: int) -> Array:
    """Return a permutation that distributes each class evenly, however few rows it has."""
    rng = np.random.default_rng(seed)
    codes, classes = pd.factorize(y, sort=True)
    shuffled = rng.permutation(len(y))
    codes = codes[shuffled]
    ranks = pd.Series(codes).groupby(codes).cumcount().to_numpy()
    positions = (ranks + rng.random(len(classes))[codes]) / np.bincount(codes)[codes]
    return np.asarray(shuffled[np.argsort(positions, kind="stable")])


def _get_sample_size(width: int, memory_limit: int) -> int:
    value_count = min(_MAX_SAMPLE_VALUES, memory_limit // _BYTES_PER_VALUE)
    return int(np.clip(value_count // max(width, 1), _MIN_SAMPLE_ROWS, _MAX_SAMPLE_ROWS))


def _check_classes(name: Hashable, values: pd.Series) -> None:
    is_numeric = values.dtype.kind in "iufmM"
    limit = _MAX_NUMERIC_CLASSES if is_numeric else _MAX_CLASSES
    if len(values) > limit or (values.dtype.kind == "f" and (values % 1 != 0).any()):
        contents = "quantities" if is_numeric else f"over {limit:,} different values"
        raise DataError(
            f"The target {name!r} holds {contents}, and advice is for classification only. For "
            "regression, compare preprocessors with search; write numbered classes as text."
        )
