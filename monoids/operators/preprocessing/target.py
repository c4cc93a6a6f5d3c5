"""The operator for TargetEncoder, including its cross-fitting."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.preprocessing import TargetEncoder

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, DictionaryColumn
from foldwise.backends.columnar.lookup import CategoryLookup
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.monoids.common.crossfit import CrossFitFolds, LabelCodes, get_splitter, list_labels
from foldwise.monoids.common.targets import require_one_target
from foldwise.monoids.monoid import combine_all
from foldwise.monoids.operator import FitContext, FitResult, Kernel
from foldwise.monoids.operators.preprocessing.encoders import LowMemoryEncoderOperator
from foldwise.monoids.registry import register
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries import categories
from foldwise.monoids.summaries.counts import Sum
from foldwise.monoids.summaries.grouped import GroupedSummary
from foldwise.monoids.summaries.moments import Moments
from foldwise.monoids.summaries.ranks import RANKS


@dataclass(frozen=True)
class _EncodingKernel:
    """Looks up encodings. Each table is indexed by class, fold and category, with unknown last."""

    lookups: Sequence[CategoryLookup]
    tables: Sequence[Array]
    folds: CrossFitFolds | None = None

    def __call__(self, batch: Batch) -> Table:
        folds = None if self.folds is None else self.folds(batch.row_ids)
        outputs: list[Array] = []
        parts = map(columns.dictionary_encode, features.to_table(batch.X).columns)
        for coded, lookup, table in zip(parts, self.lookups, self.tables, strict=True):
            indices = (lookup(coded) % table.shape[2])[coded.codes]
            if folds is not None:
                indices += folds * table.shape[2]
            outputs.extend(table.reshape(len(table), -1).take(indices, axis=1))
        return Table(tuple(outputs), tuple(range(len(outputs))), len(batch))


@register(TargetEncoder)
class TargetEncoderOperator(LowMemoryEncoderOperator):
    """One pass reads the target and another the input. Later steps train on the cross-fitted
    encodings, which takes one byte per row. `cv` must be an integer, a KFold or a StratifiedKFold.
    A shuffle without `random_state` uses the seed 0.
    """

    max_passes = 2

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        cv = estimator.cv
        return cv is None or isinstance(cv, Integral) or type(cv) in (KFold, StratifiedKFold)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        self.estimator._validate_params()
        require_one_target(context.example)
        labels, folds = yield from self._read_target(context)
        classes, target_type = None, self.estimator.target_type
        if labels is not None and target_type != "continuous":
            classes = pc.take(labels.values, pc.sort_indices(labels.values))
        is_multiclass = classes is not None and len(classes) > 2 and target_type != "binary"
        options = {"classes": classes, "is_multiclass": is_multiclass, "folds": folds}
        summaries = yield AggregateRequest(_summarize, options, positional=folds is not None)
        fitted = self._fit_categories(context, summaries, classes)
        lookups = list(map(CategoryLookup, fitted.categories_))
        fitted.encodings_, fold_tables = [], []
        for summary, lookup, levels in zip(summaries, lookups, fitted.categories_, strict=True):
            distinct = DictionaryColumn(np.empty(0, np.int32), summary.values)
            indices = lookup(distinct) % (len(levels) + 1)
            outputs = _split_by_fold(summary.parts[0], indices, len(levels) + 1)
            encodings = np.array([self._compute_encodings(combine_all(parts)) for parts in outputs])
            fitted.encodings_.extend(encodings[:, :-1])
            fitted.target_mean_ = encodings[:, -1] if is_multiclass else encodings[0, -1]
            if folds is not None:
                fold_tables.append(np.array(list(map(self._compute_fold_encodings, outputs))))
        if folds is None:
            return fitted
        return FitResult(fitted, self.fidelity, _EncodingKernel(lookups, fold_tables, folds))

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        means = np.reshape(fitted.target_mean_, (-1, 1))
        tables = [
            np.hstack([fitted.encodings_[start : start + len(means)], means])[:, None]
            for start in range(0, len(fitted.encodings_), len(means))
        ]
        return _EncodingKernel(list(map(CategoryLookup, fitted.categories_)), tables)

    def _read_target(
        self, context: FitContext
    ) -> FitGenerator[tuple[LabelCodes | None, CrossFitFolds | None]]:
        """Return the labels, unless the target is continuous, and the folds, if a step needs them."""
        estimator = self.estimator
        has_strata = context.has_consumers and type(estimator.cv) is StratifiedKFold
        needs_labels = estimator.target_type != "continuous" or has_strata
        options = {"by_row": context.has_consumers, "fractions": estimator.target_type == "binary"}
        label_request = AggregateRequest(list_labels, options, "source", True)
        requests = [RANKS] * context.has_consumers + [label_request] * needs_labels
        responses: Sequence[Any] = (yield tuple(requests)) if requests else ()
        labels = responses[-1] if needs_labels and responses[-1].values is not None else None
        if labels is None and estimator.target_type == "multiclass":
            raise DataError("target_type='multiclass' is invalid for a target with fractions.")
        if not context.has_consumers:
            return labels, None
        is_discrete = labels is not None and labels.is_discrete
        stratified = is_discrete and estimator.target_type != "continuous"
        splitter = get_splitter(estimator, stratified)
        folds = CrossFitFolds.from_splitter(splitter, responses[0], labels, context.memory_limit)
        return labels, folds

    def _fit_categories(
        self, context: FitContext, summaries: Sequence[GroupedSummary], classes: pa.Array | None
    ) -> Any:
        """Run the estimator's `fit` on dummy rows that contain every category and every class."""
        example = features.to_table(context.example.X)
        y = np.array([0.5]) if classes is None else classes.to_numpy(zero_copy_only=False)
        width = context.width * (len(y) + 1)
        categories.check_library_fit_memory(context.column_names, summaries, width, context)
        listings = {}
        for index, (summary, template) in enumerate(zip(summaries, example.columns, strict=True)):
            part = summary.parts[0]
            counts = part.weight if isinstance(part, Moments) else part.value
            slots = np.flatnonzero(counts.reshape(len(counts), -1).any(axis=1))
            listings[index] = categories.make_category_column(summary.values, slots, template)
        X = categories.replace_columns(example, listings, len(y))
        return self.fit_witness(Batch(X, np.arange(X.row_count)), np.resize(y, X.row_count))

    def _compute_fold_encodings(self, folds: list[Moments]) -> Array:
        complements = (folds[:fold] + folds[fold + 1 :] for fold in range(len(folds)))
        table = np.array([self._compute_encodings(combine_all(parts)) for parts in complements])
        # In every fold, scikit-learn encodes unknown values as the mean of the last fold.
        table[:, -1] = table[-1, -1]
        return table

    def _compute_encodings(self, moments: Moments) -> Array:
        """Return each category's mean, shrunk toward the global mean, and then the global mean."""
        total, count = categories.merge_all_groups(moments), moments.weight
        with np.errstate(invalid="ignore"):
            if self.estimator.smooth == "auto":
                shrinkage = total.variance * count / (total.variance * count + moments.variance)
            else:
                shrinkage = count / (count + self.estimator.smooth)
        shrinkage[-1] = 0  # values that are not in the `categories` parameter
        return np.asarray(total.mean + np.nan_to_num(shrinkage) * (moments.mean - total.mean))


def _summarize(
    batch: Batch, classes: pa.Array | None, is_multiclass: bool, folds: CrossFitFolds | None
) -> tuple[GroupedSummary, ...]:
    """Return the target moments, or the class counts, per column, category and fold."""
    target, summaries = categories.get_numeric_target(batch, classes), []
    shape = [1 if folds is None else folds.count]
    offsets = np.zeros(len(batch), np.intp) if folds is None else folds(batch.row_ids)
    if is_multiclass and classes is not None:
        shape, offsets = [*shape, len(classes)], offsets * len(classes) + target.astype(np.intp)
    stride = int(np.prod(shape))
    for column in features.to_table(batch.X).columns:
        coded = columns.dictionary_encode(column).compact()
        indices = coded.get_dictionary_indices() * np.intp(stride) + offsets
        size = (len(coded.values) + 2) * stride
        part: Sum | Moments
        if is_multiclass:
            part = Sum(np.bincount(indices, minlength=size).reshape(-1, *shape))
        else:
            flat = categories.compute_group_moments(target, indices, size)
            part = Moments(*(array.reshape(-1, stride) for array in vars(flat).values()))
        summaries.append(GroupedSummary(coded.values, (part,)))
    return tuple(summaries)


def _split_by_fold(part: Sum | Moments, indices: Array, size: int) -> list[list[Moments]]:
    """Return the moments of each category, indexed by output column and fold."""
    if isinstance(part, Moments):
        outputs = [part]
    else:
        weight = part.value.sum(axis=2).astype(np.float64)
        ratios = np.moveaxis(part.value, 2, 0) / np.maximum(weight, 1)
        outputs = [Moments(weight, ratio, weight * ratio * (1 - ratio)) for ratio in ratios]
    folds = range(outputs[0].weight.shape[1])
    merge = categories.merge_groups
    return [[merge(moments[:, fold], indices, size) for fold in folds] for moments in outputs]
